"""The Python API: lazy streams, threads, forks, and the caller's process state."""

import json
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, count, cycle, islice

import psutil
import pytest
from support import tiny_models
from support.command import run_command

from orchestrator import JobError, Orchestrator

PROMPTS = tiny_models.make_prompts(7, max_length=10)
MAX_PREFETCHED_ROWS = 3000


@pytest.fixture(scope="module")
def model(checkpoint):
    overrides = [f"model.name={checkpoint('gpt2')}", "generation.max_new_tokens=3", "world=2", "replicas=2"]
    with Orchestrator(overrides) as model:
        yield model


@pytest.fixture(scope="module")
def expected_tokens(checkpoint):
    return [tiny_models.generate_reference(checkpoint("gpt2"), prompt, max_new_tokens=3)[0] for prompt in PROMPTS]


def cycle_rows(start=0):
    return ({"input_ids": token_ids} for token_ids in islice(cycle(PROMPTS), start, None))


def get_token_ids(results):
    return [result["token_ids"] for result in results]


@pytest.mark.parametrize("make_rows", [cycle_rows, lambda: cycle([{"no": "prompt"}])], ids=["valid", "invalid"])
def test_infinite_stream_is_ordered_with_bounded_prefetch(model, make_rows):
    read_counter = count()
    rows = (row for row, _ in zip(chain([{"input_ids": [5]}], make_rows()), read_counter, strict=False))
    for index, result in enumerate(islice(model.stream(rows), 2 * MAX_PREFETCHED_ROWS)):
        assert result["index"] == index
    assert 2 * MAX_PREFETCHED_ROWS <= next(read_counter) < 3 * MAX_PREFETCHED_ROWS


def test_streams_can_be_interleaved(model, expected_tokens):
    first_stream = model.stream(cycle_rows())
    second_stream = model.stream(cycle_rows(start=1))
    assert get_token_ids(islice(first_stream, 7)) == expected_tokens
    assert get_token_ids(model.run(islice(cycle_rows(start=2), 5))) == expected_tokens[2:]
    assert get_token_ids(islice(second_stream, 6)) == expected_tokens[1:]
    assert get_token_ids(islice(first_stream, 700)) == expected_tokens * 100


def test_stream_can_consume_another_stream(model, expected_tokens):
    outer_stream = model.stream(result["input"] for result in model.stream(cycle_rows()))
    assert get_token_ids(islice(outer_stream, 700)) == expected_tokens * 100


def test_concurrent_calls_return_their_own_results(model, expected_tokens):
    with ThreadPoolExecutor(3) as pool:
        actual = pool.map(lambda start: get_token_ids(model.run(islice(cycle_rows(start), 280))), range(3))
    assert list(actual) == [(expected_tokens[start:] + expected_tokens[:start]) * 40 for start in range(3)]


def test_input_error_fails_only_its_own_call(model, expected_tokens):
    is_reading = threading.Event()

    def generate_failing_rows():
        yield from islice(cycle_rows(start=3), 600)
        is_reading.set()
        time.sleep(0.2)  # the main thread's call starts meanwhile
        raise ZeroDivisionError

    open_stream = model.stream(cycle_rows())
    assert get_token_ids(islice(open_stream, 7)) == expected_tokens
    with ThreadPoolExecutor(1) as pool:
        failing_call = pool.submit(model.run, generate_failing_rows())
        assert is_reading.wait(60)
        assert get_token_ids(model.run(islice(cycle_rows(), 7))) == expected_tokens
    assert isinstance(failing_call.exception(), ZeroDivisionError)
    assert get_token_ids(islice(open_stream, 2800)) == expected_tokens * 400


