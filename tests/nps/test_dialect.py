"""Upstream's JSON files, as settings."""

import pytest

from nps.events import as_file, inference_config, training_config
from trainrig import ConfigError
from trainrig.config.compose import compose_inference, compose_training
from trainrig.config.schema import InferConfig, TrainConfig
from trainrig.terminal import collected_warnings

LEAST = {"n_gpu": 0, "data_loader": {"args": {"data_dir": "events", "feature_mode": "hit"}}}


@pytest.fixture
def training(tmp_path):
    def translated(config):
        return TrainConfig.parse(
            compose_training(as_file(tmp_path / "t.json", config), []).settings()
        )

    return translated


@pytest.fixture
def inference(tmp_path):
    def translated(config):
        return InferConfig.parse(
            compose_inference(as_file(tmp_path / "i.json", config), []).settings()
        )

    return translated


def test_the_tutorials_values_arrive(training):
    config = training(training_config("events", "out", apply_downsample=True, repul_scale=2))
    assert (config.name, config.runs_dir) == ("vtp_hit", "out")
    assert config.optimizer.args == {"lr": 0.001, "weight_decay": 0.0001}
    assert (config.lr_scheduler.type, config.lr_scheduler.interval) == ("StepLR", "epoch")
    trainer = config.trainer
    assert (trainer.epochs, trainer.early_stopping, trainer.monitor) == (100, 15, "val_loss")
    assert (config.task.args["noise_scale"], config.task.args["repul_scale"]) == (0.1, 2)
    assert config.data_loader.args["augment"][0]["args"] == {"mask_scale": 5, "noise_idx": -1}


def test_omitted_keys_take_upstreams_defaults_and_not_the_presets(training):
    config = training(LEAST | {"arch": {"module": "models.hit_gnn_oc", "type": "HitGnnOcModel"}})
    trainer = config.trainer
    assert (trainer.epochs, trainer.early_stopping, trainer.monitor) == (5, None, "train/loss")
    assert (trainer.accelerator, config.runs_dir, config.lr_scheduler) == ("cpu", "saved", None)
    assert (config.model.args, config.task.args["noise_scale"]) == ({}, 0)
    assert not config.data_loader.args.keys() & {"validation_split", "batch_size", "augment"}


def test_a_split_of_null_is_no_validation(training):
    config = training_config("events")
    config["data_loader"]["args"]["validation_split"] = None
    assert training(config).data_loader.args["validation_split"] == 0


def test_keys_without_effect_are_named(training):
    config = training_config("events", verbosity=2) | {"model_pth": "a.pth", "report": {"seed": 1}}
    config["data_loader"]["args"]["pin_memory"] = True
    with collected_warnings() as warnings:
        training(config)
    (warning,) = warnings
    for key in ("save_period", "verbosity", "mask_scale", "pin_memory", "model_pth", "report"):
        assert key in warning


def test_more_gpus_than_there_are_is_no_error(training):
    with collected_warnings() as warnings:
        assert training(LEAST | {"n_gpu": 99}).trainer.devices < 99
    assert "n_gpu is 99" in warnings[0]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"data_loader": {"args": {"source": "torch"}}}, "no cluster_type"),
        ({"data_loader": {"args": {"feature_mode": "waveform"}}}, "not waveforms. Set it to 'hit'"),
        ({"data_loader": {"args": {}}}, "waveforms, which are the default"),
        ({"data_loader": {"args": {"batch_szie": 4}}}, "batch_szie.*'batch_size'"),
        ({"trainer": {"epohcs": 4}}, "trainer.epohcs.*'epochs'"),
        ({"trainer": {"mnt_mode": "max"}}, "loss needs 'min'"),
        ({"trainer": {"module": "training.waveform_trainer"}}, "not training.waveform_trainer"),
        ({"trainer": {"apply_downsample": "maybe"}}, "trainer.apply_downsample"),
        ({"arch": "gravnet"}, "arch: .*expected a block"),
        ({"n_gpu": -1}, "n_gpu"),
    ],
)
def test_a_mistake_names_file_and_cause(training, change, cause):
    with pytest.raises(ConfigError, match=f"t.json: .*{cause}"):
        training(LEAST | change)


@pytest.mark.parametrize(
    "block",
    [
        {"args": {"hyperparameters": {"beta_thres": 0.2}}},
        {"hyperparameters": {"beta_thres": 0.2}},
        {"beta_thres": 0.2},
    ],
)
def test_thresholds_are_found_in_each_revisions_place(inference, block):
    config = inference(inference_config("events", "run") | {"inference": block, "save_dir": "out"})
    assert (config.task.args["beta_thres"], config.task.args["dist_thres"]) == (0.2, 0.5)
    assert (config.run, config.data, config.runs_dir) == ("run", "events", "out")
