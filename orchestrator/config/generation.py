"""Generation settings under transformers' names, in three layers: the checkpoint's, the job's, then a row's."""

from __future__ import annotations

__lazy_modules__ = ["orchestrator.engine.request"]  # it imports numpy, which `--help` does not need

from dataclasses import fields
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import ConfigDict, Field, ValidationError

from orchestrator.config.field_types import (
    AutoLiteral,
    ConfigSection,
    NonEmptyString,
    NonNegativeInt,
    PositiveInt,
    format_validation_error,
)
from orchestrator.engine.request import SamplingParams
from orchestrator.errors import JobError

DEFAULT_MAX_NEW_TOKENS = 256
MAX_SEQUENCES_PER_REQUEST = 256

_Probability = Annotated[float, Field(ge=0, le=1)]
_SequenceCount = Annotated[int, Field(ge=1, le=MAX_SEQUENCES_PER_REQUEST)]
_BoundedInt = Annotated[int, Field(ge=0, le=1 << 24)]  # above any vocabulary size or sequence length
_TokenIds = list[_BoundedInt]

# The keys of transformers' GenerationConfig that can change tokens and that are not implemented, each with the value
# that disables it. Its other keys are either fields of `GenerationSection` or change no token.
UNSUPPORTED_KEYS: dict[str, Any] = {
    "assistant_ensemble_weight": None,
    "constraints": None,
    "diversity_penalty": 0,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "guidance_scale": 1,
    "num_beam_groups": 1,
    "penalty_alpha": 0,
    "sequence_bias": None,
    "token_healing": False,
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
}
# A job or a row may state these values, which describe what the engines do anyway.
_NO_OP_VALUES = UNSUPPORTED_KEYS | {
    "low_memory": False,
    "remove_invalid_values": False,
    "renormalize_logits": False,
    "use_cache": True,
}
# Each pair is one limit in two forms. In transformers the first form takes precedence.
_LENGTH_KEY_PAIRS = (("max_new_tokens", "max_length"), ("min_new_tokens", "min_length"))
# The values that are consistent with greedy decoding, and with a single beam.
_GREEDY_VALUES = {"temperature": (0,), "top_k": (0, 1), "top_p": (1,), "min_p": (0,)}
_SINGLE_BEAM_VALUES = {"length_penalty": (1,), "early_stopping": (False,)}
_DECODER_SUBCONFIG_KEYS = ("decoder", "generator", "text_config")


class GenerationSection(ConfigSection):
    """`auto` keeps the checkpoint's value of a setting, and null clears it."""

    model_config = ConfigDict(extra="allow")

    max_new_tokens: PositiveInt | AutoLiteral | None = "auto"
    max_length: PositiveInt | AutoLiteral | None = "auto"
    min_new_tokens: _BoundedInt | AutoLiteral | None = "auto"
    min_length: _BoundedInt | AutoLiteral | None = "auto"
    do_sample: bool | AutoLiteral | None = "auto"
    temperature: Annotated[float, Field(ge=0)] | AutoLiteral | None = "auto"
    top_k: _BoundedInt | AutoLiteral | None = "auto"
    top_p: _Probability | AutoLiteral | None = "auto"
    min_p: _Probability | AutoLiteral | None = "auto"
    num_beams: _SequenceCount | AutoLiteral | None = "auto"
    length_penalty: Annotated[float, Field(ge=-50, le=50)] | AutoLiteral | None = "auto"
    early_stopping: bool | Literal["never", "auto"] | None = "auto"
    num_return_sequences: _SequenceCount | AutoLiteral | None = "auto"
    repetition_penalty: Annotated[float, Field(gt=0)] | AutoLiteral | None = "auto"
    no_repeat_ngram_size: NonNegativeInt | AutoLiteral | None = "auto"
    bad_words_ids: list[Annotated[_TokenIds, Field(min_length=1)]] | AutoLiteral | None = "auto"
    suppress_tokens: _TokenIds | AutoLiteral | None = "auto"
    begin_suppress_tokens: _TokenIds | AutoLiteral | None = "auto"
    forced_bos_token_id: _BoundedInt | AutoLiteral | None = "auto"
    forced_eos_token_id: _BoundedInt | _TokenIds | AutoLiteral | None = "auto"
    eos_token_id: _BoundedInt | _TokenIds | AutoLiteral | None = "auto"
    bos_token_id: int | AutoLiteral | None = "auto"
    pad_token_id: int | AutoLiteral | None = "auto"  # sequences are never padded, so any value is honoured
    decoder_start_token_id: NonNegativeInt | AutoLiteral | None = "auto"
    stop_strings: NonEmptyString | list[NonEmptyString] | None = "auto"
    logprobs: bool | AutoLiteral = "auto"

    def get_explicit_values(self) -> dict[str, Any]:
        return {key: value for key, value in self.model_dump(exclude_unset=True).items() if value != "auto"}


