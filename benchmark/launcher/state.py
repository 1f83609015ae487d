"""Reads how far a job has come from its run directory."""

import os
import pickle
import re
from pathlib import Path
from typing import NamedTuple

import torch
from analysis.parsing import READ_ERRORS, read_config, read_run_directory

from .job import Job

# Only for a run without a checkpoint whose metrics cannot show its end. Earlier releases wrote it for every run.
EXIT_MARKER = "finished"
TAIL_BYTES = 500


class RunState(NamedTuple):
    step: int = 0  # the last step that is trained, evaluated if that was due, and stored
    total_steps: int | None = None  # the length that the run was last started with

    @property
    def is_complete(self) -> bool:
        return self.step == self.total_steps


def read_last_logged_step(run_directory: Path) -> int:
    try:
        with open(run_directory / "metrics.csv", "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - TAIL_BYTES))
            steps = re.findall(rb"\n(\d+),", file.read())
    except FileNotFoundError:
        return 0
    return int(steps[-1]) if steps else 0


def read_checkpoint_step(path: Path) -> int:
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)  # mmap reads no tensor
        return checkpoint["step"] - checkpoint.get("unevaluated", False)
    except OSError, RuntimeError, ValueError, KeyError, EOFError, pickle.UnpicklingError:
        return 0  # the script names the cause when it starts


def has_current_exit_marker(run_directory: Path) -> bool:
    """A marker is void once config.json or metrics.csv has been written or deleted."""
    try:
        marker_time = (run_directory / EXIT_MARKER).stat().st_mtime
        return all((run_directory / name).stat().st_mtime <= marker_time for name in ("config.json", "metrics.csv"))
    except FileNotFoundError:
        return False


def read_run_state(run_directory: Path) -> RunState:
    try:
        total_steps = read_config(run_directory)["flags"]["total_timesteps"]
        if (run_directory / "checkpoint.pt").exists():
            return RunState(read_checkpoint_step(run_directory / "checkpoint.pt"), total_steps)
        if has_current_exit_marker(run_directory) or read_run_directory(run_directory).has_reached_end():
            return RunState(total_steps, total_steps)
        return RunState(min(read_last_logged_step(run_directory), total_steps - 1), total_steps)
    except READ_ERRORS:
        return RunState()


def is_finished(job: Job) -> bool:
    return read_run_state(job.run_directory).step >= job.total_steps


def drop_checkpoint(run_directory: Path) -> None:
    """Keeps the checkpoint of a run that has not reached its own total_timesteps."""
    path = run_directory / "checkpoint.pt"
    if path.exists() and read_run_state(run_directory).is_complete:
        (run_directory / EXIT_MARKER).touch()  # first, so that no interruption leaves the run without either
        path.unlink()


def finalize_job(job: Job, drop_checkpoints: bool) -> None:
    """Call when the job's process has exited with status 0."""
    if (job.run_directory / "checkpoint.pt").exists():
        if drop_checkpoints:
            drop_checkpoint(job.run_directory)
    elif not is_finished(job):
        (job.run_directory / EXIT_MARKER).touch()
