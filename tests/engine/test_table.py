from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets

from support import infer, read_json, read_rows, run, train, weights, write_rows

TABLE = ["data_loader=table", "report=false"]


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
        ("x,y\n1,2\n,3\n3,4\n", ["line 3", "'x'", "FillMissing"]),
        ("x,y\n" + "".join(f"part {n},{n}\n" for n in range(20)), ["x 'part", "id_column"]),
        ("x,z\n1,2\n", ["'y'"]),
        ("x,y\n", ["no record in"]),
    ],
)
def test_a_mistake_in_the_table_is_named(content, words):
    Path("t.csv").write_text(content)
    run("train", *TABLE, "data_loader.args.data_dir=t.csv", "data_loader.args.target=y").refused(
        *words
    )
