"""Figures of classes, numbers, energies, segmentations and learning curves."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import LogFormatter, MaxNLocator

from trainrig.data import Field
from trainrig.data.field import is_missing
from trainrig.data.volumes import UNLABELLED
from trainrig.formatting import fraction, measured, percent
from trainrig.tasks import Chart, Classification, Listing, Outputs, Task
from trainrig.tasks.energy import QUANTITIES, quantities
from trainrig.tasks.head import Head, heads_of
from trainrig.tasks.regression import by_unit
from trainrig.tasks.segmentation import WHITE, by_label
from trainrig.tasks.threshold import area_under, roc_curve

BLUE, RED, GREY = "#2a6fb0", "#c8402f", "#6b7280"
MOST_POINTS = 5000
MOST_CLASSES = 25
MOST_CURVES = 8
FEWEST_FOR_RELIABILITY = 100
MOST_ROWS, MOST_TABLES = 10, 8
MOST_LEGEND_ENTRIES = 12
OPACITY = 0.5


def new_axes(width: float = 4.8, height: float = 3.8) -> tuple[Figure, Axes]:
    figure = Figure((width, height), layout="constrained")
    return figure, figure.add_subplot()


def with_unit(name: str, unit: str) -> str:
    return f"{name} ({unit})" if unit else name


def downsampled(x: np.ndarray, y: np.ndarray, stretches: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the lowest and the highest point of each stretch of a line, so that a spike stays."""
    if len(y) <= 2 * stretches:
        return x, y
    width = -(-len(y) // stretches)
    starts = np.linspace(0, len(y) - width, stretches).astype(int)
    parts = y[starts[:, None] + np.arange(width)]
    kept = np.unique([starts + parts.argmin(axis=1), starts + parts.argmax(axis=1)])
    return x[kept], y[kept]


def parity(
    true: np.ndarray,
    predicted: np.ndarray,
    field: Field,
    title: str = "Predicted against measured",
    baseline: tuple[str, np.ndarray] | None = None,
) -> Chart:
    """A scatter plot of predictions against their targets. `baseline` is a name and its values."""
    known = np.flatnonzero(~np.isnan(true))
    shown = np.random.RandomState(0).permutation(known)[:MOST_POINTS]
    figure, axes = new_axes()
    for series, colour in ((baseline, RED), (("model", predicted), BLUE)):
        if series and len(known):
            error = np.abs(series[1] - true).flat[known].mean()
            label = f"{series[0]}: off by {measured(error, field.unit)} on average"
            points = true.flat[shown], series[1].flat[shown]
            axes.scatter(*points, s=9, alpha=0.5, color=colour, lw=0, label=label)
    if baseline and len(known):
        axes.legend(loc="upper left", fontsize="small", markerscale=2)
    if len(shown):
        axes.axline((true.flat[shown[0]],) * 2, slope=1, color=GREY, lw=1)
    axes.set_xlabel(with_unit(f"measured {field.name}", field.unit))
    axes.set_ylabel(with_unit(f"predicted {field.name}", field.unit))
    sample = (
        f" {len(shown):,} of {len(known):,} values are drawn." if len(shown) < len(known) else ""
    )
    return Chart(title, f"A perfect model lies on the line.{sample}", figure)


def histogram(predicted: np.ndarray, field: Field) -> Chart:
    figure, axes = new_axes()
    axes.hist(predicted[np.isfinite(predicted)], bins=30, color=BLUE)
    axes.set(xlabel=with_unit(f"predicted {field.name}", field.unit), ylabel="values")
    return Chart("Predictions", "The data has no targets to compare them with.", figure)


def class_counts(predicted: np.ndarray, field: Field) -> Chart:
    labels, counts = np.unique(predicted, return_counts=True)
    shown = np.sort(np.argsort(-counts, kind="stable")[:MOST_CLASSES])
    figure, axes = new_axes()
    axes.barh(range(len(shown)), counts[shown], color=BLUE, tick_label=_ticks(labels[shown]))
    axes.set(xlabel="records", ylabel=with_unit(f"predicted {field.name}", field.unit))
    return Chart("Predicted classes", "The data has no targets to compare them with.", figure)


def confusion_matrix(true: np.ndarray, predicted: np.ndarray, field: Field) -> Chart:
    pairs = np.stack([true, predicted])[:, ~is_missing(true)]
    labels, codes, totals = np.unique(pairs, return_inverse=True, return_counts=True)
    matrix = np.zeros((len(labels), len(labels)), int)
    np.add.at(matrix, tuple(codes.reshape(2, -1)), 1)
    shown = np.sort(np.argsort(-totals, kind="stable")[:MOST_CLASSES])
    matrix = matrix[np.ix_(shown, shown)]

    side = 3.4 + 0.16 * len(shown)
    figure, axes = new_axes(side + 0.6, side)
    draw_confusion(axes, matrix, _ticks(labels[shown]))
    axes.set_xlabel(with_unit(f"predicted {field.name}", field.unit))
    axes.set_ylabel(with_unit(f"true {field.name}", field.unit))
    part = (
        f" Only the {len(shown)} commonest classes are shown." if len(shown) < len(labels) else ""
    )
    caption = f"Records off the diagonal are misclassified. Shading is by share of the row.{part}"
    return Chart("Confusion matrix", caption, figure)


def draw_confusion(axes: Axes, matrix: np.ndarray, labels: Sequence[str]) -> None:
    """Draw counts with the true class in rows and the predicted one in columns."""
    # Shaded by count, a rare class's row would be blank however well the model does on it.
    shares = matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(matrix):
        text = (
            f"{count:,}\n{percent(shares[row, column])}" if len(matrix) == 2 else str(count or "")
        )
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, text, ha="center", va="center", color=colour)
    axes.set_xticks(range(len(labels)), labels, rotation=45, ha="right")
    axes.set_yticks(range(len(labels)), labels)
    axes.grid(False)


