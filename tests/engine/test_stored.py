"""What earlier releases stored must open for good. Never change the files in tests/stored.

Each run there was made on the synthetic data beside it and trained to its end. All checkpoints but
an early one were then deleted. `expected.json` holds what that release gave.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

from support import ROOT, history, infer, read_json, read_rows, run

VERSIONS = sorted((ROOT / "tests" / "stored").glob("v*"))
FORMATS = sorted((ROOT / "tests" / "stored").glob("formats-v*/*"))


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def expected(request, tmp_path):
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)
    return read_json("expected.json")


def test_a_stored_model_gives_the_predictions_that_it_gave(expected):
    rows = read_rows(infer("run/model", "data=series") / "predictions.csv")
    assert [float(row["prediction"]) for row in rows] == pytest.approx(
        expected["predictions"], rel=1e-5
    )


def test_a_stored_run_resumes_to_the_end_that_it_would_have_had(expected):
    run("train", "resume=run", "data_loader.args.data_dir=series").ok()
    assert [line["val/loss"] for line in history("run")] == pytest.approx(
        expected["val/loss"], rel=1e-4
    )


@pytest.mark.parametrize("name", ["run.json", "config.yaml", "checkpoints"])
def test_a_newer_format_is_refused(expected, name):
    path = Path("run", name)
    if name == "run.json":
        path.write_text(json.dumps(read_json(path) | {"format_version": 99}))
    elif name == "config.yaml":
        path.write_text(path.read_text().replace("format_version: 1", "format_version: 99"))
    else:
        torch.save({"format_version": 99}, max(path.iterdir()))
    run("train", "resume=run").refused(name, "version 99", "Upgrade")


@pytest.mark.parametrize("stored", FORMATS, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_each_formats_stored_run_scores_as_it_did_and_resumes(stored, tmp_path):
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    expected = read_json("expected.json")
    without_figures = ["task.args.figures=false"] * (stored.name == "nps_hits")
    out = infer("run/model", "data=data", *without_figures)
    found, rows = read_json(out / "metrics.json"), read_rows(out / "predictions.csv")
    for name, values in expected.get("columns", {}).items():
        assert [float(row[name]) for row in rows] == pytest.approx(values, rel=1e-3, abs=1e-4)
    assert found["metrics"] == pytest.approx(expected["metrics"], rel=1e-3)
    for name, scores in expected["baselines"].items():
        assert found["baselines"][name] == pytest.approx(scores, rel=1e-3)

    run("train", "resume=run", "data_loader.args.data_dir=data").ok()
    losses = [line["train/loss"] for line in history("run")]
    assert losses == pytest.approx(expected["train/loss"], rel=1e-3)
