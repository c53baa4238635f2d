"""Converts input rows to engine requests, tokenizing them in batches. An invalid row yields its error instead."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from orchestrator.config.generation import (
    ResolvedGenerationConfig,
    check_generation_overrides,
    merge_overrides,
    parse_generation_values,
    resolve_generation_config,
)
from orchestrator.config.schema import JobConfig
from orchestrator.data.rows import InputRow
from orchestrator.engine.request import Request
from orchestrator.errors import JobError, RowError
from orchestrator.processing.model_resolver import ResolvedModel
from orchestrator.processing.prompt_builder import PromptBuilder, RawInput, RowPrompt
from orchestrator.processing.request_builder import RequestBuilder, TokenizedRow
from orchestrator.processing.tokenizer import TextInput, TokenizedInput

# The tokenizer's working memory is many times the size of its input.
_MAX_BATCH_ROWS = 256
_MAX_BATCH_CHARS = 1 << 18
_GENERATION_CONFIG_CACHE_SIZE = 256


@dataclass(frozen=True, slots=True, kw_only=True)
class AnnotatedRow(InputRow):
    """A row, with what `OutputProcessor` needs to know about how its request was built."""

    is_truncated: bool
    is_chat_reply: bool  # the output starts a new message, instead of continuing the prompt's text


class ProcessedRow(NamedTuple):
    row: InputRow
    request: Request | None
    error: str | None = None


class _PendingRow(NamedTuple):
    """A row that awaits tokenization."""

    row: InputRow
    row_prompt: RowPrompt
    text_inputs: list[TextInput]  # the prompt unless it is token ids, then what yields the continuation's tokens
    generation_config: ResolvedGenerationConfig


class InputProcessor:
    def __init__(self, config: JobConfig, model: ResolvedModel, generation_values: dict[str, Any]) -> None:
        """`generation_values` are the checkpoint's generation settings, merged with the job's."""
        self._model = model
        self._tokenizer = model.tokenizer
        self._task = model.task.name
        self._seed = config.seed
        self._generation_values = generation_values
        if model.pooling_config.do_lower_case:
            self._tokenizer.enable_lowercase()
        self.request_builder = RequestBuilder(config, model)
        self._prompt_builder = PromptBuilder(config.input, model, self.request_builder.truncator)
        self._resolve_row_generation = lru_cache(_GENERATION_CONFIG_CACHE_SIZE)(self._resolve_serialized_overrides)
        self.generation_config = self._resolve_overrides(config.generation.get_explicit_values())

    def process_rows(self, rows: Iterable[InputRow]) -> Iterator[ProcessedRow]:
        """Yield a `ProcessedRow` for each of `rows`, in order."""
        batch: list[_PendingRow | ProcessedRow] = []
        char_count = 0
        for row in rows:
            try:
                pending_row = self._prepare_row(row)
            except RowError as error:
                batch.append(_make_error_row(row, error))
            else:
                batch.append(pending_row)
                char_count += _count_characters(pending_row)
            if len(batch) == _MAX_BATCH_ROWS or char_count > _MAX_BATCH_CHARS:
                yield from self._process_batch(batch)
                batch = []
                char_count = 0
        yield from self._process_batch(batch)

    def get_raw_input(self, row: InputRow) -> RawInput | None:
        """Return a valid row's text, pair or messages, before the checkpoint's default prompt. None for token ids."""
        return self._prompt_builder.get_raw_input(row)

    def check_unused_settings(self) -> None:
        """Raise `JobError` if an `input` setting applied to none of the rows that were processed."""
        self._prompt_builder.check_unused_settings()

    def _resolve_overrides(self, overrides: dict[str, Any]) -> ResolvedGenerationConfig:
        """Apply the job's or a row's `overrides`, and validate the result against the model."""
        generation_config = resolve_generation_config(merge_overrides(self._generation_values, overrides), self._seed)
        check_generation_overrides(overrides, generation_config.sampling_params)
        token_ids_by_key = generation_config.get_token_ids_by_key()
        if self._model.is_encoder_decoder and self._task == "generate":
            if generation_config.start_token is None:
                raise JobError("the checkpoint has no decoder start token; set generation.decoder_start_token_id")
            token_ids_by_key["decoder_start_token_id"] = (generation_config.start_token,)
        elif overrides.get("decoder_start_token_id") is not None:
            raise JobError("generation.decoder_start_token_id has no effect on a model with no encoder; remove it")
        vocab_size = self._model.spec.vocabulary
        for key, token_ids in token_ids_by_key.items():
            for token_id in token_ids:
                if not 0 <= token_id < vocab_size:
                    raise JobError(
                        f"generation.{key} has the token {token_id}; the model's ids are 0 to {vocab_size - 1}"
                    )
        if generation_config.sampling_params.stop_strings and not self._tokenizer.is_available:
            raise JobError("generation.stop_strings needs a tokenizer, and the model has none; add its files")
        return generation_config

    def _resolve_serialized_overrides(self, overrides_json: str) -> ResolvedGenerationConfig:
        return self._resolve_overrides(parse_generation_values(json.loads(overrides_json)))

    def _get_row_generation_config(self, overrides: Any) -> ResolvedGenerationConfig:
        if not isinstance(overrides, dict):  # a column of this name may hold ordinary text
            return self.generation_config
        # A columnar format fills in null for the settings that only other rows have.
        overrides = {key: value for key, value in overrides.items() if value is not None}
        if not overrides:
            return self.generation_config
        if self._task != "generate":
            raise RowError(f"has generation settings, which do not apply to task={self._task}")
        try:
            return self._resolve_row_generation(json.dumps(overrides))
        except JobError as error:
            raise RowError(f"has an invalid setting: {error}") from None

    def _prepare_row(self, row: InputRow) -> _PendingRow:
        if row.error:
            raise RowError(row.error)
        row_prompt = self._prompt_builder.build_prompt(row)
        generation_config = self._get_row_generation_config(row_prompt.generation_overrides)
        prompt = row_prompt.prompt
        continuation = row_prompt.continuation
        if isinstance(prompt, TokenizedInput):
            text_inputs = []
        elif not isinstance(continuation, str):
            text_inputs = [prompt]
        elif not continuation:
            raise RowError("has an empty continuation")
        elif self._model.is_encoder_decoder:
            text_inputs = [prompt, TextInput(continuation, is_target=True)]
        else:
            joined_input = TextInput(prompt.text + continuation, add_special_tokens=prompt.add_special_tokens)
            text_inputs = [_strip_context(prompt), joined_input]
        return _PendingRow(row, row_prompt, text_inputs, generation_config)

    def _process_batch(self, batch: list[_PendingRow | ProcessedRow]) -> Iterator[ProcessedRow]:
        text_inputs = [text for entry in batch if isinstance(entry, _PendingRow) for text in entry.text_inputs]
        try:
            batch_outputs = iter(self._tokenizer.encode_batch(text_inputs))
        except RowError:  # the rows are tokenized individually, so that only the invalid ones fail
            batch_outputs = None
        for entry in batch:
            if isinstance(entry, ProcessedRow):
                yield entry
                continue
            try:
                if batch_outputs is None:
                    tokenized_inputs = self._tokenizer.encode_batch(entry.text_inputs)
                else:
                    tokenized_inputs = [next(batch_outputs) for _ in entry.text_inputs]
                processed_row = self._build_request(entry, tokenized_inputs)
            except RowError as error:
                processed_row = _make_error_row(entry.row, error)
            yield processed_row

    def _build_request(self, pending_row: _PendingRow, tokenized_inputs: list[TokenizedInput]) -> ProcessedRow:
        row = pending_row.row
        prompt = pending_row.row_prompt.prompt
        continuation: TokenizedInput | None = None
        is_chat_reply = isinstance(prompt, TextInput) and _starts_new_message(prompt)
        if isinstance(prompt, TextInput):
            prompt = tokenized_inputs[0]
        if isinstance(pending_row.row_prompt.continuation, list):
            continuation = TokenizedInput(pending_row.row_prompt.continuation)
        elif len(tokenized_inputs) > 1 and self._model.is_encoder_decoder:
            continuation = tokenized_inputs[1]
        elif len(tokenized_inputs) > 1:
            prompt, continuation = self._split_continuation(*tokenized_inputs)
        tokenized_row = TokenizedRow(prompt, continuation, pending_row.row_prompt.decoder_input_ids)
        request, is_truncated = self.request_builder.build_request(
            row.index, tokenized_row, pending_row.generation_config
        )
        if is_truncated or is_chat_reply:
            row = AnnotatedRow(row.index, row.line, row.fields, is_truncated=is_truncated, is_chat_reply=is_chat_reply)
        return ProcessedRow(row, request)

    def _split_continuation(
        self, context: TokenizedInput, joined: TokenizedInput
    ) -> tuple[TokenizedInput, TokenizedInput]:
        """Return the tokens of the context and of the continuation. `joined` is their texts, tokenized as one."""
        assert context.text_input is not None and joined.text_input is not None
        # An end token that the tokenizer appends is part of neither.
        suffix_count = self._tokenizer.special_token_counts.suffix if joined.text_input.add_special_tokens else 0
        context_ids = context.token_ids[: len(context.token_ids) - suffix_count]
        joined_ids = joined.token_ids[: len(joined.token_ids) - suffix_count]
        if joined_ids[: len(context_ids)] == context_ids:
            continuation_ids = joined_ids[len(context_ids) :]
        else:  # a token spans the boundary
            continuation_text = joined.text_input.text[len(context.text_input.text) :]
            continuation_ids = self._tokenizer.encode_continuation(continuation_text)
        return TokenizedInput(context_ids, (), context.text_input), TokenizedInput(continuation_ids)


def _starts_new_message(prompt: TextInput) -> bool:
    return prompt.chat is not None and not prompt.chat.template_kwargs.get("continue_final_message")


def _strip_context(prompt: TextInput) -> TextInput:
    """Leave the user's trailing whitespace to the continuation, because a space belongs to the following token."""
    stripped_text = prompt.text.rstrip()
    if stripped_text == prompt.text or _starts_new_message(prompt):
        return prompt
    return TextInput(stripped_text, add_special_tokens=prompt.add_special_tokens)


def _count_characters(pending_row: _PendingRow) -> int:
    """Return the size of a row for batching. A token id counts as one character."""
    prompt = pending_row.row_prompt.prompt
    if isinstance(prompt, TokenizedInput):
        return len(prompt.token_ids)
    return sum(len(text_input.text) + len(text_input.text_pair or "") for text_input in pending_row.text_inputs)


def _make_error_row(row: InputRow, error: RowError) -> ProcessedRow:
    message = str(error)
    return ProcessedRow(row, None, message if message.startswith("line ") else f"line {row.line} {message}")
