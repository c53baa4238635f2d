"""The task function that Hydra calls for each job. A Hydra launcher may pickle it and call it in another process."""

from __future__ import annotations

__lazy_modules__ = [  # so that `--help` and config errors do not wait for these imports
    "orchestrator.entrypoints.distributed_cli",
    "orchestrator.executor.cluster.coordinator",
    "orchestrator.job.run",
    "orchestrator.job.session_cache",
]

import math
import traceback
import uuid
from pathlib import Path
from typing import Any

from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from orchestrator.config.compose import validate_config
from orchestrator.config.schema import JobConfig
from orchestrator.config.search_path import check_shadowed_configs
from orchestrator.config.text_values import decode_text_escapes
from orchestrator.entrypoints.diagnostics import configure_logging, print_error, print_exception
from orchestrator.entrypoints.distributed_cli import fingerprint_config, run_rank_agent
from orchestrator.entrypoints.hydra_directories import DirectorySnapshot
from orchestrator.errors import JobError
from orchestrator.executor.cluster.coordinator import ClusterCoordinator
from orchestrator.executor.cluster.launcher_environment import RankInfo, is_submitit_job, read_launcher_environment
from orchestrator.job.run import run_job
from orchestrator.job.session_cache import SessionCache
from orchestrator.storage.manifest import CONFIG_FILENAME, MANIFEST_FILENAME
from orchestrator.sweep.directories import find_job_directory
from orchestrator.sweep.job_result import JobResult, ResultStore


class HydraTask:
    def __init__(self, command_overrides: tuple[str, ...], cluster: ClusterCoordinator | None) -> None:
        """A job's overrides that are not among `command_overrides` are its swept values."""
        self.directory_snapshot: DirectorySnapshot | None = None  # set before Hydra creates any directory
        self.sweep_directory: Path | None = None
        self._command_overrides = command_overrides
        self._cluster = cluster
        self._sweep_id = uuid.uuid4().hex
        self._single_run_results: list[JobResult] = []
        self._session_cache: SessionCache | None = None
        self._is_pickled_copy = False

    def __getstate__(self) -> dict[str, Any]:
        """A pickled copy runs one job and is never closed, so it must not keep workers loaded."""
        return vars(self) | {"_cluster": None, "_session_cache": None, "_is_pickled_copy": True}

    def run_hydra_job(self, composed_config: DictConfig) -> float:
        """Return the score that a sweeper optimizes."""
        hydra_config = HydraConfig.get()
        decode_text_escapes(composed_config, _get_job_overrides(hydra_config))
        if hydra_config.mode == RunMode.MULTIRUN:
            return self._run_sweep_job(composed_config, hydra_config)
        result = JobResult(0, [])
        self._single_run_results.append(result)
        self._execute_job(composed_config, hydra_config, result)
        return result.score

    def collect_results(self) -> list[JobResult]:
        """Return the results of all jobs so far, in whichever process they ran."""
        if self.sweep_directory:
            return ResultStore(self.sweep_directory, self._sweep_id).collect_results()
        return self._single_run_results

    def close(self) -> None:
        if self._session_cache:
            self._session_cache.close()

    def _run_sweep_job(self, composed_config: DictConfig, hydra_config: HydraConf) -> float:
        rank_info = read_launcher_environment() if is_submitit_job() and self._is_pickled_copy else None
        if rank_info and rank_info.rank != 0:
            _run_submitit_agent(rank_info, composed_config)
            return math.nan
        overrides = _get_job_overrides(hydra_config)
        swept_overrides = [override for override in overrides if override not in self._command_overrides]
        result = JobResult(hydra_config.job.num, swept_overrides)
        result_store = ResultStore(Path(hydra_config.runtime.cwd, hydra_config.sweep.dir), self._sweep_id)
        print(f"\nJob {result.job_number}: {' '.join(overrides)}", flush=True)
        result_store.save_result(result)  # if this process is killed, the summary lists the job as unfinished
        try:
            self._execute_job(composed_config, hydra_config, result, rank_info)
        except (Exception, SystemExit) as error:  # a user's planner or metric may raise anything
            if _is_submitit_requeue(error):
                raise
            if not isinstance(error, SystemExit):
                traceback.print_exc()
            result.error = f"{type(error).__name__}: {error}"
            print_error(result.error)
            self.close()
        if rank_info and self._cluster:
            self._cluster.shutdown_agents(0 if result.is_finished else 1, result.error)
        result_store.save_result(result)
        return _get_worst_score(hydra_config) if math.isnan(result.score) else result.score

    def _execute_job(
        self, composed_config: DictConfig, hydra_config: HydraConf, result: JobResult, rank_info: RankInfo | None = None
    ) -> None:
        """Run the job and update `result`. `rank_info` is set for a submitit job that has several tasks."""
        debug = False
        try:
            check_shadowed_configs(hydra_config)
            config = validate_config(composed_config)
            debug = config.debug
            configure_logging(debug)
            if rank_info:
                self._cluster = ClusterCoordinator(rank_info, fingerprint_config(config), config.timeout)
            output_directory = _resolve_output_directory(config, hydra_config, result)
            if hydra_config.mode == RunMode.MULTIRUN and not self._is_pickled_copy and self._session_cache is None:
                self._session_cache = SessionCache(result.swept_keys, self._cluster)
            report = run_job(config, output_directory, self._cluster, self._session_cache)
            result.mark_finished(report, has_metric=bool(config.metric))
        except (JobError, OSError) as error:
            result.error = str(error)
            print_exception(error, debug)
        finally:
            if self.directory_snapshot:
                self.directory_snapshot.remove_unused_directories(Path(hydra_config.runtime.output_dir))


