"""The nearest known records of a flagged one, and the kinds of flagged records in a report."""

import html
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from support import infer, read_json, read_rows, run, train, weights
from trainrig import load_model
from trainrig.data.batch import Position
from trainrig.report.kinds import kinds_of
from trainrig.tasks.catalogue import Catalogue

TABLE = ("data_loader=table", "task=anomaly", "data_loader.args.id_column=part")
TABLE += ("data_loader.args.inputs=[load,heat,speed,gap]",)
FAULTS = {"overload": ("load", 1), "underload": ("load", -1), "hot": ("heat", 1)}
NEAREST = ["nearest_normal", "nearest_fault"]
HOSTILE = "=<b>1</b>"


def parts(seed, good, **faults):
    """Synthetic parts of two programs, which `speed` tells apart. A fault varies threefold."""
    random = np.random.RandomState(seed)
    kinds = np.array(["good"] * good + [k for k, count in faults.items() for _ in range(count)])
    table = pd.DataFrame(random.randn(len(kinds), 4), columns=["load", "heat", "speed", "gap"])
    table["speed"] += np.where(np.arange(len(kinds)) % 2, 30, 0)
    for kind, (column, sign) in FAULTS.items():
        table.loc[kinds == kind, column] += sign * random.uniform(8, 24, (kinds == kind).sum())
    names = [f"{kind}-{seed}-{number}" for number, kind in enumerate(kinds)]
    return table.round(3).assign(part=names, result=np.where(kinds == "good", "OK", "NOK"))


def predictions(out):
    return pd.read_csv(out / "predictions.csv", keep_default_na=False, dtype={"id": str})


def kinds_in(report):
    """The rows of the table of kinds."""
    page = Path(report).read_text(encoding="utf-8")
    table = page.partition("Kinds of flagged records")[2].partition("</table>")[0]
    header, *rows = (re.findall(r"<t[hd][^>]*>(.*?)</t[hd]>", row) for row in table.split("</tr>"))
    return [dict(zip(header, map(html.unescape, row), strict=True)) for row in rows if row]


@pytest.fixture(scope="module")
def known():
    table = parts(0, 300, overload=4, underload=4, hot=4)
    table.loc[len(table)] = {"load": 0, "heat": 0, "speed": 0, "gap": 40} | {
        "part": HOSTILE,
        "result": "NOK",
    }
    # Neither a fault that is labelled good nor a record without a label is a known record.
    table.loc[len(table)] = table.iloc[0].to_dict() | {"part": "hot-slipped", "heat": 16}
    table.loc[len(table)] = table.iloc[1].to_dict() | {"part": "open", "heat": 16, "result": ""}
    return table


@pytest.fixture(scope="module")
def trained(tmp_path_factory, known):
    home = tmp_path_factory.mktemp("similar")
    known.to_csv(home / "parts.csv", index=False)
    options = ["data_loader.args.data_dir=parts.csv", "task.args.normal={result:OK}"]
    return train(*TABLE, *options, "report=false", to=home / "run", cwd=home)


@pytest.fixture(scope="module")
def inferred(trained):
    """New parts with 200 faults, and the folder of their inference."""
    table = parts(1, 100, overload=120, underload=50, hot=30).drop(columns="result")
    table.loc[len(table)] = {"load": 0, "heat": 0, "speed": 0, "gap": 25, "part": "wide"}
    table.to_csv(data := trained.parent / "new.csv", index=False)
    return table, infer(trained, f"data={data}", "report=true", to=trained.parent / "new")


def test_the_nearest_fault_is_of_the_same_kind_and_the_nearest_normal_of_the_same_program(
    known, inferred
):
    table, out = inferred
    found, speeds = predictions(out), known.set_index("part")["speed"]
    faulty = found[found["id"].str.match("overload|underload|hot")]
    assert len(faulty) == 200 and faulty["is_anomaly"].all()
    kind = faulty[["id", *NEAREST]].map(lambda id: id.partition("-")[0])
    assert (kind["nearest_fault"] == kind["id"]).all()
    assert (kind["nearest_normal"] == "good").all()
    assert np.abs(speeds[faulty["nearest_normal"]].values - table["speed"][faulty.index]).max() < 15
    assert (found.loc[~found["is_anomaly"], NEAREST] == "").all(axis=None)
    assert not (out / "predictions.npz").exists()


def test_an_id_stays_text_in_the_table_and_the_report(inferred):
    assert read_rows(inferred[1] / "predictions.csv")[-1]["nearest_fault"] == f"'{HOSTILE}"
    page = (inferred[1] / "report.html").read_text(encoding="utf-8")
    assert html.escape(HOSTILE) in page and HOSTILE not in page


def test_200_alarms_become_three_kinds_with_their_size_blame_and_typical_record(inferred):
    kinds = kinds_in(inferred[1] / "report.html")
    assert [row["typical record"].partition("-")[0] for row in kinds] == list(FAULTS)
    assert [int(row["records"].split()[0]) for row in kinds] == pytest.approx([120, 50, 30], abs=2)
    blame = [re.match(r"(\w+) \(\w+\), typically (\S+)", row["to blame"]) for row in kinds]
    assert [found[1] for found in blame] == ["load", "load", "heat"]
    assert [float(found[2]) for found in blame] == pytest.approx([16, -16, 16], abs=3)


