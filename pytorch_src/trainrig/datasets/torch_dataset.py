"""The loader for a user's own map-style `torch.utils.data.Dataset`."""

from collections.abc import Collection, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from trainrig.config import Spec
from trainrig.config.factory import build
from trainrig.data import Field, Loader, Record, Source
from trainrig.data.field import TEXT
from trainrig.data.options import ARGS
from trainrig.data.records import digest_of
from trainrig.errors import ConfigError, DamagedRecordError
from trainrig.formatting import quoted
from trainrig.terminal import log

KEY = "data_loader.args.dataset"
ITEMS_TRIED = 8
MOST_COLOURS = 4


class TorchDatasetLoader(Loader):
    """Batches from `dataset`, whose items are dicts or `(input, target)` pairs.

    `target` defaults to the key `target`, and `inputs` to all other keys. An array of two or more
    axes is taken to have its channels first, and reaches the model that way. Item i must be the
    same each time it is asked for: random changes belong in `augment`.
    """

    def __init__(self, dataset: Spec | Dataset | None = None, **options: Any) -> None:
        if dataset is None:
            raise ConfigError("name a Dataset, as {module: my, type: Data, args: {n: 3}}.", KEY)
        if not isinstance(dataset, Dataset):
            dataset = build(Spec.parse(dataset, KEY), Dataset, KEY)
        source = _Items(dataset)
        if "target" in source.fields:
            options["target"] = options.get("target") or "target"
        given = self.Options.parse(options, ARGS)
        if given.target_names and not given.input_names:
            options["inputs"] = [name for name in source.fields if name not in given.target_names]
        super().__init__(source, **options)

    def warn_of_traps(self) -> None:
        source, names = self.source, sorted(self.records.raw)
        tried = self.indices[:ITEMS_TRIED].tolist()
        first, again = (
            digest_of(record[name] for record in source.read_many(tried, names) for name in names)
            for _ in range(2)
        )
        if first != again:
            log.warning(
                "The Dataset gives other values each time that an item is asked for, so scores "
                "and runs cannot be repeated. Move random changes to data_loader.args.augment."
            )
        for name in names:
            shape = source.fields[name].shape
            if len(shape) == 3 and (shape[1] or 0) <= MOST_COLOURS < (shape[2] or 0):
                log.warning(
                    f"'{name}' is read as {shape[2]} channels, since channels come first. If it "
                    "is an image with its colours last, return it after permute(2, 0, 1)."
                )

    @staticmethod
    def as_record(given: Any) -> Record:
        if isinstance(given, tuple | list) and len(given) == 2:
            given = {"input": given[0], "target": given[1]}
        if not isinstance(given, Mapping):
            raise DamagedRecordError(
                f"it is a {type(given).__name__}, not a dict or an (input, target) pair."
            )
        return {str(name): _channels_last(name, value) for name, value in given.items()}


class _Items(Source):
    """The items of a Dataset as records. The first item decides the fields."""

    def __init__(self, dataset: Any) -> None:
        if not isinstance(dataset, Sized) or not len(dataset):
            raise ConfigError("it needs a __len__, and at least one item.", KEY)
        self.dataset, self.ids = dataset, np.arange(len(dataset))
        try:
            self.fields = {name: _describe(name, value) for name, value in self.read(0, ()).items()}
        except DamagedRecordError as error:
            raise ConfigError(f"item 0 cannot be used: {error}", KEY) from error

    def read(self, index: int, names: Collection[str]) -> Record:
        record = TorchDatasetLoader.as_record(self.dataset[index])  # type: ignore[index]
        if missing := sorted(set(names) - record.keys()):
            raise DamagedRecordError(f"it has no {quoted(missing)}.")
        return record


def _channels_last(name: str, value: Any) -> np.ndarray:
    array = np.asarray(value.numpy(force=True) if isinstance(value, torch.Tensor) else value)
    if array.dtype.kind not in "fiubU" or (array.dtype.kind == "U" and array.ndim):
        raise DamagedRecordError(f"'{name}' is not a tensor, an array, a number or text.")
    return np.moveaxis(array, 0, -1) if array.ndim > 1 else array


def _describe(name: str, value: np.ndarray) -> Field:
    dtype = TEXT if value.dtype.kind == "U" else value.dtype.name
    if value.ndim < 2:
        return Field(name, dtype, value.shape)
    return Field(name, dtype, (None, *value.shape[1:]), "row")
