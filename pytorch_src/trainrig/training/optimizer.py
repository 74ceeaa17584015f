"""The optimizer: which parameters it trains, with which settings, and its step."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.optim import Adam, AdamW, Optimizer
from torch.optim.adam import adam

from trainrig.config.factory import build
from trainrig.config.schema import OptimizerSpec
from trainrig.errors import ConfigError
from trainrig.formatting import suggestion
from trainrig.predictor import Predictor


def freeze(predictor: Predictor, patterns: Sequence[str]) -> None:
    for parameter in _matching(predictor, patterns, "trainer.freeze"):
        parameter.requires_grad_(False)
    if patterns and not any(parameter.requires_grad for parameter in predictor.parameters()):
        raise ConfigError("this leaves no parameter to train.", "trainer.freeze")


def frozen_norms(predictor: Predictor, patterns: Sequence[str]) -> list[nn.Module]:
    """Return the frozen normalisation layers, whose running statistics must stay as they are."""
    frozen = set(_matching(predictor, patterns, "trainer.freeze"))
    return [
        layer
        for layer in predictor.modules()
        if isinstance(layer, nn.modules.batchnorm._NormBase)
        and layer.affine
        and frozen.issuperset(layer.parameters())
    ]


def build_optimizer(predictor: Predictor, spec: OptimizerSpec) -> Optimizer:
    """Build an optimizer whose first group holds the parameters that `spec.groups` leave.

    A parameter goes to the first of `spec.groups` that matches it. Any group may be empty.
    """
    left = [parameter for parameter in predictor.parameters() if parameter.requires_grad]
    groups: list[dict[str, Any]] = []
    for place, group in enumerate(spec.groups):
        matched = set(_matching(predictor, group.match, f"optimizer.groups.{place}.match"))
        groups.append({"params": [p for p in left if p in matched], **group.settings})
        left = [parameter for parameter in left if parameter not in matched]
    # Not every optimizer takes groups, so a plain list goes where it will do.
    given = left if left and not groups else [{"params": left}, *groups]
    optimizer = build(spec, Optimizer, "optimizer", given)
    for place, group in enumerate(spec.groups):
        for name, value in group.settings.items():
            _check_setting(optimizer, name, value, f"optimizer.groups.{place}.{name}")
    return optimizer


def is_fused_adam(optimizer: Optimizer) -> bool:
    return type(optimizer) in (Adam, AdamW) and all(
        group["fused"] and not group["amsgrad"] for group in optimizer.param_groups
    )


@torch.no_grad()
def step_fused_adam(optimizer: Optimizer) -> None:
    """Do what `optimizer.step()` does, without its hooks and checks: a tenth of a small step."""
    groups = optimizer.param_groups
    moving = [[p for p in group["params"] if p.grad is not None] for group in groups]
    states = [[optimizer.state[parameter] for parameter in own] for own in moving]
    if not all(map(all, states)):  # The optimizer makes a parameter's state at its first step.
        optimizer.step()
        return
    for group, parameters, own in zip(groups, moving, states, strict=True):
        adam(
            parameters,
            [parameter.grad for parameter in parameters],
            [state["exp_avg"] for state in own],
            [state["exp_avg_sq"] for state in own],
            [],
            [state["step"] for state in own],
            fused=True,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=group["maximize"],
            decoupled_weight_decay=group["decoupled_weight_decay"],
        )


def _check_setting(optimizer: Optimizer, name: str, value: Any, key: str) -> None:
    """An optimizer checks its own arguments, but takes any key and value in a group."""
    if name not in optimizer.defaults:
        advice = suggestion(name, optimizer.defaults)
        raise ConfigError(f"{type(optimizer).__name__} has no such setting. {advice}", key)
    numbers = (int, float)
    if type(optimizer.defaults[name]) in numbers and not (type(value) in numbers and value >= 0):
        raise ConfigError(f"got {value!r}, but expected a number of at least 0.", key)


def _matching(predictor: Predictor, patterns: Sequence[str], key: str) -> list[nn.Parameter]:
    """The model's parameters go by their own names, and the task's by `task.<name>`."""
    named = [
        *predictor.model.named_parameters(remove_duplicate=False),
        *predictor.task.named_parameters("task"),
    ]
    found = []
    for pattern in patterns:
        matches = [parameter for name, parameter in named if fnmatchcase(name, pattern)]
        if not matches:
            layers = [f"{name.rpartition('.')[0]}.*" if "." in name else name for name, _ in named]
            raise ConfigError(
                f"'{pattern}' matches no parameter. {suggestion(pattern, layers)}", key
            )
        found += matches
    return found
