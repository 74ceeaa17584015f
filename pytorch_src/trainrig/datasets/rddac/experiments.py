"""The experiments that a call of the library selects, and the functions that look into one."""

import io
import os
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from trainrig.data.record_table import Where, matching_rows
from trainrig.datasets.croissant import hdf5
from trainrig.datasets.croissant.hdf5 import Member, find_members, folder_stamp, open_member
from trainrig.datasets.croissant.manifest import MANIFEST_NAME, Manifest, read_manifest
from trainrig.datasets.croissant.source import home_of
from trainrig.datasets.rddac.layout import SCAN_HEIGHT, SCAN_WIDTH
from trainrig.datasets.rddac.loader import RDDACSource, published_view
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
    """The experiments that a call selects, as indices into `source` in the table's order."""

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


def open_h5(
    experiment_id: int,
    source: PathLike | None = None,
    data_dir: PathLike | None = DEFAULT_DATA_DIR,
    dataset: Any = None,
) -> h5py.File:
    """Open the whole HDF5 file of `experiment_id` as an `h5py.File`, read-only and in memory.

    The other arguments are those of `iter_view`.

    Example:
        >>> import trainrig.datasets.rddac as rddac
        >>> with rddac.open_h5(0, data_dir="rddac") as file:
        ...     print(file["force/data"].ndim)
        2
    """
    root, id = find_folder(data_dir), canonical_id(str(experiment_id))
    found, unreadable = _listing(root, folder_stamp(root))
    if id not in found and (manifest := choose_manifest(root, source, dataset)):
        found, unreadable = find_members(root, manifest.archives)
    if id not in found:
        if unreadable:
            raise DamagedRecordError(f"Experiment {id} was not found, and {unreadable[0]}")
        raise MissingFileError(f"Experiment {id} has no file in {root}, loose or zipped.")
    try:
        with hdf5.as_damage(), open_member(found[id], whole=True) as stream:
            in_memory = io.BytesIO(stream.read_bytes()) if isinstance(stream, Path) else stream
            return h5py.File(in_memory, "r")
    except DamagedRecordError as error:
        raise DamagedRecordError(f"Record {id} ({found[id]}): {error}") from error


def inspect_h5(file_or_path: h5py.Group | PathLike) -> None:
    """Print the groups, datasets and attributes of `file_or_path`, an HDF5 file, as a tree.

    Example:
        >>> import trainrig.datasets.rddac as rddac
        >>> rddac.inspect_h5(rddac.open_h5(0, data_dir="rddac"))
        /...force...data...
    """
    if isinstance(file_or_path, h5py.Group):
        print("/", *_branches(file_or_path, ()), sep="\n")
    else:
        with h5py.File(file_or_path, "r") as file:
            inspect_h5(file)


def scan_to_pointcloud(
    z: np.ndarray,
    luminescence: np.ndarray | None = None,
    x_shape: int = SCAN_WIDTH,
    y_shape: int = SCAN_HEIGHT,
    drop_invalid: bool = True,
    stride: int = 1,
) -> np.ndarray:
    """Return a height scan as (points, 3): each pixel's column, row and height, in sensor units.

    Args:
        z: The heights, as stored.
        luminescence: If it is given, the pixels at which it is 0 are left out.
        x_shape: The scan's number of columns.
        y_shape: Its number of rows.
        drop_invalid: Whether to leave out the pixels whose height is 0.
        stride: Only every `stride`-th pixel is taken.

    Example:
        >>> import numpy as np, trainrig.datasets.rddac as rddac
        >>> rddac.scan_to_pointcloud(np.array([0, 7, 0, 9]), x_shape=2, y_shape=2).tolist()
        [[1.0, 0.0, 7.0], [1.0, 1.0, 9.0]]
    """
    if stride < 1:
        raise ValueError(f"stride is {stride}, but must be 1 or more.")
    heights = np.reshape(z, (y_shape, x_shape))[::stride, ::stride]
    kept = (heights != 0) | (not drop_invalid)
    if luminescence is not None:
        kept &= np.reshape(luminescence, (y_shape, x_shape))[::stride, ::stride] != 0
    rows, columns = np.nonzero(kept)
    return np.stack([columns * stride, rows * stride, heights[kept]], axis=1, dtype=np.float32)


@lru_cache(maxsize=4)
def _listing(root: Path, stamp: object) -> tuple[dict[int | str, Member], list[str]]:
    """List the folder's HDF5 files once, since that takes longer than reading one of them."""
    return find_members(root)


def _branches(node: Any, above: tuple[Any, ...]) -> Iterator[str]:
    indent = "  " * (len(above) + 1)
    for name, value in node.attrs.items():
        yield f"{indent}@{name} = {np.asarray(value).tolist()}"
    for name in node if isinstance(node, h5py.Group) and node not in above else ():
        link = node.get(name, getlink=True)
        if not isinstance(link, h5py.HardLink):
            yield f"{indent}{name} -> {getattr(link, 'filename', '')}{link.path}"
            continue
        child = node[name]
        is_dataset = isinstance(child, h5py.Dataset)
        yield f"{indent}{name}  {child.shape} {child.dtype}" if is_dataset else f"{indent}{name}/"
        yield from _branches(child, (*above, node))
