"""--track, with wandb offline."""

import json
import sys

import pytest
from helpers import SUBPROCESS_ENV, make_command, read_config, read_rows, run_process

import raa_td3_continuous as raa


@pytest.fixture
def env(tmp_path):
    return SUBPROCESS_ENV | dict(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_DIR=tmp_path, HOME=tmp_path)


def test_project_and_id_from_the_environment_are_kept_on_resume(env, tmp_path):
    command = make_command(raa, "run", track=True, total_timesteps=1)
    assert run_process(command, env=env | {"WANDB_PROJECT": "my-project", "WANDB_RUN_ID": "agent1"}).returncode == 0
    assert run_process([*command, "--total-timesteps", 2], env=env).returncode == 0
    logs = list(tmp_path.glob("wandb/offline-run-*/run-*.wandb"))
    assert [(path.name, b"my-project" in path.read_bytes()) for path in logs] == [("run-agent1.wandb", True)] * 2


def test_wandb_gets_the_same_metrics_and_keeps_its_id_on_resume(env, tmp_path):
    run_directory = tmp_path / "run"
    logged = {}
    for steps in (200, 300):
        result = run_process(make_command(raa, run_directory, track=True, total_timesteps=steps), env=env)
        assert result.returncode == 0, result.stderr
    wandb_directories = sorted(tmp_path.glob("wandb/offline-run-*"))
    assert [wandb_directory.name.split("-")[-1] for wandb_directory in wandb_directories] == [
        read_config(run_directory)["id"]
    ] * 2
    for wandb_directory in wandb_directories:
        history = run_process(
            [sys.executable, "-m", "wandb", "leet", "history", wandb_directory, "--keys", "*"], env=env
        )
        history = json.loads(history.stdout)
        assert history["axes"]["losses/qf_loss"] == "global_step"
        for row in history["rows"]:
            logged |= {(row["global_step"], name): row[name] for name in row if "/" in name and name != "charts/SPS"}
    assert logged == pytest.approx({(step, name): value for step, name, value in read_rows(run_directory)})
