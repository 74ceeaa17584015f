"""Errors that are also the built-in ones that code written for atdata catches."""

from trainrig.errors import DataError, TrainrigError


class SampleTypeError(DataError, TypeError):
    """A value cannot be stored, or a stored sample does not fit the type that reads it."""


class SampleKeyError(TrainrigError, KeyError):
    """No sample has this key."""

    def __str__(self) -> str:
        return self.args[0]


class SampleIndexError(TrainrigError, IndexError):
    """No sample has this position."""
