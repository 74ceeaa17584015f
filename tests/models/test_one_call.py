"""Models that are fitted in one call: a user's own, and how a run of one differs."""

import numpy as np
import onnxruntime
import pytest
import yaml

from support import history, infer, read_json, read_rows, run, train, write_rows
from trainrig import DataError, load_model
from trainrig.tasks import Task

MINE = """
import numpy as np
import torch

from trainrig.datasets.table import TableDataLoader
from trainrig.models import Model


class LeastSquares(Model):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.zeros(0))

    def fit(self, examples):
        everything = np.arange(examples.count)
        table = torch.cat([table for (table,) in examples.inputs(everything)])
        self.weight = torch.linalg.lstsq(table, examples.targets(everything)).solution.contiguous()

    def forward(self, table):
        return table @ self.weight


class Peak(Model):
    def fit(self, examples):
        pass

    def forward(self, measured):
        return measured.curves.abs().amax(dim=(1, 2))


class Counted(TableDataLoader):
    def __init__(self, **args):
        with open("opened.txt", "a") as file:
            file.write("x")
        super().__init__(**args)
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("one_call")
    (home / "one_call.py").write_text(MINE)
    values = np.random.RandomState(0).randn(60, 2).round(3)
    write_rows(home / "t.csv", [{"a": a, "b": b, "y": 3 * a - b + 5} for a, b in values])
    return home


TABLE = ("data_loader=table", "data_loader.args.data_dir=t.csv", "report=false")


@pytest.fixture(scope="module")
def solved(home):
    model = "model={module:one_call,type:LeastSquares}"
    return train(*TABLE, "data_loader.args.target=y", model, to=home / "solved", cwd=home)


def test_a_users_model_is_fitted_and_loads_with_the_shapes_that_it_took(solved):
    found = load_model(solved, trust=True).predict({"a": 2, "b": 1})
    assert found["prediction"] == pytest.approx([10], abs=1e-3)


def test_its_run_has_no_optimizer_epochs_or_schedule(solved):
    config = yaml.safe_load((solved / "config.yaml").read_text())
    assert not {"optimizer", "lr_scheduler", "callbacks", "epochs"} & {*config, *config["trainer"]}
    assert history(solved) == []
    assert "epoch" not in read_json(solved / "run.json")["best"]


def test_its_config_can_go_on_to_train_a_network(home, solved, tmp_path):
    mlp = ["model=mlp", "trainer.epochs=2", "optimizer.args.lr=0.02", "trust=true"]
    trained = train(f"init_from={solved}", *mlp, to=tmp_path / "run", cwd=home)
    assert [line["lr"] for line in history(trained)] == [0.02, 0.02]
    before = read_json(trained / "run.json")["scores_before"]["val"]["mae"]
    assert before == pytest.approx(
        read_json(solved / "run.json")["scores"]["val"]["metrics"]["mae"]
    )


def test_a_prediction_that_is_no_number_is_refused(home, solved, tmp_path):
    with pytest.raises(DataError, match=r"Record 1: .*NaN or infinite"):
        load_model(solved, trust=True).predict([{"a": 1, "b": 1}, {"a": 3.4e38, "b": -3.4e38}])
    write_rows("new.csv", [{"id": 7, "a": 3.4e38, "b": -3.4e38}])
    refusal = run("infer", f"run={solved}", "trust=true", "data=new.csv", "out=out")
    refusal.refused("Record 7", "NaN or infinite")
    assert not (tmp_path / "out/predictions.csv").exists()


@pytest.mark.slow
def test_a_graph_gives_no_label_from_probabilities_that_are_no_numbers(home, tmp_path):
    rows = read_rows(home / "t.csv")
    write_rows("t.csv", [row | {"y": "high" if float(row["y"]) > 5 else "low"} for row in rows])
    model = ["task=classification", "model=mlp", "model.args.hidden=[]", "trainer.epochs=1"]
    trained = train(*TABLE, "data_loader.args.target=y", *model)
    run("export", trained).ok()
    feed = {"a": np.array([1, 1e300]), "b": np.array([1, -1e300])}
    (labels,) = onnxruntime.InferenceSession(trained / "model.onnx").run(["prediction"], feed)
    assert labels[0] in ("high", "low")
    assert labels[1] == ""


def test_any_model_that_gives_a_score_is_a_detector(home, tmp_path):
    model = ["model={module:one_call,type:Peak}", "data_loader.args.inputs=[a,b]", "report=true"]
    trained = train(*TABLE, "task=anomaly", *model, to=tmp_path / "run", cwd=home)
    write_rows("new.csv", [{"a": 0, "b": 0}, {"a": 0, "b": 9}])
    rows = read_rows(infer(trained, "trust=true", "data=new.csv") / "predictions.csv")
    assert read_json(trained / "run.json")["config"]["model"]["type"] == "Peak"
    assert [row["is_anomaly"] for row in rows] == ["False", "True"]


def test_model_auto_opens_the_data_once(home, tmp_path):
    loader = "data_loader={module:one_call,type:Counted,args:{data_dir:t.csv,target:y}}"
    train(*TABLE, loader, "model=auto", "trainer.epochs=1", to=tmp_path / "run", cwd=home)
    assert (home / "opened.txt").read_text() == "x"


def test_a_task_has_at_most_15_public_members():
    members = {*vars(Task), *Task.__annotations__}
    assert len([name for name in members if not name.startswith("_")]) <= 15
