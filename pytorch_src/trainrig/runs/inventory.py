"""Which records a run used, what they held, and what became of the rest."""

import hashlib
import itertools
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from trainrig.data import Loader, Source
from trainrig.data.records import ROW_HASH, ROW_HASHES
from trainrig.data.selection import count_by_split
from trainrig.data.splits import all_indices
from trainrig.errors import RunError
from trainrig.formatting import counted, listed
from trainrig.io.files import read_json, write_json, write_text
from trainrig.migrations import DIGESTS_VERSION, upgrade_digests
from trainrig.runs.folder import Folder
from trainrig.terminal import log

SPLITS_FILE, DIGESTS_FILE = "splits.json", "digests.json"
MOST_NAMED = 10_000
SYNTHETIC = "The data is synthetic. A score on it says nothing of the real data set."


@dataclass(frozen=True)
class RecordInventory:
    """The records of a run or of an inference, split after split."""

    ids: np.ndarray
    sizes: dict[str, int]
    """The number of records in each split."""
    digests: np.ndarray
    """(records, 2) as uint64: of the values in files (0 if there are none), and of the columns."""
    row_hash: str = ROW_HASH
    """The name of the function that made the digests of the columns."""
    passed_over: Collection[str] = ()
    """The ids that were skipped as damaged."""

    @classmethod
    def of(cls, loader: Loader, row_hash: str = ROW_HASH) -> Self:
        indices = all_indices(loader.splits)
        sizes = {name: len(at) for name, at in loader.splits.items()}
        digests = loader.records.digests(indices, row_hash)
        return cls(loader.source.ids[indices], sizes, digests, row_hash)

    @classmethod
    def of_splits(cls, source: Source, splits: Mapping[str, np.ndarray]) -> Self:
        """Without digests, for records that have not been read."""
        ids, sizes = source.ids[all_indices(splits)], {n: len(at) for n, at in splits.items()}
        return cls(ids, sizes, np.zeros((len(ids), 2), np.uint64))

    @classmethod
    def read(cls, run: Folder) -> Self:
        splits, stored = (read_json(run.path / n, RunError) for n in (SPLITS_FILE, DIGESTS_FILE))
        try:
            ids = list(itertools.chain(*splits.values()))
            upgrade_digests(stored, ids, run.path / DIGESTS_FILE)
            digests, row_hash = _read_digests(stored, len(ids)), stored["row_hash"]
            if row_hash not in ROW_HASHES:
                raise ValueError(row_hash)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise RunError(
                f"{run.path / DIGESTS_FILE} is damaged, or does not fit {SPLITS_FILE}."
            ) from error
        sizes = {name: len(part) for name, part in splits.items()}
        return cls(np.array(ids), sizes, digests, row_hash, run.record["data"]["skipped_records"])

    def write(self, folder: Path) -> None:
        # With `indent`, json would take a Python call for each id.
        lists = (
            f'"{name}": '
            + json.dumps(
                self.ids[self.in_split(name)].tolist(), ensure_ascii=False, separators=(",\n", "")
            )
            for name in self.sizes
        )
        write_text(folder / SPLITS_FILE, "{\n" + ",\n".join(lists) + "\n}\n")
        fields, columns = (part.astype(">u8").tobytes().hex() for part in self.digests.T)
        stored = {
            "format_version": DIGESTS_VERSION,
            "row_hash": self.row_hash,
            "fields": fields if self.digests[:, 0].any() else None,
            "columns": columns,
        }
        write_json(folder / DIGESTS_FILE, stored)

    @cached_property
    def fingerprint(self) -> str:
        ids = self.ids.astype("<i8") if self.ids.dtype.kind in "iu" else self.ids.tolist()
        digest = hashlib.sha256(repr(self.sizes).encode())
        digest.update(ids.tobytes() if isinstance(ids, np.ndarray) else repr(ids).encode())
        digest.update(self.digests.astype("<u8").tobytes())
        return digest.hexdigest()[:16]

    def in_split(self, split: str) -> np.ndarray:
        """Return a mask of the records in `split`. Every record is in `all`."""
        return np.repeat([split in (name, "all") for name in self.sizes], list(self.sizes.values()))

    def changed_in(self, later: "RecordInventory") -> np.ndarray:
        """Return the ids of the records that both have, with other values."""
        places = find_ids(self.ids, later.ids)
        both = places >= 0
        return self.ids[both][(self.digests[both] != later.digests[places[both]]).any(axis=1)]

    def changes_in(self, later: "RecordInventory") -> list[str]:
        """Return a phrase for each way in which the data has changed, naming the records."""
        places = find_ids(self.ids, later.ids)
        both = places >= 0
        before, after = (np.repeat(list(i.sizes), list(i.sizes.values())) for i in (self, later))
        changes = {
            "changed": self.changed_in(later),
            "vanished": self.ids[~both],
            "appeared": np.delete(later.ids, places[both]),
            "moved to another split": self.ids[both][before[both] != after[places[both]]],
        }
        phrases = [
            f"{counted(len(ids), 'record')} {how} ({listed(ids)})"
            for how, ids in changes.items()
            if len(ids)
        ]
        return phrases or (["the records' order changed"] if (np.diff(places) < 0).any() else [])


