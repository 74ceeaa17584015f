"""Synthetic data in RDDAC's layout. Force levels follow published ones; the shapes are made up."""

import csv
import io
import json
import re
import zipfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from trainrig.data.location import SYNTHETIC_MARK
from trainrig.datasets.rddac import layout
from trainrig.datasets.rddac.layout import STROKE_MM
from trainrig.errors import ConfigError, DataError
from trainrig.io.files import read_text
from trainrig.terminal import progress_bar

RATE_HZ = 300
BOTTOM_MM = 448.66
OILS_BY_BLOCK = ("coarse", "fine", "medium")
OILS_BY_CATEGORY = ("coarse", "medium", "fine")
BLANKHOLDER_KN = (100, 300, 500)
BLOCK = 500

# Total force in kN at 10, 20 and 25 mm and at the peak, for each block of 500 ids. Medians of
# release 2.0, from H. T. Canseven's study of it (CC BY 4.0).
_LEVELS = np.array(
    [
        [[31.9, 61.3, 77.3, 668], [33.2, 64.2, 79.6, 660], [31.7, 60.7, 76.5, 656]],
        [[33.9, 65.5, 81.2, 650], [34.9, 66.7, 81.8, 654], [34.3, 66.1, 81.5, 659]],
        [[34.2, 66.6, 83.1, 549], [36.2, 69.3, 84.9, 572], [34.9, 67.4, 83.8, 555]],
        [[53.3, 97.7, 103.7, 367], [53.7, 98.2, 104.4, 375], [53.5, 98.1, 104.2, 368]],
        [[57.8, 104.6, 110.6, 378], [56.5, 102.1, 107.1, 288], [56.0, 101.9, 106.8, 279]],
        [[60.2, 107.6, 112.3, 301], [63.6, 110.9, 115.9, 309], [60.5, 107.8, 112.8, 301]],
    ]
).reshape(18, 4)
_CELL_SHARES = np.array([0.26, 0.24, 0.255, 0.245])
FAULT_LOSS = 0.15

CACHED_NAME = "rddac-synthetic-v1"
DEFAULT_RECORDS = 720
SMALL_SCAN = (50, 80)
FAULTY_SHARE_OF_TEST = 1 / 12


