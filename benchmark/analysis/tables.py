"""Markdown tables. Every interval is a 95% confidence interval: `±` is a t interval, `[low, high]` a bootstrap one."""

import math
import re
import sys

import numpy as np

from .aggregation import aggregate_comparisons, group_comparisons
from .comparison import Comparison, Score, compute_scores, get_evaluated_variants
from .runs import RETURN, SECONDS
from .statistics import Estimate, estimate_difference, estimate_mean
from .variants import Study, Variant

VARIANT_COLUMNS = ["Task", "Variant", "Seeds", "Steps", "Final return", "AUC", "Minutes"]
COMPARISON_COLUMNS = ["Baseline", "Return difference", "AUC difference", "Reaches the baseline's return"]
AGGREGATE_COLUMNS = ["Variant", "Baseline", "Tasks", "Score", "IQM", "Baseline IQM", "IQM difference", "P(improvement)"]
# An underscore inside a word, and a bracket that opens no link, are already literal.
MARKDOWN_SYNTAX = re.compile(r"[\\`*<>|$~&]|(?<![^\W_])_|_(?![^\W_])|\](?=\()")


def escape_markdown(text: str) -> str:
    return MARKDOWN_SYNTAX.sub(r"\\\g<0>", " ".join(text.splitlines()))


def format_markdown_table(rows: list[list[str]]) -> str:
    header, *body = ([escape_markdown(cell) for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *body])


def format_estimate(estimate: Estimate, sign: str = "") -> str:
    """`value ± half-width`, with at least three significant digits of the larger. sign="+" always shows the sign."""
    half_width = (estimate.high - estimate.low) / 2
    magnitude = np.nanmax([abs(estimate.value), half_width]) or 1
    decimals = max(0, 2 - math.floor(math.log10(magnitude)))
    value = f"{estimate.value:{sign},.{decimals}f}"
    return value if np.isnan(half_width) else f"{value} ± {half_width:,.{decimals}f}"


def format_bootstrap_estimate(estimate: Estimate | None, sign: str = "") -> str:
    if estimate is None:
        return "undefined"
    value, low, high = (f"{number:{sign}z.2f}" for number in estimate)
    return value if np.isnan(estimate.low) else f"{value} [{low}, {high}]"


def compute_minutes(variant: Variant, step: int) -> float:
    """The mean training time up to the evaluation at the step. NaN if no run logged its speed."""
    return variant.get_metric(SECONDS).mean(axis=1).get(step, np.nan) / 60


def format_variant_cells(task: str, variant: Variant) -> list[str]:
    returns = variant.get_metric(RETURN)
    last_step = returns.index[-1]
    final_return = ""
    if last_step == variant.total_steps:
        final_return = format_estimate(estimate_mean(compute_scores(returns, "return")))
    else:
        print(
            f"{task}: {variant.label} has no final return, since step {variant.total_steps:,} was not evaluated; "
            f"--steps {last_step} reports its last evaluation",
            file=sys.stderr,
        )
    auc = format_estimate(estimate_mean(compute_scores(returns, "auc")))
    minutes = compute_minutes(variant, last_step)
    duration = "" if np.isnan(minutes) else f"{minutes:.2f}"
    return [task, variant.label, str(returns.shape[1]), f"{variant.total_steps:,}", final_return, auc, duration]


def format_time_to_baseline(comparison: Comparison) -> str:
    """When the variant's mean curve first reaches the baseline's mean return at the comparison's step."""
    has_reached = comparison.returns.mean(axis=1) >= comparison.baseline_returns.mean(axis=1).iloc[-1]
    if not has_reached.any():
        return "never"
    step = has_reached.idxmax()
    minutes = compute_minutes(comparison.variant, step)
    return f"{step:,} steps" + ("" if np.isnan(minutes) else f", {minutes:.1f} min")


def format_comparison_cells(comparison: Comparison | None) -> list[str]:
    if comparison is None:
        return [""] * len(COMPARISON_COLUMNS)
    return [
        comparison.baseline.label + ("" if comparison.is_final else f", both at step {comparison.step:,}"),
        format_estimate(estimate_difference(*comparison.get_scores("return")), sign="+"),
        format_estimate(estimate_difference(*comparison.get_scores("auc")), sign="+"),
        format_time_to_baseline(comparison),
    ]


def format_results_table(study: Study, comparisons: list[Comparison], columns: tuple[str, ...] = ()) -> str:
    """One row for each variant that has finished, evaluated runs. By default it has all columns."""
    comparison_by_variant = {comparison.variant: comparison for comparison in comparisons}
    rows = [VARIANT_COLUMNS + COMPARISON_COLUMNS]
    for task, variants in study.items():
        for variant in get_evaluated_variants(variants):
            comparison = comparison_by_variant.get(variant)
            rows.append(format_variant_cells(task, variant) + format_comparison_cells(comparison))
    indices = [rows[0].index(name) for name in columns or rows[0]]
    return format_markdown_table([[row[index] for index in indices] for row in rows])


def format_aggregate_table(comparisons: list[Comparison]) -> str:
    """The table and its normalization. Empty if no pair of variants is compared on several tasks."""
    rows = [AGGREGATE_COLUMNS]
    undefined_tasks: set[str] = set()
    for labels, group in group_comparisons(comparisons).items():
        is_final = all(comparison.is_final for comparison in group)
        score_names: dict[Score, str] = {"return": "Final return" if is_final else "Last shared return", "auc": "AUC"}
        for score, score_name in score_names.items():
            aggregate = aggregate_comparisons(group, score)
            undefined_tasks.update(aggregate.undefined_tasks)
            estimates = [
                format_bootstrap_estimate(aggregate.iqm),
                format_bootstrap_estimate(aggregate.baseline_iqm),
                format_bootstrap_estimate(aggregate.iqm_difference, sign="+"),
                format_bootstrap_estimate(aggregate.improvement_probability),
            ]
            rows.append([*labels, str(len(group)), score_name, *estimates])
    if len(rows) == 1:
        return ""
    caption = (
        "IQM is the interquartile mean of the runs' scores, each divided by the baseline's mean score on its task. "
        "Brackets are 95% stratified bootstrap intervals."
    )
    if undefined_tasks:
        caption += f" The IQM is undefined where that mean is not positive: {', '.join(sorted(undefined_tasks))}."
    return f"{format_markdown_table(rows)}\n\n{escape_markdown(caption)}"


def format_tables(study: Study, comparisons: list[Comparison]) -> str:
    return f"{format_results_table(study, comparisons)}\n\n{format_aggregate_table(comparisons)}".rstrip()