def _run_submitit_agent(rank_info: RankInfo, composed_config: DictConfig) -> None:
    try:
        config = validate_config(composed_config)
        run_rank_agent(rank_info, fingerprint_config(config), config.timeout)
    except JobError as error:
        print_error(str(error))


def _is_submitit_requeue(error: BaseException) -> bool:
    """submitit's signal handler raises SystemExit after it requeues the job, which must then record no result."""
    innermost_frame = traceback.extract_tb(error.__traceback__)[-1]
    return isinstance(error, SystemExit) and "submitit" in Path(innermost_frame.filename).parts


def _get_job_overrides(hydra_config: HydraConf) -> list[str]:
    overrides: Any = OmegaConf.to_container(hydra_config.overrides.task)  # unresolved: `${...}` may be a user's text
    return [str(override) for override in overrides]


def _resolve_output_directory(config: JobConfig, hydra_config: HydraConf, result: JobResult) -> Path:
    """Return the job's output directory, and record it in `result`."""
    directory = Path(config.output.dir).expanduser() if config.output.dir else Path(hydra_config.runtime.output_dir)
    if not any(override.lstrip("+~").startswith("output.dir") for override in _get_job_overrides(hydra_config)):
        directory = _find_saved_job_directory(hydra_config) or directory
    if hydra_config.mode == RunMode.MULTIRUN:
        if config.input.path == "-":
            raise JobError("a sweep cannot read standard input once for each job; save it to a file")
        if config.output.dir:
            result.sweep_directory = str(directory.absolute())
            directory = find_job_directory(directory, result.swept_overrides, config)
    result.output_directory = str(directory.absolute())
    return directory


def _find_saved_job_directory(hydra_config: HydraConf) -> Path | None:
    """A job's saved config.yaml resumes the directory that contains it, even if that was moved or copied."""
    if hydra_config.job.config_name not in ("config", CONFIG_FILENAME):
        return None
    for source in hydra_config.runtime.config_sources:
        if source.provider == "command-line" and Path(source.path, MANIFEST_FILENAME).exists():
            return Path(source.path)
    return None


def _get_worst_score(hydra_config: HydraConf) -> float:
    """Return the score of a failed job. A sweeper may stop at NaN."""
    optuna_direction = str(OmegaConf.select(hydra_config.sweeper, "direction"))
    nevergrad_maximizes = OmegaConf.select(hydra_config.sweeper, "optim.maximize")
    return -math.inf if nevergrad_maximizes or optuna_direction.endswith("maximize") else math.inf
