"""Infers, for any transformers model, a spec that has the sizes for planning and no forward pass."""

from __future__ import annotations

__lazy_modules__ = ["transformers.models.auto.modeling_auto"]

from typing import Any

from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from orchestrator.errors import JobError
from orchestrator.external_engines.load_config import ExternalLoadConfig
from orchestrator.external_engines.loading import TransformersModel, build_meta_model
from orchestrator.external_engines.module_tree import is_descendant_or_self, list_device_map_keys
from orchestrator.external_engines.size_inference import (
    get_positive_int,
    infer_layer_dimensions,
    infer_model_sizes,
    list_layer_configs,
)
from orchestrator.model.spec import Attention, FeedForward, Head, Projection, Spec, Stack

_UNNAMED_PROJECTION = Projection("")
_UNNAMED_ATTENTION = Attention("", _UNNAMED_PROJECTION, _UNNAMED_PROJECTION, _UNNAMED_PROJECTION, _UNNAMED_PROJECTION)
_UNNAMED_FEED_FORWARD = FeedForward("", _UNNAMED_PROJECTION, _UNNAMED_PROJECTION)


def infer_model_spec(load_config: ExternalLoadConfig, model_config: Any) -> Spec:
    if load_config.engine_options.get("replace_with_kernel_inject"):
        raise JobError(
            "DeepSpeed cannot inject its kernels in this engine: it has none for CPU, and its CUDA kernels keep a "
            "private KV cache that the sampler cannot reorder; set engine.replace_with_kernel_inject=false"
        )
    model = build_meta_model(load_config, model_config)
    embedding = _get_token_embedding(model)
    embedding_name = next(name for name, module in model.named_modules() if module is embedding)
    layer_names = _find_layer_names(model, load_config)
    head = _infer_head(model, load_config.head_kind, embedding)

    device_map_keys = list_device_map_keys(model, {*layer_names, embedding_name, head.module})
    first_layer_index = device_map_keys.index(layer_names[0])
    input_modules = tuple(device_map_keys[:first_layer_index])
    output_modules = tuple(key for key in device_map_keys[first_layer_index:] if key not in layer_names)

    first_layer_config = list_layer_configs(model)[0]
    dimensions = infer_layer_dimensions(model, layer_names, first_layer_config)
    stack = Stack(
        blocks="",
        layers=len(layer_names),
        causal=_is_causal(model, load_config),
        attention=_UNNAMED_ATTENTION,
        feed_forward=_UNNAMED_FEED_FORWARD,
        block_names=tuple(layer_names),
    )
    return Spec(
        stacks=(stack,),
        embedding=embedding_name,
        head=head,
        vocabulary=embedding.num_embeddings,
        hidden=dimensions.hidden_size,
        inner=dimensions.intermediate_size,
        heads=dimensions.head_count,
        kv_heads=dimensions.kv_head_count,
        head_dim=dimensions.head_dim,
        activation="none",
        layer_norm=False,
        epsilon=0.0,
        attention_scale=1.0,
        context=_infer_context_length(model, first_layer_config),
        base_prefix=f"{model.base_model_prefix}.",
        outer_modules=(input_modules, output_modules),
        external_sizes=infer_model_sizes(model, input_modules, layer_names, output_modules),
    )


def _get_token_embedding(model: TransformersModel) -> nn.Embedding:
    try:
        embedding = model.get_input_embeddings()
    except NotImplementedError:
        embedding = None
    if model.main_input_name != "input_ids" or not isinstance(embedding, nn.Embedding):
        raise JobError(f"{type(model).__name__} does not take input_ids; only text models can be run")
    return embedding


def _get_text_module(model: TransformersModel, load_config: ExternalLoadConfig) -> nn.Module:
    """Return the submodule that contains all the layers that run on text."""
    if model.config.is_encoder_decoder:
        return model.get_encoder() if load_config.is_encoder_only else model
    is_multimodal = model.config.get_text_config() is not model.config
    return model.get_decoder() if is_multimodal else model


def _find_layer_names(model: TransformersModel, load_config: ExternalLoadConfig) -> list[str]:
    """Return the names of the outermost repeated modules."""
    text_modules = list(_get_text_module(model, load_config).modules())
    requested_classes = load_config.engine_options.get("no_split_module_classes")
    if requested_classes:
        present_classes = {type(module).__name__ for module in text_modules}
        unknown_classes = set(requested_classes) - present_classes
        if unknown_classes:
            raise JobError(
                f"engine.no_split_module_classes: the model has no {', '.join(sorted(unknown_classes))}; "
                f"its classes are {', '.join(sorted(present_classes))}"
            )
        layers = {module for module in text_modules if type(module).__name__ in requested_classes}
    else:
        # `_no_split_modules` also names embeddings, which are in no `ModuleList`.
        list_members = {child for module in text_modules if isinstance(module, nn.ModuleList) for child in module}
        no_split_classes = model._no_split_modules or ()
        layers = {module for module in list_members if type(module).__name__ in no_split_classes} or list_members

    layer_names: list[str] = []
    for name, module in model.named_modules():
        is_nested = bool(layer_names) and is_descendant_or_self(name, layer_names[-1])
        if module in layers and not is_nested and list(module.parameters()):
            layer_names.append(name)
    if not layer_names:
        raise JobError(
            f"{type(model).__name__} has no ModuleList of layers; name their classes in engine.no_split_module_classes"
        )
    return layer_names


def _infer_head(model: TransformersModel, head_kind: str, embedding: nn.Embedding) -> Head:
    if head_kind == "none":
        return Head("none")
    is_classifier = head_kind == "labels"
    label_count = model.config.num_labels if is_classifier else 0
    linear_names = {module: name for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    output_linear = None if is_classifier else model.get_output_embeddings()
    if output_linear is None:
        output_size = label_count or embedding.num_embeddings
        output_linear = next((linear for linear in reversed(linear_names) if linear.out_features == output_size), None)
    if output_linear not in linear_names:  # the model multiplies by the embedding matrix directly
        return Head(head_kind, labels=label_count, tied=not is_classifier)
    is_tied = output_linear.weight is embedding.weight
    return Head(head_kind, module=linear_names[output_linear], labels=label_count, tied=is_tied)


def _is_causal(model: TransformersModel, load_config: ExternalLoadConfig) -> bool:
    config = model.config
    if config.is_encoder_decoder:
        return not load_config.is_encoder_only
    if getattr(config.get_text_config(), "is_causal", True) is False and load_config.task != "generate":
        return False
    if config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return bool(getattr(config, "is_decoder", False))
    return model.can_generate() or config.get_text_config().model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def _infer_context_length(model: TransformersModel, config: Any) -> int | None:
    for name, module in model.named_modules():
        # In RoBERTa-style models, position ids start after `padding_idx`.
        if name.endswith("position_embeddings") and isinstance(module, nn.Embedding) and module.padding_idx is not None:
            return module.num_embeddings - module.padding_idx - 1
    return get_positive_int(config, "max_position_embeddings", "max_seq_len")
