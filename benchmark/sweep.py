"""Runs scripts x environments x flag variants x seeds, on local cores or on Slurm.

Each job has a fixed run directory, so the same command skips the finished jobs and resumes the others.

Run: python benchmark/sweep.py --preset figure4 --dry-run
"""

import shlex
import sys
import tempfile
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import tyro
from launcher import slurm
from launcher.conflicts import check_flags, check_sources, read_configs
from launcher.job import Job
from launcher.local import LocalExecutor
from launcher.planning import plan_jobs
from launcher.presets import PRESETS, Grid
from launcher.progress import Progress
from launcher.resources import estimate_disk_bytes
from launcher.signals import capture_stop_signals
from launcher.state import drop_checkpoint, read_run_state
from launcher.streams import TolerantStream


@dataclass
class Args:
    preset: str | None = None  # figure1 to figure7, uniform, target-period, classic, pendulum, headline or short
    scripts: tuple[str, ...] = ()  # names or paths, such as td3_continuous or ../mine.py; filters a preset
    env_ids: tuple[str, ...] = ()  # gymnasium ids; filters a preset
    variants: tuple[str, ...] = ()  # each a list of flags, such as m=3,no-share-sample; "" is the defaults
    flags: str = ""  # a list of flags common to all jobs, such as learning-starts=1000,track
    seeds: int | None = None  # the last seed; by default the preset's, or 1
    first_seed: int = 1  # raise it to add seeds to results whose run directories are deleted
    total_timesteps: str | None = None  # replaces every job's number of steps
    out: Path = Path("runs/sweep")  # the parent of the run directories
    workers: int | None = None  # concurrent jobs; by default as many as the cores and memory support, or all on Slurm
    drop_checkpoints: bool = False  # delete a finished run's checkpoint; the run can then not be extended
    allow_edited_script: bool = False  # keep and continue the runs in --out that an earlier text of a script trained
    dry_run: bool = False  # list the commands and their disk use, and run nothing
    slurm: bool = False  # submit the jobs as Slurm arrays, and wait for them
    partition: str | None = None  # Slurm partition
    minutes: int = 240  # Slurm time limit; a job that reaches it saves and is requeued
    gpus: int = 0  # GPUs per Slurm job
    memory_gb: int = 10  # memory per Slurm job


def filter_preset(preset: str, script_names: tuple[str, ...], env_ids: tuple[str, ...]) -> list[Grid]:
    if preset not in PRESETS:
        sys.exit(f"--preset must be one of: {', '.join(PRESETS)}")
    scripts = [name.removesuffix(".py") for name in script_names]
    known_names = {name for grid in PRESETS[preset] for name in (*grid.scripts, *grid.env_ids)}
    if unknown_names := [name for name in (*scripts, *env_ids) if name not in known_names]:
        sys.exit(f"--preset {preset} has no {', '.join(unknown_names)}; --scripts and --env-ids only filter it")
    grids = []
    for grid in PRESETS[preset]:
        selected_scripts = tuple(script for script in grid.scripts if script in scripts or not scripts)
        selected_env_ids = tuple(env_id for env_id in grid.env_ids if env_id in env_ids or not env_ids)
        if selected_scripts and selected_env_ids:
            grids.append(replace(grid, scripts=selected_scripts, env_ids=selected_env_ids))
    return grids


def build_jobs(args: Args) -> list[Job]:
    for name, minimum in (("workers", 1), ("first_seed", 0), ("gpus", 0), ("memory_gb", 0)):
        if (value := getattr(args, name)) is not None and value < minimum:
            sys.exit(f"--{name.replace('_', '-')} must be at least {minimum}, not {value}")
    if args.minutes < 3:
        sys.exit(f"--minutes must be at least 3: Slurm warns a job {slurm.WARNING_SECONDS} s or more before its limit")
    if not args.preset and not (args.scripts and args.env_ids):
        sys.exit("No jobs: give --preset, or --scripts and --env-ids")
    grids = (
        filter_preset(args.preset, args.scripts, args.env_ids) if args.preset else [Grid(args.scripts, args.env_ids)]
    )
    grids = [
        replace(
            grid,
            variants=args.variants or grid.variants,
            flags=(*grid.flags, args.flags),
            seeds=grid.seeds if args.seeds is None else args.seeds,
        )
        for grid in grids
    ]
    jobs = plan_jobs(grids, args.first_seed, args.total_timesteps, args.out)
    if not jobs:
        sys.exit("No jobs: --seeds is the last seed, and a preset pairs only some scripts and environments")
    return [replace(job, source=None) for job in jobs] if args.allow_edited_script else jobs


def select_pending_jobs(jobs: list[Job]) -> list[Job]:
    pending_jobs = []
    for job in jobs:
        state = read_run_state(job.run_directory)
        if state.step < job.total_steps:
            pending_jobs.append(job)
        elif state.total_steps != job.total_steps:
            print(
                f"{job.run_directory} is a run of {state.total_steps:,} steps, now at step {state.step:,}; "
                f"plot.py --steps {job.total_steps} reports its start",
                file=sys.stderr,
            )
    print(f"{len(jobs)} jobs, {len(jobs) - len(pending_jobs)} already finished", file=sys.stderr)
    return pending_jobs


def print_dry_run(jobs: list[Job], pending_jobs: list[Job]) -> None:
    gigabytes = [estimate_disk_bytes(job) / 1e9 for job in jobs]
    for job in pending_jobs:
        print(shlex.join(job.build_command()))
    print(f"Checkpoints take {sum(gigabytes):.3g} GB in all, and up to {max(gigabytes):.2g} GB a job", file=sys.stderr)


def execute_jobs(jobs: list[Job], args: Args) -> None:
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=args.out).close()
    except OSError as error:
        sys.exit(f"--out {args.out} is not writable: {error.strerror}")
    with capture_stop_signals() as stop, closing(Progress(jobs)) as progress:
        if args.slurm:
            options = {
                "partition": args.partition,
                "time": args.minutes,
                "mem": f"{args.memory_gb}G",
                "gpus-per-node": args.gpus,
            }
            tasks = slurm.submit_jobs(jobs, args.workers, args.drop_checkpoints, options, args.out)
            slurm.wait_for_tasks(tasks, progress, stop)
        else:
            LocalExecutor(args.workers, args.drop_checkpoints, progress, stop).run_jobs(jobs)
    messages = [f"Failed: see {job.log_path}" for job in progress.failed_jobs]
    if stop.is_set:
        messages.append("Stopped. The same command continues the sweep.")
    if messages:
        sys.exit("\n".join(messages))


def run_sweep(args: Args) -> None:
    jobs = build_jobs(args)
    configs = read_configs(args.out)
    if not args.allow_edited_script:
        check_sources(jobs, configs)
    check_flags(jobs, configs)
    pending_jobs = select_pending_jobs(jobs)
    if args.dry_run:
        print_dry_run(jobs, pending_jobs)
        return
    if args.drop_checkpoints:
        for run_directory in {job.run_directory for job in jobs} - {job.run_directory for job in pending_jobs}:
            drop_checkpoint(run_directory)
    if pending_jobs:
        execute_jobs(pending_jobs, args)


if __name__ == "__main__":
    sys.stdout = TolerantStream(sys.stdout)
    sys.stderr = TolerantStream(sys.stderr)
    try:
        run_sweep(tyro.cli(Args, description=__doc__))
    except OSError as error:
        sys.exit(str(error))
