"""Which records a run used, what they held, and what became of the rest."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from trainrig.data import Loader
from trainrig.data.selection import count_by_split
from trainrig.data.splits import all_indices
from trainrig.errors import RunError
from trainrig.formatting import counted, listed
from trainrig.io.files import read_json, write_json
from trainrig.runs.folder import Folder
from trainrig.terminal import log

SPLITS_FILE, DIGESTS_FILE = "splits.json", "digests.json"
MOST_NAMED = 10_000
SYNTHETIC = "The data is synthetic. A score on it says nothing of the real data set."


@dataclass(frozen=True)
class RecordInventory:
    splits: dict[str, list[int | str]]
    digests: dict[str, str]
    """A digest of each record's values, keyed by its id."""
    passed_over: Collection[str] = ()
    """The ids that were skipped as damaged."""

    @classmethod
    def of(cls, loader: Loader) -> Self:
        splits = {name: loader.source.ids[at].tolist() for name, at in loader.splits.items()}
        digests = {
            str(id): digest
            for name, indices in loader.splits.items()
            for id, digest in zip(splits[name], loader.records.digests(indices), strict=True)
        }
        return cls(splits, digests)

    @classmethod
    def read(cls, run: Folder) -> Self:
        splits, digests = (read_json(run.path / n, RunError) for n in (SPLITS_FILE, DIGESTS_FILE))
        return cls(splits, digests, run.record["data"]["skipped_records"])

    def write(self, folder: Path) -> None:
        write_json(folder / SPLITS_FILE, self.splits)
        write_json(folder / DIGESTS_FILE, self.digests)

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(repr([self.splits, self.digests]).encode()).hexdigest()[:16]

    @property
    def split_of(self) -> dict[str, str]:
        return {str(id): name for name, ids in self.splits.items() for id in ids}

    def changes_in(self, later: "RecordInventory") -> list[str]:
        """A phrase for each way in which the data has changed, naming the records."""
        before, after = self.split_of, later.split_of
        both = [id for id in before if id in after]
        changes = {
            "changed": [id for id in both if self.digests.get(id) != later.digests[id]],
            "vanished": [id for id in before if id not in after],
            "appeared": [id for id in after if id not in before],
            "moved to another split": [id for id in both if before[id] != after[id]],
        }
        phrases = [
            f"{counted(len(ids), 'record')} {how} ({listed(ids)})"
            for how, ids in changes.items()
            if ids
        ]
        return phrases or ([] if self.splits == later.splits else ["the records' order changed"])


def account(loader: Loader) -> dict[str, Any]:
    """For `run.json`: the number of records in use, and of each kind that is not."""
    source, selection = loader.source, loader.selection
    unused = selection.usable.copy()
    unused[all_indices(loader.assigned)] = False
    return {
        "location": source.location and str(source.location),
        "synthetic": source.synthetic,
        "records": {name: len(indices) for name, indices in loader.splits.items()},
        "total": len(source),
        "in_no_split": int(unused.sum()),
        "filtered": int((~selection.wanted).sum()),
        "absent": count_by_split(source, selection.absent),
        "absent_records": source.ids[selection.absent][:MOST_NAMED].tolist(),
        "absent_files": list(source.absent_files)[:MOST_NAMED],
        "skipped": len(loader.records.damage),
        "skipped_records": {str(source.ids[i]): why for i, why in loader.records.damage.items()},
        "unreadable": list(source.unreadable),
        "files_without_a_row": list(source.unlisted),
    }


def in_words(counts: Mapping[str, int]) -> str:
    """`14 train, 2 val, 2 test`."""
    return ", ".join(f"{count:,} {name}" for name, count in counts.items() if name != "total")


def warn_of_gaps(data: Mapping[str, Any], *, absent: bool = True) -> None:
    """Say aloud what an `account` holds besides the records in use."""
    if data["synthetic"]:
        log.warning(SYNTHETIC)
    if absent and (total := data["absent"]["total"]):
        by_split = f" ({in_words(data['absent'])})" if len(data["absent"]) > 1 else ""
        log.warning(f"Left out as absent from disk: {counted(total, 'record')}{by_split}.")
    if absent and (unused := data["in_no_split"]):
        log.warning(
            f"Left out as marked for testing in the data's own split: {counted(unused, 'record')}. "
            "test_split draws other test records, and these never train."
        )
    for cause in data["unreadable"]:
        log.warning(f"Skipped: {cause}")
    if skipped := data["skipped_records"]:
        log.warning(
            f"Skipped as damaged: {counted(len(skipped), 'record')} ({listed(skipped)}). "
            f"The first: {next(iter(skipped.values()))}"
        )
    if unlisted := data["files_without_a_row"]:
        log.warning(
            f"Left out for want of a row in the table: {counted(len(unlisted), 'file')} "
            f"({listed(unlisted)})."
        )
