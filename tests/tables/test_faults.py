"""Tables that were once misread, through the loader and the commands."""

import io
import json
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import trainrig
from support import infer, read_json, read_rows, run, shared_data, train, weights, write_rows
from trainrig import ConfigError, DataError
from trainrig.datasets.table import TableDataLoader
from trainrig.io.tables import ReadOptions, read_table
from trainrig.tasks.classification import warn_of_labels

TABLE = ["data_loader=table", "model=mlp", "report=false", "trainer.epochs=3"]


def case(name):
    return shared_data("cases") / name


def trained_on(path, target, *settings):
    data = f"data_loader.args.data_dir={path}", f"data_loader.args.target={target}"
    return train(*TABLE, *data, *settings)


def predictions(trained, path):
    return read_rows(
        infer(trained, f"data={path}", "report=false", to=Path(path).stem) / "predictions.csv"
    )


def values_of(path, name, **args):
    args = {"validation_split": 0, "shuffle": False, "batch_size": 10_000} | args
    return next(iter(TableDataLoader(path, **args)))[name].tolist()


def test_a_column_that_was_constant_in_training_does_not_move_a_prediction():
    rows = predictions(trained_on(case("constant.csv"), "y"), case("constant_new.csv"))
    assert [float(row["prediction"]) for row in rows] == pytest.approx([1000] * 3, abs=3)


def test_no_scaler_and_no_constant_lets_a_constant_column_move_a_prediction():
    scalers = ["standard", "minmax", "robust"]
    constants = {"tenth": [0.1], "large": [123456.789], "zero": [0], "noisy": [0.3, 0.1 + 0.2]}
    constants["narrowed"] = [0.1, float(np.float32(0.1))]
    columns = {f"{s}_{name}": values for s in scalers for name, values in constants.items()}
    rows = [{"x": n, "y": n} | {c: v[n % len(v)] for c, v in columns.items()} for n in range(70)]
    write_rows("t.csv", rows)
    settings = [f"scaling.{column}={column.split('_')[0]}" for column in columns]
    model = trainrig.load_model(trained_on("t.csv", "y", *settings))
    changes = [{}, {"x": 50}, *({column: 2 * v[0] + 1} for column, v in columns.items())]
    same, other, *found = model.predict([rows[0] | change for change in changes])["prediction"]
    assert found == pytest.approx([same] * len(columns), abs=1e-4)
    assert other != pytest.approx(same, abs=1e-2)


def test_true_and_false_with_empty_cells_train_and_infer():
    trained = trained_on(case("boolean_gaps.csv"), "y", "data_loader.args.fill_missing=true")
    rows, frame = (
        predictions(trained, case("boolean_gaps.csv")),
        pd.read_csv(case("boolean_gaps.csv")),
    )
    in_python = trainrig.load_model(trained).predict(frame.to_dict("records"))["prediction"]
    assert [float(row["prediction"]) for row in rows] == pytest.approx(in_python.tolist())


def test_codes_and_ids_come_out_as_written_even_where_new_data_has_no_zeros():
    trained = trained_on(case("leading_zeros.csv"), "code", "task=classification")
    written, found = (
        read_rows(case("leading_zeros.csv")),
        predictions(trained, case("leading_zeros.csv")),
    )
    assert [(r["id"], r["target"]) for r in found] == [(r["id"], r["code"]) for r in written]
    assert len(trainrig.load_model(trained).scaling.categories("code")) == 4
    Path("new.csv").write_text("x,code\n0.5,38\n")
    assert predictions(trained, "new.csv")[0]["target"] == "38"


def test_a_padded_id_comes_out_as_written_and_matches_its_file(series):
    rows = read_rows(series / "table.csv")
    write_rows(series / "table.csv", [row | {"index": row["index"].zfill(5)} for row in rows])
    args = {"data_dir": str(series), "view": {"signal": {"path": "signal/data"}}, "shuffle": False}
    spec = {"module": "datasets.croissant", "type": "CroissantDataLoader", "args": args}
    assert next(iter(trainrig.build_loader(spec))).ids[3] == "00003"


def test_a_row_of_totals_is_refused_by_its_line():
    with pytest.raises(DataError, match="line 62: the last row totals the others"):
        TableDataLoader(case("total_row.csv"), target="y", id_column="part")


