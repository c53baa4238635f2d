"""Tensor-parallel groups whose collectives go through shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from orchestrator.distributed.shared_memory import (
    WaitTimer,
    create_memory_file,
    create_semaphore_file,
    map_semaphores,
    map_tensor,
    post_semaphore,
)
from orchestrator.forward_batch import MAX_TOP_K_CANDIDATES

_MAX_ALL_GATHER_COLUMNS = 3 * MAX_TOP_K_CANDIDATES  # each candidate's logit, raw logit and token id


class ShmTensorGroup:
    """A stage's CPU ranks. Each adds all partial sums in rank order, so the results are bitwise identical."""

    is_capturable = False

    @staticmethod
    def create_files(rank_count: int) -> list[int]:
        """Return the descriptors that every rank passes to the constructor."""
        return [create_semaphore_file([0] * rank_count), *(create_memory_file() for _ in range(3))]

    def __init__(
        self,
        descriptors: list[int],
        rank: int,
        all_reduce_shape: Sequence[int],  # [2, ranks, max_tokens, hidden]: double-buffered
        logits_shape: Sequence[int],  # [max_sequences, vocabulary]
        wait_timer: WaitTimer,
    ) -> None:
        semaphore_file, all_reduce_file, logits_file, all_gather_file = descriptors
        self.rank = rank
        self._arrival_semaphores = map_semaphores(semaphore_file)
        self._buffers = [list(buffer) for buffer in map_tensor(all_reduce_file, all_reduce_shape)]
        self._buffer_views = self._buffers  # sliced to the current step's token count
        self._buffer_index = 0
        self._logits = map_tensor(logits_file, logits_shape)
        all_gather_shape = 2, len(self._arrival_semaphores), logits_shape[0] * _MAX_ALL_GATHER_COLUMNS
        self._all_gather_buffers = map_tensor(all_gather_file, all_gather_shape)
        self._all_gather_index = 0
        self._wait_timer = wait_timer

    def get_all_reduce_buffer(self, token_count: int) -> Tensor:
        if self._buffer_views[0][0].shape[0] != token_count:
            self._buffer_views = [[partial_sum[:token_count] for partial_sum in buffer] for buffer in self._buffers]
        self._buffer_index ^= 1
        return self._buffer_views[self._buffer_index][self.rank]

    def wait_for_partial_sums(self) -> list[Tensor]:
        """Return every rank's partial sum, each [tokens, hidden]."""
        self._wait_at_barrier()
        return self._buffer_views[self._buffer_index]

    def all_reduce_into(self, hidden_states: Tensor) -> None:
        for partial_sum in self.wait_for_partial_sums():
            hidden_states.add_(partial_sum)

    def all_gather(self, values: Tensor) -> Tensor:
        self._all_gather_index ^= 1
        gathered = self._all_gather_buffers[self._all_gather_index, :, : values.numel()].unflatten(1, values.shape)
        gathered[self.rank] = values
        self._wait_at_barrier()
        return gathered

    def get_logits_buffer(self, row_count: int) -> Tensor:
        self._wait_at_barrier()  # the scheduler rank may still be sampling from the previous step's logits
        return self._logits[:row_count]

    def gather_logits(self, vocab_range: range) -> None:
        self._wait_at_barrier()

    def _wait_at_barrier(self) -> None:
        for rank, semaphore in enumerate(self._arrival_semaphores):
            if rank != self.rank:
                post_semaphore(semaphore)
        for _ in range(len(self._arrival_semaphores) - 1):
            self._wait_timer.acquire_semaphore(self._arrival_semaphores[self.rank])


class DeviceReduceBuffers:
    """The all-reduce and logits buffers of a rank that computes in its own device memory."""

    def __init__(
        self,
        rank: int,
        partial_sum_shape: Sequence[int],  # [max_tokens, hidden]
        logits_shape: Sequence[int],  # [max_sequences, vocabulary]
        device: torch.device,
    ) -> None:
        self.rank = rank
        self._logits_shape = logits_shape
        self._partial_sum_buffer = torch.empty(*partial_sum_shape, device=device)
        self._partial_sum = self._partial_sum_buffer
        self._logits_buffer = torch.empty(0, device=device)  # allocated on first use: only the last stage needs it
        self._logits = self._logits_buffer

    def get_all_reduce_buffer(self, token_count: int) -> Tensor:
        self._partial_sum = self._partial_sum_buffer[:token_count]
        return self._partial_sum

    def get_logits_buffer(self, row_count: int) -> Tensor:
        if not len(self._logits_buffer):
            self._logits_buffer = self._partial_sum_buffer.new_empty(*self._logits_shape)
        self._logits = self._logits_buffer[:row_count]
        return self._logits


class HostStagedTensorGroup(DeviceReduceBuffers):
    """GPU ranks that cannot use NCCL, such as those sharing a GPU. Their collectives go through host memory."""

    is_capturable = False

    def __init__(self, host_group: ShmTensorGroup, *buffer_args: Any) -> None:
        """`buffer_args` follow `rank` in `DeviceReduceBuffers`."""
        super().__init__(host_group.rank, *buffer_args)
        self._host_group = host_group

    def all_reduce_into(self, hidden_states: Tensor) -> None:
        self._host_group.get_all_reduce_buffer(len(self._partial_sum)).copy_(self._partial_sum)
        for partial_sum in self._host_group.wait_for_partial_sums():
            hidden_states.add_(self._partial_sum.copy_(partial_sum))

    def all_gather(self, values: Tensor) -> Tensor:
        return self._host_group.all_gather(values.cpu()).to(values.device)

    def gather_logits(self, vocab_range: range) -> None:
        host_logits = self._host_group.get_logits_buffer(len(self._logits))
        columns = slice(vocab_range.start, vocab_range.stop)
        host_logits[:, columns] = self._logits[:, columns].cpu()
        self._host_group.gather_logits(vocab_range)
        if self.rank == 0:
            self._logits.copy_(host_logits)
