"""A job whose rank runs out of memory continues with a smaller batch."""

import json
import os
import shutil

import pytest
from support.command import read_json, read_results, write_rows
from support.in_process_jobs import run_job_in_process
from support.log_capture import capture_warnings
from support.tiny_models import generate_reference, get_output_sequences, make_prompts

from orchestrator.config.compose import compose_config, validate_config
from orchestrator.errors import DeviceOutOfMemoryError, JobError
from orchestrator.job.planning.out_of_memory import BatchSize
from orchestrator.job.session import Session

# The first worker runs out of memory while loading, and the second one after some steps.
MODEL_SOURCE = """
import os
import pathlib

import torch
from transformers import GPT2Config, GPT2LMHeadModel


def get_worker_index():
    path = pathlib.Path({worker_list_path!r})
    if str(os.getpid()) not in path.read_text().split():
        path.write_text(path.read_text() + f" {{os.getpid()}}")
    return path.read_text().split().index(str(os.getpid()))


class LimitedConfig(GPT2Config):
    model_type = "limited"


class LimitedModel(GPT2LMHeadModel):
    config_class = LimitedConfig
    step_count = 0

    def __init__(self, config):
        if os.getpid() != {driver_pid} and get_worker_index() == 0:
            raise torch.OutOfMemoryError
        super().__init__(config)
        self.transformer.ln_f.register_forward_hook(self.count_step)

    def count_step(self, *arguments):
        self.step_count += 1
        if os.getpid() != {driver_pid} and get_worker_index() == 1 and self.step_count > 7:
            raise torch.OutOfMemoryError
"""


def test_job_halves_batch_after_each_out_of_memory_error(tmp_path, checkpoint, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    model_directory = shutil.copytree(checkpoint("gpt2"), tmp_path / "model")
    (tmp_path / "workers.txt").touch()
    source = MODEL_SOURCE.format(worker_list_path=str(tmp_path / "workers.txt"), driver_pid=os.getpid())
    (model_directory / "limited.py").write_text(source)
    auto_map = {"AutoConfig": "limited.LimitedConfig", "AutoModelForCausalLM": "limited.LimitedModel"}
    config_fields = {"model_type": "limited", "architectures": ["LimitedModel"], "auto_map": auto_map}
    config_path = model_directory / "config.json"
    config_path.write_text(json.dumps(read_json(config_path) | config_fields))
    prompts = make_prompts(20, max_length=12)
    write_rows(tmp_path / "in.jsonl", [{"input_ids": token_ids} for token_ids in prompts])
    overrides = [f"model.name={model_directory}", "model.trust_remote_code=true", "task=generate", "world=1"]
    overrides += [f"input.path={tmp_path / 'in.jsonl'}", "generation.max_new_tokens=3", "batch.max_rows=8"]

    with capture_warnings() as messages:
        run_job_in_process(tmp_path / "out", *overrides, "device=cpu")

    load_message, step_message = (message for message in messages if "out of memory" in message)
    assert "with batch.max_rows=8" in load_message
    assert "again with batch.max_rows=2" in step_message
    assert read_json(tmp_path / "out/plan.json")["rows_at_once"] == 2
    expected = [generate_reference(checkpoint("gpt2"), token_ids, max_new_tokens=3) for token_ids in prompts]
    assert [get_output_sequences(result) for result in read_results(tmp_path / "out")] == expected


@pytest.mark.parametrize("model_name", ["gpt2", "t5"])
def test_batch_shrinks_to_one_request_and_then_fails(checkpoint, model_name):
    overrides = [f"model.name={checkpoint(model_name)}", "mode=plan", "device=cuda", "planner.memory=8GiB", "world=1"]
    error = DeviceOutOfMemoryError("out of memory", traceback_text="the rank's traceback")
    with Session(validate_config(compose_config([*overrides, "generation.num_beams=40"]))) as session:
        first_plan = session.find_plans(session.estimate_workload())[0]
        plans = [first_plan]
        with pytest.raises(JobError, match=r"even with the smallest batch \(batch.max_rows=1 ") as exception_info:
            for _ in range(20):
                plans.append(session._find_smaller_plan(plans[-1], error))
    assert exception_info.value.traceback_text == error.traceback_text
    assert BatchSize.from_plan(plans[1]).request_count == BatchSize.from_plan(first_plan).request_count // 2
    for plan in plans:
        assert plan.scheduler_config.max_model_len == first_plan.scheduler_config.max_model_len
        assert plan.scheduler_config.max_num_seqs >= 40