def test_spaced_thousands_are_numbers():
    path = case("spaced_thousands.csv")
    expected = [int("".join(row["weight"].split())) for row in read_rows(path)]
    assert values_of(path, "weight", target="y") == expected


def test_dates_give_the_same_predictions_however_they_are_written():
    trained = trained_on(case("dates.csv"), "y")
    iso, dotted = (
        [float(row["prediction"]) for row in predictions(trained, case(name))]
        for name in ("dates.csv", "dates_new.csv")
    )
    assert iso == dotted
    assert len(set(iso)) > 10
    given = ["2024-03-02", "2 Mar 2024", date(2024, 3, 2), pd.Timestamp("2024-03-02")]
    found = trainrig.load_model(trained).predict([{"day": day} for day in given])["prediction"]
    assert found.tolist() == pytest.approx([iso[1]] * 4, abs=1e-4)


def test_a_pandas_category_gives_the_labels_that_pyarrow_reads():
    path = case("category.parquet")
    assert values_of(path, "label", target="label") == pq.read_table(path)["label"].to_pylist()


TIMES = ["2022-09-12 23:59", "2022-09-13 00:00", "13.09.2022 18:30", "2022-10-01 00:00", ""]


@pytest.mark.parametrize(
    ("condition", "ids"),
    [
        ({"max": "2022-09-13"}, [0, 1, 2]),
        ({"min": date(2022, 9, 13)}, [1, 2, 3]),
        ({"max": "2022-09-13 12:00"}, [0, 1]),
        ("13 Sep 2022", [1, 2]),
        (["2022-09-12", "2022-10"], [0, 3]),
        (2022, [0, 1, 2, 3]),
    ],
)
def test_a_date_in_a_filter_covers_all_its_times(condition, ids):
    write_rows("t.csv", [{"at": time, "x": 1, "y": 2} for time in TIMES])
    args = {"inputs": "x", "target": "y", "validation_split": 0}
    assert TableDataLoader("t.csv", where={"at": condition}, **args).ids == ids


def test_a_filter_refuses_an_unclear_date_and_matches_codes_by_value():
    write_rows("t.csv", [{"at": TIMES[0], "month": f"{n:02}", "y": 2} for n in (3, 9, 10)])
    with pytest.raises(ConfigError, match="no clear date"):
        values_of("t.csv", "y", target="y", where={"at": {"max": "03/04/2024"}})
    assert values_of("t.csv", "month", target="y", where={"month": 3}) == ["03"]
    assert values_of("t.csv", "month", target="y", where={"month": {"min": 9}}) == ["09", "10"]


def test_dates_split_in_order_and_are_then_no_input():
    days = pd.date_range("2023-12-25", periods=10)[::-1]
    write_rows("t.csv", [{"day": f"{day:%d.%m.%Y}", "x": 1, "y": 2} for day in days])
    loader = TableDataLoader("t.csv", target="y", split_in_order="day")
    assert (loader.split_test().ids, list(loader.fields)) == ([0, 1], ["x", "y"])


def test_saved_row_numbers_are_no_input_unless_named():
    frame = pd.DataFrame({"x": [0.5, 1.5], "y": [1, 2]})
    pd.read_csv(io.StringIO(frame.to_csv())).to_csv("t.csv")
    assert list(TableDataLoader("t.csv", target="y").fields) == ["x", "y"]
    assert values_of("t.csv", "Unnamed: 0", target="y", inputs="Unnamed: 0") == [0, 1]


def test_a_question_mark_among_numbers_is_refused_until_it_is_listed():
    Path("t.csv").write_text("x,y\n1,2\n?,3\n2,4\n")
    with pytest.raises(DataError, match=r"line 3: '\?' .*missing_values"):
        values_of("t.csv", "x", target="y")
    args = {"missing_values": ["?"], "fill_missing": True}
    assert values_of("t.csv", "x_mask", target="y", **args) == [True, False, True]


def test_a_column_that_is_not_used_is_never_read():
    odd = pa.array([[("k", 1)]] * 2, pa.map_(pa.string(), pa.int8()))
    pq.write_table(pa.table({"x": [1, 2], "odd": odd, "y": [3, 4]}), "t.parquet")
    assert values_of("t.parquet", "x", target="y", inputs="x") == [1, 2]
    assert values_of("t.parquet", "x", target="y", exclude="odd") == [1, 2]
    with pytest.raises(DataError, match=r"no column 'od'\. Did you mean 'odd'"):
        values_of("t.parquet", "x", target="y", inputs="od")


