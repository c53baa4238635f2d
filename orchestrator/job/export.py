"""`mode=export`: writes the model, with `model.checkpoint` and `model.adapter` merged, as a standalone directory."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Any

from orchestrator.config.schema import JobConfig
from orchestrator.errors import JobError
from orchestrator.external_engines.loading import build_meta_model
from orchestrator.job.identity import format_shard_identity
from orchestrator.job.session import Session
from orchestrator.model.formats.export_writer import (
    FileStreams,
    serialize_json,
    serialize_sharded,
    serialize_unsharded,
)
from orchestrator.model.formats.lazy_tensors import FLOAT_ITEM_SIZES, LazyStateDict, get_weight_files, has_same_content
from orchestrator.model.loader.repository import MODULES_FILE, WEIGHT_ENTRY_FILES, ModelFiles
from orchestrator.model.loader.tensor_resolver import find_stored_name, get_aliases
from orchestrator.plan import Shard
from orchestrator.processing.model_resolver import ResolvedModel
from orchestrator.storage.export_directory import write_export
from orchestrator.utils.formatting import format_count

_IGNORED_IDENTITY_PREFIXES = ("generation.", "input.", "planner.")
_DROPPED_CONFIG_KEYS = ("torch_dtype", "transformers_weights")  # they describe the source's weight files


def export_model(session: Session, output_directory: Path) -> None:
    config = session.config
    model = session.model
    _validate_export_config(config)
    tensors = _deduplicate_tied_embeddings(model)
    _validate_output_directory(output_directory, model.files, tensors)
    if config.export.sharded:
        dtype = session.dtype
        shards = _plan_shards(session)
        files = serialize_sharded(model.spec, tensors, shards, dtype, config.quantize.group_size)
    else:
        dtype = _select_lossless_dtype(tensors) if config.dtype == "auto" else config.dtype
        shards = []
        files = serialize_unsharded(tensors, dtype)
    files |= _read_auxiliary_files(model.files)
    exported_config = _build_exported_config(session, tensors, model.stored_dtype if dtype == "int8" else dtype)
    files["config.json"] = serialize_json(exported_config)

    job_identity = session.get_identity()
    identity = {key: value for key, value in job_identity.items() if not key.startswith(_IGNORED_IDENTITY_PREFIXES)}
    identity["dtype"] = dtype
    identity["config"] = exported_config
    identity["shards"] = [format_shard_identity(shard) for shard in shards]
    identity["seed"] = config.seed if config.model.init == "random" else None

    rank_suffix = f", for {format_count(len(shards), 'rank')}" if shards else ""
    print(f"Exporting {model.files.name} in {dtype}{rank_suffix}", flush=True)
    was_written = write_export(output_directory, files, identity, WEIGHT_ENTRY_FILES, config.output.overwrite)
    status = "Exported to" if was_written else "This export is already in"
    print(f"{status} {output_directory}. Run it with {_format_overrides(config, output_directory)}")


def _validate_export_config(config: JobConfig) -> None:
    if config.dtype == "float8":
        raise JobError(
            "mode=export does not support dtype=float8; export in a float dtype, and set dtype=float8 in the jobs "
            "that load the export"
        )
    if config.quantize.kv_cache != "auto":
        raise JobError(
            f"quantize.kv_cache={config.quantize.kv_cache} does not apply to mode=export; remove it, and set it in "
            "the jobs that load the export"
        )
    if config.dtype == "int8" and not config.export.sharded:
        raise JobError("transformers cannot load dtype=int8; add export.sharded=true, or export in a float dtype")


def _validate_output_directory(output_directory: Path, model_files: ModelFiles, tensors: LazyStateDict) -> None:
    source_directories = [model_files.directory, model_files.root.directory]
    source_directories += [file.path.parent for file in get_weight_files(tensors.values())]
    if output_directory.resolve() in {directory.resolve() for directory in source_directories}:
        raise JobError(f"{output_directory} contains the files that would be exported; choose another output.dir")


def _plan_shards(session: Session) -> list[Shard]:
    """Return the shards of one replica, by rank."""
    model = session.model
    if model.engine != "native":
        reason = f", which cannot run this model, as {model.unsupported_reason}" if model.unsupported_reason else ""
        raise JobError(f"a sharded export is for the native engine{reason}; remove export.sharded")
    plan = session.find_plans(session.estimate_workload())[0]
    session.stop_workers()
    return [rank.shard for rank in plan.ranks[: plan.arrangement.ranks]]


def _deduplicate_tied_embeddings(model: ResolvedModel) -> LazyStateDict:
    """Return the model's tensors with a single copy of the embedding, under its canonical name."""
    spec = model.spec
    embedding_name = f"{spec.embedding}.weight"
    tied_names = [embedding_name, *get_aliases(spec, embedding_name)]
    if spec.head.tied:
        tied_names.append(f"{spec.head.module}.weight")
    stored_names = list(filter(None, (find_stored_name(spec, model.tensors, name) for name in tied_names)))
    if not stored_names:
        return dict(model.tensors)
    embedding = model.tensors[stored_names[0]]
    other_tensors = {
        name: tensor
        for name, tensor in model.tensors.items()
        if name not in stored_names or not has_same_content(embedding, tensor)
    }
    uses_base_prefix = any(name.startswith(spec.base_prefix) for name in other_tensors)
    prefix = spec.base_prefix if uses_base_prefix else ""
    return {prefix + embedding_name.removeprefix(spec.base_prefix): embedding} | other_tensors


