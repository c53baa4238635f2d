"""Tiny random checkpoints of models that only the external engines run, and comparisons with transformers."""

import re
from functools import cache
from pathlib import Path

import pytest
import torch
import transformers as hf

from orchestrator import Orchestrator
from orchestrator.errors import JobError
from orchestrator.external_engines.load_config import ExternalLoadConfig
from support import tiny_models

T5_INJECTION_POLICY = "engine.injection_policy={T5Block:[SelfAttention.o,EncDecAttention.o,DenseReluDense.wo]}"
LONGROPE_THRESHOLD = 12
MIXED_GENERATION_SETTINGS = [
    {"max_new_tokens": 12},
    {"max_new_tokens": 5, "num_beams": 3, "num_return_sequences": 2},
    {"max_new_tokens": 16, "repetition_penalty": 1.5, "min_new_tokens": 6},
    {"max_new_tokens": 9, "num_beams": 4, "no_repeat_ngram_size": 2, "length_penalty": 2.0},
]

_SIZES = {"vocab_size": tiny_models.VOCAB_SIZE, "hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4}
_DECODER = _SIZES | {"eos_token_id": tiny_models.EOS_TOKEN_ID, "bos_token_id": 2, "pad_token_id": 0}
_GATED_DECODER = _DECODER | {"intermediate_size": 48, "num_key_value_heads": 2}
_RELATIVE_ATTENTION = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 16}
_LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_LARGE_HIDDEN_SIZE = 512  # a layer then has several MiB, which exceeds the rounding of a memory budget

MODEL_FACTORIES = {
    "deberta": lambda: hf.DebertaV2ForMaskedLM(
        hf.DebertaV2Config(intermediate_size=50, **_RELATIVE_ATTENTION, **_SIZES)
    ),
    "convbert": lambda: hf.ConvBertForMaskedLM(hf.ConvBertConfig(embedding_size=32, intermediate_size=50, **_SIZES)),
    "tied_bert": lambda: hf.BertForMaskedLM(hf.BertConfig(intermediate_size=50, **_SIZES)),
    "classifier_without_pad_token": lambda: hf.GPT2ForSequenceClassification(hf.GPT2Config(**_SIZES)),
    "falcon": lambda: hf.FalconForCausalLM(hf.FalconConfig(max_position_embeddings=48, **_DECODER)),
    "large_mamba": lambda: hf.MambaForCausalLM(
        hf.MambaConfig(hidden_size=_LARGE_HIDDEN_SIZE, num_hidden_layers=4, vocab_size=tiny_models.VOCAB_SIZE)
    ),
    "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(num_local_experts=4, **_GATED_DECODER)),
    "phi3": lambda: hf.Phi3ForCausalLM(
        hf.Phi3Config(
            max_position_embeddings=96,
            original_max_position_embeddings=LONGROPE_THRESHOLD,
            rope_parameters=dict(_LONGROPE),
            **_GATED_DECODER,
        )
    ),
    "llava": lambda: hf.LlavaForConditionalGeneration(
        hf.LlavaConfig(
            text_config=hf.LlamaConfig(**_GATED_DECODER),
            vision_config=hf.CLIPVisionConfig(image_size=8, patch_size=4, **_VISION),
        )
    ),
}


def save_model(name, directory):
    """Save the model of that name in `MODEL_FACTORIES`, and return the directory as a string."""
    torch.manual_seed(0)
    model = MODEL_FACTORIES[name]()
    std = 0.05 if name.startswith("large_") else 0.2
    for parameter_name, parameter in model.named_parameters():
        is_norm_weight = parameter.ndim == 1 and parameter_name.endswith("weight")
        parameter.data.normal_(1.0 if is_norm_weight else 0.0, std)
    model.save_pretrained(directory)
    return str(directory)


def make_load_config(architecture, directory="", head_kind="vocabulary", **engine_options):
    return ExternalLoadConfig(
        "transformers", Path(directory), architecture, head_kind, "forward", False, engine_options
    )


def open_model(directory, overrides):
    return Orchestrator([f"model.name={directory}", *overrides.split()])


def find_min_memory_override(directory, overrides):
    """Return the smallest `planner.memory=...` that the planner accepts, from its error message."""
    with pytest.raises(JobError, match="does not fit") as error:
        open_model(directory, f"{overrides} planner.memory=1MiB")
    (override,) = re.findall(r"planner.memory=\d+MiB", str(error.value))
    return override


@cache
def load_reference_model(directory):
    """Load the checkpoint's own class with plain transformers, on the CPU."""
    architecture = hf.AutoConfig.from_pretrained(directory).architectures[0]
    return getattr(hf, architecture).from_pretrained(directory).eval().requires_grad_(False)


def assert_logits_close(actual, expected, tolerance=1e-4):
    """`tolerance` is relative to the largest expected logit."""
    actual = torch.as_tensor(actual).float().cpu().view_as(expected)
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * float(expected.abs().max()))


def check_logits(model, directory, prompts, tolerance=1e-4):
    """Compare `task=forward` with transformers on each prompt alone."""
    reference_model = load_reference_model(directory)
    rows = [{"input_ids": token_ids} for token_ids in prompts]
    if reference_model.config.is_encoder_decoder:
        rows = [row | {"decoder_input_ids": [0, *row["input_ids"][::3]]} for row in rows]
    for row, result in zip(rows, model.run(rows), strict=True):
        assert "error" not in result, result
        expected = reference_model(**{name: torch.tensor([token_ids]) for name, token_ids in row.items()}).logits[0]
        assert_logits_close(result["logits"], expected, tolerance)


def check_generated_tokens(model, directory, row_settings):
    """Generate from one random prompt for each of `row_settings`, and compare with transformers on each alone."""
    prompts = tiny_models.make_prompts(len(row_settings), max_length=30)
    rows = [
        {"input_ids": token_ids, "generation": settings}
        for token_ids, settings in zip(prompts, row_settings, strict=True)
    ]
    for row, result in zip(rows, model.run(rows), strict=True):
        assert "error" not in result, result
        expected = tiny_models.generate_reference(directory, row["input_ids"], **row["generation"])
        assert tiny_models.get_output_sequences(result) == expected, row
