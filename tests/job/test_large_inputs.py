"""A large input is planned from a sample of its rows."""

import time

import pytest
from support import command, tiny_models
from support.command import read_json, read_results, write_rows
from support.in_process_jobs import run_job_in_process

from orchestrator.config.compose import compose_config, validate_config
from orchestrator.data.rows import iterate_rows
from orchestrator.errors import JobError
from orchestrator.job import progress
from orchestrator.job.planning import input_scan
from orchestrator.job.session import Session


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return command.save_with_tokenizer("gpt2", tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def small_exhaustive_scan(monkeypatch):
    monkeypatch.setattr(input_scan, "EXHAUSTIVE_SCAN_ROWS", 4)


def scan_rows(model_directory, rows, *overrides):
    """Return the input's statistics, and the number of rows that were tokenized."""
    config = validate_config(
        compose_config([f"model.name={model_directory}", "generation.max_new_tokens=2", *overrides])
    )
    with Session(config) as session:
        input_processor = session.input_processor
        process_rows = input_processor.process_rows
        processed_rows = []

        def record_rows(rows):
            for processed_row in process_rows(rows):
                processed_rows.append(processed_row)
                yield processed_row

        input_processor.process_rows = record_rows
        return input_scan.scan_input("generate", lambda: iterate_rows(rows), input_processor), len(processed_rows)


def test_sample_includes_longest_row(model_directory):
    rows = ["short"] * 1000
    rows[500] = "x" * 50

    statistics, tokenized_row_count = scan_rows(model_directory, rows)

    assert statistics.row_count == statistics.workload.row_count == 1000
    assert (statistics.workload.max_length, statistics.workload.largest_row_index) == (52, 500)
    assert tokenized_row_count < 50


def test_job_is_refused_only_if_all_rows_are_invalid(model_directory):
    rows = [{"text": "no prompt field"}] * 20
    with pytest.raises(JobError, match="no row can be run"):
        scan_rows(model_directory, rows)
    rows[10] = {"prompt": "valid"}
    assert scan_rows(model_directory, rows)[0].workload.row_count == 1


def test_template_that_applies_only_outside_sample_is_accepted(model_directory):
    rows = [{"input_ids": [5, 6, 7, 8, 9, 10]}] * 20
    with pytest.raises(JobError, match=r"input\.template"):
        scan_rows(model_directory, rows, "input.template='Q: {question}'")
    rows[10] = {"question": "Why?"}
    assert scan_rows(model_directory, rows, "input.template='Q: {question}'")[0].workload


def test_slow_scan_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_SCAN_DELAY_SECONDS", 0.01)
    monkeypatch.setattr(progress, "_SCAN_LOG_FILE_INTERVAL_SECONDS", 0.01)
    with progress.track_rows(iter(range(3)), "Scanning the input") as rows:
        for _ in rows:
            time.sleep(0.02)
    assert "Scanning the input: 1 rows" in capsys.readouterr().err


def test_rows_that_exceed_sampled_plan_are_computed_after_replanning(tmp_path, model_directory, capsys):
    rows = [{"input_ids": [5, 6, 7 + index]} for index in range(12)]
    rows[8]["generation"] = {"num_beams": 24}  # not in the sample, and more sequences than its plan allows
    rows[9]["generation"] = {"max_new_tokens": 5}  # not in the sample, but within the length margin
    rows[10]["generation"] = {"max_new_tokens": 40}
    write_rows(tmp_path / "in.jsonl", rows)
    overrides = [f"model.name={model_directory}", f"input.path={tmp_path / 'in.jsonl'}", "generation.max_new_tokens=3"]

    report = run_job_in_process(tmp_path / "out", *overrides, "world=1", "batch.max_rows=2")

    assert "Planning again for the rows that exceed this plan's limits: 2" in capsys.readouterr().out
    assert (report["rows"], report["errors"]) == (12, 0)
    assert read_json(tmp_path / "out/plan.json")["max_length"] == 43
    for row, result in zip(rows, read_results(tmp_path / "out"), strict=True):
        settings = {"max_new_tokens": 3} | row.get("generation", {})
        expected = tiny_models.generate_reference(model_directory, row["input_ids"], **settings)
        assert tiny_models.get_output_sequences(result) == expected
