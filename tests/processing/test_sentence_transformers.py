"""Default embeddings and cross-encoder scores, compared with sentence-transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer.modules import (
    Dense,
    Dropout,
    LayerNorm,
    Normalize,
    Pooling,
    Transformer,
)
from support import command, tiny_models
from support.in_process_job import build_job_config, resolve_model, run_rows

from orchestrator import JobError
from orchestrator.data.rows import iterate_rows
from orchestrator.job.session import Session
from orchestrator.job.verify import verify_rows

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = ["Hello world", "A LONG text. " * 30]  # the second exceeds every tiny model's maximum length
PAIRS = [("Who?", "Nobody."), ("Which text is long?", TEXTS[1])]
BERT_HIDDEN_SIZE = 40
CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}: {{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>answer:{% endif %}"
)


def save_tiny_model(model_name, directory, auto_class=None, chat_template=None):
    """Save a tiny model with a character tokenizer whose `model_max_length` is 80."""
    command.save_with_tokenizer("gpt2", directory)
    (directory / "generation_config.json").unlink()
    tokenizer_options = {"model_max_length": 80} | ({"chat_template": chat_template} if chat_template else {})
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(directory)
    for name, value in tokenizer_options.items():
        setattr(tokenizer, name, value)
    tokenizer.save_pretrained(directory)
    return tiny_models.save_model(model_name, directory, auto_class=auto_class)


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def assert_close(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


def assert_embeddings_match(model_name, texts, *overrides):
    """Return the result records."""
    results = run_rows(model_name, texts, *overrides)
    expected = SentenceTransformer(str(model_name), device="cpu").encode(texts, batch_size=1)
    assert_close([result["embedding"] for result in results], expected)
    return results


def assert_scores_match(model_name, pairs):
    """Return the scores, [pairs, labels]."""
    results = run_rows(model_name, [{"prompt": query, "text_pair": document} for query, document in pairs])
    scores = np.array([list(result["scores"].values()) for result in results])
    expected = CrossEncoder(str(model_name), device="cpu").predict(pairs, batch_size=1)
    assert_close(scores, expected.reshape(len(pairs), -1))
    return scores


@pytest.fixture(scope="module")
def bert_directory(tmp_path_factory):
    return save_tiny_model("bert", tmp_path_factory.mktemp("bert"), transformers.AutoModel)


@pytest.fixture(scope="module")
def saved_embedder(bert_directory, tmp_path_factory):
    """A checkpoint with every supported kind of module, a default prompt and `truncate_dim`."""
    torch.manual_seed(0)
    layer_norm = LayerNorm(24)
    for parameter in layer_norm.parameters():
        parameter.data.normal_()
    modules = [
        Transformer(bert_directory),
        Pooling(BERT_HIDDEN_SIZE, ("mean", "cls")),
        Dense(2 * BERT_HIDDEN_SIZE, 24, use_residual=True),
        Dropout(),
        layer_norm,
        Dense(24, 24, bias=False, activation_function=torch.nn.GELU(), use_residual=True),
        Normalize(),
    ]
    model = SentenceTransformer(modules=modules, prompts={"query": "Q: "}, default_prompt_name="query", truncate_dim=16)
    directory = tmp_path_factory.mktemp("embedder")
    model.save(str(directory), create_model_card=False)
    return directory


@pytest.fixture
def embedder(saved_embedder, tmp_path):
    """A copy of `saved_embedder` that the test may edit."""
    return shutil.copytree(saved_embedder, tmp_path / "embedder")


def test_hub_model_truncates_at_max_seq_length_before_and_after_save(tmp_path):
    texts = ["A short sentence.", "cat " * 254 + "dog " * 200, "cat " * 600]
    reference_model = SentenceTransformer(MINILM, device="cpu")
    expected = reference_model.encode(texts)
    results = run_rows(MINILM, texts)
    assert_close([result["embedding"] for result in results], expected)
    assert [result["prompt_tokens"] for result in results] == [6, 256, 256]

    reference_model.save(str(tmp_path), create_model_card=False)  # moves the length to the tokenizer's config
    (result,) = run_rows(tmp_path, texts[1:2], "input.truncate=right")
    assert_close(result["embedding"], expected[1])


def test_hub_cross_encoder_uses_declared_activation_before_and_after_save(tmp_path):
    pair = ("capital of France", "Paris is the capital of France.")
    reference_model = CrossEncoder(RERANKER, device="cpu")
    assert reference_model.predict(pair) == pytest.approx(8.818, abs=1e-3)
    reference_model.save(str(tmp_path), create_model_card=False)
    for model_name in (RERANKER, tmp_path):
        (result,) = run_rows(model_name, [{"prompt": pair[0], "text_pair": pair[1]}])
        assert result["scores"] == {"LABEL_0": pytest.approx(8.818, abs=1e-3)}


def test_output_modules_and_default_prompt(embedder):
    assert_embeddings_match(embedder, TEXTS)


def test_prompt_is_excluded_from_every_pooling_mode(bert_directory, tmp_path):
    pooling = Pooling(BERT_HIDDEN_SIZE, Pooling.POOLING_MODES, include_prompt=False)
    modules = [Transformer(bert_directory), pooling]
    model = SentenceTransformer(modules=modules, prompts={"query": "Query: "}, default_prompt_name="query")
    model.save(str(tmp_path), create_model_card=False)
    assert_embeddings_match(tmp_path, TEXTS)


def test_legacy_layout(bert_directory, tmp_path):
    shutil.copytree(bert_directory, tmp_path / "0_Transformer")
    dense = Dense(5 * BERT_HIDDEN_SIZE, 8)
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "2_Dense").mkdir()
    dense.save(str(tmp_path / "2_Dense"), safe_serialization=False)
    flags = ["lasttoken", "weightedmean_tokens", "mean_sqrt_len_tokens", "max_tokens", "cls_token"]
    json_files = {
        "config.json": {"__version__": "1.0.2"},
        "modules.json": [
            {
                "idx": index,
                "name": str(index),
                "path": f"{index}_{name}",
                "type": f"sentence_transformers.models.{name}",
            }
            for index, name in enumerate(["Transformer", "Pooling", "Dense", "Normalize"])
        ],
        "0_Transformer/sentence_bert_config.json": {"max_seq_length": 20, "do_lower_case": True},
        "1_Pooling/config.json": {"word_embedding_dimension": BERT_HIDDEN_SIZE}
        | {f"pooling_mode_{flag}": True for flag in flags},
    }
    for filename, content in json_files.items():
        (tmp_path / filename).write_text(json.dumps(content))
    assert_embeddings_match(tmp_path, TEXTS)


@pytest.mark.parametrize(
    ("model_name", "chat_template"),
    [("qwen3", None), ("qwen3", CHAT_TEMPLATE), ("gpt2", None), ("t5", None), ("bart", None)],
    ids=["causal_lm", "chat_template", "lm_head_model", "t5", "bart"],
)
def test_plain_checkpoint_gets_default_modules(tmp_path, model_name, chat_template):
    directory = save_tiny_model(model_name, tmp_path, chat_template=chat_template)
    assert_embeddings_match(directory, TEXTS[:1], "task=embed")


def test_message_modality_uses_chat_template(tmp_path):
    directory = save_tiny_model("qwen3", tmp_path / "base", chat_template=CHAT_TEMPLATE)
    model = SentenceTransformer(directory, prompts={"query": "Be brief."}, default_prompt_name="query")
    model.save(str(tmp_path / "saved"), create_model_card=False)
    short_result, _ = assert_embeddings_match(tmp_path / "saved", TEXTS)
    assert short_result["prompt_tokens"] > len(TEXTS[0]) + len("Be brief.")


@pytest.mark.parametrize(
    ("model_name", "config_fields"),
    [
        ("distilbert", {"sentence_transformers": {"version": "4.0.0"}}),  # one label: sigmoid
        ("bert", {"sentence_transformers": {"version": "4.0.0"}}),  # three labels: logits
        ("bert", {"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Tanh"}}),
    ],
)
def test_cross_encoder_without_modules_file(tmp_path, model_name, config_fields):
    save_tiny_model(model_name, tmp_path, transformers.AutoModelForSequenceClassification)
    update_json(tmp_path / "config.json", **config_fields)
    assert_scores_match(tmp_path, PAIRS)


def test_causal_lm_cross_encoder(tmp_path):
    transformer = Transformer(
        save_tiny_model("qwen3", tmp_path / "base", chat_template=CHAT_TEMPLATE),
        transformer_task="text-generation",
        processing_kwargs={"chat_template": {"add_generation_prompt": True}},
    )
    CrossEncoder(modules=[transformer, LogitScore(7, 9)]).save(str(tmp_path / "saved"), create_model_card=False)
    assert_scores_match(tmp_path / "saved", PAIRS)


def test_pooling_cross_encoder(bert_directory, tmp_path):
    modules = [
        Transformer(bert_directory),
        Pooling(BERT_HIDDEN_SIZE, "cls"),
        Dense(BERT_HIDDEN_SIZE, 3, activation_function=None, module_output_name="scores"),
    ]
    CrossEncoder(modules=modules).save(str(tmp_path), create_model_card=False)
    assert_scores_match(tmp_path, PAIRS)


@pytest.mark.parametrize(
    ("filename", "values", "message"),
    [
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "model_type='SparseEncoder'"),
        ("config_sentence_transformers.json", {"default_prompt_name": "title"}, "default_prompt_name='title'"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "transformer_task='fill-mask'"),
        ("sentence_bert_config.json", {"tokenizer_name_or_path": "other"}, "tokenizer_name_or_path='other'"),
        ("sentence_bert_config.json", {"config_args": {"is_causal": False}}, "config_args.is_causal=False"),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"truncation": False}}}, "text.truncation"),
        ("sentence_bert_config.json", {"module_output_name": "sentence_embedding"}, "module_output_name"),
        (
            "sentence_bert_config.json",
            {"modality_config": {"text": {"method": "forward", "method_output_name": "pooler_output"}}},
            "method_output_name='pooler_output'",
        ),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode='median'"),
        ("2_Dense/config.json", {"activation_function": "custom.Swish"}, "activation_function='custom.Swish'"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "module_input_name='token_embeddings'"),
        ("2_Dense/config.json", {"out_features": 5}, r"2_Dense.* implies .*\(5, 80\)"),
    ],
)
def test_unsupported_setting_is_rejected_by_name(embedder, filename, values, message):
    update_json(embedder / filename, **values)
    with pytest.raises(JobError, match=message):
        resolve_model(embedder).output_modules.apply(np.zeros(2 * BERT_HIDDEN_SIZE))


@pytest.mark.parametrize(
    ("index", "import_path", "message"),
    [
        (0, "sentence_transformers.models.StaticEmbedding", "StaticEmbedding"),
        (1, "sentence_transformers.models.WeightedLayerPooling", "WeightedLayerPooling"),
        (2, "pylate.models.Dense.Dense", "pylate.models.Dense.Dense"),
    ],
)
def test_unsupported_module_is_rejected_by_name(embedder, index, import_path, message):
    modules = json.loads((embedder / "modules.json").read_text())
    modules[index]["type"] = import_path
    (embedder / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(JobError, match=message):
        resolve_model(embedder)


def test_identity_covers_module_weights_and_prompt(embedder):
    original_identity = resolve_model(embedder).get_interpretation_identity()
    Dense(2 * BERT_HIDDEN_SIZE, 24, use_residual=True).save(str(embedder / "2_Dense"))
    update_json(embedder / "config_sentence_transformers.json", prompts={"query": "Question: "})
    identity = resolve_model(embedder).get_interpretation_identity()
    assert {key for key in identity if identity[key] != original_identity[key]} == {"output modules", "default prompt"}


def test_verify_compares_with_sentence_transformers(embedder):
    rows = list(iterate_rows([*TEXTS, {"input_ids": [5, 6, 7]}]))
    with Session(build_job_config(embedder, "mode=verify", "world=1")) as session:
        # Only the reference reads this length, so it truncates the long row differently.
        update_json(embedder / "sentence_bert_config.json", max_seq_length=40)
        result = verify_rows(session, rows)
    assert "Agreement with sentence-transformers: 2 of 3 rows" in str(result)
    assert not result.passed
