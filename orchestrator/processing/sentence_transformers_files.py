"""Reads the files that sentence-transformers saves next to a transformers model, without importing that library."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from orchestrator.errors import JobError
from orchestrator.model.loader.repository import MODULES_FILE, ModelFiles

LIBRARY_CONFIG_FILE = "config_sentence_transformers.json"
TRANSFORMER_CONFIG_FILE = "sentence_bert_config.json"

# Early releases named the Transformer module, and its config file, after the model type.
_LEGACY_MODEL_NAMES = ("roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_LEGACY_CONFIG_FILES = tuple(f"sentence_{name}_config.json" for name in _LEGACY_MODEL_NAMES)
_PACKAGE_PREFIX = "sentence_transformers."
_TASK_BY_MODEL_TYPE = {"SentenceTransformer": "embed", "CrossEncoder": "classify"}
_HEAD_TASK_BY_TRANSFORMER_TASK = {
    "feature-extraction": "embed",
    "sequence-classification": "classify",
    "text-generation": "generate",
}


class ModuleEntry(NamedTuple):
    """An entry of modules.json."""

    class_name: str  # a full import path if the class is not sentence-transformers' own
    path: str  # directory of the module's files, relative to the repository root

    @property
    def config_filename(self) -> str:
        return str(PurePosixPath(self.path, "config.json"))


@dataclass(frozen=True)
class SentenceTransformersFiles:
    """The unvalidated contents of a checkpoint's sentence-transformers files."""

    library_config: dict[str, Any]  # config_sentence_transformers.json
    transformer_config: dict[str, Any]  # sentence_bert_config.json
    modules: list[ModuleEntry]  # the modules after the Transformer module
    has_modules_file: bool = True

    @property
    def task_name(self) -> str:
        """The task that the checkpoint was saved for."""
        model_type = self.library_config.get("model_type", "SentenceTransformer")
        return _look_up_supported(_TASK_BY_MODEL_TYPE, LIBRARY_CONFIG_FILE, "model_type", model_type)

    @property
    def head_task(self) -> str:
        """The task of the transformers head whose output the modules receive."""
        task = self.transformer_config.get("transformer_task", "feature-extraction")
        return _look_up_supported(_HEAD_TASK_BY_TRANSFORMER_TASK, TRANSFORMER_CONFIG_FILE, "transformer_task", task)

    @property
    def transformer_output_name(self) -> str:
        """The name under which the Transformer module passes its output to the next module."""
        return {"embed": "token_embeddings", "classify": "scores", "generate": "causal_logits"}[self.head_task]


def read_sentence_transformers_files(files: ModelFiles) -> SentenceTransformersFiles | None:
    """Return None if sentence-transformers did not save the checkpoint."""
    entries = files.root.read_json(MODULES_FILE, list)
    if entries is None:
        return _read_legacy_cross_encoder(files.config)
    modules = [_parse_module_entry(entry) for entry in entries]
    if modules and modules[0].class_name == "Transformer":
        del modules[0]
    transformer_config = files.read_json(TRANSFORMER_CONFIG_FILE)
    if not transformer_config:
        legacy_file = next(filter(files.is_present, _LEGACY_CONFIG_FILES), None)
        transformer_config = files.read_json(legacy_file) if legacy_file else {}
    return SentenceTransformersFiles(files.root.read_json(LIBRARY_CONFIG_FILE) or {}, transformer_config, modules)


def get_config_activation(config_json: dict[str, Any]) -> str | None:
    """Return the import path of the cross-encoder activation in config.json, where older releases saved it."""
    section = config_json.get("sentence_transformers") or {}
    return section.get("activation_fn", config_json.get("sbert_ce_default_activation_function"))


def make_unsupported_error(filename: str, setting: str, hint: str = "use another checkpoint") -> JobError:
    return JobError(f"the checkpoint's {filename} has {setting}, which is not supported; {hint}")


@contextmanager
def report_malformed_files(files: ModelFiles) -> Iterator[None]:
    """Convert the errors that a JSON value of the wrong type, or a missing key, causes to JobError."""
    try:
        yield
    except (AttributeError, KeyError, TypeError) as error:
        raise JobError(
            f"config.json or a sentence-transformers file of {files.name} has a missing or mistyped value "
            f"({error!r}); save or download the checkpoint again"
        ) from error


def _read_legacy_cross_encoder(config_json: dict[str, Any]) -> SentenceTransformersFiles | None:
    """A cross-encoder without modules.json is recognized by the keys that sentence-transformers adds to config.json."""
    architectures = config_json.get("architectures") or [""]
    has_marker = "sentence_transformers" in config_json or get_config_activation(config_json)
    if not has_marker or not architectures[0].endswith("ForSequenceClassification"):
        return None
    return SentenceTransformersFiles(
        library_config={"model_type": "CrossEncoder"},
        transformer_config={"transformer_task": "sequence-classification"},
        modules=[],
        has_modules_file=False,
    )


def _parse_module_entry(entry: Any) -> ModuleEntry:
    match entry:
        case {"type": str(import_path), "path": str(path)}:
            is_built_in = import_path.startswith(_PACKAGE_PREFIX)
            return ModuleEntry(import_path.rpartition(".")[2] if is_built_in else import_path, path)
    raise JobError(f"the checkpoint's {MODULES_FILE} has the entry {entry!r}, without a type and a path; repair it")


def _look_up_supported(supported: dict[str, str], filename: str, key: str, value: Any) -> str:
    if value not in list(supported):  # `value` may be unhashable
        raise make_unsupported_error(filename, f"{key}={value!r}", f"the supported values are {', '.join(supported)}")
    return supported[value]
