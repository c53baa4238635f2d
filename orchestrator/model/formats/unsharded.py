"""Files in which no tensor is split across ranks, as transformers and peft save them."""

from __future__ import annotations

__lazy_modules__ = ["orchestrator.model.formats.torch_pickle"]  # imports torch

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from orchestrator.model.formats.lazy_tensors import FileTensor, LazyStateDict
from orchestrator.model.formats.safetensors import read_safetensors_header
from orchestrator.model.formats.torch_pickle import read_torch_pickle


def read_unsharded(paths: Iterable[Path]) -> LazyStateDict:
    """Merge the tensors of `paths`. As in transformers, the last file wins if a name occurs twice."""
    tensors: LazyStateDict = {}
    for path in paths:
        tensors |= {name: value for name, value in read_state_dict(path).items() if isinstance(value, FileTensor)}
    return tensors


def read_state_dict(path: Path) -> dict[str, Any]:
    """Return the dictionary in a safetensors or `torch.save` file, with a `FileTensor` for each tensor."""
    if path.suffix == ".safetensors":
        return read_safetensors_header(path)
    return read_torch_pickle(path)
