"""However a job ends, its status is true and the command that it offers finishes it."""

import os
import random
import resource
import shlex
import shutil
import signal
import subprocess
import time
from functools import partial
from pathlib import Path

import pytest

from croissant.probes import PROBE, readers
from engine.mishaps import die_on_opening
from support import (
    Command,
    history,
    infer,
    read_json,
    run,
    series_config,
    train,
    weights,
    write_series,
)
from trainrig.runs.folder import Folder

SLOW_MODEL = """
import os, pathlib, time, torch

class Net(torch.nn.Linear):
    def __init__(self, in_features, out_features):
        super().__init__(in_features, out_features)

    def forward(self, inputs):
        if "NET_SECONDS" in os.environ:
            pathlib.Path("working").touch()
            time.sleep(float(os.environ["NET_SECONDS"]))
        return super().forward(torch.nn.functional.dropout(inputs.flatten(1), 0.2, self.training))
"""
OWN_MODEL = ("model.module=slow", "model.type=Net")


def offered(result, otherwise):
    """The arguments of the command that a message offers, or else of the same command."""
    if "same command" in result.err or "starts it again" in result.err:
        return otherwise
    words = shlex.split(result.err.rpartition(" with\n")[2])
    assert words[1:3] == ["-m", "trainrig"], result.err
    return words[3:]


def family_of(pid):
    threads = Path(f"/proc/{pid}/task").iterdir()
    children = [int(n) for thread in threads for n in (thread / "children").read_text().split()]
    return [*(member for child in children for member in family_of(child)), pid]


def terminate_each_process(command):
    family = family_of(command.process.pid)
    for pid in family:
        os.kill(pid, signal.SIGTERM)
    return len(family)


def status(folder):
    return read_json(Path(folder, "run.json"))["status"]


def file_limit(size):
    return partial(resource.setrlimit, resource.RLIMIT_FSIZE, (size, size))


@pytest.fixture
def own(series):
    """The settings of a short run of the user's own model."""
    Path("slow.py").write_text(SLOW_MODEL)
    return [*series_config(series, batch_size=4), *OWN_MODEL]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_sigterm_to_each_process_is_an_orderly_stop_with_a_checkpoint(own, ranks):
    settings = [*own, "data_loader.args.num_workers=2", f"trainer.devices={ranks}"]
    command = Command("train", *settings, "run_dir=run", env={"NET_SECONDS": "0.05"})
    command.wait_for(lambda: Path("run/metrics.jsonl").exists() and history("run"))
    assert terminate_each_process(command) >= 3 * ranks
    result = command.finish()
    assert (result.status, status("run")) == (143, "stopped"), result.err
    assert "saved at step" in result.err
    assert "Traceback" not in result.err
    run(*offered(result, None)).ok()
    assert weights("run") == weights(train(*settings, to="unbroken"))


def test_sigterm_to_each_process_that_fills_the_cache_is_one_message(series, cache):
    arguments = ["train", *series_config(series, transforms=[PROBE], num_workers=2), "run_dir=run"]
    command = Command(*arguments, env={"PROBE_SECONDS": "0.1"})
    command.wait_for(lambda: len(set(readers())) == 3)
    terminate_each_process(command)
    result = command.finish()
    assert (result.status, result.err) == (143, "Terminated. The same command starts it again.\n")
    run(*arguments).ok()


@pytest.mark.parametrize(
    ("number", "ranks"),
    [(signal.SIGTERM, 1), (signal.SIGKILL, 1), pytest.param(15, 2, marks=pytest.mark.slow)],
)
def test_a_stopped_inference_says_so_and_the_same_command_finishes_it(own, number, ranks):
    arguments = ["infer", f"run={train(*own)}", "trust=true", "split=all", "report=false"]
    arguments += [f"trainer.devices={ranks}"]
    command = Command(*arguments, "out=out", env={"NET_SECONDS": "30"})
    command.wait_for(Path("working").exists)
    assert Folder.open("out").record["status"] == "running"
    os.kill(command.process.pid, number)
    result = command.finish()
    if number == signal.SIGTERM:
        assert (result.status, status("out")) == (143, "stopped")
        assert result.err.endswith("Terminated. The same command starts it again.\n")
    else:
        assert Folder.open("out").record["status"] == "killed"
        run(*arguments, "split=val", "out=out").refused("never overwritten")
    run(*arguments, "out=out").ok()
    assert len(Path("out/predictions.csv").read_text().splitlines()) == 41


def test_a_signal_after_the_last_step_of_a_job_lets_it_finish_and_ends_the_sweep(series):
    arguments = ["train", "-m", *series_config(series), "seed=0,1", "run_dir=sweep"]
    result = run(*arguments, before=partial(die_on_opening, "model.json", signal.SIGTERM))
    assert (result.status, result.err) == (143, "Terminated. The sweep ends before job 1.\n")
    assert status("sweep/0") == "finished"
    assert not Path("sweep/1").exists()


