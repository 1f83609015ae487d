"""Pairs each variant with its baseline, at the steps at which both were evaluated."""

import re
import sys
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from .flags import RAA_FLAGS, format_value
from .labels import list_labels
from .runs import RETURN, have_equal_settings
from .variants import Study, Variant

type Score = Literal["return", "auc"]


def compute_scores(returns: pd.DataFrame, score: Score) -> np.ndarray:
    """Per seed: the last evaluation, or the area under the curve (AUC) as the mean of all evaluations."""
    return (returns.iloc[-1] if score == "return" else returns.mean()).to_numpy()


@dataclass
class Comparison:
    task: str
    variant: Variant
    baseline: Variant
    returns: pd.DataFrame  # [steps, seeds], at the same steps as baseline_returns
    baseline_returns: pd.DataFrame

    @property
    def step(self) -> int:
        return int(self.returns.index[-1])

    @property
    def is_final(self) -> bool:
        return self.step == self.variant.total_steps == self.baseline.total_steps

    def get_scores(self, score: Score) -> tuple[np.ndarray, np.ndarray]:
        """The variant's and the baseline's."""
        return compute_scores(self.returns, score), compute_scores(self.baseline_returns, score)


def matches_query(variant: Variant, query: str) -> bool:
    """Whether each word of the query is in its label, or is its script or one of its `name=value` settings."""
    words = {variant.script, *re.split(r"[ ,()]+", variant.label)}
    words |= {f"{name}={format_value(value)}" for name, value in variant.settings.items()}
    return set(re.split(r"[ ,()]+", query)) - {""} <= words


def find_baseline(variant: Variant, variants: list[Variant], query: str | None = None) -> Variant:
    """Returns the variant itself if it has no baseline.

    The first match of the query, preferably of the same family. Otherwise always of the same family: for a variant
    with RAA, the nearest without it; for any other, the family's first variant.
    """

    def rank_relation(other: Variant) -> tuple[bool, bool]:
        return other.family != variant.family, other.uses_raa

    def rank_distance(other: Variant) -> tuple:
        names = (other.settings.keys() & variant.settings.keys()) - RAA_FLAGS - {"source", "total_timesteps"}
        difference_count = sum(other.settings[name] != variant.settings[name] for name in names)
        shared_steps = min(other.total_steps, variant.total_steps)
        return *rank_relation(other), difference_count, -shared_steps, other.total_steps

    if query:
        matches = [other for other in variants if other.label == query]
        if matches := matches or [other for other in variants if matches_query(other, query)]:
            return min(matches, key=rank_relation)
    nearest = min(variants, key=rank_distance)
    return nearest if variant.uses_raa and not nearest.uses_raa else min(variants, key=rank_relation)


def compare_variants(task: str, variant: Variant, baseline: Variant) -> Comparison | None:
    """None if they share no evaluation step."""
    returns, baseline_returns = variant.get_metric(RETURN).align(baseline.get_metric(RETURN), join="inner", axis=0)
    return Comparison(task, variant, baseline, returns, baseline_returns) if len(returns) else None


def get_evaluated_variants(variants: list[Variant]) -> list[Variant]:
    return [variant for variant in variants if any(len(run.returns) for run in variant.runs)]


def compare_with_baselines(study: Study, query: str | None = None) -> list[Comparison]:
    if query and not any(matches_query(variant, query) for variants in study.values() for variant in variants):
        sys.exit(f"--baseline {query!r} matches no variant; the labels are: {'; '.join(list_labels(study))}")
    comparisons = []
    for task, all_variants in study.items():
        variants = get_evaluated_variants(all_variants)
        for variant in variants:
            baseline = find_baseline(variant, variants, query)
            is_same_script = baseline.script == variant.script
            if is_same_script and have_equal_settings(baseline.settings, variant.settings, "total_timesteps"):
                continue
            if comparison := compare_variants(task, variant, baseline):
                comparisons.append(comparison)
            else:
                print(f"{task}: {variant.label} and {baseline.label} share no evaluation step", file=sys.stderr)
    return comparisons
