"""The resume rules of an output directory."""

import json

import pytest
from support.command import read_json, snapshot_directory
from support.synthetic_jobs import (
    JOURNAL_FILENAME,
    OTHER_IDENTITY,
    assert_complete,
    expect_error,
    make_record,
    open_directory,
    run_job,
)

from orchestrator.storage.error_log import write_error_log


@pytest.mark.parametrize("overwrite", [False, True])
def test_same_job_computes_only_pending_rows(tmp_path, overwrite):
    path = tmp_path / "runs" / "a"
    first_indices = run_job(path, stop_after=4)
    assert not (path / "results.jsonl").exists()
    assert sorted(first_indices + run_job(path, overwrite=overwrite)) == list(range(10))
    assert_complete(path)
    snapshot = snapshot_directory(path)
    assert run_job(path, overwrite=overwrite) is None
    assert snapshot_directory(path) == snapshot


@pytest.mark.parametrize("stop_after", [1, None])
def test_different_job_is_refused_or_overwrites_only_managed_files(tmp_path, stop_after):
    run_job(tmp_path, stop_after=stop_after)
    (tmp_path / "notes.txt").write_text("user file")
    with expect_error(tmp_path, 'dtype was "float32" and is now "int8"') as exception_info:
        run_job(tmp_path, OTHER_IDENTITY)
    message = str(exception_info.value)
    assert "generation.top_k was unset and is now 5" in message
    assert "input content" in message
    assert "a" * 64 not in message
    assert run_job(tmp_path, OTHER_IDENTITY, overwrite=True) == list(range(10))
    assert_complete(tmp_path, identity=OTHER_IDENTITY)
    assert (tmp_path / "notes.txt").read_text() == "user file"


def test_different_job_without_rows_is_replaced(tmp_path):
    run_job(tmp_path, stop_after=0)
    (tmp_path / JOURNAL_FILENAME).write_text('{"index": 0, "out')
    run_job(tmp_path, OTHER_IDENTITY)
    assert_complete(tmp_path, identity=OTHER_IDENTITY)


@pytest.mark.parametrize("has_earlier_job", [False, True])
@pytest.mark.parametrize(
    "filename", ["results.jsonl", "plan.json", "report.json", "config.yaml", "orchestrator.json", JOURNAL_FILENAME]
)
def test_unmanaged_file_is_never_replaced(tmp_path, filename, has_earlier_job):
    if has_earlier_job:
        run_job(tmp_path)
    (tmp_path / filename).write_text('{"user": true}')
    with expect_error(tmp_path, f"{filename} was not written by orchestrator"):
        run_job(tmp_path, OTHER_IDENTITY, overwrite=True)


def test_file_created_during_job_is_kept(tmp_path):
    with open_directory(tmp_path) as directory:
        directory.begin_run("", plan=None)
        (tmp_path / "results.jsonl").write_text("user file")
        with expect_error(tmp_path, "not written by orchestrator"):
            directory.finalize_results(0, on_record=print)


def test_resume_rewrites_edited_config_and_keeps_plan(tmp_path):
    run_job(tmp_path, limit=4)
    (tmp_path / "config.yaml").write_text("edited")
    with open_directory(tmp_path) as directory:
        directory.begin_run("new", plan=None)
    assert (tmp_path / "config.yaml").read_text() == "new"
    assert read_json(tmp_path / "plan.json") == {"world": 1}


@pytest.mark.parametrize(
    ("manifest", "message"), [({"format": 2}, "format 2"), ({"format": 1, "results_version": 99}, "results_version=99")]
)
def test_directory_of_newer_release_is_refused(tmp_path, manifest, message):
    (tmp_path / "orchestrator.json").write_text(json.dumps(manifest))
    with expect_error(tmp_path, message):
        run_job(tmp_path, overwrite=True)


def test_limit_can_increase_but_not_drop_rows(tmp_path):
    assert run_job(tmp_path, limit=4) == [0, 1, 2, 3]
    assert run_job(tmp_path, limit=4) is None
    with expect_error(tmp_path, "Set it to 4 or more"):
        run_job(tmp_path, limit=3, overwrite=True)
    assert run_job(tmp_path, limit=20) == [4, 5, 6, 7, 8, 9]
    assert [run_job(tmp_path, limit=limit) for limit in (10, 30, None)] == [None] * 3
    assert_complete(tmp_path)


def test_report_can_be_replaced(tmp_path):
    run_job(tmp_path)
    with open_directory(tmp_path) as directory:
        directory.write_report({"score": float("nan")})
    with open_directory(tmp_path) as directory:
        assert directory.read_finished_report() == {"score": None}


@pytest.mark.parametrize(
    ("indices", "message"), [([0], "is missing row 1"), ([1, 1, 0], "twice"), ([0, 1, 2], "only 2")]
)
def test_finalize_validates_indices(tmp_path, indices, message):
    with open_directory(tmp_path) as directory:
        directory.begin_run("", plan=None)
        directory.append_records([make_record(index) for index in indices])
        with expect_error(tmp_path, message):
            directory.finalize_results(2, on_record=lambda _: None)


def test_unfinished_job_yields_intact_records_in_input_order(tmp_path):
    indices = run_job(tmp_path, stop_after=5)
    with (tmp_path / JOURNAL_FILENAME).open("a") as journal:
        journal.write('{"index": 11, corrupt\n{"index": 12, "torn')
    with open_directory(tmp_path) as directory:
        assert list(directory.iterate_records()) == [make_record(index) for index in indices]


def test_error_log_is_removed_when_job_restarts(tmp_path):
    log_path = write_error_log(tmp_path / "out", "first")
    assert write_error_log(tmp_path / "out", "second") == log_path == tmp_path / "out/error.log"
    assert log_path.read_text().splitlines()[1:] == ["second"]
    run_job(tmp_path / "out")
    assert not log_path.exists()


def test_unmanaged_error_log_is_kept(tmp_path):
    (tmp_path / "error.log").write_text("user file")
    assert write_error_log(tmp_path, "traceback") is None
    run_job(tmp_path)
    assert (tmp_path / "error.log").read_text() == "user file"
