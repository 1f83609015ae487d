"""Turns a signal, or a closed output pipe, into a request to stop, which the run handles between two steps."""

import errno
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

SIGNAL_DEBOUNCE_SECONDS = 0.1  # timeout(1) and other launchers signal both the process and its group
SIGHUP = 1
SIGPIPE = 13


class StopRequest:
    def __init__(self) -> None:
        self.signal_number = 0  # 0 until a stop is requested
        self.request_time = 0.0
        self.is_interruptible = False

    @contextmanager
    def install_handlers(self) -> Iterator[None]:
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():  # only it may set handlers
                numbers = [signal.SIGINT, signal.SIGTERM]
                if os.name == "posix" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # unless under nohup
                    numbers.append(signal.SIGHUP)
                for number in numbers:
                    previous_handler = signal.signal(number, self.handle_signal)
                    stack.callback(signal.signal, number, previous_handler or signal.SIG_DFL)
            yield

    @contextmanager
    def tolerate_closed_output(self) -> Iterator[None]:
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():  # the streams are shared by all threads
                stack.enter_context(redirect_stdout(ClosableOutput(sys.stdout, self)))
                stack.enter_context(redirect_stderr(ClosableOutput(sys.stderr, self)))
            yield

    def request_stop(self, signal_number: int) -> None:
        if not self.signal_number:
            self.signal_number = signal_number
            self.request_time = time.monotonic()

    def handle_signal(self, number: int, frame: object) -> None:
        """The first signal requests a stop. A later one ends the process, unless it only reports a hangup."""
        if self.signal_number in (0, SIGPIPE):
            self.signal_number = 0
            self.request_stop(number)
            if self.is_interruptible:
                raise KeyboardInterrupt
        elif SIGHUP not in (number, self.signal_number) and not self.is_debouncing():
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def is_debouncing(self) -> bool:
        return time.monotonic() - self.request_time <= SIGNAL_DEBOUNCE_SECONDS

    @contextmanager
    def allow_interrupt(self) -> Iterator[None]:
        """A signal that arrives before or inside this context raises KeyboardInterrupt."""
        try:
            self.is_interruptible = True
            if self.signal_number:
                raise KeyboardInterrupt
            yield
        finally:
            self.is_interruptible = False


class ClosableOutput:
    """A text stream that discards its output once its pipe or terminal has closed, so that the run can still save."""

    def __init__(self, stream: TextIO, stop_request: StopRequest) -> None:
        self.stream = stream
        self.stop_request = stop_request

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        try:
            self.stream.write(text)
            self.stream.flush()
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            with open(os.devnull, "w") as null_device:
                os.dup2(null_device.fileno(), self.stream.fileno())
            if error.errno == errno.EPIPE:  # a disowned job outlives its terminal, but not its pipeline
                self.stop_request.request_stop(SIGPIPE)
        return len(text)
