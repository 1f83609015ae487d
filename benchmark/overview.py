"""Draws the figures and prints the tables of the README and docs/results.md, from the committed results.

Run: python benchmark/overview.py
"""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tyro
from analysis import figures
from analysis.comparison import compare_variants, compare_with_baselines, compute_scores
from analysis.grouping import group_runs
from analysis.loading import load_runs
from analysis.runs import RETURN
from analysis.statistics import estimate_difference, estimate_mean
from analysis.tables import format_estimate, format_markdown_table, format_results_table
from analysis.variants import Study, Variant
from headline import draw_headline, format_published_table

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
RESULTS_DIRECTORY = REPOSITORY_ROOT / "benchmark/results"
HEADLINE_EXPERIMENT = "headline"  # the one that is shown beside the published returns
ANDERSON_METRICS = ("raa/target_shift", "raa/alpha_newest", "raa/alpha_norm")
RESULT_COLUMNS = ("Task", "Variant", "Seeds", "Steps", "Final return", "AUC", "Baseline", "AUC difference")
BASELINE = "Baseline"
RAA = "With RAA"
LONG_PERIOD_BASELINE = "Baseline with a 5x target period"


class SummaryRow(NamedTuple):
    title: str
    experiment: str
    task: str
    labels: dict[str, str]  # from a variant's role to its default label


def make_dqn_labels(period: int) -> dict[str, str]:
    return {
        BASELINE: f"DQN (period={period})",
        RAA: "RAA-DQN (lam=0.1)",
        LONG_PERIOD_BASELINE: f"DQN (period={5 * period})",
    }


SUMMARY_ROWS = [
    SummaryRow("DQN, CartPole", "classic", "CartPole-v1", make_dqn_labels(1000)),
    SummaryRow("DQN, CartPole, Huber loss", "classic-huber", "CartPole-v1", make_dqn_labels(1000)),
    SummaryRow("DQN, Acrobot", "classic", "Acrobot-v1", make_dqn_labels(100)),
    SummaryRow(
        "TD3, Pendulum", "pendulum", "Pendulum-v1", {BASELINE: "TD3 (tau=0.005)", RAA: "RAA-TD3 (lam=0.001, m=5)"}
    ),
]


def select_summary_variants(studies: dict[str, Study]) -> Study:
    """The default RAA variant of each small task and its baselines, labelled by role."""
    summary = {}
    for row in SUMMARY_ROWS:
        variants = {variant.label: variant for variant in studies[row.experiment][row.task]}
        summary[row.title] = [replace(variants[label], label=role) for role, label in row.labels.items()]
    return summary


def format_auc_difference(variant: Variant, baseline: Variant) -> str:
    comparison = compare_variants("", variant, baseline)
    assert comparison
    return format_estimate(estimate_difference(*comparison.get_scores("auc")), sign="+")


def format_summary_table(summary: Study) -> str:
    rows = [["Algorithm and task", "Seeds", "Baseline", "With RAA", "Gain", "Gain over a 5x target period"]]
    for title, (baseline, raa, *long_period_baselines) in summary.items():
        aucs = [format_estimate(estimate_mean(compute_scores(x.get_metric(RETURN), "auc"))) for x in (baseline, raa)]
        long_period_gain = "".join(format_auc_difference(raa, x) for x in long_period_baselines)
        rows.append([title, str(len(raa.runs)), *aucs, format_auc_difference(raa, baseline), long_period_gain])
    return format_markdown_table(rows)


def select_raa_variants(study: Study) -> Study:
    return {task: [variant for variant in variants if variant.uses_raa] for task, variants in study.items()}


def format_anderson_table(studies: dict[str, Study]) -> str:
    """Medians over seeds and steps."""
    rows = [["Experiment", "Task", "Variant", *ANDERSON_METRICS]]
    for experiment, study in studies.items():
        for task, variants in select_raa_variants(study).items():
            for variant in variants:
                values = [variant.get_metric(metric) for metric in ANDERSON_METRICS]
                if all(table.size for table in values):
                    rows.append([experiment, task, variant.label, *(f"{np.median(table):.2g}" for table in values)])
    return format_markdown_table(rows)


def main(out: Path = REPOSITORY_ROOT / "docs") -> None:
    """Writes overview.png, headline.png and weights.png.

    Args:
        out: the directory for the figures
    """
    studies = {path.name: group_runs(load_runs([path])) for path in sorted(RESULTS_DIRECTORY.glob("*/"))}
    summary = select_summary_variants(studies)
    tables = {"summary": format_summary_table(summary), "weights": format_anderson_table(studies)}
    for experiment, study in studies.items():
        tables[experiment] = format_results_table(study, compare_with_baselines(study), RESULT_COLUMNS)
    for task, variants in studies[HEADLINE_EXPERIMENT].items():
        tables[f"published {task}"] = format_published_table(task, variants)
    print("\n\n".join(f"{name}:\n\n{table}" for name, table in tables.items()))

    small_tasks = {"CartPole-v1": studies["classic"]["CartPole-v1"]} | studies["pendulum"]
    figures.save_figure(figures.draw_study(summary), out / "overview.png")
    figures.save_figure(draw_headline(studies[HEADLINE_EXPERIMENT]), out / "headline.png")
    figures.save_figure(figures.draw_study(select_raa_variants(small_tasks), ANDERSON_METRICS), out / "weights.png")


if __name__ == "__main__":
    tyro.cli(main)
