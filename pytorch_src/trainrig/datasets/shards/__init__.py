"""Typed samples in WebDataset tar shards, with the names and the bytes of the `atdata` package."""

from trainrig.datasets.shards.compat.batches import SampleBatch
from trainrig.datasets.shards.compat.dataset import Dataset
from trainrig.datasets.shards.compat.queries import SampleLocation
from trainrig.datasets.shards.errors import SampleIndexError, SampleKeyError, SampleTypeError
from trainrig.datasets.shards.loader import ShardDataLoader
from trainrig.datasets.shards.samples import DictSample, packable
from trainrig.datasets.shards.transforms import ChannelAxis
from trainrig.datasets.shards.writing import write_samples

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
