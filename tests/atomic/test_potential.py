"""Training energies and forces, and the physics that the trained model must obey."""

import itertools
import shutil
from pathlib import Path

import ase.io
import numpy as np
import pytest
import safetensors.torch
import torch
from ase import Atoms
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.neighborlist import neighbor_list
from scipy.spatial.transform import Rotation

import trainrig
from atomic.samples import open_dataset
from support import Command, read_json, read_rows, run, shared_data
from trainrig.datasets.atomic import AtomicData, AtomicDataZarrWriter, Calculator, Neighbors
from trainrig.datasets.atomic.loader import rattled_cell, with_neighbors, write_demo
from trainrig.errors import DataError

TINY = ["data_loader=atomic", "model=potential", "model.args.width=8"]
TINY += ["trainer.epochs=2", "trainer.threads=1"]


def labelled(atoms):
    atoms.calc = EMT()
    atoms.get_forces()
    return atoms


def weights(folder):
    return Path(folder, "model/weights.safetensors").read_bytes()


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("atomic") / "demo"
    write_demo(folder, records=20)
    return folder


@pytest.fixture(scope="module")
def settings(demo):
    saving = ["trainer.checkpoint_every_steps=1", "trainer.keep_checkpoints=9"]
    return [*TINY, *saving, f"data_loader.args.data_dir={demo}"]


@pytest.fixture(scope="module")
def trained(demo, settings):
    run("train", *settings, f"run_dir={demo.parent / 'run'}").ok()
    return demo.parent / "run"


@pytest.fixture(scope="module")
def predict(trained):
    predictor = trainrig.load_model(trained)

    def predict(structure):
        outputs = predictor.predict([structure])
        return outputs["prediction"][0], outputs["prediction_forces"][0]

    return predict


@pytest.fixture
def alloy():
    """Four atoms in a cell that is smaller than the cutoff."""
    atoms = bulk("Cu", a=3.8, cubic=True)
    atoms.symbols = ["Cu", "Au", "Al", "Ni"]
    atoms.rattle(0.15, seed=1)
    return atoms


def test_energy_is_invariant_and_forces_follow_a_rotation_shift_and_permutation(predict, alloy):
    energy, forces = predict(alloy)
    turn, order = Rotation.from_euler("xyz", [0.3, 1.1, -2]).as_matrix(), [2, 0, 3, 1]
    moved = alloy[order]
    moved.set_cell(moved.cell @ turn)
    moved.positions = moved.positions @ turn + [1000.3, -17, 0.5]
    assert predict(moved)[0] == pytest.approx(energy, abs=1e-5)
    np.testing.assert_allclose(predict(moved)[1], forces[order] @ turn, atol=1e-5)
    assert np.abs(forces).max() > 1e-3


def test_energy_doubles_with_a_doubled_cell(predict, alloy):
    (energy, forces), (double, repeated) = predict(alloy), predict(alloy.repeat((1, 2, 1)))
    assert double == pytest.approx(2 * energy, abs=1e-5)
    np.testing.assert_allclose(repeated, np.tile(forces, (2, 1)), atol=1e-5)


def test_forces_match_finite_differences(predict, alloy):
    step, slopes = 0.02, np.zeros((4, 3))
    for at, sign in itertools.product(np.ndindex(4, 3), (1, -1)):
        moved = alloy.copy()
        moved.positions[at] += sign * step
        slopes[at] += sign * predict(moved)[0] / (2 * step)
    np.testing.assert_allclose(predict(alloy)[1], -slopes, atol=0.01 * np.abs(slopes).max())


def test_a_pair_at_the_cutoff_fades_into_two_lone_atoms(predict):
    energy, forces = predict(Atoms("Cu2", [[0, 0, 0], [0, 0, 4.9999]]))
    lone, none = predict(Atoms("Cu"))
    assert energy == pytest.approx(2 * lone, abs=1e-5)
    assert np.abs(forces).max() < 1e-4
    assert none.tolist() == [[0, 0, 0]]


@pytest.mark.parametrize("pbc", [True, False, [True, False, True]])
def test_edges_are_all_the_periodic_images_that_ase_finds(pbc):
    atoms = bulk("Cu").repeat((2, 1, 1))
    atoms.positions += [[0.1, 9, 0], [-5, 9.3, 2]]
    atoms.pbc = pbc
    record = {"atomic_numbers": atoms.numbers, "positions": atoms.positions}
    graph = Neighbors(9.0)(record | {"cell": atoms.cell.array, "pbc": atoms.pbc}, {})
    first, second, vectors = neighbor_list("ijD", atoms, 9.0)
    found, expected = (
        sorted(np.round(np.column_stack(columns), 6).tolist())
        for columns in ([graph["edges"], graph["edge_vectors"]], [first, second, vectors])
    )
    assert found == expected != []


