"""LoRA adapters saved by peft, compared with peft's unmerged model."""

import dataclasses
import shutil

import peft
import pytest
import torch
import transformers as hf
from support.saved_checkpoints import (
    assert_generation_matches,
    assert_transformers_loads,
    build_job_config,
    build_model,
    get_job_identity,
    open_reader,
    run_export,
    update_json,
)

from orchestrator.errors import JobError
from orchestrator.job.session import Session
from orchestrator.model.formats.lora_config import IGNORED_KEYS, LoraAdapterConfig, parse_lora_config

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TIED = {"tie_word_embeddings": True}
PATTERNS = {
    "rank_pattern": {"v_proj": 2, r"layers\.1\..*up_proj": 7},
    "alpha_pattern": {"^model.layers.0.mlp.up_proj": 20},
}


def save_adapter(base_model, directory, use_safetensors=True, **lora_options):
    """Save `base_model` in `directory` and a random adapter in its "adapter" subdirectory. Returns peft's reload."""
    base_model.save_pretrained(directory)
    torch.manual_seed(0)
    lora_config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | lora_options)
    peft_model = peft.get_peft_model(base_model.float(), lora_config)
    for parameter in peft_model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    peft_model.save_pretrained(directory / "adapter", safe_serialization=use_safetensors)
    reloaded_base_model = type(base_model).from_pretrained(directory, dtype=torch.float32)
    return peft.PeftModel.from_pretrained(reloaded_base_model, directory / "adapter")


def assert_export_matches_peft(directory, peft_model, **settings):
    export_directory = run_export(directory, directory / "export", model__adapter=directory / "adapter", **settings)
    assert_transformers_loads(export_directory, peft_model.get_base_model(), atol=1e-4)


