"""play.py scores and records a stored model. scripts/test_evaluation.py checks that it uses the trained task."""

import shutil
import sys
from pathlib import Path

import imageio.v3 as imageio
import pytest
import toy_envs
from helpers import ROOT, read_metric, run_process, train
from play import play
from script_copies import extend_agent, make_copy, make_released_copy

import raa_dqn_atari
import td3_continuous as td3

EVALUATED_RUN = {"eval_frequency": 200, "learning_starts": 180}


def replay_last_evaluation(run_directory, capsys, **options):
    """The score that play.py prints for the seed of the evaluation at step 200, and its stderr."""
    capsys.readouterr()
    play(run_directory, episodes=1, seed=1 + 200, **options)
    stdout, stderr = capsys.readouterr()
    return float(stdout.split()[2]), stderr


def read_last_evaluation(run_directory):
    return pytest.approx(read_metric(run_directory, "eval/episodic_return")[200], abs=0.051)


@pytest.mark.parametrize("make_script", [make_copy, make_released_copy])
def test_play_repeats_the_last_evaluation(make_script, tmp_path, capsys):
    run_directory = train(make_script(td3), tmp_path / "run", **EVALUATED_RUN)
    assert replay_last_evaluation(run_directory, capsys) == (read_last_evaluation(run_directory), "")


@pytest.mark.parametrize("make_script", [make_copy, make_released_copy])
def test_play_normalizes_observations_as_evaluation_does(make_script, tmp_path, capsys, monkeypatch):
    actions = []
    step = toy_envs.Toy.step
    monkeypatch.setattr(toy_envs.Toy, "step", lambda env, action: actions.append(action) or step(env, action))
    replay_last_evaluation(
        train(make_script(td3), tmp_path / "run", env_id="NormalizedObs-v0", **EVALUATED_RUN), capsys
    )
    assert len(actions) == 214 and actions[200:207] == actions[207:]


def test_play_restores_state_that_acting_uses_outside_the_policy(tmp_path, capsys):
    init = "self.offset = np.zeros(3, np.float32)"
    act = "class Agent(Agent):\n    def act(self, obs):\n        return super().act(obs + self.offset)"
    mine = extend_agent(td3, definitions=act, init=init, update="self.offset += [1, -1, 1]")
    run_directory = train(mine, tmp_path / "run", **EVALUATED_RUN)
    assert replay_last_evaluation(run_directory, capsys) == (read_last_evaluation(run_directory), "")
    (run_directory / "checkpoint.pt").write_bytes(b"")
    score, stderr = replay_last_evaluation(run_directory, capsys)
    assert score != read_last_evaluation(run_directory) and "Using model.pt alone" in stderr


def test_play_needs_no_checkpoint(tmp_path, capsys):
    (train(td3, tmp_path, **EVALUATED_RUN) / "checkpoint.pt").unlink()
    assert replay_last_evaluation(tmp_path, capsys) == (read_last_evaluation(tmp_path), "")


def test_play_builds_a_schedule_over_total_timesteps(tmp_path, capsys):
    init = "self.schedule = torch.optim.lr_scheduler.OneCycleLR(self.actor_optimizer, 1e-3, args.total_timesteps)"
    mine = extend_agent(td3, init=init, update="if step > 182: self.schedule.step()")
    run_directory = train(mine, tmp_path / "run", **EVALUATED_RUN)
    assert replay_last_evaluation(run_directory, capsys) == (read_last_evaluation(run_directory), "")


def test_play_finds_a_copy_and_warns_when_it_has_changed(tmp_path, capsys):
    run_directory = train(make_copy(td3, renames={"nn.ReLU": "nn.ELU"}), tmp_path / "run", eval_frequency=200)
    expected = read_last_evaluation(run_directory)
    assert replay_last_evaluation(run_directory, capsys) == (expected, "")
    shutil.move("mine.py", "moved.py")
    with pytest.raises(SystemExit, match=r"mine\.py, was not found"):
        play(run_directory)
    assert replay_last_evaluation(run_directory, capsys, script=Path("moved.py")) == (expected, "")
    make_copy(td3)
    score, stderr = replay_last_evaluation(run_directory, capsys)
    assert score != expected and "mine.py has changed" in stderr
    make_copy(td3, renames={"400": "64"})
    with pytest.raises(SystemExit, match="not the one that was trained"):
        play(run_directory)


def test_gif_is_refused_for_an_environment_that_cannot_render(tmp_path):
    with pytest.raises(SystemExit, match=r"^--gif: Counter-v0 cannot render images$"):
        play(train(td3, tmp_path, env_id="Counter-v0", total_timesteps=1), gif=Path("a.gif"))


def test_gif_records_a_game(tmp_path):
    run_directory = train(raa_dqn_atari, tmp_path / "run", total_timesteps=104)
    options = ["--episodes", 1, "--gif", "a.gif", "--gif-steps", 9]
    result = run_process([sys.executable, ROOT / "examples/play.py", run_directory, *options])
    assert result.returncode == 0, result.stderr
    frames = imageio.imread(tmp_path / "a.gif")
    assert frames.shape[1:] == (210, 160, 3) and 1 < len(frames) <= 9


def test_directory_without_a_run_or_a_model_is_refused(tmp_path):
    with pytest.raises(SystemExit, match="holds no run"):
        play(tmp_path)
    (train(td3, tmp_path, total_timesteps=1) / "model.pt").unlink()
    with pytest.raises(SystemExit, match="holds no readable model"):
        play(tmp_path)
