"""A model's files, in a local directory or on the hub. Only the files that a job reads are downloaded."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from glob import escape
from pathlib import Path, PurePosixPath
from typing import Any

from orchestrator.errors import JobError
from orchestrator.model.loader.hub_snapshot import HubSnapshot
from orchestrator.utils.cache_directory import get_cache_directory, read_or_compute

SAFETENSORS_FILE = "model.safetensors"
SAFETENSORS_INDEX_FILE = "model.safetensors.index.json"
PICKLE_FILE = "pytorch_model.bin"
PICKLE_INDEX_FILE = "pytorch_model.bin.index.json"
DEEPSPEED_CONFIG_FILE = "ds_inference_config.json"
SHARD_MANIFEST_FILE = "orchestrator_shards.json"
WEIGHT_ENTRY_FILES = (
    SAFETENSORS_FILE,
    SAFETENSORS_INDEX_FILE,
    SHARD_MANIFEST_FILE,
    DEEPSPEED_CONFIG_FILE,
    PICKLE_FILE,
    PICKLE_INDEX_FILE,
)
"""The files from which a checkpoint's weights are found, in order of precedence."""

MODULES_FILE = "modules.json"
_SENTENCE_TRANSFORMERS_FILES = (MODULES_FILE, "config_sentence_transformers.json")
_CONFIG_PATTERNS = ("config.json", "generation_config.json", "sentence_*_config.json")

# Stored job identities hash exactly these two sets of files. Add new patterns to the supplementary sets.
_TOKENIZER_PATTERNS = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
)
_VOCABULARY_PATTERNS = (
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "spiece.model",
    "tokenizer.model",
    "spm.model",
    "*.bpe.model",
)
_SUPPLEMENTARY_TOKENIZER_PATTERNS = ("additional_chat_templates/*.jinja",)
_SUPPLEMENTARY_VOCABULARY_PATTERNS = (
    "*.model",
    "*.spm",
    "*.tiktoken",
    "*.tokenizer",
    "*vocab*.json",
    "*vocab*.txt",
    "bpe.codes",
    "byte_maps.json",
    "dict.txt",
    "emoji.json",
    "normalizer.json",
    "tekken.json",
    "tokenizer.*.json",
    "tokenizer.model.*",
    "word_pronunciation.json",
    "word_shape.json",
)
# Any other class builds an empty vocabulary if its files are missing, so its name alone does not make a tokenizer.
_VOCABULARY_FREE_TOKENIZERS = ("ByT5Tokenizer", "CanineTokenizer", "DiaTokenizer", "PerceiverTokenizer")

_MIN_CACHED_DIGEST_FILE_BYTES = 64 << 20
_SHA256_HEX_LENGTH = 64


class Repository:
    """A local directory, or a directory of a hub snapshot whose files are downloaded on demand.

    Filenames are relative to `directory`. A file that is not cached is never reported as absent.
    """

    def __init__(self, name: str, directory: Path, snapshot: HubSnapshot | None) -> None:
        self.name = name
        self.directory = directory
        self.snapshot = snapshot
        self._prefix = ""  # of `directory` in the snapshot
        self._listed_filenames: set[str] = set()
        if snapshot:
            self._prefix = "".join(f"{part}/" for part in directory.relative_to(snapshot.directory).parts)
            listed_paths = (path for path in snapshot.listing or () if path.startswith(self._prefix))
            self._listed_filenames = {path.removeprefix(self._prefix) for path in listed_paths}

    @property
    def is_local(self) -> bool:
        return self.snapshot is None

    def is_present(self, filename: str) -> bool:
        """Return whether the file is known to exist, on disk or in the hub's listing. Downloads nothing."""
        return filename in self._listed_filenames or (self.directory / filename).is_file()

    def check_presence_known(self, filename: str) -> None:
        """Raise JobError if the hub is offline and the cache does not show whether the file exists."""
        if self.snapshot:
            self.snapshot.check_presence_known(self._prefix + filename)

    def list_files(self, patterns: Sequence[str]) -> list[str]:
        """Return the sorted names of the present files that match a glob pattern. Downloads nothing."""
        filenames: set[str] = set()
        for pattern in patterns:
            paths = (path for path in self.directory.glob(pattern) if path.is_file())
            filenames.update(path.relative_to(self.directory).as_posix() for path in paths)
            filenames.update(name for name in self._listed_filenames if PurePosixPath("/", name).match(f"/{pattern}"))
        return sorted(filenames)

    def fetch_files(self, *filenames: str) -> bool:
        """Download the files that exist, and return whether all do."""
        uncached_filenames = [filename for filename in filenames if not (self.directory / filename).is_file()]
        for filename in uncached_filenames:
            self.check_presence_known(filename)
        downloadable_filenames = [filename for filename in uncached_filenames if filename in self._listed_filenames]
        if self.snapshot and downloadable_filenames:
            self.snapshot.download_files([self._prefix + filename for filename in downloadable_filenames])
        return downloadable_filenames == uncached_filenames

    def require_files(self, filenames: Sequence[str]) -> list[Path]:
        """Download the files and return their paths. Raises JobError if any is absent."""
        if not self.fetch_files(*filenames):
            missing_filenames = [filename for filename in filenames if not self.is_present(filename)]
            raise JobError(f"{self.name} lacks {', '.join(missing_filenames)}; download or save it again")
        return [self.directory / filename for filename in filenames]

    def require_matching_files(self, patterns: Sequence[str]) -> list[Path]:
        return self.require_files(self.list_files(patterns))

    def read_json(self, filename: str, expected_type: type = dict) -> Any:
        """Return the file's content, or None if it is absent."""
        return read_json_file(self.directory / filename, expected_type) if self.fetch_files(filename) else None


