"""Both buffers return what they were given, or refuse it."""

import numpy as np
import pytest
import torch
from helpers import is_identical, make_agent, resume_agent, train_in_stages
from script_copies import extend_agent

import dqn_atari
import td3_continuous


def make_frames(ids):
    """Frames that encode their ids."""
    return np.tile(np.uint8([divmod(frame_id, 256) for frame_id in ids])[:, None], (1, 84, 42))


@pytest.mark.parametrize("transition_count", [30, 50, 137])
def test_td3_buffer_samples_the_newest_transitions_uniformly(transition_count):
    buffer = td3_continuous.ReplayBuffer(50, 1, 1)
    for n in range(transition_count):
        buffer.add([n], [n + 0.25], n + 0.5, [n + 0.75], n % 2)
    obs, action, reward, next_obs, terminated = (
        x.flatten() for x in buffer.sample(200 * min(transition_count, 50), "cpu")
    )
    assert is_identical([action, reward, next_obs, terminated], [obs + 0.25, obs + 0.5, obs + 0.75, obs % 2])
    values, counts = obs.unique(return_counts=True)
    assert values.tolist() == list(range(transition_count))[-50:]
    assert counts.min() > 140 and counts.max() < 260


def test_td3_buffer_keeps_preloaded_transitions_when_a_short_run_is_extended(tmp_path):
    mine = extend_agent(
        td3_continuous, init="for n in range(5000): self.buffer.add([9, 9, n], [0], 1, [9, 9, 9], False)"
    )
    run_directory = train_in_stages(mine, tmp_path / "run", [200, 301], buffer_size=1_000_000)
    obs = resume_agent(mine, run_directory).buffer.sample(200_000, "cpu").obs
    assert obs[obs[:, 0] == 9, 2].unique().tolist() == list(range(5000))
    assert len(obs.unique(dim=0)) == 5301 and obs.any(dim=1).all()


def test_atari_buffer_keeps_preloaded_transitions_when_a_short_run_is_extended(tmp_path):
    preload = """
    for n in range(200):
        frames = np.arange(n, n + 5, dtype=np.uint8)[:, None, None] + np.zeros((84, 84), np.uint8)
        self.buffer.add(frames[:4], 0, 2 + n, frames[1:], False)
    """
    mine = extend_agent(dqn_atari, init=preload)
    run_directory = train_in_stages(mine, tmp_path / "run", [20, 110], buffer_size=1000)
    batch = resume_agent(mine, run_directory).buffer.sample(4000, "cpu")
    is_preloaded = batch.reward >= 2
    assert batch.reward[is_preloaded].unique().tolist() == list(range(2, 202))
    assert torch.equal(batch.obs[is_preloaded, 0, 0, 0] + 2.0, batch.reward[is_preloaded])
    assert batch.next_obs.flatten(1).any(dim=1).all()


def test_atari_buffer_returns_fractional_rewards():
    buffer = dqn_atari.ReplayBuffer(50)
    for n, reward in enumerate([0.01, 0.99, -0.5]):
        buffer.add(make_frames(range(n, n + 4)), n, reward, make_frames(range(n + 1, n + 5)), False)
    batch = buffer.sample(50, "cpu")
    assert torch.equal(batch.reward, torch.tensor([0.01, 0.99, -0.5])[batch.action[:, 0]])


def test_atari_buffer_returns_nonconsecutive_transitions():
    buffer = dqn_atari.ReplayBuffer(50)
    for n in (0, 20, 7):
        buffer.add(make_frames(range(n, n + 4)), n, 0, make_frames(range(n + 1, n + 5)), False)
    for obs, (n,), _, next_obs, _ in zip(*buffer.sample(20, "cpu"), strict=True):
        assert np.array_equal([obs, next_obs], [make_frames(range(n, n + 4)), make_frames(range(n + 1, n + 5))])


def test_atari_buffer_refuses_what_it_cannot_store():
    buffer = dqn_atari.ReplayBuffer(50)
    with pytest.raises(ValueError, match="shifted by one frame"):
        buffer.add(make_frames(range(4)), 0, 0, make_frames(range(3, 7)), False)
    with pytest.raises(TypeError, match="uint8"):
        buffer.add(make_frames(range(4)) / 255, 0, 0, make_frames(range(1, 5)) / 255, False)
    assert buffer.transition_count == 0


@pytest.mark.parametrize(("total_timesteps", "frame_count"), [(3_750_000, 1_000_000), (500, 1000)])
def test_atari_buffer_allocates_no_more_frames_than_the_run_can_fill(total_timesteps, frame_count):
    agent = make_agent(dqn_atari, total_timesteps=total_timesteps, buffer_size=dqn_atari.Args.buffer_size)
    assert agent.buffer.frames.nbytes == frame_count * 84 * 84


@pytest.mark.parametrize(("seed", "capacity"), list(enumerate([50, 50, 5, 6, 13, 31])))
def test_atari_buffer_matches_a_list_of_whole_transitions(seed, capacity):
    rng = np.random.default_rng(seed)
    buffer = dqn_atari.ReplayBuffer(capacity, expected_frame_count=3)
    transitions = []
    last_id = 0
    ids = []
    for step in range(500):
        if not ids:
            last_id += 1
            ids = [last_id] * 4
        last_id += 1
        ids = [*ids[-4:], last_id]
        transitions.append((ids, int(rng.integers(-1, 2)), rng.random() < 0.2))
        buffer.add(make_frames(ids[:4]), step, transitions[-1][1], make_frames(ids[1:]), transitions[-1][2])
        if step % 7 == 6 if seed == 0 else rng.random() < 0.3:
            ids = []
        for obs, action, reward, next_obs, terminated in zip(*buffer.sample(8, "cpu"), strict=True):
            expected_ids, *expected_scalars = transitions[action.item()]  # the action identifies the transition
            assert np.array_equal([obs, next_obs], [make_frames(expected_ids[:4]), make_frames(expected_ids[1:])])
            assert [reward, terminated] == expected_scalars

    complete = [step for step, (ids, *_) in enumerate(transitions) if ids[0] > last_id - capacity]
    values, counts = buffer.sample(100 * len(complete), "cpu").action.unique(return_counts=True)
    assert values.tolist() == complete
    assert counts.min() > 60 and counts.max() < 140
