"""Submits jobs as Slurm arrays, and waits for them."""

import pickle
import shlex
import shutil
import sys
import tempfile
import time
from itertools import batched
from pathlib import Path

from . import REPOSITORY_ROOT
from .job import Job
from .progress import Progress
from .signals import StopRequest
from .slurm_commands import query_max_array_size, query_task_states, run_slurm_command

WARNING_SECONDS = 90  # before the time limit; enough to write an Atari checkpoint
# Each squeue call loads the cluster's controller, so the interval doubles from the first value to the second.
MIN_POLL_SECONDS = 2
MAX_POLL_SECONDS = 60
REFRESH_SECONDS = 1  # of the progress bar, which reads only files


def build_sbatch_command(jobs: list[Job], drop_checkpoints: bool, options: dict, slurm_directory: Path) -> list[str]:
    with tempfile.NamedTemporaryFile(dir=slurm_directory, suffix=".pickle", delete=False) as file:
        pickle.dump((jobs, drop_checkpoints), file)
    # Not through PYTHONPATH, which the script would inherit: `analysis` and `plot` could shadow the user's modules.
    code = f"import sys; sys.path[0] = {str(REPOSITORY_ROOT / 'benchmark')!r}; from launcher.slurm_task import run_task"
    code += f"; sys.exit(run_task({file.name!r}))"
    options = options | {
        "cpus-per-task": max(job.thread_count for job in jobs),
        "signal": f"B:USR2@{WARNING_SECONDS}",
        "output": f"{str(slurm_directory).replace('%', '%%')}/%A_%a.txt",
        "wrap": "exec " + shlex.join([sys.executable, "-c", code]),
    }
    command = ["sbatch", "--parsable", "--requeue", "--job-name=raa", "--open-mode=append"]
    return command + [f"--{name}={value}" for name, value in options.items() if value]


def submit_jobs(
    jobs: list[Job], max_workers: int | None, drop_checkpoints: bool, options: dict, output_directory: Path
) -> dict[str, Job]:
    """Returns the jobs by task id. Jobs beyond the cluster's array limit go into further arrays."""
    if not shutil.which("sbatch"):
        sys.exit("--slurm: there is no sbatch on this machine")
    slurm_directory = output_directory.resolve() / "slurm"
    slurm_directory.mkdir(exist_ok=True)
    tasks: dict[str, Job] = {}
    array_ids: list[str] = []
    for array_jobs in batched(jobs, query_max_array_size(), strict=False):
        array_options = options | {"array": f"0-{len(array_jobs) - 1}" + (f"%{max_workers}" if max_workers else "")}
        if max_workers and array_ids:  # the % limit applies to each array separately
            array_options["dependency"] = f"afterany:{array_ids[-1]}"
        command = build_sbatch_command(list(array_jobs), drop_checkpoints, array_options, slurm_directory)
        result = run_slurm_command(*command)
        if result.returncode:
            if array_ids:
                run_slurm_command("scancel", *array_ids)
            sys.exit(" ".join(result.stderr.split()))
        array_ids.append(result.stdout.strip().partition(";")[0])
        tasks |= {f"{array_ids[-1]}_{index}": job for index, job in enumerate(array_jobs)}
    return tasks


def wait_for_tasks(tasks: dict[str, Job], progress: Progress, stop: StopRequest) -> None:
    """A job has failed only once it has left the queue unfinished, so a requeued one has not.

    A stop cancels the arrays, on which Slurm sends SIGTERM and the scripts save. A repeated stop ends the wait.
    """
    remaining = dict(tasks)
    states: dict[str, str] = {}
    poll_seconds = MIN_POLL_SECONDS
    next_poll_time = time.monotonic()
    is_stopping = False
    is_cancelled = False
    while remaining and not (is_stopping and stop.is_repeated):
        if stop.is_set and not is_stopping:
            is_stopping = True
            poll_seconds = MIN_POLL_SECONDS
            next_poll_time = time.monotonic()
        if time.monotonic() >= next_poll_time:
            if is_stopping and not is_cancelled:
                array_ids = sorted({task_id.partition("_")[0] for task_id in remaining})
                result = run_slurm_command("scancel", *array_ids)
                is_cancelled = result.returncode == 0
                progress.print_message(result.stderr.strip() or "Waiting for the cancelled jobs to save")
            if (new_states := query_task_states()) is not None:
                states = new_states
                for task_id in [task_id for task_id in remaining if task_id not in states]:
                    progress.report_outcome(remaining.pop(task_id), is_stopping)
            next_poll_time = time.monotonic() + poll_seconds
            poll_seconds = min(2 * poll_seconds, MAX_POLL_SECONDS)
        progress.update_bar([job for task_id, job in remaining.items() if states.get(task_id) == "RUNNING"])
        time.sleep(REFRESH_SECONDS)
