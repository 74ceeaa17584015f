"""Flagged records sorted into kinds, so that a report shows a few problems and not many alarms."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from trainrig.data import Source
from trainrig.formatting import counted, measured, percent
from trainrig.report.anomaly import draw_record, table_of
from trainrig.report.figures import BLUE, RED, with_unit
from trainrig.report.page import Section
from trainrig.tasks import Chart, Listing, Outputs
from trainrig.tasks.inspection import KNOWN, SIGNATURE, Inspection, known

MOST_COMPARED = 1000
"""So many flagged records are compared with each other. Any others join the nearest of these."""
MOST_KINDS, FEWEST_MEMBERS, SMALLEST_SHARE = 8, 3, 0.02
ALIKE, UNLIKE = 0.1, 0.5
"""Bounds on the mean cosine distance between two groups. Below `ALIKE`, they are one kind."""
NARROW_GAP, WIDE_GAP = 1.4, 2.5
"""The gap that it takes to keep two groups apart: narrow beyond `UNLIKE`, and otherwise wide.
Both are multiples of the usual distance from a member to its nearest fellow."""
LEAST_SPACING = 0.05
PANELS_IN_A_ROW, MOST_BARS = 5, 8


def kinds_of(signatures: np.ndarray) -> np.ndarray:
    """Cluster (records, values) signatures, which say how each record departs from normal.

    Kinds are numbered from 1, the largest first. A record that fits none gets 0.
    """
    directions = signatures[:, :-1].astype(np.float32)
    order = np.random.RandomState(0).permutation(len(directions))
    compared, rest = order[:MOST_COMPARED], order[MOST_COMPARED:]
    fewest = max(FEWEST_MEMBERS, SMALLEST_SHARE * len(compared))
    kinds = np.zeros(len(directions), int)
    if len(compared) < fewest:
        return kinds
    groups = sorted(_groups(directions[compared]), key=len, reverse=True)[:MOST_KINDS]
    for number, members in enumerate(groups, start=1):
        kinds[compared[members]] = number if len(members) >= fewest else 0
    for part in np.array_split(rest, 1 + len(rest) // 4096):
        cosines = directions[part] @ directions[compared].T
        is_near = 1 - cosines.max(axis=1) < UNLIKE
        kinds[part] = np.where(is_near, kinds[compared[cosines.argmax(axis=1)]], 0)
    sizes = np.bincount(kinds)[1:]
    return np.concatenate([[0], 1 + np.argsort(np.argsort(-sizes, kind="stable"))])[kinds]


def _groups(directions: np.ndarray) -> list[list[int]]:
    """Join records from the most alike upwards, and stop where a gap lies between two groups.

    A fault that varies in strength or place fills the space between its extremes, so it stays one
    group, where a fixed number of groups or a fixed distance would cut it up.
    """
    products = (precise := directions.astype(float)) @ precise.T
    between = np.sqrt((products.diagonal() + products.diagonal()[:, None] - 2 * products).clip(0))
    np.fill_diagonal(between, np.inf)

    def gap(first: list[int], second: list[int]) -> float:
        across = between[np.ix_(first, second)]
        spacings = [np.median(between[np.ix_(own, own)].min(axis=1)) for own in (first, second)]
        # A record or two between the groups do not bridge the gap.
        nearest = max(np.sort(across.min(axis=axis))[FEWEST_MEMBERS - 1] for axis in (0, 1))
        return float(nearest / max(float(np.mean(spacings)), LEAST_SPACING))

    # Each node of the tree, as the groups that it falls into.
    nodes = [[[record]] for record in range(len(directions))]
    for left, right, distance in _average_linkage(between**2 / 2):
        halves = nodes[left], nodes[right]
        first, second = ([record for group in half for record in group] for half in halves)
        if any(sum(len(group) >= FEWEST_MEMBERS for group in half) > 1 for half in halves):
            is_apart = True
        elif distance < ALIKE or min(len(first), len(second)) < FEWEST_MEMBERS:
            is_apart = distance > UNLIKE
        else:
            is_apart = gap(first, second) > (NARROW_GAP if distance > UNLIKE else WIDE_GAP)
        nodes.append(halves[0] + halves[1] if is_apart else [first + second])
    return nodes[-1]


def _average_linkage(distances: np.ndarray) -> Iterator[tuple[int, int, float]]:
    """Yield the joins as SciPy's `linkage` lists them, whose import takes longer than this."""
    count = len(distances)
    nodes, sizes = list(range(count)), np.ones(count)
    for node in range(count, 2 * count - 1):
        kept, gone = pair = list(divmod(int(distances.argmin()), count))
        yield min(nodes[kept], nodes[gone]), max(nodes[kept], nodes[gone]), distances[kept, gone]
        distances[kept] = distances[:, kept] = np.average(distances[pair], 0, sizes[pair])
        distances[gone] = distances[:, gone] = np.inf
        nodes[kept], sizes[kept] = node, sizes[pair].sum()


