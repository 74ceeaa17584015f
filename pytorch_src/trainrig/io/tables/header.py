"""Finding a table's header below any title, and matching its names to those in a config."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trainrig.errors import DataError
from trainrig.formatting import suggestion

MOST_TITLE_LINES = 50


@dataclass(frozen=True)
class Line:
    """One line near the top of a file, split at one separator."""

    number: int
    cells: list[str]
    separator: str = ","

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def folded(name: str) -> str:
    """A name without its letter case, and with spaces, hyphens and underscores alike."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def find_header(
    path: Path, lines: Sequence[Line], id_names: Sequence[str], landmarks: Sequence[str] | None
) -> Line:
    """The first line with the most of the given names. Without `landmarks` it must have an id.

    `lines` may hold a line several times, with the likeliest separator first.
    """
    lines = [line for line in lines if line.filled]
    wanted = {folded(name) for name in (*id_names, *(landmarks or ()))}
    known = [(line, len(wanted.intersection(map(folded, line.cells)))) for line in lines]
    # A title may be a column's name, so a line with no other name is the last resort.
    best, matches = max(
        known, key=lambda pair: (pair[1] > 0, pair[0].filled > 1, pair[1]), default=(None, 0)
    )
    if lines and landmarks is not None and not landmarks:
        guess = _first_of_full_width(lines)
        # Below a line that is as wide, `id` is a value and not a name.
        is_title = best and matches and (best.number <= guess.number or best.filled > guess.filled)
        return best if best and is_title else guess
    if best and matches:
        return best
    first = lines[0].separator.join(lines[0].cells) if lines else ""
    missing = f"column '{landmarks[0]}'" if landmarks else "columns"
    missing = f"id column '{id_names[0]}'" if landmarks is None else missing
    names = [cell for cell in _first_of_full_width(lines).cells if cell] if lines else []
    advice = f" {suggestion(landmarks[0], names)}" if landmarks and len(names) > 1 else ""
    raise DataError(
        f"{path} has no header with the {missing}, separated by commas, "
        f"semicolons or tabs. The file starts: {first[:80]!r}.{advice}"
    )


def _first_of_full_width(lines: Sequence[Line]) -> Line:
    """The first line that is as wide as most are, and more than half filled."""
    shapes = Counter((line.separator, len(line.cells)) for line in lines if len(line.cells) > 1)
    if not shapes:
        return lines[0]
    # Decimal commas split every row too, but not the header, which tips the count.
    (separator, width), _ = shapes.most_common(1)[0]
    split = [line for line in lines if line.separator == separator]
    widest = max(line.filled for line in split if len(line.cells) == width)
    return next(line for line in split if 2 * line.filled > widest or line.filled == widest)
