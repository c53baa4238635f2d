"""Seeded property tests of the planners against brute force, and plans for published model sizes."""

import itertools
import random
import re
from dataclasses import dataclass, replace

import numpy as np
import pytest
import transformers as hf

from orchestrator.config.generation import resolve_generation_config
from orchestrator.errors import JobError
from orchestrator.job.planning.device_profiles import create_cpu_profile, create_cuda_profile
from orchestrator.job.planning.workload import estimate_workload
from orchestrator.model.families import build_model_spec
from orchestrator.model.sharding import count_parameters
from orchestrator.plan import Split
from orchestrator.planners import Balanced, Fill, Manual, Planner
from orchestrator.planners.inputs import PlanningInputs
from orchestrator.planners.plan_builder import PlanBuilder
from orchestrator.planners.plan_search import PlanSearch
from orchestrator.strategies import Auto, PipelineParallel, TensorParallel

MIB = 2**20
GIB = 2**30
GPT2_SPEC = build_model_spec(hf.GPT2Config())


@dataclass
class FixedSplitPlanner(Planner):
    fixed_split: Split

    def split(self, stages):
        return self.fixed_split


def make_inputs(spec, memory_budget=None, row_count=100, device=None, dtype="float32", **options):
    generation_config = resolve_generation_config({"max_new_tokens": 32}, 0)
    workload = estimate_workload(spec, "generate", spec.is_encoder_decoder, generation_config, 96, row_count)
    device = device or create_cpu_profile(2, 2e11, 3e10)
    return PlanningInputs(spec, workload, device, dtype, memory_budget, free_bytes=(16 * GIB,), **options)


def find_pipeline_plan(inputs, planner, world_size):
    (plan,) = PlanSearch(inputs, PipelineParallel(), planner, world_size).find_plans()
    return plan


def make_random_spec(rng):
    hidden_size = rng.choice([256, 512])
    vocab_size = rng.choice([500, 20_000])
    if rng.random() < 0.5:
        config = hf.T5Config(
            d_model=hidden_size,
            vocab_size=vocab_size,
            num_layers=rng.randint(1, 4),
            num_decoder_layers=rng.randint(3, 4),
        )
    else:
        config = hf.GPT2Config(
            n_embd=hidden_size,
            vocab_size=vocab_size,
            n_head=4,
            n_layer=rng.randint(4, 9),
            tie_word_embeddings=rng.random() < 0.5,
        )
    return build_model_spec(config)


def enumerate_splits(spec, stage_count):
    """Yield every split in which each middle stage has a layer."""

    def enumerate_layer_counts(layer_count):
        for boundaries in itertools.combinations_with_replacement(range(layer_count + 1), stage_count - 1):
            yield np.diff([0, *boundaries, layer_count]).tolist()

    for counts_by_stack in itertools.product(*(enumerate_layer_counts(stack.layers) for stack in spec.stacks)):
        split = tuple(zip(*counts_by_stack, strict=True))
        if all(any(layer_counts) for layer_counts in split[1:-1]):
            yield split


def get_max_stage_seconds(split, seconds_table):
    return max(seconds_table[stage][layer_counts] for stage, layer_counts in enumerate(split))


def test_balanced_matches_brute_force():
    feasible_count = 0
    for seed in range(80):
        rng = random.Random(seed)
        spec = make_random_spec(rng)
        stage_count = rng.randint(1, 3)
        tensor_parallel_size = rng.choice([1, 1, 2])
        world_size = stage_count * tensor_parallel_size
        weight_bytes_per_rank = 4 * count_parameters(spec) / world_size
        budgets = tuple(int(20 * MIB + weight_bytes_per_rank * rng.uniform(0.7, 2.2)) for _ in range(world_size))
        (arrangement,) = PipelineParallel(tensor_parallel_size).propose(world_size)
        builder = PlanBuilder(make_inputs(spec, budgets, allow_offload=False), arrangement, 1)
        feasible_splits = [
            split
            for split in enumerate_splits(spec, stage_count)
            if builder.build_plan(FixedSplitPlanner(split), allow_offload=False)
        ]

        actual_split = Balanced().split(builder.build_stage_costs(allow_offload=False))

        if not feasible_splits:
            assert actual_split is None, seed
            continue
        feasible_count += 1
        unconstrained_builder = PlanBuilder(make_inputs(spec, 1000 * GIB), arrangement, 1)
        seconds_table = unconstrained_builder.build_stage_costs(allow_offload=False).seconds
        expected_seconds = min(get_max_stage_seconds(split, seconds_table) for split in feasible_splits)
        assert actual_split in feasible_splits, seed
        assert get_max_stage_seconds(actual_split, seconds_table) == expected_seconds, seed
    assert 25 < feasible_count < 70  # the seeds cover both feasible and infeasible budgets


