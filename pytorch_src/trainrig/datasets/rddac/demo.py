"""Synthetic data in RDDAC's layout."""

import csv
import io
import json
import re
import zipfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from trainrig.data.location import SYNTHETIC_MARK
from trainrig.datasets.rddac import layout
from trainrig.datasets.rddac.simulation import BLOCK, FAULT_LOSS, Part
from trainrig.errors import ConfigError, DataError
from trainrig.io.files import read_text
from trainrig.terminal import progress_bar

CACHED_NAME = "rddac-synthetic-v1"
DEFAULT_RECORDS = 720
SMALL_SCAN = (50, 80)
FAULTY_SHARE_OF_TEST = 1 / 12


def write_demo(folder: Path, records: int = DEFAULT_RECORDS, seed: int = 0) -> None:
    """Write `records` experiments, spread over the 18 categories. A few test parts are faulty."""
    if not 18 <= records <= 18 * BLOCK:
        raise ConfigError(f"RDDAC demo data has 18 to {18 * BLOCK:,} records, not {records:,}.")
    rounds = -(-records // 18)
    places = [(n % 18, n // 18) for n in range(records)]
    splits = {
        block * BLOCK + turn * BLOCK // rounds: {3: "val", 7: "test"}.get(
            (turn + block) % 10, "train"
        )
        for block, turn in sorted(places)
    }
    tested = [id for id, split in splits.items() if split == "test"]
    faulty = tested[1 :: round(1 / FAULTY_SHARE_OF_TEST)]
    parts = [Part(id, seed, id in faulty) for id in splits]

    (folder / "h5").mkdir(parents=True, exist_ok=True)
    write_manifest(folder / "metadata.json")
    write_table(folder / "process_parameters.csv", parts, list(splits.values()))
    with ExitStack() as stack, progress_bar("Writing synthetic data", records) as update:
        archives = {
            name: stack.enter_context(zipfile.ZipFile(folder / "h5" / f"{name}.zip", "w"))
            for name in ("concave", "convex")
        }
        for done, part in enumerate(parts, start=1):
            archive = archives[str(part.settings()["geometry"])]
            archive.writestr(zipfile.ZipInfo(f"{part.id:04d}.h5"), hdf5_bytes(part))
            update(done)
    (folder / SYNTHETIC_MARK).write_text(
        "Synthetic data in the layout of RDDAC. Nothing here was measured.\n"
        f"Scans are {SMALL_SCAN[0]} x {SMALL_SCAN[1]}, not 2000 x 3200.\n"
        f"In these parts one load cell loses {FAULT_LOSS:.0%} of its drawing force: "
        f"{', '.join(map(str, faulty))}\n",
        encoding="utf-8",
    )


def planted_faults(folder: Path) -> dict[int | str, str]:
    """The faults that `write_demo` noted in `folder`, by id. Other data has none."""
    mark = folder / SYNTHETIC_MARK
    text = read_text(mark, DataError) if mark.is_file() else ""
    found = re.search(r"^In these parts (.+): ([\d, ]*)$", text, re.MULTILINE)
    return {int(id): found[1] for id in re.findall(r"\d+", found[2])} if found else {}


def write_table(path: Path, parts: Sequence[Part], splits: Sequence[str]) -> None:
    rows = [part.settings() | {"split": split} for part, split in zip(parts, splits, strict=True)]
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def hdf5_bytes(part: Part, scan_shape: tuple[int, int] = SMALL_SCAN) -> bytes:
    settings = part.settings()
    tables = {"force/data": part.force(), "sheet_thickness/data": part.sheet()}
    if settings["has_oil"]:
        tables["oil_thickness/data"] = part.oil()
    content = io.BytesIO()
    with h5py.File(content, "w") as file:
        file.attrs.update({"id": settings.pop("index"), "synthetic": True, **settings})
        file.attrs.update({f"{name}_unit": unit for name, unit in layout.COLUMN_UNITS.items()})
        for path, values in tables.items():
            channels = layout.TABLES[path]
            _store(file, path, values).parent.attrs.update(
                columns=list(channels), units=list(channels.values()), n_measurements=len(values)
            )
            file.attrs[f"n_{path.split('/')[0].removesuffix('_thickness')}_measurements"] = len(
                values
            )
        for op in ("op10", "op20") if settings["has_pointcloud"] else ():
            z, luminescence = part.scan(op == "op20", *scan_shape)
            _store(file, f"pointcloud/{op}/luminescence", luminescence)
            group = _store(file, f"pointcloud/{op}/z", z).parent
            group.attrs.update(y_shape=scan_shape[0], x_shape=scan_shape[1])
            file.attrs["n_pointcloud_measurements"] = len(z)
    return content.getvalue()


def _store(file: h5py.File, path: str, values: np.ndarray) -> h5py.Dataset:
    return file.create_dataset(path, data=values.astype("f4"), compression="gzip")


def write_manifest(path: Path) -> None:
    terms = "column containedIn extract field fileObject fileProperty fileSet includes jsonPath key"
    terms += " recordSet regex source transform"
    types = {bool: "sc:Boolean", int: "sc:Integer", float: "sc:Float", str: "sc:Text"}
    columns = Part(0).settings() | {"split": "train"}
    files = {
        "table": "process_parameters.csv",
        "concave": "h5/concave.zip",
        "convex": "h5/convex.zip",
    }

    def record_set(id: str, fields: dict[str, tuple[str, dict[str, Any]]]) -> dict[str, Any]:
        entries = [
            {
                "@type": "cr:Field",
                "@id": f"{id}/{name}",
                "name": name,
                "dataType": kind,
                "source": src,
            }
            for name, (kind, src) in fields.items()
        ]
        return {"@type": "cr:RecordSet", "@id": id, "name": id, "field": entries}

    table = {
        name: (types[type(value)], {"fileObject": {"@id": "table"}, "extract": {"column": name}})
        for name, value in columns.items()
    }
    content = {"fileSet": {"@id": "h5-files"}, "extract": {"fileProperty": "content"}}
    field_map = {
        name: ("sc:Float", content | {"transform": [{"regex": hdf5_path}]})
        for name, hdf5_path in layout.PATHS.items()
    }
    manifest = {
        "@context": {
            "@language": "en",
            "@vocab": "https://schema.org/",
            "sc": "https://schema.org/",
            "cr": "http://mlcommons.org/croissant/",
            "conformsTo": "http://purl.org/dc/terms/conformsTo",
            "dataType": {"@id": "cr:dataType", "@type": "@vocab"},
            "isLiveDataset": "cr:isLiveDataset",
            **{term: f"cr:{term}" for term in terms.split()},
        },
        "@type": "sc:Dataset",
        "conformsTo": "http://mlcommons.org/croissant/1.1",
        "name": "Synthetic RDDAC demo",
        "description": "Synthetic deep-drawing experiments made by trainrig. Nothing was measured.",
        "version": "2.0",
        "isLiveDataset": True,  # So that it needs no checksums, and users may edit the files.
        "distribution": [
            *(
                {
                    "@type": "cr:FileObject",
                    "@id": id,
                    "name": Path(url).name,
                    "contentUrl": url,
                    "encodingFormat": "text/csv" if id == "table" else "application/zip",
                }
                for id, url in files.items()
            ),
            {
                "@type": "cr:FileSet",
                "@id": "h5-files",
                "name": "h5-files",
                "containedIn": [{"@id": "concave"}, {"@id": "convex"}],
                "encodingFormat": "application/x-hdf5",
                "includes": ["**/*.h5"],
            },
        ],
        "recordSet": [
            record_set("process-parameters", table) | {"key": {"@id": "process-parameters/index"}},
            record_set("field-map", field_map),
            *(
                record_set(
                    id, {n: ("sc:Float", {"field": {"@id": f"field-map/{n}"}}) for n in names}
                )
                for id, names in layout.VIEWS.items()
            ),
        ],
    }
    path.write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")
