"""The command line: its output, the files that it saves, and its errors."""

import json
import shutil
from pathlib import Path

import pytest
import transformers as hf
import yaml
from safetensors.torch import load_file, save_file
from support import command, tiny_models
from support.command import read_json, read_results, run_command, run_expecting_error


def test_readme_command_prints_translation_and_saves_job_files(tmp_path):
    job = run_command("strategy=pipeline", "model=t5", "world=4", cwd=tmp_path)

    assert "Das Haus ist wunderbar." in job.stdout
    assert "pipeline_parallel on 4 ranks" in job.stdout
    assert all("/3 rows" in line for line in job.stderr.splitlines() if line.strip())  # only the progress bar
    (output_directory,) = tmp_path.glob("outputs/*/*")
    assert f"--config-dir {output_directory} --config-name config" in job.stdout
    file_names = {path.name for path in output_directory.iterdir()} - {"orchestrator.json", "orchestrator.lock"}
    assert file_names == {"results.jsonl", "plan.json", "report.json", "config.yaml"}

    config = yaml.safe_load((output_directory / "config.yaml").read_text())
    assert (config["model"]["name"], config["world"]) == ("google-t5/t5-small", 4)

    rows = read_results(output_directory)
    tokenizer = hf.AutoTokenizer.from_pretrained("google-t5/t5-small")
    assert len(rows) == len(config["model"]["samples"]) == 3
    assert rows[0] == {
        "index": 0,
        "line": 1,
        "input": {"prompt": "translate English to German: The house is wonderful."},
        "output": "Das Haus ist wunderbar.",
        "token_ids": tokenizer("Das Haus ist wunderbar.").input_ids,
        "finish_reason": "stop",
        "prompt_tokens": 11,
    }

    plan = read_json(output_directory / "plan.json")
    assert (plan["strategy"], plan["world"], plan["replicas"]) == ("pipeline_parallel", 4, 1)
    layer_ranks = [
        plan["device_map"][f"{stack}.block.{layer}"] for stack in ("encoder", "decoder") for layer in range(6)
    ]
    assert set(layer_ranks) <= {0, 1, 2, 3}
    assert plan["split_points"]
    assert [(rank["rank"], rank["device"]) for rank in plan["ranks"]] == [(rank, "cpu") for rank in range(4)]
    for rank in plan["ranks"]:
        assert 0 < rank["weight_bytes"] + rank["cache_bytes"] <= rank["planned_bytes"] <= rank["budget_bytes"] / 1.1

    report = read_json(output_directory / "report.json")
    expected_values = {
        "format": 1,
        "engine": "native",
        "rows": 3,
        "errors": 0,
        "cut_by_length": 0,
        "resumed": 0,
        "metrics": {},
    }
    assert {key: report[key] for key in expected_values} == expected_values
    assert report["prompt_tokens"] == sum(row["prompt_tokens"] for row in rows)
    assert report["generated_tokens"] == sum(len(row["token_ids"]) for row in rows)
    assert set(report["seconds"]) == {"load", "generate", "total"}
    assert report["tokens_per_second"] == pytest.approx(report["generated_tokens"] / report["seconds"]["generate"])
    assert report["versions"]["transformers"] == hf.__version__
    assert [rank["rank"] for rank in report["ranks"]] == [0, 1, 2, 3]
    assert all(rank["peak_bytes"] > 0 for rank in report["ranks"])
    # Three rows cannot occupy four pipeline stages all the time.
    assert 0 < min(rank["busy"] for rank in report["ranks"]) < 1


@pytest.mark.parametrize(
    ("override", "expected_phrases"),
    [
        ("wrold=2", ["unknown config key wrold", "did you mean world"]),
        ("+input.limt=2", ["unknown config key input.limt", "did you mean input.limit"]),
        ("+planner.headrom=0.2", ["planner.headrom"]),
        ("world=0", ["world is 0"]),
        ("model=t6", ["unknown model 't6'", "smollm2", "model.name"]),
        ("generation.typical_p=0.5", ["generation.typical_p is not supported"]),
    ],
)
def test_invalid_override_is_refused_without_creating_files(tmp_path, override, expected_phrases):
    message = run_expecting_error(override, cwd=tmp_path)
    assert all(phrase in message for phrase in expected_phrases), message
    assert len(message.splitlines()) == 1
    assert not list(tmp_path.iterdir())


