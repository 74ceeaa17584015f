"""Records of unequal length, in a loader and in a torch `DataLoader`."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from support import series_args, write_series, write_signal
from trainrig import DataError
from trainrig.datasets.croissant import CroissantDataLoader
from trainrig.datasets.rddac.pytorch import pad_collate, resample_collate

both_ways = pytest.mark.parametrize("cached", [True, False])


def ramp(rows):
    return np.linspace([0, 10], [4, 18], rows, dtype="f4")


@pytest.fixture
def ramps(tmp_path):
    folder = write_series(tmp_path / "ramps", count=3)
    for id, rows in enumerate([3, 5, 2]):
        write_signal(folder / f"{id}.h5", ramp(rows))
    return folder


def batch_of(folder, **args):
    args = series_args(folder, shuffle=False, validation_split=0, **args)
    return next(iter(CroissantDataLoader(**args)))


@both_ways
@pytest.mark.parametrize(("length", "rows"), [(None, 5), (9, 9)])
def test_resampling_goes_to_length_or_else_to_the_longest_record(ramps, cached, length, rows):
    signal = batch_of(ramps, length=length, cache=cached)["signal"]
    np.testing.assert_allclose(signal, [ramp(rows)] * 3)


@both_ways
def test_padding_adds_zeros_and_a_mask_and_cuts_what_is_longer(ramps, cached):
    batch = batch_of(ramps, variable_length="pad", length=4, cache=cached)
    assert batch["signal"][..., 0].tolist() == [[0, 2, 4, 0], [0, 1, 2, 3], [0, 4, 0, 0]]
    assert batch["signal_mask"].tolist() == [[1, 1, 1, 0], [1, 1, 1, 1], [1, 1, 0, 0]]


@both_ways
def test_unequal_lengths_can_be_an_error_that_names_ids_and_shapes(ramps, cached):
    with pytest.raises(DataError, match=r"\(3, 2\) in record 0, but \(5, 2\) in record 1"):
        batch_of(ramps, variable_length="error", cache=cached)


@both_ways
def test_a_table_without_rows_is_damaged(ramps, cached):
    write_signal(ramps / "1.h5", ramp(0))
    with pytest.raises(DataError, match=r"Record 1 .*has no rows"):
        batch_of(ramps, cache=cached)
    assert batch_of(ramps, cache=cached, on_error="skip").ids == [0, 2]


@both_ways
@pytest.mark.parametrize(
    ("method", "mask"), [("pad", [1, 1, 1, 1, 0, 0, 0, 0, 0]), ("resample", [1] * 7 + [0, 0])]
)
def test_a_masked_row_stays_masked_at_another_length(ramps, cached, method, mask):
    write_signal(ramps / "1.h5", np.vstack([ramp(4), [[np.nan, 1]]], dtype="f4"))
    masking = {"module": "trainrig.transforms", "type": "MaskMissing", "args": {"field": "signal"}}
    batch = batch_of(ramps, transforms=[masking], variable_length=method, length=9, cache=cached)
    assert batch["signal_mask"][1].tolist() == mask
    assert batch["signal"].isfinite().all()


@given(st.lists(st.integers(1, 30), min_size=1, max_size=4), st.integers(1, 40))
def test_resample_collate_interpolates_each_channel_linearly(lengths, length):
    tables = [np.random.RandomState(rows).randn(rows, 2).astype("f4") for rows in lengths]
    batch = resample_collate([{"table": table} for table in tables], length)
    for table, found in zip(tables, batch["table"], strict=True):
        old, new = np.linspace(0, 1, len(table)), np.linspace(0, 1, length)
        np.testing.assert_allclose(found.T, [np.interp(new, old, c) for c in table.T], atol=1e-6)


def test_pad_collate_masks_tables_and_stacks_the_rest():
    records = [{"table": ramp(n), "row": ramp(n)[0], "label": "a", "_sim_id": n} for n in (2, 3)]
    (batch,) = DataLoader(records, 2, collate_fn=pad_collate)
    assert batch["table"][..., 0].tolist() == [[0, 4, 0], [0, 2, 4]]
    rest = {name: values.tolist() for name, values in batch.items() if name != "table"}
    assert rest == {
        "table_mask": [[1, 1, 0], [1, 1, 1]],
        "row": [[0, 10], [0, 10]],
        "label": ["a", "a"],
        "_sim_id": [2, 3],
    }


def test_a_plain_series_is_collated_once_it_is_named():
    records = [{"series": np.ones(rows)} for rows in (1, 3)]
    with pytest.raises(DataError, match=r"\(1,\) in record 0 .* Name it in `fields`"):
        pad_collate(records)
    (batch,) = DataLoader(records, 2, collate_fn=partial(pad_collate, length=2, fields=["series"]))
    assert batch["series"].tolist() == [[1, 0], [1, 1]]
