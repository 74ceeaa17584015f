"""Events on disk: a folder of `.npy` files each, or a `.pt` file each."""

import io
import math
import os
import pickle
from abc import abstractmethod
from collections import Counter
from collections.abc import Collection, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from tokenize import TokenError
from typing import Any
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

import numpy as np

from trainrig.data import Field, Fields, Record, Source
from trainrig.data.location import DATA_DIR_KEY, SYNTHETIC_MARK
from trainrig.datasets.nps import graphs
from trainrig.errors import ConfigError, DamagedRecordError, DataError
from trainrig.formatting import listed
from trainrig.io.files import absolute, stamp_of
from trainrig.tasks.condensation import NTIME

READING_VERSION = 1
"""Raise it when a change outside this module alters what is read: it keys the cache."""
WAVEFORMS = Field("x", "float32", (None, NTIME), "node")
FEATURES = {"hit": ("hits.npy", graphs.HITS), "waveform": ("waveforms.npy", WAVEFORMS)}
TRUTH_FILES = {
    "y": "cluster_index.npy",
    "cluster_type": "cluster_type.npy",
    "edge_index": "edge_index.npy",
}
EVENT_FILES = ("waveforms.npy", "hits.npy", "geometry.npy", *TRUTH_FILES.values())

MOST_BYTES = 64 * 2**20
"""For one file, as stored or unpacked. The whole detector's waveforms take 1 MB."""
PT_TENSORS = ("x", "edge_index", "edge_attr", "y", "pos")


class NoEventsError(DataError, RuntimeError):
    """No valid event was found. It is a `RuntimeError` too, as in nps-sro-ml."""


class Events(Source):
    """The events in `paths`, in that order, or else those in `data_dir`, sorted as text.

    An event that lacks a file is absent, and does not count towards `max_files`.
    """

    noun = "event"
    location: Path

    def __init__(
        self, paths: Sequence[str | Path] | None, data_dir: str | Path | None, max_files: int | None
    ) -> None:
        if paths is not None:
            found = [os.path.abspath(Path(path).expanduser()) for path in paths]  # noqa: PTH100
            for path, count in Counter(found).most_common(1):
                if count > 1:
                    raise ConfigError(f"{path} is given twice.", "data_loader.args.paths")
            self.location = Path(os.path.commonpath([Path(p).parent for p in found] or [Path()]))
        elif data_dir is not None:
            self.location = absolute(data_dir)
            found = self._listing()
        else:
            raise ConfigError("give data_dir or paths.", DATA_DIR_KEY)

        self.paths: list[str] = []
        self.lacking: dict[int, list[str]] = {}
        """The files that each incomplete event lacks."""
        for path in found:
            if len(self.paths) - len(self.lacking) == max_files:
                break
            if missing := self.missing_from(path):
                self.lacking[len(self.paths)] = missing
            self.paths.append(path)
        if len(self.paths) == len(self.lacking):
            raise NoEventsError(f"There is no valid event in {self.location}.{self.advice()}")
        start = len(os.path.join(self.location, ""))  # noqa: PTH118
        self.ids = _as_ids([path[start:].removesuffix(".pt") for path in self.paths])
        self.synthetic = (self.location / SYNTHETIC_MARK).exists()

    @abstractmethod
    def is_event(self, entry: os.DirEntry[str]) -> bool: ...

    @abstractmethod
    def missing_from(self, path: str) -> list[str]: ...

    def advice(self) -> str:
        """Return a hint at why no valid event was found."""
        return f" {self.describe_lacking(0)}." if self.lacking else ""

    def describe_lacking(self, index: int) -> str:
        return f"{self.paths[index]} lacks {listed(self.lacking[index])}"

    def graph(self, index: int) -> Record:
        """Read one event by itself, which need not fit into a batch with the others."""
        return self.read(index, self.fields)

    def present(self) -> np.ndarray:
        return ~np.isin(np.arange(len(self)), list(self.lacking))

    def locate(self, index: int, name: str | None = None) -> str:
        return self.paths[index]

    def _listing(self) -> list[str]:
        try:
            with os.scandir(self.location) as entries:
                shown = (e for e in entries if not e.name.startswith((".", "__MACOSX")))
                return sorted(entry.path for entry in shown if self.is_event(entry))
        except OSError as error:
            raise _NoFolderError(
                f"cannot open the folder {self.location}: {error.strerror}.",
                DATA_DIR_KEY,
            ) from error


class _NoFolderError(ConfigError, RuntimeError):
    """The folder of events cannot be opened. It is a `RuntimeError` too, as in nps-sro-ml."""


