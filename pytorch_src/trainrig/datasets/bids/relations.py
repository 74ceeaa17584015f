"""The participants, sessions and scans tables of a BIDS data set, as columns for each record."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from trainrig.datasets.bids.tree import BIDSFile, Tree, entities_of, fetched, in_schema_order
from trainrig.errors import ConfigError, DataError
from trainrig.formatting import listed, suggestion
from trainrig.io.tables import Kind, ReadOptions, Table, read_table

ID_COLUMNS = {"participants": "participant_id", "sessions": "session_id", "scans": "filename"}
_PREFIXES = {"participants": "sub-", "sessions": "ses-"}
_NO_VALUE = ("n/a", "")
AS_IN_BIDS = ReadOptions(table_rules=1)
"""A record gives a date as its text, and `007` as a number."""


@dataclass(frozen=True)
class Row:
    """One row of a table, which can be read as numbers or as the text that was written."""

    typed: Table
    written: Table
    """The same table, with every cell as text."""
    number: int

    def value(self, column: str, as_text: bool) -> Any:
        """Return the cell's value, or None if there is no such column or the cell is `n/a`."""
        if column not in self.written.columns:
            return None
        text = str(self.written.columns[column][self.number])
        if text in _NO_VALUE or as_text:
            return None if text in _NO_VALUE else text
        advice = f"Write n/a for a missing value, or pass as_text=['{column}']."
        if column in self.typed.doubts:
            raise DataError(f"{self.typed.doubts[column]} {advice}")
        value = self.typed.columns[column][self.number].item()
        if isinstance(value, float) and math.isnan(value):
            raise DataError(
                f"{self.typed.locate(self.number)}: '{text}' in column '{column}' is not a number. "
                f"{advice}"
            )
        return value


class Relation:
    """All tables of one kind, such as every `sessions.tsv`. They are read on first use."""

    def __init__(self, name: str, tree: Tree) -> None:
        self.name = name
        self.tables = [
            file
            for file in tree.files
            if (file.entities["suffix"], file.entities["extension"]) == (name, ".tsv")
            and "datatype" not in file.entities
        ]

    @cached_property
    def rows(self) -> dict[Any, list[Row]]:
        """The rows, by the subject, the (subject, session) or the file that they describe."""
        rows: dict[Any, list[Row]] = defaultdict(list)
        for file in self.tables:
            for id, row in _read(file.path, self.name):
                if self.name == "scans":
                    rows[file.path.parent / id].append(row)
                elif self.name == "participants":
                    rows[id].append(row)
                else:  # A record without a session has all of its subject's as candidates.
                    for session in (id, None):
                        rows[file.entities.get("subject"), session].append(row)
        return dict(rows)

    @cached_property
    def columns(self) -> list[str]:
        tables = (row.written for rows in self.rows.values() for row in rows)
        return list(dict.fromkeys(name for table in tables for name in table.columns))

    def rows_for(self, files: Sequence[BIDSFile]) -> list[Row]:
        """The rows that describe any of one record's `files`."""
        subjects, sessions = (
            {file.entities[name] for file in files if name in file.entities}
            for name in ("subject", "session")
        )
        keys: dict[str, Any] = {
            "participants": subjects,
            "sessions": [(sub, ses) for sub in subjects for ses in sessions or [None]],
            "scans": dict.fromkeys(file.path for file in files),
        }
        return [row for key in keys[self.name] for row in self.rows.get(key, ())]


@dataclass(frozen=True)
class RelationField:
    """One column of a `Relation`. With `reference`, only rows about that reference's file count."""

    relation: Relation
    column: str
    reference: str | None = None
    as_text: bool = False

    def value_for(self, files: Mapping[str, BIDSFile]) -> Any:
        """Return the value for the record that has these `files`, or None. Two are an error."""
        described = [files[self.reference]] if self.reference else list(files.values())
        rows = self.relation.rows_for(described)
        found = {row.value(self.column, self.as_text): row for row in rows}
        found.pop(None, None)
        if len(found) > 1:
            places = (f"{value!r} ({r.typed.locate(r.number)})" for value, r in found.items())
            name = f"{self.relation.name}.{self.column}"
            advice = f" Say whose it is, as in '{next(iter(files))}:{name}'." * (len(described) > 1)
            raise DataError(
                f"'{name}' is ambiguous for {listed(file.path.name for file in described)}: it "
                f"could be {listed(places)}.{advice}"
            )
        return next(iter(found), None)


