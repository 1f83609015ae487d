"""Rebuilds an environment's episode by replaying its actions, because pickling loses a simulator's state."""

import copy
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.wrappers.utils import RunningMeanStd

from . import rng
from .deserialize import Deserializer
from .serialize import Serializer

CPU = torch.device("cpu")


def iterate_layers(env: gym.Env) -> Iterator[gym.Env]:
    """From the outermost wrapper to the unwrapped environment."""
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env
    yield env


def iterate_leaf_spaces(space: gym.Space) -> Iterator[gym.Space]:
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        for subspace in space.values() if isinstance(space, gym.spaces.Dict) else space:
            yield from iterate_leaf_spaces(subspace)
    else:
        yield space


def number_repeated_names(names: Iterable[str]) -> Iterator[str]:
    """a, b, a -> a.0, b.0, a.1. Unlike a wrapper's depth, these keys survive the insertion of another wrapper."""
    counts: Counter[str] = Counter()
    for name in names:
        yield f"{name}.{counts[name]}"
        counts[name] += 1


class EpisodeRecorder(gym.Wrapper):
    """Records the state before each reset, the actions after it, and a digest of the observations and rewards.

    It keeps the previous episode too: just after a reset, the current one has too few steps to verify a replay.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.episodes: list[dict[str, Any]] = []

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self.episodes = [*self.episodes[-1:], {"start": self.take_snapshot(), "actions": [], "digest": 0}]
        obs, info = self.env.reset(**kwargs)
        self.update_digest(obs)
        return obs, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        self.episodes[-1]["actions"].append(copy.copy(action))
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.update_digest(obs, reward, terminated or truncated)
        return obs, reward, terminated, truncated, info

    def update_digest(self, obs: Any, reward: Any = 0, done: bool = False) -> None:
        obs_bytes = obs.tobytes() if isinstance(obs, np.ndarray) else repr(obs).encode()
        episode = self.episodes[-1]
        episode["digest"] = zlib.crc32(f"{reward} {bool(done)}".encode() + obs_bytes, episode["digest"])

    def is_between_episodes(self) -> bool:
        return not self.episodes[-1]["actions"]

    def get_persistent_state(self) -> dict[str, Any]:
        """What outlives a reset: generators, and the statistics of Gymnasium's normalizing wrappers."""
        entries: list[tuple[str, Any]] = [("np_random", self.np_random)]
        for layer in reversed(list(iterate_layers(self.env))):
            for name, value in vars(layer).items():
                if isinstance(value, rng.Generator | RunningMeanStd) or name == "discounted_reward":
                    entries.append((name, value))
                elif isinstance(value, gym.Space) and layer is self.unwrapped:
                    entries += [(f"{name}.np_random", space.np_random) for space in iterate_leaf_spaces(value)]
        keys = number_repeated_names(name for name, _ in entries)
        return {key: value for key, (_, value) in zip(keys, entries, strict=True)}

    def get_numeric_attributes(self) -> dict[str, str]:
        """The task's counters and settings, which can differ after a replay long before an observation does."""
        return {
            name: repr(value)
            for layer in iterate_layers(self.env)
            if layer is self.unwrapped or not layer.__module__.startswith("gymnasium.")
            for name, value in vars(layer).items()
            if isinstance(value, int | float | np.number)
        }

    def take_snapshot(self) -> dict[str, Any]:
        try:
            ale = getattr(self.unwrapped, "ale", None)  # it draws sticky actions from its own generator
            return {
                "persistent_state": Serializer(CPU).serialize(copy.deepcopy(self.get_persistent_state()), "env"),
                "emulator": ale.cloneState(include_rng=True).serialize() if ale else None,
                "rng": rng.get_global_states(),
            }
        except Exception as error:  # training must continue, although its resume will not be exact
            return {"error": repr(error)}

    def restore_snapshot(self, snapshot: dict[str, Any]) -> None:
        if "error" in snapshot:
            raise RuntimeError(snapshot["error"])
        Deserializer(CPU).deserialize(copy.deepcopy(snapshot["persistent_state"]), self.get_persistent_state(), "env")
        rng.set_global_states(snapshot["rng"])
        if snapshot["emulator"]:
            ale = self.get_wrapper_attr("ale")
            ale.restoreState(type(ale.cloneState())(snapshot["emulator"]))

    def serialize(self) -> dict[str, Any]:
        return {
            "episodes": [episode | {"actions": serialize_actions(episode["actions"])} for episode in self.episodes],
            "numeric_attributes": self.get_numeric_attributes(),
            "snapshot": self.take_snapshot(),
        }

    def replay(self, episodes: list[dict[str, Any]]) -> Any:
        for episode in episodes:
            self.restore_snapshot(episode["start"])
            obs, _ = self.reset()
            for action in Deserializer(CPU).deserialize(episode["actions"]):
                obs, *_ = self.step(action)
            if episode["digest"] not in (None, self.episodes[-1]["digest"]):
                raise RuntimeError("the same actions gave other observations or rewards")
        return obs

    def restore(self, stored: dict[str, Any], rng_states: dict[str, Any]) -> tuple[Any, str | None]:
        """The current observation, and a warning unless it is exact. Leaves the global generators at rng_states."""
        try:
            obs = self.replay(stored["episodes"])
        except Exception as error:
            self.episodes = []
            if "error" not in stored["snapshot"]:
                self.restore_snapshot(stored["snapshot"])
            rng.set_global_states(rng_states)
            return self.reset()[0], f"The episode could not be rebuilt ({error}), so a new one starts: not exact"
        rng.set_global_states(rng_states)
        if stored["episodes"][-1]["digest"] is None:
            return obs, "The episode is rebuilt, but a checkpoint of format 1 has no digest to verify it"
        current = self.get_numeric_attributes()
        if names := [name for name, value in stored["numeric_attributes"].items() if current.get(name, value) != value]:
            return obs, f"The episode is rebuilt, but not the environment's {', '.join(names)}: may not be exact"
        return obs, None


def serialize_actions(actions: list[Any]) -> Any:
    is_uniform = len({(type(x), getattr(x, "shape", 0), getattr(x, "dtype", 0)) for x in actions}) == 1
    is_stackable = is_uniform and isinstance(actions[0], int | np.ndarray)
    return Serializer(CPU).serialize(np.array(actions) if is_stackable else actions)
