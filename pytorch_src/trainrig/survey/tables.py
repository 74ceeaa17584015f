"""What one table holds: a record in each row, or the samples of curves in one of their layouts."""

from collections.abc import Sequence

import numpy as np

from trainrig.config.compose import Finding
from trainrig.data.options import ARGS, as_list
from trainrig.data.record_table import matching_rows
from trainrig.datasets.series.curves import split_unit
from trainrig.datasets.series.long_files import is_label
from trainrig.errors import ConfigError
from trainrig.formatting import counted, listed, quoted
from trainrig.io.tables import folded
from trainrig.survey.rows import (
    FEWEST_CURVES,
    FirstRows,
    Grouping,
    Question,
    doubt,
    is_named_like_id,
    words_of,
)

ID, LAYOUT = f"{ARGS}.id_column", f"{ARGS}.layout"
DEFAULT_IDS = ("id", "index")
FEWEST_NAMES = 20
"""With fewer rows, a column may have no value twice by chance."""
LONG = 100
"""With more samples than this, a curve may be a recording to cut into windows."""
AS_TABLE = {"data_loader": "table"}, "each row is a record"
AS_WINDOWS = {"window": "auto"}, "the rows are samples of a long recording, to cut into windows"


def survey_table(rows: FirstRows, question: Question) -> list[Finding]:
    """Return the loader and the options that read a table which is all the data."""
    if question.loader == "table" or (rows.has_arrays and not question.loader):
        return as_records(rows, question)
    if question.args.get("layout") in ("row_per_record", "column_per_record"):
        return []
    if found := as_curves(rows, question, rows.groupings()):
        return found
    if question.loader:
        return []
    _refuse_recordings(rows, question)
    return as_records(rows, question)


def series_found(reason: str) -> Finding:
    return Finding("data_loader", "series", reason)


def id_found(name: str, reason: str) -> Finding:
    """Return the finding of an id column. A default name is not set, so new data may lack it."""
    return Finding(ID, name, reason, is_default=folded(name) in DEFAULT_IDS)


def _row_id_found(name: str, rows: FirstRows) -> Finding:
    if folded(name) in DEFAULT_IDS:
        return id_found(name, "it is named as the id")
    some = f"of the first {len(rows):,} rows" if rows.is_partial else "rows"
    return id_found(name, f"no two {some} share a value")


def as_curves(rows: FirstRows, question: Question, groupings: Sequence[Grouping]) -> list[Finding]:
    """Return how to read the several curves in a table, or nothing if it shows none."""
    if grouping := _record_ids(rows, question, groupings):
        _refuse_few_long_curves(rows, question, grouping)
        kind = "time and tag" if rows.has_tags else "sample"
        over = f", over which '{grouping.clock}' rises" if grouping.clock else ""
        return [
            series_found(f"{rows.path.name} has a row for each {kind}"),
            id_found(grouping.name, f"each of its values has many rows{over}"),
            *time_found(rows, grouping.clock),
        ]
    if "layout" in question.args:
        return []
    if names := rows.curve_in_each_row():
        layout = Finding(LAYOUT, "row_per_record", f"{names[0]} to {names[-1]} run smoothly")
        ids = [name for name in _names_of_rows(rows, question) if name not in names][:1]
        return [
            series_found(f"{rows.path.name} has a curve in each row"),
            layout,
            *(_row_id_found(name, rows) for name in ids),
        ]
    if names := rows.curve_in_each_column():
        layout = Finding(LAYOUT, "column_per_record", f"{names[0]} to {names[-1]} look alike")
        return [series_found(f"{rows.path.name} has a curve in each column"), layout]
    return []


def time_found(rows: FirstRows, clock: str | None) -> list[Finding]:
    """Name a clock that the loader would not know by its name, so that it is no channel."""
    is_known = clock in rows.named_times or clock is None or folded(clock) in DEFAULT_IDS
    if is_known or not (clock in rows.times or clock in rows.counters):
        return []
    # A time that is named must not repeat.
    if (np.diff((rows.numbers | rows.times)[str(clock)]) == 0).any():
        return []
    name, _ = split_unit(str(clock), rows.table.options.table_rules)
    return [Finding(f"{ARGS}.time", name, "it rises within each curve")]


