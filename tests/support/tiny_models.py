"""Tiny random checkpoints, and transformers' reference outputs for them."""

import random
from functools import cache

import torch
import transformers as hf

VOCAB_SIZE = 101
EOS_TOKEN_ID = 1
_TOKEN_CONFIG = {"vocab_size": VOCAB_SIZE, "eos_token_id": EOS_TOKEN_ID, "bos_token_id": 2, "pad_token_id": 0}
_T5_CONFIG = {"d_model": 24, "d_kv": 8, "d_ff": 50, "num_heads": 5, "decoder_start_token_id": 0, **_TOKEN_CONFIG}
_LLAMA_CONFIG = {
    "hidden_size": 36,
    "intermediate_size": 70,
    "num_hidden_layers": 4,
    "max_position_embeddings": 200,
    **_TOKEN_CONFIG,
}
_GQA_CONFIG = {"num_attention_heads": 6, "num_key_value_heads": 2, **_LLAMA_CONFIG}
_OPT_CONFIG = {"hidden_size": 40, "ffn_dim": 50, "num_hidden_layers": 3, "num_attention_heads": 5, **_TOKEN_CONFIG}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}

_BERT_CONFIG = {
    "hidden_size": 40,
    "intermediate_size": 50,
    "num_hidden_layers": 3,
    "num_attention_heads": 5,
    **_TOKEN_CONFIG,
}
_BART_CONFIG = {
    "d_model": 40,
    "encoder_ffn_dim": 50,
    "decoder_ffn_dim": 50,
    "encoder_layers": 3,
    "decoder_layers": 2,
    **_TOKEN_CONFIG,
}
CONFIG_FACTORIES = {
    "bert": lambda: hf.BertConfig(max_position_embeddings=96, num_labels=3, **_BERT_CONFIG),
    "roberta": lambda: hf.RobertaConfig(max_position_embeddings=102, **_BERT_CONFIG | {"pad_token_id": 5}),
    "xlm-roberta": lambda: hf.XLMRobertaConfig(max_position_embeddings=102, tie_word_embeddings=False, **_BERT_CONFIG),
    "distilbert": lambda: hf.DistilBertConfig(
        dim=40, hidden_dim=50, n_layers=3, n_heads=5, num_labels=1, **_TOKEN_CONFIG
    ),
    "bart": lambda: hf.BartConfig(
        encoder_attention_heads=5,
        decoder_attention_heads=5,
        max_position_embeddings=96,
        scale_embedding=True,
        forced_eos_token_id=None,
        **_BART_CONFIG,
    ),
}

# The sizes are divisible by neither the rank counts nor the SIMD width.
MODEL_FACTORIES = {
    "t5": lambda: hf.T5ForConditionalGeneration(hf.T5Config(num_layers=4, num_decoder_layers=3, **_T5_CONFIG)),
    "flan": lambda: _untie_head(
        hf.T5ForConditionalGeneration(
            hf.T5Config(num_layers=2, feed_forward_proj="gated-gelu", tie_word_embeddings=False, **_T5_CONFIG)
        )
    ),
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=40, n_head=5, n_layer=4, n_positions=96, **_TOKEN_CONFIG)),
    "bart": lambda: hf.BartForConditionalGeneration(CONFIG_FACTORIES["bart"]()),
    "llama": lambda: hf.LlamaForCausalLM(
        hf.LlamaConfig(
            num_attention_heads=9, num_key_value_heads=3, head_dim=12, tie_word_embeddings=True, **_LLAMA_CONFIG
        )
    ),
    "llama3": lambda: hf.LlamaForCausalLM(
        hf.LlamaConfig(
            num_attention_heads=6,
            num_key_value_heads=1,
            head_dim=80,
            attention_bias=True,
            mlp_bias=True,
            rope_parameters=dict(_LLAMA3_ROPE),
            **_LLAMA_CONFIG,
        )
    ),
    "bloom": lambda: hf.BloomForCausalLM(hf.BloomConfig(hidden_size=36, n_head=6, n_layer=3, **_TOKEN_CONFIG)),
    "opt": lambda: hf.OPTForCausalLM(hf.OPTConfig(**_OPT_CONFIG)),
    "opt350": lambda: hf.OPTForCausalLM(
        hf.OPTConfig(word_embed_proj_dim=24, do_layer_norm_before=False, **_OPT_CONFIG)
    ),
    "neox": lambda: hf.GPTNeoXForCausalLM(hf.GPTNeoXConfig(num_attention_heads=3, rotary_pct=0.5, **_LLAMA_CONFIG)),
    "neox_serial": lambda: hf.GPTNeoXForCausalLM(
        hf.GPTNeoXConfig(
            num_attention_heads=3,
            use_parallel_residual=False,
            rope_parameters=_make_rope_parameters("linear", partial_rotary_factor=1.0),
            **_LLAMA_CONFIG,
        )
    ),
    "mistral": lambda: hf.MistralForCausalLM(
        hf.MistralConfig(sliding_window=9, rope_parameters=_make_rope_parameters("dynamic"), **_GQA_CONFIG)
    ),
    "qwen2": lambda: hf.Qwen2ForCausalLM(
        hf.Qwen2Config(
            use_sliding_window=True,
            sliding_window=20,
            max_window_layers=2,
            rope_parameters=_make_rope_parameters("yarn", original_max_position_embeddings=50),
            **_GQA_CONFIG,
        )
    ),
    "qwen3": lambda: hf.Qwen3ForCausalLM(hf.Qwen3Config(head_dim=16, tie_word_embeddings=True, **_GQA_CONFIG)),
    "starcoder2": lambda: hf.Starcoder2ForCausalLM(hf.Starcoder2Config(sliding_window=12, **_GQA_CONFIG)),
}


