import os
import tarfile
from pathlib import Path

import pytest
import sweep
import torch
from launcher.state import drop_checkpoint, is_finished, read_run_state
from study_helpers import STORED_DIRECTORY, TD3, load_checkpoint, make_stub_args, write_run


@pytest.mark.parametrize(
    ("checkpoint", "is_complete"),
    [({"step": 1800}, True), ({"step": 1800, "unevaluated": True}, False), ({"step": 1200}, False), (None, False)],
)
def test_checkpoint_decides_whether_a_run_is_complete_and_may_be_dropped(checkpoint, is_complete):
    run_directory = write_run("a", [0, 1, 2])
    (run_directory / "finished").touch()
    if checkpoint:
        torch.save(checkpoint, run_directory / "checkpoint.pt")
    else:
        (run_directory / "checkpoint.pt").write_bytes(b"corrupt")
    drop_checkpoint(run_directory)
    assert read_run_state(run_directory).is_complete == is_complete
    assert (run_directory / "checkpoint.pt").exists() != is_complete


@pytest.mark.parametrize("format_name", ["format1", "format2"])
def test_step_is_read_from_a_checkpoint_of_an_earlier_release(format_name):
    with tarfile.open(STORED_DIRECTORY / f"{format_name}.tar.xz") as archive:
        archive.extractall()
    assert read_run_state(Path(TD3)).step == load_checkpoint(Path(TD3))["step"] > 0


def test_run_without_a_checkpoint_is_complete_only_with_its_last_evaluation():
    assert read_run_state(write_run("a", [0, 1, 2])).is_complete
    assert not read_run_state(write_run("b", [], extra_rows="1800,charts/SPS,1\n")).is_complete


@pytest.mark.parametrize("change", ["delete", "rewrite"])
def test_exit_marker_of_a_script_that_logs_rarely_does_not_outlive_its_metrics(change):
    args = make_stub_args(flags="log-interval=300", total_timesteps="500")
    (job,) = sweep.build_jobs(args)
    sweep.run_sweep(args)
    assert is_finished(job)
    metrics_path = job.run_directory / "metrics.csv"
    if change == "delete":
        metrics_path.unlink()
    else:
        later_time = metrics_path.stat().st_mtime + 60
        os.utime(metrics_path, (later_time, later_time))
    assert not is_finished(job)
