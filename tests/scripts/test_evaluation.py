"""Training, evaluation, a resume and play.py all use one task, and report returns in its own rewards."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import toy_envs
from helpers import read_metric, read_warnings, run_main, train, train_in_stages
from play import play

import td3_continuous as td3

ZERO_POLICY = SimpleNamespace(act=lambda obs: np.zeros(1))


def collect_returns(run_directory, capfd):
    """Every return that training, evaluation and play.py report."""
    returns = [*read_metric(run_directory, "charts/episodic_return").values()]
    returns += read_metric(run_directory, "eval/episodic_return").values()
    assert len(read_metric(run_directory, "eval/episodic_return")) == 2 and not read_warnings(capfd)
    play(run_directory, episodes=2, seed=7)
    return [*returns, float(capfd.readouterr().out.split()[2])]


@pytest.mark.parametrize("name", toy_envs.GOAL_SOURCES)
def test_goal_that_is_drawn_once_is_the_same_everywhere_and_depends_on_the_seed(name, tmp_path, capfd):
    flags = {"env_id": f"{name}-v0", "eval_frequency": 10}
    returns = collect_returns(train_in_stages(td3, tmp_path / "run", [13, 20], **flags), capfd)
    assert returns == pytest.approx([returns[0]] * 7, abs=0.051)
    other_seed = train(td3, tmp_path / "other", total_timesteps=5, seed=2, **flags)
    assert abs(read_metric(other_seed, "charts/episodic_return")[5] - returns[0]) > 1


@pytest.mark.parametrize("env_id", ["NormalizedReward-v0", "NormalizedAndClippedReward-v0"])
def test_returns_are_reported_before_reward_normalization(env_id, tmp_path, capfd):
    train_in_stages(td3, tmp_path, [130, 200], env_id=env_id, eval_frequency=100, learning_starts=190)
    assert collect_returns(tmp_path, capfd) == [50] * 7
    assert td3.make_env(env_id, 1).step(np.zeros(1))[1] != 1  # training still gets normalized rewards


def test_env_kwargs_reach_training_evaluation_resume_and_play(tmp_path, capfd):
    flags = {"env_id": "RequiresArgument-v0", "env_kwargs": '{"payoff": 3, "seed": 4}', "eval_frequency": 10}
    train(td3, tmp_path, total_timesteps=13, **flags)
    run_main(td3, "--run-dir", tmp_path, "--total-timesteps", 20)
    assert collect_returns(tmp_path, capfd) == [35] * 7


def test_evaluations_start_from_different_states(tmp_path):
    train(td3, tmp_path, total_timesteps=2, eval_frequency=1)  # the policy is not trained yet
    assert len(set(read_metric(tmp_path, "eval/episodic_return").values())) == 2


def test_evaluation_terminates_without_a_time_limit():
    assert td3.evaluate(ZERO_POLICY, td3.make_env("Endless-v0", 1), 1) == [27_000]


def test_evaluate_accepts_an_environment_that_is_not_from_make_env():
    assert td3.evaluate(ZERO_POLICY, gym.make("Counter-v0"), 2) == [7, 7]


@pytest.mark.parametrize("has_raa_utils", [True, False])
def test_evaluation_normalizes_observations_with_the_training_statistics(has_raa_utils, tmp_path, monkeypatch):
    observed = []
    act = td3.Agent.act
    monkeypatch.setattr(td3.Agent, "act", lambda self, obs: observed.append(obs[0]) or act(self, obs))
    if not has_raa_utils:
        monkeypatch.setattr(td3, "raa_utils", None)
    train(td3, tmp_path, env_id="NormalizedObsAndReward-v0", total_timesteps=50, eval_frequency=50)
    raw_env = toy_envs.make_normalized_env(False).env
    raw_env.reset(seed=1 + 50)
    raw_obs = np.ravel([raw_env.reset()[0], *(raw_env.step(np.zeros(1))[0] for _ in range(6))])
    statistics = np.load(tmp_path / "obs_rms.npz")
    assert statistics["count"] == pytest.approx(50 + 9, abs=0.01)  # training's steps and resets
    assert observed == pytest.approx((raw_obs - statistics["mean"]) / statistics["var"] ** 0.5, abs=1e-3)