def test_invalid_checkpoint_or_job_error_names_cause(tmp_path, checkpoint):
    """The cases are the jobs of one sweep, which avoids starting a process for each."""

    def copy_checkpoint(name):
        return Path(shutil.copytree(checkpoint("gpt2"), tmp_path / name))

    def update_json(path, **changes):
        path.write_text(json.dumps(read_json(path) | changes))

    (copy_checkpoint("no_config") / "config.json").unlink()
    (copy_checkpoint("no_weights") / "model.safetensors").unlink()
    update_json(copy_checkpoint("other_type") / "config.json", model_type="no_such_type")
    update_json(copy_checkpoint("wrong_shape") / "config.json", n_inner=64)
    update_json(copy_checkpoint("typical") / "generation_config.json", typical_p=0.5)
    weights = copy_checkpoint("truncated") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    tensors = load_file(Path(checkpoint("gpt2"), "model.safetensors"))
    del tensors["transformer.h.2.mlp.c_fc.bias"]
    save_file(tensors, copy_checkpoint("no_tensor") / "model.safetensors")

    def make_config(name, **model_values):
        return {"model": {"name": str(tmp_path / name), **model_values}}

    copy_checkpoint("valid")
    cases = [
        (make_config("nowhere"), ["no directory", "nowhere"]),
        (make_config("no_config"), ["has no config.json"]),
        (make_config("no_weights"), ["lacks model.safetensors"]),
        (make_config("other_type"), ["'no_such_type'", "does not know the model type"]),
        (make_config("valid", architecture="GPT2ForNothing"), ["GPT2ForNothing", "LMHeadModel"]),
        (make_config("no_tensor"), ["transformer.h.2.mlp.c_fc.bias is missing"]),
        (make_config("wrong_shape"), ["c_fc.weight", "[40, 160], not [40, 64]"]),
        (make_config("truncated"), ["model.safetensors is truncated"]),
        (make_config("typical"), ["generation.typical_p is not supported", "+generation.typical_p=null"]),
        (make_config("valid") | {"generation": {"penalty_alpha": 0.6}}, ["generation.penalty_alpha is not supported"]),
        (make_config("valid") | {"generation": {"temperature": 0.5}}, ["no effect", "generation.do_sample=true"]),
        (make_config("valid") | {"world": 6}, ["world=6 cannot work", "These world sizes can: 1", "5"]),
        (make_config("valid") | {"input": {"prompts": None, "path": "absent.jsonl"}}, ["absent.jsonl", "No such file"]),
        (make_config("valid") | {"planner": {"memory": "1MiB"}}, ["does not fit", "short by", "planner.memory="]),
    ]
    (tmp_path / "conf/case").mkdir(parents=True)
    for case_index, (config, _) in enumerate(cases):
        config = {"input": {"prompts": [{"input_ids": [5, 6]}]}} | config
        (tmp_path / f"conf/case/c{case_index}.yaml").write_text("# @package _global_\n" + yaml.safe_dump(config))

    sweep = "+case=" + ",".join(f"c{case_index}" for case_index in range(len(cases)))
    stderr = run_expecting_error("--config-dir", "conf", "-m", sweep, "strategy=tensor", "output.dir=out", cwd=tmp_path)

    *messages, summary_message = stderr.split("Error: ")[1:]
    for message, (_, expected_phrases) in zip(messages, cases, strict=True):
        assert all(phrase in message for phrase in expected_phrases), message
    assert f"{len(cases)} of {len(cases)} jobs failed" in summary_message
    assert not list(tmp_path.rglob("results*"))


def test_sweep_with_user_preset_creates_directory_per_job(tmp_path, checkpoint):
    prompts = tiny_models.make_prompts(3)
    name = checkpoint("t5")
    (tmp_path / "conf/model").mkdir(parents=True)
    preset = {"name": name, "samples": [{"input_ids": token_ids} for token_ids in prompts]}
    (tmp_path / "conf/model/mine.yaml").write_text(yaml.safe_dump(preset))
    (tmp_path / "conf/experiment").mkdir()
    (tmp_path / "conf/experiment/short.yaml").write_text(
        "# @package _global_\ndefaults:\n  - override /model: mine\nworld: 2\ngeneration:\n  max_new_tokens: 7\n"
    )

    run_command(
        "--config-dir", "conf", "-m", "+experiment=short", "strategy=pipeline,tensor", "output.dir=out", cwd=tmp_path
    )

    expected = [tiny_models.generate_reference(name, token_ids, max_new_tokens=7) for token_ids in prompts]
    for strategy in ("pipeline", "tensor"):
        output_directory = tmp_path / f"out/strategy={strategy}"
        assert [tiny_models.get_output_sequences(row) for row in read_results(output_directory)] == expected
        plan = read_json(output_directory / "plan.json")
        assert (plan["strategy"], plan["world"]) == (f"{strategy}_parallel", 2)


