"""Files and text from strangers, through each format's own commands."""

import csv
import io
import os
import pickle
import zipfile
from pathlib import Path

import msgpack
import numpy as np
import pytest

from atomic.samples import write_store
from bids.studies import write, write_study
from nps.events import event, write_events
from shards.readings import write_tar
from support import capped, infer, run, train, write_rows
from trainrig.datasets.shards import write_samples

FORMULA, TAG = "=1+1", "<script>x"


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def pickled_npy():
    np.save(file := io.BytesIO(), np.array([Payload()]))
    return file.getvalue()


def in_an_event():
    write_events(Path("data"), [event()] * 2)
    Path("data/1/hits.npy").write_bytes(pickled_npy())
    return ["data_loader=nps_hits"], "hits.npy holds pickled objects"


def in_a_pt_event():
    Path("data").mkdir()
    with zipfile.ZipFile("data/0.pt", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(Payload(), 2))
        archive.writestr("archive/version", "3")
    return ["data_loader=nps_hits", "data_loader.args.source=torch"], "pickled objects"


def in_a_trajectory():
    write("data", "a.traj", "").write_bytes(b"PickleTrajectory" + pickle.dumps(Payload(), 2))
    return ["data_loader=atomic"], "ASE cannot read"


def in_a_store():
    forces = write_store(Path("data/a.zarr")) / "core/forces"
    metadata = (forces / "zarr.json").read_text()
    (forces / "zarr.json").write_text(metadata.replace('"zstd"', '"numcodecs.pickle"'))
    (forces / "c/0/0").write_bytes(pickle.dumps(Payload()))
    return ["data_loader=atomic"], "core/forces is missing or unreadable"


def in_a_shard():
    sample = msgpack.packb({"waveform": pickled_npy(), "anomaly": True})
    write_tar(Path("data/a.tar"), {"0.msgpack": sample})
    return ["data_loader=shards"], "pickled arrays"


def in_an_image():
    write_study(Path("data"), 2)
    Path("data/sub-02/anat/sub-02_T1w.nii.gz").write_bytes(pickle.dumps(Payload()))
    return ["data_loader=bids"], "is not a NIfTI file"


def in_a_tables_array():
    write("data", "0.npy", "").write_bytes(pickled_npy())
    write_rows("data/a.csv", [{"x": "0.npy", "y": 1}])
    return ["data_loader=table", "data_loader.args.target=y"], "pickled"


@pytest.mark.parametrize(
    "place",
    [
        in_an_event,
        in_a_pt_event,
        in_a_trajectory,
        in_a_store,
        in_a_shard,
        in_an_image,
        in_a_tables_array,
    ],
)
def test_a_pickled_object_is_refused_and_does_not_run(place):
    arguments, cause = place()
    run("check", *arguments, "deep=true", before=capped).refused(cause)
    assert not Path("ran").exists()


def named_events():
    write_events(Path("data"), {name: event() for name in (FORMULA, TAG, "plain")})
    return ["data_loader=nps_hits", "task.args.figures=false"]


def named_structures():
    for name in (FORMULA, TAG):
        write("data", f"{name}.xyz", "2\nenergy=1\nH 0 0 0\nH 1 0 0\n")
    return ["data_loader=atomic", "data_loader.args.target=energy"]


def named_classes():
    labels = [FORMULA, TAG] * 2
    write_samples(({"waveform": np.ones(9), "anomaly": label} for label in labels), "data/a.tar")
    return ["data_loader=shards"]


def named_labels():
    write_study(Path("data"), 2)
    write("data", "derivatives/labels/dseg.tsv", f"index\tname\n1\t{FORMULA}\n2\t{TAG}\n")
    return ["data_loader=bids", "data_loader.args={window:8,repeats:1}", "task.args.window=8"]


@pytest.mark.slow
@pytest.mark.parametrize("place", [named_events, named_structures, named_classes, named_labels])
def test_names_stay_text_in_every_table_and_report(place):
    trained = train(*place(), "data_loader.args.validation_split=0", "trainer.epochs=1")
    out = infer(trained, "split=all", "report=true", before=capped)
    cells = [
        cell
        for path in out.rglob("*.[ct]sv")
        for row in csv.reader(path.read_text().splitlines(), delimiter=",\t"[path.suffix == ".tsv"])
        for cell in row
    ]
    assert any(cell.startswith(f"'{FORMULA}") for cell in cells)
    assert not any(cell.startswith("=") for cell in cells)
    for folder in (trained, out):
        assert "<script" not in (folder / "report.html").read_text(encoding="utf-8")
