import sys

import cartpole
import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import ROOT, read_files, read_metric, read_rows, run_process

SHORT_RUN = dict(total_timesteps=300, learning_starts=100, eval_frequency=300)


class ChainEnv(gym.Env):
    """Action a leads to state a. The reward is 1 for action 1 in state 1, and 0 otherwise."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return np.float32([self.state]), {}

    def step(self, action):
        reward = float(self.state * action)
        self.state = action
        return np.float32([self.state]), reward, False, False, {}


gym.register("TwoStateChain-v0", ChainEnv, max_episode_steps=20)


def test_q_network_converges_to_the_optimal_values(monkeypatch):
    evaluated_networks = []

    def record_network(network, env):
        evaluated_networks.append(network)
        return 0

    monkeypatch.setattr(cartpole, "evaluate", record_network)
    schedule = dict(total_timesteps=1200, eval_frequency=1200, learning_starts=100, target_network_frequency=30)
    args = cartpole.Args("TwoStateChain-v0", gamma=0.5, train_frequency=1, learning_rate=3e-3, **schedule)
    run_directory = cartpole.train(args)
    q = evaluated_networks[0](torch.tensor([[0.0], [1.0]]))
    assert q.flatten().tolist() == pytest.approx([0.5, 1, 0.5, 2], abs=0.03)
    assert max(read_metric(run_directory, "raa/target_shift").values()) > 0.1


def test_sweep_and_plot_accept_the_example(tmp_path):
    command = [sys.executable, ROOT / "benchmark/sweep.py", "--scripts", "cartpole", "--env-ids", "CartPole-v1"]
    command += ["--seeds", 1, "--variants", "m=1,beta=0", "m=5,beta=0.05"]
    command += ["--flags", "total-timesteps=300,learning-starts=100,eval-frequency=300"]
    sweep_result = run_process(command)
    assert sweep_result.returncode == 0, sweep_result.stderr
    assert len(list(tmp_path.glob("runs/sweep/*/metrics.csv"))) == 2

    plot_result = run_process([sys.executable, ROOT / "benchmark/plot.py", "runs/sweep"])
    assert plot_result.returncode == 0, plot_result.stderr
    assert all(f"| CartPole-v1 | {label} | 1 | 300 |" in plot_result.stdout for label in ("DQN", "RAA-DQN"))


def test_rerun_with_the_same_flags_gives_the_same_metrics(tmp_path):
    args = cartpole.Args(run_dir=str(tmp_path), **SHORT_RUN)
    expected_rows = read_rows(cartpole.train(args))
    assert expected_rows
    assert read_rows(cartpole.train(args)) == expected_rows


def test_directory_of_another_run_is_refused_and_unchanged(tmp_path):
    cartpole.train(cartpole.Args(run_dir=str(tmp_path), **SHORT_RUN))
    expected_files = read_files(tmp_path)
    with pytest.raises(SystemExit, match="holds another run"):
        cartpole.train(cartpole.Args(run_dir=str(tmp_path), lam=1, **SHORT_RUN))
    assert read_files(tmp_path) == expected_files


@pytest.mark.parametrize(
    ("name", "value"), [("env_id", "Pendulum-v1"), ("beta", 1), ("raa_batch_size", 63), ("train_frequency", 0)]
)
def test_invalid_flag_is_named_and_nothing_is_written(name, value, tmp_path):
    with pytest.raises(SystemExit, match="--" + name.replace("_", "-")):
        cartpole.train(cartpole.Args(**{name: value}))
    assert not list(tmp_path.iterdir())
