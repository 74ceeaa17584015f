"""The RDDAC loader."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainrig.data.location import given_or_demo
from trainrig.data.splits import all_indices
from trainrig.datasets.croissant.loader import CroissantDataLoader
from trainrig.datasets.croissant.manifest import Manifest
from trainrig.datasets.croissant.view import View, view_from_config
from trainrig.datasets.rddac import demo
from trainrig.datasets.rddac.source import PUBLISHED_FIELDS, RDDACSource, published_view
from trainrig.formatting import listed
from trainrig.io.tables import Kind
from trainrig.terminal import log

_SETTINGS = {"category", "geometry", "blankholder_force", "oil_type"}
_GIVE_SETTINGS_AWAY = {"index", "category", "mean_punch_temp"}
_CHANNELS_THAT_DO = {"time", "punch_temp"}


class RDDACDataLoader(CroissantDataLoader):
    """RDDAC or DDACS. It yields a view's fields as recorded, resampled to `length`.

    The published views need no manifest. Without `data_dir` it reads `./data` if that exists,
    and else synthetic demo data. The arguments are those of `CroissantDataLoader`.
    """

    source: RDDACSource
    source_class = RDDACSource

    def __init__(
        self,
        data_dir: str | Path | None = None,
        view: str | dict[str, Any] | None = "force-curve",
        *,
        columns: dict[str, Kind] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(data_dir, view, columns=columns, **options)

    def find_data(self, data_dir: str | Path | None) -> Path:
        return super().find_data(given_or_demo(data_dir, demo.CACHED_NAME, demo.write_demo))

    def find_view(self, view: str | Mapping[str, Any] | None, manifest: Manifest | None) -> View:
        if manifest:
            return super().find_view(view, manifest)
        if isinstance(view, Mapping):
            return view_from_config(view, PUBLISHED_FIELDS)
        return PUBLISHED_FIELDS if view is None else published_view(view)

    def warn_of_traps(self) -> None:
        source, raw = self.source, self.records.raw
        used = all_indices(self.splits)
        if doubt := source.release_warning(used, raw):
            log.warning(doubt)
        if source.is_simulated or not _SETTINGS & set(self.options.target_names):
            return
        inputs = [self.fields[name] for name in self.options.input_names]
        leaks = [field.name for field in inputs if field.name in _GIVE_SETTINGS_AWAY]
        leaks += [c for field in inputs for c in field.channels if c in _CHANNELS_THAT_DO]
        if leaks:
            log.warning(
                f"These inputs tell which production run a part is from, and with it the target: "
                f"{listed(leaks)}."
            )
        if self.options.split_by is None:
            log.warning(
                "Every production run feeds all three splits, so a model can score well by "
                "recognising the run. To test on runs that it has not seen, set "
                "data_loader.args.split_by=category, with a test_split and a validation_split."
            )
