"""The BIDS loader, and the measurements of its scans that `model=auto` plans by."""

import copy
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainrig.config.schema import Spec
from trainrig.data import Loader, Record
from trainrig.data.location import DATA_DIR_KEY, given_or_demo
from trainrig.data.options import ARGS, LoaderOptions
from trainrig.data.recipe import Recipe
from trainrig.data.splits import all_indices
from trainrig.data.volumes import UNLABELLED, ZOOM, Axis, ScanFacts, Window, rounded, strays
from trainrig.datasets.bids import demo
from trainrig.datasets.bids.index import BIDSIndex, BIDSReference
from trainrig.datasets.bids.nifti import require_orientation
from trainrig.datasets.bids.relations import table_fields
from trainrig.datasets.bids.source import BIDSSource, Study, in_folder, in_mm, loose_file
from trainrig.datasets.bids.transforms import Change, Degrees, MONAITransform, Share, VoxelSize
from trainrig.errors import ConfigError, DamagedRecordError, DataError
from trainrig.formatting import counted, listed, suggestion
from trainrig.terminal import log

VOXEL_SIZE_TOLERANCE = 0.1
MOST_USUAL_ZOOM = 5
RECORD_LIBRARY_ONLY = {"name", "return_type", "port", "dequantize", "dtype"}

MOST_SCANS_READ = 50
AIR_HOUNSFIELD = (-3100, -900)
"""Where the lowest value of a CT scan lies: air, or the scanner's filling outside its view."""


