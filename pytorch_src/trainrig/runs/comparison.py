"""Runs side by side: their scores, best first, and the settings in which they differ."""

import json
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from trainrig.config.formats import MODULE_ALIASES
from trainrig.config.layers import flatten
from trainrig.config.schema import TrainerConfig
from trainrig.formatting import measured
from trainrig.runs.folder import Folder

NOT_COMPARED = ("name", "runs_dir", "run_dir", "report", "trust", "format_version")
DATA_DIR, FINGERPRINT = "data_loader.args.data_dir", "data fingerprint"
ABSENT = "-"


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
    """The `{module, type, args}` block whose class gives `key` its meaning."""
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


REPEATS = ("seed", "data_loader.args.seed", "data_loader.args.fold")
"""Runs that differ in nothing else are repeats of one experiment."""
MOST_COLUMNS = 8
"""Of runs side by side. More runs get a row each, unless yet more settings differ."""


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
        """The metric that the run's task quotes first."""
        return cls(split, *(record["score"][key] for key in ("name", "unit", "maximised")))

    @classmethod
    def objective(cls, record: Mapping[str, Any], by_loss: bool = False) -> Self:
        """The metric that a finished run is ranked and tuned by: the one that it monitored.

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
        """NaN if the run has none."""
        metrics = record.get("scores", {}).get(self.split, {}).get("metrics", {})
        return math.nan if metrics.get(self.name) is None else metrics[self.name]

    @property
    def title(self) -> str:
        return f"{self.split} {self.name}" + (f" ({self.unit})" if self.unit else "")


class Comparison:
    """Runs, grouped into experiments of repeats and ranked by their validation score."""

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
        self.experiments = sorted(experiments.values(), key=self._rank)
        """The places of each experiment's runs, best experiment first."""

    def tables(self, is_sweep: bool = False) -> dict[str, Table]:
        """The scores, and a row per setting. A sweep's few settings stand beside its scores."""
        is_crowded = len(self.runs) > max(MOST_COLUMNS, len(self.keys))
        if is_crowded or (is_sweep and len(self.keys) <= MOST_COLUMNS):
            return {"Scores": self._scores(self.keys)}
        order = [place for places in self.experiments for place in places]
        rows = [[key, *(values[n] for n in order)] for key, values in self.settings.items()]
        differences = Table(["setting", *(self.names[place] for place in order)], rows)
        return {"Scores": self._scores([]), "Settings that differ": differences}

    def cautions(self) -> list[str]:
        locations = {(r["data"]["location"], r["data"]["fingerprint"]) for r in self.records}
        if len({location for location, _ in locations}) > 1 and len({f for _, f in locations}) > 1:
            return ["The runs read different data, so their scores may not be comparable."]
        return []

    def _scores(self, keys: Sequence[str]) -> Table:
        rows = [
            [
                str(rank),
                *(_summary(self._values(places, metric)) for metric in self.metrics),
                *(self.settings[key][places[0]] for key in keys),
                ", ".join(self.names[place] + _remark(self.records[place]) for place in places),
            ]
            for rank, places in enumerate(self.experiments, start=1)
        ]
        return Table(["rank", *(metric.title for metric in self.metrics), *keys, "runs"], rows)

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


def _summary(values: list[float]) -> str:
    if len(values) < 2:
        return measured(values[0]) if values else "-"
    return f"{measured(statistics.fmean(values))} ± {measured(statistics.stdev(values), digits=2)}"


def _remark(record: Mapping[str, Any]) -> str:
    remarks = [] if record["status"] == "finished" else [record["status"]]
    remarks += ["synthetic"] if record["data"]["synthetic"] else []
    return f" ({', '.join(remarks)})" if remarks else ""
