"""Whole jobs: invalid rows, resume, killed processes, and memory budgets."""

import json
import re
import signal
from contextlib import closing

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from support import command
from support.command import (
    read_journal_lines,
    read_json,
    read_results,
    run_command,
    run_expecting_error,
    snapshot_directory,
    start_command,
    write_rows,
)
from support.in_process_jobs import run_job_in_process
from support.tiny_models import (
    VOCAB_SIZE,
    compute_reference_logits,
    generate_reference,
    get_output_sequences,
    make_prompts,
)

from orchestrator.errors import JobError
from orchestrator.job.session_cache import SessionCache

CONTEXT_LENGTH = 96  # of the tiny GPT-2


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return command.save_with_tokenizer("gpt2", tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_invalid_rows_become_error_records_and_finished_job_is_immutable(tmp_path, model_directory):
    (expected_token_ids,) = generate_reference(model_directory, command.encode_text("Hello"), max_new_tokens=6)
    valid_row = {"id": "007", "prompt": "Hello", "expected": command.decode_tokens(expected_token_ids)}
    invalid_rows_and_errors = [
        ('{"prompt": "broken', "JSON"),
        ({"id": 8}, "has no field 'prompt'; its fields are: id"),
        ({"prompt": " "}, "empty prompt"),
        ({"prompt": "x" * CONTEXT_LENGTH}, f"too long for the model's limit of {CONTEXT_LENGTH}"),
        ({"input_ids": [5, VOCAB_SIZE]}, "ids from 0 to 100"),
        ({"messages": [{"role": "user", "content": "Hi"}]}, "chat template"),
        ({"prompt": "Hi", "generation": {"typical_p": 0.5}}, "typical_p is not supported"),
    ]
    long_prompt_ids = list(range(3, CONTEXT_LENGTH + 1))  # two positions of the context remain
    long_row = {"input_ids": long_prompt_ids, "expected": "?", "generation": {"min_new_tokens": 6}}
    write_rows(tmp_path / "in.jsonl", [valid_row, "", *(row for row, _ in invalid_rows_and_errors), long_row])
    overrides = [f"model.name={model_directory}", "input.path=in.jsonl", "generation.max_new_tokens=6"]
    overrides += ["output.dir=out", "input.reference=expected", "metric=exact_match"]
    output_directory = tmp_path / "out"

    first_run = run_command(*overrides, cwd=tmp_path, expected_status=3)

    results = read_results(output_directory)
    assert [result["index"] for result in results] == list(range(9))
    assert [result["line"] for result in results] == [1, *range(3, 11)]
    assert (results[0]["input"], results[0]["token_ids"]) == (valid_row, expected_token_ids)
    for result, (row, expected_error) in zip(results[1:-1], invalid_rows_and_errors, strict=True):
        assert result["error"].startswith(f"line {result['line']} ")
        assert expected_error in result["error"]
        assert result["input"] == (row if isinstance(row, dict) else {})
        assert "output" not in result
    expected_sequences = generate_reference(model_directory, long_prompt_ids, max_new_tokens=2, min_new_tokens=2)
    assert get_output_sequences(results[-1]) == expected_sequences
    assert results[-1]["finish_reason"] == "length"
    report = read_json(output_directory / "report.json")
    assert (report["rows"], report["errors"], report["cut_by_length"], report["truncated_rows"]) == (9, 7, 2, 0)
    assert report["metrics"] == {"exact_match": pytest.approx(1 / 9)}  # error rows count as mismatches
    assert "exact_match: 0.1111\n7 error rows, 2 answers cut by length" in first_run.stdout

    snapshot = snapshot_directory(output_directory)
    second_run = run_command(*overrides, "strategy=tensor", "world=2", cwd=tmp_path, expected_status=3)
    assert "already finished" in second_run.stdout
    assert "Plan:" not in second_run.stdout

    write_rows(tmp_path / "other.jsonl", [valid_row])
    differences_by_override = {
        "seed=1": "seed was 0 and is now 1",
        "dtype=bfloat16": 'dtype was "float32" and is now "bfloat16"',
        "generation.max_new_tokens=7": "generation.max_new_tokens was 6 and is now 7",
        "input.template='Q: {prompt}'": 'input.template was "{prompt}" and is now "Q: {prompt}"',
        "input.path=other.jsonl": "the input's content was",
        f"model.name={command.save_with_tokenizer('llama', tmp_path / 'llama')}": "weights was",
    }
    message = run_expecting_error(
        "--config-dir", output_directory, "--config-name", "config", *differences_by_override, cwd=tmp_path
    )
    for difference in differences_by_override.values():
        assert difference in message
    assert snapshot_directory(output_directory) == snapshot


def test_truncation_keeps_configured_side_and_is_reported(tmp_path, model_directory, capsys):
    text = "".join(command.CHARACTERS[3:90]) * 2
    write_rows(tmp_path / "in.jsonl", [{"prompt": text}, {"input_ids": command.encode_text(text)}, {"prompt": "short"}])
    overrides = [f"model.name={model_directory}", "input.path=in.jsonl", "generation.max_new_tokens=6"]
    kept_texts = {"left": text[6 - CONTEXT_LENGTH :], "right": text[: CONTEXT_LENGTH - 6]}

    with closing(SessionCache(["input.truncate"], cluster=None)) as session_cache:
        for side, kept_text in kept_texts.items():
            report = run_job_in_process(side, *overrides, f"input.truncate={side}", session_cache=session_cache)

            assert report["truncated_rows"] == 2
            assert "2 truncated rows" in capsys.readouterr().out
            for result, prompt in zip(read_results(tmp_path / side), (kept_text, kept_text, "short"), strict=True):
                assert result["prompt_tokens"] == len(prompt)
                expected = generate_reference(model_directory, command.encode_text(prompt), max_new_tokens=6)
                assert get_output_sequences(result) == expected


def test_out_of_vocabulary_eos_token_does_not_affect_other_rows(tmp_path, model_directory):
    (expected_token_ids,) = generate_reference(model_directory, [5, 6], max_new_tokens=3)
    # In the flattened logits, these index the next row's best token, and a position after the last row.
    eos_token_ids = (VOCAB_SIZE + expected_token_ids[0], 5000)
    first_row, last_row = (
        {"input_ids": [5, 6], "generation": {"eos_token_id": token_id, "min_new_tokens": 2}}
        for token_id in eos_token_ids
    )
    write_rows(tmp_path / "in.jsonl", [first_row, {"input_ids": [5, 6]}, last_row])

    run_job_in_process(
        "out", f"model.name={model_directory}", "input.path=in.jsonl", "generation.max_new_tokens=3", "world=1"
    )

    assert [result["token_ids"] for result in read_results(tmp_path / "out")] == [expected_token_ids] * 3


def test_job_is_refused_if_every_row_is_invalid(tmp_path, model_directory):
    stdin = "".join(json.dumps({"id": index, "question": "Why?"}) + "\n" for index in range(5))

    job = run_command(
        f"model.name={model_directory}", "input.path=-", "output.dir=out", cwd=tmp_path, expected_status=1, stdin=stdin
    )

    assert "has no field 'prompt'; its fields are: id, question" in job.stderr
    assert "input.template" in job.stderr
    assert not job.stdout
    assert not list(tmp_path.rglob("results*"))


def test_resume_after_faults_matches_uninterrupted_run(tmp_path, model_directory):
    prompts = make_prompts(400)
    rows = [{"input_ids": ids, "generation": {"do_sample": index % 2 == 1}} for index, ids in enumerate(prompts)]
    write_rows(tmp_path / "in.jsonl", rows)
    overrides = [f"model.name={model_directory}", "input.path=in.jsonl", "generation.max_new_tokens=16"]
    report = run_job_in_process("uninterrupted", *overrides, "replicas=2", "world=2")
    expected_results = read_results(tmp_path / "uninterrupted")
    assert [(result["index"], result["input"]) for result in expected_results] == list(enumerate(rows))
    for index in range(0, 400, 40):
        expected_sequences = generate_reference(model_directory, prompts[index], max_new_tokens=16)
        assert get_output_sequences(expected_results[index]) == expected_sequences
    assert read_json(tmp_path / "uninterrupted/plan.json")["replicas"] == 2
    assert all(rank["busy"] > 0 for rank in report["ranks"])

    output_directory = tmp_path / "out"
    serial_overrides = [*overrides, "output.dir=out", "batch.max_rows=1"]
    with start_command(*serial_overrides, "strategy=pipeline", "world=2", cwd=tmp_path) as killed_job:
        killed_job.suspend_ranks(output_directory, 3)
        with pytest.raises(JobError, match="Another job is running"):
            run_job_in_process("out", *serial_overrides)
        killed_job.process.kill()
        assert killed_job.wait().exit_status == -signal.SIGKILL  # `wait` also checks that no process remains
    first_lines = read_journal_lines(output_directory)
    with (output_directory / "results.partial.jsonl").open("ab") as journal:
        journal.write(b'{"index": 399, "line": 400, "inp')

    with start_command(*serial_overrides, "strategy=tensor", "world=3", cwd=tmp_path) as interrupted_job:
        interrupted_job.suspend_ranks(output_directory, len(first_lines) + 3)
        interrupted_job.send_interrupt()
        assert interrupted_job.wait().exit_status == 130
        assert "can be resumed" in interrupted_job.stderr

    with start_command(*serial_overrides, "strategy=sequential", "world=3", cwd=tmp_path) as failed_job:
        failed_job.suspend_ranks(output_directory, len(read_journal_lines(output_directory)) + 3)
        failed_job.list_rank_processes()[1].kill()
        assert failed_job.wait().exit_status == 1
        assert "rank 1 was killed by SIGKILL" in failed_job.stderr.splitlines()[-1]

    journal_lines = read_journal_lines(output_directory)
    assert journal_lines[: len(first_lines)] == first_lines
    assert not (output_directory / "results.jsonl").exists()
    assert not (output_directory / "report.json").exists()
    layout_overrides = ["strategy=pipeline", "strategy.tensor=2", "world=4", "batch.max_rows=auto"]
    run_command("--config-dir", output_directory, "--config-name", "config", *layout_overrides, cwd=tmp_path)
    assert read_results(output_directory) == expected_results
    assert read_json(output_directory / "report.json")["resumed"] == len(journal_lines) < 400
    plan = read_json(output_directory / "plan.json")
    assert (plan["strategy"], plan["stages"], plan["tensor"]) == ("pipeline_parallel", 2, 2)


def test_offload_matches_reference_within_memory_budget(tmp_path, capsys):
    model_name = "openai-community/gpt2"
    budget_bytes = 300 << 20
    prompts = ["The capital of France is", "Once upon a time, in a village by the sea,"]
    write_rows(tmp_path / "in.txt", prompts)
    overrides = ["model=gpt2", "input.path=in.txt", "generation.max_new_tokens=5"]

    report = run_job_in_process("out", *overrides, "world=1", f"planner.memory={budget_bytes}")

    assert "offloaded: " in capsys.readouterr().out
    assert "disk" in read_json(tmp_path / "out/plan.json")["device_map"].values()
    assert budget_bytes / 2 < report["ranks"][0]["peak_bytes"] <= budget_bytes
    prompt_token_ids = hf.AutoTokenizer.from_pretrained(model_name)(prompts).input_ids
    expected = [generate_reference(model_name, token_ids, max_new_tokens=5) for token_ids in prompt_token_ids]
    assert [get_output_sequences(result) for result in read_results(tmp_path / "out")] == expected


def test_downcast_weights_stay_within_memory_budget(tmp_path):
    budget_bytes = 170 << 20
    write_rows(tmp_path / "in.txt", ["translate English to German: " + "The house is green. " * 60] * 16)
    overrides = ["model=t5", "input.path=in.txt", "generation.max_new_tokens=4"]

    report = run_job_in_process("out", *overrides, "world=1", "dtype=bfloat16", f"planner.memory={budget_bytes}")

    assert report["ranks"][0]["peak_bytes"] <= budget_bytes


def test_moved_directory_resumes_under_another_strategy(tmp_path, model_directory):
    write_rows(tmp_path / "in.jsonl", [{"input_ids": [5, 6]}, {"input_ids": [7]}])
    overrides = [f"model.name={model_directory}", "input.path=in.jsonl", "generation.max_new_tokens=3", "input.limit=1"]
    run_job_in_process("a", *overrides, "strategy=pipeline", "strategy.tensor=2", "world=2")
    (tmp_path / "a").rename(tmp_path / "b")

    run_command("--config-dir", "b", "--config-name", "config", "strategy=tensor", "input.limit=2", cwd=tmp_path)

    assert read_json(tmp_path / "b/report.json")["resumed"] == 1
    assert len(read_results(tmp_path / "b")) == 2
    assert not (tmp_path / "a").exists()


def test_logits_files_survive_resume_and_are_removed_on_overwrite(tmp_path, model_directory):
    prompts = make_prompts(3)
    output_directory = tmp_path / "out"
    write_rows(tmp_path / "in.jsonl", [{"input_ids": token_ids} for token_ids in prompts])
    overrides = [f"model.name={model_directory}", "input.path=in.jsonl"]
    with closing(SessionCache(["input.limit"], cluster=None)) as session_cache:
        run_job_in_process("out", *overrides, "task=forward", "input.limit=2", session_cache=session_cache)
        run_job_in_process("out", *overrides, "task=forward", session_cache=session_cache)
    for token_ids, result in zip(prompts, read_results(output_directory), strict=True):
        actual = load_file(output_directory / result["file"])[result["key"]]
        expected = compute_reference_logits(model_directory, token_ids[:1], token_ids[1:])
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)

    run_job_in_process("out", *overrides, "task=score", "output.overwrite=true")
    assert not (output_directory / "logits").exists()


def parse_logit_difference(stdout):
    return float(re.findall(r"Largest logit difference: (\S+)", stdout)[0])


def test_verify_reports_agreement_and_logit_difference(tmp_path, model_directory, capsys):
    write_rows(tmp_path / "in.jsonl", [{"input_ids": token_ids} for token_ids in make_prompts(40)])
    overrides = [f"model.name={model_directory}", "input.path=in.jsonl", "mode=verify", "generation.max_new_tokens=8"]

    float32_job = run_command(*overrides, "strategy=tensor", "world=2", "generation.num_beams=2", cwd=tmp_path)
    assert "16 of 16 rows" in float32_job.stdout
    assert parse_logit_difference(float32_job.stdout) < 1e-4
    run_job_in_process("out", *overrides, "dtype=bfloat16")
    assert parse_logit_difference(capsys.readouterr().out) > 1e-3
