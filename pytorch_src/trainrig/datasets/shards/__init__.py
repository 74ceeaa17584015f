"""Typed samples in WebDataset tar shards, with the names and the bytes of the `atdata` package."""

from trainrig.datasets.shards.arrays import SampleTypeError
from trainrig.datasets.shards.compat.dataset import (
    Dataset,
    SampleIndexError,
    SampleKeyError,
    SampleLocation,
)
from trainrig.datasets.shards.compat.streams import SampleBatch
from trainrig.datasets.shards.loader import ChannelAxis, ShardDataLoader
from trainrig.datasets.shards.samples import DictSample, packable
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
