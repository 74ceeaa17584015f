"""Runs side by side: the settings in which they differ, and their scores."""

import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trainrig.config.layers import flatten
from trainrig.formatting import measured
from trainrig.runs.folder import Folder

REPEATS = ("seed", "data_loader.args.seed", "data_loader.args.fold")
"""Runs that differ in nothing else are repeats of one experiment."""
NOT_COMPARED = ("runs_dir", "run_dir", "report", "trust", "format_version")


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]


def ranked(runs: Sequence[Folder], names: Sequence[str]) -> Table:
    """A row per experiment, best validation score first. Repeats show as mean ± deviation."""
    records = [run.record for run in runs]
    settings = [flatten(record["config"]) for record in records]
    keys = [key for key in differing_keys(settings) if key not in REPEATS]
    experiments: dict[tuple[str, ...], list[int]] = {}
    for place, setting in enumerate(settings):
        experiments.setdefault(tuple(_shown(setting, key) for key in keys), []).append(place)

    scores = {
        (split, *(record["score"][key] for key in ("name", "unit", "maximised"))): None
        for split in ("val", "test", "train")
        for record in records
        if split in record.get("scores", {})
    }

    def values(places: list[int], split: str, metric: str) -> list[float]:
        found = (records[n].get("scores", {}).get(split, {}).get("metrics", {}) for n in places)
        return [metrics[metric] for metrics in found if metric in metrics]

    def badness(places: list[int]) -> list[float]:
        return [
            statistics.fmean(found) * (-1 if maximised else 1)
            if (found := values(places, split, metric))
            else math.inf
            for split, metric, _, maximised in scores
        ]

    header = ["rank", *(f"{s} {m}" + (f" ({u})" if u else "") for s, m, u, _ in scores)]
    ordered = sorted(experiments.items(), key=lambda entry: badness(entry[1]))
    rows = [
        [
            str(rank),
            *(_summary(values(places, split, metric)) for split, metric, _, _ in scores),
            *shown,
            ", ".join(names[place] + _remark(records[place]) for place in places),
        ]
        for rank, (shown, places) in enumerate(ordered, start=1)
    ]
    return Table([*header, *keys, "runs"], rows)


def differences(runs: Sequence[Folder], names: Sequence[str]) -> Table:
    """A row for each setting in which the runs differ, and a column for each run."""
    settings = [flatten(run.record["config"]) for run in runs]
    rows = [[key, *(_shown(s, key) for s in settings)] for key in differing_keys(settings)]
    return Table(["setting", *names], rows)


def differing_keys(settings: Sequence[dict[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for setting in settings for key in setting if key not in NOT_COMPARED)
    return [key for key in keys if len({_shown(setting, key) for setting in settings}) > 1]


def _shown(setting: dict[str, Any], key: str) -> str:
    value = setting.get(key, "-")
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _summary(values: list[float]) -> str:
    if len(values) < 2:
        return measured(values[0]) if values else "-"
    return f"{measured(statistics.fmean(values))} ± {statistics.stdev(values):.2g}"


def _remark(record: dict[str, Any]) -> str:
    remarks = [] if record["status"] == "finished" else [record["status"]]
    remarks += ["synthetic"] if record["data"]["synthetic"] else []
    return f" ({', '.join(remarks)})" if remarks else ""
