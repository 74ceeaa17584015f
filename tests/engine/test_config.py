import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from support import read_json, run, series_config, train, weights, write_series
from trainrig import ConfigError, build_loader
from trainrig.config.compose import compose_training
from trainrig.config.files import read_settings, to_yaml
from trainrig.config.overrides import parse_overrides
from trainrig.datasets.rddac.demo import write_demo


def composed(*arguments, text=None, name="my.yaml"):
    file = None
    if text is not None:
        file = Path(name).resolve()
        file.write_text(text, encoding="utf-8")
    return compose_training(file, parse_overrides(arguments)).settings()


def test_the_command_line_lies_over_the_file_and_the_file_over_the_presets():
    settings = composed("seed=3", text="seed: 2\ntrainer: {epochs: 7}")
    assert (settings["seed"], settings["trainer"]["epochs"]) == (3, 7)
    assert settings["data_loader"]["args"]["batch_size"] == 64


def test_a_loaders_preset_picks_its_task_unless_the_user_does():
    assert composed("data_loader=rddac_force")["task"]["type"] == "Curves"
    assert composed("data_loader=rddac_force", "task=regression")["task"]["type"] == "Regression"


def test_a_file_that_chooses_no_preset_lies_over_that_of_its_loader_type():
    settings = composed(text="data_loader: {type: CroissantDataLoader}")
    assert settings["data_loader"]["module"] == "datasets.croissant"
    assert settings["task"]["type"] == "Regression"


@pytest.mark.parametrize(
    "how",
    [
        {"text": "optimizer: {type: SGD, args: {lr: 0.1}}"},
        {"arguments": ["optimizer.type=SGD", "optimizer.args.lr=0.1"]},
        {"arguments": ["optimizer.args.lr=0.1", "optimizer.type=SGD"]},
    ],
)
def test_naming_another_type_drops_the_blocks_default_args(how):
    settings = composed(*how.get("arguments", []), text=how.get("text"))
    assert settings["optimizer"] == {"module": "torch.optim", "type": "SGD", "args": {"lr": 0.1}}


@pytest.mark.parametrize("text", ["model: fcn", "defaults: [{model: fcn}, _self_]"])
def test_a_file_can_choose_presets(text):
    assert composed(text=text)["model"]["type"] == "FCN"


def test_the_users_configs_folder_comes_before_ours():
    Path("configs/model").mkdir(parents=True)
    Path("configs/model/mlp.yaml").write_text("{module: mine, type: Net}")
    assert composed()["model"] == {"module": "mine", "type": "Net"}


def test_interpolation_follows_overrides():
    settings = composed("lr_scheduler=onecycle", "optimizer.args.lr=0.5")
    assert settings["lr_scheduler"]["args"]["max_lr"] == 0.5


def test_an_override_can_change_one_entry_of_a_list():
    settings = composed("data_loader.args.transforms.1.args.points=61")
    tare, align = settings["data_loader"]["args"]["transforms"]
    assert (tare["type"], align["args"]) == ("Tare", {"points": 61})


@pytest.mark.parametrize(
    ("written", "meant"),
    [("0042", "0042"), ("no", "no"), ("12:30", "12:30"), ("1e-3", 0.001), ("TRUE", True)],
)
def test_yaml_scalars_are_kept_as_written(written, meant):
    assert composed(text=f"name: {written}")["name"] == meant


