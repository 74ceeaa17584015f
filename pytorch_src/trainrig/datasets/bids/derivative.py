"""Writing images and their descriptions, and an inference's masks as a BIDS derivative."""

import gzip
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

import trainrig
from trainrig.datasets.bids.nifti import Volume, orientation_of, turned
from trainrig.datasets.bids.tree import schema
from trainrig.errors import RunError
from trainrig.formatting import inert
from trainrig.io.files import write_bytes, write_csv, write_json

PIPELINE = Path("derivatives", "trainrig")
DESCRIPTION = "dataset_description.json"


def write_mask(stem: Path, labels: np.ndarray, orientation: str, scan: Path, root: Path) -> None:
    """Write `labels`, which are in `orientation`, on the grid of `scan`, a file under `root`."""
    import nibabel

    volume = Volume(scan)
    labels = turned(labels, orientation, orientation_of(volume.affine))
    header = volume.header.copy()  # It holds the qform, the sform, their codes and the units.
    header.set_data_dtype(np.uint8 if labels.max() < 256 else np.int16)
    header.set_intent("label")
    header["cal_min"], header["cal_max"], header["descrip"], header["aux_file"] = 0, 0, b"", b""
    kind = nibabel.Nifti2Image if isinstance(header, nibabel.Nifti2Header) else nibabel.Nifti1Image
    write_image(stem, kind(labels.astype(header.get_data_dtype()), None, header))
    sources = [f"bids:source:{quote(scan.relative_to(root).as_posix(), safe='/+')}"]
    write_json(Path(f"{stem}.json"), {"Sources": sources, "SpatialReference": sources[0]})


def describe(root: Path, name: str, kind: str, **more: Any) -> None:
    description = {
        "Name": name,
        "BIDSVersion": schema().version,
        "DatasetType": kind,
        "GeneratedBy": [{"Name": "trainrig", "Version": trainrig.__version__}],
    }
    write_json(_with_folder(root / DESCRIPTION), description | more)


def write_labels(root: Path, names: Mapping[int, str]) -> None:
    write_tsv(
        root / "dseg.tsv", [("index", "name"), *zip(names, map(inert, names.values()), strict=True)]
    )


def write_tsv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    write_csv(path, rows, "\t")


def write_image(stem: Path, image: Any) -> None:
    """Write `stem`.nii.gz without a time stamp, so that equal images are equal files."""
    path = _with_folder(Path(f"{stem}.nii.gz"))
    write_bytes(path, gzip.compress(image.to_bytes(), compresslevel=4, mtime=0))


def _with_folder(path: Path) -> Path:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as cause:
        raise RunError(f"Cannot write in {path.parent}: {cause.strerror}.") from cause
    return path
