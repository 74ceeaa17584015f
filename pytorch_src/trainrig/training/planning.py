"""Turning `model=auto` into plain settings, before a training starts."""

import logging
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

from trainrig.compute.ranks import joined
from trainrig.config.compose import Composition, UserSettings
from trainrig.config.factory import build, find_class, require_trust
from trainrig.config.layers import flatten, lay_over
from trainrig.config.schema import TrainConfig
from trainrig.data import Loader
from trainrig.formatting import listed
from trainrig.models.auto.facts import Facts
from trainrig.models.auto.rules import choose
from trainrig.predictor import saving
from trainrig.tasks import Task
from trainrig.terminal import log

MOST_SHOWN = 40


def has_needless_model(config: TrainConfig, composition: Composition) -> bool:
    """Whether a preset chose a network for a task that needs none. A plan then replaces it."""
    if config.task.module != "trainrig.tasks":  # Other code is not imported before it is trusted.
        return False
    task = find_class(config.task, Task, "task")
    return not task.needs_model and "model" not in UserSettings(composition)


def planned(composition: Composition) -> Composition:
    """Apply the rules to the data that `composition` names, and print what they chose."""
    config, users = TrainConfig.parse(composition.settings()), UserSettings(composition)
    trained = saving.read_description(config.init_from) if config.init_from else None
    if trained and not config.trust:
        require_trust(trained, Path(str(config.init_from)))
    with joined():  # Every rank makes the same plan, and the first prints it.
        with _without_warnings():
            offered = {"seed": config.seed}
            loader = build(config.data_loader, Loader, "data_loader", offered=offered)
            plan = choose(Facts(config, users, loader, trained))
        chosen = reduce(lay_over, (_nested(*entry) for entry in plan.settings.items()), {})
        if trained:
            chosen["model"] = trained["model"]
            chosen.pop("scaling", None)
        result = users.over(chosen)
        _show(plan.reason, flatten(chosen), flatten(result.settings()))
    return result


def _nested(key: str, value: Any) -> dict[str, Any]:
    return reduce(lambda inner, name: {name: inner}, reversed(key.split(".")), value)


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
def _without_warnings() -> Iterator[None]:
    """The loader is opened again with the plan, and gives its warnings then."""

    def is_news(record: logging.LogRecord) -> bool:
        return record.levelno < logging.WARNING

    log.addFilter(is_news)
    try:
        yield
    finally:
        log.removeFilter(is_news)
