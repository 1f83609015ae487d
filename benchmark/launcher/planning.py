"""Expands grids of scripts, environments, variants and seeds into jobs, or exits with a one-line error."""

import sys
from itertools import product
from pathlib import Path

from .directories import DirectoryIndex, format_directory_name, is_execution_option
from .flag_lists import FlagList, convert_to_fields, parse_count, parse_flag_list
from .job import Job
from .presets import Grid
from .scripts import find_field_name, find_script, get_default_flags

MAX_JOB_COUNT = 100_000


def check_grids(grids: list[Grid], first_seed: int) -> None:
    job_count = sum(
        max(0, grid.seeds + 1 - first_seed) * len(grid.env_ids) * len(grid.scripts) * len(grid.variants)
        for grid in grids
    )
    if job_count > MAX_JOB_COUNT:
        sys.exit(f"This sweep has {job_count:,} jobs, and the limit is {MAX_JOB_COUNT:,}; --seeds is the last seed")
    scripts = {find_script(name) for grid in grids for name in grid.scripts}
    names = {name for grid in grids for text in (*grid.flags, *grid.variants) for name in parse_flag_list(text)}
    if unknown_names := sorted(name for name in names if not any(find_field_name(name, path) for path in scripts)):
        sys.exit(f"No script takes {', '.join(f'--{name}' for name in unknown_names)}")


def select_flags(variant: FlagList, script: Path) -> FlagList:
    """A script omits the flags that it lacks, so that a baseline runs once for all of RAA's variants."""
    flags = dict(variant)
    if flags.get("env-kwargs") == get_default_flags(script).get("env_kwargs", "{}"):
        del flags["env-kwargs"]
    if "env-kwargs" in flags and not find_field_name("env-kwargs", script):
        sys.exit(f"{script.name} has no --env-kwargs, so it would train on a different task")
    return {name: value for name, value in flags.items() if find_field_name(name, script)}


def plan_grid(grid: Grid, first_seed: int, total_steps: str | None, index: DirectoryIndex) -> list[Job]:
    common_flags = {name: value for text in grid.flags for name, value in parse_flag_list(text).items()}
    variants = [common_flags | parse_flag_list(text) for text in grid.variants]
    # The length and the execution flags may change between sweeps, so a directory's name has them only if they vary.
    constant_names = {name for name, value in variants[0].items() if all((name, value) in v.items() for v in variants)}
    lengths_vary = len({variant.get("total-timesteps") for variant in variants}) > 1
    if lengths_vary and total_steps:
        sys.exit("--total-timesteps would override the variants' own total-timesteps")

    jobs = []
    sources = {script: script.read_bytes() for script in map(find_script, grid.scripts)}
    for seed, env_id, script, variant in product(range(first_seed, grid.seeds + 1), grid.env_ids, sources, variants):
        flags = select_flags(variant, script)
        # Always passed to the script, which would otherwise keep the length of an earlier, shorter sweep.
        steps = total_steps or flags.get("total-timesteps") or grid.steps_by_env.get(env_id)
        steps = steps or str(get_default_flags(script)["total_timesteps"])
        if not lengths_vary:
            flags.pop("total-timesteps", None)
        name_flags = {
            name: value for name, value in flags.items() if not (name in constant_names and is_execution_option(name))
        }
        run_directory = index.resolve_run_directory(
            format_directory_name(env_id, script, name_flags, seed), format_directory_name(env_id, script, flags, seed)
        )
        fields = {"env_id": env_id, "seed": str(seed)} | convert_to_fields(dict(sorted(flags.items())), script)
        fields["total_timesteps"] = steps
        step_count = parse_count("total-timesteps", steps)
        thread_count = parse_count("threads", flags.get("threads", 1))
        jobs.append(Job(script, fields, run_directory, step_count, thread_count, sources[script]))
    return jobs


def plan_jobs(grids: list[Grid], first_seed: int, total_steps: str | None, output_directory: Path) -> list[Job]:
    """Seed by seed within each grid, and each distinct job once."""
    check_grids(grids, first_seed)
    index = DirectoryIndex(output_directory)
    jobs: dict[Path, Job] = {}
    for grid in grids:
        for job in plan_grid(grid, first_seed, total_steps, index):
            if jobs.setdefault(job.run_directory, job) != job:
                sys.exit(f"Two different jobs would share the directory {job.run_directory}")
    return list(jobs.values())
