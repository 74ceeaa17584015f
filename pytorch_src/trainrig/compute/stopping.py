"""Signals that ask for an orderly stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, n)]


@contextmanager
def on_stop_signal(react: Callable[[int], None], *, impatient: bool) -> Iterator[None]:
    """Call `react` with the signal's number. If `impatient`, a second Ctrl-C interrupts."""

    def handle(number: int, frame: object) -> None:
        if impatient and number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        react(number)

    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handle) for number in STOP_SIGNALS if is_main}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
