"""Runs side by side: their scores, best first, and the settings in which they differ."""

import hashlib
import json
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, repeat
from typing import Any, Self

import numpy as np

from trainrig.config.formats import MODULE_ALIASES
from trainrig.config.overrides import flatten
from trainrig.config.schema import TrainerConfig
from trainrig.formatting import SHARES, measured, metric_name, metric_text, percent
from trainrig.runs.folder import Folder
from trainrig.runs.inventory import RecordInventory

NOT_COMPARED = ("name", "runs_dir", "run_dir", "report", "trust", "keep_modules", "format_version")
DATA_DIR, FINGERPRINT = "data_loader.args.data_dir", "data fingerprint"
ABSENT = "-"
REPEATS = ("seed", "data_loader.args.seed", "data_loader.args.fold")
"""Runs that differ in nothing else are repeats of one experiment."""
MOST_COLUMNS = 8
"""The most runs that get a column each. More get a row each, unless yet more options differ."""
NOT_READ_BY = (
    *("data_dir", "batch_size", "shuffle", "shuffle_block", "seed", "repeats", "augment"),
    *("num_workers", "start_method", "cache", "cache_gb"),
)
"""Loader arguments that have no say in which of a record's values are read."""


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]


@dataclass(frozen=True)
class Metric:
    """One score in a run's `run.json`."""

    split: str
    name: str
    unit: str
    maximised: bool

    @classmethod
    def score(cls, record: Mapping[str, Any], split: str) -> Self:
        """Return the metric that the run's task quotes first."""
        return cls(split, *(record["score"][key] for key in ("name", "unit", "maximised")))

    @classmethod
    def objective(cls, record: Mapping[str, Any], by_loss: bool = False) -> Self:
        """Return the metric that a finished run is ranked and tuned by: the one it monitored.

        The task's score stands in for the loss unless `by_loss`, since runs with another scaling
        or other class weights have losses that cannot be compared.
        """
        scores, best = record["scores"], record["best"]
        score = cls.score(record, "val" if "val" in scores else next(iter(scores)))
        split, _, name = best["monitor"].partition("/")
        if split != score.split or name == score.name or (name == "loss" and not by_loss):
            return score
        if name != "loss" and "maximised" not in best:  # Version 0.1 did not note the direction.
            return score
        return replace(score, name=name, unit="", maximised=best.get("maximised", False))

    def value(self, record: Mapping[str, Any]) -> float:
        """Return the score in a `run.json`, or NaN if it has none."""
        metrics = record.get("scores", {}).get(self.split, {}).get("metrics", {})
        return math.nan if metrics.get(self.name) is None else metrics[self.name]

    @property
    def in_words(self) -> str:
        return f"{self.split} {metric_name(self.name)}"

    @property
    def title(self) -> str:
        """Its name by its key. Optuna studies store this."""
        return f"{self.split} {self.name}" + (f" ({self.unit})" if self.unit else "")


@dataclass(frozen=True)
class HeldOut:
    """The records that a run was scored on. Scores on other records cannot be compared."""

    target: str
    ids: str
    """A digest of their ids."""
    values: str
    """A digest of the values that the run read from them."""
    location: str | None
    reading: str
    """The options that decide which values those are."""

    @classmethod
    def of(cls, run: Folder, split: str = "test") -> Self:
        """Describe the run's `split` or, if that is empty, the first of the others that is not."""
        record, inventory = run.record, RecordInventory.read(run)
        chosen = next(s for s in (split, "test", "val", "train") if inventory.sizes.get(s))
        mask = inventory.in_split(chosen)
        order = np.argsort(ids := inventory.ids[mask].astype(str))
        args = record["config"]["data_loader"]["args"]
        reading = {name: value for name, value in args.items() if name not in NOT_READ_BY}
        return cls(
            json.dumps(np.ravel(args.get("target")).tolist()),
            hashlib.sha256(json.dumps(ids[order].tolist()).encode()).hexdigest(),
            hashlib.sha256(inventory.digests[mask][order].tobytes()).hexdigest(),
            record["data"]["location"],
            json.dumps([reading, record["config"]["task"], inventory.row_hash], sort_keys=True),
        )

    def matches(self, other: "HeldOut") -> bool:
        """Runs with other inputs have read other values of a record, so then its place counts."""
        is_read_otherwise = self.location == other.location and self.reading != other.reading
        is_same_task = (self.target, self.ids) == (other.target, other.ids)
        return is_same_task and (self.values == other.values or is_read_otherwise)


