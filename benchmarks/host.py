"""Times the host's work for each generated token: the real engine loop, with a model runner that computes nothing."""

import argparse
import random
import statistics
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.tables import format_markdown_table, format_target
from orchestrator.engine.engine import EngineCore
from orchestrator.engine.request import Request, SamplingParams
from orchestrator.engine.scheduler import Scheduler
from orchestrator.forward_batch import ForwardBatch, SamplerOutput, count_blocks
from orchestrator.kernels.interface import Kernels
from orchestrator.kernels.reference import ReferenceKernels
from orchestrator.plan import SchedulerConfig

SEQUENCE_COUNT = 2048
STEP_TOKENS = 8192
VOCAB_SIZE = 128256
TARGET_MICROSECONDS = 2.0
LENGTHS = ((128, 128), (2000, 200))  # input and output tokens
EOS_TOKEN_ID = 0
SAMPLING_PARAMS = {
    "greedy": SamplingParams(eos_token_id=(EOS_TOKEN_ID,)),
    "sampled": SamplingParams(do_sample=True, temperature=0.6, top_p=0.9, eos_token_id=(EOS_TOKEN_ID,)),
}


class NullRunner:
    """Returns random tokens other than the end token."""

    is_single_stage = True

    def __init__(self) -> None:
        self._token_ids = np.random.default_rng(0).integers(1, VOCAB_SIZE, (SEQUENCE_COUNT, 1))
        self._batches: deque[ForwardBatch] = deque()
        self._row_count = 0

    def submit_batch(self, batch: ForwardBatch) -> None:
        self._batches.append(batch)

    def execute_next_batch(self) -> Any:
        self._row_count = len(self._batches.popleft().logits_indices)
        return self if self._row_count else None

    def copy_to_host_async(self, kernels: Kernels) -> Callable[[], SamplerOutput]:
        output = SamplerOutput(self._token_ids[: self._row_count])
        return lambda: output


def measure_microseconds(input_length: int, output_length: int, params: SamplingParams, step_tokens: int) -> float:
    """Return the time for each generated token, from the arrival of the requests to their outputs."""
    rng = random.Random(0)
    vocabulary = range(1, VOCAB_SIZE)
    requests = [
        Request(request_id, [], rng.choices(vocabulary, k=input_length), output_length, 0, params)
        for request_id in range(2 * SEQUENCE_COUNT)
    ]
    max_length = input_length + output_length
    block_count = SEQUENCE_COUNT * count_blocks(max_length)
    config = SchedulerConfig(SEQUENCE_COUNT, SEQUENCE_COUNT, step_tokens, 0, block_count, max_length)
    engine = EngineCore(Scheduler(config, 1, async_scheduling=True), NullRunner(), ReferenceKernels())
    start = time.perf_counter()
    for request in requests:
        engine.add_request(request)
    token_count = 0
    while not engine.is_idle:
        outputs, _ = engine.step()
        token_count += sum(len(output.completions[0].token_ids) for output in outputs)
    return (time.perf_counter() - start) / token_count * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host", description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    measure_microseconds(1, 1, SAMPLING_PARAMS["sampled"], STEP_TOKENS)  # loads the compiled seed hash
    rows = []
    for input_length, output_length in LENGTHS:
        # Long prompts need larger steps to keep all sequences running.
        step_tokens = max(STEP_TOKENS, SEQUENCE_COUNT * (input_length + output_length) // output_length)
        for name, params in SAMPLING_PARAMS.items():
            times = [
                measure_microseconds(input_length, output_length, params, step_tokens) for _ in range(options.repeats)
            ]
            median = statistics.median(times)
            rows.append(
                {
                    "Input/output tokens": f"{input_length:,}/{output_length}",
                    "Decoding": name,
                    "Tokens in a step": f"{step_tokens:,}",
                    "µs for each token": f"{median:.2f}",
                    "Target": format_target(f"{TARGET_MICROSECONDS:g}", median <= TARGET_MICROSECONDS),
                }
            )
    print(format_markdown_table(f"Host time with {SEQUENCE_COUNT:,} sequences", rows))


if __name__ == "__main__":
    main()
