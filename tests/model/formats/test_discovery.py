"""Selection of weight files and tensors in a model directory, compared with transformers' `from_pretrained`."""

import shutil
import subprocess
import sys

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from support.command import REPOSITORY_ROOT
from support.saved_checkpoints import (
    assert_tensors_match,
    assert_transformers_loads,
    build_model,
    compute_logits,
    open_reader,
    run_export,
    save_model,
    update_json,
    write_json,
)

from orchestrator.errors import JobError


def update_tensors(directory, compute_changes):
    """Add the result of `compute_changes(tensors)` to model.safetensors."""
    path = directory / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors | compute_changes(tensors), path, metadata={"format": "pt"})


@pytest.fixture
def llama_directory(tmp_path, checkpoint):
    return shutil.copytree(checkpoint("llama"), tmp_path / "llama")


@pytest.mark.parametrize("filename", ["other.safetensors", "other.safetensors.index.json"])
def test_transformers_weights_selects_file(tmp_path, filename):
    directory = save_model(build_model("llama"), tmp_path / "model")
    selected_model = build_model("llama", seed=1)
    save_file(selected_model.state_dict(), directory / "other.safetensors", metadata={"format": "pt"})
    weight_map = dict.fromkeys(selected_model.state_dict(), "other.safetensors")
    write_json(directory / "other.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})
    update_json(directory / "config.json", {"transformers_weights": filename})
    assert_transformers_loads(directory, selected_model)
    assert_tensors_match(open_reader(directory), selected_model)
    assert_transformers_loads(run_export(directory, tmp_path / "export"), selected_model)


@pytest.mark.parametrize(
    ("filename", "message"),
    [
        ("missing.safetensors", "lacks missing.safetensors"),
        ("pytorch_model.bin", "transformers_weights .* must name a safetensors file"),
        ("../model.safetensors", "transformers_weights .* must be a relative path inside"),
    ],
)
def test_invalid_transformers_weights_is_rejected(llama_directory, filename, message):
    update_json(llama_directory / "config.json", {"transformers_weights": filename})
    with pytest.raises(JobError, match=message):
        open_reader(llama_directory)


def test_variants_and_lower_precedence_files_are_ignored(tmp_path):
    other_model = build_model("llama", seed=1)
    model = build_model("llama")
    save_model(model, tmp_path)
    save_file(other_model.state_dict(), tmp_path / "model.fp16.safetensors")
    torch.save(other_model.state_dict(), tmp_path / "pytorch_model.bin")
    weight_map = dict.fromkeys(other_model.state_dict(), "model.fp16.safetensors")
    write_json(tmp_path / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})
    assert_transformers_loads(tmp_path, model)
    assert_tensors_match(open_reader(tmp_path), model)


@pytest.mark.parametrize(
    ("filename", "content", "message"),
    [
        ("model.fp16.safetensors", {}, r"lacks model.safetensors.*\(model.fp16.safetensors\).*transformers_weights"),
        ("model.safetensors", [], "model.safetensors is truncated or is not a safetensors file"),
        ("model.safetensors.index.json", {"metadata": {}}, "index.json has no weight_map"),
        ("model.safetensors.index.json", [], "index.json is corrupt"),
        ("model.safetensors.index.json", {"weight_map": {"a": "../b.safetensors"}}, "must be a relative path inside"),
        ("shard-00001-model-00001-of-00001.safetensors", {}, r"torch.distributed checkpoint \(shard-00001"),
    ],
)
def test_unsupported_weight_file_is_rejected(llama_directory, filename, content, message):
    (llama_directory / "model.safetensors").unlink()
    write_json(llama_directory / filename, content)
    with pytest.raises(JobError, match=message):
        open_reader(llama_directory)


def test_unexpected_tensors_are_ignored_and_distinct_head_is_untied(llama_directory):
    update_tensors(
        llama_directory,
        lambda tensors: {
            "lm_head.weight": tensors["model.embed_tokens.weight"] + 1,
            "model.layers.0.self_attn.q_proj.bias": torch.ones(108),
            "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6),
        },
    )
    reference_model = hf.AutoModelForCausalLM.from_pretrained(llama_directory)
    reader = open_reader(llama_directory)
    assert reader.tensors.keys() == reference_model.state_dict().keys()
    assert_tensors_match(reader, reference_model)


@pytest.mark.parametrize(("model_name", "prefix"), [("t5", ""), ("bart", "model.")])
def test_distinct_encoder_embedding_is_rejected(tmp_path, checkpoint, model_name, prefix):
    directory = shutil.copytree(checkpoint(model_name), tmp_path / "model")
    shared_name = f"{prefix}shared.weight"
    copy_name = f"{prefix}encoder.embed_tokens.weight"
    update_tensors(directory, lambda tensors: {copy_name: tensors[shared_name].clone()})
    tied_model = hf.AutoModelForSeq2SeqLM.from_pretrained(directory)
    tied_logits = compute_logits(tied_model)
    assert_tensors_match(open_reader(directory), tied_model)

    update_tensors(directory, lambda tensors: {copy_name: tensors[shared_name].flip(0)})
    assert not torch.allclose(compute_logits(hf.AutoModelForSeq2SeqLM.from_pretrained(directory)), tied_logits)
    with pytest.raises(JobError, match=f"{shared_name} and {copy_name} .* differ.*engine=transformers"):
        open_reader(directory)


def test_conflicting_prefixed_and_unprefixed_tensors_are_rejected(llama_directory):
    update_tensors(llama_directory, lambda tensors: {"norm.weight": tensors["model.norm.weight"] + 1})
    with pytest.raises(JobError, match=r"model.norm.weight and norm.weight in model.safetensors differ"):
        open_reader(llama_directory)


def test_discovery_does_not_import_torch_and_reader_does_not_import_numba(checkpoint):
    script = """
import sys
import orchestrator.job.run
from orchestrator.model.formats.discovery import CheckpointLocator
from orchestrator.model.loader.repository import ModelFiles

tensors = CheckpointLocator(ModelFiles(sys.argv[1], None, False), None).checkpoint_files.read_tensors(None)
assert "torch" not in sys.modules

from orchestrator.model.loader.tensor_reader import TensorReader

assert TensorReader(tensors).read_tensor("transformer.wte.weight").ndim == 2
assert "numba" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, checkpoint("gpt2")], cwd=REPOSITORY_ROOT, check=True)
