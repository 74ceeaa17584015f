"""A model on windows gives one answer for a recording: from its file, whole, or in any pieces."""

import base64
import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest

from serving.client import serving
from support import infer, read_json, run, train, weights
from trainrig import load_model
from trainrig.errors import DataError

ARGS = "data_loader.args"
CUTS = [1, 2, 9, 30, 31, 64, 119, 120, 121, 123, 200, 201, 260]
"""They fall inside the baseline, on both sides of a gap, and right before a missing value."""


def recording(seed, count=300):
    """Synthetic: two channels at a level of their own, one of which rises with `wear`."""
    random, steps = np.random.RandomState(seed), np.full(count, 1000)
    steps[120] = 600_000
    wear = np.arange(count) / count
    values = random.randn(count, 2) / 4 + random.randn(2) + np.outer(wear, [3, 0])
    values[200:203, 1] = np.nan
    time = np.datetime64("2024-03-01T08:00:00.250") + steps.cumsum()
    return pd.DataFrame(
        {"time": time, "flow (l/s)": values[:, 0], "load": values[:, 1], "wear": wear}
    )


def train_on(home, *arguments, **args):
    (home / "data").mkdir()
    for seed in range(6):
        recording(seed).to_csv(home / "data" / f"{seed}.csv", index=False)
    recording(9).drop(columns="wear").to_csv(home / "new.csv", index=False)
    args = {"data_dir": home / "data", "window": 8, "stride": 3, "fill_missing": True} | args
    options = [f"{ARGS}.{key}={value}" for key, value in args.items()]
    return train("data_loader=series", *options, "report=false", *arguments, to=home / "run")


NETWORK = ("task=regression", "model=mlp", "trainer.epochs=2")


@pytest.fixture(scope="module")
def regressor(tmp_path_factory):
    return train_on(tmp_path_factory.mktemp("regressor"), *NETWORK, target="wear")


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    home = tmp_path_factory.mktemp("detector")
    return train_on(home, "task=anomaly", "task.args.normal={wear:{max:0.7}}", baseline=60)


@pytest.fixture(params=["regressor", "detector"])
def trained(request):
    return request.getfixturevalue(request.param)


def assert_same(found, expected):
    found, expected = pd.DataFrame(found), pd.DataFrame(expected)
    assert len(expected) > 20
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, rtol=1e-4, atol=1e-5)


def joined(parts):
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def pieces_of(frame):
    return [frame[start:stop] for start, stop in zip([0, *CUTS], [*CUTS, None], strict=True)]


def test_a_file_without_labels_has_a_row_for_each_window_as_predict_does(trained):
    out = infer(trained, f"data={trained.parent / 'new.csv'}", "report=false")
    table = pd.read_csv(out / "predictions.csv", parse_dates=["start_time", "end_time"])
    frame, first = recording(9), 59 if "detector" in str(trained) else 7
    assert table["end"].tolist() == [*range(first, 120, 3), *range(127, 300, 3)]
    assert table["end_time"].tolist() == frame["time"][table["end"]].tolist()
    assert set(table["recording"]) == {"new"}
    whole = load_model(trained).predict(frame.assign(id="new"))
    assert_same(table[list(whole)], whole)


def test_uneven_pieces_give_the_answers_of_the_whole_and_streams_do_not_mix(trained):
    model = load_model(trained)
    streams, frames = [model.stream(), model.stream()], [recording(9), recording(10)]
    in_turn = zip(*map(pieces_of, frames), strict=True)
    answers = [
        [s.predict(piece) for s, piece in zip(streams, pair, strict=True)] for pair in in_turn
    ]
    for own, frame in zip(zip(*answers, strict=True), frames, strict=True):
        assert_same(joined(own), model.predict(frame))


def as_json(frame):
    frame = frame.assign(time=frame["time"].astype(str)).drop(columns="wear")
    return frame.astype(object).where(frame.notna(), None).to_dict("list")


def test_the_server_answers_pieces_as_the_whole_for_two_clients_with_one_id(detector):
    frames, states, rows = [recording(9), recording(10)], [None, None], [[], []]
    with serving(detector) as server:
        for pair in zip(*map(pieces_of, frames), strict=True):
            for client, piece in enumerate(pair):
                record = {"id": "pump", "signal": as_json(piece), "state": states[client]}
                answer = server.predict([record])
                (states[client],) = answer["states"]
                rows[client] += answer["predictions"]
        wholes = [server.predict([{"id": "pump", **as_json(frame)}]) for frame in frames]

        signal = as_json(frames[0])
        for bad in [
            {"signal": as_json(frames[0][:30])},
            {"signal": signal, "state": states[0][8:]},
            {"signal": signal, "state": {"a": 1}},
            {"signal": signal | {"time": ["soon"] * 300}},
            {"signal": signal | {"time": [1e300] * 300}},
            {"signal": signal | {"load": {"a": [1]}}},
            {"signal": [[1, 2], [3]]},
            {"signal": [{"load": 1}, 7]},
            {"signal": None},
            {},
        ]:
            status, text = server.ask("/predict", json.dumps({"records": [bad]}))
            assert status == 422, (list(bad), text)
    for own, whole, frame in zip(rows, wholes, frames, strict=True):
        assert_same(own, whole["predictions"])
        expected = load_model(detector).predict(frame)["anomaly_score"]
        assert [row["anomaly_score"] for row in own] == pytest.approx(expected, rel=1e-4)


