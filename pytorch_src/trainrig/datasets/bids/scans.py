"""Finding the scans to segment, with their masks: in a BIDS folder, or as one loose file."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from trainrig.data.volumes import LABEL_NAMES
from trainrig.datasets.bids import columns
from trainrig.datasets.bids.entities import parse_name
from trainrig.datasets.bids.index import BIDSIndex, NoMatchError
from trainrig.datasets.bids.joining import derive_key, describe_incomplete, join
from trainrig.datasets.bids.reference import BIDSReference
from trainrig.datasets.bids.tree import IMAGE_EXTENSIONS, BIDSFile
from trainrig.errors import DataError
from trainrig.formatting import counted, listed
from trainrig.terminal import log


@dataclass(frozen=True)
class Scan:
    id: str
    files: Mapping[str, Path]
    """Its images, and those of its masks that exist, by name."""
    folder: Path = Path()
    """Where its predicted mask goes within a derivative, such as `sub-01/anat`."""


@dataclass(frozen=True)
class Study:
    location: Path
    """The BIDS folder, or the loose file."""
    scans: Sequence[Scan]
    images: Sequence[str]
    masks: Sequence[str] = ()
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)
    doubts: Mapping[str, str] = field(default_factory=dict)
    """Why a column is text although it looks like numbers."""


def loose_file(path: Path, images: Sequence[BIDSReference]) -> Study:
    """One NIfTI file of any name, as the only one of `images`."""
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
        if entities["suffix"] not in images[0].query["suffix"]:
            log.warning(f"{path.name} is named as a {entities['suffix']}, but is read as {name}.")
    return Study(path, [Scan(id, {name: path})], [name])


def in_folder(
    index: BIDSIndex,
    images: Sequence[BIDSReference],
    masks: Sequence[BIDSReference],
    needs_masks: bool,
) -> Study:
    """One scan for each file of the first of `images` that has all the others."""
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
    values, doubts = columns.columns_for(firsts, columns.table_fields(index.relations.values()))
    if mask := next((file for by_scan in found.values() for file in by_scan.values()), None):
        values[LABEL_NAMES] = np.full(len(ids), columns.label_names(mask), object)
    scans = []
    for id, first, files in zip(ids, firsts, records, strict=True):
        files |= {name: by_scan[first] for name, by_scan in found.items() if first in by_scan}
        folder = first.path.parent.relative_to(first.tree.root)
        scans.append(Scan(id, {name: file.path for name, file in files.items()}, folder))
    return Study(index.root, scans, list(selected), list(found), values, doubts)


def _masks_by_scan(
    index: BIDSIndex, images: Mapping[str, list[BIDSFile]], mask: BIDSReference, is_needed: bool
) -> dict[BIDSFile, BIDSFile]:
    """The mask of each file of the first of `images` that has one."""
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
