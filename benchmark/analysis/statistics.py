"""95% confidence intervals: Student's and Welch's on one task, and a stratified bootstrap across tasks.

The aggregates are those of Agarwal et al. (2021), Deep Reinforcement Learning at the Edge of the Statistical Precipice.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

CONFIDENCE = 0.95
RESAMPLE_COUNT = 10_000
BOOTSTRAP_SEED = 0

type TaskScores = Sequence[np.ndarray]  # one array per task, with the runs on the last axis


class Estimate(NamedTuple):
    """The bounds are NaN where there are too few seeds for an interval."""

    value: float
    low: float
    high: float


def compute_ci_half_width(standard_deviation: ArrayLike, seed_count: int) -> np.ndarray:
    """Of Student's interval for a mean. NaN for one seed."""
    return stats.t.ppf((1 + CONFIDENCE) / 2, seed_count - 1) * np.asarray(standard_deviation) / seed_count**0.5


def estimate_mean(scores: ArrayLike) -> Estimate:
    values = np.asarray(scores)
    half_width = compute_ci_half_width(values.std(ddof=1), len(values)) if len(values) > 1 else np.nan
    return Estimate(values.mean(), values.mean() - half_width, values.mean() + half_width)


def estimate_difference(scores: np.ndarray, baseline_scores: np.ndarray) -> Estimate:
    """The difference of the means, with Welch's interval."""
    difference = scores.mean() - baseline_scores.mean()
    counts = np.array([len(scores), len(baseline_scores)])
    if counts.min() < 2:
        return Estimate(difference, np.nan, np.nan)
    variances = np.array([scores.var(ddof=1), baseline_scores.var(ddof=1)]) / counts
    if variances.sum() == 0:
        return Estimate(difference, difference, difference)
    degrees_of_freedom = variances.sum() ** 2 / (variances**2 / (counts - 1)).sum()
    return Estimate(difference, *stats.t.interval(CONFIDENCE, degrees_of_freedom, difference, variances.sum() ** 0.5))


def compute_iqm(scores: TaskScores) -> np.ndarray:
    """The interquartile mean: the mean of the middle half of all runs of all tasks."""
    pooled = np.concatenate(scores, axis=-1)
    return stats.trim_mean(pooled, 0.25, axis=-1)


def compute_iqm_difference(scores: TaskScores, baseline_scores: TaskScores) -> np.ndarray:
    return compute_iqm(scores) - compute_iqm(baseline_scores)


def compute_improvement_probability(scores: TaskScores, baseline_scores: TaskScores) -> np.ndarray:
    """The probability that a run beats a baseline run, averaged over tasks. A tie counts as half."""
    probabilities = [
        (1 + np.sign(runs[..., :, None] - baseline_runs[..., None, :]).mean(axis=(-2, -1))) / 2
        for runs, baseline_runs in zip(scores, baseline_scores, strict=True)
    ]
    return np.mean(probabilities, axis=0)


def estimate_by_bootstrap(statistic: Callable[..., np.ndarray], *algorithms: TaskScores) -> Estimate:
    """The statistic with its percentile interval. Runs are resampled within each task of each algorithm."""
    value = float(statistic(*algorithms))
    strata = [runs for scores in algorithms for runs in scores]
    if min(map(len, strata)) < 2:
        return Estimate(value, np.nan, np.nan)
    task_count = len(algorithms[0])

    def compute_resampled(*resamples: np.ndarray, axis: int) -> np.ndarray:  # scipy passes axis=-1
        return statistic(*(resamples[index : index + task_count] for index in range(0, len(strata), task_count)))

    result = stats.bootstrap(
        strata,
        compute_resampled,
        n_resamples=RESAMPLE_COUNT,
        batch=1000,
        confidence_level=CONFIDENCE,
        method="percentile",
        rng=BOOTSTRAP_SEED,
    )
    return Estimate(value, *result.confidence_interval)
