"""Turning the short keys and `model=auto` into plain options, before a training starts."""

import logging
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

from trainrig import survey
from trainrig.config.compose import Composition, UserSettings, asks_for_plan
from trainrig.config.factory import build, find_class, require_trust
from trainrig.config.overrides import flatten, lay_over, nested
from trainrig.config.schema import Spec, TrainConfig
from trainrig.data import Loader
from trainrig.formatting import listed
from trainrig.monitoring.feedback import Feedback
from trainrig.predictor import storage
from trainrig.tasks import Anomaly, Task
from trainrig.terminal import log
from trainrig.training.preparation import Draft
from trainrig.training.rules import Facts, choose, reading_args

MOST_SHOWN = 40


def choices_to_plan_for(config: TrainConfig, composition: Composition) -> UserSettings | None:
    """Return what the user chose, if the rest follows from the data or is for `model=auto`."""
    users = UserSettings(composition)
    return users if composition.follows_data or _needs_plan(config, users) else None


def _needs_plan(config: TrainConfig, users: UserSettings) -> bool:
    """Whether the model is `auto`, or only a preset chose a network where a detector is needed."""
    if asks_for_plan(config.model_dump()):
        return True
    if config.task.module != "trainrig.tasks":  # Other code is not imported before it is trusted.
        return False
    return issubclass(find_class(config.task, Task, "task"), Anomaly) and "model" not in users


def opened(composition: Composition) -> tuple[Composition, Draft]:
    """Open the data, and print the options that follow from it. Return those and the loader."""
    config, users = TrainConfig.parse(composition.settings()), UserSettings(composition)
    args = reading_args(config, users) if _needs_plan(config, users) else {}
    survey.show(shown := composition.findings)
    draft = _draft(config.data_loader.with_args(**args), config.seed)
    # The task may follow from a target that only the feedback has. A curve is never that.
    source, targets = draft.loader.source, draft.loader.options.target_names
    if config.feedback and all(n in source.columns or n not in source.fields for n in targets):
        with _held_warnings(list(draft.warnings)) as warnings:
            Feedback.of_training(config).apply_to(draft.loader)
        draft = replace(draft, warnings=warnings)
    if composition.follows_data:
        composition = survey.after_opening(composition, draft.loader)
    survey.show(composition.findings[len(shown) :])
    return composition, draft


def _draft(spec: Spec, seed: int) -> Draft:
    with _held_warnings([]) as warnings:
        return Draft(spec, build(spec, Loader, "data_loader", offered={"seed": seed}), warnings)


def planned(config: TrainConfig, users: UserSettings) -> tuple[TrainConfig, Draft]:
    """Settle all that the data decides, and print what was chosen. Return the opened data too."""
    trained = storage.read_description(config.init_from) if config.init_from else None
    trust = {"trust": config.trust}
    if trained and not config.trust:
        require_trust(trained, Path(str(config.init_from)))
    composition, draft = opened(users.composition)
    config, users = TrainConfig.parse(composition.settings() | trust), UserSettings(composition)
    if not _needs_plan(config, users):
        return config, draft
    # The inputs of a format with any fields are known only now. Opening such data reads no record.
    names = {key: config.data_loader.args.get(key) for key in ("inputs", "target")}
    if any(draft.spec.args.get(key) != value for key, value in names.items()):
        draft = _draft(draft.spec.with_args(**names), config.seed)
    with _held_warnings(list(draft.warnings)) as warnings:
        plan = choose(Facts(config, users, draft.loader, trained))
    chosen = reduce(lay_over, (nested(*entry) for entry in plan.settings.items()), {})
    if trained:
        chosen["model"] = trained["model"]
        chosen.pop("scaling", None)
    result = users.over(chosen).settings()
    _show(plan.reason, flatten(chosen), flatten(result))
    return TrainConfig.parse(result | trust), replace(draft, warnings=warnings)


def _show(reason: str, chosen: Mapping[str, Any], final: Mapping[str, Any]) -> None:
    shown = {k: v for k, v in chosen.items() if not k.endswith(".module") and "${" not in str(v)}
    kept = [f"{k}={_in_brief(v)}" for k, v in shown.items() if k in final and final[k] == v]
    lines = textwrap.wrap(listed(kept, MOST_SHOWN), 96, break_long_words=False)
    log.info("\n  ".join([f"model=auto chose, for {reason}:", *lines]))
    if replaced := [key for key, value in shown.items() if final.get(key) != value]:
        log.info(f"  Your own options replace its {listed(replaced)}.")


def _in_brief(value: Any) -> str:
    """A list of plug-ins is shown by their types; `config.yaml` has the rest."""
    if isinstance(value, list):
        types = [entry["type"] for entry in value if isinstance(entry, dict) and "type" in entry]
        return f"[{','.join(dict.fromkeys(types) or map(_in_brief, value))}]"
    return "null" if value is None else str(value).lower() if type(value) is bool else str(value)


@contextmanager
def _held_warnings(held: list[str]) -> Iterator[list[str]]:
    """Add warnings to `held` and show none, since the plan may open the data in another way."""

    def is_shown(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            held.append(record.getMessage())
        return record.levelno < logging.WARNING

    log.addFilter(is_shown)
    try:
        yield held
    finally:
        log.removeFilter(is_shown)
