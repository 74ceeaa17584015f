"""`LazyTensor`, an image that can be indexed and cropped before any voxel is read."""

import hashlib
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from trainrig.datasets.bids.index import BIDSReference, Codes, ReturnType
from trainrig.datasets.bids.nifti import Index, Volume, open_volume
from trainrig.datasets.bids.tree import BIDSFile
from trainrig.errors import ConfigError, DataError

AXES = "ijkt"
MOST_GATHERED_BYTES = 2**22

Allocate = Callable[[tuple[int, ...], np.dtype], np.ndarray]


class PlanError(ConfigError, IndexError):
    """An index or a window does not fit the image."""


class Region(NamedTuple):
    """A part of an image: the voxels that are wanted from the file, and the axes of the result."""

    along: tuple[range | int, ...]
    """The positions on each of the file's axes. A single position drops its axis."""
    layout: tuple[int | range, ...]
    """For each axis of the result, the number of the file's axis, or a range for a new axis."""

    @staticmethod
    @lru_cache(1024)
    def whole(shape: tuple[int, ...]) -> "Region":
        return Region(tuple(map(range, shape)), tuple(range(len(shape))))

    @property
    def shape(self) -> tuple[int, ...]:
        along: Any = self.along
        return tuple([len(along[axis] if isinstance(axis, int) else axis) for axis in self.layout])

    @property
    def slices(self) -> Index:
        """The region as an index into the file's array. It must not be empty."""
        return tuple(
            [
                at
                if isinstance(at, int)
                else slice(at[0], None if at.stop < 0 else at.stop, at.step)
                for at in self.along
            ]
        )

    def indexed(self, index: Any) -> "Region":
        """Apply a basic NumPy index: whole numbers, slices, `...` and None."""
        if index is None:  # The channel axis, which nearly every window gets.
            return Region(self.along, (range(1), *self.layout))
        parts = index if isinstance(index, tuple) else (index,)
        dots = [place for place, part in enumerate(parts) if part is Ellipsis]
        spare = len(self.layout) - sum(part is not None for part in parts) + len(dots)
        if spare < 0 or len(dots) > 1:
            raise PlanError(f"the index {index!r} does not fit the shape {self.shape}.")
        place = dots[0] if dots else len(parts)
        along, axes = list(self.along), iter(self.layout)
        layout: list[int | range] = []
        for part in (*parts[:place], *[slice(None)] * spare, *parts[place + 1 :]):
            if part is None:
                layout.append(range(1))
                continue
            axis: Any = next(axes)
            taken = _taken(along[axis] if isinstance(axis, int) else axis, part)
            if isinstance(axis, int):
                along[axis] = taken
            if isinstance(taken, range):
                layout.append(axis if isinstance(axis, int) else taken)
        return Region(tuple(along), tuple(layout))

    def with_axes(self, changed: Mapping[int, range | int]) -> "Region":
        along = tuple([changed.get(axis, at) for axis, at in enumerate(self.along)])
        kept = [a for a in self.layout if isinstance(a, range) or isinstance(along[a], range)]
        return Region(along, tuple(kept))

    def moved(self, affine: np.ndarray) -> np.ndarray:
        """Return the affine of the result, given the file's. Dropped spatial axes come last."""
        step = np.eye(4)
        for axis, at in enumerate(self.along[:3]):
            step[axis, [axis, 3]] = (1, at) if isinstance(at, int) else (at.step, at.start)
        dropped = [axis for axis, at in enumerate(self.along[:3]) if isinstance(at, int)]
        return affine @ step[:, [*sorted(range(3), key=dropped.__contains__), 3]]


def _taken(positions: Any, part: Any) -> Any:
    try:
        if isinstance(part, bool) or getattr(part, "ndim", 0) > 0:
            raise TypeError
        return positions[part if isinstance(part, slice) else operator.index(part)]
    except IndexError:
        raise PlanError(f"index {part} is outside an axis of size {len(positions)}.") from None
    except (TypeError, ValueError):
        raise PlanError(
            f"a lazy tensor takes whole numbers, slices, ... and None as indices, not {part!r}. "
            "For other indexing, call .read() first."
        ) from None


@dataclass(slots=True)
class Origin:
    """The file and the random seed that all tensors cut from one image of one record share."""

    file: BIDSFile
    reference: BIDSReference
    cache_gb: float
    seed: str
    """Spells out the seed, the epoch and the record."""
    windows: Iterator[int] = field(default_factory=itertools.count)
    opened: Volume | None = None

    @property
    def volume(self) -> Volume:
        if self.opened is None:
            self.opened = open_volume(self.file.path, self.cache_gb)
        return self.opened

    def draw(self) -> int:
        """Return 256 random bits. A hash is stable across releases, and faster than a generator."""
        text = f"{self.seed} {self.reference.name} {next(self.windows)}"
        return int.from_bytes(hashlib.sha256(text.encode()).digest())


