"""Recovery from a corrupt cache of compiled kernels."""

import numba
import numpy as np
import pytest

from orchestrator.kernels.cpu.compiler import jit_entry_point


def increment_element(array):
    array[0] += 1


def run_kernel(dtype=np.int64):
    """Run `increment_element` through a new dispatcher, as a new process would. Return True on a cache hit."""
    kernel = jit_entry_point(increment_element)
    array = np.array([41], dtype)
    kernel(array)
    assert array[0] == 42
    return bool(kernel.stats.cache_hits)


def truncate_content(content):
    return content[:100]


def zero_object_code(content):
    """Leave the pickle valid."""
    start = content.index(b"\x7fELF") + 64
    return content[:start] + bytes(64) + content[start + 64 :]


@pytest.fixture(autouse=True)
def use_temporary_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize(
    ("pattern", "corrupt_content"),
    [("*.nbi", truncate_content), ("*.nbc", truncate_content), ("*.nbc", zero_object_code)],
)
def test_corrupt_entry_is_recompiled_and_replaced(tmp_path, pattern, corrupt_content):
    assert not run_kernel()
    (path,) = tmp_path.rglob(pattern)
    path.write_bytes(corrupt_content(path.read_bytes()))
    assert not run_kernel()
    assert run_kernel()


def test_entry_of_another_signature_is_recompiled(tmp_path):
    run_kernel(np.int64)
    run_kernel(np.float32)
    int64_path, float32_path = sorted(tmp_path.rglob("*.nbc"))
    int64_path.write_bytes(float32_path.read_bytes())
    assert not run_kernel(np.int64)


def test_unwritable_entry_is_not_an_error(tmp_path):
    run_kernel()
    (path,) = tmp_path.rglob("*.nbc")
    path.unlink()
    path.mkdir()
    assert not run_kernel()
