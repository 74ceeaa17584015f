"""What a report shows of curves and of a detector's verdicts: figures, and lists of records."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from trainrig.data import Field, Source
from trainrig.data.batch import to_numpy
from trainrig.formatting import counted, fraction, measured
from trainrig.predictor.evaluation import Evaluation
from trainrig.report.figures import BLUE, GREY, RED, head_charts, new_axes, with_unit
from trainrig.report.summary import with_planted
from trainrig.runs.inventory import find_ids
from trainrig.tasks import Curves
from trainrig.tasks.base import Chart, Listing, Outputs, Sketch
from trainrig.tasks.inspection import NEAREST, PLANTED, Inspection, known
from trainrig.tasks.threshold import area_under, roc_curve

MOST_LISTED = 10_000
MOST_SKETCHED = 2000
MOST_POINTS = 20_000
RECORDS_DRAWN = 4
BAND_SPREADS = 3
AMBER = "#f5b83d"


def curve_charts(
    task: Curves, source: Source, ids: Sequence[Any], outputs: Outputs
) -> list[Chart | Listing]:
    """Draw predicted curves, and the verdicts on the measured ones if the data has those."""
    spread = to_numpy(task.spread)
    if not task.threshold or "anomaly_score" not in outputs:
        return [expected_curves(ids, outputs["prediction"], spread, task.target)]
    if task.detector:
        return [*verdicts(task.inspection, source, ids, outputs), *head_charts(task, outputs)]
    worst = task.channel_scores(outputs).argmax(axis=1)
    return [
        most_anomalous(ids, outputs, worst, spread, task.target),
        score_chart(ids, outputs, task.threshold.value, when=None),
        *head_charts(task, outputs),
    ]


def verdicts(
    inspection: Inspection,
    source: Source,
    ids: Sequence[Any],
    outputs: Outputs,
    columns: Iterable[str] = (),
) -> list[Chart | Listing]:
    """Return the charts and lists. The lists show the table's `columns` and its first date."""
    assert inspection.threshold
    table, when = table_of(source, ids, columns)
    outputs = with_planted(source, ids, outputs)
    if PLANTED in outputs:
        table["planted"] = outputs[PLANTED]

    (normal, fault), flags = known(outputs), outputs["is_anomaly"]
    scores = outputs["anomaly_score"]
    ranked = np.argsort(-scores, kind="stable")
    charts = curves(inspection, ids, outputs, ranked) if "worst_curve" in outputs else []
    charts.append(score_chart(ids, outputs, inspection.threshold.value, when))
    if normal.any() and fault.any():
        charts.append(trade_off(outputs))

    def listing(title: str, note: str, chosen: np.ndarray) -> Listing:
        return _listing(title, note, inspection, ids, outputs, table, ranked[chosen[ranked]])

    planted = fault & (PLANTED in outputs)
    lists = [
        ("Planted faults", "These faults were planted in the synthetic data.", planted),
        ("Flagged records", "Their score is above the threshold.", flags),
        ("Misses", "These known faults were not flagged.", fault & ~flags),
        ("False alarms", "These normal records were flagged.", normal & flags),
    ]
    return [*charts, *(listing(*entry) for entry in lists if entry[2].any())]


def suspect_list(
    inspection: Inspection, source: Source, suspects: Evaluation, columns: Iterable[str] = ()
) -> Listing:
    """List the records that were said to be normal, but were set aside."""
    outputs, ids = suspects.outputs, suspects.ids
    groups = outputs["group"]
    table = table_of(source, ids, columns)[0] | {"split": outputs["split"]}
    table["group"] = np.where(groups > 0, groups.astype(str), "")
    note = "They were said to be normal, but stand out so far that the detector was fitted without "
    note += "them. Those that are alike form a group. To make a good record and its whole group "
    example = ids[int((groups == 1).argmax())]
    note += f"normal, train again with its id in task.args.trusted, such as [{example!r}]."
    ranked = np.argsort(-outputs["anomaly_score"], kind="stable")
    return _listing("Suspects", note, inspection, ids, outputs, table, ranked)


def table_of(
    source: Source, ids: Sequence[Any], columns: Iterable[str]
) -> tuple[dict[str, np.ndarray], tuple[str, np.ndarray] | None]:
    """Return these records' first date column and `columns`, and then the name and the dates."""
    places = find_ids(np.array(ids), source.ids)
    dated = [name for name, values in source.columns.items() if values.dtype.kind == "M"][:1]
    table = {n: source.columns[n][places] for n in (*dated, *columns) if n in source.columns}
    return table, (dated[0], table[dated[0]]) if dated else None


