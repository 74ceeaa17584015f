"""Tables in CSV, Parquet, JSON Lines and Excel files, read into NumPy columns. Not public."""

from trainrig.io.tables.dates import as_dates as as_dates
from trainrig.io.tables.file import open_text as open_text
from trainrig.io.tables.header import folded as folded
from trainrig.io.tables.ids import canonical_id as canonical_id
from trainrig.io.tables.opening import is_table as is_table
from trainrig.io.tables.opening import open_table as open_table
from trainrig.io.tables.opening import read_table as read_table
from trainrig.io.tables.options import Kind as Kind
from trainrig.io.tables.options import ReadOptions as ReadOptions
from trainrig.io.tables.parquet import find_parts as find_parts
from trainrig.io.tables.table import Table as Table
