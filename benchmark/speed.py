"""Times the scripts through their command lines, interleaved so that drift in the machine's speed affects all equally.

Run it on an idle machine: python benchmark/speed.py
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Literal, NamedTuple

import pandas as pd
import torch
import tyro

ROOT = Path(__file__).resolve().parents[1]
CHEETAH = "HalfCheetah-v4"
BREAKOUT = "BreakoutNoFrameskip-v4"
SB3 = "benchmark/sb3.py"
TD3 = "td3_continuous.py"
RAA_TD3 = "raa_td3_continuous.py"
# Epsilon is at its final value for most of a run, so most steps need a forward pass.
DQN = "dqn_atari.py --start-e 0.1"
RAA_DQN = "raa_dqn_atari.py --start-e 0.1"
EMULATOR = "dqn_atari.py --end-e 1 --train-frequency 1e9"  # no network runs, so no GPU can be faster


class Case(NamedTuple):
    command: str
    env_id: str
    learning_steps: int
    random_steps: int = 200


def create_comparison(env_id: str, sb3_algorithms: list[str], cpu_step_counts: dict[str, int]) -> list[Case]:
    """Stable-Baselines3, then each script in cpu_step_counts: on a GPU both without and with CUDA graphs."""
    has_gpu = torch.cuda.is_available()
    cases = [Case(f"{SB3} {name}", env_id, 1000 if has_gpu else 700) for name in sb3_algorithms]
    for script, step_count in cpu_step_counts.items():
        if has_gpu:
            cases.append(Case(f"{script} --no-cudagraphs", env_id, 1000))
        cases.append(Case(script, env_id, 3000 if has_gpu else step_count))
    return cases


def create_suites() -> dict[str, list[list[Case]]]:
    """Each suite is a list of groups; a ratio is to the first case of its group."""
    raa_flags = ["", "--m 1", "--m 3", "--m 9", "--no-share-sample", "--threads 2"]
    return {
        "main": [
            create_comparison(CHEETAH, ["td3"], {TD3: 1100, RAA_TD3: 500}),
            [
                *create_comparison(BREAKOUT, ["dqn", "dqn-adam"], {DQN: 700, RAA_DQN: 500}),
                Case(EMULATOR, BREAKOUT, 3000),
            ],
        ],
        "tasks": [
            create_comparison(env_id, ["td3"], {TD3: 700, RAA_TD3: 300}) for env_id in ("Hopper-v4", "Humanoid-v4")
        ],
        "flags": [
            [Case(f"{TD3} {flags}", CHEETAH, 1100) for flags in ("", "--threads 2", "--track")],
            [Case(f"{RAA_TD3} {flags}", CHEETAH, 300) for flags in raa_flags],
            [Case(f"{DQN} {flags}", BREAKOUT, 500) for flags in ("", "--threads 2")],
            [Case(f"{RAA_DQN} {flags}", BREAKOUT, 300) for flags in raa_flags],
        ],
        "overheads": [
            [
                Case(TD3, CHEETAH, 0, 1),
                Case(f"{TD3} --track", CHEETAH, 0, 1),
                Case(f"{TD3} --eval-frequency 1", CHEETAH, 0, 1),
                Case(f"{TD3} --eval-frequency 0", CHEETAH, 0, 10_000),
                Case(f"{TD3} --eval-frequency 0 --checkpoint-minutes 0", CHEETAH, 0, 10_000),
                Case(f"{TD3} --eval-frequency 0", CHEETAH, 1100, 1_000_000),
            ],
            [
                Case(DQN, BREAKOUT, 0, 1),
                Case(f"{DQN} --eval-frequency 1", BREAKOUT, 0, 1),
                Case(DQN, BREAKOUT, 0, 10_000),
            ],
        ],
    }


def measure_case(case: Case) -> dict[str, float]:
    """Steps per second while learning, seconds for the whole command, and peak memory in MB."""
    with tempfile.TemporaryDirectory() as run_directory, tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, *case.command.split(), "--env-id", case.env_id, "--run-dir", run_directory]
        command += ["--learning-starts", str(case.random_steps)]
        command += ["--total-timesteps", str(case.random_steps + case.learning_steps)]
        env = os.environ | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_DIR": run_directory}
        start_time = time.monotonic()
        process = subprocess.Popen(command, cwd=ROOT, env=env, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.monotonic() - start_time
        if status:
            log.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{log.read()}")
        metrics = pd.read_csv(Path(run_directory, "metrics.csv"))
    rates = metrics[metrics.metric == "charts/SPS"].value[1:]  # the first 100 steps include initialization
    return {
        "steps_per_second": 1 / (1 / rates).mean(),
        "seconds": seconds,
        "peak_megabytes": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6,
    }


def main(suite: Literal["main", "tasks", "flags", "overheads"] = "main", repeats: int = 3) -> None:
    """Prints a Markdown table of medians.

    Args:
        suite: main and tasks compare with Stable-Baselines3; flags varies the scripts' flags; overheads omits learning
        repeats: runs of each command
    """
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name() if torch.cuda.is_available() else 'the CPU'}\n")
    print("| Task | Command | Random + learning steps | Steps/s (range) | Ratio | Seconds | Peak MB |")
    print("|---" * 7 + "|")
    for cases in create_suites()[suite]:
        repetitions = [[measure_case(case) for case in cases] for _ in range(repeats)]
        results = [pd.DataFrame(runs) for runs in zip(*repetitions, strict=True)]
        for case, result in zip(cases, results, strict=True):
            rate = result.steps_per_second
            ratio = (rate / results[0].steps_per_second).median()
            cells = [case.env_id, f"`{case.command.strip()}`", f"{case.random_steps:,} + {case.learning_steps:,}"]
            cells.append(f"{rate.median():.1f} ({rate.min():.1f}-{rate.max():.1f})" if case.learning_steps else "")
            cells.append("" if pd.isna(ratio) else f"{ratio:.2f}")
            print(
                "|",
                " | ".join(cells),
                f"| {result.seconds.median():.1f} | {result.peak_megabytes.max():.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    tyro.cli(main)
