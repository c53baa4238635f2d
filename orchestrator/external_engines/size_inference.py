"""Counts the parameters of a transformers model, and estimates its KV cache, recurrent state and activations."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from torch import nn

from orchestrator.external_engines.loading import TransformersModel
from orchestrator.external_engines.module_tree import group_parameters
from orchestrator.model.external_sizes import ExternalModelSizes

_LAYER_TYPES_WITHOUT_KV_CACHE = {"linear_attention", "mamba", "conv", "recurrent", "mlp", "moe"}
_STATE_SIZE_KEYS = ("state_size", "mamba_d_state", "ssm_state_size", "linear_key_head_dim")


class LayerDimensions(NamedTuple):
    hidden_size: int
    intermediate_size: int
    head_count: int  # 1 for a model without attention
    kv_head_count: int
    head_dim: int


def get_positive_int(config: Any, *keys: str) -> int | None:
    """Return the value of the first of `keys` that is a positive integer in `config`."""
    for key in keys:
        value = getattr(config, key, None)
        if isinstance(value, int) and value > 0:
            return value
    return None


def list_layer_configs(model: TransformersModel) -> list[Any]:
    """Return each layer's config if they differ, as in Gemma 4, and otherwise only the text config."""
    text_config = model.config.get_text_config()
    return list(text_config.per_layer_config) if text_config.is_heterogeneous else [text_config]


def infer_layer_dimensions(model: TransformersModel, layer_names: Sequence[str], config: Any) -> LayerDimensions:
    """`config` is one of `list_layer_configs(model)`. The intermediate size is the largest of all layers."""
    hidden_size = getattr(config, "hidden_size", model.get_input_embeddings().embedding_dim)
    head_count = get_positive_int(config, "num_attention_heads") or 1
    kv_head_count = get_positive_int(config, "num_key_value_heads", "num_kv_heads") or head_count
    # Falcon's `new_decoder_architecture` ignores `multi_query`.
    if getattr(config, "multi_query", False) and not getattr(config, "new_decoder_architecture", False):
        kv_head_count = 1
    return LayerDimensions(
        hidden_size=hidden_size,
        intermediate_size=max(_infer_intermediate_size(model.get_submodule(name), config) for name in layer_names),
        head_count=head_count,
        kv_head_count=kv_head_count,
        head_dim=get_positive_int(config, "qk_head_dim", "head_dim", "d_kv") or hidden_size // head_count,
    )


def infer_model_sizes(
    model: TransformersModel, input_modules: Sequence[str], layer_names: Sequence[str], output_modules: Sequence[str]
) -> ExternalModelSizes:
    """The three sequences of names must together contain each tensor of `model` once."""
    parameter_counts = _count_parameters(model, [*input_modules, *layer_names, *output_modules])
    layers = {name: model.get_submodule(name) for name in layer_names}
    layer_configs = list_layer_configs(model)
    dimensions = infer_layer_dimensions(model, layer_names, layer_configs[0])
    kv_sizes = []
    for config in layer_configs:
        layer_dimensions = infer_layer_dimensions(model, layer_names[:1], config)
        kv_sizes.append(2 * layer_dimensions.kv_head_count * layer_dimensions.head_dim)
    return ExternalModelSizes(
        layer_parameter_counts=tuple(parameter_counts[name] for name in layers),
        shardable_parameter_counts=tuple(
            min(_count_matrix_parameters(layer), parameter_counts[name]) for name, layer in layers.items()
        ),
        input_parameter_count=sum(parameter_counts[name] for name in input_modules),
        output_parameter_count=sum(parameter_counts[name] for name in output_modules),
        embedding_parameter_count=model.get_input_embeddings().weight.numel(),
        # The gate, up and product tensors of the MLP, and the residual, norm and attention tensors.
        activation_elements_per_token=3 * dimensions.intermediate_size + 8 * dimensions.hidden_size,
        kv_elements_per_token=fmean(kv_sizes) * _compute_kv_layer_fraction(layer_configs[0]),
        state_elements_per_sequence=fmean(_count_state_elements(layer, layer_configs[0]) for layer in layers.values()),
    )


def _count_parameters(model: TransformersModel, keys: list[str]) -> dict[str, int]:
    """Return the number of parameters within each key. A tied parameter belongs to the first key that holds it."""
    counted_parameters: set[nn.Parameter] = set()
    counts = {}
    for key, parameters in group_parameters(model, keys).items():
        counts[key] = sum(parameter.numel() for parameter in set(parameters) - counted_parameters)
        counted_parameters.update(parameters)
    return counts


def _count_matrix_parameters(layer: nn.Module) -> int:
    return sum(parameter.numel() for parameter in layer.parameters() if parameter.ndim == 2)


def _infer_intermediate_size(layer: nn.Module, config: Any) -> int:
    """Estimate the MLP's width from the weight shapes. A 3-D weight is [experts, out_features, in_features]."""
    experts_per_token = get_positive_int(config, "num_experts_per_tok") or 1
    sizes = [max(parameter.shape) for parameter in layer.parameters() if parameter.ndim == 2]
    sizes += [experts_per_token * min(parameter.shape[1:]) for parameter in layer.parameters() if parameter.ndim == 3]
    return max(sizes, default=1)


def _compute_kv_layer_fraction(config: Any) -> float:
    """Return the fraction of the layers that keep a KV cache."""
    if not get_positive_int(config, "num_attention_heads"):
        return 0.0
    layer_types = getattr(config, "layer_types", None)
    if not layer_types:
        return 1.0
    return fmean(layer_type not in _LAYER_TYPES_WITHOUT_KV_CACHE for layer_type in layer_types)


def _count_state_elements(layer: nn.Module, config: Any) -> int:
    """Return an upper bound on the state of one sequence in a recurrent layer, from its depthwise convolution."""
    state_size = get_positive_int(config, *_STATE_SIZE_KEYS) or 0
    return sum(
        module.in_channels * (module.kernel_size[0] + state_size)
        for module in layer.modules()
        if isinstance(module, nn.Conv1d) and module.groups == module.in_channels
    )
