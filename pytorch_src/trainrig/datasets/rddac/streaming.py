"""A view's records without torch: one at a time, or exported to NumPy files and loaded again."""

import operator
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from trainrig.data import Record
from trainrig.data.record_table import Where
from trainrig.datasets.rddac.experiments import (
    DEFAULT_DATA_DIR,
    Experiments,
    MissingDataWarning,
    MissingFileError,
    PathLike,
    select_experiments,
)
from trainrig.errors import ConfigError, DataError
from trainrig.formatting import counted, listed, quoted, suggestion
from trainrig.io.files import atomic_file
from trainrig.terminal import log, progress_bar

__all__ = [
    "MissingDataWarning",
    "export_to_numpy",
    "export_to_numpy_per_sim",
    "iter_view",
    "load_export",
]

ID_KEY = "_sim_id"
FieldTransforms = Mapping[str, Callable[[Any], Any]]
RecordTransform = Callable[[Record], Mapping[str, Any]]

IDS = "sim_ids"
REPLACED = "replaced"

Numbered = Iterable[tuple[int, Record]]


def iter_view(
    view: str,
    *,
    source: PathLike | None = None,
    data_dir: PathLike | None = DEFAULT_DATA_DIR,
    dataset: Any = None,
    sim_ids: Iterable[int] | None = None,
    where: Where | None = None,
) -> Iterator[Record]:
    """Yield each experiment on disk, in the table's order, with its id under `_sim_id`.

    Args:
        view: The name of a published view, or of one from `add_view`.
        source: The manifest's file. By default it is the one in `data_dir`. The published views
            of RDDAC need none.
        data_dir: The folder of the download.
        dataset: A manifest from `load`, which is used in place of `source`.
        sim_ids: The ids of the experiments to read. They select before `where` does.
        where: A function of the table's row, or conditions as in a config.

    Example:
        >>> import trainrig.datasets.rddac as rddac
        >>> record = next(rddac.iter_view("force-curve", data_dir="rddac"))
        >>> record["force_data"].shape[1]
        8
    """
    yield from _records(select_experiments(view, source, data_dir, dataset, sim_ids, where))


def export_to_numpy(
    view: str,
    out_dir: PathLike,
    *,
    source: PathLike | None = None,
    data_dir: PathLike | None = DEFAULT_DATA_DIR,
    dataset: Any = None,
    sim_ids: Iterable[int] | None = None,
    where: Where | None = None,
    transforms: FieldTransforms | None = None,
    record_transform: RecordTransform | None = None,
    show_progress: bool = False,
) -> dict[str, Path]:
    """Write a view as `<key>.npy`, of shape (records, ...), and `sim_ids.npy`.

    The other arguments are those of `iter_view`. Exports also open in the `rddac` package.

    Args:
        out_dir: The folder to write to.
        transforms: A function for some keys, which changes that value of each record.
        record_transform: A function that then changes the whole record.
        show_progress: Whether to show the progress.

    Returns:
        The paths of the files, by name.

    Example:
        >>> import trainrig.datasets.rddac as rddac
        >>> peaks = {"force_data": lambda table: table.max(axis=0)}
        >>> files = rddac.export_to_numpy("force-curve", "out", data_dir="rddac", transforms=peaks)
        >>> files["force_data"].name
        'force_data.npy'
    """
    experiments = select_experiments(view, source, data_dir, dataset, sim_ids, where)
    records = _for_export(experiments, transforms or {}, record_transform, show_progress)
    return write_arrays(Path(out_dir), records, len(experiments.readable))


def export_to_numpy_per_sim(
    view: str,
    out_dir: PathLike,
    *,
    source: PathLike | None = None,
    data_dir: PathLike | None = DEFAULT_DATA_DIR,
    dataset: Any = None,
    sim_ids: Iterable[int] | None = None,
    where: Where | None = None,
    transforms: FieldTransforms | None = None,
    record_transform: RecordTransform | None = None,
    compressed: bool = False,
    show_progress: bool = False,
) -> Path:
    """Write `<id>.npz` for each experiment, so that shapes may differ, and return the folder.

    With `compressed`, the files are deflated. The other arguments are those of `export_to_numpy`.

    Example:
        >>> import trainrig.datasets.rddac as rddac
        >>> folder = rddac.export_to_numpy_per_sim("force-curve", "parts", data_dir="rddac")
        >>> len(list(folder.glob("*.npz")))
        18
    """
    experiments = select_experiments(view, source, data_dir, dataset, sim_ids, where)
    records = _for_export(experiments, transforms or {}, record_transform, show_progress)
    write_records(Path(out_dir), records, compressed)
    return Path(out_dir)


