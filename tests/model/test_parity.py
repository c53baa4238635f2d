"""Compares every model family with transformers, under each parallel configuration, on real worker processes."""

from typing import NamedTuple

import pytest
import torch
import transformers as hf
from support import tiny_models
from support.command import REPOSITORY_ROOT

from orchestrator import Orchestrator

FLOAT32_TOLERANCE = 1e-4  # absolute, on log-probabilities
MAX_NEW_TOKENS = 12
PARALLEL_OVERRIDES = [
    "world=1 threads=2",
    "strategy=sequential world=2",
    "strategy=pipeline world=4",
    "strategy=tensor world=2",
    "strategy=tensor world=4",
    "strategy=pipeline strategy.tensor=2 replicas=2 world=8",
    "strategy=pipeline planner=fill world=3",
]


class ParityResult(NamedTuple):
    plan: dict
    max_logprob_error: float  # over the whole vocabulary, for the first output token of one prompt


def compute_vocab_logprobs(model, prompt_token_ids):
    """Return the first output token's log-probabilities, [vocab], from a beam search with one beam per token."""
    generation = {"num_return_sequences": tiny_models.VOCAB_SIZE, "max_new_tokens": 1}
    (result,) = model.run([{"input_ids": prompt_token_ids, "generation": generation}])
    logprobs = {beam["token_ids"][0]: beam["logprobs"][0] for beam in (result, *result["alternatives"])}
    return torch.tensor([logprobs[token_id] for token_id in range(tiny_models.VOCAB_SIZE)])


def assert_matches_transformers(model_path, overrides, tolerance=FLOAT32_TOLERANCE):
    """Compare the log-probabilities of greedy outputs and of one full distribution; in float32, also the tokens."""
    prompts = tiny_models.make_prompts(9, max_length=70)
    base_overrides = [
        f"model.name={model_path}",
        f"generation.max_new_tokens={MAX_NEW_TOKENS}",
        f"generation.num_beams={tiny_models.VOCAB_SIZE}",  # sizes the plan for `compute_vocab_logprobs`
        "generation.logprobs=true",
        "planner.max_length=96",
        "batch.max_rows=4",
    ]
    with Orchestrator([*base_overrides, *overrides.split()]) as model:
        results = model.run({"input_ids": prompt, "generation": {"num_beams": 1}} for prompt in prompts)
        actual_vocab_logprobs = compute_vocab_logprobs(model, prompts[0])
        plan = model.plan

    for prompt, result in zip(prompts, results, strict=True):
        expected_logprobs = tiny_models.compute_reference_logprobs(model_path, prompt, result["token_ids"])
        torch.testing.assert_close(torch.tensor(result["logprobs"]), expected_logprobs, rtol=0, atol=tolerance)
        if tolerance <= FLOAT32_TOLERANCE:
            expected_sequences = tiny_models.generate_reference(model_path, prompt, max_new_tokens=MAX_NEW_TOKENS)
            assert [result["token_ids"]] == expected_sequences
    expected_vocab_logprobs = tiny_models.compute_reference_logits(model_path, prompts[0])[0].log_softmax(-1)
    torch.testing.assert_close(actual_vocab_logprobs, expected_vocab_logprobs, rtol=0, atol=tolerance)
    return ParityResult(plan, (actual_vocab_logprobs - expected_vocab_logprobs).abs().max().item())


@pytest.mark.parametrize("overrides", PARALLEL_OVERRIDES)
@pytest.mark.parametrize("model_name", ["t5", "gpt2", "llama"])
def test_parallel_configs_match_transformers(checkpoint, model_name, overrides):
    assert_matches_transformers(checkpoint(model_name), overrides)