@pytest.mark.parametrize(
    ("model_type", "config_overrides", "lora_options"),
    [
        ("llama", {}, {"target_modules": "all-linear", "use_rslora": True, **PATTERNS}),
        ("llama", {}, {"target_modules": r".*\.[qk]_proj", "exclude_modules": r".*1.*", "init_lora_weights": "mica"}),
        ("llama", {}, {"layers_to_transform": [0, 2], "layers_pattern": "layers", "init_lora_weights": "nora"}),
        ("llama", TIED, {"target_modules": ["embed_tokens", "q_proj"]}),
        ("llama", TIED, {"target_modules": ["lm_head"]}),
        ("llama", TIED, {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "norm"]}),
        ("llama", TIED, {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"], "use_safetensors": False}),
        ("llama", TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        (
            "llama",
            TIED,
            {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        ),
        ("gpt2", {}, {"target_modules": ["c_attn", "c_proj", "wpe", "lm_head"], "bias": "all"}),
        ("bloom", {}, {"target_modules": ["query_key_value", "dense"], "bias": "lora_only"}),
        ("gpt_neox", {}, {"target_modules": ["query_key_value", "embed_out", "lm_head"]}),
        ("falcon", {}, {"target_modules": "all-linear"}),  # not a native architecture
    ],
)
def test_merged_export_matches_peft_logits(tmp_path, model_type, config_overrides, lora_options):
    base_model = build_model(model_type, torch.bfloat16, **config_overrides)
    assert_export_matches_peft(tmp_path, save_adapter(base_model, tmp_path, **lora_options))


@pytest.mark.parametrize(
    ("model_type", "target_modules", "overrides"),
    [
        ("llama", ["embed_tokens", "q_proj", "k_proj", "down_proj"], ["strategy=tensor", "world=3"]),
        ("gpt2", ["c_attn", "c_proj"], ["strategy=pipeline", "world=2"]),
    ],
)
def test_parallel_generation_matches_peft(tmp_path, model_type, target_modules, overrides):
    peft_model = save_adapter(build_model(model_type, torch.bfloat16, **TIED), tmp_path, target_modules=target_modules)
    assert_generation_matches(peft_model, tmp_path, f"model.adapter={tmp_path / 'adapter'}", *overrides)


def test_encoder_decoder_adapter_matches_peft(tmp_path, checkpoint):
    base_model = hf.T5ForConditionalGeneration.from_pretrained(checkpoint("t5"))
    assert_export_matches_peft(tmp_path, save_adapter(base_model, tmp_path, target_modules=["q", "wo", "lm_head"]))


def test_encoder_decoder_embedding_adapter_is_rejected(tmp_path, checkpoint):
    base_model = hf.T5ForConditionalGeneration.from_pretrained(checkpoint("t5"))
    save_adapter(base_model, tmp_path, target_modules=["embed_tokens"])
    with pytest.raises(JobError, match="the encoder and the decoder share one embedding"):
        open_reader(tmp_path, model__adapter=tmp_path / "adapter")


def test_classifier_head_is_loaded_from_adapter(tmp_path):
    causal_model = build_model("llama", **TIED)
    classifier = hf.LlamaForSequenceClassification(causal_model.config)
    classifier.model = causal_model.model
    peft_model = save_adapter(classifier, tmp_path, task_type="SEQ_CLS")
    build_model("llama", **TIED).save_pretrained(tmp_path)
    assert_export_matches_peft(tmp_path, peft_model, model__architecture="LlamaForSequenceClassification")
    with pytest.raises(JobError, match=r"has no score.weight.*model.architecture"):
        open_reader(tmp_path, model__adapter=tmp_path / "adapter")


@pytest.fixture(scope="module")
def adapted_llama(tmp_path_factory):
    """A directory with a Llama model, and an adapter of q_proj and v_proj in its "adapter" subdirectory."""
    directory = tmp_path_factory.mktemp("adapted_llama")
    save_adapter(build_model("llama"), directory)
    return directory


@pytest.mark.parametrize(
    ("config_changes", "message"),
    [
        ({"use_dora": True}, "sets use_dora=True"),
        ({"init_lora_weights": "pissa"}, "sets init_lora_weights=pissa"),
        ({"peft_type": "IA3"}, "sets peft_type=IA3"),
        ({"kasa_config": {}}, "sets kasa_config"),
        ({"unknown_option": [1]}, "sets unknown_option"),
        ({"r": 5}, "lacks the two factors of rank 5"),
        ({"lora_alpha": None}, "lora_alpha in the adapter_config.json .* is invalid"),
        ({"rank_pattern": {"(": 2}}, "rank_pattern in the adapter_config.json .* is invalid"),
        ({"target_modules": ["q_proj"]}, "v_proj, which target_modules in adapter_config.json excludes"),
        ({"exclude_modules": ["q_proj"]}, "q_proj, which exclude_modules in adapter_config.json excludes"),
        ({"layers_to_transform": 0}, r"layers\.1\..*, which layers_to_transform in adapter_config.json excludes"),
    ],
)
def test_unsupported_adapter_config_is_rejected(tmp_path, adapted_llama, config_changes, message):
    adapter_directory = shutil.copytree(adapted_llama / "adapter", tmp_path / "adapter")
    update_json(adapter_directory / "adapter_config.json", config_changes)
    with pytest.raises(JobError, match=message):
        open_reader(adapted_llama, model__adapter=adapter_directory)


def test_every_peft_config_key_is_implemented_ignored_or_rejected():
    rejected_keys = {
        "alora_invocation_tokens",
        "arrow_config",
        "kasa_config",
        "layer_replication",
        "lora_bias",
        "megatron_config",
        "monteclora_config",
        "target_parameters",
        "trainable_token_indices",
        "use_bdlora",
        "use_dora",
        "use_qalora",
        "velora_config",
    }
    peft_keys = {field.name for field in dataclasses.fields(peft.LoraConfig)}
    assert peft_keys - IGNORED_KEYS - set(LoraAdapterConfig.model_fields) == rejected_keys
    for key in rejected_keys:
        with pytest.raises(JobError, match=f"sets {key}=True"):
            parse_lora_config("adapter", {"peft_type": "LORA", key: True})


def test_adapter_config_is_part_of_job_identity(tmp_path, adapted_llama):
    adapter_directory = shutil.copytree(adapted_llama / "adapter", tmp_path / "adapter")
    base_identity = get_job_identity(adapted_llama)
    adapter_identity = get_job_identity(adapted_llama, model__adapter=adapter_directory)
    assert adapter_identity != base_identity
    update_json(adapter_directory / "adapter_config.json", {"lora_alpha": 7})
    assert get_job_identity(adapted_llama, model__adapter=adapter_directory) != adapter_identity
    assert get_job_identity(adapted_llama) == base_identity


def test_adapter_of_another_model_is_rejected(adapted_llama, checkpoint):
    adapter_directory = adapted_llama / "adapter"
    with pytest.raises(JobError, match=r"match the model: its model.layers.0.self_attn.q_proj has shape \[48, 48\]"):
        open_reader(checkpoint("llama"), model__adapter=adapter_directory)
    with pytest.raises(JobError, match=r"match the model: the model has no model.layers.0"):
        open_reader(checkpoint("gpt2"), model__adapter=adapter_directory)


def test_adapter_in_model_directory_requires_explicit_setting(tmp_path, adapted_llama):
    directory = shutil.copytree(adapted_llama, tmp_path / "model")
    shutil.copytree(directory / "adapter", directory, dirs_exist_ok=True)
    with pytest.raises(JobError, match=r"contains an adapter \(adapter_config.json\).*model.adapter="):
        open_reader(directory)
    reference_model = hf.AutoModelForCausalLM.from_pretrained(directory)  # applies the adapter
    assert_transformers_loads(
        run_export(directory, tmp_path / "export", model__adapter=directory), reference_model, 1e-4
    )


def test_transformers_engine_rejects_adapter(adapted_llama):
    with pytest.raises(JobError, match=r"does not read model.adapter"):
        Session(build_job_config(adapted_llama, model__adapter=adapted_llama / "adapter", engine="transformers"))