class NewTokenLimits(NamedTuple):
    max_new_tokens: int
    min_new_tokens: int


class ResolvedGenerationConfig(NamedTuple):  # a dataclass would resolve its annotations, and so the lazy import
    """The merged layers, with transformers' defaults filled in."""

    sampling_params: SamplingParams
    max_new_tokens: int | None
    max_length: int | None
    min_new_tokens: int | None
    min_length: int | None
    start_token: int | None  # the first decoder token of an encoder-decoder model

    def get_new_token_limits(self, prompt_length: int) -> NewTokenLimits:
        """`prompt_length` counts decoder tokens only: transformers' `max_length` excludes the encoder's."""
        max_new_tokens = self.max_new_tokens
        if max_new_tokens is None:
            max_new_tokens = self.max_length - prompt_length if self.max_length else DEFAULT_MAX_NEW_TOKENS
        min_new_tokens = self.min_new_tokens
        if min_new_tokens is None:
            min_new_tokens = (self.min_length or 0) - prompt_length
        return NewTokenLimits(max_new_tokens, min_new_tokens)

    def get_token_ids_by_key(self) -> dict[str, tuple[int, ...]]:
        """Return the token ids that the logits processors index with, which must be within the vocabulary."""
        params = self.sampling_params
        return {
            "suppress_tokens": params.suppress_tokens,
            "begin_suppress_tokens": params.begin_suppress_tokens,
            "forced_eos_token_id": params.forced_eos_token_id,
            "forced_bos_token_id": () if params.forced_bos_token_id is None else (params.forced_bos_token_id,),
            "bad_words_ids": tuple(token_id for word in params.bad_words_ids for token_id in word),
        }


def parse_generation_values(values: dict[str, Any]) -> dict[str, Any]:
    """Validate the types of `values`, and drop those that are `auto`."""
    try:
        return GenerationSection.model_validate(values).get_explicit_values()
    except ValidationError as error:
        raise JobError(format_validation_error(error, values, key_prefix="generation.")) from None


def get_checkpoint_generation_values(
    generation_config: dict[str, Any] | None, model_config: dict[str, Any]
) -> dict[str, Any]:
    """Return the checkpoint's layer, from generation_config.json or, without that file, from config.json.

    A key of generation_config.json that changes no token maps to None, like a setting that was cleared.
    """
    if generation_config is None:
        subconfigs = [model_config[key] for key in _DECODER_SUBCONFIG_KEYS if model_config.get(key)]
        decoder_config = subconfigs[0] if subconfigs else None
        stored_values = _drop_nulls(decoder_config) if isinstance(decoder_config, dict) else {}
        stored_values |= _drop_nulls(model_config)
        values = {}
    else:
        stored_values = _drop_nulls(generation_config)
        values = dict.fromkeys(stored_values.keys() - GenerationSection.model_fields.keys())
    for key, value in stored_values.items():
        is_transformers_key = key != "logprobs"
        if is_transformers_key and (key in GenerationSection.model_fields or key in UNSUPPORTED_KEYS):
            values[key] = value
    if stored_values.get("renormalize_logits"):
        values["renormalize_logits"] = True
    if stored_values.get("cache_implementation") == "quantized":  # the only lossy implementation
        values["cache_implementation"] = "quantized"
    is_from_model_config = generation_config is None or stored_values.get("_from_model_config")
    if is_from_model_config and stored_values.get("force_bos_token_to_be_generated"):
        values["forced_bos_token_id"] = stored_values.get("bos_token_id")
    return values


