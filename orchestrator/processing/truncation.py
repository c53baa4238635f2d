"""Implements `input.truncate`, and bounds the size of the text that reaches the tokenizer."""

from __future__ import annotations

from copy import deepcopy
from typing import Any, NamedTuple

from orchestrator.errors import RowError
from orchestrator.processing.tokenizer import Chat, LazyTokenizer, TextInput, TokenizedInput, count_common_prefix

# Tokenizing takes over 100 bytes of memory per character, so a longer text is tokenized through a window.
_MIN_WINDOW_CHARS = 1 << 16
_MIN_WINDOW_CHARS_PER_TOKEN = 8
_MAX_WINDOW_CHARS = 1 << 20
_MAX_WINDOW_CHARS_PER_TOKEN = 32
_WINDOW_MARGIN_TOKENS = 128  # the tokens at a window's edge may differ from those of the whole text


class TextSlot(NamedTuple):
    """The location of a string in a chat: a message's `content`, or the `text` of one of its parts."""

    container: dict[str, Any]
    key: str

    def get_text(self) -> str:
        return self.container[self.key]

    def set_text(self, text: str) -> None:
        self.container[self.key] = text


def list_text_slots(messages: list[dict[str, Any]]) -> list[TextSlot]:
    slots = []
    for message in messages:
        content = message.get("content")
        if isinstance(content, str):
            slots.append(TextSlot(message, "content"))
        elif isinstance(content, list):
            slots += [TextSlot(part, "text") for part in content if isinstance(part, dict) and "text" in part]
    return slots


