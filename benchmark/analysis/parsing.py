"""Parses and validates one run directory or one exported result."""

import csv
import io
import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from .flags import parse_env_kwargs
from .runs import EPISODE_WINDOW, RETURN, SECONDS, STEPS_PER_SECOND, RunResult, is_episode_metric

READ_ERRORS = (OSError, ValueError, TypeError, AttributeError, csv.Error)


def read_complete_lines(path: Path) -> tuple[str, bool]:
    """The text up to the last newline, without leading empty rows, and whether a partial line follows it."""
    text, newline, remainder = path.read_text("utf-8-sig").rpartition("\n")
    return (text + newline).lstrip(" ,\n"), bool(remainder.strip())


def parse_table(text: str, required_columns: list[str]) -> pd.DataFrame:
    """Indexed by global_step. Raises ValueError for text in a numeric column, such as a locale's `12,345`."""
    text = text.lstrip(" ,\n")
    header = text.partition("\n")[0]
    column_names = [name.strip() for name in next(csv.reader([header], skipinitialspace=True))]
    for name in ("global_step", *required_columns):
        if name not in column_names:
            raise ValueError(f"expected a header with the column {name}, separated by commas, not {header[:60]!r}")
    table = pd.read_csv(
        io.BytesIO(text.encode()), skipinitialspace=True, low_memory=False, dtype={"metric": "category"}
    )
    table = table.rename(columns=str.strip).dropna(how="all")
    for name in list(table):
        if name in ("global_step", "value", "return", SECONDS) or "/" in name:
            try:
                table[name] = pd.to_numeric(table[name])
            except ValueError as error:
                raise ValueError(f"column {name}: {error}") from None
        elif name not in required_columns and table[name].dtype.kind not in "if":
            del table[name]
    if (table.global_step % 1 != 0).any() or not table.global_step.is_monotonic_increasing:
        raise ValueError("its global_step column must hold integers in ascending order")
    return table.astype({"global_step": int}).set_index("global_step")


def validate_config(config: dict[str, Any]) -> None:
    if not isinstance(config.get("script"), str) or not isinstance(config.get("flags"), dict):
        raise ValueError("its config has no script or no flags")
    for name, expected_type in (("env_id", str), ("seed", int), ("total_timesteps", int | float)):
        if not isinstance(config["flags"].get(name), expected_type):
            raise ValueError(f"its config has no valid {name}")
    parse_env_kwargs(config["flags"].get("env_kwargs", "{}"))


def validate_returns(run: RunResult) -> None:
    for name, series in run.metrics.items():
        if name.endswith("return") and not np.isfinite(series).all():  # a diagnostic metric may be NaN
            raise ValueError(f"its {name} at step {series.index[~np.isfinite(series)][0]} is NaN or infinite")
    steps = run.returns.index
    if steps.has_duplicates:
        raise ValueError(f"it has two returns at step {steps[steps.duplicated()][0]}")


def read_config(run_directory: Path) -> dict[str, Any]:
    config = json.loads((run_directory / "config.json").read_bytes())
    validate_config(config)
    return config


def read_run_directory(run_directory: Path) -> RunResult:
    config = read_config(run_directory)
    commits_path = run_directory / "commits.txt"
    if commits_path.exists():
        config["commits"] = sorted(set(commits_path.read_text().split()))
    # A later start from the same step has discarded whatever the earlier one trained.
    source_by_step = {start.get("step"): start.get("source") for start in config.get("starts", [config])}
    config["source"] = "+".join(dict.fromkeys(filter(None, source_by_step.values())))

    text, is_truncated = read_complete_lines(run_directory / "metrics.csv")
    table = parse_table(text, ["metric", "value"])
    if table.metric.isna().any():
        raise ValueError(f"its row at step {table.index[table.metric.isna()][0]} has no metric name")
    metric_names = table.metric.map(lambda name: str(name).strip())
    metrics = {str(name): series for name, series in table.value.groupby(metric_names.array)}
    run = RunResult(run_directory, config, metrics, is_truncated)
    validate_returns(run)
    for name in filter(is_episode_metric, metrics):
        metrics[name] = metrics[name].rolling(EPISODE_WINDOW, min_periods=1).mean()
    if RETURN in metrics and STEPS_PER_SECOND in metrics:  # the median rate excludes pauses
        learning_steps = np.maximum(run.returns.index - run.flags.get("learning_starts", 0), 0)
        metrics[SECONDS] = pd.Series(learning_steps / metrics[STEPS_PER_SECOND].median(), run.returns.index)
    return run


def read_exported_run(path: Path) -> RunResult:
    text, is_truncated = read_complete_lines(path)
    header, _, rows = text.partition("\n")
    if header.startswith('"'):  # a spreadsheet has split the JSON into quoted cells
        header = ",".join(next(csv.reader([header])))
    if not header.startswith("#"):
        raise ValueError("its first line is not the JSON header of an exported result")
    config = json.loads(header.removeprefix("#").rstrip(", "))
    validate_config(config)

    table = parse_table(rows, []).rename(columns={"return": RETURN})  # the column's name in format 1
    metrics = {str(name): series.dropna() for name, series in table.items() if series.notna().any()}
    if RETURN in table and SECONDS in metrics:  # a step with seconds was evaluated, so an empty return there is NaN
        metrics[RETURN] = table[RETURN][table[RETURN].notna() | table[SECONDS].notna()]
    run = RunResult(path, config, metrics, is_truncated, is_format_1="format" not in config)
    validate_returns(run)
    if run.last_step > run.total_steps:
        raise ValueError(f"it has step {run.last_step}, beyond its total_timesteps of {run.total_steps}")
    return run
