"""The files of a BIDS folder and of its derivatives, searched by entity."""

import os
from collections.abc import Collection, Sequence
from typing import Any

from trainrig.datasets.bids.entities import NOT_ENTITIES, long_name, require_known
from trainrig.datasets.bids.joining import entities_of
from trainrig.datasets.bids.reference import BIDSReference, Query, as_query, in_words
from trainrig.datasets.bids.relations import ID_COLUMNS, Relation
from trainrig.datasets.bids.tree import IMAGE_EXTENSIONS, BIDSFile, Tree, entries_of
from trainrig.errors import DataError
from trainrig.formatting import listed, suggestion
from trainrig.io.files import absolute


class NoMatchError(DataError):
    """A reference selects no image."""


class BIDSIndex:
    """The files of a BIDS folder, as they were named when it was opened."""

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
