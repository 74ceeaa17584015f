"""Tables of samples in each layout, the ways of writing time, and what resampling keeps."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from series.test_series_files import CURVES, curves_of, loader_of, samples, write
from support import shared_data
from trainrig.errors import DataError


def case(name):
    return shared_data("cases") / "curves" / f"{name}.csv"


def batch_of(path, **args):
    return next(iter(loader_of(path, batch_size=5000, **args)))


@pytest.mark.parametrize(
    ("name", "channels"),
    [
        *((name, None) for name in ("units_row", "tags", "durations", "clock")),
        *((name, ["pressure"]) for name in ("row_per_part", "column_per_part")),
    ],
)
def test_each_layout_gives_the_curves_of_the_clean_long_table(name, channels):
    time = {} if name == "row_per_part" else {"time": "time"}
    found, clean = batch_of(case(name), **time), batch_of(case("clean"), channels=channels, **time)
    assert found.ids == clean.ids and len(found.ids) == 60
    assert found["signal"].equal(clean["signal"])
    assert time == {} or found["signal_extent"].equal(clean["signal_extent"])


@pytest.mark.parametrize("name", ["P101", "clock_midnight"])
def test_metadata_above_the_header_and_midnight_leave_a_curve_as_it_is(name):
    found, clean = batch_of(case(name), time="time"), batch_of(case("good_new"), time="time")
    assert found.ids[0] == clean.ids[0] == "P101"
    assert found["signal"][0].equal(clean["signal"][0])
    assert found["signal_extent"][0].tolist() == [24, 0, 11.5]


def test_a_channel_that_never_changes_in_training_stays_a_channel_but_a_label_does_not():
    rows = [row | {"flow": 12.0, "ok": 1, "speed": row["id"]} for row in samples()]
    signal = loader_of(write("long.csv", rows)).fields["signal"]
    assert signal.channels == ("angle", "torque", "flow")


def test_a_row_per_record_may_have_several_channels_columns_and_shorter_curves():
    header = ["id", "tool", *(f"{stem}_{n}" for stem in ("force", "way") for n in range(1, 11))]
    full, short = [*range(10), *range(10, 20)], [5, 6, *[""] * 8, 7, 8, *[""] * 8]
    rows = [[1, "A", *full], [2, "B", *short]]
    write("wide.csv", [dict(zip(header, row, strict=True)) for row in rows])
    found = curves_of("wide.csv", channels=["way", "force"], where={"tool": "B"})
    np.testing.assert_equal(found, {2: [[7, 5], [8, 6]]})


@pytest.mark.parametrize(
    ("text", "layout"),
    [
        ("first,second,third\n1,2,3\n4,5,6\n", "row_per_record"),
        ("time,0,1\n0,1,4\n1,2,5\n2,3,6\n", "column_per_record"),
    ],
)
def test_a_layout_that_cannot_be_told_is_offered_and_can_be_named(text, layout):
    Path("wide.csv").write_text(text)
    with pytest.raises(DataError, match=f"is one record.*layout.*{layout}"):
        loader_of("wide.csv").warn_of_traps()
    found = curves_of("wide.csv", layout=layout)
    np.testing.assert_equal(found, {0: [[1], [2], [3]], 1: [[4], [5], [6]]})


def test_new_data_is_read_in_the_wide_layout_that_training_found():
    args = loader_of(case("column_per_part")).args_for_other_data()
    Path("new.csv").write_text("time,P101,P102\n0,1,3\n1,2,4\n")
    np.testing.assert_equal(curves_of("new.csv", **args), {"P101": [[1], [2]], "P102": [[3], [4]]})
    with pytest.raises(DataError, match="has a column of ids, so no column per record"):
        curves_of(case("good_new"), **args)


def test_rows_that_each_have_a_time_are_not_taken_for_samples_nor_columns_for_rows():
    table = pd.read_csv(case("row_per_part")).drop(columns="id")
    table.insert(0, "timestamp", pd.date_range("2024-03-01", periods=60, freq="min"))
    table.to_csv("wide.csv", index=False)
    with pytest.raises(DataError, match=r"is one record.*row_per_record"):
        loader_of("wide.csv").warn_of_traps()
    found = batch_of("wide.csv", layout="row_per_record")
    assert found["signal"].equal(batch_of(case("row_per_part"))["signal"])
    with pytest.raises(DataError, match="has the column 'time', so no row per record"):
        loader_of(case("column_per_part"), layout="row_per_record")


def test_a_part_whose_column_is_empty_is_named():
    pd.read_csv(case("column_per_part")).assign(P007=np.nan).to_csv("wide.csv", index=False)
    with pytest.raises(DataError, match="Record P007"):
        curves_of("wide.csv")


def test_a_row_of_totals_is_no_record():
    values = np.random.RandomState(0).randint(100, size=(5, 9))
    table = pd.DataFrame([*values, values.sum(axis=0)], index=[*"abcde", "Total"]).add_prefix("p")
    table.to_csv("wide.csv", index_label="id")
    with pytest.raises(DataError, match="line 7: the last row totals the others"):
        curves_of("wide.csv")


def test_an_empty_cell_in_a_time_that_is_found_names_its_record():
    Path("long.csv").write_text("id,time,force\n1,0,1\n1,1,2\n2,,1\n2,1,2\n2,2,3\n")
    with pytest.raises(DataError, match=r"Record 2 .*'time' is empty or NaN in 1 sample"):
        curves_of("long.csv")


def test_tags_that_are_logged_at_their_own_times_meet_on_one_axis():
    lines = [f"7,{t},force,{t * t},kN" for t in range(5)] + ["7,4,heat,28,C", "7,0,HEAT,20,C"]
    Path("log.csv").write_text("\n".join(["id,Timestamp,TagName,Value,Unit", *lines]))
    loader = loader_of("log.csv")
    assert loader.fields["signal"].units == ("kN", "C")
    assert next(iter(loader))["signal"][0].T.tolist() == [[0, 1, 4, 9, 16], [20, 22, 24, 26, 28]]
    with Path("log.csv").open("a") as file:
        file.write("\n7,4,heat,36,C\n8,0,force,1,kN\n8,1,force,2,kN")
    with pytest.raises(DataError, match="the tag 'heat' twice at Timestamp 4"):
        curves_of("log.csv")
    with pytest.raises(DataError, match=r"Record 8 .*'heat' is empty or NaN throughout"):
        curves_of("log.csv", repeated_times="mean")
    with pytest.raises(DataError, match=r"Record 8 .*'heat' is empty or NaN throughout"):
        curves_of("log.csv", repeated_times="mean", channels=["heat"])
    found = curves_of("log.csv", repeated_times="mean", on_error="skip")
    assert found[7][:, 1].tolist() == [20, 23, 26, 29, 32]


@pytest.mark.parametrize("step", [0, 0.01])
def test_an_id_in_two_files_with_times_that_start_again_is_refused(step):
    write("data/monday.csv", samples())
    write("data/tuesday.csv", [row | {"t": row["t"] + step} for row in samples([3])])
    with pytest.raises(DataError, match=r"id 3 is in several files.*monday\.csv.*tuesday\.csv"):
        curves_of("data", time="t", repeated_times="mean")


def test_an_id_under_two_labels_is_refused():
    for label in ("good", "bad"):
        write(f"data/{label}/all.csv", [{"id": 1, "force": n} for n in range(3)])
    with pytest.raises(DataError, match="id 1 is in several files"):
        curves_of("data")


@pytest.mark.parametrize(
    "times",
    [
        ["23:59:40", "23:59:50", "00:00:00", "00:00:10"],
        [f"2024-10-27 {time}" for time in ("02:59:40", "02:59:50", "02:00:00", "02:00:10")],
        [f"2024-03-31 {time}" for time in ("01:59:40", "01:59:50", "03:00:00", "03:00:10")],
        [f"0 days 00:00:{second:02d}.0" for second in (0, 10, 20, 30)],
        [f"00:{second:02d}.0" for second in (0, 10, 20, 30)],
    ],
)
@pytest.mark.parametrize("args", [{"time": "time"}, {}])
def test_time_goes_on_through_midnight_and_a_change_of_the_clocks(times, args):
    rows = [{"id": id, "time": t, "force": n * n} for id in (1, 2) for n, t in enumerate(times)]
    batch = batch_of(write("long.csv", rows), **args)
    assert batch["signal"][..., 0].tolist() == [[0, 1, 4, 9]] * 2
    assert batch["signal_extent"].tolist() == [[4, 0, 30]] * 2


def test_a_time_column_orders_the_samples_of_channels_that_are_named_without_it():
    rows = [{"time" if k == "t" else k: v for k, v in row.items()} for row in samples()]
    path, channels = write("long.csv", rows[::-1]), ["angle", "torque"]
    np.testing.assert_equal(curves_of(path, channels=channels), CURVES)
    np.testing.assert_equal(curves_of(path, channels=channels, time=None)[1], CURVES[1][::-1])


def test_a_temperature_is_not_taken_for_the_time():
    Path("part.csv").write_text("T,force\n21,1\n20,2\n22,3\n")
    assert curves_of("part.csv", channels=["force"])["part"][:, 0].tolist() == [1, 2, 3]
    Path("part.csv").write_text("t,force\n21,1\n20,2\n22,3\n")
    with pytest.raises(DataError, match=r"'t' goes back.*time=t.*time=null"):
        curves_of("part.csv", channels=["force"])


def test_sample_rate_puts_the_axis_in_seconds():
    Path("part.csv").write_text("force\n1\n2\n3\n")
    assert batch_of("part.csv", sample_rate=4)["signal_extent"].tolist() == [[3, 0, 0.5]]


@pytest.mark.parametrize("rule", ["mean", "last"])
def test_untidy_samples_give_the_curves_that_pandas_and_numpy_make_of_them(rule):
    random = np.random.RandomState(0)
    table = pd.DataFrame({"id": random.randint(30, size=900), "t": random.randint(40, size=900)})
    table["force"] = np.where(random.rand(900) < 0.1, np.nan, random.randn(900))
    table.to_parquet("long.parquet")
    args = {"time": "t", "repeated_times": rule, "fill_missing": True, "keep_extremes": False}
    batch = batch_of("long.parquet", length=17, **args)
    for id, curve in zip(batch.ids, batch["signal"], strict=True):
        merged = table[table["id"] == id].groupby("t")["force"].agg(rule)
        times, given = merged.index.to_numpy(), merged.dropna()
        even = np.linspace(times[0], times[-1], len(times))
        values = np.interp(even, times, np.interp(times, given.index, given))
        expected = np.interp(np.linspace(times[0], times[-1], 17), even, values)
        np.testing.assert_allclose(curve[:, 0], expected, atol=1e-6)


@pytest.mark.parametrize("cause", ["length", "time"])
def test_a_short_event_survives_resampling(cause):
    force, times = np.linspace(0, 1, 200), np.arange(200.0)
    force[[58, 131]] = 9, -7
    if cause == "time":
        times[50:] -= np.arange(150).clip(max=100) * 0.95  # Half of the samples lie in 5 s.
    write("part.csv", [{"time": t, "force": f} for t, f in zip(times, force, strict=True)])
    args = {"time": "time"} | ({"length": 16} if cause == "length" else {})
    kept = batch_of("part.csv", **args)["signal"].ravel().numpy()
    assert (kept.max(), kept.min()) == (9, -7)
    plain = np.interp(np.linspace(0, times[-1], len(kept)), times, force)
    assert np.ptp(plain) < 2 and (~np.isclose(kept, plain)).sum() == 2
    lost = batch_of("part.csv", keep_extremes=False, **args)["signal"].ravel()
    np.testing.assert_allclose(lost, plain, atol=1e-6)


def test_a_peak_that_is_hit_by_a_new_row_does_not_give_way_to_noise_beside_it():
    force = np.random.RandomState(0).randn(41)
    force[[0, 20]] = 30, -30
    write("part.csv", [{"force": value} for value in force])
    assert batch_of("part.csv", length=5)["signal"][0, [0, 2], 0].tolist() == [30, -30]


def test_one_giant_curve_does_not_set_the_length_of_all():
    lengths = dict.fromkeys(range(100), 10) | {100: 12, 101: 3000}
    rows = [{"id": id, "force": n % 7} for id, count in lengths.items() for n in range(count)]
    batch = batch_of(write("long.parquet", rows))
    assert batch["signal"].shape == (102, 12, 1)
    assert (batch["signal"][101].max(), batch["signal_extent"][101, 0]) == (6, 3000)


def test_small_changes_on_a_large_offset_keep_their_precision():
    flow = batch_of(case("offset"), time="time", length=40)["signal"][..., 1]
    clean = batch_of(case("clean"), time="time", length=40)["signal"][..., 1]
    np.testing.assert_allclose(flow - 1e7, clean, atol=1e-5)
    assert clean.dtype.itemsize == 4
