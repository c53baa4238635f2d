"""A lower bound on a job's FLOPs, counted from transformers' model independently of orchestrator's engine."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Self

import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM


def build_model(config: Any, device: str, dtype: str = "float32") -> Any:
    """Build a transformers model with random weights, or without storage on the meta device."""
    model_class = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    with torch.device(device):
        return model_class.from_config(deepcopy(config), dtype=getattr(torch, dtype)).eval()


def _list_unshared_positions(prompts: list[list[int]]) -> list[int]:
    """Return each prompt token's 1-based position. A prefix that several prompts share is listed once."""
    positions = []
    trie: dict[int, Any] = {}
    for prompt in prompts:
        node = trie
        for position, token_id in enumerate(prompt, 1):
            if token_id not in node:
                positions.append(position)
            node = node.setdefault(token_id, {})
    return positions


@dataclass(frozen=True)
class FlopCounter:
    """The sizes of a model that determine its FLOPs per token."""

    encoder_weight_count: int  # includes the decoder's cross-attention key and value projections
    decoder_weight_count: int
    head_weight_count: int
    query_feature_count: int  # summed over the layers of one stack

    @classmethod
    def from_config(cls, config: Any) -> Self:
        model = build_model(config, "meta")
        head = model.get_output_embeddings()
        encoder_weight_count = 0
        decoder_weight_count = 0
        for name, module in model.named_modules():
            if type(module).__name__ not in ("Linear", "Conv1D") or module is head:
                continue
            if name.startswith("encoder.") or name.endswith(("EncDecAttention.k", "EncDecAttention.v")):
                encoder_weight_count += module.weight.numel()
            else:
                decoder_weight_count += module.weight.numel()
        return cls(
            encoder_weight_count=encoder_weight_count,
            decoder_weight_count=decoder_weight_count,
            head_weight_count=head.weight.numel(),
            query_feature_count=config.num_hidden_layers * config.hidden_size,
        )

    @property
    def decode_weight_count(self) -> int:
        """Number of weights that one decode step reads."""
        return self.decoder_weight_count + self.head_weight_count

    def count_flops(self, prompts: list[list[int]], output_lengths: list[int]) -> int:
        """Count the GEMM and attention FLOPs to generate `output_lengths[i]` tokens for each `prompts[i]`."""
        lengths = list(zip(map(len, prompts), output_lengths, strict=True))
        encoder_token_count = 0
        encoder_key_count = 0  # query-key pairs of encoder self-attention and cross-attention
        if self.encoder_weight_count:
            decoder_positions: list[int] = []
            for prompt_length, output_length in lengths:
                encoder_token_count += prompt_length
                encoder_key_count += prompt_length * (prompt_length + output_length)
                decoder_positions += range(1, output_length + 1)
        else:
            decoder_positions = _list_unshared_positions(prompts)
            for prompt_length, output_length in lengths:
                decoder_positions += range(prompt_length + 1, prompt_length + output_length)
        multiply_add_count = (
            self.encoder_weight_count * encoder_token_count
            + self.decoder_weight_count * len(decoder_positions)
            + self.head_weight_count * sum(output_lengths)
        )
        attention_flops = 4 * self.query_feature_count * (sum(decoder_positions) + encoder_key_count)
        return 2 * multiply_add_count + attention_flops
