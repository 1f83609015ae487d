"""Runs and script copies of released versions work with this one.

Each stored/format*.tar.xz holds one run of each script, stopped in mid-episode with minibatches pending. Never rewrite
one: a new format gets a new archive, which this file makes when it is run with PYTHONPATH=.:examples:tests.
"""

import contextlib
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    ALL,
    RAA,
    ROOT,
    TD3,
    assert_exits_with_error,
    assert_same_results,
    assert_same_run,
    collect_tensors,
    get_weights,
    is_identical,
    parametrize_scripts,
    read_checkpoint,
    read_config,
    read_files,
    read_model,
    read_rows,
    read_warnings,
    resume_agent,
    run_main,
    run_process,
    train,
    train_in_stages,
)
from play import play
from script_copies import STORED, make_copy, make_released_copy
from torch.testing import assert_close

import td3_continuous as td3
from raa_utils import load_agent
from raa_utils.checkpoint.serialize import Serializer
from raa_utils.checkpoint.storage import FORMAT


@pytest.fixture
def disable_onednn(monkeypatch):
    """Version 0.3.0 also uses it for gradients, which rounds differently."""
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")


def extract_run(archive_name, run_name):
    with tarfile.open(STORED / f"{archive_name}.tar.xz") as archive:
        archive.extractall(members=[file for file in archive if file.name.startswith(run_name)], filter="data")
    return Path(run_name)


def stack_critics(tensors):
    """Both critics' 6 tensors as format 1 stored them: three stacked weights, then three stacked biases."""
    pairs = [torch.stack(pair) for pair in zip(tensors[:6], tensors[6:], strict=True)]
    return pairs[::2] + [bias[..., None] for bias in pairs[1::2]]


def get_format_1_moments(agent, optimizer, name):
    moments = [state[name] for state in optimizer.state_dict()["state"].values()]
    if optimizer is not getattr(agent, "critic_optimizer", None):
        return moments
    return moments[:6] if name == "step" else stack_critics(moments)


def assert_agent_holds_format_1(script, agent, obs, checkpoint):
    stored = checkpoint["agent"]
    networks = [agent.policy, *([agent.critic, agent.target_policy] if script in TD3 else [])]
    networks += agent.history if script in RAA else [agent.target]
    weights = [(stack_critics if isinstance(x, torch.nn.ModuleList) else list)([*x.parameters()]) for x in networks]
    assert is_identical(collect_tensors(weights), collect_tensors(stored["networks"]))
    optimizers = [x for x in vars(agent).values() if isinstance(x, torch.optim.Optimizer)]
    for optimizer, states in zip(optimizers, stored["optimizers"], strict=True):
        for name in ("step", "exp_avg", "exp_avg_sq"):
            assert is_identical(get_format_1_moments(agent, optimizer, name), [x[name] for x in states.values()])
    buffer = agent.buffer
    for name in stored["buffer"].keys() & {"rows", "frames"}:
        expected = torch.cat(stored["buffer"][name]).numpy()
        assert np.array_equal(getattr(buffer, name)[: len(expected)], expected)
        assert not getattr(buffer, name)[len(expected) :].any()
    if script in TD3:
        assert buffer.transition_count == stored["buffer"]["added"]
        assert_close(obs, buffer.rows[buffer.transition_count - 1, 4:7])  # the last next_obs
    else:
        position = (buffer.stack_ids, buffer.frame_count, buffer.transition_count, buffer.oldest_index)
        assert position == stored["buffer"]["position"] and np.array_equal(obs, buffer.frames[buffer.stack_ids])
    assert is_identical(agent.metrics, stored["metrics"]) and torch.equal(torch.get_rng_state(), checkpoint["rng"])
    if script in RAA:
        names = {"updates": "update_count", "total": "residual_sum", "best": "previous_residual_sum"}
        assert is_identical(vars(agent.restart), {names.get(name, name): x for name, x in stored["restart"].items()})
        expected = [(*minibatch, stored["metrics"]["raa/residual"]) for minibatch in stored["minibatches"]]
        assert expected and is_identical([agent.get_minibatch() for _ in expected], expected)


@parametrize_scripts(ALL)
@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_stored_run_loads_completely_replays_and_resumes(script, version, capfd):
    run_directory = extract_run(f"format{version}", script.__name__)
    checkpoint = read_checkpoint(run_directory)
    model = read_model(run_directory)
    rows = read_rows(run_directory)
    files = read_files(run_directory)
    play(run_directory, episodes=1)
    assert "return" in capfd.readouterr().out
    loaded_weights = get_weights(load_agent(run_directory))
    run_main(script, "--run-dir", run_directory)
    assert read_files(run_directory) == files

    with script.Run(script.Args(**read_config(run_directory)["flags"] | {"total_timesteps": 200})) as run:
        _, agent, obs = run.start()
        assert run.step == checkpoint["step"] and is_identical(agent.policy.state_dict(), model)
        assert is_identical(get_weights(agent), loaded_weights)
        assert script in TD3 or agent.buffer.rows.dtype == np.float64
        if version == 1:
            assert_agent_holds_format_1(script, agent, obs, checkpoint)
        if version == FORMAT:
            tree = Serializer(agent.device, agent.args).serialize(agent)
            assert is_identical(collect_tensors(tree), collect_tensors(checkpoint["agent"]))
    assert not [line for line in read_warnings(capfd) if "not checkpointed" in line or "not exact" in line]

    run_main(script, "--run-dir", run_directory)
    assert read_rows(run_directory)[: len(rows)] == rows and read_rows(run_directory)[-1][0] == 200
    assert read_checkpoint(run_directory)["format"] == FORMAT


