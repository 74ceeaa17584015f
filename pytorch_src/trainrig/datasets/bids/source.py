"""The scans of a BIDS folder or of one loose file, read as whole volumes with their masks."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from trainrig.data import Field, Record, Source
from trainrig.data.volumes import LABEL_NAMES, UNLABELLED, ZOOM
from trainrig.datasets.bids import demo, derivative, relations
from trainrig.datasets.bids.index import (
    BIDSIndex,
    BIDSReference,
    NoMatchError,
    derive_key,
    describe_incomplete,
    join,
)
from trainrig.datasets.bids.nifti import Volume, axes_for, orientation_of, turned
from trainrig.datasets.bids.tree import IMAGE_EXTENSIONS, BIDSFile, parse_name, schema
from trainrig.errors import DamagedRecordError, DataError
from trainrig.formatting import counted, listed
from trainrig.io.files import stamp_of
from trainrig.terminal import log

MOST_LABEL = np.iinfo(np.int16).max
LABEL_TOLERANCE = 0.02
ZOOM_TOLERANCE = 0.02
"""Closer to the model's voxel size than this, interpolation would blur more than it mends."""
MOST_RESAMPLED_VOXELS = 10**9


@dataclass(frozen=True)
class Scan:
    """One record to segment: its images and masks."""

    id: str
    files: Mapping[str, Path]
    """Its images, and those of its masks that exist, by name."""
    folder: Path = Path()
    """Where its predicted mask goes within a derivative, such as `sub-01/anat`."""


@dataclass(frozen=True)
class Study:
    """The scans that were found in a folder or file, with the names of their images and masks."""

    location: Path
    """The BIDS folder, or the loose file."""
    scans: Sequence[Scan]
    images: Sequence[str]
    masks: Sequence[str] = ()
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)
    doubts: Mapping[str, str] = field(default_factory=dict)
    """Why a column is text although it looks like numbers."""


def loose_file(path: Path, images: Sequence[BIDSReference]) -> Study:
    """Return a study of one NIfTI file outside a BIDS folder, for a model of one input."""
    if not path.name.lower().endswith(IMAGE_EXTENSIONS):
        raise DataError(f"{path} is neither a BIDS folder nor a .nii or .nii.gz file.")
    if len(images) > 1:
        raise DataError(
            f"{path} is one image, but the model needs {listed(image.name for image in images)}. "
            "Put them in a BIDS folder, and give that."
        )
    id, name = re.sub(r"(?i)\.nii(\.gz)?$", "", path.name), images[0].name
    if "subject" in (entities := parse_name(path.name) or {}):
        id = id.rpartition("_")[0]
        suffix = entities["suffix"]
        if suffix in schema().suffixes and suffix not in images[0].query["suffix"]:
            raise DataError(
                f"{path} is named as a {suffix}, but the model takes a {name}. To give it to the "
                f"model all the same, set data_loader.args.references.{name}.suffix={suffix}."
            )
    return Study(path, [Scan(id, {name: path})], [name])


def in_folder(
    index: BIDSIndex,
    images: Sequence[BIDSReference],
    masks: Sequence[BIDSReference],
    needs_masks: bool,
) -> Study:
    """Return a study with a scan for each file of the first of `images` that has all the others."""
    selected = {image.name: index.images(image) for image in images}
    joined = join(selected, derive_key(selected))
    if joined.incomplete:
        log.warning(f"Dropped {describe_incomplete(joined.incomplete)}")
    if not joined.records:
        raise DataError(f"No subject in {index.root} has all of {listed(selected)}.")
    records = [files for _, files in joined.records]
    firsts = [files[images[0].name] for files in records]
    ids = [file.path.name.rpartition("_")[0] for file in firsts]
    if repeated := [id for id, count in Counter(ids).items() if count > 1]:
        alike = [files for id, files in zip(ids, records, strict=True) if id == repeated[0]]
        paths = dict.fromkeys(file.path for files in alike for file in files.values())
        raise DataError(
            f"Several records would be named {repeated[0]}, from {listed(paths, 6)}. "
            "Narrow data_loader.args.references, or name first the input that varies."
        )

    found = {mask.name: _masks_by_scan(index, selected, mask, needs_masks) for mask in masks}
    found = {name: by_scan for name, by_scan in found.items() if by_scan or needs_masks}
    values, doubts = relations.columns_for(firsts, relations.table_fields(index.relations.values()))
    if mask := next((file for by_scan in found.values() for file in by_scan.values()), None):
        values[LABEL_NAMES] = np.full(len(ids), relations.label_names(mask), object)
    scans = []
    for id, first, files in zip(ids, firsts, records, strict=True):
        files |= {name: by_scan[first] for name, by_scan in found.items() if first in by_scan}
        folder = first.path.parent.relative_to(first.tree.root)
        scans.append(Scan(id, {name: file.path for name, file in files.items()}, folder))
    return Study(index.root, scans, list(selected), list(found), values, doubts)


