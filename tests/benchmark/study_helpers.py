"""Synthetic runs, a fast stand-in for a training script, and ways to call sweep.py and plot.py."""

import ast
import json
import re
import subprocess
import sys
import tarfile
import time
import uuid
from pathlib import Path

import plot
import sweep
import torch

REPOSITORY_ROOT = Path(__file__).parents[2]
STORED_DIRECTORY = REPOSITORY_ROOT / "tests/stored"
RUNS = Path("runs")
EXPORTS = Path("exports")
TD3 = "td3_continuous"
RAA_TD3 = "raa_td3_continuous"
SMALL_RUN_FLAGS = "learning-starts=100,batch-size=8,eval-frequency=100,eval-episodes=1"

# Writes a run directory without importing torch. With --wait it runs until SIGTERM, and then takes time to save.
STUB_SCRIPT = """
import hashlib, json, os, signal, sys, time
from dataclasses import dataclass
from pathlib import Path

@dataclass
class Args:
    env_id: str = "Env-v0"
    env_kwargs: str = "{}"
    seed: int = 1
    total_timesteps: int = 200
    log_interval: int = 100
    threads: int = 1
    cudagraphs: bool = True
    fail: bool = False
    wait: bool = False

if __name__ == "__main__":
    flags = vars(Args())
    for name, value in flags.items():
        if (flag := "--" + name.replace("_", "-")) in sys.argv:
            flags[name] = type(value) is bool or type(value)(sys.argv[sys.argv.index(flag) + 1])
    directory = Path(sys.argv[-1])
    source = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:12]
    config = {"script": Path(__file__).stem, "source": source, "flags": flags}
    config["gpu"] = os.environ.get("CUDA_VISIBLE_DEVICES")
    signals = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    signal.signal(signal.SIGINT, lambda number, _: signals.append(number))
    (directory / "config.json").write_text(json.dumps(config))
    if flags["wait"]:
        while not signals:
            time.sleep(0.01)
        time.sleep(1.5 * flags["seed"])
        (directory / "signals.json").write_text(json.dumps(signals))
        sys.exit(128 + signals[0])
    if flags["fail"]:
        sys.exit(1)
    time.sleep(0.1)
    steps = range(flags["log_interval"], flags["total_timesteps"] + 1, flags["log_interval"])
    rows = ["global_step,metric,value", *(f"{step},charts/SPS,1" for step in steps), ""]
    (directory / "metrics.csv").write_text("\\n".join(rows))
"""


def make_stub_args(**options):
    if not Path("stub.py").exists():
        Path("stub.py").write_text(STUB_SCRIPT)
    return sweep.Args(**{"scripts": ("stub.py",), "env_ids": ("Env-v0",)} | options)


def copy_td3_script(code=""):
    """Writes mine.py, with the code inserted before the script's last statement, its `__main__` block."""
    source = (REPOSITORY_ROOT / f"{TD3}.py").read_text()
    lines = source.splitlines()
    lines.insert(ast.parse(source).body[-1].lineno - 1, code)
    Path("mine.py").write_text("\n".join(lines) + "\n")


def start_sweep(*arguments, **options):
    command = [sys.executable, REPOSITORY_ROOT / "benchmark/sweep.py", *arguments]
    return subprocess.Popen(command, **{"stderr": subprocess.PIPE, "text": True} | options)


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition did not hold within {timeout} s"
        time.sleep(0.02)


def read_files(directory):
    return {path: path.read_bytes() for path in sorted(directory.rglob("*")) if path.is_file()}


def read_config(run_directory):
    return json.loads((run_directory / "config.json").read_text())


def update_flags(run_directory, **flags):
    config = read_config(run_directory)
    config["flags"] |= flags
    (run_directory / "config.json").write_text(json.dumps(config))


def load_checkpoint(run_directory):
    return torch.load(run_directory / "checkpoint.pt", weights_only=True, mmap=True)


def assert_same_training(first_directory, second_directory):
    def read_rows(directory):
        return [row for row in (directory / "metrics.csv").read_text().splitlines() if "charts/SPS" not in row]

    assert read_rows(first_directory) == read_rows(second_directory)
    first_model, second_model = (torch.load(path / "model.pt") for path in (first_directory, second_directory))
    torch.testing.assert_close(first_model, second_model, rtol=0, atol=0)


def extract_stored_sweep(format_name):
    """`runs` and `export`, by the tools of 63b290c (format1) or 7adfba9 (format2), without the .pt files."""
    with tarfile.open(STORED_DIRECTORY / "sweeps.tar.xz") as archive:
        archive.extractall("stored")
    return Path("stored", format_name, "runs"), Path("stored", format_name, "export")


def write_run(name, returns, script=TD3, source="abc", steps_per_second=10, extra_rows="", config=None, **flags):
    """A run of 1,800 steps, with an evaluation every 600 for as many returns as are given."""
    run_directory = RUNS / name
    run_directory.mkdir(parents=True)
    defaults = dict(env_id="Env-v0", seed=1, exp_name=script, total_timesteps=1800, eval_frequency=600)
    flags = defaults | ({"m": 5, "beta": 0.1} if script.startswith("raa_") else {}) | flags
    config = {"script": script, "source": source, "flags": flags, "id": uuid.uuid4().hex} | (config or {})
    (run_directory / "config.json").write_text(json.dumps(config))
    text = "global_step,metric,value\n" + extra_rows
    for index, value in enumerate(returns, start=1):
        if steps_per_second:
            text += f"{600 * index},charts/SPS,{steps_per_second}\n"
        text += f"{600 * index},eval/episodic_return,{value}\n"
    (run_directory / "metrics.csv").write_text(text)
    return run_directory


def append_rows(run_directory, text):
    with open(run_directory / "metrics.csv", "a") as file:
        file.write(text)


def parse_markdown_table(text):
    header, _, *rows = (re.split(r" \| ", line[2:-2]) for line in text.splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows]


def run_plot(capsys, *paths, **options):
    """The rows of the results table, by column, and stderr."""
    capsys.readouterr()
    plot.main(list(paths or [RUNS]), **{"out": Path("curves.svg")} | options)
    stdout, stderr = capsys.readouterr()
    return parse_markdown_table(stdout.partition("\n\n")[0]), stderr


def select_columns(rows, *names):
    return [tuple(row[name] for name in names) for row in rows]
