"""Merges a LoRA adapter saved by peft into a model's lazy tensors."""

from __future__ import annotations

import re
from collections.abc import Container
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from orchestrator.errors import JobError
from orchestrator.model import sharding
from orchestrator.model.formats.lazy_tensors import (
    LazyStateDict,
    LazyTensor,
    LoraMergedTensor,
    has_same_content,
    transpose_tensor,
)
from orchestrator.model.formats.lora_config import MERGE_HINT, parse_lora_config
from orchestrator.model.formats.unsharded import read_unsharded
from orchestrator.model.formats.weight_file import WeightFile, check_files_unchanged
from orchestrator.model.loader.repository import ModelFiles, open_repository
from orchestrator.model.loader.tensor_resolver import find_stored_name
from orchestrator.model.spec import Spec

_CONFIG_FILE = "adapter_config.json"
_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")  # in order of precedence
_SHARED_EMBEDDING_SUFFIXES = ("shared.weight", "embed_tokens.weight")
_FACTOR_PATTERN = re.compile(r"(?P<module>.*)\.lora_(?P<embedding>embedding_)?(?P<factor>[AB])(?:\.weight)?")


class _LoraTarget(NamedTuple):
    module: str
    is_embedding: bool


class _AdapterTensors(NamedTuple):
    """Tensor names are the base model's."""

    factors: dict[_LoraTarget, LazyStateDict]  # "A" is [LoRA rank, in_features], "B" is [out_features, LoRA rank]
    module_copies: LazyStateDict  # of `modules_to_save`; peft loads them into copies of the modules, which unties them
    base_overrides: LazyStateDict  # peft loads these into the base model's parameters, which stay tied


def select_adapter(model_files: ModelFiles, adapter_name: str | None) -> LoraAdapter | None:
    """Return the adapter of `model.adapter=adapter_name`.

    An adapter among the model's own files is rejected unless `adapter_name` is set. transformers applies it only if
    peft is installed, and the weights next to it may already include it, so neither reading is a safe default.
    """
    if adapter_name:
        return LoraAdapter(adapter_name)
    if model_files.is_present(_CONFIG_FILE):
        raise JobError(
            f"model.name: {model_files.name} contains an adapter ({_CONFIG_FILE}). To apply it, set "
            f"model.adapter={model_files.name} and model.name to the unmerged base model, which may be the same. "
            f"If the weights are already merged, use a copy of the model without {_CONFIG_FILE}"
        )
    return None