@pytest.mark.parametrize("overrides", ["strategy=pipeline world=3", "strategy=tensor world=3"])
@pytest.mark.parametrize("model_name", ["flan", "llama3", "bart"])
def test_sharded_bfloat16_checkpoints_match_transformers(tmp_path, model_name, overrides):
    model_path = tiny_models.save_model(model_name, tmp_path, torch.bfloat16, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_matches_transformers(model_path, overrides)


@pytest.mark.parametrize(
    "overrides", ["strategy=sequential world=2", "strategy=pipeline world=3", "strategy=tensor world=3"]
)
@pytest.mark.parametrize("model_name", ["bloom", "opt350", "neox", "mistral", "qwen2", "qwen3"])
def test_decoder_families_match_transformers(checkpoint, model_name, overrides):
    assert_matches_transformers(checkpoint(model_name), overrides)


@pytest.mark.parametrize("model_name", ["opt", "neox_serial"])
def test_float16_checkpoints_match_transformers(tmp_path, model_name):
    model_path = tiny_models.save_model(model_name, tmp_path, torch.float16)
    assert_matches_transformers(model_path, "strategy=pipeline strategy.tensor=2 world=4")


def test_reference_kernels_match_transformers(checkpoint, monkeypatch):
    monkeypatch.setenv("ORCHESTRATOR_KERNELS", "plain")
    assert_matches_transformers(checkpoint("t5"), "strategy=pipeline strategy.tensor=2 world=4")


@pytest.mark.parametrize("overrides", ["world=1", "strategy=pipeline strategy.tensor=2 world=4"])
def test_pruned_argmax_and_speculation_match_transformers(tmp_path, overrides):
    torch.manual_seed(0)
    config = hf.GPT2Config(
        n_embd=32, n_head=2, n_layer=2, vocab_size=4000, initializer_range=0.2, eos_token_id=1, bos_token_id=1
    )
    hf.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    prompts = [prompt * 3 for prompt in tiny_models.make_prompts(5, max_length=9)]  # repeats give n-gram matches
    with Orchestrator([f"model.name={tmp_path}", "generation.max_new_tokens=40", *overrides.split()]) as model:
        assert model._plan.ranks[-1].shard.has_pruned_argmax_head
        assert model._plan.scheduler_config.max_num_draft_tokens > 0
        results = model.run({"input_ids": prompt} for prompt in prompts)
    for prompt, result in zip(prompts, results, strict=True):
        assert [result["token_ids"]] == tiny_models.generate_reference(str(tmp_path), prompt, max_new_tokens=40)


def test_user_defined_family_matches_transformers(checkpoint, monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY_ROOT / "examples" / "family")
    overrides = "model.family=starcoder2.FAMILY strategy=pipeline strategy.tensor=2 world=4"
    assert_matches_transformers(checkpoint("starcoder2"), overrides)


@pytest.mark.parametrize(
    ("model_name", "overrides", "tolerance"),
    [
        ("t5", "dtype=bfloat16 world=1", 0.1),
        ("llama", "dtype=bfloat16 world=1", 0.1),
        ("t5", "dtype=float16 strategy=tensor world=2", 0.02),
        ("llama", "dtype=int8 strategy=tensor world=2", 0.4),  # int8's quantization step is 4x bfloat16's
        ("bart", "dtype=int8 quantize.group_size=32 strategy=pipeline world=2", 0.4),
    ],
)
def test_reduced_precision_is_within_tolerance(checkpoint, model_name, overrides, tolerance):
    result = assert_matches_transformers(checkpoint(model_name), overrides, tolerance)
    assert result.max_logprob_error > FLOAT32_TOLERANCE  # the job did not run in float32


def test_float16_does_not_overflow_in_t5(tmp_path):
    torch.manual_seed(0)
    model = tiny_models.MODEL_FACTORIES["t5"]().eval()
    for name, parameter in model.named_parameters():
        if "DenseReluDense" in name:
            parameter.data *= 1000
    model.save_pretrained(tmp_path)
    hidden_states = model.encoder(torch.tensor([[5, 6, 7]]), output_hidden_states=True).hidden_states
    assert hidden_states[-2].abs().max() > torch.finfo(torch.float16).max
    assert_matches_transformers(str(tmp_path), "dtype=float16 world=1", tolerance=0.05)


@pytest.mark.parametrize(
    ("model_name", "split_points", "expected_ranks"),
    [
        ("gpt2", "transformer.h.0,transformer.ln_f", {"transformer.wte": 0, "transformer.h.3": 1, "lm_head": 2}),
        ("t5", "encoder.block.1,decoder.block.2", {"encoder.block.1": 1, "decoder.block.1": 0, "lm_head": 1}),
        ("t5", "decoder.block.0", {"encoder.block.2": 0, "decoder.block.0": 1}),
    ],
)
def test_manual_split_points_set_device_map(checkpoint, model_name, split_points, expected_ranks):
    overrides = f"strategy=pipeline planner=manual planner.split_points=[{split_points}]"
    result = assert_matches_transformers(checkpoint(model_name), overrides)
    assert expected_ranks.items() <= result.plan["device_map"].items()