def test_later_samples_change_nothing_about_a_window(trained):
    model, frame = load_model(trained), recording(9)
    changed = frame.copy()
    changed.loc[202:, ["flow (l/s)", "load"]] = 1.5
    before, after = (pd.DataFrame(model.predict(f)).query("end < 202") for f in (frame, changed))
    assert_same(after, before)


def test_a_state_does_not_grow_and_goes_on_in_another_model_object(detector):
    frame, stream = recording(9, 3000), load_model(detector).stream()
    stream.predict(frame[:100])
    size = len(stream.state)
    stream.predict(frame[100:2900])
    assert len(stream.state) == size
    resumed = load_model(detector).stream(state=stream.state)
    assert_same(resumed.predict(frame[2900:]), stream.predict(frame[2900:]))


def test_a_state_that_is_damaged_or_of_another_model_is_refused(detector, regressor):
    stream, piece = load_model(detector).stream(), recording(9)[:70]
    stream.predict(piece)
    cut = base64.b64encode(base64.b64decode(stream.state)[:-4]).decode()
    for model, state in [
        (detector, cut),
        (detector, 7),
        (detector, "é"),
        (regressor, stream.state),
    ]:
        with pytest.raises(DataError, match="'state' is damaged, or is that of a model"):
            load_model(model).stream(state=state).predict(piece)


def test_an_array_without_times_is_one_unbroken_stretch(regressor):
    model, frame = load_model(regressor), recording(9)[:120]
    timed = model.predict(frame)
    untimed = {name: values for name, values in timed.items() if not name.endswith("_time")}
    assert_same(model.predict(frame[["flow (l/s)", "load"]].to_numpy()), untimed)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda frame: frame[:5], "has 5 samples, fewer than the window of 8"),
        (lambda frame: frame[:0], "has 0 samples"),
        (lambda frame: frame.drop(columns="load"), "no channel 'load'"),
        (lambda frame: frame.rename(columns={"flow (l/s)": "flow (l/h)"}), "'flow' in l/h"),
        (lambda frame: frame[::-1], "A step back"),
        (lambda frame: frame[::4], "a sample every 4 s, and the others every 1 s"),
        (lambda frame: frame.assign(load="high"), "'load' does not hold numbers"),
        (lambda frame: {"flow": [1] * 9, "load": [1] * 8}, "not lists of one length"),
    ],
)
def test_a_stretch_that_cannot_be_judged_gets_its_cause(regressor, change, message):
    with pytest.raises(DataError, match=f"Record 0: .*{message}"):
        load_model(regressor).predict(change(recording(9)))


def test_one_labelled_file_without_a_window_is_offered_one_and_not_cut_by_its_label():
    frame = recording(0).fillna(0).assign(anomaly=np.arange(300) // 200, mode=np.arange(300) // 110)
    frame.to_csv("pump.csv", index=False)
    refused = run("train", "data=pump.csv", "data_loader=series", "task=anomaly")
    assert refused.status == 2
    assert "window=auto" in refused.err


def test_a_column_that_normal_names_is_no_channel(detector):
    assert load_model(detector).recipe.raw["signal"].channels == ("flow", "load")


def test_an_exported_graph_takes_one_window_and_a_baseline_is_refused(regressor, detector):
    assert run("export", regressor, "out=model.onnx").status == 0
    samples = recording(9)[["flow (l/s)", "load"]].to_numpy("float32")[:8]
    found = onnxruntime.InferenceSession("model.onnx").run(
        ["prediction"], {"signal": samples[None]}
    )
    assert np.allclose(found[0], load_model(regressor).predict(samples)["prediction"], atol=1e-5)
    refused = run("export", detector, "include_records=true")
    assert refused.status == 2
    assert "baseline cannot be exported" in refused.err


@pytest.mark.slow
def test_a_run_on_windows_resumes_and_verifies_with_its_sizes_as_numbers(tmp_path):
    auto = {"window": "auto", "stride": "auto", "target": "wear"}
    for name in ("whole", "halves"):
        (tmp_path / name).mkdir()
    whole = train_on(tmp_path / "whole", *NETWORK, **auto)
    halves = train_on(tmp_path / "halves", *NETWORK, "trainer.epochs=1", **auto)
    assert run("train", f"resume={halves}", "trainer.epochs=2").status == 0
    assert weights(halves) == weights(whole)
    stored = read_json(whole / "run.json")["config"]["data_loader"]["args"]
    assert (stored["window"], stored["stride"]) == (15, 1)
    assert run("verify", whole).status == 0
