import json
import multiprocessing
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

from support import (
    ROOT,
    history,
    infer,
    read_json,
    read_rows,
    run,
    series_config,
    train,
    weights,
    write_series,
)
from trainrig.compute import ranks

# 31 training records in batches of 10 leave a last batch of one; 5 are for validation.
UNEVEN = [
    *("data_loader.args.batch_size=10", "data_loader.args.validation_split=5"),
    *("model=mlp", "model.args.dropout=0", "optimizer=sgd", "trainer.threads=1"),
]

SPY = """
import json, os, pathlib
from trainrig.tasks import Regression

class Spy(Regression):
    def loss(self, output, batch):
        if self.training:
            with open(f"seen by {os.environ['RANK']}", "a") as file:
                file.write(json.dumps(batch.ids) + "\\n")
        return super().loss(output, batch)

class Vandal(Regression):
    def loss(self, output, batch):
        if self.training and os.environ["RANK"] == "1":
            pathlib.Path("series/21.h5").write_text("no longer HDF5")
        return super().loss(output, batch)
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def arguments(home):
    return [*series_config(write_series(home / "series"), home / "c.json"), *UNEVEN]


@pytest.fixture(scope="module")
def alone(home, arguments):
    return train(*arguments, to=home / "1")


@pytest.fixture(scope="module")
def pair(home, arguments):
    return train(*arguments, "trainer.devices=2", to=home / "2")


def assert_alike(several, one):
    assert [line["val/records"] for line in history(several)] == [5] * 3
    for found, expected in zip(history(several), history(one), strict=True):
        assert found == pytest.approx(expected, rel=1e-4)
    torch.testing.assert_close(*(safetensors.torch.load(weights(r)) for r in (several, one)))


def test_two_ranks_train_as_one_does(pair, alone):
    assert_alike(pair, alone)


def test_three_ranks_with_accumulation_and_clipping_train_as_one_does(arguments):
    more = [*arguments, "trainer.accumulate=3", "trainer.gradient_clip=0.5"]
    assert_alike(train(*more, "trainer.devices=3", to="3"), train(*more, to="1"))


@pytest.mark.slow
def test_two_torchrun_nodes_give_the_bytes_of_two_local_ranks(arguments, pair):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    nodes = [
        subprocess.Popen([*torchrun, f"--node-rank={node}", ROOT / "train.py", *arguments])
        for node in (0, 1)
    ]
    assert [node.wait(200) for node in nodes] == [0, 0]
    (shared,) = Path("runs", "croissant").iterdir()
    assert (weights(shared), history(shared)) == (weights(pair), history(pair))


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_four_ranks_with_workers_see_five_of_twenty_records_each(tmp_path, method):
    Path("spy.py").write_text(SPY)
    folder = write_series(tmp_path / "series", count=24)
    config = series_config(folder, batch_size=4, num_workers=2, start_method=method, cache=False)
    trained = train(
        *config, "task.module=spy", "task.type=Spy", "trainer.devices=4", "trainer.epochs=1"
    )
    seen = [
        [id for line in path.open() for id in json.loads(line)] for path in Path().glob("seen*")
    ]
    assert [len(ids) for ids in seen] == [5] * 4
    assert sorted(id for ids in seen for id in ids) == read_json(trained / "splits.json")["train"]


def test_damage_that_one_rank_meets_stops_all_with_one_message(series):
    Path("spy.py").write_text(SPY)
    config = [*series_config(series, batch_size=4, cache=False), "trainer.resident_gb=0"]
    config += ["trainer.devices=2", "task.module=spy"]
    run("train", *config, "task.type=Vandal").refused("21.h5")
    skipping = train(*config, "task.type=Spy", "data_loader.args.on_error=skip")
    assert read_json(skipping / "run.json")["data"]["skipped"] == 1


def test_a_resume_on_other_ranks_goes_on_at_the_same_record_and_is_noted(arguments, alone):
    train(
        *arguments,
        "trainer.devices=2",
        "trainer.checkpoint_every_steps=5",
        "trainer.keep_checkpoints=9",
    )
    for path in sorted(Path("run/checkpoints").iterdir())[2:]:
        path.unlink()
    run("train", "resume=run", "trainer.devices=1").ok()
    assert_alike("run", alone)
    (resume,) = read_json("run/run.json")["resumes"]
    assert (resume["step"], resume["ranks"]) == (5, 1)


def test_inference_on_two_ranks_writes_each_record_once_and_in_order(alone):
    settings = ["split=all", "data_loader.args.batch_size=6"]
    one, two = (infer(alone, *settings, f"trainer.devices={n}", to=str(n)) for n in (1, 2))
    assert [int(row["id"]) for row in read_rows(two / "predictions.csv")] == list(range(40))
    for name in ("predictions.csv", "metrics.json"):
        assert (two / name).read_bytes() == (one / name).read_bytes()


@pytest.mark.slow
def test_a_sweep_of_two_rank_jobs_has_one_folder_for_each(arguments, pair):
    run("train", "-m", *arguments, "trainer.devices=2", "seed=0,1", "run_dir=sweep").ok()
    assert sorted(path.parent.name for path in Path().rglob("run.json")) == ["0", "1"]
    assert weights("sweep/0") == weights(pair) != weights("sweep/1")


def as_task(task, port, answers):
    """Be one of two tasks of srun on one node, and share a buffer that has gaps in memory."""
    slurm = {"STEP_TASKS_PER_NODE": 2, "PROCID": task, "LOCALID": task, "NODEID": 0}
    slurm |= {"JOB_ID": 1, "STEP_ID": 0}
    os.environ.update({f"SLURM_{k}": str(v) for k, v in slurm.items()}, MASTER_PORT=str(port))
    ranks.meet_other_tasks.cache_clear()
    with ranks.joined() as joined:
        module = torch.nn.Module()
        module.register_buffer("column", (torch.arange(6.0).reshape(3, 2) + 10 * task)[:, 0])
        joined.share_buffers(module)
        tables = "".join(path.read_text() for path in Path("/proc/net").glob("tcp*"))
        sockets = [line.split() for line in tables.splitlines()]
        listening = {s[1] for s in sockets if s[3] == "0A" and s[1].endswith(f":{port:04X}")}
        answers.put((module.column.tolist(), listening))


def test_tasks_of_one_node_meet_on_loopback_and_share_buffers_of_any_layout():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    context = multiprocessing.get_context("fork")
    answers = context.Queue()
    tasks = [context.Process(target=as_task, args=(n, port, answers), daemon=True) for n in (0, 1)]
    for task in tasks:
        task.start()
    try:
        found = [answers.get(timeout=60) for _ in tasks]
    finally:
        for task in tasks:
            task.kill()
    assert found == [([0, 2, 4], {f"0100007F:{port:04X}"})] * 2
