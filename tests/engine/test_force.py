"""The main job, on synthetic experiments: from a part's settings to its force curve."""

import io
import re
import shutil
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest

from support import history, infer, read_json, read_rows, run, shared_data, train, weights
from trainrig.datasets.rddac import demo, layout
from trainrig.datasets.rddac.demo import Part

SAMPLE = [0, 500, 1002, *range(1500, 9000, 500)]


def force_alone(part):
    content, channels = io.BytesIO(), layout.TABLES["force/data"]
    with h5py.File(content, "w") as file:
        file.attrs["synthetic"] = True
        file["force/data"] = part.force().astype("f4")
        file["force"].attrs.update(columns=list(channels), units=list(channels.values()))
    return content.getvalue()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """What `make train` does, but that its parts lack the scans, which take long to write."""
    home = tmp_path_factory.mktemp("force")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(demo, "hdf5_bytes", force_alone)
        demo.write_demo(home / "data")
    result = run("train", "data_loader=rddac_force", "run_dir=run", cwd=home).ok()
    (home / "said").write_text(result.out + result.err, encoding="utf-8")
    return home / "run"


def write_parts(folder, parts):
    """Next month's parts: loose files, and a table as a German Excel saves it."""
    folder.mkdir()
    lines = ["Index;Geometry;Blankholder force;Oil type;Mean punch temp"]
    for id, part in enumerate(parts):
        (folder / f"{id:04d}.h5").write_bytes(demo.hdf5_bytes(part, (4, 4)))
        row = part.settings()
        warmth = str(row["mean_punch_temp"]).replace(".", ",")
        lines.append(
            f"{id};{row['geometry']};{row['blankholder_force']};{row['oil_type']};{warmth}"
        )
    (folder / "Januar.csv").write_text("\r\n".join([*lines, ";;;;"]), encoding="utf-8-sig")
    return folder


def test_the_demo_ends_with_its_score_its_report_and_the_next_command(trained):
    said = (trained.parent / "said").read_text(encoding="utf-8")
    scores = read_json(trained / "run.json")["scores"]["test"]
    errors = {name: metrics["mae"] for name, metrics in scores["baselines"].items()}
    caught, score, tie = said.partition("\nFaults caught: ")[2].splitlines()[:3]
    assert re.match(r"6 of 6 planted faults \(100%\)\. False alarms: \d of 66 normal", caught)
    assert score == (
        f"Score: mean absolute error {scores['metrics']['mae']:.4g} kN on 72 synthetic test "
        f"records, against baselines of {errors['mean_curve_per_setting']:.4g} kN (mean curve per "
        f"process setting) and {errors['mean_curve']:.4g} kN (overall mean curve)."
    )
    assert re.match(r"Why a tie: .*oil_type.* about the best possible", tie)
    assert re.search(r"Report: run/report.html\nNext: .* infer run=run\n", said)
    page = (trained / "report.html").read_text(encoding="utf-8")
    assert "synthetic" in page
    assert "The most anomalous records" in page


def test_the_demo_s_report_lists_the_planted_faults_and_all_are_flagged(trained):
    folder = Path(read_json(trained / "run.json")["data"]["location"])
    planted = (folder / "SYNTHETIC.txt").read_text().rpartition(": ")[2].strip().split(", ")
    page = (trained / "report.html").read_text(encoding="utf-8")
    table = page.partition("<h2>Planted faults</h2>")[2].partition("</table>")[0]
    assert sorted(re.findall(r"<tr><td>(\d+)", table)) == sorted(planted)
    assert "nearest fault" in table
    assert table.count("one load cell loses 15%") == table.count("<td>yes</td>") == 6


@pytest.mark.slow
def test_a_run_with_the_residual_score_keeps_its_threshold_and_can_start_one_with_the_detector():
    run("demo", "rddac", "data", "--records", "36").ok()
    old = train("task.args.detector=residual", "trainer.epochs=1", "report=false", to="old")
    run("infer", f"run={old}", "task.args.false_alarm_rate=0.5").refused("false_alarm_rate")
    new = train(
        f"init_from={old}", "task.args.detector=distances", "trainer.epochs=1", "report=false"
    )
    rows = read_rows(infer(new, "task.args.false_alarm_rate=0.5") / "predictions.csv")
    assert all(0 <= float(row["worst_from"]) <= float(row["worst_to"]) <= 30 for row in rows)


def test_the_model_comes_within_a_tenth_of_the_mean_curve_per_setting(trained):
    scores = read_json(infer(trained) / "metrics.json")
    baselines = {name: metrics["mae"] for name, metrics in scores["baselines"].items()}
    assert scores["metrics"]["mae"] < 1.1 * baselines["mean_curve_per_setting"]
    assert baselines["mean_curve"] > 5 * baselines["mean_curve_per_setting"]


