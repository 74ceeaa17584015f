"""What the user has asked of the data, and how the survey says that it cannot answer."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainrig.config.overrides import as_argument
from trainrig.errors import ConfigError
from trainrig.formatting import one_line


@dataclass(frozen=True)
class Question:
    """The data, and what the user's own options already say about it."""

    path: Path
    loader: str | None
    """The name of the format, if it is known."""
    args: Mapping[str, Any]
    """The loader's arguments that the user has set."""
    targets: list[str]
    normal: Mapping[str, Any]
    detects: bool
    """Whether the task is to flag anomalies."""
    has_feedback: bool = False
    """Whether a file of feedback may give the `labels`, so that the data need not have them."""

    @property
    def labels(self) -> list[str]:
        """The columns that say what a record is, so that each record has one value of them."""
        return [*self.targets, *self.normal]


def doubt(cause: str, *answers: tuple[Mapping[str, Any], str]) -> ConfigError:
    """Return the error for data that allows several readings: each as options, and in words."""
    typed = [shlex.join(as_argument(*option) for option in keys.items()) for keys, _ in answers]
    width = max(map(len, typed))
    lines = [f"  {keys:<{width}}  {words}" for keys, (_, words) in zip(typed, answers, strict=True)]
    return ConfigError("\n".join(map(one_line, [f"{cause} Set one of:", *lines])))


def words_of(name: str) -> list[str]:
    """Split a column's name into words in lower case: `PartID (new)` gives `part` and `id`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", re.sub(r"\s*[(\[].*[)\]]$", "", name))
    return re.findall(r"[^\W_]+", spaced.casefold()) or [""]
