"""Runs the four scripts at a small scale, and reads and compares their run directories."""

import csv
import json
import os
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import dqn_atari
import raa_dqn_atari
import raa_td3_continuous
import td3_continuous

ROOT = Path(__file__).parents[1]
TD3 = [td3_continuous, raa_td3_continuous]
DQN = [dqn_atari, raa_dqn_atari]
RAA = [raa_td3_continuous, raa_dqn_atari]
ALL = TD3 + DQN
BASELINE = {raa_td3_continuous: td3_continuous, raa_dqn_atari: dqn_atari}
SUBPROCESS_ENV = os.environ | {
    "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
}


def parametrize_scripts(scripts):
    return pytest.mark.parametrize("script", scripts, ids=lambda script: script.__name__)


def make_test_flags(script, **flags):
    """Flags for a run of seconds that still updates its targets and wraps its buffer."""
    defaults = dict(cuda=False, learning_starts=100, total_timesteps=200, buffer_size=150)
    defaults |= dict(eval_frequency=0, eval_episodes=1)
    if hasattr(script.Args, "tau"):
        defaults |= dict(env_id="Pendulum-v1", batch_size=8)
    else:
        defaults |= dict(env_id="ALE/Breakout-v5", batch_size=2, target_network_frequency=50, exploration_steps=300)
    if hasattr(script.Args, "lam"):
        defaults |= dict(m=3, raa_batch_size=4 * defaults["batch_size"], restart_period=5)
    return defaults | flags


def train(script, run_directory, **flags):
    return script.train(script.Args(**make_test_flags(script, run_dir=str(run_directory), **flags)))


def train_in_stages(script, run_directory, stages, **flags):
    """Extends one run to each number of steps in turn."""
    for total_timesteps in stages:
        result = train(script, run_directory, **flags | {"total_timesteps": total_timesteps})
    return result


def make_command(script, run_directory, **flags):
    command = [sys.executable, script.__file__] + (["--run-dir", str(run_directory)] if run_directory else [])
    for name, value in make_test_flags(script, **flags).items():
        name = name.replace("_", "-")
        command += [f"--{name}" if value else f"--no-{name}"] if isinstance(value, bool) else [f"--{name}", str(value)]
    return command


def run_process(command, **kwargs):
    options = {"capture_output": True, "text": True, "env": SUBPROCESS_ENV} | kwargs
    return subprocess.run([str(argument) for argument in command], **options)


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, "the process exited before the condition held"
        time.sleep(0.001)


def run_main(script, *arguments):
    """Runs a script's command line in this process."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    try:
        with patch.object(sys, "argv", [script.__file__, *map(str, arguments)]):
            runpy.run_path(script.__file__, run_name="__main__")
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def make_agent(script, device="cpu", **flags):
    """An agent with 60 random transitions in its buffer, a tenth of them terminal."""
    args = script.Args(**make_test_flags(script, **flags))
    env = script.make_training_env(args)
    agent = script.Agent(env, args, torch.device(device))
    obs, _ = env.reset()
    for step in range(60):
        action = agent.explore(obs, 0)
        next_obs, reward, *_ = env.step(action)
        agent.buffer.add(obs, action, reward if hasattr(args, "tau") else step % 3 - 1, next_obs, step % 10 == 0)
        obs = next_obs
    return agent


def resume_agent(script, run_directory, **flags):
    """The agent, buffer included, with which a run directory resumes."""
    flags = read_config(run_directory)["flags"] | flags | {"run_dir": str(run_directory)}
    with script.Run(script.Args(**flags)) as run:
        return run.start()[1]


def get_weights(agent):
    values = [x for value in vars(agent).values() for x in (value if isinstance(value, list) else [value])]
    return [weight.detach() for x in values if isinstance(x, torch.nn.Module) for weight in x.parameters()]


def read_config(run_directory):
    return json.loads((run_directory / "config.json").read_text())


def read_rows(run_directory):
    """The rows of metrics.csv, except the timings."""
    with open(run_directory / "metrics.csv") as file:
        rows = [(int(row["global_step"]), row["metric"], float(row["value"])) for row in csv.DictReader(file)]
    return [row for row in rows if row[1] != "charts/SPS"]


def read_metric(run_directory, name):
    return {step: value for step, metric, value in read_rows(run_directory) if metric == name}


def read_checkpoint(run_directory):
    return torch.load(run_directory / "checkpoint.pt", map_location="cpu", weights_only=True)


def read_model(run_directory):
    return torch.load(run_directory / "model.pt", map_location="cpu", weights_only=True)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.name != ".lock"}


def read_warnings(capfd):
    """The lines on stderr, except the progress bar's."""
    lines = [line.replace("\x1b[A", "").strip() for line in capfd.readouterr().err.splitlines()]
    return [line for line in lines if line and "%|" not in line]


def is_identical(a, b):
    """Bit-for-bit equality of nested containers of tensors."""
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(is_identical(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(is_identical(x, y) for x, y in zip(a, b, strict=True))
    return torch.equal(a, b) if isinstance(a, torch.Tensor) else a == b


def collect_tensors(tree):
    if isinstance(tree, dict | list | tuple):
        return [x for item in (tree.values() if isinstance(tree, dict) else tree) for x in collect_tensors(item)]
    return [tree] if isinstance(tree, torch.Tensor) else []


def assert_same_results(a, b):
    assert read_rows(a) == read_rows(b)
    assert is_identical(read_model(a), read_model(b))


def assert_same_run(a, b):
    assert_same_results(a, b)
    first, second = read_checkpoint(a), read_checkpoint(b)
    assert is_identical(first["rng"], second["rng"])
    assert is_identical(collect_tensors(first["agent"]), collect_tensors(second["agent"]))


def assert_exits_with_error(capfd, function, *args, status=2, **kwargs):
    """Returns the one line that the call prints before it exits."""
    capfd.readouterr()
    with pytest.raises(SystemExit) as exit_info:
        function(*args, **kwargs)
    lines = read_warnings(capfd)
    assert exit_info.value.code == status
    assert len(lines) == 1, lines
    return lines[0]
