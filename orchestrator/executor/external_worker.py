"""A rank of an external engine. The scheduler rank forms static batches, and broadcasts each one in its replica."""

from __future__ import annotations

__lazy_modules__ = ["orchestrator.external_engines.pipeline"]

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from orchestrator.distributed.shared_memory import ShmChannel
from orchestrator.engine.request import Request, RequestOutput, TokenBytes
from orchestrator.executor.messages import StartWorkers
from orchestrator.external_engines.deepspeed_shm import unlink_segments
from orchestrator.external_engines.generation import GenerationRunner
from orchestrator.external_engines.pipeline import TracedPipelineRunner
from orchestrator.external_engines.rank_loader import ExternalRankLoader
from orchestrator.external_engines.runners import BatchLimits, StaticBatchRunner, WholeModelRunner
from orchestrator.kernels.registry import create_kernels


class _BatchMessage(NamedTuple):
    requests: list[Request]
    token_bytes: TokenBytes  # empty except in the first message after the scheduler rank has received them


class ExternalWorker:
    def __init__(
        self,
        start_message: StartWorkers,
        rank: int,
        channels: list[ShmChannel],
        scratch_directory: Path,
        on_tokens: Callable[[int], None],
    ) -> None:
        """On the scheduler rank, `channels` lead to the replica's other ranks. Those have one, from the scheduler."""
        plan = start_message.plan
        load_config = start_message.external_config
        assert load_config is not None
        self.token_bytes: TokenBytes = []
        self._has_sent_token_bytes = False
        self._max_tokens = load_config.engine_options.get("max_tokens")
        self._waiting_requests: list[Request] = []
        self._rejected_outputs: list[RequestOutput] = []
        self._loader = ExternalRankLoader(load_config, start_message.spec, plan, rank, scratch_directory)
        self._channels = channels
        self._batch_channels = [] if self._loader.runs_in_one_process else channels

        is_scheduler_rank = self._loader.local_rank == plan.arrangement.scheduler_rank
        # If one process runs all stages, the other ranks only reserve their GPUs for it and receive no batch.
        if is_scheduler_rank or not self._loader.runs_in_one_process:
            self._forward_pass = self._loader.load_forward_pass()
            self._runner = self._create_runner(start_message, rank, on_tokens if is_scheduler_rank else lambda _: None)

    @property
    def is_idle(self) -> bool:
        return not self._waiting_requests and not self._rejected_outputs

    def add_request(self, request: Request) -> None:
        error = self._get_request_error(request)
        if error:
            self._rejected_outputs.append(RequestOutput(request.request_id, [], error))
        else:
            self._waiting_requests.append(request)

    def step(self) -> tuple[list[RequestOutput], int]:
        """Run one batch. Generated tokens are reported through `on_tokens`, since a batch may outlast the timeout."""
        if self._rejected_outputs:
            rejected_outputs = self._rejected_outputs
            self._rejected_outputs = []
            return rejected_outputs, 0
        batch = self._runner.select_batch(self._waiting_requests)
        scheduled_ids = {request.request_id for request in batch}
        self._waiting_requests = [
            request for request in self._waiting_requests if request.request_id not in scheduled_ids
        ]
        for channel in self._batch_channels:
            channel.send(_BatchMessage(batch, [] if self._has_sent_token_bytes else self.token_bytes), [])
        self._has_sent_token_bytes = bool(self.token_bytes)
        token_count = sum(len(request.prompt_token_ids) for request in batch if request.pooling_params)
        outputs = self._runner.run_batch(batch)
        self._loader.check_weight_files()  # all ranks of the replica read the same files
        return outputs, token_count

    def request_usage(self) -> None:
        for channel in self._channels:
            channel.send(None, [])

    def run_worker_loop(self) -> None:
        while message := self._channels[0].receive(lambda _: []):
            self.token_bytes += message.token_bytes
            self._runner.run_batch(message.requests)

    def _create_runner(
        self, start_message: StartWorkers, rank: int, on_tokens: Callable[[int], None]
    ) -> StaticBatchRunner:
        plan = start_message.plan
        spec = start_message.spec
        device = self._loader.input_device
        kernels = create_kernels(plan.ranks[rank].threads, plan.dtype, plan.scheduler_config.max_model_len, device)
        if self._loader.is_pipeline:
            return TracedPipelineRunner(self._forward_pass, kernels, plan, rank, spec.context)
        return WholeModelRunner(
            self._forward_pass,
            GenerationRunner(self._forward_pass.model, kernels, self.token_bytes, on_tokens, device),
            kernels,
            BatchLimits.from_plan(plan, spec),
            device,
        )

    def _get_request_error(self, request: Request) -> str | None:
        """Return an error message if this engine cannot run `request`."""
        if self._max_tokens and request.max_length > self._max_tokens:
            return f"the row may reach {request.max_length} tokens, which exceeds engine.max_tokens={self._max_tokens}"
        if self._forward_pass.count_eos_tokens(request) == 0:
            return "this classifier pools the EOS token, and the row has none"
        return None


def remove_engine_resources(scratch_directory: Path) -> None:
    """Remove what killed ranks leave outside `scratch_directory`. The fork server calls this."""
    unlink_segments(f"{scratch_directory.name}_*")
