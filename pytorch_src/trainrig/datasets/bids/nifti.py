"""A NIfTI file: its header, its orientation, and any region of its voxels."""

import gzip
import hashlib
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path
from typing import IO, Any

import numpy as np

from trainrig.data.cache.folder import cached_file
from trainrig.datasets.bids.tree import fetched
from trainrig.errors import ConfigError, DamagedRecordError
from trainrig.io.files import cache_root, stamp_of
from trainrig.terminal import log

UNPACKED_VERSION = 1
MOST_BYTES = 32 * 10**9
MOST_OPEN = 16384
"""The most volumes that stay mapped. Linux allows a process about four times as many maps."""
BEST_DEFLATE_RATIO = 1032
GRID_TOLERANCE_MM = 1e-3
MILLIMETRES = {1: 1e3, 2: 1.0, 3: 1e-3}
"""The millimetres in a metre, a millimetre and a micron, by their codes in `xyzt_units`."""
MOST_TRAILING_BYTES = 2**20

Index = tuple[slice | int, ...]

_PAIRS = ("LR", "PA", "IS")
_DIRECTION = {letter: place for place, pair in enumerate(_PAIRS) for letter in pair}


class Volume:
    """One file's header, and its voxels on request.

    Arrays are (i, j, k, ...), as in nibabel. `affine` is in mm, whatever the file's unit.
    """

    def __init__(self, path: Path, cache_gb: float = 0) -> None:
        self.path, self.cache_gb = path, cache_gb
        with self._reading():
            self._size, self._stamp = path.stat().st_size, stamp_of(path)
            with path.open("rb") as file:
                self.is_compressed = file.read(2) == b"\x1f\x8b"
            with self._open() as file:
                self.header = self._parse(file.read(540))
            self.shape: tuple[int, ...] = self.header.get_data_shape()
            self.stored_dtype: np.dtype = self.header.get_data_dtype()
            self._unit = MILLIMETRES.get(int(self.header["xyzt_units"]) % 8)
            self.affine = self._affine_in_mm(1.0)
            slope, inter = self.header.get_slope_inter()
            self._offset = max(self.header.get_data_offset(), self.header.single_vox_offset)
        self.slope, self.inter = (1.0, 0.0) if slope is None else (float(slope), float(inter))
        self.has_scale = (self.slope, self.inter) != (1, 0)
        self.dtype = self.stored_dtype.newbyteorder("=")
        if min(self.shape, default=0) < 1 or self.dtype.kind not in "iufc":
            raise self._damage(f"holds {self.dtype} in shape {self.shape}, which is not supported")
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize
        self.boxes: dict[Any, Any] = {}
        """The extent of the voxels that are not zero, in the region that was last searched."""
        self._grid = (self.shape[:3], self.affine.tobytes())
        self._mapped: np.ndarray | None = None
        self._is_opened = False

    @property
    def voxel_size(self) -> np.ndarray:
        """A voxel's length along i, j and k, in mm."""
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    def stored(self, index: Index) -> np.ndarray:
        """Return unscaled values at a slice or position on each axis, maybe as a read-only view."""
        if not self._is_opened:
            self._mapped, self._is_opened = self._map(), True
        return self._stream(index) if self._mapped is None else self._mapped[index]

    def whole(self) -> np.ndarray:
        """Read all unscaled values, without mapping or caching the file."""
        return self._stream((slice(None),) * len(self.shape))

    def grid_difference(self, other: "Volume") -> str | None:
        """Explain how two volumes differ in shape or place, or return None if they do not."""
        if self._grid == other._grid:
            return None
        # A mask that was saved with only its scan's affine has the scan's unit, but names none.
        mine, theirs = self._affine_in_mm(other._unit or 1), other._affine_in_mm(self._unit or 1)
        gaps, size = np.abs(mine - theirs)[:3], np.linalg.norm(mine[:3, :3], axis=0)
        rounding = (self._rotation_error() + other._rotation_error()) * np.append(size, 0)
        allowed = min(GRID_TOLERANCE_MM, size.min() / 10) + rounding
        if self.shape[:3] != other.shape[:3]:
            how = f"their shapes are {self.shape[:3]} and {other.shape[:3]}"
        elif not (gaps <= allowed).all():
            how = f"their affines differ by up to {gaps.max():.3g} mm"
        else:
            return None
        return (
            f"{self.path} and {other.path} are on different grids: {how}. Resample one onto the "
            "other's grid."
        )

    def _affine_in_mm(self, assumed: float) -> np.ndarray:
        """The affine in mm. `assumed` is the unit, in mm, of a header that names none."""
        unit = self._unit or assumed
        return self.header.get_best_affine() * [[unit], [unit], [unit], [1]]

    def _rotation_error(self) -> float:
        """How far off the axes' directions may be, in radians, if they come from the qform.

        The file holds three of a quaternion's four parts. The last is a square root, which
        magnifies their rounding as the rotation nears a half turn.
        """
        if self.header["sform_code"] or not self.header["qform_code"]:
            return 0.0
        return 4e-7 / max(float(self.header.get_qform_quaternion()[0]), 2e-4)

    def _map(self) -> np.ndarray | None:
        self._require_room()
        if not self.is_compressed:
            flat = self._bytes_of(self.path, self._offset + self.nbytes)[self._offset :]
            return flat.view(self.stored_dtype).reshape(self.shape, order="F")
        stamp = (str(self.path.resolve()), self._stamp)
        key = f"{hashlib.sha256(repr(stamp).encode()).hexdigest()[:32]}-nifti-v{UNPACKED_VERSION}"
        path = cached_file(key, self.nbytes, self._inflate, self.cache_gb)
        if path is None:
            if self.cache_gb:
                _warn_of_no_room(cache_root(), self.cache_gb)
            return None
        outer, inner = self.shape[3:], self.shape[:3]
        blocks = self._bytes_of(path, self.nbytes).view(self.dtype).reshape(*outer[::-1], *inner)
        return blocks.transpose(*range(len(outer), len(self.shape)), *reversed(range(len(outer))))

    def _inflate(self, out: IO[bytes]) -> None:
        """Write the voxels with each 3-D volume in C order, so that windows copy row by row."""
        for block in self._blocks(self.shape[:3], math.prod(self.shape[3:])):
            out.write(np.ascontiguousarray(block, self.dtype).data)

    def _stream(self, index: Index) -> np.ndarray:
        """Read the slabs of the last axis that `index` spans."""
        self._require_room()
        last = np.arange(self.shape[-1])[index[-1]]
        first, count = int(last.min()), int(np.ptp(last)) + 1
        with self._reading(), self._open() as file:
            file.seek(self._offset + first * (self.nbytes // self.shape[-1]))
            slabs = self._next(file, (*self.shape[:-1], count))
            if first + count == self.shape[-1]:
                self._finish(file)
        within = slice(None, None, index[-1].step) if isinstance(index[-1], slice) else 0
        region = slabs[(*index[:-1], within)]
        return region.copy() if region.size < slabs.size else region  # Or it would hold them all.

    def _blocks(self, shape: tuple[int, ...], count: int) -> Iterator[np.ndarray]:
        # A generator, so that a failure to write the cache is not taken for damage.
        with self._reading(), self._open() as file:
            file.seek(self._offset)
            for _ in range(count):
                yield self._next(file, shape)
            self._finish(file)

    def _next(self, file: IO[bytes], shape: tuple[int, ...]) -> np.ndarray:
        size = math.prod(shape) * self.dtype.itemsize
        if len(content := file.read(size)) < size:
            raise EOFError
        return np.frombuffer(content, self.stored_dtype).reshape(shape, order="F")

    def _finish(self, file: IO[bytes]) -> None:
        """Read to the end, which is where gzip compares its checksum."""
        if self.is_compressed and len(file.read(MOST_TRAILING_BYTES)) == MOST_TRAILING_BYTES:
            raise self._damage(f"unpacks to far more than the {self.nbytes:,} bytes it declares")

    def _require_room(self) -> None:
        size, declared = self._size, f"its header declares {self.nbytes:,} bytes of voxels"
        if self.nbytes > MOST_BYTES:
            raise self._damage(f"is too large: {declared}, and the limit is {MOST_BYTES:,}")
        if self._offset + self.nbytes > size * (BEST_DEFLATE_RATIO if self.is_compressed else 1):
            raise self._damage(f"is cut short: {declared}, but the whole file has {size:,}")

    def _bytes_of(self, path: Path, size: int) -> np.ndarray:
        import torch

        # Python's own maps each hold a file open, and a study has more images than a process may.
        try:
            mapped = torch.from_file(str(path), shared=False, size=size, dtype=torch.uint8).numpy()
        except RuntimeError as error:
            raise self._damage(f"cannot be mapped ({error})") from error
        mapped.flags.writeable = False
        return mapped

    def _open(self) -> Any:
        return gzip.open(self.path) if self.is_compressed else self.path.open("rb")

    def _parse(self, start: bytes) -> Any:
        import nibabel

        for kind in (nibabel.Nifti1Header, nibabel.Nifti2Header):
            size = kind.sizeof_hdr
            if size in (int.from_bytes(start[:4], "little"), int.from_bytes(start[:4], "big")):
                if len(start) < size:
                    raise EOFError
                header = kind(start[:size])
                if header["magic"].item() == kind.single_magic:
                    return header
        raise self._damage("is not a NIfTI file" if start else "is empty")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        from nibabel.spatialimages import HeaderDataError

        try:
            yield
        except DamagedRecordError:
            raise
        except EOFError:
            raise self._damage("is cut short") from None
        except (gzip.BadGzipFile, zlib.error, HeaderDataError, ValueError, OverflowError) as error:
            raise self._damage(f"is damaged ({error})") from error
        except OSError as error:
            fetched(self.path, DamagedRecordError)
            raise self._damage(f"cannot be read ({error.strerror})") from error

    def _damage(self, cause: str) -> DamagedRecordError:
        return DamagedRecordError(f"{self.path} {cause}.")


def open_volume(path: Path, cache_gb: float) -> Volume:
    """Return the `Volume` that this process keeps for `path`, opened anew if the file changed."""
    name = str(path)
    return _open_volume(name, cache_gb, stamp_of(name))


@lru_cache(MOST_OPEN)
def _open_volume(path: str, cache_gb: float, stamp: object) -> Volume:
    return Volume(Path(path), cache_gb)


@cache
def _warn_of_no_room(root: Path, cache_gb: float) -> None:
    log.warning(
        f"The cache in {root} is full (cache_gb={cache_gb:g}) or cannot be written, so some "
        ".nii.gz files are inflated at every read. TRAINRIG_CACHE sets another folder."
    )


def orientation_of(affine: np.ndarray) -> str:
    """Return the directions of i, j and k, such as `LPI`, or `RAS` if the affine does not tell."""
    import nibabel

    codes = nibabel.aff2axcodes(affine) if np.isfinite(affine).all() else "RAS"
    return "".join(codes) if all(codes) else "RAS"


def require_orientation(letters: str, key: str) -> None:
    if sorted(_DIRECTION.get(letter, -1) for letter in letters) != [0, 1, 2]:
        raise ConfigError(f"got '{letters}', but expected one each of {', '.join(_PAIRS)}.", key)


def axes_for(given: str, wanted: str) -> list[int]:
    """Return, for each axis of the orientation `wanted`, the axis of `given` that runs along it."""
    directions = [_DIRECTION[letter] for letter in given]
    return [directions.index(_DIRECTION[letter]) for letter in wanted]


def turned(values: np.ndarray, given: str, wanted: str) -> np.ndarray:
    """Swap and flip the first three axes from the orientation `given` to `wanted`, as a view."""
    swapped = np.moveaxis(values, axes_for(given, wanted), range(3))
    return np.flip(swapped, tuple(n for n, letter in enumerate(wanted) if letter not in given))
