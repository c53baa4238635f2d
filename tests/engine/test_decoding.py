"""Checks that each generation setting has the same effect as in transformers."""

from collections import Counter
from functools import cache

import pytest
import torch
import transformers as hf
from support import tiny_models

from orchestrator import Orchestrator

EOS_TOKEN_IDS = list(range(1, 12))  # many, so that random models produce outputs of varied length
LOGITS_PROCESSOR_SETTINGS = [
    {"repetition_penalty": 1.7},
    {"repetition_penalty": 0.6},
    {"no_repeat_ngram_size": 1},
    {"no_repeat_ngram_size": 3},
    {"eos_token_id": EOS_TOKEN_IDS},
    {"eos_token_id": list(range(1, 60)), "min_new_tokens": 5},
    {"eos_token_id": list(range(1, 60)), "min_length": 9},
    {"max_new_tokens": None, "max_length": 25},
    {"forced_bos_token_id": 7, "forced_eos_token_id": 1, "begin_suppress_tokens": list(range(8, 90))},
    {"suppress_tokens": list(range(0, 100, 2))},
    {
        "bad_words_ids": [
            [tiny_models.EOS_TOKEN_ID],
            *([token_id] for token_id in range(40)),
            *([token_id, token_id] for token_id in range(40, tiny_models.VOCAB_SIZE)),
        ]
    },
]
BEAM_SEARCH_SETTINGS = [
    {"num_beams": 4, "num_return_sequences": 3} | settings
    for settings in [
        *LOGITS_PROCESSOR_SETTINGS,
        {"eos_token_id": EOS_TOKEN_IDS, "length_penalty": 2.0, "early_stopping": True},
        {"eos_token_id": EOS_TOKEN_IDS, "length_penalty": 0.5, "early_stopping": "never"},
        {"eos_token_id": EOS_TOKEN_IDS, "length_penalty": -1.0},
        {"renormalize_logits": True, "suppress_tokens": list(range(2, 60)), "repetition_penalty": 1.3},
    ]
]
DETERMINISTIC_ROWS = [
    {"input_ids": prompt, "generation": {"max_new_tokens": 20} | settings}
    for settings in LOGITS_PROCESSOR_SETTINGS + BEAM_SEARCH_SETTINGS
    for prompt in [[5], *tiny_models.make_prompts(2, max_length=20)]
]
MIN_P_VALUE = 1e-3


@cache
def generate_deterministic_references(model_path):
    return [
        tiny_models.generate_reference(model_path, row["input_ids"], **row["generation"]) for row in DETERMINISTIC_ROWS
    ]


def compute_chi_squared_p_value(statistic, degrees_of_freedom):
    return torch.special.gammaincc(torch.tensor(degrees_of_freedom / 2), torch.tensor(statistic / 2)).item()


@pytest.mark.parametrize(
    "overrides", ["strategy=sequential world=2", "strategy=pipeline world=3", "strategy=tensor world=2"]
)
@pytest.mark.parametrize("model_name", ["t5", "gpt2"])
def test_mixed_deterministic_settings_match_transformers(checkpoint, model_name, overrides):
    model_path = checkpoint(model_name)
    with Orchestrator([f"model.name={model_path}", "batch.max_tokens=40", *overrides.split()]) as model:
        results = model.run(DETERMINISTIC_ROWS)
    references = generate_deterministic_references(model_path)
    for row, result, expected in zip(DETERMINISTIC_ROWS, results, references, strict=True):
        assert tiny_models.get_output_sequences(result) == expected, row


def test_row_settings_override_job_settings_and_checkpoint_defaults(tmp_path):
    model_path = tiny_models.save_model("gpt2", tmp_path)
    hf.GenerationConfig(num_beams=3, max_length=12, no_repeat_ngram_size=2, eos_token_id=1).save_pretrained(model_path)
    prompt = [9, 8, 7]
    row_settings = {"num_beams": 1, "max_new_tokens": 20}
    with Orchestrator([f"model.name={model_path}", "generation.no_repeat_ngram_size=1"]) as model:
        results = model.run([{"input_ids": prompt}, {"input_ids": prompt, "generation": row_settings}])
    assert list(map(tiny_models.get_output_sequences, results)) == [
        tiny_models.generate_reference(model_path, prompt, no_repeat_ngram_size=1),
        tiny_models.generate_reference(model_path, prompt, no_repeat_ngram_size=1, **row_settings),
    ]


