"""Saves tiny models with DeepSpeed's own code, and compares any checkpoint with the model that it was saved from."""

import copy
import json
import os
import types
from contextlib import ExitStack
from unittest.mock import patch

import pytest
import torch
import transformers as hf

from orchestrator import Orchestrator
from orchestrator.config.schema import JobConfig
from orchestrator.job.export import export_model
from orchestrator.job.session import Session
from orchestrator.model.loader.tensor_reader import TensorReader
from support import tiny_models

NUM_HEADS = 6
HEAD_DIM = 8
_COMMON_CONFIG = {
    "hidden_size": NUM_HEADS * HEAD_DIM,
    "num_attention_heads": NUM_HEADS,
    "num_hidden_layers": 3,
    "vocab_size": tiny_models.VOCAB_SIZE,
    "eos_token_id": tiny_models.EOS_TOKEN_ID,
    "bos_token_id": 2,
    "pad_token_id": 0,
}
_CONFIG_BY_MODEL_TYPE = {
    "gpt2": {"n_positions": 96},
    "opt": {"ffn_dim": 192, "max_position_embeddings": 96},
    "gpt_neox": {"intermediate_size": 192},
    "llama": {"intermediate_size": 192, "num_key_value_heads": 2},
    "falcon": {},
    "bloom": {},
}


def build_model(model_type, dtype=torch.float32, seed=0, **config_overrides):
    config_values = _COMMON_CONFIG | _CONFIG_BY_MODEL_TYPE[model_type] | config_overrides
    config = hf.AutoConfig.for_model(model_type, **config_values)
    model = hf.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    rng = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        is_norm_weight = parameter.ndim == 1 and name.endswith("weight")
        parameter.data.normal_(1.0 if is_norm_weight else 0.0, 0.2, generator=rng)
        parameter.data = parameter.data.to(dtype)  # `model.to` would also round the RoPE frequencies
    config.dtype = dtype
    return model.eval().requires_grad_(False)


def save_model(model, directory, **options):
    model.save_pretrained(directory, **options)
    return directory


def save_indexed_pickles(model, directory, use_zip_format=True):
    """Save `model` as three `.bin` files and their index, as transformers 4 did."""
    state_dict = model.state_dict()
    filenames = [f"pytorch_model-{index}.bin" for index in range(3)]
    weight_map = {name: filenames[index % len(filenames)] for index, name in enumerate(state_dict)}
    for filename in filenames:
        shard = {name: tensor for name, tensor in state_dict.items() if weight_map[name] == filename}
        torch.save(shard, directory / filename, _use_new_zipfile_serialization=use_zip_format)
    write_json(directory / "pytorch_model.bin.index.json", {"weight_map": weight_map})
    model.config.save_pretrained(directory)


def build_job_config(model_name, **settings):
    """The keyword `model__adapter` sets `model.adapter`."""
    values = {"model": {"name": str(model_name)}}
    for key, setting in settings.items():
        value = str(setting) if isinstance(setting, os.PathLike) else setting
        section, _, field = key.partition("__")
        if field:
            values.setdefault(section, {})[field] = value
        else:
            values[key] = value
    return JobConfig.model_validate(values)


def open_reader(model_name, **settings):
    with Session(build_job_config(model_name, **settings)) as session:
        return TensorReader(session.model.checkpoint)


def get_job_identity(model_name, **settings):
    with Session(build_job_config(model_name, **settings)) as session:
        return session.get_identity()


def run_export(model_name, output_directory, **settings):
    with Session(build_job_config(model_name, mode="export", **settings)) as session:
        export_model(session, output_directory)
    return output_directory


