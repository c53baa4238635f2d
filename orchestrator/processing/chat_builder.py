"""Builds a row's chat: its messages, and the arguments of the chat template."""

from __future__ import annotations

from typing import Any

from orchestrator.config.schema import InputSection
from orchestrator.errors import JobError, RowError
from orchestrator.processing.model_resolver import ResolvedModel
from orchestrator.processing.tokenizer import Chat

CHAT_FIELDS = ("tools", "documents", "chat_template_kwargs")

# Arguments of `apply_chat_template` that control tokenization instead of rendering.
_RESERVED_KWARGS = frozenset(
    {
        "conversation",
        "max_length",
        "messages",
        "padding",
        "return_assistant_tokens_mask",
        "return_dict",
        "return_tensors",
        "sanitize_control_tokens",
        "tokenize",
        "tokenizer_kwargs",
        "truncation",
    }
)
_TURN_KWARGS = frozenset({"add_generation_prompt", "continue_final_message"})
_MEDIA_TYPES = ("image", "audio", "video", "file")
# sentence-transformers' rule for whether a template expects `content` as a list of parts.
_STRUCTURED_CONTENT_MARKERS = ("content[0]", ".type", "'type'", '"type"', "message.content[")
_FLAT_CONTENT_MODEL_TYPES = ("apertus", "deepseek_v3", "gpt_oss", "minicpm3", "seed_oss")


class ChatBuilder:
    def __init__(self, input_config: InputSection, model: ResolvedModel) -> None:
        self._tokenizer = model.tokenizer
        self._system_prompt = model.pooling_config.prompt
        self._job_kwargs = model.pooling_config.chat_template_kwargs | input_config.chat_template_kwargs
        self._check_job_kwargs(input_config.chat_template_kwargs)
        # "flat" or "structured" if sentence-transformers passes all texts through the chat template, else None.
        self.message_format = _resolve_message_format(model)

    def build_chat(self, messages: list[Any], fields: dict[str, Any], is_continued: bool) -> Chat:
        """Validate `messages`, and combine them with the row's `CHAT_FIELDS`, which `fields` holds.

        `is_continued` means that the model's tokens will follow the chat. They then extend a final assistant
        message (a prefill), or else start a new one.
        """
        if not messages:
            raise RowError("has an empty list of messages")
        if self._system_prompt:
            messages = [{"role": "system", "content": self._system_prompt}, *messages]
        messages = [self._convert_content(_validate_message(message)) for message in messages]
        template_kwargs = self._job_kwargs | self._get_row_kwargs(fields)
        if is_continued:
            is_prefill = messages[-1]["role"] == "assistant" and not template_kwargs.get("add_generation_prompt")
            template_kwargs.setdefault("continue_final_message", is_prefill)
            template_kwargs.setdefault("add_generation_prompt", not template_kwargs["continue_final_message"])
        return Chat(messages, template_kwargs)

    def _check_job_kwargs(self, template_kwargs: dict[str, Any]) -> None:
        for name in template_kwargs:
            if name in _RESERVED_KWARGS:
                raise JobError(f"input.chat_template_kwargs.{name} is not an argument of a chat template; remove it")
            if name in _TURN_KWARGS or name == "chat_template" or self._uses_variable(name):
                continue
            raise JobError(
                f"input.chat_template_kwargs.{name} has no effect, because the model has no chat template "
                f"that uses {name!r}; remove it"
            )

    def _uses_variable(self, name: str) -> bool:
        return name in self._tokenizer.chat_template_source or name in str(self._job_kwargs.get("chat_template", ""))

    def _get_row_kwargs(self, fields: dict[str, Any]) -> dict[str, Any]:
        row_kwargs = fields.get("chat_template_kwargs", {})
        if not isinstance(row_kwargs, dict):
            raise RowError("has chat_template_kwargs that are not an object")
        # A columnar format fills in null for the keys that only other rows have.
        row_kwargs = {name: value for name, value in row_kwargs.items() if value is not None}
        for name in row_kwargs:
            if name in _RESERVED_KWARGS or name == "chat_template":
                raise RowError(f"has {name!r} in chat_template_kwargs, which a row cannot set")
        for name in ("tools", "documents"):
            if name not in fields or not self._uses_variable(name):
                continue
            if not isinstance(fields[name], list) or not all(isinstance(item, dict) for item in fields[name]):
                raise RowError(f"has {name} that are not a list of objects")
            row_kwargs[name] = fields[name]
        return row_kwargs

    def _convert_content(self, message: dict[str, Any]) -> dict[str, Any]:
        content = message.get("content")
        if self.message_format == "structured" and isinstance(content, str):
            return message | {"content": [{"type": "text", "text": content}]}
        if self.message_format == "flat" and isinstance(content, list) and len(content) == 1:
            return message | {"content": content[0]["text"]}
        return message


def _validate_message(message: Any) -> dict[str, Any]:
    """Return `message` without the null keys that a columnar format fills in, which templates would test for."""
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise RowError("has messages that are not a list of objects, each with a role and a content")
    content = message.get("content")
    if content is None and not message.get("tool_calls"):
        raise RowError(f"has a message with the role {message['role']!r:.40} and no content")
    for part in content if isinstance(content, list) else ():
        if not isinstance(part, dict):
            raise RowError("has a message whose content is a list, but not of objects such as {type: text, text: ...}")
        part_type = str(part.get("type"))
        if any(media_type in part_type for media_type in _MEDIA_TYPES) or not isinstance(part.get("text"), str):
            raise RowError(f"has a message with content of type {part_type!r:.40}; only text is supported")
    return {key: value for key, value in message.items() if value is not None or key == "content"}


def _resolve_message_format(model: ResolvedModel) -> str | None:
    declared_format = model.pooling_config.message_format
    if declared_format != "auto":
        return declared_format
    template_source = model.tokenizer.chat_template_source
    if model.hf_config.model_type in _FLAT_CONTENT_MODEL_TYPES:
        return "flat"
    return "structured" if any(marker in template_source for marker in _STRUCTURED_CONTENT_MARKERS) else "flat"
