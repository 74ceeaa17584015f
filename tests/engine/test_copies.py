"""Copies of a record are found and kept together, and records that are merely alike are not."""

from collections import defaultdict

import numpy as np
import pandas as pd
import pytest

from support import ROOT, read_rows, series_args, shared_data, write_rows, write_signal
from trainrig import ConfigError
from trainrig.data.leaks import copies_of_rows
from trainrig.datasets.croissant import CroissantDataLoader
from trainrig.datasets.series import SeriesDataLoader
from trainrig.datasets.table import TableDataLoader
from trainrig.runs.folder import Folder

ORIGINAL = np.random.RandomState(0).permutation(600) % 150
"""Which of 150 records each of 600 is a copy of."""


def write_copies(noise=0.0, **more):
    random = np.random.RandomState(1)
    values = random.randn(150, 6)[ORIGINAL] + noise * random.randn(600, 6)
    labels = random.choice(["a", "b"], 150)[ORIGINAL]
    table = pd.DataFrame(values, columns=list("uvwxyz")).assign(label=labels, **more)
    table.to_csv("copies.csv", index_label="id")


def originals(loader):
    return {name: set(ORIGINAL[loader.source.ids[at]]) for name, at in loader.splits.items()}


def groups_of(loader):
    """The ids of each group of two or more."""
    groups = defaultdict(list)
    for id, number in zip(loader.source.ids.tolist(), loader.copies, strict=True):
        groups[number].append(id)
    return [group for group in groups.values() if len(group) > 1]


@pytest.mark.parametrize("noise", [0, 0.03])
@pytest.mark.parametrize(
    "args",
    [{"test_split": 0.2}, {"folds": 3, "fold": 1}, {"stratify": True}, {"split_in_order": "day"}],
)
def test_copies_of_a_row_stay_on_one_side_though_each_has_its_own_date_and_name(noise, args):
    own = {"serial": np.arange(600), "name": [f"part {n}" for n in range(600)]}
    write_copies(noise, day=pd.date_range("2020-01-01", periods=600), **own)
    loader = TableDataLoader("copies.csv", target="label", **args)
    sides = originals(loader)
    assert sum(map(len, sides.values())) == 150
    assert sides["val"] and sum(map(len, loader.splits.values())) == 600


def test_allow_leaks_draws_record_by_record_and_still_knows_the_copies():
    write_copies()
    loader = TableDataLoader("copies.csv", target="label", allow_leaks=True)
    assert set(loader.splits["val"]) == set(np.random.RandomState(0).permutation(600)[:60])
    assert sorted(groups_of(loader)) == sorted(
        np.flatnonzero(n == ORIGINAL).tolist() for n in range(150)
    )


@pytest.mark.parametrize("stored", ["table-v1", "formats-v2/tabm_multi"])
def test_a_run_of_an_earlier_release_goes_on_drawing_record_by_record(stored):
    run = Folder.open(str(ROOT / "tests" / "stored" / stored / "run"), "training")
    assert run.record["config"]["data_loader"]["args"]["allow_leaks"] is True


def test_the_order_of_the_rows_does_not_change_a_split_with_copies():
    write_copies(0.01)
    write_rows("turned.csv", read_rows("copies.csv")[::-1])
    loaders = [TableDataLoader(name, target="label") for name in ("copies.csv", "turned.csv")]
    first, second = (set(loader.split_validation().ids) for loader in loaders)
    assert first == second


