"""What may differ between a run and its continuation."""

from typing import Any

from trainrig.config.layers import differences
from trainrig.config.schema import TrainConfig
from trainrig.data import Loader
from trainrig.errors import ConfigError, DataError
from trainrig.runs.folder import Folder
from trainrig.runs.inventory import RecordInventory

HARMLESS = (
    *("runs_dir", "run_dir", "report", "trust", "logger"),
    *("trainer.keep_checkpoints", "trainer.resident_gb", "trainer.log_every_steps"),
    *("trainer.checkpoint_every_steps", "trainer.checkpoint_every_seconds"),
    *(f"data_loader.args.{key}" for key in ("data_dir", "paths", "num_workers")),
    *(f"data_loader.args.{key}" for key in ("start_method", "cache", "cache_gb")),
)
"""Settings that do not change a result. Data that has moved is checked by its content."""
CHANGEABLE = (
    *("trainer.epochs", "trainer.early_stopping"),
    *("trainer.devices", "trainer.threads", "trainer.accelerator", "trainer.compile"),
)


def is_among(key: str, keys: tuple[str, ...]) -> bool:
    return any(f"{key}.".startswith(f"{known}.") for known in keys)


def changed_settings(run: Folder, config: TrainConfig) -> dict[str, tuple[Any, Any]]:
    """The changes that can affect the result. Raises `ConfigError` for one that is not allowed."""
    before = TrainConfig.parse(run.record["config"]).model_dump(mode="json")
    changes = differences(before, config.model_dump(mode="json"))
    changes = {key: change for key, change in changes.items() if not is_among(key, HARMLESS)}
    for key, (old, new) in changes.items():
        if not is_among(key, CHANGEABLE):
            raise ConfigError(
                f"the run has {old}, and cannot be resumed with {new}. To train on from its model "
                f"with other settings, use init_from={run.path}.",
                key,
            )
        if key == "trainer.epochs" and new < old:
            raise ConfigError(f"the run has {old}; resume can raise that, but not lower it.", key)
    return changes


def require_same_data(run: Folder, loader: Loader) -> None:
    stored = RecordInventory.read(run)
    if changes := stored.changes_in(RecordInventory.of(loader, stored.row_hash)):
        raise DataError(
            f"The data differs from what the run began with: {'; '.join(changes)}. To train on "
            f"from its model with the data as it is now, use init_from={run.path}."
        )
