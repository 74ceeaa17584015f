"""A file that is the body of a request, read as `infer.py` would read it."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from trainrig.config.schema import InferConfig
from trainrig.data.field import is_missing, windowing_of
from trainrig.datasets.series import SeriesDataLoader
from trainrig.datasets.table import TableDataLoader
from trainrig.errors import TrainrigError
from trainrig.formatting import counted, listed
from trainrig.inference.records import open_loader, raw_record
from trainrig.predictor import Predictor
from trainrig.serving.messages import ID, Refusal

SUFFIXES = (".csv", ".json", ".tsv", ".txt")
"""Binary formats are left out, since native libraries would parse what any client sends."""
LONGEST_NAME = 200


def takes_files(predictor: Predictor) -> bool:
    """Return whether the model reads tables or whole curves, for which one file is enough."""
    is_plain = predictor.loader_class in (SeriesDataLoader, TableDataLoader)
    return is_plain and not windowing_of(predictor.recipe.raw.values())


def records_in_file(
    predictor: Predictor, name: str, body: bytes, most_records: int
) -> list[dict[str, Any]]:
    """Return the records of the file `name`, whose content is `body`. Raises `Refusal`."""
    if not takes_files(predictor):
        raise Refusal(422, 'This model takes no file. Send {"records": [...]}.')
    is_plain = name.isprintable() and len(name.encode()) <= LONGEST_NAME and not {*name} & {*"/\\:"}
    if not is_plain or Path(name).suffix.lower() not in SUFFIXES:
        raise Refusal(422, f"`file` must be a name with no folder, ending in {listed(SUFFIXES)}.")
    try:
        with tempfile.TemporaryDirectory(prefix="trainrig-") as folder:
            path = Path(folder).resolve() / name
            path.write_bytes(body)
            try:
                return _records(predictor, path, most_records)
            except TrainrigError as error:
                raise Refusal(422, str(error).replace(str(path), name)) from None
    except OSError as error:
        raise Refusal(503, f"The server cannot store the file: {error.strerror}.") from None


def _records(predictor: Predictor, path: Path, most_records: int) -> list[dict[str, Any]]:
    source = open_loader(InferConfig(run="", data=str(path)), predictor).source
    if len(source) > most_records:
        found = counted(len(source), "record")
        raise Refusal(413, f"The file has {found}, and the limit is {most_records:,}.")
    # As in `infer.py`, a record is judged although its target is not known.
    targets = [name for name in predictor.recipe.targets if name in source.columns]
    unknown = {name for name in targets if is_missing(source.columns[name]).any()}
    records = []
    for index, id in enumerate(source.ids.tolist()):
        record = raw_record(predictor, source, index)
        values = {name: np.asarray(record[name]) for name in record if name not in unknown}
        records.append({n: v if v.ndim else v.item() for n, v in values.items()} | {ID: id})
    return records
