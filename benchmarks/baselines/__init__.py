"""The baseline engines. Each module imports its library, and has a `load_model` that returns an inference function."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

GenerateFunction = Callable[[list[list[int]], dict[str, Any]], list[list[int]]]
"""Maps prompt token ids and transformers' generation settings to each prompt's output token ids, including EOS."""

ResultRecords = list[dict[str, Any]]  # with the fields of results.jsonl

PrefillFunction = Callable[[list[list[int]]], ResultRecords]
"""Maps prompt token ids to the results of a prefill-only task. Files are written to the working directory."""

SEED = 0


def split_into_batches[T](items: Sequence[T], batch_size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + batch_size] for start in range(0, len(items), batch_size))


def batch_by_length(prompts: list[list[int]], batch_size: int, tokenizer: Any) -> Iterator[tuple[Sequence[int], Any]]:
    """Yield each batch's row indices and padded tensors, in order of increasing prompt length."""
    sorted_indices = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    for row_indices in split_into_batches(sorted_indices, batch_size):
        yield row_indices, tokenizer.pad({"input_ids": [prompts[index] for index in row_indices]}, return_tensors="pt")
