"""Runs one job in the mode that its config names."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.config.compose import make_portable_config, serialize_config
from orchestrator.config.schema import JobConfig
from orchestrator.errors import JobError
from orchestrator.job import display
from orchestrator.job.inference_job import InferenceJob
from orchestrator.job.job_input import open_job_input
from orchestrator.job.planning.input_scan import scan_input
from orchestrator.job.session import Session
from orchestrator.job.session_cache import SessionCache
from orchestrator.storage.error_log import write_error_log
from orchestrator.storage.manifest import PLAN_FILENAME, Manifest
from orchestrator.storage.output_directory import OutputDirectory

if TYPE_CHECKING:  # it imports torch
    from orchestrator.executor.cluster.coordinator import ClusterCoordinator

_PLAN_IDENTITY = {"mode": "plan"}


def run_job(
    config: JobConfig, output_path: Path, cluster: ClusterCoordinator | None, session_cache: SessionCache | None
) -> dict[str, Any]:
    """Return the report, which is empty unless mode=run. With `session_cache`, the workers stay loaded afterwards."""
    try:
        return _run_mode(config, output_path, cluster, session_cache)
    except JobError as error:
        if not error.traceback_text:
            raise
        log_path = write_error_log(output_path, error.traceback_text)
        if log_path:
            hint = f"The traceback is in {log_path}"
        else:
            hint = f"{output_path / 'error.log'} could not be written; debug=true shows the traceback"
        raise JobError(f"{str(error).rstrip('.')}. {hint}", error.traceback_text) from None


def _run_mode(
    config: JobConfig, output_path: Path, cluster: ClusterCoordinator | None, session_cache: SessionCache | None
) -> dict[str, Any]:
    if session_cache and config.mode == "run":
        return InferenceJob(session_cache.get_session(config), output_path, keep_workers=True).run()
    if session_cache:
        session_cache.close()
    with Session(config, cluster) as session:
        match config.mode:
            case "run":
                return InferenceJob(session, output_path, keep_workers=False).run()
            case "plan":
                _plan_job(session, output_path)
            case "verify":
                _verify_job(session)
            case "export":
                from orchestrator.job.export import export_model  # it imports torch, which the driver otherwise avoids

                export_model(session, output_path)
    return {}


def _plan_job(session: Session, output_path: Path) -> None:
    config = session.config
    session.resolve_engine()
    if config.input.path or config.input.prompts is not None:
        with open_job_input(config) as job_input:
            statistics = scan_input(session.model.task.name, job_input.iterate_rows, session.input_processor)
        assert statistics.workload is not None
        plans = session.find_plans(statistics.workload, statistics.is_sampled)
    else:
        plans = session.find_plans(session.estimate_workload())
    print(display.format_engine(session.model))
    print(display.format_plan_details(session.model.spec, plans))
    manifest = Manifest.load_from(output_path)
    if manifest and manifest.identity != _PLAN_IDENTITY:
        print(f"\nNot saved: {output_path} holds a job")
        return
    with OutputDirectory(output_path, _PLAN_IDENTITY, limit=None, overwrite=False) as output_directory:
        output_directory.begin_run(serialize_config(make_portable_config(config, output_path)), plans[0].to_json())
    print(f"\nSaved to {output_path / PLAN_FILENAME}")


def _verify_job(session: Session) -> None:
    session.resolve_engine()
    from orchestrator.job import verify  # it imports torch, which the driver otherwise avoids

    with open_job_input(session.config) as job_input:
        scan_input(session.model.task.name, job_input.iterate_rows, session.input_processor)
        rows = verify.sample_rows(job_input.iterate_rows(), session.config.seed)
    scan_input(session.model.task.name, lambda: rows, session.input_processor)  # the sample needs a valid row too
    print(display.format_engine(session.model), flush=True)
    result = verify.verify_rows(session, rows)
    print(result)
    if session.dtype == "float32" and not result.passed:
        raise JobError(f"the results differ from the reference library's by more than {verify.TOLERANCE:g}")
