"""Drives transformers' `generate` greedily, and forces on it the tokens that our sampler and beam search select."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestrator.engine.output_updater import OutputUpdater
from orchestrator.engine.persistent_batch import PersistentBatch
from orchestrator.engine.request import Request, RequestOutput, TokenBytes
from orchestrator.engine.sampling_metadata import SamplingRows, build_sampling_metadata
from orchestrator.engine.sequence_group import SequenceGroup
from orchestrator.engine.stop_checker import StopChecker
from orchestrator.errors import JobError
from orchestrator.external_engines.forward_pass import PaddedLengths, get_pad_token_id, pad_sequences
from orchestrator.external_engines.loading import TransformersModel
from orchestrator.kernels.interface import Kernels
from orchestrator.model.sampler import Sampler

_MODEL_TYPES_WITH_MASK_POSITIONS = {"bloom", "mpt"}  # they derive positions from the attention mask


class GenerationRunner:
    """A sequence's index in the persistent batch is its row in the batch that `generate` runs."""

    def __init__(
        self,
        model: TransformersModel,
        kernels: Kernels,
        token_bytes: TokenBytes,
        on_tokens: Callable[[int], None],
        device: torch.device | str = "cpu",
    ) -> None:
        """`device` is that of the model's inputs and logits."""
        self._model = model
        self._kernels = kernels
        self._on_tokens = on_tokens
        self._device = device
        self._sampler = Sampler(kernels)
        self._stop_checker = StopChecker(token_bytes)
        takes_positions = "position_ids" in inspect.signature(model.forward).parameters
        self._allows_left_padding = takes_positions or model.config.model_type in _MODEL_TYPES_WITH_MASK_POSITIONS
        self._batch = PersistentBatch(1, 1)
        self._groups: list[SequenceGroup] = []
        self._kv_cache: Any = None

    def get_batch_key(self, request: Request) -> Hashable:
        """Only requests with equal keys can share a batch."""
        if request.encoder_token_ids:
            return request.prompt_token_ids[0], len(request.prompt_token_ids)
        return None if self._allows_left_padding else len(request.prompt_token_ids)

    def run(self, requests: list[Request]) -> list[RequestOutput]:
        import transformers

        row_requests = [request for request in requests for _ in range(request.max_logits_rows)]
        self._batch = PersistentBatch(len(row_requests), max(request.max_length for request in requests))
        self._groups = [SequenceGroup(request, index) for index, request in enumerate(requests)]
        for group in self._groups:
            self._stop_checker.register_params(group.request.sampling_params)
            self._batch.add_group(group)
        self._model.generation_config = transformers.GenerationConfig()  # the requests hold the checkpoint's settings
        try:
            with self._model.register_forward_hook(self._store_kv_cache):
                self._model.generate(
                    **self._build_inputs(row_requests),
                    max_new_tokens=max(request.max_new_tokens for request in requests),
                    use_cache=True,
                    logits_processor=transformers.LogitsProcessorList([self._force_sampled_tokens]),
                    stopping_criteria=transformers.StoppingCriteriaList([self._check_finished]),
                )
        finally:
            self._kv_cache = None
        return [group.build_output() for group in self._groups]

    def _build_inputs(self, row_requests: list[Request]) -> dict[str, Any]:
        lengths = PaddedLengths.from_requests(row_requests)
        pad_token_id = get_pad_token_id(self._model)
        prompts = [request.prompt_token_ids for request in row_requests]
        prompt_ids, prompt_mask = pad_sequences(prompts, lengths.prompt_length, pad_token_id, pad_left=True)
        if not lengths.encoder_length:
            return {"input_ids": prompt_ids.to(self._device), "attention_mask": prompt_mask.to(self._device)}
        encoder_inputs = [request.encoder_token_ids for request in row_requests]
        encoder_ids, encoder_mask = pad_sequences(encoder_inputs, lengths.encoder_length, pad_token_id)
        return {
            "input_ids": encoder_ids.to(self._device),
            "attention_mask": encoder_mask.to(self._device),
            "decoder_input_ids": prompt_ids.to(self._device),
            "decoder_start_token_id": prompts[0][0],
        }

    def _store_kv_cache(self, _model: TransformersModel, _inputs: Any, outputs: Any) -> None:
        self._kv_cache = outputs.get("past_key_values", outputs.get("cache_params"))

    def _force_sampled_tokens(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """`scores` is [batch rows, vocabulary]. A row without an unfinished sequence runs on, and is ignored."""
        batch = self._batch
        indices = np.array([index for group in self._groups for index in group.indices])
        rows = SamplingRows(indices, batch.num_tokens[indices], batch.sequence_ids[indices])
        logits = scores[self._kernels.copy_to_device(indices)]
        sampled = self._sampler.sample_tokens(logits, build_sampling_metadata(batch, rows))
        output = sampled.copy_to_host_async(self._kernels)()
        update = OutputUpdater(batch, self._stop_checker).apply_output(rows, output)
        if update.fork_targets != update.fork_sources:
            parent_rows = torch.arange(len(scores))
            parent_rows[update.fork_targets] = torch.tensor(update.fork_sources)
            self._reorder_beams(input_ids, parent_rows.to(input_ids.device))
        self._on_tokens(update.token_count)
        last_token_ids = batch.token_ids[np.arange(len(scores)), batch.num_tokens - 1].clip(min=0).astype(np.int64)
        return scores.zero_().scatter_(1, self._kernels.copy_to_device(last_token_ids)[:, None], 1.0)

    def _reorder_beams(self, input_ids: Tensor, parent_rows: Tensor) -> None:
        if not hasattr(self._kv_cache, "reorder_cache"):
            raise JobError(
                f"{type(self._model).__name__} has no cache that beams can share; set generation.num_beams=1"
            )
        self._kv_cache.reorder_cache(parent_rows)
        input_ids.copy_(input_ids[parent_rows])

    def _check_finished(self, input_ids: Tensor, scores: Any, **_: Any) -> Tensor:
        return torch.full((len(input_ids),), not self._batch.sequence_count, device=input_ids.device)
