"""Attaches to a script's Run: opens its directory, and decides when to checkpoint and when to stop."""

import inspect
import json
import math
import os
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from . import config, graphs
from .checkpoint import rng
from .checkpoint.manager import CheckpointManager
from .checkpoint.storage import write_atomically
from .messages import RunDirectoryError, exit_on_run_directory_error, exit_with_error, print_warning
from .protocol import Run
from .run_directory import METRICS_HEADER, lock_directory, read_metrics, repair_model_file
from .signals import StopRequest

MID_EPISODE_CHECKPOINT_INTERVAL = 50_000  # steps, for an episode that never ends


def attach(run: Run, graphed: list[str]) -> Any:
    """Opens or resumes the run's directory, and returns the current observation.

    graphed names the agent's methods and networks that a GPU replays as CUDA graphs.
    """
    lifecycle = RunLifecycle(run)
    with exit_on_run_directory_error():
        obs = lifecycle.open_directory()
    vars(run).update(steps=lifecycle.iterate_steps, evaluate=lifecycle.evaluate, save=lifecycle.save_model)
    if not lifecycle.is_finished():
        graphs.enable_if_safe(run, graphed, lifecycle.checkpoints.optimizers)
    return obs


class RunLifecycle:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.script_steps = run.steps
        self.script_evaluate = run.evaluate
        self.script_save = run.save
        self.stop_request = StopRequest()
        run.enter_context(self.stop_request.tolerate_closed_output())
        run.enter_context(self.report_exit_reason())
        self.checkpoints = CheckpointManager(run)
        self.is_evaluation_pending = False  # the evaluation of run.step was interrupted
        self.checkpoint_time = time.monotonic()

    def open_directory(self) -> Any:
        """Writes nothing until the checkpoint, if there is one, has loaded."""
        run = self.run
        stored_config = self.check_directory()
        run.enter_context(lock_directory(run.dir))
        checkpoint = self.checkpoints.load(stored_config or {})
        run.step = checkpoint["step"]
        self.is_evaluation_pending = checkpoint.get("unevaluated", False)
        flags = self.checkpoints.initial_flags | {"run_dir": str(run.dir)}
        run.config = config.record_start(run.config | {"flags": flags}, stored_config, run.step)
        if self.is_finished():
            print(f"The run in {run.dir} finished at step {run.step}; a larger --total-timesteps extends it")
            repair_model_file(run.dir, run.agent.policy)
            return None
        print(f"Training on {run.device} in {run.dir} from step {run.step}", flush=True)
        if run.step and stored_config and stored_config.get("source") != run.config["source"]:
            print_warning(f"{run.config['script']}.py has changed since the last start; flags keep their stored values")
        obs = self.checkpoints.start_episode(checkpoint)
        if run.step:
            run.save()  # model.pt may be of a later step
        write_atomically(run.dir / "config.json", json.dumps(run.config, indent=2))
        self.checkpoints.create_if_missing()  # before metrics.csv, so that no kill leaves it without a checkpoint
        write_atomically(run.dir / "metrics.csv", checkpoint.get("metrics", METRICS_HEADER))
        return obs

    def check_directory(self) -> dict[str, Any] | None:
        """Returns the stored config if the directory holds this same run, and None if it holds no run."""
        run = self.run
        if stored_config := config.read_config(run.dir):
            config.check_same_run(run.dir, stored_config, run.config["script"], run.args)
            has_results = any((run.dir / name).exists() for name in ("metrics.csv", "model.pt"))
            if has_results and not self.checkpoints.path.exists():
                raise RunDirectoryError(f"--run-dir {run.dir} holds results, but no checkpoint.pt to resume from")
        return stored_config

    def is_finished(self) -> bool:
        return self.run.step == self.run.args.total_timesteps and not self.is_evaluation_pending

    def iterate_steps(self) -> Iterator[int]:
        if self.is_finished():
            return
        self.run.enter_context(self.stop_request.install_handlers())
        self.checkpoint_time = time.monotonic()
        if self.is_evaluation_pending:
            if self.run.args.eval_frequency:
                self.evaluate()
            self.is_evaluation_pending = False
            self.finish_step()
        for step in self.script_steps():
            yield step
            self.finish_step()

    def finish_step(self) -> None:
        is_stopping = self.stop_request.signal_number != 0
        if self.is_finished() or is_stopping or self.is_checkpoint_due():
            self.save_checkpoint()
            if is_stopping and not self.is_finished():
                raise KeyboardInterrupt  # report_exit_reason prints after the progress bar has closed

    def is_checkpoint_due(self) -> bool:
        if time.monotonic() - self.checkpoint_time < 60 * self.run.args.checkpoint_minutes:
            return False
        is_between_episodes = self.checkpoints.recorder.is_between_episodes()
        return is_between_episodes or self.run.step % MID_EPISODE_CHECKPOINT_INTERVAL == 0

    def evaluate(self) -> None:
        """An evaluation that does not return is undone, and repeated on resume."""
        metrics_path = self.run.dir / "metrics.csv"
        metrics_size = metrics_path.stat().st_size
        rng_states = rng.get_global_states(self.run.device)
        try:
            with self.stop_request.allow_interrupt():
                self.script_evaluate()
        except FloatingPointError:
            raise
        except BaseException as error:
            os.truncate(metrics_path, metrics_size)
            rng.set_global_states(rng_states, self.run.device)
            self.is_evaluation_pending = True
            self.save_checkpoint()
            if not isinstance(error, KeyboardInterrupt):
                command = f"{self.format_resume_command()} --eval-frequency 0"
                print_warning(f"Evaluation failed; training is saved. Resume without evaluation with: {command}")
            raise

    def save_model(self) -> None:
        for name, value in self.run.agent.metrics.items():
            if name.endswith("loss") and not math.isfinite(value):
                raise FloatingPointError(f"{name} is NaN or infinite")
        self.script_save()

    def save_checkpoint(self) -> None:
        self.checkpoints.save(read_metrics(self.run.dir), self.is_evaluation_pending)
        self.checkpoint_time = time.monotonic()

    def format_resume_command(self) -> str:
        launcher = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]  # python script.py, or python -m script
        if type(self.run).__module__ != "__main__":
            launcher = [sys.executable, inspect.getfile(self.script_steps)]
        return shlex.join([*launcher, "--run-dir", str(self.run.dir)])

    @contextmanager
    def report_exit_reason(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            if number := self.stop_request.signal_number:
                message = f"Saved at step {self.run.step}. Resume with: {self.format_resume_command()}"
                exit_with_error(message, 128 + number)
            exit_with_error("Interrupted. Saved files are unchanged.", 130)
        except (OSError, RuntimeError) as error:
            cause = error if isinstance(error, OSError) else error.__context__  # torch.save wraps a full disk
            if isinstance(cause, OSError) and cause.errno:
                command = self.format_resume_command()
                exit_with_error(f"{cause}. Once that is fixed, resume from the last checkpoint with: {command}", 1)
            raise
