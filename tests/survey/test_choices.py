"""What follows from data as people export it: the loader, the id, the task, or a question."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from support import shared_data
from trainrig import ConfigError, TrainrigError
from trainrig.config.overrides import parse_overrides
from trainrig.training.launch import composed
from trainrig.training.preparation import opened

PARTS, SAMPLES = 24, 30


def chosen(*arguments, config=None):
    """Return what the short command would train on, in brief."""
    composition, draft = opened(composed(config, parse_overrides(map(str, arguments))))
    settings, loader = composition.settings(), draft.loader
    curve = loader.source.fields.get("signal")
    return {
        "loader": settings["data_loader"]["type"].removesuffix("DataLoader"),
        "task": settings["task"]["type"],
        "ids": loader.source.ids.tolist(),
        "inputs": settings["data_loader"]["args"].get("inputs") or loader.options.input_names,
        "channels": list(curve.channels) if curve else None,
        "settings": settings,
    }


def answers(*arguments):
    """Return the sets of options that the error offers for data that leaves doubt."""
    with pytest.raises(ConfigError, match="Set one of:") as caught:
        chosen(*arguments)
    lines = str(caught.value).splitlines()[1:]
    return [shlex.split(re.split(r"\s{2,}", line.strip())[0]) for line in lines]


def noise(*shape):
    return np.random.default_rng(shape).normal(size=shape).round(3)


def long_table(id="part", time="time"):
    """Curves of a half sine, a row for each sample. Every fourth part is bad."""
    part, step = np.divmod(np.arange(PARTS * SAMPLES), SAMPLES)
    force = 10 * np.sin(np.pi * step / SAMPLES) + 0.1 * noise(len(part))
    result = np.where(part % 4 == 3, "NOK", "OK")
    columns = {id: 100 + part, "machine": part % 2, time: step / 10, "force": force}
    return pd.DataFrame(columns | {"result": result})


def stamped(table, seconds):
    """Give the rows of a table timestamps that are so many seconds apart."""
    return pd.Timestamp("2024-03-14") + pd.to_timedelta(np.arange(len(table)) * seconds, "s")


def records(count=120):
    """Parts with process parameters, a row for each."""
    pressure, heat, chance = noise(3, count)
    return pd.DataFrame(
        {
            "machine": np.where(chance > 0, "M1", "M2"),
            "pressure": pressure,
            "heat": heat,
            "grade": np.where(pressure + heat > 1, "scrap", "good"),
        }
    )


def saved(table, name="data.csv", **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    writer = table.to_parquet if name.endswith(".parquet") else table.to_csv
    writer(name, **{"index": False} | options)
    return f"data={Path(name).parts[0]}"


LONG = {
    "in blocks": lambda t: t,
    "sorted by time": lambda t: t.sort_values(["time", "part"]),
    "shuffled": lambda t: t.sample(frac=1, random_state=0),
    "jittered times": lambda t: t.assign(time=t.time + 0.001 * noise(len(t))),
    "timestamps": lambda t: t.assign(time=stamped(t, 0.5)),
    "timestamps by another name": lambda t: t.assign(ts=stamped(t, 0.5)).drop(columns="time"),
    "a count of samples": lambda t: t.assign(sample_no=t.index % SAMPLES).drop(columns="time"),
    "no time": lambda t: t.drop(columns="time"),
    "an id by another name": lambda t: t.rename(columns={"part": "Werkstück"}),
    "a second id": lambda t: t.assign(order_no=t.part * 7),
    "steps of a process": lambda t: t.assign(step=np.where(t.time < 1, "in", "out")),
    "saved row numbers": lambda t: t.reset_index(names="Unnamed: 0"),
    "noise alone": lambda t: t.assign(force=noise(len(t))),
}


@pytest.mark.parametrize("form", LONG)
@pytest.mark.parametrize("job", ["target=result", "seed=0"])
def test_a_long_table_gives_a_curve_for_each_part(form, job):
    found = chosen(saved(LONG[form](long_table())), job)
    assert found["ids"] == list(range(100, 100 + PARTS))
    assert found["task"] == ("Classification" if job.startswith("target") else "Anomaly")
    assert found["channels"][-1] == "force"
    assert len(found["channels"]) == 1 + (form != "no time")


RECORDS = {
    "plain": lambda t: t,
    "sorted by class": lambda t: t.sort_values("grade"),
    "sorted by a measurement": lambda t: t.sort_values("pressure"),
    "timestamps": lambda t: t.assign(timestamp=stamped(t, 30)),
    "a machine after the other": lambda t: t.assign(time=stamped(t, 30)).sort_values("machine"),
    "a code for each class": lambda t: t.assign(kind_id=1 * (t.grade == "good")).sort_values(
        "grade"
    ),
    "a machine's id after the other": lambda t: t.assign(
        machine_id=t.machine, time=stamped(t, 30)
    ).sort_values(["machine", "time"]),
    "lots": lambda t: t.assign(lot=t.index // 10, timestamp=stamped(t, 30)),
    "a duration called time": lambda t: t.assign(time=t.index % 7 * 3 + t.index % 5),
    "numbered features": lambda t: t.assign(**{f"V{n}": v for n, v in enumerate(noise(28, 120))}),
}


@pytest.mark.parametrize("form", RECORDS)
@pytest.mark.parametrize("job", ["target=grade", "seed=0"])
def test_a_table_of_records_is_not_taken_for_curves(form, job):
    found = chosen(saved(RECORDS[form](records())), job)
    assert (found["loader"], len(found["ids"])) == ("Table", 120)
    assert {"machine", "pressure", "heat"} <= set(found["inputs"])


def test_columns_that_only_name_a_row_are_no_inputs():
    table, numbers = records(), np.arange(120)
    table.insert(0, "UDI", numbers + 1)
    table = table.assign(SerialNumber=numbers * 13 + 5000, remark=[f"seen {n}" for n in numbers])
    found = chosen(saved(table), "target=grade")
    assert found["ids"][:2] == [5000, 5013]
    assert found["inputs"] == ["machine", "pressure", "heat"]


def test_names_match_in_any_letter_case_also_beside_an_id():
    table = records().assign(serial=np.arange(120)).rename(columns=str.upper)
    assert chosen(saved(table), "target=grade")["inputs"] == ["MACHINE", "PRESSURE", "HEAT"]


def test_a_measurement_without_repeats_is_not_taken_for_a_name():
    table = records().assign(cycle=np.arange(120), reynolds_number=np.arange(120) * 170)
    assert {"cycle", "reynolds_number"} <= set(chosen(saved(table), "target=grade")["inputs"])
    with pytest.raises(TrainrigError, match="'price' is a number with a unit"):
        chosen(saved(table.assign(price=[f"${n}.50" for n in range(120)])), "target=grade")


def test_a_detector_on_a_table_sees_no_date_and_no_verdict():
    table = records()
    table = table.assign(
        made=stamped(table, 30), defect=np.where(table.grade == "good", "-", "dent")
    )
    assert chosen(saved(table), "normal={grade:good}")["inputs"] == ["machine", "pressure", "heat"]


def test_a_long_table_is_known_from_its_first_rows_where_one_curve_fills_them(monkeypatch):
    monkeypatch.setattr("trainrig.survey.rows.MOST_CELLS", 600)
    part, step = np.divmod(np.arange(5 * 300), 300)
    table = pd.DataFrame({"run": part, "time": step / 100, "force": np.sin(step / 50)})
    assert chosen(saved(table))["ids"] == [0, 1, 2, 3, 4]


def test_a_curve_in_each_row_needs_no_id():
    wide = long_table().pivot(index="part", columns="time", values="force")
    wide.columns = [f"f{n}" for n in range(SAMPLES)]
    found = chosen(saved(wide.assign(label=["a", "b"] * (PARTS // 2))), "target=label")
    assert (found["loader"], len(found["ids"]), found["channels"]) == ("Series", PARTS, ["value"])


@pytest.mark.parametrize(
    "name", ["tags", "units_row", "durations", "row_per_part", "column_per_part"]
)
def test_each_layout_of_the_same_curves_gives_their_records(name):
    found = chosen(f"data={shared_data('cases/curves') / name}.csv")
    assert (found["loader"], found["task"]) == ("Series", "Anomaly")
    assert found["ids"] == [f"P{n:03}" for n in range(1, 61)]


def file_for_each(table, name):
    for part, rows in table.groupby("part"):
        path = name.format(part=part, result=rows.result.iloc[0])
        if path.endswith(".json"):
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Path(path).write_text(json.dumps(rows[["time", "force"]].to_dict("list")))
        else:
            saved(rows.drop(columns=["part", "machine", "result"]), path)


def listing(table):
    return table.groupby("part", as_index=False)[["machine", "result"]].first()


FOLDERS = {
    "two tables": lambda t: (
        saved(t[["part", "time", "force"]], "d/curves.parquet"),
        saved(listing(t), "d/parts.csv"),
    ),
    "files beside a table": lambda t: (
        file_for_each(t, "d/{part}.csv"),
        saved(listing(t).rename(columns={"part": "Teil"}), "d/overview.csv"),
    ),
    "a measurement in both": lambda t: (
        file_for_each(t.assign(force=t.force.round()), "d/raw/{part}.csv"),
        saved(listing(t).assign(force=np.arange(PARTS)), "d/parts.csv"),
    ),
    "JSON below a table": lambda t: (
        file_for_each(t, "d/raw/{part}.json"),
        saved(listing(t), "d/parts.csv"),
    ),
    "a long table for each day": lambda t: [
        saved(rows, f"d/day{day}.csv") for day, rows in t.groupby(t.part // 8)
    ],
    "Parquet parts": lambda t: [
        saved(rows, f"d/part-{n}.parquet") for n, rows in t.groupby(t.part // 8)
    ],
    "a Parquet file each": lambda t: [
        saved(rows.drop(columns="part"), f"d/{n}.parquet") for n, rows in t.groupby("part")
    ],
    "files with steps": lambda t: [
        saved(rows.drop(columns="part").assign(step_no=rows.time // 1), f"d/{n}.csv")
        for n, rows in t.groupby("part")
    ],
    "files that state their id": lambda t: [
        saved(rows, f"d/{n}.csv") for n, rows in t.groupby("part")
    ],
    "one table and a backup": lambda t: (
        saved(t, "d/all.csv"),
        Path("d/Thumbs.db").touch(),
        Path("d/metadata.json").write_text('{"line": 4}'),
    ),
}


@pytest.mark.parametrize("form", FOLDERS)
def test_a_folder_of_curves_gives_a_record_for_each_part(form):
    FOLDERS[form](long_table())
    found = chosen("data=d", "target=result")
    assert (found["loader"], found["task"]) == ("Series", "Classification")
    assert found["ids"] == list(range(100, 100 + PARTS))


@pytest.mark.parametrize(
    ("file", "listed"),
    [("{}.csv", "{}"), ("raw/{}.csv", "{}.csv"), ("raw/{}.json", "raw/{}.json")],
)
def test_a_table_of_records_may_list_serial_numbers_file_names_or_paths(file, listed):
    table = long_table()
    table["part"] = [f"SN{part * 7919:X}" for part in table.part]
    file_for_each(table, f"d/{file.format('{part}')}")
    names = [listed.format(part) for part in listing(table).part]
    saved(listing(table).assign(part=names), "d/labels.csv")
    _, draft = opened(composed(None, parse_overrides(["data=d", "target=result"])))
    assert draft.loader.source.ids.tolist() == names
    first = table[table.part == listing(table).part[0]]
    assert draft.loader.source.read(0, ["signal"])["signal"][:, 1] == pytest.approx(first.force)


def test_a_column_that_names_arrays_is_an_input_and_no_id():
    for number in range(30):
        np.save(f"{number}.npy", noise(8))
    table = records(30)[["grade"]].assign(curve=[f"{number}.npy" for number in range(30)])
    assert chosen(saved(table), "target=grade")["inputs"] == ["curve"]


@pytest.mark.parametrize(
    ("record", "loader"), [({"a": 1.5}, "Table"), ({"signal": {"a": [1, 2, 3]}}, "Series")]
)
def test_a_servers_log_is_known(record, loader):
    Path("log").mkdir()
    line = {"time": "2024-03-14T09:15:00.000000Z", "model": "m", "answer": {}, "record": record}
    lines = [json.dumps(line | {"id": name}) + "\n" for name in "ABC"]
    Path("log/trainrig-log-000001.jsonl").write_text("".join(lines))
    found = chosen("data=log")
    assert (found["loader"], found["ids"], found["inputs"]) == (loader, [*"ABC"], [*record])


def test_parquet_parts_with_a_row_for_each_record_are_one_table():
    for number in range(6):
        saved(records()[20 * number :][:20], f"d/part-{number}.parquet")
    assert len(chosen("data=d", "target=grade")["ids"]) == 120
    assert len(chosen("data=d")["ids"]) == 120


def test_one_of_several_tables_is_never_picked_in_silence():
    (
        saved(records(), "d/train.csv"),
        saved(records(), "d/test.csv"),
        saved(records(), "d/old.parquet"),
    )
    assert ["data=d/train.csv"] in answers("data=d", "target=grade")
    with pytest.raises(ConfigError, match="name one table"):
        chosen("data=d", "target=grade", "data_loader=table")


def test_rows_in_groups_may_be_records_or_samples():
    data = saved(long_table("lot_id").assign(force=noise(PARTS * SAMPLES)).drop(columns="time"))
    counts = [len(chosen(data, "target=result", *a)["ids"]) for a in answers(data, "target=result")]
    assert counts == [PARTS * SAMPLES, PARTS]


def test_two_columns_that_could_be_the_id_are_both_offered():
    table = long_table("part_id")
    data = saved(table.assign(time=stamped(table, 0.5), carrier_id=table.part_id // 2))
    assert [len(chosen(data, *answer)["ids"]) for answer in answers(data)] == [PARTS, PARTS // 2]


def test_an_id_that_joins_two_curves_does_not_win_by_its_name():
    table = long_table("Werkstück")
    data = saved(table.assign(order_id=table["Werkstück"].clip(lower=101)))
    assert ["data_loader.args.id_column='Werkstück'"] in answers(data)


def test_a_label_that_changes_within_a_curve_asks_for_windows_or_rows():
    table = long_table("unit")
    data = saved(table.assign(worn=table.time > 2))
    assert answers(data, "target=worn") == [
        ["window=auto", "data_loader.args.id_column=unit"],
        ["data_loader=table", "data_loader.args.split_by=unit"],
    ]


def test_one_recording_is_not_split_at_random():
    table = pd.DataFrame({"flow": np.sin(np.arange(300) / 20), "alarm": np.arange(300) > 200})
    data = saved(table.assign(timestamp=stamped(table, 1)))
    windows, rows = answers(data, "target=alarm")
    assert windows == ["window=auto"]
    assert len(chosen(data, "target=alarm", *rows)["ids"]) == 300


def test_a_mark_on_the_samples_of_one_recording_is_no_id():
    step = np.arange(300)
    table = pd.DataFrame({"time": step, "flow": np.sin(step / 20), "anomaly": 1 * (step > 200)})
    assert answers(saved(table))[0] == ["window=auto"]
    assert chosen("data=data.csv", "data_loader=series")["ids"] == ["data"]


def test_the_log_of_a_few_machines_asks_for_windows():
    step, machine = np.divmod(np.arange(900), 3)
    table = pd.DataFrame({"time": step, "machine_id": machine, "flow": np.sin(step / 20 + machine)})
    windows, _ = answers(saved(table))
    assert {id.partition(":")[0] for id in chosen("data=data.csv", *windows)["ids"]} == {*"012"}


def test_curves_that_no_one_column_tells_apart_are_not_taken_for_records():
    data = saved(long_table().drop(columns="part"))
    with pytest.raises(ConfigError, match="starts again 23 times"):
        chosen(data, "target=result")


TARGETS = {
    "y": (noise(120), "Regression"),
    "passed": (np.arange(120) % 2, "Classification"),
    "flag": (np.arange(120) % 2 * 1.0, "Classification"),
    "FaultType": (np.arange(120) % 5, "Classification"),
    "label": (np.arange(120) // 2 * 37, "Regression"),
    "strength": (np.arange(120) % 40, "Regression"),
    "force (kN)": (np.arange(120) % 3 * 200, "Regression"),
    "defect_count": (np.arange(120) % 4, "Regression"),
    "2024": (np.array(["a", "b", "c"] * 40), "Classification"),
}


@pytest.mark.parametrize("name", TARGETS)
def test_the_task_follows_from_the_target(name):
    values, task = TARGETS[name]
    assert chosen(saved(records().assign(**{name: values})), f"target={name}")["task"] == task


def test_a_few_whole_numbers_may_be_classes_or_amounts():
    data = saved(records().assign(quality=np.arange(120) % 6 + 3))
    tasks = [chosen(data, "target=quality", *a)["task"] for a in answers(data, "target=quality")]
    assert tasks == ["Classification", "Regression"]


def test_classes_beside_numbers_are_learnt_together():
    found = chosen(saved(records()), "target=[grade,heat]")["settings"]["task"]
    assert (found["type"], found["args"]["classes"]) == ("Multi", ["grade"])


def test_long_keys_win_over_short_ones_and_over_the_data():
    data = saved(long_table())
    found = chosen("data_loader.args.target=force", data, "target=result", "data_loader=table")
    assert (found["loader"], found["task"]) == ("Table", "Regression")
    assert chosen(data, "target=machine", "task=regression")["task"] == "Regression"
    assert (
        chosen(saved(records()), "target=heat", "model=mlp")["settings"]["model"]["type"] == "MLP"
    )


def test_short_keys_work_in_a_file_and_the_command_line_wins():
    saved(records())
    Path("mine.yaml").write_text("data: data.csv\ntarget: grade\nmodel: mlp\n")
    assert chosen(config=Path("mine.yaml").resolve())["task"] == "Classification"
    config = {"data": "data.csv", "data_loader": {"args": {"target": "grade"}}, "target": "machine"}
    assert "machine" in chosen(config=config)["inputs"]
    assert chosen("target=heat", config=config)["task"] == "Regression"


def test_names_need_no_quotes_of_their_own():
    data = saved(records().rename(columns={"grade": "Prüfung (Ende)", "heat": "Wärme"}))
    found = chosen(data, "normal={Prüfung (Ende):good}", "inputs=[Wärme,pressure]")
    assert found["settings"]["task"]["args"]["normal"] == {"Prüfung (Ende)": "good"}
    assert found["inputs"] == ["Wärme", "pressure"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["target=grade"], "data: name the file"),
        (["data=dta.csv"], "Did you mean 'data.csv'"),
        (["data=data.csv", "taget=grade"], "Did you mean 'target'"),
        (["data=data.csv", "target=grde"], "Did you mean 'grade'"),
        (["data=data.csv", "epochs=3"], "trainer.epochs"),
        (["data=data.csv", "id_column=x"], "data_loader.args.id_column"),
        (["data=data.csv", "normal=good"], "normal={COLUMN:good}"),
        (["data=data.csv", "data_loader.args.encoding=5"], "data_loader.args.encoding"),
        (["data=data.csv", "target=[heat,grde]"], "Did you mean 'grade'"),
        (["data=photos"], "Its files are: .png"),
    ],
)
def test_a_mistake_gets_one_message(arguments, message):
    saved(records())
    Path("photos").mkdir(), Path("photos/1.png").touch()
    with pytest.raises(TrainrigError, match=re.escape(message)):
        chosen(*arguments)


@pytest.mark.parametrize(
    ("short", "long"),
    [
        (["ucr/Beef", "target=label"], "data_loader=series task=classification"),
        (["housing/housing.csv", "target=median_house_value"], "data_loader=table"),
        (["screw", "target=result"], "data_loader=series task=classification ARGS.id_column=run"),
        (
            ["gunpoint", "target=label"],
            "data_loader=croissant task=classification ARGS.inputs=[signal]",
        ),
        (["silicon"], "data_loader=atomic"),
        (["hippocampus"], "data_loader=bids"),
        (["shards/readings"], "data_loader=shards"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_the_short_command_has_the_options_of_the_long_one(short, long):
    path, targets = shared_data(short[0]), short[1:]
    typed = [*long.split(), f"ARGS.data_dir={path}", *(f"ARGS.{target}" for target in targets)]
    typed = [argument.replace("ARGS", "data_loader.args") for argument in typed]
    expected = composed(None, parse_overrides(typed)).settings()
    assert chosen(f"data={path}", *targets)["settings"] == expected
