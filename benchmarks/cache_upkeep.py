"""What the cache's checks cost, and what added records cost. `make bench-cache` runs it.

The records are synthetic RDDAC experiments with full-size tables, and lie in the page cache.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import zipfile
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from measure import describe_machine, duration

ADDED, TURNS, MOST_ADDED_BY_CHECKS = 10, 5, 0.05


def write_zip(path: Path, parts: Sequence[Any]) -> None:
    from trainrig.datasets.rddac import demo

    with zipfile.ZipFile(path, "w") as archive:
        for part in parts:
            archive.writestr(f"{part.id:04d}.h5", demo.hdf5_bytes(part, (5, 8)))


def write_download(folder: Path, records: int) -> list[Any]:
    """Write all but the last few experiments, and return those."""
    from trainrig.datasets.rddac import demo
    from trainrig.datasets.rddac.demo import Part

    parts = [Part(id) for id in range(9000)[:: 9000 // records][:records]]
    (folder / "h5").mkdir(parents=True)
    demo.write_manifest(folder / "metadata.json")
    splits = [{8: "val", 9: "test"}.get(place % 10, "train") for place in range(records)]
    demo.write_table(folder / "process_parameters.csv", parts, splits)
    write_zip(folder / "h5" / "first.zip", parts[:-ADDED])
    return parts[-ADDED:]


def watched_run(arguments: list[str]) -> Counter[str]:
    """Run `trainrig train`, and return the records that it `read` and its seconds of `checks`."""
    from trainrig.cli import main
    from trainrig.data.cache import keys, lookup
    from trainrig.data.records import Reader

    found: Counter[Any] = Counter()

    def timed(check: Any) -> Any:
        def run(*given: Any) -> None:
            started = time.perf_counter()
            check(*given)
            found["checks"] += time.perf_counter() - started

        return run

    def counted(reader: Reader, indices: Sequence[int], read: Any = Reader.__call__) -> Any:
        found["read"] += len(indices)
        return read(reader, indices)

    lookup.check_values = timed(lookup.check_values)
    keys.check_seal = timed(keys.check_seal)
    Reader.__call__ = counted  # type: ignore[method-assign, assignment]
    with Path(os.devnull).open("w") as sys.stdout:
        status = main(["train", *arguments])
    sys.stdout = sys.__stdout__
    if status:
        raise RuntimeError("The run failed.")
    return found


def one_epoch(scratch: Path) -> tuple[float, Counter[str]]:
    """The shortest run there is, in a fresh process, which reads the records by itself."""
    arguments = ["data_loader=rddac_force", f"data_loader.args.data_dir={scratch / 'data'}"]
    arguments += ["data_loader.args.start_method=spawn", f"runs_dir={scratch / 'runs'}"]
    started = time.perf_counter()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        found = fresh.submit(watched_run, [*arguments, "trainer.epochs=1", "report=false"]).result()
    return time.perf_counter() - started, found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=9000)
    parser.add_argument("--turns", type=int, default=TURNS)
    arguments = parser.parse_args()
    print(describe_machine("torch", "xxhash"))
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        os.environ["TRAINRIG_CACHE"] = str(scratch / "cache")
        late = write_download(scratch / "data", arguments.records)
        runs = {"Cold cache": one_epoch(scratch)}
        write_zip(scratch / "data" / "h5" / "second.zip", late)
        runs[f"After {ADDED} records are added"] = added = one_epoch(scratch)
        warm = sorted((one_epoch(scratch) for _ in range(arguments.turns)), key=lambda run: run[0])
        runs["Warm cache"] = warm[len(warm) // 2]
        size = sum(path.stat().st_size for path in (scratch / "cache").rglob("*.bin"))

    print(f"{arguments.records:,} synthetic records, {size / 1e6:.1f} MB cached; one epoch.\n")
    print("| Run | Time | Records read | Checking checksums |\n|---|---|---|---|")
    for name, (seconds, found) in runs.items():
        print(f"| {name} | {duration(seconds)} | {found['read']:,} | {duration(found['checks'])} |")
    share = statistics.median(found["checks"] / (all - found["checks"]) for all, found in warm)
    print(f"\nChecksums add {share:.1%} to a warm run (at most {MOST_ADDED_BY_CHECKS:.0%}).")
    speed = size / statistics.median(found["checks"] for _, found in warm)
    print(f"They are checked at {speed / 1e9:.1f} GB/s.")
    reads = [found["read"] for _, found in (added, *warm)]
    return 0 if share <= MOST_ADDED_BY_CHECKS and reads == [ADDED] + [0] * len(warm) else 1


if __name__ == "__main__":
    sys.exit(main())
