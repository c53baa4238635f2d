"""State shared by the suites: the command-line options, the baselines' processes and the comparison of engines."""

import hashlib
import json
import shlex
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import version
from pathlib import Path

from benchmarks.convert import CONVERTER_COMMANDS, create_if_missing, get_converted_model
from benchmarks.engines import ORCHESTRATOR, BenchmarkEngine, CommandLineEngine, LibraryEngine
from benchmarks.job import BenchmarkJob, RunResult
from benchmarks.process import PYTHON, EnvironmentOverrides, LibraryProcess
from benchmarks.result import CaseRecord, run_interleaved, summarize_runs
from benchmarks.tables import TableRow
from benchmarks.workloads import BenchmarkWorkload


@dataclass
class BenchmarkRunner:
    data_directory: Path
    cache_directory: Path
    openvino_python: Path | None
    repeat_count: int
    row_count: int | None  # overrides each workload's row count
    overrides: str  # Hydra overrides for each orchestrator run
    _processes: dict[str, LibraryProcess] = field(default_factory=dict)

    def create_job(self, workload: BenchmarkWorkload, dtype: str = "float32") -> BenchmarkJob:
        prompts = workload.load_prompts(self.data_directory)
        return BenchmarkJob(
            model=workload.model,
            prompts=prompts[: self.row_count or workload.row_count],
            use_chat_template=workload.use_chat_template,
            generation=workload.generation,
            max_rows=workload.max_rows,
            dtype=dtype,
            task=workload.task,
        )

    def create_command_engine(
        self, name: str = ORCHESTRATOR, overrides: str = "", environment: EnvironmentOverrides = None
    ) -> CommandLineEngine:
        return CommandLineEngine(name, f"{overrides} {self.overrides}", environment)

    def create_api_engine(self, name: str, overrides: str) -> LibraryEngine:
        settings = {"overrides": shlex.split(f"{overrides} {self.overrides}")}
        return LibraryEngine(name, self.get_process(ORCHESTRATOR), ORCHESTRATOR, settings)

    def get_process(
        self, library: str, python: Path = PYTHON, environment: EnvironmentOverrides = None
    ) -> LibraryProcess:
        """Return the process of `library`. One process per library isolates thread pools and allocator settings."""
        return self._processes.setdefault(library, LibraryProcess(python, environment))

    def create_baseline(
        self, name: str, workload: BenchmarkWorkload, dtype: str = "float32", environment: EnvironmentOverrides = None
    ) -> LibraryEngine:
        python = self.openvino_python if name == "openvino" else PYTHON
        if not (python and python.is_file()):
            raise SystemExit("--openvino-python must be the path of the interpreter in OpenVINO's environment")
        settings = dict(workload.baselines[name])
        if name in CONVERTER_COMMANDS:
            settings["model_path"] = str(get_converted_model(name, dtype, python, workload.model, self.cache_directory))
        module = name if workload.task == "generate" else "prefill_only"
        baseline = LibraryEngine(name, self.get_process(name, python, environment), module, settings)
        if name == "ctranslate2" and dtype == "bfloat16":  # CTranslate2 does not support bfloat16 on a CPU
            return replace(baseline, name=f"{name} float32", dtype="float32")
        return baseline

    def get_reference_result(self, workload: BenchmarkWorkload) -> RunResult:
        """Return transformers' float32 outputs, cached on disk by job and library versions."""
        job = self.create_job(workload)

        def write_reference(path: Path) -> None:
            result = self.create_baseline("transformers", workload).run_job(job)
            path.write_text(json.dumps(asdict(result)))

        cache_key = json.dumps([asdict(job), version("transformers"), version("torch")])
        digest = hashlib.sha256(cache_key.encode()).hexdigest()[:16]
        cached_path = create_if_missing(self.cache_directory / "references" / f"{digest}.json", write_reference)
        return RunResult(**json.loads(cached_path.read_text()))

    def compare_engines(
        self,
        workload: BenchmarkWorkload,
        engines: list[BenchmarkEngine],
        dtype: str = "float32",
        check_outputs: bool = True,
    ) -> CaseRecord:
        """Time `engines` on `workload`. Outputs are checked only in float32: other dtypes round differently."""
        job = self.create_job(workload, dtype)
        runs = run_interleaved(engines, job, self.repeat_count)
        expected = None
        if check_outputs and dtype == "float32" and workload.is_deterministic:
            expected = runs["transformers"][0] if "transformers" in runs else self.get_reference_result(workload)
        translations = workload.load_references(self.data_directory) if workload.load_references else None
        record: CaseRecord = {"rows": len(job.prompts), "overrides": self.overrides, "ours": {}, "peers": {}}
        for engine in engines:
            section = "peers" if engine.is_baseline else "ours"
            record[section][engine.name] = summarize_runs(runs[engine.name], expected, translations)
        return record

    def close(self) -> None:
        for process in self._processes.values():
            process.close()


@dataclass(frozen=True)
class Suite:
    title: str
    cases: dict[str, Callable[[BenchmarkRunner], CaseRecord]]  # each is measured and saved independently
    build_table: Callable[[dict[str, CaseRecord]], list[TableRow]]  # takes the saved records by case name
    repeat_count: int = 3
