"""The figures of a segmentation. Importing this module imports matplotlib."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from trainrig.data.volumes import UNLABELLED
from trainrig.formatting import fraction
from trainrig.report.figures import BLUE, GREY, MOST_CLASSES, new_axes
from trainrig.tasks import Chart, Outputs
from trainrig.tasks.segmentation import WHITE, by_label

OPACITY = 0.5


def charts(ids: Sequence[Any], outputs: Outputs, names: Mapping[int, str]) -> list[Chart]:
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
