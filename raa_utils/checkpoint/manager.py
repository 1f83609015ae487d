"""Saves and loads a run's checkpoint: the agent, the episode, the global generators and the metrics so far."""

from typing import Any

from ..config import get_source_at, to_json_value
from ..messages import RunDirectoryError, print_warning
from ..protocol import Run
from . import rng, storage
from .agent_state import AgentState
from .episode import EpisodeRecorder

INITIAL_CHECKPOINT = {"format": storage.FORMAT, "step": 0}  # the seed determines the rest


class CheckpointManager:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.path = run.dir / "checkpoint.pt"
        self.initial_flags = to_json_value(vars(run.args))
        self.agent_state = AgentState(run.agent, run.args, run.device)
        self.optimizers = self.agent_state.optimizers
        self.recorder = EpisodeRecorder(run.env)
        run.env = self.recorder

    def load(self, stored_config: dict[str, Any]) -> dict[str, Any]:
        """Restores the agent, and returns the checkpoint."""
        if not self.path.exists():
            return INITIAL_CHECKPOINT
        with storage.report_load_errors(self.path):
            checkpoint = storage.read_checkpoint(self.path)
            if (step := checkpoint["step"]) > self.run.args.total_timesteps:
                raise RunDirectoryError(f"--total-timesteps must be at least {step}, the step of {self.path}")
            if step:
                is_edited = get_source_at(stored_config, step) != self.run.config["source"]
                self.agent_state.restore(checkpoint, is_edited)
        return checkpoint

    def start_episode(self, checkpoint: dict[str, Any]) -> Any:
        """Restores the environment and the global generators, and returns the current observation."""
        self.agent_state.print_warnings()
        if not checkpoint["step"]:
            return self.recorder.reset()[0]
        obs, resume_warning = self.recorder.restore(checkpoint["episode"], checkpoint["rng"])
        if "cuda" in checkpoint["rng"]:
            rng.set_global_states({"cuda": checkpoint["rng"]["cuda"]}, self.run.device)
        if resume_warning:
            print_warning(resume_warning)
        return obs

    def create_if_missing(self) -> None:
        if not self.path.exists():
            storage.write_atomically(self.path, INITIAL_CHECKPOINT)

    def save(self, metrics: str, is_evaluation_pending: bool) -> None:
        agent_entries = self.agent_state.serialize()
        self.agent_state.print_warnings()
        self.run.save()  # first, so that a finished run never has a stale model.pt
        checkpoint = {
            "format": storage.FORMAT,
            "step": self.run.step,
            **agent_entries,
            "episode": self.recorder.serialize(),
            "rng": rng.get_global_states(self.run.device),
            "metrics": metrics,
            "unevaluated": is_evaluation_pending,
        }
        storage.write_atomically(self.path, checkpoint)
