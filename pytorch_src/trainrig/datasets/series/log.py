"""The curves in a server's log."""

from collections.abc import Sequence

import numpy as np

from trainrig.datasets.series.curves import SIGNAL, Curves, Reading, Rows
from trainrig.datasets.series.layout import Layout
from trainrig.datasets.series.recordings import at_rate
from trainrig.datasets.series.times import time_names
from trainrig.errors import DataError
from trainrig.formatting import listed
from trainrig.io.tables import Table
from trainrig.io.tables.log import Entry, LogFile


def read_log(layout: Layout, reading: Reading) -> Curves:
    """Read a log's records. Its channels have the names that the serving model gave them.

    After a reload, records may differ in their channels. The default is those that all have, and a
    record that lacks a named one is damaged.
    """
    path = layout.location
    log = LogFile(path, reading.id_names[0])
    entries = log.entries
    logged = list(dict.fromkeys(name for entry in entries for name in entry.curve))
    if not logged:
        raise DataError(f"The log {path} holds rows of a table, and no field '{SIGNAL}'.")
    shared = [name for name in logged if all(name in entry.curve for entry in entries)]
    spelled = {new: old for old, new in reading.spellings(path, logged).items()}
    spelled |= {name: name for name in logged}
    reading.require_curve(path, spelled, "channel")

    time = reading.time
    if reading.finds_time and not reading.channels:
        time = next(iter(time_names({name: _unit(log, name) for name in shared})), None)
    channels = reading.channels or [name for name in shared or logged if name != time]
    names = {name: spelled[name] for name in ([time, *channels] if time else channels)}
    rate = entries[-1].rate if reading.sample_rate == "auto" else reading.sample_rate
    rate = None if time else rate
    curves = [_samples(entry, list(names.values()), rate) for entry in entries]

    table = Table(log, reading.id_names, reading.kinds, reading.named, True, reading.options)
    table.load(name for name in table.names if not table.is_list(name))
    for name in table.loaded.keys() & set(reading.named):
        table.refuse_doubts(name)
    return Curves(
        ids=table.ids,
        keys=table.keys,
        files=[entry.file for entry in entries],
        units={name: _unit(log, own) for name, own in names.items()},
        time=time,
        values=np.concatenate(curves),
        offsets=np.cumsum([0, *map(len, curves)]),
        columns={name: v for name, v in table.loaded.items() if name != table.id_column},
        rate=rate,
    )


def _unit(log: LogFile, channel: str) -> str:
    units = {entry.units.get(channel, "") for entry in log.entries} - {""}
    if len(units) > 1:
        raise DataError(f"The log {log.path} has '{channel}' in {listed(sorted(units))}.")
    return next(iter(units), "")


def _samples(entry: Entry, channels: Sequence[str], rate: float | None) -> np.ndarray:
    """Return a record's (samples, channels) at `rate`, with NaN for a channel that it lacks."""
    rows = Rows(entry.curve, dict.fromkeys(entry.curve, ""), rate=entry.rate)
    rows = at_rate(rows, rate) if rate else rows
    absent = np.full(len(rows), np.nan)
    return np.column_stack([rows.columns.get(name, absent) for name in channels])