def test_the_baseline_is_the_mean_training_curve_of_each_setting(trained):
    curves = {
        s: np.load(infer(trained, f"split={s}", to=s) / "predictions.npz")
        for s in ("train", "test")
    }
    known, tested = curves["train"], curves["test"]
    means = [known["target"][known["id"] // 500 == id // 500].mean(axis=0) for id in tested["id"]]
    found = read_json("test/metrics.json")["baselines"]["mean_curve_per_setting"]["mae"]
    assert found == pytest.approx(np.abs(means - tested["target"]).mean(), rel=1e-4)


@pytest.mark.slow
def test_new_parts_with_a_weak_load_cell_stand_out(trained, tmp_path):
    parts = [Part(n * 60 + 7, seed=1, faulty=n % 5 == 0) for n in range(150)]
    result = run(
        "infer", f"run={trained}", f"data={write_parts(tmp_path / 'new', parts)}", "out=out"
    )
    assert "training" not in result.ok().err
    rows, faulty = read_rows("out/predictions.csv"), np.array([part.faulty for part in parts])
    scores = np.array([float(row["anomaly_score"]) for row in rows])
    flagged = np.array([row["is_anomaly"] == "True" for row in rows])
    assert (scores[faulty, None] > scores[~faulty]).mean() >= 0.95  # The area under the ROC curve.
    assert flagged[faulty].all()
    assert flagged[~faulty].sum() <= 5  # Of 120 at 1%, more would happen once in 700 draws.


def test_settings_alone_get_their_expected_curves(trained):
    Path("plan").mkdir()
    header = "index,geometry,blankholder_force,oil_type,mean_punch_temp\n"
    Path("plan/plan.csv").write_text(header + "1,convex,500,fine,22\n2,convex,400,fine,22\n")
    out = infer(trained, "data=plan", "report=true")
    total_at_20_mm = np.load(out / "predictions.npz")["prediction"][:, 80, 4]
    assert total_at_20_mm[0] == pytest.approx(110.9, rel=0.02)  # The level that the demo follows.
    assert 100 < total_at_20_mm[1] < total_at_20_mm[0]
    assert read_json(out / "metrics.json")["metrics"] == {}


def test_the_sample_under_the_real_manifest_uses_14_2_2_and_counts_the_rest():
    Path("data").mkdir()
    shutil.copy(shared_data("rddac") / "metadata.json", "data")
    splits = ["train"] * 9000
    for place, id in enumerate(sorted(set(range(9000)) - set(SAMPLE))[:1796] + SAMPLE[:4]):
        splits[id] = ("val", "test")[place % 2]
    demo.write_table(Path("data/process_parameters.csv"), [*map(Part, range(9000))], splits)
    with zipfile.ZipFile("data/sample.zip", "w") as archive:
        for id in SAMPLE:
            archive.writestr(f"{id:04d}.h5", demo.hdf5_bytes(Part(id)))

    absent = "8,982 records (7,186 train, 898 val, 898 test)"
    result = run("train", "trainer.epochs=2", "report=false", "run_dir=run").ok()
    assert absent in result.err
    assert "rests on 16 training and validation records, too few" in result.err
    assert [len(ids) for ids in read_json("run/splits.json").values()] == [14, 2, 2]
    assert read_json("run/run.json")["data"]["absent"]["total"] == 8982

    shown = run("check").ok().out
    assert (
        "Records: 14 train, 2 val, 2 test\nAbsent: 8,982 (7,186 train, 898 val, 898 test)" in shown
    )
    assert re.search(r"force +target +float32 +121 x 5 +load_cell_1 \(kN\)", shown)


@pytest.mark.slow
def test_the_demo_command_writes_data_that_trains_and_spares_a_used_folder():
    run("demo", "rddac", "mine", "--records", "36").ok()
    train("data_loader.args.data_dir=mine", "trainer.epochs=1", "report=false")
    assert read_json("run/run.json")["data"]["synthetic"]
    run("demo", "rddac", "mine").refused("never overwritten")


def test_a_resume_is_exact_and_two_ranks_match_one():
    run("demo", "rddac", "data", "--records", "36").ok()
    config = ["data_loader.args.batch_size=7", "report=false"]
    whole = train(*config, "trainer.epochs=3", to="whole")
    train(*config, "trainer.epochs=1")
    run("train", "resume=run", "trainer.epochs=3").ok()
    assert weights("run") == weights(whole)
    pair = train(*config, "trainer.epochs=3", "trainer.devices=2", to="pair")
    assert history(pair)[-1] == pytest.approx(history(whole)[-1], rel=1e-3)


@pytest.mark.slow
def test_gunpoint_recordings_are_classified():
    settings = {"data_dir": shared_data("gunpoint"), "view": "series", "inputs": "[signal]"}
    settings |= {"target": "label", "validation_split": 0, "batch_size": 16}
    trained = train(
        *("data_loader=croissant", "task=classification", "model=fcn", "trainer.epochs=300"),
        *(f"data_loader.args.{key}={value}" for key, value in settings.items()),
    )
    assert read_json(trained / "run.json")["scores"]["test"]["metrics"]["accuracy"] >= 0.97
