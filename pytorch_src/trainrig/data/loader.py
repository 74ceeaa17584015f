"""The loader: a source, a split and a batch plan."""

import copy
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, is_dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import numpy as np

from trainrig.config.factory import build
from trainrig.config.schema import Spec
from trainrig.data.batch import Batch, Gathered, collate_fields, stack
from trainrig.data.field import Fields, has_volumes
from trainrig.data.leaks import find_copies
from trainrig.data.options import ARGS, LoaderOptions
from trainrig.data.plan import EpochPlan, in_batches
from trainrig.data.recipe import Pipeline, Recipe
from trainrig.data.records import Records, available_fields, settle
from trainrig.data.selection import Selection, select
from trainrig.data.source import Source
from trainrig.data.splits import Split, all_indices, split_records
from trainrig.data.transform import Augmentation
from trainrig.data.window_records import WindowRecords, copies_of_windows, split_windows
from trainrig.data.windows import WindowSource
from trainrig.data.workers import Workers
from trainrig.errors import ConfigError


class LoaderHooks:
    """What a format's loader may override."""

    source: Source
    tied_to_data: ClassVar[Sequence[str]] = ("table",)
    """Arguments that pick out the training data, and are unset when other data is given."""
    settled_by_training: ClassVar[Sequence[str]] = ()
    """The format's own arguments that shape what a model sees, which inference cannot change."""
    limits_length: bool = False
    """Whether a model with targets refuses a curve far longer or shorter than any in training."""

    @staticmethod
    def collate(ids: Sequence[int | str], gathered: Gathered) -> Batch:
        """Turn gathered NumPy arrays into a batch of tensors."""
        return collate_fields(ids, gathered)

    @staticmethod
    def as_record(given: Any) -> Mapping[str, Any]:
        """Make a raw record from what a user hands to `predict`, such as the format's objects."""
        return given

    @staticmethod
    def records_in(given: Any, raw: Fields, args: Mapping[str, Any]) -> Any:
        """Return the records in what a user hands to `predict`, which may be a single one.

        `raw` describes the values that the model reads, and `args` are those that it stores.
        """
        return [given] if isinstance(given, Mapping) or is_dataclass(given) else given

    @staticmethod
    def as_trained(given: Any, raw: Fields, args: Mapping[str, Any]) -> Mapping[str, Any]:
        """Bring what `as_record` returns into the form in which training read its records."""
        return given

    def gains_from_workers(self) -> bool:
        """Whether `num_workers` should make the batches. They fill the cache in any case."""
        return True

    def default_names(self) -> list[str]:
        """Return what batches hold when neither `inputs` nor `target` is given."""
        return list(self.source.fields)

    def places(self) -> dict[str, Any]:
        """Return the arguments that say where the data is, as absolute paths, to store."""
        return {"data_dir": str(self.source.location)} if self.source.location else {}

    def args_for_other_data(self) -> dict[str, Any]:
        """Return arguments to store with a model, so that other data is read as this data was."""
        return {}

    def warn_of_traps(self) -> None:
        """Log whatever someone who trains on this data should know."""

    def warn_at_inference(self) -> None:
        """Log whatever someone who predicts for these records should know."""


