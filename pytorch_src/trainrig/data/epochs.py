"""The epoch of a data set that users iterate over with a torch `DataLoader` of their own."""

import secrets
from typing import Any

import numpy as np

from trainrig.errors import require_whole

SEEDS = 2**32
"""NumPy's generators take seeds and epochs below this."""


class EpochCounter:
    """The epoch, and a fresh seed for its order where the user has given none."""

    def __init__(self, epoch: int = 0) -> None:
        self._values: Any = np.zeros(2, np.int64)
        self.set(epoch)

    def set(self, epoch: int) -> None:
        require_whole(epoch, "epoch", below=SEEDS)
        np.asarray(self._values)[:] = epoch, secrets.randbits(32)

    def get(self) -> list[int]:
        return self._values.tolist()

    @property
    def epoch(self) -> int:
        return self.get()[0]

    def share(self) -> None:
        """Let workers that outlive an epoch see the next one."""
        import torch

        self._values = torch.as_tensor(self._values).share_memory_()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if not isinstance(self._values, np.ndarray):  # A copy may get workers of its own.
            self.share()
