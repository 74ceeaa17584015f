"""Curves as factories and archives export them."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support import write_rows
from trainrig.data import build_loader
from trainrig.datasets.series import SeriesDataLoader
from trainrig.errors import ConfigError, DataError
from trainrig.testing import check_loader

CURVES = {id: np.array([[id + t, 0.5 * t * t] for t in range(4 + id % 3)]) for id in range(1, 13)}


def samples(ids=CURVES, id_name="id"):
    return [
        {id_name: id, "t": 10 + t / 4, "angle": angle, "torque": torque}
        for id in ids
        for t, (angle, torque) in enumerate(CURVES[id].tolist())
    ]


def write(path, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if str(path).endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(rows), path)
    else:
        write_rows(path, rows)
    return path


def write_files(folder, suffix="csv", ids=CURVES, name="{}"):
    for id in ids:
        rows = [{k: v for k, v in row.items() if k != "id"} for row in samples([id])]
        write(f"{folder}/{name.format(id)}.{suffix}", rows)


def records(ids=CURVES):
    return [{"id": id, "result": "OK" if id % 4 else "NOK"} for id in ids]


def loader_of(path, **args):
    return SeriesDataLoader(path, **{"validation_split": 0, "shuffle": False} | args)


def curves_of(path, **args):
    """Each record's prepared curve, at its own length."""
    found = {}
    for batch in loader_of(path, variable_length="pad", **args):
        for id, curve, mask in zip(batch.ids, batch["signal"], batch["signal_mask"], strict=True):
            found[id] = curve[mask].numpy()
    return found


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("order", ["sorted", "interleaved", "shuffled"])
def test_a_long_table_gives_the_same_curves_in_any_order(suffix, order):
    rows, args = samples(), {"channels": ["angle", "torque"]}
    if order == "interleaved":
        rows.sort(key=lambda row: (row["t"], -row["id"]))
    elif order == "shuffled":
        np.random.RandomState(0).shuffle(rows)
        args = {"time": "t"}
    np.testing.assert_equal(curves_of(write(f"long.{suffix}", rows), **args), CURVES)


@pytest.mark.parametrize(
    "layout", ["long", "days", "files", "parquet files", "subfolder", "named", "counted rows"]
)
def test_each_layout_joins_its_curves_with_the_table_of_records(layout):
    write("data/a_runs.csv", records()[::-1])
    args = {}
    if layout == "long":
        write("data/curves.parquet", samples())
    elif layout == "days":
        write("data/monday.csv", samples()[:30])  # The cut runs through a record.
        write("data/tuesday.csv", samples()[30:])
    elif layout == "counted rows":
        for id in CURVES:
            write(f"data/{id}.csv", [r | {"id": n} for n, r in enumerate(samples([id]))])
    elif layout == "named":
        write("data/curves.csv", samples())
        write("data/notes.csv", [{"id": 1, "note": "new bit"}])
        args = {"samples": "curves.csv", "table": "a_runs.csv"}
    else:
        folder = "data/curves" if layout == "subfolder" else "data"
        write_files(folder, "parquet" if "parquet" in layout else "csv", name="{:04d}")
    np.testing.assert_equal(curves_of("data", time="t", **args), CURVES)
    assert loader_of("data", where={"result": "NOK"}, **args).ids == [12, 8, 4]


def test_values_that_are_constant_within_each_record_are_its_columns():
    rows = [row | {"ok": int(row["id"] != 5), "tool": "AB"[row["id"] % 2]} for row in samples()]
    write("long.csv", rows)
    for id in CURVES:
        own = [{k: v for k, v in row.items() if k != "id"} for row in rows if row["id"] == id]
        write(f"files/{id}.csv", own)
    for path in ("long.csv", "files"):
        loader = loader_of(path, time="t", where={"ok": 0, "tool": "B"})
        assert (loader.ids, loader.fields["signal"].channels) == ([5], ("angle", "torque"))
    with pytest.raises(DataError, match="'t' varies within the record 1"):
        len(loader_of("long.csv", channels=["angle"], target="t"))


