"""A config's callbacks: building them, and their part of a checkpoint."""

import io
import pickle
from collections.abc import Mapping
from typing import Any

import torch

from trainrig.callbacks import Callback
from trainrig.config.factory import build
from trainrig.config.schema import Spec
from trainrig.errors import ConfigError
from trainrig.formatting import listed
from trainrig.terminal import log


def build_callbacks(specs: Mapping[str, Spec]) -> dict[str, Callback]:
    callbacks = {name: build(spec, Callback, f"callbacks.{name}") for name, spec in specs.items()}
    hooks = [member for member in vars(Callback) if member.startswith("on_")]
    for name, callback in callbacks.items():
        if unknown := [m for m in dir(callback) if m.startswith("on_") and m not in hooks]:
            log.warning(
                f"The callback '{name}' has {listed(unknown)}, which the loop never calls. "
                f"The hooks are: {listed(hooks)}."
            )
    return callbacks


def states_of(callbacks: Mapping[str, Callback]) -> dict[str, Any]:
    """Return each callback's state, after checking that a resume could load it."""
    states = {name: callback.state_dict() for name, callback in callbacks.items()}
    for name, state in states.items():
        content = io.BytesIO()
        try:
            torch.save(state, content)
            content.seek(0)
            torch.load(content, map_location="cpu", weights_only=True)
        except (pickle.PickleError, TypeError, AttributeError) as error:
            raise ConfigError(
                "a checkpoint cannot hold its state_dict(). Use tensors and plain Python values, "
                "and no NumPy values or other objects.",
                f"callbacks.{name}",
            ) from error
    return states