class NpyEvents(Events):
    """Events as folders of `.npy` files. Unless `labelled`, features and geometry are enough."""

    def __init__(self, *where: Any, feature_mode: str, labelled: bool) -> None:
        features, x = FEATURES[feature_mode]
        self.files = {"x": features, "pos": "geometry.npy"} | (TRUTH_FILES if labelled else {})
        self.required = EVENT_FILES if labelled else tuple(self.files.values())
        described = (x, graphs.POSITIONS, graphs.LABELS, graphs.TYPES, graphs.EDGES)
        self.fields = {field.name: field for field in described if field.name in self.files}
        super().__init__(*where)

    def is_event(self, entry: os.DirEntry[str]) -> bool:
        return entry.is_dir()

    def missing_from(self, path: str) -> list[str]:
        try:
            held = os.listdir(path)  # noqa: PTH208 (pathlib would take longer than the system)
        except OSError:
            held = []
        return [name for name in self.required if name not in held]

    def advice(self) -> str:
        if any(self.location.glob("*.pt")):
            return " It holds .pt files, which need source=torch and have no trigger labels."
        if (self.location / "geometry.npy").exists():
            return " It is one event's folder: give the folder above it."
        if self.lacking and self.files["x"] not in self.lacking[0]:
            return f"{super().advice()} For events without truth, set labelled=false."
        return super().advice()

    def read(self, index: int, names: Collection[str]) -> Record:
        arrays = {name: read_npy(self.paths[index], file) for name, file in self.files.items()}
        rows, hits = arrays["x"].shape[:1], arrays["pos"].shape[:1]
        if self.files["x"] == "waveforms.npy" and rows and hits and rows != hits:
            raise DamagedRecordError(
                f"waveforms.npy has {rows[0]} rows for {hits[0]} hits, and names no blocks to "
                "match them by. Use feature_mode=hit, which the hit trainer needs in any case."
            )
        graph = graphs.as_graph(arrays, self.fields, self.files)
        if "edge_index" in graph:
            graph["edge_index"] = graphs.untangled(graph["edge_index"], graph["y"])
        return graph

    def check_deeply(self, index: int) -> None:
        for file, field in FEATURES.values():
            if file in self.required:
                values = read_npy(self.paths[index], file)
                graphs.as_graph({"x": values}, {"x": field}, {"x": file})

    def stamps(self, indices: Sequence[int]) -> Sequence[object]:
        files = self.files.values()
        return [[stamp_of(f"{self.paths[index]}/{file}") for file in files] for index in indices]

    def identity(self) -> Any:
        return READING_VERSION, self.files

    def explain_missing(self, name: str) -> str | None:
        return f"With labelled=false there is no '{name}'." if name in TRUTH_FILES else None


class TorchEvents(Events):
    """Events as `.pt` files, as the C++ converter writes them."""

    def is_event(self, entry: os.DirEntry[str]) -> bool:
        return entry.name.endswith(".pt")

    def missing_from(self, path: str) -> list[str]:
        return [] if os.path.isfile(path) else ["its file"]  # noqa: PTH113

    def advice(self) -> str:
        return super().advice() or " It holds no .pt file; folders of .npy files need source=npy."

    @cached_property
    def fields(self) -> Fields:  # type: ignore[override]
        """The first valid event's fields. The number of features differs between converters."""
        causes = []
        for index in np.flatnonzero(self.present()).tolist():
            try:
                return graphs.fields_like(self.graph(index))
            except DamagedRecordError as damage:
                causes.append(f"{self.locate(index)}: {damage}")
        raise DamagedRecordError(f"Every event is damaged. {causes[0]}")

    def read(self, index: int, names: Collection[str]) -> Record:
        return graphs.as_graph(read_pt(self.paths[index]), self.fields, {})

    def graph(self, index: int) -> Record:
        arrays = read_pt(self.paths[index])
        return graphs.as_graph(arrays, graphs.fields_like(arrays), {})

    def stamps(self, indices: Sequence[int]) -> Sequence[object]:
        return [stamp_of(self.paths[index]) for index in indices]

    def identity(self) -> Any:
        return READING_VERSION

    def explain_missing(self, name: str) -> str | None:
        if name != "cluster_type":
            return None
        return (
            ".pt events have no cluster_type, the trigger label that the hit trainer needs. "
            "Use event folders, with source=npy and feature_mode=hit."
        )


