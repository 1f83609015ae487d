"""Our results beside the published returns, as tables and a figure for overview.py."""

from typing import Any, NamedTuple

import matplotlib
import numpy as np
from analysis import figures
from analysis.runs import RETURN
from analysis.statistics import Estimate, compute_ci_half_width, estimate_mean
from analysis.tables import format_estimate, format_markdown_table
from analysis.variants import Study, Variant
from matplotlib.figure import Figure

PAPER_RAA = "RAA-TD3, the paper's Figure 1"
PAPER_TD3 = "TD3, the paper's Figure 1"
RAA_LOGS = "RAA, its authors' logs"
TD3_LOGS = "TD3, its authors' logs"
MARKERS = {PAPER_RAA: "^", PAPER_TD3: "v", RAA_LOGS: "o", TD3_LOGS: "s"}


class PublishedResult(NamedTuple):
    label: str
    seed_count: int
    means: dict[int, float]  # by step
    standard_deviations: tuple[float, ...] = ()  # over seeds, at the same steps; none for values read from a figure

    def get_estimates(self) -> dict[int, Estimate]:
        half_widths = compute_ci_half_width(self.standard_deviations or [np.nan] * len(self.means), self.seed_count)
        return {
            step: Estimate(mean, mean - half_width, mean + half_width)
            for (step, mean), half_width in zip(self.means.items(), half_widths, strict=True)
        }


PUBLISHED_RESULTS = {
    "HalfCheetah-v4": [
        PublishedResult(PAPER_RAA, 7, {200_000: 6200, 1_000_000: 10300}),
        PublishedResult(PAPER_TD3, 7, {200_000: 5400, 1_000_000: 8450}),
        PublishedResult(TD3_LOGS, 10, {50_000: 3352, 100_000: 5514, 200_000: 6833, 10**6: 9567}, (851, 554, 683, 833)),
    ],
    "Hopper-v4": [
        PublishedResult(PAPER_RAA, 7, {200_000: 1700, 1_000_000: 3450}),
        PublishedResult(PAPER_TD3, 7, {200_000: 1100, 1_000_000: 3400}),
        PublishedResult(TD3_LOGS, 10, {50_000: 285, 100_000: 659, 200_000: 2441, 10**6: 3391}, (69, 752, 746, 378)),
    ],
    "Walker2d-v4": [
        PublishedResult(PAPER_RAA, 7, {200_000: 800, 1_000_000: 4300}),
        PublishedResult(PAPER_TD3, 7, {200_000: 650, 1_000_000: 3950}),
        PublishedResult(RAA_LOGS, 7, {100_000: 424, 300_000: 3041, 500_000: 3956, 10**6: 4568}, (229, 861, 976, 530)),
    ],
    "Ant-v4": [
        PublishedResult(PAPER_RAA, 7, {200_000: 950, 1_000_000: 5200}),
        PublishedResult(PAPER_TD3, 7, {200_000: 950, 1_000_000: 4600}),
    ],
    "QbertNoFrameskip-v4": [
        PublishedResult(RAA_LOGS, 5, {250_000: 166, 500_000: 231, 750_000: 279, 10**6: 583}, (16, 13, 15, 79)),
    ],
}


def get_published_metric(task: str) -> str:
    """The authors' Atari logs hold the mean of the last 100 training games."""
    return "charts/episodic_return" if "NoFrameskip" in task else RETURN


def format_published_table(task: str, variants: list[Variant]) -> str:
    steps = sorted({step for result in PUBLISHED_RESULTS[task] for step in result.means})

    def format_row(label: str, seed_count: int, estimates: dict[int, Estimate]) -> list[str]:
        return [label, str(seed_count), *(format_estimate(estimates[s]) if s in estimates else "" for s in steps)]

    rows = [[task, "Seeds", *(f"{step:,}" for step in steps)]]
    for variant in variants:
        values = variant.get_metric(get_published_metric(task))
        estimates = {step: estimate_mean(values.loc[step]) for step in steps if step in values.index}
        rows.append(format_row(f"{variant.label}, ours", values.shape[1], estimates))
    for result in PUBLISHED_RESULTS[task]:
        rows.append(format_row(result.label, result.seed_count, result.get_estimates()))
    return format_markdown_table(rows)


@matplotlib.rc_context(figures.RC_PARAMS)
def draw_headline(study: Study) -> Figure:
    figure, panels = figures.create_figure(len(study))
    styles = figures.assign_styles(study)
    handles: dict[str, Any] = figures.make_legend_handles(study)
    for axes, (task, variants) in zip(panels, study.items(), strict=True):
        metric = get_published_metric(task)
        for variant in variants:
            figures.draw_variant(axes, variant, metric, styles[variant.label])
        for result in PUBLISHED_RESULTS[task]:
            means, _, highs = np.transpose(list(result.get_estimates().values()))
            style: dict[str, Any] = {"fmt": MARKERS[result.label], "color": "black", "fillstyle": "none"}
            container = axes.errorbar(list(result.means), means, highs - means, elinewidth=0.6, mew=0.6, **style)
            handles[result.label] = container.lines[0]
        is_labelled = axes is panels[0] or metric != RETURN
        figures.label_axes(axes, task, figures.METRIC_NAMES[metric] if is_labelled else "")
    figures.add_legend(figure, handles)
    return figure
