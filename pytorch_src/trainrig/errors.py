"""Failures that a user can mend. The command line shows each as one message, with status 2."""

import math
import operator
from contextlib import suppress
from typing import Any


class TrainrigError(Exception):
    """The base of every error that trainrig raises on purpose."""

    status = 2
    """The command line's exit status."""


class ConfigError(TrainrigError, ValueError):
    """A setting is wrong. `key` is its dotted name, where one setting is to blame."""

    def __init__(self, message: str, key: str | None = None) -> None:
        super().__init__(f"{key}: {message}" if key else message)
        self.key = key


class DataError(TrainrigError, ValueError):
    """The data cannot be used as it is."""


class DamagedRecordError(DataError):
    """One record is present but unusable. `on_error=skip` leaves such records out."""


class RunError(TrainrigError):
    """A run or a saved model cannot be opened, written or continued."""


class Stopped(TrainrigError):
    """A signal ended the work early. The message says how to go on."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message, signal)
        self.status = 128 + signal

    def __str__(self) -> str:
        return self.args[0]


def require_whole(value: Any, key: str, least: int = 0, below: float = math.inf) -> None:
    """Check an argument that comes from Python, and so has not passed through a config."""
    with suppress(TypeError):
        if least <= operator.index(value) < below:
            return
    most = f" to {below - 1:,}" if below < math.inf else ""
    raise ConfigError(f"got {value!r}, but expected a whole number from {least}{most}.", key)
