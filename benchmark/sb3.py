"""Stable-Baselines3's TD3 or DQN with the scripts' defaults and metrics.csv, to compare speed and returns."""

import time
from pathlib import Path
from typing import Any, Literal

import ale_py
import gymnasium as gym
import mujoco
import numpy as np
import torch
import tyro
from stable_baselines3 import DQN, TD3
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecFrameStack


def main(
    algorithm: Literal["td3", "dqn", "dqn-adam"],
    /,
    env_id: str,
    total_timesteps: int,
    learning_starts: int,
    run_dir: Path,
    seed: int = 1,
    eval_frequency: int = 0,  # steps between evaluations of 10 episodes, for td3; 0: never
) -> None:
    if eval_frequency and algorithm != "td3":
        raise SystemExit("--eval-frequency is for td3 only")
    if (run_dir / "metrics.csv").exists():
        raise SystemExit(f"--run-dir {run_dir} already holds a run")
    run_dir.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    common_options: dict[str, Any] = {"learning_starts": learning_starts, "buffer_size": total_timesteps, "seed": seed}
    model: TD3 | DQN
    if algorithm == "td3":  # its other defaults equal the scripts'
        mujoco.set_mju_user_warning(print)  # or MuJoCo writes a log to the working directory
        env = gym.make(env_id)
        zeros = np.zeros(gym.spaces.flatdim(env.action_space))
        model = TD3(
            "MlpPolicy", env, batch_size=100, action_noise=NormalActionNoise(zeros, zeros + 0.1), **common_options
        )
    else:  # it has no dueling head, so its network has half the scripts' weights
        gym.register_envs(ale_py)
        if algorithm == "dqn":
            rmsprop = {"optimizer_class": torch.optim.RMSprop, "optimizer_kwargs": {"alpha": 0.95, "eps": 0.01}}
            common_options["policy_kwargs"] = rmsprop
        common_options |= {
            "exploration_initial_eps": 0.1,
            "exploration_final_eps": 0.1,
            "target_update_interval": 40_000,
        }
        model = DQN("CnnPolicy", VecFrameStack(make_atari_env(env_id, seed=seed), 4), 2.5e-4, **common_options)

    step_times = []
    rows = []

    def record_step(*_: Any) -> bool:
        step_times.append(time.monotonic())
        if eval_frequency and (step := len(step_times)) % eval_frequency == 0:
            mean_return = evaluate_policy(model, make_vec_env(env_id, seed=seed + step), n_eval_episodes=10)[0]
            rows.append(f"{step},eval/episodic_return,{mean_return}\n")
        return True

    model.learn(total_timesteps, callback=record_step)
    steps = range(learning_starts + 100, total_timesteps + 1, 100)
    rows += [f"{step},charts/SPS,{100 / (step_times[step - 1] - step_times[step - 101])}\n" for step in steps]
    (run_dir / "metrics.csv").write_text("global_step,metric,value\n" + "".join(rows))


if __name__ == "__main__":
    tyro.cli(main)
