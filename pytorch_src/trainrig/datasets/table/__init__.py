"""One table, with a row for each record."""

from trainrig.datasets.table.loader import TableDataLoader

__all__ = ["TableDataLoader"]
