"""The four scripts run without each other or raa_utils, and their shared parts are identical."""

import difflib
import inspect
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import (
    ALL,
    BASELINE,
    RAA,
    TD3,
    assert_exits_with_error,
    assert_same_results,
    assert_same_run,
    make_command,
    make_test_flags,
    parametrize_scripts,
    read_config,
    read_files,
    read_metric,
    read_model,
    run_process,
    train,
    wait_until,
)
from script_copies import DIVIDER, make_copy

# Runs mine.py as if raa_utils and wandb were not installed, and fails on a network connection.
ISOLATED_LAUNCHER = """
import runpy, sys
sys.modules.update(raa_utils=None, wandb=None)
sys.addaudithook(lambda event, _: event != "socket.connect" or sys.exit(event))
runpy.run_path("mine.py", run_name="__main__")
"""
FAMILY_SPECIFIC_DEFINITIONS = {"Args", "Batch", "ReplayBuffer", "Agent", "train", "make_env", "validate_args"}


def split_at_divider(script):
    return [half.splitlines() for half in inspect.getsource(script).split(DIVIDER)]


def diff_lines(old_lines, new_lines):
    return [line for line in difflib.ndiff(old_lines, new_lines) if line[0] in "+-"]


def get_definitions(script):
    values = {name: x for name, x in vars(script).items() if getattr(x, "__module__", None) == script.__name__}
    return {name: inspect.getsource(value).splitlines() for name, value in values.items()}


def make_isolated_command(script, run_directory, **flags):
    shutil.copy(script.__file__, "mine.py")
    return [sys.executable, "-I", "-u", "-c", ISOLATED_LAUNCHER, *make_command(script, run_directory, **flags)[2:]]


@parametrize_scripts(RAA)
def test_pair_differs_only_by_the_method(script):
    baseline_algorithm, baseline_rest = split_at_divider(BASELINE[script])
    algorithm, rest = split_at_divider(script)
    assert all(line.startswith("+     check_range(") for line in diff_lines(baseline_rest, rest))
    start = baseline_algorithm.index("import copy")
    removed = [line for line in diff_lines(baseline_algorithm[start:], algorithm) if line[0] == "-"]
    assert len(removed) < 10 and all(re.search("target|batch", line) for line in removed)


def test_definitions_that_both_families_have_are_identical():
    td3, dqn = map(get_definitions, RAA)
    shared_names = (td3.keys() & dqn.keys()) - FAMILY_SPECIFIC_DEFINITIONS
    assert "anderson_coefficients" in shared_names
    for name in shared_names:
        assert all(re.search("obs_rms|versions", line) for line in diff_lines(td3[name], dqn[name])), name
    assert len({inspect.getsource(script.Agent.get_minibatch) for script in RAA}) == 1
    assert len({inspect.getsource(script).partition("if __name__")[2] for script in RAA}) == 1


@parametrize_scripts(ALL)
def test_lone_copy_trains_the_same_run_without_wandb_or_a_socket(script, tmp_path):
    result = run_process(make_isolated_command(script, None, eval_frequency=200))
    assert result.returncode == 0, result.stderr
    assert "200/200" in result.stderr and "No checkpoints without raa_utils" in result.stdout.splitlines()[0]
    (run_directory,) = tmp_path.glob("runs/*__mine__1__*")
    assert set(read_files(run_directory)) == {"config.json", "metrics.csv", "model.pt"}
    expected = train(script, tmp_path / "expected", eval_frequency=200)
    assert_same_results(run_directory, expected)
    assert read_config(run_directory)["script"] == "mine"
    assert read_config(run_directory)["source"] == read_config(expected)["source"]
    assert not any(f"import {sibling.__name__}" in Path("mine.py").read_text() for sibling in ALL)


@pytest.mark.parametrize("name", ["config.json", "metrics.csv", "model.pt", "checkpoint.pt"])
def test_lone_copy_refuses_a_directory_that_holds_a_run(name, tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(ALL[0], "raa_utils", None)
    (tmp_path / name).write_text("mine")
    assert "already holds a run" in assert_exits_with_error(capfd, train, ALL[0], tmp_path)
    assert read_files(tmp_path) == {name: b"mine"}


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP])
def test_lone_copy_saves_its_model_on_a_signal(signal_number, tmp_path):
    command = make_isolated_command(ALL[0], "run", total_timesteps=10**6)
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        command, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL), **options
    ) as process:
        process.stdout.readline()
        wait_until(lambda: read_metric(tmp_path / "run", "losses/q_values"), process)
        process.send_signal(signal_number)
        assert "The model is in run" in process.communicate()[1].splitlines()[-1]
    assert read_model(tmp_path / "run")


ADD_LAYER_NORM = """
def make_mlp(input_size, output_size, make_mlp=make_mlp):
    return make_mlp(input_size, output_size).insert(3, nn.LayerNorm(300))
"""


@parametrize_scripts(TD3)
@pytest.mark.parametrize(
    ("edit", "layer", "layers_per_network"),
    [({"renames": {"nn.ReLU": "nn.ELU"}}, torch.nn.ELU, 2), ({"definitions": ADD_LAYER_NORM}, torch.nn.LayerNorm, 1)],
)
def test_edit_to_make_mlp_reaches_every_network(script, edit, layer, layers_per_network, tmp_path, monkeypatch):
    mine = make_copy(script, **edit)
    called_layers = set()
    forward = layer.forward
    monkeypatch.setattr(layer, "forward", lambda self, x: called_layers.add(self) or forward(self, x))
    run_directory = train(mine, tmp_path / "run", total_timesteps=137)
    network_count = 2 + 2 * (1 + make_test_flags(script).get("m", 1))  # two actors; online and target pairs of critics
    assert len(called_layers) == network_count * layers_per_network
    assert_same_run(train(mine, run_directory), train(mine, tmp_path / "uninterrupted"))
    config = read_config(run_directory)
    assert config["script"] == config["flags"]["exp_name"] == "mine"
    assert config["source"] != read_config(train(script, tmp_path / "original", total_timesteps=1))["source"]
