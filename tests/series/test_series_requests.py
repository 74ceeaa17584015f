"""A trained classifier gives one answer for a curve, in whatever form it comes."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from support import infer, read_rows, run, train
from trainrig import load_model
from trainrig.errors import DataError

START = np.datetime64("2024-03-01T23:59:58")


def curve(id, count=20):
    """A synthetic curve, whose peak is late for odd ids."""
    random, time = np.random.RandomState(id), np.arange(count) / 4
    force = np.exp(-((time - 1.5 - id % 2) ** 2)) + 0.3 * random.randn(count)
    return {"time": time, "force": force, "way": time + random.randn(count)}


def train_on(home, channels, *arguments):
    units = {"time": "Time [s]", "force": "Force [kN]"}
    for id in range(24):
        folder = home / "data" / "ab"[id % 2]
        folder.mkdir(parents=True, exist_ok=True)
        table = pd.DataFrame(curve(id))[["time", *channels]]
        table.rename(columns=units).to_csv(folder / f"{id}.csv", index=False)
    args = {"data_dir": home / "data", "target": "label", "channels": f"[{','.join(channels)}]"}
    options = [f"data_loader.args.{key}={value}" for key, value in args.items()]
    options += [
        "task=classification",
        "model=rocket",
        "model.args.kernels=24",
        "trainer.epochs=1",
        "report=false",
    ]
    return train("data_loader=series", *options, *arguments, to=home / "run")


@pytest.fixture(scope="module")
def timed(tmp_path_factory):
    home = tmp_path_factory.mktemp("timed")
    return train_on(home, ["force", "way"], "data_loader.args.time=time")


@pytest.fixture(scope="module")
def expected(timed):
    """What `infer.py` says of a single JSON file, though the model was trained on CSV."""
    path = timed.parent / "new.json"
    path.write_text(json.dumps({name: values.tolist() for name, values in curve(101).items()}))
    (row,) = read_rows(infer(timed, f"data={path}", to=timed.parent / "out") / "predictions.csv")
    assert row["id"] == "new"
    return float(row["probability_b"])


def probabilities(model, records):
    return model.predict(records)["probability_b"].tolist()


def stamped(form):
    stamps = START + (curve(101)["time"] * 1000).astype("m8[ms]")
    return curve(101) | {"time": form(stamps)}


FRAME = pd.DataFrame(curve(101))
FORMS = {
    "channels": {"signal": curve(101)},
    "no field name": curve(101),
    "array": FRAME.to_numpy(),
    "datetime64": {"signal": stamped(np.asarray)},
    "ISO text": {"signal": stamped(lambda stamps: stamps.astype(str).tolist())},
    "times of day": {"signal": stamped(lambda stamps: [str(stamp)[11:] for stamp in stamps])},
    "durations": {"signal": stamped(lambda stamps: stamps - START)},
    "row objects": {"signal": FRAME[::-1].to_dict("records")},
    "header's spelling": {"signal": FRAME.rename(columns={"force": "Force [kN]", "way": "WAY"})},
    "DataFrame": FRAME,
    "DataFrame by time": pd.DataFrame(stamped(pd.DatetimeIndex))
    .set_index("time")
    .tz_localize("CET"),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_a_curve_gets_the_answer_of_its_file(timed, expected, form):
    assert probabilities(load_model(timed), FORMS[form]) == pytest.approx([expected], abs=1e-6)


def test_a_dataframe_with_ids_gives_an_answer_for_each(timed, expected):
    table = pd.concat([pd.DataFrame(curve(id)).assign(id=id) for id in (101, 100)])
    model = load_model(timed)
    other = probabilities(model, {"signal": curve(100)})
    assert probabilities(model, table) == pytest.approx([expected, *other], abs=1e-6)
    assert abs(other[0] - expected) > 1e-3


@pytest.mark.parametrize(
    ("records", "words"),
    [
        ({"signal": FRAME.rename(columns={"force": "force [N]"})}, "'force' in N.* in kN"),
        (FRAME.to_dict("records"), "row objects as one list under 'signal'"),
        ({"signal": FRAME.assign(id=[1, 2] * 10)}, "several records"),
        ({"signal": curve(101, count=100)}, "spans 24.75 s.*4.75 to 4.75.*any_length"),
        ({"signal": curve(101, count=4)}, "spans 0.75 s.*any_length"),
    ],
)
def test_a_curve_that_would_get_a_wrong_answer_is_refused(timed, records, words):
    with pytest.raises(DataError, match=words):
        load_model(timed).predict(records)


def test_a_far_longer_curve_in_a_file_is_refused_unless_that_is_allowed(timed):
    pd.DataFrame(curve(101, count=100)).to_csv("long.csv", index=False)
    run("infer", f"run={timed}", "data=long.csv", "out=refused").refused("long.csv", "any_length")
    out = infer(timed, "data=long.csv", "data_loader.args.any_length=true")
    assert len(read_rows(out / "predictions.csv")) == 1


def test_one_channel_may_be_a_flat_array_and_a_time_beside_it_orders_it():
    model, force = load_model(train_on(Path.cwd(), ["force"])), curve(101)["force"]
    expected = probabilities(model, {"signal": force[:, None]})
    for records in (force, [force.tolist()], {"signal": force}, pd.Series(force), FRAME[::-1]):
        assert probabilities(model, records) == expected
    assert probabilities(model, force[::-1]) != expected


@pytest.mark.slow
def test_the_graph_keeps_extremes_and_gives_no_answer_for_a_far_longer_curve(timed):
    import onnxruntime

    run("export", timed, "out=model.onnx").ok()
    session, model = onnxruntime.InferenceSession("model.onnx"), load_model(timed)
    spiked = pd.DataFrame(curve(101, count=50)).to_numpy().copy()
    spiked[:, 0] = 5 * np.linspace(0, 1, 50) ** 2
    spiked[4, 1] = 3
    assert model.prepare(spiked)["signal"][:, 0].max() == 3
    found = session.run(["probabilities"], {"signal": spiked[None]})[0][:, 1]
    assert found.tolist() == pytest.approx(probabilities(model, spiked), abs=1e-5)
    long = pd.DataFrame(curve(101, count=100)).to_numpy()
    assert np.isnan(session.run(["probabilities"], {"signal": long[None]})[0]).all()
