"""`AtomicDataLoader` on stores, and on structure files as people save them."""

import gzip
from pathlib import Path

import ase.io
import numpy as np
import pytest
import torch

import trainrig
from atomic.samples import samples, write_store
from support import run, shared_data
from trainrig.datasets.atomic import AtomicDataZarrWriter
from trainrig.errors import ConfigError, DamagedRecordError, DataError
from trainrig.testing import check_loader

HEAD = 'Lattice="4 0 0 0 4 0 0 0 4" Properties=species:S:1:pos:R:3:forces:R:3'
FRAMES = [
    f"2\n{HEAD} energy=-1.5 kind=bulk\nCu 0 0 0 0.5 0 0\nAu 2 2 0 -0.5 0 0\n",
    f"1\n{HEAD} energy=-2.5 kind=lone\nAl 1 0 0 0 0 0.25\n",
    f"1\n{HEAD} energy=-3.5 kind=bulk\nNi 0 1 0 0 0 0\n",
]
CLEAN = "".join(FRAMES)


def load(path, **args):
    args = {
        "data_dir": str(path),
        "inputs": ["atomic_numbers", "edges", "edge_vectors"],
        "target": ["energy", "forces"],
        "validation_split": 0,
        "shuffle": False,
    } | args
    return trainrig.build_loader(
        {"module": "datasets.atomic", "type": "AtomicDataLoader", "args": args}
    )


def saved(content, name="s.xyz"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def energies(loader):
    return [energy for batch in loader for energy in batch["energy"].tolist()]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("s.xyz", CLEAN),
        ("s.xyz", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("s.xyz", "\n" + "\n".join(FRAMES) + "\n\n"),
        ("a@1 ö.XYZ", CLEAN.rstrip()),
        ("s.extxyz.gz", gzip.compress(CLEAN.encode(), mtime=0)),
        ("s.xyz", CLEAN.replace("Lattice", "lattice").replace("Properties", "properties")),
    ],
    ids=["clean", "windows", "blank lines", "odd name", "gzip", "lower case"],
)
def test_xyz_reads_the_same_however_it_was_saved(name, content):
    (batch,) = load(saved(content, name), cutoff=3.0)
    assert batch.ids == [0, 1, 2]
    assert batch["energy"].tolist() == [-1.5, -2.5, -3.5]
    assert batch["forces"].tolist() == [[0.5, 0, 0], [-0.5, 0, 0], [0, 0, 0.25], [0, 0, 0]]
    assert batch["atomic_numbers"].tolist() == [29, 79, 13, 28]
    assert batch["batch_idx"].tolist() == [0, 0, 1, 2]
    assert batch["edges"].tolist() == [[0, 1]] * 4 + [[1, 0]] * 4


@pytest.mark.parametrize(
    ("end", "encoding"), [("\n", "utf-8"), ("\r", "latin-1"), ("\r\n", "utf-8-sig")]
)
def test_a_cif_reads_the_same_however_it_was_saved(end, encoding):
    cell = [f"_cell_length_{axis} 4" for axis in "abc"]
    cell += [f"_cell_angle_{angle} 90" for angle in ("alpha", "beta", "gamma")]
    sites = ["_atom_site_label", *(f"_atom_site_fract_{axis}" for axis in "xyz"), "Cu1 0 0.5 0"]
    text = end.join(["data_Cu", "# By Müller", *cell, "loop_", *sites])
    (batch,) = load(saved(text.encode(encoding), "s.cif"), inputs=["positions"], target=None)
    assert batch["positions"].tolist() == [[0, 2, 0]]


@pytest.mark.parametrize("key", ["Lattice", "lattice", "LATTICE"])
def test_a_cell_is_read_under_any_spelling_of_its_keys(key):
    text = CLEAN.replace('Lattice="4 0 0 0 4 0 0 0 4"', f'{key}="4 0 0 1 5 0 0 0 6" PBC="T F T"')
    (batch,) = load(saved(text), inputs=["cell", "pbc"])
    assert batch["cell"][0].tolist() == [[4, 0, 0], [1, 5, 0], [0, 0, 6]]
    assert batch["pbc"][0].tolist() == [True, False, True]


