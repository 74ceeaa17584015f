"""Tables in CSV, Parquet, JSON Lines and Excel files, read into NumPy columns."""

from trainrig.io.tables.dates import as_dates
from trainrig.io.tables.ids import canonical_id
from trainrig.io.tables.opening import is_table, open_table, read_table
from trainrig.io.tables.options import Kind, ReadOptions
from trainrig.io.tables.table import Table

__all__ = [
    "Kind",
    "ReadOptions",
    "Table",
    "as_dates",
    "canonical_id",
    "is_table",
    "open_table",
    "read_table",
]
