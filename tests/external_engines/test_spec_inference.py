"""The sizes and plans of models that only the external engines run, against transformers' own counts."""

import pytest
import transformers as hf
from support.external_models import make_load_config

from orchestrator.config.generation import resolve_generation_config
from orchestrator.errors import JobError
from orchestrator.external_engines.loading import build_meta_model
from orchestrator.external_engines.spec_inference import infer_model_spec
from orchestrator.job.planning.device_profiles import create_cuda_profile
from orchestrator.job.planning.workload import estimate_workload
from orchestrator.model.sharding import count_parameters
from orchestrator.planners import Balanced
from orchestrator.planners.inputs import PlanningInputs
from orchestrator.planners.plan_search import PlanSearch
from orchestrator.strategies import PipelineParallel, Sequential, TensorParallel

GIB = 1 << 30
MIXTRAL_PARAMETER_COUNT = 46_702_792_704


def infer_default_spec(architecture, **config_fields):
    return infer_model_spec(make_load_config(architecture), getattr(hf, architecture).config_class(**config_fields))


def find_gpu_plan(spec, strategy, world_size, budget_bytes=80 * GIB):
    generation_config = resolve_generation_config({"max_new_tokens": 32}, 0)
    workload = estimate_workload(spec, "generate", False, generation_config, 96, 100)
    inputs = PlanningInputs(spec, workload, create_cuda_profile(0, "bfloat16"), "bfloat16", budget_bytes, free_bytes=())
    return PlanSearch(inputs, strategy, Balanced(), world_size).find_plans()[0]


@pytest.mark.parametrize(
    ("architecture", "layer_count", "context_length", "is_causal", "is_tied"),
    [
        ("T5ForConditionalGeneration", 12, None, True, True),
        ("RobertaForMaskedLM", 12, 510, False, True),
        ("DebertaV2ForMaskedLM", 24, 512, False, True),
        ("FalconForCausalLM", 32, 2048, True, True),
        ("JambaForCausalLM", 32, 262144, True, False),
        ("Gemma4ForCausalLM", 30, 131072, True, True),  # its layers have different configs
        ("LlavaForConditionalGeneration", 32, 2048, True, False),  # the vision tower's 24 layers never run
    ],
)
def test_spec_covers_each_weight_once(architecture, layer_count, context_length, is_causal, is_tied):
    spec = infer_default_spec(architecture)
    assert spec.num_layers == layer_count
    assert spec.context == context_length
    assert spec.is_causal == is_causal
    assert spec.head.tied == is_tied
    model = build_meta_model(make_load_config(architecture), getattr(hf, architecture).config_class())
    assert count_parameters(spec) == model.num_parameters()
    module_names = [*spec.outer_modules[0], *spec.stacks[0].block_names, *spec.outer_modules[1]]
    for weight_name in model.state_dict():
        assert sum(f"{weight_name}.".startswith(f"{name}.") for name in module_names) == 1


@pytest.mark.parametrize(
    ("architecture", "expected"), [("MixtralForCausalLM", MIXTRAL_PARAMETER_COUNT), ("MambaForCausalLM", 159_308_544)]
)
def test_parameter_count_is_exact(architecture, expected):
    assert count_parameters(infer_default_spec(architecture)) == expected


def test_mixtral_plan_counts_every_weight():
    spec = infer_default_spec("MixtralForCausalLM")
    (rank,) = find_gpu_plan(spec, Sequential(), world_size=1).ranks
    assert rank.weight_bytes + rank.offloaded_bytes == 2 * MIXTRAL_PARAMETER_COUNT
    assert rank.weight_bytes < rank.planned_bytes <= 80 * GIB / 1.1

    ranks = find_gpu_plan(spec, Sequential(), world_size=2).ranks
    assert sum(rank.weight_bytes for rank in ranks) == 2 * MIXTRAL_PARAMETER_COUNT

    # DeepSpeed replicates the fused expert tensors.
    expert_parameter_count = 32 * 8 * 3 * 4096 * 14336
    for rank in find_gpu_plan(spec, TensorParallel(), world_size=2, budget_bytes=160 * GIB).ranks:
        assert 2 * expert_parameter_count < rank.weight_bytes < 2 * MIXTRAL_PARAMETER_COUNT


def test_pipeline_plan_counts_unequal_layers():
    """T5's decoder layers are larger than its encoder layers, and each stage also holds the other modules."""
    model = build_meta_model(make_load_config("T5ForConditionalGeneration"), hf.T5Config())
    layer_sizes = [
        sum(parameter.numel() for parameter in layer.parameters())
        for layer in (*model.encoder.block, *model.decoder.block)
    ]
    outer_size = model.num_parameters() - sum(layer_sizes)
    for rank in find_gpu_plan(infer_default_spec("T5ForConditionalGeneration"), PipelineParallel(), 2).ranks:
        assert rank.weight_bytes == 2 * (outer_size + sum(layer_sizes[index] for index in rank.shard.layers[0]))


def test_recurrent_state_does_not_grow_with_length():
    sizes = infer_default_spec("MambaForCausalLM").external_sizes
    config = hf.MambaConfig()
    assert sizes.kv_elements_per_token == 0
    assert sizes.state_elements_per_sequence == config.intermediate_size * (config.state_size + config.conv_kernel)


def test_is_causal_false_is_bidirectional():
    assert not infer_default_spec("GemmaForCausalLM", num_hidden_layers=1, is_causal=False).is_causal


def test_unsupported_models_and_options_are_refused():
    with pytest.raises(JobError, match="only text models"):
        infer_model_spec(make_load_config("ViTModel", head_kind="none"), hf.ViTConfig(num_hidden_layers=1))
    config = hf.GPT2Config(n_layer=1)
    with pytest.raises(JobError, match="has no Layer; its classes are"):
        infer_model_spec(make_load_config("GPT2LMHeadModel", no_split_module_classes=["Layer"]), config)
    with pytest.raises(JobError, match=r"^DeepSpeed cannot inject .*replace_with_kernel_inject=false"):
        infer_model_spec(make_load_config("GPT2LMHeadModel", replace_with_kernel_inject=True), config)
