"""Shared memory between ranks on one node: anonymous files, semaphores and a point-to-point channel.

The files come from memfd_create. They have no name, so none remains after SIGKILL, and they do not count against the
size of /dev/shm. Their descriptors reach other ranks by fork, or through /proc/PID/fd.
"""

from __future__ import annotations

import ctypes
import math
import mmap
import os
import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

_MFD_CLOEXEC = 1
_HEADER_BYTES = 8
_SEMAPHORE_BYTES = 64  # one cache line, to avoid false sharing
_libc = ctypes.CDLL(None, use_errno=True)
_libc_holding_gil = ctypes.PyDLL(None)  # for calls that never block


def create_memory_file() -> int:
    """Return the descriptor of a new anonymous file. Python builds that target an old glibc lack `os.memfd_create`."""
    descriptor = _libc.memfd_create(b"orchestrator", _MFD_CLOEXEC)
    if descriptor < 0:
        error_number = ctypes.get_errno()
        raise OSError(error_number, f"memfd_create failed: {os.strerror(error_number)}")
    return descriptor


def create_semaphore_file(initial_values: Sequence[int]) -> int:
    """Return the descriptor of a file of POSIX semaphores. Unlike multiprocessing's, they need no common parent."""
    descriptor = create_memory_file()
    os.ftruncate(descriptor, len(initial_values) * _SEMAPHORE_BYTES)
    for semaphore, initial_value in zip(map_semaphores(descriptor), initial_values, strict=True):
        _libc.sem_init(semaphore, True, initial_value)
    return descriptor


def map_semaphores(descriptor: int) -> list[Any]:
    """Return a pointer to each semaphore in a file from `create_semaphore_file`."""
    mapping = mmap.mmap(descriptor, 0)
    offsets = range(0, len(mapping), _SEMAPHORE_BYTES)
    return [ctypes.byref(ctypes.c_char.from_buffer(mapping, offset)) for offset in offsets]


post_semaphore = _libc_holding_gil.sem_post


def map_tensor(descriptor: int, shape: Sequence[int]) -> Tensor:
    """Resize the file and map it as a float32 tensor of `shape`."""
    os.ftruncate(descriptor, torch.float32.itemsize * math.prod(shape))
    return torch.frombuffer(mmap.mmap(descriptor, 0), dtype=torch.float32).view(*shape)


class WaitTimer:
    """Accumulates the time that a rank spends blocked. Semaphore waits spin for `spin_seconds` before they sleep."""

    def __init__(self, spin_seconds: float) -> None:
        self.spin_seconds = spin_seconds
        self.wait_seconds = 0.0

    def acquire_semaphore(self, semaphore: Any) -> None:
        if _libc_holding_gil.sem_trywait(semaphore) == 0:
            return
        start_time = time.perf_counter()
        while True:
            is_spinning = time.perf_counter() - start_time < self.spin_seconds
            status = _libc.sem_trywait(semaphore) if is_spinning else _libc.sem_wait(semaphore)
            if status == 0:
                break
            os.sched_yield()  # another job may share this core
        self.wait_seconds += time.perf_counter() - start_time

    @contextmanager
    def measure_wait(self) -> Iterator[None]:
        start_time = time.perf_counter()
        yield
        self.wait_seconds += time.perf_counter() - start_time


class ShmChannel:
    """A one-way ring buffer with one slot per step in flight, so the sender does not wait for the receiver.

    A slot is a file that holds the pickled batch's size, the pickled batch, and then the tensors' data.
    """

    @staticmethod
    def create_files(slot_count: int) -> list[int]:
        """Return the descriptors that both ends pass to the constructor."""
        return [create_semaphore_file([0, slot_count]), *(create_memory_file() for _ in range(slot_count))]

    def __init__(self, descriptors: list[int], wait_timer: WaitTimer) -> None:
        self._filled_slots, self._free_slots = map_semaphores(descriptors[0])
        self._slot_descriptors = descriptors[1:]
        self._wait_timer = wait_timer
        self._slot_index = 0

    def send(self, batch: Any, tensors: list[Tensor]) -> None:
        pickled_batch = pickle.dumps(batch, pickle.HIGHEST_PROTOCOL)
        buffers: list[Any] = [len(pickled_batch).to_bytes(_HEADER_BYTES), pickled_batch]
        buffers += [tensor.cpu().numpy().data for tensor in tensors if len(tensor)]
        message_bytes = sum(memoryview(buffer).nbytes for buffer in buffers)
        self._wait_timer.acquire_semaphore(self._free_slots)
        written_bytes = os.pwritev(self._advance_slot(), buffers, 0)
        if written_bytes != message_bytes:
            raise MemoryError(f"only {written_bytes} of a step's {message_bytes} bytes were written to shared memory")
        post_semaphore(self._filled_slots)

    def receive(self, get_buffers: Callable[[Any], list[Tensor]]) -> Any:
        """Return the next batch, and read its tensors into `get_buffers(batch)`."""
        self._wait_timer.acquire_semaphore(self._filled_slots)
        descriptor = self._advance_slot()
        batch_bytes = int.from_bytes(os.pread(descriptor, _HEADER_BYTES, 0))
        batch = pickle.loads(os.pread(descriptor, batch_bytes, _HEADER_BYTES))
        targets = [tensor for tensor in get_buffers(batch) if len(tensor)] if batch else []
        if targets:
            _read_tensors(descriptor, _HEADER_BYTES + batch_bytes, targets)
        post_semaphore(self._free_slots)
        return batch

    def _advance_slot(self) -> int:
        self._slot_index = (self._slot_index + 1) % len(self._slot_descriptors)
        return self._slot_descriptors[self._slot_index]


def _read_tensors(descriptor: int, offset: int, targets: list[Tensor]) -> None:
    """Fill `targets` from the file. GPU tensors are staged through host memory."""
    host_tensors = [target if target.is_cpu else torch.empty_like(target, device="cpu") for target in targets]
    os.preadv(descriptor, [tensor.numpy().data for tensor in host_tensors], offset)
    for target, host_tensor in zip(targets, host_tensors, strict=True):
        if target is not host_tensor:
            target.copy_(host_tensor)
