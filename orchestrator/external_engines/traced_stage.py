"""One stage of a traced pipeline, which forwards to the next stage every tensor that a later stage reads.

PyTorch's own traced stages do not support every model. Only their first stage may read the model's inputs, which
excludes decoder inputs, and gloo cannot send strided views such as attention masks and position biases.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.distributed.pipelining import Pipe


class _TensorMetadata(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device  # on which the traced graph expects the tensor


class TracedStage(nn.Module):
    def __init__(self, pipe: Pipe, stage_index: int, example_inputs: list[Tensor], transport_device: str) -> None:
        """The stage receives and returns tensors on `transport_device`, which the process group can send from."""
        super().__init__()
        self.stage_module = pipe.get_stage_module(stage_index)
        # The last stage passes each microbatch's output to this callback, so that logits do not accumulate.
        self.on_output: Callable[[Tensor], None] = lambda _: None
        self._transport_device = transport_device
        graph = pipe.split_gm.graph
        stage_calls = [node for node in graph.nodes if node.op == "call_module"]
        self._stage_call = stage_calls[stage_index]
        self._is_last_stage = stage_index == len(stage_calls) - 1

        # The nodes that are live at the start of each stage: model inputs and outputs of earlier stages.
        examples: dict[fx.Node, Tensor] = dict(zip(graph.find_nodes(op="placeholder"), example_inputs, strict=True))
        live_nodes = [list(examples)]
        for index, stage_call in enumerate(stage_calls[:-1]):
            stage_graph: Any = pipe.get_stage_module(index).graph
            (output_node,) = stage_graph.find_nodes(op="output")
            fake_outputs = fx.map_arg(output_node.args[0], lambda node: node.meta["val"])
            examples |= _map_outputs_to_nodes(stage_call, fake_outputs)
            later_calls = stage_calls[index + 1 :]
            live_nodes.append([node for node in examples if not node.users.keys().isdisjoint(later_calls)])
        self._received_nodes = live_nodes[stage_index]
        self._sent_nodes = [] if self._is_last_stage else live_nodes[stage_index + 1]
        self._metadata = {
            node: _TensorMetadata(tuple(examples[node].shape), examples[node].dtype, examples[node].device)
            for node in self._received_nodes + self._sent_nodes
        }

    def build_example_tensors(self) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        """Return example inputs and outputs. Without them, `PipelineStage` runs the stage to infer their shapes."""
        inputs = tuple(self._allocate_tensor(node) for node in self._received_nodes)
        if self._is_last_stage:
            return inputs, self._build_placeholder_outputs()
        return inputs, tuple(self._allocate_tensor(node) for node in self._sent_nodes)

    def forward(self, *received_tensors: Tensor) -> tuple[Tensor, ...]:
        values = dict(zip(self._received_nodes, received_tensors, strict=True))
        arguments = fx.map_arg(self._stage_call.args, lambda node: values[node].to(self._metadata[node].device))
        outputs = self.stage_module(*arguments)
        if self._is_last_stage:
            self.on_output(outputs if isinstance(outputs, Tensor) else outputs[0])
            return self._build_placeholder_outputs()
        values |= _map_outputs_to_nodes(self._stage_call, outputs)
        return tuple(self._allocate_tensor(node).copy_(values[node]) for node in self._sent_nodes)

    def _allocate_tensor(self, node: fx.Node) -> Tensor:
        """Return a contiguous tensor for the value of `node` on the transport device."""
        metadata = self._metadata[node]
        return torch.empty(metadata.shape, dtype=metadata.dtype, device=self._transport_device)

    def _build_placeholder_outputs(self) -> tuple[Tensor, ...]:
        return (torch.zeros(1, device=self._transport_device),)


def _map_outputs_to_nodes(stage_call: fx.Node, outputs: Any) -> dict[fx.Node, Tensor]:
    """Key a stage's outputs by their graph nodes: the call for a single tensor, or else its `getitem` users."""
    if isinstance(outputs, Tensor):
        return {stage_call: outputs}
    return {getitem_node: outputs[getitem_node.args[1]] for getitem_node in stage_call.users}
