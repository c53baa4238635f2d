"""The input of a stack: token, token type and position embeddings."""

from __future__ import annotations

import torch
from torch import Tensor

from orchestrator.kernels.interface import PreparedInputs
from orchestrator.model import sharding
from orchestrator.model.loader.weight_loader import LinearOp, WeightLoader
from orchestrator.model.spec import Positions, Spec, Stack
from orchestrator.model.transformer_layer import Norm, TensorGroup
from orchestrator.plan import TensorParallelRank


class InputEmbedding:
    def __init__(
        self,
        spec: Spec,
        stack: Stack,
        tensor_rank: TensorParallelRank,
        loader: WeightLoader,
        token_embedding: LinearOp,
        tensor_group: TensorGroup | None,
    ) -> None:
        self._token_embedding = token_embedding
        self._tensor_group = tensor_group
        self._scale = spec.embedding_scale
        self._vocab_range = sharding.get_shard_range(spec.vocabulary, tensor_rank)
        self._positions = stack.positions
        self._position_table = loader.load_vector(f"{stack.positions.module}.weight") if stack.positions else None
        self._type_table = loader.load_vector(f"{stack.token_types[0]}.weight") if stack.token_types else None
        self._norm = Norm(spec, loader, stack.first_norm) if stack.first_norm else None
        self._project_in = loader.load_replicated(sharding.get_replicated_linears(spec, True, False)).get("project_in")

    def __call__(self, inputs: PreparedInputs, hidden_states: Tensor) -> None:
        """Write `hidden_states` [tokens, hidden]."""
        token_ids = inputs.token_ids
        if self._tensor_group is None:
            self._project_embeddings(self._token_embedding.gather_embeddings(token_ids), hidden_states)
        else:
            local_ids = token_ids.clamp(self._vocab_range[0], self._vocab_range[-1])
            embeddings = self._token_embedding.gather_embeddings(local_ids - self._vocab_range.start)
            embeddings.masked_fill_((local_ids != token_ids)[:, None], 0)
            self._project_embeddings(embeddings, self._tensor_group.get_all_reduce_buffer(len(token_ids)))
            self._tensor_group.all_reduce_into(hidden_states.zero_())
        if self._scale != 1:
            hidden_states *= self._scale
        if self._type_table is not None:
            hidden_states += self._type_table[0 if inputs.token_type_ids is None else inputs.token_type_ids]
        if self._positions and self._position_table is not None:
            hidden_states += self._position_table.index_select(0, _compute_position_ids(self._positions, inputs))
        if self._norm:
            self._norm(hidden_states, hidden_states)

    def _project_embeddings(self, embeddings: Tensor, out: Tensor) -> None:
        if self._project_in:
            self._project_in(embeddings.float(), out)
        else:
            out.copy_(embeddings)


def _compute_position_ids(rule: Positions, inputs: PreparedInputs) -> Tensor:
    """Return each token's row of the position table."""
    padding_id = rule.uncounted_token
    if padding_id is None:
        return inputs.positions + rule.offset
    is_counted = inputs.token_ids != padding_id
    counted_before = is_counted.cumsum(0) - is_counted.long()
    # Such a model is bidirectional, so each of its sequences is whole within the step.
    sequence_starts = torch.arange(len(is_counted), device=is_counted.device) - inputs.positions
    return torch.where(is_counted, counted_before - counted_before[sequence_starts] + rule.offset, padding_id)
