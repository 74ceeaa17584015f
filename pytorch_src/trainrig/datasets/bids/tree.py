"""The files of one BIDS data set, raw or derived, and the metadata that each inherits."""

import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainrig.datasets.bids.entities import NOT_ENTITIES, Value, parse_name
from trainrig.errors import DataError
from trainrig.formatting import counted, listed
from trainrig.io.files import read_json
from trainrig.terminal import log

IMAGE_EXTENSIONS = (".nii", ".nii.gz")


@dataclass(frozen=True)
class BIDSFile:
    """One file. `entities` has long names, and also `suffix`, `extension` and `datatype`."""

    path: Path
    entities: Mapping[str, Value] = field(compare=False)
    tree: "Tree" = field(compare=False, repr=False)

    @property
    def metadata(self) -> dict[str, Any]:
        """The JSON sidecars that apply, merged from the root down."""
        merged: dict[str, Any] = {}
        for sidecar in self.tree.inherited(self, self.entities["suffix"], ".json"):
            merged |= read_json(fetched(sidecar), DataError)
        return merged

    def nearest(self, extension: str, suffix: str | None = None) -> Path | None:
        """The nearest file that applies: `nearest(".bval")`, or `nearest(".tsv", "events")`."""
        found = self.tree.inherited(self, suffix or self.entities["suffix"], extension)
        return found[-1] if found else None


class Tree:
    """An index by file name alone: nothing is opened, so a link without content is listed too."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.files: list[BIDSFile] = []
        self.misnamed: list[Path] = []
        """Images whose names are not BIDS, or contradict their folders."""
        self._alike: dict[tuple[Path, Value, Value], list[BIDSFile]] = defaultdict(list)
        self._walk(root, {})
        if self.misnamed:
            names = (path.relative_to(root) for path in self.misnamed)
            log.warning(
                f"Left out of {root}, since the name is not BIDS or contradicts its folders: "
                f"{counted(len(self.misnamed), 'image')} ({listed(names, 5)})."
            )

    def inherited(self, file: BIDSFile, suffix: Value, extension: str) -> list[Path]:
        """The files of one kind that apply to `file`, from the root down."""
        found = []
        for folder in reversed(file.path.relative_to(self.root).parents):
            applying = [
                other.path
                for other in self._alike.get((self.root / folder, suffix, extension), ())
                if all(
                    name in NOT_ENTITIES or file.entities.get(name) == value
                    for name, value in other.entities.items()
                )
            ]
            if len(applying) > 1:
                raise DataError(
                    f"In {self.root / folder}, {listed(path.name for path in applying)} all apply "
                    f"to {file.path.name}. BIDS allows one in each folder."
                )
            found += applying
        return found

    def _walk(self, folder: Path, place: dict[str, str]) -> None:
        """Index `folder`. `place` holds the subject, session and datatype of its path."""
        for entry in entries_of(folder):
            if not entry.is_dir():
                self._add(folder / entry.name, place)
            elif (deeper := _deeper(place, entry.name)) is not None:
                self._walk(folder / entry.name, deeper)

    def _add(self, path: Path, place: dict[str, str]) -> None:
        parsed = parse_name(path.name)
        if path.name.lower().endswith(IMAGE_EXTENSIONS) and (
            parsed is None
            or parsed["extension"] not in IMAGE_EXTENSIONS
            or any(parsed.get(name) != place[name] for name in place.keys() - {"datatype"})
        ):
            self.misnamed.append(path)
        elif parsed is not None:
            datatype = {name: value for name, value in place.items() if name == "datatype"}
            self.files.append(file := BIDSFile(path, parsed | datatype, self))
            self._alike[path.parent, parsed["suffix"], parsed["extension"]].append(file)


def entries_of(folder: Path) -> list[os.DirEntry[str]]:
    """The folder's entries by name, without those that start with a dot."""
    try:
        with os.scandir(folder) as entries:
            return sorted((e for e in entries if e.name[0] != "."), key=lambda entry: entry.name)
    except OSError as error:
        raise DataError(f"Cannot list {folder}: {error.strerror}.") from error


def fetched(path: Path, error: type[DataError] = DataError) -> Path:
    if path.is_symlink() and not path.exists():
        raise error(
            f"{path} is a link whose content is not fetched. Fetch it with `datalad get` or "
            "`git annex get`."
        )
    return path


def _deeper(place: dict[str, str], name: str) -> dict[str, str] | None:
    """What a subfolder adds to `place`. None if it is not walked, as `sourcedata` is not."""
    prefix, _, label = name.partition("-")
    if not place:
        entity = {"sub": "subject", "tpl": "template"}.get(prefix)
        return {entity: label} if entity and label else None
    if "datatype" in place:
        return None
    entity = {"ses": "session", "cohort": "cohort"}.get(prefix)
    return place | ({entity: label} if entity and entity not in place else {"datatype": name})
