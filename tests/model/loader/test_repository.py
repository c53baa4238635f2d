"""Downloads from a hub on localhost, and offline use of complete and partial caches."""

import hashlib
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlparse

import huggingface_hub
import pytest
import torch
import transformers as hf
from huggingface_hub import constants
from support import command
from support.saved_checkpoints import (
    assert_tensors_match,
    build_model,
    open_reader,
    save_indexed_pickles,
    save_model,
    save_with_deepspeed,
    write_json,
)

from orchestrator.errors import JobError
from orchestrator.model.formats.discovery import CheckpointLocator
from orchestrator.model.loader.repository import ModelFiles

REPO_ID = "owner/model"
COMMIT_HASH = "1" * 40


class HubRequestHandler(BaseHTTPRequestHandler):
    """Serves `server.directory` as the repository `REPO_ID`."""

    def do_GET(self):
        self.wfile.write(self.send_response_headers())

    def do_HEAD(self):
        self.send_response_headers()

    def send_response_headers(self):
        body = self.build_body(unquote(urlparse(self.path).path))
        self.send_response(404 if body is None else 200)
        if body is None:
            self.send_header("X-Error-Code", "EntryNotFound")
            body = b""
        self.send_header("X-Repo-Commit", COMMIT_HASH)
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def build_body(self, url_path):
        directory = self.server.directory
        if "/resolve/" in url_path:
            path = directory / url_path.partition("/resolve/")[2].partition("/")[2]
            return path.read_bytes() if path.is_file() else None
        if "/tree/" in url_path:
            entries = [
                {"type": "file", "path": str(path.relative_to(directory)), "size": path.stat().st_size, "oid": "0"}
                for path in directory.rglob("*")
                if path.is_file()
            ]
            return json.dumps(entries).encode()
        return json.dumps({"id": REPO_ID, "sha": COMMIT_HASH}).encode()

    def log_message(self, *args):
        pass


