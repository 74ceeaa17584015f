"""The datasets of an untrusted HDF5 file. No pointer to another file is followed."""

import posixpath
from collections.abc import Iterator
from contextlib import suppress

import h5py

from trainrig.config.formats import missing_extra
from trainrig.errors import DamagedRecordError, DataError

MOST_LINKS = 16


class MissingDatasetError(DamagedRecordError, KeyError):
    """A file lacks a dataset that is asked for."""

    __str__ = BaseException.__str__


def all_datasets(file: h5py.File) -> Iterator[h5py.Dataset]:
    """Yield each dataset at any depth, by its own name and not by a soft link's."""
    paths: list[bytes] = []
    file.id.links.visit(paths.append)
    for path in paths:
        if file.id.links.get_info(path).type != h5py.h5l.TYPE_SOFT:
            with suppress(MissingDatasetError):  # It is a group.
                yield find_dataset(file, path.decode())


def find_dataset(file: h5py.File, path: str) -> h5py.Dataset:
    """Return the dataset at `path`. Raises `DamagedRecordError` if it lies in another file."""
    parts, reached, links = [part for part in path.split("/") if part], "/", 0
    while parts:
        step = posixpath.join(reached, parts.pop(0))
        if not file.id.links.exists(step.encode()):
            raise MissingDatasetError(f"it has no dataset '{path}'.")
        kind = file.id.links.get_info(step.encode()).type
        if kind == h5py.h5l.TYPE_HARD:
            reached = step
        elif kind == h5py.h5l.TYPE_SOFT and (links := links + 1) <= MOST_LINKS:
            target = posixpath.join(reached, file.id.links.get_val(step.encode()).decode())
            parts, reached = [part for part in target.split("/") if part] + parts, "/"
        else:
            raise DamagedRecordError(f"'{path}' is an external link, which is not followed.")
    found = h5py.h5o.open(file.id, reached.encode())
    if not isinstance(found, h5py.h5d.DatasetID):
        raise MissingDatasetError(f"'{path}' is a group, not a dataset.")
    layout = found.get_create_plist()
    if layout.get_external_count() or layout.get_layout() == h5py.h5d.VIRTUAL:
        raise DamagedRecordError(f"'{path}' has external or virtual storage, which is not read.")
    if not all(
        h5py.h5z.filter_avail(layout.get_filter(n)[0]) for n in range(layout.get_nfilters())
    ):
        _load_filters(path)
    return h5py.Dataset(found, readonly=True)


def _load_filters(path: str) -> None:
    """Register Zstandard, LZ4, Blosc, Bitshuffle and the other common plug-in filters."""
    try:
        import hdf5plugin  # noqa: F401
    except ModuleNotFoundError as error:
        raise DataError(f"'{path}' needs a plug-in filter. {missing_extra(error)}") from error
