"""With users' own environments, a seed determines the run, and a resume is exact or says that it is not."""

import numpy as np
import pytest
import toy_envs
from helpers import (
    assert_same_run,
    is_identical,
    read_files,
    read_metric,
    read_model,
    read_warnings,
    resume_agent,
    train,
    train_in_stages,
)

import dqn_atari
import td3_continuous as td3

SHORT_RUN = {"learning_starts": 40, "total_timesteps": 60}
GENERATOR_SOURCES = ["Numpy", "Python", "Torch", "OwnGenerator", "RandomState", "ObservationSpace", "ActionSpace"]


@pytest.mark.parametrize("name", [*GENERATOR_SOURCES, "NormalizedObs", "NormalizedObsAndReward"])
def test_run_is_reproducible_across_resumes_and_evaluations(name, tmp_path, capfd):
    flags = SHORT_RUN | {"env_id": f"{name}-v0", "eval_frequency": 20}
    stages = [3, 28, 45, 60]  # in the first episode, between two, and in a later one
    resumed = train_in_stages(td3, tmp_path / "resumed", stages, **flags)
    assert_same_run(resumed, train(td3, tmp_path / "uninterrupted", **flags))
    assert not read_warnings(capfd)
    unevaluated = train(td3, tmp_path / "unevaluated", **flags | {"eval_frequency": 0})
    assert is_identical(read_model(unevaluated), read_model(resumed))


@pytest.mark.parametrize("name", ["EpisodeCounter", "LateEpisodeCounter", "WithoutGenerator"])
def test_episode_that_cannot_be_rebuilt_is_dropped_with_a_warning(name, tmp_path, capfd):
    train_in_stages(td3, tmp_path, [31, 60], env_id=f"{name}-v0", **SHORT_RUN)
    (line,) = read_warnings(capfd)
    assert "could not be rebuilt" in line
    assert read_metric(tmp_path, "charts/episodic_length") == dict.fromkeys([7, 14, 21, 28, 38, 45, 52, 59], 7)
    obs, _, next_obs, *_ = resume_agent(td3, tmp_path).buffer.rows[:60].T
    assert np.array_equal(next_obs % 100, obs % 100 + 1) and obs[31] % 100 == 0


def test_counter_that_no_observation_reveals_is_named(tmp_path, capfd):
    train_in_stages(td3, tmp_path, [31, 32], env_id="HiddenEpisodeCounter-v0")
    (line,) = read_warnings(capfd)
    assert "episode_count: may not be exact" in line


def test_game_that_cannot_be_rebuilt_starts_a_new_frame_stack(tmp_path, capfd, monkeypatch):
    train(dqn_atari, tmp_path, total_timesteps=30)
    make_env = dqn_atari.make_env
    monkeypatch.setattr(dqn_atari, "make_env", lambda *args: make_env(*args, repeat_action_probability=1.0))
    train(dqn_atari, tmp_path, total_timesteps=33)
    assert "could not be rebuilt" in read_warnings(capfd)[0]
    frame_ids = resume_agent(dqn_atari, tmp_path).buffer.rows[29:31, :5]
    assert frame_ids.tolist() == [[26, 27, 28, 29, 30], [31, 31, 31, 31, 32]]


def test_environment_that_raises_on_resume_is_named_and_the_checkpoint_is_kept(tmp_path, capfd):
    files = read_files(train(td3, tmp_path, env_id="Hooked-v0", total_timesteps=10))
    toy_envs.STEP_HOOKS.append(lambda env: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(td3, tmp_path, env_id="Hooked-v0", total_timesteps=20)
    assert "division by zero" in read_warnings(capfd)[0]
    assert read_files(tmp_path)["checkpoint.pt"] == files["checkpoint.pt"]
