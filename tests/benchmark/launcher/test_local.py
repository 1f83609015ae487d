import signal
from contextlib import closing
from types import SimpleNamespace

import pytest
import sweep
from launcher import local
from launcher.progress import Progress
from launcher.signals import capture_stop_signals
from study_helpers import make_stub_args, read_config


@pytest.mark.parametrize(
    ("core_count", "available_bytes", "options", "expected_workers"),
    [
        (3, 99e9, {}, 3),
        (9, 1.5e9, {}, 2),
        (9, 1, {}, 1),
        (4, 99e9, {"flags": "threads=2"}, 2),
        (1, 1, {"workers": 4}, 4),
    ],
)
def test_jobs_fill_cores_and_memory_and_share_gpus(core_count, available_bytes, options, expected_workers, monkeypatch):
    monkeypatch.setattr(local.joblib, "cpu_count", lambda: core_count)
    monkeypatch.setattr(local.psutil, "virtual_memory", lambda: SimpleNamespace(available=available_bytes))
    monkeypatch.setattr(local.torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    worker_counts = []
    monkeypatch.setattr(Progress, "update_bar", lambda _, jobs: worker_counts.append(len(jobs)))
    args = make_stub_args(seeds=4, **options)
    sweep.run_sweep(args)
    assert max(worker_counts) == expected_workers
    gpu_ids = [read_config(job.run_directory)["gpu"] for job in sweep.build_jobs(args)]
    assert gpu_ids[:expected_workers] == ["3", "5", "3", "5"][:expected_workers]


def test_progress_does_not_decrease_while_a_killed_job_repeats_steps():
    (job,) = sweep.build_jobs(make_stub_args(total_timesteps="2000"))
    job.run_directory.mkdir(parents=True)
    metrics_path = job.run_directory / "metrics.csv"
    metrics_path.write_text("global_step,metric,value\n900,charts/SPS,1\n")
    with closing(Progress([job])) as progress:
        for logged_step, expected in [(500, 900), (1000, 1000)]:
            metrics_path.write_text(f"global_step,metric,value\n{logged_step},charts/SPS,1\n")
            progress.update_bar([job])
            assert progress.bar.n == expected


def test_sighup_stays_ignored_under_nohup():
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with capture_stop_signals() as stop:
            signal.raise_signal(signal.SIGHUP)
    finally:
        signal.signal(signal.SIGHUP, previous_handler)
    assert not stop.is_set
