"""Files as MACE's users have them: stress or virials, isolated atoms, and labels with gaps."""

from pathlib import Path

import ase.io
import numpy as np
import pytest
import torch

from atomic.samples import write_store
from atomic.test_loader import CLEAN, FRAMES, energies, load, saved
from trainrig.datasets.atomic import AtomicDataZarrWriter
from trainrig.datasets.atomic.loader import rattled_cell, with_neighbors
from trainrig.errors import ConfigError, DamagedRecordError, DataError
from trainrig.io.files import cache_root

ALL = ["energy", "forces", "stress"]
STRESS = [[1, 6, 5], [6, 2, 4], [5, 4, 3]]
VIRIAL = " ".join(str(-64 * value) for row in STRESS for value in row)


def lone(symbol, energy, forces=False, kind="IsolatedAtom"):
    columns, values = (":forces:R:3", " 0 0 0") if forces else ("", "")
    head = f"Properties=species:S:1:pos:R:3{columns} config_type={kind} energy={energy}"
    return f"1\n{head}\n{symbol} 0 0 0{values}\n"


@pytest.mark.parametrize(
    ("written", "args"),
    [
        ('stress="1 6 5 6 2 4 5 4 3"', {}),
        ('REF_stress="1 2 3 4 5 6"', {"stress_key": "REF_stress"}),
        ('REF_stress="_JSON [[1,6,5],[6,2,4],[5,4,3]]"', {"stress_key": "REF_stress"}),
        (f'virial="{VIRIAL}"', {}),
        (f'virials="{VIRIAL}"', {}),
        (f'stress="0 0 0 0 0 0 0 0 0" REF_virials="{VIRIAL}"', {"virials_key": "REF_virials"}),
    ],
)
def test_stress_and_virials_in_any_form_give_the_same_stress(written, args):
    (batch,) = load(saved(CLEAN.replace("kind=", f"{written} kind=")), target=ALL, **args)
    np.testing.assert_allclose(batch["stress"], [STRESS] * 3)
    assert batch["volume"].tolist() == pytest.approx([64] * 3)


def test_a_stores_virial_gives_its_stress():
    writer = AtomicDataZarrWriter(write_store("s.zarr", 2))
    writer.add_custom("cell", 4 * torch.eye(3).repeat(2, 1, 1), "system")
    writer.add_custom("virial", -64 * torch.tensor([STRESS] * 2).float(), "system")
    (batch,) = load("s.zarr", target=ALL)
    np.testing.assert_allclose(batch["stress"], [STRESS] * 2)


def test_a_missing_or_misnamed_stress_is_refused_with_the_names_that_exist():
    saved(CLEAN.replace("kind=", f'REF_virials="{VIRIAL}" kind='))
    with pytest.raises(DataError, match=r"no 'stress'.*REF_virials.*virials_key"):
        load("s.xyz", target=ALL)
    with pytest.raises(ConfigError, match="a virial is no stress"):
        load("s.xyz", target=ALL, stress_key="REF_virials")


def test_a_malformed_stress_matters_only_where_it_is_a_target():
    saved(CLEAN.replace("kind=", 'S="1 2 3 4 5 6" kind=') + FRAMES[1].replace("kind=", "S=5 kind="))
    assert len(energies(load("s.xyz", stress_key="S"))) == 4
    with pytest.raises(DamagedRecordError, match=r"frame 3.*its 'S' is"):
        energies(load("s.xyz", target=ALL, stress_key="S"))


def test_labels_that_only_some_frames_have_are_masked():
    no_energy = FRAMES[0].replace("energy=-1.5", 'stress="1 6 5 6 2 4 5 4 3"')
    no_forces = lone("Al", -2.5, kind="dimer")
    (batch,) = load(saved(no_energy + no_forces + FRAMES[2]), target=ALL, partial_labels=True)
    assert batch["energy_mask"].tolist() == [False, True, True]
    assert batch["forces_mask"].tolist() == [True, True, False, True]
    assert batch["stress_mask"].tolist() == [True, False, False]
    with pytest.raises(DamagedRecordError, match=r"frame 3.*has no 'energy'"):
        energies(load(saved(CLEAN + "1\n\nCu 0 0 0\n"), partial_labels=True))