def test_logprobs_ignore_logits_processors(checkpoint):
    model_path = checkpoint("llama")
    prompt = [4, 5, 6]
    settings = {"repetition_penalty": 0.3, "forced_eos_token_id": 1, "max_new_tokens": 8, "logprobs": True}
    variants = [{}, {"num_beams": 3}, {"do_sample": True, "temperature": 3.0, "num_return_sequences": 2}]
    with Orchestrator([f"model.name={model_path}"]) as model:
        results = model.run({"input_ids": prompt, "generation": settings | variant} for variant in variants)
    for completion in (*results, *results[2]["alternatives"]):
        expected = tiny_models.compute_reference_logprobs(model_path, prompt, completion["token_ids"])
        torch.testing.assert_close(torch.tensor(completion["logprobs"]), expected, rtol=0, atol=1e-4)


def test_sampling_matches_transformers_distribution(checkpoint):
    model_path = checkpoint("gpt2")
    prompt = [4, 5, 6]
    sample_count = 6000
    cases = [
        ({"top_k": 0}, []),
        ({}, [hf.TopKLogitsWarper(50)]),
        ({"temperature": 0.6, "top_k": 8}, [hf.TemperatureLogitsWarper(0.6), hf.TopKLogitsWarper(8)]),
        ({"top_k": 30, "top_p": 0.7}, [hf.TopKLogitsWarper(30), hf.TopPLogitsWarper(0.7)]),
        ({"top_k": 0, "temperature": 1.5, "min_p": 0.3}, [hf.TemperatureLogitsWarper(1.5), hf.MinPLogitsWarper(0.3)]),
    ]
    logits = tiny_models.compute_reference_logits(model_path, prompt)  # [1, vocab]
    overrides = [f"model.name={model_path}", "generation.do_sample=true", "generation.max_new_tokens=1"]
    with Orchestrator(overrides) as model:
        for settings, warpers in cases:
            results = model.run([{"input_ids": prompt, "generation": settings}] * sample_count)
            sampled_token_ids = torch.tensor([result["token_ids"][0] for result in results])
            actual_counts = sampled_token_ids.bincount(minlength=tiny_models.VOCAB_SIZE)
            expected_counts = sample_count * hf.LogitsProcessorList(warpers)(None, logits).softmax(-1)[0]
            is_allowed = expected_counts > 0
            assert not actual_counts[~is_allowed].any(), settings
            statistic = ((actual_counts - expected_counts) ** 2 / expected_counts)[is_allowed].sum().item()
            assert compute_chi_squared_p_value(statistic, int(is_allowed.sum()) - 1) > MIN_P_VALUE, settings


def test_beam_sampling_matches_transformers_distribution(checkpoint):
    model_path = checkpoint("gpt2")
    prompt = [4, 5, 6]
    sample_count = 2000
    settings = {"do_sample": True, "num_beams": 2, "top_k": 12, "temperature": 1.5, "max_new_tokens": 2}
    with Orchestrator([f"model.name={model_path}"]) as model:
        results = model.run([{"input_ids": prompt, "generation": settings}] * sample_count)
    actual_counts = Counter(tuple(result["token_ids"]) for result in results)
    torch.manual_seed(0)
    sequences = tiny_models.load_reference_model(model_path).generate(torch.tensor([prompt] * sample_count), **settings)
    expected_counts = Counter(
        tuple(token_ids[:1] if token_ids[0] == tiny_models.EOS_TOKEN_ID else token_ids)  # drops the padding
        for token_ids in sequences[:, len(prompt) :].tolist()
    )

    # A two-sample chi-squared test over the frequent outputs.
    total_counts = actual_counts + expected_counts
    frequent_outputs = [output for output, count in total_counts.items() if count >= 20]
    statistic = sum(
        (actual_counts[output] - expected_counts[output]) ** 2 / total_counts[output] for output in frequent_outputs
    )
    assert len(frequent_outputs) > 10
    assert compute_chi_squared_p_value(statistic, len(frequent_outputs)) > MIN_P_VALUE


def test_samples_depend_only_on_seed_and_row_index(checkpoint):
    rows = [{"input_ids": prompt} for prompt in tiny_models.make_prompts(35) * 2]
    base_overrides = [
        f"model.name={checkpoint('llama')}",
        "generation.do_sample=true",
        "generation.max_new_tokens=10",
        "generation.num_return_sequences=2",
    ]

    def sample_sequences(*overrides):
        with Orchestrator([*base_overrides, *overrides]) as model:
            return [tiny_models.get_output_sequences(result) for result in model.run(rows)]

    unbatched_samples = sample_sequences("world=1", "batch.max_rows=1")
    assert sample_sequences("world=3", "strategy=pipeline", "batch.max_rows=64") == unbatched_samples
    assert sample_sequences("world=3", "strategy=tensor", "batch.max_rows=64") == unbatched_samples
    all_samples = unbatched_samples + sample_sequences("seed=1")
    distinct_sequences = {tuple(token_ids) for row_sequences in all_samples for token_ids in row_sequences}
    assert len(distinct_sequences) > 270  # of 280
