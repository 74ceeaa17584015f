"""A training on data in memory. The run keeps a copy, without which it could not be repeated."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from hydra.core.override_parser.types import Override

from trainrig.config.compose import Composition, ConfigSource
from trainrig.config.factory import build
from trainrig.config.files import read_settings
from trainrig.config.overrides import as_layers, as_overrides, flatten, lay_over, peek
from trainrig.config.schema import Spec
from trainrig.datasets.memory import MemoryTable, called_the_data
from trainrig.datasets.table import TableDataLoader
from trainrig.errors import ConfigError, RunError
from trainrig.io.files import absolute, atomic_file
from trainrig.io.tables import folded
from trainrig.predictor import storage
from trainrig.runs.folder import DATA_COPY, DATA_FILE, RECORD, Folder
from trainrig.survey.folders import OF_WINDOWS
from trainrig.terminal import log, short

PLACE = {"run_dir": None, "runs_dir": "runs", "name": "python"}
"""The options that place a run, with their defaults. It is made before a preset can name it."""


def as_table(given: Mapping[str, Any]) -> tuple[MemoryTable, dict[str, Any]]:
    """Return `data` as one table, and the other options, in which arrays have become columns."""
    options = dict(given)
    data, values = options.pop("data"), None
    if isinstance(data, tuple):
        if len(data) != 2 or options.get("target") is not None:
            raise ConfigError("a tuple is (X, y), and then there is no other target.", "data")
        data, values = data
    table = MemoryTable.of(data)
    if (inputs := options.get("inputs")) is not None:
        names = [inputs] if isinstance(inputs, str | int) else inputs
        options["inputs"] = [table.names_in(name) for name in names]
    if (target := options.get("target")) is not None:
        options["target"] = table.names_in(target)
        values = None if options["target"] else target
    if values is not None:
        table, names = table.with_values(values, "target")
        options["target"] = names[0] if len(names) == 1 else names
    if isinstance(normal := options.get("normal"), Mapping):
        options["normal"] = {table.names_in(name): value for name, value in normal.items()}
    elif normal is not None:
        table, _ = table.with_values(normal, "normal", ["normal"])
        if list(table.frame.filter(["normal"]).dtypes) not in ([bool], ["boolean"]):
            raise ConfigError("give a condition, or True or False for each record.", "normal")
        options["normal"] = {"normal": True}
    return table, options


@contextmanager
def copied_into_run(
    table: MemoryTable, config: ConfigSource, overrides: Sequence[Override]
) -> Iterator[list[Override]]:
    """Make the run's folder, save `table` there, and yield the overrides that train on it.

    If the run does not begin, nothing is left behind.
    """
    if peek(overrides, "resume"):
        raise ConfigError("a resumed run reads its own copy of the data. Leave this out.", "data")
    written = read_settings(config) if isinstance(config, Path) else dict(config or {})
    is_stored = "format_version" in written
    layers = [written | {"run_dir": None} if is_stored else written, *as_layers(overrides)]
    merged = reduce(lay_over, layers, PLACE)
    place = Composition([(None, {key: merged.get(key) for key in PLACE})]).settings()
    parent = Path(str(place["runs_dir"]), str(place["name"]))
    given = str(place["run_dir"]) if place["run_dir"] else None
    wanted = absolute(given or parent)
    missing = [folder for folder in (wanted, *wanted.parents) if not folder.exists()]
    run = Folder.create(given, parent, "training").path
    try:
        (run / DATA_COPY).mkdir(mode=0o700)  # The data may have come from behind a password.
    except OSError as error:
        raise RunError(f"Cannot create {run / DATA_COPY}: {error.strerror}.") from error
    file = run / DATA_COPY / DATA_FILE
    try:
        table.write(file)
        log.info(f"The run keeps a copy of the data in {short(file.parent)}.")
        # A stored config, or a trained model, already says how its data is read.
        form = {} if is_stored or merged.get("init_from") else _form_of(table, merged)
        with called_the_data(file):
            yield [*as_overrides(form), *overrides, *as_overrides({"data": file, "run_dir": run})]
        _empty_unused_columns(Folder(run), file)
    finally:
        if not (run / RECORD).exists():
            shutil.rmtree(run / DATA_COPY)
            for folder in missing if given else [run, *missing]:
                if not any(folder.iterdir()):
                    folder.rmdir()


def _form_of(table: MemoryTable, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return what the data's form says and its file does not, where the user has not said it."""
    form, keys = dict(table.options), {key.rpartition(".")[2] for key in flatten(given)}
    if isinstance(given.get("data_loader"), str) or keys & set(OF_WINDOWS):
        form.pop("data_loader", None)  # With windows, a 2-D array is one recording.
    target = table.frame.get(str(given.get("target")))
    if target is not None and target.dtype == "category" and "task" not in given:
        form["task"] = "classification"
    return form


def _empty_unused_columns(run: Folder, file: Path) -> None:
    """Keep of a table only what a repeat reads, and not the names or notes beside it.

    The header stays whole, since the config may name a column in order to exclude it.
    """
    if not (run.path / RECORD).exists():  # Another rank's folder holds the run.
        return
    spec = Spec.parse(run.record["config"]["data_loader"])
    if spec.type != TableDataLoader.__name__:
        return
    source = build(spec, TableDataLoader, "data_loader").source
    of_task = storage.read_description(run.path)["data_loader"]["args"]["columns"]
    # The records' dates order them for the checks of drift, whether or not they are an input.
    read = [*source.table.loaded, *of_task, source.record_table.date_column() or ""]
    used = {*map(folded, read), "index"}  # The table calls an id of that name `id`.
    table = pq.read_table(file)
    if unused := [name for name in table.column_names if folded(name) not in used]:
        for name in unused:
            table = table.set_column(table.column_names.index(name), name, pa.nulls(len(table)))
        with atomic_file(file) as emptied:
            pq.write_table(table, emptied)
