"""Shards a model across a replica's ranks with `deepspeed.init_inference`."""

from __future__ import annotations

from typing import Any

import deepspeed
import torch
import torch.distributed as dist

from orchestrator.engine.request import PoolingParams, Request
from orchestrator.errors import JobError
from orchestrator.external_engines.forward_pass import ForwardPass, PaddedLengths
from orchestrator.external_engines.loading import TransformersModel, summarize_error

_PROBE_TOKEN_IDS = [5, 6, 7]
_PROBE_TOLERANCES = {"float32": 1e-2, "float16": 0.1, "bfloat16": 0.25}  # relative to the largest output
_CAST_METHODS = ("half", "bfloat16", "float")


def shard_model(forward_pass: ForwardPass, engine_options: dict[str, Any], dtype: str, device: str) -> None:
    """Shard a model in host memory in place, and move this rank's shard to `device`.

    DeepSpeed's communication must be initialized. DeepSpeed selects the modules to shard by name, and a wrong
    selection can run without an error, so the outputs before and after sharding are compared.
    """
    model = forward_pass.model
    world_size = dist.get_world_size()
    injection_policy = _resolve_injection_policy(model, engine_options.get("injection_policy") or {})
    expected = _run_probe(forward_pass, "cpu")
    unsharded_parameter_count = _count_parameters(model)
    try:
        _init_inference(model, engine_options | {"injection_policy": injection_policy or None}, dtype, world_size)
        if world_size > 1 and _count_parameters(model) >= unsharded_parameter_count:
            raise ValueError("no weight was sharded")
        max_difference = (_run_probe(forward_pass, device) - expected).abs().max()
        is_close = max_difference <= _PROBE_TOLERANCES[dtype] * expected.abs().max()
        if expected.isfinite().all() and not is_close:
            raise ValueError(f"the outputs changed by {max_difference:.3g}")
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise JobError(
            f"DeepSpeed cannot split {type(model).__name__} across {world_size} ranks ({summarize_error(error)}); name "
            "each layer's output projections in engine.injection_policy, or use engine=auto, or replicas of one rank"
        ) from error


def _init_inference(model: TransformersModel, options: dict[str, Any], dtype: str, world_size: int) -> None:
    # The model already has `dtype`. DeepSpeed's cast would also round the tensors that transformers keeps in float32,
    # such as the RoPE frequencies, so the cast methods are shadowed during the call.
    for method_name in _CAST_METHODS:
        setattr(model, method_name, lambda: model)
    deepspeed.init_inference(model, dtype=getattr(torch, dtype), tensor_parallel={"tp_size": world_size}, **options)
    for method_name in _CAST_METHODS:
        delattr(model, method_name)


def _resolve_injection_policy(model: TransformersModel, policy: dict[str, list[str]]) -> dict[type, tuple[str, ...]]:
    """Replace class names by classes. They are looked up in the model, so that a config cannot import code."""
    module_classes = {type(module) for module in model.modules()}
    resolved_policy = {}
    for class_path, projection_names in policy.items():
        package_name, _, class_name = class_path.rpartition(".")
        matching_classes = [
            module_class
            for module_class in module_classes
            if module_class.__name__ == class_name and module_class.__module__.startswith(package_name)
        ]
        if not matching_classes:
            class_names = ", ".join(sorted(module_class.__name__ for module_class in module_classes))
            raise JobError(f"engine.injection_policy: the model has no {class_path}; its classes are {class_names}")
        resolved_policy[matching_classes[0]] = tuple(projection_names)
    return resolved_policy


def _run_probe(forward_pass: ForwardPass, device: str) -> torch.Tensor:
    """Return the model's outputs for one short request, as float32 in host memory."""
    config = forward_pass.model.config
    encoder_token_ids = []
    if config.is_encoder_decoder and forward_pass.head_kind == "labels":
        encoder_token_ids = [*_PROBE_TOKEN_IDS, config.eos_token_id]
    elif config.is_encoder_decoder and forward_pass.head_kind == "vocabulary":
        encoder_token_ids = _PROBE_TOKEN_IDS
    batch = [Request(0, encoder_token_ids, _PROBE_TOKEN_IDS, pooling_params=PoolingParams("forward", ()))]
    return forward_pass(forward_pass.build_inputs(batch, PaddedLengths.from_requests(batch), device)).float().cpu()


def _count_parameters(model: TransformersModel) -> int:
    return sum(parameter.numel() for _, parameter in model.named_parameters(remove_duplicate=False))