def _record_ids(
    rows: FirstRows, question: Question, groupings: Sequence[Grouping]
) -> Grouping | None:
    """Return the column that tells a long table's curves apart. If that is open, ask."""
    if named := question.args.get("id_column"):
        groupings = [found for found in groupings if folded(found.name) == folded(named)]
    else:  # The few stretches of a label or a state, on one running clock, are one recording.
        groupings = [found for found in groupings if not _is_state(found, rows)]
    fitting = [found for found in groupings if not found.varying_label]
    # The phases of one recording come in groups too, but their time does not start again.
    likely = [f for f in fitting if named or f.restarts or is_named_like_id(f.name)]
    is_settled = question.loader == "series" or bool(named)
    # A table of records cannot have an id twice.
    sure = [f for f in likely if f.is_sure or is_settled or folded(f.name) in DEFAULT_IDS]
    sure = [found for found in sure if found.restarts] or sure
    sure = [found for found in sure if found.is_sure] or sure
    # Two columns that part the rows alike, such as a serial and a running number, are as good.
    if len({found.count for found in sure}) == 1:
        return max(sure, key=lambda f: (folded(f.name) in DEFAULT_IDS, is_named_like_id(f.name)))
    if sure:
        cause = f"Several columns of {rows.path} could tell its curves apart."
        raise doubt(cause, *(({ID: found.name}, _as_curves(found, rows)) for found in sure))
    fitting = [f for f in fitting if f.count >= FEWEST_CURVES or rows.is_partial]
    if fitting and not is_settled:
        cause = (
            f"The rows of {rows.path} come in groups by {quoted(f.name for f in fitting)}, so they "
            "may be records, or the samples of curves."
        )
        curves = [({"data_loader": "series", ID: f.name}, _as_curves(f, rows)) for f in fitting]
        raise doubt(cause, AS_TABLE, *curves)
    recordings = [f for f in groupings if f.is_sure and (f.is_smooth or f.is_timed)]
    if recordings and not question.loader:
        name, change = recordings[0].name, recordings[0].varying_label
        cause = f"{rows.path} has a curve for each '{name}', but {change} within one."
        by_row = {"data_loader": "table", f"{ARGS}.split_by": name}, AS_TABLE[1]
        windows = AS_WINDOWS[0] | {ID: name}, "each window of a curve is a record"
        raise doubt(cause, windows, *[by_row] * (folded(name) not in DEFAULT_IDS))
    return None


def _is_state(grouping: Grouping, rows: FirstRows) -> bool:
    """Return whether a column holds the phases or the labels of one recording, and no ids."""
    name = grouping.name
    is_few = grouping.count < FEWEST_CURVES and grouping.clock and not rows.is_partial
    looks_so = is_label(name, rows.columns[name]) or (is_few and not grouping.is_sure)
    return bool(looks_so) and not grouping.restarts and not is_named_like_id(name)


def _as_curves(grouping: Grouping, rows: FirstRows) -> str:
    return f"{counted(grouping.count, 'curve')}{' in the first rows' * rows.is_partial}"


def _refuse_few_long_curves(rows: FirstRows, question: Question, grouping: Grouping) -> None:
    """Ask what is meant if there are only a few long curves, such as the logs of three machines."""
    is_few = grouping.count < FEWEST_CURVES and not rows.is_partial and not question.loader
    if is_few and len(rows) > LONG * grouping.count:
        cause = (
            f"{rows.path} has only {counted(grouping.count, 'long curve')}, by '{grouping.name}'."
        )
        whole = {"data_loader": "series"}, "each whole curve is a record"
        raise doubt(cause, (AS_WINDOWS[0] | {ID: grouping.name}, AS_WINDOWS[1]), whole)


