"""Turning `model=auto` into plain options, before a training starts."""

import logging
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

from trainrig.config.compose import Composition, UserSettings, asks_for_plan
from trainrig.config.factory import build, find_class, require_trust
from trainrig.config.layers import flatten, lay_over
from trainrig.config.overrides import nested
from trainrig.config.schema import TrainConfig
from trainrig.data import Loader
from trainrig.formatting import listed
from trainrig.predictor import storage
from trainrig.tasks import Anomaly, Task
from trainrig.terminal import log
from trainrig.training.preparation import Draft
from trainrig.training.rules import Facts, choose, reading_args

MOST_SHOWN = 40


def choices_to_plan_for(config: TrainConfig, composition: Composition) -> UserSettings | None:
    """Return what the user chose, if the rest is for `model=auto` to choose.

    That is also so where only a preset chose a network, and the task needs a detector.
    """
    users = UserSettings(composition)
    if asks_for_plan(config.model_dump()):
        return users
    if config.task.module != "trainrig.tasks":  # Other code is not imported before it is trusted.
        return None
    needs_detector = issubclass(find_class(config.task, Task, "task"), Anomaly)
    return users if needs_detector and "model" not in users else None


def planned(config: TrainConfig, users: UserSettings) -> tuple[TrainConfig, Draft]:
    """Apply the rules to the data, and print what they chose. Return the opened data too."""
    trained = storage.read_description(config.init_from) if config.init_from else None
    if trained and not config.trust:
        require_trust(trained, Path(str(config.init_from)))
    spec = config.data_loader.with_args(**reading_args(config, users))
    with _held_warnings() as warnings:
        loader = build(spec, Loader, "data_loader", offered={"seed": config.seed})
        plan = choose(Facts(config, users, loader, trained))
    chosen = reduce(lay_over, (nested(*entry) for entry in plan.settings.items()), {})
    if trained:
        chosen["model"] = trained["model"]
        chosen.pop("scaling", None)
    result = users.over(chosen).settings()
    _show(plan.reason, flatten(chosen), flatten(result))
    return TrainConfig.parse(result | {"trust": config.trust}), Draft(spec, loader, warnings)


def _show(reason: str, chosen: Mapping[str, Any], final: Mapping[str, Any]) -> None:
    shown = {k: v for k, v in chosen.items() if not k.endswith(".module") and "${" not in str(v)}
    kept = [f"{k}={_in_brief(v)}" for k, v in shown.items() if k in final and final[k] == v]
    lines = textwrap.wrap(listed(kept, MOST_SHOWN), 96, break_long_words=False)
    log.info("\n  ".join([f"model=auto chose, for {reason}:", *lines]))
    if replaced := [key for key, value in shown.items() if final.get(key) != value]:
        log.info(f"  Your own settings replace its {listed(replaced)}.")


def _in_brief(value: Any) -> str:
    """A list of plug-ins is shown by their types; `config.yaml` has the rest."""
    if isinstance(value, list):
        types = [entry["type"] for entry in value if isinstance(entry, dict) and "type" in entry]
        return f"[{','.join(dict.fromkeys(types) or map(_in_brief, value))}]"
    return "null" if value is None else str(value).lower() if type(value) is bool else str(value)


@contextmanager
def _held_warnings() -> Iterator[list[str]]:
    """Collect warnings and show none, since the plan may open the data in another way."""
    held: list[str] = []

    def is_shown(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            held.append(record.getMessage())
        return record.levelno < logging.WARNING

    log.addFilter(is_shown)
    try:
        yield held
    finally:
        log.removeFilter(is_shown)
