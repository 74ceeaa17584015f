"""`trainrig.train` and its `Run`, against the commands on the same data in files."""

import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import trainrig
from support import infer, read_json, run, train, weights
from trainrig import ConfigError, DataError, RunError

QUICK = {"report": False, "verbose": False, "trainer": {"epochs": 2}}
TYPED = ("report=false", "trainer.epochs=2")
MARKUP = "<img src=x onerror=alert(1)>$\\frac$"


def parts(count=60):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "length": random.normal(size=count),
            "line": pd.Categorical(random.choice(["north", "south"], count)),
            "cured": pd.Timestamp("2024-01-01") + pd.to_timedelta(random.random(count), "D"),
            "coated": random.random(count) > 0.5,
            "passes": pd.array([1, None, 3] * (count // 3), "Int64"),
            "checked": pd.array([True, None, False] * (count // 3), "boolean"),
            "operator": [f"secret-{n}" for n in range(count)],
        },
        pd.Index([f"p{n}" for n in range(count)], name="id"),
    )
    return frame.assign(grade=np.where(frame["length"] > 0, MARKUP, "007"))


def curves(count=16):
    values = np.random.default_rng(0).normal(size=(count, 12, 2))
    return values + 4 * (np.arange(count) % 2)[:, None, None], np.array(["a", "b"] * (count // 2))


def long_table(values, labels, names=("channel_0", "channel_1")):
    frames = [
        pd.DataFrame(curve, columns=names).assign(id=id, target=label)
        for id, (curve, label) in enumerate(zip(values, labels, strict=True))
    ]
    return pd.concat(frames)


@pytest.fixture(scope="module")
def graded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graded") / "run"
    excluded = "data_loader.args.exclude=[operator]"
    return trainrig.train(excluded, data=parts(), target="grade", run_dir=folder, **QUICK)


@pytest.fixture(scope="module")
def on_curves(tmp_path_factory):
    folder = tmp_path_factory.mktemp("curves") / "run"
    small = {"args": {"kernels": 64}}
    return trainrig.train(data=curves(), model=small, run_dir=folder, report=False, verbose=False)


def test_a_frame_trains_the_weights_of_the_command_on_its_file(graded):
    parts().to_parquet("parts.parquet")
    keys = ("data=parts.parquet", "target=grade", "data_loader.args.exclude=[operator]", *TYPED)
    stored = train(*keys)
    assert weights(graded.path) == weights(stored)
    assert graded.metrics == read_json(stored / "run.json")["scores"]["val"]["metrics"]
    assert trainrig.Run(stored).metrics == graded.metrics


def test_arrays_train_the_weights_of_the_command_on_a_csv_file():
    X = np.random.default_rng(0).normal(size=(40, 3))
    y = X.sum(axis=1)
    pd.DataFrame(X, columns=["x0", "x1", "x2"]).assign(target=y).to_csv("t.csv", index=False)
    expected = weights(train("data=t.csv", "target=target", *TYPED))
    for given in (
        {"data": (X, y)},
        {"data": X.tolist(), "target": y.tolist()},
        {"data": Path("t.csv"), "target": "target"},
    ):
        assert weights(trainrig.train(**given, **QUICK).path) == expected


def test_curves_train_the_same_weights_as_arrays_and_as_a_long_table(on_curves):
    table = long_table(*curves())
    table.to_csv("curves.csv", index=False)
    stored = train("data=curves.csv", "target=target", "model.args.kernels=64", "report=false")
    framed = trainrig.train("model.args.kernels=64", data=table, target="target", report=False)
    assert weights(on_curves.path) == weights(stored) == weights(framed.path)


def test_predictions_are_those_of_the_command_and_keep_the_frames_index(graded):
    new = parts().sample(9, random_state=0)
    new.to_parquet("new.parquet")
    file = infer(graded.path, "data=new.parquet") / "predictions.csv"
    expected = pd.read_csv(file, dtype={"prediction": str, "target": str})
    for data in (new, "new.parquet", pa.Table.from_pandas(new)):
        found = graded.predict(data).reset_index(drop=True)
        pd.testing.assert_frame_equal(found, expected, check_dtype=False)

    unnamed = new.drop(columns="grade").set_axis([8, 3, 3, 5, 0, 1, 7, 2, 40])
    found = graded.predict(unnamed)
    assert found.index.equals(unnamed.index)
    assert found["prediction"].tolist() == expected["prediction"].tolist()
    one = graded.predict(new.iloc[0])
    assert one["prediction"].tolist() == expected["prediction"].tolist()[:1]
    with pytest.raises(DataError, match=r"^The data has no column 'length'"):
        graded.predict(new.drop(columns="length"))
    assert graded.predict()["id"].tolist() == read_json(graded.path / "splits.json")["val"]


def test_curves_are_predicted_in_any_form_and_in_their_order(on_curves):
    values, labels = curves(12)
    frames = [pd.DataFrame(curve[:, ::-1], columns=["channel_1", "channel_0"]) for curve in values]
    frames = [frame.assign(id=-place) for place, frame in enumerate(frames)]
    ragged = [curve[: 10 + id % 3] for id, curve in enumerate(values)]
    for data in (values, frames, ragged, long_table(values, labels), (values, labels)):
        assert on_curves.predict(data)["prediction"].tolist() == labels.tolist()
    assert on_curves.predict(values[1])["prediction"].tolist() == ["b"]
    with pytest.raises(DataError, match=r"12 values .* takes 2: channel_0, channel_1"):
        on_curves.predict(values.transpose(0, 2, 1))


def test_a_run_on_data_in_memory_repeats_wherever_it_is_moved():
    options = {"data": parts(), "target": "length", "inputs": ["line", "passes"], "model": "mlp"}
    filled = "data_loader.args.fill_missing=true"
    longer = trainrig.train(filled, **options, **QUICK | {"trainer": {"epochs": 3}})
    moved = shutil.move(trainrig.train(filled, **options, **QUICK).path, "moved")
    kept = pd.read_parquet(Path(moved, "data_copy", "data.parquet")).dropna(axis=1, how="all")
    assert list(kept) == ["length", "line", "cured", "passes"]
    run("verify", moved).ok()
    assert len(pd.read_csv(infer(moved) / "predictions.csv")) == 6
    resumed = trainrig.train("trainer.epochs=3", resume=moved, verbose=False)
    assert weights(resumed.path) == weights(longer.path)


def test_a_run_keeps_only_the_columns_that_it_reads(graded):
    copy = pd.read_parquet(graded.path / "data_copy" / "data.parquet")
    assert copy.pop("operator").isna().all()
    pd.testing.assert_frame_equal(copy, parts().drop(columns="operator"))
    assert (graded.path / "data_copy").stat().st_mode & 0o077 == 0
    assert not [f for f in graded.path.rglob("*") if f.is_file() and b"secret" in f.read_bytes()]
    assert read_json(graded.path / "run.json")["command"][0] == "trainrig.train"
    run("verify", graded.path).ok()


def test_columns_may_have_any_name_and_types_that_parquet_lacks():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(30, 2)))
    frame[("force", "max")] = pd.cut(frame[0], 2)
    frame["${seed}"] = pd.period_range("2024-01", periods=3, freq="M").repeat(10)
    frame["rare"] = pd.arrays.SparseArray(np.arange(30.0) % 2)
    before = frame.copy()
    trained = trainrig.train(data=frame, target=1, **QUICK)
    assert trainrig.load_model(trained).recipe.inputs == ["0", "force_max", "${seed}", "rare"]
    np.testing.assert_allclose(trained.predict(frame)["target"], frame[1], rtol=1e-6)
    pd.testing.assert_frame_equal(frame, before)


def test_a_mask_tells_normal_records_from_known_faults():
    X = np.random.default_rng(0).normal(size=(80, 2))
    X[70:] += 20
    trained = trainrig.train(data=X, normal=np.arange(80) < 70, report=False, verbose=False)
    assert trained.metrics["roc_auc"] == 1
    assert trainrig.load_model(trained).recipe.inputs == ["x0", "x1"]


@pytest.mark.parametrize(
    ("given", "error", "words"),
    [
        ({"data": parts(), "target": "grades"}, ValueError, "Did you mean 'grade'"),
        ({"data": parts(), "target": "grade", "sed": 1}, ConfigError, "Did you mean 'seed'"),
        ({"data": parts(), "target": np.ones(5)}, ConfigError, "5 values for 60 rows"),
        ({"data": parts(), "target": parts()["length"] + 1}, ConfigError, "another column"),
        ({"data": parts(), "target": "grade", "model": object()}, ConfigError, "^model: got"),
        ({"data": parts()[["line", "line"]]}, DataError, "several columns called 'line'"),
        ({"data": parts().assign(x=[1.5, "?"] * 30)}, DataError, "mixed .* column x"),
        ({"data": parts()[:0]}, DataError, "empty"),
        ({"data": parts(), "normal": np.arange(60)}, ConfigError, "True or False"),
        ({"data": np.ones(5)}, DataError, r"shape \(5,\)"),
        ({"data": [np.ones((5, 2)), np.ones((5, 3))]}, DataError, "channels: 2 and 3"),
        ({"data": [np.ones(5), np.ones(0)]}, DataError, "curve 1 has no samples"),
        ({"data": "parts.csv", "target": np.ones(5)}, ConfigError, "name a column"),
    ],
)
def test_a_mistake_raises_and_leaves_nothing_behind(given, error, words):
    with pytest.raises(error, match=words):
        trainrig.train(**given, **QUICK)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("arguments", [[parts()], ["parts.csv"], [None, np.eye(3)]])
def test_data_in_place_of_the_config_is_refused(arguments):
    with pytest.raises(ConfigError, match="by its keyword"):
        trainrig.train(*arguments)


def test_a_used_folder_is_refused_and_keeps_its_data(graded):
    before = (graded.path / "data_copy" / "data.parquet").read_bytes()
    with pytest.raises(RunError, match="never overwritten"):
        trainrig.train(data=np.eye(9), run_dir=graded)
    with pytest.raises(ConfigError, match="its own copy"):
        trainrig.train(data=np.eye(9), resume=graded)
    assert (graded.path / "data_copy" / "data.parquet").read_bytes() == before


def test_the_summary_shows_the_scores_and_keeps_labels_as_text():
    frame = parts()[["length", "coated"]].rename(columns={"length": MARKUP})
    trained = trainrig.train(data=frame, target=MARKUP, name=MARKUP[:11], **QUICK)
    tags, texts = [], []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(trained._repr_html_())
    assert "table" in tags and "img" not in tags
    assert "<img src=x onerror=alert(1)>" in "".join(texts)
    for shown in (repr(trained), " ".join(texts)):
        assert f"{trained.metrics['mae']:.4g}" in shown


def test_a_plot_is_a_figure_of_the_held_out_records(graded):
    figure = graded.plot()
    assert {label.get_text() for label in figure.axes[0].get_yticklabels()} == {MARKUP[:30], "007"}
    assert figure._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(ConfigError, match="Did you mean 'ROC curve'"):
        graded.plot(title="roc curves")


def test_a_categorical_target_of_numbers_is_classes():
    frame = pd.DataFrame({"x": np.arange(30.0), "y": pd.Categorical([10, 20, 30] * 10)})
    predicted = trainrig.train(data=frame, target="y", **QUICK).predict(frame)
    assert predicted["target"].tolist() == frame["y"].tolist()
    assert "probability_20" in predicted


def test_arrays_may_be_recordings_that_are_cut_into_windows():
    recordings = list(np.random.default_rng(0).normal(size=(5, 60, 2)))
    options = {"window": 8, "stride": 4, "model": "mlp"}
    trained = trainrig.train(
        data=recordings, target=[r[:, 0] for r in recordings], **options, **QUICK
    )
    found = trained.predict((recordings[:1], [recordings[0][:, 0]]))
    assert found["end"].tolist() == list(range(7, 60, 4))
    np.testing.assert_allclose(found["target"], recordings[0][7::4, 0], rtol=1e-6)
    whole = trainrig.train(data=np.concatenate(recordings), target=1, **options, **QUICK)
    assert whole.predict(recordings[0][:, :1])["end"].tolist() == found["end"].tolist()