class BIDSDataLoader(Loader):
    """Batches of random windows of a BIDS folder's scans for training, and else of whole scans.

    `inputs` and `target` name columns of its tables, or images. An image's name is its suffix,
    looked for in the raw data (inputs) or the derivatives (target), unless `references` gives it
    other `BIDSReference` arguments. Without `data_dir` it reads `./data` if that exists, and else
    synthetic demo data. See docs/formats/bids.md.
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
        mirror: list[Axis] | None = None,
        rotation: Degrees = 0,
        scaling: Change = 0,
        warped: Share = 0.3,
        labelled_only: bool | None = True,
        orientation: str | None = None,
        voxel_size: VoxelSize | None = None,
        resample: bool = False,
        any_voxel_size: bool = False,
        split_by: str | None = "subject",
        **options: Any,
    ) -> None:
        given = LoaderOptions.parse(options, ARGS)
        if orientation is not None:
            require_orientation(orientation, f"{ARGS}.orientation")
        if resample and voxel_size is None:
            raise ConfigError("resample needs one. model=auto chooses it.", f"{ARGS}.voxel_size")
        root = given_or_demo(data_dir, demo.CACHED_NAME, demo.write_demo)
        if not root.exists():
            raise ConfigError(f"there is no folder or file {root}.", DATA_DIR_KEY)
        study = _study(root, given, references or {}, bool(labelled_only))
        source = BIDSSource(
            study, orientation, bool(labelled_only), voxel_size if resample else None
        )
        augment = [_plugged_in(spec, position) for position, spec in enumerate(given.augment)]
        self._names_monai = augment != given.augment
        if window is not None:
            mask = next(iter(source.masks), None)
            args: dict[str, Any] = {"size": window, "mask": mask, "warped": warped}
            args |= {"foreground": foreground, "mirror": mirror, "rotation": rotation}
            args |= {"scaling": scaling, "voxel_size": voxel_size}
            augment.insert(0, Spec(module="datasets.bids", type="RandomWindow", args=args))
        elif mirror or np.any(rotation) or scaling or resample:
            raise ConfigError("mirror, rotation, scaling and resample need one.", f"{ARGS}.window")
        options["augment"] = augment
        super().__init__(source, split_by=split_by, **options)
        self.voxel_size, self.any_voxel_size = voxel_size, any_voxel_size

    @staticmethod
    def as_record(given: Any) -> Mapping[str, Any]:
        """Add a `zoom` of 1, the model's own voxel size, to a record that gives none."""
        return {ZOOM: np.ones(3), **given} if isinstance(given, Mapping) else given

    def args_for_other_data(self) -> dict[str, Any]:
        grid = {
            "orientation": self.source.orientation,
            "voxel_size": self._usual_voxel_size(),
            # Only a model that has learnt from several sizes is given any other.
            "any_voxel_size": self.any_voxel_size and bool(self._misfits(all_indices(self.splits))),
        }
        # Inference augments nothing, and would need trust=true for naming MONAI's modules.
        return grid | ({"augment": [], "repeats": 1} if self._names_monai else {})

    def measure_scans(self, orientation: str | None = None) -> ScanFacts:
        """Measure the training scans, turned to `orientation`, for `model=auto`."""
        source = copy.copy(self.source)
        source.orientation = orientation or source.orientation
        return _measure_scans(source, self.assigned["train"])

    def warn_of_traps(self) -> None:
        self._check_voxel_sizes(all_indices(self.splits))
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

    def warn_at_inference(self) -> None:
        self._check_voxel_sizes(self.indices)

    def _usual_voxel_size(self) -> list[float]:
        if self.voxel_size:
            return self.voxel_size
        return rounded(np.median(self.source.voxel_sizes(self.indices), axis=0))

    def _check_voxel_sizes(self, indices: np.ndarray) -> None:
        if not (misfits := self._misfits(indices)):
            return
        if self.any_voxel_size:
            log.warning(misfits)
        elif self.source.resample_to:
            raise DataError(
                f"{misfits} Check the sizes and the unit in their headers. If they are right, set "
                f"{ARGS}.any_voxel_size=true."
            )
        else:
            size = ",".join(map(str, self._usual_voxel_size()))
            raise DataError(
                f"{misfits} The model would see these at another scale. To resample them, set "
                f"{ARGS}.resample=true and '{ARGS}.voxel_size=[{size}]'."
            )

    def _misfits(self, indices: np.ndarray) -> str | None:
        """Name the scans whose voxel size the model cannot be given, if there are any."""
        sizes, usual = self.source.voxel_sizes(indices), np.array(self._usual_voxel_size())
        if self.source.resample_to:  # Thick slices are far off on one axis, a wrong unit on all.
            is_odd = (np.maximum(sizes / usual, usual / sizes) > MOST_USUAL_ZOOM).all(axis=1)
        else:
            is_odd = (np.abs(sizes - usual) > VOXEL_SIZE_TOLERANCE * usual).any(axis=1)
        if not len(ids := self.source.ids[indices[is_odd]]):
            return None
        return (
            f"Voxels are {in_mm(usual)} in training, but such as {in_mm(sizes[is_odd][0])} in "
            f"{counted(len(ids), 'scan')} ({listed(ids, 5)})."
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


def _plugged_in(spec: Spec, position: int) -> Spec:
    """Wrap an entry of `augment` in `MONAITransform` if it names one of MONAI's transforms."""
    if spec.module.partition(".")[0] != "monai":
        return spec
    args = {"transform": spec.model_dump(), "key": f"{ARGS}.augment.{position}"}
    return Spec(module=MONAITransform.__module__, type=MONAITransform.__name__, args=args)


def _study(
    root: Path, options: LoaderOptions, references: dict[str, dict[str, Any]], needs_masks: bool
) -> Study:
    if root.is_dir():
        index = BIDSIndex(root)
        columns = table_fields(index.relations.values()).keys()
        return in_folder(index, *_references(options, references, columns), needs_masks)
    images, masks = _references(options, references, ())
    if masks and needs_masks:
        raise ConfigError(
            f"{root} is one file, and has no mask. Training needs a BIDS folder.", DATA_DIR_KEY
        )
    return loose_file(root, images)


def _references(
    options: LoaderOptions, given: dict[str, dict[str, Any]], in_tables: Collection[str]
) -> tuple[list[BIDSReference], list[BIDSReference]]:
    """Return references to the images and masks that the inputs and the target are made from."""
    recipe = Recipe(options.input_names, options.target_names, options.transforms)
    columns = set(in_tables) - given.keys()
    inputs = list(recipe.inputs or [n for n in given if n not in recipe.targets] or ["T1w"])
    needed = [
        list(dict.fromkeys(n for name in names for n in sorted(recipe.needs([name]) - columns)))
        for names in (inputs, recipe.targets)
    ]
    images, masks = needed[0], [name for name in needed[1] if name not in needed[0]]
    if not images:
        raise ConfigError("name an image among them, such as T1w.", f"{ARGS}.inputs")
    if unused := sorted(given.keys() - {*images, *masks}):
        name = unused[0]
        advice = suggestion(name, [*images, *masks])
        raise ConfigError(f"it is no input and no target. {advice}", f"{ARGS}.references.{name}")

    def reference(name: str, scope: str) -> BIDSReference:
        arguments: dict[str, Any] = {"suffix": name, "scope": scope} | given.get(name, {})
        if keys := sorted(arguments.keys() & RECORD_LIBRARY_ONLY):
            raise ConfigError(
                "only the record library takes it.", f"{ARGS}.references.{name}.{keys[0]}"
            )
        return BIDSReference(name=name, **arguments)

    return [reference(n, "raw") for n in images], [reference(n, "derivatives") for n in masks]


def _measure_scans(source: BIDSSource, training: np.ndarray) -> ScanFacts:
    """Read up to 50 of the `training` scans, evenly spread. Damaged ones are passed over."""
    chosen = training[np.unique(np.linspace(0, len(training) - 1, MOST_SCANS_READ).astype(int))]
    images = source.images
    read, shapes, damage = [], [], None
    lowest, labelled = defaultdict(list), defaultdict(list)
    positions, broken = defaultdict(list), set()
    across = source.orientation.replace("L", "R").index("R")
    for index in chosen.tolist():
        try:
            record = source.read(index, [*images, *source.masks[:1]])
        except DamagedRecordError as error:
            damage = error
        else:
            mask = _mask_of(record, source)
            read.append(index)
            shapes.append(mask.shape)
            for name in images:
                lowest[name].append(record[name].min())
                values = record[name][mask > 0].ravel()
                labelled[name].append(values[:: len(values) // 10_000 + 1])
            for label, (position, is_whole) in _measure_labels(mask, across).items():
                positions[label].append(position)
                broken |= set() if is_whole else {label}
    if not read:
        raise DataError(f"No training scan can be read. {damage}")
    sizes = source.voxel_sizes(read)
    has_sides = any(_keeps_to_a_side(np.array(found)) for found in positions.values())
    return ScanFacts(
        orientation=source.orientation,
        voxel_sizes=sizes,
        lengths=sizes * shapes,
        ranges={name: _ct_range(lowest[name], labelled[name]) for name in images},
        one_piece=sorted(positions.keys() - broken),
        mirror=[] if has_sides else [across],
    )


def _mask_of(record: Record, source: BIDSSource) -> np.ndarray:
    if source.masks:
        return record[source.masks[0]]
    return np.full(record[source.first].shape[:3], UNLABELLED)


def _measure_labels(mask: np.ndarray, axis: int) -> dict[int, tuple[list[float], bool]]:
    """Return each label's mean position and variance along `axis`, and whether it is one piece.

    Positions are shares of the volume's width, counted from its middle.
    """
    from scipy import ndimage

    found = {}
    for label, box in enumerate(ndimage.find_objects(np.maximum(mask, 0)), 1):
        if box is not None:
            inside = mask[box] == label
            at = (inside.nonzero()[axis] + box[axis].start + 0.5) / mask.shape[axis] - 0.5
            # A tracing often leaves a few stray voxels, which are no second piece.
            found[label] = [at.mean(), at.var()], strays(inside).sum() <= 0.01 * len(at)
    return found


def _keeps_to_a_side(positions: np.ndarray) -> bool:
    """Whether a label lies further off the middle than it spreads, within and between scans."""
    means, variances = positions.T
    return bool(abs(means.mean()) > math.sqrt(means.var() + variances.mean()))


def _ct_range(
    lowest: Sequence[float], labelled: Sequence[np.ndarray]
) -> tuple[float, float] | None:
    """Return the middle 99% of the labelled values if the scans look like CT, and else None."""
    values = np.concatenate(labelled)
    values = values[np.isfinite(values)]
    if not (AIR_HOUNSFIELD[0] <= np.median(lowest) <= AIR_HOUNSFIELD[1] and len(values)):
        return None
    low, high = np.percentile(values, [0.5, 99.5]).round(1).tolist()
    return (low, high) if low < high else None
