"""Loading, device maps and batching of the external engines, in this process."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import tiny_models
from support.external_models import (
    LONGROPE_THRESHOLD,
    MODEL_FACTORIES,
    assert_logits_close,
    load_reference_model,
    make_load_config,
    save_model,
)

from orchestrator.engine.request import PoolingParams, Request
from orchestrator.errors import JobError
from orchestrator.external_engines.device_map import assign_devices, load_dispatched_model
from orchestrator.external_engines.forward_pass import ForwardPass
from orchestrator.external_engines.generation import GenerationRunner
from orchestrator.external_engines.loading import load_model
from orchestrator.external_engines.runners import BatchLimits, WholeModelRunner
from orchestrator.external_engines.spec_inference import infer_model_spec
from orchestrator.kernels.reference import ReferenceKernels
from orchestrator.plan import SchedulerConfig

SCHEDULER_CONFIG = SchedulerConfig(
    max_num_requests=16,
    max_num_seqs=16,
    max_num_batched_tokens=512,
    max_num_encoder_tokens=0,
    num_kv_blocks=64,
    max_model_len=64,
)


def create_runner(model, max_prefill_tokens=512):
    kernels = ReferenceKernels()
    generation_runner = GenerationRunner(model, kernels, [], lambda _: None)
    limits = BatchLimits(SCHEDULER_CONFIG, max_prefill_tokens, context_length=None)
    return WholeModelRunner(ForwardPass(model, "vocabulary"), generation_runner, kernels, limits, "cpu")


def run_requests(runner, requests):
    """Return the outputs in the order of `requests`, and the size of each batch."""
    waiting_requests = list(requests)
    outputs = {}
    batch_sizes = []
    while waiting_requests:
        batch = runner.select_batch(waiting_requests)
        batch_sizes.append(len(batch))
        outputs |= {output.request_id: output for output in runner.run_batch(batch)}
        waiting_requests = [request for request in waiting_requests if request.request_id not in outputs]
    return [outputs[request.request_id] for request in requests], batch_sizes


def check_forward(runner, directory, prompts):
    """Compare each prompt's logits with transformers on that prompt alone, and return the batch sizes."""
    requests = [
        Request(index, [], token_ids, pooling_params=PoolingParams("forward", range(len(token_ids))))
        for index, token_ids in enumerate(prompts)
    ]
    outputs, batch_sizes = run_requests(runner, requests)
    for token_ids, output in zip(prompts, outputs, strict=True):
        assert_logits_close(output.pooling_output, load_reference_model(directory)(torch.tensor([token_ids])).logits[0])
    return batch_sizes


def check_greedy_generation(runner, directory, prompts, max_new_tokens):
    """Compare each prompt's tokens with transformers on that prompt alone, and return the batch sizes."""
    requests = [Request(index, [], token_ids, max_new_tokens) for index, token_ids in enumerate(prompts)]
    outputs, batch_sizes = run_requests(runner, requests)
    for token_ids, output in zip(prompts, outputs, strict=True):
        input_ids = torch.tensor([token_ids])
        expected = load_reference_model(directory).generate(
            input_ids, attention_mask=torch.ones_like(input_ids), max_new_tokens=max_new_tokens, eos_token_id=None
        )
        assert output.completions[0].token_ids == expected[0, len(token_ids) :].tolist()
    return batch_sizes


def test_missing_and_mismatched_weights_are_refused(tmp_path):
    save_model("falcon", tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["transformer.ln_f.bias"]
    weights["transformer.ln_f.weight"] = torch.ones(3)
    save_file(weights, tmp_path / "edited.safetensors")
    (tmp_path / "edited.safetensors").replace(tmp_path / "model.safetensors")
    with pytest.raises(JobError, match=r"missing transformer.ln_f.bias, .* wrong shape for transformer.ln_f.weight"):
        load_model(make_load_config("FalconForCausalLM", tmp_path), "float32")


def test_unreadable_pickle_error_names_export(tmp_path):
    model = MODEL_FACTORIES["falcon"]()
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    with pytest.raises(JobError, match="mode=export"):
        load_model(make_load_config("FalconForCausalLM", tmp_path), "float32")


@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        ("mixtral", "AutoModelForCausalLM"),  # its expert tensors are fused at load time
        ("tied_bert", "AutoModelForMaskedLM"),  # its head has a tied weight and a tied bias
        ("llava", "AutoModelForCausalLM"),  # transformers has no causal LM class for it
    ],
)
def test_fully_offloaded_model_matches_reference(tmp_path, name, architecture):
    directory = save_model(name, tmp_path / "model")
    load_config = make_load_config(architecture, directory)
    spec = infer_model_spec(load_config, load_reference_model(directory).config)
    layer_names = spec.stacks[0].block_names
    module_devices = dict.fromkeys([*spec.outer_modules[0], *layer_names, *spec.outer_modules[1]], "cpu")
    offloaded_modules = {*layer_names, spec.embedding, spec.head.module}
    model = load_dispatched_model(load_config, "float32", module_devices, offloaded_modules, tmp_path / "offload")
    check_forward(create_runner(model), directory, tiny_models.make_prompts(3, max_length=9))
    for module_name in offloaded_modules:
        assert all(parameter.is_meta for parameter in model.get_submodule(module_name).parameters())


def test_tied_modules_share_device_and_offload():
    model = MODEL_FACTORIES["falcon"]()
    module_devices = dict.fromkeys(["transformer.word_embeddings", "transformer.h.0", "transformer.h.1"], "cuda:0")
    module_devices |= dict.fromkeys(["transformer.h.2", "transformer.h.3", "transformer.ln_f"], "cuda:1")
    module_devices |= dict.fromkeys(["transformer.rotary_emb", "lm_head"], "cuda:1")
    execution_devices, offloaded_keys = assign_devices(model, module_devices, {"lm_head", "transformer.h.3"})
    assert execution_devices == module_devices | {"lm_head": "cuda:0"}
    assert offloaded_keys == ["transformer.word_embeddings", "transformer.h.3", "lm_head"]


def test_padding_sensitive_model_is_not_padded(tmp_path):
    directory = save_model("convbert", tmp_path)
    runner = create_runner(load_model(make_load_config("AutoModelForMaskedLM", directory), "float32"))
    batch_sizes = check_forward(runner, directory, tiny_models.make_prompts(12, max_length=6))
    assert max(batch_sizes) > 1


def test_longrope_factors_do_not_depend_on_other_requests(tmp_path):
    directory = save_model("phi3", tmp_path)
    runner = create_runner(load_model(make_load_config("AutoModelForCausalLM", directory), "float32"))
    lengths = [3, LONGROPE_THRESHOLD + 5, 5, LONGROPE_THRESHOLD - 2, LONGROPE_THRESHOLD + 1]
    prompts = [list(range(3 + length, 3 + 2 * length)) for length in lengths]
    assert check_forward(runner, directory, prompts) == [3, 2]
    assert check_greedy_generation(runner, directory, prompts, max_new_tokens=6) == [2, 2, 1]


def test_multimodal_model_generates_within_prefill_limit(tmp_path):
    directory = save_model("llava", tmp_path)
    model = load_model(make_load_config("AutoModelForCausalLM", directory), "float32")
    prompts = [list(range(start, start + 8)) for start in range(3, 8)]
    assert check_greedy_generation(create_runner(model, max_prefill_tokens=16), directory, prompts, 3) == [2, 2, 1]
