"""Jobs under a launcher. Each node is a process on loopback with its own working directory."""

import shutil
import socket
import time
from contextlib import ExitStack, contextmanager

import pytest
import torch
from support import tiny_models
from support.command import read_journal_lines, read_json, read_results, run_command, start_command, write_rows

HEARTBEAT_TIMEOUT_SECONDS = 6
PROMPTS = tiny_models.make_prompts(600)
JOB_ARGS = ["model.name=./model", "input.path=in.jsonl", "output.dir=out", "generation.max_new_tokens=12"]


@pytest.fixture
def node_directories(tmp_path, checkpoint):
    """Both nodes have the model. Only node 0 has the input."""
    directories = [tmp_path / "node0", tmp_path / "node1"]
    for directory in directories:
        shutil.copytree(checkpoint("t5"), directory / "model")
    write_rows(directories[0] / "in.jsonl", [{"input_ids": token_ids} for token_ids in PROMPTS])
    return directories


@contextmanager
def launch_nodes(node_directories, *args, agent_args=()):
    """Start one process per node, with the environment variables that torchrun would set."""
    with ExitStack() as stack:
        # While this socket is bound but not listening, rank 0 can bind its port and no other test is assigned it.
        reservation = stack.enter_context(socket.socket())
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        common_env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(reservation.getsockname()[1]), "WORLD_SIZE": "2"}
        commands = []
        for rank, directory in enumerate(node_directories):
            env = common_env | {"RANK": str(rank), "GROUP_RANK": str(rank)}
            extra_args = agent_args if rank else ()
            commands.append(stack.enter_context(start_command(*args, *extra_args, cwd=directory, env=env)))
        yield commands


