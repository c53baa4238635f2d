"""Runs engines and converters in subprocesses, with their output captured."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

REPOSITORY_ROOT = Path(__file__).resolve().parent.parent
PYTHON = Path(sys.executable)
_BASE_ENVIRONMENT = {
    "PYTHONPATH": str(REPOSITORY_ROOT),  # this package is not installed in a baseline's virtual environment
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
}

EnvironmentOverrides = dict[str, str] | None


def _build_environment(overrides: EnvironmentOverrides) -> dict[str, str]:
    return os.environ | _BASE_ENVIRONMENT | (overrides or {})


def run_python_module(
    python: Path,
    arguments: list[str],
    working_directory: Path,
    environment: EnvironmentOverrides = None,
    expect_failure: bool = False,
) -> None:
    """Run `python -m ARGUMENTS`. Exit with its output if the exit status contradicts `expect_failure`."""
    command = [str(python), "-m", *arguments]
    result = subprocess.run(
        command, cwd=working_directory, env=_build_environment(environment), capture_output=True, text=True
    )
    if bool(result.returncode) != expect_failure:
        raise SystemExit(
            f"{result.stdout}{result.stderr}\n{shlex.join(command)} exited with status {result.returncode}"
        )


class LibraryProcess:
    """A `benchmarks.baselines` subprocess. It starts on the first request and is idle between requests."""

    def __init__(self, python: Path = PYTHON, environment: EnvironmentOverrides = None) -> None:
        self._python = python
        self._environment = environment
        self._process: subprocess.Popen[str] | None = None

    def send_request(self, request: dict[str, Any]) -> Any:
        """Send `request` as a line of JSON, and return the decoded response."""
        if self._process is None:
            self._stderr_file = TemporaryFile("w+")  # noqa: SIM115  # closed in `close`
            self._process = subprocess.Popen(
                [self._python, "-P", "-m", "benchmarks.baselines"],
                env=_build_environment(self._environment),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._stderr_file,
                text=True,
            )
        assert self._process.stdout
        print(json.dumps(request), file=self._process.stdin, flush=True)
        response = self._process.stdout.readline()
        if response:
            return json.loads(response)
        exit_status = self._process.wait()
        self._stderr_file.seek(0)
        raise SystemExit(f"{self._stderr_file.read()}\n{request['module']} exited with status {exit_status}")

    def close(self) -> None:
        if self._process:
            self._process.communicate()
            self._stderr_file.close()
        self._process = None
