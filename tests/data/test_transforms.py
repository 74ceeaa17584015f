import numpy as np
import pytest

from support import series_args, write_signal
from trainrig import ConfigError, DamagedRecordError
from trainrig.datasets.croissant import CroissantDataLoader


def step(type, **args):
    return {"module": "trainrig.transforms", "type": type, "args": {"field": "signal", **args}}


def loader(folder, **args):
    return CroissantDataLoader(**series_args(folder, shuffle=False, **args))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_is_damage_unless_it_is_filled(series, value):
    write_signal(series / "0.h5", np.full((16, 2), [value, 1], "f4"))
    with pytest.raises(DamagedRecordError, match=r"0\.h5.*'signal' is empty, NaN or infinite"):
        len(loader(series))
    batch = next(iter(loader(series, transforms=[step("FillMissing", value=-1)])))
    assert batch["signal"][0].tolist() == [[-1, 1]] * 16


def test_masks_add_up_and_a_peak_passes_over_what_they_hide(series):
    write_signal(series / "0.h5", np.array([[np.nan, 50], [1, 999], [2, 3], [4, 1]] * 4, "f4"))
    steps = [
        step("MaskMissing"),
        step("MaskMissing", value=999),
        step("Peak", channel="b", output="top"),
    ]
    peaks = loader(series, transforms=steps, target="top")
    batch = next(iter(peaks))
    assert batch["signal_mask"][0, :4].tolist() == [False, False, True, True]
    assert (batch["top"][0], peaks.fields["top"].unit) == (3, "mm")


def test_a_mask_follows_its_field_to_a_new_name(series):
    write_signal(series / "0.h5", np.array([[np.nan, 50], [1, 2]] * 8, "f4"))
    steps = [step("MaskMissing"), step("PickChannels", channels=["b"], output="b")]
    picked = loader(series, transforms=steps, inputs=["b"])
    assert next(iter(picked))[picked.fields["b"].mask][0, :2].tolist() == [False, True]


def test_noise_is_new_each_epoch_and_stays_out_of_validation(series):
    noisy, plain = loader(series, augment=[step("AddNoise", std=2)]), loader(series)
    noise = next(iter(noisy))["signal"] - next(iter(plain))["signal"]
    assert noise.std().item() == pytest.approx(2, rel=0.1)
    noisy.set_epoch(1)
    assert not (next(iter(noisy))["signal"] - next(iter(plain))["signal"]).allclose(noise)
    first, second = (next(iter(each.split_validation()))["signal"] for each in (noisy, plain))
    assert first.equal(second)


@pytest.mark.parametrize(
    ("where", "ids"),
    [
        ({"colour": "red", "subject": {"max": 1}}, [0, 3, 6]),
        ({"index": [1, 2, 5], "label": "high"}, [1, 5]),
        (lambda row: row.subject == 2, [8, 9, 10, 11]),
    ],
)
def test_where_keeps_the_rows_that_meet_every_condition(series, where, ids):
    assert loader(series, where=where).ids == ids


@pytest.mark.parametrize(
    ("where", "advice"),
    [
        ({"color": "red"}, "'colour'"),
        ({"colour": "gren"}, "'green'"),
        ({"height": {"mn": 1}}, "'min'"),
    ],
)
def test_a_typo_in_where_gets_the_nearest_name(series, where, advice):
    with pytest.raises(ConfigError, match=f"Did you mean {advice}"):
        len(loader(series, where=where))
