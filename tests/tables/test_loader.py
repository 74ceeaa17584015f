import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets

import trainrig
from support import infer, read_json, read_rows, run, train, weights, write_rows
from trainrig.config.compose import compose_training
from trainrig.config.overrides import parse_overrides
from trainrig.datasets.table import TableDataLoader

TABLE = ["data_loader=table", "model=mlp", "report=false"]


def save_as_excel_would(frame, path):
    frame.to_csv(
        path, sep=";", decimal=",", index=False, encoding="utf-8-sig", lineterminator="\r\n"
    )


def scores_on(frame, *settings):
    save_as_excel_would(frame, "Mappe 1.csv")
    data = ["data_loader.args.data_dir=Mappe 1.csv", "data_loader.args.target=target"]
    trained = train(*TABLE, *data, "data_loader.args.test_split=0.25", *settings)
    return read_json(trained / "run.json")["scores"]["test"]


def test_diabetes_progression_is_predicted_better_than_by_its_mean():
    scores = scores_on(datasets.load_diabetes(as_frame=True, scaled=False).frame)
    assert scores["metrics"]["mae"] < 0.85 * scores["baselines"]["mean"]["mae"]


def test_breast_cancer_is_classified_better_than_by_the_commonest_class():
    scores = scores_on(datasets.load_breast_cancer(as_frame=True).frame, "task=classification")
    assert (
        scores["metrics"]["accuracy"]
        > 0.93
        > scores["baselines"]["most_frequent_class"]["accuracy"]
    )


@pytest.mark.parametrize("loader", ["table", "croissant", "torch_dataset"])
def test_a_preset_with_no_model_named_leaves_the_choice_to_auto(loader):
    def model(*arguments):
        overrides = parse_overrides([f"data_loader={loader}", *arguments])
        return compose_training(None, overrides).settings()["model"]["type"]

    assert (model(), model("model=mlp")) == ("Auto", "MLP")


def test_csv_and_parquet_give_the_same_model_and_each_serves_the_other(series):
    frame = pd.read_csv(series / "table.csv").rename(columns={"index": "id"})
    frame.to_parquet("t.parquet")
    save_as_excel_would(frame, "t.csv")
    config = [*TABLE, "data_loader.args.target=height", "trainer.epochs=2"]
    first, second = (
        train(*config, f"data_loader.args.data_dir=t.{e}", to=e) for e in ("csv", "parquet")
    )
    assert weights(first) == weights(second)
    assert read_json(first / "model" / "model.json")["recipe"]["inputs"] == [
        "label",
        "colour",
        "subject",
    ]

    expected = read_rows(infer(first, "data=t.parquet", to="all") / "predictions.csv")
    frame[["subject", "colour", "label"]].to_csv("new.csv", index=False)
    found = read_rows(infer(second, "data=new.csv") / "predictions.csv")
    assert found == [{"id": row["id"], "prediction": row["prediction"]} for row in expected]


@pytest.fixture
def waves():
    Path("waves").mkdir()
    for id in range(20):
        np.save(f"waves/{id}.npy", np.full((10 + id, 2), id % 2, ">f4"))
    write_rows("waves/all.csv", [{"wave": f"{id}.npy", "kind": "ab"[id % 2]} for id in range(20)])
    return [
        *TABLE,
        "data_loader.args.data_dir=waves",
        "data_loader.args.target=kind",
        "task=classification",
    ]


def test_a_column_can_name_arrays_and_a_missing_one_is_counted(waves):
    Path("waves/3.npy").unlink()
    record = read_json(train(*waves, "trainer.epochs=10") / "run.json")
    assert record["data"]["absent_records"] == [3]
    assert record["scores"]["val"]["metrics"]["accuracy"] == 1


