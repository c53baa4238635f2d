"""Converts a checkpoint to a baseline engine's format, and caches the result."""

import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.process import run_python_module

_OPENVINO_EXPORT = (
    "optimum.commands.optimum_cli export openvino --task text-generation-with-past --model {model} {output}"
)
# A baseline downcasts float32 weights at load time, unless it has a converter for the dtype.
CONVERTER_COMMANDS = {
    "ctranslate2": "ctranslate2.converters.transformers --quantization float32 --model {model} --output_dir {output}",
    "openvino": f"{_OPENVINO_EXPORT} --weight-format fp32",
    "openvino-int8": f"{_OPENVINO_EXPORT} --weight-format int8",
}


def create_if_missing(target: Path, write_target: Callable[[Path], object]) -> Path:
    """Create the file or directory `target` atomically: `write_target` gets a temporary path, which is renamed."""
    if not target.exists():
        print(f"  creating {target}", file=sys.stderr)
        target.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=target.parent) as directory:
            temporary_path = Path(directory, "incomplete")
            write_target(temporary_path)
            temporary_path.rename(target)
    return target


def get_converted_model(baseline: str, dtype: str, python: Path, model: str, cache_directory: Path) -> Path:
    converter = f"{baseline}-{dtype}" if f"{baseline}-{dtype}" in CONVERTER_COMMANDS else baseline

    def convert_model(output_path: Path) -> None:
        templates = CONVERTER_COMMANDS[converter].split()
        arguments = [template.format(model=model, output=output_path) for template in templates]
        run_python_module(python, arguments, output_path.parent)

    return create_if_missing(cache_directory.joinpath(converter, *Path(model).parts[-2:]), convert_model)
