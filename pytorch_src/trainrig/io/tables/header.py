"""The top of a CSV file or sheet: titles, metadata, the header and a row of units."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trainrig.errors import DataError
from trainrig.formatting import suggestion
from trainrig.io.tables.file import ReadOptions
from trainrig.io.tables.numbers import NO_VALUE

MOST_TITLE_LINES = 100
OFFER_NAMES = "If the file has no header, set data_loader.args.column_names=[...]."

_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*(e[-+]?\d+)?", re.IGNORECASE)
_VALUE = re.compile(r"[-+]?[.,]?\d.*")
"""A number, a date or a time: anything that starts with a digit."""
_KEY_AND_VALUE = re.compile(r"([^:=]*[^\d:=]|[^:=]+(?=[:=]\s|=))[:=]\s*(.+)")
_SYMBOL = (
    r"[pnuµμmcdhkMG]?(m|g|s|A|K|V|W|Wh|J|N|Nm|Pa|bar|Hz|l|L|Ω|[oO]hm|rad|mol|S|T|F|VA|var)"
    r"|[°º] ?[CFK]?|deg ?[CF]?|C|%|‰|min|h|d|t|sec|rpm|RPM|U|psi|ppm|dB|lbf?|ft|in|[$€£]|EUR|USD"
    r"|(?i:(milli)?(second|minute|hour|day|year|volt|ampere|degree|meter|metre|newton)s?)"
)
_UNIT = re.compile(
    rf"\[.+\]|\(.+\)|(1|{_SYMBOL})(\^?-?\d|[²³])?([/*·. ]({_SYMBOL})(\^?-?\d|[²³])?)*"
)
_NO_UNIT = re.compile(r"|-+|\[.*\]|\(.*\)|units?|einheit|[ymdhs]{2,4}\W[ymdhsf\W]+", re.IGNORECASE)
"""What a row of units holds in a column of text."""
_TIME = re.compile(r"(time|zeit)(stamp|stempel)?([\W_].*)?", re.IGNORECASE)
_QUANTITIES = {"t", "F", "T", "U", "S"}
"""Units that are as likely the names of a time, a force, a temperature and so on."""


@dataclass(frozen=True)
class Line:
    """One line near the top of a file, split at one separator."""

    number: int
    cells: list[str]
    separator: str = ","

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def has_values(self) -> bool:
        return any(map(_VALUE.fullmatch, self.cells))

    @property
    def is_numeric(self) -> bool:
        return all(_VALUE.fullmatch(cell) for cell in self.cells if cell)


@dataclass(frozen=True)
class Header:
    """What the lines above a table's first record say."""

    names: list[str]
    separator: str
    line: int
    """The number of the header's line, from 1. In a file without one, that of the first record."""
    rows: int
    """How many rows, from `line` on, are no records: the header and any row of units."""
    units: list[str]
    """One for each name, or none."""
    metadata: dict[str, str]


