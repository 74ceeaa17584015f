"""Show what a config would read: fields, shapes, units, splits, and what is absent.

It takes the options of `trainrig train`. With deep=true it reads every byte of every record,
checks the archives' checksums, and lists all that is damaged.
"""

from collections.abc import Sequence

import numpy as np

from trainrig.cli.arguments import PresetParser
from trainrig.config.compose import UserSettings, asks_for_plan
from trainrig.config.factory import build
from trainrig.config.overrides import as_switch, parse_overrides, take
from trainrig.config.schema import TrainConfig
from trainrig.data import Field, Loader
from trainrig.data.loader import draft_pipeline
from trainrig.data.recipe import Pipeline
from trainrig.data.records import Reader
from trainrig.data.selection import count_by_split
from trainrig.errors import DamagedRecordError
from trainrig.formatting import counted, listed
from trainrig.runs.inventory import SYNTHETIC, in_words
from trainrig.tasks.classification import warn_of_labels
from trainrig.terminal import log, print_table, progress_bar
from trainrig.training.launch import composed

MOST_DAMAGE_SHOWN = MOST_FIELDS_SHOWN = 100


def main(arguments: Sequence[str]) -> int:
    parser = PresetParser("check", __doc__)
    parser.take_settings()
    given = parser.parse_intermixed_args(arguments)
    overrides = parse_overrides(given.overrides)
    deep = as_switch(take(overrides, "deep"), "deep")
    composition = composed(given.config, overrides)
    with composition.naming_files():
        config = TrainConfig.parse(settings := composition.settings())
        if composition.follows_data or asks_for_plan(settings):
            from trainrig.training.preparation import open_loader, planned

            _, loader = open_loader(*planned(config, UserSettings(composition)))
        else:
            loader = build(config.data_loader, Loader, "data_loader")
        pipeline = draft_pipeline(loader, loader.names)
        _show_fields(loader, pipeline)
        _show_counts(loader)
        warn_of_labels(loader, config.task.args.get("normal"), is_training=False)
        if deep:
            _read_everything(loader, pipeline)
    return 0


def _show_fields(loader: Loader, pipeline: Pipeline) -> None:
    source, options = loader.source, loader.options
    if source.location:
        log.info(f"Data: {source.location}")
    if source.synthetic:
        log.warning(SYNTHETIC)
    roles = dict.fromkeys(options.input_names, "input") | dict.fromkeys(
        options.target_names, "target"
    )
    rows = [_row(field, roles.get(name, "")) for name, field in pipeline.fields.items()]
    for name, field in {**source.fields, **source.column_fields()}.items():
        if field != pipeline.fields.get(name):
            rows.append(_row(field, "read" if name in pipeline.raw else ""))
    if len(rows) > MOST_FIELDS_SHOWN:
        rows.sort(key=lambda row: row[1] != "target")
        rows[MOST_FIELDS_SHOWN:] = [[f"and {len(rows) - MOST_FIELDS_SHOWN:,} more"]]
    print_table(["field", "role", "type", "shape", "channels and units"], rows)


def _row(field: Field, role: str) -> list[str]:
    shape = " x ".join(str(size or "n") for size in field.shape) or "scalar"
    channels = [
        f"{name} ({unit})" if (unit := field.unit_of(place)) else name
        for place, name in enumerate(field.channels)
    ]
    over = f", over {field.axis.name} ({field.axis.unit})" if field.axis else ""
    return [
        field.name,
        role,
        field.dtype,
        shape,
        (listed(channels) if channels else field.unit) + over,
    ]


def _show_counts(loader: Loader) -> None:
    source, selection = loader.source, loader.selection
    log.info(f"Records: {in_words({split: len(at) for split, at in loader.assigned.items()})}")
    if filtered := int((~selection.wanted).sum()):
        log.info(f"Filtered out: {filtered:,}")
    absent = count_by_split(source, selection.absent)
    by_split = f" ({in_words(absent)})" if absent["total"] and len(absent) > 1 else ""
    ids = f": {listed(source.ids[selection.absent], 10)}" if absent["total"] else ""
    log.info(f"Absent: {absent['total']:,}{by_split}{ids}")
    if source.unlisted:
        log.warning(f"Files without a row in the table: {listed(source.unlisted)}")
    for cause in source.unreadable:
        log.warning(cause)


def _read_everything(loader: Loader, pipeline: Pipeline) -> None:
    source, read = loader.source, Reader(loader.source, pipeline)
    indices, present, damage = np.flatnonzero(loader.selection.usable), source.present(), []
    with progress_bar("Reading records", len(indices)) as update:
        for done, index in enumerate(indices.tolist(), start=1):
            try:
                if present[index]:
                    source.check_deeply(index)
                damage += [record.damage for record in read([index]) if record.damage]
            except DamagedRecordError as error:
                damage.append(f"{source.locate(index)}: {error}")
            update(done)
    if damage:
        raise DamagedRecordError(
            f"Of {counted(len(indices), 'record')}, damaged: {len(damage):,}.\n  "
            + "\n  ".join(damage[:MOST_DAMAGE_SHOWN])
        )
    log.info(f"Read {counted(len(indices), 'record')} in full. None is damaged.")
