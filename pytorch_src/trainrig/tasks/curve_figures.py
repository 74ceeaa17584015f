"""Figures for curves. Importing this module imports matplotlib."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from trainrig.data import Field
from trainrig.tasks.base import Chart, Outputs
from trainrig.tasks.figures import BLUE, RED, with_unit

RECORDS_DRAWN = 4
BAND_SPREADS = 3


def most_anomalous(
    ids: Sequence[Any], outputs: Outputs, worst: np.ndarray, spread: np.ndarray, field: Field
) -> Chart:
    """Draw the highest-scoring records' residuals. `worst` holds each record's worst channel."""
    drawn = np.argsort(-outputs["anomaly_score"], kind="stable")[:RECORDS_DRAWN]
    figure = Figure((2.9 * len(drawn) + 0.4, 5), layout="constrained")
    grid = figure.subplots(2, len(drawn), sharex=True, squeeze=False, height_ratios=[3, 2])
    for (upper, lower), record in zip(grid.T, drawn, strict=True):
        channel = worst[record]
        expected, measured, width = (
            values.reshape(len(values), -1)[:, channel]
            for values in (outputs["prediction"][record], outputs["target"][record], spread)
        )
        x = _band(upper, expected, width, field, channel)
        upper.plot(x, measured, color=RED, lw=1.4, label="measured")
        verdict = "anomaly" if outputs["is_anomaly"][record] else "ordinary"
        upper.set_title(f"{ids[record]}: score {outputs['anomaly_score'][record]:.1f}, {verdict}")
        lower.axhspan(-BAND_SPREADS, BAND_SPREADS, color=BLUE, alpha=0.2, lw=0)
        lower.plot(x, (measured - expected) / width, color=RED, lw=1.4)
        lower.set(xlabel=_x_label(field), ylabel="residual (spreads)")
    grid[0, 0].legend()
    caption = (
        f"The worst channel of the {len(drawn)} highest-scoring records, over the expected band: "
        f"the prediction ± {BAND_SPREADS} times the spread of the training residuals."
    )
    return Chart("The most anomalous records", caption, figure)


def expected_curves(
    ids: Sequence[Any], predicted: np.ndarray, spread: np.ndarray, field: Field
) -> Chart:
    count = min(RECORDS_DRAWN, len(ids))
    figure = Figure((2.9 * count + 0.4, 3.2), layout="constrained")
    for record, axes in enumerate(figure.subplots(1, count, squeeze=False)[0]):
        expected, width = (v.reshape(len(v), -1)[:, -1] for v in (predicted[record], spread))
        _band(axes, expected, width, field, field.channel_count - 1)
        axes.set(title=str(ids[record]), xlabel=_x_label(field))
    return Chart("Expected curves", "The data has no measured curves to compare them with.", figure)


def _band(axes: Axes, expected: np.ndarray, spread: np.ndarray, field: Field, channel: int) -> Any:
    start, stop = (field.axis.start, field.axis.stop) if field.axis else (0, len(expected) - 1)
    x, width = np.linspace(start, stop, len(expected)), BAND_SPREADS * spread
    axes.fill_between(x, expected - width, expected + width, color=BLUE, alpha=0.25, lw=0)
    axes.plot(x, expected, color=BLUE, lw=1, label="expected")
    axes.set_ylabel(with_unit(field.channel_names[channel], field.unit_of(channel)))
    return x


def _x_label(field: Field) -> str:
    return with_unit(field.axis.name, field.axis.unit) if field.axis else "row"
