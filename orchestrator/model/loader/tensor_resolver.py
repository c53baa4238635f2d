"""Matches a checkpoint's tensors to those that a spec requires."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import replace

from orchestrator.errors import JobError
from orchestrator.model.formats.lazy_tensors import (
    FLOAT_ITEM_SIZES,
    FileTensor,
    LazyStateDict,
    LazyTensor,
    format_filenames,
    has_same_content,
)
from orchestrator.model.sharding import get_tensor_shapes
from orchestrator.model.spec import Head, Spec

_MAX_REPORTED_MISMATCHES = 8

ResolvedTensors = dict[str, LazyTensor]
"""Keyed by the spec's tensor names."""


def find_stored_name(spec: Spec, stored_names: Container[str], name: str) -> str | None:
    """Return the name under which the checkpoint stores the spec's tensor `name`, or None if it is missing."""
    candidates = _list_spellings(spec, [name, *get_aliases(spec, name)])
    return next((candidate for candidate in candidates if candidate in stored_names), None)


def get_aliases(spec: Spec, name: str) -> list[str]:
    return [alias for canonical_name, alias in spec.aliases if canonical_name == name]


def resolve_tensors(
    spec: Spec, stored_tensors: LazyStateDict, weight_map: Mapping[str, str]
) -> tuple[Spec, ResolvedTensors]:
    """Find and validate every tensor of `spec`. As in transformers, other stored tensors are ignored.

    Args:
        weight_map: The filename of each tensor according to the checkpoint's index, for error messages.

    Returns:
        `spec` with the head's tying, the head's bias and `stored_dtype` as the checkpoint has them, and the tensors.
    """
    embedding_name = f"{spec.embedding}.weight"
    embedding = _find_tensor(spec, stored_tensors, embedding_name)
    if embedding is None and spec.head.kind == "vocabulary" and spec.head.tied:
        embedding = _find_tensor(spec, stored_tensors, f"{spec.head.module}.weight")
    spec = replace(spec, head=_resolve_head(spec, stored_tensors, embedding))

    tensors = {}
    mismatches = []
    for name, shape in get_tensor_shapes(spec).items():
        tensor = embedding if name == embedding_name else _find_tensor(spec, stored_tensors, name)
        if isinstance(tensor, FileTensor) and name == spec.head.bias and tensor.shape == (1, *shape):
            tensor = replace(tensor, shape=shape, strides=tensor.strides[1:])  # BART's final_logits_bias
        if tensor is None:
            indexed_name = find_stored_name(spec, weight_map, name)
            location = f" from {weight_map[indexed_name]}" if indexed_name else ""
            mismatches.append(f"{name} is missing{location}")
        elif tensor.shape != shape:
            mismatches.append(f"{name} in {format_filenames(tensor)} has shape {list(tensor.shape)}, not {list(shape)}")
        elif tensor.dtype not in FLOAT_ITEM_SIZES:
            mismatches.append(f"{name} in {format_filenames(tensor)} has dtype {tensor.dtype}, not a float dtype")
        else:
            _validate_copies_equal(spec, stored_tensors, name)
            tensors[name] = tensor
    if mismatches:
        raise _make_mismatch_error(mismatches)
    matrix_dtypes = {tensor.dtype for tensor in tensors.values() if len(tensor.shape) == 2}
    stored_dtype = matrix_dtypes.pop() if len(matrix_dtypes) == 1 else "float32"
    return replace(spec, stored_dtype=stored_dtype), tensors


def _list_spellings(spec: Spec, names: list[str]) -> list[str]:
    """Return `names` and the legacy LayerNorm name of the first, each with and without `spec.base_prefix`."""
    legacy_name = names[0].replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")
    spellings = []
    for name in (*names, legacy_name):
        spellings += [name, name.removeprefix(spec.base_prefix), spec.base_prefix + name]
    return list(dict.fromkeys(spellings))


def _find_tensor(spec: Spec, stored_tensors: LazyStateDict, name: str) -> LazyTensor | None:
    stored_name = find_stored_name(spec, stored_tensors, name)
    return stored_tensors[stored_name] if stored_name else None


def _resolve_head(spec: Spec, stored_tensors: LazyStateDict, embedding: LazyTensor | None) -> Head:
    """As in transformers, a stored head that differs from the embedding is used even if the config ties them."""
    head = spec.head
    if head.kind == "vocabulary":
        weight_name = f"{head.module}.weight"
        weight = _find_tensor(spec, stored_tensors, weight_name)
        if weight:
            head = replace(head, tied=head.tied and embedding is not None and has_same_content(weight, embedding))
        elif weight_name in spec.optional:
            head = replace(head, tied=True)
    if head.bias in spec.optional and not _find_tensor(spec, stored_tensors, head.bias):
        head = replace(head, bias=None)
    return head


def _validate_copies_equal(spec: Spec, stored_tensors: LazyStateDict, name: str) -> None:
    """Reject a checkpoint that stores different values under names that the native engine loads as one tensor.

    An embedding's aliases are the encoder's and the decoder's copies, which transformers unties if they differ.
    """
    aliases = get_aliases(spec, name) if name == f"{spec.embedding}.weight" else []
    stored_names = [spelling for spelling in _list_spellings(spec, [name, *aliases]) if spelling in stored_tensors]
    for other_name in stored_names[1:]:
        if not has_same_content(stored_tensors[stored_names[0]], stored_tensors[other_name]):
            raise JobError(
                f"{stored_names[0]} and {other_name} in {format_filenames(stored_tensors[other_name])} differ, but "
                "the native engine loads them as one tensor; set engine=transformers"
            )


def _make_mismatch_error(mismatches: list[str]) -> JobError:
    lines = mismatches[:_MAX_REPORTED_MISMATCHES]
    if len(mismatches) > len(lines):
        lines.append(f"and {len(mismatches) - len(lines)} more")
    summary = "the weights do not match config.json and the task; change the task, or download the model again:"
    return JobError("\n  ".join([summary, *lines]))
