"""Callbacks, weight averaging, parameter groups, freezing and losses."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from support import history, read_json, run, series_config, train, weights, write_series
from trainrig.config.compose import compose_training
from trainrig.config.overrides import parse_overrides
from trainrig.errors import ConfigError
from trainrig.transforms import AddNoise

MINE = """
import numpy as np, torch
from dataclasses import replace
from trainrig.callbacks import Callback
from trainrig.tasks import Curves, Multi, Regression

class Counter(Callback):
    def on_train_start(self, run):
        self.steps = 0

    def on_step_end(self, run):
        self.steps += 1
        if self.steps == 6:
            run.optimizer.param_groups[0]["lr"] *= 0.5
            run.log("sixth_loss", run.losses["loss"])

    def on_epoch_end(self, run):
        run.log("steps_seen", self.steps)

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]

class LastRankStops(Callback):
    def on_step_end(self, run):
        if run.step == 6 and not run.is_first:
            run.stop()

    def on_train_end(self, run):
        run.log("ended_in", run.epoch)

class Hoarder(Callback):
    def state_dict(self):
        return {"seen": np.zeros(3)}

class Weighted(Multi):
    def __init__(self, **args):
        super().__init__(**args)
        self.log_variance = torch.nn.Parameter(torch.zeros(()))

    def loss(self, output, batch):
        terms, count = super().loss(output, batch)
        terms["height"] = terms["height"] / self.log_variance.exp()
        return terms | {"doubt": self.log_variance * count}, count

class Autoencoder(Regression):
    needs_target = False

    def setup(self, problem):
        super().setup(replace(problem, targets=problem.inputs))

class MyCurves(Curves):
    pass

class Narrow(Curves):
    def __init__(self, false_alarm_rate=0.5):
        super().__init__(false_alarm_rate)

class Level(torch.nn.Module):
    def forward(self, signal):
        return signal.mean(dim=(1, 2))
