"""The JSON that lists a checkpoint's files for `deepspeed.init_inference`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from orchestrator.errors import JobError
from orchestrator.model.loader.repository import read_json_file

_Filenames = Annotated[list[str], Field(min_length=1)]


class TensorParallelFiles(BaseModel):
    model_config = ConfigDict(extra="forbid")

    tp: _Filenames  # the file at index `partition * tp_size + rank` belongs to `rank`
    non_tp: list[str] = []


class DeepSpeedCheckpointConfig(BaseModel):
    """The field names are DeepSpeed's JSON keys."""

    model_config = ConfigDict(extra="forbid")

    type: Annotated[Literal["bloom", "ds_model", "megatron"], BeforeValidator(lambda value: str(value).lower())]
    checkpoints: _Filenames | TensorParallelFiles
    version: float | None = None
    parallelization: Literal["pp", "tp"] = "pp"  # "pp" means unsharded tensors, not pipeline parallelism
    tp_size: Annotated[int, Field(ge=0)] = 0
    mp_size: Annotated[int, Field(ge=0)] = 0
    base_dir: str | None = None
    dtype: str | None = None

    @property
    def sharded_filenames(self) -> list[str]:
        """The files that contain tensor-parallel shards."""
        if isinstance(self.checkpoints, TensorParallelFiles):
            return self.checkpoints.tp
        return self.checkpoints if self.type == "megatron" or self.parallelization == "tp" else []

    @property
    def filenames(self) -> list[str]:
        """All files, starting with `sharded_filenames`."""
        if isinstance(self.checkpoints, TensorParallelFiles):
            return self.checkpoints.tp + self.checkpoints.non_tp
        return self.checkpoints

    @property
    def rank_count(self) -> int:
        return self.mp_size or self.tp_size or len(self.sharded_filenames)

    def get_identity_fields(self) -> dict[str, Any]:
        """Return the settings that affect the tensors' values. The keys are part of the stored job identity."""
        return {
            "type": self.type,
            "version": self.version,
            "ranks": self.rank_count if self.sharded_filenames else None,
        }


def read_deepspeed_config(path: Path) -> DeepSpeedCheckpointConfig:
    content = read_json_file(path)
    if content is None:
        raise JobError(f"model.checkpoint: {path} does not exist; set it to a DeepSpeed checkpoint JSON")
    try:
        config = DeepSpeedCheckpointConfig.model_validate(content)
    except ValidationError as error:
        first_error = error.errors()[0]
        raise JobError(
            f"{path} is not a supported DeepSpeed checkpoint JSON: {first_error['loc'][0]}: {first_error['msg']}. "
            "docs/checkpoints.md shows the three formats"
        ) from None
    duplicate_filenames = [filename for filename in config.filenames if config.filenames.count(filename) > 1]
    if duplicate_filenames:
        raise JobError(f"{path} lists {duplicate_filenames[0]} twice; list each shard once")
    shard_count = len(config.sharded_filenames)
    if shard_count and shard_count % config.rank_count:
        raise JobError(
            f"{path} lists {shard_count} shards for {config.rank_count} ranks; list the same number for each rank"
        )
    return config
