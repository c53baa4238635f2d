"""Runs a job's rows through model resolution, the processors and the native engine, without starting ranks."""

from orchestrator.config.compose import compose_config, validate_config
from orchestrator.data.rows import iterate_rows
from orchestrator.processing.input_processor import InputProcessor
from orchestrator.processing.model_resolver import ResolvedModel
from orchestrator.processing.output_processor import OutputProcessor
from orchestrator.strategies import Auto
from support.native_engine import run_native_requests


def build_job_config(model_name, *overrides):
    return validate_config(compose_config([f"model.name={model_name}", *overrides]))


def resolve_model(model_name, *overrides):
    return ResolvedModel(build_job_config(model_name, *overrides), Auto())


def process_rows(job_config, model, rows):
    """Return the `ProcessedRow` of each of `rows`."""
    return list(InputProcessor(job_config, model, model.generation_settings).process_rows(iterate_rows(rows)))


def run_rows(model_name, rows, *overrides):
    """Return the result record of each of `rows`, all of which must be valid."""
    job_config = build_job_config(model_name, "engine=native", *overrides)
    model = ResolvedModel(job_config, Auto())
    processed_rows = process_rows(job_config, model, rows)
    assert [row.error for row in processed_rows if row.error] == []
    outputs = run_native_requests(model, [row.request for row in processed_rows])
    output_processor = OutputProcessor(model)
    return [
        output_processor.build_record(row.row, row.request, output)
        for row, output in zip(processed_rows, outputs, strict=True)
    ]
