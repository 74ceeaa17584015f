import math
import os
import pty
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from matplotlib.figure import Figure

import trainrig
from support import Command, history, infer, read_json, run, series_config, train, weights
from trainrig.optimizers import EAGER
from trainrig.report.page import Page
from trainrig.tasks import Chart

NOISE = (
    "data_loader.args.augment="
    "[{module:trainrig.transforms,type:AddNoise,args:{field:signal,std:0.1}}]"
)


def tensors(trained):
    return safetensors.torch.load(weights(trained))


def test_a_run_holds_what_the_manual_says(series):
    trained = train(*series_config(series, batch_size=10), "report=true")
    assert {path.name for path in trained.glob("[!.]*")} == {
        *("config.yaml", "run.json", "splits.json", "digests.json", "metrics.jsonl"),
        *("checkpoints", "model", "report.html"),
    }
    assert [(line["epoch"], line["step"], line["val/records"]) for line in history(trained)] == [
        (1, 4, 4),
        (2, 8, 4),
        (3, 12, 4),
    ]
    record = read_json(trained / "run.json")
    assert (record["format_version"], record["status"], record["seed"]) == (2, "finished", 0)
    assert record["packages"]["torch"] == torch.__version__
    assert read_json(trained / "splits.json")["test"] == [18, 19, 38, 39]


@pytest.mark.slow
def test_the_printed_next_command_works_as_typed(series):
    out = run("train", *series_config(series), "run_dir=a run").ok().out
    command = shlex.split(out.splitlines()[-1].removeprefix("Next: "))
    subprocess.run([*command, "report=false"], check=True, capture_output=True)
    assert len(list(Path("a run").glob("inference/*/predictions.csv"))) == 1


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar_and_a_pipe_gets_plain_lines(series):
    piped = run("train", *series_config(series)).ok().out
    assert "epoch 3/3" in piped
    assert "\x1b" not in piped

    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "trainrig", "train", *series_config(series)]
    process = subprocess.Popen(command, stdout=theirs, env=os.environ | {"TERM": "xterm"})
    shown = b""
    while b"Next:" not in shown:
        shown += os.read(ours, 4096)
    assert process.wait() == 0
    assert b"Training" in shown
    assert b"\x1b[" in shown


def test_workers_cache_and_resident_data_change_no_byte(series, cache):
    config = [*series_config(series, batch_size=5, inputs=["signal", "colour"]), "model=fcn"]
    config.append("model.args.dropout=0.2")
    settings = {
        "cold": [],
        "warm": [],
        "workers": ["data_loader.args.num_workers=2"],
        "uncached": ["data_loader.args.cache=false", "trainer.resident_gb=0"],
    }
    results = set()
    for name, extra in settings.items():
        trained = train(*config, *extra, to=name)
        results.add(
            (weights(trained), (infer(trained, to=f"{name} out") / "predictions.csv").read_bytes())
        )
    assert len(results) == 1
    assert weights(train(*config, "seed=1", to="seed")) != weights("cold")


@pytest.mark.slow
def test_augmentation_changes_training_but_not_with_the_number_of_workers(series):
    config = series_config(series, batch_size=5)
    noisy = weights(train(*config, NOISE, to="noisy"))
    assert weights(train(*config, NOISE, "data_loader.args.num_workers=2", to="workers")) == noisy
    assert weights(train(*config, to="plain")) != noisy


def test_a_last_batch_of_one_trains_with_batch_normalisation(series):
    trained = train(*series_config(series, batch_size=31), "model.args.batch_norm=true")
    assert history(trained)[0]["step"] == 2


def test_validation_metrics_do_not_depend_on_the_batch_size(series):
    frozen = ["optimizer.args.lr=0", "trainer.epochs=1", "data_loader.args.validation_split=7"]
    whole, short = (
        history(train(*series_config(series, batch_size=size), *frozen, to=str(size)))[0]
        for size in (64, 3)
    )
    for key in ("train/loss", "val/loss", "val/mae", "val/rmse", "val/records"):
        assert short[key] == pytest.approx(whole[key], rel=1e-5)


def test_accumulated_batches_make_the_update_of_one_large_batch(series):
    large = train(*series_config(series, batch_size=15), "optimizer=sgd", to="large")
    small = train(*series_config(series, batch_size=5), "optimizer=sgd", "trainer.accumulate=3")
    torch.testing.assert_close(tensors(small), tensors(large))


@pytest.mark.parametrize("kind", EAGER)
def test_an_optimizer_that_spares_the_compiler_steps_as_pytorchs_own(kind):
    def trained(cls):
        weights = torch.nn.Parameter(torch.linspace(-1, 2, 5))
        optimizer = cls([weights], lr=0.1, weight_decay=0.1)
        for _ in range(3):
            optimizer.step(lambda: weights.square().sum().backward())
            optimizer.load_state_dict(optimizer.state_dict())
        return weights.tolist(), optimizer.state_dict()["param_groups"]

    assert trained(EAGER[kind]) == trained(kind)


