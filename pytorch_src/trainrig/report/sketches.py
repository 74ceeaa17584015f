"""A sketch as the coordinates of an inline SVG, which a page can hold thousands of."""

from dataclasses import dataclass

import numpy as np

from trainrig.tasks.hooks import Sketch

WIDTH, HEIGHT = 480, 80
MOST_POINTS = 160


@dataclass(frozen=True)
class Outline:
    line: str
    others: str
    """Each of these two is the `d` of a path."""
    left: int
    width: int
    box: str = f"-2 -2 {WIDTH + 4} {HEIGHT + 4}"


def outlined(cell: object) -> Outline | None:
    """None for a cell that is no sketch."""
    if not isinstance(cell, Sketch):
        return None
    points = np.hstack([cell.line, *cell.others])
    low, span = points.min(axis=1, keepdims=True), np.ptp(points, axis=1, keepdims=True)
    scale = np.array([[WIDTH], [HEIGHT]]) / np.where(span > 0, span, 1)

    def path(line: np.ndarray) -> str:
        x, y = np.nan_to_num((line - low) * scale).round().astype(int)
        steps = np.diff([x, HEIGHT - y], prepend=0)
        return f"M{steps[0, 0]} {steps[1, 0]}l" + " ".join(
            map(str, steps[:, 1:].T.ravel().tolist())
        )

    left, right = (round((x - low[0, 0]) * scale[0, 0]) for x in cell.marked)
    others = "".join(path(line[:, ::2] if line.shape[1] > 64 else line) for line in cell.others)
    return Outline(path(_thinned(cell.line)), others, left - 2, right - left + 4)


def _thinned(line: np.ndarray) -> np.ndarray:
    """Both extremes of each stretch, so that a spike stays."""
    if line.shape[1] <= MOST_POINTS:
        return line
    width = -(-2 * line.shape[1] // MOST_POINTS)
    starts = np.linspace(0, line.shape[1] - width, MOST_POINTS // 2).astype(int)
    parts = line[1][starts[:, None] + np.arange(width)]
    return line[:, np.unique([starts + parts.argmin(axis=1), starts + parts.argmax(axis=1)])]
