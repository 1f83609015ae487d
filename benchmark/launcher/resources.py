"""Estimates a job's disk and memory use, nearly all of which is its replay buffer."""

from functools import cache
from pathlib import Path

import gymnasium as gym
import numpy as np

from .flag_lists import parse_count
from .job import Job
from .scripts import get_default_flags, load_namespace

PROCESS_BYTES = 0.7e9  # torch, the environment and the networks


@cache
def estimate_checkpoint_parts(script: Path, env_id: str, env_kwargs: str) -> tuple[int, float]:
    """The bytes per transition in the buffer, and the bytes of everything else."""
    options = {} if env_kwargs == "{}" else {"env_kwargs": env_kwargs}  # earlier releases' make_env has no such option
    with load_namespace(script)["make_env"](env_id, 1, **options) as env:
        obs_space = env.observation_space
        action_space = env.action_space
    if obs_space.dtype == np.uint8:  # frame stacks: each frame is stored once, beside 8 numbers
        return int(np.prod(obs_space.shape[1:])) + 64, 0.12e9
    return 4 * (2 * gym.spaces.flatdim(obs_space) + gym.spaces.flatdim(action_space) + 2), 0.015e9


def estimate_disk_bytes(job: Job) -> float:
    if not {"raa_utils", "make_env"} <= load_namespace(job.script).keys():
        return 0  # the script writes no checkpoints
    flags = get_default_flags(job.script) | job.fields
    transition_bytes, fixed_bytes = estimate_checkpoint_parts(
        job.script, flags["env_id"], flags.get("env_kwargs", "{}")
    )
    capacity = parse_count("buffer-size", flags.get("buffer_size", job.total_steps))
    return transition_bytes * min(capacity, job.total_steps) + fixed_bytes


def estimate_memory_bytes(job: Job) -> float:
    return PROCESS_BYTES + estimate_disk_bytes(job)