def test_rank_crash_ends_open_streams_and_next_call_reloads(model, expected_tokens):
    model.run([])
    unstarted_stream = model.stream(cycle_rows())
    open_stream = model.stream(cycle_rows())
    next(open_stream)
    rank_processes = [process for child in psutil.Process().children() for process in child.children()]
    max(rank_processes, key=lambda process: process.create_time()).send_signal(signal.SIGSEGV)
    with pytest.raises(JobError, match="was killed by SIGSEGV") as raised:
        model.run(cycle_rows())
    assert "in run_until_killed" in raised.value.traceback_text
    assert raised.value.__notes__ == [raised.value.traceback_text]
    with pytest.raises(JobError, match=r"another call raised .*SIGSEGV"):
        list(islice(open_stream, MAX_PREFETCHED_ROWS))
    assert get_token_ids(islice(unstarted_stream, 7)) == expected_tokens


HYDRA_APP_SCRIPT = """
import gc, glob, json, logging, os, random, signal, sys, threading
import hydra, numpy, psutil, torch, transformers
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from orchestrator import JobError, Orchestrator

transformers.AutoTokenizer, transformers.AutoConfig  # their imports' side effects are not under test
ROWS = [{"input_ids": [5, 6]}]

def capture_state():
    return {
        "environment": dict(os.environ),
        "paths": (os.getcwd(), list(sys.path), sorted(os.listdir())),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "logging": [(log.level, list(log.handlers)) for log in map(logging.getLogger, (None, "transformers"))],
        "random": (random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype()),
        "hydra": (GlobalHydra.instance().hydra, HydraConfig.get().job.name, hydra.compose("app").length),
        "threads": threading.enumerate(),
        "processes": psutil.Process().children(),
    }

def print_error(name, function):
    try:
        function()
    except JobError as error:
        print_value(name, str(error))

def print_value(name, value):
    print(json.dumps([name, value]), flush=True)

def fork_and_exit(model, stream):
    child_pid = os.fork()
    if child_pid == 0:
        print_error("run_in_child", lambda: model.run(ROWS))
        print_error("stream_in_child", lambda: list(stream))
        model.close()
        sys.exit(0)  # runs the inherited finalizers
    os.waitpid(child_pid, 0)

@hydra.main("conf", "app", version_base="1.3")
def main(config):
    initial_state = capture_state()
    with Orchestrator(config.section) as model:
        print_value("token_ids", model.run(ROWS)[0]["token_ids"])
        stream = model.stream(ROWS)
    print_error("stream_after_close", lambda: next(stream))

    model = Orchestrator(["world=1", "model.init=random", "generation.min_new_tokens=4", "+length=four"], "conf")
    stream = model.stream(ROWS * 999)
    next(stream)
    fork_and_exit(model, stream)
    print_value("token_count_after_fork", len(model.run(ROWS)[0]["token_ids"]))
    print_value("weight_files_after_fork", len(glob.glob(os.environ["TMPDIR"] + "/orchestrator-*/*.safetensors")))
    del model, stream  # without `close`
    gc.collect()
    print_value("changed_state", [name for name, value in capture_state().items() if value != initial_state[name]])

main()
"""


def test_hydra_app_without_main_guard_keeps_its_state_and_can_fork(tmp_path, checkpoint):
    model_name = checkpoint("gpt2")
    section = {"model": {"name": model_name}, "generation": {"max_new_tokens": "${length}"}}
    files = {
        "app.py": HYDRA_APP_SCRIPT,
        "conf/app.yaml": json.dumps({"length": 3, "section": section}),
        "conf/model/t5.yaml": f"name: {model_name}",
        "conf/length/four.yaml": "# @package generation\nmax_new_tokens: 4",
    }
    for path, text in files.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    (tmp_path / "tmp").mkdir()

    command = run_command(cwd=tmp_path, program=["app.py"], env={"TMPDIR": str(tmp_path / "tmp")})

    values = dict(map(json.loads, command.stdout.splitlines()))
    assert values["token_ids"] == tiny_models.generate_reference(model_name, [5, 6], max_new_tokens=3)[0]
    assert "closed before this call ended" in values["stream_after_close"]
    assert "cannot be used after os.fork()" in values["run_in_child"]
    assert "cannot be used after os.fork()" in values["stream_in_child"]
    assert values["token_count_after_fork"] == 4
    assert values["weight_files_after_fork"] == 1
    assert values["changed_state"] == []
