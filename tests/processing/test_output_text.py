"""The edges of the output text, and tokenizers that have no tokenizer.json."""

import io
import json
import shutil

import pytest
import sentencepiece
import transformers as hf
from huggingface_hub import hf_hub_download
from support import tiny_models
from support.processing import Processors

USER_MESSAGE = {"role": "user", "content": "a"}
TOKENS = ["<unk>", "</s>", "<s>", "▁", "a", "b", "▁a", "▁b", "<0xC3>", "<0xA9>"]


@pytest.fixture(scope="module")
def llama_processors(tmp_path_factory):
    directory = tmp_path_factory.mktemp("llama")
    vocab = {token: token_id for token_id, token in enumerate(TOKENS)}
    tokenizer = hf.LlamaTokenizer(vocab, merges=[("▁", "a"), ("▁", "b")])
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    tokenizer.save_pretrained(directory)
    return Processors(tiny_models.save_model("llama", directory))


def to_token_ids(tokens):
    return [TOKENS.index(token) for token in tokens.split()]


@pytest.mark.parametrize(
    ("row", "output_tokens", "expected"),
    [
        ("a", "▁b ▁b", " b b"),
        ("a", "b ▁b", "b b"),
        ({"input_ids": to_token_ids("▁a </s> </s> </s> </s> </s>")}, "▁b", " b"),
        ({"input_ids": to_token_ids("<s>")}, "▁b", "b"),
        ({"input_ids": to_token_ids("▁a <0xC3> <0xA9> <0xC3> <0xA9> <0xC3>")}, "<0xA9> ▁b", "ééé b"),
        ({"messages": [USER_MESSAGE]}, "▁b ▁b", "b b"),
        ({"messages": [USER_MESSAGE, {"role": "assistant", "content": "a"}]}, "▁b", " b"),
        ({"prompt": "a", "generation": {"stop_strings": " a"}}, "▁b ▁a", " b"),
        ({"prompt": "a", "generation": {"stop_strings": "a b"}}, "▁b", ""),
        ({"prompt": "a", "generation": {"stop_strings": "é"}}, "▁b <0xC3> <0xA9>", " b"),
        ({"prompt": "a", "generation": {"stop_strings": "ba"}}, "▁b <s> a", " ba"),
        ({"messages": [USER_MESSAGE], "generation": {"stop_strings": " b"}}, "▁b", ""),
        ({"messages": [USER_MESSAGE], "generation": {"stop_strings": "b"}}, "▁b", ""),
    ],
)
def test_leading_space_and_stop_strings(llama_processors, row, output_tokens, expected):
    assert llama_processors.build_record(row, to_token_ids(output_tokens))["output"] == expected


@pytest.mark.parametrize(
    ("stop_string", "expected"), [("?<|im_end|>", "Can I help you today"), ("<|im_end|>", "Can I help you today?")]
)
def test_stop_string_with_special_token_is_removed(smollm2_processors, stop_string, expected):
    row = {"messages": [USER_MESSAGE], "generation": {"eos_token_id": 0, "stop_strings": stop_string}}
    output_ids = smollm2_processors.tokenizer.encode("Can I help you today?<|im_end|>")
    assert smollm2_processors.build_record(row, output_ids)["output"] == expected


@pytest.fixture(scope="module")
def smollm2_processors():
    return Processors("HuggingFaceTB/SmolLM2-135M-Instruct")


def save_t5_config(directory, vocab_size):
    hf.T5Config(vocab_size=vocab_size, decoder_start_token_id=0).save_pretrained(directory)


def test_sentencepiece_only_tokenizer(tmp_path):
    save_t5_config(tmp_path, vocab_size=32128)
    shutil.copy(hf_hub_download("google/flan-t5-small", "spiece.model"), tmp_path)
    assert Processors(tmp_path).get_prompt_ids("Hi") == [2018, 1]


def test_tokenizer_without_vocabulary_file(tmp_path):
    save_t5_config(tmp_path, vocab_size=512)
    hf.ByT5Tokenizer().save_pretrained(tmp_path)
    processors = Processors(tmp_path, input={"truncate": "right"}, planner={"max_length": 8})
    assert processors.get_prompt_ids({"prompt": "Hi", "generation": {"max_new_tokens": 4}}) == [75, 108, 1]
    row = {"prompt": "Hi there", "generation": {"max_new_tokens": 4, "stop_strings": "!"}}
    assert processors.get_prompt_ids(row) == [75, 108, 35, 1]
    padding_token_id = 500
    assert processors.build_record(row, [75, padding_token_id, 108, 36])["output"] == "Hi"


def test_marian_target_uses_target_vocabulary(tmp_path):
    vocab = {"</s>": 0, "<unk>": 1, "<pad>": 2}
    for filename, text in [("source.spm", "good morning"), ("target.spm", "guten Morgen")]:
        model_bytes = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([text]), model_writer=model_bytes, model_type="word", vocab_size=5, minloglevel=2
        )
        (tmp_path / filename).write_bytes(model_bytes.getvalue())
        vocab |= {f"▁{word}": len(vocab) + index for index, word in enumerate(text.split())}
    (tmp_path / "vocab.json").write_text(json.dumps(vocab))
    hf.MarianConfig(vocab_size=len(vocab), pad_token_id=2, decoder_start_token_id=2).save_pretrained(tmp_path)

    request = Processors(tmp_path, task="score").build_request(
        {"prompt": "good morning", "continuation": "guten Morgen"}
    )

    assert request.encoder_token_ids == [3, 4, 0]
    assert request.pooling_params.target_token_ids == [5, 6, 0]
