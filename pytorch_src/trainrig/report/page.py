"""The page that every report is laid out on."""

import base64
import io
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import jinja2
import matplotlib
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.image import imsave
from matplotlib.ticker import MaxNLocator, ScalarFormatter

from trainrig.data.workers import cores_for_workers, in_workers, process_context
from trainrig.formatting import measured
from trainrig.io.files import write_text
from trainrig.report.figures import downsampled
from trainrig.runs.comparison import Table
from trainrig.tasks.base import Chart, Listing, Sketch

WIDTH, HEIGHT = 480, 80
STRETCHES = 80
DOTS_PER_INCH = 150
CHARTS_WORTH_A_PROCESS = 3
STYLE = {
    "text.parse_math": False,  # A label with dollar signs is text.
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.titley": 1.0,  # Finding room for a title takes a tenth of the drawing.
    "axes.formatter.limits": (-6, 15),
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#e5e7eb",
    "legend.frameon": False,
}


@dataclass(frozen=True)
class _Svg:
    """A `Sketch` as the template draws it. `left` and `width` are of the marked stretch."""

    line: str
    others: str
    """Each of these two is the `d` of a path."""
    left: int
    width: int
    box: str = f"-2 -2 {WIDTH + 4} {HEIGHT + 4}"


def _as_svg(cell: object) -> _Svg | None:
    """Scale a table's cell to the box, or return None if it is no sketch."""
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
    own = np.stack(downsampled(cell.line[0], cell.line[1], STRETCHES))
    return _Svg(path(own), others, left - 2, right - left + 4)


def _width(chart: Chart) -> int:
    return round(chart.figure.get_figwidth() * 96)


@dataclass(frozen=True)
class Section:
    """A part of a report on one subject: a heading, some sentences, and figures and lists."""

    title: str
    text: Sequence[str] = ()
    parts: Callable[[], Sequence[Chart | Listing]] = tuple
    """It is called while the page is written, so that figures get the page's style."""


@dataclass(frozen=True)
class Page:
    """A report. Its `sections` come between the tables and the other `charts`."""

    title: str
    lead: str
    """The answer, in one sentence."""
    charts: Callable[[], Sequence[Chart | Listing]]
    synthetic: bool = False
    findings: Sequence[str] = ()
    warnings: Sequence[str] = ()
    tables: Mapping[str, Table] = field(default_factory=dict)
    facts: Mapping[str, object] = field(default_factory=dict)
    config: str = ""
    sections: Sequence[Section] = ()

    def write(self, path: Path) -> None:
        with matplotlib.rc_context(STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
            warnings.filterwarnings("ignore", "Glyph .* missing")
            parts = [(s, s.parts()) for s in (*self.sections, Section("", (), self.charts))]
            charts = [part for _, own in parts for part in own if isinstance(part, Chart)]
            pngs = iter(self._pictures(charts))
        sections = [
            (
                section,
                [(p, next(pngs), _width(p)) for p in own if isinstance(p, Chart)],
                [part for part in own if isinstance(part, Listing)],
            )
            for section, own in parts
        ]
        environment = jinja2.Environment(
            loader=jinja2.FileSystemLoader(Path(__file__).parent),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        environment.filters["as_svg"] = _as_svg
        template = environment.get_template("page.html")
        write_text(path, template.render(page=self, sections=sections))

    def _pictures(self, charts: Sequence[Chart]) -> list[str]:
        """Return each as a PNG file in base64. Drawing is Python's work, so threads cannot help."""
        context = process_context(None)
        workers = min(cores_for_workers(context), len(charts) // CHARTS_WORTH_A_PROCESS)
        # A thread of the user's may hold matplotlib's lock, which no fork would ever get.
        names = {thread.name.partition("_")[0] for thread in threading.enumerate()}
        if workers < 2 or names - {"MainThread", "trainrig"}:
            return list(map(self._png, charts))
        places = range(len(charts))
        return list(in_workers(lambda at: self._png(charts[at]), places, workers, context))

    def _png(self, chart: Chart) -> str:
        if self.synthetic:  # A figure may be copied out of its page.
            chart.figure.suptitle("synthetic data", x=0.995, ha="right", size=7, color="#92400e")
        for axis in (axis for axes in chart.figure.axes for axis in (axes.xaxis, axes.yaxis)):
            is_plain = type(axis.get_major_formatter()) is ScalarFormatter
            if is_plain and np.ptp(axis.get_view_interval()) >= 10_000:
                axis.set_major_formatter(lambda value, _: measured(value))
                axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5]))  # Such labels are wide.
        chart.figure.set_dpi(DOTS_PER_INCH)
        canvas = FigureCanvasAgg(chart.figure)
        canvas.draw()  # `savefig` would draw it twice.
        png = io.BytesIO()
        imsave(png, canvas.buffer_rgba(), format="png", origin="upper", dpi=DOTS_PER_INCH)
        return base64.b64encode(png.getvalue()).decode()
