"""`input.truncate`, and rows that are too large to tokenize whole."""

import pytest
from support import command
from support.processing import Processors

from orchestrator.processing.tokenizer import LazyTokenizer

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
HUGE_TEXT = "first " + "word " * 2_000_000 + "last"


@pytest.fixture
def tokenized_lengths(monkeypatch):
    """The length of each text that reaches the tokenizer, whose memory use is proportional to it."""
    lengths = []
    encode_batch = LazyTokenizer.encode_batch

    def record_lengths(self, inputs, **kwargs):
        lengths.extend(len(text_input.text) for text_input in inputs)
        return encode_batch(self, inputs, **kwargs)

    monkeypatch.setattr(LazyTokenizer, "encode_batch", record_lengths)
    return lengths


@pytest.mark.parametrize(("truncate", "side"), [("auto", "right"), ("left", "left")])
def test_truncation_matches_tokenizer(truncate, side):
    processors = Processors(MINILM, input={"truncate": truncate})
    text = "cat " * 254 + "dog " * 200
    rows = [{"prompt": text}, {"prompt": "A question?", "text_pair": text}]
    actual = [processors.get_prompt_ids(row) for row in rows]
    processors.tokenizer.truncation_side = side
    assert actual == [processors.tokenizer.encode(*row.values(), truncation=True, max_length=256) for row in rows]


def test_only_truncated_results_are_marked(tmp_path):
    processors = Processors(command.save_with_tokenizer("gpt2", tmp_path), input={"truncate": "left"})
    assert processors.build_record("a" * 200, [5])["truncated"] is True
    assert "truncated" not in processors.build_record("a", [5])


def test_huge_row_is_an_error_row_without_being_tokenized(tokenized_lengths):
    error = Processors("distilbert/distilgpt2").process_row(HUGE_TEXT).error
    assert "too long for the model's limit of 1024" in error
    assert max(tokenized_lengths) < 100_000


@pytest.mark.parametrize(("side", "kept_word"), [("left", "last"), ("right", "first")])
def test_huge_message_is_truncated_without_being_tokenized(tokenized_lengths, side, kept_word):
    processors = Processors("HuggingFaceTB/SmolLM2-135M-Instruct", input={"truncate": side, "chat": True})
    token_ids = processors.get_prompt_ids(HUGE_TEXT)
    text = processors.tokenizer.decode(token_ids)
    assert len(token_ids) == 8192 - 256
    assert kept_word in text
    assert text.endswith("<|im_end|>\n<|im_start|>assistant\n")
    assert max(tokenized_lengths) < 100_000
