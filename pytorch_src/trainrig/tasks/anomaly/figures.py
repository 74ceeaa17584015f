"""Figures of a detector's verdicts. Importing this module imports matplotlib."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from trainrig.formatting import measured
from trainrig.tasks.anomaly import outcomes
from trainrig.tasks.anomaly.inspection import Inspection
from trainrig.tasks.figures import BLUE, GREY, RED, new_axes, with_unit
from trainrig.tasks.hooks import Chart, Outputs
from trainrig.tasks.roc import area_under, roc_curve

RECORDS_DRAWN = 4
MOST_POINTS = 20_000
AMBER = "#f5b83d"


def curves(
    inspection: Inspection, ids: Sequence[Any], outputs: Outputs, ranked: np.ndarray
) -> list[Chart]:
    """Draw records beside their normal neighbours. `ranked` runs from the highest score down."""
    flagged = ranked[outputs["is_anomaly"][ranked]]
    caption = (
        "The worst channel of each, beside that of the nearest normal training records. The "
        "stretch that is most to blame is shaded."
    )
    groups = {"The most anomalous records": ranked[:RECORDS_DRAWN]}
    if len(flagged) >= 2 * RECORDS_DRAWN:
        rest = np.array_split(flagged[RECORDS_DRAWN:], RECORDS_DRAWN)
        groups["Flagged records, evenly by rank"] = np.array([p[len(p) // 2] for p in rest])
    return [
        Chart(title, caption, _panels(inspection, ids, outputs, records))
        for title, records in groups.items()
    ]


def scores(
    ids: Sequence[Any], outputs: Outputs, threshold: float, when: tuple[str, np.ndarray] | None
) -> Chart:
    """Draw each record's score. `when` is the name and the values of a column of dates."""
    values, flags = outputs["anomaly_score"], outputs["is_anomaly"]
    normal, fault = outcomes.known(outputs)
    name, x = when or ("record, in order", np.arange(len(values)))
    drawn = np.random.RandomState(0).permutation(len(values)) < MOST_POINTS
    unknown = ~(normal | fault)
    figure, axes = new_axes(7.0, 3.6)
    for label, colour, group in (
        ("known fault", RED, fault),
        ("flagged", AMBER if fault.any() else RED, unknown & flags),
        ("not flagged", GREY if normal.any() else BLUE, unknown & ~flags),
        ("normal", BLUE, normal),
    ):
        if (group := group & drawn).any():
            size = 14 if len(values) < 500 else 6
            axes.scatter(x[group], values[group], s=size, lw=0, color=colour, label=label)
    axes.axhline(threshold, color="black", lw=1, ls="--", label=f"threshold {threshold:.3g}")
    if values.max() > 5 * max(threshold, 1):
        axes.set_yscale("symlog", linthresh=1, linscale=0.5)
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.set_ylim(min(values.min(), 0) - 0.2, 1.4 * values.max())
    if when:
        axes.xaxis.set_major_formatter(ConciseDateFormatter(axes.xaxis.get_major_locator()))
    for record in np.flatnonzero(flags).tolist() if flags.sum() <= 8 else ():
        axes.annotate(f" {str(ids[record])[:30]}", (x[record], values[record]), fontsize=8)
    axes.set(xlabel=name, ylabel="anomaly score")
    figure.legend(loc="outside upper left", ncols=5, markerscale=1.5)
    caption = "Records above the line are flagged by is_anomaly."
    if not drawn.all():
        caption += f" {MOST_POINTS:,} of {len(values):,} are drawn."
    return Chart("The score over time" if when else "Anomaly scores", caption, figure)


def trade_off(outputs: Outputs) -> Chart:
    normal, fault = outcomes.known(outputs)
    counts = roc_curve(outputs["anomaly_score"][normal | fault], fault[normal | fault])
    figure, axes = new_axes(4.2, 3.6)
    axes.plot(*100 * counts / counts[:, -1:], color=BLUE, label=f"AUROC {area_under(counts):.3f}")
    point = [100 * outputs["is_anomaly"][group].mean() for group in (normal, fault)]
    axes.plot(*point, "o", color=RED, label="the threshold")
    axes.set_xscale("symlog", linthresh=1)
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set(xlabel="false alarms (%)", ylabel="faults caught (%)", xlim=(-0.05, 100))
    axes.legend(loc="lower right")
    caption = "At every threshold. task.args.false_alarm_rate moves it, also at inference."
    return Chart("Faults caught against false alarms", caption, figure)


def lines_of(outputs: Outputs, record: int) -> list[np.ndarray]:
    """The nearest normal curves and, last, the record's own: each as (2, points) of x and y."""
    spans = [*outputs["nearest_curves_span"][record], outputs["worst_curve_span"][record]]
    values = [*outputs["nearest_curves"][record], outputs["worst_curve"][record]]
    return [
        np.stack([np.linspace(x[0], x[1], len(y)), y]) for x, y in zip(spans, values, strict=True)
    ]


def _panels(
    inspection: Inspection, ids: Sequence[Any], outputs: Outputs, records: np.ndarray
) -> Figure:
    figure = Figure((2.9 * max(2, len(records)) + 0.4, 3.0), layout="constrained")
    for axes, record in zip(
        figure.subplots(1, len(records), squeeze=False)[0], records, strict=True
    ):
        _panel(axes, inspection, outputs, record)
        verdict = "flagged" if outputs["is_anomaly"][record] else "not flagged"
        score = measured(outputs["anomaly_score"][record])
        axes.set_title(f"{str(ids[record])[:30]}: score {score}, {verdict}")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def _panel(axes: Axes, inspection: Inspection, outputs: Outputs, record: int) -> None:
    *others, own = lines_of(outputs, record)
    for place, line in enumerate(others):
        axes.plot(*line, color=BLUE, lw=1, alpha=0.7, label=None if place else "nearest normal")
    axes.plot(*own, color=RED, lw=1.3, label="measured")
    stretch = outputs["worst_from"][record], outputs["worst_to"][record]
    axes.axvspan(*stretch, color=AMBER, alpha=0.3, lw=2, zorder=0, label="most to blame")
    name, field = str(outputs["worst_channel"][record]), inspection.field
    unit = field.unit_of(field.channel_names.index(name))
    axes.set(xlabel=with_unit(*inspection.axis), ylabel=with_unit(name, unit))
