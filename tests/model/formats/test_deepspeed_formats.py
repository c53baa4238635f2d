"""The three formats of DeepSpeed's checkpoint JSON: BLOOM, ds_model and Megatron."""

import argparse
import json
import os
import shutil

import numpy as np
import pytest
import torch
from support.saved_checkpoints import (
    HEAD_DIM,
    NUM_HEADS,
    assert_generation_matches,
    assert_tensors_match,
    assert_transformers_loads,
    build_job_config,
    build_model,
    get_job_identity,
    import_deepspeed,
    open_reader,
    run_export,
    save_with_deepspeed,
    update_json,
    write_json,
)

from orchestrator.errors import JobError
from orchestrator.job.session import Session

MEGATRON_NAME_BY_GPT2_NAME = {
    "transformer.wte": "word_embeddings",
    "transformer.wpe": "position_embeddings",
    "transformer.h.": "transformer.layers.",
    "ln_1": "input_layernorm",
    "ln_2": "post_attention_layernorm",
    "ln_f": "final_layernorm",
    "attn.c_attn": "attention.query_key_value",
    "attn.c_proj": "attention.dense",
    "mlp.c_fc": "mlp.dense_h_to_4h",
    "mlp.c_proj": "mlp.dense_4h_to_h",
}
# Permutations of GPT-2's [projection, head, feature, in_features].
QKV_PERMUTATION_BY_VERSION = {0: (0, 1, 2, 3), 1.0: (1, 2, 0, 3), 2.0: (1, 0, 2, 3)}


def save_bloom_format(model, directory):
    """Save unsharded tensors in two files, without the base prefix, as BLOOM's are. Returns the JSON's path."""
    state_dict = model.base_model.state_dict()
    second_layer = {name: tensor for name, tensor in state_dict.items() if name.startswith("h.1")}
    torch.save({name: tensor for name, tensor in state_dict.items() if name not in second_layer}, directory / "0.bin")
    torch.save(second_layer, directory / "1.bin")
    model.config.save_pretrained(directory)
    content = {"type": "BLOOM", "checkpoints": ["0.bin", "1.bin"], "version": 1.0}
    return write_json(directory / "checkpoints.json", content)


def save_megatron_format(model, directory, version, rank_count, use_zip_format=True, **file_fields):
    """Convert GPT-2 to Megatron's names and layout, and shard it with DeepSpeed. Returns the JSON's path."""
    import_deepspeed()
    from deepspeed.runtime.state_dict_factory import SDLoaderFactory

    state_dict = {}
    for name, tensor in model.transformer.state_dict(prefix="transformer.").items():
        if ".c_" in name and tensor.ndim == 2:
            tensor = tensor.T
        if "c_attn" in name:
            permutation = QKV_PERMUTATION_BY_VERSION[version]
            tensor = tensor.reshape(3, NUM_HEADS, HEAD_DIM, -1).permute(permutation).reshape(tensor.shape)
        if "wte" in name:
            tensor = torch.cat([tensor, torch.ones(-len(tensor) % 12, tensor.shape[1])])
        for gpt2_name, megatron_name in MEGATRON_NAME_BY_GPT2_NAME.items():
            name = name.replace(gpt2_name, megatron_name)
        state_dict[name] = tensor.contiguous()
    torch.save({"module": state_dict}, directory / "unsharded.pt")
    loader = SDLoaderFactory.get_sd_loader([str(directory / "unsharded.pt")], None, version=version)
    training_state = {"args": argparse.Namespace(lr=0.1), "rng": np.random.get_state(), "mp_world_size": rank_count}
    filenames = [f"mp_rank_{rank:02}_model_states.pt" for rank in range(rank_count)]
    for rank, filename in enumerate(filenames):
        _, rank_state, _ = loader.load(rank_count, rank)
        file_content = rank_state | training_state | file_fields
        torch.save(file_content, directory / filename, _use_new_zipfile_serialization=use_zip_format)
    model.config.save_pretrained(directory)
    content = {"type": "Megatron", "checkpoints": filenames, "version": version}
    return write_json(directory / "checkpoints.json", content)


