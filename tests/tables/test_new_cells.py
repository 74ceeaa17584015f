"""New cells are read as training decided, alike by `infer.py`, `predict`, the server and ONNX."""

import json
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import trainrig
from serving.client import serving
from support import infer, read_rows, run, shared_data, train, write_rows
from trainrig.predictor.predictor import predict_raw

QUICK = ["report=false", "model=mlp", "model.args.hidden=[8]", "trainer.epochs=1"]
LONGER = [pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 5)]


def inferred(trained, path):
    rows = read_rows(infer(trained, f"data={path}") / "predictions.csv")
    return [float(row["prediction"]) for row in rows]


def from_graph(trained, records):
    """Feed each record to the exported graph, as the file's own description says."""
    import onnxruntime

    run("export", trained).ok()
    session = onnxruntime.InferenceSession(trained / "model.onnx")
    inputs = json.loads(session.get_modelmeta().custom_metadata_map["trainrig"])["inputs"]
    found = []
    for record in records:
        feed = {}
        for name, value in record.items():
            if categories := inputs[name]["categories"]:
                value = categories.index(value)
            elif channels := inputs[name]["channels"]:
                value = np.column_stack([value[channel] for channel in channels])
            feed[name] = np.array([value], inputs[name]["dtype"])
        found.append(session.run(["prediction"], feed)[0].item())
    return found


def test_numbers_with_only_one_dot_are_read_by_trainings_thousands_mark():
    cases = shared_data("cases")
    data = f"data_loader.args.data_dir={cases / 'dotted.csv'}", "data_loader.args.target=y"
    settings = "model.args.hidden=[]", "optimizer.args.lr=0.05", "trainer.epochs=30"
    trained = train("data_loader=table", *data, *QUICK, *settings)
    assert inferred(trained, cases / "dotted_new.csv") == pytest.approx([843, 512], rel=0.03)


def generated_rows(seed, count, is_new):
    """Return the true values of some rows, and the cells that a spreadsheet would save for them.

    The seed decides the country. New rows are too few and too small to show its marks by
    themselves, spell their codes as floats, and have empty cells under several names.
    """
    thousands, decimal = (".,", ",.")[seed % 2]
    order = ("%d/%m/%Y", "%m/%d/%Y")[seed // 2 % 2]
    random, values, cells = np.random.default_rng([seed, is_new]), [], []
    for row in range(count):
        load = int(random.integers(100_000, 10**6 if is_new else 10**7))
        size = round(random.uniform(1, 9), 3 if is_new else 1) if row % 4 else np.nan
        day = datetime(2024, random.integers(1, 13), random.integers(1, 13 if is_new else 29))
        code, is_ok = str(row % 3), bool(random.integers(2))
        seconds = day.replace(tzinfo=UTC).timestamp()
        values.append({"load": load, "size": size, "day": seconds, "code": code, "ok": is_ok})
        empty = ("-999", "?", "NA", f"-999{decimal}000")[row // 4 % (4 if is_new else 3)]
        cells.append(
            {
                "load": f"{load:,}".replace(",", thousands),
                "size": f"{size:.{3 if is_new else 1}f}".replace(".", decimal)
                if row % 4
                else empty,
                "day": day.strftime(order),
                "code": f"{code}{decimal}0" if is_new else code,
                "ok": (("no", "yes") if is_new else ("FALSE", "TRUE"))[is_ok],
            }
        )
    return values, cells


@pytest.mark.parametrize("seed", [0, *LONGER])
def test_the_four_ways_agree_on_a_generated_table(seed):
    frame = pd.DataFrame(generated_rows(seed, 40, is_new=False)[1])
    frame.assign(y=np.arange(40) % 13).to_csv("t.csv", sep="\t", index=False)
    values, cells = generated_rows(seed, 13, is_new=True)
    pd.DataFrame(cells).to_csv("new.csv", sep="\t", index=False)
    args = {"data_dir": "t.csv", "target": "y", "columns": {"code": "text"}, "fill_missing": True}
    args["missing_values"] = ["?", -999]
    Path("c.json").write_text(
        json.dumps({"data_loader": {"type": "TableDataLoader", "args": args}})
    )
    trained = train("-c", "c.json", *QUICK)

    model = trainrig.load_model(trained)
    expected = pytest.approx(model.predict(values)["prediction"].tolist(), abs=1e-3)
    marked = [row | {"size": -999} if np.isnan(row["size"]) else row for row in values]
    assert inferred(trained, "new.csv") == expected
    with serving(trained) as server:
        for records in (cells, marked, [row | {"code": float(row["code"])} for row in marked]):
            assert model.predict(records)["prediction"].tolist() == expected
            assert [p["prediction"] for p in server.predict(records)["predictions"]] == expected
    assert from_graph(trained, marked) == expected


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_the_four_ways_agree_on_generated_curves(seed):
    random = np.random.default_rng(seed)

    def write_curves(path, count):
        curves = [random.normal(size=(random.integers(20, 30), 2)).round(3) for _ in range(count)]
        for curve in curves:
            curve[random.integers(1, 19), random.integers(2)] = np.nan
        marked = [np.nan_to_num(curve, nan=-999) for curve in curves]
        rows = [{"id": n, "a": a, "b": b, "y": n} for n, c in enumerate(marked) for a, b in c]
        write_rows(path, rows)
        return [
            [{"signal": {"a": c[:, 0].tolist(), "b": c[:, 1].tolist()}} for c in form]
            for form in (curves, marked)
        ]

    write_curves("t.csv", 30)
    with_gaps, marked = write_curves("new.csv", 5)
    args = "data_loader.args={data_dir:t.csv,target:y,missing_values:[-999],fill_missing:true}"
    trained = train("data_loader=series", args, *QUICK)

    model = trainrig.load_model(trained)
    expected = pytest.approx(model.predict(with_gaps)["prediction"].tolist(), abs=1e-3)
    assert inferred(trained, "new.csv") == expected
    assert model.predict(marked)["prediction"].tolist() == expected
    with serving(trained) as server:
        assert [p["prediction"] for p in server.predict(marked)["predictions"]] == expected
    assert from_graph(trained, marked) == expected


def test_zero_is_no_sign_of_a_wrong_unit_but_a_tiny_value_far_from_zero_is():
    rows = [{"a": n + 0.01, "b": n - 19.5, "c": 100 + 9 * n, "wave": [0, n + 1]} for n in range(40)]
    pd.DataFrame(rows).assign(y=range(40)).to_parquet("t.parquet")
    args = "data_loader.args={data_dir:t.parquet,target:y,validation_split:0}"
    model = trainrig.load_model(train("data_loader=table", args, *QUICK))
    assert predict_raw(model, {"a": 0, "b": 0.001, "c": 200, "wave": [0, 0]})[1] == []
    (warning,) = predict_raw(model, rows[0] | {"c": 0.2})[1]
    assert "'c' lies far outside the training range" in warning
