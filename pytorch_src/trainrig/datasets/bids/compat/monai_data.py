"""Records for MONAI's transforms. Importing this module imports MONAI."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from monai.data import Dataset

from trainrig.datasets.bids.compat.records import RecordSet
from trainrig.datasets.bids.index import BIDSReference, ReturnType


class MONAIDataset(Dataset):
    """A record set, `records`, as a `monai.data.Dataset` with MONAI's `transform`.

    Its images are float32 `MetaTensor`s, as after `LoadImaged`. Cut windows with `select` first,
    and only those are read. `data` holds the untransformed items, for MONAI's other data sets.

    Example:
        >>> from trainrig.datasets.bids import BIDSDataset, BIDSReference, MONAIDataset
        >>> records = BIDSDataset.open("study").records(BIDSReference(suffix="T1w"))
        >>> type(MONAIDataset(records)[0]["T1w"]).__name__
        'MetaTensor'
    """

    def __init__(
        self,
        records: RecordSet,
        transform: Sequence[Callable[..., Any]] | Callable[..., Any] | None = None,
    ) -> None:
        records.clock.share()
        references = {name: _with_affine(entry) for name, entry in records.references.items()}
        super().__init__(replace(records, references=references), transform)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def set_epoch(self, epoch: int) -> None:
        self.data.set_epoch(epoch)


def _with_affine(reference: BIDSReference) -> BIDSReference:
    if reference.return_type == ReturnType.TENSOR and reference.dequantize == "apply":
        reference = copy.copy(reference)
        reference.return_type = ReturnType.METATENSOR
        reference.dtype = np.dtype("float32") if reference.dtype is None else reference.dtype
    return reference