def folded(name: str) -> str:
    """Return a name without its letter case, and with spaces, hyphens and underscores alike."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def is_unit(text: str) -> bool:
    return bool(_UNIT.fullmatch(text))


def find_header(
    path: Path,
    lines: Sequence[Line],
    id_names: Sequence[str],
    landmarks: Sequence[str] | None,
    options: ReadOptions,
) -> Header:
    """Find the header among a file's first `lines`, with what stands above and right below it.

    `lines` may hold a line several times, with the likeliest separator first. See `open_table`
    for the other arguments.
    """
    lines, column_names = [line for line in lines if line.filled], options.column_names
    if column_names and lines:
        found = _first_record(path, lines, column_names, options.table_rules)
        has_header = set(map(folded, filter(None, found.cells))) <= set(map(folded, column_names))
    else:
        found = _header_line(path, lines, id_names, landmarks, options.table_rules)
        has_header = True
    names = found.cells if has_header else list(column_names)
    below = [n for n in lines if n.number > found.number and n.separator == found.separator]
    is_wrapped = "\n" in "".join(names)
    has_units = has_header and not is_wrapped and _starts_with_units(below)
    units = [cell.strip("[]() ").strip("-") for cell in below[0].cells] if has_units else []
    units = ["" if _NO_UNIT.fullmatch(unit) else unit for unit in units]
    metadata = _metadata([line for line in lines if line.number < found.number], found.separator)
    return Header(names, found.separator, found.number, has_header + has_units, units, metadata)


def _header_line(
    path: Path,
    lines: Sequence[Line],
    id_names: Sequence[str],
    landmarks: Sequence[str] | None,
    rules: int,
) -> Line:
    """Return the first line with the most of the given names, or else the first of full width."""
    if not lines:
        raise DataError(f"{path} has no header: it is empty.")
    guess, start = _by_shape(lines, rules)
    wanted = {folded(name) for name in (*id_names, *(landmarks or ()))}
    is_open = landmarks is not None and not landmarks
    known = [
        (line, len(wanted.intersection(map(folded, line.cells))))
        for line in lines
        if not is_open
        or (line.number >= start and (line.number <= guess.number or line.filled > guess.filled))
    ]
    # A title or a key may be a column's name, so such lines are the last resort.
    best, matches = max(
        known, key=lambda p: (p[1] > 0, p[0].filled > 1, p[1], p[0].number >= start)
    )
    if matches:
        return best
    if is_open and not is_record(guess):
        return _below_note(path, guess, lines) if rules > 2 else guess
    first = lines[0].separator.join(lines[0].cells)
    missing = f"column '{landmarks[0]}'" if landmarks else "names of the columns"
    missing = f"id column '{id_names[0]}'" if landmarks is None else missing
    names = [cell for cell in guess.cells if cell]
    advice = suggestion(landmarks[0], names) if landmarks and len(names) > 1 else ""
    advice = OFFER_NAMES if guess.has_values else advice
    if guess.separator == "," and len(guess.cells) == 2 and guess.cells[1].isdigit():
        advice += " If it has decimal commas, set data_loader.args.decimal_mark to ','."
    raise DataError(
        f"{path} has no header with the {missing}, separated by commas, semicolons, tabs or "
        f"spaces. The file starts: {first[:80]!r}. {advice}".strip()
    )


def _by_shape(lines: Sequence[Line], rules: int) -> tuple[Line, int]:
    """Return the line that looks like the header, and where any block of metadata has ended."""
    shapes = Counter((line.separator, len(line.cells)) for line in lines if len(line.cells) > 1)
    if not shapes:
        return lines[0], 0
    # Decimal commas split every row too, and the header if it has names such as `Force, kN`.
    splits = Counter(separator for separator, _ in shapes.elements())
    fits = _fits(lines, rules)
    separator, _ = max(shapes, key=lambda shape: (shapes[shape], fits[shape[0]], splits[shape[0]]))
    split = [line for line in lines if line.separator == separator]
    start = _end_of_metadata(split)
    split = [line for line in split if line.number >= start]
    widths = Counter(len(line.cells) for line in split if len(line.cells) > 1)
    width = widths.most_common(1)[0][0]
    widest = max(line.filled for line in split if len(line.cells) == width)
    guess = next(line for line in split if 2 * line.filled > widest or line.filled == widest)
    if rules > 2 and (names := _above_numbers(split, guess)):
        return names, names.number
    return guess, start


def _fits(lines: Sequence[Line], rules: int) -> dict[str, tuple[float, ...]]:
    """Rank separators that part equally many lines, by the numbers that they leave whole.

    In `1,5;2,5` the best is the semicolon, and in `1.5,red;blue` the comma.
    """
    fits: dict[str, tuple[float, ...]] = {}
    for separator in {line.separator for line in lines}:
        cells = [cell for line in lines if line.separator == separator for cell in line.cells]
        numbers = list(filter(_NUMBER.fullmatch, cells))
        fit = "," in "".join(numbers), len(numbers) / len(cells), separator == "\t"
        fits[separator] = fit if rules > 2 else ()
    return fits


def _may_be_names(line: Line) -> bool:
    """Return whether what passes for a row of units may be names, as `t;F` and `way;F` may."""
    is_plain = any(is_unit(cell) and not re.fullmatch("[A-Za-z]", cell) for cell in line.cells)
    return not (is_plain or _QUANTITIES.isdisjoint(line.cells) or {"", "-"} & {*line.cells[:2]})


def _below_note(path: Path, guess: Line, lines: Sequence[Line]) -> Line:
    """Return the `guess`, or the next line if the guess is a note such as `Operator;Maier`."""
    below = [n for n in lines if n.number > guess.number and n.separator == guess.separator]
    if guess.filled != 2 or len(below) < 2 or any(map(_TIME.fullmatch, guess.cells)):
        return guess
    names, *rows = below
    has_units = _starts_with_units(rows)
    rows = rows[has_units:]
    if names.has_values or names.filled < 2 or not all(row.is_numeric for row in rows):
        return guess
    if _TIME.fullmatch(names.cells[0]) or (has_units and names.filled == len(rows[0].cells)):
        return names
    if _may_be_names(names) and "t" not in guess.cells:
        upper, lower = (", ".join(filter(None, line.cells)) for line in (guess, names))
        raise DataError(
            f"{path}, line {names.number}: these may be the names of the columns below a note, or "
            f"their units. Set data_loader.args.column_names to [{lower}] or to [{upper}]."
        )
    return guess


def _above_numbers(lines: Sequence[Line], guess: Line) -> Line | None:
    """Return the names right above rows of numbers, if the `guess` is a note or such a row."""
    first = next((n for n, line in enumerate(lines) if _VALUE.fullmatch(line.cells[0])), 0)
    top, rows = list(lines[:first]), lines[first : first + 20]
    is_timed = any(_TIME.fullmatch(line.cells[0]) for line in top[-2:-1])
    if top and (is_timed or not _may_be_names(top[-1])) and _starts_with_units([top[-1], *rows]):
        top.pop()
    if not top or not all(row.is_numeric for row in rows):
        return None
    *notes, names = top
    if guess is rows[0]:  # pandas gives its index no name.
        return (
            names
            if guess.cells[0] == "0" and len(names.cells) == 2 and not names.cells[0]
            else None
        )
    is_note = any(note.has_values or note.cells[0].startswith("#") for note in notes)
    words = {cell for cell in names.cells if cell.casefold() not in NO_VALUE}
    is_full = len(words) >= max(row.filled for row in rows) and not names.has_values
    return names if is_note and is_full else None


def _end_of_metadata(lines: Sequence[Line]) -> int:
    """Return the number of the header's line below a block of `key,value` lines, or else 0."""
    count = 0
    for line in lines:
        if not line.cells[0] or _VALUE.fullmatch(line.cells[0]) or any(line.cells[2:]):
            break
        count += 1
    block, rest = lines[:count], lines[count:]
    if not block or not rest:
        return 0
    if len(rest[0].cells) == 2 and not rest[0].cells[0] and _starts_with_units(rest):
        rest = rest[1:]
    if rest[0].filled > 2 or not rest[0].cells[0]:
        is_wider = all(len(line.cells) > len(block[-1].cells) for line in rest[:2])
        is_header = not is_record(rest[0]) if is_wider else not rest[0].has_values
        has_units = len(rest) > 1 and _starts_with_units(rest) and not is_wider
        return rest[0].number if is_header and not has_units and len(rest) > 1 else 0
    # In a table of two columns, the header is the last line of words above rows of numbers.
    block = block[:-1] if _starts_with_units([block[-1], *rest]) else block
    is_numeric = all(line.is_numeric for line in rest)
    is_header = len(block) > 1 and block[-1].filled == 2 and not block[-1].has_values
    is_named = is_header and all(re.search(r"\w", cell) for cell in block[-1].cells[:2])
    return block[-1].number if is_numeric and is_named and block[-1].number > 2 else 0


