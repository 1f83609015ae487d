"""Finds a training script and reads its flags."""

import runpy
import sys
from functools import cache
from pathlib import Path
from typing import Any

from . import REPOSITORY_ROOT


def find_script(name: str) -> Path:
    file_name = name.removesuffix(".py") + ".py"
    for directory in (Path(), REPOSITORY_ROOT, REPOSITORY_ROOT / "examples"):
        if (directory / file_name).is_file():
            return (directory / file_name).resolve()
    sys.exit(f"--scripts: there is no {file_name} in the working directory or in the repository")


@cache
def load_namespace(script: Path) -> dict[str, Any]:
    sys.path.insert(0, str(script.parent))  # as Python does when it runs the script
    namespace = runpy.run_path(str(script))
    if "Args" not in namespace:
        sys.exit(f"--scripts: {script} has no Args")
    return namespace


@cache
def get_default_flags(script: Path) -> dict[str, Any]:
    return vars(load_namespace(script)["Args"]())


def find_field_name(flag: str, script: Path) -> str | None:
    """The field of the script's Args that the flag sets, such as share_sample for no-share-sample."""
    name = flag.replace("-", "_")
    defaults = get_default_flags(script)
    if name in defaults:
        return name
    return name.removeprefix("no_") if isinstance(defaults.get(name.removeprefix("no_")), bool) else None
