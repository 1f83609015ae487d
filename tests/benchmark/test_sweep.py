import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import sweep
from launcher.state import read_last_logged_step
from study_helpers import (
    RAA_TD3,
    SMALL_RUN_FLAGS,
    TD3,
    assert_same_training,
    copy_td3_script,
    extract_stored_sweep,
    load_checkpoint,
    make_stub_args,
    read_config,
    read_files,
    run_plot,
    select_columns,
    start_sweep,
    update_flags,
    wait_until,
)

STUB_ARGUMENTS = ("--scripts", "stub", "--env-ids", "Env-v0", "--flags", "wait", "--workers", "2")
# 400 MB of state that training changes.
LARGE_STATE_CODE = """
class Agent(Agent):
    def __init__(self, *args):
        super().__init__(*args)
        self.large_state = torch.zeros(100_000_000)

    def update(self, step):
        if step == self.args.learning_starts + 1:
            self.large_state += 1
        super().update(step)
"""


def edit_stub_script():
    Path("stub.py").write_text(Path("stub.py").read_text() + "# edited\n")


def test_dry_run_lists_commands_and_disk_use_and_writes_nothing(tmp_path, capsys):
    sweep.run_sweep(sweep.Args("figure4", seeds=3, first_seed=2, total_timesteps="1e4", dry_run=True))
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 10 and all("--total-timesteps 1e4" in line for line in lines)
    sweep.run_sweep(sweep.Args("figure1", dry_run=True))
    assert "Checkpoints take 300 GB" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variants": ("seed=7",)}, "use --first-seed"),
        ({"variants": ("lamb=1",), "flags": "no-m"}, "No script takes --lamb, --no-m"),
        ({"variants": ("m=1,m=2",)}, "twice"),
        ({"variants": ("cuda=maybe",)}, "is a switch"),
        ({"variants": ("exp-name=a/b", "exp-name=a:b")}, "share the directory"),
        ({"variants": ("total-timesteps=1", "total-timesteps=2"), "total_timesteps": "3"}, "would override"),
        ({"flags": "env-kwargs={g: 1, x: 2}"}, "JSON object"),
        ({"flags": "env-kwargs=[1]"}, "JSON object"),
        ({"total_timesteps": "many"}, "must be a number"),
        ({"total_timesteps": "0"}, "at least 1"),
        ({"workers": 0}, "--workers"),
        ({"seeds": 0}, "No jobs"),
        ({"seeds": 1_000_000_000}, "the limit is 100,000"),
        ({"minutes": 1}, "--minutes"),
        ({"scripts": ("nothing",)}, "no nothing.py"),
        ({"preset": "figure4", "scripts": ()}, "has no Pendulum-v1"),
    ],
)
def test_invalid_sweep_exits_with_one_line_and_writes_nothing(options, message, tmp_path):
    with pytest.raises(SystemExit, match=message) as error:
        sweep.run_sweep(sweep.Args(**{"scripts": (TD3, RAA_TD3), "env_ids": ("Pendulum-v1",)} | options))
    assert "\n" not in str(error.value) and not list(tmp_path.iterdir())


def test_unwritable_output_directory_exits_with_one_line(monkeypatch):
    with pytest.raises(SystemExit, match=r"^--out stub.py/runs is not writable: Not a directory$"):
        sweep.run_sweep(make_stub_args(out=Path("stub.py/runs")))

    def refuse_to_create(**options):  # permission bits do not restrict root
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(sweep.tempfile, "TemporaryFile", refuse_to_create)
    with pytest.raises(SystemExit, match=r"^--out runs/sweep is not writable: Read-only file system$"):
        sweep.run_sweep(make_stub_args())


