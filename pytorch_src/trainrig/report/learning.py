"""Learning curves."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import LogFormatter, MaxNLocator

from trainrig.report.figures import BLUE, GREY, RED, new_axes, with_unit
from trainrig.tasks import Chart

History = Sequence[Mapping[str, Any]]
"""The lines of `metrics.jsonl`."""

MOST_LEGEND_ENTRIES = 12


def loss_curves(history: History, best_epoch: int) -> Chart:
    figure, axes = new_axes()
    _draw(axes, history, "train/loss", label="training", color=BLUE)
    _draw(axes, history, "val/loss", label="validation", color=RED)
    axes.axvline(best_epoch, color=GREY, lw=1, ls=":", label=f"epoch {best_epoch}, kept")
    _finish(axes, "loss (scaled units)")
    caption = "Validation loss that rises while training loss falls is overfitting."
    return Chart("Learning curves", caption, figure)


def score_curve(history: History, metric: str, unit: str, baselines: Mapping[str, float]) -> Chart:
    figure, axes = new_axes()
    _draw(axes, history, f"val/{metric}", label="model", color=RED)
    for (name, value), dashes in zip(baselines.items(), ("--", ":", "-."), strict=False):
        axes.axhline(value, color=GREY, lw=1, ls=dashes, label=name.replace("_", " "))
    _finish(axes, with_unit(f"validation {metric}", unit))
    return Chart("Against the baselines", "The grey lines need no training.", figure)


def overlaid(histories: Mapping[str, History], key: str, unit: str) -> Chart:
    figure, axes = new_axes(5.6, 4)
    for name, history in histories.items():
        _draw(axes, history, key, label=name)
    _finish(axes, with_unit(key, unit))
    return Chart(f"Learning curves: {key}", "A line for each run.", figure)


def _draw(axes: Axes, history: History, key: str, **style: Any) -> None:
    if lines := [line for line in history if key in line]:
        marker = "o" if len(lines) < 10 else None
        epochs, values = [line["epoch"] for line in lines], [line[key] for line in lines]
        axes.plot(epochs, values, lw=1.4, marker=marker, markersize=3, **style)


def _finish(axes: Axes, label: str) -> None:
    low, high = axes.dataLim.intervaly
    if 0 < 10 * low < high:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(0, 0)))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="epoch", ylabel=label)
    if 0 < len(axes.get_legend_handles_labels()[0]) <= MOST_LEGEND_ENTRIES:
        axes.legend()