@dataclass(frozen=True)
class Part:
    """One synthetic experiment. Everything about it follows from its id and the seed."""

    id: int
    seed: int = 0
    faulty: bool = False
    """Whether one load cell loses `FAULT_LOSS` of its drawing force."""

    @property
    def block(self) -> int:
        return self.id // BLOCK

    def random(self, topic: int) -> np.random.RandomState:
        return np.random.RandomState([self.seed, self.id, topic])

    def settings(self) -> dict[str, int | float | str | bool]:
        oil = OILS_BY_BLOCK[self.block % 3]
        warming = 2.5 * (1 - np.exp(-(self.id % BLOCK) / 200))
        return {
            "index": self.id,
            "experiment_id": self.id % BLOCK + 1,
            "category": self.block // 3 * 3 + OILS_BY_CATEGORY.index(oil),
            "geometry": "concave" if self.block < 9 else "convex",
            "blankholder_force": BLANKHOLDER_KN[self.block // 3 % 3],
            "mean_punch_temp": round(20.2 + self.block * 7 % 5 * 0.4 + float(warming), 1),
            "oil_type": oil,
            "has_pointcloud": self.id % 900 != 450,
            "has_oil": self.id % 73 != 36,
        }

    @property
    def sheet_um(self) -> float:
        return 990 + 6 * self.random(0).randn()

    def force(self) -> np.ndarray:
        """Simulate a force table of (rows, 8), in the published order of channels."""
        random, parameters = self.random(1), self.settings()
        speed, rows = (47, 1140) if parameters["blankholder_force"] == 100 else (79, 690)
        time = np.arange(rows + (random.randint(32) if self.id % BLOCK else 0)) / RATE_HZ
        contact = (1.3 if speed == 47 else 0.8) + random.uniform(-0.03, 0.03)
        turn = contact + STROKE_MM / speed
        depth = np.maximum(
            STROKE_MM - speed * np.abs(time - time[np.searchsorted(time, turn)]), -45
        )

        at_10, at_20, at_25, peak = _LEVELS[self.block]
        drawing = np.interp(depth, [0, 10, 20, 25, 30], [0, at_10, at_20, at_25, 1.04 * at_25])
        spike = (peak - 1.04 * at_25) * np.clip((depth - 28) / 2, 0, None) ** 2
        gain = (self.sheet_um / 990) ** 1.5 * (1 + 0.008 * random.randn())
        cell_gains = gain * _CELL_SHARES * (1 + 0.01 * random.randn(4))
        loss = np.where(self.faulty & (np.arange(4) == random.randint(4)), FAULT_LOSS, 0)
        spike *= (self.sheet_um / 990) ** 4 * (1 + 0.01 * random.randn())
        cells = (np.outer(drawing, 1 - loss) + spike[:, None]) * cell_gains
        cells *= np.exp(-np.clip(time - turn - 1 / RATE_HZ, 0, None) / 0.02)[:, None]
        cells += random.uniform(-1, 70) * _CELL_SHARES + 0.08 * random.randn(len(time), 4)

        temperature = float(parameters["mean_punch_temp"]) + 0.05 * random.randn(len(time))
        position = BOTTOM_MM - STROKE_MM + depth + 0.02 * random.randn()
        return np.column_stack([time, cells, temperature, position, cells.sum(axis=1)])

    def sheet(self) -> np.ndarray:
        """Simulate a thickness table of (208 or 209, 2), with an occasional error code."""
        random = self.random(2)
        position = 50.0 + np.arange(208 + random.randint(2))
        thickness = self.sheet_um + 1.5 * random.randn(len(position))
        thickness[random.rand(len(position)) < 0.005] = -103697
        return np.column_stack([position, thickness])

    def oil(self) -> np.ndarray:
        """Simulate (rows, 2) of oil, with NaNs and outliers. At 100 kN each position repeats."""
        random, parameters = self.random(3), self.settings()
        position = np.repeat(np.arange(211.0), 2 if parameters["blankholder_force"] == 100 else 1)
        position = position[: 421 if len(position) > 211 else None]
        period = {"coarse": 50, "medium": 25, "fine": 12}[str(parameters["oil_type"])]
        film = (
            1.2 + 0.4 * np.sin(2 * np.pi * position / period) + 0.04 * random.randn(len(position))
        )
        film[random.rand(len(position)) < 0.01] = 9.0
        film[random.rand(len(position)) < 0.02] = np.nan
        return np.column_stack([position, film])

    def scan(self, cut: bool, height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
        """Simulate flat height and luminescence in sensor units, 0 where there is no return."""
        random, parameters = self.random(4 + cut), self.settings()
        y = np.linspace(-1.6, 1.6, height, dtype="f4")[:, None]
        x = np.linspace(-1.25, 1.25, width, dtype="f4")[None]
        power = 6 if parameters["geometry"] == "concave" else 3
        radius = (np.abs(x) ** power + np.abs(y) ** power) ** (1 / power)
        holding = float(parameters["blankholder_force"]) / 500 + 0.04 * random.randn()
        wrinkles = 150 * (1.1 - holding) * np.sin(14 * np.arctan2(y, x)) * (radius > 0.7)
        z = 2000 + 3900 * np.clip((0.7 - radius) / 0.15, 0, 1) + wrinkles
        returns = radius < (0.75 if cut else 0.95 + 0.1 * holding)
        returns &= random.rand(height, width) > 0.002
        return (z.round() * returns).ravel(), ((120 + z / 60).round() * returns).ravel()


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
    """Return the faults that `write_demo` noted in `folder`, by id. Other data has none."""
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
    parameters = part.settings()
    tables = {"force/data": part.force(), "sheet_thickness/data": part.sheet()}
    if parameters["has_oil"]:
        tables["oil_thickness/data"] = part.oil()
    content = io.BytesIO()
    with h5py.File(content, "w") as file:
        file.attrs.update({"id": parameters.pop("index"), "synthetic": True, **parameters})
        file.attrs.update({f"{name}_unit": unit for name, unit in layout.COLUMN_UNITS.items()})
        for path, values in tables.items():
            channels = layout.TABLES[path]
            _store(file, path, values).parent.attrs.update(
                columns=list(channels), units=list(channels.values()), n_measurements=len(values)
            )
            file.attrs[f"n_{path.split('/')[0].removesuffix('_thickness')}_measurements"] = len(
                values
            )
        for op in ("op10", "op20") if parameters["has_pointcloud"] else ():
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
