"""A job's input rows, as its config selects them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from orchestrator.config.schema import JobConfig
from orchestrator.data.rows import InputRow
from orchestrator.data.source import InputSource, open_input_source
from orchestrator.data.template import PromptTemplate, format_value
from orchestrator.errors import RowError


@dataclass(frozen=True)
class JobInput:
    source: InputSource
    template: PromptTemplate
    is_template_explicit: bool
    limit: int | None

    def iterate_rows(self) -> Iterator[InputRow]:
        """Start a new pass over the first `limit` rows."""
        return islice(self.source.iterate_rows(), self.limit)

    def format_prompt(self, record: dict[str, Any]) -> str:
        """Return the text that identifies a result record's row on the terminal."""
        fields = record["input"]
        has_messages = isinstance(fields.get("messages"), list)
        if self.is_template_explicit or not has_messages:
            with suppress(RowError):
                return self.template.render_row(InputRow(record["index"], record["line"], fields))
        with suppress(LookupError, TypeError):
            return format_value(fields["messages"][-1]["content"])
        return format_value(fields)


@contextmanager
def open_job_input(config: JobConfig) -> Iterator[JobInput]:
    """Open `input.path`, or else `input.prompts`, or else `model.samples`."""
    template = PromptTemplate(config.input.template)
    prompts = config.input.prompts
    if prompts is None and not config.input.path:
        prompts = config.model.samples
    required_fields = list(template.field_names)
    if config.input.reference:
        required_fields.append(config.input.reference)
    with open_input_source(config.input.path, prompts, required_fields) as source:
        yield JobInput(source, template, config.input.template is not None, config.input.limit)
