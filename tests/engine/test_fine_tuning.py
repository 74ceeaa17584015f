"""`init_from`, and runs that carry their user's code."""

import logging
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import trainrig
from support import infer, read_json, read_rows, run, series_config, train, weights, write_series

FROZEN = ("optimizer.args.lr=0", "trainer.epochs=1")
MODEL = """
from torch import nn
from parts.sizes import WIDTH

class Mine(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Flatten(), nn.Linear(in_features, WIDTH), nn.Tanh(), nn.Linear(WIDTH, out_features)
        )

    def forward(self, x):
        return self.layers(x)
"""
NOISY = """
import torch
from trainrig.models import MLP

class Noisy(MLP):
    def forward(self, *inputs):
        output = super().forward(*inputs)
        return output + torch.randn_like(output)
"""
CENTRING = """
from trainrig.datasets.croissant import CroissantDataLoader

class Centring(CroissantDataLoader):
    @staticmethod
    def collate(ids, gathered):
        centred = gathered["signal"] - gathered["signal"].mean(axis=0)
        return CroissantDataLoader.collate(ids, gathered | {"signal": centred})
"""


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    config = series_config(write_series(folder / "series"), folder / "series.json")
    return train(*config, "model.args.hidden=[8,8]", to=folder / "run", cwd=folder)


def tensors(trained):
    return safetensors.torch.load(weights(trained))


def predicted(folder):
    return [float(row["prediction"]) for row in read_rows(folder / "predictions.csv")]


def test_another_model_takes_effect_and_one_that_does_not_exist_is_refused(first):
    result = run("train", f"init_from={first}", "model.type=FCN", *FROZEN, "run_dir=fcn").ok()
    assert read_json("fcn/model/model.json")["model"]["type"] == "FCN"
    assert "No tensor of init_from fits" in result.err
    run("train", f"init_from={first}", "model.module=nowhere").refused("model.module", "nowhere")


def test_dropout_can_be_added_to_trained_weights_under_a_preset(first):
    config = ["-c", first.parent / "series.json", f"init_from={first}", "model.args.dropout=0.1"]
    second = train(*config, *FROZEN)
    assert read_json(second / "model/model.json")["model"]["args"]["dropout"] == 0.1
    assert torch.equal(
        *(tensors(r)[f"model.layers.{n}.weight"] for r, n in [(first, 4), (second, 6)])
    )
    assert read_json(second / "run.json")["scores"] == read_json(first / "run.json")["scores"]


@pytest.mark.slow
def test_a_new_head_goes_on_old_weights_and_has_no_score_from_before(first):
    new = ["task.type=Classification", "data_loader.args.target=label", "report=true"]
    result = run("train", f"init_from={first}", *new, *FROZEN, "run_dir=run").ok()
    assert "Kept 4 of 6 tensors" in result.out and "Fine-tuning took" not in result.out
    assert "New: layers.4.weight, layers.4.bias" in result.out
    before, after = tensors(first), tensors("run")
    for name in ("model.layers.0.weight", "model.layers.2.bias", "scaling.0.offset"):
        assert torch.equal(before[name], after[name])
    assert trainrig.load_model("run").scaling.categories("label") == ["high", "low"]
    assert "before fine-tuning" not in Path("run/report.html").read_text()
    run("train", "resume=run", "trainer.epochs=2").ok()
    run("verify", "run").ok()


def test_the_score_before_is_that_of_the_trained_model(first):
    result = run("train", f"init_from={first}", "run_dir=run", "report=true").ok()
    old = read_json(first / "run.json")["scores"]["test"]["metrics"]["mae"]
    assert read_json("run/run.json")["scores_before"]["test"]["mae"] == old
    assert f"Fine-tuning took the mean absolute error from {old:.4g} to" in result.out
    assert "before fine-tuning" in Path("run/report.html").read_text()


def test_a_tables_old_target_does_not_join_the_inputs(series):
    table = [
        "data_loader=table",
        "model=mlp",
        f"data_loader.args.data_dir={series / 'table.csv'}",
        "report=false",
    ]
    old = train(
        *table, "data_loader.args.target=height", "data_loader.args.exclude=[label]", *FROZEN
    )
    new = train(
        f"init_from={old}", "data_loader.args.target=label", "task=classification", to="new"
    )
    assert trainrig.load_model(new).recipe.inputs == ["colour", "subject"]


def test_new_classes_get_a_new_head(series):
    config = [*series_config(series, target="colour"), "task=classification"]
    two = train(*config, "data_loader.args.where={colour:[red,blue]}", to="two")
    three = train(*config, f"init_from={two}", to="three")
    assert trainrig.load_model(three).scaling.categories("colour") == ["blue", "green", "red"]


def test_a_run_carries_its_code_and_gives_the_same_answer_after_an_edit(series, monkeypatch):
    Path("project/parts").mkdir(parents=True)
    monkeypatch.chdir("project")
    Path("mine.py").write_text(MODEL)
    Path("parts/sizes.py").write_text("WIDTH = 5")
    Path("unused.py").write_text("")
    trained = train(
        *series_config(series),
        "model.module=mine",
        "model.type=Mine",
        "keep_modules=[parts]",
        to="../run",
    )
    saved = {str(p.relative_to(trained)) for p in trained.rglob("*.py")}
    assert saved == {"model/code/mine.py", "model/code/parts/sizes.py"}
    expected = predicted(infer(trained, "trust=true"))

    Path("mine.py").write_text(MODEL.replace("Tanh", "ReLU"))
    assert predicted(infer(trained, "trust=true", to="edited")) == expected
    verdict = run("verify", trained, "trust=true")
    assert verdict.status == 1 and "mine.py has been edited" in verdict.out

    monkeypatch.chdir("..")
    shutil.rmtree("project")
    run("infer", f"run={trained}").refused("trust=true")
    assert predicted(infer(trained, "trust=true")) == expected
    run("train", f"resume={trained}", "trainer.epochs=4", "trust=true").ok()
    assert (train(f"init_from={trained}", "trust=true", to="next") / "model/code/mine.py").is_file()


def test_a_model_that_draws_random_numbers_predicts_the_same_each_time(series, monkeypatch):
    Path("noisy.py").write_text(NOISY)
    monkeypatch.syspath_prepend(Path.cwd())
    trained = train(*series_config(series), "model.module=noisy", "model.type=Noisy")
    assert predicted(infer(trained, "trust=true")) == predicted(
        infer(trained, "trust=true", to="2")
    )
    predictor, record = trainrig.load_model(trained, trust=True), {"signal": np.full((16, 2), 12)}
    state = torch.get_rng_state()
    assert predictor.predict(record)["prediction"] == predictor.predict(record)["prediction"]
    assert torch.equal(state, torch.get_rng_state())


def test_a_collate_that_depends_on_the_batch_is_called_for_each(series):
    Path("centring.py").write_text(CENTRING)
    path = series_config(series, batch_size=8)[1]
    text = path.read_text().replace('"CroissantDataLoader"', '"Centring", "module": "centring"')
    path.write_text(text)
    both = [train("-c", path, f"trainer.resident_gb={gb}", to=f"run{gb}") for gb in (0, 1)]
    assert weights(both[0]) == weights(both[1])


def test_predict_gives_the_warning_of_the_command(first, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("trainrig"), "propagate", True)
    trainrig.load_model(first).predict({"signal": np.full((16, 2), 12_000)})
    assert "'signal', channel 'a', lies far outside the training range" in caplog.text
