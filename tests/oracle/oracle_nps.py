"""A whole inference's scores against scikit-learn's, on more events than the quick tests use."""

from pathlib import Path

import pytest

from nps.events import assert_scikit_learn_agrees, results_of
from support import run
from trainrig.datasets.nps.demo import write_demo


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    home = tmp_path_factory.mktemp("trained")
    write_demo(home / "data", 400, crowded=True, noise=True)
    settings = "trainer.epochs=5", "run_dir=run", "report=false"
    run("train", "data_loader=nps_hits", *settings, cwd=home).ok()
    return home


@pytest.mark.parametrize("rule", ["paper", "upstream"])
def test_every_score_is_scikit_learns(trained, rule):
    settings = f"task.args.clustering={rule}", "task.args.figures=false", "report=false"
    run("infer", f"run={trained / 'run'}", "split=all", "out=out", *settings).ok()
    assert_scikit_learn_agrees(*results_of(Path("out")))
