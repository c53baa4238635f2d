"""Extracts the examples and links from the README and the documentation pages."""

import re
import shlex
from typing import NamedTuple

from support.command import REPOSITORY_ROOT

PAGE_PATHS = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").glob("*.md"))]
_CODE_BLOCK = re.compile(r"^ *```(?P<language>\w*)\n(?P<code>.*?)^ *```$", re.MULTILINE | re.DOTALL)
_FILE_CAPTION = re.compile(r"`(?P<path>[\w./-]+\.(?:yaml|json|py))`[^`]*:\s*\Z")
_SHELL_LANGUAGES = ("", "sh", "bash", "shell")
_SHELL_OPERATORS = ("|", "&", "&&", ";", "<", ">", "2>&1")


class CommandExample(NamedTuple):
    """One shell command with `-m orchestrator`."""

    launcher: list[str]  # the words before `-m orchestrator`
    arguments: list[str]
    working_directory: str  # set by a preceding `cd` in the code block
    has_shell_operator: bool


class PageExamples(NamedTuple):
    files: dict[str, str]  # path -> content, for code blocks with a caption such as "With `conf/app.yaml`:"
    commands: list[CommandExample]
    programs: list[str]


def parse_examples(page_path):
    text = page_path.read_text()
    examples = PageExamples(files={}, commands=[], programs=[])
    caption_search_start = 0
    for block in _CODE_BLOCK.finditer(text):
        language = block["language"]
        preceding_paragraph = text[caption_search_start : block.start()].rstrip().rpartition("\n\n")[2]
        caption_search_start = block.end()
        caption = _FILE_CAPTION.search(preceding_paragraph)
        extension = ".py" if language == "python" else f".{language}"
        if caption and caption["path"].endswith(extension):
            examples.files[caption["path"]] = block["code"]
        if language == "python":
            examples.programs.append(block["code"])
        elif language in _SHELL_LANGUAGES:
            examples.commands.extend(_parse_commands(block["code"]))
    return examples


def _parse_commands(code):
    working_directory = "."
    for line in code.replace("\\\n", " ").splitlines():
        if line.startswith("cd "):
            working_directory = shlex.split(line)[1]
        if not re.search(r"-m\s+orchestrator(\s|$)", line):
            continue
        words = shlex.split(line, comments=True)
        start = next(index for index in range(len(words)) if words[index : index + 2] == ["-m", "orchestrator"])
        end = next((index for index in range(start, len(words)) if words[index] in _SHELL_OPERATORS), len(words))
        yield CommandExample(
            launcher=words[:start],
            arguments=words[start + 2 : end],
            working_directory=working_directory,
            has_shell_operator=end < len(words),
        )


def list_relative_links(page_path):
    """Return the targets of the page's links that have no URL scheme, with their anchors."""
    return re.findall(r"\]\((?!\w+:)([^)\s]+)", _CODE_BLOCK.sub("", page_path.read_text()))


def list_anchors(page_path):
    """Return the anchors that GitHub generates for the page's headings."""
    headings = re.findall(r"^#+ +(.+)$", _CODE_BLOCK.sub("", page_path.read_text()), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]
