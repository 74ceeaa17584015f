"""The source of RDDAC's and DDACS's experiments, which builds on the Croissant source."""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from typing import Any

import h5py
import numpy as np

from trainrig.data import Field
from trainrig.data.hdf5 import find_dataset
from trainrig.datasets.croissant import hdf5
from trainrig.datasets.croissant.manifest import MANIFEST_NAME
from trainrig.datasets.croissant.source import CroissantSource
from trainrig.datasets.croissant.view import View, ViewField
from trainrig.datasets.rddac import demo, layout
from trainrig.errors import ConfigError, DamagedRecordError
from trainrig.formatting import counted, listed, suggestion

ROWS_OF_FIRST_CONVEX_IN_RELEASE_1 = 720
WRONG_IN_RELEASE_1 = {"force/data", "mean_punch_temp"}
PUBLISHED_FIELDS = {name: ViewField(path) for name, path in layout.PATHS.items()}


def published_view(name: str) -> View:
    """Return one of RDDAC's published views, for a folder without a manifest."""
    if name not in layout.VIEWS:
        raise ConfigError(
            f"view '{name}' not found, and the data has no {MANIFEST_NAME} to look it up in. "
            f"{suggestion(name, layout.VIEWS)}",
            "data_loader.args.view",
        )
    return {field: PUBLISHED_FIELDS[field] for field in layout.VIEWS[name]}


class RDDACSource(CroissantSource):
    """A Croissant source that knows RDDAC's units, its incomplete parts and its faulty release."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # DDACS, which shares the layout, has other columns and gives its force in N.
        self.is_simulated = "curvature_radius" in self.columns
        self.column_units = {} if self.is_simulated else layout.COLUMN_UNITS
        self.planted_faults = demo.planted_faults(self.location) if self.location else {}
        columns = {
            name: np.char.lower(values)
            if name in layout.LOWER_CASE_COLUMNS and values.dtype.kind == "U"
            else values
            for name, values in self.columns.items()
        }
        ids = self.table.keys if self.table else self.ids  # Experiments go by number.
        self.record_table = replace(self.record_table, ids=ids, columns=columns)

    def describe(self, name: str, dataset: h5py.Dataset) -> Field:
        """Describe a dataset. One that names no channels is taken to have the published ones."""
        field = super().describe(name, dataset)
        published = layout.TABLES.get(self.view[name].path or "", {})
        if field.channels or field.shape[-1:] != (len(published),):
            return field
        return replace(field, channels=tuple(published), units=tuple(published.values()))

    def leave_out_unmeasured(
        self, indices: np.ndarray, names: Collection[str]
    ) -> tuple[np.ndarray, list[str]]:
        """Drop the parts that by the table lack one of `names`. Return the rest, and messages."""
        groups = {(part.path or "").split("/")[0] for n, part in self.view.items() if n in names}
        omissions = []
        for group, flag in layout.FLAG_OF_GROUP.items():
            if group in groups and flag in self.columns:
                lacking = self.columns[flag][indices] == 0
                if len(ids := self.ids[indices[lacking]]):
                    omissions.append(
                        f"Left out {counted(len(ids), 'part')} without {group} data "
                        f"({flag} is false): {listed(ids, 10)}."
                    )
                indices = indices[~lacking]
        return indices, omissions

    def release_warning(self, indices: np.ndarray, names: Collection[str]) -> str | None:
        """Return a warning if the convex parts' `names` may be those of release 1.0."""
        read = {self.view[n].path or self.view[n].column if n in self.view else n for n in names}
        if self.is_simulated or self.ids.dtype.kind != "i" or not read & WRONG_IN_RELEASE_1:
            return None
        if not (self.ids[indices] >= layout.FIRST_CONVEX_ID).any():
            return None
        rows = self._rows_of_first_convex
        if self.has_release_1_files:
            evidence = f"Experiment {layout.FIRST_CONVEX_ID} has {rows} force rows, as in"
        elif rows is None and self.manifest and self.manifest.version in ("1.0", "1.0.0"):
            evidence = "The manifest is that of"
        else:
            return None
        return (
            f"{evidence} RDDAC release 1.0, in which convex parts have the wrong forces and punch "
            "temperatures. Fetch release 2.0 with `rddac download`."
        )

    @property
    def has_release_1_files(self) -> bool:
        """Whether the files prove to be of release 1.0. An old manifest alone proves nothing."""
        return self._rows_of_first_convex == ROWS_OF_FIRST_CONVEX_IN_RELEASE_1

    @cached_property
    def _rows_of_first_convex(self) -> int | None:
        is_first = self.ids == layout.FIRST_CONVEX_ID
        for index in np.flatnonzero(is_first & self.members.present).tolist():
            try:
                with hdf5.open_hdf5(self.members[index]) as file:
                    # Processed files are cut to one length, and so tell nothing.
                    is_raw = len(table := find_dataset(file, "force/data")) != 600
                    return len(table) if is_raw else None
            except DamagedRecordError:
                break
        return None
