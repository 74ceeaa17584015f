"""Feedback: what records turned out to be, laid over the labels that their data has.

`Sheet` reads the file as people write it, and `Feedback` amends a loader's `RecordTable` with it.
"""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Self

import numpy as np

from trainrig.config.factory import find_class
from trainrig.config.schema import InferConfig, Spec, TrainConfig
from trainrig.data import Loader, Source
from trainrig.data.field import is_missing
from trainrig.data.record_table import BAD, GOOD, VERDICT, Amendment, matching_rows, places_among
from trainrig.errors import ConfigError, DataError
from trainrig.formatting import counted, listed, quoted
from trainrig.io.files import absolute
from trainrig.io.tables import Kind, ReadOptions, Table, canonical_id, folded, open_table
from trainrig.io.tables.header import OFFER_NAMES
from trainrig.io.tables.log import FLAGGED
from trainrig.predictor import Predictor
from trainrig.tasks import Anomaly, Curves, Task
from trainrig.terminal import log

NOTATION = ("encoding", "missing_values", "decimal_mark", "thousands_mark")
MOST_NAMED = 100
KINDS: dict[str, Kind] = {"U": "text", "O": "text", "f": "number", "b": "boolean"}
_GOOD = "ok okay good fine normal pass passed io in_ordnung gut false_alarm false_positive no_fault"
_BAD = (
    "nok not_ok ng bad fault faulty defect defective anomaly anomalous abnormal fail failed scrap "
    "reject rejected broken nio nicht_in_ordnung schlecht true_positive confirmed missed"
)
_OPEN = "? ?? ??? unknown unsure unclear unchecked not_checked pending tbd n/a na"
WORDS = {
    word: verdict
    for verdict, words in ((GOOD, _GOOD), (BAD, _BAD), (0, _OPEN))
    for word in words.split()
} | {"": 0}
ANSWERS = {"true": 1, "yes": 1, "y": 1, "1": 1, "false": -1, "no": -1, "n": -1, "0": -1}
"""These mean nothing by themselves. They agree with the name of their column, or deny it."""
USUAL_NAMES = (
    *("feedback", "verdict", "outcome", "actual", "truth", "label", "result", "status"),
    *("target", "known_as"),
)
NEEDS_HEADER = "Name its columns in its first line, as in id,outcome."
TYPO = 0.8
"""A word that is this similar to a known one is taken for a slip of the hand."""


