"""Prefill-only tasks: converts requests to a model's padded inputs, and its outputs to request outputs."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from orchestrator.engine import pooler
from orchestrator.engine.request import Request, RequestOutput
from orchestrator.external_engines.loading import TransformersModel
from orchestrator.kernels.interface import Kernels

# These mix adjacent tokens regardless of the attention mask, or pool the last position.
_PADDING_SENSITIVE_MODEL_TYPES = {
    "big_bird",
    "canine",
    "convbert",
    "fnet",
    "funnel",
    "mobilebert",
    "nystromformer",
    "xlnet",
    "yoso",
}


class PaddedLengths(NamedTuple):
    """The number of tokens in each sequence of a batch after padding."""

    encoder_length: int
    prompt_length: int

    @classmethod
    def from_requests(cls, batch: Sequence[Request]) -> PaddedLengths:
        return cls(
            encoder_length=max(len(request.encoder_token_ids) for request in batch),
            prompt_length=max(len(request.prompt_token_ids) for request in batch),
        )

    @property
    def total_length(self) -> int:
        return self.encoder_length + self.prompt_length


def pad_sequences(
    sequences: Sequence[Sequence[int]], length: int, pad_value: int, pad_left: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the padded values and the attention mask, each a host tensor of [sequences, length]."""

    def pad_sequence(sequence: Sequence[int], value: int) -> list[int]:
        padding = [value] * (length - len(sequence))
        return [*padding, *sequence] if pad_left else [*sequence, *padding]

    padded_values = torch.tensor([pad_sequence(sequence, pad_value) for sequence in sequences])
    attention_mask = torch.tensor([pad_sequence([1] * len(sequence), 0) for sequence in sequences])
    return padded_values, attention_mask


def get_pad_token_id(model: TransformersModel) -> int:
    pad_token_id = getattr(model.config.get_text_config(), "pad_token_id", None)
    return pad_token_id if pad_token_id is not None and pad_token_id >= 0 else 0


class ForwardPass(nn.Module):
    """Wraps a model as a function from named tensors to one tensor, which is the form that tracing needs."""

    def __init__(self, model: TransformersModel, head_kind: str) -> None:
        super().__init__()
        self.model = model
        self.head_kind = head_kind
        self.is_padding_sensitive = model.config.model_type in _PADDING_SENSITIVE_MODEL_TYPES
        text_config = model.config.get_text_config()
        if head_kind == "labels" and getattr(text_config, "pad_token_id", None) is None:
            # Such a classifier reads the last token that is not padding, so pad with an id outside the vocabulary.
            embedding = model.get_input_embeddings()
            max_token_id = embedding.num_embeddings - 1
            text_config.pad_token_id = max_token_id + 1
            embedding.register_forward_pre_hook(partial(_clamp_token_ids, max_token_id))
        self._pad_token_id = get_pad_token_id(model)

    def count_eos_tokens(self, request: Request) -> int | None:
        """Return the count for an encoder-decoder classifier, which reads the last EOS token; otherwise None."""
        if self.head_kind == "labels" and self.model.config.is_encoder_decoder:
            return (request.encoder_token_ids or request.prompt_token_ids).count(self.model.config.eos_token_id)
        return None

    def get_batch_key(self, request: Request) -> Hashable:
        """Requests can share a batch only if their keys are equal."""
        assert request.pooling_params is not None
        return (
            bool(request.encoder_token_ids),
            bool(request.pooling_params.token_type_ids),
            self.count_eos_tokens(request),
            PaddedLengths.from_requests([request]) if self.is_padding_sensitive else None,
        )

    def build_inputs(self, batch: Sequence[Request], lengths: PaddedLengths, device: str) -> dict[str, Tensor]:
        """Return the model's keyword arguments, each [requests, tokens] on `device`."""
        prompts = [request.prompt_token_ids for request in batch]
        prompt_ids, prompt_mask = pad_sequences(prompts, lengths.prompt_length, self._pad_token_id)
        inputs = {"input_ids": prompt_ids, "attention_mask": prompt_mask}
        if lengths.encoder_length:
            encoder_prompts = [request.encoder_token_ids for request in batch]
            encoder_ids, encoder_mask = pad_sequences(encoder_prompts, lengths.encoder_length, self._pad_token_id)
            inputs = {"input_ids": encoder_ids, "attention_mask": encoder_mask}
            if self.head_kind != "labels":  # a classifier derives its decoder inputs from `input_ids`
                inputs["decoder_input_ids"] = prompt_ids
                inputs["decoder_attention_mask"] = prompt_mask
        token_type_ids = [request.pooling_params.token_type_ids for request in batch if request.pooling_params]
        if any(token_type_ids):
            inputs["token_type_ids"], _ = pad_sequences(token_type_ids, inputs["input_ids"].shape[1], 0)
        return {name: tensor.to(device) for name, tensor in inputs.items()}

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        """Return [requests, tokens, outputs], or [requests, labels] for a sequence classifier."""
        module = self.model
        if self.head_kind == "none":
            is_encoder_only = module.config.is_encoder_decoder and "decoder_input_ids" not in inputs
            module = module.get_encoder() if is_encoder_only else module.base_model
        cache_options = {"use_cache": False} if getattr(module.config.get_text_config(), "use_cache", False) else {}
        outputs = module(**inputs, **cache_options, return_dict=True)
        return outputs.last_hidden_state if self.head_kind == "none" else outputs.logits


def _clamp_token_ids(max_token_id: int, _embedding: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A forward pre-hook that keeps an out-of-vocabulary padding id within the embedding table."""
    token_ids, *other_args = args
    return token_ids.clamp(max=max_token_id), *other_args


def build_request_outputs(kernels: Kernels, batch: Sequence[Request], model_outputs: Tensor) -> list[RequestOutput]:
    """Pool `model_outputs`, the result of `ForwardPass`. Rows beyond `batch` pad a microbatch and are ignored."""
    request_outputs = []
    for request, model_output in zip(batch, model_outputs, strict=False):
        params = request.pooling_params
        assert params is not None
        # [positions, outputs]
        selected_outputs = model_output[None] if model_output.ndim == 1 else model_output[list(params.positions)]
        reduced_outputs = pooler.reduce_outputs(
            kernels, params.task, selected_outputs.float().contiguous(), params.target_token_ids
        )
        request_outputs.append(pooler.build_pooling_output(request, reduced_outputs))
    return request_outputs
