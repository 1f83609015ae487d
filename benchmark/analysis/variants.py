"""A variant: the runs of one script on one task that differ only in their seed."""

import re
import sys
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from .runs import RunResult

# By script: the name without RAA. None of these scripts has a schedule that depends on total_timesteps.
ALGORITHM_NAMES = {
    "td3_continuous": "TD3",
    "raa_td3_continuous": "TD3",
    "dqn_atari": "Dueling-DQN",
    "raa_dqn_atari": "Dueling-DQN",
    "cartpole": "DQN",
}


@dataclass(eq=False)
class Variant:
    script: str
    settings: dict[str, Any]
    finished_runs: list[RunResult] = field(default_factory=list)
    unfinished_runs: list[RunResult] = field(default_factory=list)
    prefix_runs: list[RunResult] = field(default_factory=list)  # the starts of longer runs, for seeds that it lacks
    label_settings: dict[str, Any] = field(default_factory=dict)  # those that distinguish it from other variants
    label: str = ""

    @property
    def runs(self) -> list[RunResult]:
        """The runs that its statistics average, one per seed."""
        return self.finished_runs + self.prefix_runs

    @property
    def total_steps(self) -> int:
        return (self.runs or self.unfinished_runs)[0].total_steps

    @property
    def family(self) -> str:
        """The script's name without `raa`, which a baseline and its RAA version share."""
        return "_".join(word for word in re.split("[_-]", self.script) if word.lower() != "raa")

    @property
    def uses_raa(self) -> bool:
        return self.settings.get("m", 1) != 1 or self.settings.get("beta", 0) != 0

    def get_metric(self, metric: str, point_count: int = 200) -> pd.DataFrame:
        """The metric at the steps that all its runs cover, [steps, seeds]."""
        columns = {run.seed: run.downsample_metric(metric, point_count) for run in self.runs if metric in run.metrics}
        if not columns:
            return pd.DataFrame()
        table = pd.concat(columns, axis=1).sort_index().sort_index(axis=1)
        return table.interpolate("index", limit_area="inside").dropna()

    def add_run(self, run: RunResult) -> None:
        if reason := run.get_unfinished_reason():
            print(f"Unfinished ({reason}), so not in the table: {run.path}", file=sys.stderr)
            self.unfinished_runs.append(run)
            return
        for other in self.finished_runs:
            if other.seed == run.seed:
                sys.exit(f"Cannot average {other.path} with {run.path}: they have the same seed")
            if not other.returns.index.equals(run.returns.index):
                sys.exit(f"Cannot average {other.path} with {run.path}: they were evaluated at different steps")
        if self.finished_runs and self.finished_runs[0].config.get("versions") != run.config.get("versions"):
            print(f"Averaged across package versions: {self.finished_runs[0].path} and {run.path}", file=sys.stderr)
        self.finished_runs.append(run)


type Study = dict[str, list[Variant]]  # by task, with the variants without RAA first
