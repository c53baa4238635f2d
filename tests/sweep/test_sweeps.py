"""Sweeps: failure isolation, worker reuse, job directories and the summary."""

import csv
import math
import shutil

import yaml
from support.command import (
    REPOSITORY_ROOT,
    read_json,
    read_results,
    run_command,
    run_expecting_error,
    snapshot_directory,
    write_rows,
)
from support.tiny_models import generate_reference, get_output_sequences, make_prompts

from orchestrator.sweep.job_result import JobResult
from orchestrator.sweep.summary import write_summary

PROMPTS = make_prompts(6, max_length=20)
SHORT_GENERATION = {"max_new_tokens": 6}


def read_summary(directory):
    with (directory / "summary.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def write_case_configs(directory, cases):
    """Write `cases` as the global config group `case`, and return the arguments that sweep over it."""
    (directory / "conf/case").mkdir(parents=True)
    for name, config in cases.items():
        (directory / f"conf/case/{name}.yaml").write_text("# @package _global_\n" + yaml.safe_dump(config))
    return ["--config-dir", "conf", "-m", f"+case={','.join(cases)}"]


def test_sweep_reuses_workers_and_continues_after_failures(tmp_path, checkpoint):
    model_directory = checkpoint("t5")
    long_prompt = [7, 8, 9] * 200
    write_rows(tmp_path / "rows.jsonl", [{"input_ids": token_ids, "answer": 1} for token_ids in PROMPTS])
    write_rows(tmp_path / "long.jsonl", [{"input_ids": long_prompt}, "{broken"])
    (tmp_path / "user_metrics.py").write_text("def exit_process(outputs, references):\n    raise SystemExit(0)\n")
    sampling_config = {"generation": SHORT_GENERATION | {"do_sample": True}}
    cases = {
        "greedy": {"generation": SHORT_GENERATION},
        "beams": {"generation": {"num_beams": 4, "max_new_tokens": 20}},
        "refused": {"generation": {"num_return_sequences": 2}},
        "seed1": sampling_config | {"seed": 1},
        "seed2": sampling_config | {"seed": 2},
        "long": {"generation": SHORT_GENERATION, "input": {"path": "long.jsonl"}},
        "exit": {
            "generation": SHORT_GENERATION,
            "input": {"reference": "answer"},
            "metric": "user_metrics.exit_process",
        },
        "seed2_reloaded": sampling_config | {"seed": 2},
    }
    for config in cases.values():
        config["input"] = {"path": "rows.jsonl"} | config.get("input", {})
    arguments = write_case_configs(tmp_path, cases)
    arguments += [f"model.name={model_directory}", "strategy=pipeline", "world=2", "output.dir=out"]

    sweep = run_command(*arguments, cwd=tmp_path, expected_status=1)

    directories = {case: tmp_path / f"out/+case={case}" for case in cases}
    rows = {row["case"]: row for row in read_summary(tmp_path / "out")}
    expected_statuses = dict.fromkeys(cases, "ok") | {"refused": "failed", "long": "error_rows", "exit": "failed"}
    assert {case: row["status"] for case, row in rows.items()} == expected_statuses
    assert "num_return_sequences" in rows["refused"]["error"]
    assert sweep.stderr.splitlines()[-1].startswith("Error: 2 of 8 jobs failed")
    reports = {case: read_json(directories[case] / "report.json") for case in cases if rows[case]["status"] != "failed"}
    assert [case for case, report in reports.items() if report["reused_ranks"]] == ["beams", "seed1", "seed2"]
    for case, report in reports.items():
        assert float(rows[case]["tokens_per_second"]) == report["tokens_per_second"]
        assert int(rows[case]["peak_bytes"]) == max(rank["peak_bytes"] for rank in report["ranks"])
    beams_plan = read_json(directories["beams"] / "plan.json")
    greedy_plan = read_json(directories["greedy"] / "plan.json")
    assert beams_plan["ranks"] == greedy_plan["ranks"]

    results = {case: read_results(directories[case]) for case in reports}
    for case in ("greedy", "beams"):
        expected = [generate_reference(model_directory, ids, **cases[case]["generation"]) for ids in PROMPTS]
        assert [get_output_sequences(result) for result in results[case]] == expected
    expected = generate_reference(model_directory, long_prompt, **SHORT_GENERATION)
    assert get_output_sequences(results["long"][0]) == expected
    assert results["seed2"] == results["seed2_reloaded"] != results["seed1"]
    assert (tmp_path / "out/summary.png").read_bytes().startswith(b"\x89PNG")


def test_random_weights_depend_on_swept_seed(tmp_path, checkpoint):
    overrides = [f"model.name={checkpoint('gpt2')}", "model.init=random", "task=score", "world=1"]

    run_command("-m", *overrides, "input.prompts=[{input_ids:[5,6,7]}]", "seed=1,2", "output.dir=out", cwd=tmp_path)

    logprobs = {read_results(tmp_path / f"out/seed={seed}")[0]["logprob"] for seed in (1, 2)}
    assert len(logprobs) == 2


def test_extended_sweep_runs_only_new_jobs(tmp_path, checkpoint):
    write_rows(tmp_path / "rows.jsonl", [{"input_ids": token_ids} for token_ids in PROMPTS])
    arguments = ["-m", f"model.name={checkpoint('gpt2')}", "input.path=rows.jsonl", "world=1", "output.dir=out"]
    run_command(*arguments, "seed=1", "generation.max_new_tokens=2,3", cwd=tmp_path)
    snapshots = {path: snapshot_directory(path) for path in (tmp_path / "out").iterdir() if path.is_dir()}

    sweep = run_command(*arguments, "generation.max_new_tokens=3,4,2", "seed=2,1", cwd=tmp_path)

    assert sweep.stdout.count("already finished") == len(snapshots) == 2
    assert {path: snapshot_directory(path) for path in snapshots} == snapshots
    rows = read_summary(tmp_path / "out")
    expected_values = [(max_new_tokens, seed) for max_new_tokens in "342" for seed in "21"]
    assert [(row["generation.max_new_tokens"], row["seed"]) for row in rows] == expected_values
    for row in rows:
        saved_config = yaml.safe_load((tmp_path / "out" / row["folder"] / "config.yaml").read_text())
        assert saved_config["generation"]["max_new_tokens"] == int(row["generation.max_new_tokens"])
        assert (saved_config["seed"], row["status"], row["rows"]) == (int(row["seed"]), "ok", "6")


def test_example_sweep_uses_plugins_and_returns_metric_to_hydra(tmp_path):
    example_directory = tmp_path / "example"
    shutil.copytree(REPOSITORY_ROOT / "examples/experiments", example_directory, ignore=shutil.ignore_patterns("runs"))
    (example_directory / "callbacks.py").write_text(
        "from hydra.experimental.callback import Callback\n"
        "class PrintReturnValue(Callback):\n"
        "    def on_job_end(self, config, job_return, **_):\n"
        "        print('returned', job_return.return_value)\n"
    )
    callback_override = "+hydra.callbacks.print_return_value._target_=callbacks.PrintReturnValue"

    sweep = run_command(
        "--config-dir", "conf", "+experiment=beams", "strategy=pipeline", callback_override, cwd=example_directory
    )

    rows = read_summary(example_directory / "runs/beams")
    assert [row["generation.num_beams"] for row in rows] == ["1", "2", "4"]
    assert all(0.5 < float(row["word_overlap"]) < 1 for row in rows)
    return_values = [line.split()[1] for line in sweep.stdout.splitlines() if line.startswith("returned")]
    assert return_values == [row["word_overlap"] for row in rows]
    plan = read_json(example_directory / "runs/beams" / rows[0]["folder"] / "plan.json")
    assert plan["split_points"] == ["encoder.block.3", "decoder.block.3"]


def test_summary_escapes_formulas_and_control_characters(tmp_path, capsys):
    texts = ["=1+1", " @SUM(A1)", "-2+3", "a;=1+1", "\t=1", "$\\frac{$ \x1b[2J 日本"]
    report = {"tokens_per_second": 1.0, "metrics": {"=score": -0.5, "status": math.nan}}
    results = [
        JobResult(
            index, [f"input.template={text}", "+seed=-1"], is_finished=True, report=report | {"first_error": text}
        )
        for index, text in enumerate(texts)
    ]

    write_summary([*results, JobResult(6, [])], tmp_path)

    *rows, unfinished_row = read_summary(tmp_path)
    escaped_texts = ["'=1+1", "' @SUM(A1)", "'-2+3", "a;'=1+1", "'\t'=1", texts[-1]]
    assert [row["input.template"] for row in rows] == escaped_texts
    assert [row["error"] for row in rows] == escaped_texts
    for row in rows:
        assert (row["seed"], row["'=score"], row["status"], row["metrics.status"]) == ("-1", "-0.5", "ok", "")
    assert unfinished_row["status"] == "unfinished"
    assert "\x1b" not in capsys.readouterr().out


def test_unmanaged_summary_is_never_replaced(tmp_path):
    (tmp_path / "summary.csv").write_text("job,salary\n")

    message = run_expecting_error("-m", "world=0,-1", f"hydra.sweep.dir={tmp_path}", cwd=tmp_path)

    assert "summary.csv was not written by orchestrator" in message
    assert (tmp_path / "summary.csv").read_text() == "job,salary\n"
