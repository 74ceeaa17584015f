"""A run of the first release, which read dates as categories and dropped leading zeros."""

import json
import shutil
from pathlib import Path

import pytest

from support import ROOT, history, infer, read_json, read_rows, run


@pytest.fixture(autouse=True)
def stored(tmp_path):
    shutil.copytree(ROOT / "tests" / "stored" / "table-v1", tmp_path, dirs_exist_ok=True)


def test_it_predicts_what_it_did_and_finds_no_row_changed():
    inferred = infer("run", "data_loader.args.data_dir=table.csv", "split=all", "report=false")
    found, expected = read_rows(inferred / "predictions.csv"), read_rows("predictions.csv")
    assert [row["id"] for row in found] == [row["id"] for row in expected]
    assert [float(row["prediction"]) for row in found] == pytest.approx(
        [float(row["prediction"]) for row in expected], rel=1e-5
    )
    assert not [w for w in read_json(inferred / "run.json")["warnings"] if "since the run" in w]


def test_it_resumes_to_the_end_that_it_had_but_not_on_changed_rows():
    Path("changed.csv").write_bytes(Path("table.csv").read_bytes().replace(b",1.5,", b",1.6,", 1))
    run("train", "resume=run", "data_loader.args.data_dir=changed.csv").refused("1 record changed")
    run("train", "resume=run", "data_loader.args.data_dir=table.csv").ok()
    expected = map(json.loads, Path("metrics.jsonl").read_text().splitlines())
    assert [line["val/loss"] for line in history("run")] == pytest.approx(
        [line["val/loss"] for line in expected], rel=1e-4
    )


def test_its_empty_list_of_inputs_still_means_all_columns():
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("inputs: null", "inputs: []"))
    said = run("check", "-c", config, "data_loader.args.data_dir=table.csv").ok().out
    assert all(name in said for name in ("day", "month", "site", "flag"))
