"""The transformers and DeepSpeed engines on CUDA, against transformers on the CPU with one row at a time.

With one GPU, the ranks share it and communicate through gloo. With two or more, they use NCCL.
"""

from importlib.util import find_spec

import pytest
import torch
from support import tiny_models
from support.external_models import (
    MIXED_GENERATION_SETTINGS,
    assert_logits_close,
    check_generated_tokens,
    check_logits,
    find_min_memory_override,
    load_reference_model,
    make_load_config,
    open_model,
    save_model,
)

from orchestrator.external_engines.device_map import load_dispatched_model
from orchestrator.external_engines.spec_inference import infer_model_spec

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
requires_deepspeed = pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed")

# `device` keeps its default, `auto`. With `debug`, a failure shows the rank's traceback and the libraries' output.
COMMON_OVERRIDES = "planner.max_length=48 debug=true"
GENERATION_OVERRIDES = f"{COMMON_OVERRIDES} generation.max_new_tokens=16"


def assert_ranks_on_gpus(model, world_size):
    expected = [f"cuda:{rank % torch.cuda.device_count()}" for rank in range(world_size)]
    assert [rank["device"] for rank in model.plan["ranks"]] == expected


@pytest.mark.parametrize(
    ("name", "architecture", "dtype", "tolerance"),
    [
        ("tied_bert", "AutoModelForMaskedLM", "float32", 1e-4),
        ("mixtral", "AutoModelForCausalLM", "float32", 1e-4),
        ("llava", "AutoModelForCausalLM", "float16", 2e-2),
    ],
)
def test_device_map_keeps_offloaded_weights_off_the_gpu(tmp_path, name, architecture, dtype, tolerance):
    directory = save_model(name, tmp_path / "model")
    reference_model = load_reference_model(directory)
    load_config = make_load_config(architecture, directory)
    spec = infer_model_spec(load_config, reference_model.config)
    layer_names = spec.stacks[0].block_names
    last_device = f"cuda:{torch.cuda.device_count() - 1}"
    module_devices = dict.fromkeys([*spec.outer_modules[0], *layer_names[:2]], "cuda:0")
    module_devices |= dict.fromkeys([*layer_names[2:], *spec.outer_modules[1]], last_device)
    offloaded_modules = {spec.embedding, spec.head.module, *layer_names[1::2]}
    model = load_dispatched_model(load_config, dtype, module_devices, offloaded_modules, tmp_path / "offload")

    for token_ids in tiny_models.make_prompts(2):
        input_ids = torch.tensor([token_ids])
        assert_logits_close(model(input_ids.to("cuda:0")).logits, reference_model(input_ids).logits, tolerance)
    for layer_name in layer_names:
        expected_device = "meta" if layer_name in offloaded_modules else module_devices[layer_name]
        assert {str(parameter.device) for parameter in model.get_submodule(layer_name).parameters()} == {
            expected_device
        }


def test_sequential_stages_generate_with_mixed_settings(tmp_path):
    directory = save_model("mixtral", tmp_path)
    with open_model(directory, f"engine=transformers strategy=sequential world=2 {GENERATION_OVERRIDES}") as model:
        assert_ranks_on_gpus(model, 2)
        check_generated_tokens(model, directory, MIXED_GENERATION_SETTINGS * 2)


def test_planned_host_offload_matches_reference(tmp_path):
    directory = save_model("large_mamba", tmp_path)
    overrides = f"world=1 {GENERATION_OVERRIDES}"
    with open_model(directory, f"{overrides} {find_min_memory_override(directory, overrides)}") as model:
        assert_ranks_on_gpus(model, 1)
        assert {"cpu", 0} <= set(model.plan["device_map"].values())
        check_generated_tokens(model, directory, [{"max_new_tokens": 4}] * 3)


def test_traced_pipeline_matches_reference(checkpoint):
    directory = checkpoint("t5")
    overrides = f"engine=transformers task=forward strategy=pipeline world=2 batch.max_rows=2 {COMMON_OVERRIDES}"
    with open_model(directory, overrides) as model:
        assert_ranks_on_gpus(model, 2)
        check_logits(model, directory, tiny_models.make_prompts(11, max_length=30))


@requires_deepspeed
def test_deepspeed_tensor_parallel_generates_reference_tokens(checkpoint):
    directory = checkpoint("llama")
    with open_model(directory, f"engine=deepspeed strategy=tensor world=2 {GENERATION_OVERRIDES}") as model:
        assert_ranks_on_gpus(model, 2)
        check_generated_tokens(model, directory, MIXED_GENERATION_SETTINGS)


@requires_deepspeed
def test_deepspeed_float16_matches_reference(checkpoint):
    directory = checkpoint("llama")
    overrides = f"engine=deepspeed task=forward strategy=tensor world=2 dtype=float16 {COMMON_OVERRIDES}"
    with open_model(directory, overrides) as model:
        assert_ranks_on_gpus(model, 2)
        check_logits(model, directory, tiny_models.make_prompts(4, max_length=30), tolerance=3e-2)
