"""config.json: which run a directory holds, and whether a command may resume it."""

import copy
import inspect
import json
import os
import re
import uuid
from pathlib import Path
from typing import Any, get_type_hints

import tyro

from .messages import RunDirectoryError, exit_on_run_directory_error
from .protocol import Args

RUN_FILES = ("config.json", "metrics.csv", "model.pt", "checkpoint.pt")
RUNTIME_FLAGS = re.compile(
    "exp_name|run_dir|cuda|cudagraphs|force_cudagraphs|torch_deterministic|threads|track|wandb_.*|eval_.*"
    "|checkpoint_minutes|total_timesteps"
)


def is_runtime_flag(name: str) -> bool:
    """Whether the flag may change when a run is resumed."""
    return bool(RUNTIME_FLAGS.fullmatch(name))


def to_json_value(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str))


def read_config(run_directory: Path) -> dict[str, Any] | None:
    """The config of the directory's run, or None if it holds no run."""
    if not any((run_directory / name).exists() for name in RUN_FILES):
        return None
    path = run_directory / "config.json"
    try:
        config = json.loads(path.read_bytes())
    except FileNotFoundError:
        config = None
    except ValueError as error:
        raise RunDirectoryError(f"{path} is damaged, and was not changed: {error}") from None
    if not (isinstance(config, dict) and "script" in config and isinstance(config.get("flags"), dict)):
        raise RunDirectoryError(f"{run_directory} holds other files: its config.json is missing or is not a run's")
    return config


def stored_flags[T: Args](args: T) -> T:
    """A copy of args with the flags of the run in args.run_dir, to serve as the command line's defaults."""
    with exit_on_run_directory_error():
        config = read_config(Path(args.run_dir)) if args.run_dir else None
    if not config or config["script"] != Path(inspect.getfile(type(args))).stem:
        return args
    return apply_flags(args, config["flags"])


def apply_flags[T: Args](args: T, flags: dict[str, Any]) -> T:
    """A copy of args with the values in flags, except run_dir and the names that args lacks."""
    result = copy.copy(args)
    for name, flag_type in get_type_hints(type(args)).items():
        value = flags.get(name)
        if name in flags and name != "run_dir" and value != to_json_value(getattr(args, name)):
            if isinstance(value, list | str) and flag_type not in (str, str | None):  # JSON has no tuples or paths
                tokens = value if isinstance(value, list) else [value]
                value = tyro.cli(flag_type, args=[str(token) for token in tokens])
            setattr(result, name, value)
    return result


def check_same_run(run_directory: Path, stored_config: dict[str, Any], script_name: str, args: Args) -> None:
    if stored_config["script"] != script_name:
        raise RunDirectoryError(f"--run-dir {run_directory} belongs to {stored_config['script']}.py")
    defaults = {name: getattr(type(args), name, value) for name, value in vars(args).items()}
    expected = to_json_value(defaults) | stored_config["flags"]  # a flag that is newer than the run had its default
    differences = [
        f"--{name.replace('_', '-')} {expected[name]}, not {value}"
        for name, value in to_json_value(vars(args)).items()
        if not is_runtime_flag(name) and not is_same_value(expected[name], value)
    ]
    if differences:
        raise RunDirectoryError(f"--run-dir {run_directory} was started with {'; '.join(differences)}")


def is_same_value(a: Any, b: Any) -> bool:
    return a == b or json.dumps(a) == json.dumps(b)  # 1 equals 1.0 only as a number, and NaN itself only as text


def get_modified_flags(args: Args, initial_flags: dict[str, Any]) -> dict[str, Any]:
    """The flags that training has written to, as a schedule might. They are state."""
    return {
        name: value
        for name, value in vars(args).items()
        if to_json_value(value) != initial_flags.get(name) and not is_runtime_flag(name)
    }


def get_source_at(config: dict[str, Any], step: int) -> str | None:
    """The hash of the script that trained the given step. A later start may have ended before it saved anything."""
    starts = [start for start in config.get("starts", []) if start["step"] < step]
    return (starts[-1] if starts else config).get("source")


def record_start(config: dict[str, Any], stored_config: dict[str, Any] | None, step: int) -> dict[str, Any]:
    """The config to store when a process starts at step. It has the run's id, and lists every start so far."""

    def describe_start(config: dict[str, Any], step: int) -> dict[str, Any]:
        return {"step": step} | {key: config.get(key) for key in ("source", "versions", "device")}

    starts = stored_config.get("starts", [describe_start(stored_config, 0)]) if stored_config else []
    wandb_id = os.environ.get("WANDB_RUN_ID") if config["flags"]["track"] else None  # a sweep agent sets it
    run_id = (stored_config or {}).get("id") or wandb_id or uuid.uuid4().hex
    return to_json_value(config) | {"id": run_id, "starts": [*starts, describe_start(config, step)]}
