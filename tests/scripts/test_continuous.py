"""Environments that the TD3 pair must handle."""

import numpy as np
import pytest
import toy_envs
from helpers import TD3, make_agent, parametrize_scripts, read_metric, resume_agent, train

import td3_continuous


def read_buffer_columns(script, run_directory):
    """obs, action, next_obs, reward and terminated, for an environment in which each has one element."""
    return resume_agent(script, run_directory).buffer.rows.T


@parametrize_scripts(TD3)
def test_no_transition_spans_a_reset_and_a_time_limit_is_not_terminal(script, tmp_path):
    obs, _, next_obs, _, terminated = read_buffer_columns(script, train(script, tmp_path, env_id="Counter-v0"))
    assert np.array_equal(next_obs, obs + 1)
    assert next_obs.max() == 7
    assert not terminated.any()


@parametrize_scripts(TD3)
def test_step_that_is_both_terminated_and_truncated_is_terminal(script, tmp_path):
    _, _, next_obs, _, terminated = read_buffer_columns(script, train(script, tmp_path, env_id="BothEnds-v0"))
    assert np.array_equal(terminated, next_obs == 5)


@parametrize_scripts(TD3)
def test_only_complete_episodes_are_logged(script, tmp_path):
    train(script, tmp_path, total_timesteps=450, learning_starts=400)
    assert read_metric(tmp_path, "charts/episodic_length") == {200: 200, 400: 200}


@parametrize_scripts(TD3)
def test_actions_and_their_noise_scale_with_the_range_of_each_dimension(script):
    agent = make_agent(script, env_id="Asymmetric-v0")
    env = script.make_env("Asymmetric-v0", 1)
    actions = []
    env.unwrapped.reward = lambda action, _: actions.append(action) or 0
    for step in [0] * 500 + [1000] * 500:
        env.step(agent.explore(env.reset()[0], step))
    fractions = (np.array(actions) - toy_envs.ASYMMETRIC_BOX.low) / [1, 10, 10]
    assert fractions[:500].min(axis=0) == pytest.approx([0] * 3, abs=0.02)
    assert fractions[:500].max(axis=0) == pytest.approx([1] * 3, abs=0.02)
    assert fractions[500:].std(axis=0) == pytest.approx([0.05] * 3, rel=0.15)


@parametrize_scripts(TD3)
@pytest.mark.parametrize("env_id", ["toy_envs:Matrix-v0", "Dict-v0", "HugeBounds-v0", "HalfCheetah-v4", "Hopper-v5"])
def test_environment_trains_and_writes_only_the_run_directory(script, env_id, tmp_path):
    run_directory = train(script, tmp_path / "run", env_id=env_id, learning_starts=190)
    assert np.isfinite(read_metric(run_directory, "losses/actor_loss")[200])
    assert list(tmp_path.iterdir()) == [run_directory]  # no MUJOCO_LOG.TXT


@parametrize_scripts(TD3)
def test_metrics_are_logged_before_the_first_actor_update(script, tmp_path):
    train(script, tmp_path, learning_starts=99, policy_frequency=3)
    assert list(read_metric(tmp_path, "losses/qf_loss")) == [100, 200]
    assert list(read_metric(tmp_path, "losses/actor_loss")) == [200]


def test_training_constructs_one_environment_and_never_copies_it(tmp_path):
    class Uncopyable(toy_envs.Toy):
        def __deepcopy__(self, memo):
            raise AssertionError("the simulator was copied")

    instances = []
    toy_envs.register("Uncopyable", 5, lambda: instances.append(Uncopyable()) or instances[-1])
    train(td3_continuous, tmp_path, env_id="Uncopyable-v0", total_timesteps=102)
    assert len(instances) == 1


def test_episode_info_set_by_the_environment_is_ignored(tmp_path):
    train(td3_continuous, tmp_path, env_id="OwnStatistics-v0", total_timesteps=10)
    assert read_metric(tmp_path, "charts/episodic_return") == {5: 5, 10: 5}