@pytest.mark.parametrize("forces", [True, False])
def test_isolated_atoms_give_their_energies_and_neither_train_nor_hide_columns(forces):
    atoms = lone("Cu", -0.25, forces) + lone("Au", -0.5, forces, "isolated_atom")
    loader = load(saved(atoms + CLEAN), isolated_atoms=True, where={"kind": "bulk"})
    assert loader.ids == [2, 4]
    assert dict(loader.fields["energy"].constants) == {"Cu": -0.25, "Au": -0.5}


def test_a_file_of_isolated_atoms_leaves_a_folders_split_as_it_is():
    Path("data").mkdir()
    for name, text in {"E0s": lone("Cu", -0.25), "test": FRAMES[0], "train": CLEAN}.items():
        saved(text, f"data/{name}.xyz")
    loader = load("data", isolated_atoms=True)
    assert (len(loader.ids), loader.split_test().ids) == (3, ["test.xyz:0"])


@pytest.mark.parametrize(
    ("second", "message"),
    [(lone("Cu", -0.3), r"-0.25 eV in .*frame 0.*-0.3 eV"), (lone("Au", "nan"), "finite 'energy'")],
)
def test_isolated_atoms_that_disagree_or_lack_an_energy_are_refused(second, message):
    with pytest.raises(DataError, match=message):
        load(saved(lone("Cu", -0.25) + second + CLEAN), isolated_atoms=True)


def test_a_file_is_parsed_once_until_it_or_its_entry_changes(monkeypatch):
    parses, read = [], ase.io.read
    monkeypatch.setattr(ase.io, "read", lambda *a, **k: parses.append(1) or read(*a, **k))
    before = set(cache_root().glob("unpacked/structures-*.bin"))
    saved(CLEAN + FRAMES[1].replace("Al", "Zz"))
    for _ in range(2):
        loader = load("s.xyz", on_error="skip", where={"kind": "bulk"})
        assert (energies(loader), len(parses)) == ([-1.5, -3.5], 4)
    (entry,) = set(cache_root().glob("unpacked/structures-*.bin")) - before
    entry.write_bytes(entry.read_bytes().replace(np.float64(-1.5).tobytes(), bytes(8)))
    assert energies(load("s.xyz", on_error="skip")) == [-1.5, -2.5, -3.5]
    assert energies(load(saved(CLEAN.replace("-1.5", "-7.5")))) == [-7.5, -2.5, -3.5]
    load("s.xyz", cache=False)
    assert len(parses) == 4 + 4 + 3 + 3


def test_a_label_of_weight_0_is_a_placeholder_and_does_not_train():
    path = saved(CLEAN.replace("kind=", "config_forces_weight=0 kind=", 1))
    (batch,) = load(path, partial_labels=True)
    assert batch["forces_mask"].tolist() == (batch["batch_idx"] > 0).tolist()
    with pytest.raises(DamagedRecordError, match=r"frame 0.*config_weight is 0"):
        len(load(saved(CLEAN.replace("kind=", "config_weight=0 kind=", 1))))


def test_a_store_that_lacks_a_chunk_of_labels_is_not_trained_on():
    write_store("s.zarr", 4, {"core": {"chunk_size": 2}})
    Path("s.zarr/core/energy/c/1/0").unlink()
    with pytest.raises(DataError, match=r"lacks chunk files of energy.*allow_missing_chunks"):
        load("s.zarr")
    assert energies(load("s.zarr", allow_missing_chunks=True)) == [0, 1, 0, 0]


def test_stored_lists_that_stop_short_of_the_cutoff_are_refused():
    AtomicDataZarrWriter("s.zarr").write([with_neighbors(rattled_cell(0))])
    load("s.zarr", target=None, neighbors="stored", cutoff=5).warn_of_traps()
    with pytest.raises(DataError, match=r"ordered pairs within 6 Å.*neighbors=build"):
        load("s.zarr", target=None, neighbors="stored", cutoff=6).warn_of_traps()
