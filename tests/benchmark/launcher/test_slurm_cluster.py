"""The sweep on a real one-node Slurm, on loopback. As root, with Debian's slurm-wlm installed: pytest -m slurm"""

import os
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from launcher.state import read_last_logged_step
from study_helpers import (
    TD3,
    assert_same_training,
    load_checkpoint,
    make_stub_args,
    read_config,
    start_sweep,
    wait_until,
)

import td3_continuous

pytestmark = pytest.mark.slurm

FLAGS = dict(learning_starts=100, eval_frequency=0, batch_size=8, total_timesteps=12_000)
SLURM_ARGUMENTS = ("--slurm", "--memory-gb", "2", "--minutes", "5")
RUN_DIRECTORY_PATTERN = "runs/sweep/*eval-frequency=0,learning-starts=100__1"
CONFIG = """
ClusterName=raa
SlurmctldHost={host}(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmctldPort=16817
SlurmdPort=16818
SlurmUser=root
MaxArraySize=2
AuthInfo=socket={directory}/munge,cred_expire=5
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=20000
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=main Nodes=ALL Default=YES
PartitionName=hidden Nodes=ALL Hidden=YES
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


def run_command(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


@pytest.fixture(autouse=True)
def slurm_cluster(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("slurm")
    (directory / "slurm.conf").write_text(CONFIG.format(host=socket.gethostname().split(".")[0], directory=directory))
    (directory / "key").write_bytes(os.urandom(64))
    monkeypatch.setenv("SLURM_CONF", str(directory / "slurm.conf"))
    munged = f"munged -F -f --socket={directory}/munge --key-file={directory}/key --pid-file={directory}/pid"
    with ExitStack() as stack:
        for daemon in (f"{munged} --seed-file=seed", "slurmctld -D", "slurmd -D"):
            stack.callback(stack.enter_context(subprocess.Popen(daemon.split())).terminate)
            wait_until((directory / "munge").exists)
        wait_until(lambda: subprocess.run(["sinfo", "-ho", "%t"], capture_output=True).stdout.strip() == b"idle")
        yield
        run_command("scancel", "--me")


def start_td3_sweep(*arguments):
    flags = ",".join(f"{name}={value}" for name, value in FLAGS.items())
    return start_sweep("--scripts", TD3, "--env-ids", "Pendulum-v1", "--flags", flags, *SLURM_ARGUMENTS, *arguments)


def wait_for_training(start_count):
    """Waits until the run has trained 200 steps in its start_count-th start, and returns its directory."""
    wait_until(lambda: list(Path().glob(f"{RUN_DIRECTORY_PATTERN}/metrics.csv")))
    (run_directory,) = Path().glob(RUN_DIRECTORY_PATTERN)
    wait_until(lambda: len(read_config(run_directory)["starts"]) == start_count, timeout=200)
    start_step = read_config(run_directory)["starts"][-1]["step"]
    wait_until(lambda: read_last_logged_step(run_directory) >= start_step + 200)
    return run_directory


def test_job_saves_and_resumes_after_a_time_limit_and_after_preemption():
    with start_td3_sweep("--variants", "", "gamma=2") as process:
        run_directory = wait_for_training(1)
        task_id = run_command("squeue", "-ho", "%F_0").split()[0]
        run_command("scancel", "--batch", "--signal=USR2", task_id)  # the time limit's warning
        wait_for_training(2)
        run_command("sbatch", "-p", "urgent", "--exclusive", "--wrap", "true")
        wait_for_training(3)
        run_command("scancel", "--full", "--signal=TERM", task_id)  # the signal of a preemption's grace period
        stderr = process.communicate(timeout=500)[1]
    assert process.returncode == 1 and stderr.count("Failed") == 1 and "gamma=2" in stderr.splitlines()[-1]
    start_steps = [start["step"] for start in read_config(run_directory)["starts"]]
    assert len(start_steps) == 4 and start_steps == sorted(set(start_steps))
    args = td3_continuous.Args(env_id="Pendulum-v1", run_dir="uninterrupted", **FLAGS)
    assert_same_training(run_directory, td3_continuous.train(args))


def test_stopping_the_sweep_cancels_its_jobs_which_save():
    with start_td3_sweep() as process:
        run_directory = wait_for_training(1)
        process.terminate()
        stderr = process.communicate(timeout=120)[1]
    assert "Stopped" in stderr and "Failed" not in stderr
    assert 0 < load_checkpoint(run_directory)["step"] < FLAGS["total_timesteps"]
    assert not run_command("squeue", "-h")


def test_more_jobs_than_the_array_limit_finish_in_a_hidden_partition_with_squeue_states_set():
    make_stub_args()
    arguments = ["--scripts", "stub", "--env-ids", "Env-v0", "--seeds", "3", "--workers", "2", "--partition", "hidden"]
    with start_sweep(*arguments, *SLURM_ARGUMENTS, env=os.environ | {"SQUEUE_STATES": "SUSPENDED"}) as process:
        stderr = process.communicate(timeout=200)[1]
    assert process.returncode == 0, stderr
    assert len(list(Path().glob("runs/sweep/*/metrics.csv"))) == 3
