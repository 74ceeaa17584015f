"""Reading an event's small files, without running anything that they hold."""

import io
import math
import os
import pickle
from functools import lru_cache
from tokenize import TokenError
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

import numpy as np

from trainrig.errors import DamagedRecordError

MOST_BYTES = 64 * 2**20
"""For one file, as stored or unpacked. The whole detector's waveforms take 1 MB."""
PT_TENSORS = ("x", "edge_index", "edge_attr", "y", "pos")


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
    """The five tensors that the C++ converter writes, by name."""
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
    """Events differ in little but their number of hits, so few headers are distinct."""
    file, npy = io.BytesIO(header), np.lib.format
    parse = npy.read_array_header_1_0 if npy.read_magic(file)[0] == 1 else npy.read_array_header_2_0
    shape, is_fortran, dtype = parse(file)
    return shape, "F" if is_fortran else "C", dtype


def _check_archive(content: io.BytesIO) -> None:
    """Torch checks neither the members' sizes nor their checksums."""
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
