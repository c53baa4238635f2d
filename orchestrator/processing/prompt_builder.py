"""Decides what a row's prompt is: the rendered template, a chat, or token ids."""

from __future__ import annotations

import logging
from itertools import compress
from typing import Any, NamedTuple

from orchestrator.config.schema import InputSection
from orchestrator.data.rows import InputRow
from orchestrator.data.template import (
    DEFAULT_TEMPLATE,
    PromptTemplate,
    format_value,
    get_field,
    normalize_field_name,
    resolve_field_name,
)
from orchestrator.errors import JobError, RowError
from orchestrator.processing.chat_builder import CHAT_FIELDS, ChatBuilder
from orchestrator.processing.model_resolver import ResolvedModel
from orchestrator.processing.row_fields import extract_fields, parse_json_cell, validate_id_list
from orchestrator.processing.tokenizer import TextInput, TokenizedInput
from orchestrator.processing.truncation import Truncator

_COMMON_FIELDS = (
    "messages",
    "input_ids",
    "attention_mask",
    "position_ids",
    "token_type_ids",
    "decoder_input_ids",
    "generation",
    *CHAT_FIELDS,
)
_TEMPLATE = "input.template"

RawInput = str | tuple[str, str] | list[dict[str, Any]]

logger = logging.getLogger(__name__)


class RowPrompt(NamedTuple):
    prompt: TextInput | TokenizedInput
    continuation: str | list[int] | None  # for task=score; token ids if `prompt` is tokenized
    decoder_input_ids: list[int] | None
    generation_overrides: Any


