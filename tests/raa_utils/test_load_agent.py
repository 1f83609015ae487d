"""load_agent returns a run's agent for analysis."""

import pytest
import torch
from helpers import ALL, get_weights, is_identical, parametrize_scripts, read_files, resume_agent, train
from script_copies import extend_agent, make_released_copy

import raa_td3_continuous as raa
from raa_utils import load_agent
from raa_utils.checkpoint import arrays
from raa_utils.messages import RunDirectoryError


@parametrize_scripts(ALL)
def test_every_network_is_loaded_and_nothing_else_is_changed(script, tmp_path):
    files = read_files(train(script, tmp_path, total_timesteps=160))
    rng_state = torch.get_rng_state()
    agent = load_agent(str(tmp_path))
    assert torch.equal(torch.get_rng_state(), rng_state) and read_files(tmp_path) == files
    assert is_identical(get_weights(agent), get_weights(resume_agent(script, tmp_path)))
    assert agent.args.buffer_size == 150


def test_replay_buffer_is_not_loaded(tmp_path, monkeypatch):
    train(raa, tmp_path, buffer_size=123_456, total_timesteps=110)
    shapes = []
    load_into = arrays.load_into
    monkeypatch.setattr(arrays, "load_into", lambda x, node: shapes.append(node["shape"]) or load_into(x, node))
    buffer = load_agent(tmp_path).buffer
    assert shapes and not any(123_456 in shape for shape in shapes)
    assert buffer.transition_count == 0 and len(buffer.rows) < 123_456


def test_copy_is_loaded_with_its_own_class_and_state(tmp_path):
    mine = extend_agent(raa, init="self.count = 0", update="self.count += 1")
    run_directory = train(mine, tmp_path / "run", total_timesteps=107)
    assert load_agent(run_directory).count == 7
    (tmp_path / "mine.py").rename("moved.py")
    with pytest.raises(RunDirectoryError, match=r"mine\.py, was not found"):
        load_agent(run_directory)
    assert load_agent(run_directory, script="moved.py").count == 7


def test_copy_of_an_earlier_release_is_loaded(tmp_path):
    assert load_agent(train(make_released_copy(raa), tmp_path / "run", total_timesteps=107)).restart.updates == 7


def test_run_without_a_checkpoint_raises_an_error(tmp_path):
    (train(raa, tmp_path, total_timesteps=1) / "checkpoint.pt").unlink()
    with pytest.raises(RunDirectoryError, match="has no checkpoint"):
        load_agent(tmp_path)
