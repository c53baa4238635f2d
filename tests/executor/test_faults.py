"""Jobs whose processes are killed, suspended or interrupted.

FAULTS=50 injects a longer series of faults, and FAULTS_MODEL selects the model for it.
"""

import json
import os
import random
import signal
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
from support import tiny_models
from support.command import (
    read_journal_lines,
    read_json,
    read_results,
    run_command,
    start_command,
    wait_until,
    write_rows,
)

from orchestrator import JobError, Orchestrator

MODEL_NAME = os.environ.get("FAULTS_MODEL")
HEARTBEAT_TIMEOUT_SECONDS = 10 if MODEL_NAME else 3  # also bounds the time to load weights
TIMEOUT_ARG = f"timeout={HEARTBEAT_TIMEOUT_SECONDS}"
EXIT_TIMEOUT_SECONDS = 3  # for interpreter shutdown on a busy machine
LAYOUTS = [
    ["strategy=pipeline", "world=2"],
    ["strategy=tensor", "world=2"],
    ["strategy=sequential", "world=3"],
    ["replicas=2", "world=2"],
    ["strategy=pipeline", "strategy.tensor=2", "world=4"],
]


class ExpectedExit(NamedTuple):
    exit_status: int
    message: str
    max_seconds: float = 5


def kill_rank(command, rng):
    rank_processes = command.list_rank_processes()
    rank = rng.randrange(len(rank_processes))
    signal_number = rng.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGSEGV])
    rank_processes[rank].send_signal(signal_number)
    return ExpectedExit(1, f"rank {rank} was killed by {signal_number.name}")


def suspend_rank(command, rng):
    rank_processes = command.list_rank_processes()
    rank = rng.randrange(len(rank_processes))
    rank_processes[rank].suspend()
    message = f"rank {rank} sent no heartbeat within {TIMEOUT_ARG} s"
    return ExpectedExit(1, message, HEARTBEAT_TIMEOUT_SECONDS + EXIT_TIMEOUT_SECONDS)


def kill_driver(command, rng):
    rank_processes = command.list_rank_processes()
    if rank_processes and rng.random() < 0.5:
        fork_server = rank_processes[0].parent()
        rng.choice([*rank_processes, fork_server]).suspend()
    command.process.kill()
    return ExpectedExit(-signal.SIGKILL, "")


def interrupt_driver(command, rng):
    send_signal = rng.choice([command.send_interrupt, command.process.terminate])
    send_signal()
    return ExpectedExit(130, "can be resumed")


FAULT_INJECTORS = [kill_rank, suspend_rank, kill_driver, interrupt_driver]


def assert_no_named_shared_memory(command):
    """A file in /dev/shm would outlive SIGKILL, and count against a container's 64 MiB limit."""
    for process in command.list_processes():
        assert "/dev/shm/" not in Path(f"/proc/{process.pid}/maps").read_text()
        assert not [file.path for file in process.open_files() if file.path.startswith("/dev/shm/")]


def write_prompts(directory, row_count, **options):
    prompts = tiny_models.make_prompts(row_count, **options)
    write_rows(directory / "in.jsonl", [{"input_ids": token_ids} for token_ids in prompts])