def test_uneven_times_are_interpolated_and_the_extent_keeps_the_record_s_own_axis():
    rows = [{"t": 1.7e9 + t, "force": 2.0 * t} for t in (0, 0.25, 0.5, 3)]
    batch = next(iter(loader_of(write("part 7.csv", rows), time="t", length=7)))
    assert batch.ids == ["part 7"]
    np.testing.assert_allclose(batch["signal"][0, :, 0], range(7), atol=1e-6)
    assert batch["signal_extent"].tolist() == [[4, 1.7e9, 1.7e9 + 3]]


def test_timestamps_become_seconds_and_the_record_s_date():
    rows = [
        {"id": id, "stamp": f"2024-03-1{id} 08:00:0{s}.5", "force": s}
        for id in (1, 2)
        for s in (4, 0, 2)
    ]
    loader = loader_of(write("long.csv", rows), time="stamp")
    batch = next(iter(loader))
    assert batch["signal"][1, :, 0].tolist() == [0, 2, 4]
    assert batch["signal_extent"][1].tolist() == [3, 0, 4]
    assert loader.source.columns["stamp"][1] == np.datetime64("2024-03-12T08:00:00.5")


def test_channels_keep_their_names_and_the_units_of_the_header_or_the_config():
    Path("long.csv").write_text(
        "Line 3\nID;Time [s];Torque (N·m);angle\n1;0;0,5;1\n1;1;1,5;2\n", encoding="utf-8-sig"
    )
    loader = loader_of("long.csv", time="time", channels=["angle", "torque"], units={"angle": "°"})
    signal = loader.fields["signal"]
    assert (signal.channels, signal.units) == (("angle", "torque"), ("°", "N·m"))
    assert loader.fields["signal_extent"].units == ("", "s", "s")
    assert next(iter(loader))["signal"][0].tolist() == [[1, 0.5], [2, 1.5]]


@pytest.mark.parametrize(
    ("rows", "words", "rule", "curve"),
    [
        ("0,1\n1,2\n1,4\n2,5", "t 1 is repeated", {"repeated_times": "mean"}, [1, 3, 5]),
        ("0,1\n1,2\n1,4\n2,5", "t 1 is repeated", {"repeated_times": "last"}, [1, 4, 5]),
        (
            "0,1\n1,\n2,5",
            "'force' is empty, NaN or infinite at t 1",
            {"fill_missing": True},
            [1, 3, 5],
        ),
        (
            "0,1\n1,NaN\n2,5",
            "'force' is empty",
            {
                "transforms": [
                    {
                        "module": "trainrig.transforms",
                        "type": "FillMissing",
                        "args": {"field": "signal"},
                    }
                ]
            },
            [1, 0, 5],
        ),
        ("0,1", "1 sample", {"on_error": "skip"}, None),
        ("0,1\n,2\n2,3", "'t' is empty or NaN in 1 sample", {"on_error": "skip"}, None),
    ],
)
def test_a_faulty_curve_is_named_with_its_cause_unless_a_rule_is_set(rows, words, rule, curve):
    lines = ["id,t,force", "6,0,1", "6,1,2", "6,2,2", *(f"7,{row}" for row in rows.split("\n"))]
    Path("long.csv").write_text("\n".join(lines))
    with pytest.raises(DataError, match=f"Record 7 .*long.csv.*{words}"):
        curves_of("long.csv", time="t")
    found = curves_of("long.csv", time="t", **rule)
    assert (found[7][:, 0].tolist() if 7 in found else None) == curve