def _listing(
    title: str,
    note: str,
    inspection: Inspection,
    ids: Sequence[Any],
    outputs: Outputs,
    table: dict[str, np.ndarray],
    records: np.ndarray,
) -> Listing:
    shown = records[:MOST_LISTED]
    cells: dict[str, Any] = {"id": [ids[record] for record in shown]}
    for name, values in table.items():
        texts = values[shown].astype("M8[s]" if values.dtype.kind == "M" else str).astype(str)
        cells[name] = np.char.replace(texts, "T", " ") if values.dtype.kind == "M" else texts
    cells["anomaly score"] = [measured(score) for score in outputs["anomaly_score"][shown]]
    cells["flagged"] = np.where(outputs["is_anomaly"][shown], "yes", "no").tolist()
    if "kind" in outputs and outputs["kind"].any():
        cells["kind"] = [kind or "" for kind in outputs["kind"][shown].tolist()]
    if "worst_channel" in outputs:
        cells["worst channel"] = outputs["worst_channel"][shown].tolist()
    if "worst_view" in outputs:
        cells["worst view"] = [_view(inspection, outputs, record) for record in shown]
    for name in NEAREST:
        if name in outputs and (outputs[name][shown] != "").any():
            cells[name.replace("_", " ")] = outputs[name][shown].tolist()
    note = f"{counted(len(records), 'record')}, highest score first. {note}"
    if len(records) > MOST_LISTED:
        note += f" The first {MOST_LISTED:,} are listed; an inference's predictions.csv has all."
    if "worst_curve" in outputs:
        stretches = zip(outputs["worst_from"][shown], outputs["worst_to"][shown], strict=True)
        cells[f"worst {with_unit(*inspection.axis)}"] = [
            f"{measured(first, digits=6)} to {measured(last, digits=6)}"
            for first, last in stretches
        ]
        cells["beside the nearest normal curves"] = [
            _sketch(outputs, record) if place < MOST_SKETCHED else ""
            for place, record in enumerate(shown)
        ]
    return Listing(title, note, list(cells), list(zip(*cells.values(), strict=True)))


def _view(inspection: Inspection, outputs: Outputs, record: int) -> str:
    if (view := str(outputs["worst_view"][record])) != "spectrum":
        return view
    low, high = (outputs[f"worst_band_{end}"][record] for end in ("from", "to"))
    return f"spectrum, {measured(low)} to {measured(high)} {inspection.band_unit}"


def _sketch(outputs: Outputs, record: int) -> Sketch:
    *others, own = lines_of(outputs, record)
    return Sketch(own, others, (outputs["worst_from"][record], outputs["worst_to"][record]))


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


def score_chart(
    ids: Sequence[Any], outputs: Outputs, threshold: float, when: tuple[str, np.ndarray] | None
) -> Chart:
    """Draw each record's score. `when` is the name and the values of a column of dates."""
    values, flags = outputs["anomaly_score"], outputs["is_anomaly"]
    normal, fault = known(outputs)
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
    axes.axhline(threshold, color="black", lw=1, ls="--", label=f"threshold {measured(threshold)}")
    if values.max() > 5 * max(threshold, 1):
        axes.set_yscale("symlog", linthresh=1, linscale=0.5)
        axes.yaxis.set_major_formatter(lambda value, _: measured(value))
        axes.set_ylim(min(values.min(), 0) - 0.2, 1.4 * values.max())
    if when:
        axes.xaxis.set_major_formatter(ConciseDateFormatter(axes.xaxis.get_major_locator()))
    for record in np.flatnonzero(flags).tolist() if flags.sum() <= 8 else ():
        axes.annotate(f" {str(ids[record])[:30]}", (x[record], values[record]), fontsize=8)
    axes.set(xlabel=name, ylabel="anomaly score")
    figure.legend(loc="outside upper left", ncols=5, markerscale=1.5)
    caption = "Records above the line are flagged."
    if not drawn.all():
        caption += f" {MOST_POINTS:,} of {len(values):,} are drawn."
    return Chart("The score over time" if when else "Anomaly scores", caption, figure)


def trade_off(outputs: Outputs) -> Chart:
    normal, fault = known(outputs)
    counts = roc_curve(outputs["anomaly_score"][normal | fault], fault[normal | fault])
    figure, axes = new_axes(4.2, 3.6)
    label = f"ROC AUC {fraction(area_under(counts))}"
    axes.plot(*100 * counts / counts[:, -1:], color=BLUE, label=label)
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
        draw_record(axes, inspection, outputs, record)
        verdict = "flagged" if outputs["is_anomaly"][record] else "not flagged"
        score = measured(outputs["anomaly_score"][record])
        axes.set_title(f"{str(ids[record])[:30]}: score {score}, {verdict}")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def draw_record(axes: Axes, inspection: Inspection, outputs: Outputs, record: int) -> None:
    """Draw a record's worst channel over its nearest normal curves."""
    *others, own = lines_of(outputs, record)
    for place, line in enumerate(others):
        axes.plot(*line, color=BLUE, lw=1, alpha=0.7, label=None if place else "nearest normal")
    axes.plot(*own, color=RED, lw=1.3, label="measured")
    stretch = outputs["worst_from"][record], outputs["worst_to"][record]
    axes.axvspan(*stretch, color=AMBER, alpha=0.3, lw=2, zorder=0, label="most to blame")
    name, field = str(outputs["worst_channel"][record]), inspection.field
    unit = field.unit_of(field.channel_names.index(name))
    axes.set(xlabel=with_unit(*inspection.axis), ylabel=with_unit(name, unit))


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
