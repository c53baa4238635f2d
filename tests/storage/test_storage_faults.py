"""An output directory under crashes, corruption, concurrent jobs and file system errors."""

import errno
import fcntl
import json
import os
import random
import resource
import shutil
import stat
import subprocess
import sys
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from support.command import build_environment
from support.log_capture import capture_warnings
from support.synthetic_jobs import (
    IDENTITY,
    JOURNAL_FILENAME,
    OTHER_IDENTITY,
    assert_complete,
    expect_error,
    make_record,
    open_directory,
    run_job,
)

from orchestrator.errors import JobError
from orchestrator.storage import journal
from orchestrator.storage.export_directory import write_export

LOCK_HOLDER_SCRIPT = f"""
import os, pathlib, sys
from orchestrator.storage.output_directory import OutputDirectory

with OutputDirectory(pathlib.Path(sys.argv[1]), {IDENTITY!r}, None, False) as directory:
    directory.begin_run("", None)
    directory.append_records([{make_record(5)!a}])
    if os.fork() == 0:  # a child that outlives the job
        print("ready", flush=True)
    sys.stdin.read()
    os._exit(0)
"""


def make_failing_call(error_number):
    def raise_os_error(*arguments, **options):
        raise OSError(error_number, os.strerror(error_number))

    return raise_os_error


def test_corrupt_line_loses_only_its_row(tmp_path):
    run_job(tmp_path, stop_after=10)
    journal_path = tmp_path / JOURNAL_FILENAME
    journal_path.write_bytes(journal_path.read_bytes().replace(b"3 float32", b"\0\0\xff"))
    assert run_job(tmp_path) == [3]
    assert_complete(tmp_path)


def test_full_disk_error_explains_resume(tmp_path):
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, hard_limit))
    try:
        with pytest.raises(JobError, match=r"Free some space.*to resume"):
            run_job(tmp_path, row_count=100)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    stored_row_count = (tmp_path / JOURNAL_FILENAME).read_bytes().count(b"\n")
    assert stored_row_count > 0
    assert len(run_job(tmp_path, row_count=100)) == 100 - stored_row_count
    assert_complete(tmp_path, 100)


@pytest.mark.parametrize("function_name", ["write", "fsync", "replace"])
@pytest.mark.parametrize("error_number", [errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO], ids=errno.errorcode.get)
def test_write_error_names_cause_and_keeps_rows(tmp_path, function_name, error_number):
    stored_indices = run_job(tmp_path, stop_after=4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, function_name, make_failing_call(error_number))
        with pytest.raises(JobError, match=os.strerror(error_number)) as exception_info:
            run_job(tmp_path)
    assert ("Free some space" in str(exception_info.value)) == (error_number in (errno.ENOSPC, errno.EDQUOT))
    assert sorted(stored_indices + run_job(tmp_path)) == list(range(10))
    assert_complete(tmp_path)


@pytest.mark.parametrize("error_number", [errno.EINVAL, errno.EOPNOTSUPP, errno.ENOSYS], ids=errno.errorcode.get)
@pytest.mark.parametrize("is_affected", [stat.S_ISDIR, bool], ids=["directories", "all files"])
def test_unsupported_fsync_is_ignored(tmp_path, monkeypatch, error_number, is_affected):
    def sync_unless_affected(descriptor):
        if is_affected(os.fstat(descriptor).st_mode):
            make_failing_call(error_number)()

    monkeypatch.setattr(os, "fsync", sync_unless_affected)
    run_job(tmp_path / "job")
    assert_complete(tmp_path / "job")
    write_export(tmp_path / "export", {"config.json": [b"{}"]}, {}, [], overwrite=False)
    assert (tmp_path / "export/config.json").read_bytes() == b"{}"


def test_read_only_directory_opens_only_finished_job(tmp_path, monkeypatch):
    run_job(tmp_path / "finished")
    run_job(tmp_path / "unfinished", stop_after=4)
    open_descriptor = os.open

    def open_read_only(path, flags, *arguments, **options):
        if flags & (os.O_WRONLY | os.O_RDWR):
            make_failing_call(errno.EROFS)()
        return open_descriptor(path, flags, *arguments, **options)

    monkeypatch.setattr(os, "open", open_read_only)
    assert run_job(tmp_path / "finished") is None
    with expect_error(tmp_path / "unfinished", "Read-only file system"):
        run_job(tmp_path / "unfinished")


def replace_with_other_job(path):
    shutil.rmtree(path)
    run_job(path, OTHER_IDENTITY, stop_after=2)


