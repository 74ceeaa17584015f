"""Feedback on synthetic parts. Ids from 1000 are new parts, and their last 20 are faults."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import trainrig
from support import infer, read_json, run, series_config, train
from trainrig.errors import TrainrigError

QUIET = {"report": False, "verbose": False}


def parts(count, seed, first_id=0, faults=0):
    random = np.random.default_rng(seed)
    table = pd.DataFrame({"id": first_id + np.arange(count)})
    table[["force", "gap"]] = random.normal([50, 2], [1, 0.1], (count, 2))
    table.loc[count - faults :, "force"] += 20
    return table.assign(result=np.where(table.index < count - faults, "OK", "NOK"))


NEW = parts(200, seed=1, first_id=1000, faults=20)


def trained(folder, table, *options, **more):
    table.to_csv(folder / "parts.csv", index=False)
    data = folder / "parts.csv"
    return trainrig.train(None, *options, data=data, run_dir=folder / "run", **QUIET, **more)


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("a"), parts(300, 0, faults=10), normal={"result": "OK"})


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    options = "task=classification", "model=mlp", "trainer.epochs=3"
    return trained(
        tmp_path_factory.mktemp("b"), parts(300, 0, faults=100), *options, target="result"
    )


def predicted(model, text, name="feedback.csv"):
    """Return the predictions for the new parts, whose own labels are left out."""
    Path(name).write_text(text, encoding="utf-8")
    return model.predict(NEW.drop(columns="result"), feedback=name).set_index("id")


def known(model, text):
    found = predicted(model, text)["known_as"]
    return found[found != ""].to_dict()


@pytest.mark.parametrize(
    "text",
    [
        "id,result\n1001,OK\n1199,NOK\n",
        "ID;Result\n01001;ok\n1199.0; nok \n1002;\n1003;?\n",
        "id,result\n1001,good\n1199,thread stripped\n",
        "id,outcome\n1001,False alarm\n1199,FAULT\n1001,fine\n",
        "id,Befund\n1001,i.O.\n1199,n.i.O.\n",
        "date,part no,by,was,note\n2025-03-01,1001,Ann,good,\n2025-03-01,1199,Bo,scrap,bent\n",
        "id,faulty?\n1001,no\n1199,yes\n",
        "id,is_ok\n1001,1\n1199,0\n1002,\n",
        "id,is_anomaly\n1001,false\n1199,true\n",
        "id,anomaly_score,is_anomaly,checked\n1001,3.1,true,ok\n1199,9.9,true,bad\n1002,0.1,false,\n",
        "Checks of line 2\n\nid,result\n1001,OK\n\n1199,NOK\n",
    ],
)
def test_feedback_is_read_as_operators_write_it(detector, text):
    assert known(detector, text) == {1001: "normal", 1199: "fault"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("id,label\n1001,0\n1199,1\n", ["line 2", "'0'", "call the column ok or fault"]),
        ("id,outcome\n1001,ok\n1002,ok\n1199,bent\n", ["line 4", "'bent'"]),
        ("id,result\n1199,NOK\n1001,OKK\n", ["line 3", "'OKK'", "Did you mean 'ok'"]),
        ("id,result\n1199,NOK\n1001,0K\n", ["line 3", "'0K'"]),
        ("id,first,second\n1001,ok,bad\n", ["which column", "first, second"]),
        ("1001,ok\n1199,fault\n", ["first line", "id,outcome"]),
        ("id,result\n7,OK\n", ["No id in", "(7)", "1000, 1001"]),
        ("from,to,result\n1001,1002,OK\n", ["holds the ids", "from, to"]),
    ],
)
def test_feedback_that_could_be_misread_is_refused(detector, text, words):
    with pytest.raises(TrainrigError) as refusal:
        known(detector, text)
    assert all(word in str(refusal.value) for word in words), refusal.value


def inferred(model, feedback):
    NEW.drop(columns="result").to_csv("new.csv", index=False)
    feedback.to_csv("feedback.csv", index=False)
    options = "data=new.csv", "feedback=feedback.csv", "out=out", "report=false"
    result = run("infer", f"run={model.path}", *options).ok()
    return result, read_json("out/metrics.json"), pd.read_csv("out/predictions.csv")


def test_full_feedback_gives_the_true_rates_and_verify_notices_an_edit(detector):
    truth = NEW[["id", "result"]].copy()
    truth.loc[:4, "result"] = "NOK"  # Faults that leave no trace in the data.
    _, scores, predictions = inferred(detector, truth)
    flags, is_fault = predictions.is_anomaly, truth.result == "NOK"
    assert scores["metrics"]["faults_caught"] == flags[is_fault].mean() < 1
    assert scores["metrics"]["false_alarms"] == flags[~is_fault].mean()
    run("verify", "out").ok()
    NEW[["id", "result"]].to_csv("feedback.csv", index=False)
    assert "feedback.csv has changed" in run("verify", "out").out


def test_feedback_on_the_flagged_alone_claims_no_catch_rate(detector):
    flagged = NEW[detector.predict(NEW).is_anomaly][["id"]]
    feedback = flagged.assign(outcome=np.where(flagged.id >= 1190, "fault", "fine"))
    extra = pd.DataFrame({"id": [4242, 1000, 1000], "outcome": ["fault", "fine", "fault"]})
    result, scores, _ = inferred(detector, pd.concat([feedback, extra]))
    assert scores["metrics"] == {"false_alarms": (len(flagged) - 10) / 190}
    assert scores["feedback"]["right_alarms"] == 10 / len(flagged)
    assert (scores["feedback"]["unknown_ids"], scores["feedback"]["contradictions"]) == (
        [4242],
        [1000],
    )
    assert "share of faults caught is unknown" in result.out
    assert "100%" not in result.out
    assert "not in the data: 1 id (4242)" in result.err
    assert "contradicts itself on 1 record (1000)" in result.err


def test_a_classifier_is_scored_on_the_records_with_feedback(classifier):
    feedback = NEW[["id", "result"]].iloc[::2].rename(columns={"result": "actual"})
    result, scores, predictions = inferred(
        classifier, feedback.assign(actual=feedback.actual.str.lower())
    )
    is_right = (predictions.prediction == NEW.result).iloc[::2]
    assert scores["metrics"]["accuracy"] == pytest.approx(is_right.mean())
    assert "100 of 200 records (50%) whose outcome is known" in result.out


def test_a_slip_in_the_name_of_a_class_is_refused(classifier):
    with pytest.raises(TrainrigError, match=r"line 2: 'NOKK' is not known. Did you mean 'NOK'"):
        predicted(classifier, "id,result\n1001,NOKK\n")


def test_good_parts_that_were_flagged_become_normal_and_faults_stop_training(detector, tmp_path):
    table = pd.concat([parts(400, 2), parts(16, 3, 400), parts(4, 4, 416, faults=4)])
    table = table.reset_index(drop=True).drop(columns="result")
    table.loc[400:415, "gap"] += 1  # A new kind of good part, which would pass for suspects.
    variant = table.iloc[400:416].assign(force=lambda t: t.force + 0.05)
    assert detector.predict(variant).is_anomaly.all()
    outcomes = {"id": range(400, 420), "outcome": ["fine"] * 16 + ["fault"] * 4}
    pd.DataFrame(outcomes).to_csv("feedback.csv", index=False)

    model = trained(tmp_path, table, feedback="feedback.csv")
    assert model.predict(variant).is_anomaly.mean() < 0.2
    assert {416, 417, 418, 419} <= set(read_json("run/splits.json")["test"])
    assert model.metrics["faults_caught"] == 1
    run("verify", "run").ok()
    Path("feedback.csv").write_text(Path("feedback.csv").read_text() + "0,fine\n")
    run("train", "resume=run").refused("feedback.csv has changed")
    assert "feedback.csv has changed" in run("verify", "run").out


def write_log(table, flags):
    Path("log").mkdir()
    with Path("log/trainrig-log-000001.jsonl").open("w") as file:
        for record, flag in zip(table.to_dict("records"), flags, strict=True):
            line = {"id": record.pop("id"), "time": "2025-03-01T08:00:00.000000Z", "model": "0"}
            print(json.dumps(line | {"answer": {"is_anomaly": flag}, "record": record}), file=file)


def test_flagged_records_of_a_log_that_nobody_checked_are_left_out(detector):
    write_log(NEW.drop(columns="result"), (NEW.id >= 1170).tolist())
    Path("feedback.csv").write_text("id,result\n1170,OK\n1199,NOK\n")
    trainrig.train(
        init_from=detector.path, data="log", feedback="feedback.csv", run_dir="run", **QUIET
    )
    splits = read_json("run/splits.json")
    assert sorted(id for ids in splits.values() for id in ids) == [*range(1000, 1171), 1199]
    assert 1199 in splits["test"]

    # Other data may reuse the ids, so the feedback is not inherited with the options.
    NEW.to_csv("new.csv", index=False)
    trainrig.train(init_from="run", data="new.csv", run_dir="next", **QUIET)
    assert "feedback" not in read_json("next/run.json")["data"]


@pytest.mark.parametrize("has_labels", [True, False])
def test_a_target_from_feedback_trains_as_if_the_data_had_it(tmp_path, has_labels):
    truth = NEW.drop(columns="result").assign(width=lambda t: (t.gap * 3).round(2))
    given = truth.assign(width=truth.width.mask(truth.index < 150, 99.0))
    truth[["id", "width"]][:150].to_csv("feedback.csv", index=False, sep=";", decimal=",")
    options = "model=mlp", "trainer.epochs=2"
    (tmp_path / "plain").mkdir()
    plain = trained(
        tmp_path / "plain", truth if has_labels else truth[:150], *options, target="width"
    )
    data = given if has_labels else given.drop(columns="width")
    model = trained(tmp_path, data, *options, target="width", feedback="feedback.csv")
    assert model.metrics == plain.metrics
    pd.testing.assert_frame_equal(model.predict(), plain.predict())
    if has_labels:
        shutil.move("feedback.csv", "moved.csv")
        run("train", "resume=run", "feedback=moved.csv", "trainer.epochs=3").ok()
        assert read_json(infer("run") / "metrics.json")["metrics"]["mae"] < 1


def test_classes_that_only_the_feedback_names_get_their_commonest_spelling(tmp_path):
    typed = NEW[["id", "result"]].copy()
    typed.loc[[0, 1, 199], "result"] = ["ok", "?", "Nok"]
    typed.to_csv("feedback.csv", index=False)
    options = "task=classification", "model=mlp", "trainer.epochs=1", "feedback=feedback.csv"
    model = trained(tmp_path, NEW.drop(columns="result"), *options, target="result")
    assert trainrig.load_model(model).scaling.categories("result") == ["NOK", "OK"]
    assert sum(read_json("run/run.json")["data"]["records"].values()) == 199


@pytest.fixture(scope="module")
def coded(tmp_path_factory):
    """A classifier of a file in cp1252, some of whose classes look like numbers."""
    file = tmp_path_factory.mktemp("c") / "parts.csv"
    table = parts(60, 0).assign(result=["grün", "007", "1234567"] * 20)
    table.to_csv(file, index=False, encoding="cp1252")
    options = ["data_loader.args.encoding=cp1252", "data_loader.args.columns.result=text"]
    options += ["model=mlp", "trainer.epochs=1", "target=result"]
    return trainrig.train(None, *options, data=file, run_dir=file.parent / "run", **QUIET)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_feedback_may_be_in_utf_8_or_in_the_encoding_of_the_data(coded, encoding):
    Path("feedback.csv").write_text("id,result\n1,grün\n", encoding=encoding)
    assert coded.predict(parts(3, 1), feedback="feedback.csv").target[1] == "grün"
    trainrig.train(init_from=coded.path, feedback="feedback.csv", run_dir="run", **QUIET)
    assert trainrig.load_model("run").scaling.categories("result") == ["007", "1234567", "grün"]


def test_classes_that_look_like_numbers_keep_their_digits(coded):
    Path("feedback.csv").write_text("id,actual\n0,1234567\n1,7\n")
    found = coded.predict(parts(3, 1).assign(result="grün"), feedback="feedback.csv")
    assert found.target.tolist() == ["1234567", "007", "grün"]


def test_feedback_keeps_a_faulty_curve_out_of_training_and_scores_its_alarms(series):
    outcomes = {"id": range(40), "outcome": ["ok"] * 38 + ["fault"] * 2}
    pd.DataFrame(outcomes).to_csv("feedback.csv", index=False)
    config = series_config(series, inputs=["label"], target="signal")
    model = train(*config, "task=curves", "feedback=feedback.csv", "report=false")
    assert {38, 39} <= set(read_json(model / "splits.json")["test"])

    out = infer(model, f"data={series}", "feedback=feedback.csv", "report=false")
    flags, found = pd.read_csv(out / "predictions.csv").is_anomaly, read_json(out / "metrics.json")
    assert found["feedback"]["checked"] == 40
    assert found["metrics"]["faults_caught"] == flags[38:].mean()
    assert found["metrics"]["false_alarms"] == pytest.approx(flags[:38].mean())
