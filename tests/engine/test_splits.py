import numpy as np
import pytest

from support import (
    history,
    read_json,
    read_rows,
    run,
    series_args,
    series_config,
    train,
    write_rows,
)
from trainrig import ConfigError, TrainrigError, load_model
from trainrig.datasets.croissant import CroissantDataLoader

TEST_IDS = [18, 19, 38, 39]


def splits(folder, **args):
    loader = CroissantDataLoader(**series_args(folder, **args))
    return {name: loader.source.ids[at].tolist() for name, at in loader.splits.items()}


def edit_table(folder, change):
    write_rows(folder / "table.csv", change(read_rows(folder / "table.csv")))


def without_split(rows):
    return [{key: value for key, value in row.items() if key != "split"} for row in rows]


def test_the_datas_own_split_is_the_default(series):
    found = splits(series)
    assert (found["val"], found["test"], len(found["train"])) == ([16, 17, 36, 37], TEST_IDS, 32)


@pytest.mark.parametrize(("share", "count"), [(0, 0), (1, 1), (0.25, 9), (5, 5)])
def test_validation_split_is_a_fraction_or_a_count_and_spares_test_records(series, share, count):
    found = splits(series, validation_split=share)
    assert (len(found["val"]), len(found["train"]), found["test"]) == (count, 36 - count, TEST_IDS)


def test_without_validation_records_there_is_no_validation_loader(series):
    assert CroissantDataLoader(**series_args(series, validation_split=0)).split_validation() is None


def test_a_validation_share_of_everything_is_refused(series):
    config = series_config(series)
    run("train", *config, "data_loader.args.validation_split=1.0").refused("nothing to train on")


def test_a_random_split_is_numpys_permutation_whatever_the_tables_order_or_the_seed(series):
    edit_table(series, lambda rows: without_split(rows)[::-1])
    expected = np.random.RandomState(7).permutation(40)[:10]
    for seed in (0, 1):
        found = splits(series, validation_split=0.25, split_seed=7, seed=seed, num_workers=seed)
        assert sorted(found["val"]) == sorted(expected)
        assert sorted(found["train"] + found["val"]) == list(range(40))


def test_no_group_is_on_two_sides(series):
    edit_table(series, without_split)
    found = splits(series, split_by="subject", validation_split=9, test_split=0.2)
    subjects = [{id // 4 for id in ids} for ids in found.values()]
    assert [len(group) for group in subjects] == [6, 2, 2]
    assert len(set.union(*subjects)) == 10


def test_an_official_split_that_cuts_groups_is_refused(series):
    edit_table(series, lambda rows: [row for row in rows if row["split"] != "test"])
    with pytest.raises(ConfigError, match="on both sides"):
        splits(series, split_by="colour")


def test_a_group_of_the_datas_own_test_split_does_not_train(series):
    found = splits(series, split_by="subject", validation_split=0)
    assert found["train"] == [*range(16), *range(20, 36)] and found["test"] == TEST_IDS
    assert (
        len(splits(series, split_by="subject", validation_split=0, allow_leaks=True)["train"]) == 36
    )
    with pytest.raises(ConfigError, match="every colour that training has"):
        splits(series, split_by="colour", validation_split=0)


def test_folds_cover_the_records_once_and_hold_equal_shares_of_each_class(series):
    folds = [splits(series, target="label", folds=3, fold=n)["val"] for n in range(3)]
    assert sorted(np.concatenate(folds)) == sorted(set(range(40)) - set(TEST_IDS))
    assert [[sum(id % 2 == odd for id in fold) for odd in (0, 1)] for fold in folds] == [[6, 6]] * 3


def test_folds_keep_groups_together(series):
    for fold in range(3):
        found = splits(series, folds=3, fold=fold, split_by="subject")
        assert found["val"]
        assert not {id // 4 for id in found["val"]} & {id // 4 for id in found["train"]}


@pytest.mark.parametrize("args", [{"fold": 0}, {"folds": 3}, {"folds": 3, "fold": 3}])
def test_a_fold_that_does_not_exist_is_refused(series, args):
    with pytest.raises(TrainrigError, match="fold"):
        splits(series, **args)


def test_a_class_seen_only_in_validation_is_named_and_counts_as_misclassified(series):
    edit_table(
        series, lambda rows: [r | {"label": "odd"} if r["index"] == "16" else r for r in rows]
    )
    config = series_config(series, target="label")
    result = run("train", *config, "task=classification", "trainer.epochs=30", "run_dir=run").ok()
    assert "odd" in result.err
    assert history("run")[-1]["val/accuracy"] == 3 / 4


def test_an_input_category_seen_only_in_validation_is_refused_before_training(series):
    edit_table(
        series, lambda rows: [r | {"colour": "pink"} if r["index"] == "16" else r for r in rows]
    )
    config = series_config(series, inputs=["colour"])
    run("train", *config).refused("colour 'pink' (record 16)", "scaling.colour=open_category")
    predictor = load_model(train(*config, "scaling.colour=open_category"))
    batch = predictor.collate([predictor.prepare({"colour": c}) for c in ("pink", "green")])
    assert predictor.scaling.model_inputs(batch)[0].tolist() == [[0, 0, 0], [0, 1, 0]]


def test_with_no_validation_the_training_loss_picks_the_best_epoch(series):
    trained = train(*series_config(series, validation_split=0))
    lines, best = history(trained), read_json(trained / "run.json")["best"]
    assert "val/loss" not in lines[0]
    assert best["epoch"] == min(lines, key=lambda line: line["train/loss"])["epoch"]


@pytest.mark.parametrize("start_method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_persistent_workers_give_a_new_order_each_epoch_and_the_same_as_none(series, start_method):
    def orders(**args):
        loader = CroissantDataLoader(**series_args(series, batch_size=5, cache=False, **args))
        found = []
        for epoch in (0, 1):
            loader.set_epoch(epoch)
            found.append([(b.ids, b["signal"].tolist()) for b in loader])
        return found

    alone = orders()
    assert alone[0] != alone[1]
    assert alone != orders(seed=1)
    assert (
        orders(num_workers=2 if start_method == "fork" else 1, start_method=start_method) == alone
    )
