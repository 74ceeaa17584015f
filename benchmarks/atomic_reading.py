"""Shuffled epochs over synthetic structures, beside nvalchemi. `make bench-atomic` runs it.

Both sides read the same files, from the page cache, and touch every batch. Our validation is on
and our settings are the defaults. The peer skips validation, and gets whichever store layout and
read window is fastest for it in this run.
"""

import argparse
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import trainrig.datasets.atomic as ours
from measure import Row, compare, describe_machine, median_seconds, print_rows
from trainrig.datasets.atomic.loader import rattled_cell, with_neighbors

STRUCTURES, BATCH = 20_000, 64
LAYOUTS = {"one-chunk": 0, "chunked": 100_000}
"""Rows per chunk. One chunk for each array is what the peer writes by default."""
WINDOWS = (64, -(-STRUCTURES // BATCH))
"""Batches per read, up to a whole epoch. The peer's default of 2 is many times slower."""


def write_stores(folder: Path) -> None:
    """The demo's cells and 5 Å neighbour lists, with random numbers for labels."""
    random = np.random.RandomState(0)
    samples = []
    for number in range(STRUCTURES):
        atoms = rattled_cell(number)
        atoms.info["energy"], atoms.arrays["forces"] = random.randn(), random.randn(len(atoms), 3)
        samples.append(with_neighbors(atoms))
    whole = ours.Batch.from_data_list(samples)
    for name, rows in LAYOUTS.items():
        sizes = {key: {"chunk_size": min(rows or len(v), len(v))} for key, v in whole}
        writer = ours.AtomicDataZarrWriter(folder / f"{name}.zarr", {"field_overrides": sizes})
        writer.write(whole, synthetic=True)
    ours.AtomicDataZarrWriter(folder / "default.zarr").write(whole, synthetic=True)
    ours.AtomicDataZarrWriter(folder / "quarter.zarr").write(whole[: STRUCTURES // 4])


def write_molecules(store: Path) -> None:
    """Molecules of 5 to 30 atoms with 6 edges an atom, all of random numbers."""
    random = np.random.RandomState(0)
    samples = [
        ours.AtomicData(
            atomic_numbers=random.randint(1, 9, atoms),
            positions=random.randn(atoms, 3).astype(np.float32),
            forces=random.randn(atoms, 3).astype(np.float32),
            energy=random.randn(1, 1).astype(np.float32),
            neighbor_list=random.randint(0, atoms, (6 * atoms, 2)),
            shifts=np.zeros((6 * atoms, 3), np.float32),
        )
        for atoms in random.randint(5, 31, STRUCTURES)
    ]
    ours.AtomicDataZarrWriter(store).write(samples, synthetic=True)


def drain(batches: Iterable[Any]) -> None:
    count = 0
    for batch in batches:
        count += batch.num_graphs
        batch.positions, batch.neighbor_list, batch.batch_idx, batch.energy  # noqa: B018
    assert count == STRUCTURES


def epochs(library: Any, dataset: Any, **settings: Any) -> Callable[[], None]:
    return partial(drain, library.DataLoader(dataset, batch_size=BATCH, shuffle=True, **settings))


def our_epochs(store: Path) -> Callable[[], None]:
    return epochs(ours, ours.Dataset(ours.AtomicDataZarrReader(store), device="cpu"))


def our_first_epoch(store: Path) -> None:
    shutil.rmtree(Path(os.environ["TRAINRIG_CACHE"], "records"), ignore_errors=True)
    our_epochs(store)()


def fastest(candidates: dict[str, Callable[[], None]]) -> Callable[[], None]:
    """One turn each decides which of the peer's settings is measured."""
    seconds = {}
    for name, run in candidates.items():
        started = time.perf_counter()
        run()
        seconds[name] = time.perf_counter() - started
        print(f"nvalchemi, {name}: {STRUCTURES / seconds[name]:,.0f} structures/s", flush=True)
    return candidates[min(seconds, key=seconds.__getitem__)]


def speed_rows(folder: Path, repeats: int) -> list[Row]:
    import nvalchemi.data as peer

    def peer_first_epoch(store: Path, window: int) -> None:
        dataset = peer.Dataset(peer.AtomicDataZarrReader(store), device="cpu", skip_validation=True)
        epochs(peer, dataset, prefetch_factor=window)()

    stores = {name: folder / f"{name}.zarr" for name in (*LAYOUTS, "default")}
    # The peer keeps nothing between epochs, and opening takes it a few ms: its epochs are alike.
    best = fastest(
        {
            f"Dataset, {name}, prefetch_factor={window}": partial(peer_first_epoch, store, window)
            for name, store in stores.items()
            for window in WINDOWS
        }
    )
    contenders = {f"First epoch, {n} store": partial(our_first_epoch, s) for n, s in stores.items()}
    contenders |= {f"Later epoch, {n} store": our_epochs(store) for n, store in stores.items()}
    seconds = median_seconds({"peer": best, **contenders}, repeats)
    rows = [
        Row(
            f"{work}, against `Dataset`",
            seconds[work],
            seconds["peer"],
            1 if "First" in work else 10,
        )
        for work in contenders
    ]

    return rows + resident_rows("cells", stores["default"], repeats)


def resident_rows(kind: str, store: Path, repeats: int) -> list[Row]:
    """Later epochs against the peer's `InMemoryDataset`, for which the layout does not matter."""
    import nvalchemi.data as peer

    resident = peer.InMemoryDataset(reader=peer.AtomicDataZarrReader(store), skip_validation=True)
    best = fastest(
        {
            f"InMemoryDataset of {kind}, prefetch_factor={n}": epochs(
                peer, resident, prefetch_factor=n
            )
            for n in (0, 2, 16)
        }
    )
    own = {
        "`Dataset`": our_epochs(store),
        "`InMemoryDataset`": epochs(
            ours, ours.InMemoryDataset(reader=ours.AtomicDataZarrReader(store))
        ),
    }
    return [
        compare(
            f"Later epoch of {name}, {kind}, against `InMemoryDataset`",
            run,
            best,
            target=2,
            repeats=repeats,
        )
        for name, run in own.items()
    ]


def kernel_mb(name: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(name)) / 1000


def stream(store: Path) -> str:
    """One shuffled epoch with a cache budget of 10 MB, in a process of its own."""
    dataset = ours.Dataset(ours.AtomicDataZarrReader(store, cache_gb=0.01), device="cpu")
    loader = ours.DataLoader(dataset, batch_size=BATCH, shuffle=True, shuffle_block=256)
    before, started, size = kernel_mb("VmRSS"), time.perf_counter(), 0
    for batch in loader:
        size += sum(values.nbytes for _, values in batch)
    return (
        f"Streaming {len(dataset):,} structures ({size / 1e6:,.0f} MB) past the cache, with "
        f"shuffle_block=256: {len(dataset) / (time.perf_counter() - started):,.0f} structures/s, "
        f"peak memory {kernel_mb('VmHWM') - before:.0f} MB above the start"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="keep the stores here, for another run")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--molecules", action="store_true", help="time only the small molecules")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TRAINRIG_CACHE"] = scratch
        folder = arguments.data or Path(scratch)
        molecules = folder / "molecules.zarr"
        if not molecules.exists():
            write_molecules(molecules)
        if not arguments.molecules and not (folder / "quarter.zarr").exists():
            write_stores(folder)
        print(describe_machine("torch", "zarr", "nvalchemi-toolkit"))
        print(f"Times are for an epoch of {STRUCTURES:,} synthetic structures, {BATCH} a batch.\n")
        rows = [] if arguments.molecules else speed_rows(folder, arguments.repeats)
        rows += resident_rows("small molecules", molecules, arguments.repeats)
        print()
        met = print_rows(rows, "nvalchemi")
        print()
        for name in () if arguments.molecules else ("quarter", "default"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                print(fresh.submit(stream, folder / f"{name}.zarr").result())
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
