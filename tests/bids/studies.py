"""Small BIDS folders, and record functions that workers can import."""

import json
from pathlib import Path

import nibabel
import numpy as np

from trainrig import build_loader

OBLIQUE = np.array([[0.9, 0.2, 0, -10], [-0.2, 1.1, 0.3, 20], [0, -0.3, 2, 5], [0, 0, 0, 1]], "f4")


def save(path, values, affine=OBLIQUE, scale=None, kind=nibabel.Nifti1Image):
    """Write `values` as they are, in their own byte order, with `scale` in the header."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    header = kind.header_class(endianness=values.dtype.byteorder.replace("|", "="))
    header.set_data_dtype(values.dtype)
    header.set_data_shape(values.shape)
    header.set_sform(affine, "scanner")
    header["pixdim"][1:4] = np.linalg.norm(affine[:3, :3], axis=0)
    header["vox_offset"] = header.single_vox_offset
    header["scl_slope"], header["scl_inter"] = scale or (1, 0)
    with nibabel.openers.Opener(path, "wb") as file:
        file.write(header.binaryblock + bytes(4) + values.tobytes("F"))
    return path


def touch(root, *names):
    """Empty files, which is all that indexing needs."""
    for name in names:
        write(root, name, "")
    return root


def write(root, name, content):
    path = Path(root, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return path


def scan_path(root, number, extension=".nii.gz"):
    return Path(root, f"sub-{number:02}/anat/sub-{number:02}_T1w{extension}")


def mask_path(root, number):
    return Path(root, f"derivatives/labels/sub-{number:02}/anat/sub-{number:02}_dseg.nii.gz")


def write_study(root, subjects=6):
    """Scans of unequal size whose voxels count up from 10,000 x subject, and masks of a box."""
    for number in range(1, subjects + 1):
        shape = (10 + number, 12, 9 + number % 2)
        scan = np.arange(np.prod(shape), dtype="i4").reshape(shape) + 10_000 * number
        mask = np.zeros(shape, "u1")
        mask[2:7, 3:9, 1:5] = 1 + scan[2:7, 3:9, 1:5] % 2
        save(scan_path(root, number), scan)
        save(mask_path(root, number), mask)
    rows = "".join(f"sub-{n:02}\t{20 + n}\t{'AB'[n % 2]}\n" for n in range(1, subjects + 1))
    write(root, "participants.tsv", f"participant_id\tage\tsite\n{rows}")
    return root


def loader_for(root, **args):
    args = {
        "data_dir": str(root),
        "inputs": ["T1w"],
        "target": "dseg",
        "validation_split": 0,
    } | args
    return build_loader({"module": "datasets.bids", "type": "BIDSDataLoader", "args": args})


def whole(path):
    return np.asanyarray(nibabel.load(path).dataobj)


def crop(record):
    window = record["T1w"].random_window(i=4, j=4, k=4)
    mask = record["dseg"].window_like(window)
    return {"image": window[None], "mask": mask, "age": record["age"], **record.key}
