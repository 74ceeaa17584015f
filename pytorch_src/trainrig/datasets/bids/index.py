"""The search for images by their entities, and the join of what it finds into records."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from trainrig.datasets.bids.relations import ID_COLUMNS, Relation
from trainrig.datasets.bids.tree import (
    IMAGE_EXTENSIONS,
    NOT_ENTITIES,
    BIDSFile,
    Tree,
    Value,
    entities_of,
    entries_of,
    in_schema_order,
    long_name,
    require_known,
    schema,
    spelled,
)
from trainrig.errors import ConfigError, DataError
from trainrig.formatting import counted, listed, suggestion
from trainrig.io.files import absolute

Query = Mapping[str, frozenset[Value | None]]
"""The values that each entity may have. None stands for a file without that entity."""

Files = Mapping[str, Sequence[BIDSFile]]
"""What each reference selects, by its name."""
Key = tuple[Value | None, ...]


class ReturnType(StrEnum):
    TENSOR = "tensor"
    METATENSOR = "metatensor"
    """MONAI's tensor with an affine."""
    OBJECT = "object"
    """The nibabel image."""
    BYTES = "bytes"
    """The file as it is on disk."""


class Codes(NamedTuple):
    """An image's stored values with their scale and offset. In a batch those two are (batch,)."""

    codes: Any
    scale: Any
    offset: Any

    def dequantize(self) -> Any:
        """Return the true values, `codes * scale + offset`."""
        if isinstance(self.scale, float):
            return self.codes * np.float64(self.scale) + self.offset
        shape = (-1, *[1] * (self.codes.ndim - 1))
        return self.codes * self.scale.reshape(shape) + self.offset.reshape(shape)


class BIDSReference:
    """Selects one image for each record, by its suffix and any other entities.

    Args:
        suffix: Such as `T1w`. It is given as any entity is.
        name: Its name in a record. The default is the suffix.
        scope: `raw`, `derivatives`, or the name of one pipeline under `derivatives/`.
        return_type: `ReturnType.TENSOR`, `METATENSOR`, `OBJECT` (the nibabel image) or `BYTES`, or
            one of those words as text.
        port: `"stored"` gives the values before the file's slope and intercept.
        dequantize: `"attach"` gives `Codes(codes, scale, offset)`, whose `dequantize()` gives the
            true values.
        dtype: By default nibabel's: the stored type, or float64 if the file has a scale.
        **entities: A value, a list of values, or None for files without that entity. Long and
            short names both work. Labels are text, such as `"01"`.

    Example:
        >>> from trainrig.datasets.bids import BIDSDataset, BIDSReference
        >>> mask = BIDSReference(suffix="dseg", scope="labels", subject="01")
        >>> [file.path.name for file in BIDSDataset.open("study").images(mask)]
        ['sub-01_dseg.nii.gz']
    """

    def __init__(
        self,
        suffix: str | Iterable[str] | None = None,
        *,
        name: str | None = None,
        scope: str = "raw",
        return_type: ReturnType | str = ReturnType.TENSOR,
        port: Literal["image", "stored"] | None = None,
        dequantize: Literal["apply", "attach"] = "apply",
        dtype: DTypeLike | None = None,
        **entities: Any,
    ) -> None:
        if name is None and not isinstance(suffix, str):
            raise ConfigError("a reference without a single suffix needs a name.", "name")
        self.name, self.scope = name or str(suffix), scope
        self.query = as_query(entities if suffix is None else {"suffix": suffix, **entities})
        self.return_type = ReturnType(_one_of(str(return_type).lower(), ReturnType, "return_type"))
        self.port = _one_of(port or "image", ("image", "stored"), "port")
        self.dequantize = _one_of(dequantize, ("apply", "attach"), "dequantize")
        try:
            self.dtype = None if dtype is None else np.dtype(dtype)
        except TypeError:
            raise ConfigError(f"{dtype!r} is not a NumPy type, as 'float32' is.", "dtype") from None

        self.is_lazy = self.return_type in (ReturnType.TENSOR, ReturnType.METATENSOR)
        self.is_scaled = self.port == "image" and dequantize == "apply"
        if dequantize == "attach" and self.return_type != ReturnType.TENSOR:
            raise ConfigError("'attach' goes with return_type TENSOR only.", "dequantize")
        if not self.is_lazy and (self.port == "stored" or dtype is not None):
            raise ConfigError(f"{self.return_type.name} has no port and no dtype.", "return_type")

    def __repr__(self) -> str:
        return f"<BIDSReference {self.name}: {in_words(self.query)} in {self.scope}>"