def find_field(
    written: str, relations: Mapping[str, Relation], references: Sequence[str], as_text: bool
) -> RelationField:
    """Find the column that is written as `age`, `participants.age` or `T1w:scans.acq_time`."""
    reference, colon, name = written.partition(":")
    if not colon or reference not in references:
        reference, name = "", written
    prefix, _, column = name.partition(".")
    if prefix not in relations or not column:
        prefix, column = "", name
    holders = [r for r in relations.values() if prefix in ("", r.name) and column in r.columns]
    if len(holders) > 1:
        choices = listed(f"'{relation.name}.{column}'" for relation in holders)
        raise ConfigError(f"'{written}' is ambiguous. Write one of {choices}.", "fields")
    if not holders:
        known = [
            f"{r.name}.{c}" if "." in name else c for r in relations.values() for c in r.columns
        ]
        raise ConfigError(f"no table has a column '{name}'. {suggestion(name, known)}", "fields")
    return RelationField(holders[0], column, reference or None, as_text)


def _read(path: Path, relation: str) -> Iterator[tuple[str, Row]]:
    id_column, prefix = ID_COLUMNS[relation], _PREFIXES.get(relation, "")
    typed = read_table(fetched(path), [id_column], {}, options=AS_IN_BIDS)
    kinds: dict[str, Kind] = dict.fromkeys(typed.columns, "text")
    written = read_table(path, [id_column], kinds, options=AS_IN_BIDS)
    for number, id in enumerate(map(str, typed.ids)):
        if not id.startswith(prefix):
            raise DataError(
                f"{typed.locate(number)}: the {id_column} '{id}' should be the name of a folder, "
                f"such as {prefix}01."
            )
        yield id.removeprefix(prefix).replace("\\", "/"), Row(typed, written, number)


def table_fields(relations: Iterable[Relation]) -> dict[str, RelationField]:
    """Return each column by its name, or as `sessions.age` if an earlier table has that name."""
    fields: dict[str, RelationField] = {}
    for relation in relations:
        for column in relation.columns:
            if column not in ID_COLUMNS.values():
                name = f"{relation.name}.{column}" if column in fields else column
                fields[name] = RelationField(relation, column)
    return fields


def columns_for(
    files: Sequence[BIDSFile], fields: Mapping[str, RelationField]
) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Return the table columns and entities of `files`, for `where` and `split_by`.

    The second result explains, for each column of numbers with stray text, why it is read as text.
    """
    columns, doubts = {}, {}
    for name, field in fields.items():
        try:
            columns[name] = _as_column([field.value_for({"": file}) for file in files])
        except DataError as error:
            as_text = RelationField(field.relation, field.column, as_text=True)
            columns[name] = _as_column([as_text.value_for({"": file}) for file in files])
            doubts[name] = str(error).partition(" Write n/a")[0]
    # The entity `split` numbers the parts of a long recording, and is no training split.
    for name in in_schema_order(entities_of(files) - {"split"}):
        columns[name] = _as_column([file.entities.get(name) for file in files])
    return columns, doubts


def label_names(mask: BIDSFile) -> str:
    """Return each label's name as JSON, from the table that BIDS puts beside or above a mask."""
    names = {}
    if path := mask.nearest(".tsv"):
        table = read_table(fetched(path), ["index"], {"index": "integer", "name": "text"})
        table.require(["name"], "BIDS")
        names = dict(
            zip(map(str, table.keys.tolist()), table.columns["name"].tolist(), strict=True)
        )
    return json.dumps(names)


def _as_column(values: list[Any]) -> np.ndarray:
    is_text = any(isinstance(value, str) for value in values) or set(values) == {None}
    if is_text:
        return np.array(["" if value is None else str(value) for value in values])
    return np.array([np.nan if value is None else value for value in values])
