"""Times orchestrator and baseline engines on the same workloads, and checks that their outputs match."""

__lazy_modules__ = ["benchmarks.chart"]  # only --chart needs matplotlib

import argparse
import json
import sys
import time
from contextlib import closing
from fnmatch import fnmatch
from pathlib import Path

from benchmarks.chart import draw_speedup_chart
from benchmarks.result import CaseRecord, get_min_matching_rows
from benchmarks.runner import BenchmarkRunner
from benchmarks.suites import avx2, coverage, quality, splits, startup, throughput
from benchmarks.tables import format_markdown_table

SUITES = {
    "peers": throughput.SUITE,
    "quality": quality.SUITE,
    "splits": splits.SUITE,
    "startup": startup.SUITE,
    "width": coverage.SUITE,
    "avx2": avx2.SUITE,
    "deepspeed": splits.DEEPSPEED_SUITE,
}
DEFAULT_SUITES = [name for name in SUITES if name != "deepspeed"]


def _parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive integer")
    return int(text)


def _parse_absolute_path(text: str) -> Path:
    return Path(text).expanduser().absolute()  # `resolve` would follow a symlink out of a virtual environment


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)} (default: all but deepspeed)"
    )
    parser.add_argument(
        "--cells",
        dest="case_patterns",
        nargs="+",
        default=["*"],
        metavar="PATTERN",
        help="measure only the matching cases, such as 'chat/*'",
    )
    parser.add_argument(
        "--data", type=_parse_absolute_path, default=".", metavar="DIRECTORY", help="contains ntrex/ and gsm8k/"
    )
    parser.add_argument(
        "--openvino-python", type=_parse_absolute_path, metavar="PATH", help="the interpreter of OpenVINO's environment"
    )
    parser.add_argument(
        "--repeats", type=_parse_positive_integer, help="number of runs to take the median of (default: per suite)"
    )
    parser.add_argument("--rows", type=_parse_positive_integer, help="overrides each workload's row count")
    parser.add_argument("--ours", default="", metavar="OVERRIDES", help="Hydra overrides for each orchestrator run")
    parser.add_argument(
        "--json", type=Path, default="benchmarks/results.json", metavar="FILE", help="default: %(default)s"
    )
    parser.add_argument("--saved", action="store_true", help="print the saved results without measuring")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="plot the saved peers results, as .svg or .png")
    parser.add_argument(
        "--cache",
        type=_parse_absolute_path,
        default="~/.cache/orchestrator-benchmarks",
        metavar="DIRECTORY",
        help="for converted models and reference outputs",
    )
    return parser


def parse_options() -> argparse.Namespace:
    parser = _build_parser()
    options = parser.parse_args()
    options.suites = options.suites or DEFAULT_SUITES
    for suite_name in options.suites:
        if suite_name not in SUITES:
            parser.error(f"unknown suite {suite_name}; choose from {', '.join(SUITES)}")
    case_names = [case_name for suite_name in options.suites for case_name in SUITES[suite_name].cases]
    for pattern in options.case_patterns:
        if not any(fnmatch(case_name, pattern) for case_name in case_names):
            parser.error(f"--cells {pattern} matches no case; choose from {', '.join(case_names)}")
    if not options.saved and not all((options.data / name).is_dir() for name in ("ntrex", "gsm8k")):
        parser.error(f"--data {options.data} must contain ntrex/ and gsm8k/; see benchmarks/README.md")
    return options


def _read_results(path: Path) -> dict[str, dict[str, CaseRecord]]:
    return json.loads(path.read_text()) if path.exists() else {}


def _read_suite_records(suite_name: str, path: Path) -> dict[str, CaseRecord]:
    """Return the saved records of a suite by case name, in the suite's order."""
    records = _read_results(path).get(suite_name, {})
    return {case_name: records[case_name] for case_name in SUITES[suite_name].cases if case_name in records}


def _save_record(suite_name: str, case_name: str, record: CaseRecord, path: Path) -> None:
    results = _read_results(path)
    results.setdefault(suite_name, {})[case_name] = record
    path.write_text(json.dumps(results, indent=1) + "\n")


def run_suite(suite_name: str, options: argparse.Namespace) -> list[str]:
    """Measure and save each selected case. Return the cases whose outputs differ from the reference."""
    suite = SUITES[suite_name]
    runner = BenchmarkRunner(
        data_directory=options.data,
        cache_directory=options.cache,
        openvino_python=options.openvino_python,
        repeat_count=options.repeats or suite.repeat_count,
        row_count=options.rows,
        overrides=options.ours,
    )
    mismatched_cases = []
    with closing(runner):
        for case_name, measure_case in suite.cases.items():
            if not any(fnmatch(case_name, pattern) for pattern in options.case_patterns):
                continue
            print(time.strftime("%X"), suite_name, case_name, file=sys.stderr)
            record = measure_case(runner)
            _save_record(suite_name, case_name, record, options.json)
            if get_min_matching_rows(record) not in (None, record.get("rows")):
                mismatched_cases.append(f"{suite_name} {case_name}")
    return mismatched_cases


def main() -> None:
    options = parse_options()
    mismatched_cases = []
    for suite_name in options.suites:
        if not options.saved:
            mismatched_cases += run_suite(suite_name, options)
        records = _read_suite_records(suite_name, options.json)
        if records:
            suite = SUITES[suite_name]
            print(format_markdown_table(suite.title, suite.build_table(records)), flush=True)
    if options.chart:
        draw_speedup_chart(_read_suite_records("peers", options.json), options.chart)
    if mismatched_cases:
        raise SystemExit(f"orchestrator's outputs differ from transformers' in: {', '.join(mismatched_cases)}")


if __name__ == "__main__":
    main()
