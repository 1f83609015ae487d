"""The Atari protocol, on the real emulator."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from helpers import DQN, make_agent, make_test_flags, parametrize_scripts, read_config, read_metric, resume_agent, train

import dqn_atari
from dqn_atari import LivesAndFire, make_env

NOOP = 0
FIRE = 1


def record_emulator_frames(env):
    """Returns a list that gains an (action, reward, lives) for each emulator frame."""
    frames = []
    step = env.unwrapped.step

    def record_step(action):
        result = step(action)
        frames.append((action, result[1], result[4]["lives"]))
        return result

    env.unwrapped.step = record_step
    return frames


def test_breakout_continues_after_a_lost_life_and_presses_fire():
    env = make_env("BreakoutNoFrameskip-v4", 1)
    frames = record_emulator_frames(env)
    obs, info = env.reset()
    assert (obs.shape, obs.dtype) == ((4, 84, 84), np.uint8)
    assert [action for action, *_ in frames[:-4]] == [NOOP] * (len(frames) - 4) and 5 <= len(frames) <= 34
    assert frames[-1][0] == FIRE
    lives = [info["lives"]]
    terminated = False
    while not terminated:
        _, _, terminated, truncated, info = env.step(NOOP)
        assert not truncated
        assert (frames[-1][0] == FIRE) == (info["life_lost"] and not terminated)
        lives += [info["lives"]] * info["life_lost"]
    assert lives == [5, 4, 3, 2, 1, 0]


@parametrize_scripts(DQN)
def test_buffer_has_clipped_rewards_and_lost_lives_while_the_log_has_the_game_score(script, tmp_path, monkeypatch):
    env = make_env("SpaceInvadersNoFrameskip-v4", 1)
    frames = record_emulator_frames(env)
    monkeypatch.setattr(script, "make_env", lambda *_: env)
    train(script, tmp_path, total_timesteps=1000, learning_starts=990, buffer_size=2000)
    step, score = next(iter(read_metric(tmp_path, "charts/episodic_return").items()))
    lives = [frame[2] for frame in frames]
    second_game_index = next(i for i in range(1, len(lives)) if lives[i] > lives[i - 1])
    assert score == sum(frame[1] for frame in frames[:second_game_index]) > 0
    *_, reward, terminated = resume_agent(script, tmp_path).buffer.rows[:step].T
    assert np.unique(reward).tolist() == [0, 1] and reward.sum() < score
    assert terminated.sum() == 3


def test_v5_keeps_sticky_actions_and_skips_exactly_four_frames():
    env = make_env("ALE/Pong-v5", 1)
    frame_numbers = [env.step(2)[4]["episode_frame_number"] for _ in range(5)]
    assert np.diff(frame_numbers).tolist() == [4] * 4
    assert env.unwrapped.ale.getFloat("repeat_action_probability") == 0.25


def test_env_kwargs_reach_the_training_and_evaluation_emulators(tmp_path):
    args = dqn_atari.Args(env_id="ALE/Pong-v5", env_kwargs='{"repeat_action_probability": 0.5}')
    for env in (dqn_atari.make_training_env(args), dqn_atari.make_eval_env(args, 2, tmp_path)):
        assert env.unwrapped.ale.getFloat("repeat_action_probability") == 0.5


def test_default_run_directory_is_not_nested_by_the_env_id():
    flags = make_test_flags(dqn_atari, env_id="ALE/Pong-v5", total_timesteps=104)
    run_directory = dqn_atari.train(dqn_atari.Args(**flags))
    assert run_directory.parent.name == "runs" and run_directory.name.startswith("ALE-Pong-v5__dqn_atari__1__")
    assert read_config(run_directory)["flags"]["env_id"] == "ALE/Pong-v5"


@pytest.mark.parametrize("game", ["Freeway", "Backgammon", "Enduro"], ids=["no FIRE", "no NOOP", "no lives"])
def test_game_without_fire_noop_or_lives_accepts_every_action(game):
    env = make_env(f"ALE/{game}-v5", 1)
    assert not any(env.step(action)[4]["life_lost"] for action in range(env.action_space.n))


def test_game_that_ends_during_the_fire_of_a_reset_is_reset_again():
    class TerminatesFirstGame(gym.Wrapper):
        reset_count = 0

        def reset(self, **kwargs):
            self.reset_count += 1
            return self.env.reset(**kwargs)

        def step(self, action):
            obs, reward, _, truncated, info = self.env.step(action)
            return obs, reward, self.reset_count == 1, truncated, info

    inner_env = TerminatesFirstGame(gym.make("ALE/Breakout-v5"))
    env = LivesAndFire(inner_env)
    env.reset(seed=1)
    assert inner_env.reset_count == 2
    assert not env.step(NOOP)[2]


def test_evaluation_of_a_noop_policy_terminates():
    agent = SimpleNamespace(act=lambda obs: NOOP)
    assert dqn_atari.evaluate(agent, make_env("BreakoutNoFrameskip-v4", 1), 2) == [0, 0]


def test_epsilon_decays_linearly_over_exploration_steps():
    agent = make_agent(dqn_atari, exploration_steps=1000)
    agent.act = lambda obs, epsilon: epsilon
    assert [agent.explore(None, step) for step in (100, 500, 1000, 9000)] == pytest.approx([1, 0.55, 0.1, 0.1])
