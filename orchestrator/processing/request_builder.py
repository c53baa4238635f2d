"""Builds the engine request of each task from a tokenized row, within the model's and the job's length limits."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from orchestrator.config.generation import ResolvedGenerationConfig
from orchestrator.config.schema import JobConfig, auto_to_none
from orchestrator.engine.request import PoolingParams, Request
from orchestrator.errors import RowError
from orchestrator.processing.model_resolver import ResolvedModel
from orchestrator.processing.tokenizer import TokenizedInput
from orchestrator.processing.truncation import Truncator

DEFAULT_MAX_MODEL_LEN = 65_536  # for a model whose config sets no limit

# transformers starts these models' decoder with the last token of the labels, instead of decoder_start_token_id.
_ROTATED_LABEL_MODEL_TYPES = ("mbart", "plbart")


class TokenizedRow(NamedTuple):
    prompt: TokenizedInput
    continuation: TokenizedInput | None = None
    decoder_input_ids: list[int] | None = None


class BuiltRequest(NamedTuple):
    request: Request
    is_truncated: bool


class RequestBuilder:
    def __init__(self, config: JobConfig, model: ResolvedModel) -> None:
        self._model = model
        self._task = model.task.name
        self._vocab_size = model.spec.vocabulary
        self._is_encoder_decoder = model.is_encoder_decoder
        self._token_type_count = getattr(model.hf_config, "type_vocab_size", 0)
        self._is_auto_truncation = config.input.truncate == "auto"
        self.max_model_len = model.spec.context or DEFAULT_MAX_MODEL_LEN
        self.max_length = auto_to_none(config.planner.max_length)
        self._truncation_length = min(self.max_model_len, _get_declared_max_length(model) or self.max_model_len)
        if self.max_length and not self._is_auto_truncation:  # with `auto`, a plan never changes a result
            self._truncation_length = min(self._truncation_length, self.max_length)
        is_embedding_chat = model.pooling_config.message_format is not None
        side = _resolve_truncation_side(config, model)
        self.truncator = Truncator(model.tokenizer, side, self.max_model_len, is_embedding_chat)

    def build_request(
        self, request_id: int, row: TokenizedRow, generation_config: ResolvedGenerationConfig
    ) -> BuiltRequest:
        self._check_token_ids(row)
        if self._task == "generate":
            built_request = self._build_generate_request(request_id, row, generation_config)
        elif self._task == "score":
            built_request = self._build_score_request(request_id, row)
        else:
            built_request = self._build_pooling_request(request_id, row)
        request = built_request.request
        if self.max_length and request.max_length > self.max_length:
            details = ""
            if request.pooling_params is None:
                details = f" ({request.max_new_tokens} of them new; see generation.max_new_tokens)"
            raise RowError(
                f"may reach {request.max_length} tokens{details}, more than planner.max_length={self.max_length}; "
                "raise that, or set input.truncate=left or right"
            )
        return built_request

    def _check_token_ids(self, row: TokenizedRow) -> None:
        if row.continuation is None and not row.prompt.token_ids:
            raise RowError("has an empty prompt")
        if row.continuation is not None and not row.continuation.token_ids:
            raise RowError("has an empty continuation")
        max_token_id = max(row.prompt.token_ids, default=0)
        if row.continuation is not None:
            max_token_id = max(max_token_id, *row.continuation.token_ids)
        if max_token_id >= self._vocab_size:
            raise RowError(f"has the token id {max_token_id}, but the model's ids are 0 to {self._vocab_size - 1}")

    def _build_generate_request(
        self, request_id: int, row: TokenizedRow, generation_config: ResolvedGenerationConfig
    ) -> BuiltRequest:
        # Truncation reserves the output's tokens, but at most half of the length that it shares with the prompt.
        if self._is_encoder_decoder:
            assert generation_config.start_token is not None
            prompt_ids = row.decoder_input_ids or []
            if prompt_ids[:1] != [generation_config.start_token]:
                prompt_ids = [generation_config.start_token, *prompt_ids]
            self._check_length(prompt_ids, reserves_output=True)
            shared_length = self.max_length or 2 * self.max_model_len  # the encoder has positions of its own
            reserved_count = _count_reserved_tokens(generation_config, len(prompt_ids), shared_length)
            prompt = self._truncate_prompt(row.prompt, min(self._truncation_length, shared_length - reserved_count))
            encoder_ids = self._check_length(prompt.token_ids)
        else:
            shared_length = self._truncation_length
            reserved_count = _count_reserved_tokens(generation_config, len(row.prompt.token_ids), shared_length)
            prompt = self._truncate_prompt(row.prompt, shared_length - reserved_count)
            prompt_ids = self._check_length(prompt.token_ids, reserves_output=True)
            encoder_ids = []
        new_token_limits = generation_config.get_new_token_limits(len(prompt_ids))
        if new_token_limits.max_new_tokens < 1:
            raise RowError(
                f"has a prompt of {len(prompt_ids)} tokens, which leaves no room in generation.max_length="
                f"{generation_config.max_length}; set generation.max_new_tokens"
            )
        request = Request(
            request_id=request_id,
            encoder_token_ids=encoder_ids,
            prompt_token_ids=prompt_ids,
            max_new_tokens=min(new_token_limits.max_new_tokens, self.max_model_len - len(prompt_ids)),
            min_new_tokens=new_token_limits.min_new_tokens,
            sampling_params=generation_config.sampling_params,
        )
        return BuiltRequest(request, is_truncated=prompt is not row.prompt)

    def _build_score_request(self, request_id: int, row: TokenizedRow) -> BuiltRequest:
        encoder_ids = []
        is_truncated = False
        if self._is_encoder_decoder:
            if row.continuation is None or not row.prompt.token_ids:
                raise RowError("needs a prompt for the encoder, and a continuation to score")
            prompt = self._truncate_prompt(row.prompt, self._truncation_length)
            is_truncated = prompt is not row.prompt
            encoder_ids = self._check_length(prompt.token_ids)
            context_ids = [self._get_target_start_token(row.continuation)]
            target_ids = row.continuation.token_ids
        else:
            context_ids, target_ids = self._split_scored_tokens(row)

        token_ids = context_ids + target_ids
        max_token_count = self._truncation_length + 1  # the last token is only a target, not an input
        if self.truncator.side and len(token_ids) > max_token_count:
            is_truncated = True
            if self.truncator.side == "right" or self._is_encoder_decoder:
                token_ids = token_ids[:max_token_count]
                target_ids = token_ids[len(context_ids) :]
            else:
                token_ids = token_ids[-max_token_count:]
                target_ids = target_ids[-self._truncation_length :]
            if not target_ids:
                raise RowError("loses its whole continuation to input.truncate=right; use left")
        prompt_ids = self._check_length(token_ids[:-1])
        positions = range(len(prompt_ids) - len(target_ids), len(prompt_ids))
        pooling_params = PoolingParams("score", positions, target_token_ids=target_ids)
        return BuiltRequest(Request(request_id, encoder_ids, prompt_ids, pooling_params=pooling_params), is_truncated)

    def _split_scored_tokens(self, row: TokenizedRow) -> tuple[list[int], list[int]]:
        """Return a decoder-only model's context, which has at least one token, and the tokens to score."""
        token_ids = row.prompt.token_ids
        if row.continuation is not None:
            return token_ids or [self._get_config_token("bos", "eos")], row.continuation.token_ids
        text_input = row.prompt.text_input
        if text_input and text_input.add_special_tokens:
            prefix_count = self._model.tokenizer.special_token_counts.prefix
            if 0 < prefix_count < len(token_ids):
                return token_ids[:prefix_count], token_ids[prefix_count:]
        start_token = self._get_config_token("bos", "eos")
        has_start_token = token_ids[0] == start_token and len(token_ids) > 1
        return [start_token], token_ids[1:] if has_start_token else token_ids

    def _get_target_start_token(self, target: TokenizedInput) -> int:
        if self._model.hf_config.model_type in _ROTATED_LABEL_MODEL_TYPES:
            return target.token_ids[-1]
        return self._get_config_token("decoder_start")

    def _build_pooling_request(self, request_id: int, row: TokenizedRow) -> BuiltRequest:
        prompt = self._truncate_prompt(row.prompt, self._truncation_length)
        input_ids = self._check_length(prompt.token_ids)
        encoder_ids = []
        prompt_ids = input_ids
        if self._is_encoder_decoder:
            encoder_ids = input_ids
            prompt_ids = row.decoder_input_ids or [self._get_target_start_token(prompt), *input_ids[:-1]]
            self._check_length(prompt_ids)
        token_type_ids = prompt.token_type_ids if self._token_type_count and any(prompt.token_type_ids) else ()
        if token_type_ids and max(token_type_ids) >= self._token_type_count:
            raise RowError("has a text_pair, but the model has no token type embedding for a second text")
        pooling_params = PoolingParams(
            task=self._model.task.pooler_task,
            positions=self._select_output_positions(prompt, len(prompt_ids)),
            token_type_ids=token_type_ids,
            pooling=self._model.pooling_config.pooling,
        )
        request = Request(request_id, encoder_ids, prompt_ids, pooling_params=pooling_params)
        return BuiltRequest(request, is_truncated=prompt is not row.prompt)

    def _select_output_positions(self, prompt: TokenizedInput, position_count: int) -> Sequence[int]:
        """Return the positions, out of the last stack's `position_count`, whose outputs the task reads."""
        task = self._model.task
        if task.head_kind == "labels":
            return [self._find_classifier_position(prompt.token_ids, position_count)]
        if task.pooler_task == "classify":  # a reranker that reads a language model's next-token logits
            return [position_count - 1]
        if task.name == "fill_mask":
            mask_token_id, mask_token = self._model.tokenizer.get_mask_token()
            positions = [position for position, token_id in enumerate(prompt.token_ids) if token_id == mask_token_id]
            if not positions:
                raise RowError(f"has no {mask_token} to fill")
            return positions
        if task.pooler_task == "embed" and prompt.text_input and not prompt.text_input.chat:
            return range(min(self._excluded_prompt_length, position_count - 1), position_count)
        return range(position_count)

    @cached_property
    def _excluded_prompt_length(self) -> int:
        """The number of leading tokens that a sentence-transformers model with `include_prompt=false` does not pool."""
        pooling_config = self._model.pooling_config
        if pooling_config.include_prompt or not pooling_config.prompt:
            return 0
        tokenizer = self._model.tokenizer
        token_ids = tokenizer.encode_text(pooling_config.prompt, add_special_tokens=True)
        return len(token_ids) - 1 if token_ids[-1] in tokenizer.special_token_ids else len(token_ids)

    def _find_classifier_position(self, input_ids: list[int], position_count: int) -> int:
        position_rule = self._model.spec.head.reads
        hf_config = self._model.hf_config
        if position_rule == "last":
            positions = (position for position, token_id in enumerate(input_ids) if token_id != hf_config.pad_token_id)
            return max(positions, default=0)
        if position_rule == "last_end":
            if hf_config.eos_token_id not in input_ids or position_count != len(input_ids):
                raise RowError(
                    f"needs the end token ({hf_config.eos_token_id}), and decoder_input_ids as long as input_ids"
                )
            return len(input_ids) - 1 - input_ids[::-1].index(hf_config.eos_token_id)
        return 0

    def _get_config_token(self, *token_names: str) -> int:
        """Return the first valid `<name>_token_id` of config.json among `token_names`."""
        for name in token_names:
            token_id = getattr(self._model.hf_config, f"{name}_token_id", None)
            if isinstance(token_id, list):
                token_id = token_id[0]
            if token_id is not None and 0 <= token_id < self._vocab_size:
                return token_id
        hint = "give decoder_input_ids" if self._task == "forward" else "set it there"
        raise RowError(f"needs a start token, and config.json has no {token_names[0]}_token_id; {hint}")

    def _truncate_prompt(self, prompt: TokenizedInput, max_length: int) -> TokenizedInput:
        """Return `prompt` itself if it is not truncated. A checkpoint's declared truncation applies only to text."""
        is_enabled = self.truncator.side and not (self._is_auto_truncation and prompt.text_input is None)
        if is_enabled and len(prompt.token_ids) > max_length:
            return self.truncator.truncate_input(prompt, max_length)
        return prompt

    def _check_length(self, token_ids: list[int], reserves_output: bool = False) -> list[int]:
        """Return `token_ids` if they fit the model. With `reserves_output`, one generated token must fit too."""
        max_length = self.max_model_len - 1 if reserves_output else self.max_model_len
        if len(token_ids) > max_length:
            raise self.truncator.make_length_error(len(token_ids), reserves_output)
        return token_ids


def _count_reserved_tokens(generation_config: ResolvedGenerationConfig, prompt_length: int, shared_length: int) -> int:
    max_new_tokens = generation_config.get_new_token_limits(prompt_length).max_new_tokens
    return min(max(max_new_tokens, 1), shared_length // 2)


def _resolve_truncation_side(config: JobConfig, model: ResolvedModel) -> str | None:
    truncate = config.input.get_effective_truncate(model.pooling_config.truncates and model.tokenizer.is_available)
    if truncate == "auto":
        return model.tokenizer.hf_tokenizer.truncation_side
    return None if truncate == "none" else truncate


def _get_declared_max_length(model: ResolvedModel) -> int | None:
    """Return the length at which sentence-transformers truncates this model's texts, if it is such a model."""
    pooling_config = model.pooling_config
    if pooling_config.max_seq_length or not (pooling_config.truncates and model.tokenizer.is_available):
        return pooling_config.max_seq_length
    max_length = int(model.tokenizer.hf_tokenizer.model_max_length)
    max_positions = getattr(model.hf_config, "max_position_embeddings", None) or -1
    return min(max_length, max_positions) if max_positions > 0 else max_length
