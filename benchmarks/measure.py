"""Timing and result tables that the benchmarks share.

A result is a ratio to a peer that did the same work in the same run. Contenders take turns, so
that a change in the machine's load falls on all of them, and the median of the turns counts.
"""

import gc
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

__all__ = ["Row", "compare", "describe_machine", "duration", "median_seconds", "print_rows"]

Work = Callable[[], object]


@dataclass(frozen=True)
class Row:
    """The seconds that one piece of `work` takes us and the peer."""

    work: str
    ours: float
    peer: float
    target: float | None = None
    """The least `ratio` that counts as met."""

    @property
    def ratio(self) -> float:
        """How many times faster we are."""
        return self.peer / self.ours

    @property
    def met(self) -> bool:
        return self.target is None or self.ratio >= self.target


def median_seconds(contenders: Mapping[str, Work], repeats: int = 5) -> dict[str, float]:
    """Each contender's median over `repeats` interleaved turns, after one turn to warm up."""
    turns: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(repeats + 1):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            gc.collect()
            started = time.perf_counter()
            contenders[name]()
            turns[name].append(time.perf_counter() - started)
    return {name: statistics.median(seconds[1:]) for name, seconds in turns.items()}


def compare(
    work: str,
    ours: Work,
    *peers: Work,
    target: float | None = None,
    per: int = 1,
    repeats: int = 5,
) -> Row:
    """`peers` are the peer's settings, of which the fastest counts. Times are divided by `per`."""
    contenders = {str(place): run for place, run in enumerate([ours, *peers])}
    own, *others = median_seconds(contenders, repeats).values()
    return Row(work, own / per, min(others) / per, target)


def duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs"


def print_rows(rows: Iterable[Row], peer: str = "Peer") -> bool:
    """Print a Markdown table, each row as it comes. Returns whether all targets are met."""
    print(f"| Work | trainrig | {peer} | Ratio | Target |\n|---|---|---|---|---|")
    all_met = True
    for row in rows:
        target = "" if row.target is None else f"{row.target:g}x{'' if row.met else ', MISSED'}"
        ratio = f"{row.ratio:,.{2 if row.ratio < 10 else 0}f}x"
        cells = [row.work, duration(row.ours), duration(row.peer), ratio, target]
        print(f"| {' | '.join(cells)} |", flush=True)
        all_met &= row.met
    return all_met


def describe_machine(*packages: str) -> str:
    """The processor, and the versions of Python and of `packages`."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    processor = next(names, platform.processor())
    return f"{processor}, {os.cpu_count()} cores; Python {platform.python_version()}, {versions}"
