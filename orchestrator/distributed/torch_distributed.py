"""Channels and tensor groups over torch.distributed: gloo between machines, and NCCL between GPUs."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from orchestrator.distributed.pipeline_runner import P2PChannel
from orchestrator.distributed.serialization import MessageCodec
from orchestrator.distributed.shared_memory import WaitTimer
from orchestrator.distributed.tensor_groups import DeviceReduceBuffers
from orchestrator.distributed.timeouts import COLLECTIVE_TIMEOUT
from orchestrator.forward_batch import ForwardBatch

_MAX_BATCH_BYTES = 1 << 30
_BATCH_CODEC = MessageCodec(ForwardBatch | None)


class PeerConnectionError(Exception):
    """The connection to another rank failed, most likely because that rank failed first."""


def init_process_group(store: dist.Store, rank: int, world_size: int, address: str) -> None:
    """Bind gloo and NCCL to the interface of `address`. By default they use the host name's, often the loopback."""
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    store.set_timeout(COLLECTIVE_TIMEOUT)
    with _translate_peer_errors():
        dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size, timeout=COLLECTIVE_TIMEOUT)


def create_process_group(ranks: Sequence[int], backend: str, device: torch.device | None = None) -> Any:
    """Every rank calls this for each group, in one order. NCCL needs `device`, or it takes one from LOCAL_RANK."""
    with _translate_peer_errors():
        return dist.new_group(sorted(ranks), COLLECTIVE_TIMEOUT, backend, device_id=device)


class _TensorPipe:
    """One direction between two ranks of a group. A send waits only when `max_pending` earlier ones are unfinished."""

    def __init__(self, group: Any, peer_rank: int, max_pending: int, wait_timer: WaitTimer) -> None:
        self._group = group
        self._peer_rank = peer_rank
        self._max_pending = max_pending
        self._wait_timer = wait_timer
        self._pending_sends: deque[tuple[Any, Tensor]] = deque()  # each holds its tensor until it has finished

    def _send_tensor(self, tensor: Tensor) -> None:
        with _translate_peer_errors():
            self._pending_sends.append((dist.isend(tensor, self._peer_rank, self._group), tensor))
            if len(self._pending_sends) > self._max_pending:
                oldest_send, _ = self._pending_sends.popleft()
                oldest_send.wait()

    def _receive_tensor(self, tensor: Tensor) -> Tensor:
        with _translate_peer_errors(), self._wait_timer.measure_wait():
            dist.recv(tensor, self._peer_rank, self._group)
        return tensor


class GlooBatchChannel(_TensorPipe):
    """Carries batches, without activations, over gloo."""

    def __init__(self, group: Any, peer_rank: int, microbatch_count: int, wait_timer: WaitTimer) -> None:
        super().__init__(group, peer_rank, 2 * microbatch_count, wait_timer)

    def send(self, batch: ForwardBatch | None, tensors: list[Tensor]) -> None:
        data = bytearray(_BATCH_CODEC.dumps(batch))
        self._send_tensor(torch.tensor([len(data)]))
        self._send_tensor(torch.frombuffer(data, dtype=torch.uint8))

    def receive(self, get_buffers: Callable[[ForwardBatch], list[Tensor]]) -> ForwardBatch | None:
        byte_count = int(self._receive_tensor(torch.tensor([0])))
        if not 0 < byte_count <= _MAX_BATCH_BYTES:
            raise ValueError(f"rank {self._peer_rank} announced a batch of {byte_count} bytes")
        return _BATCH_CODEC.loads(self._receive_tensor(torch.empty(byte_count, dtype=torch.uint8)).numpy().tobytes())


class TorchDistributedChannel(_TensorPipe):
    """Sends a batch through `batch_channel`, and then its activations as one tensor in the memory of `device`."""

    def __init__(
        self,
        batch_channel: P2PChannel,
        device: torch.device,
        group: Any,
        peer_rank: int,
        microbatch_count: int,
        wait_timer: WaitTimer,
    ) -> None:
        super().__init__(group, peer_rank, microbatch_count, wait_timer)
        self._batch_channel = batch_channel
        self._device = device

    def send(self, batch: ForwardBatch | None, tensors: list[Tensor]) -> None:
        self._batch_channel.send(batch, [])
        if any(map(len, tensors)):
            self._send_tensor(torch.cat(tensors).to(self._device))  # a copy, since the next step reuses the buffers

    def receive(self, get_buffers: Callable[[ForwardBatch], list[Tensor]]) -> ForwardBatch | None:
        batch = self._batch_channel.receive(lambda _: [])
        buffers = get_buffers(batch) if batch else []
        token_counts = [len(buffer) for buffer in buffers]
        if any(token_counts):
            received = self._receive_tensor(torch.empty(sum(token_counts), buffers[0].shape[1], device=self._device))
            for buffer, part in zip(buffers, received.split(token_counts), strict=True):
                buffer.copy_(part)
        return batch


class TorchDistributedGroup(DeviceReduceBuffers):
    """A stage's tensor ranks, over a process group."""

    def __init__(self, group: Any, *buffer_args: Any) -> None:
        """`buffer_args` follow `rank` in `DeviceReduceBuffers`."""
        super().__init__(dist.get_rank(group), *buffer_args)
        self._group = group
        self.is_capturable = dist.get_backend(group) == "nccl"

    def all_reduce_into(self, hidden_states: Tensor) -> None:
        with _translate_peer_errors():
            dist.all_reduce(self._partial_sum, group=self._group)
        hidden_states.add_(self._partial_sum)

    def all_gather(self, values: Tensor) -> Tensor:
        row_count, column_count = values.shape
        gathered = values.new_empty(self._group.size() * row_count, column_count)
        with _translate_peer_errors():
            dist.all_gather(list(gathered.split(row_count)), values.contiguous(), group=self._group)
        return gathered.view(-1, row_count, column_count)

    def gather_logits(self, vocab_range: range) -> None:
        self._logits[:, : vocab_range.start] = 0  # a sum then gathers the columns, however they are divided
        self._logits[:, vocab_range.stop :] = 0
        with _translate_peer_errors():
            dist.reduce(self._logits, group=self._group, group_dst=0)


@contextmanager
def _translate_peer_errors() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise PeerConnectionError(str(error).partition("\n")[0]) from error
