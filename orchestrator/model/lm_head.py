"""The output of the last stack: logits over the vocabulary or the labels, or the bare hidden states."""

from __future__ import annotations

from torch import Tensor

from orchestrator.kernels.interface import ArgmaxResult
from orchestrator.model import sharding
from orchestrator.model.loader.weight_loader import LinearOp, WeightLoader
from orchestrator.model.spec import Spec
from orchestrator.model.transformer_layer import Norm, TensorGroup
from orchestrator.plan import TensorParallelRank


class OutputHead:
    def __init__(
        self,
        spec: Spec,
        tensor_rank: TensorParallelRank,
        loader: WeightLoader,
        vocab_linears: dict[str, LinearOp],
        tensor_group: TensorGroup | None,
    ) -> None:
        replicated_linears = loader.load_replicated(sharding.get_replicated_linears(spec, False, True))
        self._dense = replicated_linears.get("dense")
        self._norm = Norm(spec, loader, spec.head.norm) if spec.head.norm else None
        self._embedding_size = spec.embedding_size
        self.projection = replicated_linears.get("labels")
        self.column_range = range(spec.output_size)  # that this rank computes
        self.tensor_group = None  # if the columns are sharded
        if spec.head.kind == "vocabulary":
            self.projection = vocab_linears[spec.output_module]
            self.column_range = sharding.get_shard_range(spec.vocabulary, tensor_rank)
            self.tensor_group = tensor_group

    def transform_states(self, states: Tensor, scratch: Tensor) -> Tensor:
        """Apply the dense layer and norm before the projection. The result may be in the float32 buffer `scratch`."""
        if self._dense:
            shape = states.shape[0], self._embedding_size
            transformed = scratch.view(-1)[: shape[0] * shape[1]].view(shape)
            self._dense(states, transformed)
            states = transformed
        if self._norm:
            self._norm(states, states)
        return states

    def compute_argmax(self, states: Tensor) -> ArgmaxResult | None:
        """Return the argmax among this rank's columns, if the kernels find it faster than all logits."""
        assert self.projection is not None
        return self.projection.compute_argmax(states)

    def get_logits_buffer(self, row_count: int, local_buffer: Tensor | None) -> Tensor:
        """Return [rows, outputs]. All tensor ranks must call this together."""
        if self.tensor_group:
            return self.tensor_group.get_logits_buffer(row_count)
        assert local_buffer is not None
        return local_buffer[:row_count]

    def compute_logits(self, states: Tensor, logits: Tensor) -> None:
        """Write this rank's columns of `logits`."""
        assert self.projection is not None
        self.projection(states, logits[:, self.column_range.start : self.column_range.stop])
