import json
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest

import trainrig
from support import (
    infer,
    read_json,
    read_rows,
    run,
    series_config,
    train,
    write_rows,
    write_series,
    write_signal,
)
from trainrig.datasets.series.demo import write_demo

INPUTS = ["signal", "colour", "subject"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run and its data, which no test may change."""
    home = tmp_path_factory.mktemp("trained")
    config = series_config(write_series(home / "series"), home / "c.json", inputs=INPUTS)
    return train(*config, "trainer.epochs=10", "model.args.batch_norm=true", to=home / "run")


@pytest.fixture(scope="module")
def expected(trained):
    """The prediction for each record of the training data."""
    return predictions(infer(trained, "split=all", to=trained.parent / "all"))


def predictions(out):
    return {int(row["id"]): float(row["prediction"]) for row in read_rows(out / "predictions.csv")}


def signal(folder, id):
    with h5py.File(folder / f"{id}.h5") as file:
        return file["signal/data"][()]


def edit_table(folder, change):
    write_rows(folder / "table.csv", [change(row) for row in read_rows(folder / "table.csv")])


def without(*columns):
    return lambda row: {key: value for key, value in row.items() if key not in columns}


def attempt(trained, *arguments):
    return run("infer", f"run={trained}", "report=false", "out=out", *arguments)


def test_the_default_is_the_runs_test_records_and_with_data_it_is_all(trained, series):
    assert list(predictions(infer(trained))) == [18, 19, 38, 39]
    assert list(predictions(infer(trained, f"data={series}", to="new"))) == list(range(40))
    assert list(read_rows("out/predictions.csv")[0]) == ["id", "prediction", "target"]


def test_a_model_works_alone_after_its_run_and_data_are_gone(series, cache):
    trained = train(*series_config(series))
    before = predictions(infer(trained, "split=all", to="before"))
    shutil.copytree(trained / "model", "elsewhere")
    shutil.copytree(series, "copy")
    for folder in (trained, series, cache):
        shutil.rmtree(folder)
    assert predictions(infer("elsewhere", "data=copy")) == before
    run("infer", "run=elsewhere").refused("no longer at", "data=")


def test_a_record_gets_the_same_prediction_alone_and_among_shifted_data(trained, expected, series):
    for id in set(range(40)) - {7}:
        write_signal(series / f"{id}.h5", signal(series, id) + 100)
    among = predictions(infer(trained, f"data={series}"))
    alone = predictions(
        infer(trained, f"data={series}", "data_loader.args.where={index:7}", to="7")
    )
    assert alone == pytest.approx({7: expected[7]}, abs=2.5e-5)
    assert among[7] == pytest.approx(expected[7], abs=2.5e-5)


def test_predict_takes_raw_records_and_agrees_with_the_command(trained, expected, series):
    predictor = trainrig.load_model(trained)
    by_name = pd.DataFrame({"b": signal(series, 5)[:, 1], "a": signal(series, 5)[:, 0]})
    records = [
        {"signal": signal(series, 4), "colour": "green", "subject": 1},
        {"signal": by_name, "colour": "Blue", "subject": 1},
    ]
    found = predictor.predict(records)["prediction"]
    assert found == pytest.approx([expected[4], expected[5]], abs=2.5e-5)
    with pytest.raises(trainrig.DataError, match="lacks subject"):
        predictor.predict([without("subject")(records[0])])


def test_channels_and_columns_are_matched_by_name(trained, expected, series):
    for id in range(40):
        write_signal(series / f"{id}.h5", signal(series, id)[:, ::-1], ("b", "a"), ("mm", "kN"))
    edit_table(series, lambda row: dict(reversed(row.items())))
    assert predictions(infer(trained, f"data={series}")) == expected


def test_a_missing_column_or_channel_is_named(trained, series):
    for id in range(40):
        write_signal(series / f"{id}.h5", signal(series, id), ("a", "c"))
    attempt(trained, f"data={series}").refused("no channel b")
    edit_table(series, without("colour"))
    attempt(trained, f"data={series}").refused("'colour'")
    assert not Path("out").exists()


def test_an_unseen_category_is_refused_and_a_new_number_is_scored(trained, series):
    edit_table(series, lambda row: row | {"subject": "4.5"})
    assert len(predictions(infer(trained, f"data={series}", to="number"))) == 40
    edit_table(series, lambda row: row | {"colour": "pink"} if row["index"] == "9" else row)
    attempt(trained, f"data={series}").refused("Record 9", "colour", "pink")


def test_data_without_targets_gets_predictions_and_no_metrics(trained, expected, series):
    edit_table(series, without("height", "split", "label"))
    out = infer(trained, f"data={series}", "report=true")
    assert predictions(out) == expected
    assert read_json(out / "metrics.json")["metrics"] == {}
    assert "no targets" in (out / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("labelled", [0, 10])
def test_rows_whose_target_is_empty_are_predicted_but_not_scored(
    trained, expected, series, labelled
):
    heights = [float(row["height"]) for row in read_rows(series / "table.csv")]
    edit_table(series, lambda row: row if int(row["index"]) < labelled else row | {"height": ""})
    out = infer(trained, f"data={series}", "report=true")
    errors = [abs(expected[id] - heights[id]) for id in range(labelled)]
    assert predictions(out) == expected
    mae = read_json(out / "metrics.json")["metrics"].get("mae")
    assert mae == (pytest.approx(np.mean(errors)) if labelled else None)


def test_a_row_without_a_file_and_a_file_without_a_row_are_each_named(trained, series):
    (series / "23.h5").rename(series / "77.h5")
    warnings = attempt(trained, f"data={series}").ok().err
    assert "without a file: 23" in warnings
    assert "77.h5" in warnings
    assert read_json("out/metrics.json")["records"] == 39


def test_overlap_with_training_is_judged_by_content(trained, series, tmp_path):
    other = write_series(tmp_path / "other", seed=1)
    assert "training" not in attempt(trained, f"data={other}").ok().err
    shutil.copy(series / "0.h5", other / "39.h5")
    result = run("infer", f"run={trained}", f"data={other}", "out=again").ok()
    for text in (result.err, Path("again/report.html").read_text(encoding="utf-8")):
        assert "1 of 40 records were used in training (39)" in text


def test_a_held_out_twin_of_a_training_record_is_not_said_to_be_trained_on(series):
    shutil.copy(series / "0.h5", series / "18.h5")
    warnings = attempt(train(*series_config(series)), "split=all").ok().err
    assert "same values as a training record: 1 of 40 records (18)" in warnings
    assert "32 of 40 records were used in training" in warnings


@pytest.mark.parametrize("factor", [1000, 0.001])
def test_values_in_another_unit_are_named_by_field_and_channel(trained, series, factor):
    write_signal(series / "6.h5", signal(series, 6) * np.float32([factor, 1]))
    result = run("infer", f"run={trained}", f"data={series}", "out=out").ok()
    (warning,) = [line for line in result.err.splitlines() if "outside" in line]
    assert "'signal', channel 'a'" in warning
    assert "1 record (6)" in warning
    assert "far outside the training range" in Path("out/report.html").read_text(encoding="utf-8")


def test_records_keep_their_split_when_files_vanish_or_appear(series):
    edit_table(series, without("split"))
    (series / "0.h5").rename("0.h5")
    trained = train(*series_config(series, validation_split=0.25))
    gone, *kept = read_json(trained / "splits.json")["val"]
    (series / f"{gone}.h5").unlink()
    Path("0.h5").rename(series / "0.h5")
    warnings = attempt(trained).ok().err
    assert list(predictions(Path("out"))) == kept
    assert f"Vanished since the run: 1 record ({gone})" in warnings
    assert "Appeared since the run: 1 record (0)" in warnings


def test_resampled_records_are_recognised_as_trainings_own(series):
    for id in range(40):
        write_signal(series / f"{id}.h5", signal(series, id)[: 8 + id % 9])
    warnings = attempt(train(*series_config(series)), "split=all").ok().err
    assert "32 of 40 records were used in training" in warnings
    assert "Changed" not in warnings


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("split=validation", ["split", "'val'"]),
        ("data=nowhere", ["data", "nowhere"]),
        ("data_loader.args.length=5", ["length", "training settled"]),
        ("data_loader.args.batch_szie=5", ["'batch_size'"]),
        ("run=nothing", ["nothing", "model.json"]),
    ],
)
def test_a_mistaken_argument_is_named(trained, argument, words):
    attempt(trained, argument).refused(*words)


def test_earlier_results_are_never_overwritten(trained):
    infer(trained)
    attempt(trained, "split=val").refused("never overwritten")


@pytest.mark.parametrize("fault", ["no weights", "cut weights", "no scaling", "newer"])
def test_a_model_that_is_not_whole_is_refused(trained, fault):
    model = Path(shutil.copytree(trained / "model", "model"))
    description, weights = read_json(model / "model.json"), model / "weights.safetensors"
    if fault == "no weights":
        weights.unlink()
    elif fault == "cut weights":
        weights.write_bytes(weights.read_bytes()[:-9])
    elif fault == "no scaling":
        del description["scaling"]["signal"]
    else:
        description["format_version"] = 99
    (model / "model.json").write_text(json.dumps(description))
    word = {"no scaling": "signal", "newer": "Upgrade"}.get(fault, "weights")
    attempt(model).refused(word)


def test_labels_stay_text_in_the_csv_and_in_the_report(series):
    labels = {"low": "=1+1", "high": "<script>$x$</script>"}
    edit_table(series, lambda row: row | {"label": labels[row["label"]]})
    config = series_config(series, target="label")
    trained = train(*config, "task=classification", "report=true", "name=<script>")
    rows = read_rows(infer(trained) / "predictions.csv")
    assert [row["target"] for row in rows[:2]] == ["'=1+1", labels["high"]]
    assert sum(float(v) for k, v in rows[0].items() if "probability" in k) == pytest.approx(1)
    page = (trained / "report.html").read_text(encoding="utf-8")
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert "http" not in page.replace("http-equiv", "").split("base64")[0]


def test_negative_numbers_stay_numbers_in_the_csv(series):
    edit_table(series, lambda row: row | {"height": f"-{row['height']}"})
    assert max(predictions(infer(train(*series_config(series)))).values()) < 0


def test_a_run_that_names_the_users_module_needs_trust(series):
    Path("mine.py").write_text(
        "import pathlib, torch\n"
        "pathlib.Path('imported').touch()\n"
        "class Net(torch.nn.Linear):\n"
        "    def __init__(self, in_features, out_features):\n"
        "        super().__init__(in_features, out_features)\n"
    )
    config = series_config(series, inputs=["colour"])
    result = run("train", *config, "model.module=mine", "model.type=Net", "run_dir=run").ok()
    assert result.out.rstrip().endswith("trust=true")
    Path("imported").unlink()
    with Path("run/config.yaml").open("a") as file:
        file.write("trust: true\n")
    for command in (
        ["infer", "run=run"],
        ["train", "resume=run"],
        ["train", "init_from=run"],
        ["verify", "run"],
    ):
        run(*command).refused("mine", "trust=true")
    assert not Path("imported").exists()
    infer("run", "trust=true")


def test_a_plain_training_imports_none_of_the_heavy_libraries():
    write_demo(Path("press"), 24)
    heavy = {"lightning_fabric", "torch._dynamo", "sympy", "matplotlib", "scipy", "sklearn"}
    program = (
        "import sys; from trainrig.cli import main\n"
        "assert main(['train', 'data=press', 'normal={result:OK}', 'report=false']) == 0\n"
        "assert main(['train', 'data=press', 'target=result', 'report=false']) == 0\n"
        "from trainrig import train\n"
        "train(data='press', target='result', model='mlp', trainer={'epochs': 1}, report=False)\n"
        f"assert not (found := {heavy} & sys.modules.keys()), found"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.slow
def test_inference_imports_neither_fabric_nor_the_manifest_reader(trained):
    program = (
        "import sys; from trainrig.cli import main\n"
        f"assert main(['infer', 'run={trained}', 'report=false', 'out=out']) == 0\n"
        "assert not {'lightning_fabric', 'mlcroissant', 'matplotlib'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