def save_int8_format(model, directory, rank_count):
    """Save `model` in DeepSpeed's int8, and return it with the dequantized weights.

    DeepSpeed quantizes while loading but cannot reshard then, so its source has `rank_count` shards too.
    """
    if rank_count > 1:
        source_path = save_with_deepspeed(model, directory / "float16", rank_count) / "ds_inference_config.json"
    else:
        source_path = save_bloom_format(model, directory)
    source_config = {"base_dir": str(source_path.parent)} | json.loads(source_path.read_text())
    save_with_deepspeed(model, directory, rank_count, torch.int8, source_config=source_config)
    from deepspeed.module_inject import GroupQuantizer

    for name, weight in model.float().transformer.h.named_parameters():
        if weight.ndim == 2:
            is_row_parallel = name.endswith(("dense.weight", "4h_to_h.weight"))
            for shard in weight.chunk(rank_count if is_row_parallel else 1, dim=1):
                qweight = GroupQuantizer().quantize(shard.half())
                shard.copy_(qweight * qweight.scale.view(-1)[: len(shard), None])
    return model


@pytest.mark.parametrize(
    ("format_name", "two_rank_strategy"),
    [("BLOOM", "pipeline"), ("float16", "tensor"), ("int8", "pipeline"), ("Megatron", "tensor")],
)
def test_format_runs_at_any_world_size_and_exports(tmp_path, format_name, two_rank_strategy):
    model = build_model("gpt2" if format_name == "Megatron" else "bloom", torch.float16)
    json_path = None
    if format_name == "BLOOM":
        json_path = save_bloom_format(model, tmp_path)
    elif format_name == "Megatron":
        json_path = save_megatron_format(model, tmp_path, version=1.0, rank_count=2)
    elif format_name == "float16":
        save_with_deepspeed(model, tmp_path, rank_count=2)
    else:
        model = save_int8_format(model, tmp_path, rank_count=2)
    checkpoint_overrides = [f"model.checkpoint={json_path}"] if json_path else []
    for overrides in (["world=1"], [f"strategy={two_rank_strategy}", "world=2"], ["strategy=tensor", "world=3"]):
        assert_generation_matches(model, tmp_path, *checkpoint_overrides, *overrides)
    assert_transformers_loads(run_export(tmp_path, tmp_path / "export", model__checkpoint=json_path), model)


@pytest.mark.parametrize(("rank_count", "use_zip_format"), [(1, True), (3, True), (2, False)])
@pytest.mark.parametrize("version", [0, 1.0, 2.0])
def test_megatron_version_selects_qkv_layout(tmp_path, version, rank_count, use_zip_format):
    model = build_model("gpt2")
    json_path = save_megatron_format(model, tmp_path, version, rank_count, use_zip_format)
    assert_tensors_match(open_reader(tmp_path, model__checkpoint=json_path), model)


def test_megatron_json_version_must_agree_with_file_version(tmp_path):
    model = build_model("gpt2")
    json_path = save_megatron_format(model, tmp_path, version=2.0, rank_count=2, checkpoint_version=2.0)
    for json_version in (None, 2.0, 3.0):  # 3.0 has the layout of 2.0
        update_json(json_path, {"version": json_version})
        assert_tensors_match(open_reader(tmp_path, model__checkpoint=json_path), model)
    update_json(json_path, {"version": 1.0})
    with pytest.raises(
        JobError, match=r'JSON has "version": 1\.0, but .*00_model_states.pt has checkpoint_version 2\.0'
    ):
        open_reader(tmp_path, model__checkpoint=json_path)


@pytest.mark.parametrize(
    ("model_type", "kernel_inject", "rank_count"),
    [
        *((model_type, True, 3) for model_type in ("bloom", "gpt2", "opt", "gpt_neox")),
        *((model_type, False, 2) for model_type in ("bloom", "gpt_neox", "llama")),
    ],
)
def test_ds_model_loads_after_directory_is_moved(tmp_path, model_type, kernel_inject, rank_count):
    model = build_model(model_type, torch.float16)
    save_with_deepspeed(model, tmp_path / "saved", rank_count, kernel_inject=kernel_inject)
    directory = (tmp_path / "saved").rename(tmp_path / "moved")
    assert_tensors_match(open_reader(directory), model)
    assert_transformers_loads(run_export(directory, tmp_path / "export"), model)


