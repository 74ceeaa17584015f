"""What differs on other machines: CUDA, cores, precision, start methods and signals."""

import multiprocessing
import os
from pathlib import Path

import pytest
import torch

from engine.mishaps import count_a_gpu_that_cannot_start, offer_only_spawn
from support import read_json, run, series_args, series_config, train, weights
from trainrig.compute.ranks import first_host
from trainrig.datasets.croissant import CroissantDataLoader
from trainrig.errors import ConfigError
from trainrig.io.allocation import usable_cores


def test_a_gpu_that_cannot_start_means_the_cpu_unless_cuda_was_asked_for(series):
    config, broken = series_config(series), count_a_gpu_that_cannot_start
    result = run("train", *config, "run_dir=run", before=broken).ok()
    assert "warning: CUDA cannot start (The NVIDIA driver on your system is too old)" in result.err
    assert read_json("run/run.json")["hardware"]["device"] == "cpu"
    run("train", *config, "trainer.accelerator=cuda", before=broken).refused("too old")


WATCHER = """
import torch

class Net(torch.nn.Linear):
    def __init__(self, in_features, out_features):
        super().__init__(in_features, out_features)

    def forward(self, inputs):
        tf32 = torch.backends.cudnn.allow_tf32 or torch.backends.cuda.matmul.allow_tf32
        if self.training:
            torch.save((inputs, tf32, torch.is_autocast_enabled("cpu")), "seen.pt")
        return super().forward(inputs.flatten(1))
"""
AS_DICT = """
from trainrig.datasets.croissant import CroissantDataLoader

class Batch(dict):
    ids = property(lambda self: self["ids"])

    def to(self, device, non_blocking=False):
        return self

class Loader(CroissantDataLoader):
    @staticmethod
    def collate(ids, gathered):
        return Batch(CroissantDataLoader.collate(ids, gathered).items(), ids=ids)
"""


def test_32_bits_mean_no_tf32_and_mixed_precision_leaves_the_inputs_as_they_are(series):
    Path("watcher.py").write_text(WATCHER)
    Path("as_dict.py").write_text(AS_DICT)
    settings = [*series_config(series), "model.module=watcher", "model.type=Net"]
    settings += ["data_loader.module=as_dict", "data_loader.type=Loader"]
    settings += [f"data_loader.args={{data_dir:{series},inputs:[signal],target:height}}"]
    settings += ["data_loader.args.view={signal:{path:signal/data}}"]
    train(*settings, to="full")
    exact, has_tf32, _ = torch.load("seen.pt")
    train(*settings, "trainer.precision=bf16-mixed", to="mixed")
    mixed, _, was_mixed = torch.load("seen.pt")
    assert (has_tf32, was_mixed) == (False, True)
    assert torch.equal(mixed, exact)


@pytest.mark.slow
def test_ranks_start_where_there_is_only_spawn(series):
    settings = [*series_config(series), "trainer.devices=2"]
    spawned = train(*settings, to="spawned", before=offer_only_spawn)
    assert weights(spawned) == weights(train(*settings))


def test_a_start_method_that_the_platform_lacks_is_named(series, cache, monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_all_start_methods", lambda: ["spawn"])
    with pytest.raises(ConfigError, match=r"start_method: .* by fork\. It has: spawn"):
        len(CroissantDataLoader(**series_args(series, start_method="fork")))


@pytest.mark.parametrize(
    ("slurm", "cores"),
    [
        ({}, 48),
        ({"CPUS_ON_NODE": 8, "CPUS_PER_TASK": 4}, 8),
        ({"CPUS_ON_NODE": 8, "CPUS_PER_TASK": 3, "STEP_TASKS_PER_NODE": 2}, 3),
        ({"CPUS_ON_NODE": 12, "STEP_TASKS_PER_NODE": "4(x2),2", "NODEID": 1}, 3),
        ({"CPUS_ON_NODE": 12, "STEP_TASKS_PER_NODE": "4(x2),2", "NODEID": 2}, 6),
        ({"CPUS_ON_NODE": 12, "STEP_TASKS_PER_NODE": 4, "NODEID": 0, "PTY_PORT": 1}, 12),
        ({"CPUS_ON_NODE": 96}, 48),
    ],
)
def test_cores_are_counted_from_the_allocation(monkeypatch, slurm, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(48))
    monkeypatch.setattr("trainrig.io.allocation.CPU_QUOTA", Path("cpu.max"))
    Path("cpu.max").write_text("max 100000\n")
    for name, value in slurm.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert usable_cores() == cores
    Path("cpu.max").write_text("150000 100000\n")
    assert usable_cores() == 2


@pytest.mark.parametrize(
    ("nodes", "first"), [("a,b", "a"), ("gpu[07-09,12],cpu3", "gpu07"), ("r[1,2]n[3-4]", "r1n3")]
)
def test_tasks_meet_on_the_first_node(nodes, first):
    assert first_host(nodes) == first