class Loader(LoaderHooks):
    """Splits a source's records, and iterates over the training split in batches.

    A format's loader is a subclass that builds its `Source` and hands it on. `LoaderHooks` has
    what it may override. No record is read until the first batch, length or split is asked for.

    Args:
        source: The records.
        **options: The options of every loader, such as `inputs`, `target`, `batch_size` and
            `validation_split`. The manual's page on configs lists them.

    Example:
        >>> import numpy as np
        >>> from trainrig.data import Field, Loader, Source
        >>> class Numbers(Source):
        ...     ids, fields = np.arange(10), {"x": Field("x")}
        ...     def read(self, index, names):
        ...         return {"x": np.float32(index)}
        >>> loader = Loader(Numbers(), batch_size=4, validation_split=0.2)
        >>> [len(batch["x"]) for batch in loader], len(loader.split_validation().ids)
        ([4, 4], 2)
    """

    Options: ClassVar[type[LoaderOptions]] = LoaderOptions

    def __init__(self, source: Source, **options: Any) -> None:
        self.source = source
        self.options = self.Options.parse(options, ARGS)
        self.split = "train"
        self.epoch = 0
        self._workers: Workers | None = None
        if self.options.repeats > 1 and not self.options.augment:
            raise ConfigError("without `augment`, repeats are copies.", "data_loader.args.repeats")

    # What users call.

    def __iter__(self) -> Iterator[Batch]:
        return self.batches(self.plan())

    def __len__(self) -> int:
        return -(-len(self.indices) * self._repeats // self._batch_size)

    def set_epoch(self, epoch: int) -> None:
        """Choose the order and the augmentation of the next pass."""
        self.epoch = epoch

    def split_validation(self) -> Self | None:
        """Return a loader over the validation records, or None if there are none."""
        return self.subset("val")

    def split_test(self) -> Self | None:
        """Return a loader over the test records, or None if there are none."""
        return self.subset("test")

    def subset(self, split: str) -> Self | None:
        """Return a loader over one split, in order and unaugmented, or None if it is empty."""
        return self._in_order(split) if len(self.splits[split]) else None

    @property
    def ids(self) -> list[int | str]:
        """The ids of the records in this loader's split."""
        return self.source.ids[self.indices].tolist()

    @property
    def fields(self) -> Fields:
        """A `Field` for each value that a batch holds, by name."""
        return self.records.fields

    # What the engine calls.

    def __getstate__(self) -> dict[str, Any]:
        self.splits  # noqa: B018 (once `where` has done its work, a lambda there need not travel)
        options = self.options.model_copy(update={"where": None})
        return vars(self) | {"options": options, "_workers": None}

    @property
    def indices(self) -> np.ndarray:
        return self.splits[self.split]

    @cached_property
    def splits(self) -> dict[str, np.ndarray]:
        """The source's indices in each split, without the damaged records."""
        return {name: self.records.valid(at) for name, at in self._prepared[0].indices.items()}

    @property
    def copies(self) -> np.ndarray:
        """A number for each of the source's records, which it shares only with its copies."""
        found = self._prepared[0].copies
        return np.arange(len(self.source)) if found is None else found

    @cached_property
    def names(self) -> list[str]:
        return [*self.options.input_names, *self.options.target_names] or self.default_names()

    @cached_property
    def draft_recipe(self) -> Recipe:
        """The recipe as far as the options settle it."""
        options = self.options
        padded = options.variable_length == "pad"
        return Recipe(options.input_names, options.target_names, options.transforms, padded=padded)

    @cached_property
    def selection(self) -> Selection:
        needed = self.draft_recipe.needs(self.names)
        return select(self.source, self.options.where, needed, self.options)

    @cached_property
    def assigned(self) -> dict[str, np.ndarray]:
        """The source's indices in each split, as far as that is known without reading a record."""
        return draw_splits(self.source, self.selection.usable, self.options)

    @property
    def records(self) -> Records:
        return self._prepared[1]

    @cached_property
    def _prepared(self) -> tuple[Split, Records]:
        return for_training(self)._prepared

    @property
    def recipe(self) -> Recipe:
        records = self.records
        fields = {name: f for name, f in records.fields.items() if name not in records.carried}
        return replace(records.recipe, raw=records.raw, fields=fields)

    def with_splits(self, indices: dict[str, np.ndarray]) -> Self:
        """Return a loader that divides some of this one's records in another way."""
        return self._over(replace(self._prepared[0], indices=indices), self.records)

    def plan(self) -> list[np.ndarray]:
        """Return the source's indices for each batch of this epoch. Repeat n adds n * records."""
        options = self.options
        entries = np.add.outer(self.indices, np.arange(self._repeats) * len(self.source)).ravel()
        plan = EpochPlan(len(entries), self._batch_size, options.shuffle, options.shuffle_block)
        return in_batches(entries[plan.positions(options.seed, self.epoch)], plan.batch_size)

    def batches(self, plan: Sequence[np.ndarray]) -> Iterator[Batch]:
        """Yield the batch for each entry of `plan`."""
        if not (self.options.num_workers and self.gains_from_workers()):
            fetch = self._fetcher()
            return (fetch(indices, self.epoch) for indices in plan)
        if self._workers is None:
            options = self.options
            self._workers = Workers(self._fetcher(), options.num_workers, options.start_method)
        return self._workers.run(plan, self.epoch)

    @property
    def _repeats(self) -> int:
        return self.options.repeats if self.options.augment else 1

    @property
    def _batch_size(self) -> int:
        is_whole = not self.options.augment and has_volumes(self.fields)
        return 1 if is_whole else self.options.batch_size

    def _fetcher(self) -> "_Fetcher":
        augmentations = [
            build(spec, Augmentation, f"data_loader.args.augment.{position}")
            for position, spec in enumerate(self.options.augment)
        ]
        return _Fetcher(self.records, augmentations, self.options.seed, self.collate)

    def with_options(self, **changed: Any) -> Self:
        """Return a loader over the same opened source and selection, with other options."""
        loader = copy.copy(self)
        loader.options = self.Options.parse(dict(self.options) | changed, ARGS)
        stale = ["draft_recipe", "_prepared", "splits"]
        for name in stale + ["assigned"] * ("validation_split" in changed):
            vars(loader).pop(name, None)
        return loader

    def _over(self, split: Split, records: Records) -> Self:
        """Return a copy that serves `records`. Whatever a format overrides still applies."""
        loader = copy.copy(self)
        vars(loader).pop("splits", None)
        loader.selection, loader.assigned = split.selection, split.indices
        loader._prepared = split, records
        return loader

    def _in_order(self, split: str) -> Self:
        loader = copy.copy(self)
        loader.split = split
        loader.options = self.options.model_copy(update={"shuffle": False, "augment": []})
        return loader

    def __copy__(self) -> Self:
        loader = object.__new__(type(self))  # The default goes by `__getstate__`, which reads.
        vars(loader).update(vars(self), _workers=None)
        return loader


@dataclass(frozen=True)
class _Fetcher:
    """All that a worker needs to make a batch."""

    records: Records
    augmentations: Sequence[Augmentation]
    seed: int
    collate: Any

    def __call__(self, indices: np.ndarray, epoch: int) -> Batch:
        repeats, indices = np.divmod(indices, len(self.records.source))
        ids = self.records.source.ids[indices].tolist()
        if not self.augmentations:
            return self.collate(ids, self.records.gather(indices))
        fields, records = self.records.fields, self.records.read(indices)
        for record, id, repeat in zip(records, ids, repeats, strict=True):
            random = np.random.default_rng([self.seed, epoch, zlib.crc32(str(id).encode()), repeat])
            for augmentation in self.augmentations:
                record |= augmentation(record, fields, random)
        return self.collate(ids, stack(records, ids, fields))


def build_loader(spec: Mapping[str, Any] | Spec) -> Loader:
    """Open data as a config's `data_loader` block does, for a training loop of your own.

    Args:
        spec: A mapping with the loader's `module` and `type`, and its options as `args`. No
            preset applies, so the class's own defaults hold.

    Returns:
        A `Loader` over the training records. Its batches are not scaled.

    Example:
        >>> import pandas as pd, trainrig
        >>> pd.DataFrame({"mass": range(10), "price": range(10, 20)}).to_csv("parts.csv")
        >>> args = {"data_dir": "parts.csv", "target": "price", "batch_size": 4}
        >>> spec = {"module": "datasets.table", "type": "TableDataLoader", "args": args}
        >>> loader = trainrig.build_loader(spec)
        >>> batch = next(iter(loader))
        >>> batch.keys(), batch["mass"].shape
        (['mass', 'price'], torch.Size([4]))
    """
    loader = build(Spec.parse(spec, "data_loader"), Loader, "data_loader")
    loader.assigned  # noqa: B018 (a wrong filter or split is refused here, not at the first batch)
    return loader


def draft_pipeline(loader: Loader, names: Sequence[str]) -> Pipeline:
    """Return the steps to `names`, as far as the options settle them. No record is read."""
    loader.selection  # noqa: B018 (with no record on disk there are no fields to describe)
    recipe = loader.draft_recipe
    return Pipeline(recipe, available_fields(loader.source, recipe.needs(names)), names)


def for_training(
    opened: Loader,
    recipe: Recipe | None = None,
    columns: Collection[str] = (),
    held_out: np.ndarray | None = None,
) -> Loader:
    """Split and prepare the source of `opened`, and return a loader over the training records.

    `recipe` is that of a trained model, if there is one. Batches also carry the table's `columns`.
    The records that the mask `held_out` marks are only tested on.
    """
    source, options, selection = opened.source, opened.options, opened.selection
    draw = partial(draw_splits, source, selection.usable, options, held_out)
    indices = opened.assigned if held_out is None else draw()
    used = np.sort(all_indices(indices))
    recipe = replace(recipe or opened.draft_recipe, spans={})
    records = _records_class(source)(source, recipe, opened.names, used, options)
    copies = _copies_among(records, used)
    if np.bincount(copies).max() > 1 and not options.allow_leaks:
        indices = draw(copies)
    split = Split(selection, indices, copies)
    records = settle(records, split, columns)
    if opened.limits_length and recipe.targets:
        records.recipe = replace(records.recipe, spans=_spans(records, records.valid(used)))
    return opened._over(split, records)


def draw_splits(
    source: Source,
    usable: np.ndarray,
    options: LoaderOptions,
    held_out: np.ndarray | None = None,
    copies: np.ndarray | None = None,
) -> dict[str, np.ndarray]:
    """Return the indices in each split: by `split_windows` for windows, else `split_records`."""
    if isinstance(source, WindowSource):
        return split_windows(source, usable, options, held_out, copies)
    return split_records(source, usable, options, held_out, copies)


def _records_class(source: Source) -> type[Records]:
    return WindowRecords if isinstance(source, WindowSource) else Records


def _copies_among(records: Records, used: np.ndarray) -> np.ndarray:
    """Return a number for each of the source's records, which it shares only with its copies."""
    if isinstance(records.source, WindowSource):
        return copies_of_windows(records.source)
    # Numbers follow the order in which a split is drawn, so that sorting a table changes nothing.
    order = records.source.split_order()
    compared = order[np.isin(order, records.valid(used), kind="table")]
    copies = np.argsort(order)
    copies[compared] = copies[compared[find_copies(records, compared)]]
    return copies


def _spans(records: Records, indices: np.ndarray) -> dict[str, tuple[float, float]]:
    """Return the shortest and the longest span of each input that is a curve with an extent."""
    extents = {n: extent for n in records.recipe.inputs if (extent := records.fields[n].extent)}
    spans: dict[str, list[float]] = {name: [] for name in extents}
    for batch in in_batches(indices, 64) if extents else ():
        gathered = records.gather(batch)
        for name, extent in extents.items():
            spans[name] += np.diff(np.asarray(gathered[extent]))[:, 1].tolist()
    return {name: (min(found), max(found)) for name, found in spans.items()}


def for_inference(
    opened: Loader, split: Split, recipe: Recipe, targets: Sequence[str], columns: Collection[str]
) -> Loader:
    """Return a loader over the split `all`, in order and prepared by `recipe` as it is."""
    names = [*recipe.inputs, *targets]
    recipe = recipe if opened.limits_length else replace(recipe, spans={})
    source, indices = opened.source, split.indices["all"]
    records = _records_class(source)(source, recipe, names, indices, opened.options, targets)
    return opened._over(split, settle(records, split, columns))._in_order("all")
