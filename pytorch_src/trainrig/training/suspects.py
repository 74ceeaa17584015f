"""`suspects.csv`: the records that were said to be normal, and that a detector set aside."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from trainrig.data import Loader
from trainrig.data.plan import in_batches
from trainrig.formatting import counted, inert, listed
from trainrig.io.files import write_csv
from trainrig.predictor import Predictor
from trainrig.predictor.evaluation import Evaluation, apply, combine
from trainrig.tasks import Anomaly, Curves
from trainrig.tasks.inspection import is_trusted
from trainrig.terminal import log, short

FILE = "suspects.csv"
COLUMNS = ("split", "group", "anomaly_score", "worst_channel", "worst_view")


def write_suspects(folder: Path, predictor: Predictor, loader: Loader) -> Evaluation | None:
    """Write the file. If there are suspects, return their verdicts with `split` and `group`."""
    task = predictor.task
    if not isinstance(task, Anomaly | Curves) or task.inspection.suspects is None:
        return None
    if unknown := np.array(task.trusted)[~is_trusted(task.trusted, loader.ids)].tolist():
        log.warning(f"task.args.trusted names no training record with {listed(unknown)}.")
    results, splits, groups = [], [], []
    for split, pairs in task.inspection.suspects.items():
        if pairs and (subset := loader.subset(split)):
            positions, own = np.array(sorted(pairs)).T
            batches = subset.batches(in_batches(subset.indices[positions], 16))
            results += apply(predictor, batches, full=True)
            splits += [split] * len(pairs)
            groups += own.tolist()
    if not results:
        write_csv(folder / FILE, [["id", *COLUMNS]])
        return None
    found = combine(task, results)
    outputs = found.outputs | {"split": np.array(splits), "group": np.array(groups)}
    cells: list[Any] = [found.ids, *(outputs[name] for name in COLUMNS)]
    rows = zip(*([inert(str(cell)) for cell in column] for column in cells), strict=True)
    write_csv(folder / FILE, [["id", *COLUMNS], *rows])
    log.info(
        f"Suspects: {counted(len(found.ids), 'record')} said to be normal stood out, and did not "
        f"train the detector. See {short(folder / FILE)}."
    )
    return replace(found, outputs=outputs)
