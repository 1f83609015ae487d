import json
from pathlib import Path

import pytest
import sweep
from launcher.presets import PRESETS
from launcher.resources import estimate_memory_bytes
from launcher.scripts import find_script, get_default_flags
from study_helpers import RAA_TD3, REPOSITORY_ROOT, STUB_SCRIPT, TD3, make_stub_args

JOB_COUNTS = [96, 80, 112, 35, 42, 112, 80, 96, 60, 200, 100, 9, 18]


def list_commands(scripts, variants, flags=""):
    """Without --env-id and --seed."""
    jobs = sweep.build_jobs(sweep.Args(None, scripts, ("Pendulum-v1",), variants, flags))
    return [" ".join([job.script.stem, *job.format_cli_arguments()[4:]]) for job in jobs]


@pytest.mark.parametrize(("preset", "job_count"), list(zip(PRESETS, JOB_COUNTS, strict=True)))
def test_preset_has_its_documented_job_count(preset, job_count):
    assert len(sweep.build_jobs(sweep.Args(preset))) == job_count


def test_breakout_runs_twice_as_long_as_the_other_games():
    jobs = sweep.build_jobs(sweep.Args("figure1", ("dqn_atari",), seeds=1))
    assert [job.total_steps for job in jobs] == [7_500_000, 3_750_000, 3_750_000, 3_750_000]


def test_atari_job_is_estimated_at_8_gb():
    assert estimate_memory_bytes(sweep.build_jobs(sweep.Args("figure2"))[0]) == pytest.approx(8e9, rel=0.02)


def test_baseline_runs_once_and_common_flags_reach_every_script():
    assert list_commands((TD3, RAA_TD3), ("lam=0.001", "lam=0.1,no-share-sample"), "batch_size=8,cuda=False") == [
        "td3_continuous --batch-size 8 --no-cuda --total-timesteps 1000000",
        "raa_td3_continuous --batch-size 8 --no-cuda --lam 0.001 --total-timesteps 1000000",
        "raa_td3_continuous --batch-size 8 --no-cuda --lam 0.1 --no-share-sample --total-timesteps 1000000",
    ]


@pytest.mark.parametrize("flag", ["total-timesteps", "threads"])
def test_variants_that_differ_only_in_a_resumable_flag_are_two_jobs(flag):
    first, second = list_commands((TD3,), (f"{flag}=1", f"{flag}=2"))
    assert f"--{flag} 1" in first and f"--{flag} 2" in second


def test_jobs_with_many_flags_have_separate_valid_directories():
    defaults = get_default_flags(find_script(TD3))
    names = [name for name, value in defaults.items() if type(value) in (int, float) and name != "seed"]
    flags = ",".join(f"{name}=1.23456789" for name in names)
    jobs = sweep.build_jobs(sweep.Args(None, (TD3,), ("Env-v0",), ("wandb-entity=a", "wandb-entity=b"), flags, seeds=2))
    for job in jobs:
        job.run_directory.mkdir(parents=True)
    assert len(jobs) == 4


def test_env_kwargs_keep_their_commas_and_select_the_directory():
    variants = (
        'env-kwargs={"g": 1, "x": [1, 2], "s": "},"},log-interval=5',
        'env-kwargs={"g": -1}',
        'env-kwargs={"g": 1}',
    )
    jobs = sweep.build_jobs(make_stub_args(variants=(*variants, 'env_kwargs={"g":1}', "env-kwargs={}", "")))
    expected = [{"g": 1, "x": [1, 2], "s": "},"}, {"g": -1}, {"g": 1}, {}]
    assert [json.loads(job.fields.get("env_kwargs", "{}")) for job in jobs] == expected
    assert jobs[0].fields["log_interval"] == "5"


def test_script_without_env_kwargs_is_not_swept_on_the_default_task():
    Path("old.py").write_text(STUB_SCRIPT.replace("env_kwargs", "unrelated"))
    with pytest.raises(SystemExit, match=r"old\.py has no --env-kwargs"):
        sweep.build_jobs(make_stub_args(scripts=("stub", "old"), flags='env-kwargs={"g": 1}'))


def test_working_directory_is_searched_before_the_repository(tmp_path):
    assert find_script(TD3) == REPOSITORY_ROOT / f"{TD3}.py"
    (tmp_path / f"{TD3}.py").touch()
    assert find_script(TD3) == tmp_path / f"{TD3}.py"
