"""Decides whether a job that an older release stored (a legacy job) can be resumed without mixing results.

A fix can change results although the job's config is unchanged. Two checks find that:

- A fix to the model's arithmetic adds a key to the identity of the jobs that it affects (`get_behavior_identity`).
- A fix to input or output processing is found by passing each stored row through the current processors.

If neither finds a difference, the finished results are those of a new job.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from typing import Any

from orchestrator.data.rows import InputRow
from orchestrator.engine.request import CompletionOutput, Request, RequestOutput
from orchestrator.errors import JobError
from orchestrator.job.identity import CHAT_DISABLED_KEY, EXPLICIT_TEMPLATE_KEY, get_behavior_identity
from orchestrator.job.job_input import JobInput
from orchestrator.job.progress import track_rows
from orchestrator.job.session import Session
from orchestrator.processing.input_processor import AnnotatedRow, ProcessedRow
from orchestrator.processing.output_processor import OutputProcessor
from orchestrator.storage.output_directory import OutputDirectory
from orchestrator.storage.strict_json import normalize_json
from orchestrator.utils.differences import describe_differences
from orchestrator.utils.formatting import format_count

logger = logging.getLogger(__name__)

# Behavior keys that affect only some rows. The replay shows whether a stored row is among them.
_REPLAY_CHECKED_KEYS = ("max_seq_length", "RoPE-scaled context length", "chat template format")
_SAMPLING_KEYS = ("generation.temperature", "generation.top_k", "generation.top_p", "generation.min_p")
_BEAM_SEARCH_KEYS = ("generation.length_penalty", "generation.early_stopping")


def list_ignored_legacy_keys(session: Session, stored_identity: dict[str, Any]) -> list[str]:
    """Return the identity keys in which a legacy job may differ from the same command's job in this release."""
    keys = [EXPLICIT_TEMPLATE_KEY, CHAT_DISABLED_KEY, "additional tokenizer files"]
    keys += get_behavior_identity(session.model, session.dtype)
    if session.config.input.truncate == "auto" and stored_identity.get("input.truncate") == "none":
        keys.append("input.truncate")  # the default changed
    # Settings that have no effect are now refused, so the user must remove them.
    if not stored_identity.get("generation.do_sample"):
        keys += _SAMPLING_KEYS
    if stored_identity.get("generation.num_beams") == 1:
        keys += _BEAM_SEARCH_KEYS
    if stored_identity.get("generation.max_new_tokens") is not None:
        keys.append("generation.max_length")
    if stored_identity.get("generation.min_new_tokens") is not None:
        keys.append("generation.min_length")
    return keys


def warn_about_legacy_results(session: Session, directory: OutputDirectory) -> None:
    """Log a warning if a finished legacy job is affected by a fix to the model's arithmetic."""
    differences = _describe_behavior_differences(session, directory)
    if differences:
        logger.warning(
            "an older version of orchestrator computed these results, and this version's would differ: %s. "
            "To compute them again, choose another output.dir.",
            "; ".join(differences),
        )


def check_legacy_rows(session: Session, job_input: JobInput, directory: OutputDirectory) -> None:
    """Raise JobError if `directory` holds rows that this release would compute differently, and others are pending.

    With output.overwrite=true, such rows are discarded instead.
    """
    if not directory.manifest.is_legacy or all(directory.is_row_stored(row.index) for row in job_input.iterate_rows()):
        return
    differences = []
    replay = _RowReplay(session, directory)
    if directory.resumed_row_count:
        differences = _describe_behavior_differences(session, directory) or replay.find_differences(job_input)
    if not differences:
        directory.accept_legacy_rows(replay.truncated_row_count)
        return
    message = (
        f"{directory.path} holds {format_count(directory.resumed_row_count, 'row')} from an older version of "
        f"orchestrator, and this version gives different results for this job: {'; '.join(differences)}."
    )
    if not session.config.output.overwrite:
        raise JobError(
            f"{message} Resuming would mix the two, so the directory is unchanged. Finish the job with the older "
            "version, or compute all rows again: choose another output.dir, or set output.overwrite=true."
        )
    logger.warning("%s All rows are computed again, since output.overwrite=true.", message)
    directory.discard_stored_rows()


