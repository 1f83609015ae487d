"""The result of one run: its configuration and its metrics."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from .flags import format_json, format_value, is_execution_flag, parse_env_kwargs

RETURN = "eval/episodic_return"
STEPS_PER_SECOND = "charts/SPS"
SECONDS = "seconds"  # training time at each evaluation, derived from STEPS_PER_SECOND
EPISODE_WINDOW = 100  # a per-episode metric is the moving average over this many episodes
LOG_INTERVAL = 100  # steps between the scripts' rows in metrics.csv
FORMAT_1_TOLERANCE = 0.00501  # exports of format 1 round returns to two decimals


def is_episode_metric(metric: str) -> bool:
    return metric.startswith("charts/episodic_")


@dataclass(eq=False)
class RunResult:
    path: Path
    config: dict[str, Any]  # script, source, flags, versions, commits and id; optionally device
    metrics: dict[str, pd.Series]  # each indexed by global_step
    is_truncated: bool = False  # the file's last line had no newline, and was dropped
    is_format_1: bool = False  # an export of format 1, which has no id and no source hash

    @property
    def flags(self) -> dict[str, Any]:
        return self.config["flags"]

    @property
    def script(self) -> str:
        return self.config["script"]

    @property
    def seed(self) -> int:
        return self.flags["seed"]

    @property
    def total_steps(self) -> int:
        return self.flags["total_timesteps"]

    @property
    def returns(self) -> pd.Series:
        return self.metrics[RETURN] if RETURN in self.metrics else pd.Series(dtype=float)

    @cached_property
    def last_step(self) -> int:
        return max((int(series.index[-1]) for series in self.metrics.values()), default=0)

    @cached_property
    def task(self) -> str:
        """The environment's id and its constructor arguments, such as `Pendulum-v1 (g=1)`."""
        env_kwargs = parse_env_kwargs(self.flags.get("env_kwargs", "{}"))
        arguments = ", ".join(f"{name}={format_json(value)}" for name, value in env_kwargs.items())
        return f"{self.flags['env_id']} ({arguments})" if arguments else self.flags["env_id"]

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Everything that can change the result, apart from the script's name, the task and the seed."""
        settings = {
            name: value
            for name, value in self.flags.items()
            if name not in ("env_id", "env_kwargs", "seed") and not is_execution_flag(name)
        }
        if settings.get("exp_name") == self.script:
            del settings["exp_name"]
        return settings | ({"source": self.config["source"]} if self.config.get("source") else {})

    def has_reached_end(self) -> bool:
        """Whether the metrics cover total_timesteps, the last scheduled evaluation included."""
        if self.is_truncated:
            return False
        eval_frequency = self.flags.get("eval_frequency", 0)
        if 0 < eval_frequency <= self.total_steps:
            if self.returns.empty or self.returns.index[-1] + eval_frequency <= self.total_steps:
                return False
            if self.metrics.keys() <= {RETURN, SECONDS}:  # no other metric can show a later step
                return True
        return self.last_step + LOG_INTERVAL > self.total_steps

    def get_unfinished_reason(self) -> str | None:
        if self.is_truncated:
            return "its last line has no newline, and may be truncated"
        if not self.has_reached_end():
            return f"at step {self.last_step:,} of {self.total_steps:,}"
        if self.flags.get("eval_frequency") == 0 and len(self.returns) and self.returns.index[-1] < self.total_steps:
            return f"its evaluations end at step {self.returns.index[-1]:,} of {self.total_steps:,}"
        return None

    def is_finished(self) -> bool:
        return self.get_unfinished_reason() is None

    def downsample_metric(self, metric: str, point_count: int) -> pd.Series:
        """Means over point_count equal intervals of the run. Evaluations are never downsampled."""
        series = self.metrics[metric]
        if metric in (RETURN, SECONDS):
            return series
        end_step = max(self.total_steps if self.is_finished() else 0, self.last_step)
        edges = end_step * np.arange(1, point_count + 1) // point_count
        intervals = series.groupby(edges[np.searchsorted(edges, series.index)])
        return intervals.last() if is_episode_metric(metric) else intervals.mean()

    def limit_steps(self, step_count: int) -> RunResult:
        """The first step_count steps, as a run of that length."""
        metrics = {name: series.loc[:step_count] for name, series in self.metrics.items()}
        metrics = {name: series for name, series in metrics.items() if len(series)}
        config = self.config | {"flags": self.flags | {"total_timesteps": step_count}}
        is_truncated = self.is_truncated and self.last_step <= step_count
        return replace(self, config=config, metrics=metrics, is_truncated=is_truncated)


def have_equal_settings(first: dict[str, Any], second: dict[str, Any], *ignored_names: str) -> bool:
    names = (first.keys() | second.keys()) - set(ignored_names)
    return all(format_value(first.get(name)) == format_value(second.get(name)) for name in names)


def is_same_run(first: RunResult, second: RunResult) -> bool:
    """Whether one is a copy, an export, an earlier state or an exact repetition of the other."""
    if (first.script, first.task, first.seed) != (second.script, second.task, second.seed):
        return False
    run_id = first.config.get("id")
    has_format_1 = first.is_format_1 or second.is_format_1
    may_be_resumed = has_format_1 or (run_id is not None and run_id == second.config.get("id"))
    resumable_names = ("total_timesteps", "source", "eval_frequency") if may_be_resumed else ()
    if not have_equal_settings(first.settings, second.settings, *resumable_names):
        return False
    count = min(len(first.returns), len(second.returns))
    if count == 0:
        return run_id == second.config.get("id")
    first_returns = first.returns.iloc[:count]
    second_returns = second.returns.iloc[:count]
    tolerance = FORMAT_1_TOLERANCE if has_format_1 else 0
    return first_returns.index.equals(second_returns.index) and np.allclose(
        first_returns, second_returns, rtol=1e-8, atol=tolerance
    )
