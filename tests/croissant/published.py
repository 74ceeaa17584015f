"""Synthetic files under the real manifests of RDDAC and DDACS."""

import io
import re
import shutil
import zipfile
from functools import cache

import h5py
import numpy as np

from support import read_json, shared_data, write_rows
from trainrig.datasets.rddac.demo import Part, hdf5_bytes

SAMPLE_IDS = [0, 500, 1002, *range(1500, 9000, 500)]
SAMPLE_SPLITS = {1500: "val", 6000: "val", 3000: "test", 7500: "test"}
DDACS_IDS = [16039, 113525, 258864]


@cache
def part_bytes(id):
    return hdf5_bytes(Part(id))


def stored(id, path="force/data"):
    """A dataset of a synthetic part, as plain h5py reads it."""
    with h5py.File(io.BytesIO(part_bytes(id))) as file:
        return file[path][()]


def write_zip(path, members, method=zipfile.ZIP_STORED):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def write_parts(path, ids, method=zipfile.ZIP_STORED):
    return write_zip(path, {f"{id:04d}.h5": part_bytes(id) for id in ids}, method)


@cache
def table_row(id):
    """Each block of 500 has 400 train, 50 val and 50 test rows, with the sample's 14, 2 and 2."""
    shift = {"val": 8, "test": 9}.get(SAMPLE_SPLITS.get(id // 500 * 500), 0)
    return Part(id).settings() | {"split": {8: "val", 9: "test"}.get((id + shift) % 10, "train")}


def write_rddac(folder, on_disk=SAMPLE_IDS, listed=None):
    """A download with the parts `on_disk` in sample.zip, and those `listed` in its table."""
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(shared_data("rddac") / "metadata.json", folder / "metadata.json")
    write_rows(folder / "process_parameters.csv", [table_row(id) for id in listed or on_disk])
    if on_disk:
        write_parts(folder / "h5" / "sample.zip", on_disk)
    return folder


def write_ddacs(folder):
    """Three simulations in two zips. Each has every field of the manifest, on a small mesh."""
    folder.mkdir(parents=True, exist_ok=True)
    manifest = shutil.copyfile(shared_data("ddacs") / "metadata.json", folder / "metadata.json")
    fields = {entry["@id"]: entry["field"] for entry in read_json(manifest)["recordSet"]}
    numbers = [f["name"] for f in fields["process-parameters"] if f["dataType"] == "sc:Float"]
    rows = [
        {"index": id, "geometry": "rectangular", **dict.fromkeys(numbers, 1.5)}
        | {"split": "train", "rddac": False}
        for id in [*DDACS_IDS, 300000]
    ]
    write_rows(folder / "process_parameters.csv", rows)
    for name, ids in {"16039_18240.zip": DDACS_IDS[:2], "258864.zip": DDACS_IDS[2:]}.items():
        members = {f"{id}.h5": _simulation(id, fields["field-map"]) for id in ids}
        write_zip(folder / "h5" / name, members, zipfile.ZIP_DEFLATED)
    return folder


def _simulation(id, fields):
    random, content = np.random.RandomState(id), io.BytesIO()
    with h5py.File(content, "w") as file:
        for field in fields:
            sizes = re.search(r"= \(([\d, ]+)\)", field["description"])
            shape = [min(int(size), 9) for size in sizes[1].split(",")] if sizes else [3]
            dtype = {"sc:Float": "f8", "sc:Integer": "i4", "sc:Text": "S8"}[field["dataType"]]
            path = field["source"]["transform"][0]["regex"]
            file[path] = (100 * random.rand(*shape)).astype(dtype)
    return content.getvalue()