def is_record(line: Line) -> bool:
    """Return whether all cells are numbers, unlike a header of `0,1,2` or rising wavelengths."""
    cells = [cell for cell in line.cells if cell]
    if not all(map(_NUMBER.fullmatch, cells)):
        return False
    is_rising = cells == sorted(set(cells), key=lambda cell: (len(cell), cell))
    return cells != [str(n) for n in range(len(cells))] and not (is_rising and len(cells) > 8)


def _first_record(path: Path, lines: Sequence[Line], names: Sequence[str], rules: int) -> Line:
    """Return the first line below any title or metadata, in a file that need have no header."""
    if rules > 2:
        wanted = [folded(name) for name in names]
        if header := next((n for n in lines if [*map(folded, n.cells)] == wanted), None):
            return header
        lines = [n for n in lines if n.has_values or not re.match("#( |$)", n.cells[0])] or lines
    counts = Counter(line.separator for line in lines if len(line.cells) > 1)
    fitting = Counter(line.separator for line in lines if len(line.cells) == len(names))
    fits = _fits(lines, rules)
    separator = max(
        fitting or counts or [lines[0].separator], key=lambda s: (fitting[s], fits[s], counts[s])
    )
    split = [line for line in lines if line.separator == separator]
    for line in split:
        is_short = len(line.cells) < len(names) and line.filled <= 2
        if not is_short or _VALUE.fullmatch(line.cells[0]):
            return line
    raise DataError(f"{path} has no row with the {len(names)} cells that column_names names.")


def _starts_with_units(lines: Sequence[Line]) -> bool:
    """Return whether the first line holds units above columns of numbers, and nothing else."""
    if len(lines) < 2:
        return False
    found = all(cell in ("", "-") for cell in lines[0].cells)
    for place, cell in enumerate(lines[0].cells):
        if _NUMBER.fullmatch(cell):
            return False
        below = [line.cells[place] for line in lines[1:21] if any(line.cells[place : place + 1])]
        if 2 * sum(bool(_VALUE.fullmatch(value)) for value in below) > len(below):
            found |= bool(_UNIT.fullmatch(cell))
        elif below and not _NO_UNIT.fullmatch(cell):
            return False
    return found


def _metadata(lines: Sequence[Line], separator: str) -> dict[str, str]:
    """Return what the lines of the form `key,value`, `key: value` or `key=value` say."""
    found: dict[int, tuple[str, str]] = {}
    for line in sorted(lines, key=lambda line: line.separator != separator):
        text = line.separator.join(filter(None, line.cells))
        if line.filled == 2 and all(line.cells[:2]) and line.separator != " ":
            found.setdefault(line.number, (line.cells[0], line.cells[1]))
        elif pair := _KEY_AND_VALUE.fullmatch(text):
            found.setdefault(line.number, (pair[1], pair[2]))
    pairs = {key.strip("#:= "): value for _, (key, value) in sorted(found.items())}
    return {key: value for key, value in pairs.items() if key not in ("", "sep")}
