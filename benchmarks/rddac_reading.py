"""Reading synthetic RDDAC files, beside the `rddac` package. `make bench-rddac` runs it.

The files are in the page cache. Both sides build their datasets before the clock starts.
"""

import argparse
import logging
import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

import trainrig.datasets.rddac as ours
from measure import Row, compare, describe_machine, duration, median_seconds, print_rows
from rddac_files import RECORDS, ensure_files

LENGTH, BATCH = 1000, 64
WINDOW = ((936, 1064), (1536, 1664))
MOST_SHARE_READ, MOST_GROWTH, MOST_TIMES_A_COPY = 0.02, 12, 2


def drain(items: Iterable[object]) -> Callable[[], int]:
    return lambda: sum(1 for _ in items)


def interpolated(force: np.ndarray) -> np.ndarray:
    """What the tutorial's collate function does to one table."""
    old, new = np.linspace(0, 1, len(force)), np.linspace(0, 1, LENGTH)
    return np.stack([np.interp(new, old, channel) for channel in force.T], axis=1)


def with_and_without_workers(dataset: Any, **options: Any) -> list[Callable[[], int]]:
    return [
        drain(DataLoader(dataset, BATCH, num_workers=n, persistent_workers=n > 0, **options))
        for n in (0, os.cpu_count() or 1)
    ]


def later_epoch(loader: ours.RDDACDataLoader) -> Callable[[], int]:
    def run() -> int:
        loader.set_epoch(loader.epoch + 1)
        return drain(loader)()

    return run


def force_loader(folder: Path, **options: Any) -> ours.RDDACDataLoader:
    return ours.RDDACDataLoader(folder, length=LENGTH, batch_size=BATCH, shuffle=True, **options)


def rows(root: Path, scratch: Path) -> Iterator[Row]:
    import rddac as peer  # type: ignore[import-not-found]

    for name, work, target in [
        ("stored", "stored zips", 4),
        ("deflated-first", "deflated zips, tables first", 20),
        ("deflated-last", "deflated zips, tables last", 1),
    ]:
        mine, theirs = (x.RDDACDataset("force-curve", data_dir=root / name) for x in (ours, peer))
        for found, expected in zip(mine, theirs, strict=True):
            np.testing.assert_array_equal(found["force_data"], expected["force_data"])
        work = f"`RDDACDataset`, force view, {work}"
        yield compare(work, drain(mine), drain(theirs), target=target, per=RECORDS[name])

    loader = force_loader(root / "small-scans")
    peer.streaming.export_to_numpy(
        "force-curve",
        scratch / "export",
        data_dir=root / "small-scans",
        sim_ids=loader.ids,
        transforms={"force_data": lambda force: interpolated(force).astype("f4")},
    )
    export = peer.streaming.load_export(scratch / "export")
    first = next(loader.batches([loader.indices[:1]]))["force_data"][0]
    np.testing.assert_allclose(first, export[0]["force_data"], rtol=1e-5, atol=1e-5)
    yield compare(
        f"Later epoch, against `export_to_numpy` and a `DataLoader`, {len(export):,} records",
        later_epoch(loader),
        *with_and_without_workers(export, shuffle=True),
        target=1.5,
        per=len(export),
    )
    yield scan_window(root / "stored", peer)


def scan_window(folder: Path, peer: Any) -> Row:
    view = {"z": {"field": "pointcloud_op10_z", "window": WINDOW}}
    source = ours.RDDACDataLoader(folder, view).source
    indices = list(range(6))
    manifest = peer.add_view(peer.load(data_dir=folder), "z", {"z": "pointcloud_op10_z"})
    ids = source.ids[indices].tolist()
    scans = peer.RDDACDataset("z", data_dir=folder, dataset=manifest, sim_ids=ids)

    def windows() -> list[np.ndarray]:
        return [record["z"][..., 0] for record in source.read_many(indices)]

    def crops() -> list[np.ndarray]:
        part = tuple(slice(*span) for span in WINDOW)
        return [record["z"].reshape(2000, 3200)[part] for record in scans]

    np.testing.assert_array_equal(windows(), crops())
    work = "A 128 x 128 scan window, against reading the scan"
    return compare(work, windows, crops, target=8, per=len(indices))