@pytest.mark.parametrize("file", ["config.yaml", "step-0"])
def test_after_a_kill_before_the_first_checkpoint_the_same_command_works(series, file):
    arguments = ["train", *series_config(series), "run_dir=run"]
    assert run(*arguments, before=partial(die_on_opening, file)).status == -signal.SIGKILL
    assert Folder.open("run").record["status"] == "killed"
    run("train", "resume=run").refused("no checkpoint", "starts it again")
    run(*arguments).ok()


def test_after_a_full_disk_before_the_first_checkpoint_the_same_command_works(series):
    arguments = ["train", *series_config(series), "run_dir=run"]
    run(*arguments, before=file_limit(10_000)).refused("step-000000000.pt", "same command")
    assert status("run") == "failed"
    run(*arguments).ok()


def test_a_run_killed_as_it_writes_its_model_tells_inference_how_to_finish_it(own):
    run("train", *own, "run_dir=run", before=partial(die_on_opening, "model.json"))
    refusal = run("infer", "run=run", "trust=true").refused("is killed")
    run(*offered(refusal, None)).ok()
    infer("run", "trust=true")


def test_a_run_whose_checkpoints_were_deleted_is_never_overwritten(series):
    config = series_config(series)
    Folder(train(*config)).note(status="stopped")
    shutil.rmtree("run/checkpoints")
    run("train", *config, "run_dir=run").refused("never overwritten")


@pytest.fixture
def small_disk(tmp_path):
    """A real file system, and a function that sets its size."""
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    yield disk, lambda size: subprocess.check_call(["mount", "-o", f"remount,size={size}", disk])
    subprocess.check_call(["umount", "--lazy", disk])


@pytest.mark.slow
def test_a_disk_that_fills_at_any_size_leaves_a_true_status_and_a_way_on(series, small_disk):
    disk, resize = small_disk
    settings = [*series_config(series), "model.args.hidden=[8]", "trainer.checkpoint_every_steps=1"]
    unbroken = train(*settings, to="unbroken")
    expected = (infer(unbroken) / "predictions.csv").read_bytes()
    jobs = {
        disk / "run": ["train", *settings, f"run_dir={disk}/run"],
        disk / "out": ["infer", f"run={unbroken}", "report=false", f"out={disk}/out"],
    }
    for folder, arguments in jobs.items():
        for pages in range(1, 100, 2 if folder.name == "run" else 1):
            for path in disk.iterdir():
                shutil.rmtree(path)
            resize(4096 * pages)
            result = run(*arguments)
            if result.status == 0:
                break
            result.refused("No space left")
            if (folder / "run.json").exists():
                assert status(folder) == "failed"
            resize("10m")
            run(*(offered(result, arguments) if "Free some" in result.err else arguments)).ok()
            if folder.name == "run":
                assert weights(folder) == weights(unbroken)
            else:
                assert (folder / "predictions.csv").read_bytes() == expected
        assert 3 < pages < 99


@pytest.mark.slow
def test_training_killed_at_20_random_moments_ends_with_the_weights_of_an_unbroken_run(cache):
    Path("slow.py").write_text(SLOW_MODEL)
    data = write_series(Path("series").resolve(), count=200)
    settings = [*series_config(data, transforms=[PROBE], batch_size=8, length=12), *OWN_MODEL]
    settings += ["trainer.epochs=20", "trainer.checkpoint_every_steps=1", "lr_scheduler=cosine"]
    first, chance = ["train", *settings, "run_dir=run"], random.Random(0)
    slowly = {"PROBE_SECONDS": "0.009", "NET_SECONDS": "0.01"}

    def marks():
        """Counts that rise as the cache fills, as the run's first files appear, and with steps."""
        steps = [int(path.stem[5:]) for path in Path("run/checkpoints").glob("step-*.pt")]
        return len(readers()), int(Path("run/run.json").exists()), max(steps, default=-1)

    arguments, killed_in = first, []
    for phase in [0] * 6 + [1] + [2] * 13:
        goal = marks()[phase] + (1 if phase == 1 else chance.randint(1, 20))
        command = Command(*arguments, env=slowly)
        command.wait_for(lambda phase=phase, goal=goal: marks()[phase] >= goal)
        time.sleep(chance.random() / (1000 if phase == 1 else 50))
        command.process.kill()
        assert command.finish().status == -signal.SIGKILL
        killed_in.append(Path("run/run.json").exists())
        if killed_in[-1]:
            assert Folder.open("run").record["status"] == "killed"
        if arguments is first and marks()[2] >= 0:
            arguments = offered(run(*first).refused("never overwritten"), None)
    assert "damaged" not in run(*arguments).ok().err
    assert killed_in == [False] * 6 + [True] * 14
    unbroken = train(*settings, "data_loader.args.cache=false", to="unbroken")
    assert (weights("run"), history("run")) == (weights(unbroken), history(unbroken))
