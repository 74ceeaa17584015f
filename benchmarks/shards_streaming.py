"""Reading and writing typed shards, against atdata. Run it with `make bench-shards`.

Both read the same synthetic shards, which atdata wrote, from the page cache, and both take all
four fields of every batch. A first epoch opens the shards with an empty cache, so it includes
indexing them. atdata keeps nothing between epochs; it runs alone and under DataLoader workers,
and the faster counts. trainrig runs in one process.
"""

import argparse
import contextlib
import io
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import atdata
import numpy as np
from numpy.typing import NDArray
from torch.utils.data import DataLoader

from measure import Row, compare, describe_machine, median_seconds, print_rows
from trainrig.datasets import shards

BATCH_SIZE, SHARDS = 64, 10


@shards.packable
class Reading:
    waveform: NDArray
    sensor_id: str
    temperature: float
    anomaly: bool


@atdata.packable
class PeerReading:
    waveform: NDArray
    sensor_id: str
    temperature: float
    anomaly: bool


def fields_of(batch: Any) -> tuple[Any, ...]:
    return batch.waveform, batch.sensor_id, batch.temperature, batch.anomaly


def count_samples(batches: Iterable[Any]) -> int:
    return sum(len(fields_of(batch)[0]) for batch in batches)


def write(package: Any, samples: list[Any], folder: Path, manifest: bool = False) -> str:
    shutil.rmtree(folder, ignore_errors=True)
    with contextlib.redirect_stdout(io.StringIO()):
        limit = len(samples) // SHARDS
        return package.write_samples(
            samples, folder / "x.tar", maxcount=limit, manifest=manifest
        ).url


def reading(order: str, url: str, count: int, home: Path, repeats: int) -> Iterator[Row]:
    def epoch(dataset: Any) -> None:
        assert count_samples(getattr(dataset, order)(batch_size=BATCH_SIZE)) == count

    def first_epoch() -> None:
        os.environ["TRAINRIG_CACHE"] = tempfile.mkdtemp(dir=home)
        epoch(shards.Dataset[Reading](url))

    def peer_with_workers() -> None:
        stream = getattr(peer, order)(batch_size=BATCH_SIZE)
        workers = min(os.cpu_count() or 1, SHARDS)
        loader = DataLoader(stream, batch_size=None, num_workers=workers, collate_fn=fields_of)
        assert sum(len(fields[0]) for fields in loader) == count

    ours, peer = shards.Dataset[Reading](url), atdata.Dataset[PeerReading](url)
    contenders = {
        "first": first_epoch,
        "later": lambda: epoch(ours),
        "peer": lambda: epoch(peer),
        "peer with workers": peer_with_workers,
    }
    seconds = median_seconds(contenders, repeats)
    fastest = min(seconds["peer"], seconds["peer with workers"])
    yield Row(f"`{order}`, first epoch", seconds["first"], fastest, 2)
    yield Row(f"`{order}`, later epochs", seconds["later"], fastest, 5)
    yield Row(f"`{order}`, later epochs, atdata in one process", seconds["later"], seconds["peer"])


def rows(count: int, home: Path, repeats: int, only: str | None) -> Iterator[Row]:
    random = np.random.default_rng(42)
    values = [
        (
            random.standard_normal(512, np.float32),
            f"sensor_{n % 8:02}",
            random.normal(20, 3),
            n % 20 == 0,
        )
        for n in range(count)
    ]
    ours, theirs = [Reading(*row) for row in values], [PeerReading(*row) for row in values]
    if only != "writing":
        url = write(atdata, theirs, home / "read")
        for order in ("ordered", "shuffled"):
            yield from reading(order, url, count, home, repeats)
    for manifest in () if only == "reading" else (False, True):
        yield compare(
            "Writing, with manifests" if manifest else "Writing",
            lambda manifest=manifest: write(shards, ours, home / "ours", manifest),
            lambda manifest=manifest: write(atdata, theirs, home / "theirs", manifest),
            target=1,
            repeats=repeats,
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=50_000, help=f"a multiple of {SHARDS}")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=["reading", "writing"])
    given = parser.parse_args()
    print(describe_machine("atdata", "webdataset", "msgpack", "numpy"))
    print(f"{given.samples:,} synthetic samples in {SHARDS} shards, batches of {BATCH_SIZE}\n")
    with tempfile.TemporaryDirectory() as home:
        os.environ["TRAINRIG_CACHE"] = home
        found = rows(given.samples, Path(home), given.repeats, given.only)
        return 0 if print_rows(found, "atdata") else 1


if __name__ == "__main__":
    sys.exit(main())
