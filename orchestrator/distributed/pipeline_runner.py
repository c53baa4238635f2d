"""How a step crosses the ranks of one replica.

The scheduler's rank sends a batch to the first stage. Each rank passes it, with its activations, to the rank with the
same tensor index in the next stage. It ends at the scheduler's rank, which is on the last stage.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from orchestrator.forward_batch import ForwardBatch
from orchestrator.model.model_runner import ModelRunner
from orchestrator.model.sampler import SampledTokens
from orchestrator.plan import Arrangement


class P2PChannel(Protocol):
    """A one-way, ordered channel. A batch of None asks the ranks to report their usage."""

    def send(self, batch: ForwardBatch | None, tensors: list[Tensor]) -> None: ...

    def receive(self, get_buffers: Callable[[ForwardBatch], list[Tensor]]) -> ForwardBatch | None: ...


def get_p2p_pairs(arrangement: Arrangement) -> list[tuple[int, int]]:
    """Return (sender, receiver) for each channel."""
    scheduler_rank = arrangement.scheduler_rank
    to_first_stage = [(scheduler_rank, rank) for rank in range(arrangement.tensor) if rank != scheduler_rank]
    return to_first_stage + [(rank, rank + arrangement.tensor) for rank in range(scheduler_rank)]


class PipelineRunner:
    def __init__(self, model_runner: ModelRunner, inbound: P2PChannel | None, outbound: list[P2PChannel]) -> None:
        self._model_runner = model_runner
        self._inbound = inbound
        self._outbound = outbound
        self._local_batches: deque[ForwardBatch | None] = deque()  # if the scheduler's rank is also the first stage

    @property
    def is_single_stage(self) -> bool:
        return self._inbound is None

    def submit_batch(self, batch: ForwardBatch | None) -> None:
        self._send_batch(batch, to_first_stage=True)
        if self._inbound is None:
            self._local_batches.append(batch)

    def execute_next_batch(self) -> Tensor | SampledTokens | None:
        batch = self._receive_batch()
        return self._model_runner.execute_batch(batch) if batch else None

    def run_worker_loop(self) -> None:
        """On any rank but the scheduler's, run steps until a usage report is requested."""
        while batch := self._receive_batch():
            self._model_runner.execute_batch(batch)
            self._send_batch(batch, to_first_stage=False)
        self._send_batch(None, to_first_stage=False)

    def _send_batch(self, batch: ForwardBatch | None, to_first_stage: bool) -> None:
        for channel in self._outbound:
            channel.send(batch, self._model_runner.get_intermediate_tensors(batch, to_first_stage) if batch else [])

    def _receive_batch(self) -> ForwardBatch | None:
        if self._inbound is None:
            return self._local_batches.popleft()
        runner = self._model_runner
        return self._inbound.receive(lambda batch: runner.get_intermediate_tensors(batch, runner.shard.is_first_stage))