def roc_curves(curves: Sequence[tuple[object, np.ndarray, float]], of: int, field: Field) -> Chart:
    """Draw some `of` all classes: each is a label, its (2, points) rates, and their area."""
    figure, axes = new_axes()
    axes.plot([0, 1], [0, 1], color=GREY, lw=1, ls="--")
    lines = [axes.plot(*rates, color=BLUE if of == 1 else None)[0] for _, rates, _ in curves]
    names = [f"{field.name} = {str(label)[:30]}: AUC {fraction(area)}" for label, _, area in curves]
    axes.legend(lines, names, loc="lower right", fontsize="small")
    axes.set(xlabel="false positive rate", ylabel="true positive rate")
    part = f" Only the {len(curves)} rarest classes are shown." if len(curves) < of else ""
    caption = f"A class against the rest, at every threshold. Guessing gives the dashed line.{part}"
    return Chart("ROC curve" if of == 1 else "ROC curves", caption, figure)


def reliability(probabilities: np.ndarray, codes: np.ndarray, field: Field) -> Chart:
    """How often the likeliest class is the true one, against the probability that it was given."""
    sureness, right = probabilities.max(axis=1), probabilities.argmax(axis=1) == codes
    groups = np.array_split(np.argsort(sureness, kind="stable"), min(10, len(codes) // 25))
    claimed, reached = ([values[group].mean() for group in groups] for values in (sureness, right))
    figure, axes = new_axes()
    axes.axline((1, 1), slope=1, color=GREY, lw=1, ls="--")
    axes.plot(claimed, reached, marker="o", color=BLUE)
    axes.set(xlabel=f"probability of the likeliest {field.name}", ylabel="share that is right")
    caption = (
        f"Each point stands for about {len(groups[0]):,} records. Below the dashed line, the model "
        "is too sure."
    )
    return Chart("Calibration", caption, figure)


def _ticks(labels: np.ndarray) -> list[str]:
    return [str(label)[:30] for label in labels]


def worst_errors(task: Task, ids: Sequence[Any], outputs: Outputs) -> list[Listing]:
    """Return a table for each scalar target that has errors."""
    found = [entry for head in heads_of(task) for entry in head.record_errors(outputs).items()]
    tables = []
    for target, columns in found[:MOST_TABLES]:
        sizes = list(columns.values())[-1]
        worst = np.argsort(-sizes, kind="stable")[:MOST_ROWS]  # NaN comes last.
        rows = [
            [str(ids[place]), *(_cell(values[place]) for values in columns.values())]
            for place in worst[sizes[worst] > 0]
        ]
        if rows:
            note = f"Of {len(ids):,} records, worst first. A wrong label often shows up here."
            tables.append(Listing(f"Worst errors: {target}", note, ["id", *columns], rows))
    return tables


def _cell(value: Any) -> str:
    return (
        measured(float(value), digits=6) if isinstance(value, float | np.floating) else str(value)
    )


def head_charts(head: Head, outputs: Outputs) -> list[Chart]:
    """Draw the predictions of a classification or a regression."""
    if isinstance(head, Classification):
        return _class_charts(head, outputs)
    charts = []
    for target in head.problem.targets:
        true = outputs.get(head.key("target", target))
        parts = by_unit(target, outputs[head.key("prediction", target)])
        for place, (field, predicted) in enumerate(parts):
            charts.append(
                histogram(predicted, field)
                if true is None
                else parity(by_unit(target, true)[place][1], predicted, field)
            )
    return charts


def _class_charts(task: Classification, outputs: Outputs) -> list[Chart]:
    predicted, true = outputs[task.named("prediction")], outputs.get(task.named("target"))
    if true is None or is_missing(true).all():
        return [class_counts(predicted, task.target)]
    charts = [confusion_matrix(true, predicted, task.target)]
    codes = task.codes_of(true)
    probabilities, codes = task.probabilities(outputs)[codes >= 0], codes[codes >= 0]
    ranked = sorted(task.ranked(codes), key=np.bincount(codes).__getitem__)
    if ranked and len(task.classes) == 2:
        ranked = [task.operating_point.positive]
    curves = []
    for code in sorted(ranked[:MOST_CURVES]):
        curve = roc_curve(probabilities[:, code], codes == code)
        curves.append((task.classes[code], curve / curve[:, -1:], area_under(curve)))
    if curves:
        charts.append(roc_curves(curves, len(ranked), task.target))
    if len(codes) >= FEWEST_FOR_RELIABILITY:
        charts.append(reliability(probabilities, codes, task.target))
    return charts


def energy_charts(outputs: Outputs) -> list[Chart]:
    """Draw the predicted energies, forces and stresses against the true ones."""
    atoms, drawn = outputs["atoms"], []
    true = quantities(outputs, "target")
    for quantity, (name, predicted) in quantities(outputs).items():
        field, per = QUANTITIES[quantity], atoms if name == "energy" else 1
        if quantity not in true or np.isnan(true[quantity][1]).all():
            drawn += [] if "target" in outputs else [histogram(predicted / per, field)]
            continue
        title, baseline = name.capitalize(), (f"zero {name}", np.zeros_like(predicted))
        if name == "energy":
            title = "Energy per atom"
            baseline = "reference energies alone", outputs["reference_energy"] / atoms
        drawn.append(parity(true[quantity][1] / per, predicted / per, field, title, baseline))
    return drawn


History = Sequence[Mapping[str, Any]]
"""The lines of `metrics.jsonl`."""


def loss_curves(history: History, best_epoch: int) -> Chart:
    figure, axes = new_axes()
    _draw(axes, history, "train/loss", label="training", color=BLUE)
    _draw(axes, history, "val/loss", label="validation", color=RED)
    axes.axvline(best_epoch, color=GREY, lw=1, ls=":", label=f"epoch {best_epoch}, kept")
    _finish(axes, "loss (scaled units)")
    caption = "Validation loss that rises while training loss falls is overfitting."
    return Chart("Learning curves", caption, figure)


def score_curve(
    history: History, metric: str, label: str, model: str, baselines: Mapping[str, float]
) -> Chart:
    """Draw the validation score of each epoch. `label` names the metric, and `model` the line."""
    figure, axes = new_axes()
    _draw(axes, history, f"val/{metric}", label=model, color=RED)
    for (name, value), dashes in zip(baselines.items(), ("--", ":", "-."), strict=False):
        axes.axhline(value, color=GREY, lw=1, ls=dashes, label=name)
    _finish(axes, f"validation {label}")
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
        axes.yaxis.set_major_formatter(lambda value, _: measured(value))
        axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(0, 0)))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="epoch", ylabel=label)
    if 0 < len(axes.get_legend_handles_labels()[0]) <= MOST_LEGEND_ENTRIES:
        axes.legend()


