"""The CPU analogue of CUDA graphs: captures a sequence of kernel launches, and replays it without the model code."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor


class _KernelLaunch(NamedTuple):
    kernel: Callable[..., None]
    args: list[Any]


class _ArgumentSlot(NamedTuple):
    """Before a replay, `args[arg_index]` is set to the graph's input number `input_index`."""

    args: list[Any]
    arg_index: int
    input_index: int


class _KernelGraph(NamedTuple):
    launches: list[_KernelLaunch]
    argument_slots: list[_ArgumentSlot]


class KernelLauncher:
    def __init__(self) -> None:
        self._captured_launches: list[_KernelLaunch] | None = None  # None unless a capture is in progress
        self._graphs: dict[Hashable, _KernelGraph] = {}

    def launch_kernel(self, kernel: Callable[..., None], *args: Any) -> None:
        if self._captured_launches is not None:
            self._captured_launches.append(_KernelLaunch(kernel, list(args)))
        kernel(*args)

    def invalidate_graphs(self) -> None:
        """Drop all graphs and abort any capture, because an address in their arguments is about to change."""
        self._graphs.clear()
        self._captured_launches = None

    def capture_or_replay(self, key: Hashable, inputs: Sequence[Any], launch_kernels: Callable[[], object]) -> None:
        """Replay the graph of `key` on `inputs`. If there is none, call `launch_kernels` and capture it."""
        input_values = [value.data_ptr() if isinstance(value, Tensor) else value for value in inputs]
        graph = self._graphs.get(key)
        if graph is None:
            self._capture_graph(key, input_values, launch_kernels)
            return
        for args, arg_index, input_index in graph.argument_slots:
            args[arg_index] = input_values[input_index]
        for kernel, args in graph.launches:
            kernel(*args)

    def _capture_graph(self, key: Hashable, input_values: list[Any], launch_kernels: Callable[[], object]) -> None:
        self._captured_launches = []
        launch_kernels()
        launches = self._captured_launches
        self._captured_launches = None
        if launches is None:  # invalidated during the capture
            return
        input_indices = {_get_identity(value): index for index, value in enumerate(input_values) if value is not None}
        argument_slots = []
        for launch in launches:
            for arg_index, arg in enumerate(launch.args):
                input_index = input_indices.get(_get_identity(arg))
                if input_index is not None:
                    argument_slots.append(_ArgumentSlot(launch.args, arg_index, input_index))
        self._graphs[key] = _KernelGraph(launches, argument_slots)


def _get_identity(value: Any) -> int:
    """Addresses are compared by value, and arrays by object identity."""
    return value if type(value) is int else id(value)
