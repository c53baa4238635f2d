"""A job's output directory: locking, the resume rules, and the steps that finalize the results.

Every step leaves a state from which the next run can resume. results.jsonl is authoritative if it exists, and the
journal otherwise. report.json is written last and removed first.
"""

import errno
import json
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from orchestrator.errors import JobError
from orchestrator.storage.error_log import remove_error_log
from orchestrator.storage.journal import IndexSet, Journal
from orchestrator.storage.lock import hold_lock
from orchestrator.storage.logits_files import list_logits_files, remove_logits, store_logits
from orchestrator.storage.manifest import (
    CONFIG_FILENAME,
    JOURNAL_FILENAME,
    LOCK_FILENAME,
    MANIFEST_FILENAME,
    PLAN_FILENAME,
    REPORT_FILENAME,
    RESULTS_FILENAME,
    RESULTS_VERSION,
    Manifest,
    make_unmanaged_file_error,
)
from orchestrator.storage.strict_json import encode_json, normalize_json
from orchestrator.utils.atomic_file import rename_durably
from orchestrator.utils.differences import describe_differences

_MANAGED_FILENAMES = (REPORT_FILENAME, RESULTS_FILENAME, PLAN_FILENAME, CONFIG_FILENAME)  # in order of removal
_NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_READ_ONLY_ERRNOS = (errno.EROFS, errno.EACCES, errno.EPERM)