def test_a_note_named_lattice_stays_a_column():
    text = CLEAN.replace("kind=bulk", "lattice=fcc").replace("kind=lone", "lattice=bcc")
    assert energies(load(saved(text), where={"lattice": "fcc"})) == [-1.5, -3.5]


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (FRAMES[0][: FRAMES[0].index("Au")], "lines for 1 of its 2 atoms"),
        (FRAMES[1].replace(" energy=-2.5", ""), "has no 'energy'"),
        (FRAMES[1].replace("-2.5", "nan"), "NaN"),
        (FRAMES[1].replace("-2.5", "-2,5"), "its 'energy' is"),
        (FRAMES[1].replace("0.25", "0,25"), "not valid XYZ"),
        (FRAMES[1].replace("Al", "Zz"), "not valid XYZ"),
    ],
)
def test_a_damaged_frame_is_named_or_skipped(frame, message):
    with pytest.raises(DamagedRecordError, match=rf"s\.xyz, frame 3 \(line 11\).*{message}"):
        energies(load(saved(CLEAN + frame)))
    assert energies(load("s.xyz", on_error="skip")) == [-1.5, -2.5, -3.5]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("s.xyz", CLEAN.encode("utf-16"), "Save this file as UTF-8"),
        ("s.xyz", "1" + CLEAN[1:], "line 4: expected a frame's number of atoms"),
        ("s.xyz", "", "holds no structure"),
        ("s.xyz.gz", gzip.compress(CLEAN.encode(), mtime=0)[:-20], "Cannot read"),
        ("s.traj", "text", "ASE cannot read"),
    ],
    ids=["utf-16", "wrong count", "empty", "cut gzip", "not a trajectory"],
)
def test_an_unreadable_file_is_an_error_that_names_the_cause(name, content, message):
    with pytest.raises(DataError, match=message):
        load(saved(content, name))


def test_labels_may_have_other_names():
    saved(CLEAN.replace("energy", "REF_energy").replace("forces", "REF_forces"))
    with pytest.raises(DataError, match=r"REF_energy.*data_loader\.args\.energy_key"):
        energies(load("s.xyz"))
    assert energies(load("s.xyz", energy_key="REF_energy", forces_key="REF_forces"))[0] == -1.5
    AtomicDataZarrWriter(write_store("s.zarr", 2)).add_custom(
        "dft", torch.tensor([7.0, 8]), "system"
    )
    assert energies(load("s.zarr", energy_key="dft")) == [7, 8]


def test_scalars_of_frames_and_custom_fields_are_columns():
    assert load(saved(CLEAN), where={"kind": "bulk", "num_atoms": 1}).ids == [2]
    writer = AtomicDataZarrWriter(write_store("s.zarr", 6))
    writer.add_custom("group", torch.tensor([0, 1, 0, 1, 0, 1]), "system")
    writer.delete([1])
    assert load("s.zarr", where={"group": 1}).ids == [3, 5]


def test_a_folder_joins_stores_and_files_and_their_names_give_the_split():
    write_store("data/train.zarr", 2)
    ase.io.write("data/test.traj", ase.io.read(saved(CLEAN), ":"))
    saved(b"\0", "data/._train.xyz")
    loader = load("data")
    assert loader.ids == ["train.zarr:0", "train.zarr:1"]
    assert energies(loader.split_test()) == [-1.5, -2.5, -3.5]


def test_a_wrong_path_is_an_error():
    with pytest.raises(ConfigError, match="no file or folder"):
        load("absent.xyz")
    with pytest.raises(DataError, match="is no Zarr store"):
        load(".")


def test_corrupted_neighbour_lists_are_damage_unless_they_are_to_be_ignored():
    path = shared_data("atomic") / "atomic_appended.zarr"
    with pytest.raises(DamagedRecordError, match=r"atomic_appended\.zarr, sample 2"):
        energies(load(path))
    assert load(path, on_error="skip").ids == [0, 1]
    assert load(path, check_neighbors=False).ids == [0, 1, 2, 3, 4]
    assert load(path, check_neighbors=False, neighbors="stored", on_error="skip").ids == [0, 1]
    run("check", "data_loader=atomic", f"data_loader.args.data_dir={path}", "deep=true").refused(
        "damaged: 3"
    )


def test_stored_lists_give_the_lengths_that_the_store_recorded():
    inputs = ["atomic_numbers", "edge_vectors", "edge_length"]
    path = shared_data("atomic") / "atomic.zarr"
    (batch,) = load(path, inputs=inputs, neighbors="stored", cutoff=20, batch_size=200)
    np.testing.assert_allclose(batch["edge_vectors"].norm(dim=1), batch["edge_length"], rtol=1e-5)


def test_the_cache_follows_an_append():
    assert energies(load(write_store("s.zarr", 3))) == [0, 1, 2]
    AtomicDataZarrWriter("s.zarr").append(samples([7]))
    assert energies(load("s.zarr")) == [0, 1, 2, 7]


@pytest.mark.parametrize("start_method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_the_loader_meets_the_contract(start_method):
    write_store("data/a.zarr", 4)
    saved(CLEAN, "data/b.xyz")
    args = {"data_dir": "data", "inputs": ["atomic_numbers", "edges"], "batch_size": 3}
    spec = {"module": "datasets.atomic", "type": "AtomicDataLoader", "args": args}
    check_loader(spec, [start_method])
