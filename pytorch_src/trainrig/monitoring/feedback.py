"""Feedback: what records turned out to be, laid over the labels that their data has."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from trainrig.config.factory import find_class
from trainrig.config.schema import InferConfig, Spec, TrainConfig
from trainrig.data import Loader, Source
from trainrig.data.field import is_missing
from trainrig.data.record_table import BAD, GOOD, VERDICT, Amendment
from trainrig.errors import ConfigError, DataError
from trainrig.formatting import counted, listed, quoted
from trainrig.io.files import absolute
from trainrig.io.tables import Kind, ReadOptions
from trainrig.io.tables.log import FLAGGED
from trainrig.monitoring.outcomes import Sheet
from trainrig.predictor import Predictor
from trainrig.tasks import Anomaly, Curves, Task
from trainrig.terminal import log

NOTATION = ("encoding", "missing_values", "decimal_mark", "thousands_mark")
MOST_NAMED = 100
KINDS: dict[str, Kind] = {"U": "text", "O": "text", "f": "number", "b": "boolean"}


@dataclass(frozen=True)
class Feedback:
    """A file of feedback, and what is needed to understand it."""

    path: str
    task: Spec
    args: Mapping[str, Any]
    """The loader's options. The file is read in the notation that they name."""
    classes: Mapping[str, Collection[Any]]
    """The classes of each target, if a trained model knows them."""
    trains: bool
    """Whether records that cannot be learned from are withheld."""

    @classmethod
    def of_training(cls, config: TrainConfig) -> Self:
        return cls(str(config.feedback), config.task, config.data_loader.args, {}, trains=True)

    @classmethod
    def of_inference(cls, config: InferConfig, predictor: Predictor) -> Self | None:
        """Return the feedback that is given or, for the run's own records, that of its training."""
        task, args = predictor.specs["task"], predictor.specs["data_loader"].args
        if config.feedback is None:
            path = predictor.about.get("feedback") if config.data is None else None
            return cls(path, task, args, {}, trains=True) if path else None
        # The notation that the model keeps is that of its training files.
        args = {"id_column": args.get("id_column")} | config.data_loader.args
        classes = {
            name: predictor.scaling.categories(name) or () for name in predictor.recipe.targets
        }
        return cls(config.feedback, task, args, classes, trains=False)

    def apply_to(self, loader: Loader) -> None:
        """Correct the labels of a loader that has just been opened, or add them."""
        source, targets = loader.source, loader.options.target_names
        task = find_class(self.task, Task, "task")
        if issubclass(task, Anomaly | Curves):
            amendment = self._verdicts(source)
        else:
            made = loader.draft_recipe.needs(targets) != set(targets)
            others = [
                name for name in targets if name not in source.columns and name in source.fields
            ]
            if made or others or not targets:
                cause = f"{quoted(targets)} cannot be typed into a table" if targets else "has none"
                raise ConfigError(
                    f"it corrects a target that is a column, and {cause}.", "feedback"
                )
            amendment = self._targets(source, targets)
        source.record_table = replace(source.record_table, unlisted=source.unlisted).amended(
            amendment
        )
        for stale in ("selection", "assigned"):
            vars(loader).pop(stale, None)

    def _verdicts(self, source: Source) -> Amendment:
        normal = self.task.args.get("normal") or {}
        labels = {name: source.columns[name] for name in normal if name in source.columns}
        sheet = self._open(source, dict.fromkeys(normal))
        verdicts = sheet.verdicts(normal, labels)
        agreed = _Agreed.of(sheet, {VERDICT: verdicts}, verdicts != 0, source)
        column = np.zeros(len(source), np.int8)
        column[agreed.places] = agreed.values[VERDICT]
        good, bad = (int((column == verdict).sum()) for verdict in (GOOD, BAD))
        log.info(f"Feedback: {counted(good, 'good record')} and {counted(bad, 'fault')}.")
        withheld = np.zeros(len(source), bool)
        if self.trains and FLAGGED in source.columns:
            withheld = (source.columns[FLAGGED] == 1) & (column == 0)
            _warn_of("Left out, since they were flagged and have no feedback", source, withheld)
        return Amendment({VERDICT: column}, withheld, agreed.account())

    def _targets(self, source: Source, targets: Collection[str]) -> Amendment:
        had = {name: source.columns[name] for name in targets if name in source.columns}
        had = {name: column for name, column in had.items() if not is_missing(column).all()}
        kinds = {name: self._kind(name, had.get(name)) for name in targets}
        sheet = self._open(source, kinds)
        found = {
            name: sheet.values(name, self._classes(name, had.get(name)), len(targets) == 1)
            for name in targets
        }
        cells = {name: values for name, values in found.items() if values is not None}
        if not cells:
            raise DataError(
                f"{sheet.table.path} has no column {quoted(targets)}, but "
                f"{listed(sheet.table.names)}. Name the column of true values as the target."
            )
        is_given = np.any([~is_missing(values) for values in cells.values()], axis=0)
        agreed = _Agreed.of(sheet, cells, is_given, source)
        columns = {name: _laid_over(had.get(name), agreed, name, sheet) for name in cells}
        for name in [] if self.trains else sorted(kinds.keys() - {*columns, *source.columns}):
            columns[name] = np.full(len(source), "" if kinds[name] == "text" else np.nan)
        changed = np.zeros(len(source), bool)
        for name in had.keys() & columns.keys():
            changed |= (had[name] != columns[name]) & ~is_missing(had[name])
        note = f", and corrects {changed.sum():,} ({listed(source.ids[changed], 5)})"
        records = counted(len(agreed.places), source.noun)
        log.info(f"Feedback: it gives {quoted(cells)} for {records}{note * bool(changed.any())}.")
        withheld = np.zeros(len(source), bool)
        if self.trains:
            withheld = np.any([is_missing(column) for column in columns.values()], axis=0)
            _warn_of(f"Left out, since they have no {quoted(columns)}", source, withheld)
            for name in columns.keys() - had.keys():  # Gaps have made whole numbers fractions.
                if agreed.values[name].dtype.kind in "ib":
                    columns[name] = np.nan_to_num(columns[name]).astype(agreed.values[name].dtype)
        return Amendment(columns, withheld, agreed.account())

    def _open(self, source: Source, kinds: Mapping[str, Kind | None]) -> Sheet:
        options = ReadOptions.of(**{key: self.args[key] for key in NOTATION if key in self.args})
        id_name = self.args.get("id_column")
        return Sheet.open(absolute(self.path), source.ids, id_name, kinds, options)

    def _kind(self, name: str, column: np.ndarray | None) -> Kind | None:
        if column is not None:
            return KINDS.get(column.dtype.kind)
        return (
            KINDS.get(np.array(self.classes[name]).dtype.kind) if self.classes.get(name) else None
        )

    def _classes(self, name: str, column: np.ndarray | None) -> list[Any]:
        known = list(self.classes.get(name, ()))
        if column is None or column.dtype.kind not in "UO":
            return known
        return known + np.unique(column).tolist()


