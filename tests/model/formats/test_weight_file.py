"""Weight files that change while a job is using them."""

import os
import shutil

import pytest
import torch
from support.saved_checkpoints import assert_tensors_match, build_job_config, build_model, open_reader, save_model

from orchestrator import Orchestrator
from orchestrator.errors import JobError
from orchestrator.job.session import Session
from orchestrator.model.loader.tensor_reader import TensorReader

TENSOR_NAME = "model.norm.weight"
CHANGE_MESSAGE = r"model\.safetensors was modified, replaced or deleted"


def overwrite_file(path, new_path):
    with path.open("r+b") as file:
        file.write(new_path.read_bytes())


def overwrite_and_restore_mtime(path, new_path):
    stat = path.stat()
    overwrite_file(path, new_path)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def truncate_file(path, new_path):
    os.truncate(path, 100)


def replace_atomically(path, new_path):
    shutil.copy2(new_path, path.with_suffix(".tmp")).replace(path)


def delete_file(path, new_path):
    path.unlink()


def link_and_chmod(path, new_path):
    os.link(path, path.with_suffix(".backup"))
    path.chmod(0o400)


@pytest.fixture(scope="module")
def new_path(tmp_path_factory):
    """A weight file with the same header as `model`'s, and other values."""
    return save_model(build_model("llama", seed=1), tmp_path_factory.mktemp("new")) / "model.safetensors"


@pytest.fixture
def model(tmp_path):
    model = build_model("llama")
    save_model(model, tmp_path)
    return model


@pytest.mark.parametrize("change_file", [overwrite_file, overwrite_and_restore_mtime, truncate_file])
def test_modification_during_read_is_detected(tmp_path, model, new_path, change_file):
    reader = open_reader(tmp_path)
    assert torch.equal(reader.read_tensor(TENSOR_NAME), model.state_dict()[TENSOR_NAME])
    change_file(tmp_path / "model.safetensors", new_path)
    with pytest.raises(JobError, match=CHANGE_MESSAGE):
        reader.release_pages(TENSOR_NAME)
    with pytest.raises(JobError, match=CHANGE_MESSAGE):
        reader.read_tensor(TENSOR_NAME)


@pytest.mark.parametrize("change_file", [replace_atomically, delete_file, link_and_chmod])
def test_open_file_keeps_original_weights(tmp_path, model, new_path, change_file):
    reader = open_reader(tmp_path)
    reader.read_tensor(TENSOR_NAME)
    change_file(tmp_path / "model.safetensors", new_path)
    assert_tensors_match(reader, model)


@pytest.mark.parametrize("change_file", [overwrite_file, truncate_file, replace_atomically, delete_file])
def test_change_between_header_and_first_read_is_detected(tmp_path, model, new_path, change_file):
    reader = open_reader(tmp_path)
    change_file(tmp_path / "model.safetensors", new_path)
    with pytest.raises(JobError, match=CHANGE_MESSAGE):
        reader.read_tensor(TENSOR_NAME)


def test_change_between_identity_and_load_is_detected(tmp_path, model, new_path):
    with Session(build_job_config(tmp_path)) as session:
        session.get_identity()
        replace_atomically(tmp_path / "model.safetensors", new_path)
        with pytest.raises(JobError, match=CHANGE_MESSAGE):
            TensorReader(session.model.checkpoint).read_tensor(TENSOR_NAME)


def test_offloaded_job_fails_after_weights_are_overwritten(tmp_path):
    model = build_model("llama", hidden_size=480, intermediate_size=2048, num_hidden_layers=7)  # 100 MB
    path = save_model(model, tmp_path) / "model.safetensors"
    prompt_ids = [5, 6, 7]
    expected_ids = model.generate(torch.tensor([prompt_ids]), max_new_tokens=2)[0, len(prompt_ids) :].tolist()
    overrides = ["generation.max_new_tokens=2", "world=1", "threads=1", "planner.memory=96MiB", "planner.max_length=16"]
    with Orchestrator([f"model.name={tmp_path}", *overrides]) as orchestrator:
        assert "disk" in orchestrator.plan["device_map"].values()
        (result,) = orchestrator.run([{"input_ids": prompt_ids}])
        assert result["token_ids"] == expected_ids
        with path.open("r+b") as file:
            file.seek(path.stat().st_size // 2)
            file.write(bytes(1 << 20))
        with pytest.raises(JobError, match=CHANGE_MESSAGE):
            orchestrator.run([{"input_ids": prompt_ids}])