class OutputDirectory:
    """Entering the context locks and inspects the directory. Its files change only from `begin_run` on."""

    def __init__(
        self,
        path: Path,
        identity: dict[str, Any],
        limit: int | None,
        overwrite: bool,
        list_ignored_keys: Callable[[dict[str, Any]], Collection[str]] = lambda _: (),
    ) -> None:
        """
        Args:
            identity: Every value that the results depend on.
            limit: `input.limit`.
            overwrite: `output.overwrite`.
            list_ignored_keys: Given a legacy job's identity, returns the keys that do not make it a different job.
        """
        self.path = path
        self._identity = normalize_json(identity)
        self._limit = limit
        self._overwrite = overwrite
        self._list_ignored_keys = list_ignored_keys
        self.manifest = Manifest(self._identity)
        self._journal = Journal(path / JOURNAL_FILENAME)
        self._stored_indices = IndexSet()
        self._is_same_job = False

    def __enter__(self) -> Self:
        with ExitStack() as exit_stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                if not self._has_file(LOCK_FILENAME):
                    self._inspect_contents()  # a refused directory must not gain a lock file
                self._lock_and_inspect(exit_stack)
            except OSError as error:
                raise JobError(f"Cannot use {self.path} as output.dir: {error}. Fix that, or choose another.") from None
            self._exit_stack = exit_stack.pop_all()
        return self

    def __exit__(self, *exception_info: object) -> None:
        # The journal is open only if the job is already failing, and a failed sync must not hide that error.
        with self._exit_stack, suppress(OSError):
            self._journal.close()

    @property
    def resumed_row_count(self) -> int:
        return len(self._stored_indices)

    def is_row_stored(self, index: int) -> bool:
        """Return whether an earlier run stored the row `index`."""
        return index in self._stored_indices

    def read_report(self) -> dict | None:
        """Return this job's report.json, which may cover fewer rows than `limit`."""
        if self._is_same_job and self._has_file(REPORT_FILENAME) and self._has_file(RESULTS_FILENAME):
            return json.loads((self.path / REPORT_FILENAME).read_bytes())
        return None

    def read_finished_report(self) -> dict | None:
        """Return report.json if this job is finished up to `limit`."""
        reaches_limit = self.manifest.covers_whole_input or self.manifest.row_count == self._limit
        return self.read_report() if reaches_limit else None

    def accept_legacy_rows(self, unflagged_truncated_rows: int) -> None:
        """Record that this release would produce the stored rows too, so that they are not checked again."""
        self.manifest.identity = self._identity
        self.manifest.results_version = RESULTS_VERSION
        self.manifest.unflagged_truncated_rows = unflagged_truncated_rows

    def discard_stored_rows(self) -> None:
        """Treat the directory as holding a different job, which `begin_run` then replaces."""
        self.manifest = Manifest(self._identity, fingerprints=self.manifest.fingerprints)
        self._stored_indices = IndexSet()
        self._is_same_job = False

    def begin_run(self, config_yaml: str, plan: dict | None) -> None:
        """Write config.yaml and plan.json, and open the journal. With `plan=None`, an existing plan.json is kept."""
        with self._translate_write_errors():
            if not self._is_same_job:
                # The old rows are removed before the new identity is saved, so that no crash can leave both.
                self._remove_managed_files(_MANAGED_FILENAMES)
                self._journal.path.unlink(missing_ok=True)
                remove_logits(self.path)
                self._journal = Journal(self._journal.path)
                self.manifest.fingerprints.clear()
                self._is_same_job = True
            self._remove_managed_files([REPORT_FILENAME])
            remove_error_log(self.path)
            if self._has_file(RESULTS_FILENAME):
                rename_durably(self.path / RESULTS_FILENAME, self._journal.path)
            self.manifest.write_file(self.path / CONFIG_FILENAME, [config_yaml.encode(errors="backslashreplace")])
            if plan is not None:
                self.write_plan(plan)
            self._journal.open_for_append()

    def append_records(self, records: Sequence[dict]) -> None:
        with self._translate_write_errors():
            store_logits(self.path, records)
            self._journal.append_records(records)

    def finalize_results(self, row_count: int, on_record: Callable[[dict], None]) -> None:
        """Replace the journal with results.jsonl, calling `on_record` for each record in input order."""

        def iterate_lines() -> Iterator[bytes]:
            for line in self._journal.iterate_all_rows_in_order(row_count):
                try:
                    record = json.loads(line.decode())
                except ValueError:
                    raise JobError(
                        f"{self._journal.path} has a corrupt row. Run the job again to recompute it."
                    ) from None
                on_record(record)
                yield line

        with self._translate_write_errors():
            self._journal.check_not_removed()
            self._journal.close()
            self.manifest.row_count = row_count
            self.manifest.covers_whole_input = self._limit is None or row_count < self._limit
            self.manifest.write_file(self.path / RESULTS_FILENAME, iterate_lines())
            self._journal.path.unlink()

    def write_plan(self, plan: dict) -> None:
        with self._translate_write_errors():
            self.manifest.write_file(self.path / PLAN_FILENAME, [encode_json(plan, indent=True)])

    def write_report(self, report: dict) -> None:
        with self._translate_write_errors():
            self.manifest.write_file(self.path / REPORT_FILENAME, [encode_json(report, indent=True)])

    def iterate_records(self) -> Iterator[dict]:
        """Yield the stored records in input order."""
        if not self._has_file(RESULTS_FILENAME):
            yield from map(json.loads, self._journal.iterate_stored_lines())
            return
        with (self.path / RESULTS_FILENAME).open("rb") as file:
            for line_number, line in enumerate(file, start=1):
                try:
                    record = json.loads(line.decode())
                except ValueError:
                    raise JobError(
                        f"Line {line_number} of {file.name} is corrupt. Rename the file to {JOURNAL_FILENAME}, "
                        "and run the job again to recompute that row."
                    ) from None
                yield record

    def _lock_and_inspect(self, exit_stack: ExitStack) -> None:
        """Lock the directory. A finished job needs no writes, so it may be in a read-only one."""
        try:
            exit_stack.enter_context(hold_lock(self.path / LOCK_FILENAME))
        except OSError as error:
            if error.errno not in _READ_ONLY_ERRNOS:
                raise
            self._inspect_contents()
            if self.read_finished_report() is None:
                raise
        else:
            self._inspect_contents()

    def _inspect_contents(self) -> None:
        """Find the rows that the directory holds of this job. Raise JobError if the job must not use it."""
        stored_manifest = Manifest.load_from(self.path)
        if stored_manifest is None:
            paths = [self.path / name for name in (JOURNAL_FILENAME, *_MANAGED_FILENAMES) if self._has_file(name)]
            paths += list_logits_files(self.path)
            if paths:
                raise make_unmanaged_file_error(paths[0])
            return

        if stored_manifest.identity.get("mode") == "export":
            raise JobError(f"{self.path} holds an exported model; choose another output.dir")
        differences = self._describe_identity_differences(stored_manifest)
        if differences:
            if not self._overwrite and self._scan_stored_indices(stored_manifest):
                raise JobError(
                    f"{self.path} holds the results of a different job: {'; '.join(differences)}. "
                    "Restore the old values to resume it, choose another output.dir, "
                    "or replace it with output.overwrite=true."
                )
            self.manifest.fingerprints = stored_manifest.fingerprints
        else:
            self.manifest = stored_manifest
            self._is_same_job = True
            self._stored_indices = self._scan_stored_indices(stored_manifest)
            if (self.path / CONFIG_FILENAME).is_file():
                # Editing config.yaml, for example to raise input.limit, is a documented way to resume.
                stored_manifest.register_file(self.path / CONFIG_FILENAME)

        for filename in _MANAGED_FILENAMES:
            stored_manifest.check_file_managed(self.path / filename)
        if all(map(self._has_file, (JOURNAL_FILENAME, RESULTS_FILENAME, REPORT_FILENAME))):
            raise make_unmanaged_file_error(self._journal.path)  # a job removes its journal before writing the report
        if self._limit is not None and self._limit < self._stored_indices.end_index:
            raise JobError(
                f"input.limit={self._limit} would drop rows that {self.path} already holds. "
                f"Set it to {self._stored_indices.end_index} or more, or choose another output.dir."
            )

    def _describe_identity_differences(self, stored_manifest: Manifest) -> list[str]:
        ignored_keys = self._list_ignored_keys(stored_manifest.identity) if stored_manifest.is_legacy else ()
        unset_values = dict.fromkeys(ignored_keys)
        return describe_differences(stored_manifest.identity | unset_values, self._identity | unset_values)

    def _scan_stored_indices(self, stored_manifest: Manifest) -> IndexSet:
        if self._has_file(RESULTS_FILENAME):
            return IndexSet(first_gap=stored_manifest.row_count)
        return self._journal.scan_indices() if self._has_file(JOURNAL_FILENAME) else IndexSet()

    def _has_file(self, filename: str) -> bool:
        return os.path.lexists(self.path / filename)

    def _remove_managed_files(self, filenames: Iterable[str]) -> None:
        for filename in filenames:
            self.manifest.check_file_managed(self.path / filename)
            (self.path / filename).unlink(missing_ok=True)

    @contextmanager
    def _translate_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE) and not self._has_file(MANIFEST_FILENAME):
                raise JobError(
                    f"output.dir={self.path} was deleted or moved while the job was running, so the job stopped. If "
                    "it was moved, run the job with the new output.dir to resume. Otherwise run the job again."
                ) from None
            hint = "Free some space" if error.errno in _NO_SPACE_ERRNOS else "Fix the cause"
            raise JobError(
                f"Cannot write to {self.path}: {error.strerror or error}. The rows stored so far are kept. "
                f"{hint}, then run the same job with output.dir={self.path} to resume."
            ) from None
