"""Changes to scans: a common intensity scale, and random windows and changes for training."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import pydantic
from pydantic import NonNegativeFloat, PositiveFloat

from trainrig.config.factory import build
from trainrig.config.schema import Spec
from trainrig.data import Augmentation, Field, Fields, Record, Transform
from trainrig.data.options import ARGS, as_list
from trainrig.data.transform import FieldTransform
from trainrig.data.volumes import ZOOM, Axis, Window, window_shape
from trainrig.errors import ConfigError
from trainrig.formatting import listed, suggestion

_THREE = pydantic.Field(min_length=3, max_length=3)
_Angle = Annotated[float, pydantic.Field(ge=0, le=180)]
Degrees = _Angle | Annotated[list[_Angle], _THREE]
"""The largest rotation about each of i, j and k, or one number for all."""
Share = Annotated[float, pydantic.Field(ge=0, le=1)]
Change = Annotated[float, pydantic.Field(ge=0, lt=1)]
"""The largest relative change, up or down."""
VoxelSize = Annotated[list[PositiveFloat], _THREE]

PROBES = 4096


class NormaliseIntensity(Transform):
    """Gives the body in each scan mean 0 and standard deviation 1, for each channel.

    MRI has no unit, so scans differ by a gain and an offset, which this removes. The body is
    taken to be the voxels that are brighter than the scan's mean.
    """

    def __init__(self, fields: str | list[str]) -> None:
        self.reads = self.writes = [fields] if isinstance(fields, str) else fields

    def describe(self, fields: Fields) -> Sequence[Field]:
        return [fields[name] for name in self.writes]

    def __call__(self, record: Record, fields: Fields) -> Record:
        return {
            name: _normalised(record[name]) if fields[name].level == "voxel" else record[name]
            for name in self.writes
        }


class ClipIntensity(FieldTransform):
    """Limits `field` to the range from `low` to `high`, for values with a unit, as in CT."""

    def __init__(self, field: str, low: float, high: float) -> None:
        if not low < high:
            raise ValueError(f"low is {low:g}, which is not below high.")
        super().__init__(field)
        self.low, self.high = low, high

    def apply(self, values: np.ndarray, field: Field) -> np.ndarray:
        # An infinity stays, for the pipeline to refuse.
        return np.where(np.isinf(values), values, np.clip(values, self.low, self.high))


def _normalised(values: np.ndarray) -> np.ndarray:
    if values.ndim > 3:
        return np.stack([_normalised(channel) for channel in np.moveaxis(values, -1, 0)], axis=-1)
    if not np.isfinite(mean := values.mean(dtype=float)):
        return values  # The pipeline refuses it, and names the field.
    body = values[values > mean]
    centre, spread = (body.mean(dtype=float), body.std(dtype=float)) if len(body) else (mean, 0)
    # A body of one value, as in a binary image, has no spread of its own.
    return (values - np.float32(centre)) / np.float32(spread or centre - mean or 1)


class RandomWindow(Augmentation):
    """Cuts one window from all volumes of a record, repeating the edges of those too small.

    A `foreground` share of the windows holds a labelled voxel of `mask`, with each label that
    4,096 random probes hit as likely as any other. The rest lie anywhere. A `warped` share is
    rotated by up to `rotation` degrees and scaled by up to `scaling`, and half are flipped along
    each axis in `mirror`. The record's zoom, the rotation and the scaling take one interpolation
    together: linear for images, and the nearest voxel for masks.
    """

    def __init__(
        self,
        size: Window,
        mask: str | None = None,
        foreground: Share = 0.5,
        *,
        mirror: list[Axis] | None = None,
        rotation: Degrees = 0,
        scaling: Change = 0,
        warped: Share = 0.3,
        voxel_size: VoxelSize | None = None,
    ) -> None:
        self.size, self.mask, self.foreground = np.array(window_shape(size)), mask, foreground
        self.mirror = sorted(set(mirror or ()))
        self.rotation, self.scaling = np.radians(np.broadcast_to(rotation, 3)), scaling
        self.warped = warped if self.rotation.any() or scaling else 0
        self.voxel_size = np.array(voxel_size or [1.0] * 3)

    def __call__(self, record: Record, fields: Fields, random: np.random.Generator) -> Record:
        volumes = {name: record[name] for name in fields if fields[name].level == "voxel"}
        shape = np.array(next(iter(volumes.values())).shape[:3])
        zoom = record.get(ZOOM, np.ones(3))
        extent = np.maximum(np.rint(self.size / zoom), 1).astype(int)
        start = self._place(volumes, shape, extent, random)
        is_warped = self.warped and random.random() < self.warped
        if is_warped or (zoom != 1).any():
            steps = (self._warp(random) if is_warped else np.eye(3)) / zoom[:, None]
            centre = start + (np.minimum(extent, shape) - 1) / 2
            windows = _interpolated(volumes, centre, steps, self.size)
        else:
            windows = _sliced(volumes, start, self.size, np.maximum(self.size - shape, 0))
        flipped = tuple(axis for axis in self.mirror if random.random() < 0.5)
        return {name: np.flip(values, flipped) for name, values in windows.items()}

    def _place(
        self, volumes: Record, shape: np.ndarray, extent: np.ndarray, random: np.random.Generator
    ) -> np.ndarray:
        """Draw the corner voxel at which a box of `extent` voxels starts."""
        room = np.maximum(shape - extent, 0)
        start = random.integers(room + 1)
        if self.mask in volumes and random.random() < self.foreground:
            probes = random.integers(shape, size=(PROBES, 3))
            labels = volumes[self.mask][tuple(probes.T)]
            if len(found := np.unique(labels[labels > 0])):
                voxel = probes[np.argmax(labels == random.choice(found))]
                start = np.clip(voxel - random.integers(extent), 0, room)
        return start

    def _warp(self, random: np.random.Generator) -> np.ndarray:
        """Draw a rotation and a scaling in millimetres, as a (3, 3) matrix that acts on voxels."""
        matrix = np.eye(3) / random.uniform(1 - self.scaling, 1 + self.scaling)
        for axis, angle in enumerate(self.rotation * random.uniform(-1, 1, 3)):
            turn, a, b = np.eye(3), (axis + 1) % 3, (axis + 2) % 3
            turn[a, a] = turn[b, b] = math.cos(angle)
            turn[a, b], turn[b, a] = -math.sin(angle), math.sin(angle)
            matrix = turn @ matrix
        return matrix * self.voxel_size / self.voxel_size[:, None]


class RandomIntensity(Augmentation):
    """Changes the intensities of each channel of `fields`. Each change has its own `chance`.

    `gamma` bends them within their range, by an exponent up to that far from 1. `contrast`
    stretches them about their mean. The largest `shift` and Gaussian `noise` are in standard
    deviations of the window, so that the same options suit values of any unit.
    """

    def __init__(
        self,
        fields: str | list[str],
        gamma: Change = 0.3,
        contrast: Change = 0.25,
        shift: NonNegativeFloat = 0.25,
        noise: NonNegativeFloat = 0.2,
        chance: Share = 0.2,
    ) -> None:
        self.fields, self.chance = as_list(fields), chance
        self.gamma, self.contrast, self.shift, self.noise = gamma, contrast, shift, noise

    def __call__(self, record: Record, fields: Fields, random: np.random.Generator) -> Record:
        _require_fields(self.fields, fields, "RandomIntensity")
        return {
            name: self._changed(record[name], random)
            for name in self.fields
            if fields[name].level == "voxel"
        }

    def _changed(self, values: np.ndarray, random: np.random.Generator) -> np.ndarray:
        if values.ndim > 3:
            return np.stack([self._changed(v, random) for v in np.moveaxis(values, -1, 0)], axis=-1)
        draws = random.uniform(-1, 1, 4) * (random.random(4) < self.chance)
        limits = self.gamma, self.contrast, self.shift, self.noise
        gamma, contrast, shift, noise = (draws * limits).tolist()
        if not (gamma or contrast or shift or noise):
            return values
        values = values.copy()
        if gamma and (span := values.max() - (low := values.min())):
            values = ((values - low) / span) ** (1 + gamma) * span + low
        if contrast:
            values = values * (1 + contrast) - contrast * values.mean()
        if shift:
            values += shift * values.std()
        if noise:
            values += noise * values.std() * random.standard_normal(values.shape, np.float32)
        return values


class MONAITransform(Augmentation):
    """One of MONAI's dictionary transforms, seeded anew for each window.

    The loader puts this around each entry of `augment` whose module is in MONAI.
    """

    def __init__(self, transform: dict[str, Any], key: str = f"{ARGS}.augment") -> None:
        from monai.transforms import MapTransform

        spec = Spec.parse(transform, key)
        self.name, self.transform = spec.type, build(spec, MapTransform, key)

    def __call__(self, record: Record, fields: Fields, random: np.random.Generator) -> Record:
        import torch

        if not self.transform.allow_missing_keys:
            _require_fields(self.transform.keys, fields, self.name)
        if hasattr(self.transform, "set_random_state"):
            self.transform.set_random_state(int(random.integers(2**32)))
        volumes = {name: field for name, field in fields.items() if field.level == "voxel"}
        given = {
            name: torch.from_numpy(np.moveaxis(_with_channels(record[name]), -1, 0).copy())
            for name in volumes
        }
        changed: Any = self.transform(given)
        if isinstance(changed, list):  # The transforms that crop give `num_samples` windows.
            if len(changed) != 1:
                raise ConfigError(
                    f"{self.name} gives {len(changed)} windows. Ask it for one, and set "
                    f"{ARGS}.repeats for more.",
                    f"{ARGS}.augment",
                )
            changed = changed[0]
        windows = {}
        for name, field in volumes.items():
            values = np.moveaxis(np.asarray(changed[name]), 0, -1)
            if field.dtype == "int16" and np.abs(values - np.rint(values)).max() > 1e-3:
                raise ConfigError(
                    f"{self.name} leaves fractions in the mask '{name}'. Give it the mode "
                    "nearest for that key, or take the key out.",
                    f"{ARGS}.augment",
                )
            values = (np.rint(values) if field.dtype == "int16" else values).astype(field.dtype)
            windows[name] = values if field.has_channel_axis else values[..., 0]
        return windows


def _require_fields(names: Any, fields: Fields, owner: str) -> None:
    if unknown := [name for name in names if name not in fields]:
        advice = suggestion(unknown[0], fields)
        raise ConfigError(f"{owner} finds no {listed(unknown)}. {advice}", f"{ARGS}.augment")


def _with_channels(values: np.ndarray) -> np.ndarray:
    return values if values.ndim > 3 else values[..., None]


def _sliced(volumes: Record, start: np.ndarray, size: np.ndarray, lacking: np.ndarray) -> Record:
    index = tuple(map(slice, start, start + size))
    windows = {name: values[index] for name, values in volumes.items()}
    if not lacking.any():
        return windows
    widths = [(count // 2, count - count // 2) for count in lacking]
    return {
        name: np.pad(values, widths + [(0, 0)] * (values.ndim - 3), "edge")
        for name, values in windows.items()
    }


def _interpolated(
    volumes: Record, centre: np.ndarray, steps: np.ndarray, size: np.ndarray
) -> Record:
    """Sample windows around `centre`. Column n of `steps` is one step along the window's axis n."""
    shape = next(iter(volumes.values())).shape[:3]
    i, j, k = (np.arange(n, dtype=np.float32) - np.float32((n - 1) / 2) for n in size)
    rows = steps.astype(np.float32)[:, :, None, None]
    across = rows[:, 1] * j[:, None] + rows[:, 2] * k + centre.astype(np.float32)[:, None, None]
    places = (rows[:, 0] * i[:, None] + across.reshape(3, 1, -1)).reshape(3, -1)
    for along, length in zip(places, shape, strict=True):
        np.clip(along, 0, length - 1, out=along)
    strides = [shape[1] * shape[2], shape[2], 1]
    windows = {}
    for name, values in volumes.items():
        flat = values.reshape(-1, *values.shape[3:])
        if values.dtype.kind == "f":
            found = _linear(flat, places, shape, strides)
        else:
            found = flat.take(_flat_index(np.rint(places), strides), axis=0)
        windows[name] = found.reshape(*size, *values.shape[3:])
    return windows


def _flat_index(places: np.ndarray, strides: list[int]) -> np.ndarray:
    index = places[0].astype(np.intp) * strides[0]
    index += (places[1].astype(np.int32) * strides[1]) + places[2].astype(np.int32)
    return index


def _linear(
    flat: np.ndarray, places: np.ndarray, shape: tuple[int, ...], strides: list[int]
) -> np.ndarray:
    """Interpolate trilinearly at `places`, which are (3, points) and lie within the volume."""
    last = np.maximum(np.array(shape, np.float32) - 2, 0)[:, None]
    corner = np.minimum(np.floor(places), last)
    index = _flat_index(corner, strides)
    weights = (places - corner).reshape(3, -1, *[1] * (flat.ndim - 1))

    def blended(axis: int, offset: int) -> np.ndarray:
        if axis == 3:
            return flat[offset:].take(index, axis=0)
        low = blended(axis + 1, offset)
        if shape[axis] > 1:
            rise = blended(axis + 1, offset + strides[axis])
            rise -= low
            rise *= weights[axis]
            low += rise
        return low

    return blended(0, 0)
