"""What the rules of `model=auto` may go by, and what they return."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from trainrig.config.factory import find_class, parameters
from trainrig.config.schema import TrainConfig
from trainrig.data import Field, Loader
from trainrig.data.loader import draft_pipeline
from trainrig.tasks import Task


@dataclass(frozen=True)
class Plan:
    reason: str
    """The facts that decided, to follow the word "for": "50 series of 2 channels"."""
    settings: Mapping[str, Any]
    """Values by dotted key, as on the command line. A value may be a whole block."""


@dataclass(frozen=True)
class Facts:
    """The data and the task, as known before any record is prepared."""

    config: TrainConfig
    """The settings without a plan: the presets, and the user's over them."""
    set_by_user: Container[str]
    """Holds a dotted key if the user set it or anything below it, or chose a preset for it."""
    loader: Loader
    """Opened with `config`. `loader.source` and `loader.assigned["train"]` read no record."""
    trained: Mapping[str, Any] | None = None
    """The `model.json` of `init_from`, if that is set."""

    @cached_property
    def inputs(self) -> list[Field]:
        """The inputs after the transforms. A size that only reading can tell is None."""
        names = self.loader.options.input_names
        fields = draft_pipeline(self.loader, names).fields
        return [fields[name] for name in names]

    @property
    def task(self) -> type[Task]:
        return find_class(self.config.task, Task, "task")

    def records(self, split: str = "train") -> int:
        return len(self.loader.assigned[split])

    def loader_takes(self, argument: str) -> bool:
        return argument in parameters(type(self.loader))