@parametrize_scripts(ALL)
def test_format_2_resumes_identically_with_this_script_and_with_the_one_that_stored_it(script, disable_onednn):
    run_directory = extract_run("format2", script.__name__)
    stored_tensors = collect_tensors(read_checkpoint(run_directory)["agent"])
    copied_directory = shutil.copytree(run_directory, Path("copy"))
    released_copy = make_released_copy(script, name="released")
    shutil.move("released.py", f"{script.__name__}.py")
    released_copy.__file__ = f"{script.__name__}.py"
    agent = load_agent(run_directory, script=released_copy.__file__)
    tensors = collect_tensors(Serializer(agent.device, agent.args).serialize(agent))
    assert (
        sum(any(x.equal(y) for y in tensors if y.dtype == x.dtype) for x in stored_tensors) >= len(stored_tensors) - 2
    )
    run_main(released_copy, "--run-dir", copied_directory, "--total-timesteps", 200)
    run_main(script, "--run-dir", run_directory, "--total-timesteps", 200)
    assert_same_results(run_directory, copied_directory)


def test_format_2_restores_the_statistics_of_normalizing_wrappers(capfd, disable_onednn):
    run_directory = extract_run("format2-normalized", "normalized")
    run_main(td3, "--run-dir", run_directory, "--total-timesteps", 31)
    assert not [line for line in read_warnings(capfd) if "exact" in line]
    assert np.load(run_directory / "obs_rms.npz")["count"] == pytest.approx(31 + 6, abs=0.01)  # steps and resets


def test_renamed_attribute_is_refused_for_format_2(capfd):
    run_directory = extract_run("format2", "td3_continuous")
    renamed = make_copy(td3, renames={"transition_count": "row_count"}, name="renamed")
    renamed.__file__ = shutil.move("renamed.py", "td3_continuous.py")
    assert "agent.buffer.added" in assert_exits_with_error(capfd, run_main, renamed, "--run-dir", run_directory)


@parametrize_scripts(ALL)
def test_released_copy_trains_resumes_replays_and_can_be_replaced_by_this_script(
    script, tmp_path, capfd, disable_onednn
):
    flags = {"eval_frequency": 100}
    mine = make_released_copy(script)
    resumed = train_in_stages(mine, tmp_path / "resumed", [109, 200], **flags)
    uninterrupted = train(mine, tmp_path / "uninterrupted", **flags)
    assert_same_run(resumed, uninterrupted)
    play(resumed, episodes=1)
    assert not read_warnings(capfd)
    upgraded = train(mine, tmp_path / "upgraded", total_timesteps=109, **flags)
    mine = make_copy(script)
    assert_same_results(train(mine, upgraded, **flags), uninterrupted)
    assert resume_agent(mine, upgraded).buffer.transition_count == 200


def test_released_copy_is_swept_and_extended():
    make_released_copy(td3)
    options = ["--scripts", "mine.py", "--env-ids", "Pendulum-v1", "--flags", "learning-starts=100,batch-size=8"]
    for steps in (103, 107):
        result = run_process([sys.executable, ROOT / "benchmark/sweep.py", *options, "--total-timesteps", steps])
        assert result.returncode == 0, result.stderr
    (run_directory,) = Path("runs/sweep").glob("*mine*")
    assert [start["step"] for start in read_config(run_directory)["starts"]] == [0, 103]
    assert read_checkpoint(run_directory)["step"] == 107


def write_archive():
    """Stores real runs whose networks have 3 active units per layer. The other weights stay zero, and compress well."""

    def reset_parameters(self):
        self.weight.data.zero_()[:3, :3].uniform_(0, 0.1)
        self.bias.data.zero_()[:3] = 0.1

    torch.nn.Linear.reset_parameters = torch.nn.Conv2d.reset_parameters = reset_parameters
    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.chdir(directory),
        tarfile.open(STORED.resolve() / f"format{FORMAT}.tar.xz", "x:xz") as archive,
    ):
        for script in ALL:
            archive.add(
                train(script, script.__name__, learning_starts=50, total_timesteps=113 if script in TD3 else 109)
            )


if __name__ == "__main__":
    write_archive()
