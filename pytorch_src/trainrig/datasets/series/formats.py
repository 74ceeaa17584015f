"""Formats in which a file is one record. Each is one function, which yields the file's variables.

To add a format, write such a function here and enter it in `READERS`. It only names what the file
holds: `recordings.py` makes channels of the arrays and columns of the scalars, and reports any
exception as damage. Import a library inside the function, and check a size that the file declares
with `_require_size` before reading that much.
"""

import json
import math
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from trainrig.errors import DataError
from trainrig.io.tables import ReadOptions, open_text
from trainrig.io.tables.file import MOST_ZIP_GROWTH, require_size, require_unpacked_size


@dataclass(frozen=True)
class Variable:
    """A named array or scalar of a file. An array of two axes holds several channels."""

    name: str
    value: Any
    unit: str = ""
    rate: float | None = None
    """In Hz. A scalar with a name such as `sample_rate` or `fs` gives it too."""
    times: np.ndarray | None = None
    """In seconds, one for each sample."""
    group: str = ""
    """Where in the file it lies, as in `axis/x`. It tells variables of one name apart."""


def read_wav(path: Path, options: ReadOptions) -> Iterator[Variable]:
    """Whole numbers become shares of full scale, so that files of any bit depth agree."""
    from scipy.io import wavfile

    with warnings.catch_warnings(action="ignore"):  # SciPy warns of every chunk of metadata.
        warnings.filterwarnings("error", "Reached EOF")
        rate, samples = wavfile.read(path)
    if samples.dtype.kind in "iu":
        samples = samples / 2 ** (8 * samples.itemsize - 1) - (samples.dtype.kind == "u")
    yield Variable("value" if samples.ndim == 1 else "channel", samples, rate=rate)


def read_npz(path: Path, options: ReadOptions) -> Iterator[Variable]:
    with zipfile.ZipFile(path) as archive:
        _require_size(path, sum(member.file_size for member in archive.infolist()))
    with np.load(path, allow_pickle=False) as arrays:
        yield from (Variable(name, arrays[name]) for name in arrays.files)


def read_mat(path: Path, options: ReadOptions) -> Iterator[Variable]:
    from scipy.io import loadmat, whosmat

    if is_hdf5(path):  # Version 7.3.
        yield from read_hdf5(path, options)
        return
    _require_size(path, sum(8 * math.prod(shape) for _, shape, _ in whosmat(path)))
    content = loadmat(path, simplify_cells=True)
    yield from variables_in({name: value for name, value in content.items() if name[:2] != "__"})


def read_json(path: Path, options: ReadOptions) -> Iterator[Variable]:
    require_unpacked_size(path)
    with open_text(path, options.encoding) as file:
        content = json.load(file)
    if isinstance(content, list) and any(_is_record(entry) for entry in content[1:2]):
        raise DataError(f"{path} lists several records. Give each a file of its own.")
    found = list(variables_in(content if isinstance(content, dict) else {"value": content}))
    yield from (replace(variable, name="_".join(variable.name.split())) for variable in found)


def is_hdf5(path: Path) -> bool:
    import h5py

    return suffix_of(path) in (".h5", ".hdf5", ".mat") and h5py.is_hdf5(path)


def read_hdf5(
    path: Path, options: ReadOptions, cut: Callable[[Any], np.ndarray] = itemgetter(())
) -> Iterator[Variable]:
    """Attributes are scalars in the group of the dataset or group that has them.

    `cut` reads a dataset, or a part of it.
    """
    import h5py

    from trainrig.data.hdf5 import all_datasets

    with h5py.File(path, "r") as file:
        datasets = [dataset for dataset in all_datasets(file) if "#refs#" not in dataset.name]
        sizes = (max(d.size or 0, math.prod(d.chunks or ())) * d.dtype.itemsize for d in datasets)
        _require_size(path, sum(sizes))
        for owner in dict.fromkeys([file["/"], *(d.parent for d in datasets), *datasets]):
            for key, value in owner.attrs.items():
                if np.size(value) == 1 and not key.startswith("MATLAB_"):
                    yield Variable(key, value, group=owner.name.strip("/"))
        for dataset in datasets:
            group, _, name = dataset.name.strip("/").rpartition("/")
            values = cut(dataset)
            names, units = (np.ravel(dataset.attrs.get(k, ())) for k in ("columns", "units"))
            if dataset.attrs.get("MATLAB_class") == b"char":
                yield Variable(name, "".join(map(chr, values.ravel())), group=group)
            elif dataset.ndim == 2 and len(names) == dataset.shape[1]:
                units = units if len(units) == len(names) else np.full(len(names), "")
                for column, unit, samples in zip(names, units, values.T, strict=True):
                    yield Variable(text_of(column), samples, text_of(unit), group=dataset.name[1:])
            else:
                yield Variable(name, values, group=group)


