"""The contract that every loader keeps. Call `check_loader` on your own, in a test."""

import multiprocessing
import pickle
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from trainrig.config import Spec
from trainrig.data import Loader, build_loader
from trainrig.data.batch import to_numpy
from trainrig.formatting import listed

__all__ = [
    "ContractError",
    "check_disjoint_splits",
    "check_every_record_once",
    "check_loader",
    "check_pickling",
    "check_stable_ids",
    "check_workers",
]

LoaderSpec = Mapping[str, Any] | Spec
"""`{"module": ..., "type": ..., "args": {...}}`, for data of a few batches."""


class ContractError(AssertionError):
    """A loader breaks a rule that the engine relies on."""


START_METHODS = tuple(m for m in ("fork", "spawn") if m in multiprocessing.get_all_start_methods())


def check_loader(spec: LoaderSpec, start_methods: Sequence[str] = START_METHODS) -> None:
    """Check that a loader keeps the rules that training relies on. Call it in a test of your own.

    Its ids must be stable and its splits disjoint. An epoch must hold every record once. It must
    give the same batches after pickling, from the cache, and with any number of workers.

    Args:
        spec: The loader's `module`, `type` and `args`, for data of a few batches.
        start_methods: The ways to start workers that are tried: by default `fork` and `spawn`.

    Raises:
        ContractError: A rule is broken. It is an `AssertionError`.

    Example:
        >>> import pandas as pd
        >>> from trainrig.testing import check_loader
        >>> pd.DataFrame({"mass": range(10), "price": range(10, 20)}).to_csv("parts.csv")
        >>> args = {"data_dir": "parts.csv", "target": "price"}
        >>> spec = {"module": "datasets.table", "type": "TableDataLoader", "args": args}
        >>> check_loader(spec, start_methods=[])
    """
    check_stable_ids(spec)
    check_disjoint_splits(spec)
    check_every_record_once(spec)
    check_pickling(spec)
    check_workers(spec, start_methods)


def check_stable_ids(spec: LoaderSpec) -> None:
    """Ids are unique, and each has the same place and split whenever the data is opened."""
    first, second = _build(spec), _build(spec)
    ids = first.source.ids.tolist()
    if repeated := _repeated(ids):
        raise ContractError(f"Ids are not unique: {listed(repeated)}.")
    if ids != second.source.ids.tolist() or _split_ids(first) != _split_ids(second):
        raise ContractError("Ids or splits are not stable: they differ when the data is reopened.")


def check_disjoint_splits(spec: LoaderSpec) -> None:
    if shared := _repeated(id for ids in _split_ids(_build(spec)).values() for id in ids):
        raise ContractError(f"Splits are not disjoint: they share {listed(shared)}.")


def check_every_record_once(spec: LoaderSpec) -> None:
    """An epoch holds each training record once, or `repeats` times, in `len(loader)` batches."""
    loader = _build(spec)
    expected = Counter(loader.ids * loader.options.repeats)
    for epoch in (0, 1):
        loader.set_epoch(epoch)
        batches = [list(batch.ids) for batch in loader]
        found = Counter(id for ids in batches for id in ids)
        if found != expected or len(batches) != len(loader):
            raise ContractError(
                f"Epoch {epoch} does not hold every record once, in {len(loader)} batches. "
                f"Missing: {listed(expected - found)}. Extra: {listed(found - expected)}."
            )


def check_pickling(spec: LoaderSpec) -> None:
    """A loader that has been used can be pickled, and its copy gives the same batches."""
    loader = _build(spec, cache=False)
    expected = _epochs(loader)
    try:
        copy = pickle.loads(pickle.dumps(loader))
    except (pickle.PickleError, TypeError, AttributeError) as error:
        raise ContractError(f"The loader cannot be pickled: {error}") from error
    _require_same(_epochs(copy), expected, "after pickling")


def check_workers(spec: LoaderSpec, start_methods: Sequence[str] = START_METHODS) -> None:
    """Neither the cache, nor the number of workers, nor how they start changes a batch."""
    expected = _epochs(_build(spec, cache=False))
    _require_same(_epochs(_build(spec)), expected, "from the cache")
    for method in start_methods:
        loader = _build(spec, cache=False, num_workers=2, start_method=method)
        _require_same(_epochs(loader), expected, f"with 2 workers ({method})")


def _build(spec: LoaderSpec, **args: Any) -> Loader:
    return build_loader(Spec.parse(spec, "data_loader").with_args(**{"num_workers": 0} | args))


def _split_ids(loader: Loader) -> dict[str, list[int | str]]:
    return {name: loader.source.ids[indices].tolist() for name, indices in loader.splits.items()}


def _repeated(ids: Iterable[int | str]) -> list[int | str]:
    return [id for id, count in Counter(ids).items() if count > 1]


def _epochs(loader: Loader) -> list[dict[str, Any]]:
    """The batches of two epochs, as arrays."""
    batches = []
    for epoch in (0, 1):
        loader.set_epoch(epoch)
        for batch in loader:
            values = {n: np.array(to_numpy(batch[n])) for n in loader.fields if n in batch}
            batches.append({"ids": list(batch.ids), **values})
    return batches


def _require_same(found: list[dict[str, Any]], expected: list[dict[str, Any]], how: str) -> None:
    try:
        np.testing.assert_equal(found, expected)
    except AssertionError as error:
        raise ContractError(f"Batches differ {how}:{error}") from None
