"""Keeps a sweep running when its terminal or pipe closes."""

from contextlib import suppress
from typing import Any, TextIO


class TolerantStream:
    """Discards output that cannot be written, as after `| head`, or Ctrl-C on `| tee`."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        with suppress(OSError):
            self.stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self.stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)
