"""Where a run starts from: nothing, or its own checkpoint. `fine_tuning` adds a trained model."""

from typing import Any

import torch

from trainrig.config.factory import code_of, require_trust
from trainrig.config.overrides import differences
from trainrig.config.schema import STEP_KEYS, TrainConfig
from trainrig.data import Loader
from trainrig.data.recipe import Recipe
from trainrig.errors import ConfigError, DataError
from trainrig.predictor import Predictor, storage
from trainrig.predictor.storage import use_saved_code
from trainrig.runs.folder import Folder
from trainrig.runs.inventory import RecordInventory, account, changed_feedback
from trainrig.training import fit
from trainrig.training.preparation import completed

HARMLESS = (
    *("runs_dir", "run_dir", "report", "trust", "logger", "feedback"),
    *("trainer.keep_checkpoints", "trainer.resident_gb", "trainer.log_every_steps"),
    *("trainer.checkpoint_every_steps", "trainer.checkpoint_every_seconds"),
    *(f"data_loader.args.{key}" for key in ("data_dir", "paths", "num_workers")),
    *(f"data_loader.args.{key}" for key in ("start_method", "cache", "cache_gb", "allow_leaks")),
)
"""Options that do not change a result. Data, splits and feedback are checked by their content."""
CHANGEABLE = (
    *("trainer.epochs", "trainer.early_stopping"),
    *("trainer.devices", "trainer.threads", "trainer.accelerator", "trainer.compile"),
)


class Start:
    """A run that starts from nothing. Its methods are called in this order."""

    checkpoint: dict[str, Any] | None = None

    def settle(self, config: TrainConfig) -> TrainConfig:
        """Return the config, checked and complete. No data is read."""
        return completed(config)

    def recipe(self, opened: Loader) -> Recipe | None:
        """Return the recipe that prepares the records, or None if it is to be fitted."""
        return None

    def predictor(
        self, config: TrainConfig, loader: Loader, device: torch.device
    ) -> tuple[TrainConfig, Predictor]:
        """Return the final config, and the predictor as it is before the next step."""
        predictor = fit.new_predictor(config, loader, device)
        describe_origin(predictor, config, loader.source.synthetic)
        return config, predictor

    def notes(self, config: TrainConfig, loader: Loader) -> dict[str, Any]:
        """Return what the record of the run should say of its start."""
        return {}


class Resumed(Start):
    """A run that goes on from its newest checkpoint, with the same config and the same data."""

    checkpoint: dict[str, Any]

    def __init__(self, run: Folder, checkpoint: dict[str, Any]) -> None:
        self.run, self.checkpoint = run, checkpoint

    def settle(self, config: TrainConfig) -> TrainConfig:
        ignored = HARMLESS if "optimizer" in self.checkpoint else HARMLESS + STEP_KEYS
        self.changed = _changed_options(self.run, config, ignored)
        if config.trust:
            use_saved_code(self.run.path / "model")
        else:
            require_trust(self.checkpoint["predictor"], self.run.path)
        self._is_fine_tuned = config.init_from is not None
        loader = config.data_loader.with_args(**self.run.own_data)
        return config.model_copy(update={"data_loader": loader})

    def recipe(self, opened: Loader) -> Recipe | None:
        stored = self.checkpoint["predictor"]["recipe"]
        return Recipe.from_json(stored) if self._is_fine_tuned else None

    def predictor(
        self, config: TrainConfig, loader: Loader, device: torch.device
    ) -> tuple[TrainConfig, Predictor]:
        _require_same_data(self.run, loader)
        predictor = storage.restore(self.checkpoint["predictor"], self.checkpoint["tensors"])
        storage.warn_of_changed_code(predictor)
        spec = config.data_loader.with_args(**loader.args_for_other_data())
        predictor.specs["data_loader"] = spec
        if config.feedback:  # The file may have moved, like the data.
            predictor.about["feedback"] = config.feedback
        if self._is_fine_tuned and self.checkpoint.get("has_yet_to_adapt"):
            fit.adapt_model(predictor, loader)
        return config, predictor

    def notes(self, config: TrainConfig, loader: Loader) -> dict[str, Any]:
        return {"changed": self.changed}


def describe_origin(predictor: Predictor, config: TrainConfig, synthetic: bool) -> None:
    """Note in a new predictor how it was trained."""
    predictor.about = {"synthetic": synthetic, "threads": config.trainer.threads}
    if config.feedback:
        predictor.about["feedback"] = config.feedback
    if code := code_of(storage.describe(predictor)):
        predictor.about["code"] = code


def _is_among(key: str, keys: tuple[str, ...]) -> bool:
    return any(f"{key}.".startswith(f"{known}.") for known in keys)


def _changed_options(
    run: Folder, config: TrainConfig, ignored: tuple[str, ...]
) -> dict[str, tuple[Any, Any]]:
    """Return the changes that can affect the result. Raises `ConfigError` for a forbidden one."""
    before = TrainConfig.parse(run.record["config"]).model_dump(mode="json")
    changes = differences(before, config.model_dump(mode="json"))
    changes = {key: change for key, change in changes.items() if not _is_among(key, ignored)}
    for key, (old, new) in changes.items():
        if not _is_among(key, CHANGEABLE):
            raise ConfigError(
                f"the run has {old}, and cannot be resumed with {new}. To train on from its model "
                f"with other options, use init_from={run.path}.",
                key,
            )
        if key == "trainer.epochs" and new < old:
            raise ConfigError(f"the run has {old}; resume can raise that, but not lower it.", key)
    return changes


def _require_same_data(run: Folder, loader: Loader) -> None:
    stored = RecordInventory.read(run)
    changes = changed_feedback(run.record["data"], account(loader))
    if changes := changes + stored.changes_in(RecordInventory.of(loader, stored.row_hash)):
        raise DataError(
            f"The data differs from what the run began with: {'; '.join(changes)}. To train on "
            f"from its model with the data as it is now, use init_from={run.path}."
        )
