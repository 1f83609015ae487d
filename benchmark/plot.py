"""Turns run directories, or the CSV files in benchmark/results, into learning curves and Markdown tables.

Run: python benchmark/plot.py benchmark/results/pendulum --out curves.pdf
"""

import sys
from pathlib import Path

import tyro
from analysis.comparison import compare_with_baselines
from analysis.export import export_runs, export_scores
from analysis.figures import draw_study, save_figure
from analysis.grouping import group_runs
from analysis.labels import replace_labels
from analysis.loading import load_runs
from analysis.runs import RETURN, RunResult
from analysis.tables import format_tables


def check_metrics(metrics: tuple[str, ...], runs: list[RunResult]) -> None:
    logged_metrics = sorted({name for run in runs for name in run.metrics})
    if not metrics or not set(metrics) <= {*logged_metrics, RETURN}:
        sys.exit(f"--metric {' '.join(metrics)}: these runs have only {', '.join(logged_metrics)}")
    if RETURN in metrics and RETURN not in logged_metrics:
        print(f"No run has been evaluated yet; --metric draws any of {', '.join(logged_metrics)}", file=sys.stderr)


def main(
    paths: list[Path],
    /,
    out: Path = Path("curves.png"),
    metric: tuple[str, ...] = (RETURN,),
    baseline: str | None = None,
    ignore: tuple[str, ...] = (),
    steps: float | None = None,
    labels: tuple[str, ...] = (),
    width: float | None = None,
    scores: Path | None = None,
    export: Path | None = None,
) -> None:
    """Draws mean curves with 95% confidence intervals, and prints the tables of the finished runs.

    Args:
        paths: run directories, exported results, or directories that contain either
        out: the figure's file; its suffix selects the format, such as .png, .pdf or .svg
        metric: the logged metrics to draw
        baseline: the label, script or name=value settings of the variant to compare with
        ignore: settings that may differ between averaged runs, such as source after an edit to a comment
        steps: read every run only up to this step, and report it as a run of that length
        labels: pairs of a default label and its replacement, such as "RAA-TD3 (m=1)" "No history"
        width: the figure's width in inches; by default 3.25 for one panel and 6.75 for more
        scores: a CSV file to write, with one row per run
        export: a directory in which to save each finished run as a small CSV file
    """
    if steps is not None and not (steps >= 1 and float(steps).is_integer()):
        sys.exit(f"--steps must be a positive integer, not {steps:g}")
    if steps is not None and export:
        sys.exit("--export saves whole runs, so it cannot be combined with --steps")
    if width is not None and not 2 <= width <= 30:
        sys.exit(f"--width must be between 2 and 30 inches, not {width:g}")
    if len(labels) % 2:
        sys.exit("--labels takes pairs of a default label and its replacement; quote a label that has spaces")

    runs = load_runs(paths, None if steps is None else int(steps))
    check_metrics(metric, runs)
    if scores and any(scores.resolve() in (run.path.resolve(), run.path.resolve() / "metrics.csv") for run in runs):
        sys.exit(f"--scores {scores} would overwrite a run")
    study = group_runs(runs, ignore)
    replace_labels(study, dict(zip(labels[::2], labels[1::2], strict=True)))
    print(format_tables(study, compare_with_baselines(study, baseline)))
    try:
        save_figure(draw_study(study, metric, width), out)
        if scores:
            export_scores(study, scores)
        if export:
            export_runs(study, export)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot write: {error}")


if __name__ == "__main__":
    tyro.cli(main)
