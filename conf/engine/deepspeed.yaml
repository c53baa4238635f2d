name: deepspeed
