"""However a run is stopped, it resumes to the result of an uninterrupted one."""

import itertools
import os
import random
import shlex
import signal
import subprocess
import threading
import time

import pytest
import toy_envs
from helpers import (
    RAA,
    SUBPROCESS_ENV,
    assert_exits_with_error,
    assert_same_run,
    make_command,
    parametrize_scripts,
    read_checkpoint,
    read_files,
    read_metric,
    read_warnings,
    run_main,
    run_process,
    train,
    wait_until,
)

import raa_td3_continuous as raa

HOOKED_FLAGS = {"env_id": "toy_envs:Hooked-v0", "eval_frequency": 75, "total_timesteps": 150}


def start_process(command, **kwargs):
    return subprocess.Popen(command, **{"env": SUBPROCESS_ENV, "stderr": subprocess.DEVNULL, "text": True} | kwargs)


def call_during_env_step(step_number, function):
    """step_number counts the steps of evaluation too."""
    counter = itertools.count(1)
    toy_envs.STEP_HOOKS[:] = [lambda env: next(counter) == step_number and function()]


@pytest.fixture(autouse=True)
def use_default_signal_handlers():
    """Under nohup, or as a shell's background job, the suite and its children would ignore these signals."""
    sighup_handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    sigint_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGHUP, sighup_handler)
    signal.signal(signal.SIGINT, sigint_handler)


@pytest.fixture(scope="module")
def uninterrupted_run(tmp_path_factory):
    return train(raa, tmp_path_factory.mktemp("uninterrupted"), **HOOKED_FLAGS)


@pytest.mark.parametrize(
    ("env_step", "signal_number", "saved_step"),
    [
        pytest.param(1, signal.SIGINT, 1, id="first step"),
        pytest.param(75, signal.SIGTERM, 75, id="before an evaluation"),
        pytest.param(78, signal.SIGINT, 75, id="during an evaluation"),
        pytest.param(130, signal.SIGTERM, 123, id="while learning"),
        pytest.param(130, signal.SIGHUP, 123, id="hangup"),
        pytest.param(160, signal.SIGINT, 150, id="during the last evaluation"),
    ],
)
def test_signal_saves_and_run_dir_alone_resumes(
    env_step, signal_number, saved_step, uninterrupted_run, tmp_path, capfd
):
    call_during_env_step(env_step, lambda: signal.raise_signal(signal_number))
    handler = signal.getsignal(signal_number)
    line = assert_exits_with_error(capfd, train, raa, tmp_path, status=128 + signal_number, **HOOKED_FLAGS)
    assert line.startswith(f"Saved at step {saved_step}. ") and read_checkpoint(tmp_path)["step"] == saved_step
    assert saved_step not in read_metric(tmp_path, "eval/episodic_return")
    assert signal.getsignal(signal_number) == handler
    run_main(raa, "--run-dir", tmp_path)
    assert_same_run(tmp_path, uninterrupted_run)


def test_signal_after_an_evaluation_is_logged_does_not_duplicate_it(uninterrupted_run, tmp_path, capfd, monkeypatch):
    def log_then_signal(logger, step, metrics, log=raa.MetricLogger.log):
        log(logger, step, metrics)
        if "eval/episodic_return" in metrics:
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(raa.MetricLogger, "log", log_then_signal)
        assert_exits_with_error(capfd, train, raa, tmp_path, status=143, **HOOKED_FLAGS)
    assert_same_run(train(raa, tmp_path, **HOOKED_FLAGS), uninterrupted_run)


def test_ignored_sighup_stays_ignored(uninterrupted_run, tmp_path):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # as nohup does
    call_during_env_step(20, lambda: signal.raise_signal(signal.SIGHUP))
    run_main(raa, *make_command(raa, tmp_path, **HOOKED_FLAGS)[2:])
    assert_same_run(tmp_path, uninterrupted_run)


@pytest.mark.parametrize(("signal_number", "delay_seconds"), [(signal.SIGTERM, 0), (signal.SIGHUP, 0.2)])
def test_signal_that_is_delivered_twice_still_saves(signal_number, delay_seconds, tmp_path, capfd):
    def signal_twice():
        signal.raise_signal(signal_number)
        time.sleep(delay_seconds)
        signal.raise_signal(signal_number)

    call_during_env_step(20, signal_twice)
    line = assert_exits_with_error(capfd, train, raa, tmp_path, status=128 + signal_number, **HOOKED_FLAGS)
    assert "Saved at step 20" in line


def test_second_signal_ends_the_process_and_keeps_the_last_checkpoint(tmp_path):
    command = make_command(raa, tmp_path, env_id="toy_envs:Blocking-v0", checkpoint_minutes=0)
    with start_process(command, stdout=subprocess.PIPE) as process:
        assert "blocked\n" in process.stdout
        time.sleep(0.3)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == -signal.SIGINT
    assert read_checkpoint(tmp_path)["step"] == 145


