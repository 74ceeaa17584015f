"""The loader for typed shards, and a transform that moves an array's channels last."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from trainrig.data import Field, FieldTransform, Loader
from trainrig.data.location import DATA_DIR_KEY, given_or_demo
from trainrig.data.options import ARGS
from trainrig.datasets.shards import demo
from trainrig.datasets.shards.index import as_location, find_shards
from trainrig.datasets.shards.samples import decode_array, looks_like_array, values_of
from trainrig.datasets.shards.source import ShardSource
from trainrig.errors import ConfigError, DamagedRecordError, DataError
from trainrig.formatting import counted, listed, quoted, suggestion
from trainrig.terminal import log


class ShardDataLoader(Loader):
    """Batches from the shards at `data_dir`: a folder, one tar, a glob or a brace pattern.

    An array is taken for a series or an image, with channels on the last of several axes.
    `vectors` names those that are plain features instead, each scaled by itself. Without
    `data_dir` it reads `./data` if that exists, and else synthetic demo data. The other
    arguments are those of `Loader`.
    """

    source: ShardSource

    def __init__(
        self, data_dir: str | Path | None = None, *, vectors: Sequence[str] = (), **options: Any
    ) -> None:
        parsed = self.Options.parse(options, ARGS)
        try:
            given = None if data_dir is None else as_location(data_dir)
            location = given_or_demo(given, demo.CACHED_NAME, demo.write_demo)
            named = find_shards(location)
        except DataError as error:
            raise ConfigError(str(error), DATA_DIR_KEY) from None
        paths = [path for path in named if path.exists()]
        if absent := sorted(set(named) - set(paths)):
            names = listed(path.name for path in absent)
            log.warning(
                f"Left out as absent from disk: {len(absent):,} of "
                f"{counted(len(named), 'shard')} ({names})."
            )
        super().__init__(ShardSource(location, paths, vectors, parsed), **options)
        self.source.absent_files = list(map(str, absent))
        self._check_names(vectors)

    @staticmethod
    def as_record(given: Any) -> Mapping[str, Any]:
        """Return a sample's fields with arrays decoded, leaving out those that are None."""
        return {
            name: decode_array(name, value) if looks_like_array(value) else value
            for name, value in values_of(given).items()
            if value is not None
        }

    def default_names(self) -> list[str]:
        return [*self.source.fields, *self.source.columns]

    def _check_names(self, vectors: Sequence[str]) -> None:
        source, options = self.source, self.options
        # New data may lack the target, and then has none to be a vector.
        if unknown := sorted({*vectors} - {*source.fields, *options.target_names}):
            advice = suggestion(unknown[0], source.fields)
            raise ConfigError(f"there is no array {quoted(unknown)}. {advice}", f"{ARGS}.vectors")
        filtered = list(options.where) if isinstance(options.where, Mapping) else []
        for key, columns in (("split_by", [options.split_by]), ("where", filtered)):
            if unfit := sorted(source.not_scalar.intersection(columns)):
                causes = " ".join(str(source.explain_missing(name)) for name in unfit)
                raise ConfigError(causes, f"{ARGS}.{key}")


class ChannelAxis(FieldTransform):
    """Says which `axis` of `field` holds its channels, and moves that last.

    0 suits (channels, length) and (channels, height, width). None suits an array that has no
    channel axis, such as a grey (height, width) image.
    """

    def __init__(self, field: str, axis: int | None = 0, output: str | None = None) -> None:
        super().__init__(field, output)
        self.axis = axis

    def describe_output(self, field: Field) -> Field:
        shape = list(field.shape)
        if self.axis is not None and not -len(shape) <= self.axis < len(shape):
            raise DataError(f"'{field.name}' has shape {field.shape}, so no axis {self.axis}.")
        channels = 1 if self.axis is None else shape.pop(self.axis)
        return replace(field, shape=(*shape, channels))

    def apply(self, values: np.ndarray, field: Field) -> np.ndarray:
        if values.ndim != len(field.shape):
            raise DamagedRecordError(f"'{field.name}' has shape {values.shape}, not {field.shape}.")
        return values[..., None] if self.axis is None else np.moveaxis(values, self.axis, -1)