def _are_alike(some: Sequence[HeldOut], others: Sequence[HeldOut]) -> bool:
    """Return whether two experiments were scored on the same records, fold for fold."""
    pairs = np.array([[one.matches(other) for other in others] for one in some])
    return bool(pairs.any(axis=0).all() and pairs.any(axis=1).all())


class Comparison:
    """Runs, grouped into experiments of repeats and ranked by their validation score.

    An experiment is a list of places in `runs`. It is ranked only among those that were scored on
    the same test records or, without any, on the same validation records.
    """

    def __init__(self, runs: Sequence[Folder], names: Sequence[str], by_loss: bool = False) -> None:
        self.runs, self.names = runs, names
        self.records = [run.record for run in runs]
        self.settings = differing_settings(self.records)
        self.keys = [key for key in self.settings if key not in REPEATS]
        scored = [record for record in self.records if record.get("scores")]
        objectives = [Metric.objective(record, by_loss) for record in scored]
        scores = [Metric.score(r, s) for s in ("val", "test", "train") for r in scored]
        self.metrics = [
            metric
            for metric in dict.fromkeys([*(m for m in objectives if m.split == "val"), *scores])
            if self._values(range(len(runs)), metric)
        ]
        experiments: dict[tuple[str, ...], list[int]] = {}
        for place in range(len(runs)):
            values = tuple(self.settings[key][place] for key in self.keys)
            experiments.setdefault(values, []).append(place)
        best_first = sorted(experiments.values(), key=self._rank)
        unscored = [places for places in best_first if not self._scored(places)]
        self.groups = self._grouped([places for places in best_first if self._scored(places)])
        """The experiments that can be ranked among each other, best first."""
        self.experiments = [*(places for group in self.groups for places in group), *unscored]
        self.ranks = [
            str(rank) if len(group) > 1 or len(self.groups) == 1 else ABSENT
            for group in self.groups
            for rank in range(1, len(group) + 1)
        ] + [ABSENT] * len(unscored)
        """Each experiment's rank in its group, as text."""

    def tables(self, is_sweep: bool = False) -> dict[str, Table]:
        """Return the scores, and a row per option. A sweep's few options stand by its scores."""
        is_crowded = len(self.runs) > max(MOST_COLUMNS, len(self.keys))
        if is_crowded or (is_sweep and len(self.keys) <= MOST_COLUMNS):
            return {"Scores": self._scores(self.keys)}
        order = [place for places in self.experiments for place in places]
        rows = [[key, *(values[n] for n in order)] for key, values in self.settings.items()]
        differences = Table(["setting", *(self.names[place] for place in order)], rows)
        return {"Scores": self._scores([]), "Settings that differ": differences}

    def cautions(self) -> list[str]:
        if len(self.groups) > 1:
            return [
                "The runs were scored on different records or targets, so they are not ranked "
                "against each other. Rows with the same set under 'scored on' can be compared."
            ]
        if self.groups and len(self._grouped(self.groups[0], "val")) > 1:
            return ["The runs share their test records, but not their validation records."]
        return []

    def _grouped(self, experiments: list[list[int]], split: str = "test") -> list[list[list[int]]]:
        """Group by the records of `split`, in the order in which the runs were given."""
        groups: list[tuple[list[HeldOut], list[list[int]]]] = []
        for places in experiments:
            own = [HeldOut.of(self.runs[place], split) for place in self._scored(places)]
            if group := next((found for theirs, found in groups if _are_alike(own, theirs)), None):
                group.append(places)
            else:
                groups.append((own, [places]))
        return sorted((group for _, group in groups), key=min)

    def _scored(self, places: Sequence[int]) -> list[int]:
        return [place for place in places if self.records[place].get("scores")]

    def _scores(self, keys: Sequence[str]) -> Table:
        scores = (m.in_words + (f" ({m.unit})" if m.unit else "") for m in self.metrics)
        header = ["rank", *scores, *keys, "runs"]
        rows = [
            [
                rank,
                *(_summary(metric, self._values(places, metric)) for metric in self.metrics),
                *(self.settings[key][places[0]] for key in keys),
                ", ".join(self.names[place] + _remark(self.records[place]) for place in places),
            ]
            for rank, places in zip(self.ranks, self.experiments, strict=True)
        ]
        if len(self.groups) > 1:
            names = [f"set {n}" for n, group in enumerate(self.groups, start=1) for _ in group]
            header.insert(1, "scored on")
            for row, name in zip(rows, chain(names, repeat(ABSENT)), strict=False):
                row.insert(1, name)
        return Table(header, rows)

    def _values(self, places: Sequence[int], metric: Metric) -> list[float]:
        values = (metric.value(self.records[place]) for place in places)
        return [value for value in values if math.isfinite(value)]

    def _rank(self, places: Sequence[int]) -> list[float]:
        """Less is better. Test scores break no tie between validation scores."""
        on_validation = [metric for metric in self.metrics if metric.split == "val"]
        return [
            statistics.fmean(values) * (-1 if metric.maximised else 1)
            if (values := self._values(places, metric))
            else math.inf
            for metric in on_validation or self.metrics
        ]


