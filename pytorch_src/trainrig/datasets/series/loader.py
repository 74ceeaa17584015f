"""The loader for curves."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from trainrig.config import Spec
from trainrig.data import Loader
from trainrig.data.options import ARGS, LoaderOptions, as_list
from trainrig.data.recipe import Recipe
from trainrig.datasets.series import requests
from trainrig.datasets.series.curves import SIGNAL, Reading, TableLayout
from trainrig.datasets.series.layout import find_layout
from trainrig.datasets.series.samples import channels_left_out
from trainrig.datasets.series.source import SeriesSource
from trainrig.datasets.series.steps import Precision, RepeatedTimes
from trainrig.datasets.series.windows import Cutting, SeriesWindows
from trainrig.errors import ConfigError, DataError
from trainrig.formatting import counted, listed, suggestion
from trainrig.io.tables import Kind, Mark, ReadOptions
from trainrig.terminal import log

_FILLS = ("FillMissing", "MaskMissing")


class SeriesDataLoader(Loader):
    """Batches of curves, as the field `signal` of shape (batch, rows, channels).

    `data_dir` is a table of samples, a file that is one record, a UCR `.tsv` or `.ts`, or a folder
    of those at any depth. `channels` defaults to the numbers that vary within a record, other than
    the id and the time. docs/formats/series.md describes the files and every argument.

    With `window`, the curves are long recordings, and each window of one is a record.
    docs/reference/windows.md describes the arguments for those.
    """

    source: SeriesSource | SeriesWindows
    series: SeriesSource
    """The curves or the recordings. Without `window`, it is the source."""
    tied_to_data = ("samples", "table", "sheet", "life_left")
    settled_by_training = (
        "channels",
        "time",
        "sample_rate",
        "repeated_times",
        "fill_missing",
        "keep_extremes",
        "precision",
        "window",
        "baseline",
        "remaining_life",
    )

    def __init__(
        self,
        data_dir: str | Path | None = None,
        *,
        samples: str | None = None,
        table: str | None = None,
        pattern: str | None = None,
        nested: bool = True,
        layout: TableLayout = "auto",
        id_column: str | None = None,
        channels: str | list[str] | dict[str, str] | None = None,
        constant_channels: bool = True,
        time: str | None = "auto",
        sample_rate: PositiveFloat | Literal["auto"] | None = "auto",
        units: dict[str, str] | None = None,
        repeated_times: RepeatedTimes = "error",
        fill_missing: bool = False,
        keep_extremes: bool = True,
        precision: Precision | Literal["auto"] = "auto",
        any_length: bool = False,
        columns: dict[str, Kind] | None = None,
        missing_values: str | float | list[str | float] | None = None,
        date_format: str | dict[str, str] | None = None,
        sheet: str | int | None = None,
        encoding: str = "utf-8",
        column_names: list[str] | None = None,
        decimal_mark: Mark | dict[str, Mark] | None = None,
        thousands_mark: Mark | dict[str, Mark] | None = None,
        table_rules: Literal[2, 3] = 3,
        window: Annotated[int, pydantic.Field(ge=2)] | Literal["auto"] | None = None,
        stride: PositiveInt | Literal["auto"] = "auto",
        labels: str | list[str] | None = None,
        baseline: Annotated[int, pydantic.Field(ge=2)] | None = None,
        remaining_life: PositiveInt | None = None,
        life_left: NonNegativeFloat | str | None = "auto",
        sample_period: PositiveFloat | Literal["auto"] | None = "auto",
        max_step: PositiveFloat | Literal["auto"] | None = "auto",
        **options: Any,
    ) -> None:
        given, names = self.Options.parse(options, ARGS), as_list(channels)
        used = [name for name in (*names, time, id_column) if name]
        if channels in ([], {}) or len(set(used)) < len(used):
            raise ConfigError(
                "name each once, and neither the id nor the time.", f"{ARGS}.channels"
            )
        named = [*_record_values(given), *as_list(labels)]
        if window is None and (stride != "auto" or baseline or remaining_life):
            raise ConfigError(
                "stride, baseline and remaining_life need it: a number of samples, or auto.",
                f"{ARGS}.window",
            )
        if window and (both := sorted(set(names) & set(named))):
            raise ConfigError(f"'{both[0]}' is a label, and so no channel.", f"{ARGS}.channels")
        reading = Reading(
            id_names=[id_column] if id_column else ["id", "index"],
            channels=names,
            patterns=channels if isinstance(channels, dict) else {},
            time=None if time == "auto" else time,
            finds_time=time == "auto",
            sample_rate=sample_rate,
            layout=layout,
            repeated_times=repeated_times,
            constant_channels=constant_channels and not given.target_names,
            kinds=columns or {},
            options=ReadOptions.of(
                missing_values,
                date_format,
                sheet,
                table_rules=table_rules,
                encoding=encoding,
                column_names=column_names,
                decimal_mark=decimal_mark,
                thousands_mark=thousands_mark,
            ),
            named=named,
            is_long=window is not None,
        )
        files = find_layout(data_dir, samples, table, reading, pattern, nested)
        self.series = source = SeriesSource(files, reading, units or {}, precision)
        curves = source.curves
        if not source.table and (named := [n for n in reading.named if n in curves.no_columns]):
            raise DataError(curves.no_columns[named[0]])
        if unknown := sorted((units or {}).keys() - {*curves.units, curves.ordered_by}):
            advice = suggestion(unknown[0], curves.units)
            raise ConfigError(f"there is no channel {listed(unknown)}. {advice}", f"{ARGS}.units")

        if window:
            cutting = Cutting(
                window,
                stride,
                baseline,
                remaining_life,
                life_left,
                sample_period,
                max_step,
                fill_missing,
            )
            windows = SeriesWindows(source, cutting, is_centred=bool(given.target_names))
            self._settled = windows.settled_args
            super().__init__(windows, **options | {"inputs": _inputs(given)})
            return

        if precision == "auto":
            precision = "float64" if source.needs_float64() else "float32"
        if curves.time and not reading.time and repeated_times == "error":
            repeated_times = "mean"  # Nobody asked for this axis, so it must not refuse a record.
        self.limits_length = not any_length
        self._settled = {
            "repeated_times": repeated_times,
            "sample_rate": curves.rate,
            "precision": precision,
        }
        has_rule = any(
            spec.type in _FILLS and spec.args.get("field") == SIGNAL for spec in given.transforms
        )
        args = {
            "field": SIGNAL,
            "time": curves.time,
            "keep_extremes": keep_extremes,
            **self._settled,
        }
        args["missing"] = "interpolate" if fill_missing else "keep" if has_rule else "error"
        steps = Spec(module="trainrig.datasets.series", type="EvenSteps", args=args)
        options |= {"inputs": _inputs(given), "transforms": [steps, *given.transforms]}
        super().__init__(source, **options)

    records_in = staticmethod(requests.records_in)
    as_trained = staticmethod(requests.with_signal)

    def gains_from_workers(self) -> bool:
        """A batch of windows is one gather, which costs less than handing it over."""
        return not self.source.windowing or bool(self.options.augment or self.options.transforms)

    def places(self) -> dict[str, Any]:
        windowing = self.source.windowing
        sizes = {"window": windowing.size, "stride": windowing.stride} if windowing else {}
        return super().places() | sizes

    def args_for_other_data(self) -> dict[str, Any]:
        source, curves = self.series, self.series.curves
        texts = [name for name in self.records.raw if name in source.columns]
        kinds = {name: "text" for name in texts if source.columns[name].dtype.kind in "UO"}
        channels = source.reading.patterns or curves.channels
        args: dict[str, Any] = {"channels": channels, "columns": {**source.reading.kinds, **kinds}}
        of_table = source.table.notation_of(self.records.raw) if source.table else {}
        for notation in (curves.other_data, of_table):
            for key, marks in notation.items():
                if marks:
                    args[key] = args.get(key, {}) | marks if isinstance(marks, dict) else marks
        return args | self._settled | ({"time": curves.time} if curves.time else {})

    def warn_of_traps(self) -> None:
        source, curves = self.series, self.series.curves
        for column, cell in () if source.reading.channels else curves.as_text.items():
            log.warning(
                f"'{column}' is no channel, since cells such as {cell!r} make it text. Set "
                f"{ARGS}.columns.{column} to number or to text, whichever it holds."
            )
        if isinstance(self.source, SeriesWindows):
            self.source.describe(self.selection.usable, self.options.target_names)
            self.warn_at_inference()
            return
        if len(curves.ids) == 1:
            raise DataError(
                f"All of {curves.files[0]} is one record, which is too few to train on. If it is a "
                f"long recording, cut it into windows with {ARGS}.window=auto. If it "
                f"holds several, name the column of their ids in {ARGS}.id_column, or set "
                f"{ARGS}.layout to row_per_record or column_per_record."
            )
        if not source.reading.channels:
            axis = f", over '{curves.time}'" if curves.time else ""
            log.info(f"Channels: {listed(curves.channels)}{axis}")
            if others := channels_left_out(curves, source.reading):
                log.warning(
                    f"{curves.files[-1]} also has {listed(others)}, which the first file lacks or "
                    f"leaves empty, so that it is not used. {ARGS}.channels chooses the channels."
                )
        if name := curves.ordered_by:
            log.info(f"'{name}' orders the samples. {ARGS}.time={name} also makes it their axis.")
        if source.layout.unnamed_folders and not source.table:
            log.warning(source.layout.unnamed_folders)
        self.warn_at_inference()
        if absent := source.ids[self.selection.absent].tolist():
            log.warning(
                f"The table has {counted(len(absent), 'row')} without samples: {listed(absent)}."
            )

    def warn_at_inference(self) -> None:
        if files := self.series.layout.passed_over:
            names = listed((os.path.relpath(file, self.source.location) for file in files), 5)
            log.warning(f"Not read as curves: {counted(len(files), 'file')} ({names}).")


def _inputs(given: LoaderOptions) -> list[str]:
    """Return the inputs. The curve is the default, and without a target it is always one."""
    if given.target_names:
        is_default = given.inputs is None and SIGNAL not in given.target_names
        return [SIGNAL] if is_default else given.input_names
    has_curve = SIGNAL in Recipe([], [], given.transforms).needs(given.input_names)
    return given.input_names if has_curve else [SIGNAL, *given.input_names]


def _record_values(given: LoaderOptions) -> list[str]:
    """Return the names that the options use for what a record has one of."""
    names: list[object] = [*given.input_names, *given.target_names, given.split_by]
    names += [
        given.split_in_order,
        given.stratify,
        *(given.where if isinstance(given.where, Mapping) else ()),
    ]
    return [name for name in names if isinstance(name, str) and name not in (SIGNAL, "auto")]
