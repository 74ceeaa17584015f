"""The commands, on shards."""

import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import trainrig
from shards.readings import Reading, members_of, readings, write_tar
from support import Command, history, infer, read_json, read_rows, run, train, weights
from trainrig.datasets.shards import Dataset, write_samples


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("shards")


@pytest.fixture(scope="module")
def arguments(home):
    """Three unequal shards, named by a brace pattern."""
    url = write_samples(readings(61), home / "data/x.tar", maxcount=25).url
    return [
        *(
            "data_loader=shards",
            "model=fcn_small",
            f"data_loader.args.data_dir={url}",
            "trainer.epochs=12",
        ),
        *("data_loader.args.batch_size=7", "data_loader.args.validation_split=17", "model=mlp"),
        *("trainer.threads=1", "trainer.checkpoint_every_steps=1", "report=false"),
    ]


@pytest.fixture(scope="module")
def trained(home, arguments):
    return train(*arguments, to=home / "run")


def test_a_model_alone_scores_new_shards_as_predict_and_scikit_learn_do(trained):
    shutil.copytree(trained / "model", "alone")
    new = write_samples(readings(20, start=100), "new/x.tar", maxcount=8)
    infer("alone", "data=new/*.tar", "data_loader.args.batch_size=3", "report=true")
    rows, scores = read_rows("out/predictions.csv"), read_json("out/metrics.json")["metrics"]
    chances = [float(row["probability_True"]) for row in rows]
    assert [new.get(row["id"]).temperature for row in rows] == list(range(100, 120))
    assert scores["roc_auc"] == roc_auc_score([sample.anomaly for sample in new], chances)
    assert scores["balanced_accuracy"] == 1
    assert "ROC curve" in Path("out/report.html").read_text()
    model = trainrig.load_model("alone")
    for records in (new, Dataset(new.url), [{"waveform": sample.waveform} for sample in new]):
        assert model.predict(records)["probability_True"] == pytest.approx(chances, abs=1e-5)


@pytest.mark.parametrize("labelled", [0, 5])
def test_samples_without_a_label_are_predicted_for_and_not_scored(trained, labelled):
    samples = readings(8, start=100)
    for sample in samples[labelled:]:
        sample.anomaly = None
    write_samples(samples, "new.tar")
    infer(trained, "data=new.tar", f"report={bool(labelled)}")
    assert [row["prediction"] for row in read_rows("out/predictions.csv")] == [
        str(n % 4 == 0) for n in range(8)
    ]
    scores = read_json("out/metrics.json")["metrics"]
    assert (scores.get("accuracy"), scores.get("roc_auc")) == ((1, 1) if labelled else (None, None))


def test_a_stopped_run_resumes_to_the_same_weights_and_log(arguments, trained):
    command = Command("train", *arguments, "run_dir=run")
    command.wait_for(lambda: list(Path("run").glob("checkpoints/*.pt")))
    os.kill(command.process.pid, signal.SIGTERM)
    assert command.finish().status == 143
    run("train", "resume=run", "data_loader.args.num_workers=2").ok()
    assert (weights("run"), history("run")) == (weights(trained), history(trained))


@pytest.mark.slow
@pytest.mark.parametrize("shards", ["x-00000{0,1,2}.tar", "x-000000.tar"])
def test_two_ranks_match_one_even_with_fewer_shards_than_ranks(home, arguments, shards):
    arguments = [*arguments, f"data_loader.args.data_dir={home}/data/{shards}", "trainer.epochs=3"]
    one, two = (history(train(*arguments, f"trainer.devices={n}", to=str(n))) for n in (1, 2))
    assert [line["val/roc_auc"] for line in two] == [line["val/roc_auc"] for line in one]
    assert two == [pytest.approx(line, rel=1e-3) for line in one]


def test_an_array_is_predicted_from_a_vector_and_scalars():
    random = np.random.RandomState(0)
    features = random.randn(80, 2) * [1, 1000]
    rows = [
        {"x": x, "side": "ab"[n % 2], "y": np.array([x[0] + n % 2, x[1] / 1000], ">f4")}
        for n, x in enumerate(features)
    ]
    write_samples(rows, "data/x.tar")
    names = ["inputs=[x,side]", "target=y", "vectors=[x,y]", "batch_size=8"]
    settings = [f"data_loader.args.{name}" for name in names]
    trained = train("data_loader=shards", "task=regression", "model=mlp", "report=false", *settings)
    predicted = trainrig.load_model(trained).predict({"x": [0.5, -500], "side": "b"})
    assert predicted["prediction"][0] == pytest.approx([1.5, -0.5], abs=0.15)


def test_a_cut_shard_is_one_message_and_a_deep_check_finds_damage_in_an_unused_field():
    write_samples([vars(sample) | {"spare": np.zeros(3)} for sample in readings(9)], "data/x.tar")
    members = members_of("data/x.tar")
    name = list(members)[4]
    write_tar(Path("data/x.tar"), members | {name: members[name].replace(b"<f8", b"<f4")})
    run("check", "data_loader=shards", "deep=true").refused(name[:36], "'spare' declares 12 bytes")
    os.truncate("data/x.tar", 4096)
    run("train", "data_loader=shards").refused("x.tar is damaged", "cut short")


def test_the_demo_is_repeatable_and_marked_as_synthetic():
    for folder in "ab":
        run("demo", "shards", folder, "--records", 120).ok()
    assert members_of("a/readings-000000.tar") == members_of("b/readings-000000.tar")
    table = Dataset("a").to_pandas()
    assert table.groupby("split")["anomaly"].mean().tolist() == [0.05] * 3
    assert len(Dataset("a").as_type(Reading).head(1)[0].waveform) == 512
    assert (
        "synthetic"
        in run("check", "data_loader=shards", "data_loader.args.data_dir=a/*.tar").ok().err
    )


@pytest.mark.slow
def test_the_preset_learns_the_demo_s_rare_anomaly():
    scores = read_json(train("data_loader=shards") / "run.json")["scores"]["test"]
    assert scores["baselines"]["most_frequent_class"] == {
        "accuracy": 0.95,
        "balanced_accuracy": 0.5,
        "roc_auc": 0.5,
    }
    assert scores["metrics"]["balanced_accuracy"] > 0.9
    assert scores["metrics"]["roc_auc"] > 0.98
