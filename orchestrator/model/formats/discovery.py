"""Determines which files contain a model's weights, and their format."""

from __future__ import annotations

__lazy_modules__ = ["orchestrator.model.formats.megatron"]  # imports torch

from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from orchestrator.errors import JobError
from orchestrator.model.formats.deepspeed_json import DeepSpeedCheckpointConfig, read_deepspeed_config
from orchestrator.model.formats.ds_model import read_ds_model
from orchestrator.model.formats.lazy_tensors import LazyStateDict
from orchestrator.model.formats.megatron import read_megatron
from orchestrator.model.formats.sharded_export import read_shard_manifest, read_sharded_export
from orchestrator.model.formats.unsharded import read_unsharded
from orchestrator.model.formats.weight_file import WeightFile, check_files_unchanged
from orchestrator.model.loader.repository import (
    DEEPSPEED_CONFIG_FILE,
    PICKLE_FILE,
    PICKLE_INDEX_FILE,
    SAFETENSORS_FILE,
    SAFETENSORS_INDEX_FILE,
    SHARD_MANIFEST_FILE,
    WEIGHT_ENTRY_FILES,
    ModelFiles,
    validate_relative_path,
)
from orchestrator.model.spec import Spec

_INDEX_SUFFIX = ".index.json"
_DISTRIBUTED_SHARD_PATTERN = "shard-?????-model-?????-of-?????.safetensors"
_VARIANT_PATTERNS = ("model.*.safetensors", "model.safetensors.index.*.json", "pytorch_model.*.bin", "*.gguf")


class CheckpointFiles:
    """The weight files of a checkpoint, and the function that parses them.

    The files' versions are recorded here, before the job identity hashes their content, so the tensors always
    belong to the hashed content.
    """

    def __init__(
        self,
        paths: list[Path],
        parse_files: Callable[[Spec], LazyStateDict],
        format_name: str | None = None,
        identity_fields: dict[str, Any] | None = None,
        weight_map: Mapping[str, str] | None = None,
    ) -> None:
        """
        Args:
            format_name: The format's name for error messages, or None if transformers can load it.
            identity_fields: The settings that affect the tensors' values, in addition to the files' content.
            weight_map: The filename of each tensor, if the checkpoint has an index.
        """
        self.paths = paths
        self.files = tuple(WeightFile.from_path(path) for path in paths)
        self.format_name = format_name
        self.identity_fields = identity_fields
        self.weight_map = weight_map or {}
        self._parse_files = parse_files

    def read_tensors(self, spec: Spec) -> LazyStateDict:
        try:
            return self._parse_files(spec)
        finally:  # a concurrent write also explains a parsing error
            check_files_unchanged(self.files)


def describe_unsharded_files(paths: list[Path], weight_map: Mapping[str, str] | None = None) -> CheckpointFiles:
    return CheckpointFiles(paths, lambda spec: read_unsharded(paths), weight_map=weight_map)


