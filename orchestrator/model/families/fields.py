"""Helpers that translate the config fields that several families share. A user's family may import them."""

from __future__ import annotations

__lazy_modules__ = ["torch", "transformers.modeling_rope_utils"]

from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from orchestrator.errors import JobError
from orchestrator.model.spec import Head, Rotary

# transformers' activation name -> the kernels' name
_ACTIVATIONS = {
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn")


def activation(name: str) -> str:
    """Return the kernels' name for the transformers activation `name`."""
    if name not in _ACTIVATIONS:
        raise JobError(f"the activation {name!r} is not one of: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def decoder_head(config: Any, role: str) -> Head:
    """Return the head of a decoder-only model for the head task `role`."""
    if role == "classify":
        return Head("labels", "score", config.num_labels, reads="last")
    if role == "generate":
        return Head("vocabulary", "lm_head", tied=config.tie_word_embeddings)
    return Head("none")


def classifier(config: Any, dense: str, dense_activation: str, output: str, reads: str = "first") -> Head:
    """Return a classification head: the module `dense`, its activation, then the module `output`."""
    return Head(
        kind="labels",
        module=output,
        labels=config.num_labels,
        bias=f"{output}.bias",
        dense=dense,
        activation=dense_activation,
        reads=reads,
    )


def mask_head(config: Any, dense: str, dense_activation: str, norm: str, output: str) -> Head:
    """Return a masked LM head: the module `dense`, its activation, the module `norm`, then the module `output`."""
    return Head(
        kind="vocabulary",
        module=output,
        bias=f"{output}.bias",
        tied=config.tie_word_embeddings,
        dense=dense,
        activation=activation(dense_activation),
        norm=norm,
    )


def require(config: Any, **expected: Any) -> None:
    """Raise JobError if `config` sets a field to a value other than the one in `expected`."""
    for name, expected_value in expected.items():
        actual_value = getattr(config, name, expected_value)
        if actual_value != expected_value:
            raise JobError(f"config.json sets {name}={actual_value}, and only {expected_value} is supported")


def rotary(config: Any, head_dim: int) -> Rotary:
    """Return the RoPE frequencies that `config.rope_parameters` defines.

    "dynamic" scaling changes the frequencies only beyond `max_position_embeddings`, which no request exceeds.
    """
    parameters = config.rope_parameters
    if any(isinstance(value, dict) for value in parameters.values()):
        raise JobError("config.json sets rope_parameters per layer type, which is unsupported")
    rope_type = parameters.get("rope_type", "default")
    if rope_type not in _ROPE_TYPES:
        raise JobError(f"rope_type={rope_type!r} is not one of: {', '.join(_ROPE_TYPES)}")
    if rope_type != "default":
        frequencies, attention_factor = ROPE_INIT_FUNCTIONS[rope_type](config)
        return Rotary(tuple(frequencies.tolist()), attention_factor)
    rotary_dim = int(head_dim * parameters.get("partial_rotary_factor", 1))
    # Computed in float32, as in transformers: large positions amplify a rounding difference.
    exponents = torch.arange(0, rotary_dim, 2) / rotary_dim
    frequencies = 1 / parameters["rope_theta"] ** exponents
    return Rotary(tuple(frequencies.tolist()))


def decoder_classes(prefix: str) -> dict[str, str]:
    """Return the conventional transformers class names of a decoder-only model, keyed by head task."""
    return {
        "generate": f"{prefix}ForCausalLM",
        "classify": f"{prefix}ForSequenceClassification",
        "embed": f"{prefix}Model",
    }
