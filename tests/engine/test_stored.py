"""What earlier releases stored must open for good. Never change the files in tests/stored.

Each run there was made on the synthetic data beside it and trained to its end. All checkpoints but
an early one were then deleted. `expected.json` and `inference/` hold what that release gave.
A name that ends in v1 is of the first release, one in v2 of the second, and so on. Those in
`models-v*` are finished models alone, with what they predicted.
"""

import hashlib
import json
import re
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from torch.backends.cpu import get_cpu_capability

from support import ROOT, history, infer, read_json, read_rows, run, train
from trainrig import load_model
from trainrig.config.overrides import flatten

STORED = ROOT / "tests" / "stored"
VERSIONS = sorted(STORED.glob("v*"))
FORMATS = sorted(STORED.glob("formats-v*/*"))
MODELS = sorted(path.parent for path in STORED.glob("models-v*/*/model"))
TASKS = [f"{p.parts[-3]}/{p.parts[-2]}" for p in sorted(STORED.glob("tasks-v*/*/run"))]
SINGLE_RUNS = [name for name in TASKS if not name.endswith("ensemble")]
ROUNDING_WHERE_STORED = ("AVX2", "759a4c17da96b9f2")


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


def assert_same_results(found, expected):
    """All that the release gave is still given, within rounding. There may be more."""
    close = {"rtol": 1e-3, "atol": 1e-4}
    now, before = (pd.read_csv(folder / "predictions.csv") for folder in (found, expected))
    pd.testing.assert_frame_equal(now[before.columns], before, **close)
    if (expected / "predictions.npz").exists():
        now, before = (dict(np.load(folder / "predictions.npz")) for folder in (found, expected))
        for name, values in before.items():
            if values.dtype.kind == "f":
                np.testing.assert_allclose(now[name], values, err_msg=name, **close)
            else:
                np.testing.assert_array_equal(now[name], values, err_msg=name)
    for mask in expected.rglob("*.nii.gz"):
        now, before = (nibabel.load(f / mask.relative_to(expected)) for f in (found, expected))
        np.testing.assert_array_equal(now.dataobj, before.dataobj)
        np.testing.assert_allclose(now.affine, before.affine)
    now, before = (flatten(read_json(folder / "metrics.json")) for folder in (found, expected))
    numbers = {key: value for key, value in before.items() if isinstance(value, int | float)}
    assert {key: now.get(key) for key in numbers} == pytest.approx(numbers, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("stored", FORMATS, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_each_formats_stored_run_scores_as_it_did_and_resumes(stored, tmp_path):
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    expected = read_json("expected.json")
    without_figures = ["task.args.figures=false"] * (stored.name == "nps_hits")
    out = infer("run/model", "data=data", *without_figures)
    assert_same_results(out, Path("inference"))
    found, rows = read_json(out / "metrics.json"), read_rows(out / "predictions.csv")
    for name, values in expected.get("columns", {}).items():
        assert [float(row[name]) for row in rows] == pytest.approx(values, rel=1e-3, abs=1e-4)
    assert found["metrics"] == pytest.approx(expected["metrics"], rel=1e-3)
    for name, scores in expected["baselines"].items():
        assert found["baselines"][name] == pytest.approx(scores, rel=1e-3)

    run("train", "resume=run", "data_loader.args.data_dir=data").ok()
    losses = [line["train/loss"] for line in history("run")]
    assert losses == pytest.approx(expected["train/loss"], rel=1e-3)


@pytest.mark.parametrize("stored", MODELS, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_each_stored_model_predicts_what_it_did(stored):
    assert_same_results(infer(stored / "model", f"data={stored / 'new.csv'}"), stored / "inference")


def moved_here(name):
    """Copy a stored run and the data beside it, and point its config at the copy."""
    release, case = name.split("/")
    for folder in {"data", case, *(["coverage"] if case == "fine_tuned" else [])}:
        shutil.copytree(STORED / release / folder, folder)
    for path in [*Path().rglob("config.yaml"), *Path().rglob("run.json")]:
        path.write_text(path.read_text().replace(f"/tmp/{release}", str(Path.cwd())))
    return Path(case)


@pytest.mark.parametrize("name", TASKS)
def test_each_tasks_stored_run_predicts_what_it_did(name):
    case = moved_here(name)
    data = read_json(case / "inference/run.json")["config"]["data"]
    assert_same_results(infer(case / "run", f"data={data}"), case / "inference")


@pytest.mark.parametrize("name", SINGLE_RUNS)
def test_each_tasks_stored_run_resumes_to_the_model_that_it_had(name):
    stored = moved_here(name) / "run"
    before = load_model(stored).state_dict()
    shutil.rmtree(stored / "model")
    run("train", f"resume={stored}").ok()
    after = load_model(stored).state_dict()
    fitted = {name: tensor for name, tensor in before.items() if tensor.numel()}
    torch.testing.assert_close({name: after[name] for name in fitted}, fitted, rtol=1e-3, atol=1e-4)


def test_a_resume_leaves_an_old_run_in_todays_form_and_with_its_old_rules():
    stored = moved_here("tasks-v1/two_classes") / "run"
    run("train", f"resume={stored}", "trainer.epochs=4").ok()
    record, model = read_json(stored / "run.json"), read_json(stored / "model/model.json")
    config = yaml.safe_load((stored / "config.yaml").read_text())
    assert config == record["config"]
    assert [part["format_version"] for part in (record, config, model)] == [2, 4, 4]
    assert [part["data_loader"]["args"]["table_rules"] for part in (config, model)] == [1, 1]
    assert record["resumes"][0]["changed"] == {"trainer.epochs": [3, 4]}
    run("train", f"resume={stored}", "trainer.epochs=5").ok()
    assert len(history(stored)) == 5


@pytest.mark.parametrize(("is_stored", "kind"), [(True, "38"), (False, "038")])
def test_only_a_config_that_states_its_old_version_keeps_the_old_rules_for_tables(is_stored, kind):
    config = yaml.safe_load((STORED / "tasks-v1/two_classes/run/config.yaml").read_text())
    if not is_stored:
        del config["format_version"]
    Path("mine.yaml").write_text(yaml.safe_dump(config))
    Path("t.csv").write_text("x,kind\n" + "".join(f"{n},0{38 + n % 2}\n" for n in range(20)))
    data = "data_loader.args={data_dir:t.csv,inputs:[x],target:kind}"
    rows = read_rows(infer(train("-c", "mine.yaml", data), "split=all") / "predictions.csv")
    assert min(row["target"] for row in rows) == kind


def rounding_here():
    """A digest of some arithmetic, which tells processors and releases of torch apart."""
    values = torch.rand(64, 64, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    results = [torch.linalg.solve(part @ part.T, part.exp()) for part in (values, values.float())]
    return hashlib.sha256(b"".join(part.numpy().tobytes() for part in results)).hexdigest()[:16]


QUICKLY_VERIFIED = {
    *("tasks-v1/curves_residual/run", "tasks-v1/two_classes/inference"),
    *("tasks-v2/anomaly_parameters/run", "tasks-v2/anomaly_parameters/inference"),
    *("tasks-v2/curves_distances/run", "tasks-v2/rocket/run", "tasks-v2/fine_tuned/run"),
    "tasks-v2/ensemble/inference",
}


@pytest.mark.parametrize(
    "job",
    [
        pytest.param(job, marks=[] if job in QUICKLY_VERIFIED else pytest.mark.slow)
        for job in [*(f"{n}/run" for n in SINGLE_RUNS), *(f"{n}/inference" for n in TASKS)]
    ],
)
def test_verify_repeats_what_an_earlier_release_stored(job):
    name, folder = job.rsplit("/", 1)
    result = run("verify", moved_here(name) / folder)
    said = result.out + result.err
    assert not re.search("Traceback|error: |Data: |can no longer", said), said
    if result.status and (get_cpu_capability(), rounding_here()) != ROUNDING_WHERE_STORED:
        pytest.skip("the records are the same, but this machine rounds differently")
    result.ok()
