"""The transforms of RDDAC's tables, on tables whose right result can be read off."""

import numpy as np
import pytest

from trainrig import DamagedRecordError
from trainrig.data import Field
from trainrig.datasets.rddac import AlignOnDepth, CleanForce, CleanOil, CleanSheet, Tare
from trainrig.datasets.rddac.demo import Part

CELLS = [f"load_cell_{number}" for number in range(1, 5)]
FORCE = Field("force", channels=("time", *CELLS, "punch_temp", "punch_pos", "total_force"))
SHEET = Field("sheet", channels=("sensor_position", "sheet_thickness"))
OIL = Field("oil", channels=("sensor_position", "oil_value"))


def stroke(rows, offset):
    """A punch that goes down 60 mm and back. Each force is `offset`, plus 2 kN per mm of depth."""
    depth = 30 - np.abs(np.linspace(-60, 60, rows))
    force = offset + 2 * depth.clip(0)
    columns = [np.arange(rows) / 300, *[force] * 4, np.full(rows, 20.26), 418.66 + depth, force]
    return np.column_stack(columns).astype("f4")


@pytest.mark.parametrize("offset", [-1, 70])
def test_cleaned_forces_start_at_0_whatever_the_sign_of_their_offset(offset):
    cleaned = CleanForce().apply(stroke(721, offset), FORCE)
    assert cleaned.shape == (600, 8)
    assert cleaned[[0, 1, -1], 0] == pytest.approx([0, 0.0033, 1.9967])
    assert cleaned[:, [1, 7]].min(axis=0).tolist() == [0, 0]
    assert cleaned.max(axis=0)[5:] == pytest.approx([20.3, 448.5, 60])


@pytest.mark.parametrize(("rows", "offset"), [(721, -1), (1141, 70)])
def test_aligned_forces_do_not_depend_on_speed_or_offset(rows, offset):
    aligned = AlignOnDepth(points=7).apply(Tare().apply(stroke(rows, offset), FORCE), FORCE)
    assert aligned[:, 4] == pytest.approx([0, 10, 20, 30, 40, 50, 60], abs=0.01)


def test_a_cleaned_sheet_has_its_last_200_rows_and_nan_for_error_codes():
    table = np.column_stack([50 + np.arange(209), np.full(209, 990.126)]).astype("f4")
    table[10, 1] = -103697
    cleaned = CleanSheet().apply(table, SHEET)
    assert cleaned[:, 0].tolist() == list(range(200))
    assert cleaned[:3, 1] == pytest.approx([990.13, np.nan, 990.13], nan_ok=True)


def test_cleaned_oil_bridges_nans_and_outliers_and_averages_repeats():
    position = np.repeat(np.arange(3.0, 211), 2)
    oil = 1 + position / 100 + np.tile([-0.01, 0.01], 208)
    oil[position == 50], oil[position == 90] = np.nan, 9
    cleaned = CleanOil().apply(np.column_stack([position + 0.2, oil]).astype("f4"), OIL)
    assert cleaned[:, 1] == pytest.approx(1 + np.arange(200).clip(3) / 100)


@pytest.mark.parametrize(
    ("transform", "table", "field"),
    [
        (CleanOil(), np.array([[1, np.nan], [300, 1]]), OIL),
        (CleanForce(), stroke(61, 0), FORCE),
        (Tare(), stroke(721, 0)[300:], FORCE),
    ],
)
def test_a_table_with_nothing_to_go_by_is_damaged(transform, table, field):
    with pytest.raises(DamagedRecordError, match=field.name):
        transform.apply(table, field)


@pytest.mark.parametrize(
    ("transform", "simulate", "field"),
    [
        (Tare("x"), Part.force, FORCE),
        (AlignOnDepth("x"), Part.force, FORCE),
        (CleanForce("x"), Part.force, FORCE),
        (CleanSheet("x"), Part.sheet, SHEET),
        (CleanOil("x"), Part.oil, OIL),
    ],
)
def test_a_table_gives_the_same_alone_and_among_longer_ones(transform, simulate, field):
    tables = [simulate(Part(id)).astype("f4") for id in (0, 1, 2, 1501, 1502, 8000)]
    tables.append(tables[0][: len(tables[0]) * 11 // 20])
    together = transform.on_many([{"x": table} for table in tables], {"x": field})
    for table, made in zip(tables, together, strict=True):
        np.testing.assert_array_equal(made[transform.output], transform.apply(table, field))
