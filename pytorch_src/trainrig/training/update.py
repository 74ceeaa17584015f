"""One optimizer step, on Lightning Fabric: precision, accumulation, clipping and DDP."""

import logging
import struct
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from lightning_fabric import Fabric
from lightning_fabric.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning_fabric.strategies import DDPStrategy, SingleDeviceStrategy
from torch import nn

from trainrig.compute.ranks import Ranks
from trainrig.config.factory import build
from trainrig.config.schema import TrainConfig
from trainrig.data import Batch
from trainrig.predictor import Predictor

SCHEDULED = ("lr", "momentum", "betas")


class Updater:
    """Makes the same update from a step's batches however many ranks share them."""

    def __init__(self, predictor: Predictor, config: TrainConfig, ranks: Ranks) -> None:
        self.predictor, self.ranks, self.seed = predictor, ranks, config.seed
        self.task = predictor.task
        self._as_tensor = cache(partial(torch.tensor, device=predictor.device))
        self.clip = config.trainer.gradient_clip
        self.parameters = [p for p in predictor.parameters() if p.requires_grad]
        self.optimizer = build(
            config.optimizer, torch.optim.Optimizer, "optimizer", self.parameters
        )

        device = predictor.device
        self.generator = (
            torch.cuda.default_generators[device.index]
            if device.type == "cuda"
            else torch.default_generator
        )
        if config.trainer.compile:
            predictor.model.compile()
        self.fabric = _fabric(device, str(config.trainer.precision), ranks)
        self.precision = self.fabric.strategy.precision
        # With nothing for them to do, Fabric's wrappers would add a tenth to a small model's step.
        self.is_plain = ranks.count == 1 and str(config.trainer.precision).startswith("32")
        self.forward: Any = predictor.forward
        self.stepper: Any = self.optimizer
        if not self.is_plain:
            self.forward, self.stepper = self.fabric.setup(predictor, self.optimizer)

    def find_gradients(
        self, step: int, plan: Sequence[np.ndarray], batches: Iterator[Batch]
    ) -> tuple[float, float]:
        """This rank's summed loss and count. `batches` yields its `share_of` each of `plan`."""
        # Seeded anew at each step, dropout needs no saved state to resume.
        self.generator.manual_seed(zlib.crc32(struct.pack("<3q", self.seed, step, self.ranks.rank)))
        for parameter in self.parameters:
            parameter.grad = None
        weight = self.ranks.count / sum(map(len, plan))  # DDP averages over the ranks.
        total = count = 0.0
        for indices in plan:
            batch = next(batches)
            share = len(range(self.ranks.rank, len(indices), self.ranks.count))
            if self.is_plain and share > 1:
                loss, loss_count = self.task.loss(self.forward(batch), batch)
                loss.backward(self._as_tensor(weight))
            else:
                with self._syncing(indices is plan[-1]), self._normalising(share):
                    loss, loss_count = self.task.loss(self.forward(batch), batch)
                    self.fabric.backward(loss * (weight if share else 0.0))
            if share:
                total, count = total + loss.item(), count + loss_count
        return total, count

    def apply(self, records: int, count: float) -> None:
        """Take the step. The gradients are per record so far, and should be per `count`."""
        if count and count != records:
            for parameter in self.parameters:
                if parameter.grad is not None:
                    parameter.grad *= records / count
        if self.clip:
            if scaler := getattr(self.precision, "scaler", None):
                scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.parameters, self.clip)
        self.stepper.step()

    def state(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.state_dict(), "precision": self.precision.state_dict()}

    def load_state(self, state: dict[str, Any]) -> None:
        """What the schedule has set by now stays as it is."""
        groups = self.optimizer.param_groups
        scheduled = [{key: group[key] for key in SCHEDULED if key in group} for group in groups]
        self.optimizer.load_state_dict(state["optimizer"])
        for group, values in zip(self.optimizer.param_groups, scheduled, strict=True):
            group.update(values)
        if state["precision"]:
            self.precision.load_state_dict(state["precision"])

    def _syncing(self, is_last: bool) -> Any:
        if is_last or self.ranks.count == 1:
            return nullcontext()
        return self.fabric.no_backward_sync(self.forward)

    def _normalising(self, records: int) -> Any:
        return nullcontext() if records > 1 else _running_statistics(self.predictor)


@contextmanager
def _running_statistics(module: nn.Module) -> Iterator[None]:
    """One record has no batch statistics, and a stand-in must leave the running ones alone."""
    kind = nn.modules.batchnorm._NormBase
    norms = [part for part in module.modules() if isinstance(part, kind) and part.training]
    for norm in norms:
        norm.eval()
    yield
    for norm in norms:
        norm.train()


def _fabric(device: torch.device, precision: str, ranks: Ranks) -> Fabric:
    logging.getLogger("lightning_fabric").setLevel(logging.WARNING)
    # DDP regroups its gradients after a process's first step, which would change the order of
    # sums after a resume. Looking for unused parameters turns that off.
    several = ranks.count > 1
    fabric = Fabric(
        accelerator=device.type,
        devices=ranks.local_count,
        num_nodes=ranks.count // ranks.local_count,
        precision=precision,  # type: ignore[arg-type]
        strategy=DDPStrategy(find_unused_parameters=True)
        if several
        else SingleDeviceStrategy(device),
        plugins=TorchElasticEnvironment() if several else LightningEnvironment(),
    )
    fabric.launch()
    return fabric