@pytest.mark.parametrize("rank_count", [1, 2])
def test_int8_weights_are_dequantized(tmp_path, rank_count):
    dequantized_model = save_int8_format(build_model("bloom", torch.float16), tmp_path, rank_count)
    reader = open_reader(tmp_path)
    assert_tensors_match(reader, dequantized_model)
    # Within one quantization step of the original, independently of how `save_int8_format` interprets the scales.
    assert_tensors_match(reader, build_model("bloom", torch.float16), atol=0.01)


def test_invalid_shard_is_named_in_error(tmp_path):
    model = build_model("bloom", torch.float16)
    valid_directory = save_with_deepspeed(model, tmp_path / "valid", rank_count=2)
    three_rank_directory = save_with_deepspeed(model, tmp_path / "three_ranks", rank_count=3)
    model.transformer.h[1].input_layernorm.weight += 1
    model.transformer.h[1].post_attention_layernorm.weight += 1
    other_directory = save_with_deepspeed(model, tmp_path / "other_model", rank_count=2)
    name = next(path.name for path in valid_directory.glob("tp_01*") if "transformer.h.1.norm_w" in torch.load(path))
    corruption_by_message = {
        f"lacks {name}": lambda path: path.unlink(),
        f"{name} is truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
        f"different checkpoints: .* and {name}": lambda path: shutil.copy(three_rank_directory / name, path),
        f"different checkpoints: .*input_layernorm.* and {name}": lambda path: shutil.copy(
            other_directory / name, path
        ),
        f"is missing from .*{name}": lambda path: torch.save({}, path),
    }
    for index, (message, corrupt_file) in enumerate(corruption_by_message.items()):
        corrupt_directory = shutil.copytree(valid_directory, tmp_path / str(index))
        corrupt_file(corrupt_directory / name)
        with pytest.raises(JobError, match=message):
            open_reader(corrupt_directory)


@pytest.mark.parametrize(
    ("json_changes", "message"),
    [
        ({"type": "zero"}, "type: Input should be 'bloom', 'ds_model' or 'megatron'"),
        ({"version": 1.5}, "version 1.5 is not supported"),
        ({"quantized": True}, "quantized: Extra inputs"),
        ({"checkpoints": ["mp_rank_00_model_states.pt"]}, "is one of 2 shards, but 1 are listed"),
        ({"checkpoints": ["mp_rank_00_model_states.pt"] * 2}, "lists mp_rank_00_model_states.pt twice"),
        ({"checkpoints": ["mp_rank_00_model_states.pt", "missing.pt"]}, "are missing: .*/missing.pt"),
        ({"type": "BLOOM"}, "contains objects other than tensors"),
    ],
)
def test_invalid_json_is_rejected(tmp_path, json_changes, message):
    json_path = save_megatron_format(build_model("gpt2"), tmp_path, version=2.0, rank_count=2)
    update_json(json_path, json_changes)
    with pytest.raises(JobError, match=message):
        open_reader(tmp_path, model__checkpoint=json_path)


def test_job_identity_depends_on_file_content_and_version(tmp_path):
    json_path = save_megatron_format(build_model("gpt2"), tmp_path, version=2.0, rank_count=2)
    original_identity = get_job_identity(tmp_path, model__checkpoint=json_path)
    update_json(json_path, {"base_dir": str(tmp_path)})
    assert get_job_identity(tmp_path, model__checkpoint=json_path) == original_identity
    update_json(json_path, {"version": 1.0})
    relabeled_identity = get_job_identity(tmp_path, model__checkpoint=json_path)
    assert relabeled_identity != original_identity
    save_megatron_format(build_model("gpt2"), tmp_path, version=1.0, rank_count=2)
    assert get_job_identity(tmp_path, model__checkpoint=json_path) != relabeled_identity


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"engine": "transformers"}, "engine=transformers .* does not read model.checkpoint; .*mode=export"),
        ({"mode": "verify"}, "mode=verify .* does not read model.checkpoint"),
        ({"model__init": "random"}, "model.checkpoint and model.init=random"),
        ({"engine": "transformers", "dtype": "int8"}, "cannot run dtype=int8"),
        ({"engine": "transformers", "dtype": "float16"}, "cannot run dtype=float16"),
    ],
)
def test_settings_incompatible_with_checkpoint_are_rejected(tmp_path, settings, message):
    json_path = save_bloom_format(build_model("gpt2"), tmp_path)
    with pytest.raises(JobError, match=message):
        Session(build_job_config(tmp_path, model__checkpoint=json_path, **settings))