def test_clipping_bounds_the_step(series):
    config = [*series_config(series), "trainer.epochs=1", "optimizer.type=SGD"]
    before = tensors(train(*config, "optimizer.args.lr=0", to="before"))
    after = tensors(train(*config, "optimizer.args.lr=1", "trainer.gradient_clip=0.01"))
    distance = math.hypot(*((after[name] - before[name]).norm() for name in before))
    assert distance == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        (["lr_scheduler=step", "lr_scheduler.args.step_size=1"], [1e-3, 5e-4, 2.5e-4]),
        (["lr_scheduler=cosine"], [7.5e-4, 2.5e-4, 0]),
        (["lr_scheduler=none"], [1e-3] * 3),
        (["lr_scheduler.args.patience=0", "lr_scheduler.args.threshold=0.999"], [1e-3, 1e-3, 5e-4]),
    ],
)
def test_schedules_step_per_epoch_per_step_or_on_a_plateau(series, settings, rates):
    trained = train(*series_config(series, batch_size=8), *settings)
    assert [line["lr"] for line in history(trained)] == pytest.approx(rates, abs=1e-12)


def test_training_stops_early_and_keeps_the_best_epoch(series):
    settings = ["trainer.epochs=500", "trainer.early_stopping=3", "optimizer.args.lr=0.03"]
    trained = train(*series_config(series), *settings)
    lines = history(trained)
    best = min(lines, key=lambda line: line["val/loss"])
    assert len(lines) == best["epoch"] + 3
    scores = read_json(infer(trained, "split=val") / "metrics.json")["metrics"]
    assert scores == {key: best[f"val/{key}"] for key in ("mae", "rmse", "loss")}


def test_a_metric_to_maximise_can_pick_the_best_epoch(series):
    config = series_config(series, target="colour", validation_split=0.4)
    trained = train(
        *config, "task=classification", "trainer.monitor=val/accuracy", "trainer.epochs=20"
    )
    best = max(history(trained), key=lambda line: line["val/accuracy"])
    assert read_json(trained / "run.json")["best"]["epoch"] == best["epoch"]


def test_mixed_precision_rounds_differently_but_learns(series):
    config = [*series_config(series), "trainer.epochs=10", "trainer.gradient_clip=5"]
    mixed = history(train(*config, "trainer.precision=bf16-mixed", to="mixed"))
    full = history(train(*config, to="full"))
    assert mixed[0]["train/loss"] != full[0]["train/loss"]
    assert mixed[-1]["val/loss"] < mixed[0]["val/loss"] / 2


@pytest.mark.slow
def test_a_compiled_model_trains_alike_and_saves_the_same_names(series):
    compiled = train(*series_config(series), "trainer.compile=true", to="compiled")
    torch.testing.assert_close(tensors(compiled), tensors(train(*series_config(series))))


def test_a_nan_loss_names_the_step_and_keeps_the_last_good_checkpoint(series):
    settings = ["optimizer=sgd", "optimizer.args.lr=1e4", "trainer.checkpoint_every_steps=1"]
    result = run("train", *series_config(series, batch_size=2), *settings, "run_dir=run")
    result.refused("at step")
    newest = torch.load(max(Path("run/checkpoints").glob("*.pt")), weights_only=True)
    assert f"at step {newest['progress']['step'] + 1}," in result.err
    assert all(tensor.isfinite().all() for tensor in newest["tensors"].values())
    assert read_json("run/run.json")["status"] == "failed"


def test_an_existing_run_is_never_overwritten(series):
    before = weights(train(*series_config(series)))
    run("train", *series_config(series), "seed=1", "run_dir=run").refused("resume=run")
    assert weights("run") == before


def test_runs_started_in_one_second_get_a_folder_each(series):
    config = series_config(series)
    for command in [Command("train", *config, f"seed={seed}") for seed in range(3)]:
        command.finish().ok()
    assert sorted(read_json(path)["seed"] for path in Path("runs").rglob("run.json")) == [0, 1, 2]


def test_tensorboard_gets_each_epochs_scores(series):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    trained = train(*series_config(series), "logger=tensorboard")
    events = EventAccumulator(str(trained / "logs")).Reload().Scalars("val/mae")
    assert [e.value for e in events] == pytest.approx(
        [line["val/mae"] for line in history(trained)]
    )


def test_init_from_starts_at_the_trained_weights_and_keeps_their_scaling(series):
    first = train(*series_config(series), "model.args.hidden=[8]", to="first")
    fewer = "data_loader.args.where={label:high}"
    second = train(f"init_from={first}", fewer, "optimizer.args.lr=0", to="second")
    before, after = tensors(first), tensors(second)
    kept = [name for name in before if name.startswith(("model.", "scaling."))]
    torch.testing.assert_close({n: after[n] for n in kept}, {n: before[n] for n in kept})
    assert len(read_json(second / "splits.json")["train"]) == 16
    assert after["task.mean"] > before["task.mean"] + 2
    assert trainrig.load_model(second).predict({"signal": [[15, 15]] * 9})["prediction"].shape == (
        1,
    )

    run("train", f"init_from={first}", "data_loader.args.inputs=[colour]").refused(
        "inputs", "signal"
    )


def test_a_page_is_the_same_whether_one_process_draws_it_or_several(monkeypatch):
    def charts():
        figures = [Figure((1, 1), facecolor=str(grey / 6)) for grey in range(6)]
        return [Chart(f"Grey {place}", "", figure) for place, figure in enumerate(figures)]

    monkeypatch.setattr("threading.enumerate", list)  # The test runner has threads.
    Page("Greys", "", charts).write(Path("several.html"))
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "1")
    Page("Greys", "", charts).write(Path("one.html"))
    assert Path("several.html").read_text() == Path("one.html").read_text()
