"""Random tables, written by pyarrow, pandas and the standard library, read back the same."""

import csv
import gzip
import json
from datetime import date, datetime
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainrig.io.tables import read_table

LABELS = st.text("xyäß漢 ,;\"\n\t|'", max_size=4).map("x{}z".format)
CODES = st.integers(0, 999).map("{:04}".format)
COLUMNS = [
    (pa.int64(), st.integers(-(2**53), 2**53)),
    (pa.int8(), st.integers(-128, 127)),
    (
        pa.float64(),
        st.floats(allow_nan=False, allow_infinity=False, min_value=-1e15, max_value=1e15),
    ),
    (pa.float32(), st.floats(-1e6, 1e6, width=32)),
    (pa.bool_(), st.booleans()),
    (pa.string(), LABELS),
    (pa.string(), CODES),
    (pa.dictionary(pa.int8(), pa.string()), LABELS),
    (pa.date32(), st.dates(date(1900, 3, 1), date(9999, 12, 31))),
    (pa.timestamp("us"), st.datetimes(datetime(1900, 3, 1), datetime(9999, 12, 31))),
]


@st.composite
def tables(draw):
    rows = draw(st.integers(1, 8))
    columns = {"id": pa.array(draw(st.permutations(range(rows))))}
    for number, (type, cell) in enumerate(
        draw(st.lists(st.sampled_from(COLUMNS), min_size=1, max_size=4))
    ):
        rest = draw(st.lists(st.none() | cell, min_size=rows - 1, max_size=rows - 1))
        columns[f"c{number}"] = pa.array(draw(st.permutations([draw(cell), *rest])), type)
    return pa.table(columns)


def by_pyarrow(table):
    pq.write_table(table, "t.parquet", row_group_size=3)
    return "t.parquet"


def by_pandas(table):
    table.to_pandas().set_index("id").to_parquet("t.parquet")
    return "t.parquet"


def in_parts(table):
    Path("parts").mkdir(exist_ok=True)
    pq.write_table(table[:2], "parts/part-9.parquet")
    pq.write_table(table[2:], "parts/part-10.parquet", use_dictionary=False)
    return "parts"


def by_csv_module(table):
    with gzip.open("t.csv.gz", "wt", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, table.column_names)
        writer.writeheader()
        writer.writerows(table.to_pylist())
    return "t.csv.gz"


def by_pandas_as_csv(table):
    pd.DataFrame(table.to_pylist()).to_csv("t.tsv", sep="\t", index=False)
    return "t.tsv"


def as_json_lines(table):
    lines = [json.dumps(row, default=str) for row in table.to_pylist()]
    Path("t.jsonl").write_text("\n".join(lines))
    return "t.jsonl"


def comparable(value):
    if value is None or value == "" or value != value:
        return None
    return datetime(value.year, value.month, value.day) if type(value) is date else value


@pytest.mark.parametrize(
    "write", [by_pyarrow, by_pandas, in_parts, by_csv_module, by_pandas_as_csv, as_json_lines]
)
@settings(max_examples=15)
@given(tables())
def test_a_random_table_is_read_back_as_it_was_written(write, table):
    found = read_table(Path(write(table)), ["id"]).columns
    assert list(found) == table.column_names
    for name, column in found.items():
        assert list(map(comparable, column.tolist())) == list(
            map(comparable, table[name].to_pylist())
        )
