"""A row's tokens are those that transformers would feed the model."""

import json

import pytest
import torch
import transformers as hf
from support import command, tiny_models
from support.processing import Processors

from orchestrator.errors import JobError

DISTILGPT2 = "distilbert/distilgpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
USER_MESSAGE = {"role": "user", "content": "Hi"}
ASSISTANT_MESSAGE = {"role": "assistant", "content": "Hello"}
CHAT_TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% if documents %}{{ documents | tojson }}{% endif %}"
    "{% for message in messages %}[{{ message.content }}{{ message.tool_calls if 'tool_calls' in message }}]"
    "{% endfor %}{% if add_generation_prompt %}>{% endif %}{% if enable_thinking is false %}(quick){% endif %}"
)


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    """A tiny GPT-2 with one token per character, and `CHAT_TEMPLATE`."""
    directory = tmp_path_factory.mktemp("chat_model")
    command.save_with_tokenizer("gpt2", directory)
    (directory / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    return directory


@pytest.fixture(scope="module")
def scorer():
    return Processors(DISTILGPT2, task="score")


def get_prompt_text(processors, row):
    return command.decode_tokens(processors.get_prompt_ids(row))


@torch.no_grad()
def compute_logprob(model_name, request):
    logits = tiny_models.load_reference_model(model_name)(torch.tensor([request.prompt_token_ids])).logits[0]
    params = request.pooling_params
    return float(logits.log_softmax(-1)[list(params.positions), params.target_token_ids].sum())


@pytest.mark.parametrize(
    ("fields", "template_kwargs"),
    [
        ({}, {}),
        ({"tools": [{"name": "f"}]}, {"tools": [{"name": "f"}]}),
        ({"Tools": '[{"name": "f"}]'}, {"tools": [{"name": "f"}]}),
        ({"documents": [{"title": "t", "text": "x"}]}, {"documents": [{"title": "t", "text": "x"}]}),
        ({"chat_template_kwargs": {"enable_thinking": False}}, {"enable_thinking": False}),
    ],
)
def test_row_fields_reach_chat_template(chat_model, fields, template_kwargs):
    processors = Processors(chat_model, input={"chat": True})
    expected = processors.tokenizer.apply_chat_template([USER_MESSAGE], add_generation_prompt=True, **template_kwargs)
    assert processors.get_prompt_ids({"messages": [USER_MESSAGE], **fields}) == expected.input_ids
    assert processors.get_prompt_ids({"prompt": "Hi", **fields}) == expected.input_ids


def test_row_template_kwargs_override_job_kwargs(chat_model):
    processors = Processors(chat_model, input={"chat": True, "chat_template_kwargs": {"enable_thinking": False}})
    assert get_prompt_text(processors, "Hi") == "[Hi]>(quick)"
    assert get_prompt_text(processors, {"prompt": "Hi", "chat_template_kwargs": {"enable_thinking": True}}) == "[Hi]>"


def test_tool_call_needs_no_content_and_null_keys_are_dropped(chat_model):
    messages = [USER_MESSAGE | {"tool_calls": None}, {"role": "assistant", "tool_calls": ["f"]}, USER_MESSAGE]
    assert get_prompt_text(Processors(chat_model), {"messages": messages}) == "[Hi][['f']][Hi]>"


def test_final_assistant_message_is_a_prefill():
    processors = Processors(SMOLLM2)
    messages = [
        {"role": "user", "content": "Capital of France, as JSON"},
        {"role": "assistant", "content": '{"capital": "'},
    ]
    expected = processors.tokenizer.apply_chat_template(messages, continue_final_message=True).input_ids
    assert processors.get_prompt_ids({"messages": messages}) == expected

    row = {"messages": messages, "chat_template_kwargs": {"add_generation_prompt": True}}
    expected = processors.tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
    assert processors.get_prompt_ids(row) == expected


@pytest.mark.parametrize("task", ["classify", "embed"])
def test_pooling_tasks_add_no_generation_prompt(task):
    model_config = {"name": SMOLLM2, "architecture": "LlamaForSequenceClassification"}
    processors = Processors(SMOLLM2, model=model_config, task=task)
    messages = [USER_MESSAGE, ASSISTANT_MESSAGE]
    token_ids = processors.get_prompt_ids({"messages": messages})
    assert token_ids == processors.tokenizer.apply_chat_template(messages).input_ids
    assert len(token_ids) == 34


@pytest.mark.parametrize(
    ("input_config", "row", "expected"),
    [
        ({"template": "S: {prompt}"}, {"prompt": "a", "input_ids": [5, 6]}, "S: a"),
        ({"template": "S: {prompt}"}, {"prompt": "a", "messages": [USER_MESSAGE]}, "S: a"),
        ({"template": "{prompt}"}, {"prompt": "a", "messages": [USER_MESSAGE]}, "a"),
        ({"template": "{messages}"}, {"input_ids": [5], "messages": [USER_MESSAGE]}, "[Hi]>"),
        ({"template": "S: {prompt}"}, {"prompt": None, "messages": [USER_MESSAGE]}, "[Hi]>"),
        ({"chat": True}, {"prompt": "a", "input_ids": [5, 6]}, "[a]>"),
        ({"template": "{documents}", "chat": True}, {"documents": "a"}, "[a]>"),
        ({}, {" Messages": json.dumps([USER_MESSAGE])}, "[Hi]>"),
        ({}, {"Input_IDs": [0, 0, 13, 14], "attention_mask": [0, 0, 1, 1]}, "ab"),
    ],
)
def test_prompt_source_selection(chat_model, caplog, input_config, row, expected):
    processors = Processors(chat_model, input=input_config)
    assert processors.get_prompt_ids(row) == command.encode_text(expected)
    assert "has both" not in caplog.text


@pytest.mark.parametrize(
    ("template", "expected_warning"), [(None, "has both messages and prompt"), ("{promt}", "none of input.template's")]
)
def test_ambiguous_prompt_source_is_reported_once(chat_model, caplog, template, expected_warning):
    processors = Processors(chat_model, input={"template": template})
    for _ in range(2):
        assert get_prompt_text(processors, {"prompt": "a", "messages": [USER_MESSAGE]}) == "[Hi]>"
    assert caplog.text.count(expected_warning) == 1


@pytest.mark.parametrize(
    ("row", "expected_error"),
    [
        ({"prompt": ["a", "b"]}, "list or an object in its field 'prompt'"),
        ({"messages": [{"role": "user"}]}, "no content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text is supported"),
        ({"messages": [USER_MESSAGE], "tools": "search"}, "tools that are not a list of objects"),
        ({"messages": [USER_MESSAGE], "chat_template_kwargs": {"tokenize": True}}, "a row cannot set"),
        ({"input_ids": [5, 6], "position_ids": [3, 4]}, "position_ids"),
        ({"prompt": "a", "Generation": {"temperature": 0.5}}, "no effect without generation.do_sample=true"),
    ],
)
def test_unsupported_row_is_an_error_row(chat_model, row, expected_error):
    assert expected_error in Processors(chat_model).process_row(row).error


@pytest.mark.parametrize(
    ("config_values", "row", "expected_message"),
    [
        ({"input": {"template": "{qestion}"}}, {"question": "a", "input_ids": [5]}, "input.template has no effect"),
        ({"input": {"chat": True}}, {"input_ids": [5]}, "input.chat=true has no effect"),
        ({"input": {"chat_template_kwargs": {"enable_thinking": False}}}, "a", "no row is a chat"),
        ({"input": {"chat_template_kwargs": {"reasoning_effort": "low"}}}, "a", "reasoning_effort has no effect"),
        ({"generation": {"temperature": 0.5}}, "a", "no effect without generation.do_sample=true"),
        ({"generation": {"decoder_start_token_id": 5}}, "a", "no effect on a model with no encoder"),
    ],
)
def test_setting_without_effect_is_refused(chat_model, config_values, row, expected_message):
    with pytest.raises(JobError, match=expected_message):
        processors = Processors(chat_model, **config_values)
        processors.process_row(row)
        processors.input_processor.check_unused_settings()


@pytest.mark.parametrize(
    ("row", "expected_logprob"),
    [
        ({"prompt": "I play basket", "continuation": "ball"}, -5.918),
        ({"prompt": "I play basket", "continuation": "ball daily"}, -14.608),
        ({"prompt": "The sky is ", "continuation": "green"}, -5.613),
        ({"Prompt": "The sky is", "Continuation": " blue"}, -3.711),
    ],
)
def test_score_covers_whole_continuation(scorer, row, expected_logprob):
    assert compute_logprob(DISTILGPT2, scorer.build_request(row)) == pytest.approx(expected_logprob, abs=1e-3)


def test_list_of_continuations_is_an_error_row(scorer):
    assert "input.choices" in scorer.process_row({"prompt": "The sky is", "continuation": [" blue", " green"]}).error


def test_score_of_chat_excludes_template_tokens():
    processors = Processors(SMOLLM2, task="score")
    tokenizer = processors.tokenizer
    request = processors.build_request({"messages": [USER_MESSAGE], "continuation": "Hello"})
    expected_context = tokenizer.apply_chat_template([USER_MESSAGE], add_generation_prompt=True).input_ids
    assert request.prompt_token_ids == expected_context
    assert request.pooling_params.target_token_ids == tokenizer.encode("Hello")

    messages = [USER_MESSAGE, ASSISTANT_MESSAGE]
    request = processors.build_request({"messages": messages})
    assert request.pooling_params.target_token_ids == tokenizer.apply_chat_template(messages).input_ids[1:]


def test_score_with_sentencepiece_adds_no_space_or_end_token(tmp_path):
    tokens = ["<unk>", "</s>", "<s>", "▁", "\n", "a", "b", "▁a", "▁b", "▁ab"]
    vocab = {token: token_id for token_id, token in enumerate(tokens)}
    merges = [("▁", "a"), ("▁", "b"), ("▁a", "b")]
    hf.LlamaTokenizer(vocab, merges, add_bos_token=True, add_eos_token=True).save_pretrained(tmp_path)
    processors = Processors(tiny_models.save_model("llama", tmp_path), task="score")
    for continuation, expected_token in [(" b", "▁b"), ("b", "b")]:
        request = processors.build_request({"prompt": "a", "continuation": continuation})
        assert request.prompt_token_ids == [vocab["<s>"], vocab["▁a"]]
        assert request.pooling_params.target_token_ids == [vocab[expected_token]]


@pytest.mark.parametrize("model_name", ["google-t5/t5-small", "facebook/bart-large-cnn"])
def test_score_of_encoder_decoder_targets_transformers_labels(model_name):
    processors = Processors(model_name, task="score")
    request = processors.build_request({"prompt": "Good morning.", "continuation": "Guten Morgen."})
    expected = processors.tokenizer("Good morning.", text_target="Guten Morgen.")
    assert request.encoder_token_ids == expected.input_ids
    assert request.pooling_params.target_token_ids == expected.labels
    assert request.prompt_token_ids == [processors.model.hf_config.decoder_start_token_id, *expected.labels[:-1]]