def as_query(entities: Mapping[str, Any]) -> Query:
    query = {}
    for written, given in entities.items():
        name = long_name(written)
        values = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        query[name] = frozenset(None if v is None else _as_value(name, str(v)) for v in values)
    return query


def in_words(query: Query) -> str:
    return ", ".join(f"{name}={'|'.join(sorted(map(str, query[name])))}" for name in query)


def _as_value(name: str, text: str) -> Value:
    """Parse an entity's value: `sub-01` is the subject `01`, and `run-01` or `01` the run 1."""
    if name == "extension":
        return f".{text.removeprefix('.')}"
    text = text.removeprefix(f"{schema().short.get(name, name)}-")
    if name not in schema().indices:
        return text
    if not text.isdecimal():
        raise ConfigError(f"got {text!r}, but this entity is a whole number.", name)
    return int(text)


def _one_of(given: str, choices: Iterable[str], key: str) -> str:
    if given not in list(choices):
        raise ConfigError(
            f"NIfTI images have no {key} '{given}'. {suggestion(given, choices)}", key
        )
    return given


class NoMatchError(DataError):
    """A reference selects no image."""


class BIDSIndex:
    """The files and tables of a BIDS folder and its derivatives, listed when it is opened."""

    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.root = absolute(root)
        if not self.root.is_dir():
            raise DataError(f"{self.root} is not a folder. Give the folder that holds sub-*/.")
        self._raw = Tree(self.root)
        derivatives = self.root / "derivatives"
        entries = entries_of(derivatives) if derivatives.is_dir() else []
        self.pipelines = [entry.name for entry in entries if entry.is_dir()]
        self._derived: dict[str, Tree] = {}
        self.relations = {name: Relation(name, self._raw) for name in ID_COLUMNS}
        if not self.pipelines and not self.values("subject"):
            raise DataError(
                f"{self.root} is not a BIDS folder: it has no files such as "
                "sub-01/anat/sub-01_T1w.nii.gz."
            )

    def files(self, scope: str = "raw", **entities: Any) -> list[BIDSFile]:
        """Return the files of any kind that have `entities`, given as to a `BIDSReference`."""
        return _matching(self._in_scope(scope), as_query(entities))

    def values(self, entity: str, scope: str = "raw") -> list[Any]:
        """The sorted values of one entity, such as all subjects."""
        files, name = self._in_scope(scope), long_name(entity)
        require_known([name], {*entities_of(files), *NOT_ENTITIES}, "entity")
        return _values(files, name)

    def images(self, reference: BIDSReference) -> list[BIDSFile]:
        """Return the images that `reference` selects. It is an error if there is none."""
        files = self._in_scope(reference.scope)
        files = [file for file in files if file.entities["extension"] in IMAGE_EXTENSIONS]
        if found := _matching(files, reference.query):
            return found
        advice = ""
        for name, wanted in reference.query.items():
            if not (narrowed := _matching(files, {name: wanted})):
                advice = f" The values of {name} there are: {listed(_values(files, name))}."
                break
            files = narrowed
        if reference.scope == "raw" and self.pipelines:
            advice += f" Derivatives ({listed(self.pipelines)}) are searched only with `scope`."
        raise NoMatchError(
            f"No image in {self.root} (scope {reference.scope}) has "
            f"{in_words(reference.query)}.{advice}"
        )

    def _in_scope(self, scope: str) -> list[BIDSFile]:
        if scope == "raw":
            return self._raw.files
        names = self.pipelines if scope == "derivatives" else [scope.removeprefix("derivatives/")]
        for name in names:
            if name not in self.pipelines:
                advice = suggestion(name, ["raw", "derivatives", *self.pipelines])
                raise NoMatchError(f"{self.root} has no derivatives/{name}. {advice}")
            if name not in self._derived:
                self._derived[name] = Tree(self.root / "derivatives" / name)
        return [file for name in names for file in self._derived[name].files]


