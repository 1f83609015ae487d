"""One task of a Slurm array: executes its job, and requeues itself if the job was stopped by a time limit."""

import os
import pickle
import signal
import time
from pathlib import Path

from .job import Job
from .slurm_commands import query_task_states, run_slurm_command

ATTEMPT_COUNT = 5
RETRY_SECONDS = 3


def execute_job(job: Job) -> int:
    """Returns the script's exit status. Slurm sends SIGTERM to the script too, but SIGUSR2 only to this process."""
    received: list[int] = []
    for number in (signal.SIGTERM, signal.SIGUSR2):
        signal.signal(number, lambda number, _: received.append(number))
    process = job.start_process(new_process_group=False)
    if process is None:
        return 1
    was_signalled_early = bool(received)  # before the script existed
    while process.poll() is None and not received:
        time.sleep(0.2)
    if was_signalled_early or signal.SIGTERM not in received:
        process.terminate()
    return process.wait()


def requeue_task(task_id: str) -> None:
    for _ in range(ATTEMPT_COUNT):
        if (states := query_task_states()) is not None:
            if states.get(task_id) != "RUNNING":  # it was cancelled, or Slurm has already requeued it
                return
            if run_slurm_command("scontrol", "requeue", task_id).returncode == 0:
                return
        time.sleep(RETRY_SECONDS)


def run_task(job_list_path: str) -> int:
    jobs, drop_checkpoints = pickle.loads(Path(job_list_path).read_bytes())
    index = os.environ["SLURM_ARRAY_TASK_ID"]
    job = jobs[int(index)]
    exit_status = execute_job(job)
    if exit_status == 0:
        from .state import finalize_job  # imports torch, whose memory would otherwise count against the job's limit

        finalize_job(job, drop_checkpoints)
    elif exit_status in (128 + signal.SIGTERM, -signal.SIGTERM):
        requeue_task(f"{os.environ['SLURM_ARRAY_JOB_ID']}_{index}")
    return exit_status
