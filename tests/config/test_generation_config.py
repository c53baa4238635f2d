"""Generation settings: each key of transformers' GenerationConfig is honoured, harmless, or refused by name."""

import pytest
import transformers as hf

from orchestrator.config.generation import (
    UNSUPPORTED_KEYS,
    GenerationSection,
    check_generation_overrides,
    get_checkpoint_generation_values,
    merge_overrides,
    resolve_generation_config,
)
from orchestrator.errors import JobError

# These select caching, outputs, compilation, a time limit, or lossless speculative decoding.
HARMLESS_KEYS = {
    *("_from_model_config", "transformers_version", "max_time", "low_memory", "remove_invalid_values"),
    *("use_cache", "cache_config", "max_cache_len", "prefill_chunk_size", "continuous_batching_config"),
    *("compile_config", "disable_compile", "return_dict_in_generate"),
    *("output_attentions", "output_hidden_states", "output_logits", "output_scores"),
    *("is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_early_exit", "assistant_lookbehind", "target_lookbehind", "speculation_type", "use_mtp"),
    *("prompt_lookup_num_tokens", "max_matching_ngram_size"),
}
CONDITIONALLY_REJECTED_KEYS = {"cache_implementation", "renormalize_logits"}


def resolve_checkpoint(generation_config, model_config=None, **overrides):
    values = get_checkpoint_generation_values(generation_config, model_config or {})
    return resolve_generation_config(merge_overrides(values, overrides), seed=0)


def test_every_transformers_key_is_classified():
    classified_keys = {*GenerationSection.model_fields, *UNSUPPORTED_KEYS, *HARMLESS_KEYS, *CONDITIONALLY_REJECTED_KEYS}
    assert set(hf.GenerationConfig().to_dict()) - classified_keys == set()


def test_harmless_and_custom_keys_change_nothing():
    stored_values = dict.fromkeys(HARMLESS_KEYS, 1) | {"chat_format": "chatml", "max_time": 600.0, "logprobs": True}
    stored_values |= {"cache_implementation": "hybrid", "renormalize_logits": True, "typical_p": 1.0}
    assert resolve_checkpoint(stored_values) == resolve_checkpoint({})


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("sequence_bias", [[[9], 100.0]]),
        ("exponential_decay_length_penalty", [4, 1.5]),
        ("watermarking_config", {"bias": 2.0}),
        ("top_h", 0.4),
        ("cache_implementation", "quantized"),
        ("renormalize_logits", True),
    ],
)
def test_unsupported_key_is_refused_from_either_file_until_cleared(key, value):
    stored_values = {key: value, "num_beams": 2, "do_sample": True}
    for files in [(stored_values, {}), (None, stored_values), (None, {"text_config": stored_values})]:
        with pytest.raises(JobError, match=rf"generation.{key} is not supported.*\+generation.{key}=null"):
            resolve_checkpoint(*files)
        assert resolve_checkpoint(*files, **{key: None}).sampling_params.num_beams == 2


def test_model_config_values_match_transformers():
    model_config = {
        "bos_token_id": 3,
        "eos_token_id": None,
        "num_beams": 2,
        "force_bos_token_to_be_generated": True,
        "text_config": {"eos_token_id": 7, "num_beams": 5},
    }
    expected = hf.GenerationConfig.from_model_config(dict(model_config))
    actual = resolve_checkpoint(None, model_config).sampling_params
    assert actual.forced_bos_token_id == expected.forced_bos_token_id == 3
    assert actual.eos_token_id == (expected.eos_token_id,)
    assert actual.num_beams == expected.num_beams


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"temperature": 0.5}, "temperature=0.5 has no effect without generation.do_sample=true"),
        ({"top_k": 5, "num_beams": 2}, "top_k=5 has no effect without generation.do_sample=true"),
        ({"top_p": 0.9}, "top_p=0.9 has no effect without generation.do_sample=true"),
        ({"min_p": 0.1}, "min_p=0.1 has no effect without generation.do_sample=true"),
        ({"length_penalty": 2.0}, "length_penalty=2.0 has no effect without generation.num_beams"),
        ({"early_stopping": True}, "early_stopping=True has no effect without generation.num_beams"),
        ({"max_length": 9, "max_new_tokens": 4}, "max_length has no effect when generation.max_new_tokens"),
        ({"min_length": 9, "min_new_tokens": 4}, "min_length has no effect when generation.min_new_tokens"),
    ],
)
def test_override_without_effect_is_refused(overrides, expected_message):
    with pytest.raises(JobError, match=expected_message):
        check_generation_overrides(overrides, resolve_checkpoint({}, **overrides).sampling_params)


@pytest.mark.parametrize(
    ("stored_values", "overrides", "expected_do_sample"),
    [
        ({"do_sample": True}, {"temperature": 0.5}, True),
        ({"do_sample": True, "temperature": 0.6}, {"do_sample": False}, False),
        ({}, {"temperature": 0, "top_p": 1.0, "top_k": None}, False),
        ({"num_beams": 4, "max_length": 20}, {"length_penalty": 2.0, "max_new_tokens": 4}, False),
    ],
)
def test_override_that_is_consistent_with_checkpoint_is_accepted(stored_values, overrides, expected_do_sample):
    sampling_params = resolve_checkpoint(stored_values, **overrides).sampling_params
    check_generation_overrides(overrides, sampling_params)
    assert sampling_params.do_sample == expected_do_sample