def _as_ids(names: list[str]) -> np.ndarray:
    """Return the events' names as numbers if that loses nothing, and else as text."""
    are_numbers = all(n.isdecimal() and len(n) < 19 and str(int(n)) == n for n in names)
    return np.array([int(name) for name in names] if are_numbers else names)


def read_npy(folder: str, name: str) -> np.ndarray:
    """Read a `.npy` file of numbers, read-only, without `np.load`'s slow header parsing."""
    content = _read_bytes(f"{folder}/{name}", name)
    start = 10 if content[6:7] == b"\x01" else 12
    start += int.from_bytes(content[8:start], "little")
    try:
        shape, order, dtype = _parse_header(content[: min(start, 4096)])
    except (ValueError, SyntaxError, TypeError, TokenError):
        raise DamagedRecordError(f"{name} is not a .npy file, or is cut short.") from None
    if dtype.kind not in "biuf":
        held = "pickled objects, which are never loaded" if dtype.hasobject else f"{dtype} values"
        raise DamagedRecordError(f"{name} holds {held}. It should hold numbers.")
    size = math.prod(shape) * dtype.itemsize
    if size != len(content) - start or min(shape, default=0) < 0:
        raise DamagedRecordError(
            f"{name} declares shape {shape}, or {size:,} bytes, but holds {len(content) - start:,}."
        )
    return np.ndarray(shape, dtype, content, start, order=order)  # type: ignore[arg-type]


def read_pt(path: str) -> dict[str, np.ndarray]:
    """Read the five tensors of a `.pt` event by name, without running anything in the file."""
    import torch

    content = io.BytesIO(_read_bytes(path, "the file"))
    try:
        _check_archive(content)
        content.seek(0)
        # libtorch builds its list with this function, for which `list` can stand in.
        with torch.serialization.safe_globals([(list, "torch.jit._pickle.build_tensorlist")]):
            tensors = torch.load(content, map_location="cpu", weights_only=True)
    except DamagedRecordError:
        raise
    except pickle.UnpicklingError:
        raise DamagedRecordError(
            "it holds pickled objects other than tensors, which are never loaded."
        ) from None
    except Exception as error:  # Zip and torch readers raise a dozen kinds on broken bytes.
        raise DamagedRecordError("it is not a .pt archive, or is cut short.") from error
    if not isinstance(tensors, list | tuple) or len(tensors) != len(PT_TENSORS):
        raise DamagedRecordError(f"it should hold a list of: {', '.join(PT_TENSORS)}.")
    arrays = {}
    for name, tensor in zip(PT_TENSORS, tensors, strict=True):
        if tensor is None and name == "edge_attr":
            continue
        if not isinstance(tensor, torch.Tensor) or tensor.is_complex() or tensor.is_sparse:
            raise DamagedRecordError(f"{name} is not a dense tensor of real numbers.")
        _refuse_size(name, tensor.numel() * tensor.element_size())
        arrays[name] = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(
            force=True
        )
    return arrays


def _read_bytes(path: str, name: str) -> bytes:
    try:
        descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        try:
            size = os.fstat(descriptor).st_size
            _refuse_size(name, size)
            return os.read(descriptor, size)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise DamagedRecordError(f"cannot read {name}: {error.strerror}.") from error


@lru_cache(maxsize=4096)
def _parse_header(header: bytes) -> tuple[tuple[int, ...], str, np.dtype]:
    """Parse a `.npy` header. Events differ in little but their hit count, so most are cached."""
    file, npy = io.BytesIO(header), np.lib.format
    parse = npy.read_array_header_1_0 if npy.read_magic(file)[0] == 1 else npy.read_array_header_2_0
    shape, is_fortran, dtype = parse(file)
    return shape, "F" if is_fortran else "C", dtype


def _check_archive(content: io.BytesIO) -> None:
    """Check the sizes and checksums of a `.pt` file's members, which torch does not."""
    with ZipFile(content) as archive:
        members = archive.infolist()
        if {member.compress_type for member in members} - {ZIP_STORED, ZIP_DEFLATED}:
            raise DamagedRecordError("it is compressed in a way that torch cannot read.")
        _refuse_size("the file, unpacked,", sum(member.file_size for member in members))
        # Torch can be told to write no checksums, and then writes zeros.
        if all(m.CRC for m in members if m.file_size) and (member := archive.testzip()):
            raise DamagedRecordError(f"its member {member} fails its checksum.")


def _refuse_size(name: str, size: int) -> None:
    if size > MOST_BYTES:
        raise DamagedRecordError(f"{name} takes {size:,} bytes; the limit is {MOST_BYTES:,}.")
