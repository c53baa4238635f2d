"""Whole models on the GPU back end, with real ranks: on a GPU if there is one, else in Triton's interpreter."""

import pytest
import torch
import transformers
from support import tiny_models

from orchestrator import Orchestrator

ON_GPU = torch.cuda.is_available()
LAYOUTS = {
    "qwen2": "strategy=tensor world=2",
    "bloom": "strategy=pipeline world=3",
    "t5": "strategy=sequential world=2",
    "qwen3": "world=1",
}
# Each model runs under one layout. On a GPU, one model runs under all.
MODEL_LAYOUTS = sorted({*LAYOUTS.items(), *(("t5", layout) for layout in LAYOUTS.values() if ON_GPU)})
NEW_TOKENS = 12 if ON_GPU else 5
needs_float8 = pytest.mark.skipif(ON_GPU and torch.cuda.get_device_capability() < (8, 9), reason="float8 needs sm_89")


@pytest.fixture
def load_model(monkeypatch, caplog):
    """Without draft tokens, scheduling is asynchronous. A kernel or graph that fails its self-check fails the test."""
    if not ON_GPU:
        monkeypatch.setenv("ORCHESTRATOR_KERNELS", "triton")
    defaults = [f"device={'cuda' if ON_GPU else 'cpu'}", "batch.max_rows=4", "batch.speculate=false"]
    defaults += ["planner.max_length=96", "planner.memory=3GiB"]
    yield lambda directory, overrides: Orchestrator([f"model.name={directory}", *defaults, *overrides.split()])
    assert [record.getMessage() for record in caplog.get_records("call") if "orchestrator" in record.name] == []


def check_generation(load_model, directory, overrides, tolerance):
    prompts = tiny_models.make_prompts(9 if ON_GPU else 2, max_length=30)
    with load_model(directory, f"generation.max_new_tokens={NEW_TOKENS} generation.logprobs=true {overrides}") as model:
        results = model.run({"input_ids": prompt} for prompt in prompts)
    for prompt, result in zip(prompts, results, strict=True):
        token_ids = result["token_ids"]
        logprobs = tiny_models.compute_reference_logits(directory, prompt, token_ids[:-1]).log_softmax(-1)
        expected = logprobs[range(len(token_ids)), token_ids]
        torch.testing.assert_close(torch.tensor(result["logprobs"]), expected, rtol=0, atol=tolerance)
        if tolerance <= 1e-4:
            assert [token_ids] == tiny_models.generate_reference(directory, prompt, max_new_tokens=NEW_TOKENS)


@pytest.mark.parametrize(("name", "layout"), MODEL_LAYOUTS)
def test_float32_matches_transformers(load_model, checkpoint, name, layout):
    check_generation(load_model, checkpoint(name), f"dtype=float32 {layout}", 1e-4)


@pytest.mark.parametrize(
    ("name", "overrides", "tolerance"),
    [
        ("flan", "dtype=float16", 0.1),
        ("bloom", "dtype=int8", 0.4),
        ("qwen3", "dtype=bfloat16 quantize.kv_cache=int8 batch.speculate=true", 0.2),
        pytest.param("llama", "dtype=float8 quantize.kv_cache=float8", 0.6, marks=needs_float8),
    ],
)
def test_lower_precision_is_close_to_transformers(load_model, checkpoint, name, overrides, tolerance):
    check_generation(load_model, checkpoint(name), f"world=1 {overrides}", tolerance)


@pytest.mark.parametrize("layout", ["world=1", *(["strategy=tensor world=2", "strategy=pipeline world=2"] * ON_GPU)])
def test_mixed_settings_match_transformers_and_cpu(load_model, checkpoint, monkeypatch, layout):
    """Requests join while steps are queued, with beams, logits processors and sampling in one batch."""
    directory = checkpoint("opt350")
    settings = [
        {"num_beams": 2, "repetition_penalty": 1.5, "forced_eos_token_id": 1, "max_new_tokens": NEW_TOKENS},
        {"repetition_penalty": 2.0, "no_repeat_ngram_size": 2, "max_new_tokens": NEW_TOKENS},
        {"max_new_tokens": 2},
        {"do_sample": True, "top_k": 5, "num_return_sequences": 2, "max_new_tokens": NEW_TOKENS},
        {"do_sample": True, "top_k": 0, "top_p": 0.8, "max_new_tokens": 3},
    ]
    prompts = tiny_models.make_prompts(len(settings), max_length=12)
    rows = [{"input_ids": prompt, "generation": values} for prompt, values in zip(prompts, settings, strict=True)]
    overrides = "dtype=float32 generation.num_beams=2 generation.max_new_tokens=12"
    with load_model(directory, f"{overrides} {layout}") as model:
        results = model.run(row | {"generation": {"num_beams": 1} | row["generation"]} for row in rows)
    for prompt, values, result in zip(prompts[:3], settings, results, strict=False):
        assert [result["token_ids"]] == tiny_models.generate_reference(directory, prompt, **values)
    monkeypatch.setenv("ORCHESTRATOR_KERNELS", "plain")
    with load_model(directory, f"{overrides} world=1 device=cpu") as model:
        assert results == model.run(row | {"generation": {"num_beams": 1} | row["generation"]} for row in rows)


def test_encoder_embeddings_match_transformers(load_model, tmp_path):
    directory = tiny_models.save_model("roberta", tmp_path, auto_class=transformers.AutoModel)
    prompts = tiny_models.make_prompts(24 if ON_GPU else 2, max_length=20)
    with load_model(directory, "dtype=float32 world=1 task=embed") as model:
        results = model.run({"input_ids": prompt} for prompt in prompts)
    reference_model = transformers.AutoModel.from_pretrained(directory)
    for prompt, result in zip(prompts, results, strict=True):
        expected = reference_model(torch.tensor([prompt])).last_hidden_state[0].mean(0)
        torch.testing.assert_close(torch.tensor(result["embedding"]), expected, rtol=0, atol=1e-4)