@pytest.mark.parametrize("fault", ["pickled", "cut", "outside"])
def test_an_array_that_cannot_be_trusted_is_refused(waves, fault):
    if fault == "pickled":
        np.save("waves/5.npy", np.array([{}], object))
    elif fault == "cut":
        Path("waves/5.npy").write_bytes(Path("waves/5.npy").read_bytes()[:-4])
    else:
        Path("waves/all.csv").write_text(
            Path("waves/all.csv").read_text().replace("\n5.", "\n../5.")
        )
    run("train", *waves).refused("5.npy", "line 7")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("x,y\n1,2\n2,3\noops,4\n", ["line 4", "oops"]),
        ("x,z,y\n1,1,2\n,,3\n3,,4\n", ["line 3", "x (1), z (2)", "fill_missing=true"]),
        ("x,y\n" + "".join(f"part {n},{n}\n" for n in range(20)), ["x 'part", "out of the inputs"]),
        ("x,z\n1,2\n", ["'y'"]),
        ("x,y_\n1,2\n", ["'y'", "The choices are: x, y_"]),
        ("x,y\n", ["no record in"]),
    ],
)
def test_a_mistake_in_the_table_is_named(content, words):
    Path("t.csv").write_text(content)
    run("train", *TABLE, "data_loader.args.data_dir=t.csv", "data_loader.args.target=y").refused(
        *words
    )


def test_empty_cells_can_be_filled_and_columns_left_out():
    rows = [
        {"x": n if n % 5 else "", "site": "AB"[n % 2] if n % 7 else "", "note": f"no. {n}", "y": n}
        for n in range(1, 21)
    ]
    write_rows("t.csv", rows)
    args = "data_loader.args={target:y,validation_split:0,exclude:note,fill_missing:true}"
    trained = train(*TABLE, "data_loader.args.data_dir=t.csv", args, "trainer.epochs=2")
    assert "Empty cells were filled in: x (4), site (2)." in read_json("run/run.json")["warnings"]
    predictor = trainrig.load_model(trained)
    assert predictor.scaling.categories("site") == ["(empty)", "A", "B"]

    Path("new.csv").write_text("id,x,site\n1,,\n2,,A\n")
    Path("mean.csv").write_text("id,x,site\n1,10,\n2,10,A\n")
    found, expected = (infer(trained, f"data={n}.csv", to=n) for n in ("new", "mean"))
    assert read_rows(found / "predictions.csv") == read_rows(expected / "predictions.csv")
    assert "Empty cells were filled in: x (2), site (1)." in read_json("new/run.json")["warnings"]


def test_each_of_several_targets_is_scored_by_name(series):
    data = f"data_loader.args.data_dir={series}", "data_loader.args.target=[height,subject]"
    said = run("train", *TABLE, *data, "trainer.epochs=1", "run_dir=run").ok().out
    scores = read_json("run/run.json")["scores"]["test"]["metrics"]
    each = f"height {scores['mae_height']:.4g}, subject {scores['mae_subject']:.4g}"
    assert f"Mean absolute error by target: {each}. The score is that of height." in said


@pytest.mark.parametrize("classes", [2, 11])
def test_regression_of_a_few_whole_values_suggests_classification(classes):
    write_rows("t.csv", [{"x": n, "y": n % classes} for n in range(60)])
    data = "data_loader.args.data_dir=t.csv", "data_loader.args.target=y"
    said = run("train", *TABLE, *data, "trainer.epochs=1").ok().err
    assert ("task=classification" in said) == (classes == 2)


def test_any_argument_finds_its_column_in_another_letter_case():
    Path("t.csv").write_text("X,NOTE,SITE,KIND,Y\n1,a,p,u,2\n2,b,q,u,3\n3,c,q,v,4\n")
    args = {"exclude": ["note", "kind"], "split_by": "site", "where": {"kind": "u"}}
    loader = TableDataLoader("t.csv", target="y", validation_split=0, **args)
    assert (list(loader.fields), loader.ids) == (["X", "y"], [0, 1])


def test_a_last_id_in_words_is_refused_if_it_says_total_and_else_pointed_out(caplog):
    Path("t.csv").write_text("id,x,y\n1,1,2\n2,2,3\nTotal,7,9\n")
    with pytest.raises(trainrig.DataError, match="line 4: the last row totals the others"):
        TableDataLoader("t.csv", target="y")
    Path("t.csv").write_text("id,x,y\n1,1,2\n2,2,3\nBoth,7,9\n")
    TableDataLoader("t.csv", target="y").warn_of_traps()
    assert "The last row's id is 'Both'" in caplog.text


def test_a_terminal_without_utf_8_still_gets_the_output():
    Path("t.csv").write_text("Größe,y\n1,2\n", encoding="utf-8")
    command = [sys.executable, "-m", "trainrig", "check", *TABLE, "data_loader.args.data_dir=t.csv"]
    said = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert rb"Gr\xf6\xdfe" in said
