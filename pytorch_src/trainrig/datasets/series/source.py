"""Curves from files or a server's log, joined with their table of records, as a `Source`."""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from trainrig.data import Field, Record, Source
from trainrig.data.location import is_demo
from trainrig.data.record_table import RecordTable
from trainrig.datasets.series import ucr
from trainrig.datasets.series.curves import SIGNAL, Curves, Reading, Rows
from trainrig.datasets.series.layout import Layout
from trainrig.datasets.series.long_recordings import read_long_recordings
from trainrig.datasets.series.recordings import at_rate
from trainrig.datasets.series.samples import read_curve, read_curves
from trainrig.datasets.series.steps import needs_float64
from trainrig.datasets.series.times import time_names
from trainrig.errors import DamagedRecordError, DataError
from trainrig.formatting import listed
from trainrig.io.files import stamp_of
from trainrig.io.tables import Table, is_log, open_table
from trainrig.io.tables.log import Entry, LogFile
from trainrig.io.tables.typed import find_parts

RECORDS_TO_PROBE = 4


class SeriesSource(Source):
    """The field `signal` holds a record's samples as logged, with any time as its first channel.

    The records are the rows of the table if there is one, and else the curves.
    """

    unlisted_noun = "curve"

    def __init__(
        self, layout: Layout, reading: Reading, units: Mapping[str, str], precision: str = "auto"
    ) -> None:
        self.location, self.layout, self.reading = layout.location, layout, reading
        self.synthetic = is_demo(layout.location)
        parts = (find_parts(path) if path.is_dir() else [path] for path in layout.samples)
        # Taken before the samples are read, so that a later edit cannot pass for what is in memory.
        stamps = [(file, stamp_of(file)) for files in parts for file in files]
        curves: Curves
        if reading.is_long:
            curves = read_long_recordings(layout, reading, precision)
        elif is_log(layout.location):
            curves = read_log(layout, reading)
        elif len(layout.samples) <= 2 and all(map(ucr.is_ucr, layout.samples)):
            text_labels = reading.kinds.get(ucr.LABEL) == "text"
            curves = ucr.read_ucr(layout.samples, reading.channels, text_labels)
        else:
            curves = read_curves(layout, reading)
        self.curves, self.unreadable = curves, curves.unreadable
        named = tuple(own or units.get(name, "") for name, own in curves.units.items())
        shape = (None, len(named))
        self.fields = {SIGNAL: Field(SIGNAL, "float64", shape, "row", tuple(curves.units), named)}

        self.table = None
        if layout.table:
            self.table = open_table(
                layout.table, reading.id_names, reading.kinds, options=reading.options
            )
            self.table.load(name for name in self.table.names if not self.table.is_list(name))
        records = RecordTable.of_files(
            curves.ids,
            _keys_as_listed(curves, self.table),
            curves.files,
            curves.columns,
            self.table,
        )
        self._curve = np.asarray(records.file_numbers)
        strays = np.setdiff1d(np.arange(len(curves.ids)), self._curve)
        unlisted = [f"{curves.ids[n]} in {curves.files[n].name}" for n in strays]
        self.record_table = replace(records, sort_keys=records.ids, unlisted=unlisted)
        if SIGNAL in self.columns:
            raise DataError(
                f"'{SIGNAL}' is the name of the curves. Rename the column of that name."
            )
        self._stamps = None if curves.values is None else stamps

    def read(self, index: int, names: Collection[str]) -> Record:
        curves, place = self.curves, self._curve[index]
        if curves.values is None or curves.offsets is None:
            return {SIGNAL: read_curve(curves.files[place], self.reading, curves)}
        return {SIGNAL: curves.values[curves.offsets[place] : curves.offsets[place + 1]]}

    def needs_float64(self) -> bool:
        """Return whether float32 would blur a channel that varies little beside its size."""
        present = np.flatnonzero(self.present())
        for index in present[:: max(1, len(present) // RECORDS_TO_PROBE)].tolist():
            with suppress(DamagedRecordError):
                if needs_float64(self.read(index, [SIGNAL])[SIGNAL][:, bool(self.curves.time) :]):
                    return True
        return False

    def stamps(self, indices: Sequence[int]) -> Sequence[object]:
        if self._stamps is None:
            files = [self.curves.files[self._curve[index]] for index in indices]
            return [(file, stamp_of(file)) for file in files]
        return [self._stamps]

    def identity(self) -> object:
        return self.reading, self.curves.rate

    def explain_missing(self, name: str) -> str | None:
        if name in self.curves.units:
            return f"'{name}' is a channel of the field '{SIGNAL}'. Name that field instead."
        return self.curves.no_columns.get(
            name, self.layout.unnamed_folders if name == "label" else None
        )


def _keys_as_listed(curves: Curves, table: Table | None) -> np.ndarray:
    """Return the curves' keys, or their files' names or paths where the `table` lists those."""
    if table and table.keys.dtype.kind == "U" and len({*curves.files}) == len(curves.files):
        paths = [Path(os.path.relpath(file, table.path.parent)) for file in curves.files]
        for keys in (curves.keys, [p.as_posix() for p in paths], [p.name for p in paths]):
            if len({*keys}) == len(keys) and np.isin(np.array(keys, str), table.keys).any():
                return np.array(keys)
    return curves.keys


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
