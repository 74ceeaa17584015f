"""The BIDS loader."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pydantic
from pydantic import PositiveFloat

from trainrig.config.schema import Spec
from trainrig.data import Loader
from trainrig.data.location import DATA_DIR_KEY, given_or_demo
from trainrig.data.options import ARGS, LoaderOptions
from trainrig.data.recipe import Recipe
from trainrig.data.selection import Selection
from trainrig.data.splits import all_indices
from trainrig.data.volumes import UNLABELLED, Window
from trainrig.datasets.bids import demo
from trainrig.datasets.bids.columns import table_fields
from trainrig.datasets.bids.index import BIDSIndex
from trainrig.datasets.bids.orientation import require_orientation
from trainrig.datasets.bids.reference import BIDSReference
from trainrig.datasets.bids.source import BIDSSource
from trainrig.datasets.bids.transforms import Share
from trainrig.errors import ConfigError
from trainrig.formatting import counted, listed, suggestion
from trainrig.terminal import log

VOXEL_SIZE_TOLERANCE = 0.1

VoxelSize = Annotated[list[PositiveFloat], pydantic.Field(min_length=3, max_length=3)]


class BIDSDataLoader(Loader):
    """Windows of a BIDS folder's scans for training, and whole volumes for all else.

    `inputs` and `target` name columns of its tables, or images. An image's name is its suffix,
    looked for in the raw data (inputs) or the derivatives (target), unless `references` gives it
    other `BIDSReference` arguments. Without `data_dir` it reads `./data` if that exists, and
    else synthetic demo data. See docs/bids.md.
    """

    source: BIDSSource
    tied_to_data = ("labelled_only",)

    def __init__(
        self,
        data_dir: str | Path | None = None,
        *,
        references: dict[str, dict[str, Any]] | None = None,
        window: Window | None = None,
        foreground: Share = 0.5,
        labelled_only: bool | None = True,
        orientation: str | None = None,
        voxel_size: VoxelSize | None = None,
        split_by: str | None = "subject",
        **options: Any,
    ) -> None:
        given = LoaderOptions.parse(options, ARGS)
        if orientation is not None:
            require_orientation(orientation, f"{ARGS}.orientation")
        root = given_or_demo(data_dir, demo.CACHED_NAME, demo.write_demo)
        if not root.exists():
            raise ConfigError(f"there is no folder {root}.", DATA_DIR_KEY)
        dataset = BIDSIndex(root)
        images, masks = _references(dataset, given, references or {})
        source = BIDSSource(dataset, images, masks, orientation, bool(labelled_only))
        if window is not None:
            args = {
                "size": window,
                "mask": next(iter(source.masks), None),
                "foreground": foreground,
            }
            cut = Spec(module="datasets.bids", type="RandomWindow", args=args)
            options["augment"] = [cut, *given.augment]
        super().__init__(source, split_by=split_by, **options)
        self.voxel_size = voxel_size

    def args_for_other_data(self) -> dict[str, Any]:
        return {"orientation": self.source.orientation, "voxel_size": self._usual_voxel_size()}

    def warn_of_traps(self) -> None:
        self._warn_of_voxel_sizes(all_indices(self.splits))
        if not self.records.is_packed:
            log.warning(
                "The scans are not in the cache, so every window costs a read of its whole "
                f"volume. They need about {self._cached_gb():.2g} GB: see {ARGS}.cache_gb."
            )
        for name in set(self.source.masks) & self.fields.keys():
            seen = {split: self._labels(name, indices) for split, indices in self.splits.items()}
            for split, labels in seen.items():
                if unknown := sorted(labels - seen["train"] - {UNLABELLED}):
                    log.warning(
                        f"The {split} split has labels of '{name}' that no training scan has: "
                        f"{listed(unknown)}. Their voxels count as misclassified."
                    )

    def follow(
        self, recipe: Recipe, targets: Sequence[str], selection: Selection, indices: np.ndarray
    ) -> None:
        super().follow(recipe, targets, selection, indices)
        if len(self.indices):
            self._warn_of_voxel_sizes(self.indices)

    def _usual_voxel_size(self) -> list[float]:
        if self.voxel_size:
            return self.voxel_size
        return np.median(self.source.voxel_sizes(self.indices), axis=0).round(4).tolist()

    def _warn_of_voxel_sizes(self, indices: np.ndarray) -> None:
        sizes, usual = self.source.voxel_sizes(indices), np.array(self._usual_voxel_size())
        is_odd = (np.abs(sizes - usual) > VOXEL_SIZE_TOLERANCE * usual).any(axis=1)
        if len(ids := self.source.ids[indices[is_odd]]):
            odd, trained = (" x ".join(f"{n:.3g}" for n in s) for s in (sizes[is_odd][0], usual))
            log.warning(
                f"Voxels are {trained} mm in training, but such as {odd} mm in "
                f"{counted(len(ids), 'scan')} ({listed(ids, 5)}). Nothing is resampled, so the "
                "model sees these at another scale."
            )

    def _labels(self, name: str, indices: np.ndarray) -> set[int]:
        masks = (self.records.read(index)[0][name] for index in indices[:, None])
        return {label for mask in masks for label in np.unique(mask).tolist()}

    def _cached_gb(self) -> float:
        used = all_indices(self.splits)
        volumes = [field for field in self.fields.values() if field.level == "voxel"]
        return 1e-9 * sum(
            self.records.shapes(field.name, used).prod(axis=1).sum()
            * np.dtype(field.dtype).itemsize
            for field in volumes
        )


def _references(
    dataset: BIDSIndex, options: LoaderOptions, given: dict[str, dict[str, Any]]
) -> tuple[list[BIDSReference], list[BIDSReference]]:
    """The images and the masks that the inputs and the target are made from."""
    recipe = Recipe(options.input_names, options.target_names, options.transforms)
    columns = table_fields(dataset.relations.values()).keys() - given.keys()
    inputs = list(recipe.inputs or [n for n in given if n not in recipe.targets] or ["T1w"])
    needed = [
        list(dict.fromkeys(n for name in names for n in sorted(recipe.needs([name]) - columns)))
        for names in (inputs, recipe.targets)
    ]
    images, masks = needed[0], [name for name in needed[1] if name not in needed[0]]
    if not images:
        raise ConfigError("name an image among them, such as T1w.", f"{ARGS}.inputs")
    for name in given.keys() - {*images, *masks}:
        advice = suggestion(name, [*images, *masks])
        raise ConfigError(f"it is no input and no target. {advice}", f"{ARGS}.references.{name}")

    def reference(name: str, scope: str) -> BIDSReference:
        arguments: dict[str, Any] = {"suffix": name, "scope": scope} | given.get(name, {})
        for key in arguments.keys() & {"name", "return_type", "port", "dequantize", "dtype"}:
            raise ConfigError(
                "only the record library takes it.", f"{ARGS}.references.{name}.{key}"
            )
        return BIDSReference(name=name, **arguments)

    return [reference(n, "raw") for n in images], [reference(n, "derivatives") for n in masks]
