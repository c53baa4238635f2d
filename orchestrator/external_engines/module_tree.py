"""Queries on the names of a model's modules and parameters."""

from __future__ import annotations

from collections.abc import Collection

from torch import nn


def is_descendant_or_self(name: str, module_name: str) -> bool:
    """Return whether `name` is `module_name` or one of its descendants."""
    return f"{name}.".startswith(f"{module_name}.")


def list_device_map_keys(module: nn.Module, separate_names: Collection[str], prefix: str = "") -> list[str]:
    """Return the fewest module and tensor names that contain each tensor once, in the model's order.

    No key is a proper ancestor of one of the `separate_names`, so each of those can have its own device.
    """
    direct_tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    keys = [prefix + name for name, _ in direct_tensors]
    for child_name, child in module.named_children():
        child_prefix = f"{prefix}{child_name}."
        if any(name.startswith(child_prefix) for name in separate_names):
            keys += list_device_map_keys(child, separate_names, child_prefix)
        elif _has_tensors(child):
            keys.append(prefix + child_name)
    return keys


def _has_tensors(module: nn.Module) -> bool:
    return bool([*module.parameters(), *module.buffers()])


def group_parameters(model: nn.Module, keys: Collection[str]) -> dict[str, list[nn.Parameter]]:
    """Return the parameters within each of the disjoint `keys`. A tied parameter appears under each of its names."""
    groups: dict[str, list[nn.Parameter]] = {key: [] for key in keys}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        key = name
        while key and key not in groups:
            key = key.rpartition(".")[0]
        if key:
            groups[key].append(parameter)
    return groups


def list_tied_names(model: nn.Module) -> list[str]:
    """Return a name for each owner of a tied parameter: the module's if it is a leaf, otherwise the parameter's."""
    names_by_parameter: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names_by_parameter.setdefault(parameter, []).append(name)
    tied_names = []
    for names in names_by_parameter.values():
        if len(names) == 1:
            continue
        for name in names:
            owner_name = name.rpartition(".")[0]
            has_children = bool(list(model.get_submodule(owner_name).children()))
            tied_names.append(name if has_children else owner_name)
    return tied_names