@pytest.mark.parametrize(
    ("text", "args", "words"),
    [
        ("id,a,b\n1,1,2\n1,2,3\n1,3,err\n1,4,5", {}, "line 4: 'err'"),
        ("id,a,b\n1,1,x\n1,2,y", {"channels": ["b"]}, "line 2: 'x'"),
        ("id,angle\n1,1\n1,2", {"channels": ["angel"]}, "'angel'.*'signal'.*angle"),
        ("id,result\n1,OK\n2,OK", {}, "no column of numbers for the field 'signal'"),
        ("0.5,1\n0.6,2\n0.7,3", {}, "no header"),
        ("id,a\n", {}, "no samples"),
    ],
)
def test_a_table_that_holds_no_clean_curves_is_refused(text, args, words):
    Path("long.csv").write_text(text)
    with pytest.raises(DataError, match=words):
        curves_of("long.csv", **args)


def test_two_tables_without_the_id_column_ask_for_it_and_a_duplicate_row_is_named():
    write("data/curves.csv", samples(id_name="run"))
    write("data/runs.csv", [{"run": id, "result": "OK"} for id in (*CURVES, 3)])
    with pytest.raises(ConfigError, match=r"id_column.*They share: run"):
        loader_of("data")
    with pytest.raises(DataError, match=r"runs\.csv, line 14: duplicate id 3"):
        loader_of("data", id_column="run")


def test_a_damaged_file_among_many_is_named_or_skipped_and_an_edit_is_noticed():
    write_files("data")
    assert len(curves_of("data", time="t")) == 12
    Path("data/5.csv").write_text("t,angle\n0,1\n1,2\n")
    with pytest.raises(DataError, match=r"5\.csv has no column 'torque'"):
        curves_of("data", time="t")
    assert set(curves_of("data", time="t", on_error="skip")) == set(CURVES) - {5}


def test_files_in_other_units_are_refused():
    write("data/1.csv", [{"force (kN)": 1}, {"force (kN)": 2}])
    write("data/2.csv", [{"force (N)": 1000}, {"force (N)": 2000}])
    with pytest.raises(DataError, match="'force' in N, and other files in kN"):
        curves_of("data")


TS = "# A comment\n@problemName x\n@univariate false\n@classLabel true a b\n@data\n"


def test_a_tsv_whose_channels_are_named_by_numbers_is_a_table():
    Path("part.tsv").write_text("time\t1\t2\n0\t5\t6\n1\t7\t8\n")
    np.testing.assert_equal(curves_of("part.tsv", time="time"), {"part": [[5, 6], [7, 8]]})


def test_a_ucr_folder_gives_labels_splits_and_curves_without_their_padding():
    Path("Set").mkdir()
    Path("Set/Set_TRAIN.tsv").write_text("1\t0.5\t1\t2\n2.0\t3\t4\tNaN\n")
    Path("Set/Set_TEST.tsv").write_text("2\t5\t6\t7\r\n")
    np.testing.assert_equal(curves_of("Set"), {0: [[0.5], [1], [2]], 1: [[3], [4]]})
    tested = next(iter(loader_of("Set", target="label").split_test()))
    assert (tested.ids, tested["label"].tolist()) == ([2], [2])