def open_repository(config_key: str, name: str, revision: str | None, entry_filenames: list[str]) -> Repository:
    """Open the directory or hub repository `name`, which is the value of `config_key`.

    `entry_filenames` are downloaded together with resolving `revision`. The first is the one that users expect.
    """
    path = Path(name).expanduser()
    if path.is_dir():
        if revision:
            raise JobError(f"model.revision={revision} applies to hub models, but {name} is a directory; remove it")
        return Repository(name, path.resolve(), snapshot=None)
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise JobError(
            f"{config_key}: there is no directory {name}; use a directory with a {entry_filenames[0]}, or a hub name"
        )
    snapshot = HubSnapshot(config_key, name, revision, entry_filenames)
    return Repository(name, snapshot.directory, snapshot)


class ModelFiles(Repository):
    """The directory that transformers loads. Construction downloads its configs, tokenizer and remote code.

    `root` contains sentence-transformers' modules. It is the same directory, unless modules.json puts the
    Transformer module in a subdirectory.
    """

    def __init__(self, name: str, revision: str | None, trust_remote_code: bool) -> None:
        self.trust_remote_code = trust_remote_code
        self.root = open_repository("model.name", name, revision, ["config.json", MODULES_FILE])
        self._module_paths = _read_module_paths(self.root)
        transformer_path = self._module_paths[0] if self._module_paths else ""
        super().__init__(name, self.root.directory / transformer_path, self.root.snapshot)
        self._code_patterns = ["*.py"] if trust_remote_code else []
        config = self.read_json("config.json")
        if config is None:
            raise JobError(
                f"model.name: {name} has no {PurePosixPath(transformer_path, 'config.json')}; use a model in "
                "transformers' format (a LoRA adapter goes in model.adapter)"
            )
        self.config: dict[str, Any] = config
        if self.snapshot:
            self._download_small_files()

    @property
    def tokenizer_files(self) -> list[Path]:
        """tokenizer.json or else the common vocabulary files, and the tokenizer's configs."""
        return [self.directory / filename for filename in self._list_tokenizer_files()]

    @property
    def supplementary_tokenizer_files(self) -> list[Path]:
        """The files that only some tokenizers have, such as Marian's source.spm."""
        return [self.directory / filename for filename in self._list_supplementary_tokenizer_files()]

    @property
    def has_tokenizer(self) -> bool:
        tokenizer_config = self.read_json("tokenizer_config.json") or {}
        if self.list_files(["tokenizer.json", *_VOCABULARY_PATTERNS, *_SUPPLEMENTARY_VOCABULARY_PATTERNS]):
            return True
        tokenizer_class = tokenizer_config.get("tokenizer_class") or self.config.get("tokenizer_class")
        if tokenizer_class in _VOCABULARY_FREE_TOKENIZERS or "auto_map" in tokenizer_config:
            return True
        self.check_presence_known("tokenizer.json")
        return False

    def fetch_auxiliary_files(self) -> list[Path]:
        """Download and return the files under `directory` that a copy of the model needs besides its weights."""
        cached_vocabulary_paths = (path for pattern in _VOCABULARY_PATTERNS for path in self.directory.glob(pattern))
        paths = {*self.tokenizer_files, *self.supplementary_tokenizer_files, *cached_vocabulary_paths}
        paths.update(self.require_matching_files([*_CONFIG_PATTERNS, *self._code_patterns]))
        return sorted(paths)

    def fetch_module_files(self) -> list[Path]:
        """Download and return the files under `root` that sentence-transformers reads besides the Transformer's."""
        patterns = list(_SENTENCE_TRANSFORMERS_FILES)
        for module_path in filter(None, self._module_paths[1:]):
            has_safetensors = self.root.is_present(f"{module_path}/{SAFETENSORS_FILE}")
            weight_filename = SAFETENSORS_FILE if has_safetensors else PICKLE_FILE
            patterns += [f"{escape(module_path)}/*config.json", f"{escape(module_path)}/{weight_filename}"]
        return self.root.require_matching_files(patterns)

    def _list_tokenizer_files(self) -> list[str]:
        vocabulary_patterns = () if self.is_present("tokenizer.json") else _VOCABULARY_PATTERNS
        return self.list_files([*_TOKENIZER_PATTERNS, *vocabulary_patterns])

    def _list_supplementary_tokenizer_files(self) -> list[str]:
        filenames = self.list_files([*_SUPPLEMENTARY_TOKENIZER_PATTERNS, *_SUPPLEMENTARY_VOCABULARY_PATTERNS])
        common_filenames = self.list_files(_VOCABULARY_PATTERNS)
        return [filename for filename in filenames if filename not in common_filenames]

    def _download_small_files(self) -> None:
        """Cache the small files of every task, and require those that transformers opens by itself."""
        code_filenames = self.list_files(self._code_patterns)
        self.require_files(self._list_tokenizer_files() + self._list_supplementary_tokenizer_files() + code_filenames)
        # A reader that needs one of these fetches it again, and reports the error then.
        with suppress(JobError):
            self.require_matching_files([*_CONFIG_PATTERNS, *_VOCABULARY_PATTERNS])
        with suppress(JobError):
            module_configs = [f"{escape(path)}/config.json" for path in self._module_paths if path]
            self.root.require_matching_files([*_SENTENCE_TRANSFORMERS_FILES, *module_configs])


