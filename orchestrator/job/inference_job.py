"""`mode=run`: computes the rows that the output directory lacks, and finalizes the results and the report."""

from __future__ import annotations

import shlex
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from orchestrator.config.compose import make_portable_config, serialize_config
from orchestrator.job import display
from orchestrator.job.compatibility import check_legacy_rows, list_ignored_legacy_keys, warn_about_legacy_results
from orchestrator.job.identity import INPUT_DIGEST_KEY
from orchestrator.job.job_input import JobInput, open_job_input
from orchestrator.job.planning.input_scan import InputStatistics, check_reference_field, scan_input
from orchestrator.job.planning.plan_reuse import fits_plan
from orchestrator.job.planning.workload import measure_workload
from orchestrator.job.progress import JobProgressBar
from orchestrator.job.report import RUN_STATISTICS_KEYS, ReportAccumulator, RunStatistics, count_generated_tokens
from orchestrator.job.session import Session
from orchestrator.plan import Plan
from orchestrator.planners.inputs import Workload
from orchestrator.processing.input_processor import ProcessedRow
from orchestrator.processing.model_resolver import ResolvedModel
from orchestrator.processing.output_processor import build_error_record
from orchestrator.storage.manifest import RESULTS_FILENAME
from orchestrator.storage.output_directory import OutputDirectory


