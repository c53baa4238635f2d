"""Output reduction for prefill-only tasks, shared by all engines."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from orchestrator.engine.request import Request, RequestOutput
from orchestrator.kernels.interface import Kernels

MASK_PREDICTION_COUNT = 5

ReducedOutputs = NDArray[Any]
"""One row for each position. score: the target's log-probability, and whether the target is the argmax. fill_mask: the
most probable token ids, then their probabilities. Other tasks: the model's outputs."""

_MIN_NORM = 1e-12


def reduce_outputs(kernels: Kernels, task: str, outputs: Tensor, target_token_ids: Sequence[int]) -> ReducedOutputs:
    """`outputs` is [positions, features], and may belong to several requests."""
    return reduce_outputs_async(kernels, task, outputs, target_token_ids)()


def reduce_outputs_async(
    kernels: Kernels, task: str, outputs: Tensor, target_token_ids: Sequence[int]
) -> Callable[[], ReducedOutputs]:
    """Start the work of `reduce_outputs` on the device. The returned function waits for the result."""
    if task not in ("score", "fill_mask"):
        wait_for_outputs = kernels.copy_to_host_async(outputs)
        return lambda: wait_for_outputs()[0].copy()
    count = 1 if task == "score" else min(MASK_PREDICTION_COUNT, outputs.shape[1])
    top_token_ids, logits = kernels.sample_top_k(outputs, None, count)
    targets = np.array(target_token_ids)
    if task == "score":
        logits = outputs.gather(1, kernels.copy_to_device(targets[:, None]))
    wait_for_arrays = kernels.copy_to_host_async(top_token_ids, logits - kernels.compute_logsumexp(outputs)[:, None])

    def wait_for_result() -> ReducedOutputs:
        token_ids, logprobs = wait_for_arrays()
        if task == "score":
            return np.column_stack([logprobs, token_ids[:, 0] == targets])
        return np.hstack([token_ids, np.where(token_ids < 0, np.nan, np.exp(logprobs))])

    return wait_for_result


def build_pooling_output(request: Request, reduced_outputs: ReducedOutputs) -> RequestOutput:
    """`reduced_outputs` covers all the request's positions."""
    params = request.pooling_params
    assert params is not None
    if not np.isfinite(reduced_outputs).all():
        error = "the model's outputs are not finite; check its weights, or use dtype=float32"
        return RequestOutput(request.request_id, [], error)
    if params.task != "embed":
        return RequestOutput(request.request_id, [], pooling_output=reduced_outputs)
    embedding = np.concatenate([_pool_states(reduced_outputs, params.positions, mode) for mode in params.pooling.modes])
    if params.pooling.normalize:
        embedding = embedding / max(np.linalg.norm(embedding), _MIN_NORM)
    return RequestOutput(request.request_id, [], pooling_output=embedding)


def _pool_states(states: NDArray[Any], positions: Sequence[int], mode: str) -> NDArray[Any]:
    """Reduce `states` [positions, hidden] by one of sentence-transformers' modes."""
    match mode:
        case "cls":
            return states[0]
        case "lasttoken":
            return states[-1]
        case "max":
            return states.max(axis=0)
        case "weightedmean":
            return np.average(states, axis=0, weights=np.asarray(positions, np.float32) + 1)
        case _:
            return states.sum(axis=0) / (len(states) if mode == "mean" else len(states) ** 0.5)
