"""Loading and training on synthetic calorimeter events, beside the plain way. `make bench-nps`.

The files are in the page cache. Each figure counts the peer's fastest setting.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch_geometric.loader import DataLoader

from measure import Row, compare, describe_machine, print_rows
from nps_plain import EventFiles, one_event, one_loss
from trainrig.datasets.nps import HitGnnOcModel, NPSDataLoader, condensation_terms
from trainrig.datasets.nps.demo import write_demo

EVENTS, BATCH, STEPS = 10_000, 64, 4


def count_hits(batches: Iterable[Any]) -> int:
    return sum(len(batch.x) for batch in batches)


def loading(folder: Path, repeats: int) -> Iterator[Row]:
    def plain(workers: int) -> DataLoader:
        persistent = {"num_workers": workers, "persistent_workers": workers > 0}
        return DataLoader(EventFiles(folder), BATCH, shuffle=True, **persistent)

    def ours(workers: int) -> NPSDataLoader:
        settings = {"feature_mode": "hit", "batch_size": BATCH, "num_workers": workers}
        return NPSDataLoader(data_dir=folder, **settings)

    def first_epoch(make: Callable[[int], Any], workers: int) -> int:
        with tempfile.TemporaryDirectory() as os.environ["TRAINRIG_CACHE"]:
            return count_hits(make(workers))

    cores = os.cpu_count() or 1
    yield compare(
        "First epoch, with listing and packing",
        partial(first_epoch, ours, cores),
        *(partial(first_epoch, plain, workers) for workers in (0, cores)),
        target=1,
        repeats=repeats,
    )
    with tempfile.TemporaryDirectory() as os.environ["TRAINRIG_CACHE"]:
        loaders = [ours(cores), plain(0), plain(cores)]
        assert count_hits(loaders[0]) == count_hits(loaders[2])
        passes = (partial(count_hits, loader) for loader in loaders)
        yield compare("A later epoch", *passes, target=50, repeats=repeats)


def training(folder: Path, repeats: int) -> Iterator[Row]:
    settings = {"feature_mode": "hit", "batch_size": BATCH, "max_files": STEPS * BATCH}
    batches = list(NPSDataLoader(data_dir=folder, cache=False, num_workers=0, **settings))
    for batch in batches:
        energy, time = batch.x.unbind(dim=1)
        batch.x = torch.stack([energy / 1600, energy.log1p(), time / 55 - 1], dim=1)
        batch.pos = batch.pos / torch.tensor([15, 18]) - 1
    torch.manual_seed(0)
    model = HitGnnOcModel(oc_mlp_pos_out=4, oc_mlp_dropout=0)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def at_once(batch: Any) -> Any:
        output = model(batch.x, batch.pos, batch.batch)
        return sum(condensation_terms(*output, batch.y, batch.cluster_type, batch.batch).values())

    def looped(batch: Any) -> Any:
        sizes = batch.ptr.diff().tolist()
        parts = (batch[name].split(sizes) for name in ("x", "pos", "y", "cluster_type"))
        events = (event for event in zip(*parts, strict=True) if len(event[0]))
        return sum(one_loss(*one_event(model, x, pos), *truth) for x, pos, *truth in events)

    def steps(loss_of: Callable[[Any], Any], threads: int) -> None:
        torch.set_num_threads(threads)
        for batch in batches:
            optimizer.zero_grad()
            loss_of(batch).backward()
            optimizer.step()

    torch.testing.assert_close(at_once(batches[0]), looped(batches[0]), rtol=1e-4, atol=0)
    cores = os.cpu_count() or 1
    peers = [partial(steps, looped, threads) for threads in (1, cores)]
    work = f"A training step of {BATCH} events"
    yield compare(
        work, partial(steps, at_once, cores), *peers, target=3, per=STEPS, repeats=repeats
    )


def main() -> int:
    parts = {"loading": loading, "training": training}
    parser = argparse.ArgumentParser(description=__doc__)
    default = Path(tempfile.gettempdir(), "trainrig-nps-events")
    parser.add_argument("--data", type=Path, default=default, help="written unless it exists")
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    if not given.data.exists():
        write_demo(given.data, EVENTS)
    print(describe_machine("torch", "torch-geometric", "numpy"))
    print(f"{len(EventFiles(given.data)):,} synthetic events, in batches of {BATCH}\n")
    chosen = [parts[given.only]] if given.only else parts.values()
    rows = (row for part in chosen for row in part(given.data, given.repeats))
    return 0 if print_rows(rows, "Plain way") else 1


if __name__ == "__main__":
    sys.exit(main())