@pytest.mark.parametrize(
    ("text", "curves"),
    [
        (TS + "1,2:3,4:a\n5,?,7:8,9,10:b\n", {0: [[1, 3], [2, 4]], 1: [[5, 8], [6, 9], [7, 10]]}),
        ("@timeStamps true\n" + TS + "(0,1),(1,2),(4,5):a\n", {0: [[1], [3], [5]]}),
        (
            "@timeStamps true\n" + TS + "(2008-09-09 20:56:00,4),(2008-09-09 20:57:00,0):a\n",
            {0: [[4], [0]]},
        ),
        ("@classLabel false\n@data\n1,2\n", {0: [[1], [2]]}),
    ],
)
def test_a_ts_file_gives_its_channels(text, curves):
    Path("x.ts").write_text(text)
    np.testing.assert_equal(curves_of("x.ts", fill_missing=True), curves)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("x.ts", TS + "1,2:3,4:a\n1,2:3,", "line 7 does not end in"),
        ("x.ts", TS + "1,2:3:a", "line 6: the channels differ in length"),
        ("x.ts", TS + "1,x:3,4:a", "line 6: .*'x'"),
        ("x.ts", TS + "1,2:3,4:a\n1,2:b", "record 1 has 1 channels"),
        ("x.ts", "1,2:a", "line 1: .*@data"),
        ("x.tsv", "1\t2\tn/a\t4\n1\t2\t3\t4", "line 1: .*'n/a'"),
        ("x.tsv", "1\t2\t3\t4\n1\t2\t3", "line 2 has 2 values"),
    ],
)
def test_a_damaged_archive_file_is_refused_by_its_line(name, text, words):
    Path(name).write_text(text)
    with pytest.raises(DataError, match=words):
        curves_of(name)


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
@pytest.mark.parametrize("layout", ["long", "files"])
def test_the_loader_keeps_the_contract(layout, method):
    write("data/runs.csv", records())
    write("data/curves.csv", samples()) if layout == "long" else write_files("data")
    args = {"data_dir": "data", "time": "t", "target": "result", "batch_size": 4}
    spec = {"module": "datasets.series", "type": "SeriesDataLoader", "args": args}
    assert next(iter(build_loader(spec)))["signal"].shape == (4, 6, 2)
    check_loader(spec, [method])


def test_a_column_named_as_a_time_is_the_axis_and_no_channel():
    rows = [
        {"id": id, "Time [s]": step / 10, "force": step * id} for id in (1, 2) for step in range(4)
    ]
    loader = loader_of(write("long.csv", rows))
    assert loader.fields["signal"].channels == ("force",)
    assert next(iter(loader))["signal_extent"][0].tolist() == [4, 0, 0.3]


@pytest.mark.parametrize("first", ["force\n1\n2\n", "force,way\n1,\n2,\n", "force,way\n1,0\n2,1\n"])
def test_a_channel_that_the_first_file_lacks_is_named(first, caplog):
    Path("parts/good").mkdir(parents=True)
    Path("parts/good/1.csv").write_text(first)
    Path("parts/good/2.csv").write_text("force,way,program\n1,5,7\n2,6,7\n")
    SeriesDataLoader("parts").warn_of_traps()
    assert ("2.csv also has way, which the first" in caplog.text) == ("2,1" not in first)
    assert "program" not in caplog.text


def write_curves(header, cell=str):
    rows = [f"{n // 40};{n % 40 / 10};{cell(n % 7 + 0.5)};{n % 3}\n" for n in range(120)]
    Path("c.csv").write_text("".join([f"id;{header}\n", *rows]))
    return "c.csv"


def test_a_unit_may_follow_a_comma():
    path = write_curves("Time, s;Force, kN;Way, left", lambda value: f"{value:.1f}D+03")
    loader = SeriesDataLoader(path)
    curves = loader.series.curves
    assert (curves.time, curves.units) == ("Time", {"Time": "s", "Force": "kN", "Way, left": ""})
    assert curves.values[:2].tolist() == [[0, 500, 0], [0.1, 1500, 1]]
    stored = SeriesDataLoader(path, table_rules=2)
    assert stored.series.curves.channels == ["Time, s", "Way, left"]
    twins = SeriesDataLoader(write_curves("t;Phase, A;Phase, B"))
    assert twins.series.curves.channels == ["Phase, A", "Phase, B"]


@pytest.mark.parametrize("window", [None, 8])
@pytest.mark.parametrize(("form", "is_named"), [("<{}", True), ("{}-103", True), ("go {}", False)])
def test_a_column_like_numbers_that_is_left_out_as_text_is_named(form, is_named, window, caplog):
    path = write_curves("t;force;way", form.format)
    SeriesDataLoader(path, window=window, columns={"force": "text"}).warn_of_traps()
    assert "no channel," not in caplog.text
    SeriesDataLoader(path, window=window).warn_of_traps()
    said = f"'force' is no channel, since cells such as '{form.format(0.5)}' make it text"
    assert (said in caplog.text) == is_named
