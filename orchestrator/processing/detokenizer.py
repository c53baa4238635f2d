"""Converts generated token ids to the output text, including its leading space and its end at a stop string."""

from __future__ import annotations

from collections.abc import Sequence

from orchestrator.processing.tokenizer import LazyTokenizer, count_common_prefix

_INITIAL_CONTEXT_TOKENS = 4
_REPLACEMENT_CHARACTER = "\ufffd"  # what an incomplete UTF-8 sequence decodes to


def decode_continuation(tokenizer: LazyTokenizer, prompt_ids: list[int], output_ids: list[int]) -> str:
    """Return the text that `output_ids` add to the decoded prompt.

    Decoded alone, they would lose their leading space with a SentencePiece or WordPiece tokenizer.
    """
    if tokenizer.decodes_without_context:
        text = tokenizer.decode_tokens(output_ids)
        if not text.startswith(_REPLACEMENT_CHARACTER):
            return text
    # The shortest tail of the prompt that has text and starts at a character boundary gives the same result.
    context_length = _INITIAL_CONTEXT_TOKENS
    context_text = tokenizer.decode_tokens(prompt_ids[-context_length:])
    while context_length < len(prompt_ids) and context_text[:1] in ("", _REPLACEMENT_CHARACTER):
        context_length = 2 * context_length + 1
        context_text = tokenizer.decode_tokens(prompt_ids[-context_length:])
    full_text = tokenizer.decode_tokens(prompt_ids[-context_length:] + output_ids)
    return full_text[count_common_prefix(context_text, full_text) :]


def remove_stop_string(
    text: str,
    prompt_ids: list[int],
    output_ids: list[int],
    stop_strings: Sequence[str],
    token_bytes: Sequence[bytes],
    special_token_ids: frozenset[int],
) -> str:
    """Return `text`, the decoded `output_ids`, up to the stop string that the last token completed, if any.

    The engine matches `token_bytes`, so a stop string may include special tokens, which `text` lacks, and may start
    in the prompt.
    """
    stop_byte_strings = [stop_string.encode() for stop_string in stop_strings]
    window_length = max(map(len, stop_byte_strings))  # in tokens, which have at least one byte each
    window_ids = (prompt_ids[-window_length:] + output_ids)[-window_length:]
    window = b"".join(token_bytes[token_id] for token_id in window_ids)
    last_token_offset = len(window) - len(token_bytes[output_ids[-1]])
    match_offsets = [window.find(stop, max(last_token_offset - len(stop) + 1, 0)) for stop in stop_byte_strings]
    match_offset = min((offset for offset in match_offsets if offset >= 0), default=None)
    if match_offset is None:
        return text

    # Split the output's bytes, without those of special tokens, at the match.
    prefix_length = sum(len(token_bytes[token_id]) for token_id in output_ids) - (len(window) - match_offset)
    prefix_bytes = bytearray()
    removed_bytes = bytearray()
    for token_id in output_ids:
        data = token_bytes[token_id]
        split_offset = max(prefix_length, 0)
        if token_id not in special_token_ids:
            prefix_bytes += data[:split_offset]
            removed_bytes += data[split_offset:]
        prefix_length -= len(data)
    removed_text = removed_bytes.decode(errors="replace")
    if prefix_bytes and text.endswith(removed_text):
        return text.removesuffix(removed_text)
    # Decoding has changed whitespace at or after the match.
    prefix_text = prefix_bytes.decode(errors="replace")
    return prefix_text if text.startswith(" ") else prefix_text.removeprefix(" ")