def _refuse_recordings(rows: FirstRows, question: Question) -> None:
    """Ask what is meant if the rows look like samples, of which a random split would leak."""
    is_settled = any(key in question.args for key in ("id_column", "split_by", "split_in_order"))
    has_ids = any(rows.columns[name].dtype.kind in "UO" for name in _names_of_rows(rows, question))
    if is_settled or has_ids or not (clock := rows.even_clock()):
        return
    if (again := np.count_nonzero(np.diff(rows.times[clock]) < 0)) > 1:
        cause = (
            f"'{clock}' starts again {again:,} times in {rows.path}, but no one column tells its "
            "curves apart. Add such a column to read them as curves."
        )
        raise doubt(cause, AS_TABLE)
    cause = f"The rows of {rows.path} follow each other at even steps of '{clock}', as samples do."
    in_order = AS_TABLE[0] | {f"{ARGS}.split_in_order": clock}
    answers = [AS_WINDOWS, (in_order, "each row is a record, and the latest ones test")]
    if not question.labels and len(rows.numbers) >= FEWEST_NAMES:
        answers.append(({LAYOUT: "column_per_record"}, "each column is the curve of a record"))
    raise doubt(cause, *answers)


def as_records(rows: FirstRows, question: Question) -> list[Finding]:
    """Return the id and the inputs of a table with a row for each record."""
    args, found = question.args, [Finding("data_loader", "table", "each row is a record")]
    taken = set(map(folded, as_list(args.get("inputs"))))
    names = [name for name in _names_of_rows(rows, question) if folded(name) not in taken]
    given = [args.get("split_by"), args.get("split_in_order"), *as_list(args.get("exclude"))]
    ids = [args["id_column"]] if args.get("id_column") else DEFAULT_IDS
    id = next((n for wanted in ids for n in rows.table.names if folded(n) == folded(wanted)), None)
    if id is None and "id_column" not in args:
        first = rows.table.names[0]
        is_text = first in names and rows.columns[first].dtype.kind in "UO"
        id = next(filter(is_named_like_id, names), first if is_text else None)
    if id:
        found.append(_row_id_found(id, rows))
    if "inputs" in args:
        return found

    taken = {folded(name) for name in (id, "split", *given, *question.labels) if name}
    names = [name for name in names if folded(name) not in taken]
    if not question.detects:
        if names and "exclude" not in args:
            found.append(Finding(f"{ARGS}.exclude", names, "each value only names its row"))
        return found
    # A detector would flag each new record for its later date.
    dates = [name for name, values in rows.columns.items() if values.dtype.kind == "M"]
    left_out = [n for n in (*names, *dates, *_verdicts(rows, question)) if folded(n) not in taken]
    others = {*left_out, *rows.table.bookkeeping_columns()}
    inputs = [n for n in rows.table.names if n not in others and folded(n) not in taken]
    reason = f"all other columns but {listed(left_out)}" if left_out else "all other columns"
    return [*found, Finding(f"{ARGS}.inputs", inputs, reason)]


def _names_of_rows(rows: FirstRows, question: Question) -> list[str]:
    """Return the columns that name each row, and from which a model could learn nothing new."""
    names = []
    for name in filter(rows.is_unique, rows.keys):
        values = rows.columns[name]
        if values.dtype.kind in "UO":
            is_name = len(rows) >= FEWEST_NAMES
        else:
            is_first = name == rows.table.names[0] and len(rows.numbers) > 2
            is_name = is_first and values[0] in (0, 1) and bool((np.diff(values) == 1).all())
        # A model may well learn from the `cycle` of a cell that ages.
        is_age = name in rows.counters and len(words_of(name)) == 1 and not question.detects
        if is_name or (is_named_like_id(name) and not is_age):
            names.append(name)
    return names


def _verdicts(rows: FirstRows, question: Question) -> list[str]:
    """Return the columns of text that say what `normal` says, such as the kind of each fault."""
    if not question.normal or len(rows.labels) < len(question.normal):
        return []
    try:
        is_normal = matching_rows(question.normal, rows.columns, len(rows))
    except ConfigError:  # The task says what is wrong, once it has all rows.
        return []
    texts = {n: v for n, v in rows.columns.items() if v.dtype.kind in "UO" and n not in rows.labels}
    return [
        name
        for name, values in (texts.items() if 0 < is_normal.sum() < len(rows) else ())
        if len(np.unique(values[is_normal])) == 1
        and (values[~is_normal] != values[is_normal][0]).mean() > 0.5
    ]
