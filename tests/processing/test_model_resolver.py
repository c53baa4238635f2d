"""Engine selection and the maximum sequence length, for config.json files that differ from the usual ones."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from support import tiny_models
from support.in_process_job import build_job_config, process_rows, resolve_model, run_rows

from orchestrator import JobError


@pytest.fixture
def edit_checkpoint(checkpoint, tmp_path):
    """A function that copies a tiny model with changed config.json fields, and returns the copy's directory."""

    def copy_with_fields(model_name, **fields):
        shutil.copytree(checkpoint(model_name), tmp_path, dirs_exist_ok=True)
        config_path = tmp_path / "config.json"
        config_path.write_text(json.dumps(json.loads(config_path.read_text()) | fields))
        return tmp_path

    return copy_with_fields


@torch.no_grad()
def assert_forward_matches_transformers(directory, auto_class, token_ids):
    (result,) = run_rows(directory, [{"input_ids": token_ids}], "task=forward")
    expected = auto_class.from_pretrained(directory)(torch.tensor([token_ids]))[0][0]
    np.testing.assert_allclose(result["logits"], expected, rtol=0, atol=1e-4 * float(expected.abs().max()))


@pytest.mark.parametrize(
    ("model_name", "fields", "reason"),
    [
        ("llama", {"is_causal": False}, "is_causal=False"),
        ("llama", {"sliding_window": 4}, "sliding_window=4"),
        ("llama", {"hidden_act": "quick_gelu"}, "quick_gelu"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx=True"),
    ],
)
def test_unsupported_field_falls_back_to_transformers(edit_checkpoint, model_name, fields, reason):
    directory = edit_checkpoint(model_name, **fields)
    model = resolve_model(directory)
    assert model.predicted_engine == "native"
    assert model.resolve_engine().name == "transformers"
    assert reason in model.unsupported_reason
    with pytest.raises(JobError, match=f"engine=native cannot run this model: .*{reason}"):
        resolve_model(directory, "engine=native").resolve_engine()


@pytest.mark.parametrize(
    "fields", [{"quantization_config": {"quant_method": "gptq"}}, {"configuration_files": ["config.4.0.0.json"]}]
)
def test_key_that_no_engine_supports_is_rejected_by_name(edit_checkpoint, fields):
    (key,) = fields
    with pytest.raises(JobError, match=f"config.json has {key}"):
        resolve_model(edit_checkpoint("llama", **fields))


def test_is_causal_false_uses_bidirectional_attention(edit_checkpoint):
    fields = {"use_sliding_window": False, "layer_types": None, "architectures": ["Qwen2Model"], "is_causal": False}
    assert_forward_matches_transformers(edit_checkpoint("qwen2", **fields), transformers.AutoModel, [5, 6, 7, 8])


def test_mistral_with_layer_types_runs_as_ministral(edit_checkpoint):
    directory = edit_checkpoint("mistral", layer_types=["sliding_attention", "full_attention"] * 2)
    assert_forward_matches_transformers(directory, transformers.AutoModelForCausalLM, list(range(3, 30)))


@pytest.mark.parametrize(
    "rope_parameters",
    [
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32},
        {"rope_type": "linear", "factor": 4.0},
    ],
)
def test_rope_scaling_extends_max_length(edit_checkpoint, rope_parameters):
    directory = edit_checkpoint("qwen2", max_position_embeddings=32, rope_parameters=rope_parameters)
    token_ids = [3 + position % (tiny_models.VOCAB_SIZE - 3) for position in range(129)]
    assert_forward_matches_transformers(directory, transformers.AutoModelForCausalLM, token_ids[:128])
    for engine in ("native", "transformers"):
        overrides = ["task=forward", f"engine={engine}"]
        model = resolve_model(directory, *overrides)
        (row,) = process_rows(build_job_config(directory, *overrides), model, [{"input_ids": token_ids}])
        assert "128" in row.error
