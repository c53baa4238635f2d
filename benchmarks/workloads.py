"""The workloads, and the fastest settings of each baseline for them."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from transformers import AutoTokenizer

from benchmarks.baselines import split_into_batches

TextLoader = Callable[[Path], list[str]]
"""Reads texts from the data directory."""


def _read_lines(path: Path) -> list[str]:
    with path.open(encoding="utf-8") as file:
        return [line.rstrip("\n") for line in file]


def _load_gsm8k(data_directory: Path) -> list[dict[str, str]]:
    return [json.loads(line) for line in _read_lines(data_directory / "gsm8k" / "test.jsonl")]


def load_english_news(data_directory: Path) -> list[str]:
    return _read_lines(data_directory / "ntrex" / "newstest2019-src.eng.txt")


def load_german_news(data_directory: Path) -> list[str]:
    return _read_lines(data_directory / "ntrex" / "newstest2019-ref.deu.txt")


def load_translation_prompts(data_directory: Path) -> list[str]:
    return [f"translate English to German: {sentence}" for sentence in load_english_news(data_directory)]


def load_masked_news(data_directory: Path) -> list[str]:
    """Return the English sentences, each with its middle word masked."""
    sentences = [sentence.split() for sentence in load_english_news(data_directory)]
    for words in sentences:
        words[len(words) // 2] = "[MASK]"
    return [" ".join(words) for words in sentences]


def load_short_translation_prompts(data_directory: Path) -> list[str]:
    words = " ".join(load_english_news(data_directory)).split()
    return [f"translate English to German: {' '.join(phrase)}" for phrase in split_into_batches(words, 3)]


def load_passages(model: str, token_count: int, data_directory: Path) -> list[str]:
    """Concatenate the English sentences, and split them into passages of `token_count` tokens of `model`."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    text = " ".join(load_english_news(data_directory))
    token_ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    return tokenizer.batch_decode(list(split_into_batches(token_ids, token_count)))


def load_questions(data_directory: Path) -> list[str]:
    return [row["question"] for row in _load_gsm8k(data_directory)]


def load_few_shot_questions(data_directory: Path) -> list[str]:
    rows = _load_gsm8k(data_directory)
    examples = "".join(f"Question: {row['question']}\nAnswer: {row['answer']}\n\n" for row in rows[-4:])
    return [f"{examples}Question: {row['question']}\nAnswer:" for row in rows]


@dataclass(frozen=True)
class BenchmarkWorkload:
    model: str
    load_prompts: TextLoader
    row_count: int
    generation: dict[str, Any]
    baselines: dict[str, dict[str, Any]]  # baseline name -> keyword arguments of its `load_model`
    task: str = "generate"
    use_chat_template: bool = False
    max_rows: int | None = None  # limit on concurrent requests
    load_references: TextLoader | None = None  # reference translations, for BLEU

    @property
    def is_deterministic(self) -> bool:
        return not self.generation.get("do_sample", False)

    @property
    def fastest_baseline(self) -> str:
        return next((name for name in self.baselines if name != "transformers"), "transformers")

    def replace_generation(self, **generation: Any) -> Self:
        return replace(self, generation=self.generation | generation)

    def replace_size(self, row_count: int, max_new_tokens: int) -> Self:
        return replace(self.replace_generation(max_new_tokens=max_new_tokens), row_count=row_count)


TRANSLATE = BenchmarkWorkload(
    model="google-t5/t5-small",
    load_prompts=load_translation_prompts,
    row_count=256,
    generation={"max_new_tokens": 128},
    baselines={"transformers": {"batch_size": 32}, "ctranslate2": {"batch_size": 32}},
    load_references=load_german_news,
)
COMPLETE = BenchmarkWorkload(
    model="openai-community/gpt2",
    load_prompts=load_english_news,
    row_count=64,
    generation={"max_new_tokens": 64},
    baselines={"transformers": {"batch_size": 64}, "openvino": {}},
)
CHAT = BenchmarkWorkload(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    load_prompts=load_questions,
    row_count=64,
    generation={"max_new_tokens": 128},
    baselines={"transformers": {"batch_size": 64}, "openvino": {}},
    use_chat_template=True,
)
FEW_SHOT = BenchmarkWorkload(
    model=CHAT.model,
    load_prompts=load_few_shot_questions,
    row_count=32,
    generation={"max_new_tokens": 32},
    baselines={"transformers": {"batch_size": 8}, "openvino": {"prefix_caching": True}},
)
WORKLOADS = {
    "translate": TRANSLATE,
    "complete": COMPLETE,
    "chat": CHAT,
    "single": replace(CHAT, row_count=3, max_rows=1),
    "fewshot": FEW_SHOT,
}
