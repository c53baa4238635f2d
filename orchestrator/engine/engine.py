"""The engine loop on the scheduler's rank: schedule a step, launch it, and apply its output."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from orchestrator.engine.pooler import ReducedOutputs, build_pooling_output, reduce_outputs_async
from orchestrator.engine.request import Request, RequestOutput
from orchestrator.engine.scheduler import Scheduler
from orchestrator.engine.scheduler_output import SchedulerOutput
from orchestrator.forward_batch import ForwardBatch, SamplerOutput
from orchestrator.kernels.interface import Kernels
from orchestrator.model.sampler import SampledTokens


class BatchRunner(Protocol):
    @property
    def is_single_stage(self) -> bool: ...

    def submit_batch(self, forward_batch: ForwardBatch) -> None:
        """Send a step to the first stage."""

    def execute_next_batch(self) -> Tensor | SampledTokens | None:
        """Run the oldest submitted step on this stage. Return its tokens, or the outputs of a prefill-only task."""


class EngineCore:
    def __init__(self, scheduler: Scheduler, runner: BatchRunner, kernels: Kernels) -> None:
        self.token_bytes = scheduler.token_bytes
        self._scheduler = scheduler
        self._runner = runner
        self._kernels = kernels
        # The device can fill in placeholders if the ranks that embed a step have just sampled the one before.
        self._resolves_on_device = runner.is_single_stage and scheduler.microbatch_count == 1
        self._output_waiters: deque[Callable[[], Any]] = deque()  # one for each launched step

    @property
    def is_idle(self) -> bool:
        return self._scheduler.is_idle

    def add_request(self, request: Request) -> None:
        self._scheduler.add_request(request)

    def step(self) -> tuple[list[RequestOutput], int]:
        """Finish one step. Return the requests that it finished, and the tokens that it generated or prefilled."""
        scheduler = self._scheduler
        if not self._output_waiters:
            self._submit_steps()
            self._launch_step(scheduler.in_flight[0])
        if scheduler.async_scheduling:  # the device gets the next step before the host waits for this one
            scheduler.add_placeholders()
            self._submit_steps()
            if len(scheduler.in_flight) > 1:
                self._launch_step(scheduler.in_flight[1])
        step = scheduler.in_flight[0]
        output = self._output_waiters.popleft()()
        if not step.pooling_chunks:
            return scheduler.update_from_output(output)
        scheduler.update_from_output(None)
        return _distribute_outputs(step, output), step.token_count

    def _submit_steps(self) -> None:
        while step := self._scheduler.schedule_step():
            forward_batch = step.forward_batch
            if forward_batch.has_placeholders and not self._resolves_on_device:
                forward_batch = _resolve_placeholders(forward_batch, self._output_waiters[0]())
            self._runner.submit_batch(forward_batch)

    def _launch_step(self, step: SchedulerOutput) -> None:
        output = self._runner.execute_next_batch()
        self._scheduler.mark_launched(step)
        if output is None:
            self._output_waiters.append(lambda: None)
        elif isinstance(output, Tensor):
            self._output_waiters.append(self._reduce_outputs(step, output))
        else:
            self._output_waiters.append(output.copy_to_host_async(self._kernels))

    def _reduce_outputs(self, step: SchedulerOutput, outputs: Tensor) -> Callable[[], ReducedOutputs]:
        """All requests of a job have one task."""
        target_token_ids: list[int] = []
        for group, output_range in step.pooling_chunks:
            params = group.request.pooling_params
            assert params is not None
            target_token_ids += params.target_token_ids[output_range]
        assert params is not None
        return reduce_outputs_async(self._kernels, params.task, outputs, target_token_ids)


def _resolve_placeholders(forward_batch: ForwardBatch, previous_output: SamplerOutput) -> ForwardBatch:
    assert forward_batch.decoder is not None
    token_ids = forward_batch.decoder.token_ids
    is_placeholder = token_ids < 0
    token_ids[is_placeholder] = previous_output.token_ids[~token_ids[is_placeholder], 0].clip(min=0)
    return forward_batch._replace(has_placeholders=False)


def _distribute_outputs(step: SchedulerOutput, reduced_outputs: ReducedOutputs) -> list[RequestOutput]:
    """Give each request its rows of `reduced_outputs`, and return the outputs of those that have all theirs."""
    request_outputs = []
    first_row = 0
    for group, output_range in step.pooling_chunks:
        row_count = output_range.stop - output_range.start
        parts = group.reduced_outputs
        parts.append(reduced_outputs[first_row : first_row + row_count])
        first_row += row_count
        if output_range.stop == group.request.max_logits_rows:
            joined = parts[0] if len(parts) == 1 else np.concatenate(parts)
            request_outputs.append(build_pooling_output(group.request, joined))
    return request_outputs
