import json
import os
import shutil
from pathlib import Path

import h5py
import pytest

from support import infer, read_json, run, series_config, train


def change_one_value(path):
    """Leave the file's size and time as they were, so that only its content tells."""
    before = path.stat()
    with h5py.File(path, "r+") as file:
        file["signal/data"][3, 1] += 0.001
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_verify_passes_what_is_untouched_and_names_a_changed_record(series):
    trained = train(*series_config(series), "model.args.dropout=0.2")
    out = infer(trained)
    before = sorted(Path().rglob("*"))
    for folder in (trained, out):
        assert "the same" in run("verify", folder).ok().out
    assert sorted(Path().rglob("*")) == before

    change_one_value(series / "19.h5")
    for folder in (trained, out):
        result = run("verify", folder)
        assert result.status == 1
        assert "1 record changed (19)" in result.out


def test_verify_names_a_record_that_has_become_unreadable(series):
    trained = train(*series_config(series))
    (series / "4.h5").write_text("nonsense")
    result = run("verify", trained)
    assert result.status == 1
    assert "4.h5" in result.out


def test_verify_names_changed_config_keys_packages_and_hardware(series):
    trained = train(*series_config(series))
    config, record = trained / "config.yaml", read_json(trained / "run.json")
    config.write_text(config.read_text().replace("lr: 0.001", "lr: 0.002"))
    record["packages"]["torch"], record["hardware"]["device"] = "2.11.0", "A100"
    (trained / "run.json").write_text(json.dumps(record))
    result = run("verify", trained)
    assert result.status == 1
    for words in ("weights.safetensors differs", "lr was 0.001", "torch was 2.11.0", "was A100"):
        assert words in result.out


def test_verify_notices_edited_predictions_and_a_swapped_model(series):
    trained = train(*series_config(series))
    table = infer(trained) / "predictions.csv"
    original = table.read_text()
    table.write_text(original.replace("\n38,", "\n38,1"))
    assert "predictions.csv differs in 1 row (38)" in run("verify", "out").out

    table.write_text(original)
    other = train(*series_config(series), "seed=1", to="other")
    shutil.copytree(other / "model", trained / "model", dirs_exist_ok=True)
    result = run("verify", "out")
    assert (result.status, "Model digest was" in result.out) == (1, True)


@pytest.mark.parametrize("how", ["resume", "init_from"])
def test_verify_passes_a_run_that_went_on_from_another(series, how):
    first = train(*series_config(series), to="first")
    target = first if how == "resume" else "second"
    run("train", f"{how}={first}", "trainer.epochs=5", f"run_dir={target}").ok()
    run("verify", target).ok()
