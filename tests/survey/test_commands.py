"""The short command, `trainrig init` and the demo data, as commands."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

from support import read_json, run, train, weights
from trainrig import ConfigError, build_loader
from trainrig.config.compose import compose_training
from trainrig.config.formats import FORMATS
from trainrig.config.schema import SHORT_KEYS

ODD = ["${seed}", "a: b # c", "yes", "1e3", "two\nlines", "next\x85line"]
QUICK = ("trainer.epochs=2", "report=false")


@pytest.fixture
def parts():
    """A table whose id, free text and target have names that YAML would take for something else."""
    values = np.random.default_rng(0).normal(size=(60, len(ODD))).round(3)
    table = pd.DataFrame(values, columns=ODD)
    table["no: #1"] = np.sign(values[:, 0])
    table.insert(0, "${part} no", np.arange(60) * 3)
    table["- note\n]"] = [f"seen {n}" for n in range(60)]
    table.to_parquet("parts.parquet")
    return "parts.parquet"


def test_the_config_from_init_trains_the_weights_of_the_short_command(parts):
    options = ["target=no: #1", "seed=3", *QUICK]
    said = run("train", f"data={parts}", *options, "run_dir=short").ok().out
    assert "Chose task=classification: 'no: #1' holds 2 classes: -1, 1." in said
    stored = yaml.safe_load(Path("short/config.yaml").read_text(encoding="utf-8"))
    assert not stored.keys() & SHORT_KEYS.keys()
    assert stored["data_loader"]["args"]["id_column"] == "${part} no"

    run("init", parts, *options, "out=mine.yaml").ok()
    assert len(Path("mine.yaml").read_text(encoding="utf-8").splitlines()) < 35
    Path("elsewhere").mkdir()
    run("train", "-c", "../mine.yaml", "run_dir=../long", cwd="elsewhere").ok()
    assert weights(Path("long")) == weights(Path("short"))


def test_init_keeps_odd_names_and_replaces_no_file_unasked(parts):
    Path("experiment.yaml").write_text("seed: 7\n")
    run("init", parts).refused("overwrite=true")
    assert Path("experiment.yaml").read_text() == "seed: 7\n"
    run("init", parts, "overwrite=true").ok()
    args = compose_training(Path("experiment.yaml").resolve(), []).settings()["data_loader"]["args"]
    assert (args["id_column"], args["inputs"]) == ("${part} no", [*ODD, "no: #1"])


@pytest.mark.slow
def test_a_short_run_can_be_checked_swept_resumed_and_verified(parts):
    options = [f"data={parts}", "target=1e3", *QUICK]
    assert "target" in run("check", *options).ok().out
    run("train", "-m", *options, "model=mlp,auto").ok()
    first, _ = sorted(Path("runs/parts").glob("sweep_*/[01]"))
    run("train", f"resume={first}", "trainer.epochs=3").ok()
    run("verify", first).ok()


@pytest.mark.slow
@pytest.mark.parametrize(("format", "score"), [("series", "roc_auc"), ("table", "accuracy")])
def test_a_loader_without_data_does_its_demo_job_well(format, score):
    record = read_json(train(f"data_loader={format}", "report=false") / "run.json")
    assert record["data"]["synthetic"]
    assert next(iter(record["scores"].values()))["metrics"][score] > 0.9


@pytest.mark.parametrize("name", [name for name, format in FORMATS.items() if format.demo])
@pytest.mark.parametrize(
    ("args", "key"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"folds": 3, "fold": 3}, "fold"),
        ({"transforms": [{"module": "trainrig.transforms", "type": "Peek"}]}, "transforms.0.type"),
    ],
)
def test_a_wrong_option_is_refused_before_demo_data_is_made(name, args, key, cache):
    args = args | {"find_data": True} if name == "nps" else args
    with pytest.raises(ConfigError) as caught:
        build_loader({"module": f"datasets.{name}", "type": FORMATS[name].loader, "args": args})
    assert caught.value.key == f"data_loader.args.{key}"
    assert not (cache / "demo").exists()


@pytest.mark.parametrize("line", ["import optuna.older_name", "from optuna import older_name"])
def test_a_package_that_is_too_old_is_not_called_absent(line):
    Path("mine.py").write_text(line)
    with pytest.raises(ConfigError, match=r"optuna is installed, but too old .*\.\[tune\]"):
        build_loader({"module": "mine", "type": "Loader"})