def test_predict_takes_atoms_atomic_data_and_dicts_alike(trained, alloy):
    given = {"atomic_numbers": alloy.numbers, "positions": alloy.positions, "cell": alloy.cell}
    outputs = trainrig.load_model(trained).predict(
        [alloy, AtomicData.from_atoms(alloy), given, Atoms("Ni")]
    )
    assert outputs["prediction"][:3] == pytest.approx([outputs["prediction"][0]] * 3, abs=1e-5)
    assert [len(forces) for forces in outputs["prediction_forces"]] == [4, 4, 4, 1]


@pytest.mark.parametrize(
    ("structure", "message"),
    [
        (bulk("Pt"), "has Pt, which no training structure had. The model knows: Al, Ni, Cu, Au"),
        (Atoms("Cu2"), "atoms 0 and 1 lie on top of each other"),
        (bulk("Cu", a=0.36), "Are its lengths in Å"),
        (Atoms("Cu", pbc=True), "cell is missing or flat"),
        (Atoms("Cu", [[np.nan, 0, 0]]), "'positions' is NaN"),
        (Atoms("X"), "atomic number 0"),
        (Atoms(), "0 atoms"),
    ],
)
def test_a_structure_that_cannot_be_predicted_is_refused(predict, structure, message):
    with pytest.raises(DataError, match=message):
        predict(structure)


def test_reference_energies_and_the_force_scale_come_from_training_records_only(demo, trained):
    training = [data for data, _ in open_dataset(demo / "train.zarr")]
    shares = [[(d.atomic_numbers == z).double().mean() for z in (13, 28, 29, 79)] for d in training]
    energies = [data.energy.item() / data.num_nodes for data in training]
    expected = np.linalg.lstsq(np.array(shares), energies, rcond=None)[0]
    scalers = trainrig.load_model(trained).scaling.by_name
    assert list(scalers["energy"].fitted["eV"].values()) == pytest.approx(expected)
    forces = torch.cat([data.forces for data in training]).double()
    assert scalers["forces"].scale.item() == pytest.approx(forces.square().mean().sqrt().item())


def test_the_report_says_synthetic_and_shows_both_baselines(trained):
    page = (trained / "report.html").read_text(encoding="utf-8")
    for words in (
        "synthetic",
        "Energy per atom",
        "eV/atom",
        "eV/Å",
        "reference energies",
        "zero forces",
    ):
        assert words in page
    assert read_json(trained / "splits.json")["test"] == ["test.zarr:0", "test.zarr:1"]


def test_a_model_alone_scores_an_xyz_file_in_the_datas_units(trained, predict):
    structures = [labelled(rattled_cell(number, seed=5)) for number in range(3)]
    ase.io.write("new.xyz", structures)
    shutil.copytree(trained / "model", "alone")
    run("infer", "run=alone", "data=new.xyz", "out=out", "report=false").ok()
    energies, forces = zip(*map(predict, structures), strict=True)
    rows = read_rows("out/predictions.csv")
    assert [float(row["prediction"]) for row in rows] == pytest.approx(energies, abs=1e-4)
    with np.load("out/predictions.npz") as arrays:
        np.testing.assert_allclose(arrays["prediction_forces"], np.concatenate(forces), atol=1e-5)
    true = np.concatenate([atoms.get_forces() for atoms in structures])
    misses = [
        (e - a.get_potential_energy()) / len(a) for e, a in zip(energies, structures, strict=True)
    ]
    scores = read_json("out/metrics.json")
    assert scores["metrics"]["energy_mae"] == pytest.approx(np.abs(misses).mean(), rel=1e-3)
    assert scores["metrics"]["force_mae"] == pytest.approx(
        np.abs(np.concatenate(forces) - true).mean(), rel=1e-3
    )
    assert scores["baselines"]["zero_forces"]["force_mae"] == pytest.approx(np.abs(true).mean())


def test_inference_needs_no_labels_and_names_an_unseen_element(trained):
    ase.io.write("plain.cif", bulk("Cu"))
    run("infer", f"run={trained}", "data=plain.cif", "out=out").ok()
    assert read_json("out/metrics.json")["metrics"] == {}
    ase.io.write("other.xyz", [bulk("Cu"), bulk("Ag")])
    run("infer", f"run={trained}", "data=other.xyz").refused("Structure 1 has Ag")
    run("infer", f"run={trained}", "data_loader.args.cutoff=4").refused("cutoff", "settled")


def test_an_element_that_only_validation_has_stops_the_run_before_it_trains():
    Path("data").mkdir()
    ase.io.write("data/train.xyz", [labelled(bulk("Cu"))] * 2)
    ase.io.write("data/valid.xyz", labelled(bulk("Ag")))
    result = run("train", *TINY).refused("Ag (structure valid.xyz:0)")
    assert "epoch" not in result.out


