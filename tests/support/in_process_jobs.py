"""Runs jobs with the driver in the test's process, which saves the command line's start-up time."""

from pathlib import Path

from orchestrator.config.compose import compose_config, validate_config
from orchestrator.job.run import run_job


def run_job_in_process(output_directory, *overrides, config_directory=None, session_cache=None):
    """Return the job's report. Jobs that pass the same `session_cache` share their workers."""
    config = validate_config(compose_config([str(override) for override in overrides], config_directory))
    return run_job(config, Path(output_directory), None, session_cache)
