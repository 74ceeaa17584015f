"""What the library's common arguments come to: a source, and which of its records to read."""

import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trainrig.data.record_table import Where, matching_rows
from trainrig.datasets.croissant.manifest import MANIFEST_NAME, Manifest, read_manifest
from trainrig.datasets.croissant.source import home_of
from trainrig.datasets.rddac.source import RDDACSource, published_view
from trainrig.errors import DamagedRecordError, DataError
from trainrig.formatting import counted, listed
from trainrig.io.files import absolute
from trainrig.io.tables import canonical_id
from trainrig.terminal import log

PathLike = str | os.PathLike[str]
DEFAULT_DATA_DIR = "./data"
HOW_TO_DOWNLOAD = "trainrig downloads nothing; `rddac download` or `ddacs download` does."


class MissingDataWarning(UserWarning):
    """Experiments that were asked for are left out."""


class MissingFileError(DataError, FileNotFoundError):
    """A folder, a manifest, an experiment or an export is not on disk."""


@dataclass(frozen=True)
class Experiments:
    """Indices into `source`, in the table's order."""

    source: RDDACSource
    selected: np.ndarray
    """Those that pass `sim_ids` and `where`."""
    readable: np.ndarray
    """Those of them that are on disk, with all that the view needs."""


def find_folder(data_dir: PathLike | None) -> Path:
    root = absolute(DEFAULT_DATA_DIR if data_dir is None else data_dir)
    if not root.is_dir():
        raise MissingFileError(f"There is no folder {root}. {HOW_TO_DOWNLOAD}")
    return root


def find_manifest(source: PathLike | None, data_dir: PathLike | None) -> Path:
    if "://" in str(source):
        raise DataError(f"{source} is a web address, not a file. {HOW_TO_DOWNLOAD}")
    path = absolute(source) if source else home_of(find_folder(data_dir)) / MANIFEST_NAME
    if not path.is_file():
        raise MissingFileError(f"There is no manifest {path}. {HOW_TO_DOWNLOAD}")
    return path


def choose_manifest(root: Path, source: PathLike | None, dataset: Any) -> Manifest | None:
    """Return the manifest of `dataset`, else of `source`, else the folder's own if it has one."""
    if dataset is not None:
        return Manifest.of(dataset)
    if source or (home_of(root) / MANIFEST_NAME).exists():
        return read_manifest(find_manifest(source, root))
    return None


def select_experiments(
    view: str,
    source: PathLike | None,
    data_dir: PathLike | None,
    dataset: Any,
    sim_ids: Iterable[int] | None,
    where: Where | None,
) -> Experiments:
    """Select the experiments to read, and warn of any left out other than by the filters."""
    root = find_folder(data_dir)
    manifest = choose_manifest(root, source, dataset)
    data = RDDACSource(root, manifest.view(view) if manifest else published_view(view), manifest)
    if data.unreadable:
        raise DamagedRecordError(data.unreadable[0])
    if not data.present().any():
        raise MissingFileError(f"{root} holds no HDF5 file, loose or zipped. {HOW_TO_DOWNLOAD}")
    for name, part in data.view.items():
        if part.column and name not in data.columns:
            raise DataError(data.explain_missing(name) or f"The table has no column '{name}'.")

    selected = np.arange(len(data)) if sim_ids is None else _named(data, sim_ids)
    if where is not None:
        if data.table is None:
            raise DataError(f"`where` needs the CSV table, and {root} has none.")
        columns = {
            name: values if name in data.view else data.columns[name]
            for name, values in data.table.columns.items()
        }
        selected = selected[matching_rows(where, columns, len(data), among=selected)[selected]]

    on_disk = data.present()[selected]
    if len(absent := data.ids[selected[~on_disk]]):
        count = f"Left out {len(absent):,} of {counted(len(selected), 'experiment')}"
        if sim_ids is None:
            log.warning(f"{count}, for having no file in {root}.")
        else:
            _warn(f"{count}, for having no file in {root}: {listed(absent)}.")
    if data.unlisted and sim_ids is None:
        log.warning(f"Left out for having no row in the table: {listed(data.unlisted, 3)}.")
    readable, omissions = data.leave_out_unmeasured(selected[on_disk], data.view)
    for omission in omissions:
        _warn(omission)
    if doubt := data.release_warning(readable, data.view):
        log.warning(doubt)
    return Experiments(data, selected, readable)


def _named(data: RDDACSource, sim_ids: Iterable[int]) -> np.ndarray:
    wanted = {canonical_id(str(np.asarray(id).item())) for id in sim_ids}
    ids = data.ids.tolist()
    if unknown := wanted - set(ids):
        place = data.table.path if data.table else data.location
        _warn(f"Left out of sim_ids, for not being in {place}: {listed(sorted(unknown, key=str))}.")
    return np.flatnonzero([id in wanted for id in ids])


def _warn(message: str) -> None:
    warnings.warn(message, MissingDataWarning, stacklevel=4)
