"""Validates the config of every command in the documentation, runs the quick examples, and checks the links."""

import multiprocessing
import os
import re
import runpy
import shutil
import sys

import pytest
import torch
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.utils import get_args_parser
from hydra.core.override_parser.overrides_parser import OverridesParser
from support.command import REPOSITORY_ROOT, TIMEOUT_SECONDS, build_environment
from support.doc_examples import PAGE_PATHS, list_anchors, list_relative_links, parse_examples

from orchestrator.config.compose import compose_config, validate_config

SMALL_MODELS = ("t5-small", "gpt2", "SmolLM2-135M-Instruct")
SHORT_OUTPUT_OVERRIDE = "generation.max_new_tokens=8"
INPUT_FILES = {
    "news.txt": "translate English to German: The harbour is closed.\ntranslate English to German: It is raining.\n",
    "news.tsv": "english\tgerman\nThe harbour is closed.\tDer Hafen ist geschlossen.\nIt is raining.\tEs regnet.\n",
    "questions.jsonl": '{"question": "What is 2 + 3?", "prompt": "What is 2 + 3?", "answer": "5"}\n',
    "prompts.txt": "The harbour is\n",
}
MIN_EXECUTED_EXAMPLES = {"README": 3, "configuration": 3, "python": 3}
# Selected by a plain text search, so that an example which the parser misses fails its page's test.
PAGES_WITH_EXAMPLES = [
    path
    for path in PAGE_PATHS
    if any(re.search(r"^python\n|-m orchestrator\b", code) for code in path.read_text().split("```")[1::2])
]

# Each example runs in its own process, forked from a server that has already imported the slow modules.
PROCESS_CONTEXT = multiprocessing.get_context("forkserver")
PROCESS_CONTEXT.set_forkserver_preload(
    ["torch", "transformers.models.auto.tokenization_auto", "matplotlib.figure", "pytest"]
)


def compose_job_configs(arguments, working_directory):
    """Return the validated config of each job that the parsed command-line `arguments` start."""
    if arguments.config_name:  # a saved job's config exists only after an earlier example has run
        return []
    overrides = [override for override in arguments.overrides if not re.match(r"\+*hydra.sweeper", override)]
    # A sweeper plugin's interval is replaced by its lower bound.
    overrides = [re.sub(r"=interval\(([^,]+),.*", r"=\1", override) for override in overrides]
    (overrides_by_job,) = BasicSweeper.split_arguments(OverridesParser.create().parse_overrides(overrides), None)
    assert len(overrides_by_job) == 1 or arguments.multirun, "an override with several values needs -m"
    config_directory = working_directory / arguments.config_dir if arguments.config_dir else None
    return [validate_config(compose_config(job_overrides, config_directory)) for job_overrides in overrides_by_job]


def is_runnable(config, working_directory):
    """Whether the job needs only a small model, existing files, a CPU and the default dependencies."""
    model = config.model
    required_paths = filter(None, (config.input.path, model.checkpoint, model.adapter))
    return (
        (model.name.endswith(SMALL_MODELS) or (working_directory / model.name).is_dir())
        and all((working_directory / path).exists() for path in required_paths)
        and (config.device != "cuda" or config.mode == "plan")
        and config.engine.name != "deepspeed"
    )


def has_unbounded_output(config):
    """Whether a decoder-only model would generate up to the default `max_new_tokens`."""
    is_generation = config.task in ("auto", "generate") and not config.model.architecture
    return (
        is_generation
        and config.mode in ("run", "verify")
        and "t5" not in config.model.name
        and config.generation.max_new_tokens == "auto"
    )


def emulate_python_command(arguments, working_directory, log_path):
    """Behave like `python ARGUMENTS > LOG_PATH 2>&1`, in the current process."""
    torch.set_num_threads(1)  # the driver's idle threads would busy-wait and compete with other tests
    os.chdir(working_directory)
    os.environ.update(build_environment())
    with open(log_path, "w") as log_file:
        for descriptor in (1, 2):
            os.dup2(log_file.fileno(), descriptor)
    sys.path[:0] = [str(working_directory), str(REPOSITORY_ROOT)]
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__")
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")


def run_python(arguments, working_directory):
    log_path = working_directory / "example.log"
    process = PROCESS_CONTEXT.Process(target=emulate_python_command, args=(arguments, working_directory, log_path))
    process.start()
    process.join(TIMEOUT_SECONDS)
    process.kill()
    assert process.exitcode == 0, f"{' '.join(arguments)}\n{log_path.read_text()}"


def check_command(example, root_directory):
    """Validate the command's configs, and run it if possible. Return whether it was run."""
    working_directory = root_directory / example.working_directory
    arguments = get_args_parser().parse_intermixed_args(example.arguments)
    configs = compose_job_configs(arguments, working_directory)
    needs_plugin = any(override.startswith("hydra/") for override in arguments.overrides)
    if example.launcher != ["python"] or example.has_shell_operator or needs_plugin:
        return False
    if not all(is_runnable(config, working_directory) for config in configs):
        return False
    extra_overrides = [SHORT_OUTPUT_OVERRIDE] if any(map(has_unbounded_output, configs)) else []
    run_python(["-m", "orchestrator", *example.arguments, *extra_overrides], working_directory)
    return True


def check_program(source, root_directory):
    """Compile the program, and run it unless it needs a GPU, a launcher or a local model. Return whether it was run."""
    program_path = root_directory / "program.py"
    compile(source, program_path, "exec")
    if "Orchestrator(" not in source or re.search(r"cuda|torch\.distributed|\./", source):
        return False
    program_path.write_text(source)
    run_python([str(program_path)], root_directory)
    return True


@pytest.mark.parametrize("page_path", PAGES_WITH_EXAMPLES, ids=lambda path: path.stem)
def test_page_examples(page_path, tmp_path):
    examples = parse_examples(page_path)
    assert examples.commands or examples.programs
    shutil.copytree(REPOSITORY_ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("runs"))
    for name, content in (INPUT_FILES | examples.files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)

    executed_count = sum(check_command(example, tmp_path) for example in examples.commands)
    executed_count += sum(check_program(source, tmp_path) for source in examples.programs)

    if page_path.stem in MIN_EXECUTED_EXAMPLES:
        assert executed_count >= MIN_EXECUTED_EXAMPLES[page_path.stem]


def test_relative_links_and_anchors_exist():
    broken_links = []
    for page_path in [*PAGE_PATHS, REPOSITORY_ROOT / "CHANGELOG.md", REPOSITORY_ROOT / "benchmarks" / "README.md"]:
        for link in list_relative_links(page_path):
            relative_path, _, anchor = link.partition("#")
            target_path = page_path.parent / relative_path if relative_path else page_path
            if not target_path.exists() or (anchor and anchor not in list_anchors(target_path)):
                broken_links.append(f"{page_path.relative_to(REPOSITORY_ROOT)}: {link}")
    assert broken_links == []
