"""Differential test: with any one field of config.json changed, the native engine equals transformers or rejects it."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file
from support.in_process_job import build_job_config, process_rows
from support.native_engine import run_native_requests

from orchestrator import JobError
from orchestrator.engine.request import Request
from orchestrator.model.families import FAMILIES
from orchestrator.processing.model_resolver import ResolvedModel
from orchestrator.strategies import Auto

pytestmark = pytest.mark.filterwarnings("ignore:`rope_scaling` is deprecated")

EOS_TOKEN_ID = 2
TOKEN_IDS = [5, 9, 1, 7, 12, 3, 17, 8, 6, 11, 4, EOS_TOKEN_ID]
NEW_TOKEN_COUNT = 3

COMMON_FIELDS = {"vocab_size": 24, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": EOS_TOKEN_ID}
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
ENCODER_SIZES = SIZES | {"intermediate_size": 20, "max_position_embeddings": 32}
DECODER_SIZES = ENCODER_SIZES | {"num_key_value_heads": 2}
BASE_FIELDS = {
    "bart": {
        "d_model": 16,
        "encoder_layers": 1,
        "decoder_layers": 1,
        "encoder_attention_heads": 4,
        "decoder_attention_heads": 4,
        "encoder_ffn_dim": 20,
        "decoder_ffn_dim": 20,
        "max_position_embeddings": 32,
    },
    "bert": ENCODER_SIZES,
    "bloom": SIZES,
    "distilbert": SIZES | {"hidden_dim": 20, "max_position_embeddings": 32},
    "gpt2": SIZES | {"n_positions": 32},
    "gpt_neox": ENCODER_SIZES | {"num_attention_heads": 2},
    "llama": DECODER_SIZES,
    "ministral": DECODER_SIZES | {"head_dim": 4, "sliding_window": 5},
    "mistral": DECODER_SIZES | {"head_dim": 4, "sliding_window": 5},
    "opt": SIZES | {"ffn_dim": 20, "max_position_embeddings": 32},
    "qwen2": DECODER_SIZES | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen3": DECODER_SIZES | {"head_dim": 6},
    "roberta": ENCODER_SIZES,
    "t5": {
        "d_model": 16,
        "d_kv": 4,
        "d_ff": 20,
        "num_heads": 3,
        "num_layers": 1,
        "relative_attention_num_buckets": 8,
        "relative_attention_max_distance": 10,
        "decoder_start_token_id": 0,
    },
    "xlm-roberta": ENCODER_SIZES,
}

ACTIVATIONS = ["relu", "gelu", "gelu_new", "swish", "quick_gelu"]
ROPE_VARIANTS = [
    {"rope_type": "default", "rope_theta": 20.0},
    {"rope_type": "default", "rope_theta": 20.0, "partial_rotary_factor": 0.5},
    {"rope_type": "linear", "factor": 4.0},
    {"rope_type": "dynamic", "factor": 4.0},
    {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8},
    {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
]
# The values to try for the fields whose default does not indicate another valid value.
FIELD_VALUES = {
    "activation": ACTIVATIONS,
    "activation_function": ACTIVATIONS,
    "dense_act_fn": ["gelu"],
    "hidden_act": ACTIVATIONS,
    "feed_forward_proj": ["gelu", "gated-gelu", "gated-silu"],
    "rope_parameters": ROPE_VARIANTS,
    "layer_types": [["sliding_attention", "full_attention"]],
    "sliding_window": [3, None],
    "max_window_layers": [0],
    "n_inner": [20],
    "word_embed_proj_dim": [8, 32],
    "pad_token_id": [EOS_TOKEN_ID, None],
    "eos_token_id": [7],
    "id2label": [{"0": "a"}],
    "problem_type": ["regression"],
    "summary_type": ["last"],
    "summary_activation": ["tanh"],
    "dtype": ["bfloat16"],
    "chunk_size_feed_forward": [1],
}
# Keys that a config class need not declare: transformers' shared code reads them, or older releases saved them.
UNDECLARED_FIELD_VALUES = {
    "is_causal": [False, True],
    "sliding_window": [3],
    "layer_types": [["sliding_attention", "full_attention"]],
    "attention_chunk_size": [3],
    "head_dim": [8],
    "tie_word_embeddings": [False],
    "per_layer_config": [{"0": {"intermediate_size": 10}}],
    "position_embedding_type": ["relative_key"],
    "rope_scaling": [{"type": "linear", "factor": 2.0}],
    "rotary_pct": [0.5],
}
HARMLESS_UNDECLARED_FIELD_VALUES = {"rope_interleaved": [True], "key_of_another_tool": [{"enabled": True}]}
METADATA_FIELDS = {"architectures", "model_type", "transformers_version", "_name_or_path", "label2id"}
# Every field is changed for a family's first head. For its other heads, only these.
HEAD_FIELDS = {"id2label", "pad_token_id", "eos_token_id", "tie_word_embeddings", "is_causal", "is_decoder"}


def list_field_values(name, default):
    """Return the values to try for the field `name`."""
    if name in FIELD_VALUES:
        return FIELD_VALUES[name]
    if isinstance(default, bool):
        return [not default]
    if isinstance(default, int):
        return [2 * default or 1]
    if isinstance(default, float) or (default is None and "dropout" in name):
        return [0.25]
    if default is None and name.endswith("_token_id"):
        return [3]
    pytest.fail(f"transformers has a new config field, {name}={default!r}; add values for it to FIELD_VALUES")


def list_changes(config, is_first_head):
    """Return (field name, value) pairs."""
    declared = {name: value for name, value in config.to_dict().items() if name not in METADATA_FIELDS}
    values = {name: list_field_values(name, default) for name, default in declared.items()}
    values = UNDECLARED_FIELD_VALUES | HARMLESS_UNDECLARED_FIELD_VALUES | values
    return [(name, value) for name in values if is_first_head or name in HEAD_FIELDS for value in values[name]]


def save_checkpoint(directory, config_values, model_class):
    """Write config.json exactly as given, and random weights of the shapes that transformers builds from it."""
    (directory / "config.json").write_text(json.dumps(config_values))
    with torch.device("meta"):
        model = model_class(transformers.AutoConfig.from_pretrained(directory))
    rng = torch.Generator().manual_seed(0)
    weights = {}
    for name, parameter in model.named_parameters():  # tied parameters occur once
        mean = 1.0 if parameter.ndim == 1 and name.endswith("weight") else 0.0
        weights[name] = torch.normal(mean, 0.3, parameter.shape, generator=rng)
    save_file(weights, directory / "model.safetensors")


@torch.no_grad()
def compute_reference(directory, model_class, head_task):
    """Return transformers' outputs for TOKEN_IDS, and for a generative head its greedy tokens."""
    model = model_class.from_pretrained(directory, dtype=torch.float32)
    input_ids = torch.tensor([TOKEN_IDS])
    decoder_inputs = {"decoder_input_ids": input_ids} if hasattr(model.base_model, "shared") else {}
    outputs = model(input_ids, **decoder_inputs, return_dict=True)[0][0].numpy()
    if head_task != "generate":
        return outputs, None
    model.generation_config = transformers.GenerationConfig()
    sequences = model.generate(
        input_ids,
        attention_mask=torch.ones_like(input_ids),
        max_new_tokens=NEW_TOKEN_COUNT,
        decoder_start_token_id=TOKEN_IDS[0],
        **decoder_inputs,
    )
    return outputs, sequences[0, -NEW_TOKEN_COUNT:].tolist()