@pytest.mark.parametrize("step", ["append", "append logits", "finalize"])
@pytest.mark.parametrize(
    "remove_directory",
    [shutil.rmtree, lambda path: path.rename(path.with_name("moved")), lambda path: (path / JOURNAL_FILENAME).unlink()],
    ids=["deleted", "moved", "journal deleted"],
)
def test_removed_directory_stops_job_with_accurate_error(tmp_path, monkeypatch, remove_directory, step):
    monkeypatch.setattr(journal, "_SYNC_INTERVAL_SECONDS", 0)
    with open_directory(tmp_path / "out") as directory:
        directory.begin_run("", plan=None)
        directory.append_records([make_record(0)])
        remove_directory(tmp_path / "out")
        with pytest.raises(JobError, match="was deleted or moved") as exception_info:
            if step == "finalize":
                directory.finalize_results(1, on_record=print)
            else:
                directory.append_records([{"index": 1, "logits": np.zeros(2)} if "logits" in step else make_record(1)])
    assert "are kept" not in str(exception_info.value)


def test_job_does_not_finalize_directory_that_another_job_recreated(tmp_path):
    with open_directory(tmp_path / "out") as directory:
        directory.begin_run("", plan=None)
        replace_with_other_job(tmp_path / "out")
        with expect_error(tmp_path / "out", "was deleted or moved"):
            directory.finalize_results(0, on_record=print)


def test_lock_excludes_second_job_and_is_released_on_kill(tmp_path):
    arguments = [sys.executable, "-c", LOCK_HOLDER_SCRIPT, tmp_path]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=build_environment()) as holder:
        assert holder.stdout.readline() == b"ready\n"
        with expect_error(tmp_path, "Another job is running"):
            run_job(tmp_path)
        holder.kill()
        holder.wait()
        assert run_job(tmp_path) == [0, 1, 2, 3, 4, 6, 7, 8, 9]
    assert_complete(tmp_path)


@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP], ids=errno.errorcode.get)
def test_unsupported_lock_warns_and_continues(tmp_path, monkeypatch, error_number):
    monkeypatch.setattr(fcntl, "flock", make_failing_call(error_number))
    with capture_warnings() as messages:
        run_job(tmp_path)
    assert_complete(tmp_path)
    assert "cannot lock" in messages[0]


class SimulatedCrash(BaseException):
    pass


@contextmanager
def crash_at_call(call_index):
    """Fail every file system modification from the one at `call_index` on. As after kill -9, no cleanup succeeds."""
    remaining_calls = call_index

    def wrap_function(function):
        def call_or_crash(*arguments, **options):
            nonlocal remaining_calls
            remaining_calls -= 1
            if remaining_calls < 0:
                raise SimulatedCrash
            return function(*arguments, **options)

        return call_or_crash

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "unlink", "write", "ftruncate", "fsync"):
            patch.setattr(os, name, wrap_function(getattr(os, name)))
        with suppress(SimulatedCrash):
            yield


@pytest.fixture
def disabled_fsync(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


def read_stored_indices(directory):
    for filename in ("results.jsonl", JOURNAL_FILENAME):
        if (directory / filename).exists():
            complete_lines = (directory / filename).read_bytes().split(b"\n")[:-1]
            return {json.loads(line)["index"] for line in complete_lines}
    return set()


@pytest.mark.usefixtures("disabled_fsync")
@pytest.mark.parametrize("identity", [IDENTITY, OTHER_IDENTITY], ids=["raised limit", "overwrite"])
def test_resume_after_crash_at_every_call(tmp_path, identity):
    for call_index in range(70):
        path = tmp_path / str(call_index)
        run_job(path, limit=4)
        is_finished = False
        with crash_at_call(call_index):
            is_finished = bool(run_job(path, identity, overwrite=True))
        if identity is IDENTITY:
            assert read_stored_indices(path) >= {0, 1, 2, 3}
        run_job(path, identity, overwrite=True)
        assert_complete(path, identity=identity)
    assert is_finished, "the loop must cover every call of a whole job"


@pytest.mark.usefixtures("disabled_fsync")
@pytest.mark.parametrize("seed", range(30))
def test_random_crashes_and_truncations_never_lose_or_repeat_rows(tmp_path, seed):
    rng = random.Random(seed)
    journal_path = tmp_path / JOURNAL_FILENAME
    for limit in sorted(rng.choices(range(1, 40), k=8)):
        indices_before = read_stored_indices(tmp_path)
        with crash_at_call(rng.randrange(50)):
            run_job(tmp_path, row_count=30, limit=limit, seed=rng.random())
        assert read_stored_indices(tmp_path) >= indices_before
        if journal_path.exists() and rng.random() < 0.5:
            os.truncate(journal_path, rng.randint(0, journal_path.stat().st_size))
    pending_indices = set(range(30)) - read_stored_indices(tmp_path)
    assert set(run_job(tmp_path, row_count=30) or ()) == pending_indices
    assert_complete(tmp_path, 30)
