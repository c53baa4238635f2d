"""The description of a model that the driver sends to the ranks of an external engine."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.model.formats.weight_file import WeightFile


class ExternalLoadConfig(NamedTuple):
    engine: str  # "transformers" or "deepspeed"
    model_directory: Path  # contains config.json and the weights
    architecture: str  # the name of a transformers model class or auto class
    head_kind: str  # "vocabulary", "labels" or "none"
    task: str
    trust_remote_code: bool
    engine_options: dict[str, Any]  # the `engine.*` keys that the user set
    is_encoder_only: bool = False  # only the encoder of an encoder-decoder model runs
    weight_files: tuple[WeightFile, ...] = ()  # must not change while the job runs
