"""Groups runs into tasks and variants."""

import json
import sys
from itertools import permutations

from .flags import format_value
from .labels import assign_labels
from .runs import RunResult, have_equal_settings
from .variants import ALGORITHM_NAMES, Study, Variant


def add_prefix_runs(variants: list[Variant]) -> None:
    """The start of a longer run is a shorter run, in a script with no schedule that depends on total_timesteps."""
    for short, long in permutations(variants, 2):
        if short.script != long.script or short.script not in ALGORITHM_NAMES or not short.finished_runs:
            continue
        if short.total_steps < long.total_steps and have_equal_settings(
            short.settings, long.settings, "total_timesteps"
        ):
            seeds = {run.seed for run in short.runs}
            prefixes = [run.limit_steps(short.total_steps) for run in long.finished_runs if run.seed not in seeds]
            steps = short.finished_runs[0].returns.index
            short.prefix_runs += [run for run in prefixes if run.returns.index.equals(steps)]


def get_sort_key(variant: Variant) -> tuple:
    values = [
        (name, value if isinstance(value, int | float) else 0, str(value))
        for name, value in variant.settings.items()
        if name != "source"
    ]
    return variant.uses_raa, variant.script, sorted(values)


def group_runs(runs: list[RunResult], ignored_settings: tuple[str, ...] = ()) -> Study:
    """Runs that differ only in their seed, or in ignored_settings, form one variant."""
    ignored_names = {name.replace("-", "_") for name in ignored_settings}
    if protected_names := ignored_names & {"env_id", "env_kwargs"}:
        sys.exit(f"--ignore {min(protected_names)}: runs of different tasks are never averaged")
    variants_by_task: dict[str, dict[str, Variant]] = {}
    for run in runs:
        settings = {name: value for name, value in run.settings.items() if name not in ignored_names}
        key = json.dumps([run.script, {name: format_value(value) for name, value in settings.items()}], sort_keys=True)
        variants_by_task.setdefault(run.task, {}).setdefault(key, Variant(run.script, settings)).add_run(run)
    study = {task: sorted(variants.values(), key=get_sort_key) for task, variants in variants_by_task.items()}
    for variants in study.values():
        add_prefix_runs(variants)
    assign_labels(study)
    return study
