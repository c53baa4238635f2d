"""Decides how many draft tokens each decoding sequence gets in a step, by their expected gain."""

from __future__ import annotations

import numpy as np

from orchestrator.engine.ngram_proposer import MAX_DRAFT_TOKENS, NgramProposer, create_proposer_state
from orchestrator.engine.persistent_batch import PersistentBatch
from orchestrator.forward_batch import IndexArray
from orchestrator.plan import SchedulerConfig


class DraftScheduler:
    def __init__(self, config: SchedulerConfig, batch: PersistentBatch) -> None:
        self._config = config
        self._batch = batch
        self._proposer = NgramProposer()

    def write_draft_tokens(self, indices: IndexArray, step_tokens: int, key_count: int) -> IndexArray | None:
        """Write draft tokens after the last token of the sequences at `indices`, and return their counts, if any.

        The step has `step_tokens` other tokens, and reads `key_count` keys. A draft token costs its arithmetic. If it
        is accepted, it saves that, and its share of a step's fixed cost and of the reading of the KV cache.
        """
        config = self._config
        batch = self._batch
        token_budget = min(config.max_num_draft_tokens, config.max_num_batched_tokens - step_tokens)
        min_probability = step_tokens / (step_tokens + config.step_overhead + config.kv_read_overhead * key_count)
        draft_counts = None
        for row, index in enumerate(indices.tolist()):
            if token_budget <= 0:
                break
            group = batch.groups[index]
            state = group.proposer_state
            if state is None:
                if group.request.sampling_params.sequence_count > 1:
                    continue
                state = group.proposer_state = create_proposer_state(group.request.encoder_token_ids)
            if state.cooldown_steps:
                state.cooldown_steps -= 1
                continue
            length = int(batch.num_tokens[index])
            max_count = min(MAX_DRAFT_TOKENS, token_budget, int(batch.max_lens[index]) - length - 1)
            drafts = self._proposer.propose_tokens(state, batch.token_ids[index, :length], max_count, min_probability)
            if drafts:
                batch.token_ids[index, length : length + len(drafts)] = drafts
                draft_counts = np.zeros_like(indices) if draft_counts is None else draft_counts
                draft_counts[row] = len(drafts)
                token_budget -= len(drafts)
        return draft_counts
