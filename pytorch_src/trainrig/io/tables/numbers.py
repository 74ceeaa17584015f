"""Numbers and switches in text: decimal commas, thousands separators and spellings of "empty"."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainrig.io.tables.text import Cells, among, matches

NO_VALUE = ("", "na", "n/a", "#n/a", "nan", "null", "none")
TRUE, FALSE = ("true", "1", "1.0", "yes", "wahr"), ("false", "0", "0.0", "no", "falsch")
MOST_LABELS = 20
"""With more distinct values, cells such as `5 mm` are measurements and not sizes."""
OFFER_MISSING = "If it stands for an empty cell, list it in data_loader.args.missing_values."

_SIGN = "[-+\N{MINUS SIGN}]?"
_APOSTROPHES = "'\N{RIGHT SINGLE QUOTATION MARK}"
_PLAIN = rf"{_SIGN}((\d+[.,]?\d*|[.,]\d+)(e{_SIGN}\d+)?|inf|infinity)"
_SPACED = rf"{_SIGN}[1-9]\d{{0,2}}([ {_APOSTROPHES}]\d{{3}})+([.,]\d*)?"
_GROUPED = {
    ",": rf"{_SIGN}[1-9]\d{{0,2}}((,\d{{2,3}})+,\d{{3}}(\.\d*)?|,\d{{3}}\.\d*)",
    ".": rf"{_SIGN}[1-9]\d{{0,2}}((\.\d{{3}}){{2,}}(,\d*)?|\.\d{{3}},\d*)",
}
"""Numbers in which this mark can only separate thousands."""
_EITHER = rf"{_SIGN}[1-9]\d{{0,2}}[.,]\d{{3}}"
"""A number whose mark may be a decimal one or separate thousands."""
_PLACEHOLDER = r"[^\pL\pN]+|#.*|n\.? ?[ad]\.?|k\.? ?a\.?|missing|unknown|<na>|\\n"
_MEASUREMENT = rf"{_SIGN}([$€£¥] ?)?{_SIGN}\d[\d., ]*([$€£¥%‰]|[°µa-z][a-z/²³]{{0,4}})?"
_CELLS_TO_JUDGE = 1000
_DECIMAL = re.compile(rf"(?!{_EITHER}$){_SIGN}\d*([.,])\d+([eE][-+]?\d+)?", re.ASCII)


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """The marks that some of `cells` show beyond doubt to be decimal ones."""
    return {found[1] for cell in cells if (found := _DECIMAL.fullmatch(cell))}


def plain_decimal_mark(cells: Sequence[str]) -> str | None:
    """The decimal mark of a column whose first `cells` are all plain numbers, some not whole."""
    given = [cell for cell in map(str.strip, cells) if cell.casefold() not in NO_VALUE]
    marks = decimal_marks(given)
    if len(marks) == 1:
        mark = marks.pop()
        with suppress(ValueError):
            if not all([float(cell.replace(mark, ".")).is_integer() for cell in given]):  # noqa: C419
                return mark
    return None


def as_plain_integers(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Text as int64 if that would be written back the same, which needs none of the rules."""
    with suppress(pa.ArrowInvalid):
        column[:_CELLS_TO_JUDGE].cast(pa.int64())  # A cast is slow to fail.
        whole = column.cast(pa.int64())
        if len(column) and whole.cast(column.type).equals(column):
            return whole
    return column


def given_in(cells: Cells) -> np.ndarray:
    """Which values are none of the usual spellings of an empty cell."""
    return ~among(pc.ascii_lower(cells.values), NO_VALUE)


def are_switches(cells: Cells, given: np.ndarray) -> bool:
    return bool(given.any() and among(pc.ascii_lower(cells.values), ["true", "false"])[given].all())


def parse_switches(cells: Cells, given: np.ndarray) -> np.ndarray:
    """Booleans, or 1, 0 and NaN if some cells are empty."""
    words = pc.ascii_lower(cells.values)
    true = among(words, TRUE)
    if (faulty := given & ~true & ~among(words, FALSE)).any():
        raise cells.error(faulty, f"is not true or false. {OFFER_MISSING}")
    return cells.spread(true if given.all() else np.where(given, true, np.nan))


