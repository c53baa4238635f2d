"""The text that a job prints: its engine, its plan and its results."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from orchestrator.model.sharding import count_parameters, get_query_head_range
from orchestrator.model.spec import Spec
from orchestrator.plan import Plan, RankPlan
from orchestrator.processing.model_resolver import ResolvedModel
from orchestrator.utils.formatting import (
    escape_control_characters,
    format_bytes,
    format_count,
    format_ranges,
    format_table,
)

MAX_PRINTED_ROWS = 10
_MAX_PRINTED_PROMPT_LENGTH = 300
_MAX_PRINTED_LAYOUTS = 5
_MEMORY_BAR_WIDTH = 40


def format_engine(model: ResolvedModel) -> str:
    line = f"{model.files.name}: task {model.task.name}, on the {model.engine} engine"
    if model.unsupported_reason:
        line += f" (the native engine cannot run it: {model.unsupported_reason})"
    return line


def format_plan_summary(spec: Spec, plans: Sequence[Plan]) -> str:
    """Describe `plans[0]`, the chosen plan. The others are the slower alternatives."""
    plan = plans[0]
    properties = [_format_layout(plan)]
    if plan.ranks[0].device == "cpu":
        thread_counts = sorted({rank.threads for rank in plan.ranks})
        range_prefix = f"{thread_counts[0]} to " if len(thread_counts) > 1 else ""
        properties.append(f"{range_prefix}{format_count(thread_counts[-1], 'thread')} each")
    properties.append(plan.dtype)
    if plan.kv_cache_quantization:
        properties.append(f"{plan.kv_cache_quantization} KV cache")
    properties.append(f"{format_count(plan.rows_at_once * plan.replicas, 'row')} at once")
    lines = [f"Plan: {', '.join(properties)}"]
    if len(plans) > 1:
        lines.append(
            f"Chosen as the fastest of {len(plans)} layouts that fit: an estimated {plan.estimated_seconds:,.1f} s "
            f"with start-up, against {plans[1].estimated_seconds:,.1f} s for {_format_layout(plans[1])}"
        )
    table = [["rank", "device", "weights", "cache", "planned", "budget", "modules"]]
    for rank in plan.ranks:
        sizes = (rank.weight_bytes, rank.cache_bytes, rank.planned_bytes, rank.budget_bytes)
        table.append([str(rank.rank), rank.device, *map(format_bytes, sizes), _format_rank_modules(spec, rank)])
    return "\n".join(lines + format_table(table))


def format_plan_details(spec: Spec, plans: Sequence[Plan]) -> str:
    """Return the output of mode=plan."""
    plan = plans[0]
    memory_rows = [
        [f"rank {rank.rank}", _format_memory_bar(rank, plan.headroom), _format_memory_usage(rank, plan.headroom)]
        for rank in plan.ranks
    ]
    throughput_rows = [
        [_format_layout(candidate), f"{candidate.estimated_tokens_per_second:,.0f} tokens/s"]
        for candidate in plans[:_MAX_PRINTED_LAYOUTS]
    ]
    lines = [
        f"{count_parameters(spec):,} parameters",
        format_plan_summary(spec, plans),
        "",
        "Memory: W weights, C cache, A activations, h headroom, . free",
        *format_table(memory_rows),
        "",
        "Device map:",
        *format_table(_build_device_map_rows(plan)),
        "",
        "Estimated speed:",
        *format_table(throughput_rows),
    ]
    return "\n".join(lines)


def format_records(records: Iterable[dict[str, Any]], get_prompt: Callable[[dict[str, Any]], str]) -> str:
    lines = []
    for record in records:
        lines.append(f"\n[{record['index']}] {get_prompt(record)[:_MAX_PRINTED_PROMPT_LENGTH]}")
        for result in (record, *record.get("alternatives", ())):
            lines.append(f"  error: {result['error']}" if "error" in result else f"  -> {_format_result(result)}")
    return escape_control_characters("\n".join(lines)) + "\n"


def format_report(report: dict[str, Any], results_path: str) -> str:
    resumed_text = f" ({report['resumed']:,} from an earlier run)" if report["resumed"] else ""
    throughput_text = f", {report['tokens_per_second']:,.0f} tokens/s" if report["tokens_per_second"] else ""
    lines = [f"{format_count(report['rows'], 'row')}{resumed_text} in {results_path}{throughput_text}"]
    lines += [f"{name}: {_format_float(score, '.4g')}" for name, score in report["metrics"].items()]
    counts = [
        format_count(report["errors"], "error row"),
        f"{format_count(report['cut_by_length'], 'answer')} cut by length",
    ]
    if report.get("truncated_rows"):
        counts.append(format_count(report["truncated_rows"], "truncated row"))
    lines.append(", ".join(counts))
    if report["first_error"]:
        lines.append(escape_control_characters(f"First error: {report['first_error']}"))
    return "\n".join(lines)


def _format_result(result: dict[str, Any]) -> str:
    """Summarize one result of any task in one line."""
    if "token_ids" in result:
        return str(result["token_ids"]) if result["output"] is None else result["output"]
    if "label" in result:
        return f"{result['label']} ({_format_float(result['scores'][result['label']], '.3f')})"
    if "logprob" in result:
        token_count = format_count(len(result["token_logprobs"]), "token")
        return f"log-probability {_format_float(result['logprob'], '.3f')} over {token_count}"
    if "embedding" in result:
        first_values = ", ".join(_format_float(value, ".4f") for value in result["embedding"][:4])
        return f"{first_values}, ... ({len(result['embedding'])} values)"
    if "predictions" in result:
        return "; ".join(
            ", ".join(
                f"{prediction['token']} ({_format_float(prediction['score'], '.2f')})" for prediction in predictions
            )
            for predictions in result["predictions"]
        )
    return f"logits in {result['file']}"


def _format_float(value: float | None, format_spec: str) -> str:
    """NaN and infinities are stored as null."""
    return "null" if value is None else format(value, format_spec)


def _format_layout(plan: Plan) -> str:
    arrangement = plan.arrangement
    text = f"{arrangement.strategy} on {format_count(arrangement.ranks, 'rank')}"
    if arrangement.stages > 1 and arrangement.tensor > 1:
        text += f" ({arrangement.stages} stages x {arrangement.tensor})"
    return f"{plan.replicas} replicas of {text}" if plan.replicas > 1 else text


def _format_rank_modules(spec: Spec, rank: RankPlan) -> str:
    shard = rank.shard
    modules = [spec.embedding] if shard.is_first_stage else []
    for stack, layers in zip(spec.stacks, shard.layers, strict=True):
        modules += [stack.get_layer_name(layer) for layer in layers]
    if shard.is_last_stage:
        modules.append(spec.head.module)
    text = ", ".join(_merge_module_ranges(filter(None, modules)))
    if shard.tensor_rank.size > 1:
        text += f"; heads {format_ranges(get_query_head_range(spec, shard.tensor_rank), '-')}"
    if shard.offloaded_modules:
        # A last stage with a tied head holds the embedding too.
        offloaded_modules = [
            name for name in dict.fromkeys([spec.embedding, *modules]) if name in shard.offloaded_modules
        ]
        text += f"; offloaded: {', '.join(_merge_module_ranges(offloaded_modules))}"
    return text


def _merge_module_ranges(module_names: Iterable[str]) -> Iterator[str]:
    """Abbreviate h.0, h.1, h.2 as h.0-2."""
    for prefix, names in groupby(module_names, lambda name: re.sub(r"(?<=\.)\d+$", "", name)):
        layer_indices = [int(name.removeprefix(prefix)) for name in names if name != prefix]
        yield prefix + format_ranges(layer_indices, "-")


def _format_memory_bar(rank: RankPlan, headroom: float) -> str:
    sizes = {
        "W": rank.weight_bytes,
        "C": rank.cache_bytes,
        "A": rank.activation_bytes,
        "h": rank.planned_bytes * headroom,
    }
    bar = ""
    total_bytes = 0.0
    for letter, size in sizes.items():
        total_bytes += size
        bar = bar.ljust(round(_MEMORY_BAR_WIDTH * total_bytes / rank.budget_bytes), letter)
    return f"[{bar.ljust(_MEMORY_BAR_WIDTH, '.')}]"


def _format_memory_usage(rank: RankPlan, headroom: float) -> str:
    return f"{format_bytes(rank.planned_bytes * (1 + headroom))} of {format_bytes(rank.budget_bytes)}"


def _build_device_map_rows(plan: Plan) -> list[list[str]]:
    """Return the device map as table rows, with consecutive layers on the same device merged."""
    rows = []
    for device, entries in groupby(plan.device_map.items(), itemgetter(1)):
        if not isinstance(device, str):
            ranks = [device] if isinstance(device, int) else device
            device = f"rank {format_ranges(ranks, '-')}"
        rows += [[modules, device] for modules in _merge_module_ranges(name for name, _ in entries)]
    return rows
