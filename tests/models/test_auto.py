"""What `model=auto` chooses, and that what the user sets wins."""

import json
from pathlib import Path

import pytest

from support import series_args, write_rows
from trainrig import ConfigError
from trainrig.config.compose import UserSettings, compose_training
from trainrig.config.files import to_yaml
from trainrig.config.overrides import parse_overrides
from trainrig.config.schema import TrainConfig
from trainrig.training.preparation import planned

TABLE = ["data_loader.args.data_dir=table.csv", "data_loader.args.target=y"]
AUTO = ["data_loader=table", "model=auto", *TABLE]


@pytest.fixture(autouse=True)
def table(empty_working_folder):
    write_rows("table.csv", [{"x": n, "kind": "pq"[n % 2], "y": n / 2} for n in range(50)])


def settings(*arguments, file=None):
    if file is not None:
        Path("mine.yaml").write_text(to_yaml(file))
    overrides = parse_overrides(list(arguments))
    composition = compose_training(file and Path("mine.yaml"), overrides)
    config, _ = planned(TrainConfig.parse(composition.settings()), UserSettings(composition))
    return config.model_dump()


def curves(series, *arguments, **args):
    loader = {"type": "CroissantDataLoader", "args": series_args(series, **args)}
    return settings("model=auto", *arguments, file={"data_loader": loader})


def test_a_table_gets_the_table_model_and_may_have_any_cell():
    found = settings(*AUTO)
    assert found["model"]["type"] == "TabM"
    assert found["scaling"] == {"default": "standard", "text_inputs": "open_category"}
    assert found["data_loader"]["args"]["fill_missing"] is True
    assert found["trainer"]["threads"] == 1  # What the rule leaves open comes from the preset.


def test_values_on_the_command_line_win_even_where_they_equal_a_default():
    mine = ["data_loader.args.batch_size=32", "optimizer.args.lr=1e-3", "model.args.bins=3"]
    found = settings(*AUTO, *mine, "~callbacks.average")
    assert found["data_loader"]["args"]["batch_size"] == 32
    assert found["optimizer"]["args"]["lr"] == found["lr_scheduler"]["args"]["max_lr"] == 1e-3
    assert (found["model"]["type"], found["model"]["args"]["bins"]) == ("TabM", 3)
    assert not found["callbacks"]


@pytest.mark.parametrize("where", ["command line", "file", "experiment"])
def test_chosen_presets_win(where):
    chosen = {"optimizer": "adamw", "lr_scheduler": "none", "trainer": "short"}
    if where == "command line":
        found = settings(*AUTO, *(f"{group}={name}" for group, name in chosen.items()))
    elif where == "file":
        found = settings(*TABLE, file={"data_loader": "table", "model": "auto", **chosen})
    else:
        Path("configs/experiment").mkdir(parents=True)
        defaults = [{f"override /{group}": name} for group, name in chosen.items()]
        text = to_yaml({"defaults": defaults[:2], "trainer": {"epochs": 20}})
        Path("configs/experiment/mine.yaml").write_text(f"# @package _global_\n{text}")
        found = settings(*AUTO, "experiment=mine")
    assert found["optimizer"]["args"] == {"lr": 1e-3, "weight_decay": 1e-2, "fused": True}
    assert found["lr_scheduler"] is None
    assert (found["model"]["type"], found["trainer"]["epochs"]) == ("TabM", 20)


def test_series_take_steps_only_if_those_are_asked_for(series):
    assert curves(series)["model"]["type"] == "Rocket"
    assert curves(series)["model"]["args"]["train_head"] is False
    assert curves(series, "trainer.epochs=5")["model"]["args"]["train_head"] is True
    huber = "task.args.loss={module: torch.nn, type: HuberLoss}"
    assert curves(series, huber)["model"]["args"]["train_head"] is True


def test_few_series_all_train_unless_validation_records_are_marked_or_needed(series):
    def share(*arguments, **args):
        return curves(series, *arguments, **args)["data_loader"]["args"].get("validation_split")

    assert share() is None
    table = series / "table.csv"
    table.write_text(table.read_text().replace(",val", ",train"))
    assert share() == 0
    assert share(validation_split=0.2) == 0.2
    assert share(split_by="subject") is None
    assert share("task.args.coverage=0.9") is None
    table.write_text(table.read_text().replace(",test", ",train"))
    assert share() is None  # The score would be that of the training records.


def test_the_model_of_init_from_is_not_taken_over_without_trust():
    Path("run/model").mkdir(parents=True)
    description = {"format_version": 1, "model": {"module": "mine", "type": "Net", "args": {}}}
    Path("run/model/model.json").write_text(json.dumps(description))
    with pytest.raises(ConfigError, match="trust=true"):
        settings(*AUTO, "init_from=run")
    assert settings(*AUTO, "init_from=run", "trust=true")["model"]["type"] == "Net"
