"""Writes finished runs as <task>/<variant>-<seed>.csv, and the scores of all runs as one CSV file."""

import hashlib
import json
import re
import sys
from pathlib import Path

import pandas as pd

from .flags import format_value
from .parsing import READ_ERRORS, read_exported_run
from .runs import RETURN, RunResult, have_equal_settings, is_same_run
from .variants import Study, Variant

FORMAT = 2
POINT_COUNT = 40  # of each metric other than the evaluations, which are all kept
HEADER_KEYS = ("script", "source", "versions", "commits", "id", "device")
PRIVATE_FLAGS = ("run_dir", "wandb_entity")


def write_files_atomically(texts: dict[Path, str]) -> None:
    """Replaces no file until every text is on disk, so that a full disk leaves the old files intact."""
    temporary_paths = {path: path.with_name(f"{path.name}.partial") for path in texts}
    try:
        for path, text in texts.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary_paths[path].write_text(text, "utf-8", newline="")
        for path, temporary_path in temporary_paths.items():
            temporary_path.replace(path)
    finally:
        for temporary_path in filter(Path.exists, temporary_paths.values()):
            temporary_path.unlink()


def format_run(run: RunResult) -> str:
    header = {key: run.config[key] for key in HEADER_KEYS if run.config.get(key)}
    header["format"] = FORMAT
    header["flags"] = {name: value for name, value in run.flags.items() if name not in PRIVATE_FLAGS}
    columns = {}
    for metric in sorted(run.metrics, key=lambda metric: metric != RETURN):
        number_format = "{:.9g}" if metric == RETURN else "{:.5g}"
        columns[metric] = run.downsample_metric(metric, POINT_COUNT).map(number_format.format)
    rows = pd.DataFrame(columns).sort_index().to_csv(index_label="global_step", lineterminator="\n")
    return f"# {json.dumps(header)}\n{rows}"


def sanitize_file_name(text: str) -> str:
    return re.sub(r"[^\w.,=+-]", "-", re.sub(",? [(]?", ",", text).rstrip(")"), flags=re.ASCII)[:150].lstrip(".")


def resolve_export_path(
    run: RunResult, variant: Variant, output_directory: Path, existing: dict[Path, RunResult | None]
) -> Path | None:
    """None if the run is already exported. The only file that it may replace is an export of its own start."""
    for path, other in existing.items():
        if other is None or (other.script, other.task, other.seed) != (run.script, run.task, run.seed):
            continue
        if is_same_run(run, other):
            return path if other.total_steps < run.total_steps or not other.is_finished() else None
        if have_equal_settings(other.settings, run.settings):
            sys.exit(f"{path} holds another run with the settings and seed of {run.path}; nothing was exported")
    details = [f"{name}={format_value(value)}" for name, value in variant.label_settings.items()]
    name = sanitize_file_name(",".join([run.script, *details]))
    digest = hashlib.sha256(json.dumps([run.script, run.task, run.settings], sort_keys=True).encode()).hexdigest()
    for stem in (name, f"{name},{digest[:8]}"):
        path = output_directory / sanitize_file_name(run.task) / f"{stem}-{run.seed}.csv"
        if path not in existing:
            return path
    sys.exit(f"{path} exists and is not an export of {run.path}; nothing was exported")


def read_existing_exports(output_directory: Path) -> dict[Path, RunResult | None]:
    """At any depth, since format 1 had no directory per task. None stands for an unreadable file."""
    existing: dict[Path, RunResult | None] = {}
    for path in sorted(output_directory.rglob("*.csv")):
        try:
            existing[path] = read_exported_run(path)
        except READ_ERRORS:
            existing[path] = None
    return existing


def export_runs(study: Study, output_directory: Path) -> None:
    existing = read_existing_exports(output_directory)
    texts = {}
    for variants in study.values():
        for variant in variants:
            for run in variant.finished_runs:
                if path := resolve_export_path(run, variant, output_directory, existing):
                    existing[path] = run
                    texts[path] = format_run(run)
    write_files_atomically(texts)
    print(f"Exported {len(texts)} runs to {output_directory}", file=sys.stderr)


def export_scores(study: Study, path: Path) -> None:
    """One row per run, with a column for each setting. An unfinished run has no scores."""
    rows = []
    for task, variants in study.items():
        for variant in variants:
            for run in variant.finished_runs + variant.unfinished_runs:
                is_finished = run.is_finished()
                row = {
                    "task": task,
                    "variant": variant.label,
                    "script": run.script,
                    "seed": run.seed,
                    "finished": is_finished,
                    "final_return": run.returns.get(run.total_steps) if is_finished else None,
                    "auc": run.returns.mean() if is_finished else None,
                    "path": run.path,
                }
                rows.append(row | {name: value for name, value in run.settings.items() if name not in row})
    write_files_atomically({path: pd.DataFrame(rows, dtype=object).to_csv(index=False, lineterminator="\n")})
