"""Signals that ask for an orderly stop."""

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from trainrig.errors import Stopped, TrainrigError

STOP_SIGNALS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, n)]
SECONDS_TO_UNWIND = 5
"""A signal often comes twice, from a scheduler and from the launcher that passes it on."""

_last_signal = 0


class StopRequest:
    """The stop signal that this process has had, if any. At first a signal interrupts the work."""

    def __init__(self) -> None:
        self.signal = 0
        self._react: Callable[[int], None] = self._interrupt
        self._interrupted_at = -math.inf
        self._owner = os.getpid()

    def receive(self, number: int) -> None:
        """Note that the signal `number` has come, and react to it."""
        self.signal = number
        self._react(number)

    def defer_to(self, react: Callable[[int], None]) -> None:
        """From now on a signal does not interrupt, but is passed to `react` as its number."""
        self._react = react
        if self.signal:
            react(self.signal)

    def check(self) -> None:
        """Interrupt again, in case a library has swallowed the first interrupt."""
        if self.signal:
            raise KeyboardInterrupt

    @contextmanager
    def explained(self, advice: Callable[[], str]) -> Iterator[None]:
        """Raise `Stopped` for an interrupt, or for what broke as the signal ended its peers."""
        try:
            yield
        except TrainrigError:
            raise
        except (KeyboardInterrupt, Exception) as error:
            if not self.signal:
                raise
            self._react = lambda number: None
            raise Stopped(f"{signal.strsignal(self.signal)}. {advice()}", self.signal) from error

    def _interrupt(self, number: int) -> None:
        if (
            os.getpid() != self._owner
        ):  # A worker, just forked, that has no handlers of its own yet.
            os._exit(128 + number)
        if time.monotonic() > self._interrupted_at + SECONDS_TO_UNWIND:
            self._interrupted_at = time.monotonic()
            raise KeyboardInterrupt  # Unlike an Exception, it passes a library's own handlers.


@contextmanager
def stoppable(advice: Callable[[], str], *, impatient: bool) -> Iterator[StopRequest]:
    """Let a stop signal end the block with `Stopped`, whose message gives the `advice`."""
    request = StopRequest()
    with on_stop_signal(request.receive, impatient=impatient), request.explained(advice):
        yield request


@contextmanager
def on_stop_signal(react: Callable[[int], None], *, impatient: bool) -> Iterator[None]:
    """Call `react` with the signal's number. If `impatient`, a second Ctrl-C interrupts."""

    def handle(number: int, frame: object) -> None:
        global _last_signal
        _last_signal = number
        if impatient and number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        react(number)

    is_main = threading.current_thread() is threading.main_thread()
    # A handler that was not set from Python could not be put back.
    numbers = [n for n in STOP_SIGNALS if is_main and signal.getsignal(n) is not None]
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def signal_passed_on() -> Iterator[None]:
    """After the block, give a stop signal that it has caught to the process's own handler.

    Ctrl-C so becomes a `KeyboardInterrupt`. A search over options would take `Stopped` for one
    failed fit, and go on to the next.
    """
    global _last_signal
    try:
        yield
    finally:
        if _last_signal and threading.current_thread() is threading.main_thread():
            number, _last_signal = _last_signal, 0
            signal.raise_signal(number)


def refuse_after_stop(consequence: str) -> None:
    """Raise `Stopped` if a signal came to earlier work that was so near its end as to finish."""
    if _last_signal:
        raise Stopped(f"{signal.strsignal(_last_signal)}. {consequence}", _last_signal)
