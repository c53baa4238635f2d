"""Loads a model, or a pipeline stage's part of it, onto the planned devices through accelerate's device maps."""

from __future__ import annotations

import shutil
from collections.abc import Collection, Mapping
from pathlib import Path

import torch
from accelerate.hooks import remove_hook_from_module
from torch import nn

from orchestrator.external_engines.load_config import ExternalLoadConfig
from orchestrator.external_engines.loading import TransformersModel, build_meta_model, load_model, load_model_config
from orchestrator.external_engines.module_tree import (
    group_parameters,
    is_descendant_or_self,
    list_device_map_keys,
    list_tied_names,
)
from orchestrator.external_engines.weight_streaming import stream_from_disk, stream_from_host


def load_dispatched_model(
    load_config: ExternalLoadConfig,
    dtype: str,
    module_devices: Mapping[str, str],
    offloaded_modules: Collection[str],
    offload_directory: Path,
) -> TransformersModel:
    """Load the whole model in this process.

    `module_devices` gives the device that executes each module, and must cover the model. The weights of
    `offloaded_modules` are fetched for each forward pass: from host memory on a GPU, and from disk on a CPU.
    `offload_directory` receives the disk-offloaded weights that cannot be read directly from the checkpoint.
    """
    devices = set(module_devices.values())
    if len(devices) == 1 and not offloaded_modules:
        return load_model(load_config, dtype, device_map={"": devices.pop()})

    meta_model = build_meta_model(load_config, load_model_config(load_config))
    execution_devices, offloaded_keys = assign_devices(meta_model, module_devices, offloaded_modules)
    is_on_cpu = devices == {"cpu"}
    device_map = execution_devices | dict.fromkeys(offloaded_keys, "disk" if is_on_cpu else "cpu")
    model = load_model(load_config, dtype, device_map=device_map, offload_folder=offload_directory)

    modules = dict(model.named_modules(remove_duplicate=False))
    streamed_modules = {modules[key]: execution_devices[key] for key in offloaded_keys if key in modules}
    if is_on_cpu:
        stream_from_disk(streamed_modules)
    else:
        stream_from_host(streamed_modules)
    return model


def assign_devices(
    model: nn.Module, module_devices: Mapping[str, str], offloaded_modules: Collection[str]
) -> tuple[dict[str, str], list[str]]:
    """Return the execution device of each device map key, and the keys to offload.

    A tied parameter has one storage. The modules that own it therefore execute on the first one's device, and are all
    offloaded if one is.
    """
    tied_names = [
        name
        for name in list_tied_names(model)
        if not any(is_descendant_or_self(name, module_name) for module_name in offloaded_modules)
    ]
    device_map_keys = list_device_map_keys(model, {*module_devices, *tied_names})
    offloaded_parameters = {
        parameter for name in offloaded_modules for parameter in model.get_submodule(name).parameters()
    }
    parameter_devices: dict[nn.Parameter, str] = {}
    execution_devices = {}
    offloaded_keys = []
    for key, parameters in group_parameters(model, device_map_keys).items():
        planned_device = next(device for name, device in module_devices.items() if is_descendant_or_self(key, name))
        tied_devices = (parameter_devices[parameter] for parameter in parameters if parameter in parameter_devices)
        execution_devices[key] = next(tied_devices, planned_device)
        parameter_devices |= dict.fromkeys(parameters, execution_devices[key])
        if not offloaded_parameters.isdisjoint(parameters):
            offloaded_keys.append(key)
    return execution_devices, offloaded_keys


def load_pipeline_stage(
    load_config: ExternalLoadConfig, dtype: str, device: str, remote_layers: Collection[str], offload_directory: Path
) -> TransformersModel:
    """Load all but `remote_layers`, whose weights become placeholders with the shapes that tracing needs."""
    meta_model = build_meta_model(load_config, load_model_config(load_config))
    parameter_groups = group_parameters(meta_model, list_device_map_keys(meta_model, remote_layers))
    local_parameters = {
        parameter
        for key, parameters in parameter_groups.items()
        if key not in remote_layers
        for parameter in parameters
    }
    device_map = {
        key: "disk" if key in remote_layers and local_parameters.isdisjoint(parameters) else device
        for key, parameters in parameter_groups.items()
    }
    model = load_model(load_config, dtype, device_map=device_map, offload_folder=offload_directory)
    remove_hook_from_module(model, recurse=True)
    shutil.rmtree(offload_directory, ignore_errors=True)
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.is_meta:
                # NaN, so that a stage that does read a placeholder gives error rows instead of wrong results.
                placeholder = torch.full((), torch.nan, dtype=parameter.dtype, device=device).expand(parameter.shape)
                setattr(module, name, nn.Parameter(placeholder, requires_grad=False))
    return model
