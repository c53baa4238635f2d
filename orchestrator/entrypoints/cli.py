"""`python -m orchestrator`: Hydra composes each job's config and passes it to `HydraTask`."""

from __future__ import annotations

__lazy_modules__ = ["orchestrator.entrypoints.distributed_cli", "orchestrator.executor.cluster.coordinator"]

import io
import os
import signal
import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from hydra import version
from hydra._internal.utils import _run_hydra, get_args_parser
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from orchestrator.config.compose import CONFIG_ERRORS, CONFIG_NAME, CONFIG_PATH, format_hydra_error
from orchestrator.config.search_path import register_config_directory
from orchestrator.entrypoints.diagnostics import print_error
from orchestrator.entrypoints.distributed_cli import fingerprint_command_line, get_rendezvous_timeout, run_rank_agent
from orchestrator.entrypoints.hydra_directories import DirectorySnapshot
from orchestrator.entrypoints.hydra_task import HydraTask
from orchestrator.errors import JobError
from orchestrator.executor.cluster.coordinator import ClusterCoordinator
from orchestrator.executor.cluster.launcher_environment import RankInfo, read_launcher_environment
from orchestrator.sweep.job_result import JobResult

EXIT_SUCCESS = 0
EXIT_FAILURE = 1
EXIT_ERROR_ROWS = 3


class CommandResult(NamedTuple):
    exit_status: int
    error: str | None = None  # the last error printed


class HydraStartCallback(Callback):
    """Passes Hydra's run or sweep directory to the task. Only callbacks see it before Hydra creates it."""

    task: ClassVar[HydraTask]  # Hydra instantiates callbacks by name, so it cannot be a constructor argument

    def on_run_start(self, config: DictConfig, **_: Any) -> None:
        with suppress(*CONFIG_ERRORS, OSError):  # Hydra raises the same error when it creates the directory
            self.task.directory_snapshot = DirectorySnapshot(Path(str(config.hydra.run.dir)))

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        self.task.sweep_directory = Path(str(config.hydra.sweep.dir)).absolute()
        with suppress(OSError):
            self.task.directory_snapshot = DirectorySnapshot(self.task.sweep_directory)


def main() -> int:
    _configure_process()
    parser = get_args_parser()
    arguments = parser.parse_intermixed_args()  # allows `-m` between overrides
    if arguments.experimental_rerun or (arguments.resolve and not arguments.cfg):
        parser.error("--experimental-rerun is not supported, and --resolve requires --cfg")
    try:
        rank_info = read_launcher_environment()
        if rank_info:
            return _run_under_launcher(rank_info, arguments, parser)
    except JobError as error:
        print_error(str(error))
        return EXIT_FAILURE
    return _run_jobs(arguments, parser, cluster=None).exit_status


def _run_under_launcher(rank_info: RankInfo, arguments: Namespace, parser: ArgumentParser) -> int:
    fingerprint = fingerprint_command_line(arguments.overrides, arguments.config_dir, arguments.config_name)
    timeout_seconds = get_rendezvous_timeout(fingerprint)
    if rank_info.rank != 0:
        shutdown = run_rank_agent(rank_info, fingerprint, timeout_seconds)
        if shutdown.error and rank_info.prints_errors:
            print_error(shutdown.error)
        return shutdown.exit_status
    cluster = ClusterCoordinator(rank_info, fingerprint, timeout_seconds)
    result = CommandResult(EXIT_FAILURE, "rank 0 was stopped before the job finished")
    try:
        result = _run_jobs(arguments, parser, cluster)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # torchrun sends SIGTERM as soon as a rank agent exits with 1
        cluster.shutdown_agents(result.exit_status, result.error)
    return result.exit_status


def _run_jobs(arguments: Namespace, parser: ArgumentParser, cluster: ClusterCoordinator | None) -> CommandResult:
    task = HydraTask(tuple(arguments.overrides), cluster)
    HydraStartCallback.task = task
    if not (arguments.cfg or arguments.info or arguments.shell_completion):
        arguments.overrides.append(f"++hydra.callbacks.orchestrator._target_={__name__}.{HydraStartCallback.__name__}")
    if arguments.config_dir:
        register_config_directory(arguments.config_dir)
    error_message = None
    try:
        _run_hydra(arguments, parser, task.run_hydra_job, CONFIG_PATH, CONFIG_NAME)
    except (*CONFIG_ERRORS, JobError, OSError) as error:
        error_message = format_hydra_error(error)
    except Exception as error:
        if not task.sweep_directory:
            raise
        error_message = f"Hydra's sweeper or launcher stopped: {type(error).__name__}: {error}"
    finally:
        task.close()
        results = task.collect_results()
    if task.sweep_directory and results:
        sweep_error = _summarize_sweep(results, task.sweep_directory)
        error_message = error_message or sweep_error
    if error_message:
        print_error(error_message)
        return CommandResult(EXIT_FAILURE, error_message)
    if not all(result.is_finished for result in results):
        return CommandResult(EXIT_FAILURE, results[-1].error)
    has_error_rows = any(result.report.get("errors") for result in results)
    return CommandResult(EXIT_ERROR_ROWS if has_error_rows else EXIT_SUCCESS)


def _configure_process() -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # makes Hydra raise its errors instead of printing them
    version.setbase("1.3")
    # With output.dir set, Hydra's run directory is the working directory, so Hydra creates none.
    OmegaConf.register_new_resolver(
        "orchestrator.run_directory", lambda output_dir, default: "." if output_dir else default
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _summarize_sweep(results: list[JobResult], sweep_directory: Path) -> str | None:
    """Print and save the summary. Return an error message if that or any job failed."""
    from orchestrator.sweep.summary import write_summary  # imports matplotlib, which a single job must not wait for

    try:
        write_summary(results, sweep_directory)
    except (JobError, OSError) as error:
        return str(error)
    failed_count = sum(not result.is_finished for result in results)
    return f"{failed_count} of {len(results)} jobs failed; the summary lists the errors" if failed_count else None
