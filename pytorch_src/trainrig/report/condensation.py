"""Event displays, confusion matrices and distributions. Importing this imports matplotlib."""

import io
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from trainrig.io.files import write_bytes
from trainrig.report.figures import BLUE, GREY, RED, draw_confusion, new_axes
from trainrig.tasks import Chart, Outputs
from trainrig.tasks.condensation import NCOLS, NROWS, results
from trainrig.tasks.condensation.results import Hits, Marks, Side
from trainrig.tasks.condensation.task import ObjectCondensation

COLOURS = np.delete(matplotlib.color_sequences["tab10"], 7, axis=0)  # Grey is for no cluster.
CORNERS = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) / 2
SIDE_NAMES = {"true": "truth", "pred": "prediction"}
KINDS = {"trig": ("triggered", RED), "non_trig": ("not triggered", BLUE), "all": ("all", GREY)}
DISPLAYS_IN_REPORT = 4
IN_REPORT = ("trigger_confusion_matrix", "hit_confusion_matrix", "beta_distribution")


def charts(task: ObjectCondensation, ids: Sequence[Any], outputs: Outputs) -> list[Chart]:
    """Draw a few events and the main summaries, for the report."""
    shown = _shown(outputs, min(task.num_det_plots, DISPLAYS_IN_REPORT), task.seed)
    summaries = _summaries(outputs, task.marks)
    displays = [event_display(ids[place], outputs, place, task.marks) for place in shown]
    return [*displays, *(summaries[name]() for name in IN_REPORT if name in summaries)]


def write_figures(
    task: ObjectCondensation, folder: Path, ids: Sequence[Any], outputs: Outputs, synthetic: bool
) -> None:
    """Write every figure as a PNG file, as upstream's inference does."""
    marks, shown = task.marks, _shown(outputs, task.num_det_plots, task.seed)
    drawings = _summaries(outputs, marks) | {
        f"event_objects/{number:04d}": partial(event_display, ids[place], outputs, place, marks)
        for number, place in enumerate(shown)
    }
    (folder / "event_objects").mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for name, draw in drawings.items():
            chart, png = draw(), io.BytesIO()
            chart.figure.suptitle(chart.title + " (synthetic data)" * synthetic, size=10)
            chart.figure.savefig(png, format="png", dpi=120)
            write_bytes(folder / f"{name}.png", png.getvalue())


def event_display(id: Any, outputs: Outputs, place: int, marks: Marks) -> Chart:
    """One event on the grid of blocks, with the truth beside the prediction."""
    hits = {name: values[place] for name, values in outputs.items()}
    sides = marks.sides(hits)
    figure = Figure((5.6, 3.8))  # A fixed layout halves the time to draw it.
    figure.subplots_adjust(left=0.09, right=0.98, bottom=0.11, top=0.88, wspace=0.06)
    panels = figure.subplots(1, len(sides), sharey=True, squeeze=False)[0]
    for axes, (name, side) in zip(panels, sides.items(), strict=True):
        clusters = _draw_blocks(axes, hits, side)
        axes.set_title(f"{SIDE_NAMES[name]}: {clusters} cluster{'s' * (clusters != 1)}", size=9)
    panels[0].set_ylabel("row")
    caption = (
        "A colour is a cluster, and grey is none. Size grows with energy; "
        "a black outline means triggered."
    )
    return Chart(f"Event {id}", caption, figure)


def _draw_blocks(axes: Axes, hits: Hits, side: Side) -> int:
    """Colours go to clusters by their highest hit, so that both panels mostly agree."""
    order = np.lexsort((hits["col"], -hits["energy"]))
    clusters = [id for id in dict.fromkeys(side.ids[order].tolist()) if id != side.unassigned]
    colour_of = {id: COLOURS[rank % len(COLOURS)] for rank, id in enumerate(clusters)}
    sizes = np.interp(np.log10(hits["energy"][order].clip(1)), [1, 3], [0.6, 1])
    centres = np.column_stack([hits["col"], hits["row"]])[order]
    blocks = PolyCollection(
        centres[:, None] + sizes[:, None, None] * CORNERS,
        facecolors=[colour_of.get(id, (0.7, 0.7, 0.7)) for id in side.ids[order].tolist()],
        edgecolors=["black" if flag == 1 else "none" for flag in side.flags[order]],
        linewidths=0.7,
    )
    axes.vlines(np.arange(NCOLS + 1) - 0.5, -0.5, NROWS - 0.5, "#e5e7eb", lw=0.4, zorder=0)
    axes.hlines(np.arange(NROWS + 1) - 0.5, -0.5, NCOLS - 0.5, "#e5e7eb", lw=0.4, zorder=0)
    axes.add_collection(blocks)
    axes.set(xlim=(-0.5, NCOLS - 0.5), ylim=(-0.5, NROWS - 0.5), xlabel="column", aspect=1)
    axes.set(xticks=range(0, NCOLS, 10), yticks=range(0, NROWS, 10))
    axes.spines[:].set_visible(True)
    axes.grid(False)
    return len(clusters)


