"""GPU detection, with a directory of empty files as /dev."""

import pytest
import torch

from orchestrator.utils import hardware


@pytest.mark.parametrize(
    ("device_files", "visible_devices", "is_found_without_torch"),
    [
        (["nvidiactl", "nvidia3"], None, True),
        (["nvidiactl", "nvidia0", "nvidia1"], "1,0", True),
        (["nvidiactl", "nvidia0"], "GPU-8f6c", True),
        (["nvidiactl", "nvidia0"], "", False),
        (["nvidiactl", "nvidia0"], "-1", False),
        (["nvidiactl", "nvidia0"], "1", False),
        (["nvidiactl", "nvidia-uvm"], None, False),
        ([], None, False),
    ],
)
def test_has_gpu_reads_device_files(tmp_path, monkeypatch, device_files, visible_devices, is_found_without_torch):
    for name in device_files:
        (tmp_path / name).touch()
    monkeypatch.setattr(hardware, "_DEVICE_DIRECTORY", tmp_path)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible_devices is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    assert hardware.has_gpu() == (is_found_without_torch and torch.version.cuda is not None)