def _read_module_paths(root: Repository) -> list[str]:
    """Return the directory of each module in modules.json, or an empty list if the file is not present."""
    modules = root.read_json(MODULES_FILE, list) if root.is_present(MODULES_FILE) else []
    paths = [module.get("path") if isinstance(module, dict) else None for module in modules]
    return [validate_relative_path(path, f"a module path in the {MODULES_FILE} of {root.name}") for path in paths]


def validate_relative_path(path: Any, description: str) -> str:
    """Return `path`, a value from a model's JSON file, if it is a path inside the model's directory."""
    if not isinstance(path, str) or path.startswith("/") or ".." in path.split("/"):
        raise JobError(f"{description} is {path!r}; it must be a relative path inside the model's directory")
    return path


def read_json_file(path: Path, expected_type: type = dict) -> Any:
    """Return the file's content, or None if it does not exist."""
    if not path.exists():
        return None
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise JobError(f"{path} is corrupt ({error}); repair it or download it again") from error
    if not isinstance(content, expected_type):
        raise JobError(f"{path} is corrupt (expected a JSON {expected_type.__name__}); repair it or download it again")
    return content


def compute_content_digest(paths: list[Path]) -> str:
    file_digests = [_compute_file_digest(path.resolve()) for path in paths]
    return hashlib.sha256("".join(file_digests).encode()).hexdigest()


def _compute_file_digest(path: Path) -> str:
    if path.parent.name == "blobs" and len(path.name) == _SHA256_HEX_LENGTH:
        return path.name  # the hub's cache names large files by their SHA-256

    def hash_file() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    stat = path.stat()
    if stat.st_size < _MIN_CACHED_DIGEST_FILE_BYTES:
        return hash_file()
    cache_key = f"{stat.st_dev}-{stat.st_ino}-{stat.st_size}-{stat.st_mtime_ns}-{stat.st_ctime_ns}"
    return read_or_compute(get_cache_directory() / "digests" / cache_key, hash_file)
