"""The RDDAC loader."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trainrig.data.location import given_or_demo
from trainrig.data.options import ARGS
from trainrig.data.splits import all_indices
from trainrig.datasets.croissant.loader import CroissantDataLoader
from trainrig.datasets.croissant.manifest import Manifest
from trainrig.datasets.croissant.view import View, view_from_config
from trainrig.datasets.rddac import demo
from trainrig.datasets.rddac.source import PUBLISHED_FIELDS, RDDACSource, published_view
from trainrig.errors import DataError
from trainrig.formatting import listed
from trainrig.io.tables import Kind
from trainrig.terminal import log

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