def with_kinds(outputs: Outputs) -> Outputs:
    """Add `kind` to a detector's outputs: 0 for a record that is not flagged, or is a stray."""
    if SIGNATURE not in outputs:
        return outputs
    kinds = np.zeros(len(outputs["is_anomaly"]), int)
    kinds[outputs["is_anomaly"]] = kinds_of(outputs[SIGNATURE][outputs["is_anomaly"]])
    return outputs | {"kind": kinds}


def kinds_section(
    inspection: Inspection, source: Source, ids: Sequence[Any], outputs: Outputs
) -> list[Section]:
    """Return the report's section on the kinds that `with_kinds` found, if it found any."""
    if "kind" not in outputs or not outputs["kind"].any():
        return []
    numbers, flags = outputs["kind"], outputs["is_anomaly"]
    kinds = [_Kind(n, inspection, source, ids, outputs) for n in range(1, numbers.max() + 1)]
    text = f"The {flags.sum():,} flagged records fall into {counted(len(kinds), 'kind')}"
    if strays := int((flags & (numbers == 0)).sum()):
        text += f", but for {strays:,} that fit none"
    text += ". The records of a kind depart from normal in the same way, some more and some less."

    def parts() -> list[Chart | Listing]:
        rows = -(-len(kinds) // PANELS_IN_A_ROW)
        columns = -(-len(kinds) // rows)
        figure = Figure((2.9 * max(1.5, columns) + 0.4, 2.7 * rows + 0.3), layout="constrained")
        for kind in kinds:
            kind.draw(figure.add_subplot(rows, columns, kind.number))
        entries: dict[str, Any] = {}
        for axes in figure.axes:
            handles, labels = axes.get_legend_handles_labels()
            entries |= dict(zip(labels, handles, strict=True))
        figure.legend(entries.values(), entries.keys(), loc="outside lower center", ncols=3)
        caption = "The column that is most to blame for each kind."
        if inspection.has_axis:
            caption = "The typical record of each kind, in the channel that is most to blame."
        cells = [kind.cells() for kind in kinds]
        table = Listing("", "", list(cells[0]), [list(row.values()) for row in cells])
        return [Chart("", caption, figure), table]

    return [Section("Kinds of flagged records", [text], parts)]


class _Kind:
    """The flagged records of one kind, the `channel` that most of them blame, and a typical one."""

    def __init__(
        self,
        number: int,
        inspection: Inspection,
        source: Source,
        ids: Sequence[Any],
        outputs: Outputs,
    ) -> None:
        self.number, self.inspection, self.ids, self.outputs = number, inspection, ids, outputs
        self.members = np.flatnonzero(outputs["kind"] == number)
        self.channel = str(_commonest(outputs["worst_channel"][self.members]))
        self.blaming = self.members[outputs["worst_channel"][self.members] == self.channel]
        middle = outputs[SIGNATURE][self.members].mean(axis=0, dtype=np.float32)
        gaps = np.linalg.norm(outputs[SIGNATURE][self.blaming] - middle, axis=1)
        self.typical = int(self.blaming[gaps.argmin()])
        is_column = not inspection.has_axis and self.channel in source.columns
        self.column = table_of(source, ids, [self.channel])[0][self.channel] if is_column else None

    def cells(self) -> dict[str, object]:
        """Return its row of the table of kinds, by the columns' names."""
        outputs, members = self.outputs, self.members
        share = len(members) / outputs["is_anomaly"].sum()
        cells = {
            "kind": self.number,
            "records": f"{len(members):,} ({percent(share)})",
            "to blame": self._blame(),
            "typical record": self.ids[self.typical],
            "median score": measured(float(np.median(outputs["anomaly_score"][members]))),
        }
        if KNOWN in outputs:
            normal, faults = (int(mask[members].sum()) for mask in known(outputs))
            cells["known as"] = f"{counted(faults, 'fault')}, {normal:,} normal"
        if "nearest_fault" in outputs and (outputs["nearest_fault"] != "").any():
            cells["nearest fault"] = outputs["nearest_fault"][self.typical]
        return cells

    def draw(self, axes: Axes) -> None:
        if self.inspection.has_axis:
            draw_record(axes, self.inspection, self.outputs, self.typical)
        elif self.column is not None:
            self._draw_column(axes, self.column)
        axes.set_title(f"Kind {self.number}: {counted(len(self.members), 'record')}")

    def _blame(self) -> str:
        """Return words such as `torque (level), sample 380 to 420`, or `load, typically 71`."""
        outputs, blaming, text = self.outputs, self.blaming, self.channel
        if len(blaming) < 2 / 3 * len(self.members):
            text += f" in {percent(len(blaming) / len(self.members), 0)} of them"
        if "worst_view" in outputs:
            text += f" ({_commonest(outputs['worst_view'][blaming])})"
        if self.inspection.has_axis:
            return f"{text}, {self._stretch()}"
        if self.column is None or not (usual := _typical(self.column[~outputs["is_anomaly"]])):
            return text
        return f"{text}, typically {_typical(self.column[blaming]) or 'empty'} against {usual}"

    def _stretch(self) -> str:
        """Name the median stretch to blame, unless most members' own stretches miss it."""
        starts, ends = (self.outputs[f"worst_{end}"][self.blaming] for end in ("from", "to"))
        first, last = (float(np.quantile(at, 0.5, method="nearest")) for at in (starts, ends))
        if ((starts <= last) & (ends >= first)).mean() < 0.5:
            return "at varying places"
        name, unit = self.inspection.axis
        return f"{name} {measured(first)} to {measured(last, unit)}"

    def _draw_column(self, axes: Axes, column: np.ndarray) -> None:
        """Draw the members' values over those of the records that are not flagged."""
        own, others = column[self.members], column[~self.outputs["is_anomaly"]]
        series = ((others, BLUE, "not flagged"), (own, RED, "this kind"))
        if column.dtype.kind in "iuf":
            values = np.concatenate([own, others]).astype(float)
            edges = np.histogram_bin_edges(values[np.isfinite(values)], 40).tolist()
            for values, colour, label in series:
                shares = np.full(len(values), 100 / max(1, len(values)))
                axes.hist(values, edges, weights=shares, color=colour, alpha=0.6, label=label)
            field = self.inspection.field
            unit = field.unit_of(field.channel_names.index(self.channel))
            axes.set(xlabel=with_unit(self.channel, unit), ylabel="records (%)")
            return
        names = list(dict.fromkeys([_commonest(own), *np.unique(column)]))[:MOST_BARS]
        for shift, (values, colour, label) in zip((-0.2, 0.2), series, strict=True):
            bars = [100 * (values == name).sum() / max(1, len(values)) for name in names]
            axes.barh(np.arange(len(names)) + shift, bars, 0.4, color=colour, label=label)
        axes.set_yticks(range(len(names)), [str(name)[:20] for name in names])
        axes.set(xlabel="records (%)", ylabel=self.channel)


def _commonest(values: np.ndarray) -> Any:
    distinct, counts = np.unique(values, return_counts=True)
    return distinct[counts.argmax()]


def _typical(values: np.ndarray) -> str:
    """Return the median of numbers or the commonest of other values, or empty text for none."""
    if values.dtype.kind not in "iuf":
        return str(_commonest(values)) if len(values) else ""
    finite = values[np.isfinite(values)]
    return measured(float(np.median(finite))) if len(finite) else ""
