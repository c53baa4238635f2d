"""Job directories and sharded exports that commit ca0eaf2 wrote are resumed and loaded. See README.md."""

import shutil
from contextlib import closing
from pathlib import Path

import pytest
from safetensors.numpy import load_file
from support.command import read_journal_lines, read_json, read_results, run_command, snapshot_directory
from support.in_process_jobs import run_job_in_process
from support.log_capture import capture_warnings

from orchestrator.errors import JobError
from orchestrator.job.session_cache import SessionCache

FIXTURE_DIRECTORY = Path(__file__).parent
STORED_INDICES = [0, 1, 4]
FINISHED_JOB_NAMES = [
    "greedy",
    "sampling",
    "penalties",
    "chat",
    "truncated",
    "beams",
    "score",
    "forward",
    "classify",
    "embed",
    "causal_embed",
    "export_float32",
    "export_int8",
]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Work in a copy of the fixtures."""
    shutil.copytree(FIXTURE_DIRECTORY, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def session_cache():
    with closing(SessionCache(["job"], cluster=None)) as cache:
        yield cache


def run_stored_job(state, job_name, *overrides, session_cache=None):
    """Run the job in the directory `state`/`job_name`, and return its report."""
    overrides = [f"+job={job_name}", "world=1", *overrides]
    return run_job_in_process(Path(state, job_name), *overrides, config_directory="conf", session_cache=session_cache)


def load_results(directory):
    """Read results.jsonl, replacing each reference to a logits file with the logits."""
    records = read_results(directory)
    for record in records:
        if "file" in record:
            record["logits"] = load_file(directory / record.pop("file"))[record.pop("key")].tolist()
    return records


def assert_close(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_close(actual[key], expected[key])
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_close(actual_item, expected_item)
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, abs=1e-4)
    else:
        assert actual == expected


def assert_stored_rows_kept(job_name):
    directory = Path("unfinished", job_name)
    result_lines = (directory / "results.jsonl").read_bytes().splitlines()
    assert [result_lines[index] for index in STORED_INDICES] == sorted(
        read_journal_lines(FIXTURE_DIRECTORY / directory)
    )
    assert read_json(directory / "report.json")["resumed"] == len(STORED_INDICES)


def assert_matches_finished_job(job_name):
    assert_stored_rows_kept(job_name)
    actual_results = load_results(Path("unfinished", job_name))
    expected_results = load_results(FIXTURE_DIRECTORY / "finished" / job_name)
    for actual, expected in zip(actual_results, expected_results, strict=True):
        if "error" in expected:  # the wording of an error is not part of the format
            expected["error"] = actual["error"]
        if job_name == "truncated" and actual["index"] == 2:  # ca0eaf2 did not write this field
            expected["truncated"] = True
        assert_close(actual, expected)


@pytest.mark.parametrize("job_name", FINISHED_JOB_NAMES)
def test_finished_job_opens_unchanged(job_name, capsys):
    directory = Path("finished", job_name)
    snapshot = {path: path.read_bytes() for path in directory.rglob("*.*")}
    with capture_warnings() as messages:
        assert run_stored_job("finished", job_name) == read_json(directory / "report.json")
    assert {path: path.read_bytes() for path in directory.rglob("*.*")} == snapshot
    assert "already finished" in capsys.readouterr().out
    assert any("older version" in message for message in messages) == (job_name in ("causal_embed", "export_int8"))


def test_finished_job_is_rescored_with_label_ids():
    assert read_json(Path("finished/label_ids/report.json"))["metrics"] == {"accuracy": 0}
    assert run_stored_job("finished", "label_ids")["metrics"] == {"accuracy": 0.75}
    assert read_json(Path("finished/label_ids/report.json"))["metrics"] == {"accuracy": 0.75}


@pytest.mark.parametrize("job_name", ["beams", "score", "forward", "classify", "embed", "export_float32"])
def test_unfinished_job_resumes(job_name):
    run_stored_job("unfinished", job_name)
    assert_matches_finished_job(job_name)


def test_unfinished_generation_jobs_resume(session_cache):
    for job_name in ("greedy", "penalties", "chat", "truncated"):
        run_stored_job("unfinished", job_name, session_cache=session_cache)
        assert_matches_finished_job(job_name)
    assert read_json(Path("unfinished/truncated/report.json"))["truncated_rows"] == 2

    # This release refuses a temperature without do_sample, so the job must resume without it.
    run_stored_job("unfinished", "unused_temperature", "generation.temperature=auto", session_cache=session_cache)
    assert_matches_finished_job("unused_temperature")

    # A fix that affects only pending rows mixes nothing: the results are those of a new job.
    run_stored_job("unfinished", "pending_prefill", session_cache=session_cache)
    assert_stored_rows_kept("pending_prefill")
    run_stored_job("new", "pending_prefill", session_cache=session_cache)
    assert read_results(Path("unfinished/pending_prefill")) == read_results(Path("new/pending_prefill"))


def test_unfinished_job_resumes_from_its_saved_config(tmp_path):
    run_command("--config-dir", "unfinished/sampling", "--config-name", "config", cwd=tmp_path)
    assert_matches_finished_job("sampling")


@pytest.mark.parametrize(
    ("job_name", "difference"),
    [
        ("prefill", r"in row 1 \(line 2\), prompt_tokens was 34 and is now 29"),
        ("template_and_ids", r"in row 0 \(line 1\), prompt_tokens was 3 and is now 16"),
        ("causal_embed", 'default pooling is now "lasttoken"'),
        ("export_int8", "int8 quantization is now"),
    ],
)
def test_job_with_outdated_rows_is_refused(job_name, difference):
    snapshot = snapshot_directory(Path("unfinished", job_name))
    with pytest.raises(JobError, match=f"older version.*{difference}.*output.overwrite=true"):
        run_stored_job("unfinished", job_name)
    assert snapshot_directory(Path("unfinished", job_name)) == snapshot


def test_int8_export_loads_and_overwrite_recomputes_outdated_rows():
    report = run_stored_job("unfinished", "export_int8", "output.overwrite=true")

    assert (report["rows"], report["resumed"]) == (6, 0)
    actual_results = read_results(Path("unfinished/export_int8"))
    expected_results = read_results(FIXTURE_DIRECTORY / "finished/export_int8")
    # Only the first token is compared: different rounding may break a tie, after which the sequences diverge.
    for actual, expected in zip(actual_results, expected_results, strict=True):
        assert actual["logprobs"][0] == pytest.approx(expected["logprobs"][0], abs=0.1)
