"""Calls Slurm's commands."""

import os
import re
import subprocess

DEFAULT_MAX_ARRAY_SIZE = 1001


def run_slurm_command(*command: str) -> subprocess.CompletedProcess[str]:
    """Without the user's SQUEUE_* and SCANCEL_* variables, which would filter out the sweep's jobs."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    return subprocess.run(command, capture_output=True, text=True, env=variables)


def query_task_states() -> dict[str, str] | None:
    """The state of each queued task by `<array id>_<index>`, hidden partitions included. None if squeue failed."""
    result = run_slurm_command("squeue", "--me", "--all", "--array", "--noheader", "--format=%F_%K %T")
    return None if result.returncode else dict(re.findall(r"^(\S+) (\S+)$", result.stdout, re.MULTILINE))


def query_max_array_size() -> int:
    config = run_slurm_command("scontrol", "show", "config").stdout
    limits = re.findall(r"(?:MaxArraySize\s*= |max_array_tasks=)([1-9]\d*)", config)
    return min(map(int, limits), default=DEFAULT_MAX_ARRAY_SIZE)