@given(
    st.recursive(
        st.none()
        | st.booleans()
        | st.integers()
        | st.floats(allow_nan=False)
        | st.text()
        | st.sampled_from(["1e-3", "0042", "no", "null", "${x}"]),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
        max_leaves=6,
    )
)
def test_a_stored_config_reads_back_the_same_here_and_in_plain_yaml(value):
    Path("stored.yaml").write_text(to_yaml({"key": value}), encoding="utf-8")
    assert read_settings(Path("stored.yaml")) == {"key": value}
    assert yaml.safe_load(Path("stored.yaml").read_text(encoding="utf-8")) == {"key": value}


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.yaml", "data_loader: {args: {batch_szie: 4}}", ["batch_szie", "'batch_size'"]),
        ("a.yaml", "trainer: {epoch: 4}", ["trainer.epoch", "'epochs'"]),
        ("a.yaml", "model: {args: {dropuot: 0.1}}", ["model.args.dropuot", "'dropout'"]),
        ("a.yaml", "seed: 1\nname: x\nseed: 2", ["line 3", "'seed' is given twice"]),
        ("a.json", '{"seed": 1, "seed": 2}', ["'seed' is given twice"]),
        ("a.yaml", "seed: 1\ntrainer: [1,\n", ["line 3"]),
        ("a.json", '{"seed": 1,\n"name" 2}', ["line 2"]),
        ("a.yaml", "data_loader: {args: {batch_size: 0}}", ["data_loader.args.batch_size", "0"]),
        ("a.yaml", "model: {module: nowhere, type: Net}", ["model.module", "nowhere"]),
        ("a.yaml", "model: fnc", ["fnc", "fcn"]),
        ("a.yaml", "optimizer: {args: {lr: n/a}}", ["optimizer.args.lr", "n/a"]),
        ("a.yaml", "trainer:\n\tepochs: 1", ["line 2", "not tabs"]),
        ("a.yaml", "# to do", ["no options"]),
    ],
)
def test_a_mistake_in_a_file_names_the_file_and_the_key_or_line(name, text, words):
    Path(name).write_text(text)
    write_demo(Path("data"), records=18)  # Without data, the default loader would make 720.
    run("train", "-c", name).refused(name, *words)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("data_loader.args.batch_szie=4", ["batch_szie", "'batch_size'"]),
        ("sed=1", ["sed", "'seed'"]),
        ("data_loader=rdac_force", ["'rddac_force'"]),
        ("optimizer.args.lr=-1", ["optimizer.args", "-1"]),
        ("data_loader=rddac_oil", ["experiment=rddac_oil"]),
        ("data=here", ["data_loader.args.data_dir"]),
        ("task=classification", ["32 values", "task=regression"]),
        ("seed=1,2", ["-m"]),
        ("experiment.yaml", ["-c"]),
        ("trainer.monitor=mea", ["trainer.monitor", "mae"]),
        ("data_loader.args.data_dir=elsewhere", ["data_dir", "elsewhere"]),
        ("data_loader.args.target=hieght", ["hieght", "'height'"]),
        ("scaling.signal=standrad", ["scaling.signal", "'standard'"]),
        ("task=curves", ["'height' is not a curve"]),
        ("--fast", ["--fast"]),
    ],
)
def test_a_mistake_on_the_command_line_is_named_before_a_run_is_made(series, argument, words):
    run("train", *series_config(series), argument).refused(*words)
    assert not Path("runs").exists()


def test_a_callable_that_is_no_loader_is_refused_before_it_is_called():
    spec = {"module": "os", "type": "mkdir", "args": {"path": "made"}}
    with pytest.raises(ConfigError, match="not a subclass of Loader"):
        build_loader(spec)
    assert not Path("made").exists()


def test_yaml_json_and_a_runs_own_config_give_the_same_run(series):
    _, path = series_config(series)
    text = json.dumps(read_json(path))[:-1] + ', "optimizer": {"args": {"lr": 3e-3}}}'
    Path("a.json").write_text(text)
    Path("a.yaml").write_text(yaml.dump(read_json(path)) + "optimizer:\n  args:\n    lr: 3e-3\n")
    first = train("-c", "a.json", to="json")
    assert weights(train("-c", "a.yaml", to="yaml")) == weights(first)
    assert weights(train(*series_config(series), to="other rate")) != weights(first)

    run("train", "-c", first / "config.yaml").ok()
    (again,) = Path("runs", "croissant").iterdir()
    assert weights(again) == weights(first)


def test_paths_are_found_from_the_working_folder_and_stored_absolute(tmp_path):
    folder = write_series(tmp_path / "Größe=3 {neu}, b")
    config = series_config("nowhere")
    trained = train(*config, f"data_loader.args.data_dir={folder.name}", to="my run=1")
    stored = yaml.safe_load((trained / "config.yaml").read_text(encoding="utf-8"))
    assert stored["data_loader"]["args"]["data_dir"] == str(folder)
    assert stored["run_dir"] == str(tmp_path / "my run=1")


def test_help_lists_the_presets():
    shown = run("train", "--help").ok().out
    assert all(name in shown for name in ("rddac_force", "croissant", "fcn", "tensorboard"))