@dataclass(frozen=True)
class Sheet:
    """An opened file of feedback, and the record that each of its rows is about."""

    table: Table
    places: np.ndarray
    """Each row's record in the data, or -1."""

    @classmethod
    def open(
        cls,
        path: Path,
        ids: np.ndarray,
        id_name: str | None,
        kinds: Mapping[str, Kind | None],
        options: ReadOptions,
    ) -> "Sheet":
        """Open the file for the data's `ids`. `kinds` has the columns that may hold outcomes."""
        if not path.exists():
            raise ConfigError(f"there is no file {path}.", "feedback")
        declared = {name: kind for name, kind in kinds.items() if kind}

        def opened(id_names: Sequence[str]) -> Table:
            return open_table(path, id_names, declared, [], unique_ids=False, options=options)

        try:
            table = opened([id_name or "id", "id"])
        except DataError as error:
            raise DataError(str(error).replace(OFFER_NAMES, NEEDS_HEADER)) from error
        if table.id_column is None:
            if (_matches(np.array(table.names), ids) >= 0).any():
                raise DataError(f"{path} starts with a record, and not a header. {NEEDS_HEADER}")
            table = opened([_id_column(table, ids, kinds)])
        places = _matches(table.ids, ids)
        if len(places) and (places < 0).all():
            raise DataError(
                f"No id in {path} ({listed(table.ids, 3)}) is one of the data's ({listed(ids, 3)})."
            )
        return cls(table, places)

    def values(self, name: str, classes: Collection[Any], is_only: bool) -> np.ndarray | None:
        """Return the cells for the target `name`. Those of known `classes` get their spelling.

        The only target may also stand in a column of another name.
        """
        column = self._spelling(name) or (self._sole_column() if is_only else None)
        if column is None:
            return None
        self.table.refuse_doubts(column)
        cells = self.table.columns[column]
        if any(isinstance(label, str) for label in classes):
            cells = self._texts(column)  # The few classes that the file names may all be numbers.
        elif cells.dtype.kind not in "UO":
            return cells
        written, inverse, counts = np.unique(cells, return_inverse=True, return_counts=True)
        if not len(classes):  # Only the file has any, and their commonest spellings count.
            by_count = written[np.argsort(counts, kind="stable")].tolist()
            classes = list({folded(cell): cell for cell in by_count if cell.strip("?")}.values())
        spellings = {str(canonical_id(str(label))): str(label) for label in classes}  # 7 is 007.
        spellings |= {folded(str(label)): str(label) for label in classes}
        labels = [self._class_of(str(cell), spellings, classes, cells) for cell in written]
        if new := sorted(set(labels) - {"", *map(str, classes)}):
            log.warning(f"The feedback has classes of '{name}' that are new: {listed(new)}.")
        return np.array(labels, str)[inverse]

    def verdicts(self, normal: Mapping[str, Any], labels: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return `GOOD`, `BAD` or 0 for each row. `labels` are the data's columns in `normal`."""
        table = self.table
        names = list(map(self._spelling, normal))
        if not names or not all(names):
            return self._by_word(self._column_of_words(), normal, labels, is_label=False)
        if len(names) == 1 and table.columns[names[0]].dtype.kind in "UO":
            return self._by_word(names[0], normal, labels, is_label=True)
        columns = {key: table.columns[name] for key, name in zip(normal, names, strict=True)}
        is_good = matching_rows(normal, columns, len(table), key="task.args.normal", strict=False)
        is_empty = np.any([is_missing(cells) for cells in columns.values()], axis=0)
        return np.where(is_empty, 0, np.where(is_good, GOOD, BAD))

    def _spelling(self, name: str) -> str:
        """Return the file's own name for a column, or empty text if it has none."""
        return next((own for own in self.table.names if folded(own) == folded(name)), "")

    def _class_of(
        self, cell: str, spellings: Mapping[str, str], classes: Collection[Any], cells: np.ndarray
    ) -> str:
        word = folded(cell)
        if cell in classes or word in spellings:
            return cell if cell in classes else spellings[word]
        if WORDS.get(word) == 0:
            return ""
        self._refuse_typo(cell, spellings, cells)
        return cell

    def _by_word(
        self, name: str, normal: Mapping[str, Any], labels: Mapping[str, np.ndarray], is_label: bool
    ) -> np.ndarray:
        """Return each row's verdict by its word in a column. The data's own labels come first.

        An unknown word is an error, unless the column `is_label`: there it is a new kind of fault.
        """
        cells = self._texts(name)
        meanings = WORDS | _answers_under(name) | _labels_meanings(normal, labels)
        written, inverse = np.unique(cells, return_inverse=True)
        others = [str(cell) for cell in written if _word(str(cell)) not in meanings]
        for cell in others:
            self._refuse_typo(cell, {word: word for word in meanings if meanings[word] >= 0}, cells)
        if others and not is_label:
            raise DataError(
                f"{self._locate(others[0], cells)}: it is not clear whether '{others[0]}' in the "
                f"column '{name}' is a good record or a fault. Write ok or fault, or leave the "
                "cell empty. For yes and no, or 1 and 0, call the column ok or fault."
            )
        if others:
            log.warning(f"In the feedback, these count as faults: {quoted(others)}.")
        return np.array([meanings.get(_word(str(cell)), BAD) for cell in written], int)[inverse]

    def _column_of_words(self) -> str:
        """Return the column that says good or fault. Others may hold dates, names and comments."""
        names = self._other_columns()
        if "anomaly_score" in names:  # It is a copy of predictions.csv, with a column added.
            names = [name for name in names if name != "is_anomaly"]
        worded = [name for name in names if self._has_verdicts(name)]
        worded = [name for name in worded if name != "known_as"] or worded
        usual = [name for name in worded or names if folded(name) in USUAL_NAMES]
        for found in (worded, usual, names):
            if len(found) == 1:
                return found[0]
        raise DataError(
            f"It is not clear which column of {self.table.path} says what the records turned out "
            f"to be: {listed(worded or names)}. Give it a column 'outcome' with ok or fault."
        )

    def _has_verdicts(self, name: str) -> bool:
        meanings = WORDS | _answers_under(name)
        written, counts = np.unique(self._texts(name), return_counts=True)
        verdicts = np.array([meanings.get(_word(str(cell)), np.nan) for cell in written])
        return bool(counts[np.abs(verdicts) == 1].sum() > counts[np.isnan(verdicts)].sum())

    def _sole_column(self) -> str | None:
        names = self._other_columns()
        names = [name for name in names if folded(name) in USUAL_NAMES] or names
        return names[0] if len(names) == 1 and not names[0].startswith("prediction") else None

    def _other_columns(self) -> list[str]:
        table = self.table
        table.load(table.names)
        others = {table.id_column, *table.bookkeeping_columns()}
        return [n for n in table.names if n not in others and table.kinds[n] != "date"]

    def _texts(self, name: str) -> np.ndarray:
        cells = self.table.columns[name]
        if cells.dtype.kind in "UO":
            return cells
        return np.where(is_missing(cells), "", np.char.mod("%.15g", cells.astype(float)))

    def _refuse_typo(self, cell: str, known: Mapping[str, str], cells: np.ndarray) -> None:
        word = folded(cell)
        close = get_close_matches(word.replace("0", "o"), known, n=1, cutoff=TYPO)
        # Neither `unsealed` beside `sealed` nor `grade_4` beside `grade_3` is a slip.
        if close and not word.endswith(close[0]) and not word[-1].isdigit():
            place = self._locate(cell, cells)
            raise DataError(f"{place}: '{cell}' is not known. Did you mean '{known[close[0]]}'?")

    def _locate(self, cell: str, cells: np.ndarray) -> str:
        return self.table.locate(int((cells == cell).argmax()))


@dataclass(frozen=True)
class Feedback:
    """The path of a file of feedback, with the run's task and options, which say how to read it."""

    path: str
    task: Spec
    args: Mapping[str, Any]
    """The loader's options. Those in `NOTATION` say how the file is written."""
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
        # The marks that the model keeps are those of its training files.
        args = {key: args[key] for key in ("id_column", "encoding") if key in args}
        args |= config.data_loader.args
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
        path, id_name = absolute(self.path), self.args.get("id_column")
        notation = {key: self.args[key] for key in NOTATION if key in self.args}
        if "encoding" in notation and _is_utf8(path):  # Another program has written this file.
            del notation["encoding"]
        return Sheet.open(path, source.ids, id_name, kinds, ReadOptions.of(**notation))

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
        """Return the entry of `run.json`. Its digest is of the outcomes, and not of the bytes."""
        order = np.argsort(self.ids, kind="stable")
        content = [column[order].tolist() for column in (self.ids, *self.values.values())]
        return {
            "location": str(self.path),
            "digest": hashlib.sha256(repr(content).encode()).hexdigest()[:16],
            "records": len(self.places),
            "unknown_ids": self.unknown[:MOST_NAMED].tolist(),
            "contradictions": self.contradicted[:MOST_NAMED].tolist(),
        }


def _is_utf8(path: Path) -> bool:
    try:
        return "\0" not in path.read_text("utf-8")
    except (OSError, UnicodeDecodeError):
        return False


def _laid_over(column: np.ndarray | None, agreed: _Agreed, name: str, sheet: Sheet) -> np.ndarray:
    """Return the data's `column` with the feedback in it, or the feedback with empty cells."""
    values = agreed.values[name]
    is_text, is_given = values.dtype.kind in "UO", ~is_missing(values)
    if column is None:
        column = np.full(agreed.count, "" if is_text else np.nan)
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


def _word(cell: str) -> str:
    """Return the form by which words are compared, in which `n.i.O.` is `nio`."""
    word = folded(cell)
    return word if word[:1].isdigit() else word.replace(".", "").replace("!", "")


def _answers_under(name: str) -> dict[str, int]:
    """Return what yes and no mean in a column that is called `ok` or `is_faulty?`, if anything."""
    verdict = WORDS.get(_word(name).rstrip("?").removeprefix("is_").removeprefix("was_"))
    return {answer: sign * verdict for answer, sign in ANSWERS.items()} if verdict else {}


def _labels_meanings(normal: Mapping[str, Any], labels: Mapping[str, np.ndarray]) -> dict[str, int]:
    """Return the verdict for each value of the label column, by the data and by `normal`."""
    if len(normal) != 1 or isinstance(good := next(iter(normal.values())), Mapping):
        return {}
    good = good if isinstance(good, list) else [good]
    if not all(isinstance(label, str) for label in good):
        return {}  # A bare 1 under another heading need not mean what it means in the data.
    seen = [np.unique(column) for column in labels.values()]
    faults = {_word(str(label)): BAD for found in seen for label in found if label != ""}
    return faults | {_word(label): GOOD for label in good}


def _id_column(table: Table, ids: np.ndarray, outcomes: Collection[str]) -> str:
    """Return the column whose cells are the data's ids, whatever it is called."""
    table.load(table.names)
    others = set(map(folded, (*outcomes, *table.bookkeeping_columns())))
    names = [name for name in table.names if table.kinds[name] in ("text", "integer")]
    names = [name for name in names if folded(name) not in others]
    counts = {name: len(set(_matches(table.columns[name], ids).tolist()) - {-1}) for name in names}
    best = [name for name in names if 2 * counts[name] > max(counts.values())]
    if len(best) != 1:
        raise DataError(
            f"It is not clear which column of {table.path} holds the ids ({listed(ids, 3)}): "
            f"{listed(best or table.names)}. Call that column 'id'."
        )
    return best[0]


def _matches(written: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Return the place of each id among the data's, or -1. `0042` is 42, and `a17` finds `A17`."""
    places = places_among(written, ids)
    if (is_left := places < 0).any():
        keys, firsts, counts = np.unique(_keys(ids), return_index=True, return_counts=True)
        loose = places_among(_keys(written[is_left]), keys)
        places[is_left] = np.where((loose >= 0) & (counts[loose] == 1), firsts[loose], -1)
    return places


def _keys(ids: np.ndarray) -> np.ndarray:
    if ids.dtype.kind in "iu":
        return ids.astype(str)
    return np.array([str(canonical_id(id.casefold())) for id in ids.tolist()], str)
