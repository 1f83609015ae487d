"""Runs are reproducible, resume exactly, and are never damaged by a command that cannot resume them."""

import errno
import fcntl
import resource
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import toy_envs
from helpers import (
    ALL,
    TD3,
    assert_exits_with_error,
    assert_same_run,
    is_identical,
    make_command,
    make_test_flags,
    parametrize_scripts,
    read_checkpoint,
    read_config,
    read_files,
    read_metric,
    read_model,
    read_rows,
    read_warnings,
    run_main,
    run_process,
    train,
    train_in_stages,
)

import raa_td3_continuous as raa
import td3_continuous as td3
from raa_utils.checkpoint.storage import FORMAT
from raa_utils.run_directory import lock_directory


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    return train(raa, tmp_path_factory.mktemp("finished"))


@pytest.fixture
def run_directory(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


@parametrize_scripts(ALL)
def test_training_depends_on_the_seed_and_not_on_evaluation(script, tmp_path, capfd):
    unevaluated = train(script, tmp_path / "unevaluated")
    evaluated = train(script, tmp_path / "evaluated", eval_frequency=150)
    assert list(read_metric(evaluated, "eval/episodic_return")) == [150]
    assert "Step 150: evaluation return" in capfd.readouterr().out
    assert read_rows(unevaluated) == [row for row in read_rows(evaluated) if row[1] != "eval/episodic_return"]
    assert is_identical(read_checkpoint(unevaluated)["agent"], read_checkpoint(evaluated)["agent"])
    assert not is_identical(read_model(unevaluated), read_model(train(script, tmp_path / "other", seed=2)))


@parametrize_scripts(ALL)
def test_run_extended_in_mid_episode_equals_an_uninterrupted_run(script, tmp_path, capfd):
    flags = {"env_id": "Hopper-v4"} if script in TD3 else {}
    extended = train_in_stages(script, tmp_path / "extended", [70, 137, 137, 300], **flags)
    assert_same_run(extended, train(script, tmp_path / "uninterrupted", total_timesteps=300, **flags))
    assert not read_warnings(capfd)


def test_two_launches_in_one_second_get_two_directories():
    assert len({td3.train(td3.Args(env_id="Pendulum-v1", total_timesteps=1)) for _ in range(2)}) == 2


def test_directory_records_flags_metrics_and_each_start(run_directory):
    config = read_config(train(raa, run_directory, total_timesteps=201))
    assert make_test_flags(raa, total_timesteps=201).items() <= config["flags"].items()
    starts = [(start["step"], start["device"], start["versions"]["torch"]) for start in config["starts"]]
    assert starts == [(0, "cpu", torch.__version__), (200, "cpu", torch.__version__)]
    names = "episodic_return episodic_length qf_loss actor_loss q_values alpha_newest alpha_norm residual restarts"
    assert {name.split("/")[1] for _, name, _ in read_rows(run_directory)} == {*names.split(), "target_shift"}
    assert "\n200,charts/SPS," in (run_directory / "metrics.csv").read_text()


def test_run_dir_alone_resumes_with_the_stored_flags(tmp_path, capfd):
    flags = {"lam": 0.5, "share_sample": False, "seed": 3, "eval_frequency": 75}
    run_directory = train(raa, tmp_path / "run", total_timesteps=130, **flags)
    capfd.readouterr()
    run_main(raa, "--run-dir", run_directory, "--total-timesteps", 200)
    assert capfd.readouterr().out.splitlines()[0].endswith("from step 130")
    assert_same_run(run_directory, train(raa, tmp_path / "uninterrupted", **flags))

    files = read_files(run_directory)
    run_main(raa, "--run-dir", run_directory)
    run_main(raa, "--run-dir", run_directory, "--threads", 2, "--force-cudagraphs")
    assert "finished at step 200" in capfd.readouterr().out
    arguments = ["--run-dir", run_directory, "--lam", 0.001, "--seed", 1, "--share-sample"]
    line = assert_exits_with_error(capfd, run_main, raa, *arguments)
    assert all(part in line for part in ("--lam 0.5, not 0.001", "--seed 3, not 1", "--share-sample False, not True"))
    assert "belongs to raa_td3_continuous.py" in assert_exits_with_error(capfd, run_main, td3, *arguments[:2])
    assert read_files(run_directory) == files


@pytest.mark.parametrize("flock_errno", [None, errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_lock_excludes_a_second_process_with_or_without_flock(flock_errno, run_directory, capfd, monkeypatch):
    if flock_errno:
        monkeypatch.setattr(fcntl, "flock", Mock(side_effect=OSError(flock_errno, "flock is not supported")))
    with lock_directory(run_directory):
        line = assert_exits_with_error(capfd, train, raa, run_directory, total_timesteps=201)
        assert Path(line.partition("delete ")[2]).is_file()
    assert read_checkpoint(train(raa, run_directory, total_timesteps=201))["step"] == 201


@pytest.mark.parametrize("flock_errno", [errno.ENOSYS, errno.ENOLCK])
def test_stale_lock_from_another_host_names_the_file_to_delete(flock_errno, run_directory, capfd, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", Mock(side_effect=OSError(flock_errno, "flock is not supported")))
    with monkeypatch.context() as patch:
        patch.setattr("socket.gethostname", lambda: "another-host")
        with lock_directory(run_directory):
            lock_files = {path: path.read_bytes() for path in run_directory.glob(".*lock")}
    for path, content in lock_files.items():
        path.write_bytes(content)
    line = assert_exits_with_error(capfd, train, raa, run_directory, total_timesteps=201)
    Path(line.partition("delete ")[2]).unlink()
    assert read_checkpoint(train(raa, run_directory, total_timesteps=201))["step"] == 201


def test_checkpoint_holds_no_unused_capacity(tmp_path):
    toy_envs.STEP_HOOKS.append(lambda env: 1 / (env.step_count[0] - 20))
    with pytest.raises(ZeroDivisionError):
        train(raa, tmp_path, env_id="Hooked-v0", total_timesteps=10**7, buffer_size=10**7, checkpoint_minutes=0)
    assert read_checkpoint(tmp_path)["step"] == 14 and (tmp_path / "checkpoint.pt").stat().st_size < 6e6


def test_episode_that_never_ends_is_checkpointed(tmp_path):
    toy_envs.register("EndlessThenRaises", None, reward=lambda action, step_count: 1 / (50_002 - step_count))
    steps = {"total_timesteps": 60_000, "learning_starts": 60_000}
    with pytest.raises(ZeroDivisionError):
        train(td3, tmp_path, env_id="EndlessThenRaises-v0", checkpoint_minutes=0, **steps)
    assert read_checkpoint(tmp_path)["step"] == 50_000


@pytest.mark.parametrize("error", [MemoryError("out of memory"), RuntimeError("DefaultCPUAllocator: out of memory")])
def test_memory_error_is_not_reported_as_damage(error, run_directory, capfd, monkeypatch):
    monkeypatch.setattr(torch, "load", Mock(side_effect=error))
    line = assert_exits_with_error(capfd, train, raa, run_directory, total_timesteps=300)
    assert "out of memory" in line and "damaged" not in line


def flip_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("script", "flags", "corrupt_file", "reason"),
    [
        (raa, {"lam": 0.5}, None, "--lam 0.001, not 0.5"),
        (raa, {"seed": 2}, None, "--seed 1, not 2"),
        (raa, {"env_kwargs": '{"g": 1}'}, None, '--env-kwargs {}, not {"g": 1}'),
        (raa, {"total_timesteps": 150}, None, "at least 200"),
        (td3, {}, None, "belongs to raa_td3_continuous.py"),
        (raa, {}, flip_bit, "damaged"),
        (raa, {}, lambda path: path.write_bytes(path.read_bytes()[:9999]), "damaged"),
        (raa, {}, lambda path: torch.save({"format": FORMAT + 1}, path), "newer version"),
        (raa, {}, lambda path: path.unlink(), "no checkpoint.pt"),
        (raa, {}, lambda path: [file.unlink() for file in path.parent.glob("*.pt")], "no checkpoint.pt"),
        (raa, {}, lambda path: path.with_name("config.json").write_text("{"), "config.json is damaged"),
        (raa, {}, lambda path: path.with_name("config.json").write_text("{}"), "other files"),
        (raa, {}, lambda path: path.with_name("config.json").unlink(), "other files"),
    ],
)
def test_directory_that_cannot_be_resumed_is_not_changed(script, flags, corrupt_file, reason, run_directory, capfd):
    if corrupt_file:
        corrupt_file(run_directory / "checkpoint.pt")
    files = read_files(run_directory)
    assert reason in assert_exits_with_error(capfd, train, script, run_directory, **{"total_timesteps": 300} | flags)
    assert read_files(run_directory) == files


@pytest.mark.parametrize("corrupt_file", [Path.unlink, flip_bit, lambda path: path.write_bytes(b"")])
def test_model_of_a_finished_run_is_repaired_from_its_checkpoint(corrupt_file, run_directory, finished_run):
    corrupt_file(run_directory / "model.pt")
    assert_same_run(train(raa, run_directory), finished_run)


def test_full_disk_leaves_the_last_checkpoint_intact(run_directory):
    files = read_files(run_directory)
    limit = len(files["checkpoint.pt"]) // 2
    command = make_command(raa, run_directory, total_timesteps=210)
    result = run_process(command, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)))
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "File too large" in result.stderr.splitlines()[-1]
    assert read_files(run_directory).keys() == files.keys()
    assert read_files(run_directory)["checkpoint.pt"] == files["checkpoint.pt"]


@parametrize_scripts(TD3)
@pytest.mark.parametrize(
    ("env_id", "cause"),
    [
        ("NanReward-v0", "after step 122: the environment's reward"),
        ("NanObservation-v0", "after step 122: the environment's observation"),
        ("HugeReward-v0", "losses/qf_loss is NaN or infinite"),
    ],
)
def test_nan_stops_the_run_and_keeps_the_last_checkpoint(script, env_id, cause, tmp_path, capfd):
    files = read_files(train(script, tmp_path, env_id=env_id, total_timesteps=100))
    assert cause in assert_exits_with_error(
        capfd, train, script, tmp_path, env_id=env_id, total_timesteps=400, status=1
    )
    assert all(read_files(tmp_path)[name] == files[name] for name in ("checkpoint.pt", "model.pt"))


@parametrize_scripts(ALL)
def test_diverged_weights_are_never_saved(script, tmp_path, capfd):
    line = assert_exits_with_error(capfd, train, script, tmp_path, learning_rate=1e30, total_timesteps=120, status=1)
    assert line.startswith("Stopped after step 1") and ("policy's action" in line or "losses/" in line)
    assert read_checkpoint(tmp_path)["step"] == 0 and not (tmp_path / "model.pt").exists()
