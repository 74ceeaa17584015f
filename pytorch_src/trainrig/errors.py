"""Failures that a user can mend. The command line shows each as one message, with status 2."""

import math
import operator
from contextlib import suppress
from typing import Any


class TrainrigError(Exception):
    """The base of every error that trainrig raises on purpose. Catch it to catch them all.

    Example:
        >>> import trainrig
        >>> try:
        ...     trainrig.load_model("no/such/run")
        ... except trainrig.TrainrigError as error:
        ...     print(type(error).__name__)
        RunError
    """

    status = 2
    """The command line's exit status."""


class ConfigError(TrainrigError, ValueError):
    """An option is wrong, unknown or missing.

    Args:
        message: What is wrong, and how to mend it.
        key: The option's dotted name, if one option is to blame. It is kept as `key`.

    Example:
        >>> print(ConfigError("it must be odd.", key="model.args.kernel"))
        model.args.kernel: it must be odd.
    """

    def __init__(self, message: str, key: str | None = None) -> None:
        super().__init__(f"{key}: {message}" if key else message)
        self.key = key


class DataError(TrainrigError, ValueError):
    """The data cannot be used as it is, for example because it lacks a column.

    Example:
        >>> from trainrig.data import Field
        >>> Field("signal", channels=("angle",)).find_channels(["torque"])
        Traceback (most recent call last):
        trainrig.errors.DataError: 'signal' has no channel torque. Its named channels are: angle.
    """


class DamagedRecordError(DataError):
    """One record is present but unusable. `on_error=skip` leaves such records out.

    Raise it in a source or a transform of your own. trainrig adds which record it was.

    Example:
        >>> from trainrig.data import Field
        >>> from trainrig.transforms import Peak
        >>> Peak("force", output="peak")({"force": []}, {"force": Field("force")})
        Traceback (most recent call last):
        trainrig.errors.DamagedRecordError: 'force' has no measurement to take the peak of.
    """


class RunError(TrainrigError):
    """A run or a saved model cannot be opened, written or continued.

    Example:
        >>> import trainrig
        >>> trainrig.load_model("no/such/run")
        Traceback (most recent call last):
        trainrig.errors.RunError: ...no/such/run...
    """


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
