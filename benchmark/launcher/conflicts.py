"""Refuses a sweep that would mix its jobs with different runs in its output directory."""

import sys
from pathlib import Path
from typing import Any

from analysis.flags import parse_env_kwargs
from analysis.parsing import READ_ERRORS, read_config

from raa_utils.config import is_runtime_flag
from raa_utils.sources import hash_source

from .job import Job
from .scripts import get_default_flags
from .state import read_run_state


def read_configs(output_directory: Path) -> dict[Path, dict[str, Any]]:
    configs = {}
    for path in sorted(output_directory.resolve().glob("*/config.json")):
        try:
            configs[path.parent] = read_config(path.parent)
        except READ_ERRORS:
            continue  # the job of that directory, if there is one, reports it
    return configs


def check_sources(jobs: list[Job], configs: dict[Path, dict[str, Any]]) -> None:
    """A run that stored no step starts again, and one that recorded no hash cannot be checked."""
    hashes = {script.stem: hash_source(script) for script in {job.script for job in jobs}}
    for run_directory, config in configs.items():
        script, source = config["script"], config.get("source")
        if source and hashes.get(script, source) != source and read_run_state(run_directory).step:
            sys.exit(
                f"{script}.py has changed since it ran in {run_directory}. Give another --out to start again, "
                "or --allow-edited-script to keep the earlier runs and continue them with the edited script"
            )


def is_same_value(name: str, value: str | bool | None, stored_value: Any, default: Any) -> bool:
    if name == "env_kwargs":
        return parse_env_kwargs(str(value)) == parse_env_kwargs(stored_value)
    if type(default) in (int, float):
        try:
            return str(float(str(value))) == str(float(stored_value))  # as text, NaN equals NaN
        except TypeError, ValueError:
            return False
    return value == stored_value or type(default) not in (bool, str)  # only the script can parse other types


def check_flags(jobs: list[Job], configs: dict[Path, dict[str, Any]]) -> None:
    for job in jobs:
        if job.run_directory not in configs:
            continue
        defaults = get_default_flags(job.script)
        stored_flags = defaults | configs[job.run_directory]["flags"]  # a flag that was added later had its default
        for name, value in job.fields.items():
            if not is_runtime_flag(name) and not is_same_value(name, value, stored_flags.get(name), defaults.get(name)):
                sys.exit(
                    f"{job.run_directory} holds a run with --{name.replace('_', '-')} {stored_flags.get(name)}, "
                    f"not {value}; give another --out"
                )
