"""Data that is large in one direction must still train, under a cap on memory, time and files."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest

from bids.studies import write_study
from nps.events import event, write_events
from shards.readings import readings
from support import Command, capped, history, read_json, read_rows, run, train, write_rows
from trainrig.datasets.shards import write_samples

ONE_EPOCH = ("trainer.epochs=1", "report=false")


def table(rows, *arguments):
    write_rows("a.csv", rows)
    data = ("data_loader=table", "data_loader.args.data_dir=a.csv", "data_loader.args.target=y")
    return (*data, "model=mlp", *ONE_EPOCH, *arguments)


def test_one_long_note_in_a_long_table_costs_its_own_size_and_can_be_filtered_on():
    rows = [{"x": n, "note": "ok" if n else "x" * 100_000, "y": n} for n in range(20_000)]
    settings = "data_loader.args={inputs:[x,note],where:{note:ok},batch_size:4096}"
    data = read_json(train(*table(rows, settings), before=capped) / "run.json")["data"]
    assert (data["filtered"], data["records"]["train"]) == (1, 18_000)


@pytest.mark.slow
def test_a_column_with_thousands_of_categories_is_made_one_hot_a_batch_at_a_time():
    rows = [{"postcode": f"P{n % 10_000}", "y": n} for n in range(20_000)]
    settings = "data_loader.args={validation_split:0,batch_size:1000}", "model.args.hidden=[2]"
    assert history(train(*table(rows, *settings), before=capped))[0]["step"] == 20


@pytest.mark.slow
def test_the_target_is_found_at_the_end_of_a_header_of_20_000_names():
    genes = {f"gene{n}": 1 for n in range(20_000)}
    arguments = table([genes | {"y": n} for n in range(3)])
    assert "Records: 3 train" in run("check", *arguments, before=capped).ok().out


@pytest.mark.slow
def test_a_table_of_20_000_columns_trains_and_infers():
    values = np.random.RandomState(0).rand(20, 20_001).round(2)
    names = [*(f"gene{n}" for n in range(20_000)), "y"]
    rows = [dict(zip(names, row, strict=True)) for row in values.tolist()]
    cap = partial(capped, 2, 180)
    trained = train(*table(rows), before=cap)
    run("infer", f"run={trained}", "data=a.csv", "out=out", before=cap).ok()
    assert len(read_rows("out/predictions.csv")) == 20


def write_2000(name, folder):
    """2,000 records, each in a file or folder of its own."""
    if name == "shards":
        write_samples(readings(2000), folder / "a.tar", maxcount=1)
    elif name == "nps_hits":
        write_events(folder, [event([0, 0, 1], n) for n in range(2000)])
    elif name == "bids":
        write_study(folder, 1)
        for path in list(folder.rglob("sub-01_*")):
            for n in range(2, 2001):
                copy = Path(str(path).replace("sub-01", f"sub-{n:02}"))
                copy.parent.mkdir(parents=True)
                copy.write_bytes(path.read_bytes())
    else:
        folder.mkdir()
        head = "2\nProperties=species:S:1:pos:R:3:forces:R:3"
        for n in range(2000):
            (folder / f"{n}.xyz").write_text(f"{head} energy={n}\nH 0 0 0 1 0 0\nH 1 0 0 -1 0 0\n")


@pytest.mark.slow
@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("name", ["shards", "nps_hits", "atomic", "bids"])
def test_2000_files_train_with_4_workers_and_256_open_files(tmp_path, name, cache):
    write_2000(name, tmp_path / "many")
    args = f"data_loader.args={{num_workers:4,batch_size:100,validation_split:4,cache:{cache}}}"
    small = ["data_loader.args={window:8,repeats:1}", "task.args.window=8"] * (name == "bids")
    model = {"shards": "fcn_small", "nps_hits": "gravnet", "atomic": "potential", "bids": "unet"}
    data = f"data_loader={name}", f"model={model[name]}", "data_loader.args.data_dir=many"
    trained = train(*data, args, *small, *ONE_EPOCH, before=partial(capped, 2, 150))
    assert history(trained)[0]["step"] == 20


def megabytes_of(pid):
    """The anonymous memory of a process and its children. A shared page is counted once."""
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    own = next(int(line.split()[1]) for line in lines if line.startswith("Pss_Anon")) / 1000
    return own + sum(map(megabytes_of, children))


@pytest.mark.slow
@pytest.mark.parametrize("cache", [True, False])
def test_memory_stays_level_through_an_epoch_of_500_000_ids_with_4_workers(cache):
    waveform = np.zeros(64, "f4")  # 128 MB in all
    samples = ({"waveform": waveform + n % 2, "anomaly": n % 2} for n in range(500_000))
    write_samples(samples, "many/a.tar", maxcount=50_000)
    command = Command(
        *("train", "data_loader=shards", "data_loader.args.data_dir=many", "model=mlp"),
        f"data_loader.args={{num_workers:4,batch_size:100,validation_split:100,cache:{cache}}}",
        *("trainer.checkpoint_every_steps=500", "trainer.keep_checkpoints=99", "run_dir=run"),
        *ONE_EPOCH,
        before=partial(capped, 2, 600),
    )
    taken = []
    for step in (500, 4500):
        command.wait_for(Path(f"run/checkpoints/step-{step:09}.pt").exists, 600)
        taken.append(megabytes_of(command.process.pid))
    command.finish().ok()
    assert history("run")[0]["step"] == 4999
    assert taken[1] - taken[0] < 20
