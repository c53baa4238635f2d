"""The prefill-only tasks on the native engine's ranks, compared with transformers."""

import json

import numpy as np
import pytest
import torch
import transformers
from support import tiny_models
from support.in_process_job import resolve_model, run_rows
from transformers import AutoModel, AutoModelForMaskedLM, AutoModelForSequenceClassification

from orchestrator import JobError, Orchestrator

PIPELINE = "strategy=pipeline world=3"
TENSOR = "strategy=tensor world=3"
SEQUENTIAL = "strategy=sequential world=2"


def run_job(model_name, rows, overrides=""):
    with Orchestrator([f"model.name={model_name}", *overrides.split()]) as model:
        return model.run(rows)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * float(np.abs(np.asarray(expected)).max()))


def compute_reference_logprobs(model_name, prompt_ids, continuation_ids):
    logits = tiny_models.compute_reference_logits(model_name, prompt_ids, continuation_ids[:-1])
    return logits.log_softmax(-1)[range(len(continuation_ids)), continuation_ids]


@pytest.mark.parametrize(
    ("model_name", "auto_class", "parallelism"),
    [
        ("bert", AutoModelForMaskedLM, PIPELINE),
        ("bert", AutoModelForSequenceClassification, TENSOR),
        ("roberta", AutoModelForMaskedLM, TENSOR),
        ("roberta", AutoModelForSequenceClassification, SEQUENTIAL),
        ("xlm-roberta", AutoModelForMaskedLM, PIPELINE),
        ("distilbert", AutoModelForMaskedLM, TENSOR),
        ("distilbert", AutoModelForSequenceClassification, PIPELINE),
        ("bart", AutoModelForSequenceClassification, PIPELINE),
        ("bart", AutoModel, TENSOR),
        ("gpt2", AutoModelForSequenceClassification, PIPELINE),
        ("llama", AutoModelForSequenceClassification, TENSOR),
        ("llama", transformers.AutoModelForCausalLM, SEQUENTIAL),
        ("t5", transformers.AutoModelForSeq2SeqLM, PIPELINE),
    ],
)
@torch.no_grad()
def test_forward_matches_transformers(tmp_path, model_name, auto_class, parallelism):
    directory = tiny_models.save_model(model_name, tmp_path, auto_class=auto_class)
    rows = [
        {"input_ids": [*token_ids, tiny_models.EOS_TOKEN_ID, 0][: 96 - index]}
        for index, token_ids in enumerate(tiny_models.make_prompts(12, max_length=110))
    ]
    for row, decoder_input_ids in zip(rows, tiny_models.make_prompts(12, seed=1), strict=True):
        if model_name == "t5":
            row["decoder_input_ids"] = decoder_input_ids
        elif model_name == "bert":
            row["token_type_ids"] = [token_id % 2 for token_id in row["input_ids"]]
        elif model_name == "bart":
            row["input_ids"][len(row["input_ids"]) // 2] = tiny_models.EOS_TOKEN_ID
    results = run_job(directory, rows, f"task=forward batch.max_tokens=50 {parallelism}")

    reference_model = auto_class.from_pretrained(directory).eval()
    for row, result in zip(rows, results, strict=True):
        outputs = reference_model(**{name: torch.tensor([token_ids]) for name, token_ids in row.items()})
        assert_close(result["logits"], outputs[0][0])


@pytest.mark.parametrize(("model_name", "parallelism"), [("gpt2", PIPELINE), ("t5", TENSOR)])
def test_score_token_ids_matches_transformers(checkpoint, model_name, parallelism):
    directory = checkpoint(model_name)
    shared_prefix = (tiny_models.make_prompts(1, seed=5)[0] * 2)[:40]
    suffixes = tiny_models.make_prompts(6, max_length=9)
    continuations = tiny_models.make_prompts(6, max_length=40, seed=1)
    rows = [
        {"input_ids": shared_prefix + suffix, "continuation": continuation}
        for suffix, continuation in zip(suffixes, continuations, strict=True)
    ]
    (greedy_continuation,) = tiny_models.generate_reference(directory, shared_prefix, max_new_tokens=5)
    rows.append({"input_ids": shared_prefix, "continuation": greedy_continuation})
    results = run_job(directory, rows, f"task=score {parallelism}")

    for row, result in zip(rows, results, strict=True):
        expected = compute_reference_logprobs(directory, row["input_ids"], row["continuation"])
        assert_close(result["token_logprobs"], expected)
        assert result["logprob"] == pytest.approx(float(expected.sum()), abs=1e-3)
    assert [result["is_greedy"] for result in results] == [False] * 6 + [True]


def test_score_text_matches_transformers():
    model_name = "openai-community/gpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    rows = [{"prompt": "The capital of France is ", "continuation": "Paris."}, {"prompt": "Good morning."}]
    expected_token_ids = [
        (tokenizer.encode("The capital of France is"), tokenizer.encode(" Paris.")),
        ([tokenizer.bos_token_id], tokenizer.encode("Good morning.")),
    ]
    results = run_rows(model_name, rows, "task=score")
    for (prompt_ids, continuation_ids), result in zip(expected_token_ids, results, strict=True):
        assert_close(result["token_logprobs"], compute_reference_logprobs(model_name, prompt_ids, continuation_ids))


def test_classify_matches_transformers_pipeline():
    model_name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    texts = ["A joy.", "Dull and slow.", "word " * 600]
    results = run_job(model_name, texts, f"input.truncate=right {PIPELINE}")
    assert [result["label"] for result in results[:2]] == ["POSITIVE", "NEGATIVE"]
    expected_predictions = transformers.pipeline("text-classification", model_name)(texts, top_k=None, truncation=True)
    for result, predictions in zip(results, expected_predictions, strict=True):
        expected_scores = {prediction["label"]: prediction["score"] for prediction in predictions}
        assert result["scores"] == pytest.approx(expected_scores, abs=1e-5)


def test_classify_single_label_applies_sigmoid(tmp_path):
    directory = tiny_models.save_model("distilbert", tmp_path, auto_class=AutoModelForSequenceClassification)
    (result,) = run_rows(directory, [{"input_ids": [5, 6, 7]}])
    logits = AutoModelForSequenceClassification.from_pretrained(directory)(torch.tensor([[5, 6, 7]])).logits
    assert result["scores"] == {"LABEL_0": pytest.approx(logits.sigmoid().item(), rel=1e-4)}


def test_fill_mask_matches_transformers_pipeline():
    model_name = "google-bert/bert-base-uncased"
    text = "The [MASK] of France is [MASK]."
    result, error_result = run_job(model_name, [text, "No mask here."], TENSOR)
    expected_predictions = transformers.pipeline("fill-mask", model_name)(text)
    for actual, expected in zip(result["predictions"], expected_predictions, strict=True):
        assert [candidate["token"] for candidate in actual] == [candidate["token_str"] for candidate in expected]
        assert_close([candidate["score"] for candidate in actual], [candidate["score"] for candidate in expected])
    assert error_result["error"] == "line 2 has no [MASK] to fill"


@pytest.mark.parametrize(
    ("config_json", "expected_task"),
    [
        ({"architectures": ["MarianMTModel"]}, "generate"),
        ({"architectures": ["EncoderDecoderModel"]}, "generate"),
        ({"architectures": ["XLMWithLMHeadModel"]}, "fill_mask"),
        ({"architectures": ["XLMWithLMHeadModel"], "causal": True}, "generate"),
        ({"architectures": ["RoFormerModel"]}, "embed"),
    ],
)
def test_auto_task_for_irregular_class_names(tmp_path, config_json, expected_task):
    (tmp_path / "config.json").write_text(json.dumps(config_json))
    assert resolve_model(tmp_path).task.name == expected_task


def test_random_weights_depend_only_on_seed(tmp_path):
    tiny_models.CONFIG_FACTORIES["bert"]().save_pretrained(tmp_path)

    def compute_logits(overrides):
        overrides = f"model.init=random model.architecture=BertForMaskedLM task=forward {overrides}"
        return run_job(tmp_path, [{"input_ids": [4, 5, 6]}], overrides)[0]["logits"]

    logits = compute_logits("")
    assert logits.shape == (3, tiny_models.VOCAB_SIZE)
    assert_close(compute_logits(TENSOR), logits)
    assert np.abs(compute_logits("seed=1") - logits).max() > 0.1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("task=classify", "GPT2LMHeadModel does not support task=classify; it supports generate, score, forward and"),
        ("model.architecture=GPT2ForQuestionAnswering", "GPT2ForQuestionAnswering is not supported; use task=embed"),
        ("model.architecture=GPT2ForRewardModel", "GPT2ForRewardModel is not supported; use task=embed"),
        ("task=score generation.top_k=3", "generation.top_k does not apply to task=score"),
        ("engine=native engine.max_tokens=9", "engine.max_tokens is an option of engine=deepspeed"),
        ("engine=transformers strategy=pipeline world=2", "does not support task=generate under this strategy"),
        ("engine=deepspeed strategy=pipeline task=score", r"engine=deepspeed \(strategy=tensor\)"),
        ("model.architecture=GPT2ForSequenceClassification", "score.weight is missing"),
    ],
)
def test_unsupported_job_is_rejected(checkpoint, overrides, message):
    with pytest.raises(JobError, match=message):
        run_job(checkpoint("gpt2"), [], overrides)


def test_head_missing_from_model_type_is_rejected(checkpoint):
    with pytest.raises(JobError, match="cannot build this t5 model"):
        Orchestrator([f"model.name={checkpoint('t5')}", "model.init=random", "task=fill_mask"])
