"""Opens a job's input, in any format, as rows that can be iterated more than once."""

__lazy_modules__ = ["orchestrator.data.parquet_reader"]

import hashlib
import json
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Self

from orchestrator.data.checksummed_file import ChecksummedFile
from orchestrator.data.csv_header import find_header
from orchestrator.data.csv_reader import CsvReader
from orchestrator.data.json_reader import read_json, read_json_lines, read_json_table
from orchestrator.data.parquet_reader import read_parquet
from orchestrator.data.rows import InputRow, NumberedValues, build_rows, iterate_rows
from orchestrator.data.text_reader import check_utf8, read_text
from orchestrator.errors import JobError

# The format names are part of the input digest, which job directories store.
_FORMAT_BY_SUFFIX = {
    ".jsonl": "jsonl",
    ".json": "json",
    ".csv": "table",
    ".tsv": "table",
    ".parquet": "parquet",
    ".txt": "text",
}
_JSON_ARRAY_START_PATTERN = re.compile(r'\[\s*(?:$|\{\s*(?:"|$)|".*"\s*[,\]]\s*$)')


@dataclass
class InputSource:
    """An open input."""

    read_values: Callable[[], NumberedValues]
    digest: str  # changes whenever the rows could
    file: ChecksummedFile | None = None
    file_format: str | None = None
    csv_reader: CsvReader | None = None
    is_json_table: bool = False  # the file is a single JSON object that holds every row
    cleanup_stack: ExitStack = field(default_factory=ExitStack)

    def iterate_rows(self) -> Iterator[InputRow]:
        return build_rows(self.read_values())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.cleanup_stack.close()


def open_input_source(
    path: str | None, prompts: Sequence[str | Mapping] | None, required_fields: Sequence[str]
) -> InputSource:
    """Open `path` or `prompts`. `required_fields` determine a CSV file's header and a JSON table's orientation."""
    if path is not None and prompts is None:
        return _open_file(path, required_fields)
    if prompts is not None and path is None:
        content_hash = hashlib.sha256()
        for row in iterate_rows(prompts):
            content_hash.update(json.dumps([row.fields, row.error]).encode())
        return InputSource(partial(enumerate, prompts, 1), content_hash.hexdigest())
    raise JobError("Set exactly one of input.path and input.prompts.")


def _open_file(path: str, required_fields: Sequence[str]) -> InputSource:
    with ExitStack() as cleanup_stack:
        try:
            if path == "-":
                file = ChecksummedFile(_spool_stream(sys.stdin.buffer, cleanup_stack), "standard input")
                file_format = _detect_format_from_content(file)
            else:
                stream: IO[bytes] = cleanup_stack.enter_context(Path(path).expanduser().open("rb"))
                file_format = _get_format_from_suffix(path)
                if not stream.seekable():
                    stream = _spool_stream(stream, cleanup_stack)
                file = ChecksummedFile(stream, path)
        except OSError as error:
            raise JobError(f"Cannot read input.path {path!r}: {error.strerror}.") from None
        source = _create_file_source(file, file_format, required_fields)
        source.cleanup_stack = cleanup_stack.pop_all()
        return source


def _spool_stream(stream: IO[bytes], cleanup_stack: ExitStack) -> IO[bytes]:
    temporary_file = cleanup_stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(stream, temporary_file)
    return temporary_file


def _get_format_from_suffix(path: str) -> str:
    suffix = Path(path).suffix.lower()
    if suffix not in _FORMAT_BY_SUFFIX:
        raise JobError(
            f"input.path {path!r} does not end in one of {', '.join(_FORMAT_BY_SUFFIX)}. "
            "Convert or rename it, or pipe its lines to input.path=-."
        )
    return _FORMAT_BY_SUFFIX[suffix]


def _detect_format_from_content(file: ChecksummedFile) -> str:
    check_utf8(file)
    first_line = next((text for _, text in read_text(file) if isinstance(text, str)), "").strip()
    if first_line == "{" or _JSON_ARRAY_START_PATTERN.match(first_line):
        return "json"
    return "jsonl" if first_line.startswith("{") else "text"


def _create_file_source(file: ChecksummedFile, file_format: str, required_fields: Sequence[str]) -> InputSource:
    digest = hashlib.sha256(f"{file_format} {file.sha256}".encode()).hexdigest()
    create_source = partial(InputSource, digest=digest, file=file, file_format=file_format)
    if file_format == "parquet":
        return create_source(partial(read_parquet, file))
    check_utf8(file)
    if file_format == "text":
        return create_source(partial(read_text, file))
    if file_format == "table":
        header = find_header(file, required_fields)
        if header is None:
            return create_source(lambda: iter(()))
        csv_reader = CsvReader(file, header)
        return create_source(csv_reader.read_values, csv_reader=csv_reader)
    is_json_lines = file_format == "jsonl"
    records = read_json_table(file, required_fields, is_json_lines)
    if records is not None:
        return create_source(partial(enumerate, records, 1), is_json_table=True)
    return create_source(partial(read_json_lines if is_json_lines else read_json, file))