def test_stored_neighbour_lists_train_the_same_model_as_built_ones(settings, trained, alloy):
    run("train", *settings, "data_loader.args.neighbors=stored", "run_dir=run", "report=false").ok()
    stored, built = (trainrig.load_model(folder) for folder in ("run", trained))
    expected = built.predict([alloy])["prediction"]
    assert stored.predict([with_neighbors(alloy)])["prediction"] == pytest.approx(
        expected, abs=1e-4
    )
    with pytest.raises(DataError, match="lacks neighbor_list"):
        stored.predict([alloy])
    assert Calculator("run").get_potential_energy(alloy) == pytest.approx(expected[0], abs=1e-4)


@pytest.mark.slow
def test_a_real_store_of_molecules_trains_on_energies_alone():
    data = f"data_loader.args.data_dir={shared_data('atomic') / 'atomic.zarr'}"
    only = ["data_loader.args.target=energy", "data_loader.args.validation_split=0"]
    result = run("train", *TINY, data, *only, "data_loader.args.batch_size=82", "report=false").ok()
    assert "Score: mean absolute error of energies" in result.out
    assert "164 train" in result.out


def test_resume_is_exact(trained):
    shutil.copytree(trained, "run")
    shutil.rmtree("run/model")
    for path in sorted(Path("run/checkpoints").iterdir())[2:]:
        path.unlink()
    run("train", "resume=run", "report=false").ok()
    assert read_json("run/run.json")["resumes"][0]["step"] == 1
    assert weights("run") == weights(trained)


@pytest.mark.slow
def test_two_ranks_train_as_one_does(settings, trained):
    run("train", *settings, "trainer.devices=2", "run_dir=run", "report=false").ok()
    found, expected = (safetensors.torch.load(weights(folder)) for folder in ("run", trained))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


def test_demo_cells_are_half_alloys_of_4_to_32_atoms():
    cells = [rattled_cell(number) for number in range(60)]
    assert sum(len(set(atoms.numbers)) > 1 for atoms in cells) == 30
    assert (min(map(len, cells)), max(map(len, cells))) == (4, 32)
    assert {symbol for atoms in cells for symbol in atoms.symbols} == {"Cu", "Al", "Ni", "Au"}


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_preset_learns_the_demo():
    Command("train", "data_loader=atomic", "model=potential", "run_dir=run").finish(1100).ok()
    scores = read_json("run/run.json")["scores"]["test"]
    assert scores["records"] == 100
    assert scores["metrics"]["force_mae"] <= scores["baselines"]["zero_forces"]["force_mae"] / 40
    assert scores["metrics"]["energy_mae"] <= 0.005


def test_the_calculator_calculates_again_when_only_info_or_arrays_change():
    Path("charged.py").write_text("""
import torch
class Charged(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(()))
    def forward(self, numbers, edges, vectors, charges, spin):
        return self.gain * charges.ravel() * spin.mean() + 0 * vectors.sum()
""")
    writer = AtomicDataZarrWriter("s.zarr")
    cell = AtomicData.from_atoms(labelled(rattled_cell(0)))
    writer.write([cell.replace(charges=torch.ones(cell.num_nodes), spin=torch.ones(1, 1))])
    args = "data_dir:s.zarr,inputs:[atomic_numbers,edges,edge_vectors,cutoff,charges,spin]"
    own = ["model={module:charged,type:Charged}", f"data_loader.args={{{args}}}"]
    run("train", "data_loader=atomic", *own, "trainer.epochs=1", "report=false", "run_dir=run").ok()

    atoms = rattled_cell(0)
    atoms.calc = Calculator("run", trust=True)
    atoms.info["spin"], atoms.arrays["charges"] = [0.0], np.ones(len(atoms))
    reference = atoms.get_potential_energy()
    atoms.info["spin"] = [1.0]
    rise = atoms.get_potential_energy() - reference
    atoms.arrays["charges"] *= 3
    assert rise > 0.1
    assert atoms.get_potential_energy() - reference == pytest.approx(3 * rise, rel=1e-4)


def test_a_value_per_structure_that_the_model_would_never_see_is_refused():
    frame = "2\nProperties=species:S:1:pos:R:3:forces:R:3 energy={0} heat={0}\n"
    frame += "H 0 0 0 0 0 1\nH 0 0 0.{0} 0 0 -1\n"
    Path("hot.xyz").write_text("".join(map(frame.format, range(6, 10))))
    args = "{data_dir:hot.xyz,inputs:[atomic_numbers,edges,edge_vectors,cutoff,heat]}"
    run("train", "data_loader=atomic", f"data_loader.args={args}").refused("per structure", "heat")
