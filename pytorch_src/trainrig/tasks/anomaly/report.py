"""What a report shows of a detector's verdicts: the curves, the scores and lists of records."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trainrig.data import Source
from trainrig.formatting import counted, measured
from trainrig.tasks.anomaly import figures, outcomes
from trainrig.tasks.anomaly.inspection import Inspection
from trainrig.tasks.figures import with_unit
from trainrig.tasks.hooks import Chart, Listing, Outputs, Sketch

MOST_LISTED = 10_000
MOST_SKETCHED = 2000


def details(
    inspection: Inspection,
    source: Source,
    ids: Sequence[Any],
    outputs: Outputs,
    columns: Sequence[str] = (),
) -> list[Chart | Listing]:
    """Return the charts and lists. The lists show the table's `columns` and its first date."""
    order = np.argsort(source.ids)
    places = order[np.searchsorted(source.ids, np.array(ids), sorter=order)]
    dated = [name for name, values in source.columns.items() if values.dtype.kind == "M"][:1]
    table = {n: source.columns[n][places] for n in (*dated, *columns) if n in source.columns}
    planted = np.isin(ids, list(source.planted_faults))
    if source.planted_faults:
        outputs = outputs | {outcomes.KNOWN: np.where(planted, outcomes.FAULT, outcomes.NORMAL)}

    (normal, fault), flags = outcomes.known(outputs), outputs["is_anomaly"]
    scores = outputs["anomaly_score"]
    ranked = np.argsort(-scores, kind="stable")
    when = (dated[0], table[dated[0]]) if dated else None
    charts = figures.curves(inspection, ids, outputs, ranked) if inspection.has_axis else []
    charts.append(figures.scores(ids, outputs, inspection.threshold, when))
    if normal.any() and fault.any():
        charts.append(figures.trade_off(outputs))

    def listing(title: str, note: str, chosen: np.ndarray) -> Listing:
        return _listing(title, note, inspection, ids, outputs, table, ranked[chosen[ranked]])

    lists = [
        ("Planted faults", "These faults were planted in the synthetic data.", planted),
        ("Flagged records", "Their score is above the threshold.", flags),
        ("Misses", "These known faults were not flagged.", fault & ~flags),
        ("False alarms", "These normal records were flagged.", normal & flags),
    ]
    if source.planted_faults:
        table["planted"] = np.array([source.planted_faults.get(id, "") for id in ids])
    return [*charts, *(listing(*entry) for entry in lists if entry[2].any())]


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
    cells["worst channel"] = outputs["worst_channel"][shown].tolist()
    note = f"{counted(len(records), 'record')}, highest score first. {note}"
    if len(records) > MOST_LISTED:
        note += f" The first {MOST_LISTED:,} are listed; an inference's predictions.csv has all."
    if inspection.has_axis:
        stretches = zip(outputs["worst_from"][shown], outputs["worst_to"][shown], strict=True)
        cells[f"worst {with_unit(*inspection.axis)}"] = [
            f"{first:.6g} to {last:.6g}" for first, last in stretches
        ]
        cells["beside the nearest normal curves"] = [
            _sketch(outputs, record) if place < MOST_SKETCHED else ""
            for place, record in enumerate(shown)
        ]
    return Listing(title, note, list(cells), list(zip(*cells.values(), strict=True)))


def _sketch(outputs: Outputs, record: int) -> Sketch:
    *others, own = figures.lines_of(outputs, record)
    return Sketch(own, others, (outputs["worst_from"][record], outputs["worst_to"][record]))
