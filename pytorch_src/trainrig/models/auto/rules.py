"""The rules of `model=auto`. They may change between releases, since a run stores their result."""

import math
from typing import Any

from trainrig.config.layers import flatten
from trainrig.data.field import TEXT
from trainrig.errors import ConfigError
from trainrig.formatting import counted
from trainrig.models.auto.facts import Facts, Plan
from trainrig.models.auto.potential import potential
from trainrig.models.auto.volumes import volumes
from trainrig.models.rocket import MOST_IN_MEMORY
from trainrig.transforms import fill_for

RESPONSES = 5 * 10**9
"""Kernels times positions times records, at most: the work of one pass over the series."""
ROWS_SEEN = 8 * 10**6
"""Records times epochs, for a large table."""
SOLVED_TASKS = ("Classification", "Regression", "Multi")
STEP_KEYS = (
    *("optimizer", "lr_scheduler", "callbacks", "trainer.epochs", "trainer.early_stopping"),
    *("model.args.train_head", "data_loader.args.augment"),
)


def choose(facts: Facts) -> Plan:
    """Pick the rule by what the inputs are."""
    if not facts.task.needs_model:
        return no_model(facts)
    levels = {field.level for field in facts.inputs}
    if "voxel" in levels:
        return volumes(facts)
    if "edge" in levels and hasattr(facts.loader, "graph_sizes"):
        return potential(facts)
    if levels - {"record", "row"}:
        raise ConfigError("auto has no rule for these inputs. Leave it to the preset.", "model")
    return series(facts) if "row" in levels else table(facts)


def no_model(facts: Facts) -> Plan:
    """For a task that fits itself, and scores each training record by a refit without it."""
    identity = {"module": "torch.nn", "type": "Identity", "args": {}}
    settings: dict[str, Any] = {"model": identity, "trainer.threads": 1}
    is_tested = facts.records("test") or facts.config.task.args.get("normal")
    if facts.records() < 1000 and is_tested and not _splits_with_care(facts):
        settings["data_loader.args.validation_split"] = 0
    return Plan(f"the task {facts.task.__name__}, which needs no network", settings)


def series(facts: Facts) -> Plan:
    """Rocket, with as many kernels and positions as a fixed amount of work allows."""
    fields = [field for field in facts.inputs if field.level == "row"]
    records = facts.records() + facts.records("val")
    channels = sum(field.channel_count for field in fields)
    reason = f"{counted(records, 'record')} of {counted(channels, 'channel')}"
    if any(len(field.shape) > 2 for field in fields):
        return Plan(f"{reason} as images", {"model": _model("FCN"), "trainer.epochs": 100})

    kernels = 8192 if records <= 300 else 4096 if records <= 1200 else 3072
    kernels = kernels if facts.records() <= MOST_IN_MEMORY else 1536
    positions = _within(RESPONSES // (max(records + facts.records("test"), 1) * kernels), 256, 2048)
    # Least squares stands in for the loss of our own plain tasks, unless steps are asked for.
    takes_steps = (
        facts.task.__name__ not in SOLVED_TASKS
        or bool(facts.config.task.args.get("loss"))
        or any(key in facts.set_by_user for key in STEP_KEYS)
    )
    model = _model("Rocket", kernels=kernels, positions=positions, train_head=takes_steps)
    settings = {"model": model, **_any_cell(facts)}
    if records <= MOST_IN_MEMORY:
        settings["trainer.threads"] = 1  # The work comes in pieces too small to share.
    if takes_steps:
        settings |= {"optimizer.args.lr": 2e-4, "trainer.epochs": 100, "trainer.early_stopping": 20}
    elif records < (1000 if facts.records("test") else 200) and not _needs_validation(facts):
        settings["data_loader.args.validation_split"] = 0  # Leave-one-out does its job.
    return Plan(reason, settings)


def table(facts: Facts) -> Plan:
    """TabM, larger and with finer bins for more records, and with less for each of many columns."""
    records = facts.records()
    columns = sum(math.prod(size or 1 for size in field.shape) for field in facts.inputs) or 1
    batch_size = _within(2 ** round(math.log2(records / 20 + 1)), 64, 512)
    epochs = _within(ROWS_SEEN // max(records, 1), 10, 250)
    if "trainer.epochs" in facts.set_by_user:
        epochs = facts.config.trainer.epochs
    model = _model(
        "TabM",
        hidden=[128, 128] if records < 2000 else [192, 192, 192],
        embedding=_within(512 // columns, 2, 8 if records < 2000 else 16),
        bins=_within(min(records // 100, 4096 // columns), 8, 64),
    )
    adamw = {"lr": 4e-3 if records < 4000 else 6e-3, "weight_decay": 0.05, "betas": [0.9, 0.99]}
    schedule = {"max_lr": "${optimizer.args.lr}", "pct_start": 0.12, "cycle_momentum": False}
    return Plan(
        f"{counted(records, 'training record')} of {counted(columns, 'column')}",
        {
            "model": model,
            **_any_cell(facts),
            "data_loader.args.batch_size": batch_size,
            "optimizer": {"module": "torch.optim", "type": "AdamW", "args": adamw},
            "lr_scheduler": {"module": "torch.optim.lr_scheduler", "type": "OneCycleLR"},
            "lr_scheduler.interval": "step",
            "lr_scheduler.args": schedule,
            "callbacks.average": {"type": "EMA", "args": {"decay": 0.99}},
            "trainer.epochs": epochs,
            "trainer.early_stopping": max(epochs // 3, 10),
        },
    )


def _within(value: int, low: int, high: int) -> int:
    return min(max(value, low), high)


def _any_cell(facts: Facts) -> dict[str, Any]:
    """Settings with which a column may have empty cells, and categories that training lacks."""
    scalars = [field for field in facts.inputs if not field.shape]
    settings: dict[str, Any] = {}
    if any(field.dtype == TEXT for field in scalars):
        settings["scaling.text_inputs"] = "open_category"
    if facts.loader_takes("exclude"):  # Its `fill_missing` is for columns, not for curves.
        settings["data_loader.args.fill_missing"] = True
    elif columns := [field for field in scalars if field.name in facts.loader.source.columns]:
        given = facts.config.data_loader.args.get("transforms") or []
        fills = [fill_for(field.name, field.dtype == TEXT).model_dump() for field in columns]
        settings["data_loader.args.transforms"] = [*given, *fills]
    return settings


def _splits_with_care(facts: Facts) -> bool:
    """Whether the data marks validation records, or the user says how to draw them."""
    marks = facts.loader.source.own_split()
    splitting = ("folds", "split_by", "split_in_order", "stratify")
    return (marks is not None and bool((marks == "val").any())) or any(
        f"data_loader.args.{key}" in facts.set_by_user for key in splitting
    )


def _needs_validation(facts: Facts) -> bool:
    """Whether there are validation records by design, or the user asks for what takes them."""
    return (
        _splits_with_care(facts)
        or bool(facts.config.model.args)  # Whoever tunes needs a score to go by.
        or any(
            key.endswith(("coverage", "false_alarm_rate")) and value
            for key, value in flatten(facts.config.task.args).items()
        )
    )


def _model(name: str, **args: Any) -> dict[str, Any]:
    return {"module": "trainrig.models", "type": name, "args": args}
