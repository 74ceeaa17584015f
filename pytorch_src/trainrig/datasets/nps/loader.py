"""The NPS loader."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from trainrig.data import Batch, Loader
from trainrig.data.batch import Gathered
from trainrig.data.location import given_or_demo
from trainrig.datasets.nps import demo
from trainrig.datasets.nps.batches import has_pyg, pyg_batch, torch_batch
from trainrig.datasets.nps.compat.dataset import GivenGraphs, NPSDataset
from trainrig.errors import ConfigError
from trainrig.formatting import listed
from trainrig.tasks.condensation.detector import NCOLS, NROWS, NTIME

_FOR_VALIDATION = ("batch_size", "shuffle", "num_workers", "use_torch_loader")


class SplitError(ConfigError, AssertionError):
    """Upstream's callers catch an `AssertionError` here."""


class NPSDataLoader(Loader):
    """Batches of event graphs, unscaled. Each pass over it is a new epoch.

    Without a `dataset`, the arguments from `source` to `labelled` build an `NPSDataset`. With
    `find_data` and no location it reads `./data` if that exists, and else synthetic demo data.
    Batches are PyG's, unless `use_torch_loader` is set or PyG is not installed.
    """

    NCOLS, NROWS, NTIME = NCOLS, NROWS, NTIME
    tied_to_data = ("paths", "max_files")

    def __init__(
        self,
        dataset: Any = None,
        shuffle: bool = True,
        batch_size: int = 32,
        validation_split: Any = 0.0,
        num_workers: int = 1,
        use_torch_loader: bool = False,
        *,
        source: str = "npy",
        feature_mode: str = "waveform",
        paths: Sequence[str | Path] | None = None,
        data_dir: str | Path | None = None,
        logger: logging.Logger | None = None,
        max_files: int | None = None,
        metadata: dict[str, Any] | None = None,
        labelled: bool = True,
        find_data: bool = False,
        **options: Any,
    ) -> None:
        if dataset is None:
            if paths is None and (find_data or data_dir is not None):
                data_dir = given_or_demo(data_dir, demo.CACHED_NAME, demo.write_demo)
            reading: dict[str, Any] = {"feature_mode": feature_mode, "labelled": labelled}
            dataset = NPSDataset(source, paths, data_dir, logger, max_files, metadata, **reading)
        self.dataset, self._has_paths, self._has_run = dataset, paths is not None, False
        self._choose_collation(use_torch_loader)
        try:
            super().__init__(
                dataset.events if isinstance(dataset, NPSDataset) else GivenGraphs(dataset),
                shuffle=shuffle,
                batch_size=batch_size,
                validation_split=validation_split,
                num_workers=num_workers,
                **options,
            )
            # Upstream refuses a split at once. An inference may be of fewer events than it names.
            if not self.options.target_names:
                self.assigned  # noqa: B018
        except ConfigError as error:
            if str(error.key).endswith(".validation_split"):
                raise SplitError(str(error).partition(": ")[2], error.key) from None
            raise

    @staticmethod
    def collate(ids: Sequence[int | str], gathered: Gathered) -> Batch:
        return torch_batch(ids, gathered)

    def places(self) -> dict[str, Any]:
        return super().places() | self.args_for_other_data()

    def args_for_other_data(self) -> dict[str, Any]:
        return {"paths": list(self.dataset.events.paths)} if self._has_paths else {}

    def gains_from_workers(self) -> bool:
        """Sending a batch between processes costs more than gathering it from the cache."""
        return bool(self.options.augment) or not self.records.is_packed

    def __iter__(self) -> Iterator[Batch]:
        # Scripts written for a torch DataLoader never call `set_epoch`.
        self.epoch += self._has_run
        self._has_run = True
        return super().__iter__()

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self._has_run = False

    @property
    def batch_size(self) -> int:
        return self.options.batch_size

    def split_validation(self, **changes: Any) -> Self | None:
        """The validation events in order, or None. `changes` are arguments such as `batch_size`."""
        if others := sorted(changes.keys() - set(_FOR_VALIDATION)):
            raise ConfigError(
                f"split_validation takes {listed(_FOR_VALIDATION)}; not {listed(others)}."
            )
        if (loader := super().split_validation()) is None:
            return None
        loader._choose_collation(changes.pop("use_torch_loader", self.use_torch_loader))
        loader.options, loader._workers = self.Options.parse(dict(loader.options) | changes), None
        return loader

    def get_train_size(self) -> int:
        return len(self.splits["train"])

    def get_val_size(self) -> int:
        return len(self.splits["val"])

    def _choose_collation(self, use_torch_loader: bool) -> None:
        self.use_torch_loader = use_torch_loader
        is_plain = use_torch_loader or not has_pyg()
        self.collate = torch_batch if is_plain else pyg_batch  # type: ignore[method-assign]
