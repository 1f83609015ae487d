"""Executes jobs on this machine."""

import os
import subprocess
import time
from collections import deque
from typing import NamedTuple

import joblib
import psutil
import torch

from .job import Job
from .progress import Progress
from .resources import estimate_memory_bytes
from .signals import StopRequest
from .state import finalize_job

POLL_SECONDS = 0.2


class Worker(NamedTuple):
    job: Job
    process: subprocess.Popen
    gpu_id: str


def list_gpu_ids() -> list[str]:
    gpu_count = torch.cuda.device_count()
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible_devices.split(",")[:gpu_count] if visible_devices else [str(index) for index in range(gpu_count)]


class LocalExecutor:
    """Without max_workers, runs as many jobs at once as the allowed cores and the available memory support."""

    def __init__(self, max_workers: int | None, drop_checkpoints: bool, progress: Progress, stop: StopRequest) -> None:
        self.max_workers = max_workers
        self.drop_checkpoints = drop_checkpoints
        self.progress = progress
        self.stop = stop
        self.core_count = joblib.cpu_count()
        self.available_bytes = psutil.virtual_memory().available
        self.gpu_ids = list_gpu_ids() or [""]
        self.workers: list[Worker] = []

    def run_jobs(self, jobs: list[Job]) -> None:
        if not self.max_workers:
            for job in jobs:  # an invalid environment exits here, before any job has started
                estimate_memory_bytes(job)
        queue = deque(jobs)
        try:
            while (queue or self.workers) and not self.stop.is_set:
                while queue and self.has_capacity(queue[0]) and not self.stop.is_set:
                    self.start_job(queue.popleft())
                # Forward a stop at once: a job that was signalled directly too then takes both for one signal.
                if not self.stop.wait(POLL_SECONDS):
                    self.poll_workers(is_stopping=False)
        finally:
            self.stop_workers()

    def has_capacity(self, job: Job) -> bool:
        jobs = [job, *(worker.job for worker in self.workers)]
        if self.max_workers or not self.workers:
            return len(jobs) <= (self.max_workers or 1)
        thread_count = sum(job.thread_count for job in jobs)
        return thread_count <= self.core_count and sum(map(estimate_memory_bytes, jobs)) <= self.available_bytes

    def start_job(self, job: Job) -> None:
        gpu_id = min(self.gpu_ids, key=[worker.gpu_id for worker in self.workers].count)
        # In the sweep's process group, it would receive a Ctrl-C twice: from the terminal, and from the sweep.
        if process := job.start_process(new_process_group=True, CUDA_VISIBLE_DEVICES=gpu_id):
            self.workers.append(Worker(job, process, gpu_id))
        else:
            self.progress.report_outcome(job, is_stopping=False)

    def poll_workers(self, is_stopping: bool) -> None:
        self.progress.update_bar([worker.job for worker in self.workers])
        for worker in [worker for worker in self.workers if worker.process.poll() is not None]:
            self.workers.remove(worker)
            if worker.process.returncode == 0:
                finalize_job(worker.job, self.drop_checkpoints)
            self.progress.report_outcome(worker.job, is_stopping)

    def stop_workers(self) -> None:
        """The only place that signals a job: a second signal would kill it while it writes its checkpoint."""
        for worker in self.workers:
            worker.process.terminate()
        if self.workers:
            process_ids = " ".join(str(worker.process.pid) for worker in self.workers)
            self.progress.print_message(f"Waiting for the running jobs to save; their process ids are {process_ids}")
        while self.workers:
            time.sleep(POLL_SECONDS)
            self.poll_workers(is_stopping=True)
