"""The files of a run directory, other than config.json and checkpoint.pt."""

import errno
import pickle
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock
import torch
from torch import nn

from .checkpoint.storage import write_atomically
from .messages import RunDirectoryError

METRICS_HEADER = "global_step,metric,value\n"
NO_FLOCK_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # filelock's own fallback covers only the first


@contextmanager
def lock_directory(run_directory: Path) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            try:
                stack.enter_context(filelock.FileLock(run_directory / ".lock", blocking=False, fallback_to_soft=False))
            except OSError as error:
                if error.errno not in NO_FLOCK_ERRNOS:
                    raise
                stack.enter_context(filelock.SoftFileLock(run_directory / ".soft-lock", blocking=False))
        except filelock.Timeout as error:
            raise RunDirectoryError(
                f"--run-dir {run_directory} is in use by another process. If none is running, delete {error.lock_file}"
            ) from None
        yield


def read_metrics(run_directory: Path) -> str:
    """The complete rows of metrics.csv."""
    text = (run_directory / "metrics.csv").read_text("utf-8")
    return text[: text.rfind("\n") + 1]


def repair_model_file(run_directory: Path, policy: nn.Module) -> None:
    """Rewrites model.pt only if it is unreadable or does not hold the policy's weights."""
    path = run_directory / "model.pt"
    weights = policy.state_dict()
    with suppress(OSError, RuntimeError, EOFError, KeyError, pickle.UnpicklingError):
        stored = torch.load(path, map_location="cpu", weights_only=True)
        if all(torch.equal(stored[name], weight.cpu()) for name, weight in weights.items()):
            return
    write_atomically(path, weights)
