"""How far a run has come. With the weights and the optimizer, this is all that resume needs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Monitor:
    """The key of `metrics.jsonl` that picks the best epoch, stops early and detects a plateau."""

    key: str
    maximised: bool = False


@dataclass
class Progress:
    step: int = 0
    """Optimizer steps taken. Every epoch has the same number, so this tells the next batch."""
    loss: float = 0.0
    count: float = 0.0
    """The sum of the training loss in the epoch under way, and its count."""
    terms: dict[str, float] = field(default_factory=dict)
    """The sums of its named terms."""
    logged: dict[str, float] = field(default_factory=dict)
    """What callbacks have logged in the epoch under way."""
    ended: bool = False
    """Whether a callback has stopped the training, or there was nothing to train."""
    history: list[dict[str, Any]] = field(default_factory=list)
    """The line of `metrics.jsonl` of each finished epoch."""
    best_epoch: int = 0
    last_gain: int = 0
    """The epoch from which early stopping counts: the last to gain more than `min_delta`."""

    @property
    def epoch(self) -> int:
        """Epochs finished."""
        return len(self.history)

    @property
    def best(self) -> dict[str, Any]:
        return self.history[self.best_epoch - 1]

    def finish_step(self, totals: Mapping[str, float], count: float) -> None:
        self.step += 1
        self.count += count
        for name, total in totals.items():
            if name == "loss":
                self.loss += total
            else:
                self.terms[name] = self.terms.get(name, 0.0) + total

    def mean_losses(self) -> dict[str, float]:
        """Return the training losses of the epoch under way, by their keys in `metrics.jsonl`."""
        totals = {"loss": self.loss} | self.terms if self.step else {}
        return {f"train/{name}": total / (self.count or 1) for name, total in totals.items()}

    def finish_epoch(self, line: dict[str, Any], monitor: Monitor, min_delta: float) -> None:
        def gain_over(epoch: int) -> float:
            change = line[monitor.key] - self.history[epoch - 1][monitor.key]
            return change if monitor.maximised else -change

        self.history.append(line)
        self.loss, self.count, self.terms, self.logged = 0.0, 0.0, {}, {}
        if not self.best_epoch or gain_over(self.best_epoch) > 0:
            self.best_epoch = self.epoch
        if not self.last_gain or gain_over(self.last_gain) > min_delta:
            self.last_gain = self.epoch