def _make_rope_parameters(rope_type, **overrides):
    return {"rope_type": rope_type, "rope_theta": 500.0, "factor": 4.0, **overrides}


def _untie_head(model):
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    return model


def save_model(name, directory, dtype=torch.float32, auto_class=None, **save_options):
    """Save the model `name` with seeded random weights, and return the path. `auto_class` selects another head."""
    config = CONFIG_FACTORIES[name]() if name in CONFIG_FACTORIES else MODEL_FACTORIES[name]().config
    torch.manual_seed(0)
    model = auto_class.from_config(config) if auto_class else MODEL_FACTORIES[name]()
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_()
    # The default initialization, with zero biases and unit norm weights, would hide bugs in both.
    for parameter_name, parameter in model.named_parameters():
        is_norm_weight = parameter.ndim == 1 and parameter_name.endswith("weight")
        parameter.data.normal_(mean=1.0 if is_norm_weight else 0.0, std=0.2)
    model.to(dtype).save_pretrained(directory, **save_options)
    return str(directory)


def make_prompts(count, max_length=40, seed=0):
    """Return `count` random lists of token ids, without special tokens."""
    rng = random.Random(seed)
    return [[rng.randrange(3, VOCAB_SIZE) for _ in range(rng.randint(1, max_length))] for _ in range(count)]


@cache
def load_reference_model(model_path):
    is_encoder_decoder = hf.AutoConfig.from_pretrained(model_path).is_encoder_decoder
    auto_class = hf.AutoModelForSeq2SeqLM if is_encoder_decoder else hf.AutoModelForCausalLM
    return auto_class.from_pretrained(model_path, dtype=torch.float32).eval()


def generate_reference(model_path, prompt_token_ids, **generation):
    """Return transformers' output token ids for one unbatched prompt: a list per sequence, through its EOS token."""
    model = load_reference_model(model_path)
    input_ids = torch.tensor([prompt_token_ids])
    sequences = model.generate(input_ids, attention_mask=torch.ones_like(input_ids), **generation | {"pad_token_id": 0})
    eos_token_ids = generation.get("eos_token_id", model.generation_config.eos_token_id)
    if not isinstance(eos_token_ids, list):
        eos_token_ids = [eos_token_ids]
    output_start = 1 if model.config.is_encoder_decoder else len(prompt_token_ids)
    outputs = []
    for token_ids in sequences[:, output_start:].tolist():
        eos_indices = [index for index, token_id in enumerate(token_ids) if token_id in eos_token_ids]
        outputs.append(token_ids[: eos_indices[0] + 1] if eos_indices else token_ids)
    return outputs


@torch.no_grad()
def compute_reference_logits(model_path, prompt_token_ids, output_token_ids=()):
    """Return the logits after the prompt and after each output token: [1 + len(output_token_ids), vocab]."""
    model = load_reference_model(model_path)
    if model.config.is_encoder_decoder:
        decoder_input_ids = torch.tensor([[model.config.decoder_start_token_id, *output_token_ids]])
        return model(torch.tensor([prompt_token_ids]), decoder_input_ids=decoder_input_ids).logits[0]
    return model(torch.tensor([[*prompt_token_ids, *output_token_ids]])).logits[0, len(prompt_token_ids) - 1 :]


def compute_reference_logprobs(model_path, prompt_token_ids, output_token_ids):
    """Return the log-probability of each of `output_token_ids`."""
    logits = compute_reference_logits(model_path, prompt_token_ids, output_token_ids[:-1])
    return logits.log_softmax(-1)[range(len(output_token_ids)), output_token_ids]


def get_output_sequences(result):
    """Return the token ids of a result's main sequence and of its alternatives."""
    return [completion["token_ids"] for completion in (result, *result.get("alternatives", ()))]