def assert_tokens_match_reference(output_directory, model_directory, row_count):
    results = read_results(output_directory)
    assert [result["index"] for result in results] == list(range(row_count))
    for index in range(0, row_count, row_count // 10):
        expected = tiny_models.generate_reference(model_directory, PROMPTS[index], max_new_tokens=12)
        assert tiny_models.get_output_sequences(results[index]) == expected


def test_suspended_node_times_out_and_sweep_resumes_the_job(node_directories, checkpoint):
    output_directory = node_directories[0] / "out/strategy=pipeline"
    serial_args = [
        "strategy=pipeline",
        "batch.max_rows=1",
        f"timeout={HEARTBEAT_TIMEOUT_SECONDS}",
        f"output.dir='{output_directory}'",
    ]
    with launch_nodes(node_directories, *JOB_ARGS, *serial_args) as (driver, agent):
        driver.wait_for_rows(output_directory, 3)
        for process in agent.list_processes():
            process.suspend()
        start_time = time.monotonic()
        assert driver.wait().exit_status == 1
        assert time.monotonic() - start_time < HEARTBEAT_TIMEOUT_SECONDS + 5
        expected = f"rank 1 on {socket.gethostname()} sent no heartbeat within timeout={HEARTBEAT_TIMEOUT_SECONDS} s"
        assert expected in driver.stderr
        for process in agent.list_processes():
            process.resume()
        assert agent.wait().exit_status == 1
    stored_count = len(read_journal_lines(output_directory))

    with launch_nodes(node_directories, "-m", *JOB_ARGS, "strategy=pipeline,tensor") as (driver, agent):
        assert driver.wait().exit_status == agent.wait().exit_status == 0, driver.stderr + agent.stderr
    assert agent.stdout + agent.stderr == ""
    assert [path.name for path in node_directories[1].iterdir()] == ["model"]
    assert read_json(output_directory / "report.json")["resumed"] == stored_count > 0
    expected_layouts = {
        "pipeline": {"replicas": 1, "stages": 2, "tensor": 1},
        "tensor": {"replicas": 2, "stages": 1, "tensor": 1},  # a tensor-parallel group does not span nodes
    }
    for strategy, expected_layout in expected_layouts.items():
        output_directory = node_directories[0] / f"out/strategy={strategy}"
        plan = read_json(output_directory / "plan.json")
        assert {key: plan[key] for key in expected_layout} == expected_layout
        assert all(rank["busy"] > 0 for rank in read_json(output_directory / "report.json")["ranks"])
        assert_tokens_match_reference(output_directory, checkpoint("t5"), len(PROMPTS))


def test_mismatched_overrides_are_rejected(node_directories):
    with launch_nodes(node_directories, *JOB_ARGS, agent_args=["input.path=other.txt", "dtype=bfloat16"]) as commands:
        for command in commands:
            assert command.wait().exit_status == 1
            assert 'disagrees with rank 0 on dtype ("bfloat16", against unset);' in command.stderr
    assert not (node_directories[0] / "out").exists()


def test_mismatched_weights_and_invalid_layouts_are_rejected(node_directories):
    tiny_models.save_model("t5", node_directories[1] / "model", torch.bfloat16)
    sweep_args = ["-m", "strategy=tensor", "replicas=1,2", "world=auto,3"]
    with launch_nodes(node_directories, *sweep_args, *JOB_ARGS) as (driver, agent):
        assert driver.wait().exit_status == agent.wait().exit_status == 1
    assert "a tensor group of 2 ranks would span nodes" in driver.stderr
    assert "asks for 3 ranks, but the launcher started 2" in driver.stderr
    assert "rank 1's copy of ./model differs from rank 0's in weights" in driver.stderr
    assert "4 of 4 jobs failed" in agent.stderr


PROCESS_GROUP_SCRIPT = """
import json, os, sys, threading, psutil, torch, torch.distributed as dist
from orchestrator import JobError, Orchestrator

dist.init_process_group("gloo")
rank = dist.get_rank()
rows = [{"input_ids": token_ids} for token_ids in json.loads(sys.argv[2])]
counter = torch.ones(1)
initial_state = (dict(os.environ), threading.active_count())
with Orchestrator([f"model.name={sys.argv[1]}", "strategy=tensor", "generation.max_new_tokens=12"]) as model:
    report = {"tensor": model.plan["tensor"], "run": model.run(rows)}
    dist.all_reduce(counter)
    report["stream"] = list(model.stream([] if rank else rows))
    try:
        model.run([rows[rank]])
    except JobError as error:
        report["error"] = str(error)
dist.all_reduce(counter)
assert counter == 4
assert not psutil.Process().children()
assert (dict(os.environ), threading.active_count()) == initial_state
with open(f"{rank}.json", "w") as file:
    json.dump(report, file)
dist.destroy_process_group()
"""


def test_python_api_uses_the_callers_process_group(tmp_path, checkpoint):
    (tmp_path / "script.py").write_text(PROCESS_GROUP_SCRIPT)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    prompts = PROMPTS[:5]
    run_command("script.py", checkpoint("llama"), prompts, cwd=tmp_path, program=torchrun)
    expected = [tiny_models.generate_reference(checkpoint("llama"), prompt, max_new_tokens=12) for prompt in prompts]
    reports = [read_json(tmp_path / f"{rank}.json") for rank in range(2)]
    for report in reports:
        assert report["tensor"] == 2
        assert [tiny_models.get_output_sequences(result) for result in report["run"]] == expected
        assert report["stream"] == report["run"]
    assert "rank 1 passed different rows than rank 0" in reports[1]["error"]


def test_sweep_runs_through_submitit_local_executor(node_directories, checkpoint):
    launcher_args = ["hydra/launcher=submitit_local", "hydra.launcher.tasks_per_node=2"]
    run_command("-m", *JOB_ARGS, *launcher_args, "strategy=tensor", "input.limit=10", cwd=node_directories[0])
    sweep_directory = node_directories[0] / "out"
    (plan_path,) = sweep_directory.glob("*/plan.json")
    assert read_json(plan_path)["tensor"] == 2
    assert (sweep_directory / "summary.csv").exists()
    assert_tokens_match_reference(plan_path.parent, checkpoint("t5"), 10)
