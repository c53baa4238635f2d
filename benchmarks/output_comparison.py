"""Extracts the comparable values from an engine's result records, and compares them."""

from pathlib import Path
from typing import Any

from safetensors import safe_open

from benchmarks.job import ComparableOutput

RELATIVE_TOLERANCE = 1e-4  # relative to the row's largest absolute value


def _extract_prefill_output(task: str, record: dict[str, Any], output_directory: Path) -> ComparableOutput:
    """`record` has the fields of a line of results.jsonl. A file that it names is in `output_directory`."""
    if task == "classify":
        scores = [score for _, score in sorted(record["scores"].items())]
        return ComparableOutput(exact_values=[record["label"]], float_values=scores)
    if task == "embed":
        return ComparableOutput(exact_values=[], float_values=record["embedding"])
    if task == "score":
        return ComparableOutput(exact_values=[record["is_greedy"]], float_values=record["token_logprobs"])
    if task == "fill_mask":
        predictions = [prediction for mask_predictions in record["predictions"] for prediction in mask_predictions]
        return ComparableOutput(
            exact_values=[prediction["token_id"] for prediction in predictions],
            float_values=[prediction["score"] for prediction in predictions],
        )
    if "logits" in record:  # the Python API returns the array
        logits = record["logits"]
    else:
        with safe_open(output_directory / record["file"], framework="numpy") as file:
            logits = file.get_tensor(record["key"])
    return ComparableOutput(exact_values=[], float_values=logits.max(axis=-1).tolist())


def extract_outputs(task: str, records: list[dict[str, Any]], output_directory: Path) -> dict[str, Any]:
    """Return the output fields of a `RunResult`, as keyword arguments."""
    if task != "generate":
        return {"prefill_outputs": [_extract_prefill_output(task, record, output_directory) for record in records]}
    return {
        "token_ids": [record["token_ids"] for record in records],
        "texts": [record["output"] for record in records],
    }


def is_output_close(actual: ComparableOutput, expected: ComparableOutput) -> bool:
    if actual["exact_values"] != expected["exact_values"]:
        return False
    if len(actual["float_values"]) != len(expected["float_values"]):
        return False
    tolerance = RELATIVE_TOLERANCE * max(map(abs, expected["float_values"]))
    value_pairs = zip(actual["float_values"], expected["float_values"], strict=True)
    return all(abs(actual_value - expected_value) <= tolerance for actual_value, expected_value in value_pairs)