def _matching(files: Sequence[BIDSFile], query: Query) -> list[BIDSFile]:
    require_known(query, {*entities_of(files), *NOT_ENTITIES}, "BIDSReference")
    return [f for f in files if all(f.entities.get(name) in query[name] for name in query)]


def _values(files: Collection[BIDSFile], name: str) -> list[Any]:
    return sorted({file.entities[name] for file in files if name in file.entities})


@dataclass(frozen=True)
class Joined:
    """The result of a join: the records that have a file for every reference, and the others."""

    records: list[tuple[Key, dict[str, BIDSFile]]]
    """Sorted by key, None first."""
    incomplete: list[str]
    """A sentence for each record that lacks a file."""


def derive_key(selected: Files) -> tuple[str, ...]:
    """Return the entities that tell records apart: the subject, and any that vary."""
    return in_schema_order(
        {
            name
            for files in selected.values()
            for name in entities_of(files)
            if name == "subject" or len({file.entities.get(name) for file in files}) > 1
        }
    )


def join(selected: Files, key: Sequence[str]) -> Joined:
    """Match the files of several references into records that agree on the entities of `key`.

    A reference that lacks an entity is shared: one T1w scan joins every task of its session.
    """
    rows: list[tuple[dict[str, Value | None], dict[str, BIDSFile]]] = [({}, {})]
    bound: set[str] = set()
    indexed = {name: _by_key(name, files, key) for name, files in selected.items()}
    for name, entries in indexed.items():
        own = list(entries[0][0])
        common = [entity for entity in own if entity in bound]
        matching = defaultdict(list)
        for values, file in entries:
            matching[tuple(values[entity] for entity in common)].append((values, file))
        rows = [
            (known | values, files | {name: file})
            for known, files in rows
            for values, file in matching.get(tuple(known[entity] for entity in common), ())
        ]
        bound.update(own)

    records = [(tuple(known.get(entity) for entity in key), files) for known, files in rows]
    records.sort(key=lambda record: [(value is not None, value) for value in record[0]])
    used = {(name, file.path) for _, files in records for name, file in files.items()}
    left: dict[str, dict[str, BIDSFile]] = defaultdict(dict)
    for name, entries in indexed.items():
        for values, file in entries:
            if (name, file.path) not in used:
                left[spelled(values)][name] = file
    incomplete = [
        f"{label} has {listed(file.path.name for file in files.values())}, but no matching "
        + " or ".join(name for name in selected if name not in files)
        for label, files in sorted(left.items())
    ]
    return Joined(records, incomplete)


def describe_incomplete(sentences: Sequence[str], most: int = 5) -> str:
    rest = [f"and {len(sentences) - most:,} more"] if len(sentences) > most else []
    return (
        f"{counted(len(sentences), 'incomplete record')}: {'; '.join([*sentences[:most], *rest])}."
    )


def _by_key(
    name: str, files: Sequence[BIDSFile], key: Sequence[str]
) -> list[tuple[dict[str, Value | None], BIDSFile]]:
    present = entities_of(files)
    own = [entity for entity in key if entity in present]
    groups = defaultdict(list)
    for file in files:
        groups[tuple(file.entities.get(entity) for entity in own)].append(file)
    entries = [(dict(zip(own, values, strict=True)), group) for values, group in groups.items()]
    for values, group in entries:
        if len(group) > 1:
            raise DataError(
                f"'{name}' is ambiguous for {spelled(values) or 'the data set'}: it could be "
                f"{listed((file.path for file in group), 10)}. Narrow the reference, or add to "
                "the key."
            )
    return [(values, group[0]) for values, group in entries]