def _masks_by_scan(
    index: BIDSIndex, images: Mapping[str, list[BIDSFile]], mask: BIDSReference, is_needed: bool
) -> dict[BIDSFile, BIDSFile]:
    """Map each scan that has a mask, by its first image, to that mask."""
    key = f"data_loader.args.references.{mask.name}"
    try:
        selected = {**images, mask.name: index.images(mask)}
    except NoMatchError as error:
        if is_needed:
            raise DataError(f"{error} {key} selects it.") from None
        return {}
    by_scan: dict[BIDSFile, BIDSFile] = {}
    for _, files in join(selected, derive_key(selected)).records:
        scan, found = files[next(iter(images))], files[mask.name]
        if (other := by_scan.setdefault(scan, found)) != found:
            raise DataError(
                f"{scan.path} has several masks: {other.path} and {found.path}. Choose by an "
                f"entity or the scope, under {key}."
            )
    used = set(by_scan.values())
    if unused := [file.path.name for file in selected[mask.name] if file not in used]:
        log.warning(f"Left out {counted(len(unused), 'mask')} without a scan: {listed(unused)}.")
    return by_scan


class BIDSSource(Source):
    """The scans of a study as records. Volumes are (i, j, k) or (i, j, k, channels).

    All are turned to one `orientation`, by default that of the first scan. With `resample_to`, a
    voxel size in mm, each record also has `zoom`: its own voxel size divided by that one. Volumes
    stay on their own grids, and the training window and the task apply the zoom.
    """

    noun = "scan"
    location: Path

    def __init__(
        self,
        study: Study,
        orientation: str | None,
        labelled_only: bool,
        resample_to: Sequence[float] | None = None,
    ) -> None:
        self.location, self.synthetic = study.location, demo.is_synthetic(study.location)
        self.scans, self.images, self.masks = study.scans, study.images, study.masks
        self.first, self.labelled_only = study.images[0], labelled_only
        self.ids = np.array([scan.id for scan in self.scans])
        self.resample_to = resample_to
        self.fields = {name: self._describe(name) for name in self.images}
        self.fields |= {ZOOM: Field(ZOOM, "float64", (3,))} if resample_to else {}
        self.fields |= {name: Field(name, "int16", (None,) * 3, "voxel") for name in self.masks}
        self.orientation = orientation or next(
            (orientation_of(volume.affine) for volume in self._volumes(self.first)), "RAS"
        )
        self.columns = {n: values for n, values in study.columns.items() if n not in self.fields}
        self._doubts = study.doubts

    def read(self, index: int, names: Collection[str]) -> Record:
        files = self.scans[index].files
        first = Volume(files[self.first])
        record = {ZOOM: self._zoom(first)} if ZOOM in names else {}
        for name in [name for name in names if name != ZOOM]:
            if name not in files:
                values = np.full((*first.shape, 1, 1)[:3], UNLABELLED, np.int16)
            else:
                volume = Volume(files[name])
                if difference := first.grid_difference(volume):
                    raise DamagedRecordError(difference)
                values = _values_of(volume, self.fields[name])
            values = turned(values, orientation_of(first.affine), self.orientation)
            record[name] = np.ascontiguousarray(values)
        return record

    def stamps(self, indices: Sequence[int]) -> Sequence[object]:
        return [[(p, stamp_of(p)) for p in self.scans[n].files.values()] for n in indices]

    def identity(self) -> Any:
        return self.orientation, self.resample_to

    def present(self) -> np.ndarray:
        """Whether each scan's files exist. A link that git-annex has not fetched does not."""
        return np.array([all(path.exists() for path in scan.files.values()) for scan in self.scans])

    def locate(self, index: int, name: str | None = None) -> str:
        return f"scan {self.ids[index]}"

    def column(self, name: str) -> np.ndarray:
        if name in self._doubts:
            raise DataError(self._doubts[name])
        return self.columns[name]

    def leave_out_unmeasured(
        self, indices: np.ndarray, names: Collection[str]
    ) -> tuple[np.ndarray, list[str]]:
        omissions = []
        for name in self.masks if self.labelled_only else ():
            lacking = np.array(
                [name in names and name not in self.scans[n].files for n in indices], bool
            )
            if len(ids := self.ids[indices[lacking]]):
                omissions.append(
                    f"Left out {counted(len(ids), 'scan')} without a {name}: {listed(ids, 10)}."
                )
            indices = indices[~lacking]
        return indices, omissions

    def write_mask(self, folder: Path, id: object, labels: np.ndarray) -> None:
        scan = self.scans[self._index_of[id]]
        stem = folder / derivative.PIPELINE / scan.folder / f"{id}_dseg"
        derivative.write_mask(stem, labels, self.orientation, scan.files[self.first], self._root)

    def describe_masks(self, folder: Path, names: Mapping[int, str]) -> None:
        name = f"Segmentations of {'synthetic data' if self.synthetic else self.location.name}"
        links = {"source": self._root.as_uri()}
        derivative.describe(folder / derivative.PIPELINE, name, "derivative", DatasetLinks=links)
        derivative.write_labels(folder / derivative.PIPELINE, names)

    def voxel_sizes(self, indices: Iterable[int]) -> np.ndarray:
        """The voxel sizes in mm: (records, 3), on the axes of `orientation`."""
        return np.array(
            [self._voxel_size(Volume(self.scans[n].files[self.first])) for n in indices]
        )

    def _voxel_size(self, volume: Volume) -> np.ndarray:
        return volume.voxel_size[axes_for(orientation_of(volume.affine), self.orientation)]

    def _zoom(self, volume: Volume) -> np.ndarray:
        size = self._voxel_size(volume)
        zoom = size / np.array(self.resample_to)
        if not 0 < (voxels := np.prod(volume.shape[:3]) * zoom.prod()) <= MOST_RESAMPLED_VOXELS:
            raise DamagedRecordError(
                f"{volume.path} has voxels of {in_mm(size)}. Resampled, it would have "
                f"{voxels:.3g} of them, and the limit is {MOST_RESAMPLED_VOXELS:,}. Check the "
                "sizes and the unit in its header."
            )
        return np.where(np.abs(zoom - 1) <= ZOOM_TOLERANCE, 1.0, zoom)

    @property
    def _root(self) -> Path:
        return self.location if self.location.is_dir() else self.location.parent

    @cached_property
    def _index_of(self) -> dict[object, int]:
        return {id: index for index, id in enumerate(self.ids.tolist())}

    def _describe(self, name: str) -> Field:
        shape = next((volume.shape for volume in self._volumes(name)), ())
        channels = int(np.prod(shape[3:]))
        axes = (None, None, None, *[channels] * (channels > 1))
        return Field(name, "float32", axes, "voxel", extent=ZOOM if self.resample_to else None)

    def _volumes(self, name: str) -> Iterator[Volume]:
        """Yield the readable headers of one image. Damage is reported when a record is read."""
        for scan in self.scans:
            with suppress(DamagedRecordError):
                yield Volume(scan.files[name])


