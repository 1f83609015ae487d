"""Learning curves at the size at which a paper prints them."""

import math
import textwrap
from itertools import product
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from .labels import list_labels
from .runs import RETURN
from .statistics import compute_ci_half_width
from .variants import Study, Variant

COLUMN_WIDTH = 3.25  # inches, in a two-column paper
PAGE_WIDTH = 6.75
MIN_PANEL_WIDTH = 1.6
MIN_PANEL_HEIGHT = 1.8
POINT_COUNT = 200
CHARACTERS_PER_INCH = 15  # where text wraps
METRIC_NAMES = {
    RETURN: "Evaluation return",
    "charts/episodic_return": "Training return",
    "charts/episodic_length": "Episode length",
}
# Okabe and Ito's palette for colour-vision deficiencies, without its yellow, which is faint on white.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
LINE_STYLES = ("-", ":", "-.")  # once the colours are used up; dashes mark unfinished runs
UNFINISHED_STYLE: dict[str, Any] = {"linestyle": "--", "linewidth": 0.6}
RC_PARAMS: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": 8,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "legend.fontsize": 7,
    "legend.frameon": False,
    "legend.columnspacing": 1.2,
    "lines.linewidth": 1.2,
    "lines.markersize": 4,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "savefig.dpi": 300,
    "pdf.fonttype": 42,  # TrueType; publishers reject the default, Type 3
    "ps.fonttype": 42,
    "svg.fonttype": "none",  # text stays text
}


def assign_styles(study: Study) -> dict[str, dict[str, Any]]:
    """By label, so that a variant looks the same in every panel."""
    styles = [{"color": color, "linestyle": line_style} for line_style, color in product(LINE_STYLES, COLORS)]
    return {label: styles[index % len(styles)] for index, label in enumerate(list_labels(study))}


def create_figure(panel_count: int, width: float | None = None, row_length: int = 4) -> tuple[Figure, list[Axes]]:
    """By default one column wide for one panel, and a page wide for more. Call it under RC_PARAMS."""
    width = width or (COLUMN_WIDTH if panel_count == 1 else PAGE_WIDTH)
    column_count = max(1, min(panel_count, row_length, int(width / MIN_PANEL_WIDTH)))
    row_count = math.ceil(panel_count / column_count)
    panel_height = max(MIN_PANEL_HEIGHT, 0.65 * width / column_count)
    figure = Figure((width, row_count * panel_height), layout="constrained")
    return figure, [figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)]


def label_axes(axes: Axes, title: str, y_label: str) -> None:
    figure_width, figure_height = np.divide(axes.figure.bbox.size, axes.figure.dpi)
    row_count, column_count = axes.get_gridspec().get_geometry()  # type: ignore[union-attr]
    title_length = int(CHARACTERS_PER_INCH * figure_width / column_count)
    y_label_length = int(CHARACTERS_PER_INCH * figure_height / row_count)
    axes.set_title(textwrap.fill(title, title_length, break_on_hyphens=False), parse_math=False)
    axes.set_ylabel(textwrap.fill(y_label, y_label_length), parse_math=False)
    axes.set_xlabel("Steps")
    axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 2.5, 5, 10], min_n_ticks=3))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_xlim(left=0)


def draw_variant(axes: Axes, variant: Variant, metric: str, style: dict[str, Any]) -> None:
    """The mean over seeds, its 95% t interval clipped to the seeds' range, and each unfinished run."""
    values = variant.get_metric(metric, POINT_COUNT)
    if len(values):
        mean = values.mean(axis=1)
        axes.plot(mean, marker="." if len(mean) < 5 else "", **style)
        half_width = compute_ci_half_width(values.std(axis=1), values.shape[1])
        low = np.maximum(mean - half_width, values.min(axis=1))
        high = np.minimum(mean + half_width, values.max(axis=1))
        axes.fill_between(values.index, low, high, color=style["color"], alpha=0.2, linewidth=0)
    for run in variant.unfinished_runs:
        if metric in run.metrics:
            series = run.downsample_metric(metric, POINT_COUNT)
            axes.plot(series, marker="." if len(series) < 5 else "", **style | UNFINISHED_STYLE)


def make_legend_handles(study: Study) -> dict[str, Artist]:
    handles: dict[str, Artist] = {label: Line2D([], [], **style) for label, style in assign_styles(study).items()}
    if any(variant.unfinished_runs for variants in study.values() for variant in variants):
        handles["Unfinished run"] = Line2D([], [], color="gray", **UNFINISHED_STYLE)
    return handles


def add_legend(figure: Figure, handles: dict[str, Any]) -> None:
    """One legend below the panels, in as many columns as fit. The figure grows by its height."""
    line_length = int(CHARACTERS_PER_INCH * figure.get_figwidth())
    for column_count in range(len(handles), 0, -1):
        legend = figure.legend(
            handles.values(), ["label"] * len(handles), loc="outside lower center", ncols=column_count
        )
        for text, label in zip(legend.get_texts(), handles, strict=True):  # set here, `_` and `$` stay literal
            text.set(text=textwrap.fill(label, line_length), parse_math=False)
        extent = legend.get_window_extent()
        if extent.width <= 0.97 * figure.bbox.width or column_count == 1:
            figure.set_figheight(figure.get_figheight() + extent.height / figure.dpi)
            return
        legend.remove()


@matplotlib.rc_context(RC_PARAMS)
def draw_study(study: Study, metrics: tuple[str, ...] = (RETURN,), width: float | None = None) -> Figure:
    """One panel for each metric and task."""
    row_length = len(study) if 1 < len(study) < 4 else 4
    figure, panels = create_figure(len(metrics) * len(study), width, row_length)
    styles = assign_styles(study)
    for axes, (metric, task) in zip(panels, product(metrics, study), strict=True):
        for variant in study[task]:
            draw_variant(axes, variant, metric, styles[variant.label])
        starts_row = axes.get_subplotspec().is_first_col() or task == next(iter(study))  # type: ignore[union-attr]
        label_axes(axes, task, METRIC_NAMES.get(metric, metric) if starts_row else "")
    add_legend(figure, make_legend_handles(study))
    return figure


@matplotlib.rc_context(RC_PARAMS)
def save_figure(figure: Figure, path: Path) -> None:
    """The suffix selects the format, such as .png, .pdf or .svg."""
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