def kernel_count(file: str, name: str) -> int:
    lines = Path("/proc/self", file).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{name}:"))


def share_read(folder: Path) -> float:
    """Of the archive's bytes, as the kernel counts them, with the zip's listing and the table."""
    before = kernel_count("io", "rchar")
    drain(ours.RDDACDataset("force-curve", data_dir=folder))()
    return (kernel_count("io", "rchar") - before) / (folder / "h5/concave.zip").stat().st_size


def footprint(folder: Path, records: int, cached: bool) -> tuple[float, float]:
    """The seconds from construction to the end of a first epoch, and the peak private MB."""
    ours.RDDACDataset("force-curve", data_dir=folder)  # Imports are not part of the work.
    started, peak = time.perf_counter(), 0
    items: Iterable[object]
    if cached:
        where = {"index": {"max": records - 1}}
        items = force_loader(folder, where=where, validation_split=0, num_workers=0)
    else:
        items = ours.RDDACDataset("force-curve", data_dir=folder, sim_ids=range(records))
    for step, _ in enumerate(items):
        if cached or step % BATCH == 0:
            peak = max(peak, kernel_count("status", "RssAnon"))
    return time.perf_counter() - started, peak / 1000


def print_growth(folder: Path) -> bool:
    met = True
    for cached, name in enumerate(["RDDACDataset", "RDDACDataLoader, building its cache"]):
        results = []
        for records in (900, 9000):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                results.append(fresh.submit(footprint, folder, records, bool(cached)).result())
        (few_seconds, few_mb), (seconds, mb) = results
        met &= seconds / few_seconds <= MOST_GROWTH
        print(
            f"{name}, 900 to 9,000 records: {duration(few_seconds)} to {duration(seconds)} "
            f"({seconds / few_seconds:.1f}x; at most {MOST_GROWTH}x), "
            f"private memory {few_mb:.0f} to {mb:.0f} MB"
        )
    return met


def print_against_a_copy(folder: Path) -> bool:
    """A shuffled epoch from the cache, against one copy of as many bytes within memory."""
    loader = force_loader(folder)
    block = np.ones((len(loader.ids), LENGTH, 8), "f4")
    copy = np.empty_like(block)
    seconds = median_seconds({"epoch": later_epoch(loader), "copy": lambda: np.copyto(copy, block)})
    ratio = seconds["epoch"] / seconds["copy"]
    print(
        f"Later epoch of {len(block):,} records: {block.nbytes / seconds['epoch'] / 1e9:.1f} GB/s, "
        f"{ratio:.2f}x the time of a plain copy (at most {MOST_TIMES_A_COPY}x)"
    )
    return ratio <= MOST_TIMES_A_COPY


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="keep the 3 GB of files here, for another run")
    arguments = parser.parse_args()
    for chatty in ("trainrig", "absl"):
        logging.getLogger(chatty).addFilter(lambda record: record.levelno >= logging.ERROR)
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TRAINRIG_CACHE"] = scratch
        root = arguments.data or Path(scratch)
        ensure_files(root)
        print(describe_machine("torch", "h5py", "rddac"))
        size = (root / "stored/h5/concave.zip").stat().st_size / RECORDS["stored"]
        print(f"Synthetic files of {size / 1e6:.1f} MB. Times are per record.\n")
        met = print_rows(rows(root, Path(scratch)), peer="rddac")
        share = share_read(root / "stored")
        print(f"\nRead of the stored archive: {share:.2%} (at most {MOST_SHARE_READ:.0%})")
        met &= print_against_a_copy(root / "small-scans")
        os.environ["TRAINRIG_CACHE"] = f"{scratch}/cold"
        met &= print_growth(root / "small-scans")
    return 0 if met and share <= MOST_SHARE_READ else 1


if __name__ == "__main__":
    sys.exit(main())