@dataclass(frozen=True)
class _Agreed:
    """The outcomes of the records on which a file does not contradict itself."""

    path: Path
    count: int
    """The number of all records."""
    places: np.ndarray
    ids: np.ndarray
    values: dict[str, np.ndarray]
    unknown: np.ndarray
    contradicted: np.ndarray

    @classmethod
    def of(
        cls, sheet: Sheet, cells: Mapping[str, np.ndarray], is_given: np.ndarray, source: Source
    ) -> "_Agreed":
        path, rows = sheet.table.path, np.flatnonzero(is_given & (sheet.places >= 0))
        places, firsts, owners = np.unique(sheet.places[rows], True, True)
        differs = np.zeros(len(rows), bool)
        for column in cells.values():
            own, first = column[rows], column[rows[firsts]][owners]
            differs |= (own != first) & ~(is_missing(own) & is_missing(first))
        is_kept = np.bincount(owners, differs, len(places)) == 0
        unknown = np.unique(sheet.table.ids[is_given & (sheet.places < 0)])
        if len(unknown):
            ids = f"{counted(len(unknown), 'id')} ({listed(unknown)})"
            log.warning(f"In {path}, but not in the data: {ids}.")
        if len(contradicted := source.ids[places[~is_kept]]):
            log.warning(
                f"{path} contradicts itself on {counted(len(contradicted), source.noun)} "
                f"({listed(contradicted)}), so its rows on those are ignored."
            )
        values = {name: column[rows[firsts[is_kept]]] for name, column in cells.items()}
        places = places[is_kept]
        return cls(path, len(source), places, source.ids[places], values, unknown, contradicted)

    def account(self) -> dict[str, Any]:
        """Return the entry of `run.json`. Its digest is of what counts, however it was written."""
        order = np.argsort(self.ids, kind="stable")
        content = [column[order].tolist() for column in (self.ids, *self.values.values())]
        return {
            "location": str(self.path),
            "digest": hashlib.sha256(repr(content).encode()).hexdigest()[:16],
            "records": len(self.places),
            "unknown_ids": self.unknown[:MOST_NAMED].tolist(),
            "contradictions": self.contradicted[:MOST_NAMED].tolist(),
        }


def _laid_over(column: np.ndarray | None, agreed: _Agreed, name: str, sheet: Sheet) -> np.ndarray:
    """Return the data's `column` with the feedback in it, or the feedback with empty cells."""
    values = agreed.values[name]
    is_text, is_given = values.dtype.kind in "UO", ~is_missing(values)
    if column is None:
        column = np.full(agreed.count, "" if is_text else np.nan)
    elif column.dtype.kind in "UO" and not is_text:
        values = np.char.mod("%g", values)
    elif is_text and column.dtype.kind not in "UO":
        raise DataError(f"'{name}' holds numbers, but {sheet.table.path} gives text for it.")
    elif not is_text and (values[is_given] == values[is_given].astype(column.dtype)).all():
        values = np.nan_to_num(values).astype(column.dtype)
    merged = column.astype(np.result_type(column, values))
    merged[agreed.places[is_given]] = values[is_given]
    return merged


def _warn_of(what: str, source: Source, is_meant: np.ndarray) -> None:
    if len(ids := source.ids[is_meant]):
        log.warning(f"{what}: {counted(len(ids), source.noun)} ({listed(ids, 5)}).")
