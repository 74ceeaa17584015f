"""The records that a finished detector names: those that it keeps by id, and its suspects."""

from collections.abc import Iterable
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
from trainrig.tasks import Anomaly, Curves, Outputs
from trainrig.tasks.catalogue import MOST_RECORDS
from trainrig.tasks.hooks import held_out
from trainrig.tasks.inspection import LOOK, SIGNATURE, is_trusted, known
from trainrig.terminal import log, short

BATCH_VALUES = 2**17
SUSPECTS = "suspects.csv"
COLUMNS = ("split", "group", "anomaly_score", "worst_channel", "worst_view")


def keep_known_records(predictor: Predictor, loader: Loader) -> None:
    """Give a calibrated detector its `Catalogue`. Any other model is left as it is.

    Normal are the training records that are neither suspects nor flagged. Faults are those that
    the data names, or that were planted in synthetic data. They are only read, and train nothing.
    """
    task, source = predictor.task, loader.source
    # A model that is said to hold no records may be passed on unasked, so it must get none.
    if not (isinstance(task, Anomaly | Curves) and predictor.holds_records):
        return
    inspection = task.inspection
    rows, channels = inspection.field.shape[0] or 1, inspection.field.channel_count

    def decoded(split: str, is_wanted: np.ndarray) -> tuple[np.ndarray, Iterable[Outputs]]:
        """Return the indices and the outputs of a random sample of records, in random order."""
        subset, random = loader.subset(split), np.random.RandomState(0)
        if not (subset and is_wanted[subset.indices].any()):
            return np.zeros(0, int), ()
        indices = random.permutation(subset.indices[is_wanted[subset.indices]])[:MOST_RECORDS]
        plan = in_batches(indices, int(np.clip(BATCH_VALUES // (rows * channels), 1, 512)))
        return indices, (outputs for _, _, outputs in predictor.decoded(subset.batches(plan)))

    def scored(split: str, is_wanted: np.ndarray) -> tuple[np.ndarray, Outputs]:
        indices, batches = decoded(split, is_wanted)
        parts = [
            {name: outputs[name] for name in (LOOK, SIGNATURE, "is_anomaly")}
            | {"is_fault": known(outputs)[1]}
            for outputs in batches
            if SIGNATURE in outputs
        ]
        names = parts[0] if parts else ()
        return indices, {name: np.concatenate([part[name] for part in parts]) for name in names}

    def passed(is_wanted: np.ndarray) -> tuple[np.ndarray, Outputs]:
        """Go by the scores that the fit gave the training records, which are not scored again."""
        found, threshold = inspection.screening, inspection.threshold
        assert isinstance(task, Curves) and found and threshold
        below = loader.splits["train"][found.positions[found.scores <= threshold.value].numpy()]
        indices, batches = decoded("train", is_wanted & np.isin(np.arange(len(source)), below))
        with inspection.paused():
            parts = list(map(task.looks, batches))
        return indices, {LOOK: np.concatenate(parts)} if parts else {}

    is_planted = np.isin(source.ids, list(source.planted_faults))
    is_named = held_out(task, source)
    is_wanted = is_planted if is_named is None else is_planted | is_named
    is_clean = ~is_planted
    if suspects := (inspection.suspects or {}).get("train"):
        is_clean[loader.splits["train"][np.array(suspects)[:, 0]]] = False
    with inspection.collecting():
        is_quick = isinstance(task, Curves) and task.quick_fit
        normal, of_normal = passed(is_clean) if is_quick else scored("train", is_clean)
        faults, of_faults = scored("test", is_wanted)
    if (flagged := of_normal.get("is_anomaly", np.zeros(len(normal), bool))).all():
        return
    signatures = np.zeros((0, 1))
    if of_faults:  # A record whose label is empty is held out too, but is no known fault.
        is_fault = of_faults["is_fault"] | is_planted[faults]
        faults, signatures = faults[is_fault], of_faults[SIGNATURE][is_fault]
    inspection.keep(
        (source.ids[normal[~flagged]].tolist(), of_normal[LOOK][~flagged]),
        (source.ids[faults].tolist(), signatures),
    )


def write_suspects(folder: Path, predictor: Predictor, loader: Loader) -> Evaluation | None:
    """List the records that were said to be normal, and that the detector set aside.

    If there are any, return their verdicts with `split` and `group`.
    """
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
        write_csv(folder / SUSPECTS, [["id", *COLUMNS]])
        return None
    found = combine(task, results)
    outputs = found.outputs | {"split": np.array(splits), "group": np.array(groups)}
    cells: list[Any] = [found.ids, *(outputs[name] for name in COLUMNS)]
    rows = zip(*([inert(str(cell)) for cell in column] for column in cells), strict=True)
    write_csv(folder / SUSPECTS, [["id", *COLUMNS], *rows])
    log.info(
        f"Suspects: {counted(len(found.ids), 'record')} said to be normal stood out, and did not "
        f"train the detector. See {short(folder / SUSPECTS)}."
    )
    return replace(found, outputs=outputs)
