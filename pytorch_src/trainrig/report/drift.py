"""What a report shows of drift: its causes, and a control chart where the records have dates."""

from statistics import NormalDist

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from trainrig.data.dependence import Neighbours
from trainrig.monitoring.causes import subject_of
from trainrig.monitoring.drift import MOST_NAMED, Drift, Track
from trainrig.report.figures import BLUE, GREY, MOST_POINTS, RED, with_unit
from trainrig.report.page import Section
from trainrig.tasks import Chart, Listing

MOST_GROUPS, SMALLEST_GROUP = 60, 10
LIMIT = 3
"""The control limits lie this many standard errors from the centre."""
MEDIAN_ERROR = 1.2533
"""The standard error of a median, in those of a mean."""


def drift_section(drift: Drift) -> Section:
    """Return the report's part on drift. It has figures and lists only where they add something."""

    def parts() -> list[Chart | Listing]:
        found: list[Chart | Listing] = [control_chart(drift)] if drift.tracks else []
        if len(drift.causes) > MOST_NAMED:
            rows = [(cause.name, f"{cause.size:.1f}", cause.text) for cause in drift.causes]
            header = ("name", "size (standard deviations)", "change")
            found.append(Listing("All that has changed", "The strongest first.", header, rows))
        return found

    return Section("Drift", [drift.message], parts)


def control_chart(drift: Drift) -> Chart:
    """Draw each of the drift's `tracks` over time, against the limits that training gives."""
    figure = Figure((9.0, 0.7 + 2.0 * len(drift.tracks)), layout="constrained")
    grid = figure.subplots(len(drift.tracks), sharex=True, squeeze=False)[:, 0]
    count = min(MOST_GROUPS, drift.records // SMALLEST_GROUP)
    groups = np.array_split(np.arange(drift.records), count)
    for axes, track in zip(grid, drift.tracks, strict=True):
        _panel(axes, track, groups)
        if drift.since is not None:
            start = _dates(np.array(drift.since))
            axes.axvline(start, color=RED, lw=1.2, label=f"change began {drift.began}")
    grid[-1].xaxis.set_major_formatter(ConciseDateFormatter(grid[-1].xaxis.get_major_locator()))
    figure.legend(*grid[0].get_legend_handles_labels(), loc="outside upper left", ncols=5)
    caption = (
        f"Each dot on the line stands for about {len(groups[0]):,} records in a row: their median, "
        "or the share. If the records are as in training, nearly all dots stay within the limits."
    )
    if not drift.found:
        caption += " Shown are the input that differs most from training, and the model's output."
    return Chart("Control chart", caption, figure)


def _panel(axes: Axes, track: Track, groups: list[np.ndarray]) -> None:
    histogram, numbers = track.histogram, track.numbers
    quantity, counts = histogram.quantity, np.array(histogram.counts)
    correlations = np.array(histogram.correlations)
    effects = [Neighbours(track.positions[group]).design_effect(correlations) for group in groups]
    error = np.sqrt(np.median(effects) / len(groups[0]) + histogram.design_effect / counts.sum())
    steps = np.array([-LIMIT, 0, LIMIT]) * error
    if track.aspect.kind == "share":
        is_in = histogram.cells(numbers) == track.aspect.cell
        values = np.array([is_in[group].mean() for group in groups])
        share = counts[track.aspect.cell] / counts.sum()
        low, centre, high = (share + steps * np.sqrt(share * (1 - share))).clip(0, 1)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.set_ylabel("share of records")
    else:
        values = np.array([_median(numbers[group]) for group in groups])
        below = counts[:-2].cumsum() / counts[:-1].sum()
        shares = [NormalDist().cdf(step * MEDIAN_ERROR) for step in steps]
        low, centre, high = np.interp(shares, below, histogram.edges)
        _draw_records(axes, track, [low, high, *values[np.isfinite(values)]])
        axes.set_ylabel(with_unit(quantity.name[:30], quantity.unit))
    x = _dates(np.array([track.times[group[len(group) // 2]] for group in groups]))
    axes.axhspan(low, high, color=BLUE, alpha=0.15, lw=0, label="control limits")
    axes.axhline(centre, color=BLUE, lw=1, ls="--", label="training")
    axes.plot(x, values, "o-", color="black", ms=3, lw=0.8, label="groups of records")
    is_out = (values < low) | (values > high)
    axes.plot(x[is_out], values[is_out], "o", color=RED, ms=4)
    axes.set_title(subject_of(histogram, track.aspect)[:100], loc="left")


def _draw_records(axes: Axes, track: Track, in_view: list[float]) -> None:
    """Draw the single records faintly. A few wild ones must not flatten the line."""
    stride = -(-len(track.numbers) // MOST_POINTS)
    x, y = _dates(track.times[::stride]), track.numbers[::stride]
    axes.scatter(x, y, s=4, lw=0, color=GREY, alpha=0.4, label="records")
    in_view = [*in_view, *np.nanquantile(track.numbers, [0.04, 0.96])]
    margin = 0.2 * np.ptp(in_view)
    axes.set_ylim(min(in_view) - margin, max(in_view) + margin)


def _median(numbers: np.ndarray) -> float:
    given = numbers[np.isfinite(numbers)]
    return float(np.median(given)) if len(given) else np.nan


def _dates(seconds: np.ndarray) -> np.ndarray:
    return (seconds * 1000).astype("datetime64[ms]")