def _describe_behavior_differences(session: Session, directory: OutputDirectory) -> list[str]:
    behavior_identity = normalize_json(get_behavior_identity(session.model, session.dtype))
    behavior_identity = {key: value for key, value in behavior_identity.items() if key not in _REPLAY_CHECKED_KEYS}
    stored_values = {key: directory.manifest.identity.get(key) for key in behavior_identity}
    return describe_differences(stored_values, behavior_identity, "{key} is now {second}")


class _RowReplay:
    """Passes the stored rows through the input and output processors, without running the model."""

    def __init__(self, session: Session, directory: OutputDirectory) -> None:
        self._input_processor = session.input_processor
        self._output_processor = OutputProcessor(session.model)
        self._directory = directory
        self.truncated_row_count = 0

    def find_differences(self, job_input: JobInput) -> list[str]:
        """Describe the first row whose result would differ, or return an empty list."""
        with track_rows(job_input.iterate_rows(), "Checking the stored rows") as rows:
            records = self._directory.iterate_records()
            for processed_row, record in zip_longest(self._process_stored_rows(rows), records):
                if processed_row is None or record is None:
                    return ["the input is now read as a different number of rows"]
                differences = self._compare_row(processed_row, record)
                if differences:
                    return [f"in row {record['index']} (line {record['line']}), {', '.join(differences)}"]
        return []

    def _process_stored_rows(self, rows: Iterable[InputRow]) -> Iterator[ProcessedRow]:
        return self._input_processor.process_rows(row for row in rows if self._directory.is_row_stored(row.index))

    def _compare_row(self, processed_row: ProcessedRow, record: dict[str, Any]) -> list[str]:
        row = processed_row.row
        request = processed_row.request
        if normalize_json(row.fields) != record["input"]:
            return describe_differences({"input": record["input"]}, {"input": normalize_json(row.fields)})
        if request is None:
            return [] if "error" in record else [f"the result is now an error ({processed_row.error})"]
        if "error" in record:
            # An error from the engine, such as NaN logits, has a colon after the line number. It would recur.
            is_engine_error = record["error"].startswith(f"line {record['line']}: ")
            return [] if is_engine_error else [f"the result is no longer an error ({record['error']})"]

        if isinstance(row, AnnotatedRow) and row.is_truncated:
            self.truncated_row_count += 1
        stored_values = {"prompt_tokens": record["prompt_tokens"]}
        current_values: dict[str, Any] = {"prompt_tokens": len(request.encoder_token_ids or request.prompt_token_ids)}
        if "token_logprobs" in record and request.pooling_params:
            stored_values["the number of scored tokens"] = len(record["token_logprobs"])
            current_values["the number of scored tokens"] = len(request.pooling_params.target_token_ids)
        if record.get("finish_reason") == "length":
            stored_values["the limit on new tokens"] = len(record["token_ids"])
            current_values["the limit on new tokens"] = request.max_new_tokens
        if "token_ids" in record:
            stored_values["output"] = _list_outputs(record)
            current_values["output"] = _list_outputs(self._rebuild_record(processed_row, request, record))
        return describe_differences(stored_values, current_values)

    def _rebuild_record(self, processed_row: ProcessedRow, request: Request, record: dict[str, Any]) -> dict[str, Any]:
        """Decode the stored token ids again."""
        completions = [
            CompletionOutput(completion["token_ids"], completion["finish_reason"], completion.get("logprobs", []))
            for completion in (record, *record.get("alternatives", ()))
        ]
        request_output = RequestOutput(request.request_id, completions)
        return self._output_processor.build_record(processed_row.row, request, request_output)


def _list_outputs(record: dict[str, Any]) -> list[str | None]:
    return [completion["output"] for completion in (record, *record.get("alternatives", ()))]
