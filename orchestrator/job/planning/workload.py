"""The planner's summary of a job's requests: measured from the input, or estimated before any row is known."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace

from orchestrator.config.generation import ResolvedGenerationConfig
from orchestrator.engine.request import Request, count_kv_blocks, needs_only_argmax
from orchestrator.forward_batch import KV_BLOCK_SIZE
from orchestrator.model.spec import Spec
from orchestrator.planners.inputs import Workload

_DEFAULT_MAX_LENGTH = 4096
_TYPICAL_PROMPT_TOKENS = 128
_UNLIMITED_CONTEXT_LENGTH = 1 << 30
_SAMPLE_LENGTH_MARGIN = 1.5


def measure_workload(task: str, requests: Iterable[Request]) -> Workload | None:
    """Return the means and maxima over `requests`, or None if there are none."""
    row_count = 0
    total_encoder_tokens = 0
    total_prompt_tokens = 0
    total_new_tokens = 0
    total_sequences = 0
    total_blocks = 0
    max_length = 0
    max_encoder_tokens = 0
    max_sequences = 0
    max_blocks = 0
    largest_row_index = 0
    shared_prefix: list[int] | None = None
    is_greedy = True
    for request in requests:
        shared_prefix = _intersect_prefix(shared_prefix, request)
        block_count = request.count_kv_blocks(request.max_new_tokens)
        sequence_count = request.max_logits_rows
        if block_count > max_blocks:
            max_blocks = block_count
            largest_row_index = request.request_id
        is_greedy = is_greedy and needs_only_argmax(request)
        row_count += 1
        total_encoder_tokens += len(request.encoder_token_ids)
        total_prompt_tokens += len(request.prompt_token_ids)
        total_new_tokens += request.max_new_tokens
        total_sequences += sequence_count
        total_blocks += block_count
        max_length = max(max_length, request.max_length)
        max_encoder_tokens = max(max_encoder_tokens, len(request.encoder_token_ids))
        max_sequences = max(max_sequences, sequence_count)
    if shared_prefix is None:
        return None
    return Workload(
        task=task,
        row_count=row_count,
        is_measured=True,
        mean_encoder_tokens=total_encoder_tokens / row_count,
        mean_prompt_tokens=total_prompt_tokens / row_count,
        mean_max_new_tokens=total_new_tokens / row_count,
        mean_sequence_count=total_sequences / row_count,
        mean_request_blocks=total_blocks / row_count,
        shared_prefix_tokens=len(shared_prefix) // KV_BLOCK_SIZE * KV_BLOCK_SIZE if row_count > 1 else 0,
        max_length=max_length,
        max_encoder_tokens=max_encoder_tokens,
        max_sequences_per_request=max_sequences,
        max_request_blocks=max_blocks,
        largest_row_index=largest_row_index,
        is_greedy=is_greedy,
    )


def _intersect_prefix(prefix: list[int] | None, request: Request) -> list[int]:
    """Return the part of `prefix` that the prefix cache could supply to `request`. `prefix` is None for the first."""
    if request.encoder_token_ids:  # cross-attention makes the decoder's KV cache specific to the request
        return []
    prompt_token_ids = request.prompt_token_ids
    # A token whose output is needed must be computed.
    first_output_position = request.pooling_params.positions[0] if request.pooling_params else len(prompt_token_ids) - 1
    if prefix is None:
        return prompt_token_ids[:first_output_position]
    length = min(len(prefix), first_output_position)
    if prefix[:length] != prompt_token_ids[:length]:
        length = next(index for index in range(length) if prefix[index] != prompt_token_ids[index])
    return prefix[:length]


def add_length_margin(workload: Workload, spec: Spec, max_length: int | None) -> Workload:
    """Raise the maxima of a sampled `workload`, within the model's context and `max_length` (planner.max_length)."""
    context_length = spec.context or _UNLIMITED_CONTEXT_LENGTH
    has_two_contexts = workload.is_generation and spec.is_encoder_decoder
    length_limit = min(
        max_length or _UNLIMITED_CONTEXT_LENGTH, 2 * context_length if has_two_contexts else context_length
    )

    def add_margin(value: int, limit: float = math.inf) -> int:
        return max(value, math.ceil(min(_SAMPLE_LENGTH_MARGIN * value, limit)))

    max_sequences = workload.max_sequences_per_request
    if not workload.is_generation and spec.head.kind != "labels":  # it counts positions, so it grows with the length
        max_sequences = add_margin(max_sequences, length_limit)
    return replace(
        workload,
        max_length=add_margin(workload.max_length, length_limit),
        max_encoder_tokens=add_margin(workload.max_encoder_tokens, min(length_limit, context_length)),
        max_sequences_per_request=max_sequences,
        max_request_blocks=add_margin(workload.max_request_blocks),
    )


def estimate_workload(
    spec: Spec,
    task: str,
    is_encoder_decoder: bool,
    generation_config: ResolvedGenerationConfig,
    max_length: int | None,
    row_count: int,
) -> Workload:
    """Assume rows of `max_length` tokens. If that is None, assume typical rows, with capacity for a long one."""
    is_generation = task == "generate"
    context_length = spec.context or _UNLIMITED_CONTEXT_LENGTH
    # The encoder and the decoder each have their own positions.
    model_max_length = 2 * context_length if is_generation and is_encoder_decoder else context_length
    max_row_length = min(max_length or _DEFAULT_MAX_LENGTH, model_max_length)

    max_new_tokens, min_new_tokens = generation_config.get_new_token_limits(1)
    if is_generation:
        new_tokens = min(max(max_new_tokens, 1), max_row_length - 1, context_length - 1)
        max_input_length = min(max_row_length - new_tokens, context_length)
    else:
        new_tokens = 1
        max_input_length = min(max_row_length, context_length)
    input_length = max_input_length if max_length else min(_TYPICAL_PROMPT_TOKENS, max_input_length)
    encoder_tokens = input_length if is_encoder_decoder else 0
    prompt_tokens = 1 if is_encoder_decoder and is_generation else input_length

    sequence_count = generation_config.sampling_params.sequence_count
    mean_logits_rows = sequence_count
    max_logits_rows = sequence_count
    if not is_generation and spec.head.kind != "labels":
        mean_logits_rows = 1 if task == "fill_mask" else input_length
        max_logits_rows = max_row_length

    # However the longest row is divided into prompt and output, each part rounds up by at most one block.
    cross_attention_tokens = max_row_length if is_encoder_decoder and not is_generation else 0
    long_prompt_blocks = count_kv_blocks(cross_attention_tokens, max_input_length, new_tokens, sequence_count)
    long_output_blocks = count_kv_blocks(0, 1, max_row_length, 1)
    typical_request = Request(0, [], [], new_tokens, min_new_tokens, generation_config.sampling_params)
    return Workload(
        task=task,
        row_count=row_count,
        is_measured=False,
        mean_encoder_tokens=encoder_tokens,
        mean_prompt_tokens=prompt_tokens,
        mean_max_new_tokens=new_tokens,
        mean_sequence_count=mean_logits_rows,
        mean_request_blocks=count_kv_blocks(encoder_tokens, prompt_tokens, new_tokens, sequence_count),
        shared_prefix_tokens=0,
        max_length=max_row_length,
        max_encoder_tokens=min(max_row_length, context_length) if is_encoder_decoder else 0,
        max_sequences_per_request=max_logits_rows,
        max_request_blocks=max(long_prompt_blocks + 2 * sequence_count, long_output_blocks + 2),
        is_greedy=is_generation and needs_only_argmax(typical_request),
    )