class Truncator:
    def __init__(self, tokenizer: LazyTokenizer, side: str | None, max_model_len: int, is_embedding_chat: bool) -> None:
        """`side` is the end that is removed: "left", "right", or None if truncation is disabled.

        With `is_embedding_chat`, a chat is truncated as sentence-transformers does it.
        """
        self.side = side
        self._tokenizer = tokenizer
        self._max_model_len = max_model_len
        self._is_embedding_chat = is_embedding_chat
        self._min_window_chars = max(_MIN_WINDOW_CHARS, _MIN_WINDOW_CHARS_PER_TOKEN * max_model_len)
        self._max_window_chars = max(_MAX_WINDOW_CHARS, _MAX_WINDOW_CHARS_PER_TOKEN * max_model_len)

    def clip_text(self, text: str) -> str:
        """Remove, from a very long `text`, characters that truncation would certainly remove.

        If truncation is disabled, raise `RowError` instead of removing any.
        """
        window_chars = self._min_window_chars
        while len(text) > window_chars:
            window = text[-window_chars:] if self.side == "left" else text[:window_chars]
            token_count = len(self._tokenizer.encode_text(window))
            if token_count > self._max_model_len + _WINDOW_MARGIN_TOKENS:
                if self.side is None:
                    raise self.make_length_error(f"more than {token_count - _WINDOW_MARGIN_TOKENS}")
                return window
            if window_chars >= self._max_window_chars:
                raise _make_size_error(len(text), self._max_window_chars)
            window_chars = min(4 * window_chars, self._max_window_chars)
        return text

    def render_clipped_chat(self, chat: Chat) -> TextInput:
        """Render `chat`, with `clip_text` applied to each message."""
        if any(len(slot.get_text()) > self._min_window_chars for slot in list_text_slots(chat.messages)):
            chat = deepcopy(chat)
            for slot in list_text_slots(chat.messages):
                slot.set_text(self.clip_text(slot.get_text()))
        text_input = self._tokenizer.render_chat(chat)
        if len(text_input.text) > 2 * self._max_window_chars:
            raise _make_size_error(len(text_input.text), 2 * self._max_window_chars)
        return text_input

    def truncate_input(self, tokenized: TokenizedInput, max_length: int) -> TokenizedInput:
        """Truncate to `max_length` tokens, keeping the tokenizer's special tokens and the chat template's text."""
        text_input = tokenized.text_input
        if text_input is None:
            return self._slice_tokens(tokenized, max_length)
        if text_input.chat and self._is_embedding_chat:
            return self._truncate_embedding_chat(tokenized, text_input.chat, max_length)
        if text_input.chat:
            return self._truncate_messages(tokenized, text_input.chat, max_length)
        if text_input.text_pair is not None:
            return self._slice_tokens(self._truncate_pair(text_input, max_length), max_length)
        special_counts = self._tokenizer.special_token_counts
        return self._slice_tokens(tokenized, max_length, special_counts.prefix, special_counts.suffix)

    def make_length_error(self, token_count: int | str, reserves_output: bool = False) -> RowError:
        qualifier = " with one output token" if reserves_output else ""
        return RowError(
            f"has a prompt of {token_count} tokens, too long for the model's limit of {self._max_model_len}"
            f"{qualifier}; shorten it, or set input.truncate=left or right"
        )

    def _slice_tokens(
        self, tokenized: TokenizedInput, max_length: int, prefix_count: int = 0, suffix_count: int = 0
    ) -> TokenizedInput:
        """Remove tokens from `side`, but not the first `prefix_count` or the last `suffix_count`."""
        token_count = len(tokenized.token_ids)
        excess_count = token_count - max_length
        if excess_count <= 0:
            return tokenized
        if max_length <= prefix_count + suffix_count:
            raise RowError(f"cannot be truncated to {max_length} tokens: the special tokens alone take that many")
        start = prefix_count if self.side == "left" else max_length - suffix_count
        stop = start + excess_count
        token_type_ids = tokenized.token_type_ids
        return tokenized._replace(
            token_ids=tokenized.token_ids[:start] + tokenized.token_ids[stop:],
            token_type_ids=[*token_type_ids[:start], *token_type_ids[stop:]],
        )

    def _truncate_pair(self, text_input: TextInput, max_length: int) -> TokenizedInput:
        hf_tokenizer = self._tokenizer.hf_tokenizer
        declared_side = hf_tokenizer.truncation_side
        hf_tokenizer.truncation_side = self.side
        try:
            return self._tokenizer.encode_batch([text_input], truncation="longest_first", max_length=max_length)[0]
        finally:
            hf_tokenizer.truncation_side = declared_side

    def _truncate_messages(self, tokenized: TokenizedInput, chat: Chat, max_length: int) -> TokenizedInput:
        """Shorten the longest message until the rendered chat fits."""
        chat = deepcopy(chat)
        slots = list_text_slots(chat.messages)
        while len(tokenized.token_ids) > max_length:
            slot = max(slots, key=lambda slot: len(slot.get_text()), default=None)
            if slot is None or not slot.get_text():
                raise RowError(f"cannot be truncated to {max_length} tokens: the chat template alone takes more")
            slot.set_text(self._remove_tokens(slot.get_text(), len(tokenized.token_ids) - max_length))
            tokenized = self._encode_chat(chat)
        return tokenized

    def _remove_tokens(self, text: str, token_count: int) -> str:
        """Remove up to `token_count` tokens, and at least one character, from `side` of `text`."""
        hf_tokenizer = self._tokenizer.hf_tokenizer
        if hf_tokenizer.is_fast:
            encoding = hf_tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            spans = encoding["offset_mapping"]
            if token_count >= len(spans):
                return ""
            char_count = spans[token_count - 1][1] if self.side == "left" else len(text) - spans[-token_count][0]
        else:
            char_count = token_count // 4  # there are no offsets, and a character is at most 4 byte tokens
        char_count = max(char_count, 1)
        return text[char_count:] if self.side == "left" else text[:-char_count]

    def _truncate_embedding_chat(self, tokenized: TokenizedInput, chat: Chat, max_length: int) -> TokenizedInput:
        """Truncate the rendered tokens, then overwrite the last ones with the template's suffix."""
        truncated = self._slice_tokens(tokenized, max_length)
        # The suffix is what two renderings with different contents have in common at the end.
        reversed_renderings = []
        for placeholder in ("0", "1 2 3 4"):
            skeleton = deepcopy(chat)
            for slot in list_text_slots([message for message in skeleton.messages if message["role"] != "system"]):
                slot.set_text(placeholder)
            reversed_renderings.append(self._encode_chat(skeleton).token_ids[::-1])
        suffix_length = count_common_prefix(*reversed_renderings)
        if not 0 < suffix_length < min(map(len, reversed_renderings)):
            return truncated
        suffix_ids = reversed_renderings[0][: min(suffix_length, max_length)][::-1]
        return truncated._replace(token_ids=truncated.token_ids[: -len(suffix_ids)] + suffix_ids)

    def _encode_chat(self, chat: Chat) -> TokenizedInput:
        return self._tokenizer.encode_batch([self._tokenizer.render_chat(chat)])[0]


def _make_size_error(char_count: int, max_char_count: int) -> RowError:
    return RowError(f"has a prompt of {char_count:,} characters, over the tokenizer's limit of {max_char_count:,}")
