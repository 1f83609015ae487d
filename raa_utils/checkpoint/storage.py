"""Files on disk: written atomically and, for a checkpoint, verified and migrated when read."""

import os
import pickle
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ..messages import RunDirectoryError
from .migrations import format1, format2

FORMAT = 3
MIGRATIONS = {1: format1.migrate, 2: format2.migrate}  # each converts to FORMAT


def write_atomically(path: Path, content: str | dict[str, Any]) -> None:
    """Replaces a file with a text, or with torch.save's serialization of a dict."""
    partial_path = path.with_name(f"{path.name}.partial")
    try:
        with open(partial_path, "wb") as file:
            if isinstance(content, str):
                file.write(content.encode())
            else:
                torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


def read_checkpoint(path: Path, mmap: bool = False) -> dict[str, Any]:
    """With mmap, tensors are read only when used, and their checksums are not verified."""
    try:
        with zipfile.ZipFile(path) as archive:
            if not mmap and archive.testzip():  # torch.load skips the checksums
                raise zipfile.BadZipFile("checksum mismatch")
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError, pickle.UnpicklingError) as error:
        raise RunDirectoryError(f"{path} is damaged, and was not changed: {error!s:.200}") from None
    if checkpoint["format"] > FORMAT:
        raise RunDirectoryError(f"{path} has format {checkpoint['format']}, which needs a newer version of raa_utils")
    if checkpoint["format"] < FORMAT and checkpoint["step"]:
        return MIGRATIONS[checkpoint["format"]](checkpoint)
    return checkpoint


@contextmanager
def report_load_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except RunDirectoryError:
        raise
    except Exception as error:
        message = f"Cannot load {path}, which was not changed: {type(error).__name__}: {error!s:.400}"
        raise RunDirectoryError(message) from error
