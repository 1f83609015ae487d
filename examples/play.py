"""Scores the model saved by any of the four scripts, or by a copy of one, and can record it as a GIF.

Run: python examples/play.py runs/DIRECTORY --gif policy.gif
"""

import importlib
import os
import pickle
import random
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import imageio.v3 as imageio
import numpy as np
import torch
import tyro

sys.path.insert(0, "")  # --env-id may name a module in the working directory
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from raa_utils.loading import StoredRun
from raa_utils.messages import RunDirectoryError, print_warning

CPU = torch.device("cpu")
ATARI_STEPS_PER_SECOND = 15  # 4 frames per step at 60 Hz
MIN_FRAME_MILLISECONDS = 20  # viewers slow down faster GIFs


def load_model(run: StoredRun) -> Any:
    """The agent with model.pt as its policy. The checkpoint adds what else act may use, such as a normalizer."""
    try:
        weights = torch.load(run.directory / "model.pt", map_location=CPU, weights_only=True)
    except (OSError, ValueError, KeyError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        sys.exit(f"{run.directory} holds no readable model: {error!r:.200}")
    agent = run.make_agent(CPU)
    try:
        if run.has_checkpoint():
            run.restore_agent(agent, CPU)
    except RunDirectoryError as error:
        print_warning(f"Using model.pt alone. {error}")
    try:
        agent.policy.load_state_dict(weights)
    except RuntimeError as error:
        sys.exit(f"The network in {run.script_path} is not the one that was trained: {format_error(error):.300}")
    return agent


def make_eval_env(run: StoredRun, seed: int, **kwargs: Any) -> Any:
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
    if "make_eval_env" in run.script:
        return run.script["make_eval_env"](run.args, seed, run.directory, **kwargs)

    # A copy of version 0.3.0 or earlier has no such function, so this release's runs on the copy's make_env.
    def make_env(env_id: str, seed: int, env_kwargs: str, **kwargs: Any) -> Any:
        return run.script["make_env"](env_id, seed, **kwargs)

    current_script = importlib.import_module("dqn_atari" if "ale_py" in run.script else "td3_continuous")
    args = SimpleNamespace(env_id=run.args.env_id, seed=run.args.seed, env_kwargs="{}")
    with patch.object(current_script, "make_env", make_env):
        return current_script.make_eval_env(args, seed, run.directory, **kwargs)


def record_gif(agent: Any, env: Any, path: Path, max_steps: int) -> None:
    if env.has_wrapper_attr("mujoco_renderer") and env.unwrapped.model.ncam:
        env.unwrapped.mujoco_renderer.camera_id = 0  # the model's camera tracks the robot; the default one is fixed
    obs, _ = env.reset()
    frames = [env.render()]
    while len(frames) < max_steps:
        obs, _, terminated, truncated, _ = env.step(agent.act(obs))
        frames.append(env.render())
        if terminated or truncated:
            break
    fps = ATARI_STEPS_PER_SECOND if env.has_wrapper_attr("ale") else env.metadata.get("render_fps", 30)
    path.parent.mkdir(parents=True, exist_ok=True)
    imageio.imwrite(path, frames, extension=".gif", duration=max(1000 / fps, MIN_FRAME_MILLISECONDS), loop=0)


def format_error(error: Exception) -> str:
    return " ".join(str(error).split())


def play(
    run_dir: Path,
    /,
    episodes: int = 10,
    seed: int = 0,
    gif: Path | None = None,
    gif_steps: int = 300,
    script: Path | None = None,
) -> None:
    """Scores the model in a run directory, and can record it as a GIF.

    Args:
        run_dir: a directory with config.json and model.pt
        episodes: the number of episodes, or whole games, to score
        seed: seeds the episodes, and Atari's random actions
        gif: where to write a recording of the first episode
        gif_steps: the recording's maximum length, in steps
        script: the run's script; by default the one of its name in the working directory or the repository
    """
    if episodes < 1 or not 0 <= seed < 2**32:
        sys.exit("--episodes must be at least 1, and --seed in [0, 2**32)")
    if gif and sys.platform == "linux":
        os.environ.setdefault("MUJOCO_GL", "egl")  # needs no display; read when mujoco is imported
    torch.set_num_threads(1)
    try:
        run = StoredRun(run_dir, script)
        agent = load_model(run)
        env = make_eval_env(run, seed)
    except (RunDirectoryError, OSError) as error:
        sys.exit(str(error))
    env_id = run.args.env_id
    with env:
        if gif and "rgb_array" not in env.metadata.get("render_modes", []):
            sys.exit(f"--gif: {env_id} cannot render images")
        returns = run.script["evaluate"](agent, env, episodes)
    digits = ".1f" if abs(np.mean(returns)) >= 1 else ".3g"
    print(f"{env_id}: return {np.mean(returns):{digits}} ± {np.std(returns):{digits}} (s.d.) over {episodes} episodes")
    if gif:
        try:
            with make_eval_env(run, seed, render_mode="rgb_array") as env:
                record_gif(agent, env, gif, gif_steps)
        except Exception as error:  # each rendering backend raises its own type
            sys.exit(f"--gif: cannot record {env_id}: {format_error(error)}")


if __name__ == "__main__":
    tyro.cli(play)
