"""The loader for curves."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainrig.config import Spec
from trainrig.data import Loader
from trainrig.data.options import ARGS, LoaderOptions, as_list
from trainrig.data.recipe import Recipe
from trainrig.datasets.series.curves import Reading
from trainrig.datasets.series.layout import find_layout
from trainrig.datasets.series.source import SIGNAL, SeriesSource
from trainrig.datasets.series.steps import RepeatedTimes
from trainrig.errors import ConfigError, DataError
from trainrig.formatting import counted, listed, suggestion
from trainrig.io.tables import Kind, ReadOptions
from trainrig.terminal import log

_FILLS = ("FillMissing", "MaskMissing")

TIME_NAMES = ("time", "t", "timestamp", "seconds")


class SeriesDataLoader(Loader):
    """Batches of curves, as the field `signal` of shape (batch, rows, channels).

    `data_dir` is a table with a row per sample, a file that is one curve, a UCR `.tsv` or `.ts`,
    or a folder of those. `samples` and `table` name the files with a row per sample and per record.
    `channels` defaults to the columns of numbers that vary within a record, but for the id and
    `time`, which orders the samples. `units` gives those that the header does not, as it does in
    `torque (N m)`. `repeated_times` merges samples with one time, and `fill_missing` interpolates
    over a channel's empty cells. The other arguments are those of a table.
    """

    source: SeriesSource
    tied_to_data = ("samples", "table", "sheet")
    settled_by_training = ("channels", "time", "repeated_times", "fill_missing")

    def __init__(
        self,
        data_dir: str | Path | None = None,
        *,
        samples: str | None = None,
        table: str | None = None,
        id_column: str | None = None,
        channels: str | list[str] | None = None,
        time: str | None = None,
        units: dict[str, str] | None = None,
        repeated_times: RepeatedTimes = "error",
        fill_missing: bool = False,
        columns: dict[str, Kind] | None = None,
        missing_values: str | float | list[str | float] | None = None,
        date_format: str | dict[str, str] | None = None,
        sheet: str | int | None = None,
        **options: Any,
    ) -> None:
        given, names = self.Options.parse(options, ARGS), as_list(channels)
        used = [name for name in (*names, time, id_column) if name]
        if channels == [] or len(set(used)) < len(used):
            raise ConfigError(
                "name each once, and neither the id nor the time.", f"{ARGS}.channels"
            )
        reading = Reading(
            [id_column] if id_column else ["id", "index"],
            names or None,
            time,
            columns or {},
            ReadOptions.of(missing_values, date_format, sheet),
            _record_values(given),
        )
        source = SeriesSource(find_layout(data_dir, samples, table, reading), reading, units or {})
        found, varying = source.curves.units, source.curves.no_columns
        if not source.table and (named := [name for name in reading.named if name in varying]):
            raise DataError(varying[named[0]])
        if unknown := sorted((units or {}).keys() - found.keys()):
            advice = suggestion(unknown[0], found)
            raise ConfigError(f"there is no channel {listed(unknown)}. {advice}", f"{ARGS}.units")

        has_rule = any(
            spec.type in _FILLS and spec.args.get("field") == SIGNAL for spec in given.transforms
        )
        args = {"field": SIGNAL, "time": source.curves.time, "repeated_times": repeated_times}
        args["missing"] = "interpolate" if fill_missing else "keep" if has_rule else "error"
        steps = Spec(module="trainrig.datasets.series", type="EvenSteps", args=args)
        options |= {"inputs": _inputs(given), "transforms": [steps, *given.transforms]}
        super().__init__(source, **options)

    def args_for_other_data(self) -> dict[str, Any]:
        source = self.source
        channels = [name for name in source.curves.units if name != source.curves.time]
        texts = [name for name in self.records.raw if name in source.columns]
        kinds = {name: "text" for name in texts if source.columns[name].dtype.kind in "UO"}
        return {"channels": channels, "columns": {**source.reading.kinds, **kinds}}

    def warn_of_traps(self) -> None:
        source = self.source
        if len(source.curves.ids) == 1:
            log.warning(
                f"All of {source.layout.samples[0]} is read as one record. If it holds several, "
                f"name the column of their ids in {ARGS}.id_column."
            )
        if not source.reading.channels:
            channels = self.args_for_other_data()["channels"]
            log.info(f"Channels: {listed(channels)}")
            if times := [name for name in channels if name.casefold() in TIME_NAMES]:
                log.warning(
                    f"'{times[0]}' is read as a channel. If it orders the samples, set "
                    f"{ARGS}.time={times[0]}."
                )
        if absent := source.ids[self.selection.absent].tolist():
            log.warning(
                f"The table has {counted(len(absent), 'row')} without samples: {listed(absent)}."
            )


def _inputs(given: LoaderOptions) -> list[str]:
    """The curve is the default input. Without a target it is what is judged, so always one."""
    if given.target_names:
        is_default = given.inputs is None and SIGNAL not in given.target_names
        return [SIGNAL] if is_default else given.input_names
    has_curve = SIGNAL in Recipe([], [], given.transforms).needs(given.input_names)
    return given.input_names if has_curve else [SIGNAL, *given.input_names]


def _record_values(given: LoaderOptions) -> list[str]:
    """The names that the options use for what a record has one of."""
    names: list[object] = [*given.input_names, *given.target_names, given.split_by]
    names += [
        given.split_in_order,
        given.stratify,
        *(given.where if isinstance(given.where, Mapping) else ()),
    ]
    return [name for name in names if isinstance(name, str) and name not in (SIGNAL, "auto")]
