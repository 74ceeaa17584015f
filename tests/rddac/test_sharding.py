"""`RDDACDataset` among workers and ranks. A part is told by its first load-cell reading."""

import multiprocessing

import pytest
from torch.utils.data import DataLoader

from croissant.published import SAMPLE_IDS, stored, write_rddac
from croissant.ranks import read_as_rank
from support import read_json
from trainrig.datasets.rddac import RDDACDataset


def ids_of(marks):
    by_mark = {stored(id)[0, 1].item(): id for id in SAMPLE_IDS}
    return [by_mark[mark] for mark in marks]


def one_pass(records):
    return ids_of([record["force_data"][0, 1].item() for record in records])


@pytest.mark.parametrize("workers", [0, 2])
def test_set_epoch_gives_a_new_repeatable_order_even_to_persistent_workers(tmp_path, workers):
    dataset = RDDACDataset("force-curve", data_dir=write_rddac(tmp_path / "data"), shuffle=True)
    loader = DataLoader(dataset, None, num_workers=workers, persistent_workers=workers > 0)
    orders = []
    for epoch in (0, 1, 0):
        dataset.set_epoch(epoch)
        orders.append(one_pass(loader))
    assert orders[0] == orders[2] != orders[1]
    assert sorted(orders[0]) == sorted(orders[1]) == SAMPLE_IDS


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_two_ranks_share_the_parts_on_disk_evenly(tmp_path, start):
    # Every part on disk is in an even row, so a stride over the table would starve one rank.
    folder = write_rddac(tmp_path / "data", listed=[id + n for id in SAMPLE_IDS for n in (0, 1)])
    passes = [
        ({}, {}),
        ({}, {"num_workers": 2, "multiprocessing_context": start}),
        ({"sim_ids": SAMPLE_IDS[:5]}, {}),
    ]
    context = multiprocessing.get_context("forkserver")
    ranks = [
        context.Process(target=read_as_rank, args=(n, folder, tmp_path, passes)) for n in (0, 1)
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(100)
        rank.kill()
    *even, odd = zip(*(read_json(tmp_path / f"{rank}.json") for rank in (0, 1)), strict=True)
    for first, second in even:
        assert len(first["marks"]) == len(second["marks"]) == 9
        assert sorted(ids_of(first["marks"] + second["marks"])) == SAMPLE_IDS
        assert "join()" not in str(first["warnings"])
    assert [len(result["marks"]) for result in odd] == [3, 2]
    assert all("join()" in str(result["warnings"]) for result in odd)
