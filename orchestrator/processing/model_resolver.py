"""Resolves the model that a config names: its files, task, engine, spec and weights."""

from __future__ import annotations

# These import torch.
__lazy_modules__ = [
    "orchestrator.external_engines.loading",
    "orchestrator.external_engines.spec_inference",
    "orchestrator.model.loader.random_weights",
]

import json
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.config.generation import (
    GenerationSection,
    format_unsupported_key,
    get_checkpoint_generation_values,
    merge_overrides,
    resolve_generation_config,
)
from orchestrator.config.schema import JobConfig
from orchestrator.errors import JobError
from orchestrator.external_engines.load_config import ExternalLoadConfig
from orchestrator.external_engines.loading import build_meta_model
from orchestrator.external_engines.spec_inference import infer_model_spec
from orchestrator.model.context_length import get_extended_context_length
from orchestrator.model.families import find_family_source_file
from orchestrator.model.formats.discovery import CheckpointFiles, CheckpointLocator, describe_unsharded_files
from orchestrator.model.formats.lazy_tensors import FLOAT_ITEM_SIZES, LazyStateDict
from orchestrator.model.formats.lora import select_adapter
from orchestrator.model.loader.hf_config import load_hf_config
from orchestrator.model.loader.random_weights import write_random_weights
from orchestrator.model.loader.repository import SAFETENSORS_FILE, ModelFiles, compute_content_digest
from orchestrator.model.loader.tensor_resolver import ResolvedTensors, resolve_tensors
from orchestrator.model.spec import Spec
from orchestrator.processing.engine_selection import (
    EngineSelection,
    get_engine_options,
    make_export_required_error,
    select_engine,
)
from orchestrator.processing.model_identity import get_interpretation_identity, get_pooling_identity
from orchestrator.processing.output_modules import OutputModuleConfig, OutputModules, read_output_module_configs
from orchestrator.processing.pooling_config import PoolingConfig, get_default_pooling_config, read_pooling_config
from orchestrator.processing.sentence_transformers_files import read_sentence_transformers_files, report_malformed_files
from orchestrator.processing.tasks import may_use_sentence_transformers_modules, resolve_task
from orchestrator.processing.tokenizer import LazyTokenizer
from orchestrator.strategies import Strategy
from orchestrator.utils.fork_safety import register_finalizer

_DEFAULT_TOKEN_KEYS = ("eos_token_id", "bos_token_id", "decoder_start_token_id")


class _ResolvedWeights(NamedTuple):
    spec: Spec
    checkpoint: ResolvedTensors
    tensors: LazyStateDict


