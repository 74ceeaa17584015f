"""Copying what fits of a trained model into another."""

import re
from collections import defaultdict
from collections.abc import Iterable

from torch import nn

from trainrig.formatting import counted, listed
from trainrig.scalers import Scaler
from trainrig.terminal import log


def copy_scaler(fitted: Scaler, scaler: Scaler) -> None:
    """Give `scaler` what another of its kind has learned."""
    for name, buffer in fitted.named_buffers():
        scaler.get_buffer(name).data = buffer.clone()
    scaler.load_state_dict(fitted.state_dict())
    scaler.fitted = dict(fitted.fitted)


def copy_tensors(trained: nn.Module, model: nn.Module) -> bool:
    """Copy and list each tensor that has a counterpart of its shape. Returns whether all have.

    Counterparts have one name. Where a layer without weights, such as dropout, has only shifted
    the numbers in the names, they go by their order.
    """
    old, new = trained.state_dict(), model.state_dict()
    counterparts = {name: name for name in new if name in old}
    earlier = _by_pattern(old)
    for pattern, names in _by_pattern(new).items():
        if len(names) == len(earlier[pattern]):
            counterparts |= zip(names, earlier[pattern], strict=True)
    kept = {
        name: old[counterparts[name]]
        for name, tensor in new.items()
        if name in counterparts and old[counterparts[name]].shape == tensor.shape
    }
    model.load_state_dict(kept, strict=False)
    if new and not kept:
        log.warning("No tensor of init_from fits this model, so only its scaling is kept.")
        return False
    fresh = listed(name for name in new if name not in kept)
    log.info(f"Kept {len(kept)} of {counted(len(new), 'tensor')}: {listed(kept)}. New: {fresh}.")
    return len(kept) == len(new)


def _by_pattern(names: Iterable[str]) -> dict[str, list[str]]:
    patterns = defaultdict(list)
    for name in names:
        patterns[re.sub(r"\b\d+\b", "#", name)].append(name)
    return patterns
