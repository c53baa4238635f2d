"""What a failed job leaves behind: error.log, debug output, and no directory of its own."""

import json
import shutil
import subprocess
import sys

import pytest
from support.command import TIMEOUT_SECONDS, build_environment, read_json, run_expecting_error, write_rows

from orchestrator.entrypoints.hydra_directories import DirectorySnapshot

FAILING_MODEL_SOURCE = """
import logging, sys, torch, transformers

class FailingConfig(transformers.GPT2Config):
    model_type = "failing"

class FailingModel(transformers.GPT2LMHeadModel):
    config_class = FailingConfig

    def forward(self, *args, **kwargs):
        for _ in range(2):
            logging.getLogger("orchestrator").warning("a rank's warning")
        print("a library's output", file=sys.stderr, flush=True)
        return torch.nn.Linear(3, 3)(torch.ones(4))
"""


def test_rank_traceback_goes_to_error_log_and_with_debug_to_stderr(tmp_path, checkpoint):
    model_directory = shutil.copytree(checkpoint("gpt2"), tmp_path / "model")
    (model_directory / "failing.py").write_text(FAILING_MODEL_SOURCE)
    auto_map = {"AutoConfig": "failing.FailingConfig", "AutoModelForCausalLM": "failing.FailingModel"}
    config_fields = {"model_type": "failing", "architectures": ["FailingModel"], "auto_map": auto_map}
    config_path = model_directory / "config.json"
    config_path.write_text(json.dumps(read_json(config_path) | config_fields))
    write_rows(tmp_path / "in.jsonl", [{"input_ids": [5, 6, 7]}])
    job_args = ["model.name=./model", "model.trust_remote_code=true", "engine=transformers", "task=score", "world=1"]

    process = subprocess.run(
        [sys.executable, "-m", "orchestrator", "-m", "debug=false,true", "input.path=in.jsonl", *job_args],
        cwd=tmp_path,
        env=build_environment() | {"HF_MODULES_CACHE": str(tmp_path / "modules")},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )

    assert process.returncode == 1
    default_output, debug_output = process.stdout.split("\nJob 1: debug=True ")
    (log_path,) = tmp_path.glob("multirun/*/*/0/error.log")
    assert "Error: rank 0 failed: RuntimeError: " in default_output
    assert str(log_path.relative_to(tmp_path)) in default_output
    assert default_output.count("Note: a rank's warning") == 1
    for debug_text in ("Traceback", "a library's output"):
        assert debug_text not in default_output
        assert debug_text in debug_output
    for traceback_text in (log_path.read_text(), debug_output):
        assert "return torch.nn.Linear(3, 3)(torch.ones(4))" in traceback_text


def test_rejected_job_keeps_existing_empty_directories(tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    run_expecting_error("hydra.run.dir=a/b/c/run", "batch.max_rows=-1", cwd=tmp_path)
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "a", tmp_path / "a/b"]


@pytest.mark.parametrize(
    ("existing", "root", "job_directory", "expected_remaining"),
    [
        ("a/run", "a/run", "a/run", {"a", "a/run"}),
        ("a", "a/sweep", "a/sweep/x/0", {"a"}),
        ("sweep/old", "sweep", "sweep/0", {"sweep", "sweep/old"}),
        ("sweep/x/0", "sweep", "sweep/x/0", {"sweep", "sweep/x", "sweep/x/0"}),
    ],
)
def test_only_new_directories_are_removed(tmp_path, existing, root, job_directory, expected_remaining):
    (tmp_path / existing).mkdir(parents=True)
    snapshot = DirectorySnapshot(tmp_path / root)
    (tmp_path / job_directory).mkdir(parents=True, exist_ok=True)
    snapshot.remove_unused_directories(tmp_path / job_directory)
    assert {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*")} == expected_remaining