class LoraAdapter:
    def __init__(self, name: str) -> None:
        self._repository = open_repository("model.adapter", name, revision=None, entry_filenames=[_CONFIG_FILE])
        content = self._repository.read_json(_CONFIG_FILE)
        if content is None:
            raise JobError(f"model.adapter: {name} has no {_CONFIG_FILE}; use an adapter saved by peft")
        self._config = parse_lora_config(name, content)

    @property
    def paths(self) -> list[Path]:
        """The config file and the weight file, which is downloaded on first access."""
        return [self._repository.directory / _CONFIG_FILE, self._weight_file.path]

    def merge_into(self, spec: Spec, base_tensors: LazyStateDict, is_encoder_decoder: bool) -> LazyStateDict:
        """Return `base_tensors` with the adapter applied."""
        adapter_tensors = self._read_tensors(spec)
        tensors = dict(base_tensors)
        tied_names = _add_tied_tensors(spec, tensors)
        if is_encoder_decoder:
            _remove_embedding_copies(spec, base_tensors, adapter_tensors)
        # For an external engine's model only a classifier may be new: other tensors may be stored under legacy names.
        has_known_names = not spec.outer_modules or spec.head.kind == "labels"
        addable_names = sharding.get_tensor_shapes(spec) if has_known_names else {}
        for name, tensor in adapter_tensors.base_overrides.items():
            target_name = self._find_target_name(spec, tensors, name, addable_names)
            if target_name:
                tensors |= dict.fromkeys(tied_names if target_name in tied_names else [target_name], tensor)
        for name, tensor in adapter_tensors.module_copies.items():
            target_name = self._find_target_name(spec, tensors, name, addable_names)
            if target_name:
                tensors[target_name] = tensor
        transposed_by_module = _get_transposed_flags(spec)
        for (module, is_embedding), factors in adapter_tensors.factors.items():
            target_name = self._find_target_name(spec, tensors, f"{module}.weight")
            if target_name:
                is_transposed = is_embedding or transposed_by_module.get(module.removeprefix(spec.base_prefix))
                tensors[target_name] = self._merge_factors(module, tensors[target_name], factors, is_transposed)
        return tensors

    def _find_target_name(
        self, spec: Spec, tensors: LazyStateDict, name: str, addable_names: Container[str] = ()
    ) -> str | None:
        """Return the key in `tensors` that the adapter's tensor `name` updates or adds, or None to skip it."""
        stored_name = find_stored_name(spec, tensors, name)
        if stored_name:
            return stored_name
        if name in addable_names:
            return name
        if spec.head.kind == "none" and name.count(".") == 1:  # a head that this task does not use
            return None
        raise self._make_mismatch_error(f"the model has no {name}")

    @cached_property
    def _weight_file(self) -> WeightFile:
        filename = next(filter(self._repository.is_present, _WEIGHT_FILES), _WEIGHT_FILES[0])
        (path,) = self._repository.require_files([filename])
        return WeightFile.from_path(path)

    def _read_tensors(self, spec: Spec) -> _AdapterTensors:
        state_dict = read_unsharded([self._weight_file.path])
        check_files_unchanged([self._weight_file])
        adapter_tensors = _AdapterTensors(factors={}, module_copies={}, base_overrides={})
        for key, tensor in state_dict.items():
            name = key.removeprefix("base_model.model.").replace(".base_layer.", ".")
            match = _FACTOR_PATTERN.fullmatch(name)
            if match:
                self._validate_target_module(spec, match["module"])
                target = _LoraTarget(match["module"], is_embedding=bool(match["embedding"]))
                adapter_tensors.factors.setdefault(target, {})[match["factor"]] = tensor
            elif self._config.is_module_to_save(name) and ".base_layer." not in key:
                adapter_tensors.module_copies[name] = tensor
            else:
                adapter_tensors.base_overrides[name] = tensor
        if not adapter_tensors.factors:
            raise JobError(f"{self._weight_file.path} contains no LoRA weights; save the adapter again")
        return adapter_tensors

    def _validate_target_module(self, spec: Spec, module: str) -> None:
        """Reject factors that peft would silently drop."""
        if self._config.ensure_weight_tying and module in (spec.embedding, spec.head.module):
            return  # peft adds the tied module to the targets
        excluding_key = self._config.find_excluding_key(module)
        if excluding_key:
            raise JobError(
                f"{self._weight_file.path} has LoRA weights for {module}, which {excluding_key} in {_CONFIG_FILE} "
                "excludes; restore the config that was saved with them, or load and save the adapter with peft"
            )

    def _merge_factors(
        self, module: str, base: LazyTensor, factors: LazyStateDict, is_transposed: bool | None
    ) -> LoraMergedTensor:
        """`is_transposed` is whether `base` is [in_features, out_features], or None if the spec does not say."""
        lora_rank = self._config.get_lora_rank(module)
        lora_a = factors.get("A")
        lora_b = factors.get("B")
        if not lora_a or not lora_b or lora_a.shape[:-1] != (lora_rank,) or lora_b.shape[1:] != (lora_rank,):
            raise JobError(
                f"{self._weight_file.path} lacks the two factors of rank {lora_rank} for {module}; "
                "save the adapter again"
            )
        delta_shape = (lora_b.shape[0], lora_a.shape[1])
        if is_transposed is None:
            is_square = delta_shape[0] == delta_shape[1]
            is_transposed = bool(self._config.fan_in_fan_out) if is_square else delta_shape != base.shape
        if is_transposed:
            delta_shape = delta_shape[::-1]
        if delta_shape != base.shape:
            raise self._make_mismatch_error(
                f"its {module} has shape {list(delta_shape)}, and the model's has {list(base.shape)}"
            )
        left_factor = transpose_tensor(lora_a) if is_transposed else lora_b
        right_factor = transpose_tensor(lora_b) if is_transposed else lora_a
        scaling = self._config.compute_scaling(module)
        return LoraMergedTensor("float32", base.shape, base, left_factor, right_factor, scaling)

    def _make_mismatch_error(self, cause: str) -> JobError:
        base_model = self._config.base_model_name_or_path or "its base model"
        return JobError(
            f"the adapter {self._repository.name} does not match the model: {cause}. "
            f"Set model.name to {base_model}, and model.architecture to the class that it was trained with"
        )


def _remove_embedding_copies(spec: Spec, base_tensors: LazyStateDict, adapter_tensors: _AdapterTensors) -> None:
    """Remove unmodified copies of an encoder-decoder's embedding from `adapter_tensors`. Reject modified ones."""
    embedding_name = find_stored_name(spec, base_tensors, f"{spec.embedding}.weight")
    modified_names = [f"{target.module}.weight" for target in adapter_tensors.factors]
    for replacements in (adapter_tensors.base_overrides, adapter_tensors.module_copies):
        for name in [name for name in replacements if name.endswith(_SHARED_EMBEDDING_SUFFIXES)]:
            replacement = replacements.pop(name)
            if not embedding_name or not has_same_content(replacement, base_tensors[embedding_name]):
                modified_names.append(name)
    for name in modified_names:
        if name.endswith(_SHARED_EMBEDDING_SUFFIXES):
            raise JobError(
                f"the adapter changes {name}, but the encoder and the decoder share one embedding; {MERGE_HINT}"
            )


def _add_tied_tensors(spec: Spec, tensors: LazyStateDict) -> list[str]:
    """Give a tied embedding and head one entry each in `tensors`, because an adapter may change only one of them.

    Returns their names, or an empty list if they are not tied.
    """
    embedding_name = f"{spec.embedding}.weight"
    head_name = f"{spec.head.module}.weight"
    stored_embedding_name = find_stored_name(spec, tensors, embedding_name)
    stored_head_name = find_stored_name(spec, tensors, head_name)
    stored_tensors = [tensors[name] for name in (stored_embedding_name, stored_head_name) if name]
    is_tied = spec.head.tied or (head_name in spec.optional and not stored_head_name)
    if not is_tied or not stored_tensors or not has_same_content(stored_tensors[0], stored_tensors[-1]):
        return []
    tied_names = [stored_embedding_name or embedding_name, stored_head_name or head_name]
    tensors |= dict.fromkeys(tied_names, stored_tensors[0])
    return tied_names


def _get_transposed_flags(spec: Spec) -> dict[str, bool]:
    """Return whether each layer's linear module is stored as [in_features, out_features].

    As in peft, the module's type takes precedence over `fan_in_fan_out`.
    """
    return {
        weight_slice.module.removeprefix(spec.base_prefix): weight_slice.transposed
        for linear in sharding.iterate_layer_linears(spec)
        for weight_slice in linear.slices
    }
