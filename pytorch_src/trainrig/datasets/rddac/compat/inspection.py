"""Looking into one experiment."""

import io
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from trainrig.datasets.croissant import hdf5
from trainrig.datasets.croissant.members import Member, find_members, folder_stamp
from trainrig.datasets.croissant.streams import open_member
from trainrig.datasets.rddac.compat.experiments import (
    DEFAULT_DATA_DIR,
    MissingFileError,
    PathLike,
    choose_manifest,
    find_folder,
)
from trainrig.datasets.rddac.layout import SCAN_HEIGHT, SCAN_WIDTH
from trainrig.errors import DamagedRecordError
from trainrig.io.tables import canonical_id


def open_h5(
    experiment_id: int,
    source: PathLike | None = None,
    data_dir: PathLike | None = DEFAULT_DATA_DIR,
    dataset: Any = None,
) -> h5py.File:
    """One experiment's whole file, read-only and in memory."""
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
    """Print the groups, datasets and attributes of an HDF5 file as a tree."""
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
    """Return every `stride`-th pixel's column, row and height: (points, 3), in sensor units.

    Pixels whose `luminescence` is 0 are left out and, with `drop_invalid`, those whose `z` is.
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
    """Listing 9,000 members takes longer than reading one, so a loop should do it once."""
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
