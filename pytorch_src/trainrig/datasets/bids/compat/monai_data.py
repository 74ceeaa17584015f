"""Records for MONAI's transforms. Importing this module imports MONAI."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from monai.data import Dataset, MetaTensor

from trainrig.datasets.bids.compat.records import RecordSet
from trainrig.datasets.bids.compat.region import Region
from trainrig.datasets.bids.nifti import Volume
from trainrig.datasets.bids.reference import BIDSReference, ReturnType


class MONAIDataset(Dataset):
    """A record set as a `monai.data.Dataset`. Tensors come as `LoadImaged` would give them.

    `data` holds the untransformed items, for MONAI's other data sets to wrap.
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


def as_metatensor(values: np.ndarray, region: Region, volume: Volume) -> MetaTensor:
    """Wrap `values` with their affine. A time axis, or one made by `[None]`, is the channels."""
    is_spatial = [axis in (0, 1, 2) for axis in region.layout]
    others = [place for place, spatial in enumerate(is_spatial) if not spatial]
    affine = region.moved(volume.affine)
    meta = {
        "filename_or_obj": str(volume.path),
        "original_affine": affine,
        "original_channel_dim": others[0] if others else float("nan"),
        "spatial_shape": np.array(values.shape, int)[np.array(is_spatial, bool)],
        "space": "RAS",
    }
    return MetaTensor(torch.from_numpy(values), meta=meta | {"affine": torch.tensor(affine)})


def _with_affine(reference: BIDSReference) -> BIDSReference:
    if reference.return_type == ReturnType.TENSOR and reference.dequantize == "apply":
        reference = copy.copy(reference)
        reference.return_type = ReturnType.METATENSOR
        reference.dtype = np.dtype("float32") if reference.dtype is None else reference.dtype
    return reference