def _summaries(outputs: Outputs, marks: Marks) -> dict[str, Callable[[], Chart]]:
    """What draws each figure of all events, by its file's name."""
    hits = results.by_hit(outputs)
    tallies = partial(_tallies, hits, marks)
    drawings: dict[str, Callable[[], Chart]] = {
        "beta_distribution": partial(
            _histogram, hits["beta"], "Beta", "beta", "Hits above beta_thres can seed a cluster."
        ),
        "min_distance_distribution": partial(
            _histogram,
            hits["min_d"],
            "Distance to the nearest seed",
            "distance in the cluster space",
            "Hits beyond dist_thres are in no cluster.",
        ),
        "object_size_distribution": partial(tallies, "obj_sizes", "hits", "cluster"),
        "num_objects_distribution": partial(tallies, "nobjs", "clusters", "event"),
    }
    if "truth_ids" not in hits:
        return drawings
    whole = results.agreement(hits, len(outputs["num_hits"]), marks)
    triggered = whole.among(hits["cluster_type"] == 1)
    flags = results.confusion(*results.known_triggers(hits)[:2])
    together = ("apart", "together")
    return drawings | {
        "trigger_confusion_matrix": partial(
            _matrix, flags, "Trigger decisions of hits", ("not triggered", "triggered")
        ),
        "hit_confusion_matrix": partial(
            _matrix, whole.pair_matrices().sum(axis=0), "Pairs of hits", together
        ),
        "triggered_hit_confusion_matrix": partial(
            _matrix, triggered.pair_matrices().sum(axis=0), "Pairs of triggered hits", together
        ),
    }


def _matrix(matrix: np.ndarray, title: str, labels: Sequence[str]) -> Chart:
    figure, axes = new_axes(3.9, 3.4)
    draw_confusion(axes, matrix, labels)
    axes.set(xlabel="prediction", ylabel="truth")
    return Chart(title, "Shares are of each row.", figure)


def _histogram(values: np.ndarray, title: str, label: str, caption: str) -> Chart:
    numbers, edges = np.histogram(values[np.isfinite(values)].astype(float), bins=40)
    figure, axes = new_axes(3.9, 3.2)
    axes.stairs(numbers, edges, fill=True, color=BLUE)
    axes.set_ylim(0.5, 2 * numbers.max() + 10)
    axes.set(xlabel=label, ylabel="hits", yscale="log")
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.minorticks_off()
    return Chart(title, caption, figure)


def _tallies(hits: Hits, marks: Marks, key: str, counted: str, within: str) -> Chart:
    figure, axes = new_axes()
    for name, tallies in results.statistics(hits, marks).items():
        side, kind = name.split("_", 1)
        words, colour = KINDS[kind]
        axes.plot(
            list(tallies[key]),
            list(tallies[key].values()),
            "o-" if side == "true" else "x--",
            color=colour,
            label=f"{SIDE_NAMES[side]}, {words}",
            markersize=4,
        )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel=f"{counted} per {within}", ylabel=f"{within}s")
    axes.legend(fontsize=8)
    return Chart(f"{counted.capitalize()} per {within}", "", figure)


def _shown(outputs: Outputs, count: int, seed: int) -> list[int]:
    """Return the places of the events to draw: a random choice of those that have hits."""
    filled = np.flatnonzero(outputs["num_hits"])
    return np.random.RandomState(seed).permutation(filled)[:count].tolist()
