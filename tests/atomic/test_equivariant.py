"""`model=auto` on structures, the physics of its potential, and the ASE calculator."""

import itertools
import shutil
from pathlib import Path

import ase.io
import numpy as np
import pytest
import torch
import yaml
from ase import Atoms
from ase.build import bulk
from ase.calculators.calculator import PropertyNotImplementedError
from ase.calculators.emt import EMT
from ase.calculators.fd import calculate_numerical_forces, calculate_numerical_stress
from ase.calculators.singlepoint import SinglePointCalculator
from scipy.spatial.transform import Rotation

import trainrig
from support import read_json, read_rows, run
from trainrig.datasets.atomic import AtomicData, Calculator
from trainrig.datasets.atomic.loader import rattled_cell
from trainrig.errors import ConfigError, DataError
from trainrig.models import EquivariantPotential
from trainrig.optimizers import SOAP

STORED = Path(__file__).parents[1] / "stored"
ISOLATED = {"Al": -10.0, "Ni": -200.0, "Cu": -300.0, "Au": -4000.0}


def labelled(atoms, without=None):
    """EMT's labels, on top of made-up energies of the isolated atoms."""
    atoms.calc = EMT()
    energy = atoms.get_potential_energy() + sum(ISOLATED[s] - 3 for s in atoms.symbols)
    labels = {"energy": energy, "forces": atoms.get_forces(), "stress": atoms.get_stress()}
    labels.pop(without, None)
    atoms.calc = SinglePointCalculator(atoms, **labels)
    return atoms


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run on isolated atoms, and on small cells of which three in four lack one label."""
    folder = tmp_path_factory.mktemp("equivariant")
    cells = [atoms for atoms in map(rattled_cell, range(60)) if len(atoms) <= 8][:16]
    gaps = itertools.cycle([None, "energy", "forces", "stress"])
    lone = [
        Atoms(s, info={"config_type": "IsolatedAtom", "energy": e}) for s, e in ISOLATED.items()
    ]
    ase.io.write(folder / "train.xyz", [*lone, *map(labelled, cells, gaps)])
    args = [f"data_dir={folder / 'train.xyz'}", "target=[energy,forces,stress]", "batch_size=8"]
    run(
        "train",
        *("data_loader=atomic", "model.args.width=8", f"run_dir={folder / 'run'}"),
        *(f"data_loader.args.{arg}" for arg in args),
        *("trainer.epochs=3", "trainer.threads=1", "optimizer.args.refresh=2"),
        *("trainer.checkpoint_every_steps=1", "trainer.keep_checkpoints=9"),
    ).ok()
    return folder / "run"


@pytest.fixture(scope="module")
def calculator(trained):
    return Calculator(trained)


@pytest.fixture
def alloy(calculator):
    """Four atoms in a skewed cell that is smaller than the cutoff."""
    atoms = bulk("Cu", a=3.8, cubic=True)
    atoms.symbols = ["Cu", "Au", "Al", "Ni"]
    atoms.set_cell(atoms.cell + np.triu(np.full((3, 3), 0.2)), scale_atoms=True)
    atoms.rattle(0.15, seed=1)
    atoms.calc = calculator
    return atoms


def results(atoms, calculator):
    atoms.calc = calculator
    return atoms.get_potential_energy(), atoms.get_forces(), atoms.get_stress(voigt=False)


def test_auto_chooses_the_equivariant_potential_and_the_users_settings_win(trained):
    config = yaml.safe_load((trained / "config.yaml").read_text(encoding="utf-8"))
    assert (config["model"]["type"], config["optimizer"]["type"]) == (
        "EquivariantPotential",
        "SOAP",
    )
    assert (config["model"]["args"]["width"], config["trainer"]["epochs"]) == (8, 3)


@pytest.mark.parametrize("mirror", [1, -1])
def test_results_follow_a_rotation_translation_and_permutation(calculator, alloy, mirror):
    energy, forces, stress = results(alloy, calculator)
    turn, order = mirror * Rotation.from_euler("xyz", [0.3, 1.1, -2]).as_matrix(), [2, 0, 3, 1]
    moved = alloy[order]
    moved.set_cell(moved.cell @ turn)
    moved.positions = moved.positions @ turn + [1000.3, -17, 0.5]
    found = results(moved, calculator)
    assert found[0] == pytest.approx(energy, abs=1e-5)
    np.testing.assert_allclose(found[1], forces[order] @ turn, atol=1e-3 * np.abs(forces).max())
    np.testing.assert_allclose(found[2], turn.T @ stress @ turn, atol=1e-3 * np.abs(stress).max())


def test_a_supercell_has_twice_the_energy_and_the_same_forces_and_stress(calculator, alloy):
    once, twice = results(alloy, calculator), results(alloy.repeat((1, 2, 1)), calculator)
    assert twice[0] == pytest.approx(2 * once[0], abs=1e-5)
    np.testing.assert_allclose(twice[1], np.tile(once[1], (2, 1)), atol=1e-5)
    np.testing.assert_allclose(twice[2], once[2], atol=1e-6)


@pytest.mark.parametrize("stored", [False, True], ids=["new", "released, without stress"])
def test_forces_and_stress_match_finite_differences(alloy, stored):
    if stored:
        alloy.calc = Calculator(STORED / "formats-v1/atomic/run")
        alloy.symbols = "HLiHBe"
    for found, expected in (
        (alloy.get_forces(), calculate_numerical_forces(alloy, 0.004)),
        (alloy.get_stress(), calculate_numerical_stress(alloy, 0.002)),
    ):
        np.testing.assert_allclose(found, expected, atol=0.01 * np.abs(expected).max())
        assert np.abs(expected).max() > 1e-5


def test_the_potential_sees_an_angle_whose_far_side_is_beyond_the_cutoff():
    torch.manual_seed(0)
    model, edges = EquivariantPotential(8), torch.tensor([[0, 1], [0, 2], [1, 0], [2, 0]])

    def energy(angle):
        arms = 0.6 * torch.tensor([[1, 0, 0], [np.cos(angle), np.sin(angle), 0]]).float()
        return model(torch.tensor([8, 1, 1]), edges, torch.cat([arms, -arms])).sum().item()

    assert abs(energy(2.2) - energy(3.0)) > 1e-5  # A hundred times the rounding error.


@pytest.mark.parametrize("degree", [1, 2, 3, 4])
def test_an_edge_fades_out_smoothly_at_the_cutoff(degree):
    torch.manual_seed(0)
    model, numbers = EquivariantPotential(8, degree=degree), torch.tensor([8, 1, 1])
    edges = torch.tensor([[0, 1], [1, 0], [0, 2], [2, 0]])
    vectors = torch.tensor([[0.2, 0, 0], [-0.2, 0, 0], [0, 0.9999, 0], [0, -0.9999, 0]])
    near = model(numbers, edges, vectors.requires_grad_())
    torch.testing.assert_close(near, model(numbers, edges[:2], vectors[:2]))
    pull = torch.autograd.grad(near.sum(), vectors)[0].abs()
    assert pull[2:].max() < 1e-4 * pull[:2].max()


def test_isolated_atoms_set_the_references_do_not_train_and_are_predicted_exactly(trained):
    splits = read_json(trained / "splits.json")
    assert sorted(splits["train"] + splits["val"]) == list(range(4, 20))
    run("infer", f"run={trained}", f"data={trained.parent / 'train.xyz'}", "out=out").ok()
    rows, frames = read_rows("out/predictions.csv"), ase.io.read(trained.parent / "train.xyz", ":")
    assert [float(row["prediction"]) for row in rows[:4]] == list(ISOLATED.values())
    expected = [sum(ISOLATED[symbol] for symbol in atoms.symbols) for atoms in frames]
    assert [float(row["reference_energy"]) for row in rows] == pytest.approx(expected)

    # Only the labels that exist are scored, and the binding energy of 3 eV is accounted for.
    scores = read_json("out/metrics.json")["metrics"]
    assert scores["energy_mae"] < 0.5
    with np.load("out/predictions.npz") as arrays:
        known = [at for at, atoms in enumerate(frames) if "stress" in atoms.calc.results]
        true = np.array([frames[at].get_stress(voigt=False) for at in known])
        assert scores["stress_mae"] == pytest.approx(
            np.abs(arrays["prediction_stress"][known] - true).mean()
        )
        assert np.isnan(np.delete(arrays["target_stress"], known, axis=0)).all()
        misses = arrays["prediction_forces"] - arrays["target_forces"]
        assert scores["force_mae"] == pytest.approx(np.nanmean(np.abs(misses)), rel=1e-5)
    assert [row["target"] == "" for row in rows[4:8]] == [False, True, False, False]
    assert "eV/Å³" in Path("out/report.html").read_text(encoding="utf-8")


def test_a_label_that_a_structure_lacks_adds_nothing_to_the_loss(trained, alloy):
    predictor = trainrig.load_model(trained)
    batch = predictor.collate([predictor.prepare(AtomicData.from_atoms(labelled(alloy)))])
    losses = []
    for name in ("energy", "forces", "stress"):
        losses.append(predictor.task.loss(predictor(batch), batch)[0].item())
        batch[f"{name}_mask"][:] = False
    assert losses[0] > losses[1] > losses[2] > 0
    assert predictor.task.loss(predictor(batch), batch)[0].item() == 0


def test_the_calculator_agrees_with_predict_and_refuses_what_it_cannot_give(trained, alloy):
    outputs = trainrig.load_model(trained).predict([alloy, Atoms("Cu2", [[0, 0, 0], [0, 0, 2]])])
    assert alloy.get_potential_energy() == pytest.approx(outputs["prediction"][0], abs=1e-5)
    stress = alloy.get_stress(voigt=False)
    np.testing.assert_allclose(outputs["prediction_stress"][0], stress, atol=1e-6)
    assert np.isnan(outputs["prediction_stress"][1]).all()
    with pytest.raises(PropertyNotImplementedError):
        Atoms("Cu", calculator=alloy.calc).get_stress()
    with pytest.raises(DataError, match="has Pt"):
        Atoms("Pt", calculator=alloy.calc).get_forces()
    with pytest.raises(ConfigError, match="is no potential"):
        Calculator(STORED / "formats-v1/bids/run")


def test_resume_is_exact_between_two_renewals_of_the_optimizers_bases(trained):
    shutil.copytree(trained, "run")
    shutil.rmtree("run/model")
    for path in sorted(Path("run/checkpoints").iterdir())[4:]:
        path.unlink()
    run("train", "resume=run", "report=false").ok()
    assert read_json("run/run.json")["resumes"][0]["step"] == 3
    found, expected = (
        Path(at, "model/weights.safetensors").read_bytes() for at in ("run", trained)
    )
    assert found == expected


def test_soap_solves_an_ill_conditioned_fit_that_adam_does_not():
    torch.manual_seed(0)
    inputs = torch.logspace(0, -2, 8)[:, None] * torch.linalg.qr(torch.randn(8, 8))[0]
    true, errors = torch.randn(8, 8), {}
    for kind in (SOAP, torch.optim.Adam):
        weights = torch.zeros(8, 8, requires_grad=True)
        optimizer = kind([weights], lr=0.1)
        for step in range(300):
            optimizer.param_groups[0]["lr"] = 0.1 * (1 - step / 300)
            weights.grad = inputs.T @ inputs @ (weights.detach() - true)
            optimizer.step()
        errors[kind] = (weights - true).norm().item()
    assert errors[SOAP] < errors[torch.optim.Adam] / 5
