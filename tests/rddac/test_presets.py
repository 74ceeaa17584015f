"""The presets, from the command line, on synthetic data."""

import csv

import h5py
import numpy as np
import pytest
from safetensors.numpy import load_file

from croissant.published import part_bytes, stored, table_row, write_rddac, write_zip
from support import infer, read_json, read_rows, run, train
from trainrig import build_loader
from trainrig.config.compose import compose_training
from trainrig.config.overrides import parse_overrides

IDS = [block + turn for block in range(0, 9000, 500) for turn in (0, 8, 9)] + [450]
TRAINING = [id for id in IDS if table_row(id)["split"] == "train"]
SHARING_RUNS = "data_loader.args.allow_leaks=true"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return f"data_loader.args.data_dir={write_rddac(tmp_path_factory.mktemp('parts'), IDS)}"


@pytest.mark.slow
def test_the_oil_experiment_sees_only_forces_and_warns_if_asked_to_share_runs(data):
    trained = train("experiment=rddac_oil", data, "trainer.epochs=2", SHARING_RUNS)
    recipe = read_json(trained / "model" / "model.json")["recipe"]
    (force,) = (field for field in recipe["fields"] if field["name"] in recipe["inputs"])
    assert force["channels"] == [*(f"load_cell_{n}" for n in (1, 2, 3, 4)), "total_force"]
    assert "Every production run feeds all three splits" in (trained / "report.html").read_text()
    rows = read_rows(infer(trained) / "predictions.csv")
    assert [int(row["id"]) for row in rows] == [
        id for id in IDS if table_row(id)["split"] == "test"
    ]
    assert all(row["target"] == table_row(int(row["id"]))["oil_type"] for row in rows)


@pytest.mark.parametrize(
    ("preset", "target"),
    [("experiment=rddac_oil", "oil_type"), ("data_loader=rddac_scan", "blankholder_force")],
)
def test_a_preset_for_a_process_parameter_keeps_each_run_on_one_side(data, preset, target):
    config = compose_training(None, parse_overrides([preset, data])).settings()
    loader = build_loader(config["data_loader"])
    splits = [loader.source.ids[indices].tolist() for indices in loader.assigned.values()]
    runs = [{id // 500 for id in ids} for ids in splits]
    assert list(map(len, runs)) == [12, 3, 3] and len(set.union(*runs)) == 18
    assert [len({table_row(id)[target] for id in ids}) for ids in splits] == [3, 3, 3]


def test_split_by_keeps_production_runs_apart_and_a_leaking_input_is_named(data):
    args = "split_by=category test_split=0.17 validation_split=0.2 inputs=[force,mean_punch_temp]"
    overrides = [f"data_loader.args.{arg}" for arg in args.split()]
    trained = train("experiment=rddac_oil", data, *overrides, "trainer.epochs=1", "report=false")
    runs = [{id // 500 for id in ids} for ids in read_json(trained / "splits.json").values()]
    assert all(runs) and sum(map(len, runs)) == len(set.union(*runs))
    warnings = str(read_json(trained / "run.json")["warnings"])
    assert "Every production run" not in warnings and "target: mean_punch_temp" in warnings


def test_the_thickness_preset_counts_parts_without_oil_and_scores_new_parts(data, tmp_path):
    trained = train("data_loader=rddac_thickness", data, "trainer.epochs=2")
    lacking = [id for id in IDS if not table_row(id)["has_oil"]]
    assert f"Left out {len(lacking)} part" in (trained / "report.html").read_text()
    used = [id for ids in read_json(trained / "splits.json").values() for id in ids]
    assert sorted(used + lacking) == sorted(IDS)
    # The mean is that of the measurements, which one error code would pull far down.
    sheets = [stored(id, "sheet_thickness/data")[-200:, 1] for id in TRAINING if id in used]
    offsets = load_file(trained / "model" / "weights.safetensors")["scaling.3.offset"]
    assert np.min(sheets) < 0
    assert offsets == pytest.approx(np.mean(sheets, where=np.greater(sheets, 0)), abs=0.01)

    write_zip(tmp_path / "new" / "parts.zip", {"20000.h5": part_bytes(7)})
    with (tmp_path / "new" / "parts.csv").open("w") as file:
        header = ["id", "geometry", "blankholder_force", "oil_type"]
        csv.writer(file).writerows([header, [20000, "concave", 100, "coarse"]])
    (row,) = read_rows(infer(trained, "data=new") / "predictions.csv")
    total = stored(7)[:, 7]
    assert float(row["target"]) == pytest.approx(total.max() - total[:100].mean(), abs=0.1)


@pytest.mark.slow
def test_the_scan_preset_learns_with_pixels_without_a_return_masked(data):
    trained = train("data_loader=rddac_scan", data, "trainer.epochs=25", SHARING_RUNS)
    assert "Left out 1 part without pointcloud" in (trained / "report.html").read_text()
    scans = np.array([stored(id, "pointcloud/op10/z") for id in TRAINING if id != 450], float)
    weights = load_file(trained / "model" / "weights.safetensors")
    assert weights["scaling.0.offset"] == pytest.approx(scans[scans != 0].mean())
    assert weights["scaling.0.scale"] == pytest.approx(scans[scans != 0].std())
    scores = read_json(infer(trained) / "metrics.json")
    assert scores["metrics"]["mae"] < scores["baselines"]["mean"]["mae"] / 2


def test_a_config_defines_a_view_and_its_padding_counts_in_no_metric(data, tmp_path):
    (tmp_path / "own.yaml").write_text("""
defaults: [{data_loader: croissant}, {model: mlp}]
report: false
trainer: {epochs: 1}
data_loader:
  module: datasets.rddac
  type: RDDACDataLoader
  args:
    view: {start: [force_data, 0], sheet: sheet_thickness_data}
    inputs: [start]
    target: sheet
    variable_length: pad
    length: 400
""")
    out = infer(train("-c", "own.yaml", data))
    rows = [stored(id, "sheet_thickness/data") for id in read_json("run/splits.json")["test"]]
    with np.load(out / "predictions.npz") as arrays:
        errors = [abs(p[: len(t)] - t) for p, t in zip(arrays["prediction"], rows, strict=True)]
    mae = read_json(out / "metrics.json")["metrics"]["mae"]
    # The channels differ in unit, so plain mae is the first one's.
    assert mae == pytest.approx(np.concatenate(errors)[:, 0].mean(), rel=1e-4)


def test_only_the_deep_check_finds_a_flipped_bit_that_the_view_does_not_read(tmp_path):
    folder, path = write_rddac(tmp_path / "data", [0, 500], [0, 500, 1500]), tmp_path / "1500.h5"
    path.write_bytes(part_bytes(1500))
    with h5py.File(path, "r+") as file:
        file["ballast"] = np.full(1_000_000, ord("a"), "u1")
    archive = write_zip(folder / "large.zip", {path.name: path.read_bytes()})
    archive.write_bytes(archive.read_bytes().replace(b"a" * 99, b"c" + b"a" * 98, 1))
    run("check").ok()
    run("check", "deep=true").refused("1500.h5", "large.zip", "CRC")