class ResolvedModel:
    """The constructor reads only small files, imports neither torch nor transformers, and validates the job.

    Attributes:
        predicted_engine: The engine that config.json indicates. The fork server can preload it while the driver
            imports transformers for `resolve_engine`, which has the final result.
    """

    def __init__(self, config: JobConfig, strategy: Strategy) -> None:
        self._config = config
        self._strategy = strategy
        self._engine_selection: EngineSelection | None = None
        self._delete_random_weights: Callable[[], None] | None = None
        if config.model.checkpoint and config.model.init == "random":
            raise JobError("model.checkpoint and model.init=random are mutually exclusive; remove one")
        self.files = ModelFiles(config.model.name, config.model.revision, config.model.trust_remote_code)
        _validate_config_json(self.files.config)

        with report_malformed_files(self.files):
            module_files = None
            if may_use_sentence_transformers_modules(config, self.files):
                module_files = read_sentence_transformers_files(self.files)
            self.task = resolve_task(config, self.files.config, module_files)
            self.pooling_config = PoolingConfig()
            self._output_module_configs: list[OutputModuleConfig] = []
            if module_files and module_files.task_name == self.task.name:
                self.pooling_config = read_pooling_config(self.files, module_files)
                self._output_module_configs = read_output_module_configs(self.files, module_files)
            elif self.task.name == "embed":
                self.pooling_config = get_default_pooling_config(self.files)

        self.predicted_engine = select_engine(config, strategy, self.task, self.files.config).name
        self._locator = CheckpointLocator(self.files, config.model.checkpoint)
        self.adapter = select_adapter(self.files, config.model.adapter)
        self._declared_dtype = None if config.model.init == "random" else self._locator.declared_dtype
        self.stored_dtype = self.files.config.get("dtype") or self.files.config.get("torch_dtype") or "float32"
        if self._declared_dtype in FLOAT_ITEM_SIZES:
            self.stored_dtype = self._declared_dtype
        self.tokenizer = LazyTokenizer(self.files)
        self._generation_file = self.files.read_json("generation_config.json") if self.task.name == "generate" else None
        self._generation_values = self._merge_generation_values()
        self.generation_config = resolve_generation_config(self._generation_values, config.seed)

    def resolve_engine(self) -> EngineSelection:
        """Return the engine that runs the job. The first call imports transformers."""
        if self._engine_selection is None:
            self._engine_selection = select_engine(
                self._config, self._strategy, self.task, self.files.config, self.hf_config
            )
        return self._engine_selection

    @property
    def engine(self) -> str:
        return self.resolve_engine().name

    @property
    def unsupported_reason(self) -> str | None:
        """Why the native engine cannot run the model."""
        return self.resolve_engine().unsupported_reason

    @cached_property
    def hf_config(self) -> Any:
        """transformers' config object."""
        return load_hf_config(self.files.directory, self.files.trust_remote_code, self.files.name)

    @property
    def generation_settings(self) -> dict[str, Any]:
        """The checkpoint's generation settings with the job's overrides."""
        if self.task.name != "generate" or self._generation_file is not None:
            return self._generation_values
        # config.json omits a token id that equals the default of its config class.
        return {key: getattr(self.hf_config, key, None) for key in _DEFAULT_TOKEN_KEYS} | self._generation_values

    @property
    def is_encoder_decoder(self) -> bool:
        """Whether the job runs both an encoder and a decoder."""
        return self._has_encoder_and_decoder and not self.task.is_encoder_only

    @cached_property
    def output_modules(self) -> OutputModules:
        return OutputModules(self._output_module_configs)

    @property
    def spec(self) -> Spec:
        return self._resolved_weights.spec

    @property
    def checkpoint(self) -> ResolvedTensors:
        """The tensors that the native engine loads, keyed by the spec's names."""
        return self._resolved_weights.checkpoint

    @property
    def tensors(self) -> LazyStateDict:
        """All tensors with the adapter merged, keyed by their stored names."""
        return self._resolved_weights.tensors

    def get_files_identity(self) -> dict[str, Any]:
        """Return the model's part of the job identity. The keys and value formats are stored in job directories."""
        model_section = self._config.model
        weights = None if model_section.init == "random" else self._locator.checkpoint_files
        supplementary_files = self.files.supplementary_tokenizer_files
        family_file = find_family_source_file(model_section.family) if model_section.family else None
        return {
            "weights": compute_content_digest(weights.paths) if weights else "random",
            "the checkpoint's JSON": weights.identity_fields if weights else None,
            "model.adapter": compute_content_digest(self.adapter.paths) if self.adapter else None,
            "the model's config.json": compute_content_digest([self.files.directory / "config.json"]),
            "tokenizer": compute_content_digest(self.files.tokenizer_files),
            "additional tokenizer files": compute_content_digest(supplementary_files) if supplementary_files else None,
            "model.family": compute_content_digest([family_file]) if family_file else None,
            "task": self.task.name,
            "the model's head": self.task.head_task,
            "pooling": get_pooling_identity(self.pooling_config),
        }

    def get_interpretation_identity(self) -> dict[str, Any]:
        """Return the checkpoint's settings that change results and that `get_files_identity` does not cover."""
        return get_interpretation_identity(
            self.files.config, self.task, self.pooling_config, self._output_module_configs
        )

    def build_load_config(self, engine: str, with_weights: bool = True) -> ExternalLoadConfig:
        """Return the arguments with which the external `engine` loads the model."""
        return ExternalLoadConfig(
            engine=engine,
            model_directory=self._prepare_weights_directory() if with_weights else self.files.directory,
            architecture=self._get_transformers_class_name(),
            head_kind=self.task.head_kind,
            task=self.task.pooler_task,
            trust_remote_code=self._config.model.trust_remote_code,
            engine_options=get_engine_options(self._config),
            is_encoder_only=self.task.is_encoder_only,
            weight_files=self._checkpoint_files.files if with_weights else (),
        )

    def close(self) -> None:
        """Delete the random weights. They are regenerated from the same seed if they are needed again."""
        if self._delete_random_weights:
            self._delete_random_weights()
            for name in ("_checkpoint_files", "_resolved_weights"):
                vars(self).pop(name, None)

    def _merge_generation_values(self) -> dict[str, Any]:
        overrides = self._config.generation.get_explicit_values()
        if self.task.name != "generate":
            if overrides:
                raise JobError(f"generation.{next(iter(overrides))} does not apply to task={self.task.name}; remove it")
            return {}
        defaults = get_checkpoint_generation_values(self._generation_file, self.files.config)
        for name, value in overrides.items():
            # null may clear any of the checkpoint's settings, but a name that nothing defines is a typo.
            if value is None and name not in GenerationSection.model_fields and name not in defaults:
                raise JobError(format_unsupported_key(name))
        return merge_overrides(defaults, overrides)

    @property
    def _has_encoder_and_decoder(self) -> bool:
        return bool(getattr(self.hf_config, "is_encoder_decoder", False))

    @cached_property
    def _resolved_weights(self) -> _ResolvedWeights:
        native_spec = self.resolve_engine().native_spec
        spec = native_spec or infer_model_spec(self.build_load_config(self.engine, with_weights=False), self.hf_config)
        if spec.rotary or native_spec is None:
            spec = replace(spec, context=get_extended_context_length(self.files.config) or spec.context)
        if native_spec is None:  # an external engine loads the weights itself
            tensors = self._read_tensors(spec) if self._config.mode == "export" else {}
            return _ResolvedWeights(spec, checkpoint={}, tensors=tensors)
        if self._config.mode == "plan":
            # Merging an adapter and dequantizing both produce float32 weights.
            is_upcast_to_float32 = self.adapter or self._declared_dtype == "int8"
            spec = replace(spec, stored_dtype="float32" if is_upcast_to_float32 else self.stored_dtype)
            return _ResolvedWeights(spec, checkpoint={}, tensors={})
        tensors = self._read_tensors(spec)
        spec, checkpoint = resolve_tensors(spec, tensors, self._checkpoint_files.weight_map)
        return _ResolvedWeights(spec, checkpoint, tensors)

    def _read_tensors(self, spec: Spec) -> LazyStateDict:
        tensors = self._checkpoint_files.read_tensors(spec)
        return self.adapter.merge_into(spec, tensors, self._has_encoder_and_decoder) if self.adapter else tensors

    def _get_transformers_class_name(self) -> str:
        model_section = self._config.model
        architecture = self.task.architecture
        has_custom_code = model_section.trust_remote_code and self.files.config.get("auto_map")
        is_encoder_class = architecture is not None and architecture.endswith("EncoderModel")
        if architecture and (model_section.architecture or is_encoder_class) and not has_custom_code:
            return architecture
        return self.task.get_auto_class_name(self._has_encoder_and_decoder)

    def _prepare_weights_directory(self) -> Path:
        """Download and validate the weights, and return the directory from which transformers loads them."""
        checkpoint_files = self._checkpoint_files
        if checkpoint_files.format_name:
            raise make_export_required_error(self._config, self.resolve_engine(), checkpoint_files.format_name)
        checkpoint_files.read_tensors(self.spec)  # raises a JobError that names a damaged file
        return checkpoint_files.paths[0].parent if self._config.model.init == "random" else self.files.directory

    @cached_property
    def _checkpoint_files(self) -> CheckpointFiles:
        if self._config.model.init == "random":
            return self._write_random_checkpoint()
        return self._locator.checkpoint_files

    def _write_random_checkpoint(self) -> CheckpointFiles:
        directory = Path(tempfile.mkdtemp(prefix="orchestrator-random-"))
        self._delete_random_weights = register_finalizer(self, partial(shutil.rmtree, directory, ignore_errors=True))
        config_json = {key: value for key, value in self.files.config.items() if key != "transformers_weights"}
        (directory / "config.json").write_text(json.dumps(config_json))
        for path in self.files.directory.glob("*.py"):
            (directory / path.name).symlink_to(path)
        model = build_meta_model(self.build_load_config("transformers", with_weights=False), self.hf_config)
        write_random_weights(model, self.stored_dtype, self._config.seed, directory / SAFETENSORS_FILE)
        return describe_unsharded_files([directory / SAFETENSORS_FILE])


def _validate_config_json(config_json: dict[str, Any]) -> None:
    """Reject the keys of config.json that no engine supports."""
    if config_json.get("quantization_config"):
        raise JobError("config.json has quantization_config, which is not supported; use the unquantized checkpoint")
    if config_json.get("configuration_files"):
        raise JobError(
            f"config.json has configuration_files={config_json['configuration_files']}, which is not supported; "
            "in a copy of the checkpoint, replace config.json with the file for your transformers version"
        )
