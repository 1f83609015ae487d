"""Turns SIGINT, SIGTERM and SIGHUP into one stop request."""

import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

SIGNAL_DEBOUNCE_SECONDS = 1.0  # launchers and shells deliver one stop twice: to the process, and to its group


class StopRequest:
    def __init__(self) -> None:
        self.request_time: float | None = None
        self.is_repeated = False

    @property
    def is_set(self) -> bool:
        return self.request_time is not None

    def wait(self, timeout: float) -> bool:
        """Whether a stop was requested, as soon as it is."""
        deadline = time.monotonic() + timeout
        while not self.is_set and time.monotonic() < deadline:
            time.sleep(0.01)
        return self.is_set

    def handle_signal(self, *_: object) -> None:
        if self.request_time is None:
            self.request_time = time.monotonic()
        elif time.monotonic() - self.request_time > SIGNAL_DEBOUNCE_SECONDS:
            self.is_repeated = True


@contextmanager
def capture_stop_signals() -> Iterator[StopRequest]:
    request = StopRequest()
    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        numbers.append(signal.SIGHUP)
    with ExitStack() as stack:
        for number in numbers:
            stack.callback(signal.signal, number, signal.signal(number, request.handle_signal))
        yield request