def test_with_split_by_the_groups_stay_whole_and_copies_of_their_records_do_not_train():
    write_copies(lot=np.arange(600) // 20)
    loader = TableDataLoader("copies.csv", target="label", split_by="lot")
    sides = originals(loader)
    assert np.bincount(loader.splits["val"] // 20).max() == 20 and len(loader.splits["val"]) == 60
    assert sides["train"] == set(range(150)) - sides["val"]
    with pytest.raises(ConfigError, match="every training record has a copy"):
        write_copies(lot=pd.Series(ORIGINAL).groupby(ORIGINAL).cumcount())
        TableDataLoader("copies.csv", target="label", split_by="lot").splits  # noqa: B018


@pytest.mark.parametrize("noise", [0, 0.02])
def test_copies_of_a_curve_stay_on_one_side(noise):
    random = np.random.RandomState(2)
    curves = random.randn(150, 90).cumsum(axis=1)[ORIGINAL] + noise * random.randn(600, 90)
    samples = {"id": np.arange(600).repeat(90), "force": curves.ravel()}
    pd.DataFrame(samples).to_parquet("curves.parquet")
    sides = originals(SeriesDataLoader("curves.parquet", test_split=0.2))
    assert [len(side) for side in sides.values()] == [108, 12, 30]


@pytest.mark.parametrize("copied", [0, 80])
def test_curves_that_share_only_their_length_are_no_copies(copied):
    random, curves = np.random.RandomState(0), []
    for length in random.randint(115, 125, 220):
        time = np.arange(length) / 100
        clean = np.stack([10 * np.exp(-(((time - 0.6) / 0.2) ** 2)), 20 * time], axis=1)
        curves.append(clean + 0.04 * random.randn(length, 2))
    curves += [curve + 0.002 * random.randn(*curve.shape) for curve in curves[:copied]]
    table = pd.DataFrame(np.concatenate(curves), columns=["force", "stroke"])
    table.assign(id=np.arange(len(curves)).repeat([*map(len, curves)])).to_parquet("c.parquet")
    assert groups_of(SeriesDataLoader("c.parquet")) == [[n, 220 + n] for n in range(copied)]


def test_equal_files_are_copies_whatever_they_hold(series):
    for id in range(40):
        image = np.random.RandomState(id // 2).rand(4, 4, 2)
        write_signal(series / f"{id}.h5", image)
    loader = CroissantDataLoader(**series_args(series))
    assert groups_of(loader) == [[id, id + 1] for id in range(0, 40, 2)]


def alike(kind, count=1500):
    """Synthetic inputs and a target, of which no row was copied."""
    random = np.random.RandomState(3)
    codes, normal = random.randint(4, size=(count, 3)), random.randn(count, 3)
    trial, line = random.randint(60, size=count), random.rand(count)
    points = random.randn(60, 3)
    return {
        "categories": (codes.astype(str), codes.sum(axis=1) % 2),
        "one-hot": (np.eye(4)[codes].reshape(count, -1), codes.sum(axis=1) % 2),
        "repeated trials": (points[trial], points[trial, 0] + 0.4 * normal[:, 0]),
        "a few kinds": (points[trial % 8] + 0.02 * normal, trial % 2),
        "rounded": (normal.round(1), normal[:, 0] > 0),
        "long tails": (np.exp(2 * normal), normal[:, 0]),
        "a slow drift": (normal.cumsum(axis=0), normal[:, 0].cumsum()),
        "one cause": (np.c_[line, line**2, np.sin(6 * line)], line),
    }[kind]


@pytest.mark.parametrize(
    "kind",
    [
        *("categories", "one-hot", "repeated trials", "a few kinds"),
        *("rounded", "long tails", "a slow drift", "one cause"),
    ],
)
def test_rows_that_are_alike_by_their_nature_are_no_copies(kind):
    inputs, target = alike(kind)
    assert len(set(copies_of_rows(list(inputs.T), [target]))) == len(target)


@pytest.mark.parametrize(
    ("original", "noise"),
    [
        (np.r_[:1000, 3], 0),
        (np.r_[:500, np.arange(500, 505).repeat(100)], 0),
        (np.r_[:2000, :100], 0.005),
    ],
)
def test_a_single_copy_an_oversampled_class_and_a_few_near_copies_are_found(original, noise):
    random = np.random.RandomState(4)
    inputs = random.randn(2000, 8)[original] + noise * random.randn(len(original), 8)
    groups = copies_of_rows(list(inputs.T), [original >= 500])
    assert (original[groups] == original).all() and len(set(groups)) == len(set(original))


def test_housing_has_no_copies_and_keeps_the_plain_draw():
    path = shared_data("housing")
    loader = TableDataLoader(path, target="median_house_value", fill_missing=True)
    pool = np.flatnonzero(pd.read_csv(path / "housing.csv")["split"] != "test")
    assert not groups_of(loader)
    drawn = TableDataLoader(path, **dict(loader.options) | {"validation_split": 100})
    assert set(drawn.splits["val"]) == set(np.random.RandomState(0).permutation(pool)[:100])


@pytest.mark.slow
def test_in_the_real_curves_only_true_copies_and_repeated_measurements_are_found():
    screw = {"id_column": "run", "channels": ["angle", "torque"]}
    assert not groups_of(SeriesDataLoader(shared_data("screw"), **screw))
    for folder in filter(lambda path: path.is_dir(), shared_data("ucr").iterdir()):
        loader = SeriesDataLoader(folder, target="label")
        curves = [loader.source.read(n, ["signal"])["signal"] for n in range(len(loader.source))]
        if folder.name == "Wine":  # Its spectra come in threes, one after the other.
            assert all(max(group) - min(group) <= 2 for group in groups_of(loader))
        else:
            distinct = {curve.tobytes() for curve in curves}
            assert len(set(loader.copies)) == len(distinct), folder.name
