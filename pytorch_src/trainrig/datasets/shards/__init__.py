"""Typed samples in WebDataset tar shards, with the names and the bytes of the `atdata` package."""

from trainrig.datasets.shards.compat import (
    Dataset,
    SampleBatch,
    SampleIndexError,
    SampleKeyError,
    SampleLocation,
)
from trainrig.datasets.shards.loader import ChannelAxis, ShardDataLoader
from trainrig.datasets.shards.samples import DictSample, SampleTypeError, packable
from trainrig.datasets.shards.writer import write_samples

__all__ = [
    "ChannelAxis",
    "Dataset",
    "DictSample",
    "SampleBatch",
    "SampleIndexError",
    "SampleKeyError",
    "SampleLocation",
    "SampleTypeError",
    "ShardDataLoader",
    "packable",
    "write_samples",
]
