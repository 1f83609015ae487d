"""Builds a stored run's script and agent, for analysis or replay."""

import runpy
import sys
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from .checkpoint import rng, storage
from .checkpoint.agent_state import AgentState
from .config import apply_flags, get_source_at, read_config
from .messages import RunDirectoryError, print_warning
from .sources import hash_source

INSTALL_DIRECTORY = Path(__file__).parents[1]  # holds the four scripts
UNUSED_BUFFER_SIZE = 1_024


def load_agent(run_dir: str | Path, script: str | Path | None = None, device: str | torch.device = "cpu") -> Any:
    """The agent at the run's last checkpoint, with every attribute restored except buffer, which is empty.

    script is the run's script; by default the one of its name in the working directory, or the installed one.
    """
    stored_run = StoredRun(Path(run_dir), Path(script) if script else None)
    agent = stored_run.make_agent(torch.device(device))
    stored_run.restore_agent(agent, torch.device(device))
    return agent


class StoredRun:
    def __init__(self, run_directory: Path, script_path: Path | None) -> None:
        config = read_config(run_directory)
        if config is None:
            raise RunDirectoryError(f"{run_directory} holds no run")
        self.directory = run_directory
        self.config = config
        self.script_path = find_script(config, script_path)
        if hash_source(self.script_path) != config.get("source"):
            print_warning(f"{self.script_path} has changed since this run, and may not be the agent that was trained")
        sys.path.append(str(self.script_path.resolve().parent))  # for the modules beside it
        self.script = runpy.run_path(str(self.script_path))
        self.args = apply_flags(self.script["Args"](), config["flags"])

    def make_agent(self, device: torch.device) -> Any:
        """The agent as training constructed it, but with a small buffer."""
        rng_states = rng.get_global_states()
        if "make_training_env" in self.script:
            env = self.script["make_training_env"](self.args)
        else:  # a copy of version 0.3.0 or earlier
            env = self.script["make_env"](self.args.env_id, self.args.seed)
        with env, patch.object(self.args, "buffer_size", UNUSED_BUFFER_SIZE, create=True):
            agent = self.script["Agent"](env, self.args, device)
        rng.set_global_states(rng_states)
        return agent

    def has_checkpoint(self) -> bool:
        path = self.directory / "checkpoint.pt"
        return path.exists() and storage.read_checkpoint(path, mmap=True)["step"] > 0

    def restore_agent(self, agent: Any, device: torch.device) -> None:
        if not self.has_checkpoint():
            raise RunDirectoryError(f"{self.directory} has no checkpoint; model.pt holds only the policy's weights")
        path = self.directory / "checkpoint.pt"
        with storage.report_load_errors(path):
            checkpoint = storage.read_checkpoint(path, mmap=True)
            checkpoint["agent"]["attributes"].pop("buffer", None)
            is_edited = get_source_at(self.config, checkpoint["step"]) != hash_source(self.script_path)
            AgentState(agent, self.args, device).restore(checkpoint, is_edited)


def find_script(config: dict[str, Any], script_path: Path | None) -> Path:
    """Prefers a file that is unchanged since the run last started."""
    name = Path(config["script"]).name + ".py"
    candidates = [script_path] if script_path else [Path(name), INSTALL_DIRECTORY / name]
    paths = [path for path in candidates if path.is_file()]
    if not paths:
        raise RunDirectoryError(
            f"The run's script, {candidates[0]}, was not found: give its path with --script, or script="
        )
    return next((path for path in paths if hash_source(path) == config.get("source")), paths[0])
