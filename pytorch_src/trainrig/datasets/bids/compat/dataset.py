"""A BIDS folder, and the record sets that can be joined from it."""

import os
from collections.abc import Iterable
from typing import Literal, Self

from trainrig.data.options import CACHE_GB
from trainrig.datasets.bids.compat.records import Entry, RecordSet
from trainrig.datasets.bids.entities import long_name, require_known, spelled
from trainrig.datasets.bids.index import BIDSIndex
from trainrig.datasets.bids.joining import derive_key, describe_incomplete, entities_of, join
from trainrig.datasets.bids.reference import BIDSReference
from trainrig.datasets.bids.relations import ID_COLUMNS, Relation, find_field
from trainrig.errors import ConfigError, DataError
from trainrig.formatting import listed, suggestion
from trainrig.terminal import log


class BIDSDataset(BIDSIndex):
    """A BIDS folder whose images and tables can be joined into records."""

    def __init__(self, root: str | os.PathLike[str], *, cache_gb: float = CACHE_GB) -> None:
        if not cache_gb >= 0:
            raise ConfigError(f"got {cache_gb!r}, but expected 0 or more.", "cache_gb")
        super().__init__(root)
        self.cache_gb = cache_gb

    @classmethod
    def open(cls, root: str | os.PathLike[str], *, cache_gb: float = CACHE_GB) -> Self:
        """Index `root`. Inflated `.nii.gz` files may take up `cache_gb` of the shared cache."""
        return cls(root, cache_gb=cache_gb)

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
        if twice := sorted({name for name in names if [*names, *columns].count(name) > 1}):
            quoted = listed(f"'{name}'" for name in twice)
            raise ConfigError(f"two values are named {quoted}. Give a reference another `name`.")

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
        if incomplete and missing == "error":
            raise DataError(f"{self.root} has {describe_incomplete(incomplete)}")
        if incomplete:
            log.warning(f"Dropped {describe_incomplete(incomplete)}")
        by_name = dict(zip(names, images, strict=True))
        return RecordSet(entities, by_name, entries, incomplete, self.cache_gb)

    def __repr__(self) -> str:
        return f"<BIDSDataset {self.root}>"

    def _relations(self, names: str | Iterable[str] | None) -> dict[str, Relation]:
        chosen = list(self.relations) if names is None else _as_list(names)
        if unknown := sorted(set(chosen) - self.relations.keys()):
            advice = suggestion(unknown[0], ID_COLUMNS)
            raise ConfigError(f"there is no '{unknown[0]}'. {advice}", "relations")
        return {name: self.relations[name] for name in chosen}


def _ends_in(field: str, column: str) -> bool:
    return field == column or field.endswith((f".{column}", f":{column}"))


def _as_list(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