def test_failed_job_is_named_and_finished_job_is_skipped_without_git(monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    args = make_stub_args(variants=("fail", ""))
    failing_job, passing_job = sweep.build_jobs(args)
    with pytest.raises(SystemExit, match=f"^Failed: see {failing_job.log_path}$"):
        sweep.run_sweep(args)
    before = read_files(passing_job.run_directory)
    sweep.run_sweep(make_stub_args())
    assert read_files(passing_job.run_directory) == before
    assert "1 jobs, 1 already finished" in capsys.readouterr().err


@pytest.mark.parametrize("options", [{}, {"first_seed": 2, "seeds": 2}, {"dry_run": True}])
def test_edited_script_is_refused_unless_allowed(options):
    sweep.run_sweep(make_stub_args())
    before = read_files(Path("runs"))
    edit_stub_script()
    with pytest.raises(SystemExit, match=r"^stub.py has changed.*another --out.*--allow-edited-script"):
        sweep.run_sweep(make_stub_args(**options))
    assert read_files(Path("runs")) == before
    sweep.run_sweep(make_stub_args(seeds=2, allow_edited_script=True))
    assert before.items() < read_files(Path("runs")).items()


def test_script_may_be_edited_after_a_run_that_stored_no_step():
    with pytest.raises(SystemExit, match="Failed"):
        sweep.run_sweep(make_stub_args(flags="fail"))
    edit_stub_script()
    sweep.run_sweep(make_stub_args())
    assert len(list(Path().glob("runs/sweep/*/metrics.csv"))) == 1


def test_job_does_not_start_if_its_script_was_edited_during_the_sweep():
    args = make_stub_args()
    (job,) = sweep.build_jobs(args)
    edit_stub_script()
    with pytest.raises(SystemExit, match="Failed"):
        sweep.execute_jobs([job], args)
    assert "was edited after the sweep began" in job.log_path.read_text()


def test_directory_that_holds_a_run_with_other_flags_is_refused():
    args = make_stub_args(flags="log-interval=50")
    sweep.run_sweep(args)
    update_flags(sweep.build_jobs(args)[0].run_directory, log_interval=20)
    with pytest.raises(SystemExit, match="holds a run with --log-interval 20, not 50"):
        sweep.run_sweep(args)


@pytest.mark.parametrize(("first_flags", "second_flags"), [("", "no-cudagraphs"), ("threads=2", "env-kwargs={}")])
def test_execution_flags_continue_the_same_runs(first_flags, second_flags):
    sweep.run_sweep(make_stub_args(flags=first_flags))
    sweep.run_sweep(make_stub_args(flags=second_flags, total_timesteps="300"))
    (run_directory,) = Path("runs/sweep").iterdir()
    assert read_last_logged_step(run_directory) == 300


@pytest.mark.parametrize("format_name", ["format1", "format2"])
@pytest.mark.parametrize("execution_flags", ["no-cuda", "threads=2"])
def test_sweep_directory_of_an_earlier_release_is_recognized(format_name, execution_flags, capsys):
    runs, _ = extract_stored_sweep(format_name)
    before = read_files(runs)
    args = sweep.Args(None, (TD3,), ("Pendulum-v1",), flags=f"{SMALL_RUN_FLAGS},{execution_flags}", out=runs)
    args.total_timesteps = "200"
    args.allow_edited_script = True
    sweep.run_sweep(args)
    assert "1 already finished" in capsys.readouterr().err and read_files(runs) == before


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_stop_is_forwarded_once_and_awaited_although_the_output_pipe_is_closed(stop_signal, monkeypatch):
    monkeypatch.setenv("PYTHONUNBUFFERED", "1" if stop_signal == signal.SIGINT else "")
    make_stub_args()
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "process_group": 0}
    with start_sweep(*STUB_ARGUMENTS, "--seeds", "3", **options) as process:
        wait_until(lambda: len(list(Path().glob("runs/sweep/*/config.json"))) == 2)
        process.stdout.close()
        os.killpg(process.pid, stop_signal)
        wait_until(lambda: list(Path().glob("runs/sweep/*/signals.json")))
        os.killpg(process.pid, stop_signal)  # while the second job is still saving
    assert process.returncode == 1
    received = [json.loads((path / "signals.json").read_text()) for path in Path("runs/sweep").iterdir()]
    assert received == [[signal.SIGTERM], [signal.SIGTERM]]


def test_every_job_saves_a_large_checkpoint_after_ctrl_c_has_closed_the_pipe():
    copy_td3_script(LARGE_STATE_CODE)
    args = sweep.Args(None, ("mine",), ("Pendulum-v1",), flags="learning-starts=100,batch-size=8", seeds=2)
    run_directories = [job.run_directory for job in sweep.build_jobs(args)]
    arguments = ["--scripts", "mine", "--env-ids", "Pendulum-v1", "--flags", args.flags, "--seeds", "2"]
    with start_sweep(*arguments, "--workers", "2", stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        try:
            wait_until(lambda: min(map(read_last_logged_step, run_directories)) >= 200)
        finally:
            process.stdout.close()
            process.send_signal(signal.SIGINT)
    for run_directory in run_directories:
        assert load_checkpoint(run_directory)["step"] >= 200
        assert (run_directory / "checkpoint.pt").stat().st_size > 400e6


def test_copy_is_swept_extended_stopped_continued_and_plotted(capsys):
    copy_td3_script("# a copy")
    flags = SMALL_RUN_FLAGS.replace("eval-frequency=100", 'eval-frequency=200,env-kwargs={"g": 1, "render_mode": null}')
    args = sweep.Args(None, ("mine",), ("Pendulum-v1",), flags=flags, total_timesteps="200")
    (job,) = sweep.build_jobs(args)
    sweep.run_sweep(args)

    arguments = ["--scripts", "mine", "--env-ids", "Pendulum-v1", "--flags", f"{flags},no-cudagraphs"]
    with start_sweep(*arguments, "--total-timesteps", "100000") as process:
        try:
            wait_until(lambda: read_last_logged_step(job.run_directory) >= 300)
        finally:
            process.terminate()
        stderr = process.communicate()[1]
    assert "Stopped" in stderr and "Failed" not in stderr and "/100k" in stderr

    args.drop_checkpoints = True
    sweep.run_sweep(args)
    assert "is a run of 100,000 steps" in capsys.readouterr().err
    stopped_step = load_checkpoint(job.run_directory)["step"]
    assert stopped_step >= 300

    args.total_timesteps = str((stopped_step // 200 + 1) * 200)
    sweep.run_sweep(args)
    assert not (job.run_directory / "checkpoint.pt").exists()
    assert [start["step"] for start in read_config(job.run_directory)["starts"]] == [0, 200, stopped_step]
    sweep.run_sweep(args)
    assert "1 already finished" in capsys.readouterr().err

    (job,) = sweep.build_jobs(args)
    subprocess.run([sys.executable, "mine.py", *job.format_cli_arguments(), "--run-dir", "uninterrupted"], check=True)
    assert_same_training(job.run_directory, Path("uninterrupted"))
    rows, _ = run_plot(capsys, args.out)
    assert select_columns(rows, "Task", "Variant", "Seeds") == [("Pendulum-v1 (g=1, render_mode=null)", "mine", "1")]
