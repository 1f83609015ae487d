"""The states of random number generators, as values that torch.load accepts with weights_only=True."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

Generator = np.random.Generator | np.random.RandomState | random.Random | torch.Generator
BIT_GENERATORS = {"MT19937": np.random.MT19937, "Philox": np.random.Philox, "SFC64": np.random.SFC64}


def convert_arrays_to_lists(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: convert_arrays_to_lists(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def get_state(generator: Generator) -> Any:
    if isinstance(generator, np.random.Generator):
        return convert_arrays_to_lists(generator.bit_generator.state)
    if isinstance(generator, np.random.RandomState):
        return convert_arrays_to_lists(generator.get_state(legacy=False))
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Generator, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def make_generator(class_name: str, state: Any) -> Generator:
    """A generator that accepts state."""
    if isinstance(state, dict):
        bit_generator = BIT_GENERATORS.get(state["bit_generator"], np.random.PCG64)()
        return (np.random.RandomState if class_name == "RandomState" else np.random.Generator)(bit_generator)
    return random.Random() if isinstance(state, tuple) else torch.Generator()


def get_global_states(device: torch.device | None = None) -> dict[str, Any]:
    states = {
        "torch": torch.get_rng_state(),
        "numpy": convert_arrays_to_lists(np.random.get_state(legacy=False)),
        "python": random.getstate(),
    }
    if device and device.type == "cuda":
        states["cuda"] = torch.cuda.get_rng_state()
    return states


def set_global_states(states: dict[str, Any], device: torch.device | None = None) -> None:
    setters: dict[str, Callable] = {
        "torch": torch.set_rng_state,
        "numpy": np.random.set_state,
        "python": random.setstate,
    }
    if device and device.type == "cuda":
        setters["cuda"] = torch.cuda.set_rng_state
    for name in states.keys() & setters.keys():
        setters[name](states[name])
