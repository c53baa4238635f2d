"""Drives an OutputDirectory as a job does, with synthetic records instead of a model."""

import json
import random
from contextlib import contextmanager

import pytest

from orchestrator.errors import JobError
from orchestrator.storage.output_directory import OutputDirectory
from support.command import snapshot_directory

IDENTITY = {"dtype": "float32", "stop": ("a", "b"), "input content": "a" * 64}
OTHER_IDENTITY = {"dtype": "int8", "stop": ("a", "b"), "input content": "b" * 64, "generation.top_k": 5}
JOURNAL_FILENAME = "results.partial.jsonl"


def make_record(index, identity=IDENTITY):
    return {"index": index, "output": f"é\u2028\x85\n{index} {identity['dtype']}"}


def open_directory(path):
    return OutputDirectory(path, IDENTITY, limit=None, overwrite=False)


def run_job(path, identity=IDENTITY, row_count=10, limit=None, overwrite=False, stop_after=None, seed=0):
    """Append the pending rows in random order, and return their indices. Return None if the job was finished."""
    row_count = min(row_count, limit or row_count)
    with OutputDirectory(path, identity, limit, overwrite) as directory:
        if directory.read_finished_report() is not None:
            return None
        directory.begin_run("seed: 0\n", {"world": 1})
        pending_indices = [index for index in range(row_count) if not directory.is_row_stored(index)]
        assert directory.resumed_row_count == row_count - len(pending_indices)
        indices = random.Random(seed).sample(pending_indices, len(pending_indices))[:stop_after]
        for start in range(0, len(indices), 3):
            directory.append_records([make_record(index, identity) for index in indices[start : start + 3]])
        if stop_after is None:
            records = []
            directory.finalize_results(row_count, records.append)
            directory.write_report({"rows": len(records)})
            assert records == list(directory.iterate_records())
        return sorted(indices)


def assert_complete(path, row_count=10, identity=IDENTITY):
    lines = (path / "results.jsonl").read_text(encoding="utf-8").splitlines()
    assert [json.loads(line) for line in lines] == [make_record(index, identity) for index in range(row_count)]
    assert json.loads((path / "report.json").read_text()) == {"rows": row_count}
    assert not (path / JOURNAL_FILENAME).exists()


@contextmanager
def expect_error(path, message):
    """Expect a JobError that matches `message` and leaves the directory `path` unchanged."""
    snapshot = snapshot_directory(path)
    with pytest.raises(JobError, match=message) as exception_info:
        yield exception_info
    assert snapshot_directory(path) == snapshot
