"""Writes a checkpoint of seeded random weights, which every engine and strategy then loads like any other."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from orchestrator.model.formats.safetensors import StreamedTensor, serialize_safetensors

_CHUNK_ELEMENTS = 1 << 22
_WEIGHT_STD = 0.02


def write_random_weights(meta_model: Any, dtype: str, seed: int, path: Path) -> None:
    """Stream a safetensors file with the parameters of `meta_model`. Values depend only on `seed` and the name."""
    streams = (
        StreamedTensor(name, dtype, tuple(parameter.shape), _generate_chunks(name, parameter, seed))
        for name, parameter in meta_model.named_parameters()
    )
    with path.open("wb") as file:
        file.writelines(serialize_safetensors(streams))


def _generate_chunks(name: str, parameter: Tensor, seed: int) -> Iterator[Tensor]:
    tensor_seed = int.from_bytes(hashlib.sha256(f"{seed} {name}".encode()).digest()[:7])
    rng = torch.Generator().manual_seed(tensor_seed)
    is_norm_weight = parameter.ndim == 1 and name.endswith("weight")
    mean = 1.0 if is_norm_weight else 0.0
    for offset in range(0, parameter.numel(), _CHUNK_ELEMENTS):
        chunk = torch.empty(min(_CHUNK_ELEMENTS, parameter.numel() - offset))
        yield chunk.normal_(mean, _WEIGHT_STD, generator=rng)
