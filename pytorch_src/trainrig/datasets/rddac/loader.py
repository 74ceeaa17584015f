"""The source and the loader of RDDAC's and DDACS's experiments, which build on Croissant's."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from trainrig.data import Field
from trainrig.data.hdf5 import find_dataset
from trainrig.data.location import given_or_demo
from trainrig.data.options import ARGS
from trainrig.data.splits import all_indices
from trainrig.datasets.croissant import hdf5
from trainrig.datasets.croissant.loader import CroissantDataLoader
from trainrig.datasets.croissant.manifest import (
    MANIFEST_NAME,
    Manifest,
    View,
    ViewField,
    view_from_config,
)
from trainrig.datasets.croissant.source import CroissantSource
from trainrig.datasets.rddac import demo, layout
from trainrig.errors import ConfigError, DamagedRecordError, DataError
from trainrig.formatting import counted, listed, suggestion
from trainrig.io.tables import Kind
from trainrig.terminal import log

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


TEST_SHARE, VALIDATION_SHARE = 0.17, 0.2
"""Each comes to 3 of the 18 production runs: one for each oil type or blank-holder force."""
_FIXED_IN_A_RUN = {"geometry", "blankholder_force", "oil_type"}
_COLUMNS_THAT_TELL_THE_RUN = {"index", "category", "mean_punch_temp"}
_CHANNELS_THAT_TELL_THE_RUN = {"time", "punch_temp"}


class RDDACDataLoader(CroissantDataLoader):
    """Batches of a view of RDDAC or DDACS, with the fields as recorded but resampled to `length`.

    The published views need no manifest. Without `data_dir` it reads `./data` if that exists, and
    else synthetic demo data.

    Every production run (`category`) feeds all three official splits. So where the target is a
    process parameter that is fixed within a run, a split of whole runs is drawn instead, unless
    `allow_leaks` is set. Convex parts of release 1.0, whose forces are wrong, are refused without
    `allow_release_1`. The other arguments are those of `CroissantDataLoader`.

    Example:
        >>> import trainrig.datasets.rddac as rddac
        >>> loader = rddac.RDDACDataLoader("rddac", "force-curve", length=1000, batch_size=4)
        >>> next(iter(loader))["force_data"].shape
        torch.Size([4, 1000, 8])
    """

    source: RDDACSource
    source_class = RDDACSource

    def __init__(
        self,
        data_dir: str | Path | None = None,
        view: str | dict[str, Any] | None = "force-curve",
        *,
        columns: dict[str, Kind] | None = None,
        allow_release_1: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(data_dir, view, columns=columns, **options)
        self.allow_release_1 = allow_release_1
        given = self.options
        is_free = given.split_by is None and given.split_in_order is None
        if is_free and not given.allow_leaks and (target := self._target_fixed_in_a_run()):
            is_unset = given.validation_split in (None, "official")
            by_run = {
                "split_by": "category",
                "test_split": given.test_split or TEST_SHARE,
                "validation_split": VALIDATION_SHARE if is_unset else given.validation_split,
                "stratify": target if given.stratify is None else given.stratify,
            }
            self.options = given.model_copy(update=by_run)

    def find_data(self, data_dir: str | Path | None) -> Path:
        return super().find_data(given_or_demo(data_dir, demo.CACHED_NAME, demo.write_demo))

    def find_view(self, view: str | Mapping[str, Any] | None, manifest: Manifest | None) -> View:
        if manifest:
            return super().find_view(view, manifest)
        if isinstance(view, Mapping):
            return view_from_config(view, PUBLISHED_FIELDS)
        return PUBLISHED_FIELDS if view is None else published_view(view)

    def warn_of_traps(self) -> None:
        self._check_release(all_indices(self.splits))
        if not self._target_fixed_in_a_run():
            return
        inputs = [self.fields[name] for name in self.options.input_names]
        leaks = [field.name for field in inputs if field.name in _COLUMNS_THAT_TELL_THE_RUN]
        leaks += [c for field in inputs for c in field.channels if c in _CHANNELS_THAT_TELL_THE_RUN]
        if leaks:
            log.warning(
                f"These inputs tell which production run a part is from, and with it the target: "
                f"{listed(leaks)}."
            )
        if self.options.split_by == "category":
            log.info("Each production run is in one split, so the official split is not used.")
        elif self.options.split_in_order is None:
            log.warning(
                "Every production run feeds all three splits, so a model can score well by "
                "recognising the run. Without allow_leaks and split_by, it is tested on runs that "
                "it has not seen."
            )

    def warn_at_inference(self) -> None:
        super().warn_at_inference()
        self._check_release(self.indices)

    def _target_fixed_in_a_run(self) -> str | None:
        """Return a target that a model could predict by recognising the production run."""
        columns = self.source.columns.keys()
        if "category" not in columns or self.source.is_simulated:
            return None
        return min(_FIXED_IN_A_RUN & columns & set(self.options.target_names), default=None)

    def _check_release(self, indices: np.ndarray) -> None:
        if doubt := self.source.release_warning(indices, self.records.raw):
            if self.source.has_release_1_files and not self.allow_release_1:
                raise DataError(f"{doubt} {ARGS}.allow_release_1=true uses them all the same.")
            log.warning(doubt)