class PromptBuilder:
    def __init__(self, input_config: InputSection, model: ResolvedModel, truncator: Truncator) -> None:
        self._config = input_config
        self._tokenizer = model.tokenizer
        self._truncator = truncator
        self._task = model.task.name
        self._vocab_size = model.spec.vocabulary
        self._token_type_count = getattr(model.hf_config, "type_vocab_size", 0) or 1
        self._is_encoder_decoder = model.is_encoder_decoder
        self._default_prompt = model.pooling_config.prompt
        self._template = PromptTemplate(input_config.template)
        self._template_fields = {normalize_field_name(name) for name in self._template.field_names}
        self._chat_builder = ChatBuilder(input_config, model)
        self._is_chat = bool(self._chat_builder.message_format) if input_config.chat is None else input_config.chat
        task_fields = {"generate": (), "score": ("continuation",)}.get(self._task, ("text_pair",))
        self._field_names = (*_COMMON_FIELDS, *task_fields)
        self._has_used_template = False
        self._has_used_chat = False
        self._has_warned = False
        self._has_verified_pair_roles = False

    def build_prompt(self, row: InputRow) -> RowPrompt:
        prompt_source, fields = self._inspect_row(row)
        prompt: TextInput | TokenizedInput
        continuation = fields.get("continuation")
        if prompt_source == "input_ids":
            prompt = self._build_tokenized_prompt(fields)
            if continuation is not None:
                continuation = parse_json_cell(continuation) if isinstance(continuation, str) else continuation
                continuation = validate_id_list(continuation, "continuation", self._vocab_size)
        else:
            if prompt_source == "messages":
                prompt = self._render_chat(fields["messages"], fields)
            else:
                prompt = self._render_template(row, fields)
            if continuation is not None:
                continuation = self._truncator.clip_text(_format_text_field(continuation, "continuation"))
        return RowPrompt(prompt, continuation, self._get_decoder_input_ids(fields), fields.get("generation"))

    def get_raw_input(self, row: InputRow) -> RawInput | None:
        prompt_source, fields = self._inspect_row(row)
        if prompt_source != _TEMPLATE:
            return fields["messages"] if prompt_source == "messages" else None
        text = self._template.render_row(row)
        if "text_pair" in fields:
            return text, format_value(fields["text_pair"])
        return [{"role": "user", "content": text}] if self._config.chat else text

    def check_unused_settings(self) -> None:
        """Raise if an `input` setting applied to none of the rows so far."""
        config = self._config
        if config.template not in (None, DEFAULT_TEMPLATE) and not self._has_used_template:
            raise JobError(
                f"input.template has no effect: no row has its fields ({', '.join(self._template.field_names)}), and "
                "messages or input_ids would be used instead; name fields that exist, or remove input.template"
            )
        if self._has_used_chat:
            return
        if config.chat:
            raise JobError("input.chat=true has no effect, because every row has only input_ids; remove it")
        if config.chat_template_kwargs:
            raise JobError(
                "input.chat_template_kwargs has no effect, because no row is a chat; set input.chat=true, or remove it"
            )

    def _inspect_row(self, row: InputRow) -> tuple[str, dict[str, Any]]:
        """Return the source of the row's prompt, and its fields that have a meaning of their own."""
        fields = extract_fields(row, self._field_names)
        prompt_source = self._select_prompt_source(row, fields)
        if prompt_source == _TEMPLATE and fields:  # a field that the template renders has no second role
            fields = {name: value for name, value in fields.items() if name not in self._template_fields}
        if prompt_source != _TEMPLATE and "text_pair" in fields:
            raise RowError(f"has a text_pair, which cannot be combined with {prompt_source}")
        return prompt_source, fields

    def _select_prompt_source(self, row: InputRow, fields: dict[str, Any]) -> str:
        """Return `_TEMPLATE`, "messages" or "input_ids". Explicit settings take precedence over the row's fields."""
        alternatives = [name for name in ("input_ids", "messages") if isinstance(fields.get(name), list)]
        if not alternatives:
            self._has_used_template = True
            return _TEMPLATE
        has_template_fields = self._has_template_fields(row)
        if self._config.template is not None and has_template_fields:
            self._has_used_template = True
            # A template that is only "{messages}" or "{input_ids}" selects that field.
            selected_name = normalize_field_name(self._config.template).removeprefix("{").removesuffix("}")
            return selected_name if selected_name in alternatives else _TEMPLATE
        candidates = [*alternatives, _TEMPLATE] if has_template_fields else alternatives
        if (self._config.chat or self._config.chat_template_kwargs) and candidates != ["input_ids"]:
            candidates = [candidate for candidate in candidates if candidate != "input_ids"]
        if len(candidates) > 1:
            used_name = candidates[0]
            other_name = "prompt" if candidates[1] == _TEMPLATE else candidates[1]
            self._warn_once(
                f"line {row.line} has both {used_name} and {other_name}; such rows use {used_name}. "
                f"To use {other_name}, set \"input.template='{{{other_name}}}'\""
            )
        elif self._config.template not in (None, DEFAULT_TEMPLATE):
            self._warn_once(f"line {row.line} has none of input.template's fields; such rows use {candidates[0]}")
        return candidates[0]

    def _warn_once(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(message)

    def _has_template_fields(self, row: InputRow) -> bool:
        """Return whether the template applies to `row`. With only some of its fields, rendering names the others."""
        actual_names = [resolve_field_name(row.fields, name) for name in self._template.field_names]
        return not actual_names or any(name and row.fields[name] not in (None, "") for name in actual_names)

    def _render_template(self, row: InputRow, fields: dict[str, Any]) -> TextInput:
        text = self._template.render_row(row)
        if self._config.template is None and isinstance(get_field(row, "prompt"), list | dict):
            raise RowError(
                "has a list or an object in its field 'prompt'; give one prompt for each row, put a chat in "
                "'messages', or set \"input.template='{prompt}'\" to use the value's JSON text"
            )
        if (not text or text.isspace()) and "continuation" not in fields:
            raise RowError("has an empty prompt")
        self._tokenizer.check_available()
        text_pair = _format_text_field(fields["text_pair"], "text_pair") if "text_pair" in fields else None
        if not self._is_chat:
            clip_text = self._truncator.clip_text
            return TextInput(clip_text(self._default_prompt + text), text_pair and clip_text(text_pair))
        if text_pair is None:
            return self._render_chat([{"role": "user", "content": text}], fields)
        if not self._chat_builder.message_format:
            raise RowError("has a text_pair, which cannot be combined with input.chat=true")
        return self._render_chat_pair(text, text_pair, fields)

    def _render_chat_pair(self, query: str, document: str, fields: dict[str, Any]) -> TextInput:
        """Render a pair with sentence-transformers' roles."""

        def render_pair(query: str, document: str) -> TextInput:
            messages = [{"role": "query", "content": query}, {"role": "document", "content": document}]
            return self._render_chat(messages, fields)

        if not self._has_verified_pair_roles:
            probe_pairs = [("a", "a"), ("b", "a"), ("a", "b")]
            if len({render_pair(*pair).text for pair in probe_pairs}) < len(probe_pairs):
                raise RowError("has a text_pair, but the chat template ignores the roles 'query' and 'document'")
            self._has_verified_pair_roles = True
        return render_pair(query, document)

    def _render_chat(self, messages: list[Any], fields: dict[str, Any]) -> TextInput:
        self._has_used_chat = True
        self._tokenizer.check_available()
        is_continued = self._task == "generate" or "continuation" in fields
        return self._truncator.render_clipped_chat(self._chat_builder.build_chat(messages, fields, is_continued))

    def _build_tokenized_prompt(self, fields: dict[str, Any]) -> TokenizedInput:
        token_ids = validate_id_list(fields.get("input_ids"), "input_ids", self._vocab_size)

        def get_per_token_values(name: str, value_count: int) -> list[int]:
            if name not in fields:
                return []
            values = validate_id_list(fields[name], name, value_count)
            if len(values) != len(token_ids):
                raise RowError(f"has {len(values)} {name} for {len(token_ids)} input_ids")
            return values

        if "position_ids" in fields and fields["position_ids"] != list(range(len(token_ids))):
            raise RowError("has position_ids other than 0, 1, 2, ..., which is not supported; remove them")
        token_type_ids = get_per_token_values("token_type_ids", self._token_type_count)
        attention_mask = get_per_token_values("attention_mask", 2)
        if all(attention_mask):
            return TokenizedInput(token_ids, token_type_ids)
        # Batches are never padded here, so the row's own padding is removed.
        return TokenizedInput(list(compress(token_ids, attention_mask)), list(compress(token_type_ids, attention_mask)))

    def _get_decoder_input_ids(self, fields: dict[str, Any]) -> list[int] | None:
        if "decoder_input_ids" not in fields:
            return None
        if not self._is_encoder_decoder:
            raise RowError("has decoder_input_ids, but this model and task have no encoder and decoder; use input_ids")
        if self._task == "score":
            raise RowError("has decoder_input_ids, which do not apply to task=score; give a continuation")
        return validate_id_list(fields["decoder_input_ids"], "decoder_input_ids", self._vocab_size)


def _format_text_field(value: Any, field_name: str) -> str:
    if not isinstance(value, list | dict):
        return format_value(value)
    hint = "give one text for each row"
    if field_name == "continuation":
        hint += " (input.choices, for several continuations in a row, is not supported), or token ids after input_ids"
    raise RowError(f"has a list or an object in its field {field_name!r}; {hint}")
