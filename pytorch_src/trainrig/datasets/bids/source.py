"""A BIDS folder as the engine's source: whole volumes, with the mask of each."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from trainrig.data import Field, Record, Source
from trainrig.data.volumes import LABEL_NAMES, UNLABELLED
from trainrig.datasets.bids import columns, demo, derivative
from trainrig.datasets.bids.index import BIDSIndex, NoMatchError
from trainrig.datasets.bids.joining import derive_key, describe_incomplete, join
from trainrig.datasets.bids.nifti import Volume
from trainrig.datasets.bids.orientation import axes_for, orientation_of, turned
from trainrig.datasets.bids.reference import BIDSReference
from trainrig.errors import DamagedRecordError, DataError
from trainrig.formatting import counted, listed
from trainrig.io.files import stamp_of
from trainrig.terminal import log

MOST_LABEL = np.iinfo(np.int16).max
LABEL_TOLERANCE = 0.02


class BIDSSource(Source):
    """One record for each scan of the first of `images`. Volumes are (i, j, k[, channels]).

    All are turned to one `orientation`, by default that of the first scan.
    """

    noun = "scan"
    location: Path

    def __init__(
        self,
        dataset: BIDSIndex,
        images: Sequence[BIDSReference],
        masks: Sequence[BIDSReference],
        orientation: str | None,
        labelled_only: bool,
    ) -> None:
        self.location, self.synthetic = dataset.root, demo.is_synthetic(dataset.root)
        self.first, self.labelled_only = images[0].name, labelled_only
        selected = {image.name: dataset.images(image) for image in images}
        joined = join(selected, derive_key(selected))
        if joined.incomplete:
            log.warning(f"Dropped {describe_incomplete(joined.incomplete)}")
        self.files = [files for _, files in joined.records]
        if not self.files:
            names = listed(image.name for image in images)
            raise DataError(f"No subject in {dataset.root} has all of {names}.")
        scans = [files[self.first] for files in self.files]
        self.ids = np.array([scan.path.name.rpartition("_")[0] for scan in scans])
        ids, counts = np.unique(self.ids, return_counts=True)
        for id in ids[counts > 1][:1]:
            paths = (
                file.path for n in np.flatnonzero(self.ids == id) for file in self.files[n].values()
            )
            raise DataError(
                f"Several records would be named {id}, from {listed(dict.fromkeys(paths), 6)}. "
                "Narrow data_loader.args.references, or name first the input that varies."
            )
        self.masks = [mask.name for mask in masks if self._add_masks(dataset, images, mask)]
        self.fields = {image.name: self._describe(image.name) for image in images}
        self.fields |= {name: Field(name, "int16", (None,) * 3, "voxel") for name in self.masks}
        self.orientation = orientation or next(
            (orientation_of(volume.affine) for volume in self._volumes(self.first)), "RAS"
        )

        tables = columns.table_fields(dataset.relations.values())
        found, self._doubts = columns.columns_for(scans, tables)
        for mask in [files[name] for name in self.masks for files in self.files if name in files][
            :1
        ]:
            found[LABEL_NAMES] = np.full(len(scans), columns.label_names(mask), object)
        self.columns = {name: values for name, values in found.items() if name not in self.fields}

    def read(self, index: int, names: Collection[str]) -> Record:
        files = self.files[index]
        first = Volume(files[self.first].path)
        record = {}
        for name in names:
            if name not in files:
                values = np.full((*first.shape, 1, 1)[:3], UNLABELLED, np.int16)
            else:
                volume = Volume(files[name].path)
                if difference := first.grid_difference(volume):
                    raise DamagedRecordError(difference)
                values = _values_of(volume, self.fields[name])
            values = turned(values, orientation_of(first.affine), self.orientation)
            record[name] = np.ascontiguousarray(values)
        return record

    def stamps(self, indices: Sequence[int]) -> Sequence[object]:
        return [[(f.path, stamp_of(f.path)) for f in self.files[n].values()] for n in indices]

    def identity(self) -> Any:
        return self.orientation

    def present(self) -> np.ndarray:
        """A link whose content git-annex has not fetched is absent."""
        return np.array([all(file.path.exists() for file in fs.values()) for fs in self.files])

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
            lacking = np.array([name in names and name not in self.files[n] for n in indices], bool)
            if len(ids := self.ids[indices[lacking]]):
                omissions.append(
                    f"Left out {counted(len(ids), 'scan')} without a {name}: {listed(ids, 10)}."
                )
            indices = indices[~lacking]
        return indices, omissions

    def write_mask(self, folder: Path, id: object, labels: np.ndarray) -> None:
        scan = self.files[self._index_of[id]][self.first]
        derivative.write_mask(folder, scan, self.location, labels, self.orientation)

    def describe_masks(self, folder: Path, names: Mapping[int, str]) -> None:
        name = f"Segmentations of {'synthetic data' if self.synthetic else self.location.name}"
        links = {"source": self.location.as_uri()}
        derivative.describe(folder / derivative.PIPELINE, name, "derivative", DatasetLinks=links)
        derivative.write_labels(folder / derivative.PIPELINE, names)

    def voxel_sizes(self, indices: Iterable[int]) -> np.ndarray:
        """(records, 3) in mm, on the axes of `orientation`."""
        sizes = []
        for index in indices:
            affine = Volume(self.files[index][self.first].path).affine
            sizes.append(
                np.linalg.norm(affine[:3, :3], axis=0)[
                    axes_for(orientation_of(affine), self.orientation)
                ]
            )
        return np.array(sizes)

    @cached_property
    def _index_of(self) -> dict[object, int]:
        return {id: index for index, id in enumerate(self.ids.tolist())}

    def _add_masks(
        self, dataset: BIDSIndex, images: Sequence[BIDSReference], mask: BIDSReference
    ) -> bool:
        """Put each mask among its scan's files. False if the data has none, and may have none."""
        try:
            selected = {reference.name: dataset.images(reference) for reference in (*images, mask)}
        except NoMatchError as error:
            if self.labelled_only:
                raise DataError(
                    f"{error} data_loader.args.references.{mask.name} selects it."
                ) from None
            return False
        by_scan = {files[self.first].path: files for files in self.files}
        used = set()
        for _, files in join(selected, derive_key(selected)).records:
            scan, found = files[self.first].path, files[mask.name]
            if (other := by_scan[scan].setdefault(mask.name, found)) != found:
                raise DataError(
                    f"{scan} has several masks: {other.path} and {found.path}. Choose by an entity "
                    f"or the scope, under data_loader.args.references.{mask.name}."
                )
            used.add(found)
        if unused := [file.path.name for file in selected[mask.name] if file not in used]:
            log.warning(
                f"Left out {counted(len(unused), 'mask')} without a scan: {listed(unused)}."
            )
        return bool(used) or self.labelled_only

    def _describe(self, name: str) -> Field:
        shape = next((volume.shape for volume in self._volumes(name)), ())
        channels = int(np.prod(shape[3:]))
        return Field(name, "float32", (None, None, None, *[channels] * (channels > 1)), "voxel")

    def _volumes(self, name: str) -> Iterator[Volume]:
        """Damage is passed over here. It is reported when the record is read."""
        for files in self.files:
            with suppress(DamagedRecordError):
                yield Volume(files[name].path)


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
    # A mask that was saved with a scale is whole only to within rounding.
    labels = np.rint(values) if values.dtype.kind == "f" else values
    is_whole = labels is values or np.abs(labels - values).max() <= LABEL_TOLERANCE
    if not (is_whole and labels.min() >= 0 and labels.max() <= MOST_LABEL):
        raise DamagedRecordError(
            f"{path} is not a mask: its labels should be whole numbers from 0 to {MOST_LABEL:,}, "
            f"but it has fractions or other values, from {values.min():g} to {values.max():g}."
        )
    return labels.astype(np.int16)
