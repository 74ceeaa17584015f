"""A BIDS folder, and the record sets that can be joined from it."""

import os
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Literal, Self

from trainrig.data.options import CACHE_GB
from trainrig.datasets.bids.entities import NOT_ENTITIES, long_name, require_known, spelled
from trainrig.datasets.bids.joining import derive_key, entities_of, join
from trainrig.datasets.bids.records import Entry, RecordSet
from trainrig.datasets.bids.reference import BIDSReference, Query, as_query, in_words
from trainrig.datasets.bids.relations import ID_COLUMNS, Relation, find_field
from trainrig.datasets.bids.tree import IMAGE_EXTENSIONS, BIDSFile, Tree, entries_of
from trainrig.errors import ConfigError, DataError
from trainrig.formatting import counted, listed, suggestion
from trainrig.io.files import absolute
from trainrig.terminal import log


class NoMatchError(DataError):
    """A reference selects no image."""


class BIDSDataset:
    """The files of a BIDS folder, as they were named when it was opened."""

    def __init__(self, root: str | os.PathLike[str], *, cache_gb: float = CACHE_GB) -> None:
        self.root, self.cache_gb = absolute(root), cache_gb
        if not cache_gb >= 0:
            raise ConfigError(f"got {cache_gb!r}, but expected 0 or more.", "cache_gb")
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

    @classmethod
    def open(cls, root: str | os.PathLike[str], *, cache_gb: float = CACHE_GB) -> Self:
        """Index `root`. Inflated `.nii.gz` files may take up `cache_gb` of the shared cache."""
        return cls(root, cache_gb=cache_gb)

    def files(self, scope: str = "raw", **entities: Any) -> list[BIDSFile]:
        """The files of any kind that have `entities`, which are given as to a `BIDSReference`."""
        return _matching(self._in_scope(scope), as_query(entities))

    def values(self, entity: str, scope: str = "raw") -> list[Any]:
        """The sorted values of one entity, such as all subjects."""
        files, name = self._in_scope(scope), long_name(entity)
        require_known([name], {*entities_of(files), *NOT_ENTITIES}, "entity")
        return _values(files, name)

    def images(self, reference: BIDSReference) -> list[BIDSFile]:
        """The images that `reference` selects. It is an error if there is none."""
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

    def records(
        self,
        *references: BIDSReference | str,
        fields: str | Iterable[str] = (),
        key: str | Iterable[str] | None = None,
        missing: Literal["drop", "error"] = "drop",
        relations: str | Iterable[str] | None = None,
        as_text: str | Iterable[str] = (),
    ) -> RecordSet:
        """Join one image per reference and one value per field, on the entities of `key`.

        Fields are columns of `relations`, and may also be given among the references. Those in
        `as_text` are not read as numbers.
        """
        if missing not in ("drop", "error"):
            raise ConfigError(f"got {missing!r}, but expected 'drop' or 'error'.", "missing")
        images = [entry for entry in references if not isinstance(entry, str)]
        columns = [*(entry for entry in references if isinstance(entry, str)), *_as_list(fields)]
        if not images:
            raise ConfigError("records needs a reference, such as BIDSReference(suffix='T1w').")
        names = [reference.name for reference in images]
        for name in {name for name in names if [*names, *columns].count(name) > 1}:
            raise ConfigError(f"two values are named '{name}'. Give a reference another `name`.")

        selected = {reference.name: self.images(reference) for reference in images}
        if key is None:
            entities = derive_key(selected)
        else:
            entities = tuple(dict.fromkeys(map(long_name, _as_list(key))))
            require_known(entities, entities_of([f for fs in selected.values() for f in fs]), "key")
        joined = join(selected, entities)

        tables, texts = self._relations(relations), _as_list(as_text)
        found = {
            name: find_field(name, tables, names, any(_ends_in(name, text) for text in texts))
            for name in columns
        }
        entries, incomplete = [], list(joined.incomplete)
        for values, files in joined.records:
            label = spelled(dict(zip(entities, values, strict=True)))
            row = {name: field.value_for(files) for name, field in found.items()}
            if lacking := [name for name, value in row.items() if value is None]:
                incomplete.append(f"{label} has no value for {listed(lacking)}")
            else:
                entries.append(Entry(values, label, files, row))
        if incomplete:
            account = f"{counted(len(incomplete), 'incomplete record')}: {_some(incomplete)}."
            if missing == "error":
                raise DataError(f"{self.root} has {account}")
            log.warning(f"Dropped {account}")
        by_name = dict(zip(names, images, strict=True))
        return RecordSet(entities, by_name, entries, incomplete, self.cache_gb)

    def __repr__(self) -> str:
        return f"<BIDSDataset {self.root}>"

    def _relations(self, names: str | Iterable[str] | None) -> dict[str, Relation]:
        chosen = list(self.relations) if names is None else _as_list(names)
        for name in set(chosen) - self.relations.keys():
            raise ConfigError(f"there is no '{name}'. {suggestion(name, ID_COLUMNS)}", "relations")
        return {name: self.relations[name] for name in chosen}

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


def _ends_in(field: str, column: str) -> bool:
    return field == column or field.endswith((f".{column}", f":{column}"))


def _some(sentences: Sequence[str], most: int = 5) -> str:
    rest = [f"and {len(sentences) - most:,} more"] if len(sentences) > most else []
    return "; ".join([*sentences[:most], *rest])


def _as_list(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