def compute_native(job_config, head_task):
    """The counterpart of `compute_reference`. The job's own request builder selects the positions."""
    model = ResolvedModel(job_config, Auto())
    row = {"input_ids": TOKEN_IDS} | ({"decoder_input_ids": TOKEN_IDS} if model.is_encoder_decoder else {})
    (processed_row,) = process_rows(job_config, model, [row])
    if processed_row.error:
        raise JobError(processed_row.error)
    requests = [processed_row.request]
    if head_task == "generate":
        requests.append(Request(1, requests[0].encoder_token_ids, TOKEN_IDS, max_new_tokens=NEW_TOKEN_COUNT))
    forward_output, *generate_outputs = run_native_requests(model, requests)
    token_ids = generate_outputs[0].completions[0].token_ids if generate_outputs else None
    return forward_output.pooling_output, token_ids


def compare_with_reference(directory, job_config, config_values, model_class, head_task):
    """Return "invalid" if transformers cannot run the config, and otherwise "equal", "rejected" or "different"."""
    try:
        save_checkpoint(directory, config_values, model_class)
        expected, expected_token_ids = compute_reference(directory, model_class, head_task)
    except Exception:
        return "invalid"
    try:
        actual, token_ids = compute_native(job_config, head_task)
    except JobError:
        return "rejected"
    is_close = actual.size == expected.size and np.allclose(
        actual.reshape(expected.shape), expected, rtol=0, atol=1e-4 * np.abs(expected).max()
    )
    return "equal" if is_close and token_ids == expected_token_ids else "different"


@pytest.mark.parametrize("model_type", FAMILIES)
def test_changed_field_matches_transformers_or_is_rejected(tmp_path, model_type):
    job_config = build_job_config(tmp_path, "task=forward", "engine=native")
    config = transformers.AutoConfig.for_model(model_type, **COMMON_FIELDS, **BASE_FIELDS[model_type])
    results = {}
    for head_index, (head_task, class_name) in enumerate(FAMILIES[model_type].classes.items()):
        base_values = json.loads(config.to_json_string()) | {"architectures": [class_name]}
        model_class = getattr(transformers, class_name)
        assert compare_with_reference(tmp_path, job_config, base_values, model_class, head_task) == "equal"
        for name, value in list_changes(config, is_first_head=head_index == 0):
            values = base_values | {name: value}
            result = compare_with_reference(tmp_path, job_config, values, model_class, head_task)
            results[head_task, name, json.dumps(value)] = result

    assert [change for change, result in results.items() if result == "different"] == []
    harmless_results = {result for (_, name, _), result in results.items() if name in HARMLESS_UNDECLARED_FIELD_VALUES}
    assert harmless_results == {"equal"}
    equal_count = list(results.values()).count("equal")
    assert equal_count > 0.7 * len(results)  # rejecting everything must not pass
