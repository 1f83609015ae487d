"""Times sampling, saving and loading a full Atari replay buffer, filled with noise so that no emulator has to run.

Needs 8 GB of memory and of disk. Run: python benchmark/atari_buffer.py
"""

import resource
import statistics
import sys
import tempfile
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))
from raa_dqn_atari import Args, Run


def print_measurement(label: str, start_time: float) -> None:
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9  # Linux counts in KiB
    print(f"{label}: {time.monotonic() - start_time:.1f} s, peak memory {peak_gigabytes:.2f} GB", flush=True)


def measure_buffer(run_directory: str) -> None:
    """Fills and saves the buffer if run_directory is new; otherwise loads it. Then trains on it."""
    args = Args(run_dir=run_directory, cuda=False)
    start_time = time.monotonic()
    with Run(args) as run:
        _, agent, obs = run.start()
        if run.step:
            print_measurement("load", start_time)
        else:
            obs = np.random.default_rng(0).integers(256, size=obs.shape[1:], dtype=np.uint8)[None].repeat(4, axis=0)
            for step in range(1, args.buffer_size + 1):
                agent.buffer.add(obs, 0, 0, obs, terminated=False)
                if step in (100_000, args.buffer_size):
                    times = timeit.repeat(lambda: agent.buffer.sample(128, run.device), number=1, repeat=2000)
                    print(f"sample of 128 from {step:,}: {statistics.median(times) * 1e6:.0f} us", flush=True)
        start_time = time.monotonic()
        for step in range(100):
            agent.update(step)
        print_measurement("25 updates", start_time)
        args.total_timesteps = run.step + 1
        start_time = time.monotonic()
        for step in run.steps():  # the last step saves
            run.record(step, {})
        print_measurement(f"save of {(run.dir / 'checkpoint.pt').stat().st_size / 1e9:.2f} GB", start_time)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as run_dir, ProcessPoolExecutor(1, max_tasks_per_child=1) as executor:
        list(executor.map(measure_buffer, [run_dir] * 2))  # each call in a new process