def test_a_list_column_is_a_series_and_follows_its_file(cache):
    for curves in ([[1.0, 2.0], [3.0, 5.0, 7.0]], [[0.0, 2.0], [3.0, 5.0, 9.0]]):
        pq.write_table(pa.table({"curve": curves, "y": [3, 4]}), "t.parquet")
        found = values_of("t.parquet", "curve", target="y")
        assert found == [[curves[0][0], np.mean(curves[0]), 2], curves[1]]


def test_a_folder_is_one_table_only_if_its_files_are_named_as_parts():
    for name in ("parts/part-0", "parts/part-1", "two/train", "two/test"):
        Path(name).parent.mkdir(exist_ok=True)
        pq.write_table(pa.table({"x": [len(name)], "y": [1]}), f"{name}.parquet")
    assert values_of("parts", "x", target="y") == [12, 12]
    with pytest.raises(ConfigError, match=r"name one table.*test\.parquet, train\.parquet"):
        TableDataLoader("two")


def test_an_array_that_declares_more_values_than_memory_can_address_names_the_limit():
    with Path("0.npy").open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (2**70,)}
        np.lib.format.write_array_header_1_0(file, header)
    write_rows("t.csv", [{"signal": "0.npy", "y": 1}])
    with pytest.raises(DataError, match=r"0\.npy .* the limit is 2,147,483,648"):
        values_of("t.csv", "y", target="y")


@pytest.mark.slow
def test_a_text_target_with_a_value_for_each_row_is_refused():
    write_rows("t.csv", [{"x": n, "y": f"part {n}"} for n in range(20_000)])
    data = "data_loader.args.data_dir=t.csv", "data_loader.args.target=y"
    run("train", *TABLE, *data, "task=classification").refused("target", "18,000")


def test_a_row_has_one_digest_in_any_format_and_a_change_is_named():
    frame = pd.DataFrame({"x": np.arange(20), "site": ["a", "longer"] * 10, "y": np.arange(20) / 7})
    frame.to_csv("t.csv", index=False)
    trained = trained_on("t.csv", "y")
    frame.loc[3, "site"], frame.loc[5, "x"] = "a", 50
    frame.astype({"x": float}).to_parquet("t.parquet")
    moved = infer(trained, "data_loader.args.data_dir=t.parquet", "split=all", "report=false")
    assert "Changed since the run: 2 records (3, 5)." in read_json(moved / "run.json")["warnings"]


@pytest.mark.slow
def test_a_split_scaled_in_pieces_gives_the_weights_of_one_scaled_batch_by_batch():
    rows = np.arange(40_000)
    sites, labels = np.array(["a", "bb", "ccc"])[rows % 3], np.where(rows % 5, "ok", "faulty")
    pq.write_table(pa.table({"x": np.sin(rows), "site": sites, "y": labels}), "t.parquet")
    args = "data_loader.args={data_dir:t.parquet,target:y,batch_size:8192}"
    settings = [*TABLE, args, "task=classification", "trainer.epochs=1"]
    first, second = (train(*settings, f"trainer.resident_gb={gb}", to=f"gb{gb}") for gb in (0, 1))
    assert weights(first) == weights(second)


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".xlsx", ".parquet"])
@pytest.mark.parametrize("first", [10**17, 2**63, 2**64, -(10**19)])
@pytest.mark.parametrize("gaps", [0, 1])
def test_long_codes_stay_apart(first, suffix, gaps):
    codes, path = [first + n % 3 for n in range(6)] + [None] * gaps, Path(f"t{suffix}")
    texts = ["" if code is None else str(code) for code in codes]
    if suffix == ".jsonl":
        path.write_text("".join(json.dumps({"lot": code, "x": 1}) + "\n" for code in codes))
    elif suffix == ".parquet":
        pq.write_table(pa.table({"lot": pa.array(codes, pa.decimal128(38))}), path)
    else:
        frame = pd.DataFrame({"lot": texts, "x": 1})
        (frame.to_csv if suffix == ".csv" else frame.to_excel)(path, index=False)
    assert read_table(path).columns["lot"].tolist() == texts
    assert read_table(path, options=ReadOptions(table_rules=2)).kinds["lot"] != "text"


