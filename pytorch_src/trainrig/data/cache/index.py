"""A store's index: a row for each record that was read, and checksums of their values."""

import io
import json
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from trainrig.data.cache import keys
from trainrig.data.cache.keys import CacheKey
from trainrig.data.field import TEXT, Field, Fields
from trainrig.data.recipe import DIGEST_BYTES

INDEX = "index.npz"
UNKEPT, DAMAGED = -1, -2
"""In place of a block's number: the record is valid but its values are not here, or it is not."""
HEADER_BYTES = 1024


@dataclass
class Index:
    """What a store holds, and where. Values are only appended, so others' maps stay right."""

    rows: np.ndarray
    """For each record: `id`, `version`, `digest`, `block`, and `shape_<n>` for each field."""
    blocks: np.ndarray
    """(blocks, fields, 2): the byte at which each run of records ends, and its checksum."""
    causes: dict[int, str] = field(default_factory=dict)
    """What is wrong with each damaged record, by its `version`."""
    about: str = ""
    values: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    """The folder of the values. Values that are laid out anew get a new one."""

    @classmethod
    def empty(cls, fields: Fields, about: str) -> Self:
        layout: list[tuple[object, ...]] = [("id", "u8"), ("version", "u8")]
        layout += [("digest", f"S{2 * DIGEST_BYTES}"), ("block", "i4")]
        for n, each in enumerate(fields.values()):
            layout.append((f"shape_{n}", "i8", (1 if each.dtype == TEXT else len(each.shape),)))
        return cls(np.zeros(0, layout), np.zeros((0, len(fields), 2), np.uint64), about=about)

    @classmethod
    def load(cls, entry: Path) -> Self:
        """Read an entry's index. Raises `DamagedEntryError` or `OSError`."""
        keys.check_seal(entry / INDEX)
        content = (entry / INDEX).read_bytes()[: -keys.SEAL_BYTES]
        # Its header lists every field, and has just passed the checksum.
        with np.load(io.BytesIO(content), max_header_size=len(content)) as stored:
            notes = json.loads(stored["notes"].tobytes())
            return cls(stored["rows"], stored["blocks"], dict(notes.pop("causes")), **notes)

    def save(self, entry: Path) -> None:
        notes = {"causes": list(self.causes.items()), "about": self.about, "values": self.values}
        partial = entry / f"{INDEX}.partial"
        with partial.open("wb") as file:
            text = np.frombuffer(json.dumps(notes).encode(), np.uint8)
            np.savez(file, rows=self.rows, blocks=self.blocks, notes=text)
        keys.seal(partial)
        partial.replace(entry / INDEX)

    @property
    def nbytes(self) -> int:
        """About the size of its file."""
        text = len(self.about) + sum(len(cause) + 28 for cause in self.causes.values())
        return self.rows.nbytes + self.blocks.nbytes + text + HEADER_BYTES

    @property
    def ends(self) -> np.ndarray:
        """(fields,) the bytes in each field's file."""
        return self.blocks[-1:, :, 0].sum(axis=0).astype(np.int64)

    def find(self, key: CacheKey) -> np.ndarray:
        """Return the newest row of each of the key's records, or -1."""
        versions = self.rows["version"]
        if np.array_equal(versions, key.versions):
            return np.arange(len(versions))
        if not len(versions):
            return np.full(len(key.versions), -1)
        order = np.argsort(versions, kind="stable")
        rows = order[versions[order].searchsorted(key.versions, "right") - 1]
        return np.where(versions[rows] == key.versions, rows, -1)

    def outdated(self, key: CacheKey, found: np.ndarray) -> np.ndarray:
        """Return whether each row is an earlier state of one of the key's records."""
        unused = np.ones(len(self.rows), bool)
        unused[found[found >= 0]] = False
        if unused.any():
            unused[unused] = np.isin(self.rows["id"][unused], key.ids)
        return unused

    def counts(self, n: int) -> np.ndarray:
        """Return the number of values in the nth field of each row."""
        return self.rows[f"shape_{n}"].prod(axis=1)

    def sizes(self, fields: Fields) -> np.ndarray:
        """Return the bytes of each row's values, whether they are kept or not."""
        sizes = np.zeros(len(self.rows), np.int64)
        for n, each in enumerate(fields.values()):
            sizes += self.counts(n) * stored_dtype(each).itemsize
        return sizes * (self.rows["block"] != DAMAGED)


def stored_dtype(field: Field) -> np.dtype:
    """Return the type of a field's values in its file. Text is kept as UTF-8 bytes."""
    return np.dtype(np.uint8 if field.dtype == TEXT else field.dtype)
