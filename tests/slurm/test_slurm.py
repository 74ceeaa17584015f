"""Jobs on a real SLURM. `make test-slurm` starts a node for them, and stops it again."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support import ROOT, history, read_json, series_config, train, weights

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("TRAINRIG_TEST_NODE" not in os.environ, reason="run `make test-slurm`"),
]

OWN_MODEL = """
import pathlib, time, torch

class Net(torch.nn.Linear):
    def __init__(self, in_features, out_features):
        super().__init__(in_features, out_features)

    def forward(self, inputs):
        time.sleep(0.5 * pathlib.Path("slowly").exists())
        return super().forward(torch.nn.functional.dropout(inputs.flatten(1), 0.2, self.training))
"""
TWO_TASKS = ("--nodes=1", "--ntasks-per-node=2", "--gpus-per-node=0", "--output=job.txt")
TRAIN = (sys.executable, ROOT / "train.py")


def call(*command, **environment):
    done = subprocess.run(
        [*map(str, command)], capture_output=True, text=True, env=os.environ | environment
    )
    assert done.returncode == 0, done.stdout + done.stderr + job_output()
    return done.stdout.strip()


def job_output():
    logs = [*Path().glob("job.txt"), *Path().glob("sweep/.submitit/*/*_log.*")]
    return "".join(path.read_text() for path in logs)


def state_of(job):
    return call("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T")


def wait_until(condition, job):
    deadline = time.monotonic() + 400
    while not condition():
        assert state_of(job) not in ("FAILED", "COMPLETED", "CANCELLED") or condition(), (
            job_output()
        )
        assert time.monotonic() < deadline, job_output()
        time.sleep(0.3)


def preempt():
    call("srun", "--partition=urgent", "--exclusive", "true")


@pytest.fixture
def own(series):
    """The settings of a run of the user's own model, which crawls while `slowly` exists."""
    Path("mine.py").write_text(OWN_MODEL)
    yield [*series_config(series), "model.module=mine", "model.type=Net", "trainer.epochs=80"]
    call("scancel", "--me")


def submit(settings, *options):
    """Start the example script, and return its job and the folder of its run."""
    Path("slowly").touch()
    options = ("--parsable", *TWO_TASKS, "--cpus-per-task=1", *options)
    job = call("sbatch", *options, ROOT / "examples/slurm.sh", *settings, PYTHON=sys.executable)
    return job, Path("runs/slurm", job)


def wait_for_training(job, run, resumes):
    def is_training():
        if not (run / "metrics.jsonl").exists():
            return False
        earlier = read_json(run / "run.json")["resumes"]
        start = earlier[-1]["step"] if earlier else 0
        return len(earlier) == resumes and any(line["step"] > start for line in history(run))

    wait_until(is_training, job)


def test_srun_joins_two_tasks_into_one_run_with_the_cores_of_each(series):
    settings = [*series_config(series), "model.args.dropout=0.2"]
    Path("job.sh").write_text('#!/bin/sh\nunset OMP_NUM_THREADS\nsrun "$@"\n')
    call("sbatch", "--wait", *TWO_TASKS, "--cpus-per-task=1", "job.sh", *TRAIN, *settings)
    (record,) = Path("runs").rglob("run.json")
    hardware = read_json(record)["hardware"]
    assert (hardware["ranks"], hardware["threads"]) == (2, 1)
    assert job_output().count("Score:") == 1
    assert weights(record.parent) == weights(train(*settings, "trainer.devices=2"))


def test_tasks_with_different_commands_stay_runs_of_their_own(series):
    farm = ("sh", "-c", 'exec "$@" seed=$SLURM_PROCID run_dir=run$SLURM_PROCID', "sh")
    call("srun", "--ntasks=2", *farm, *TRAIN, *series_config(series))
    records = [read_json(f"run{seed}/run.json") for seed in (0, 1)]
    assert [(r["seed"], r["hardware"]["ranks"]) for r in records] == [(0, 1), (1, 1)]


@pytest.mark.parametrize(
    ("partition", "mishaps"), [("plain", ["preempted"]), ("graceful", ["late", "preempted"])]
)
def test_a_requeued_job_resumes_the_users_model_to_unbroken_weights(own, partition, mishaps):
    job, run = submit(own, f"--partition={partition}")
    for resumes, mishap in enumerate(mishaps):
        wait_for_training(job, run, resumes)
        if mishap == "late":  # This is the signal that `--signal` sends before the time limit.
            call("scancel", "--batch", "--signal=USR1", job)
        else:
            preempt()
        wait_until(lambda: state_of(job) == "PENDING", job)
        assert read_json(run / "run.json")["status"] == "stopped"
    Path("slowly").unlink()
    wait_until(lambda: state_of(job) == "COMPLETED", job)
    steps = [resume["step"] for resume in read_json(run / "run.json")["resumes"]]
    assert len(steps) == len(mishaps)
    assert min(steps) > 0
    assert weights(run) == weights(train(*own, "trainer.devices=2"))


def test_a_cancelled_job_saves_and_is_not_requeued(own):
    job, run = submit(own)
    wait_for_training(job, run, 0)
    call("scancel", job)
    wait_until(lambda: state_of(job) == "CANCELLED", job)
    assert job_output().count("saved at step") == 1


def test_a_submitit_sweep_survives_the_preemption_of_its_jobs(own):
    Path("slowly").touch()
    launcher = ("hydra/launcher=submitit_slurm", "hydra.launcher.partition=plain")
    command = [*map(str, (*TRAIN, "-m", *own, "seed=0,1", "run_dir=sweep", *launcher))]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as sweep:
        try:
            logs = [Path(f"sweep/{n}/metrics.jsonl") for n in (0, 1)]
            while not all(path.exists() and path.read_text() for path in logs):
                assert sweep.poll() is None, job_output()
                time.sleep(0.3)
            preempt()
            Path("slowly").unlink()
            shown = sweep.communicate(timeout=600)[0]
        finally:
            sweep.kill()
    assert sweep.returncode == 0, shown + job_output()
    assert "Sweep: sweep" in shown
    assert job_output().count("saved at step") == job_output().count("Score:") == 2
    assert [len(read_json(f"sweep/{n}/run.json")["resumes"]) for n in (0, 1)] == [1, 1]
    assert weights("sweep/1") == weights(train(*own, "seed=1"))
