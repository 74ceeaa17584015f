"""Numbers and booleans in text: decimal commas, thousands separators and spellings of "empty"."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainrig.io.tables.cells import Cells, among, matches

NO_VALUE = ("", "na", "n/a", "#n/a", "nan", "null", "none")
TRUE, FALSE = ("true", "1", "1.0", "yes", "wahr"), ("false", "0", "0.0", "no", "falsch")
MOST_LABELS = 20
"""With more distinct values, cells such as `5 mm` are measurements and not sizes."""
DECIMAL, THOUSANDS = "decimal_mark", "thousands_mark"
OFFER_MISSING = "If it stands for an empty cell, list it in data_loader.args.missing_values."

_SIGN = "[-+\N{MINUS SIGN}]?"
_APOSTROPHES = "'\N{RIGHT SINGLE QUOTATION MARK}"
PLAIN_NUMBER = rf"{_SIGN}((\d+[.,]?\d*|[.,]\d+)(e{_SIGN}\d+)?|inf|infinity)"
FORTRAN = r"(\d[.,]\d*|[.,]\d+)[dD]([-+]?\d)"
"""The middle of a double such as `1.5D+03`. Without the mark, `1D3` is likelier a code."""
_SPACED = rf"{_SIGN}[1-9]\d{{0,2}}([ {_APOSTROPHES}]\d{{3}})+([.,]\d*)?"
_GROUPED = {
    ",": rf"{_SIGN}[1-9]\d{{0,2}}((,\d{{2,3}})+,\d{{3}}(\.\d*)?|,\d{{3}}\.\d*)",
    ".": rf"{_SIGN}[1-9]\d{{0,2}}((\.\d{{3}}){{2,}}(,\d*)?|\.\d{{3}},\d*)",
}
"""Numbers in which this mark can only separate thousands."""
_EITHER = rf"{_SIGN}[1-9]\d{{0,2}}[.,]\d{{3}}"
"""A number whose mark may be a decimal one or separate thousands."""
_NUMBER = "|".join([PLAIN_NUMBER, _SPACED, *_GROUPED.values()])
_PLACEHOLDER = r"[^\pL\pN]+|#.*|n\.? ?[ad]\.?|k\.? ?a\.?|missing|unknown|<na>|\\n"
_MEASUREMENT = rf"{_SIGN}([$€£¥] ?)?{_SIGN}\d[\d., ]*([$€£¥%‰]|[°µa-z][a-z/²³]{{0,4}})?"
_CELLS_TO_JUDGE = 1000
_DECIMAL = re.compile(rf"(?!{_EITHER}$){_SIGN}\d*([.,])\d+([eE][-+]?\d+)?", re.ASCII)


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """Return the marks that some of `cells` show beyond doubt to be decimal ones."""
    return {found[1] for cell in cells if (found := _DECIMAL.fullmatch(cell))}


def plain_decimal_mark(cells: Sequence[str]) -> str | None:
    """Return a column's decimal mark, if its first `cells` are plain numbers, some not whole."""
    given = [cell for cell in map(str.strip, cells) if cell.casefold() not in NO_VALUE]
    marks = decimal_marks(given)
    if len(marks) == 1:
        mark = marks.pop()
        with suppress(ValueError):
            if not all([float(cell.replace(mark, ".")).is_integer() for cell in given]):  # noqa: C419
                return mark
    return None


