"""One-line messages that do not break a progress bar."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from tqdm import tqdm


class RunDirectoryError(Exception):
    """A run directory cannot be read or resumed. Nothing in it has been changed."""


def print_warning(message: str) -> None:
    tqdm.write(message.replace("\n", " ").replace("\t", ""), file=sys.stderr)


def exit_with_error(message: str, status: int = 2) -> NoReturn:
    print_warning(message)
    raise SystemExit(status)


@contextmanager
def exit_on_run_directory_error() -> Iterator[None]:
    try:
        yield
    except RunDirectoryError as error:
        exit_with_error(str(error))