def segmentation_charts(
    ids: Sequence[Any], outputs: Outputs, names: Mapping[int, str]
) -> list[Chart]:
    dice = outputs.get("dice", np.full(len(ids), np.nan))
    ranked = np.argsort(dice, kind="stable")[: np.count_nonzero(~np.isnan(dice))].tolist()
    shown = {ranked[len(ranked) // 2]: "median", ranked[0]: "lowest"} if ranked else {}
    titles = {n: f"{ids[n]}: the {rank} Dice, {fraction(dice[n])}" for n, rank in shown.items()}
    titles |= {n: str(ids[n]) for n in np.flatnonzero(np.isnan(dice))[: 1 if ranked else 2]}
    drawn = [_overlays(title, outputs["slices"][n], names) for n, title in titles.items()]
    return [*drawn, _dice_per_class(outputs, names)] if ranked else drawn


def _overlays(title: str, slices: np.ndarray, names: Mapping[int, str]) -> Chart:
    layers = {"image": 0, "mask": 2, "prediction": 1}
    if (slices[:, 2] == UNLABELLED).all():
        del layers["mask"]
    palette = colormaps["tab10" if len(names) <= 10 else "tab20"]
    colours = {label: palette(place % palette.N)[:3] for place, label in enumerate(names)}
    figure = Figure((4.8, 1.55 * len(layers) + 0.45), layout="constrained")
    for row, (name, layer) in zip(figure.subplots(len(layers), 3), layers.items(), strict=True):
        for axes, view in zip(row, slices, strict=True):
            picture = np.repeat(view[0, ..., None] / WHITE, 3, axis=-1)
            for label, colour in colours.items() if layer else ():
                inside = view[layer] == label
                picture[inside] += OPACITY * (np.array(colour) - picture[inside])
            axes.imshow(picture.swapaxes(0, 1), origin="lower", interpolation="nearest")
            axes.set(xticks=[], yticks=[])
        row[0].set_ylabel(name)
    visible = [label for label in names if (slices[:, 1:] == label).any()][:12]
    patches = [Patch(color=colours[label], label=names[label][:24]) for label in visible]
    if patches:
        figure.legend(handles=patches, loc="outside lower center", ncols=3)
    return Chart(title, "Slices across i, j and k, through the scan's rarest label.", figure)


def _dice_per_class(outputs: Outputs, names: Mapping[int, str]) -> Chart:
    model = by_label(outputs, "dice", names)
    baseline = by_label(outputs, "threshold_dice", names)
    labels = sorted(sorted(model, key=lambda label: model[label].mean())[:MOST_CLASSES])
    figure, axes = new_axes(4.8, 1.6 + 0.45 * len(labels))
    for method, found, colour, shift in (
        ("model", model, BLUE, -0.2),
        ("intensity threshold", baseline, GREY, 0.2),
    ):
        each = [found.get(label, np.zeros(0)) for label in labels]
        places = np.arange(len(labels)) + shift
        means = [dice.mean() if len(dice) else np.nan for dice in each]
        axes.barh(places, means, 0.38, color=colour, label=method)
        for place, dice, mean in zip(places, each, means, strict=True):
            axes.plot(dice, np.full(len(dice), place), "k.", markersize=3)
            axes.text(1.02, place, fraction(mean) if len(dice) else "", va="center", color=colour)
    axes.set_yticks(range(len(labels)), [names[label][:30] for label in labels])
    axes.set(xlabel="Dice", xlim=(0, 1.15), xticks=np.linspace(0, 1, 6))
    axes.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=2)
    part = f" Only the {len(labels)} lowest are shown." if len(labels) < len(model) else ""
    return Chart(
        "Dice per class",
        "A dot is a scan. The baseline gives each class the range of intensities that suits it "
        f"best in the training scans.{part}",
        figure,
    )
