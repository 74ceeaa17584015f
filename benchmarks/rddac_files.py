"""Synthetic RDDAC downloads for the benchmarks. `python rddac_files.py DIR` writes them ahead."""

import io
import sys
import zipfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import h5py

from trainrig.datasets.rddac import demo, layout
from trainrig.datasets.rddac.demo import Part

DISTINCT_FILES = 6
"""Compressing four scans takes seconds, so the full-size members repeat this many files."""
RECORDS = {"stored": 192, "deflated-first": 24, "deflated-last": 24, "small-scans": 9000}


def ensure_files(root: Path) -> None:
    """Write whichever of the folders of `RECORDS` is not yet in `root`: about 3 GB in all."""
    for name, count in RECORDS.items():
        if (root / name).exists():
            continue
        print(f"Writing synthetic data to {root / name}", flush=True)
        partial = root / f"{name}.partial"
        parts = [Part(id) for id in range(9000)[:: 9000 // count][:count]]
        _write_download(partial, parts, name)
        partial.rename(root / name)


def _write_download(folder: Path, parts: Sequence[Part], name: str) -> None:
    (folder / "h5").mkdir(parents=True, exist_ok=True)
    demo.write_manifest(folder / "metadata.json")
    splits = [{8: "val", 9: "test"}.get(place % 10, "train") for place in range(len(parts))]
    demo.write_table(folder / "process_parameters.csv", parts, splits)
    method = zipfile.ZIP_DEFLATED if name.startswith("deflated") else zipfile.ZIP_STORED
    with zipfile.ZipFile(folder / "h5" / "concave.zip", "w", method) as archive:
        for place, part in enumerate(parts):
            if name == "small-scans":
                content = demo.hdf5_bytes(part, (5, 8))
            else:
                content = _full_size(place % DISTINCT_FILES, name == "deflated-last")
            archive.writestr(f"{part.id:04d}.h5", content)


@cache
def _full_size(number: int, tables_last: bool) -> bytes:
    """A file of about 10 MB: the three tables, and four scans of 2000 x 3200."""
    part, content = Part(number * 1500), io.BytesIO()
    datasets = dict(zip(layout.TABLES, (part.force(), part.sheet(), part.oil()), strict=True))
    for op in ("op10", "op20"):
        z, luminescence = part.scan(op == "op20", layout.SCAN_HEIGHT, layout.SCAN_WIDTH)
        # Sensor noise, without which the scans would compress to a third of the real size.
        noise = part.random(9).randint(-8, 9, len(z)) * (z > 0)
        datasets[f"pointcloud/{op}/z"] = z + noise
        datasets[f"pointcloud/{op}/luminescence"] = luminescence + noise // 4
    with h5py.File(content, "w") as file:
        file.attrs.update(part.settings() | {"synthetic": True})
        for path in list(datasets)[:: -1 if tables_last else 1]:
            values = datasets[path].astype("f4")
            group = file.create_dataset(path, data=values, compression="gzip").parent
            if channels := layout.TABLES.get(path):
                group.attrs.update(columns=list(channels), units=list(channels.values()))
            else:
                group.attrs.update(y_shape=layout.SCAN_HEIGHT, x_shape=layout.SCAN_WIDTH)
    return content.getvalue()


if __name__ == "__main__":
    ensure_files(Path(sys.argv[1]))