def in_mm(voxel_size: Iterable[float]) -> str:
    return f"{' x '.join(f'{size:.3g}' for size in voxel_size)} mm"


def _values_of(volume: Volume, field: Field) -> np.ndarray:
    values, path = volume.whole(), volume.path
    if values.dtype.kind == "c" or values.ndim < 3:
        raise DamagedRecordError(f"{path} holds {values.dtype} {values.shape}, not a real volume.")
    if (channels := int(np.prod(values.shape[3:]))) != field.channel_count:
        raise DamagedRecordError(
            f"{path} has {counted(channels, 'volume')}, but '{field.name}' takes "
            f"{field.channel_count}."
        )
    values = values.reshape((*values.shape[:3], *[channels] * field.has_channel_axis), order="F")
    if volume.has_scale:
        values = values * np.float64(volume.slope) + volume.inter
    if field.dtype == "float32":
        return values.astype(np.float32)
    # Codes with a scale hold a label to within half a step. From a step of 1 up, that loses it.
    step = abs(volume.slope) if volume.dtype.kind != "f" and abs(volume.slope) < 1 else 0
    tolerance = max(LABEL_TOLERANCE, step / 2 + 1e-4)
    labels = np.rint(values) if values.dtype.kind == "f" else values
    is_whole = labels is values or np.abs(labels - values).max() <= tolerance
    if not (is_whole and labels.min() >= 0 and labels.max() <= MOST_LABEL):
        raise DamagedRecordError(
            f"{path} is not a mask: its labels should be whole numbers from 0 to {MOST_LABEL:,}, "
            f"but it has fractions or other values, from {values.min():g} to {values.max():g}."
        )
    return labels.astype(np.int16)
