"""One progress bar over the steps of all jobs, and the outcome of each job."""

import sys

from tqdm import tqdm

from .job import Job
from .state import is_finished, read_last_logged_step


def read_progress(job: Job) -> int:
    return min(read_last_logged_step(job.run_directory), job.total_steps)


class Progress:
    def __init__(self, jobs: list[Job]) -> None:
        self.steps = {job.run_directory: read_progress(job) for job in jobs}
        self.ended_count = 0
        self.failed_jobs: list[Job] = []
        self.bar = tqdm(
            total=sum(job.total_steps for job in jobs),
            initial=sum(self.steps.values()),
            unit="step",
            unit_scale=True,
            smoothing=0,
            miniters=0,
            mininterval=1,
        )

    def print_message(self, message: str) -> None:
        self.bar.write(message, file=sys.stderr)

    def report_outcome(self, job: Job, is_stopping: bool) -> None:
        """Call when the job's process has ended."""
        self.ended_count += 1
        if is_finished(job):
            outcome = "finished"
            self.steps[job.run_directory] = job.total_steps
        elif is_stopping:
            outcome = "stopped"
        else:
            outcome = "failed"
            self.failed_jobs.append(job)
            self.bar.total = (self.bar.total or 0) - job.total_steps + self.steps[job.run_directory]
        self.bar.write(f"{outcome} {job.run_directory.name}")

    def update_bar(self, running_jobs: list[Job]) -> None:
        for job in running_jobs:  # a killed job returns to its checkpoint, which would show as a negative speed
            self.steps[job.run_directory] = max(self.steps[job.run_directory], read_progress(job))
        status = f"{self.ended_count} of {len(self.steps)} jobs done, {len(running_jobs)} running"
        self.bar.set_postfix_str(status, refresh=False)
        self.bar.update(sum(self.steps.values()) - self.bar.n)

    def close(self) -> None:
        self.update_bar([])
        self.bar.close()
