"""Names a job's run directory, and finds the one that an earlier release gave the same job."""

import hashlib
import re
from pathlib import Path

from analysis.flags import is_execution_flag

from .flag_lists import FlagList

MAX_NAME_BYTES = 240  # file systems allow 255, and the seed follows


def is_execution_option(flag: str) -> bool:
    return is_execution_flag(flag.replace("-", "_").removeprefix("no_"))


def format_flag(name: str, value: str | None) -> str:
    if name == "env-kwargs" and value:  # the hash keeps values apart that differ only in punctuation
        value = "-".join([*re.findall(r"[\w.]+", value), hashlib.sha256(value.encode()).hexdigest()[:8]])
    return name if value is None else f"{name}={value}"


def format_directory_name(env_id: str, script: Path, flags: FlagList, seed: int) -> str:
    label = ",".join(format_flag(name, value) for name, value in sorted(flags.items())) or "default"
    name = f"{env_id}__{script.stem}__{label}"
    if len(name.encode()) > MAX_NAME_BYTES:
        name = f"{name.encode()[:200].decode(errors='ignore')}-{hashlib.sha256(name.encode()).hexdigest()[:12]}"
    return re.sub(r"[/:\\]", "-", f"{name}__{seed}")


def normalize_directory_name(name: str) -> str:
    """Earlier releases put execution flags in the name, and 0.1.0 kept underscores and the script's suffix."""
    match = re.fullmatch(r"(.+?)(?:\.py)?__((?:(?!__).)+)__(\d+)", name)
    if not match:
        return name
    prefix, label, seed = match.groups()
    flags = [item.partition("=") for item in label.split(",")]
    flags = sorted((flag.replace("_", "-"), separator, value) for flag, separator, value in flags)
    label = ",".join("".join(parts) for parts in flags if not is_execution_option(parts[0]))
    return f"{prefix}__{label or 'default'}__{seed}"


class DirectoryIndex:
    def __init__(self, output_directory: Path) -> None:
        self.output_directory = output_directory.resolve()
        self.names = {path.parent.name for path in self.output_directory.glob("*/config.json")}
        self.legacy_names = {normalize_directory_name(name): name for name in sorted(self.names)}

    def resolve_run_directory(self, name: str, name_with_all_flags: str) -> Path:
        """An existing run of the job, under any release's name, or else a new directory with the given name."""
        for candidate in (name_with_all_flags, name):
            if candidate in self.names:
                return self.output_directory / candidate
        return self.output_directory / self.legacy_names.get(name, name)