"""

EVERYTHING = [
    *("model=mlp", "model.args.hidden=[8,8]", "optimizer=sgd", "optimizer.args.lr=0.01"),
    *("data_loader.args.batch_size=10", "lr_scheduler=cosine", "callbacks=ema"),
    *("callbacks.mine={module:mine,type:Counter}", "data_loader.args.target=[height,label]"),
    "optimizer.groups=[{match:'layers.4.*',lr:0.05},{match:'task.*',momentum:0}]",
    *("trainer.freeze=[layers.0.*]", "trainer.log_every_steps=3", "trainer.threads=1"),
    *("task.module=mine", "task.type=Weighted", "task.args.loss={module:torch.nn,type:HuberLoss}"),
]
"""An epoch has 4 steps."""
KEEP_ALL = ["trainer.checkpoint_every_steps=1", "trainer.keep_checkpoints=99"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("loop")
    (home / "mine.py").write_text(MINE)
    return home


@pytest.fixture(scope="module")
def config(home):
    return series_config(write_series(home / "series"), home / "c.json")


@pytest.fixture(scope="module")
def whole(home, config):
    return train(*config, *EVERYTHING, *KEEP_ALL, to=home / "whole", cwd=home)


def checkpoints(folder):
    return [torch.load(path) for path in sorted(Path(folder, "checkpoints").iterdir())]


def steps(folder):
    return [json.loads(line) for line in Path(folder, "steps.jsonl").read_text().splitlines()]


def test_what_a_callback_logs_goes_into_its_epochs_line(whole):
    assert [line["steps_seen"] for line in history(whole)] == [4, 8, 12]
    assert ["sixth_loss" in line for line in history(whole)] == [False, True, False]


def test_every_third_step_is_logged_with_its_own_loss(whole):
    assert [(line["epoch"], line["step"]) for line in steps(whole)] == [
        *((1, 3), (2, 6), (3, 9), (3, 12))
    ]
    assert steps(whole)[1]["step/loss"] == history(whole)[1]["sixth_loss"]


def test_named_terms_are_each_logged_and_add_up_to_the_loss(whole):
    for line, stage in (
        (history(whole)[1], "train"),
        (history(whole)[1], "val"),
        (steps(whole)[1], "step"),
    ):
        terms = [line[f"{stage}/loss_{name}"] for name in ("height", "label", "doubt")]
        assert all(terms)
        assert sum(terms) == pytest.approx(line[f"{stage}/loss"], abs=1e-6)


def test_a_task_with_no_target_reconstructs_its_input(home, config, tmp_path):
    task = ["task.module=mine", "task.type=Autoencoder", "data_loader.args.target=null"]
    trained = train(*config, *task, "model=mlp", "trainer.epochs=15", to=tmp_path / "run", cwd=home)
    scores = read_json(trained / "run.json")["scores"]["test"]
    assert scores["metrics"]["mae"] < scores["baselines"]["mean"]["mae"] / 3


def test_a_frozen_layer_stays_and_a_group_has_its_own_rate(whole):
    first, second, *_, last = (state["tensors"] for state in checkpoints(whole))
    assert torch.equal(first["model.layers.0.weight"], last["model.layers.0.weight"])
    # After one step, SGD's momentum is the gradient.
    momenta = checkpoints(whole)[1]["optimizer"]["state"]
    for name, place, rate in (("layers.2.weight", 0, 0.01), ("layers.4.weight", 2, 0.05)):
        moved = first[f"model.{name}"] - second[f"model.{name}"]
        torch.testing.assert_close(moved, rate * momenta[place]["momentum_buffer"])
    assert steps(whole)[0]["lr/layers.4.*"] == pytest.approx(5 * steps(whole)[0]["lr"])


def test_the_kept_model_is_the_moving_average_of_the_steps(whole):
    name, states = "model.layers.4.weight", checkpoints(whole)
    average = states[0]["tensors"][name]
    for step in range(1, read_json(whole / "run.json")["best"]["step"] + 1):
        decay = (1 + step) / (10 + step)
        average = decay * average + (1 - decay) * states[step]["tensors"][name]
    torch.testing.assert_close(safetensors.torch.load(weights(whole))[name], average)
    record = read_json(whole / "run.json")
    assert record["best"]["val/loss"] == pytest.approx(record["scores"]["val"]["metrics"]["loss"])


@pytest.mark.parametrize("step", [0, 7])
def test_with_everything_on_a_resume_is_exact(whole, home, tmp_path, step):
    again = shutil.copytree(whole, tmp_path / "run", ignore=shutil.ignore_patterns("model"))
    for path in sorted((again / "checkpoints").iterdir())[step + 1 :]:
        path.unlink()
    run("train", f"resume={again}", "trust=true", cwd=home).ok()
    for result in (weights, history, steps):
        assert result(again) == result(whole)


def test_with_everything_on_two_ranks_train_as_one_does(whole, home, config, tmp_path):
    pair = train(*config, *EVERYTHING, "trainer.devices=2", to=tmp_path / "pair", cwd=home)
    found, expected = (safetensors.torch.load(weights(folder)) for folder in (pair, whole))
    assert expected["task.log_variance"] != 0
    torch.testing.assert_close(found, expected)
    for lines in (history, steps):
        assert lines(pair) == [pytest.approx(line, rel=1e-4) for line in lines(whole)]


def test_one_ranks_callback_stops_all_in_mid_epoch_and_the_run_finishes(home, config, tmp_path):
    stops = ["callbacks.stop={module:mine,type:LastRankStops}", "data_loader.args.batch_size=10"]
    stopped = train(*config, *stops, "trainer.devices=2", to=tmp_path / "run", cwd=home)
    assert [(line["step"], line.get("ended_in")) for line in history(stopped)] == [
        *((4, None), (6, 2))
    ]
    assert read_json(stopped / "run.json")["status"] == "finished"


def test_frozen_batch_norm_keeps_its_statistics_and_a_cycle_keeps_the_groups_ratio(config):
    chosen = ["model=mlp", "model.args.batch_norm=true", "trainer.freeze=layers.1.*"]
    groups = ["lr_scheduler=onecycle", "optimizer.groups=[{match:'layers.6.*',lr:1e-2}]"]
    trained = train(*config, *chosen, *groups)
    tensors = safetensors.torch.load(weights(trained))
    assert not tensors["model.layers.1.running_mean"].any()
    assert tensors["model.layers.4.running_mean"].all()
    for line in history(trained):
        assert line["lr/layers.6.*"] == pytest.approx(10 * line["lr"])


def test_a_callback_that_does_nothing_changes_no_weight(config):
    """Without a callback, AdamW is stepped through its functional form."""
    common = [*config, "model=mlp", "optimizer.groups=[{match:'*.bias',weight_decay:0}]"]
    common += ["lr_scheduler=onecycle", "data_loader.args.batch_size=10"]
    idle = train(*common, "callbacks.idle.type=Callback", to="idle")
    assert weights(train(*common)) == weights(idle)


def test_a_model_with_no_parameters_is_scored_without_a_step(home, config, tmp_path):
    model = ["model.module=mine", "model.type=Level", "lr_scheduler=onecycle", "callbacks=ema"]
    trained = train(*config, *model, to=tmp_path / "run", cwd=home)
    config = read_json(trained / "run.json")["config"]
    assert not {"optimizer", "lr_scheduler", "callbacks", "epochs"} & {*config, *config["trainer"]}
    assert history(trained) == []
    # The signal is the height with a little noise, and both are standardised.
    assert read_json(trained / "run.json")["scores"]["test"]["metrics"]["mae"] < 0.1


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("trainer.freeze=[layer.0.*]", ["trainer.freeze", "Did you mean 'layers.0.*'"]),
        ("trainer.freeze=['*']", ["trainer.freeze", "no parameter to train"]),
        ("optimizer.groups=[{match:head.*,lr:1}]", ["optimizer.groups.0.match", "head.*"]),
        ("optimizer.groups=[{match:'*',weight_deacy:0}]", ["groups.0", "'weight_decay'"]),
        ("callbacks.mine={module:mine,type:Hoarder}", ["callbacks.mine", "NumPy"]),
        ("task.args.loss={module:torch.nn,type:Huber}", ["task.args.loss.type", "Huber"]),
    ],
)
def test_a_mistake_in_the_loops_settings_is_named(home, config, tmp_path, setting, words):
    run("train", *config, "model=mlp", setting, f"run_dir={tmp_path}/run", cwd=home).refused(*words)


@pytest.mark.parametrize(
    ("subclass", "args"),
    [("MyCurves", {"false_alarm_rate", "group_by"}), ("Narrow", {"false_alarm_rate"})],
)
def test_a_subclass_of_the_presets_task_keeps_the_arguments_that_it_takes(
    monkeypatch, subclass, args
):
    Path(f"own_{subclass}.py").write_text(MINE)
    monkeypatch.syspath_prepend(Path.cwd())
    typed = ["task=force_curves", f"task.module=own_{subclass}", f"task.type={subclass}"]
    task = compose_training(None, parse_overrides(typed)).settings()["task"]
    assert (task["type"], set(task["args"])) == (subclass, args)
    assert task["args"]["false_alarm_rate"] == 0.01


def test_noise_on_whole_numbers_is_not_truncated_and_a_mistyped_field_is_named():
    record, random = {"counts": np.zeros(10_000, np.int16)}, np.random.default_rng(0)
    assert AddNoise("counts", 0.3)(record, {}, random)["counts"].std() == pytest.approx(0.3, 0.05)
    with pytest.raises(ConfigError, match="Did you mean 'counts'"):
        AddNoise("cuonts", 0.3)(record, {}, random)


def test_a_hook_that_the_loop_never_calls_is_named(series):
    code = (
        "from trainrig.callbacks import Callback\nclass Late(Callback):\n    on_fit_end = print\n"
    )
    Path("late.py").write_text(code)
    result = run("train", *series_config(series), "callbacks.late={module:late,type:Late}").ok()
    assert "on_fit_end, which the loop never calls" in result.err
