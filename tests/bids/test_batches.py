"""The record loader under torch's DataLoader, and the MONAI adapter."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from bids.studies import crop, scan_path, whole, write_study
from trainrig import ConfigError, DamagedRecordError
from trainrig.datasets import bids
from trainrig.datasets.bids import BIDSDataset, BIDSReference

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def as_lists(batch):
    return {name: v if isinstance(v, list) else v.tolist() for name, v in batch.items()}


def epochs(loader, count=2, **settings):
    batches, found = DataLoader(loader, batch_size=None, **settings), []
    for epoch in range(count):
        loader.set_epoch(epoch)
        found.append([as_lists(batch) for batch in batches])
    return found


def test_batches_hold_each_record_once_as_read_gives_it_in_a_new_order_each_epoch(pairs):
    windows = pairs.select(crop, seed=3)
    loader = windows.loader(4, shuffle=True)
    first, second = epochs(loader)
    assert [len(batch["age"]) for batch in second] == [4, 2]
    assert (len(loader), len(windows.loader(4, drop_last=True))) == (2, 1)
    orders = [[age - 21 for batch in epoch for age in batch["age"]] for epoch in (first, second)]
    assert orders[0] != orders[1]
    assert sorted(orders[1]) == list(range(6))
    assert second[0] == as_lists(windows.read(orders[1][:4], stack=True))
    batch = next(iter(loader))
    assert (batch["image"].shape, batch["image"].dtype) == ((4, 1, 4, 4, 4), torch.int32)
    assert next(iter(pairs.loader(2, stack=False)))[1]["T1w"].shape == (12, 12, 9)


@pytest.mark.parametrize(
    ("workers", "method", "settings"),
    [
        (0, None, {"in_flight": 3}),
        (2, "fork", {"in_flight": 2, "slots": 1}),
        (4, "fork", {"slots": 0}),
        (2, "forkserver", {}),
        (1, "spawn", {}),
    ],
)
def test_batches_are_the_same_for_any_workers_and_start_method(pairs, workers, method, settings):
    expected = epochs(pairs.select(crop).loader(2, shuffle=True))
    loader = pairs.select(crop).loader(2, shuffle=True, **settings)
    more = {"multiprocessing_context": method, "persistent_workers": workers in (1, 2)}
    assert epochs(loader, num_workers=workers, **more) == expected


def test_without_a_seed_workers_still_share_one_order(pairs):
    loader = pairs.select(crop, seed=None).loader(1, shuffle=True)
    passes = [epochs(loader, 1, num_workers=2)[0] for _ in range(2)]
    by_age = [sorted(batches, key=lambda batch: batch["age"]) for batches in passes]
    assert [batch["age"] for batch in by_age[0]] == [[age] for age in range(21, 27)]
    assert by_age[0] != by_age[1]


def channel_of(batch):
    return batch | {"image": batch["image"][:, 0]}


@pytest.mark.parametrize(("workers", "collate"), [(0, None), (1, None), (1, channel_of)])
def test_a_batch_that_is_kept_is_never_overwritten(pairs, workers, collate):
    windows = pairs.subset(list(range(6)) * 3).select(crop)
    loader = windows.loader(1, slots=3)
    batches = DataLoader(
        loader, None, num_workers=workers, persistent_workers=workers > 0, collate_fn=collate
    )
    kept, expected = [], []
    for epoch in range(3):
        loader.set_epoch(epoch)
        # Only views are kept, of only some batches, so that slots are both held and reused.
        kept += [
            batch["image"][0].numpy()[..., 1:] for n, batch in enumerate(batches) if n % 7 == 5
        ]
        expected += [record["image"][..., 1:] for record in windows.read([5, 12])]
    assert [view.ravel().tolist() for view in kept] == [v.ravel().tolist() for v in expected]


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_slots_are_reused_once_their_batches_are_let_go(pairs):
    def shared_files():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return [line.split() for line in lines if "/dev/shm/torch" in line]

    loader, inodes = pairs.subset(list(range(6)) * 5).select(crop).loader(1, slots=8), set()
    for batch in DataLoader(loader, None, num_workers=1):
        assert type(batch["image"]) is torch.Tensor
        for span, _, _, _, inode, *_ in shared_files():
            start, stop = (int(end, 16) for end in span.split("-"))
            if start <= batch["image"].data_ptr() < stop:
                inodes.add(inode)
    assert 1 <= len(inodes) <= 8


def test_ranks_share_each_batch_and_take_equally_many_steps(tmp_path):
    dataset = BIDSDataset.open(write_study(tmp_path, 21))
    ages = dataset.records(BIDSReference("T1w"), "age").select(lambda record: record["age"])
    ranks = [list(ages.loader(4, shuffle=True, rank=n, world_size=4)) for n in range(4)]
    assert [len(batches) for batches in ranks] == [6] * 4
    assert sorted(torch.cat([*ranks[0], *ranks[1][:5], *ranks[2][:5], *ranks[3][:5]])) == [
        *range(21, 42)
    ]
    with pytest.raises(ConfigError, match="batch_size"):
        ages.loader(0)


def test_damage_in_a_worker_reaches_the_user(study, pairs):
    scan_path(study, 4).write_bytes(b"")
    with pytest.raises(DamagedRecordError, match=r"sub-04_T1w.nii.gz is empty"):
        epochs(pairs.select(crop).loader(2), num_workers=1)


def test_a_monai_pipeline_gets_what_its_own_reader_would_give(study, pairs):
    from monai import transforms

    steps = [
        transforms.EnsureChannelFirstd("T1w"),
        transforms.Orientationd("T1w", "LPS", labels=None),
        transforms.Spacingd("T1w", 1.5),
    ]
    item = bids.MONAIDataset(pairs, steps)[1]
    expected = transforms.Compose([transforms.LoadImaged("T1w"), *steps])(
        {"T1w": scan_path(study, 2)}
    )
    assert item["age"] == 22
    torch.testing.assert_close(item["T1w"].as_tensor(), expected["T1w"].as_tensor())
    torch.testing.assert_close(item["T1w"].affine, expected["T1w"].affine)


def test_the_affine_of_a_metatensor_follows_the_crop_as_in_nibabel(study):
    import nibabel
    from monai.data import MetaTensor

    index = np.s_[2:8:2, 9:1:-1, 3:5]
    records = BIDSDataset.open(study).records(BIDSReference("T1w", return_type="metatensor"))
    loader = records.select(lambda record: record["T1w"][index]).loader(3)
    batch = next(iter(DataLoader(loader, None, num_workers=1)))
    assert isinstance(batch, MetaTensor)
    assert batch.shape == (3, 3, 8, 2)
    np.testing.assert_array_equal(batch[2], whole(scan_path(study, 3))[index])
    expected = nibabel.load(scan_path(study, 3)).slicer[index].affine
    np.testing.assert_allclose(batch[2].affine, expected, atol=1e-6)
