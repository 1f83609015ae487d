"""Aggregates the comparisons of a variant with its baseline across tasks."""

from collections import defaultdict
from dataclasses import dataclass

from .comparison import Comparison, Score
from .statistics import (
    Estimate,
    compute_improvement_probability,
    compute_iqm,
    compute_iqm_difference,
    estimate_by_bootstrap,
)


@dataclass
class Aggregate:
    """Scores are divided by the baseline's mean score on their task. The IQMs are None if undefined_tasks has any."""

    improvement_probability: Estimate
    undefined_tasks: list[str]  # where the baseline's mean is not positive, so that a ratio has no meaning
    iqm: Estimate | None = None
    baseline_iqm: Estimate | None = None
    iqm_difference: Estimate | None = None


def group_comparisons(comparisons: list[Comparison]) -> dict[tuple[str, str], list[Comparison]]:
    """By the labels of the variant and the baseline, for the pairs that are compared on two or more tasks."""
    groups = defaultdict(list)
    for comparison in sorted(comparisons, key=lambda comparison: comparison.task):  # the bootstrap depends on order
        groups[comparison.variant.label, comparison.baseline.label].append(comparison)
    return {labels: group for labels, group in groups.items() if len(group) > 1}


def aggregate_comparisons(comparisons: list[Comparison], score: Score) -> Aggregate:
    scores, baseline_scores = zip(*(comparison.get_scores(score) for comparison in comparisons), strict=True)
    probability = estimate_by_bootstrap(compute_improvement_probability, scores, baseline_scores)
    means = [runs.mean() for runs in baseline_scores]
    if undefined_tasks := [comparison.task for comparison, mean in zip(comparisons, means, strict=True) if mean <= 0]:
        return Aggregate(probability, undefined_tasks)
    normalized = [runs / mean for runs, mean in zip(scores, means, strict=True)]
    baseline_normalized = [runs / mean for runs, mean in zip(baseline_scores, means, strict=True)]
    return Aggregate(
        probability,
        undefined_tasks,
        iqm=estimate_by_bootstrap(compute_iqm, normalized),
        baseline_iqm=estimate_by_bootstrap(compute_iqm, baseline_normalized),
        iqm_difference=estimate_by_bootstrap(compute_iqm_difference, normalized, baseline_normalized),
    )