@pytest.mark.parametrize("stderr", [subprocess.PIPE, subprocess.STDOUT], ids=["stdout", "stdout and stderr"])
def test_closed_pipe_saves_and_reports_no_failed_evaluation(stderr, tmp_path):
    flags = HOOKED_FLAGS | {"total_timesteps": 10**6}
    with start_process(make_command(raa, tmp_path, **flags), stdout=subprocess.PIPE, stderr=stderr) as process:
        process.stdout.readline()
        process.stdout.close()
        output = process.stderr.read() if process.stderr else "Saved at step"
        assert process.wait(60) == 128 + signal.SIGPIPE
    assert "Saved at step" in output and "failed" not in output and "Traceback" not in output
    assert read_checkpoint(tmp_path)["step"] > 0


def test_command_printed_on_ctrl_c_resumes_the_run(tmp_path):
    flags = {"total_timesteps": 700, "exp_name": "it's $mine"}
    with start_process(make_command(raa, None, **flags), stderr=subprocess.PIPE) as process:
        wait_until(lambda: any(path.stat().st_size > 99 for path in tmp_path.glob("runs/*/metrics.csv")), process)
        process.send_signal(signal.SIGINT)
        stderr = process.communicate()[1]
    assert process.returncode == 130 and "Traceback" not in stderr
    assert run_process(shlex.split(stderr.splitlines()[-1].partition("with: ")[2])).returncode == 0
    (run_directory,) = tmp_path.glob("runs/*")
    assert_same_run(run_directory, train(raa, tmp_path / "uninterrupted", **flags))


@parametrize_scripts(RAA)
def test_run_killed_while_writing_a_checkpoint_resumes_exactly(script, tmp_path):
    killed = tmp_path / "killed"
    flags = {"total_timesteps": 700, "eval_frequency": 700}
    with start_process(make_command(script, killed, checkpoint_minutes=0, **flags)) as process:
        wait_until(
            lambda: (killed / "metrics.csv").exists() and (killed / "checkpoint.pt").stat().st_size > 1e6, process
        )
        wait_until((killed / "checkpoint.pt.partial").exists, process)
        process.kill()
    assert 100 < read_checkpoint(killed)["step"] < 700
    run_main(script, "--run-dir", killed)
    assert_same_run(killed, train(script, tmp_path / "uninterrupted", **flags))
    assert max(read_metric(killed, "raa/restarts").values()) > 0
    assert set(read_files(killed)) == {"config.json", "metrics.csv", "model.pt", "checkpoint.pt"}


@pytest.mark.soak
@parametrize_scripts(RAA)
def test_run_resumes_exactly_after_twenty_random_signals(script, tmp_path):
    rng = random.Random(0)
    stopped = tmp_path / "stopped"
    flags = {"total_timesteps": 8000, "eval_frequency": 250} | ({"env_id": "Hopper-v4"} if script is raa else {})
    command = make_command(script, stopped, checkpoint_minutes=0.01, **flags)
    for index in range(20):
        with start_process(command, stdout=subprocess.PIPE) as process:
            assert process.stdout.readline().startswith("Training")
            if index % 5 == 4:  # guarantees progress on a machine where an evaluation outlasts the delay
                assert "evaluation return" in process.stdout.readline()
            time.sleep(rng.uniform(0, 1.5))
            process.send_signal(rng.choice([signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL]))
            assert process.wait() != 0
    assert read_checkpoint(stopped)["step"] > 500
    run_main(script, "--run-dir", stopped)
    assert_same_run(stopped, train(script, tmp_path / "uninterrupted", **flags))


@pytest.mark.parametrize("file_count", [1, 2, 3])
def test_run_killed_while_creating_its_files_can_be_restarted(file_count, uninterrupted_run, tmp_path, monkeypatch):
    counter = itertools.count(1)

    def replace_then_raise(*paths, replace=os.replace):
        replace(*paths)
        return 1 / (file_count - next(counter))

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(os, "replace", replace_then_raise)
        train(raa, tmp_path, **HOOKED_FLAGS)
    assert len(read_files(tmp_path)) == file_count
    assert_same_run(train(raa, tmp_path, **HOOKED_FLAGS), uninterrupted_run)


def test_evaluation_that_raises_saves_training(uninterrupted_run, tmp_path, capfd):
    call_during_env_step(78, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(raa, tmp_path, **HOOKED_FLAGS)
    assert "--eval-frequency 0" in read_warnings(capfd)[0] and read_checkpoint(tmp_path)["step"] == 75
    assert_same_run(train(raa, tmp_path, **HOOKED_FLAGS), uninterrupted_run)


def test_training_works_outside_the_main_thread(uninterrupted_run, tmp_path):
    thread = threading.Thread(target=train, args=(raa, tmp_path), kwargs=HOOKED_FLAGS)
    thread.start()
    thread.join()
    assert_same_run(tmp_path, uninterrupted_run)