@pytest.fixture
def hub_directory(tmp_path, monkeypatch):
    """The content of `REPO_ID` on a hub on localhost. The cache starts empty."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), HubRequestHandler)
    server.directory = tmp_path / "hub"
    server.directory.mkdir()
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    yield server.directory
    server.shutdown()
    server.server_close()


@pytest.fixture
def enable_offline_mode(monkeypatch):
    return lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def open_model_files(name=REPO_ID):
    return ModelFiles(str(name), revision=None, trust_remote_code=False)


def cache_files(*filenames):
    """Cache single files, as transformers does. That stores no listing of the repository."""
    for filename in filenames:
        huggingface_hub.hf_hub_download(REPO_ID, filename)


def list_cached_files(model_files):
    directory = model_files.root.directory
    return {str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file()}


def test_vocabulary_files_of_all_transformers_tokenizers_are_downloaded(hub_directory):
    filenames = {"config.json", "tekken.json", "additional_chat_templates/tool_use.jinja"}
    for source_path in Path(hf.__file__).parent.glob("models/*/tokenization_*.py"):
        for definition in re.findall(r"VOCAB_FILES_NAMES = \{[^}]*\}", source_path.read_text()):
            filenames.update(re.findall(r': "([^"]+)"', definition))
    assert {"source.spm", "target.spm"} <= filenames
    for filename in filenames | {"model.safetensors", "onnx/tokenizer.json", "README.md"}:
        write_json(hub_directory / filename, {})
    model_files = open_model_files()
    assert list_cached_files(model_files) == filenames
    assert set(model_files.fetch_auxiliary_files()) == {model_files.directory / filename for filename in filenames}


@pytest.mark.parametrize("transformer_path", ["", "0_Transformer"])
def test_sentence_transformers_module_files_are_downloaded(hub_directory, transformer_path):
    module_paths = [transformer_path, "1_Pooling", "2_Dense", "projection"]
    write_json(hub_directory / "modules.json", [{"path": path} for path in module_paths])
    write_json(hub_directory / transformer_path / "config.json", {"model_type": "bert"})
    write_json(hub_directory / transformer_path / "vocab.txt", {})
    module_filenames = {"1_Pooling/config.json", "2_Dense/config.json", "2_Dense/model.safetensors"}
    module_filenames |= {"projection/config.json", "projection/pytorch_model.bin"}
    for filename in module_filenames | {"2_Dense/pytorch_model.bin"}:
        write_json(hub_directory / filename, {})
    model_files = open_model_files()
    assert model_files.config == {"model_type": "bert"}
    assert model_files.tokenizer_files == [model_files.root.directory / transformer_path / "vocab.txt"]
    expected_paths = {model_files.root.directory / filename for filename in {"modules.json", *module_filenames}}
    assert set(model_files.fetch_module_files()) == expected_paths
    assert "2_Dense/pytorch_model.bin" not in list_cached_files(model_files)


@pytest.mark.parametrize("format_name", ["safetensors", "indexed_pickles", "ds_model"])
def test_model_loads_offline_after_one_online_run(hub_directory, enable_offline_mode, format_name):
    model = build_model("bloom", torch.float16)
    if format_name == "safetensors":
        save_model(model, hub_directory, max_shard_size="100KB")
    elif format_name == "indexed_pickles":
        save_indexed_pickles(model, hub_directory)
    else:
        save_with_deepspeed(model, hub_directory, rank_count=2)
    assert_tensors_match(open_reader(REPO_ID), model)
    enable_offline_mode()
    assert_tensors_match(open_reader(REPO_ID), model)


def test_offline_file_of_unknown_presence_is_not_reported_absent(hub_directory, enable_offline_mode):
    for filename in ("config.json", "generation_config.json", "modules.json", "tokenizer_config.json"):
        write_json(hub_directory / filename, {})
    cache_files("config.json")
    with pytest.raises(huggingface_hub.errors.EntryNotFoundError):
        cache_files("absent.json")  # the cache records the 404
    enable_offline_mode()
    model_files = open_model_files()
    assert model_files.read_json("absent.json") is None
    for filename in ("generation_config.json", "modules.json"):
        with pytest.raises(JobError, match=f"{filename} of {REPO_ID} is not cached, and the hub is offline"):
            model_files.read_json(filename)
    with pytest.raises(JobError, match=r"tokenizer_config.json .* is not cached, and the hub is offline"):
        assert model_files.has_tokenizer


@pytest.mark.parametrize("has_cached_listing", [False, True])
def test_offline_uncached_weights_are_named(hub_directory, enable_offline_mode, has_cached_listing):
    save_model(build_model("gpt2"), hub_directory)
    cache_files("config.json")
    if has_cached_listing:
        open_model_files()
    enable_offline_mode()
    with pytest.raises(JobError, match=r"(?=.*offline)(?=.*not cached)(?=.*model\.safetensors)"):
        CheckpointLocator(open_model_files(), None).checkpoint_files.read_tensors(None)


def test_offline_uncached_repository_is_named(hub_directory, enable_offline_mode):
    enable_offline_mode()
    with pytest.raises(JobError, match=f"the hub is offline, and files of {REPO_ID} are not cached"):
        open_model_files()


def test_offline_generation_runs_from_cache_filled_by_transformers(hub_directory, enable_offline_mode):
    command.save_with_tokenizer("gpt2", hub_directory)
    cache_files(*(path.name for path in hub_directory.iterdir()))
    enable_offline_mode()
    assert_tensors_match(open_reader(REPO_ID), hf.AutoModelForCausalLM.from_pretrained(hub_directory))


def test_has_tokenizer_requires_vocabulary_unless_class_needs_none(tmp_path, checkpoint):
    shutil.copy(Path(checkpoint("t5"), "config.json"), tmp_path)
    assert not open_model_files(tmp_path).has_tokenizer
    write_json(tmp_path / "tokenizer_config.json", {"tokenizer_class": "T5Tokenizer"})
    assert not open_model_files(tmp_path).has_tokenizer
    hf.ByT5Tokenizer().save_pretrained(tmp_path)
    assert open_model_files(tmp_path).has_tokenizer
