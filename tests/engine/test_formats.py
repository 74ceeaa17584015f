"""What holds for every format that has demo data."""

import pytest

from support import read_json, run, train
from trainrig.config.compose import compose_training
from trainrig.config.formats import FORMATS
from trainrig.config.overrides import parse_overrides
from trainrig.testing import check_loader

RECORDS = {"rddac": 18, "nps": 30, "atomic": 20, "shards": 60, "bids": 5}


@pytest.fixture(scope="module", params=RECORDS)
def arguments(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param) / "demo"
    run("demo", request.param, folder, "--records", RECORDS[request.param]).ok()
    return [
        f"data_loader={FORMATS[request.param].preset}",
        f"data_loader.args.data_dir={folder}",
        "data_loader.args.batch_size=5",
    ]


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_its_loader_keeps_the_contract(arguments, method):
    check_loader(
        compose_training(None, parse_overrides(arguments)).settings()["data_loader"], [method]
    )


@pytest.mark.slow
def test_its_run_verifies_and_is_called_synthetic(arguments):
    trained = train(*arguments, "trainer.epochs=1")
    assert read_json(trained / "run.json")["data"]["synthetic"]
    run("verify", trained).ok()
    run("infer", f"run={trained}", "out=out").ok()
    run("verify", "out").ok()
    assert "None is damaged" in run("check", *arguments, "deep=true").ok().out


@pytest.mark.parametrize("choice", ["task=regression", "task=classification", "model=fcn"])
def test_a_general_task_or_model_that_does_not_suit_it_is_refused_in_one_message(arguments, choice):
    result = run("train", *arguments, choice, "trainer.epochs=1", "report=false")
    suits = {"rddac_force": ["task=regression"], "shards": [choice]}
    if choice in suits.get(arguments[0].partition("=")[2], ()):
        result.ok()
    else:
        result.refused()
