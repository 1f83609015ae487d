"""Recognizes this release's own scripts, on disk and in memory."""

import hashlib
import inspect
import runpy
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from .protocol import Run

SCRIPT_HASHES = {
    "td3_continuous": "f6d06dd62983",
    "raa_td3_continuous": "04d1f1af4908",
    "dqn_atari": "4ad1cb3eb814",
    "raa_dqn_atari": "c6d99109ad73",
}


def hash_source(path: Path) -> str:
    """What a script stores as "source" in config.json."""
    return hashlib.sha256(path.read_text("utf-8").encode()).hexdigest()[:12]


def is_unedited_script(path: Path) -> bool:
    return hash_source(path) in SCRIPT_HASHES.values()


def is_unedited_run(run: Run) -> bool:
    """Whether the caller is train() of one of this release's scripts, with nothing in it patched or subclassed."""
    if run.config["source"] not in SCRIPT_HASHES.values():
        return False
    callers = [frame for frame, _ in traceback.walk_stack(inspect.currentframe()) if frame.f_code.co_name == "train"]
    namespace = callers[0].f_globals if callers else {}
    if type(run) is not namespace.get("Run") or type(run.args) is not namespace.get("Args"):
        return False
    expected = runpy.run_path(namespace["__file__"])  # importing a script has no side effects
    return describe_namespace(namespace, namespace["__name__"]) == describe_namespace(expected, expected["__name__"])


def describe_namespace(namespace: dict[str, Any], module_name: str) -> dict[str, Any]:
    """A value that is equal for two executions of one source, and that differs after a monkey patch."""
    return {
        name: describe_definition(value, module_name)
        for name, value in namespace.items()
        if inspect.isfunction(value) or not name.startswith("__")
    }


def describe_definition(value: Any, module_name: str) -> Any:
    if inspect.isfunction(value):
        return value.__code__, describe_definition(getattr(value, "__wrapped__", None), module_name)
    if inspect.isclass(value) and value.__module__ == module_name:
        return describe_namespace(dict(vars(value)), module_name)
    return value if isinstance(value, ModuleType | type | int | float | str | list) else type(value)
