"""Real checkpoints and their tokenizers compared with transformers, each under a different parallel strategy."""

import pytest
import transformers as hf
from support import tiny_models

from orchestrator import Orchestrator

MAX_NEW_TOKENS = 12
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(autouse=True)
def clear_reference_model_cache():
    yield
    tiny_models.load_reference_model.cache_clear()


def load_orchestrator(model_name, *overrides):
    return Orchestrator([f"model.name={model_name}", f"generation.max_new_tokens={MAX_NEW_TOKENS}", *overrides])


def assert_result_matches_reference(model_name, tokenizer, result, prompt_ids):
    (expected_ids,) = tiny_models.generate_reference(model_name, prompt_ids, max_new_tokens=MAX_NEW_TOKENS)
    assert result["prompt_tokens"] == len(prompt_ids)
    assert result["token_ids"] == expected_ids
    assert result["output"] == tokenizer.decode(expected_ids, skip_special_tokens=True)
    assert result["finish_reason"] == ("stop" if expected_ids[-1] == tokenizer.eos_token_id else "length")


@pytest.mark.parametrize(
    ("model_name", "overrides"),
    [
        ("google-t5/t5-small", ["strategy=sequential", "world=3"]),
        ("google/flan-t5-small", ["strategy=tensor", "world=4"]),
    ],
)
def test_t5_generation_matches_reference(model_name, overrides):
    prompts = [
        "translate English to German: Good morning.",
        "translate English to French: The old café near the station closes at 7 o'clock on Sundays.",
        "Is the sky blue?",
    ]
    tokenizer = hf.AutoTokenizer.from_pretrained(model_name)
    with load_orchestrator(model_name, *overrides) as orchestrator:
        results = orchestrator.run(prompts)
    for result, prompt in zip(results, prompts, strict=True):
        assert_result_matches_reference(model_name, tokenizer, result, tokenizer(prompt).input_ids)


def test_smollm2_chat_from_prompt_and_messages_matches_reference():
    prompt = "What is the capital of France?"
    conversation = [
        {"role": "system", "content": "Answer in one word."},
        {"role": "user", "content": "Name a colour."},
        {"role": "assistant", "content": "Red."},
        {"role": "user", "content": "Another?"},
    ]
    tokenizer = hf.AutoTokenizer.from_pretrained(SMOLLM2)
    with load_orchestrator(SMOLLM2, "strategy=tensor", "world=4", "input.chat=true") as orchestrator:
        results = orchestrator.run([prompt, {"messages": conversation}])
    for result, messages in zip(results, ([{"role": "user", "content": prompt}], conversation), strict=True):
        prompt_ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
        assert_result_matches_reference(SMOLLM2, tokenizer, result, prompt_ids)


def test_gpt2_generation_and_stop_strings_match_reference():
    model_name = "openai-community/gpt2"
    counting_prompt = "1, 2, 3, 4,"  # its continuation is " 5, 6, 7, 8, ..."
    prompts = ["The best way to learn a language is", "Héllo 🙂\n\n", counting_prompt]
    stop_cases = [  # (stop strings, expected output)
        (["7"], " 5, 6, "),  # inside a token
        ([", 7, 8"], " 5, 6"),  # across tokens
        (["4, 5"], ""),  # starts in the prompt
        (["2, 3", "9", " 8"], " 5, 6, 7,"),  # a match entirely inside the prompt is ignored
    ]
    stop_rows = [{"prompt": counting_prompt, "generation": {"stop_strings": strings}} for strings, _ in stop_cases]
    tokenizer = hf.AutoTokenizer.from_pretrained(model_name)
    with load_orchestrator(model_name, "strategy=pipeline", "world=3") as orchestrator:
        results = orchestrator.run(prompts)
        stop_results = orchestrator.run(stop_rows)
    for result, prompt in zip(results, prompts, strict=True):
        assert_result_matches_reference(model_name, tokenizer, result, tokenizer(prompt).input_ids)

    prompt_ids = tokenizer(counting_prompt).input_ids
    for result, (stop_strings, expected_output) in zip(stop_results, stop_cases, strict=True):
        expected_sequences = tiny_models.generate_reference(
            model_name, prompt_ids, max_new_tokens=MAX_NEW_TOKENS, stop_strings=stop_strings, tokenizer=tokenizer
        )
        assert tiny_models.get_output_sequences(result) == expected_sequences
        assert result["output"] == expected_output
        assert result["finish_reason"] == "stop"


@pytest.mark.parametrize(("side", "expected_content"), [("right", "one two three"), ("left", " eight nine ten")])
def test_chat_truncation_shortens_message_and_keeps_template(side, expected_content):
    tokenizer = hf.AutoTokenizer.from_pretrained(SMOLLM2)
    expected_messages = [{"role": "user", "content": expected_content}]
    expected_ids = tokenizer.apply_chat_template(expected_messages, add_generation_prompt=True).input_ids
    overrides = [f"input.truncate={side}", f"planner.max_length={len(expected_ids) + 4}", "generation.max_new_tokens=4"]
    with Orchestrator([f"model.name={SMOLLM2}", "input.chat=true", *overrides]) as orchestrator:
        (result,) = orchestrator.run(["one two three four five six seven eight nine ten"])
    assert result["prompt_tokens"] == len(expected_ids)
    assert [result["token_ids"]] == tiny_models.generate_reference(SMOLLM2, expected_ids, max_new_tokens=4)
