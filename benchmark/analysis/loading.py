"""Finds the runs under a list of paths."""

import sys
from collections import defaultdict
from pathlib import Path

from .parsing import READ_ERRORS, read_exported_run, read_run_directory
from .runs import RunResult, is_same_run


def remove_duplicates(runs: list[RunResult]) -> list[RunResult]:
    """Of the copies of a run, keeps the finished one, then the longest, then the run directory."""

    def rank_copy(run: RunResult) -> tuple[bool, int, bool, bool]:
        return run.is_finished(), run.last_step, run.path.is_dir(), not run.is_format_1

    kept: dict[tuple[str, str, int], list[RunResult]] = defaultdict(list)
    duplicates = set()
    for run in sorted(runs, key=rank_copy, reverse=True):
        candidates = kept[run.script, run.task, run.seed]
        if any(other.last_step >= run.last_step and is_same_run(run, other) for other in candidates):
            duplicates.add(run)
        else:
            candidates.append(run)
    return [run for run in runs if run not in duplicates]


def load_runs(paths: list[Path], step_count: int | None = None) -> list[RunResult]:
    """Reads run directories and exported results at any depth. Names each unreadable file and skips it.

    With step_count, every run is read as a run of that length; one that has not reached it is unfinished.
    """
    runs = []
    for path in paths:
        files = [path] if path.is_file() else sorted(path.rglob("*.csv"))
        if not files:
            sys.exit(f"No runs in {path}")
        for file in files:
            try:
                runs.append(read_run_directory(file.parent) if file.name == "metrics.csv" else read_exported_run(file))
            except READ_ERRORS as error:
                print(f"Skipped {file}: {str(error).strip()}", file=sys.stderr)
    if not runs:
        sys.exit("No readable runs")
    if step_count is not None:
        runs = [run.limit_steps(step_count) for run in runs]
    return remove_duplicates(runs)
