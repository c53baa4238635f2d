"""Decodes a file into numbered lines, and reads plain text files."""

import codecs
import io
from collections.abc import Iterator
from typing import NamedTuple

from orchestrator.data.checksummed_file import ChecksummedFile
from orchestrator.data.rows import MAX_ROW_CHARS, ROW_SIZE_ERROR, NumberedValues, ParseError
from orchestrator.errors import JobError

CHUNK_CHARS = 1 << 16
BYTE_ORDER_MARK = "\ufeff"


class NumberedLine(NamedTuple):
    number: int
    text: str | None  # includes the line break; None if the line exceeds MAX_ROW_CHARS


def check_utf8(file: ChecksummedFile) -> None:
    """Reject any other encoding before the job starts, instead of when it reaches the invalid byte."""
    hint = "Save it as UTF-8 (in Excel, 'CSV UTF-8'), or convert it with iconv."
    if b"\0" in file.read_block(0)[:2]:  # UTF-16 without a byte-order mark can be valid UTF-8
        raise JobError(f"{file.name} is not UTF-8 text: it begins with a zero byte, as UTF-16 does. {hint}")
    line_number = 1
    with file.open_stream() as stream:
        try:
            for chunk in codecs.iterdecode(iter(stream.read1, b""), "utf-8"):
                line_number += chunk.count("\n")
        except UnicodeDecodeError as error:
            line_number += error.object.count(b"\n", 0, error.start)
            raise JobError(
                f"{file.name} is not UTF-8 text: line {line_number} has the byte {error.object[error.start]:#04x}, "
                f"which belongs to another encoding. {hint}"
            ) from None


def open_text_stream(file: ChecksummedFile, newline: str | None = None) -> io.TextIOWrapper:
    return io.TextIOWrapper(file.open_stream(), encoding="utf-8-sig", newline=newline)


def read_lines(file: ChecksummedFile) -> Iterator[NumberedLine]:
    with open_text_stream(file, newline="") as stream:  # untranslated: a line break in a quoted CSV cell is data
        line_number = 0
        has_pending_line_feed = False  # a bounded read of an oversized line can stop between CR and LF
        while text := stream.readline(MAX_ROW_CHARS + 1):
            if has_pending_line_feed:
                has_pending_line_feed = False
                if text == "\n":
                    continue
            line_number += 1
            if len(text) <= MAX_ROW_CHARS:
                yield NumberedLine(line_number, text)
                continue
            while text and not text.endswith(("\n", "\r")):
                text = stream.readline(CHUNK_CHARS)
            has_pending_line_feed = text.endswith("\r")
            yield NumberedLine(line_number, None)


def read_text(file: ChecksummedFile) -> NumberedValues:
    """Yield each line that is not blank, without its line break."""
    for line_number, text in read_lines(file):
        if text is None:
            yield line_number, ParseError(ROW_SIZE_ERROR)
            continue
        text = text.lstrip(BYTE_ORDER_MARK).rstrip("\r\n")  # concatenated files keep their byte-order marks
        if text and not text.isspace():
            yield line_number, text