def are_codes(cells: Cells, given: np.ndarray) -> bool:
    """Whether the cells are digits that a number would not keep: `038`, or more than 20."""
    return bool(
        matches(cells.values, r"0\d+|\d{21,}").any() and matches(cells.values, r"\d+")[given].all()
    )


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
    elif has_fractions and matches(values, _PLAIN).all():
        key = f"data_loader.args.columns.{cells.name}"
        raise cells.error(given, f"is a number stored as text. Set {key}=number.")


@dataclass(frozen=True)
class NumberParser:
    separator: str
    marks_of_file: Callable[[], set[str]]
    """The marks that the file's other columns show to be decimal ones."""
    version: int

    def recognises(self, cells: Cells, given: np.ndarray) -> bool:
        """Whether most cells are numbers, or all but some such as `?`."""
        numbers = self._numbers(cells.values)
        if 2 * cells.count(numbers) > cells.count(given):
            return True
        if self.version == 1 or not numbers.any():
            return False
        return bool(matches(cells.values.filter(given & ~numbers), _PLACEHOLDER).all())

    def parse(self, cells: Cells, given: np.ndarray, whole: bool) -> np.ndarray:
        """float64 with NaN for an empty cell. With `whole`, int64 if the values allow it."""
        if (faulty := given & ~self._numbers(cells.values)).any():
            raise cells.error(faulty, f"is not a plain number. {OFFER_MISSING}")
        texts = self._with_decimal_points(cells, pc.if_else(given, cells.values, "nan"))
        values = texts.cast(pa.float64()).to_numpy(zero_copy_only=False, writable=True)
        if whole and (np.isfinite(values) & (values == values.round())).all():
            values = _as_whole(values, texts)
        return cells.spread(values)

    def _numbers(self, values: pa.Array) -> np.ndarray:
        forms = [_PLAIN] if self.version == 1 else [_PLAIN, _SPACED, *_GROUPED.values()]
        return matches(values, "|".join(forms))

    def _with_decimal_points(self, cells: Cells, texts: pa.Array) -> pa.Array:
        if not matches(texts, r".*[^0-9a-z-].*").any():
            return texts
        for mark, grouped in _GROUPED.items():
            if not pc.any(pc.match_substring(texts, mark)).as_py():
                continue
            marked = pc.match_substring(texts, mark).to_numpy(zero_copy_only=False)
            thousands, either = matches(texts, grouped), marked & matches(texts, _EITHER)
            if not (marked & ~thousands & ~either).any():
                if not thousands.any() and not self._is_decimal(mark, texts, either):
                    raise cells.error(
                        either,
                        "could be thousands or a decimal. Save numbers without a thousands "
                        "separator.",
                    )
                if thousands.any():
                    texts = pc.replace_substring(texts, mark, "")
            elif thousands.any():
                raise cells.error(thousands, f"has '{mark}' for thousands, unlike other cells.")
        texts = pc.replace_substring_regex(texts, f"^\\+|[ {_APOSTROPHES}]", "")
        return pc.replace_substring(pc.replace_substring(texts, ",", "."), "\N{MINUS SIGN}", "-")

    def _is_decimal(self, mark: str, texts: pa.Array, either: np.ndarray) -> bool:
        """Decide by the rest of the file, for a column in which each `mark` is as in `1,234`."""
        if self.separator == "," and mark == ".":
            return True
        marks = self.marks_of_file()
        if self.version == 1:
            return (mark == ",") == (self.separator == ";" and "," in marks | {mark})
        # No number format writes both 950 and 12,500 for decimals.
        is_padded = matches(texts, r".*0")[either].any()
        if self.separator == ";" and is_padded and matches(texts, rf"{_SIGN}[1-9]\d*").any():
            return False
        return marks == {mark} if marks else mark == "." or self.separator == ";"


def _as_whole(values: np.ndarray, texts: pa.Array) -> np.ndarray:
    if np.abs(values).max(initial=0) < 2**53:
        return values.astype(np.int64)
    digits = pc.replace_substring_regex(texts, r"\.0*$", "")
    for exact in (pa.int64(), pa.uint64()):  # A float would merge long serial numbers.
        with suppress(pa.ArrowInvalid):
            return digits.cast(exact).to_numpy(zero_copy_only=False, writable=True)
    return values
