"""Times vLLM on the GPU benchmark's rows, in a process of its own: python -m benchmarks.baselines.vllm JOB RESULT"""

import json
import sys
import time
from pathlib import Path
from typing import Any

_MAX_MODEL_LEN = 4096


def time_workloads(job: dict[str, Any]) -> list[float]:
    """Return the seconds of each of the job's workloads. The first one is the warm-up."""
    import vllm

    float8_options = {"quantization": "fp8", "kv_cache_dtype": "fp8"} if job["dtype"] == "float8" else {}
    engine = vllm.LLM(
        job["model"], skip_tokenizer_init=True, dtype="bfloat16", max_model_len=_MAX_MODEL_LEN, **float8_options
    )
    seconds = []
    for rows in job["workloads"]:
        prompts = [{"prompt_token_ids": row["input_ids"]} for row in rows]
        sampling_params = [
            vllm.SamplingParams(
                n=row["generation"].get("num_return_sequences", 1),
                temperature=row["generation"].get("temperature", 0.0),
                max_tokens=row["generation"]["max_new_tokens"],
                ignore_eos=True,
                detokenize=False,
            )
            for row in rows
        ]
        start = time.perf_counter()
        engine.generate(prompts, sampling_params, use_tqdm=False)
        seconds.append(time.perf_counter() - start)
    return seconds


if __name__ == "__main__":
    job_path, result_path = map(Path, sys.argv[1:])
    result_path.write_text(json.dumps(time_workloads(json.loads(job_path.read_text()))))
