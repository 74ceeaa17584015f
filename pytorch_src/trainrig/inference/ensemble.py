"""The runs of a sweep, applied as one model that averages their predictions."""

import copy
import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from trainrig.data import Batch, Loader
from trainrig.data.loader import for_inference
from trainrig.data.splits import Split
from trainrig.errors import RunError
from trainrig.formatting import counted, listed
from trainrig.io.files import absolute
from trainrig.predictor import Predictor, saving
from trainrig.predictor.evaluation import BatchResult, decoded
from trainrig.runs.folder import RECORD, Folder
from trainrig.runs.inventory import RecordInventory
from trainrig.tasks import Outputs
from trainrig.tasks.head import heads_of
from trainrig.terminal import log


def runs_in(path: str | Path) -> list[Folder]:
    """Return the finished runs of the sweep at `path`, or nothing if it is not a sweep."""
    sweep = absolute(path)
    jobs = [file.parent for file in sweep.glob(f"*/{RECORD}") if file.parent.name.isdecimal()]
    if (sweep / RECORD).exists() or not jobs:
        return []
    runs = [Folder.open(job, "training") for job in sorted(jobs, key=lambda job: int(job.name))]
    unfinished = [run for run in runs if run.record["status"] != "finished"]
    if len(unfinished) == len(runs):
        raise RunError(f"No run of the sweep {sweep} has finished.")
    if left_out := {run.path.name for run in unfinished} | {p.stem for p in sweep.glob("*.failed")}:
        log.warning(f"Not finished, and so not in the ensemble: job {listed(sorted(left_out))}.")
    return [run for run in runs if run not in unfinished]


def identify(path: str | Path, runs: Sequence[Folder]) -> dict[str, Any]:
    """Return where the ensemble is, its members, and a digest of them all."""
    digests = "".join(saving.identify(run.path)["digest"] for run in runs)
    return {
        "location": str(absolute(path)),
        "digest": hashlib.sha256(digests.encode()).hexdigest()[:16],
        "members": [run.path.name for run in runs],
    }


def checked(members: Sequence[Predictor]) -> list[Predictor]:
    """Return the members, led by one that knows all classes. They must solve one problem."""

    def classes(member: Predictor) -> set[tuple[str, object]]:
        categories, targets = member.scaling.categories, member.recipe.targets
        return {(name, label) for name in targets for label in categories(name) or ()}

    def problem(member: Predictor) -> tuple[object, ...]:
        recipe = member.recipe
        targets = [recipe.fields[name] for name in recipe.targets]
        return member.loader_class, recipe.inputs, targets, [*map(type, heads_of(member.task))]

    lead = max(members, key=lambda member: len(classes(member)))
    if not heads_of(lead.task):
        raise RunError(
            f"Models with the task {type(lead.task).__name__} cannot be averaged. Give one run."
        )
    if any(problem(m) != problem(lead) or not classes(m) <= classes(lead) for m in members):
        raise RunError(
            "The runs of this sweep differ in their loader, inputs, targets, classes or task, so "
            "they cannot be averaged. Give one run."
        )
    log.info(f"Ensemble: the mean of {counted(len(members), 'model')}")
    return [lead, *(member for member in members if member is not lead)]


def joint_inventory(runs: Sequence[Folder]) -> RecordInventory:
    """Put a record in `train` if any run trained on it, else in `val` if any validated on it."""
    each = [RecordInventory.read(run) for run in runs]
    parts = [(split, one, one.in_split(split)) for split in each[0].sizes for one in each]
    ids = np.concatenate([one.ids[mask] for _, one, mask in parts])
    digests = np.concatenate([one.digests[mask] for _, one, mask in parts])
    splits = np.concatenate([np.full(mask.sum(), split) for split, _, mask in parts])
    first = np.sort(np.unique(ids, return_index=True)[1])
    sizes = {split: int((splits[first] == split).sum()) for split in each[0].sizes}
    return replace(each[0], ids=ids[first], sizes=sizes, digests=digests[first])


def loader_for(member: Predictor, lead: Predictor, served: Loader) -> Loader:
    """Return the records that are `served` to the lead, prepared by the member's own recipe."""
    recipe = member.recipe
    if recipe == lead.recipe:
        return copy.copy(served)  # Workers serve one pass at a time.
    targets = [name for name in recipe.targets if name in served.fields]
    split = Split(served.selection, {"all": served.indices})
    loader = for_inference(served, split, recipe, targets, member.task.columns)
    if len(loader.indices) != len(served.indices):
        damage = next(iter(loader.records.damage.values()))
        raise RunError(f"One of the models cannot take a record that the others can. {damage}")
    return loader


def apply(
    members: Sequence[Predictor],
    batches: Sequence[Iterable[Batch]],
    on_batch: Callable[[Batch, Outputs], None],
) -> list[BatchResult]:
    """As `evaluation.apply`, with each member's own `batches`. An average has no loss."""
    lead, results = members[0], []
    task, heads = lead.task, list(zip(*(heads_of(m.task) for m in members), strict=True))
    for found in zip(*map(decoded, members, batches), strict=True):
        batch, each = found[0][0], [outputs for _, _, outputs in found]
        outputs = {k: v for same in heads for k, v in same[0].averaged(same, each).items()}
        result = BatchResult(batch.ids, outputs=outputs)
        if all(name in batch for name in lead.recipe.targets):
            result.tally = task.tally(outputs, batch)
            result.baselines = {n: task.tally(p, batch) for n, p in task.baselines(batch).items()}
        on_batch(batch, outputs)
        results.append(result)
    return results
