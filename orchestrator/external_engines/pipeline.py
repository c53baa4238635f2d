"""Runs prefill-only tasks through `torch.distributed.pipelining`, with one trace for each input shape."""

from __future__ import annotations

import math
from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe, pipe_split, pipeline

from orchestrator.engine.request import Request, RequestOutput
from orchestrator.errors import JobError
from orchestrator.external_engines.forward_pass import ForwardPass, PaddedLengths, build_request_outputs
from orchestrator.external_engines.loading import summarize_error
from orchestrator.external_engines.traced_stage import TracedStage
from orchestrator.kernels.interface import Kernels
from orchestrator.plan import Plan

_MIN_BUCKET_LENGTH = 32
_MAX_PADDING_RATIO = 3  # tracing takes seconds, so a trace is reused for inputs down to a third of its length
_MICROBATCHES_PER_STAGE = 2
_FALLBACK_HINT = "use strategy=sequential, with replicas for more ranks"


class MicrobatchShape(NamedTuple):
    batch_key: Hashable
    request_count: int
    lengths: PaddedLengths

    def accepts_request(self, request: Request, batch_key: Hashable) -> bool:
        return (
            batch_key == self.batch_key
            and len(request.encoder_token_ids) <= self.lengths.encoder_length
            and len(request.prompt_token_ids) <= self.lengths.prompt_length
        )


class TracedPipelineRunner:
    """A `StaticBatchRunner` for one stage. All stages get the same batches, so they trace the same shapes."""

    def __init__(
        self, forward_pass: ForwardPass, kernels: Kernels, plan: Plan, rank: int, context_length: int | None
    ) -> None:
        self._forward_pass = forward_pass
        self._kernels = kernels
        self._config = plan.scheduler_config
        self._stage_count = plan.arrangement.stages
        self._stage_index = rank % self._stage_count
        self._device = plan.ranks[rank].device
        # gloo's send and receive take host tensors only.
        self._transport_device = "cpu" if torch.distributed.get_backend() == "gloo" else self._device
        self._max_bucket_length = min(self._config.max_model_len, context_length or self._config.max_model_len)
        self._traced_stages: dict[MicrobatchShape, TracedStage] = {}
        self._model_name = type(forward_pass.model).__name__
        if forward_pass.is_padding_sensitive:
            raise JobError(f"a pipeline pads its inputs, which changes {self._model_name}'s outputs; {_FALLBACK_HINT}")
        for name in plan.split_points:
            forward_pass.model.get_submodule(name).register_forward_pre_hook(lambda *_: pipe_split())
        for parameter in forward_pass.parameters():
            # Otherwise each trace copies a tied weight for each stage that reads it.
            parameter.__deepcopy__ = partial(_skip_copy, parameter)  # type: ignore[method-assign]

    def select_batch(self, waiting_requests: list[Request]) -> list[Request]:
        shape = self._select_shape(waiting_requests[0])
        accepted_requests = [
            request
            for request in waiting_requests
            if shape.accepts_request(request, self._forward_pass.get_batch_key(request))
        ]
        return accepted_requests[: shape.request_count * self._stage_count * _MICROBATCHES_PER_STAGE]

    def run_batch(self, batch: list[Request]) -> list[RequestOutput]:
        """Return the outputs on the last stage, and an empty list on the others."""
        shape = self._select_shape(batch[0])
        if shape not in self._traced_stages:
            self._traced_stages[shape] = self._trace_stage(batch[0], shape)
        traced_stage = self._traced_stages[shape]
        request_outputs: list[RequestOutput] = []

        def pool_microbatch(model_outputs: Tensor) -> None:
            start = len(request_outputs)
            microbatch = batch[start : start + shape.request_count]
            request_outputs.extend(build_request_outputs(self._kernels, microbatch, model_outputs))

        traced_stage.on_output = pool_microbatch
        padded_batch = batch + [batch[0]] * (-len(batch) % shape.request_count)
        inputs: dict[str, Tensor] = {}
        if self._stage_index == 0:
            inputs = self._forward_pass.build_inputs(padded_batch, shape.lengths, self._transport_device)
        example_inputs, example_outputs = traced_stage.build_example_tensors()
        stage = PipelineStage(
            traced_stage,
            self._stage_index,
            self._stage_count,
            torch.device(self._transport_device),
            input_args=example_inputs,
            output_args=example_outputs,
        )
        ScheduleGPipe(stage, n_microbatches=len(padded_batch) // shape.request_count).step(*inputs.values())
        return request_outputs

    def _select_shape(self, request: Request) -> MicrobatchShape:
        """Return the shortest traced shape that accepts `request` without too much padding, or else a new shape."""
        batch_key = self._forward_pass.get_batch_key(request)
        lengths = PaddedLengths(
            encoder_length=self._round_up_to_bucket(len(request.encoder_token_ids)),
            prompt_length=self._round_up_to_bucket(len(request.prompt_token_ids)),
        )
        reusable_shapes = [
            shape
            for shape in self._traced_stages
            if shape.accepts_request(request, batch_key)
            and shape.lengths.total_length <= _MAX_PADDING_RATIO * lengths.total_length
        ]
        if reusable_shapes:
            return min(reusable_shapes, key=lambda shape: shape.lengths.total_length)
        request_count = min(self._config.max_num_requests, self._config.max_num_batched_tokens // lengths.total_length)
        return MicrobatchShape(batch_key, max(request_count, 1), lengths)

    def _round_up_to_bucket(self, length: int) -> int:
        """The buckets are 0, 32, 64, 96, 128, 192, 256, 384 and so on, up to the maximum length."""
        next_power_of_two = 2 ** length.bit_length()
        bucket_step = max(_MIN_BUCKET_LENGTH, next_power_of_two // 4)
        bucket_length = math.ceil(length / bucket_step) * bucket_step
        return min(bucket_length, max(self._max_bucket_length, length))

    def _trace_stage(self, request: Request, shape: MicrobatchShape) -> TracedStage:
        inputs = self._forward_pass.build_inputs([request] * shape.request_count, shape.lengths, self._device)
        try:
            pipe = pipeline(_PositionalAdapter(self._forward_pass, list(inputs)), tuple(inputs.values()))
            if pipe.num_stages != self._stage_count:
                raise ValueError(f"its forward pass crosses the split points {pipe.num_stages - 1} times")
            return TracedStage(pipe, self._stage_index, list(inputs.values()), self._transport_device)
        except Exception as error:  # tracing runs the model's code, which may raise any exception type
            cause = summarize_error(error.__cause__ or error)
            raise JobError(
                f"{self._model_name} cannot be traced into a pipeline ({cause}); {_FALLBACK_HINT}"
            ) from error


def _skip_copy(parameter: nn.Parameter, _memo: object) -> nn.Parameter:
    return parameter


class _PositionalAdapter(nn.Module):
    """Takes the inputs of a `ForwardPass` as positional arguments, as pipeline stages do."""

    def __init__(self, forward_pass: ForwardPass, input_names: list[str]) -> None:
        super().__init__()
        self.forward_pass = forward_pass
        self.input_names = input_names

    def forward(self, *tensors: Tensor) -> Tensor:
        return self.forward_pass(dict(zip(self.input_names, tensors, strict=True)))
