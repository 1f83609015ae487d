"""Submission and polling, with Slurm's commands mocked. test_slurm_cluster.py uses a real Slurm."""

import pickle
import re
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from subprocess import CompletedProcess
from types import SimpleNamespace

import pytest
import sweep
from launcher import slurm, slurm_commands, slurm_task
from launcher.progress import Progress
from launcher.signals import StopRequest
from study_helpers import make_stub_args


class MockSlurm:
    """Array 1 has one task, in a hidden partition, which stays in the queue until end_time."""

    def __init__(self):
        self.time = 0
        self.end_time = 600
        self.state = "PENDING"
        self.failing_calls = set()  # such as ("squeue", 1) for the first squeue
        self.calls = []

    def sleep(self, seconds):
        self.time += seconds

    def get_calls(self, program):
        return [call for call in self.calls if call.command[0] == program]

    def run(self, command, env, **options):
        self.calls.append(SimpleNamespace(command=command, time=self.time))
        call_count = len(self.get_calls(command[0]))
        if (command[0], call_count) in self.failing_calls:
            return CompletedProcess(command, 1, "", f"{command[0]}: error:\nrefused")
        is_listed = self.time < self.end_time and "--all" in command and "SQUEUE_STATES" not in env
        outputs = {
            "sbatch": f"{call_count};cluster\n",
            "scontrol": "MaxArraySize            = 1001\n",
            "squeue": f"1_0 {self.state}\n" if is_listed else "",
        }
        return CompletedProcess(command, 0, outputs.get(command[0], ""), "")


@pytest.fixture
def mock_slurm(monkeypatch):
    mock = MockSlurm()
    monkeypatch.setattr(slurm_commands, "subprocess", mock)
    monkeypatch.setattr(slurm.shutil, "which", lambda name: name)
    for module in (slurm, slurm_task):
        monkeypatch.setattr(module, "time", SimpleNamespace(sleep=mock.sleep, monotonic=lambda: mock.time))
    return mock


def wait_for_one_task(stop):
    (job,) = sweep.build_jobs(make_stub_args())
    with closing(Progress([job])) as progress:
        slurm.wait_for_tasks({"1_0": job}, progress, stop)
    return progress


def test_pending_task_is_awaited_despite_squeue_variables_and_failures_with_few_polls(mock_slurm, monkeypatch):
    monkeypatch.setenv("SQUEUE_STATES", "RUNNING")
    mock_slurm.failing_calls = {("squeue", 1), ("squeue", 4)}
    wait_for_one_task(StopRequest())
    poll_times = [call.time for call in mock_slurm.get_calls("squeue")]
    assert poll_times[-1] >= mock_slurm.end_time
    assert [later - earlier for earlier, later in pairwise(poll_times)][:7] == [2, 4, 8, 16, 32, 60, 60]


def test_stop_cancels_the_array_once_and_waits_for_it(mock_slurm):
    stop = StopRequest()
    stop.handle_signal()
    progress = wait_for_one_task(stop)
    assert [call.command for call in mock_slurm.get_calls("scancel")] == [("scancel", "1")]
    assert mock_slurm.time >= mock_slurm.end_time and not progress.failed_jobs


def test_task_is_requeued_although_one_squeue_fails(mock_slurm):
    mock_slurm.state = "RUNNING"
    mock_slurm.failing_calls = {("squeue", 1)}
    slurm_task.requeue_task("1_0")
    assert [call.command for call in mock_slurm.get_calls("scontrol")] == [("scontrol", "requeue", "1_0")]


def test_1500_jobs_are_split_into_arrays_within_the_limit(mock_slurm):
    jobs = sweep.build_jobs(make_stub_args(seeds=1500))
    tasks = slurm.submit_jobs(jobs, 8, False, {}, Path())
    first, second = (call.command for call in mock_slurm.get_calls("sbatch"))
    assert "--array=0-1000%8" in first
    assert {"--array=0-498%8", "--dependency=afterany:1"} <= set(second)
    assert list(tasks.values()) == jobs
    job_list_path = Path(re.search(r"slurm/\w+\.pickle", " ".join(second))[0])
    assert pickle.loads(job_list_path.read_bytes())[0][498] == tasks["2_498"] == jobs[-1]


def test_rejected_array_cancels_those_already_submitted(mock_slurm):
    mock_slurm.failing_calls = {("sbatch", 2)}
    with pytest.raises(SystemExit, match=r"^sbatch: error: refused$"):
        slurm.submit_jobs(sweep.build_jobs(make_stub_args(seeds=1500)), None, False, {}, Path())
    assert mock_slurm.calls[-1].command == ("scancel", "1")
