"""Fetches the weights of offloaded modules for the duration of each forward call.

accelerate's own hooks fetch the weights of one leaf module when that leaf is called. That fails for a layer that reads
a child's weight without calling the child, as Mamba does, so these hooks fetch all weights of the offloaded module.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from accelerate.hooks import remove_hook_from_module
from accelerate.utils import send_to_device
from torch import Tensor, nn


class _StreamedWeight(NamedTuple):
    owner: nn.Module
    name: str  # of the parameter in `owner`
    fetch_tensor: Callable[[], Tensor]  # returns it on the execution device


def stream_from_disk(modules: Collection[nn.Module]) -> None:
    """Replace accelerate's hooks in `modules`, which it has offloaded to disk."""
    for module in modules:
        weights = []
        for owner, name in _iterate_parameters(module):
            accelerate_hook: Any = owner._hf_hook
            weights.append(_StreamedWeight(owner, name, partial(accelerate_hook.weights_map.__getitem__, name)))
        remove_hook_from_module(module, recurse=True)
        _register_hooks(module, weights, "cpu")


def stream_from_host(module_devices: Mapping[nn.Module, str]) -> None:
    """Replace accelerate's hooks in modules that it keeps in host memory. Each executes on the given GPU."""
    for module in module_devices:
        remove_hook_from_module(module, recurse=True)  # which puts the host tensors back in the module
    pinned_tensors: dict[int, Tensor] = {}  # by the address of the original, so that a tied weight is pinned once
    for module, device in module_devices.items():
        weights = []
        for owner, name in _iterate_parameters(module):
            host_tensor = owner.get_parameter(name).data
            if host_tensor.data_ptr() not in pinned_tensors:
                pinned_tensors[host_tensor.data_ptr()] = host_tensor.cpu().pin_memory()
            fetch_tensor = partial(pinned_tensors[host_tensor.data_ptr()].to, device, non_blocking=True)
            weights.append(_StreamedWeight(owner, name, fetch_tensor))
        for owner in module.modules():
            for name, buffer in list(owner.named_buffers(recurse=False)):
                setattr(owner, name, buffer.to(device))
        _register_hooks(module, weights, device)


def _iterate_parameters(module: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    for owner in module.modules():
        for name, _ in owner.named_parameters(recurse=False):
            yield owner, name


def _register_hooks(module: nn.Module, weights: list[_StreamedWeight], device: str) -> None:
    """Between forward calls, the parameters are meta tensors, which transformers recognizes as offloaded."""
    placeholders = [
        nn.Parameter(torch.empty_like(weight.owner.get_parameter(weight.name), device="meta"), requires_grad=False)
        for weight in weights
    ]

    def fetch_weights(_module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        for weight in weights:
            setattr(weight.owner, weight.name, nn.Parameter(weight.fetch_tensor(), requires_grad=False))
        return send_to_device(args, device), send_to_device(kwargs, device)

    def release_weights(*_: Any) -> None:
        for weight, placeholder in zip(weights, placeholders, strict=True):
            setattr(weight.owner, weight.name, placeholder)

    release_weights()
    module.register_forward_pre_hook(fetch_weights, with_kwargs=True)
    module.register_forward_hook(release_weights, always_call=True)