def _select_lossless_dtype(tensors: LazyStateDict) -> str:
    float_dtypes = {tensor.dtype for tensor in tensors.values() if tensor.dtype in FLOAT_ITEM_SIZES}
    return float_dtypes.pop() if len(float_dtypes) == 1 else "float32"


def _read_auxiliary_files(model_files: ModelFiles) -> FileStreams:
    """Return the configs, the tokenizer and the sentence-transformers modules, with the Transformer at the root."""
    root = model_files.root
    files: FileStreams = {}
    for path in model_files.fetch_auxiliary_files():
        files[str(path.relative_to(model_files.directory))] = [path.read_bytes()]
    for path in model_files.fetch_module_files():
        files[str(path.relative_to(root.directory))] = [path.read_bytes()]
    if root.directory != model_files.directory:
        modules = root.read_json(MODULES_FILE, list)
        modules[0]["path"] = ""
        files[MODULES_FILE] = serialize_json(modules)
    return files


def _build_exported_config(session: Session, tensors: LazyStateDict, dtype: str) -> dict[str, Any]:
    model = session.model
    model_section = session.config.model
    exported_config = {key: value for key, value in model.files.config.items() if key not in _DROPPED_CONFIG_KEYS}
    exported_config["dtype"] = dtype
    if model_section.architecture:
        exported_config["architectures"] = [model_section.architecture]
    elif model_section.init == "random":  # the task determines the head
        meta_model = build_meta_model(model.build_load_config("transformers", with_weights=False), model.hf_config)
        exported_config["architectures"] = [type(meta_model).__name__]
    # An adapter can untie a causal LM's head. In other models, tie_word_embeddings also controls other behaviour.
    has_untied_head = find_stored_name(model.spec, tensors, f"{model.spec.head.module}.weight") is not None
    if has_untied_head and model.task.head_task == "generate" and not model.is_encoder_decoder:
        exported_config["tie_word_embeddings"] = False
    return exported_config


def _format_overrides(config: JobConfig, output_directory: Path) -> str:
    """Return the command-line overrides that load the export."""
    overrides = {
        "model.name": output_directory,
        "model.family": config.model.family,
        "quantize.group_size": config.quantize.group_size,
        "dtype": "int8" if config.dtype == "int8" else None,
    }
    return shlex.join(f"{key}={value}" for key, value in overrides.items() if value)
