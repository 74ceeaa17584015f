"""The per-scan columns that `where` and `split_by` go by: entities, and the data set's tables."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from trainrig.datasets.bids.entities import in_schema_order
from trainrig.datasets.bids.joining import entities_of
from trainrig.datasets.bids.relations import ID_COLUMNS, Relation, RelationField
from trainrig.datasets.bids.tree import BIDSFile, fetched
from trainrig.errors import DataError
from trainrig.io.tables import read_table


def table_fields(relations: Iterable[Relation]) -> dict[str, RelationField]:
    """Each column by its bare name, or as `sessions.age` if an earlier table has that name."""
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
    """The columns, and why each that is text although it looks like numbers is so."""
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
    """The name of each label as JSON, from the table that BIDS puts beside or above a mask."""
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