def as_plain_integers(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Cast text to int64 if it would be written back the same. This spares the slower rules."""
    with suppress(pa.ArrowInvalid):
        column[:_CELLS_TO_JUDGE].cast(pa.int64())  # A cast is slow to fail.
        whole = column.cast(pa.int64())
        if len(column) and whole.cast(column.type).equals(column):
            return whole
    return column


def with_plain_exponents(cells: Cells) -> Cells:
    """Write Fortran's `1.5D+03` as `1.5e+03`."""
    if not matches(cells.values, rf"{_SIGN}\d*[.,]\d*d[-+]?\d+").any():
        return cells
    return cells.with_values(pc.replace_substring_regex(cells.values, FORTRAN, r"\1e\2"))


def are_grouped(texts: Sequence[str]) -> bool:
    """Return whether all texts are numbers, and some have thousands set off as in `14 044`."""
    values = pa.array(texts, pa.string())
    return bool(matches(values, _NUMBER).all() and matches(values, _SPACED).any())


def given_in(cells: Cells) -> np.ndarray:
    """Return the mask `given`: which values are not empty, nor `NA`, `null` or the like."""
    return ~among(pc.ascii_lower(cells.values), NO_VALUE)


def are_booleans(cells: Cells, given: np.ndarray) -> bool:
    return bool(given.any() and among(pc.ascii_lower(cells.values), ["true", "false"])[given].all())


def parse_booleans(cells: Cells, given: np.ndarray) -> np.ndarray:
    """Return booleans, or 1, 0 and NaN if some cells are empty."""
    words = pc.ascii_lower(cells.values)
    true = among(words, TRUE)
    if (faulty := given & ~true & ~among(words, FALSE)).any():
        raise cells.error(faulty, f"is not true or false. {OFFER_MISSING}")
    return cells.spread(true if given.all() else np.where(given, true, np.nan))


def are_codes(cells: Cells, given: np.ndarray) -> bool:
    """Return whether the cells are digits that a number would not keep: `038`, or over 20."""
    return bool(
        matches(cells.values, r"0\d+|\d{21,}").any() and matches(cells.values, r"\d+")[given].all()
    )


def are_long_codes(cells: Cells, values: np.ndarray) -> bool:
    """Return whether whole numbers pass int64, or repeat and are too close for a float to part.

    `values` has each row's number. Other long ones stay numbers, as times in nanoseconds must.
    """
    given = ~np.isnan(values)
    by_row = cells.values if cells.codes is None else cells.values.take(cells.codes)
    floats, texts = values[given].astype(float), by_row.filter(given).unique()
    would_merge = 2 * len(texts) <= len(floats) and len(np.unique(floats)) < len(texts)
    is_whole = matches(texts, r"-?\d+").all()
    return bool(is_whole and (would_merge or np.abs(floats).max() >= 2**63))


def refuse_measurements(cells: Cells, given: np.ndarray) -> None:
    """Refuse quantities such as `$12.50` or `7 %`, if they have too many values for labels."""
    values = cells.values.filter(given)[:_CELLS_TO_JUDGE]
    if not len(values) or not matches(values, _MEASUREMENT).all():
        return
    units = pc.replace_substring_regex(values, rf"{_SIGN}\d[\d., ]*|{_SIGN}", "").unique()
    has_fractions = matches(values, r".*\d[.,]\d.*").any()
    is_unique = len(values) > 2 and len(values) == cells.count(given)
    if len(units) > 1 or not (len(values) > MOST_LABELS or (is_unique and has_fractions)):
        return
    if unit := units[0].as_py().strip():
        if has_fractions or not matches(values, r"\d+[a-z]+").all():  # As seats are numbered.
            raise cells.error(given, f"is a number with a unit. Save it without '{unit}'.")
    elif has_fractions and matches(values, PLAIN_NUMBER).all():
        key = f"data_loader.args.columns.{cells.name}"
        raise cells.error(given, f"is a number stored as text. Set {key}=number.")


def are_numbers(cells: Cells, given: np.ndarray) -> bool:
    """Return whether most cells are numbers, or all but placeholders such as `?`."""
    numbers = matches(cells.values, _NUMBER)
    if 2 * cells.count(numbers) > cells.count(given):
        return True
    others = cells.values.filter(given & ~numbers)
    return bool(numbers.any() and matches(others, _PLACEHOLDER).all())


def parse_numbers(
    cells: Cells, given: np.ndarray, whole: bool, settle: Callable[[str], str | None]
) -> tuple[np.ndarray, dict[str, str]]:
    """Return a number for each row, and the `decimal_mark` and `thousands_mark` that were met.

    The numbers are float64 with NaN for an empty cell; with `whole`, int64 if they allow it. Where
    no cell shows what a mark means, as in `1.234`, `settle(mark)` returns one of those two names.
    """
    if (faulty := given & ~matches(cells.values, _NUMBER)).any():
        raise cells.error(faulty, f"is not a plain number. {OFFER_MISSING}")
    texts, marks = pc.if_else(given, cells.values, "nan"), {}
    if matches(texts, r".*[^0-9a-z-].*").any():
        for mark in _GROUPED:
            if meaning := _meaning(mark, cells.with_values(texts), settle):
                marks[meaning] = mark
            if meaning == THOUSANDS:
                texts = pc.replace_substring(texts, mark, "")
        texts = pc.replace_substring_regex(texts, f"^\\+|[ {_APOSTROPHES}]", "")
        texts = pc.replace_substring(pc.replace_substring(texts, ",", "."), "\N{MINUS SIGN}", "-")
    values = texts.cast(pa.float64()).to_numpy(zero_copy_only=False, writable=True)
    if whole and (np.isfinite(values) & (values == values.round())).all():
        values = _as_whole(values, texts)
    return cells.spread(values), marks


def looks_grouped(cells: Cells) -> bool:
    """Return whether a column has both `950` and `12,500`, which no format writes for decimals."""
    is_padded = matches(cells.values, _EITHER) & matches(cells.values, r".*0")
    return bool(is_padded.any() and matches(cells.values, rf"{_SIGN}[1-9]\d*").any())


def _meaning(mark: str, cells: Cells, settle: Callable[[str], str | None]) -> str | None:
    """Return what `mark` is in a column, or None if no cell has it."""
    marked = pc.match_substring(cells.values, mark).to_numpy(zero_copy_only=False)
    if not marked.any():
        return None
    thousands = matches(cells.values, _GROUPED[mark])
    either = marked & matches(cells.values, _EITHER)
    if (marked & ~thousands & ~either).any():
        if thousands.any():
            raise cells.error(thousands, f"has '{mark}' for thousands, unlike other cells.")
        return DECIMAL
    if meaning := THOUSANDS if thousands.any() else settle(mark):
        return meaning
    raise cells.error(
        either,
        f"could be thousands or a decimal. Set data_loader.args.{THOUSANDS} or {DECIMAL} to "
        f"'{mark}', or save numbers without a thousands separator.",
    )


def _as_whole(values: np.ndarray, texts: pa.Array) -> np.ndarray:
    if np.abs(values).max(initial=0) < 2**53:
        return values.astype(np.int64)
    digits = pc.replace_substring_regex(texts, r"\.0*$", "")
    for exact in (pa.int64(), pa.uint64()):  # A float would merge long serial numbers.
        with suppress(pa.ArrowInvalid):
            return digits.cast(exact).to_numpy(zero_copy_only=False, writable=True)
    return values
