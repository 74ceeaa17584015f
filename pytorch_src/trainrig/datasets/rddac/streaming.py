"""Reading and exporting a view without torch."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from trainrig.data import Record
from trainrig.data.record_table import Where
from trainrig.datasets.rddac.compat.experiments import (
    DEFAULT_DATA_DIR,
    Experiments,
    MissingDataWarning,
    PathLike,
    select_experiments,
)
from trainrig.datasets.rddac.compat.exports import load_export, write_arrays, write_records
from trainrig.errors import ConfigError, DataError
from trainrig.formatting import quoted, suggestion
from trainrig.terminal import progress_bar

__all__ = [
    "MissingDataWarning",
    "export_to_numpy",
    "export_to_numpy_per_sim",
    "iter_view",
    "load_export",
]

ID_KEY = "_sim_id"
FieldTransforms = Mapping[str, Callable[[Any], Any]]
RecordTransform = Callable[[Record], Mapping[str, Any]]


def iter_view(
    view: str,
    *,
    source: PathLike | None = None,
    data_dir: PathLike | None = DEFAULT_DATA_DIR,
    dataset: Any = None,
    sim_ids: Iterable[int] | None = None,
    where: Where | None = None,
) -> Iterator[Record]:
    """Yield each experiment on disk, in the table's order, with its id under `_sim_id`."""
    yield from _records(select_experiments(view, source, data_dir, dataset, sim_ids, where))


def export_to_numpy(
    view: str,
    out_dir: PathLike,
    *,
    source: PathLike | None = None,
    data_dir: PathLike | None = DEFAULT_DATA_DIR,
    dataset: Any = None,
    sim_ids: Iterable[int] | None = None,
    where: Where | None = None,
    transforms: FieldTransforms | None = None,
    record_transform: RecordTransform | None = None,
    show_progress: bool = False,
) -> dict[str, Path]:
    """Write `<key>.npy`, of shape (records, ...), and `sim_ids.npy`. Returns their paths by name.

    `transforms[key]` changes one value; then `record_transform` may change the whole record.
    """
    experiments = select_experiments(view, source, data_dir, dataset, sim_ids, where)
    records = _for_export(experiments, transforms or {}, record_transform, show_progress)
    return write_arrays(Path(out_dir), records, len(experiments.readable))


def export_to_numpy_per_sim(
    view: str,
    out_dir: PathLike,
    *,
    source: PathLike | None = None,
    data_dir: PathLike | None = DEFAULT_DATA_DIR,
    dataset: Any = None,
    sim_ids: Iterable[int] | None = None,
    where: Where | None = None,
    transforms: FieldTransforms | None = None,
    record_transform: RecordTransform | None = None,
    compressed: bool = False,
    show_progress: bool = False,
) -> Path:
    """Write `<id>.npz` for each experiment, so shapes may differ. Returns the folder."""
    experiments = select_experiments(view, source, data_dir, dataset, sim_ids, where)
    records = _for_export(experiments, transforms or {}, record_transform, show_progress)
    write_records(Path(out_dir), records, compressed)
    return Path(out_dir)


def _records(experiments: Experiments) -> Iterator[Record]:
    source = experiments.source
    for index in experiments.readable.tolist():
        yield source.read_as_stored(index) | {ID_KEY: source.ids[index].item()}


def _for_export(
    experiments: Experiments, each: FieldTransforms, whole: RecordTransform | None, shown: bool
) -> Iterator[tuple[int, Record]]:
    """Checks at once, so that nothing is written for a wrong call; reads when iterated."""
    view = experiments.source.view
    if unknown := sorted(each.keys() - {*view, ID_KEY}):
        advice = suggestion(unknown[0], view)
        raise ConfigError(f"the view has no {quoted(unknown)}. {advice}", "transforms")
    if not len(experiments.readable):
        raise DataError(f"Nothing to export: no selected file is in {experiments.source.location}.")

    def transformed() -> Iterator[tuple[int, Record]]:
        with progress_bar("Exporting", len(experiments.readable), shown=shown) as update:
            for done, raw in enumerate(_records(experiments), start=1):
                record = raw | {key: change(raw[key]) for key, change in each.items()}
                values = (whole(record) if whole else record).items()
                yield raw[ID_KEY], {key: value for key, value in values if key != ID_KEY}
                update(done)

    return transformed()
