"""Wraps a checkpoint's transformers tokenizer, which is loaded on first use because transformers imports slowly."""

from __future__ import annotations

__lazy_modules__ = ["tokenizers", "transformers"]

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import tokenizers
import transformers

from orchestrator.errors import RowError
from orchestrator.model.loader.hf_config import translate_load_errors
from orchestrator.model.loader.repository import ModelFiles


class Chat(NamedTuple):
    messages: list[dict[str, Any]]
    template_kwargs: dict[str, Any]  # for `apply_chat_template`


class TextInput(NamedTuple):
    text: str
    text_pair: str | None = None
    add_special_tokens: bool = True
    is_target: bool = False  # an encoder-decoder's target, which may have its own vocabulary and special tokens
    chat: Chat | None = None  # set if `text` was rendered from it


class TokenizedInput(NamedTuple):
    token_ids: list[int]
    token_type_ids: Sequence[int] = ()
    text_input: TextInput | None = None  # None if the row gave token ids


class SpecialTokenCounts(NamedTuple):
    """The number of special tokens that the tokenizer adds before and after a single text."""

    prefix: int
    suffix: int


class LazyTokenizer:
    """A checkpoint without tokenizer files can still run rows of token ids."""

    def __init__(self, files: ModelFiles) -> None:
        self._files = files
        self._hf_tokenizer: Any = None
        self._is_lowercase_enabled = False
        self.is_available = files.has_tokenizer

    @property
    def hf_tokenizer(self) -> Any:
        self.ensure_loaded()
        return self._hf_tokenizer

    def ensure_loaded(self) -> None:
        if self._hf_tokenizer is None and self.is_available:
            with translate_load_errors(f"the tokenizer of {self._files.name}"):
                self._hf_tokenizer = transformers.AutoTokenizer.from_pretrained(
                    self._files.directory, trust_remote_code=self._files.trust_remote_code
                )

    def check_available(self) -> None:
        if not self.is_available:
            raise RowError(f"needs a tokenizer, and {self._files.name} has none; add its files, or give input_ids")

    def enable_lowercase(self) -> None:
        """Lowercase all text except special tokens, as sentence-transformers does for `do_lower_case`."""
        if self._is_lowercase_enabled or not self.is_available:
            return
        self._is_lowercase_enabled = True
        if not self.hf_tokenizer.is_fast:
            self.hf_tokenizer.do_lower_case = True
            return
        backend = self.hf_tokenizer.backend_tokenizer
        normalizers = [tokenizers.normalizers.Lowercase()]
        if backend.normalizer is not None:
            normalizers.append(backend.normalizer)
        backend.normalizer = tokenizers.normalizers.Sequence(normalizers)

    def encode_batch(self, inputs: Sequence[TextInput], **tokenizer_kwargs: Any) -> list[TokenizedInput]:
        """Tokenize `inputs` with one call for each combination of options."""
        outputs: dict[int, TokenizedInput] = {}
        indices_by_options: dict[tuple[bool, bool, bool], list[int]] = defaultdict(list)
        for index, text_input in enumerate(inputs):
            if text_input.chat and self._sanitizes_chats:
                token_ids = self._apply_chat_template(text_input.chat, tokenize=True)
                outputs[index] = TokenizedInput(token_ids, (), text_input)
            else:
                options = (text_input.text_pair is None, text_input.add_special_tokens, text_input.is_target)
                indices_by_options[options].append(index)
        for indices in indices_by_options.values():
            group_outputs = self._encode_group([inputs[index] for index in indices], tokenizer_kwargs)
            outputs.update(zip(indices, group_outputs, strict=True))
        return [outputs[index] for index in range(len(inputs))]

    def encode_text(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return self.encode_batch([TextInput(text, add_special_tokens=add_special_tokens)])[0].token_ids

    def encode_continuation(self, text: str) -> list[int]:
        """Tokenize `text` without the leading space that a SentencePiece tokenizer adds at the start of a text."""
        newline_ids = self.encode_text("\n")
        token_ids = self.encode_text("\n" + text)
        if newline_ids and token_ids[: len(newline_ids)] == newline_ids:
            return token_ids[len(newline_ids) :]
        return self.encode_text(text)

    @cached_property
    def special_token_counts(self) -> SpecialTokenCounts:
        text_ids = self.encode_text("a")
        all_ids = self.encode_text("a", add_special_tokens=True)
        added_count = len(all_ids) - len(text_ids)
        prefix_count = next(
            (offset for offset in range(added_count) if all_ids[offset : offset + len(text_ids)] == text_ids),
            added_count,
        )
        return SpecialTokenCounts(prefix_count, added_count - prefix_count)

    @cached_property
    def chat_template_source(self) -> str:
        """The Jinja source of all the tokenizer's chat templates; empty if it has none."""
        templates = self.hf_tokenizer.chat_template if self.is_available else None
        return "\n".join(templates.values()) if isinstance(templates, dict) else templates or ""

    def render_chat(self, chat: Chat) -> TextInput:
        self.check_available()
        if not self.chat_template_source and not chat.template_kwargs.get("chat_template"):
            raise RowError(
                f"needs a chat template, and {self._files.name} has none; use a chat model, or plain prompts"
            )
        return TextInput(self._apply_chat_template(chat, tokenize=False), add_special_tokens=False, chat=chat)

    def get_mask_token(self) -> tuple[int, str]:
        """Return the mask token's id and text."""
        self.check_available()
        if self.hf_tokenizer.mask_token is None:
            raise RowError("cannot be filled: the tokenizer has no mask token")
        return self.hf_tokenizer.mask_token_id, self.hf_tokenizer.mask_token

    def decode_tokens(self, token_ids: list[int], skip_special_tokens: bool = True) -> str:
        if not self.hf_tokenizer.is_fast:
            # A model's vocabulary may be padded. Fast tokenizers skip the extra ids, but others raise.
            token_ids = [token_id for token_id in token_ids if token_id < self._token_id_bound]
        return self.hf_tokenizer.decode(token_ids, skip_special_tokens=skip_special_tokens)

    @cached_property
    def decodes_without_context(self) -> bool:
        """Whether a token's text is independent of the characters before it, as in byte-level BPE."""
        hf_tokenizer = self.hf_tokenizer
        return hf_tokenizer.is_fast and isinstance(
            hf_tokenizer.backend_tokenizer.decoder, tokenizers.decoders.ByteLevel
        )

    @cached_property
    def special_token_ids(self) -> frozenset[int]:
        """The ids that `decode_tokens` skips."""
        token_ids = set(self.hf_tokenizer.all_special_ids)
        if self.hf_tokenizer.is_fast:
            added_tokens = self.hf_tokenizer.added_tokens_decoder
            token_ids.update(token_id for token_id, token in added_tokens.items() if token.special)
        return frozenset(token_ids)

    def build_token_bytes(self, vocab_size: int) -> list[bytes]:
        """Return each token id's text, as transformers matches stop strings against it."""
        criteria_class = transformers.StopStringCriteria
        # Each token is decoded after this text, which must therefore consist of characters in the vocabulary.
        static_prefix = self.decode_tokens(self.encode_text("abcdef")).strip()
        with translate_load_errors(f"the vocabulary of {self._files.name}, which generation.stop_strings needs,"):
            matching_mode = criteria_class._get_stop_string_matching_mode(self.hf_tokenizer)
            texts, token_ids = criteria_class.clean_tokenizer_vocab(
                self.hf_tokenizer, static_prefix, stop_string_matching_mode=matching_mode
            )
        token_bytes = [b""] * vocab_size
        for token_id, text in zip(token_ids, texts, strict=True):
            if token_id < vocab_size:
                token_bytes[token_id] = text if isinstance(text, bytes) else text.encode()
        return token_bytes

    @cached_property
    def _token_id_bound(self) -> int:
        return max(len(self.hf_tokenizer), max(self.hf_tokenizer.get_vocab().values()) + 1)

    @cached_property
    def _sanitizes_chats(self) -> bool:
        """Whether control tokens inside messages are encoded as text, which only `apply_chat_template` can do."""
        return getattr(self.hf_tokenizer, "sanitize_control_tokens", False)

    def _apply_chat_template(self, chat: Chat, tokenize: bool) -> Any:
        try:
            return self.hf_tokenizer.apply_chat_template(
                chat.messages, tokenize=tokenize, return_dict=False, **chat.template_kwargs
            )
        except Exception as error:  # a template is a program, and may raise any exception
            raise RowError(f"has messages that the chat template rejects ({error!s:.300})") from error

    def _encode_group(self, inputs: list[TextInput], tokenizer_kwargs: dict[str, Any]) -> list[TokenizedInput]:
        """Tokenize `inputs` that have the same options."""
        first_input = inputs[0]
        kwargs = {"text_target" if first_input.is_target else "text": [text_input.text for text_input in inputs]}
        if first_input.text_pair is not None:
            kwargs["text_pair"] = [text_input.text_pair or "" for text_input in inputs]
        hf_tokenizer = self.hf_tokenizer
        try:
            encoding = hf_tokenizer(
                **kwargs,
                **tokenizer_kwargs,
                add_special_tokens=first_input.add_special_tokens,
                return_attention_mask=False,
                verbose=False,
            )
        except Exception as error:  # the Rust tokenizers raise a bare Exception
            raise RowError(f"has text that the tokenizer rejects ({error!s:.300})") from error
        token_type_ids = encoding.get("token_type_ids") or [()] * len(inputs)
        return list(map(TokenizedInput, encoding["input_ids"], token_type_ids, inputs))


def count_common_prefix(first: Sequence[Any], second: Sequence[Any]) -> int:
    mismatches = (index for index, (left, right) in enumerate(zip(first, second, strict=False)) if left != right)
    return next(mismatches, min(len(first), len(second)))