class CheckpointLocator:
    """Construction reads only JSON files. The weights are downloaded on first access to `checkpoint_files`."""

    def __init__(self, model_files: ModelFiles, checkpoint_path: str | None) -> None:
        """`checkpoint_path` is the value of `model.checkpoint`."""
        self._model_files = model_files
        self._json_path = Path(checkpoint_path).expanduser().absolute() if checkpoint_path else None
        if self._json_path and self._json_path.is_dir():
            self._json_path /= DEEPSPEED_CONFIG_FILE
        self._explicit_config = read_deepspeed_config(self._json_path) if self._json_path else None

    @property
    def declared_dtype(self) -> str | None:
        """The dtype in the DeepSpeed JSON or the export manifest, which takes precedence over config.json's."""
        if self._explicit_config:
            return self._explicit_config.dtype
        filename = self._find_entry_file()
        if filename in (SHARD_MANIFEST_FILE, DEEPSPEED_CONFIG_FILE):
            return self._model_files.read_json(filename).get("dtype")
        return None

    @cached_property
    def checkpoint_files(self) -> CheckpointFiles:
        model_files = self._model_files
        if self._explicit_config:
            return self._create_deepspeed_checkpoint(
                self._explicit_config, self._find_listed_files(self._explicit_config)
            )
        self._reject_distributed_checkpoint()
        filename = self._find_entry_file()
        if filename is None:
            raise self._make_no_weights_error()
        (path,) = model_files.require_files([filename])
        if filename == SHARD_MANIFEST_FILE:
            manifest = read_shard_manifest(path)
            rank_paths = model_files.require_files(manifest.filenames)
            return CheckpointFiles(
                [*rank_paths, path], lambda spec: read_sharded_export(manifest, rank_paths), "a sharded export"
            )
        if filename == DEEPSPEED_CONFIG_FILE:  # its base_dir is ignored: the directory may have moved since the save
            config = read_deepspeed_config(path)
            return self._create_deepspeed_checkpoint(config, model_files.require_files(config.filenames))
        if filename.endswith(_INDEX_SUFFIX):
            return self._create_indexed_checkpoint(filename)
        return describe_unsharded_files([path])

    def _find_entry_file(self) -> str | None:
        """Return the name of the weight file, index or manifest with the highest precedence."""
        model_files = self._model_files
        explicit_filename = model_files.config.get("transformers_weights")
        if explicit_filename is None:
            return next(filter(model_files.is_present, WEIGHT_ENTRY_FILES), None)
        key_description = f"transformers_weights in the config.json of {model_files.name}"
        validate_relative_path(explicit_filename, key_description)
        if not explicit_filename.endswith((".safetensors", f".safetensors{_INDEX_SUFFIX}")):
            raise JobError(f"{key_description} is {explicit_filename!r}; it must name a safetensors file or its index")
        return explicit_filename

    def _reject_distributed_checkpoint(self) -> None:
        """transformers prefers these files to all others."""
        filenames = self._model_files.list_files([_DISTRIBUTED_SHARD_PATTERN])
        if filenames:
            raise JobError(
                f"{self._model_files.name} contains a torch.distributed checkpoint ({filenames[0]}), which is not "
                "supported; load it with transformers, and save it to another directory with save_pretrained"
            )

    def _make_no_weights_error(self) -> JobError:
        model_files = self._model_files
        for filename in (SAFETENSORS_FILE, SAFETENSORS_INDEX_FILE, PICKLE_FILE, PICKLE_INDEX_FILE):
            model_files.check_presence_known(filename)
        variant_filenames = model_files.list_files(_VARIANT_PATTERNS)
        variant_hint = ""
        if variant_filenames:
            variant_hint = (
                f". Variants and GGUF files ({', '.join(variant_filenames[:3])}) are not loaded; "
                "transformers_weights in config.json can select a safetensors file"
            )
        return JobError(
            f"{model_files.name} lacks {SAFETENSORS_FILE}, {PICKLE_FILE} and {DEEPSPEED_CONFIG_FILE}; use a model "
            f"with weights, list them in model.checkpoint, or set model.init=random{variant_hint}"
        )

    def _create_indexed_checkpoint(self, index_filename: str) -> CheckpointFiles:
        model_files = self._model_files
        weight_map = model_files.read_json(index_filename).get("weight_map")
        if not weight_map or not isinstance(weight_map, dict):
            raise JobError(f"{model_files.directory / index_filename} has no weight_map; download or save it again")
        for filename in weight_map.values():
            validate_relative_path(filename, f"a shard in {index_filename} of {model_files.name}")
        return describe_unsharded_files(model_files.require_files(sorted(set(weight_map.values()))), weight_map)

    def _find_listed_files(self, config: DeepSpeedCheckpointConfig) -> list[Path]:
        """Resolve the filenames in the JSON of `model.checkpoint`, in the first directory that has any of them."""
        assert self._json_path is not None
        json_directory = self._json_path.parent
        if config.base_dir:
            base_directory = Path(config.base_dir).expanduser()
            candidates = [json_directory / base_directory, base_directory.absolute(), json_directory]
        else:
            candidates = [json_directory, self._model_files.directory, Path.cwd()]
        if self._json_path.name == DEEPSPEED_CONFIG_FILE:
            candidates.insert(0, json_directory)
        matching_directories = (
            candidate for candidate in candidates if any((candidate / name).exists() for name in config.filenames)
        )
        directory = next(matching_directories, candidates[0])
        paths = [directory / filename for filename in config.filenames]
        missing_paths = [str(path) for path in paths if not path.is_file()]
        if missing_paths:
            raise JobError(f"{self._json_path} lists files that are missing: {', '.join(missing_paths)}; restore them")
        return paths

    def _create_deepspeed_checkpoint(self, config: DeepSpeedCheckpointConfig, paths: list[Path]) -> CheckpointFiles:
        def parse_files(spec: Spec) -> LazyStateDict:
            if config.type == "megatron":
                return read_megatron(spec, paths, config.version)
            shard_count = len(config.sharded_filenames)
            if shard_count:
                model_type = self._model_files.config.get("model_type", "")
                return read_ds_model(spec, model_type, paths[:shard_count], paths[shard_count:], config.rank_count)
            return read_unsharded(paths)

        return CheckpointFiles(paths, parse_files, "a DeepSpeed checkpoint JSON", config.get_identity_fields())