def test_gpu_plan_requires_only_model_config(tmp_path):
    hf.LlamaConfig(  # Llama-3.1-70B
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=80,
        num_attention_heads=64,
        num_key_value_heads=8,
        vocab_size=128256,
        max_position_embeddings=131072,
        dtype="bfloat16",
    ).save_pretrained(tmp_path / "llama")

    job = run_command(
        "mode=plan",
        "model.name=./llama",
        "world=8",
        "device=cuda",
        "planner.memory=80GiB",
        "output.dir=o",
        cwd=tmp_path,
    )

    for phrase in ("70,553,706,496 parameters", "rank 7  [W", "Device map:", "rows at once", "tokens/s"):
        assert phrase in job.stdout
    plan = read_json(tmp_path / "o/plan.json")
    assert [rank["device"] for rank in plan["ranks"]] == [f"cuda:{rank}" for rank in range(8)]
    assert all(1.1 * rank["planned_bytes"] <= rank["budget_bytes"] == 80 << 30 for rank in plan["ranks"])
    replica_weight_bytes = sum(rank["weight_bytes"] for rank in plan["ranks"]) / plan["replicas"]
    assert replica_weight_bytes == pytest.approx(2 * 70_553_706_496, rel=0.001)
    assert not (tmp_path / "o/results.jsonl").exists()


def test_text_values_round_trip_through_saved_config(tmp_path):
    name = command.save_with_tokenizer("gpt2", tmp_path / "model")
    prompts = ["${world}", "{prompt} {0} }{", "${oc.env:HOME}", "???", "007"]
    prompts_override = "input.prompts=[" + ",".join(f"'{prompt}'" for prompt in prompts) + "]"
    template = r"input.template='${prompt} {{x}}\n\\n'"  # a dollar, a field, literal braces, a newline, a backslash
    run_command(
        "model.name=model",
        prompts_override,
        template,
        "generation.max_new_tokens=5",
        "input.limit=1",
        "output.dir=o",
        cwd=tmp_path,
    )

    other_directory = tmp_path / "other"
    other_directory.mkdir()
    run_command("--config-dir", tmp_path / "o", "--config-name", "config", "input.limit=null", cwd=other_directory)

    assert read_json(tmp_path / "o/report.json")["resumed"] == 1
    assert not list(other_directory.iterdir())
    for row, prompt in zip(read_results(tmp_path / "o"), prompts, strict=True):
        token_ids = command.encode_text(f"${prompt} {{x}}\n\\n")
        (expected_token_ids,) = tiny_models.generate_reference(name, token_ids, max_new_tokens=5)
        assert (row["input"], row["prompt_tokens"]) == ({"prompt": prompt}, len(token_ids))
        assert (row["token_ids"], row["output"]) == (expected_token_ids, command.decode_tokens(expected_token_ids))


def test_user_config_overrides_packaged_config_or_is_refused(tmp_path):
    (tmp_path / "conf/model").mkdir(parents=True)
    (tmp_path / "conf/model/t5.yaml").write_text("name: ./my-own-t5")

    assert "no directory ./my-own-t5" in run_expecting_error("--config-dir", "conf", cwd=tmp_path)
    assert f"shadows {tmp_path}/conf/model/t5.yaml" in run_expecting_error(
        f"hydra.searchpath=[{tmp_path}/conf]", cwd=tmp_path
    )
    assert "no config directory absent" in run_expecting_error("--config-dir", "absent", cwd=tmp_path)


@pytest.mark.parametrize(("argument", "expected_status"), [("--help", 0), ("wrold=2", 1), ("+wrold=2", 1)])
def test_help_and_unknown_key_import_no_large_library(tmp_path, monkeypatch, argument, expected_status):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    job = run_command(argument, cwd=tmp_path, expected_status=expected_status)

    imported_modules = {line.rpartition("|")[2].strip() for line in job.stderr.splitlines()}
    assert "hydra" in imported_modules
    assert not imported_modules & {"numpy", "torch", "transformers", "huggingface_hub", "matplotlib"}
    assert len(job.stdout.splitlines()) < 40


def test_resume_without_remaining_rows_keeps_timings(tmp_path, checkpoint):
    overrides = [f"model.name={checkpoint('gpt2')}", "input.prompts=[{input_ids:[5,6]}]", "world=1", "output.dir=o"]
    run_command(*overrides, "input.limit=1", cwd=tmp_path)
    first_report = read_json(tmp_path / "o/report.json")

    run_command(*overrides, cwd=tmp_path)

    assert first_report["tokens_per_second"] > 0
    assert read_json(tmp_path / "o/report.json") == first_report | {"resumed": 1}