def assert_tensors_match(reader, model, atol=0.0):
    """Compare every tensor, both in full and in a slice that crosses head and shard boundaries."""
    state_dict = model.state_dict()
    state_dict.setdefault("embed_out.weight", state_dict.get("lm_head.weight"))
    assert len(reader.tensors) >= len(list(model.parameters()))
    for name, tensor in reader.tensors.items():
        interior_slices = tuple(slice(size // 7, size - size // 5) for size in tensor.shape)
        for slices in ((), interior_slices):
            actual = reader.read_tensor(name, *slices).float()
            expected = state_dict[name].view(tensor.shape)[slices].float()
            torch.testing.assert_close({name: actual}, {name: expected}, rtol=0, atol=atol)
            reader.release_pages(name)


@torch.no_grad()
def compute_logits(model):
    input_ids = torch.tensor(tiny_models.make_prompts(1))
    decoder_inputs = {"decoder_input_ids": input_ids} if model.config.is_encoder_decoder else {}
    return model.float()(input_ids, **decoder_inputs).logits


def assert_transformers_loads(directory, model, atol=0.0):
    loaded_model, loading_info = type(model).from_pretrained(directory, dtype=torch.float32, output_loading_info=True)
    assert not loading_info["missing_keys"]
    assert not loading_info["unexpected_keys"]
    torch.testing.assert_close(compute_logits(loaded_model), compute_logits(model), rtol=0, atol=atol)


def assert_generation_matches(model, model_name, *overrides):
    """Run a job on real worker processes, and compare its greedy tokens and log-probabilities with `model`'s."""
    prompts = tiny_models.make_prompts(3, max_length=20)
    settings = ["generation.max_new_tokens=8", "generation.logprobs=true", "planner.max_length=32", "threads=1"]
    with Orchestrator([f"model.name={model_name}", *settings, *overrides]) as orchestrator:
        results = orchestrator.run({"input_ids": prompt_ids} for prompt_ids in prompts)
    for prompt_ids, result in zip(prompts, results, strict=True):
        input_ids = torch.tensor([prompt_ids + result["token_ids"][:-1]])
        with torch.no_grad():
            logits = model.float()(input_ids=input_ids).logits[0, len(prompt_ids) - 1 :]
        expected = logits.log_softmax(-1).max(-1)
        assert result["token_ids"] == expected.indices.tolist()
        torch.testing.assert_close(torch.tensor(result["logprobs"]), expected.values, rtol=0, atol=1e-4)


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def update_json(path, changes):
    return write_json(path, json.loads(path.read_text()) | changes)


def import_deepspeed():
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    return pytest.importorskip("deepspeed")


def save_with_deepspeed(model, directory, rank_count, dtype=torch.float16, kernel_inject=True, source_config=None):
    """Run `save_mp_checkpoint_path` once per rank. DeepSpeed first loads the checkpoint JSON `source_config`, if any.

    Its injection, sharding, quantization and saving run unmodified. They call no kernel and no collective, but on
    CPU they need stubs for the process group, the CUDA kernel library and BLOOM's version check.
    """
    deepspeed = import_deepspeed()
    from deepspeed.inference.config import DeepSpeedInferenceConfig
    from deepspeed.module_inject import replace_module
    from deepspeed.ops.transformer.inference.op_binding.base import BaseOp

    for rank in range(rank_count):
        rank_model = copy.deepcopy(model).to("meta") if source_config else copy.deepcopy(model)
        inference_config = DeepSpeedInferenceConfig(
            dtype=dtype, tp={"tp_size": rank_count}, kernel_inject=kernel_inject, save_mp_checkpoint_path=str(directory)
        )
        inference_config.tensor_parallel.tp_group = "stub process group"
        comm_return_values = {"is_initialized": True, "get_rank": rank, "get_world_size": rank_count, "barrier": None}
        for module in rank_model.modules():
            if type(module).__name__ == "GPTNeoXAttention":  # DeepSpeed reads these attributes of transformers 4
                module.hidden_size = NUM_HEADS * HEAD_DIM
                module.num_attention_heads = NUM_HEADS
        layer_class = None
        if not kernel_inject:
            ((layer_class, all_reduce_modules),) = replace_module.AutoTP.tp_parser(rank_model)
            inference_config.injection_policy_tuple = tuple(all_reduce_modules)
        with ExitStack() as patches:
            for function_name, return_value in comm_return_values.items():
                patches.enter_context(patch.object(deepspeed.comm, function_name, return_value=return_value))
            patches.enter_context(patch.object(BaseOp, "inference_module", types.SimpleNamespace()))
            patches.enter_context(patch("importlib.metadata.version", return_value="4.43.4"))
            patches.enter_context(patch.object(replace_module, "container_g", None))
            patches.enter_context(patch("gc.collect"))  # the calls add up to seconds
            replace_module.replace_transformer_layer(
                layer_class, rank_model, source_config, inference_config, rank_model.config
            )
    model.config.save_pretrained(directory)
    return directory
