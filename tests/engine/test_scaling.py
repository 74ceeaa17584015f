import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support import (
    infer,
    read_json,
    read_rows,
    run,
    series_args,
    series_config,
    train,
    write_signal,
)
from trainrig.config.schema import TrainConfig
from trainrig.data import Field, FieldBatch
from trainrig.datasets.croissant import CroissantDataLoader
from trainrig.scalers import MinMaxScaler, RobustScaler, StandardScaler
from trainrig.training.fit import new_predictor

TRAIN_IDS = [id for id in range(40) if id // 2 % 10 < 8]


def fitted(folder, scaling=None, **args):
    loader = CroissantDataLoader(**series_args(folder, **args))
    parts = {
        "data_loader": {"module": "datasets.croissant", "type": "CroissantDataLoader"},
        "task": {"module": "trainrig.tasks", "type": "Regression"},
        "model": {"module": "trainrig.models", "type": "MLP"},
    }
    predictor = new_predictor(TrainConfig.parse(parts | {"scaling": scaling or {}}), loader)
    return predictor, loader


def signal(folder, id):
    with h5py.File(folder / f"{id}.h5") as file:
        return file["signal/data"][()]


def statistics(kind, values):
    low, median, high = np.quantile(values, [0.25, 0.5, 0.75], axis=0)
    return {
        StandardScaler: (values.mean(axis=0), values.std(axis=0)),
        MinMaxScaler: (values.min(axis=0), np.ptp(values, axis=0)),
        RobustScaler: (median, high - low),
    }[kind]


@pytest.mark.parametrize("kind", [StandardScaler, MinMaxScaler, RobustScaler])
@given(seed=st.integers(0, 99), mean=st.sampled_from([0, -3, 1e6]), size=st.integers(1, 20))
def test_streamed_statistics_match_float64_on_the_whole(kind, seed, mean, size):
    values = (mean + np.random.RandomState(seed).randn(20, 6, 3)).astype("f4")
    scaler = kind()
    scaler.field = Field("x", shape=(6, 3), level="row")
    for part in torch.from_numpy(values).split(size):
        scaler.observe(FieldBatch(range(len(part)), {"x": part}))
    scaler.finish()
    offset, scale = statistics(kind, values.reshape(-1, 3).astype(float))
    np.testing.assert_allclose(scaler.offset, offset, rtol=1e-12, atol=1e-12)
    np.testing.assert_allclose(scaler.scale, scale, rtol=1e-8)
    scaled = scaler(FieldBatch(range(20), {"x": torch.from_numpy(values)}))
    np.testing.assert_allclose(scaled, (values.astype(float) - offset) / scale, atol=1e-5)


def test_only_training_records_count_and_padding_does_not(series):
    for id in range(40):
        values = signal(series, id)[: 8 + id % 9]
        write_signal(series / f"{id}.h5", values if id in TRAIN_IDS else values * 1000)
    predictor, _ = fitted(series, variable_length="pad", length=50)
    rows = np.concatenate([signal(series, id) for id in TRAIN_IDS]).astype(float)
    scaler = predictor.scaling.by_name["signal"]
    np.testing.assert_allclose(scaler.offset, rows.mean(axis=0))
    np.testing.assert_allclose(scaler.scale, rows.std(axis=0))


@pytest.mark.parametrize("name", ["standard", "minmax", "robust"])
def test_a_constant_channel_scales_to_zero(series, name):
    for id in range(40):
        write_signal(series / f"{id}.h5", signal(series, id) * np.float32([1, 0]) + np.float32(0.1))
    predictor, loader = fitted(series, {"default": name})
    scaled = predictor.scaling.scale("signal", next(iter(loader)))
    assert scaled.isfinite().all()
    assert scaled[..., 1].abs().max() < 1e-6


def test_fixed_constants_are_used_as_given(series):
    scaling = {"signal": {"type": "FixedScaler", "args": {"offset": 10, "scale": [2, 4]}}}
    predictor, loader = fitted(series, scaling)
    batch = next(iter(loader))
    expected = (batch["signal"] - 10) / torch.tensor([2, 4])
    torch.testing.assert_close(predictor.scaling.scale("signal", batch), expected)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_value_that_is_not_finite_is_damage_unless_it_is_filled(series, bad):
    values = signal(series, 3)
    values[5, 1] = bad
    write_signal(series / "3.h5", values)
    config = series_config(series)
    run("train", *config).refused("3.h5", "'signal'", "on_error=skip")

    skipped = train(*config, "data_loader.args.on_error=skip", to="skipped")
    assert list(read_json(skipped / "run.json")["data"]["skipped_records"]) == ["3"]
    assert 3 not in read_json(skipped / "splits.json")["train"]

    fill = "{module:trainrig.transforms,type:FillMissing,args:{field:signal,value:15}}"
    filled = train(*config, f"data_loader.args.transforms=[{fill}]", to="filled")
    assert 3 in read_json(filled / "splits.json")["train"]


def test_predictions_and_metrics_are_in_the_targets_own_units(series):
    out = infer(train(*series_config(series), "trainer.epochs=40"))
    heights = {row["index"]: float(row["height"]) for row in read_rows(series / "table.csv")}
    errors = [
        float(row["prediction"]) - heights[row["id"]] for row in read_rows(out / "predictions.csv")
    ]
    scores = read_json(out / "metrics.json")
    assert np.abs(errors).max() < 0.5
    assert scores["metrics"]["mae"] == pytest.approx(np.abs(errors).mean())
    mean = np.mean([heights[str(id)] for id in TRAIN_IDS])
    baseline = np.mean([abs(heights[id] - mean) for id in ("18", "19", "38", "39")])
    assert scores["baselines"]["mean"]["mae"] == pytest.approx(baseline)