def find_ids(ids: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Return the place of each of `ids` in `among`, or -1. The id 7 is the id "7"."""
    if not len(among):
        return np.full(len(ids), -1)
    if not ids.dtype.kind == among.dtype.kind == "i":
        ids, among = ids.astype(str, copy=False), among.astype(str, copy=False)
    order = np.argsort(among, kind="stable")
    places = order[among[order].searchsorted(ids).clip(max=len(among) - 1)]
    return np.where(among[places] == ids, places, -1)


def _read_digests(stored: dict[str, Any], count: int) -> np.ndarray:
    """Return (count, 2) as uint64. The file has 16 hexadecimal digits for each."""
    digests = np.zeros((count, 2), np.uint64)
    for place, name in enumerate(("fields", "columns")):
        if stored[name] is not None:
            digests[:, place] = np.frombuffer(bytes.fromhex(stored[name]), ">u8").reshape(count)
    return digests


def account(loader: Loader) -> dict[str, Any]:
    """Count the records in use and each kind that is not, for `run.json`."""
    source, selection = loader.source, loader.selection
    unused = selection.usable.copy()
    unused[all_indices(loader.assigned)] = False
    between = int(unused.sum()) if source.windowing else 0
    unused &= not source.windowing  # That some windows part the splits is no cause for a warning.
    marks = source.own_split() if unused.any() else None
    amendment = source.record_table.amendment
    return {
        "location": source.location and str(source.location),
        "synthetic": source.synthetic,
        "records": {name: len(indices) for name, indices in loader.splits.items()},
        "total": len(source),
        "in_no_split": int(unused.sum()),
        "kept_from_training": int((unused & (marks != "test")).sum()),
        "filtered": int((~selection.wanted).sum()),
        "absent": count_by_split(source, selection.absent),
        "absent_records": source.ids[selection.absent][:MOST_NAMED].tolist(),
        "absent_files": list(source.absent_files)[:MOST_NAMED],
        "skipped": len(loader.records.damage),
        "skipped_records": {str(source.ids[i]): why for i, why in loader.records.damage.items()},
        "unreadable": list(source.unreadable),
        "files_without_a_row": list(source.unlisted),
        **({} if source.unlisted_noun == "file" else {"unlisted_noun": source.unlisted_noun}),
        **({"windows_in_no_split": between} if source.windowing else {}),
        **({"feedback": dict(amendment.account)} if amendment else {}),
    }


def changed_feedback(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Return a phrase if the feedback in two accounts differs."""
    old, new = (data.get("feedback", {}) for data in (before, now))
    is_same = old.get("digest") == new.get("digest")
    return [] if is_same else [f"the feedback in {(new or old)['location']} has changed"]


def in_words(counts: Mapping[str, int]) -> str:
    """Spell out counts, as in `14 train, 2 val, 2 test`."""
    return ", ".join(f"{count:,} {name}" for name, count in counts.items() if name != "total")


def warn_of_gaps(data: Mapping[str, Any], *, absent: bool = True) -> None:
    """Say aloud what an `account` holds besides the records in use."""
    if data["synthetic"]:
        log.warning(SYNTHETIC)
    if absent and (total := data["absent"]["total"]):
        by_split = f" ({in_words(data['absent'])})" if len(data["absent"]) > 1 else ""
        log.warning(f"Left out as absent from disk: {counted(total, 'record')}{by_split}.")
    if absent and (kept := data["kept_from_training"]):
        log.warning(
            f"Left out of training: {counted(kept, 'record')} whose split_by group is in the "
            "data's own test split, or whose copy is in a group that validates or tests."
        )
    if absent and (unused := data["in_no_split"] - data["kept_from_training"]):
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
        count = counted(len(unlisted), data.get("unlisted_noun", "file"))
        log.warning(f"Left out for want of a row in the table: {count} ({listed(unlisted)}).")