def test_times_in_nanoseconds_stay_numbers():
    times = [17 * 10**17 + 100 * n for n in range(6)]
    write_rows("t.csv", [{"time": time, "x": 1} for time in times])
    assert read_table(Path("t.csv")).columns["time"].tolist() == times


def test_long_codes_are_filtered_and_predicted_with_all_their_digits():
    rows = [
        {"line": 10**17 + n % 3, "x": n % 2 + n / 1000, "lot": 2**63 + n % 2} for n in range(60)
    ]
    write_rows("t.csv", rows)
    where = f"data_loader.args.where={{line:{10**17 + 1}}}"
    trained = trainrig.train(where, "trainer.epochs=40", data="t.csv", target="lot", report=False)
    assert sum(map(len, read_json(trained.path / "splits.json").values())) == 20
    answer = trainrig.load_model(trained.path).predict({"line": 10**17 + 1, "x": 1})
    assert np.ravel(answer["prediction"]).tolist() == [str(2**63 + 1)]


def test_codes_beyond_int64_that_are_declared_integers_are_classes():
    write_rows("t.csv", [{"x": n % 2 + n / 1000, "lot": 2**63 + n % 2} for n in range(60)])
    declared = "data_loader.args.columns.lot=integer", "task=classification", "trainer.epochs=40"
    trained = trainrig.train(*declared, "model=mlp", data="t.csv", target="lot", report=False)
    answer = trainrig.load_model(trained.path).predict({"x": 1})
    assert np.ravel(answer["prediction"]).tolist() == [2**63 + 1]


def test_a_slip_is_found_among_thousands_of_classes(caplog):
    labels = [*(f"part {n}" for n in range(3000)), *["scratch"] * 10, "scrach"]
    write_rows("t.csv", [{"x": 1, "y": y} for y in labels])
    warn_of_labels(TableDataLoader("t.csv", target="y"), None, is_training=True)
    assert "In 'y', 'scrach' (1) looks like 'scratch' (10). They" in caplog.text


MISSPELT = {
    "scratch": ["scrach", "scartch", "scratchh", "scretch", "scratch."],
    "short shot": ["short_shot", "Short shoot"],
    "good": ["god"],
}
DISTINCT = {
    "A1": ["A2"],
    "grade 1": ["grade 2", "grade 11", "grade -1"],
    "class A": ["class B", "class A+", "class A-"],
    "type VIII": ["type VII"],
    "OK": ["NOK"],
    "normal": ["abnormal"],
    "typical": ["atypical"],
    "phaseU": ["phaseV"],
    "dent": ["bent"],
    "1.5 mm": ["15 mm"],
    "bolt": ["belt"],
    "LLLG": ["LLG"],
    "sensor": ["sensorA"],
    "C": ["C#"],
    "轴承外圈故障": ["轴承内圈故障"],
}


@pytest.mark.parametrize("common", [*MISSPELT, *DISTINCT])
def test_a_rare_label_is_named_only_if_it_looks_like_a_slip(common, caplog):
    rare = (MISSPELT | DISTINCT)[common]
    write_rows("t.csv", [{"x": n, "y": y} for n, y in enumerate([common] * 20 + rare)])
    warn_of_labels(
        TableDataLoader("t.csv", target="y", columns={"y": "text"}), None, is_training=True
    )
    named = [label for label in rare if f"'{label}' (1) looks like '{common}' (20)" in caplog.text]
    assert named == MISSPELT.get(common, [])


def test_check_and_train_name_a_misspelt_label_and_keep_it_apart():
    labels = ["scrach", "Scratch", *["scratch", "dent"] * 20]
    write_rows("t.csv", [{"x": n * 7 % 11, "y": y} for n, y in enumerate(labels)])
    given = "data=t.csv", "model=mlp", "trainer.epochs=1", "report=false"
    for arguments in (("check", "target=y"), ("train", "target=y"), ("check", "normal={y:dent}")):
        said = run(*arguments, *given[: 1 if "normal" in arguments[1] else 4]).ok()
        assert "In 'y', 'scrach' (1) looks like 'scratch' (20)." in said.err
        assert said.err.count("'Scratch', 'scratch' differ only in letter case") == 1
        assert "normal" in arguments[1] or "4 classes" in said.out
