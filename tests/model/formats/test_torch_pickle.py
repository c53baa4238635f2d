"""`.bin` files: single and indexed, in torch's zip format and its legacy format."""

import os
import zipfile
from unittest.mock import patch

import pytest
import torch
from support.saved_checkpoints import (
    assert_tensors_match,
    assert_transformers_loads,
    build_job_config,
    build_model,
    open_reader,
    run_export,
    save_indexed_pickles,
)

from orchestrator.errors import JobError
from orchestrator.job.session import Session
from orchestrator.model.formats.unsharded import read_unsharded
from orchestrator.model.loader.tensor_reader import TensorReader

parametrize_format = pytest.mark.parametrize("use_zip_format", [True, False])


@parametrize_format
def test_views_and_shared_cuda_storages_are_read(tmp_path, use_zip_format):
    base = torch.randn(1200, 1000)
    tensors = {
        "odd_size": torch.randn(3).half(),  # misaligns the following storages in the legacy format
        "base": base,
        "strided": base[5:90:2, 7:33],
        "column_major": base.T,  # large enough to be read in several chunks
        "expanded": base[3].expand(4, 1000),
        "parameter": torch.nn.Parameter(torch.randn(5, 3).bfloat16()),
        "empty": torch.empty(0, 4),
        "scalar": torch.tensor(7),
    }
    path = tmp_path / "weights.bin"
    with patch("torch.serialization.location_tag", return_value="cuda:3"):
        torch.save(tensors | {"comment": "text"}, path, _use_new_zipfile_serialization=use_zip_format)
    reader = TensorReader(read_unsharded([path]))
    assert list(reader.tensors) == list(tensors)
    for name, expected in tensors.items():
        slices = (slice(1, 900),) * expected.ndim
        assert torch.equal(reader.read_tensor(name), expected)
        assert torch.equal(reader.read_tensor(name, *slices), expected[slices])
    second_row_pointer = reader.read_tensor("base").data_ptr() + base[0].nbytes
    assert reader.read_tensor("base", slice(1, 2)).data_ptr() == second_row_pointer  # zero-copy


@parametrize_format
@pytest.mark.parametrize("is_indexed", [False, True])
def test_pickled_model_loads_and_exports(tmp_path, use_zip_format, is_indexed):
    model = build_model("gpt2", torch.float16)
    if is_indexed:
        save_indexed_pickles(model, tmp_path, use_zip_format)
    else:
        model.config.save_pretrained(tmp_path)
        torch.save(model.state_dict(), tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=use_zip_format)
    reader = open_reader(tmp_path)
    assert_tensors_match(reader, model)
    assert "lm_head.weight" not in reader.tensors  # detected as tied to the embedding
    export_directory = run_export(tmp_path, tmp_path / "export")
    assert (export_directory / "model.safetensors").stat().st_size < 2 * model.num_parameters() + 5000
    assert_transformers_loads(export_directory, model)


@parametrize_format
@pytest.mark.parametrize("engine", ["native", "transformers"])
def test_invalid_shard_is_named_in_error(tmp_path, use_zip_format, engine):
    save_indexed_pickles(build_model("gpt2"), tmp_path, use_zip_format)
    shard_path = tmp_path / "pytorch_model-1.bin"

    def assert_rejected(message):
        with pytest.raises(JobError, match=message):
            if engine == "native":
                open_reader(tmp_path, engine=engine)
            else:
                with Session(build_job_config(tmp_path, engine=engine)) as session:
                    session.model.build_load_config(engine)

    if engine == "native":
        wrong_tensors = {"transformer.wpe.weight": torch.ones(2, 2)}
        torch.save(wrong_tensors, shard_path, _use_new_zipfile_serialization=use_zip_format)
        assert_rejected(r"(?s)wpe.weight in pytorch_model-1.bin has shape \[2, 2\].* missing from pytorch_model-1.bin")
    for truncated_size in (shard_path.stat().st_size - 9, 40, 0):
        os.truncate(shard_path, truncated_size)
        assert_rejected("pytorch_model-1.bin is truncated")
    shard_path.unlink()
    assert_rejected("lacks pytorch_model-1.bin")


@parametrize_format
def test_code_in_pickle_is_rejected_without_execution(tmp_path, use_zip_format):
    marker_path = tmp_path / "marker"

    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(marker_path),)

    path = tmp_path / "weights.bin"
    content = {"weight": torch.ones(2), "object": DirectoryCreator()}
    torch.save(content, path, _use_new_zipfile_serialization=use_zip_format)
    with pytest.raises(JobError, match=r"weights.bin contains objects other than tensors \(posix.mkdir\)"):
        read_unsharded([path])
    assert not marker_path.exists()


def test_compressed_archive_is_rejected(tmp_path):
    torch.save({"weight": torch.ones(200)}, tmp_path / "original.bin")
    with (
        zipfile.ZipFile(tmp_path / "original.bin") as original_archive,
        zipfile.ZipFile(tmp_path / "compressed.bin", "w", zipfile.ZIP_DEFLATED) as compressed_archive,
    ):
        for name in original_archive.namelist():
            compressed_archive.writestr(name, original_archive.read(name))
    with pytest.raises(JobError, match=r"compressed.bin was repacked"):
        read_unsharded([tmp_path / "compressed.bin"])