def merge_overrides(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Apply `overrides` to `base`. A length limit in `overrides` replaces both forms of that limit in `base`."""
    replaced_keys: set[str] = set()
    for key_pair in _LENGTH_KEY_PAIRS:
        if any(overrides.get(key) is not None for key in key_pair):
            replaced_keys.update(key_pair)
    return {key: value for key, value in base.items() if key not in replaced_keys} | overrides


def check_generation_overrides(overrides: dict[str, Any], sampling_params: SamplingParams) -> None:
    """Raise if one of a job's or a row's `overrides` has no effect under the resolved `sampling_params`."""
    overrides = _drop_nulls(overrides)

    def check_values(allowed_values_by_key: dict[str, Any], requirement: str) -> None:
        for key, allowed_values in allowed_values_by_key.items():
            if key in overrides and overrides[key] not in allowed_values:
                raise JobError(
                    f"generation.{key}={overrides[key]} has no effect without {requirement}; "
                    f"set that, or remove generation.{key}"
                )

    if not sampling_params.do_sample:
        check_values(_GREEDY_VALUES, "generation.do_sample=true")
    if sampling_params.num_beams == 1:
        check_values(_SINGLE_BEAM_VALUES, "generation.num_beams above 1")
    for preferred_key, ignored_key in _LENGTH_KEY_PAIRS:
        if preferred_key in overrides and ignored_key in overrides:
            raise JobError(
                f"generation.{ignored_key} has no effect when generation.{preferred_key} is set; remove one of them"
            )


def format_unsupported_key(key: str) -> str:
    return f"generation.{key} is not supported; the supported keys are: {', '.join(GenerationSection.model_fields)}"


def resolve_generation_config(merged_values: dict[str, Any], seed: int) -> ResolvedGenerationConfig:
    """Validate the merged layers, and fill in transformers' defaults."""
    values = parse_generation_values(merged_values)
    if values.get("top_k", 1) is None:  # a cleared top_k disables the filter, whereas the default is 50
        values["top_k"] = 0
    values = _drop_nulls(values)
    sampling_params = _build_sampling_params(values, seed)
    for key, value in values.items():
        if key in GenerationSection.model_fields or value == _NO_OP_VALUES.get(key):
            continue
        if key == "renormalize_logits" and not (sampling_params.num_beams > 1 and sampling_params.do_sample):
            continue
        raise JobError(
            f"{format_unsupported_key(key)}. If the checkpoint sets it, clear it with +generation.{key}=null"
        )
    _check_sampling_params(sampling_params)
    return ResolvedGenerationConfig(
        sampling_params=sampling_params,
        max_new_tokens=values.get("max_new_tokens"),
        max_length=values.get("max_length"),
        min_new_tokens=values.get("min_new_tokens"),
        min_length=values.get("min_length"),
        start_token=values.get("decoder_start_token_id", values.get("bos_token_id")),
    )


def _build_sampling_params(values: dict[str, Any], seed: int) -> SamplingParams:
    kwargs = {
        field.name: _convert_lists_to_tuples(values[field.name])
        for field in fields(SamplingParams)
        if field.name in values
    }
    for key in ("eos_token_id", "forced_eos_token_id", "stop_strings"):
        if key in kwargs and not isinstance(kwargs[key], tuple):
            kwargs[key] = (kwargs[key],)
    kwargs["seed"] = seed
    # Renormalization changes only the comparison between beams.
    kwargs["renormalize_logits"] = bool(values.get("renormalize_logits")) and values.get("num_beams", 1) > 1
    return SamplingParams(**kwargs)


def _check_sampling_params(params: SamplingParams) -> None:
    if params.do_sample and params.temperature == 0:
        raise JobError(
            "generation.temperature is 0, but sampling needs a positive value; "
            "for greedy decoding set generation.do_sample=false"
        )
    is_independent_sampling = params.do_sample and params.num_beams == 1
    if params.num_return_sequences > params.num_beams and not is_independent_sampling:
        raise JobError(
            f"generation.num_return_sequences={params.num_return_sequences} needs at least as many beams "
            "(generation.num_beams), or generation.do_sample=true with no beams"
        )


def _drop_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _convert_lists_to_tuples(value: Any) -> Any:
    """Convert lists to tuples recursively, so that `SamplingParams` is hashable."""
    return tuple(map(_convert_lists_to_tuples, value)) if isinstance(value, list) else value