def _records(experiments: Experiments) -> Iterator[Record]:
    source = experiments.source
    for index in experiments.readable.tolist():
        yield source.read_as_stored(index) | {ID_KEY: source.ids[index].item()}


def _for_export(
    experiments: Experiments, each: FieldTransforms, whole: RecordTransform | None, shown: bool
) -> Iterator[tuple[int, Record]]:
    """Check the arguments now, before any file is written, and return the records to export."""
    view = experiments.source.view
    if unknown := sorted(each.keys() - {*view, ID_KEY}):
        advice = suggestion(unknown[0], view)
        raise ConfigError(f"the view has no {quoted(unknown)}. {advice}", "transforms")
    if not len(experiments.readable):
        raise DataError(f"Nothing to export: no selected file is in {experiments.source.location}.")

    def transformed() -> Iterator[tuple[int, Record]]:
        with progress_bar("Exporting", len(experiments.readable), shown=shown) as update:
            for done, raw in enumerate(_records(experiments), start=1):
                record = raw | {key: change(raw[key]) for key, change in each.items()}
                values = (whole(record) if whole else record).items()
                yield raw[ID_KEY], {key: value for key, value in values if key != ID_KEY}
                update(done)

    return transformed()


class Export:
    """A map-style dataset of dicts over the memory-mapped arrays of an export."""

    def __init__(self, directory: Path, fields: Sequence[str]) -> None:
        self.directory, self.fields = directory, tuple(fields)
        self.sim_ids = np.array(_mapped(directory / f"{IDS}.npy"))
        self._arrays = {name: _mapped(directory / f"{name}.npy") for name in self.fields}
        for name, array in self._arrays.items():
            if array.shape[:1] != self.sim_ids.shape:
                raise DataError(
                    f"{directory / name}.npy has shape {array.shape}, but the export has "
                    f"{counted(len(self), 'record')}. Remove it, or choose others with `fields`."
                )

    def __len__(self) -> int:
        return len(self.sim_ids)

    def __getitem__(self, position: int) -> Record:
        if not 0 <= operator.index(position) < len(self):
            raise IndexError(f"The export has {counted(len(self), 'record')}, so no {position}.")
        return {name: array[position] for name, array in self._arrays.items()}

    def __iter__(self) -> Iterator[Record]:
        return map(self.__getitem__, range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker maps the files itself; pickling a map would copy all of its values.
        return Export, (self.directory.absolute(), self.fields)

    def __repr__(self) -> str:
        return f"<Export of {counted(len(self), 'record')} in {self.directory}: {self.fields}>"

    def by_sim_id(self, sim_id: int) -> Record:
        if int(sim_id) not in self._positions:
            raise KeyError(f"Experiment {sim_id} is not in the export {self.directory}.")
        return self[self._positions[int(sim_id)]]

    @cached_property
    def _positions(self) -> dict[int, int]:
        return {id: position for position, id in enumerate(self.sim_ids.tolist())}


def load_export(directory: PathLike, fields: Iterable[str] | None = None) -> Export:
    """Open what `export_to_numpy` wrote in `directory`: the `fields` named, or else all.

    Returns:
        A memory-mapped data set of records, with `by_sim_id`, `sim_ids` and `fields`.

    Example:
        >>> import trainrig.datasets.rddac as rddac
        >>> first = {"force_data": lambda table: table[:100]}
        >>> _ = rddac.export_to_numpy("force-curve", "first", data_dir="rddac", transforms=first)
        >>> rddac.load_export("first")[0]["force_data"].shape
        (100, 8)
    """
    folder = Path(directory)
    if not (folder / f"{IDS}.npy").is_file():
        raise MissingFileError(f"{folder} is not an export: it has no {IDS}.npy.")
    found = _field_names(folder)
    names = found if fields is None else list(fields)
    if missing := [name for name in names if name not in found]:
        advice = suggestion(missing[0], found)
        raise DataError(f"The export {folder} has no field {quoted(missing)}. {advice}")
    return Export(folder, names)


def write_arrays(folder: Path, records: Numbered, count: int) -> dict[str, Path]:
    """Write one `.npy` per field. An earlier export stays until the new one is whole."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as partial:
        files: dict[str, _ArrayFile] = {}
        for id, record in records:
            if IDS in record:
                raise DataError(f"'{IDS}' cannot be a key: the export keeps its ids under it.")
            arrays = _as_arrays(id, record) | {IDS: np.array(id, np.int64)}
            files = files or {
                name: _ArrayFile(Path(partial, f"{name}.npy"), count, id, first)
                for name, first in arrays.items()
            }
            if odd := arrays.keys() ^ files.keys():
                raise DataError(f"Record {id} and the first differ in keys: {listed(sorted(odd))}.")
            for name, array in arrays.items():
                files[name].append(id, array)
        _retire_export(folder, keep=files.keys())
        # The ids come last: without them, a folder is not an export.
        return {name: file.path.replace(folder / file.path.name) for name, file in files.items()}


def write_records(folder: Path, records: Numbered, compressed: bool) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for id, record in records:
        with atomic_file(folder / f"{id}.npz") as file:
            (np.savez_compressed if compressed else np.savez)(file, **_as_arrays(id, record))


class _ArrayFile:
    """A `.npy` file that is written a record at a time, and widened when a record needs it."""

    def __init__(self, path: Path, count: int, first_id: int, first: np.ndarray) -> None:
        self.path, self.first_id, self.shape = path, first_id, (count, *first.shape)
        self._start(first.dtype)

    def append(self, id: int, array: np.ndarray) -> None:
        name = self.path.stem
        if array.shape != self.shape[1:]:
            raise DataError(
                f"'{name}' has shape {self.shape[1:]} in record {self.first_id}, but {array.shape} "
                f"in record {id}. Even them out in `transforms`, or use export_to_numpy_per_sim."
            )
        if (array.dtype.kind in "SU") != (self.dtype.kind in "SU"):
            raise DataError(
                f"'{name}' is {self.dtype} in record {self.first_id}, but {array.dtype} in {id}."
            )
        if (wide := np.promote_types(self.dtype, array.dtype)) != self.dtype:
            self._widen(wide)
        self._write(array)

    def _start(self, dtype: np.dtype) -> None:
        self.dtype = dtype
        header = {"descr": dtype.str, "fortran_order": False, "shape": self.shape}
        with self.path.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, header)
            self._header_size = file.tell()

    def _write(self, array: np.ndarray) -> None:
        with self.path.open("ab") as file:
            file.write(array.astype(self.dtype, copy=False).tobytes())

    def _widen(self, dtype: np.dtype) -> None:
        old_path, old_dtype = self.path.replace(self.path.with_suffix(".narrow")), self.dtype
        with old_path.open("rb") as old:
            old.seek(self._header_size)
            self._start(dtype)
            while len(values := np.fromfile(old, old_dtype, 2**20)):
                self._write(values)
        old_path.unlink()


def _as_arrays(id: int, record: Record) -> dict[str, Any]:
    arrays = {name: np.asarray(value) for name, value in record.items()}
    for name, array in arrays.items():
        if not isinstance(name, str) or name[:1] in ("", ".") or {"/", "\\"} & set(name):
            raise DataError(f"The key {name!r} cannot be the name of a file.")
        if array.dtype.kind in "OV":
            raise DataError(f"'{name}' of record {id} holds neither numbers nor text.")
    return arrays


def _retire_export(folder: Path, keep: Iterable[str]) -> None:
    """Move aside the other fields of an earlier export, since they would load with the new."""
    ids = folder / f"{IDS}.npy"
    if not ids.exists():
        return
    stale: list[str] = []
    for name in sorted(set(_field_names(folder)) - set(keep)):
        with suppress(DataError):  # Any other array is the user's own.
            stale += Export(folder, [name]).fields
    if stale:
        (folder / REPLACED).mkdir(exist_ok=True)
        aside = Path(tempfile.mkdtemp(prefix="export-", dir=folder / REPLACED))
        for name in (IDS, *stale):
            (folder / f"{name}.npy").replace(aside / f"{name}.npy")
        log.warning(f"Moved the earlier export's {listed(stale)} to {aside}.")
    ids.unlink(missing_ok=True)


def _field_names(folder: Path) -> list[str]:
    return sorted(path.stem for path in folder.glob("[!.]*.npy") if path.stem != IDS)


def _mapped(path: Path) -> np.ndarray:
    try:
        return np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise DataError(f"{path} is cut short, or holds pickled objects ({error}).") from error