def test_no_record_is_its_own_nearest_and_predict_agrees_with_the_command(trained, known):
    everything = "task.args.false_alarm_rate=0.9"
    found = predictions(infer(trained, "split=all", everything)).set_index("id")
    assert found["is_anomaly"].mean() > 0.5
    assert not found[NEAREST].eq(found.index, axis=0).any(axis=None)
    faults = known[known["part"].str.match("overload|underload|hot")]
    outputs = load_model(trained).predict(faults.to_dict("records"))
    for name in NEAREST:
        assert outputs[name].tolist() == found.loc[faults["part"], name].tolist()


def test_known_faults_change_no_weight_and_no_threshold_and_may_be_absent(trained, known, inferred):
    splits = read_json(trained / "splits.json")
    marks = {id: split for split in ("train", "val", "test") for id in splits[split]}
    good = known[known["result"] == "OK"]
    good.assign(split=good["part"].map(marks)).to_csv("good.csv", index=False)
    without = train(*TABLE, "data_loader.args.data_dir=good.csv", "report=false")
    assert weights(without) == weights(trained)
    found = predictions(infer(without, f"data={trained.parent / 'new.csv'}"))
    assert (found["nearest_fault"] == "").all()
    with_faults = predictions(inferred[1])
    assert found.drop(columns="nearest_fault").equals(with_faults.drop(columns="nearest_fault"))


def test_curves_get_the_nearest_fault_of_their_kind():
    run("demo", "series", "data", "--records", "240").ok()
    options = ["data_loader.args.data_dir=data", "task.args.normal={result:OK}", "report=false"]
    found = predictions(infer(train("data_loader=series", "task=anomaly", *options)))
    kinds = pd.read_csv("data/parts.csv", index_col="id")["fault"]
    caught = found[found["is_anomaly"] & (found["known_as"] == "fault")]
    assert len(caught) >= 16 and (caught["nearest_fault"] != caught["id"]).all()
    # Of four kinds, a guess would be right for a quarter.
    assert np.mean(kinds[caught["nearest_fault"]].values == kinds[caught["id"]].values) > 0.75
    assert (kinds[caught["nearest_normal"]] == "none").all()


def test_with_predicted_curves_known_faults_never_train_and_are_named_as_nearest():
    random, x = np.random.RandomState(0), np.linspace(0, 1, 24)
    kinds = np.array(["good"] * 120 + ["bump", "dip"] * 4)
    loads = 1 + np.arange(len(kinds)) % 2
    curves = loads[:, None] * np.sin(3 * x) + 0.02 * random.randn(len(kinds), len(x))
    curves[kinds == "bump", 4:8] += 1
    curves[kinds == "dip", 14:18] -= 1
    ids = np.char.add(kinds, np.char.mod("-%d", np.arange(len(kinds))))
    Path("data").mkdir()
    pd.DataFrame({"id": ids.repeat(len(x)), "force": curves.ravel()}).to_csv(
        "data/curves.csv", index=False
    )
    pd.DataFrame({"id": ids, "load": loads, "kind": kinds}).to_csv("data/parts.csv", index=False)
    options = [f"data_loader.args.{o}" for o in ("data_dir=data", "inputs=[load]", "target=signal")]
    options += ["task.args.normal={kind:good}", "model=mlp", "trainer.epochs=10", "report=false"]
    trained = train("data_loader=series", "task=curves", *options)
    assert set(ids[kinds != "good"]) <= set(read_json(trained / "splits.json")["test"])
    faults = predictions(infer(trained)).query("known_as == 'fault'")
    kind_of, load_of = pd.Series(kinds, ids), pd.Series(loads, ids)
    assert kind_of[faults["nearest_fault"]].tolist() == kind_of[faults["id"]].tolist()
    assert load_of[faults["nearest_normal"]].tolist() == load_of[faults["id"]].tolist()
    assert len(faults) == 8 and (faults["nearest_fault"] != faults["id"]).all()


def test_a_record_is_passed_over_only_if_it_has_a_known_id_and_that_record_s_values():
    rows = np.array([[0.0, 0], [1, 0], [5, 0]])
    catalogue = Catalogue.of((["a", "b", "c"], rows), (["x", "y", "z"], rows), (1, 2))
    asked = np.array([[0, 0], [0, 0], [0.4, 0], [0, 0]])
    normal, _ = catalogue.nearest(["a", "copy", "a", Position(0)], asked, asked)
    assert normal.tolist() == ["b", "a", "a", "b"]


def test_the_catalogue_s_size_has_a_bound():
    rows, ids = np.random.RandomState(0).randn(20_000, 128), list(range(20_000))
    assert len(str(Catalogue.of((ids, rows), (ids, rows), (1, 128)).stored)) < 1.5e6


def signatures(*directions, noise=0.03):
    rows = np.concatenate(directions)
    rows = rows + noise * np.random.RandomState(0).randn(*rows.shape)
    return np.column_stack([rows / np.linalg.norm(rows, axis=1, keepdims=True), np.ones(len(rows))])


def test_a_fault_that_varies_without_a_gap_stays_one_kind():
    angles, axes = np.random.RandomState(1).uniform(0, 2, (300, 1)), np.eye(20)
    assert (kinds_of(signatures(np.cos(angles) * axes[0] + np.sin(angles) * axes[1])) == 1).all()


def test_kinds_are_found_among_100_000_alarms_and_strays_join_none():
    truth, axes = np.repeat([2, 1, 3, 0], [30_000, 60_000, 9_990, 10]), np.eye(20)
    assert (kinds_of(signatures(axes[truth[:-10]], axes[10:])) == truth).all()