def differing_settings(records: Sequence[Mapping[str, Any]]) -> dict[str, list[str]]:
    """Return each run's value, as text, of each setting that differs. `records` are `run.json`s.

    These are no differences: a number or a module written another way, an empty or default value
    beside a key that an older run lacks, the arguments that only one of two classes has, and
    another path to the same data.
    """
    settings = [_settings_of(record) for record in records]
    shown = {}
    for key in dict.fromkeys(key for setting in settings for key in setting):
        holders = [setting for setting in settings if key in setting]
        block = _block_of(key)
        classes = {setting.get(f"{block}.type") for setting in holders}
        values: dict[str | None, set[str]] = {}
        for setting in settings:
            if (kind := setting.get(f"{block}.type")) in classes:
                # Two classes may share an argument, such as lr, but a module only goes with one.
                group = kind if key.endswith(".module") else None
                values.setdefault(group, set()).add(_comparable(setting.get(key)))
        if any(len(found) > 1 for found in values.values()):
            shown[key] = [_shown(setting.get(key, ABSENT)) for setting in settings]

    fingerprints = [record["data"]["fingerprint"][:12] for record in records]
    if len(set(fingerprints)) == 1:
        shown.pop(DATA_DIR, None)
    elif not any(key.startswith("data_loader.") for key in shown):
        shown[FINGERPRINT] = fingerprints
    return shown


def _block_of(key: str) -> str:
    """Return the `{module, type, args}` block whose class gives `key` its meaning."""
    if key.endswith(".type"):
        return _block_of(key.removesuffix(".type")) if ".args." in key else ""
    return key.rpartition(".args.")[0] or key.rpartition(".")[0]


def _settings_of(record: Mapping[str, Any]) -> dict[str, Any]:
    config = {key: value for key, value in record["config"].items() if key not in NOT_COMPARED}
    config["trainer"] = TrainerConfig().model_dump(mode="json") | config["trainer"]
    return {
        key: MODULE_ALIASES.get(value, value) if key.endswith(".module") else value
        for key, value in flatten(_numbered(config)).items()
        if value is not None
    }


def _numbered(value: Any) -> Any:
    """A list of blocks, such as transforms, becomes a mapping by position, as overrides name it."""
    if isinstance(value, list) and value and all(isinstance(entry, dict) for entry in value):
        value = dict(enumerate(value))
    return {k: _numbered(inner) for k, inner in value.items()} if isinstance(value, dict) else value


def _comparable(value: Any) -> str:
    if value is None or value is False or value == []:
        return ""
    if isinstance(value, list):
        return json.dumps([_comparable(entry) for entry in value])
    return _shown(int(value) if isinstance(value, float) and value.is_integer() else value)


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _summary(metric: Metric, values: list[float]) -> str:
    if len(values) < 2:
        return metric_text(metric.name, values[0]) if values else "-"
    mean, spread = statistics.fmean(values), statistics.stdev(values)
    is_share = metric.name in SHARES and mean <= 1
    scatter = percent(spread) if is_share else measured(spread, digits=2)
    return f"{metric_text(metric.name, mean)} ± {scatter}"


def _remark(record: Mapping[str, Any]) -> str:
    remarks = [] if record["status"] == "finished" else [record["status"]]
    remarks += ["synthetic"] if record["data"]["synthetic"] else []
    return f" ({', '.join(remarks)})" if remarks else ""