@pytest.mark.parametrize("seed", range(60))
def test_plan_respects_headroom_or_error_suggests_minimal_budget(seed):
    rng = random.Random(seed)
    spec = make_random_spec(rng)
    world_size = rng.randint(1, 4)
    budget_bytes = int(4 * count_parameters(spec) / world_size * rng.uniform(0.1, 3))
    inputs = make_inputs(spec, budget_bytes, allow_offload=rng.random() < 0.5)
    strategy = rng.choice([Auto(), PipelineParallel(), TensorParallel()])

    def find_fastest_plan(memory_budget):
        return PlanSearch(replace(inputs, memory_budget=memory_budget), strategy, Balanced(), world_size).find_plans()[
            0
        ]

    try:
        plan = find_fastest_plan(budget_bytes)
    except JobError as error:
        assert "short by" in str(error)
        suggested_bytes = int(re.search(r"planner\.memory=(\d+)MiB", str(error))[1]) * MIB
        with pytest.raises(JobError):
            find_fastest_plan(suggested_bytes - MIB - 2)
        plan = find_fastest_plan(suggested_bytes)

    assert all(rank.planned_bytes * 1.1 <= rank.budget_bytes for rank in plan.ranks)
    assert plan.scheduler_config.num_kv_blocks >= inputs.workload.max_request_blocks
    first_rank_of_each_stage = plan.ranks[: plan.arrangement.ranks : plan.arrangement.tensor]
    for stack_index, stack in enumerate(spec.stacks):
        layer_indices = [index for rank in first_rank_of_each_stage for index in rank.shard.layers[stack_index]]
        assert layer_indices == list(range(stack.layers))


@pytest.mark.parametrize("world_size", [2, 4, 9, 12])
@pytest.mark.parametrize("planner", [Balanced(), Fill()])
def test_split_points_round_trip_through_manual_planner(world_size, planner):
    inputs = make_inputs(build_model_spec(hf.T5Config()))
    plan = find_pipeline_plan(inputs, planner, world_size)
    assert find_pipeline_plan(inputs, Manual(list(plan.split_points)), world_size) == plan


def test_tied_embedding_is_counted_on_first_and_last_stage():
    def count_total_weight_bytes(world_size):
        plan = find_pipeline_plan(make_inputs(GPT2_SPEC), Balanced(), world_size)
        return sum(rank.weight_bytes for rank in plan.ranks)

    assert count_total_weight_bytes(1) == pytest.approx(4 * 124_439_808, rel=1e-3)
    assert count_total_weight_bytes(2) - count_total_weight_bytes(1) == pytest.approx(4 * 50257 * 768, rel=1e-2)


def test_fill_stops_at_stage_limit_or_memory_budget():
    # The stage limit is (475 + 150) / 2 * 1.1 = 344 MiB: 150 MiB of embeddings and seven layers of 27 MiB.
    assert find_pipeline_plan(make_inputs(GPT2_SPEC), Fill(), 2).split_points == ("transformer.h.7",)
    assert find_pipeline_plan(make_inputs(GPT2_SPEC, GIB), Fill(), 2).split_points == ("transformer.h.11",)


def test_memory_error_lists_settings_that_fit():
    expected_message = r"(?s)short by .*planner.offload=auto, or dtype=bfloat16, or more ranks \(world=2\)"
    with pytest.raises(JobError, match=expected_message):
        find_pipeline_plan(make_inputs(GPT2_SPEC, 400 * MIB, allow_offload=False), Balanced(), 1)


def test_auto_world_size_accounts_for_startup_time():
    def choose_world_size(row_count):
        inputs = make_inputs(GPT2_SPEC, row_count=row_count, device=create_cpu_profile(8, 2e11, 3e10))
        return PlanSearch(inputs, Auto(), Balanced()).find_plans()[0].world

    assert choose_world_size(3) == 1
    assert choose_world_size(100_000) > 1


@pytest.mark.parametrize(
    ("hidden_size", "intermediate_size", "layer_count", "head_count", "world_size", "published_parameter_count"),
    [(8192, 28672, 80, 64, 8, 70_553_706_496), (16384, 53248, 126, 128, 64, 405_853_388_800)],
)
def test_llama_3_1_weight_bytes_match_published_size(
    hidden_size, intermediate_size, layer_count, head_count, world_size, published_parameter_count
):
    config = hf.LlamaConfig(
        vocab_size=128256,
        hidden_size=hidden_size,
        intermediate_size=intermediate_size,
        num_hidden_layers=layer_count,
        num_attention_heads=head_count,
        num_key_value_heads=8,
    )
    spec = build_model_spec(config)
    inputs = make_inputs(spec, 80 * GIB, device=create_cuda_profile(0, "bfloat16"), dtype="bfloat16")
    plan = find_pipeline_plan(inputs, Balanced(), world_size)
    assert count_parameters(spec) == published_parameter_count
    assert sum(rank.weight_bytes for rank in plan.ranks) == pytest.approx(2 * published_parameter_count, rel=1e-3)


@pytest.mark.parametrize(("dtype", "world_size"), [("float16", 8), ("int8", 4)])
def test_bloom_176b_fits_on_one_node(dtype, world_size):
    spec = build_model_spec(hf.BloomConfig(hidden_size=14336, n_layer=70, n_head=112))
    inputs = make_inputs(spec, 80 * GIB, device=create_cuda_profile(0, dtype), dtype=dtype, allow_offload=False)
    plan = PlanSearch(inputs, Auto(), Balanced(), world_size).find_plans()[0]
    assert count_parameters(spec) == 176_247_271_424
    assert all(rank.planned_bytes * 1.1 <= 80 * GIB for rank in plan.ranks)
    with pytest.raises(JobError, match="does not fit"):
        PlanSearch(inputs, Auto(), Balanced(), world_size // 2).find_plans()
