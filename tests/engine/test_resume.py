import os
import random
import resource
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
import torch

from support import (
    Command,
    history,
    read_json,
    run,
    series_config,
    train,
    weights,
    write_series,
    write_signal,
)

RESTLESS = [
    *("model.args.dropout=0.3", "model.args.batch_norm=true", "model.args.hidden=[16]"),
    *("data_loader.args.num_workers=2", "data_loader.args.batch_size=5", "lr_scheduler=cosine"),
    *("trainer.checkpoint_every_steps=1", "trainer.threads=1"),
]
"""Everything that makes a resume hard. An epoch has 7 steps."""


def newest_step(folder):
    return max((int(path.stem[5:]) for path in Path(folder).glob("checkpoints/*.pt")), default=-1)


def results(folder):
    record = read_json(Path(folder, "run.json"))
    return weights(folder), history(folder), record["best"], record["scores"]


@pytest.fixture(scope="module", params=[1, pytest.param(2, id="2 ranks", marks=pytest.mark.slow)])
def unbroken(request, tmp_path_factory):
    """The arguments of a run, and its results when nothing disturbs it."""
    home = tmp_path_factory.mktemp("unbroken")
    config = series_config(write_series(home / "series"), home / "c.json")
    arguments = [*config, *RESTLESS, "trainer.epochs=25", f"trainer.devices={request.param}"]
    return arguments, results(train(*arguments, to=home / "run"))


def test_a_run_killed_and_stopped_at_random_moments_ends_as_an_unbroken_one(unbroken):
    arguments, expected = unbroken
    chance = random.Random(0)
    command = Command("train", *arguments, "run_dir=run")
    for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL):
        step = newest_step("run") + chance.randint(2, 20)
        command.wait_for(lambda step=step: newest_step("run") >= step)
        command.process.join(chance.random() / 100)
        os.kill(command.process.pid, number)
        result = command.finish()
        assert result.status == (143 if number == signal.SIGTERM else -number), result.err
        command = Command("train", "resume=run")
    command.finish().ok()
    assert results("run") == expected
    assert len(list(Path("run/checkpoints").iterdir())) == 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_the_whole_group_saves_and_says_how_to_go_on(series, number):
    arguments = [*series_config(series), *RESTLESS, "trainer.checkpoint_every_steps=null"]
    command = Command("train", *arguments, "trainer.epochs=100000", "run_dir=run")
    command.wait_for(
        lambda: Path("run/metrics.jsonl").exists() and Path("run/metrics.jsonl").read_text()
    )
    os.killpg(command.process.pid, number)
    result = command.finish()
    assert result.status == 128 + number
    assert "Traceback" not in result.err
    assert f"saved at step {newest_step('run')}." in result.err
    assert result.err.rstrip().endswith("resume=run")
    assert newest_step("run") >= 7
    assert read_json("run/run.json")["status"] == "stopped"


@pytest.fixture
def stopped(series):
    """A finished run with all of its checkpoints, and a copy that was cut off in mid-epoch."""
    whole = train(*series_config(series), *RESTLESS, "trainer.keep_checkpoints=99", to="whole")
    shutil.copytree(whole, "run")
    shutil.rmtree("run/model")
    for path in sorted(Path("run/checkpoints").iterdir())[11:]:
        path.unlink()
    return whole


def test_the_first_checkpoint_is_at_step_0_and_any_one_resumes(stopped):
    for step in (7, 0):
        for path in sorted(Path("run/checkpoints").iterdir())[step + 1 :]:
            path.unlink()
        assert f"at step {step}," in run("train", "resume=run").ok().out
        assert results("run") == results(stopped)


def test_the_number_of_workers_may_change_and_the_data_may_move(stopped, series):
    series.rename("moved")
    run(
        "train", "resume=run", "data_loader.args.num_workers=0", "data_loader.args.data_dir=moved"
    ).ok()
    assert results("run") == results(stopped)


def test_more_epochs_end_as_if_they_had_been_asked_for_at_first(series):
    config = [
        *series_config(series, batch_size=5),
        "model.args.dropout=0.3",
        "lr_scheduler.args.patience=0",
    ]
    train(*config)
    run("train", "resume=run", "trainer.epochs=12").ok()
    assert results("run") == results(train(*config, "trainer.epochs=12", to="long"))
    assert history("run")[-1]["lr"] < 1e-3


def test_more_epochs_stretch_a_schedule_that_spans_the_run(series):
    train(*series_config(series), "lr_scheduler=onecycle")
    assert "stretched" in run("train", "resume=run", "trainer.epochs=9").ok().out
    assert "stretched the learning-rate schedule" in run("verify", "run").out
    long = train(*series_config(series), "lr_scheduler=onecycle", "trainer.epochs=9", to="long")
    assert [line["lr"] for line in history("run")[3:]] == [line["lr"] for line in history(long)[3:]]


def test_a_changed_setting_is_named(stopped):
    run("train", "resume=run", "optimizer.args.lr=0.5").refused("optimizer.args.lr", "0.5")
    run("train", "resume=run", "trainer.epochs=2").refused("trainer.epochs")
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("batch_size: 5", "batch_size: 6"))
    run("train", "resume=run").refused("data_loader.args.batch_size", "6")


def test_changed_data_is_named(stopped, series):
    write_signal(series / "12.h5", torch.ones(16, 2).numpy())
    (series / "5.h5").unlink()
    run("train", "resume=run").refused("1 record changed (12)", "1 record vanished (5)")


@pytest.mark.parametrize("fault", ["cut", "flipped", "missing"])
def test_a_bad_checkpoint_is_an_error_and_never_a_fresh_start(series, fault):
    before = history(train(*series_config(series)))
    newest = max(Path("run/checkpoints").iterdir())
    content = bytearray(newest.read_bytes())
    content[len(content) // 2] ^= 1
    newest.write_bytes(content[: -100 if fault == "cut" else None])
    if fault == "missing":
        shutil.rmtree("run/checkpoints")
    run("train", "resume=run").refused("no checkpoint" if fault == "missing" else newest.name)
    assert history("run") == before


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_a_pickled_object_in_a_checkpoint_does_not_run(series):
    train(*series_config(series))
    torch.save({"format_version": 1, "tensors": Trap()}, max(Path("run/checkpoints").iterdir()))
    run("train", "resume=run").refused("pickled")
    assert not Path("sprung").exists()


def test_a_write_that_fails_is_an_error_and_the_checkpoint_before_it_resumes(stopped):
    fill_the_disk = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (10_000, 10_000))
    result = run("train", "resume=run", "data_loader.args.num_workers=0", before=fill_the_disk)
    result.refused("Cannot write", "step-000000011.pt")
    assert newest_step("run") == 10
    run("train", "resume=run").ok()
    assert results("run") == results(stopped)


def test_two_processes_cannot_write_one_run(series):
    first = Command("train", *series_config(series), "trainer.epochs=1000000", "run_dir=run")
    first.wait_for(lambda: newest_step("run") >= 0)
    run("train", "resume=run").refused("Another process")
    first.process.terminate()
    assert first.finish().status == 143
