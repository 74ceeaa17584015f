"""Splits in order and by class, and the account of every record."""

from collections import Counter
from datetime import date, timedelta

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import infer, read_json, read_rows, run, series_config, shared_data, train, write_rows
from trainrig import ConfigError, DataError
from trainrig.data.loader import for_training
from trainrig.data.splits import draw_by_class
from trainrig.datasets.table import TableDataLoader


def write_days(days=10, per_day=10):
    """Ids do not follow the dates, and the data's own split does not either."""
    order = np.random.RandomState(0).permutation(days * per_day)
    rows = [
        {
            "id": id,
            "day": str(date(2024, 1, 25) + timedelta(int(place) // per_day)),
            "lot": place // 20,
            "x": place % 7,
            "state": "fault" if id % 25 == 0 else "ok",
            "split": "test" if id % 2 else "train",
        }
        for id, place in enumerate(order)
    ]
    write_rows("days.csv", rows)
    return rows


def opened(**args):
    return TableDataLoader("days.csv", **{"inputs": ["x"], "target": "state"} | args)


def values(loader, rows, column):
    ids = {name: loader.source.ids[at].tolist() for name, at in loader.splits.items()}
    return {name: sorted({rows[id][column] for id in ids[name]}) for name in ids}


def test_a_split_in_order_trains_on_the_past_whatever_the_datas_own_split_says():
    rows = write_days()
    days = values(opened(split_in_order="day"), rows, "day")
    assert (days["val"], days["test"]) == (["2024-02-01"], ["2024-02-02", "2024-02-03"])
    assert len(days["train"]) == 7


def test_a_split_in_order_keeps_ties_and_groups_together():
    rows = write_days()
    assert len(opened(split_in_order="day", test_split=13).splits["test"]) == 10
    lots = values(opened(split_in_order="day", split_by="lot"), rows, "lot")
    assert lots == {"train": [0, 1, 2], "val": [3], "test": [4]}


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ({"split_in_order": "days"}, "Did you mean 'day'"),
        ({"split_in_order": "state"}, "not dates or numbers"),
        ({"split_in_order": "day", "folds": 2, "fold": 0}, "folds"),
        ({"stratify": "stat"}, "Did you mean 'state'"),
        ({"stratify": True, "target": "id", "inputs": ["x"]}, "no column of classes"),
    ],
)
def test_a_split_that_cannot_be_drawn_is_refused(args, words):
    write_days()
    with pytest.raises(ConfigError, match=words):
        opened(**args).splits  # noqa: B018


def test_a_record_without_a_date_cannot_be_put_in_order():
    rows = write_days()
    rows[7]["day"] = ""
    write_rows("days.csv", rows)
    with pytest.raises(DataError, match=r"line 9.*'day' is empty"):
        opened(split_in_order="day").splits  # noqa: B018


@pytest.mark.parametrize("stratify", [True, "auto", "state"])
@pytest.mark.parametrize("seed", range(3))
def test_stratify_keeps_a_rare_class_on_every_side(stratify, seed):
    rows = [{k: v for k, v in row.items() if k != "split"} for row in write_days()]
    write_rows("days.csv", rows)
    loader = opened(stratify=stratify, test_split=0.1, split_seed=seed)
    assert list(values(loader, rows, "state").values()) == [["fault", "ok"]] * 3
    assert [len(at) for at in loader.splits.values()] == [81, 9, 10]


@given(st.lists(st.integers(2, 60), min_size=1, max_size=5), st.floats(0.1, 0.5), st.integers(0, 9))
def test_each_class_is_drawn_in_its_share(sizes, share, seed):
    classes = np.repeat(np.arange(len(sizes)), sizes)
    wanted = max(1, int(share * len(classes)))
    drawn = np.bincount(classes, draw_by_class(np.arange(len(classes)), classes, wanted, seed))
    assert (drawn > 0).all() and (drawn < sizes).all()
    assert drawn.sum() == max(wanted, len(sizes))
    assert drawn == pytest.approx(np.array(sizes) * drawn.sum() / len(classes), abs=len(sizes))


def test_the_table_preset_validates_on_a_rare_class_or_says_that_it_cannot():
    path = shared_data("cases") / "rare_class.csv"
    args = ["data_loader=table", f"data_loader.args.data_dir={path}", "task=classification"]
    args += ["data_loader.args.target=state", "model=mlp", "trainer.epochs=1", "report=false"]
    validated = read_rows(infer(train(*args), "split=val") / "predictions.csv")
    assert "fault" in {row["target"] for row in validated}
    warned = run("train", *args, "data_loader.args.validation_split=1").ok().err
    assert "val split has no record where 'state' is" in warned


def test_held_out_records_are_all_tested_on_and_the_opened_loader_stays_as_it_was():
    rows = write_days()
    plain = opened()
    faults = np.array([row["state"] == "fault" for row in rows])
    loader = for_training(plain, columns=["day"], held_out=faults)
    assert values(loader, rows, "state") == {
        "train": ["ok"],
        "val": ["ok"],
        "test": ["fault", "ok"],
    }
    assert faults[loader.splits["test"]].sum() == 4
    assert "day" in next(iter(loader)) and "day" not in next(iter(plain))
    assert len(plain.splits["test"]) == 50


def test_used_and_left_out_records_add_up_to_the_total(series):
    config = series_config(series, split_by="subject", test_split=0.3, validation_split=0.2)
    result = run("train", *config, "data_loader.args.where={index:{min:2}}", "run_dir=run").ok()
    data, splits = read_json("run/run.json")["data"], read_json("run/splits.json")
    unused = set(range(2, 40)) - {id for ids in splits.values() for id in ids}
    assert unused and unused <= {18, 19, 38, 39}
    assert (data["total"], data["filtered"], data["in_no_split"]) == (40, 2, len(unused))
    assert f"marked for testing in the data's own split: {len(unused)}" in result.err


def test_a_filter_on_training_hides_no_new_record(series):
    trained = train(*series_config(series, where={"label": "low"}))
    result = run("infer", f"run={trained}", f"data={series}", "out=out", "report=false").ok()
    assert len(read_rows("out/predictions.csv")) == 40
    assert "would leave them out: 20 records" in result.err
    infer(trained, f"data={series}", "data_loader.args.where={label:low}", to="filtered")
    assert Counter(int(row["id"]) % 2 for row in read_rows("filtered/predictions.csv")) == {0: 20}
