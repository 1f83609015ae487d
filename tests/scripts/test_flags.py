"""Bad input gets one line and writes nothing."""

from unittest.mock import Mock

import pytest
from helpers import (
    ALL,
    DQN,
    RAA,
    TD3,
    assert_exits_with_error,
    make_command,
    parametrize_scripts,
    read_config,
    run_main,
    run_process,
    train,
)

INVALID_FLAGS = {
    "--gamma 1.5": ALL,
    "--learning-rate inf": ALL,
    "--total-timesteps 0": ALL,
    "--batch-size 0": ALL,
    "--seed -1": ALL,
    "--seed 99999999999999999999": ALL,
    "--checkpoint-minutes nan": ALL,
    "--policy-frequency 0": TD3,
    "--tau 2": TD3,
    "--buffer-size 4": DQN,
    "--end-e 2": DQN,
    "--lam -1": RAA,
    "--lam nan": RAA,
    "--m 0": RAA,
    "--beta 1": RAA,
    "--raa-batch-size 31": RAA,
    "--env-kwargs g=1": ALL,
    "--env-kwargs [1]": ALL,
}


@pytest.mark.parametrize("arguments", INVALID_FLAGS)
def test_invalid_value_is_refused_with_its_flag(arguments, capfd, tmp_path):
    for script in INVALID_FLAGS[arguments]:
        assert assert_exits_with_error(capfd, run_main, script, *arguments.split()).startswith(
            arguments.split()[0] + " "
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flag", "value", "limit"),
    [
        ("--m", "1e9", "1,000"),
        ("--raa-batch-size", "1e10", "1,000,000"),
        ("--batch-size", "1e8", "1,000,000"),
        ("--threads", "1e12", "1,024"),
        ("--eval-episodes", "1e12", "1,000,000"),
        ("--buffer-size", "1e14", "10,000,000,000"),
        ("--total-timesteps", "1e30", "1,000,000,000,000"),
    ],
)
def test_size_above_its_limit_is_refused_with_the_limit(flag, value, limit, capfd):
    for script in RAA:
        line = assert_exits_with_error(capfd, run_main, script, flag, value)
        assert line.startswith(f"{flag} ") and f" {limit}]" in line


@parametrize_scripts(ALL)
def test_counts_and_flag_names_accept_other_spellings(script, tmp_path):
    arguments = "--total-timesteps 1e1 --buffer_size 1_000 --batch-size 1e2 --exp-name 1e2 --run-dir run"
    run_main(script, *arguments.split())
    flags = read_config(tmp_path / "run")["flags"]
    assert repr([flags[name] for name in ("total_timesteps", "buffer_size", "batch_size", "exp_name")]) == (
        "[10, 1000, 100, '1e2']"
    )
    with pytest.raises(SystemExit, match="2"):
        run_main(script, "--total-timesteps", "1.5")


@pytest.mark.parametrize(
    ("scripts", "env_id", "advice"),
    [
        (ALL, "CartPole-v1", "examples/cartpole.py"),
        (TD3, "ALE/Pong-v5", "dqn_atari.py"),
        (TD3, "Unbounded-v0", "needs bounded"),
        (TD3, "Sequence-v0", "Sequence"),
        (TD3, "HalfCheeta-v4", "HalfCheetah"),
        (TD3, "Hopper-v2", "v2"),
        (DQN, "HalfCheetah-v4", "td3_continuous.py"),
        (DQN, "BrekoutNoFrameskip-v4", "Breakout"),
        (TD3, "RequiresArgument-v0", "'payoff'"),
        (ALL, "RequiresArgument-v0", "--env-kwargs"),
        (ALL, "no_such_module:Env-v0", "No module"),
    ],
)
def test_unsupported_environment_is_refused_with_advice(scripts, env_id, advice, tmp_path, capfd):
    for script in scripts:
        prefix, _, reason = assert_exits_with_error(capfd, train, script, tmp_path / "run", env_id=env_id).partition(
            ": "
        )
        assert prefix == f"--env-id {env_id}" and advice in reason
    assert not list(tmp_path.iterdir())


@parametrize_scripts(ALL)
def test_buffer_that_exceeds_memory_is_refused(script, tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(script.ReplayBuffer, "__init__", Mock(side_effect=MemoryError("Unable to allocate")))
    assert "--buffer-size" in assert_exits_with_error(capfd, train, script, "run")
    assert not list(tmp_path.iterdir())


@parametrize_scripts(RAA)
def test_refusal_is_the_only_output_of_the_process(script):
    result = run_process(make_command(script, None, env_id="Hopper-v2"))
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)