class InferenceJob:
    def __init__(self, session: Session, output_path: Path, keep_workers: bool) -> None:
        """With `keep_workers`, a successful job leaves the session's workers loaded."""
        self._start_time = time.perf_counter()
        self._session = session
        self._config = session.config
        self._output_path = output_path
        self._keep_workers = keep_workers
        self._task = session.model.task.name
        self._accumulator = ReportAccumulator(self._config, self._task, _list_label_names(session.model))
        self._run_statistics = RunStatistics()

    def run(self) -> dict[str, Any]:
        """Return the report."""
        config = self._config
        with open_job_input(config) as job_input:
            if config.input.reference:
                check_reference_field(job_input.iterate_rows(), config.input.reference)
            identity = self._session.get_identity() | {INPUT_DIGEST_KEY: job_input.source.digest}
            list_ignored_keys = partial(list_ignored_legacy_keys, self._session)
            with OutputDirectory(
                self._output_path, identity, config.input.limit, config.output.overwrite, list_ignored_keys
            ) as directory:
                report = directory.read_finished_report()
                if report:
                    print("This job is already finished.")
                    warn_about_legacy_results(self._session, directory)
                    report = self._update_metrics(directory, report)
                else:
                    report = self._complete_job(job_input, directory)
                if report["rows"] <= display.MAX_PRINTED_ROWS:
                    print(display.format_records(directory.iterate_records(), job_input.format_prompt))
        print(display.format_report(report, str(self._output_path / RESULTS_FILENAME)))
        return report

    def _complete_job(self, job_input: JobInput, directory: OutputDirectory) -> dict[str, Any]:
        session = self._session
        session.resolve_engine()
        check_legacy_rows(session, job_input, directory)
        input_statistics = scan_input(
            self._task, job_input.iterate_rows, session.input_processor, directory.is_row_stored
        )
        previous_run_fields = {}
        if input_statistics.workload:
            try:
                self._compute_pending_rows(job_input, directory, input_statistics)
            except BaseException:
                session.stop_workers()  # requests that are still in flight must not reach the next job
                raise
        else:  # every pending row is invalid, so the report keeps the statistics of the run that used the model
            previous_report = directory.read_report() or {}
            previous_run_fields = {key: previous_report[key] for key in RUN_STATISTICS_KEYS if key in previous_report}
            directory.begin_run(self._serialize_config(), plan=None)
            for processed_row in self._process_rows(job_input, lambda index: not directory.is_row_stored(index)):
                directory.append_records([build_error_record(processed_row.row, str(processed_row.error))])
        if not self._keep_workers:
            session.stop_workers()

        directory.finalize_results(input_statistics.row_count, self._accumulator.add_record)
        self._accumulator.counts["truncated_rows"] += directory.manifest.unflagged_truncated_rows
        self._run_statistics.total_seconds = time.perf_counter() - self._start_time
        report = self._accumulator.build_report(session.model.engine, directory.resumed_row_count, self._run_statistics)
        report |= previous_run_fields
        directory.write_report(report)
        return report

    def _compute_pending_rows(
        self, job_input: JobInput, directory: OutputDirectory, input_statistics: InputStatistics
    ) -> None:
        session = self._session
        assert input_statistics.workload is not None
        plans = self._select_plans(input_statistics.workload, input_statistics.is_sampled)
        directory.begin_run(self._serialize_config(), plans[0].to_json())
        print(display.format_engine(session.model))
        print(display.format_plan_summary(session.model.spec, plans))
        quoted_path = shlex.quote(str(self._output_path.absolute()))
        print(f"To resume: python -m orchestrator --config-dir {quoted_path} --config-name config", flush=True)
        self._run_statistics.reused_workers = session.is_started
        if session.is_started:
            print("The last job's ranks are reused.", flush=True)
        else:
            session.start_workers(plans[0])
        self._run_statistics.load_seconds = time.perf_counter() - self._start_time

        rows = self._process_rows(job_input, lambda index: not directory.is_row_stored(index))
        deferred_indices: set[int] = set()
        if input_statistics.is_sampled:
            rows = _defer_oversized_rows(rows, session, deferred_indices)
        self._dispatch_rows(rows, directory, input_statistics.row_count, directory.resumed_row_count)
        if deferred_indices:
            self._compute_deferred_rows(job_input, directory, deferred_indices, input_statistics.row_count)

    def _compute_deferred_rows(
        self, job_input: JobInput, directory: OutputDirectory, deferred_indices: set[int], row_count: int
    ) -> None:
        """Plan and load again for the rows that exceed the plan which was made from a sample."""
        session = self._session
        start_time = time.perf_counter()
        print(f"Planning again for the rows that exceed this plan's limits: {len(deferred_indices):,}", flush=True)
        session.stop_workers()
        rows = self._process_rows(job_input, deferred_indices.__contains__)
        workload = measure_workload(self._task, (row.request for row in rows if row.request))
        assert workload is not None
        plans = session.find_plans(workload)
        print(display.format_plan_summary(session.model.spec, plans), flush=True)
        session.start_workers(plans[0])
        self._run_statistics.load_seconds += time.perf_counter() - start_time
        rows = self._process_rows(job_input, deferred_indices.__contains__)
        self._dispatch_rows(rows, directory, row_count, row_count - len(deferred_indices))

    def _select_plans(self, workload: Workload, is_sampled: bool) -> list[Plan]:
        loaded_plan = self._session.try_reuse_plan(workload)
        return [loaded_plan] if loaded_plan else self._session.find_plans(workload, is_sampled)

    def _dispatch_rows(
        self, rows: Iterable[ProcessedRow], directory: OutputDirectory, row_count: int, stored_row_count: int
    ) -> None:
        statistics = self._run_statistics
        start_time = time.perf_counter()
        with JobProgressBar(row_count, stored_row_count) as progress_bar:
            for records in self._session.dispatch_rows(rows, progress_bar.add_tokens):
                directory.append_records(records)
                for record in records:
                    statistics.token_count += count_generated_tokens(record) or record.get("prompt_tokens", 0)
                progress_bar.update(len(records))
            statistics.usage_seconds = time.perf_counter() - start_time
        statistics.generate_seconds += statistics.usage_seconds
        directory.write_plan(self._session.active_plan.to_json())  # it may have been replaced
        statistics.worker_usage = self._session.get_executor().collect_usage()

    def _process_rows(self, job_input: JobInput, is_selected: Callable[[int], bool]) -> Iterator[ProcessedRow]:
        rows = (row for row in job_input.iterate_rows() if is_selected(row.index))
        return self._session.input_processor.process_rows(rows)

    def _update_metrics(self, directory: OutputDirectory, report: dict[str, Any]) -> dict[str, Any]:
        """Compute the configured metric from the stored records of a finished job, if the report has another."""
        # Older releases did not match a label's id with its name.
        may_be_outdated = directory.manifest.is_legacy and self._task == "classify"
        if not self._config.metric or (report["scoring"] == self._accumulator.scoring_settings and not may_be_outdated):
            return report
        for record in directory.iterate_records():
            self._accumulator.add_record(record)
        updated_report = report | self._accumulator.build_metric_fields()
        if updated_report != report:
            directory.write_report(updated_report)
        return updated_report

    def _serialize_config(self) -> str:
        return serialize_config(make_portable_config(self._config, self._output_path))


def _defer_oversized_rows(
    rows: Iterable[ProcessedRow], session: Session, deferred_indices: set[int]
) -> Iterator[ProcessedRow]:
    """Yield the rows that the session's plan can run, and add the indices of the others to `deferred_indices`."""
    for processed_row in rows:
        if processed_row.request and not fits_plan(processed_row.request, session.active_plan):
            deferred_indices.add(processed_row.row.index)
        else:
            yield processed_row


def _list_label_names(model: ResolvedModel) -> list[str]:
    """Return a classifier's labels by id. Reading config.json spares a finished job the import of transformers."""
    if model.task.name != "classify":
        return []
    labels_by_id = model.files.config.get("id2label") or {}
    label_count = len(labels_by_id) or model.files.config.get("num_labels", 2)
    return [str(labels_by_id.get(str(label_id), f"LABEL_{label_id}")) for label_id in range(label_count)]