def read_tdms(path: Path, options: ReadOptions) -> Iterator[Variable]:
    from nptdms import TdmsFile

    with TdmsFile.open(path) as file:
        if file.file_status.incomplete_final_segment:
            raise DataError(f"{path} is cut short.")
        channels = [channel for group in file.groups() for channel in group.channels()]
        _require_size(path, 8 * sum(map(len, channels)))
        yield from (Variable(key, value) for key, value in file.properties.items())
        for group in file.groups():
            yield from (Variable(k, v, group=group.name) for k, v in group.properties.items())
        waves = [channel for channel in channels if channel.properties.get("wf_increment")]
        starts = {wave.path: _start_of(wave.properties) for wave in waves}
        for channel in channels:
            unit, step = (channel.properties.get(key) for key in ("unit_string", "wf_increment"))
            found = Variable(channel.name, channel[:], unit or "", group=channel.group_name)
            if step and len(set(starts.values())) > 1:
                delay = (starts[channel.path] - min(starts.values())) / np.timedelta64(1, "s")
                found = replace(found, times=delay + step * np.arange(len(channel)))
            yield replace(found, rate=1 / step) if step else found


def read_mdf(path: Path, options: ReadOptions) -> Iterator[Variable]:
    """Values are physical ones, without the samples that the file marks as invalid."""
    from asammdf import MDF

    with path.open("rb") as stream, MDF(stream) as file:
        _require_size(
            path, sum(8 * g.channel_group.cycles_nr * len(g.channels) for g in file.groups)
        )
        yield Variable("start_time", file.header.start_time.isoformat())
        for signal in file.iter_channels():
            valid, group = signal.validate(copy=False), f"group_{signal.group_index}"
            yield Variable(signal.name, valid.samples, signal.unit, None, valid.timestamps, group)


READERS: dict[str, Callable[[Path, ReadOptions], Iterator[Variable]]] = {
    ".json": read_json,
    ".mat": read_mat,
    ".npz": read_npz,
    ".h5": read_hdf5,
    ".hdf5": read_hdf5,
    ".wav": read_wav,
    ".tdms": read_tdms,
    ".mdf": read_mdf,
    ".mf4": read_mdf,
}
"""The function for each suffix, in lower case."""


def suffix_of(path: Path) -> str:
    """Return a file's suffix in lower case. That of `a.JSON.gz` is `.json`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def text_of(value: Any) -> str:
    return (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip()


def _require_size(path: Path, size: int) -> None:
    require_size(path, size, path.stat().st_size, "declares", MOST_ZIP_GROWTH)


def _is_record(entry: Any) -> bool:
    """Return whether an entry of a JSON list has an id and a list of its own."""
    is_named = isinstance(entry, dict) and "id" in entry
    return is_named and any(isinstance(value, list | dict) for value in entry.values())


def _start_of(properties: Mapping[str, Any]) -> np.datetime64:
    """Return when a TDMS waveform has its first sample."""
    offset = np.timedelta64(round(1e6 * properties.get("wf_start_offset", 0)), "us")
    return properties.get("wf_start_time", np.datetime64(0, "us")) + offset


def variables_in(tree: Mapping[str, Any]) -> Iterator[Variable]:
    """Yield the leaves of nested dicts. Those under the steps of a list are joined in order.

    The scalars of such steps are samples only in a file without arrays: one of row objects.
    """
    arrays: dict[tuple[str, ...], list[Any]] = {}
    cells: dict[tuple[str, ...], list[Any]] = {}
    scalars: dict[tuple[str, ...], Any] = {}

    def visit(node: Any, keys: tuple[str, ...], is_in_step: bool) -> None:
        if isinstance(node, dict):
            for key, child in node.items():
                visit(child, (*keys, key), is_in_step)
        elif isinstance(node, list) and node and isinstance(node[0], dict):
            for step in node:
                visit(step, keys, True)
        elif isinstance(node, list | tuple) or np.ndim(node):
            arrays.setdefault(keys, []).extend([node] if len(node) else [])
        elif is_in_step:
            cells.setdefault(keys, []).append(node)
        else:
            scalars[keys] = node

    visit(tree, (), False)
    joined = {
        keys: np.concatenate(list(map(_array, parts))) for keys, parts in arrays.items() if parts
    }
    if not any(values.dtype.kind in "biuf" and len(values) > 2 for values in joined.values()):
        joined |= {keys: _array(values) for keys, values in cells.items()}
    for keys, value in (scalars | joined).items():
        yield Variable(keys[-1], value, group="/".join(keys[:-1]))


def _array(values: Any) -> np.ndarray:
    """Return a list as numbers, with NaN for null, or as dates, or else as text."""
    with suppress(ValueError, TypeError, OverflowError):
        array = np.asarray(values)
        return array.astype(float) if array.dtype.kind in "UO" else array
    return np.array([str(value) for value in values])
