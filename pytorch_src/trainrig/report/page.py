"""The page that every report is laid out on."""

import base64
import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import jinja2
import matplotlib

from trainrig.io.files import write_text
from trainrig.report.sketches import outlined
from trainrig.runs.comparison import Table
from trainrig.tasks.hooks import Chart, Listing

DOTS_PER_INCH = 150
STYLE = {
    "text.parse_math": False,  # A label with dollar signs is text.
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#e5e7eb",
    "legend.frameon": False,
}


@dataclass(frozen=True)
class Page:
    title: str
    lead: str
    """The answer, in one sentence."""
    charts: Callable[[], Sequence[Chart | Listing]]
    synthetic: bool = False
    findings: Sequence[str] = ()
    warnings: Sequence[str] = ()
    tables: Mapping[str, Table] = field(default_factory=dict)
    facts: Mapping[str, object] = field(default_factory=dict)
    settings: str = ""

    def write(self, path: Path) -> None:
        with matplotlib.rc_context(STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
            warnings.filterwarnings("ignore", "Glyph .* missing")
            parts = self.charts()
            pictures = [(part, *self._drawn(part)) for part in parts if isinstance(part, Chart)]
        listings = [part for part in parts if isinstance(part, Listing)]
        environment = jinja2.Environment(
            loader=jinja2.FileSystemLoader(Path(__file__).parent),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        environment.filters["outlined"] = outlined
        template = environment.get_template("page.html")
        write_text(path, template.render(page=self, pictures=pictures, listings=listings))

    def _drawn(self, chart: Chart) -> tuple[str, int]:
        """The PNG in base64, and the width to show it at. A figure may travel without its page."""
        if self.synthetic:
            chart.figure.suptitle("synthetic data", x=0.995, ha="right", size=7, color="#92400e")
        png = io.BytesIO()
        chart.figure.savefig(png, format="png", dpi=DOTS_PER_INCH)
        return base64.b64encode(png.getvalue()).decode(), round(chart.figure.get_figwidth() * 96)
