import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import trainrig
from support import (
    ROOT,
    history,
    infer,
    read_json,
    read_rows,
    run,
    series_args,
    series_config,
    train,
    weights,
)
from trainrig import testing

MINE = """
import itertools, os, numpy as np, torch
from trainrig.data import Field, FieldTransform, Loader, Source

class Pairs(torch.utils.data.Dataset):
    def __init__(self, n):
        self.n = n
    def __len__(self):
        return self.n
    def __getitem__(self, index):
        noise = torch.randn(3, 20, generator=torch.Generator().manual_seed(index))
        return 100 * (index % 2) + 1000 * torch.arange(3)[:, None] + noise, index % 2

class Dicts(Pairs):
    def __getitem__(self, index):
        return {"x": np.array([index, 1.0]), "kind": "ab"[index % 2], "y": 2.0 * index}

class Noisy(Pairs):
    def __getitem__(self, index):
        return torch.rand(8, 9, 3), float(index)

class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield 1, 2

class Doubled(FieldTransform):
    def apply(self, values, field):
        return 2 * values

class Numbers(Source):
    ids, fields = np.arange(12), {"x": Field("x")}
    def read(self, index, names):
        return {"x": index}

class Sound(Loader):
    kind = Numbers
    def __init__(self, **options):
        super().__init__(self.kind(), **options)

class RepeatedIds(Sound):
    class kind(Numbers):
        ids = np.arange(12) // 2

class UnstableIds(Sound):
    class kind(Numbers):
        opened = itertools.count()
        def __init__(self):
            self.ids = np.roll(np.arange(12), next(self.opened))

class Overlapping(Sound):
    splits = {"train": np.arange(10), "val": np.arange(9, 12), "test": np.arange(0)}

class DropsLast(Sound):
    def plan(self):
        return super().plan()[:-1]

class HoldsAFile(Sound):
    class kind(Numbers):
        def read(self, index, names):
            self.file = open(__file__)
            return {"x": index}

class DependsOnProcess(Sound):
    class kind(Numbers):
        def read(self, index, names):
            return {"x": os.getpid()}
"""


@pytest.fixture
def mine(tmp_path, monkeypatch):
    Path("mine.py").write_text(MINE)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("mine", None)


@pytest.mark.slow
def test_the_example_project_runs_as_its_readme_says(tmp_path):
    shutil.copytree(ROOT / "examples" / "own_project", tmp_path, dirs_exist_ok=True)
    first, *others = re.findall(r"```sh\n(.*?)```", Path("README.md").read_text(), re.S)[
        0
    ].splitlines()
    runpy.run_path(first.removeprefix("python "))
    for line in others:
        result = run(*shlex.split(line)[1:]).ok()
    assert "accuracy 100% on 18 synthetic test records" in result.out


def test_a_torch_dataset_of_pairs_gets_splits_scaling_and_resume(mine):
    config = [
        "data_loader=torch_dataset",
        "data_loader.args.dataset={module:mine,type:Pairs,args:{n:40}}",
    ]
    config += ["task=classification", "model=fcn", "report=false", "data_loader.args.batch_size=8"]
    trained = train(*config, "trainer.epochs=2")
    run("train", "resume=run", "trainer.epochs=6").refused("mine", "trust=true")
    run("train", "resume=run", "trainer.epochs=6", "trust=true").ok()
    assert weights(trained) == weights(train(*config, "trainer.epochs=6", to="unbroken"))
    assert history(trained)[-1]["val/accuracy"] == 1

    predictor = trainrig.load_model(trained, trust=True)
    assert np.diff(predictor.scaling.by_name["input"].offset) == pytest.approx([1000] * 2, abs=1)
    items = [__import__("mine").Pairs(99)[index] for index in (50, 51)]
    assert predictor.predict(items)["prediction"].tolist() == [0, 1]
    more = infer(trained, "trust=true", "split=all", "data_loader.args.dataset.args.n=50")
    assert len(read_rows(more / "predictions.csv")) == 50