class LazyTensor:
    """Part of an image, with nibabel's axes (i, j, k, t). Only `read` touches its voxels.

    It takes NumPy's basic indexing: whole numbers, slices with any step, `...` and None. A window
    that does not fit is an error. The affine follows the crop, as does a `MetaTensor`'s.

    Nothing but headers is read until the record function returns. `.nii` files are memory-mapped.
    A `.nii.gz` file is inflated into the cache when first read, and mapped from there. If
    `cache_gb` leaves no room, it is inflated at each read, as far as the window reaches.

    Example:
        >>> from trainrig.datasets.bids import BIDSDataset, BIDSReference
        >>> records = BIDSDataset.open("study").records(BIDSReference(suffix="T1w"))
        >>> windows = records.select(lambda record: record["T1w"].random_window(i=8, j=8, k=4))
        >>> windows.read([0])[0].shape
        (8, 8, 4)
    """

    __slots__ = ("_origin", "_plan")

    def __init__(self, origin: Origin, plan: Region | Callable[[], Region] | None = None) -> None:
        self._origin = origin
        self._plan = plan  # None is the whole image. A function waits for a mask to be read.

    def __getitem__(self, index: Any) -> "LazyTensor":
        return self._then(lambda region: region.indexed(index))

    def random_window(
        self, i: int | None = None, j: int | None = None, k: int | None = None, t: int | None = None
    ) -> "LazyTensor":
        """Cut a window of these sizes at a uniformly random place. Other axes stay whole."""
        bits = self._origin.draw()

        def cut(region: Region) -> Region:
            along, rest = list(region.along), bits
            for axis, size in enumerate((i, j, k, t)):
                if size is None:
                    continue
                at = along[axis] if axis < len(along) else None
                if not isinstance(at, range):
                    raise PlanError(
                        f"{self.file.path} has no axis {AXES[axis]} to cut a window on."
                    )
                if not isinstance(size, int | np.integer) or not 0 < size <= len(at):
                    raise PlanError(
                        f"a window of {AXES[axis]}={size!r} does not fit {self.file.path}, which "
                        f"has shape {region.shape} here."
                    )
                rest, start = divmod(rest, len(at) - int(size) + 1)
                along[axis] = at[start : start + size]
            return Region(tuple(along), region.layout)

        return self._then(cut)

    def window_like(self, other: "LazyTensor") -> "LazyTensor":
        """Cut the voxels that `other` covers on i, j and k, as for the mask of a window."""
        self._require_grid_of(other)

        def copy(region: Region) -> Region:
            if int in map(type, region.along[:3]):
                raise PlanError(f"window_like needs all of i, j and k of {self.file.path}.")
            return region.with_axes(dict(enumerate(other._region.along[:3])))

        return self._then(copy, waits=callable(other._plan))

    def bound_to_mask(self, mask: "LazyTensor", margin: int = 0) -> "LazyTensor":
        """Crop to the box around the non-zero voxels of `mask`, widened by `margin` voxels.

        A process reads each mask once for this, as soon as `shape` or `affine` is asked for.
        """
        self._require_grid_of(mask)
        if margin < 0:
            raise PlanError(f"got {margin}, but a margin cannot be negative.", "margin")

        def bound(region: Region) -> Region:
            changed = {}
            for axis, (low, high) in enumerate(mask._box()):
                if isinstance(at := region.along[axis], range):
                    first, last = (low - margin, high + margin)[:: 1 if at.step > 0 else -1]
                    skipped = len(range(at.start, first, at.step))
                    changed[axis] = at[skipped : max(0, (last - at.start) // at.step + 1)]
            return region.with_axes(changed)

        return self._then(bound, waits=True)

    def read(self) -> Any:
        """Read the voxels as a new array, or as the `Codes` or `MetaTensor` of the reference."""
        return self.dressed(self.__array__())

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis. After `bound_to_mask`, asking for it reads the mask."""
        return self._region.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        reference, volume = self.reference, self._origin.volume
        if reference.dtype is not None:
            return reference.dtype
        is_scaled = reference.is_scaled and volume.has_scale
        return np.result_type(volume.dtype, np.float64) if is_scaled else volume.dtype

    @property
    def affine(self) -> np.ndarray:
        """The (4, 4) map from this part's own voxel indices to the world, in mm."""
        return self._region.moved(self._origin.volume.affine)

    @property
    def file(self) -> BIDSFile:
        return self._origin.file

    @property
    def metadata(self) -> dict[str, Any]:
        return self.file.metadata

    @property
    def reference(self) -> BIDSReference:
        return self._origin.reference

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator["LazyTensor"]:
        return (self[position] for position in range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return read_stacked([self], np.empty, dtype)[0, ...]

    def __repr__(self) -> str:
        return f"<LazyTensor of {self.file.path.name}>"

    def dressed(self, values: np.ndarray) -> Any:
        """Wrap this tensor's `values` as `Codes` or a `MetaTensor`, if its reference says so."""
        volume = self._origin.volume
        if self.reference.dequantize == "attach":
            return Codes(values, volume.slope, volume.inter)
        if self.reference.return_type == ReturnType.METATENSOR:
            return _as_metatensor(values, self._region, volume)
        return values

    @property
    def _region(self) -> Region:
        if not isinstance(self._plan, Region):
            self._plan = self._plan() if self._plan else Region.whole(self._origin.volume.shape)
        return self._plan

    def _then(self, step: Callable[[Region], Region], waits: bool = False) -> "LazyTensor":
        if waits or callable(self._plan):
            return LazyTensor(self._origin, lambda: step(self._region))
        return LazyTensor(self._origin, step(self._region))

    def _require_grid_of(self, other: "LazyTensor") -> None:
        if not isinstance(other, LazyTensor):
            raise PlanError(f"expected a LazyTensor of the record, not {type(other).__name__}.")
        if difference := self._origin.volume.grid_difference(other._origin.volume):
            raise DataError(difference)

    def _box(self) -> list[tuple[int, int]]:
        """Return the lowest and highest i, j and k of the region's non-zero voxels, in the file."""
        volume, along = self._origin.volume, self._region.along
        key = (along, self.reference.is_scaled, self.reference.dtype)
        if (box := volume.boxes.get(key)) is None:
            spans = [range(at, at + 1) if isinstance(at, int) else at for at in along]
            values = self.__array__()
            if not (filled := (values != 0) & (values == values)).any():
                raise DataError(f"The mask {self.file.path} is empty, so it bounds nothing.")
            filled, box = filled.reshape([len(span) for span in spans]), []
            for axis, span in enumerate(spans[:3]):
                others = tuple(other for other in range(len(spans)) if other != axis)
                found = np.array(span)[filled.any(axis=others)]
                box.append((int(found.min()), int(found.max())))
            volume.boxes = {key: box}
        return box


def read_stacked(
    tensors: Sequence[LazyTensor], allocate: Allocate, dtype: Any = None
) -> np.ndarray:
    """Read tensors of one shape into an array of (tensors, *shape)."""
    shape = tensors[0].shape
    dtype = dtype or np.result_type(*{tensor.dtype for tensor in tensors})
    if 0 in shape:
        return np.empty((len(tensors), *shape), dtype)
    # Files are opened before anything is allocated, since a damaged header may claim terabytes.
    parts = [(t._origin, t._origin.volume.stored(t._region.slices)) for t in tensors]
    batch = allocate((len(tensors), *shape), dtype)
    for position, (origin, view) in enumerate(parts):
        values, volume = _gathered(view), origin.volume
        if volume.has_scale and origin.reference.is_scaled:
            values = values * np.float64(volume.slope) + volume.inter
        batch[position] = values.reshape(shape)
    return batch


def _gathered(view: np.ndarray) -> np.ndarray:
    """Copy a small window into contiguous memory, and return anything else as it is.

    A window's time goes into waiting for its rows. Moving each as one item lets the processor fetch
    many at once, which about halves that.
    """
    if view.ndim < 2 or view.nbytes > MOST_GATHERED_BYTES:
        return view
    if view.strides[-1] == view.itemsize:
        return view.view(_row_type(view.shape[-1] * view.itemsize)).copy().view(view.dtype)
    return _gathered(view.T).T if view.strides[0] == view.itemsize else view


@cache
def _row_type(size: int) -> np.dtype:
    return np.dtype(f"V{size}")


def _as_metatensor(values: np.ndarray, region: Region, volume: Volume) -> Any:
    """Wrap `values` with their affine. A time axis, or one made by `[None]`, is the channels."""
    import torch
    from monai.data import MetaTensor

    is_spatial = [axis in (0, 1, 2) for axis in region.layout]
    others = [place for place, spatial in enumerate(is_spatial) if not spatial]
    affine = region.moved(volume.affine)
    meta = {
        "filename_or_obj": str(volume.path),
        "original_affine": affine,
        "original_channel_dim": others[0] if others else float("nan"),
        "spatial_shape": np.array(values.shape, int)[np.array(is_spatial, bool)],
        "space": "RAS",
    }
    return MetaTensor(torch.from_numpy(values), meta=meta | {"affine": torch.tensor(affine)})


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to every value inside nested dicts, lists and tuples."""
    if isinstance(value, Mapping):
        return {name: mapped(part, change) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return rebuilt(value, [mapped(part, change) for part in value])
    return change(value)


def rebuilt(model: Sequence[Any], parts: list[Any]) -> Any:
    """Return `parts` in the type of `model`: a list, a tuple or a named tuple."""
    kind: Any = type(model)
    return kind(*parts) if hasattr(model, "_fields") else kind(parts)