def test_random_faults_neither_lose_nor_duplicate_rows(tmp_path, checkpoint):
    fault_count = int(os.environ.get("FAULTS", len(FAULT_INJECTORS)))
    rng = random.Random(9)
    rows_per_fault = 200 if MODEL_NAME else 1500  # enough that the job is unfinished when its fault is injected
    write_prompts(tmp_path, rows_per_fault * (fault_count + 1), max_length=20)
    job_args = [f"model.name={MODEL_NAME or checkpoint('t5')}", "input.path=in.jsonl", "generation.max_new_tokens=12"]
    output_directory = tmp_path / "out"
    injectors = rng.sample(FAULT_INJECTORS, len(FAULT_INJECTORS))
    injectors += rng.choices(FAULT_INJECTORS, k=fault_count - len(injectors))
    journal_lines = []

    for inject_fault in injectors:
        layout = rng.choice(LAYOUTS)
        limit_arg = f"input.limit={len(journal_lines) + rows_per_fault}"
        serial_args = [*job_args, *layout, limit_arg, "batch.max_rows=1", TIMEOUT_ARG, "output.dir=out"]
        with start_command(*serial_args, cwd=tmp_path) as command:
            if inject_fault in (kill_driver, interrupt_driver) and rng.random() < 0.3:  # during start-up
                wait_until(psutil.Process(command.process.pid).children, "the fork server")
                time.sleep(rng.uniform(0, 3))
            else:
                command.wait_for_rows(output_directory, len(journal_lines) + rng.randint(1, 10))
                assert_no_named_shared_memory(command)
                time.sleep(rng.uniform(0, 0.05))
            expected = inject_fault(command, rng)
            start_time = time.monotonic()
            command.wait()  # also asserts that no process remains
            elapsed_seconds = time.monotonic() - start_time
        previous_lines = journal_lines
        journal_lines = read_journal_lines(output_directory)
        print(inject_fault.__name__, *layout, f"{elapsed_seconds:.2f} s", len(journal_lines), command.stderr.strip())
        assert command.exit_status == expected.exit_status
        assert elapsed_seconds < expected.max_seconds
        assert expected.message in command.stderr
        assert journal_lines[: len(previous_lines)] == previous_lines
        assert len({json.loads(line)["index"] for line in journal_lines}) == len(journal_lines)

    # The two jobs run concurrently, which also tests that they do not interfere.
    with start_command(*job_args, limit_arg, "output.dir=reference", cwd=tmp_path) as reference_command:
        run_command(*job_args, limit_arg, "output.dir=out", cwd=tmp_path)
        assert reference_command.wait().exit_status == 0
    assert read_results(output_directory) == read_results(tmp_path / "reference")
    assert read_json(output_directory / "report.json")["resumed"] == len(journal_lines)


def test_suspended_replica_times_out_while_another_makes_progress(tmp_path, checkpoint):
    write_prompts(tmp_path, 6000)
    output_directory = tmp_path / "out"
    job_args = [f"model.name={checkpoint('gpt2')}", "input.path=in.jsonl", "generation.max_new_tokens=40"]
    layout_args = ["replicas=2", "world=2", "batch.max_rows=1"]
    with start_command(*job_args, *layout_args, TIMEOUT_ARG, "output.dir=out", cwd=tmp_path) as command:
        command.wait_for_rows(output_directory, 3)
        command.list_rank_processes()[1].suspend()
        time.sleep(HEARTBEAT_TIMEOUT_SECONDS / 2)
        midway_row_count = len(read_journal_lines(output_directory))
        command.process.wait(HEARTBEAT_TIMEOUT_SECONDS / 2 + EXIT_TIMEOUT_SECONDS)
        assert command.wait().exit_status == 1
    assert "rank 1 sent no heartbeat" in command.stderr
    assert midway_row_count < len(read_journal_lines(output_directory)) < 5000


def test_suspended_rank_does_not_block_the_drivers_send(checkpoint):
    initial_processes = set(psutil.Process().children(recursive=True))
    with Orchestrator([f"model.name={checkpoint('t5')}", "world=1", TIMEOUT_ARG, "batch.max_rows=128"]) as model:
        (fork_server,) = set(psutil.Process().children()) - initial_processes
        fork_server.children()[0].suspend()
        with pytest.raises(JobError, match="rank 0 sent no heartbeat"):
            model.run([{"input_ids": [5] * 2000}] * 256)  # exceeds the socket buffer
    assert set(psutil.Process().children(recursive=True)) <= initial_processes


def test_random_weights_are_removed_when_the_driver_is_killed(tmp_path, checkpoint):
    write_prompts(tmp_path, 1500)
    job_args = [f"model.name={checkpoint('t5')}", "model.init=random", "input.path=in.jsonl", "output.dir=out"]
    env = {"TMPDIR": str(tmp_path)}
    with start_command(*job_args, "world=1", "batch.max_rows=1", cwd=tmp_path, env=env) as command:
        command.suspend_ranks(tmp_path / "out", 1)
        assert list(tmp_path.glob("orchestrator-*/*.safetensors"))
        command.process.kill()
        command.wait()
    assert not list(tmp_path.glob("orchestrator-*"))
