"""One run of a sweep, and the process that executes it."""

import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from . import REPOSITORY_ROOT


@dataclass
class Job:
    script: Path
    fields: dict[str, str | bool | None]  # the values to set in the script's Args
    run_directory: Path
    total_steps: int
    thread_count: int
    source: bytes | None = field(repr=False)  # the script when the sweep began; None allows later edits

    @property
    def log_path(self) -> Path:
        return self.run_directory / "log.txt"

    def format_cli_arguments(self) -> list[str]:
        arguments = []
        for name, value in self.fields.items():
            flag = name.replace("_", "-")
            arguments.append(f"--no-{flag}" if value is False else f"--{flag}")
            if isinstance(value, str):
                arguments.append(value)
        return arguments

    def build_command(self) -> list[str]:
        return [sys.executable, str(self.script), *self.format_cli_arguments(), "--run-dir", str(self.run_directory)]

    def start_process(self, new_process_group: bool, **variables: str) -> subprocess.Popen | None:
        """Returns None, and logs the reason, if the script was edited after the sweep began."""
        self.run_directory.mkdir(parents=True, exist_ok=True)
        with open(self.log_path, "a", encoding="utf-8") as log_file:
            if self.source is not None and self.script.read_bytes() != self.source:
                print(f"Not started: {self.script} was edited after the sweep began", file=log_file)
                return None
            self.record_commit()
            # A copy in another directory needs raa_utils too, or it could not save when it is stopped.
            python_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(REPOSITORY_ROOT)]))
            return subprocess.Popen(
                self.build_command(),
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                env=os.environ | variables | {"PYTHONPATH": python_path},
                process_group=0 if new_process_group else None,
            )

    def record_commit(self) -> None:
        with open(self.run_directory / "commits.txt", "a") as file, suppress(FileNotFoundError):  # git is optional
            command = ["git", "describe", "--always", "--dirty"]
            subprocess.run(command, cwd=self.script.parent, stdout=file, stderr=subprocess.DEVNULL)
