"""The contract between a script and raa_utils. Copies of released scripts rely on it, so it can only be relaxed."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol, SupportsFloat

import gymnasium as gym
import torch
from torch import nn


class Args(Protocol):
    """A dataclass of flags. It may also have force_cudagraphs."""

    env_id: str
    seed: int
    run_dir: str | None
    cudagraphs: bool
    track: bool
    eval_frequency: int
    checkpoint_minutes: float
    total_timesteps: int


class Agent(Protocol):
    """Every attribute is checkpointed, not only these."""

    @property
    def policy(self) -> nn.Module: ...

    @property
    def metrics(self) -> Mapping[str, SupportsFloat]: ...


class Run(Protocol):
    """An ExitStack. attach sets env, config and step, and wraps steps, evaluate and save."""

    device: torch.device
    env: gym.Env
    dir: Path
    config: dict[str, Any]  # the contents of config.json; has at least "script" and "source"
    step: int  # the last completed step

    @property
    def args(self) -> Args: ...

    @property
    def agent(self) -> Agent: ...

    def steps(self) -> Iterable[int]:
        """The steps after self.step. The agent and environment are consistent between two of them."""

    def evaluate(self) -> None:
        """Scores the policy and logs the score, without changing what training does next."""

    def save(self) -> None:
        """Writes model.pt."""

    def enter_context[T](self, context: AbstractContextManager[T], /) -> T: ...

    def callback(self, function: Callable[[], Any], /) -> Any: ...


def get_script_namespace(agent: Agent) -> dict[str, Any]:
    """The globals of the script that defines the agent."""
    return type(agent).__init__.__globals__
