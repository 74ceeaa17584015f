"""What a plug-in logger is told besides the curves: the settings, the scores and the ending."""

import json
from contextlib import suppress
from typing import Any, Self

from lightning_fabric.loggers import Logger, TensorBoardLogger

from trainrig.config.factory import build
from trainrig.config.layers import flatten
from trainrig.config.schema import Spec
from trainrig.runs.folder import Folder


class Tracking:
    """A run's logger, from before its first step until `run.json` tells how the run has ended."""

    def __init__(self, spec: Spec | None, folder: Folder) -> None:
        self.spec, self.folder = spec, folder
        self.logger: Logger | None = None

    def start(self) -> Logger | None:
        if self.spec:
            offered = {"root_dir": str(self.folder.path), "name": "logs", "version": ""}
            self.logger = build(self.spec, Logger, "logger", offered=offered)
            if not isinstance(self.logger, TensorBoardLogger):
                with suppress(NotImplementedError):  # As Fabric's CSVLogger raises.
                    self.logger.log_hyperparams(self._settings())
        return self.logger

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self.logger:
            self._finish(self.logger)

    def _finish(self, logger: Logger) -> None:
        record = self.folder.record
        is_finished = record["status"] == "finished"
        # The kept epoch's validation scores have names of their own, so as not to bend the curves.
        scores = {
            f"{split if split == 'test' else f'best_{split}'}/{name}": value
            for split, found in (record["scores"].items() if is_finished else ())
            for name, value in found["metrics"].items()
            if value is not None
        }
        step = max((line["step"] for line in self.folder.history), default=0)
        if isinstance(logger, TensorBoardLogger):
            # Its table takes the settings only once, together with the scores.
            logger.log_hyperparams(self._settings(), scores, step)
        elif scores:
            logger.log_metrics(scores, step)
        logger.finalize("success" if is_finished else "failed")

    def _settings(self) -> dict[str, Any]:
        """By dotted key. The logger's own are left out, since they may hold a password."""
        config = {
            key: value for key, value in self.folder.record["config"].items() if key != "logger"
        }
        return {
            key: value if isinstance(value, str | int | float) else json.dumps(value)
            for key, value in flatten(config).items()
        }
