"""Worker processes. They only execute the batch plan that the parent hands them."""

import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from trainrig.data.batch import Batch
from trainrig.errors import TrainrigError

Fetch = Callable[[np.ndarray, int], Batch]
"""Makes the batch for some indices in some epoch."""


class Workers:
    """Processes that make batches ahead of their use, and live from epoch to epoch."""

    def __init__(self, fetch: Fetch, count: int, start_method: str | None) -> None:
        import torch

        self._jobs: list[tuple[np.ndarray, int]] = []
        self._busy = False
        self._arguments = (fetch, count, start_method)
        with warnings.catch_warnings(action="ignore"):  # More workers than cores is a fair choice.
            self._loader = torch.utils.data.DataLoader(
                _Jobs(fetch),  # type: ignore[arg-type, var-annotated]
                sampler=self._jobs,
                batch_size=None,
                collate_fn=_unchanged,
                num_workers=count,
                persistent_workers=True,
                multiprocessing_context=start_method,
                worker_init_fn=_start,
                generator=torch.Generator(),  # Otherwise each epoch draws from the global one.
            )

    def run(self, plan: Sequence[np.ndarray], epoch: int) -> Iterator[Batch]:
        if self._busy:  # Two passes at once cannot share the processes.
            yield from Workers(*self._arguments).run(plan, epoch)
            return
        self._jobs[:] = [(indices, epoch) for indices in plan]
        self._busy = True
        try:
            with warnings.catch_warnings(action="ignore"):
                results = iter(self._loader)
            for result in results:
                if isinstance(result, TrainrigError):
                    raise result
                yield result
        finally:
            self._busy = False


def die_with_parent() -> None:
    """End this process when its parent is gone, so that a kill leaves nothing running."""
    parent = multiprocessing.parent_process()
    assert parent is not None

    def watch() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


class _Jobs:
    def __init__(self, fetch: Fetch) -> None:
        self.fetch = fetch

    def __getitem__(self, job: tuple[np.ndarray, int]) -> Batch | TrainrigError:
        try:
            return self.fetch(*job)
        except TrainrigError as error:
            return error  # Raised here, torch would wrap it in the worker's traceback.


def _unchanged(result: Any) -> Any:
    return result


def _start(worker: int) -> None:
    # A stop signal sent to the whole process group is for the parent, which still needs its
    # workers to finish the step. In a group of their own, they do not get it.
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    die_with_parent()
