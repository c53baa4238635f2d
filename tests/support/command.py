"""Runs `python -m orchestrator` in a subprocess, and reads its output directory."""

import json
import os
import signal
import string
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import tokenizers
import transformers as hf

from support import tiny_models

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
TIMEOUT_SECONDS = 120  # only a hang reaches it
_SPECIAL_TOKENS = ["<pad>", "</s>", "<s>"]
CHARACTERS = [*_SPECIAL_TOKENS, *string.printable[: tiny_models.VOCAB_SIZE - len(_SPECIAL_TOKENS)]]
"""The vocabulary of `save_with_tokenizer`, by token id."""


def build_environment():
    """Return the environment with the repository first on PYTHONPATH."""
    python_paths = filter(None, [str(REPOSITORY_ROOT), os.getenv("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(python_paths)}


class CommandProcess:
    """A running command. `wait` sets `exit_status`, `stdout` and `stderr`."""

    def __init__(self, arguments, cwd, env=None, program=("-m", "orchestrator")):
        self.process = subprocess.Popen(
            [sys.executable, *program, *map(str, arguments)],
            cwd=cwd,
            env=build_environment() | (env or {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            start_new_session=True,  # the session id identifies all descendants, including orphans
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell ignores SIGINT
        )

    def wait(self, stdin=None):
        """Wait for the exit, and assert that no traceback was printed and no descendant is left."""
        self.stdout, self.stderr = self.process.communicate(stdin, TIMEOUT_SECONDS)
        self.exit_status = self.process.returncode
        assert "Traceback" not in self.stdout + self.stderr, self.stderr
        wait_until(lambda: not self.list_processes(), "the job's processes to exit", timeout_seconds=20)
        return self

    def list_processes(self):
        """Return the live processes in the command's session."""
        processes = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if os.getsid(process.pid) == self.process.pid and process.status() != psutil.STATUS_ZOMBIE:
                    processes.append(process)
        return processes

    def list_rank_processes(self):
        """Return the worker processes in rank order."""
        (fork_server,) = psutil.Process(self.process.pid).children()
        return sorted(fork_server.children(), key=lambda process: (process.create_time(), process.pid))

    def wait_for_rows(self, output_directory, row_count):
        """Wait until the journal has `row_count` rows, and assert that the command is still running."""
        wait_until(
            lambda: len(read_journal_lines(output_directory)) >= row_count or self.process.poll() is not None,
            f"{row_count} rows",
        )
        assert self.process.poll() is None, self.wait().stderr

    def suspend_ranks(self, output_directory, row_count):
        """Suspend the ranks once the journal has `row_count` rows, so that the job cannot finish."""
        self.wait_for_rows(output_directory, row_count)
        for process in self.list_rank_processes():
            process.suspend()

    def send_interrupt(self):
        os.killpg(self.process.pid, signal.SIGINT)  # to the process group, like Ctrl-C in a terminal


@contextmanager
def start_command(*arguments, cwd, **options):
    """Yield a `CommandProcess`, and kill its remaining processes on exit."""
    job = CommandProcess(arguments, cwd, **options)
    try:
        yield job
    finally:
        for process in job.list_processes():
            with suppress(psutil.Error):
                process.kill()
        job.process.wait()


def run_command(*arguments, cwd, expected_status=0, stdin=None, **options):
    with start_command(*arguments, cwd=cwd, **options) as job:
        assert job.wait(stdin).exit_status == expected_status, job.stdout + job.stderr
    return job


def run_expecting_error(*arguments, cwd):
    """Assert that the command exits with status 1, and return its stderr."""
    return run_command(*arguments, cwd=cwd, expected_status=1).stderr


def wait_until(condition, description, timeout_seconds=TIMEOUT_SECONDS):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s waiting for {description}"
        time.sleep(0.005)


def write_rows(path, rows):
    """Write `rows` as JSON Lines. A string is written verbatim, so it can be a malformed or blank line."""
    path.write_text("".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows))
    return path


def read_json(path):
    return json.loads(path.read_bytes())


def read_results(output_directory):
    return [json.loads(line) for line in (output_directory / "results.jsonl").read_bytes().splitlines()]


def read_journal_lines(output_directory):
    """Return the newline-terminated lines of an unfinished job's journal."""
    journal_path = output_directory / "results.partial.jsonl"
    return journal_path.read_bytes().split(b"\n")[:-1] if journal_path.exists() else []


def snapshot_directory(directory):
    """Return each file's content and modification time, by name."""
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in directory.iterdir()}


def save_with_tokenizer(model_name, directory):
    """Save a tiny model with a character-level tokenizer."""
    vocabulary = {token: token_id for token_id, token in enumerate(CHARACTERS)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    backend.decoder = tokenizers.decoders.Fuse()
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="</s>", bos_token="<s>"
    )
    tokenizer.save_pretrained(directory)
    return tiny_models.save_model(model_name, directory)


def encode_text(text):
    return [CHARACTERS.index(character) for character in text]


def decode_tokens(token_ids):
    """Decode `token_ids`, skipping special tokens."""
    return "".join(CHARACTERS[token_id] for token_id in token_ids if token_id >= len(_SPECIAL_TOKENS))