def test_a_torch_dataset_of_dicts_takes_the_users_transform(mine):
    trained = train(
        *("data_loader=torch_dataset", "model=mlp", "data_loader.args.target=y"),
        "trainer.epochs=1",
        "data_loader.args.dataset={module:mine,type:Dicts,args:{n:30}}",
        "data_loader.args.transforms=[{module:mine,type:Doubled,args:{field:x}}]",
        "data_loader.args.validation_split=0",
    )
    model = read_json(trained / "model" / "model.json")
    assert model["recipe"]["inputs"] == ["x", "kind"]
    assert model["ranges"]["x"]["high"] == [58, 2]


def test_a_dataset_without_a_length_is_refused(mine):
    dataset = "data_loader.args.dataset={module:mine,type:Stream}"
    run("train", "data_loader=torch_dataset", dataset).refused("dataset", "__len__")


@pytest.mark.parametrize(
    ("loader", "rule"),
    [
        ("RepeatedIds", "not unique"),
        ("UnstableIds", "not stable"),
        ("Overlapping", "not disjoint"),
        ("DropsLast", "every record once"),
        ("HoldsAFile", "cannot be pickled"),
        ("DependsOnProcess", "differ with 2 workers"),
    ],
)
def test_the_contract_catches_a_loader_that_breaks_a_rule(mine, loader, rule):
    spec = {"module": "mine", "type": "Sound", "args": {"batch_size": 4}}
    testing.check_loader(spec, ["fork"])
    with pytest.raises(testing.ContractError, match=rule):
        testing.check_loader(spec | {"type": loader}, ["fork"])


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["croissant", "table", "torch_dataset"])
def test_the_general_loaders_keep_the_contract(mine, series, name, method):
    loader, args = {
        "croissant": ("CroissantDataLoader", series_args(series)),
        "table": ("TableDataLoader", {"data_dir": series / "table.csv", "target": "height"}),
        "torch_dataset": (
            "TorchDatasetLoader",
            {"dataset": {"module": "mine", "type": "Pairs", "args": {"n": 20}}},
        ),
    }[name]
    spec = {"module": f"datasets.{name}", "type": loader, "args": args | {"batch_size": 7}}
    testing.check_loader(spec, [method])


def example_of(words, page):
    return next(code for code in re.findall(r"```python\n(.*?)```", page, re.S) if words in code)


def test_the_manuals_task_learns_and_predicts_in_the_targets_units(series):
    page = (ROOT / "docs/guides/plugins.md").read_text(encoding="utf-8")
    Path("huber.py").write_text(example_of("class Huber", page))
    config = [*series_config(series), "task.module=huber", "task.type=Huber"]
    out = infer(train(*config, "trainer.epochs=40", "report=true"), "trust=true")
    assert read_json(out / "metrics.json")["metrics"]["mae"] < 0.5
    assert list(read_rows(out / "predictions.csv")[0]) == ["id", "prediction"]

    Path("huber.py").write_text(Path("huber.py").read_text().replace('score = "mae"', ""))
    assert "Score: loss" in run("train", *config).ok().out


def test_the_manuals_transform_is_applied_and_a_later_edit_is_noticed(series):
    page = (ROOT / "docs/guides/plugins.md").read_text(encoding="utf-8")
    code = example_of("class Log", page)
    Path("logs.py").write_text(code)
    step = {"module": "logs", "type": "Log", "args": {"field": "signal"}}
    trained = train(*series_config(series, transforms=[step]))
    assert read_json(trained / "model/model.json")["ranges"]["signal"]["high"][0] < np.log(18)

    Path("logs.py").write_bytes(code.replace("\n", "\r\n").encode())
    assert "changed" not in run("infer", "run=run", "trust=true", "report=false").ok().err
    Path("logs.py").write_text(code.replace("log1p", "sqrt"))
    for command in (["infer", "run=run", "report=false"], ["train", "resume=run"]):
        assert "The code of logs.py has changed" in run(*command, "trust=true").ok().err


@pytest.mark.parametrize("kind", ["Pairs", "Noisy"])
def test_random_items_and_images_with_their_colours_last_are_warned_of(mine, kind, caplog):
    dataset = {"module": "mine", "type": kind, "args": {"n": 5}}
    spec = {"module": "datasets.torch_dataset", "type": "TorchDatasetLoader"}
    trainrig.build_loader(spec | {"args": {"dataset": dataset}}).warn_of_traps()
    for words in ("other values each time", "read as 8 channels"):
        assert (words in caplog.text) == (kind == "Noisy")
