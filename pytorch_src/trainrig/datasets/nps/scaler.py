"""The fixed scaling of hits. It is saved with the model, so inference cannot leave it out."""

import torch
from torch import Tensor

from trainrig.data import Batch
from trainrig.errors import ConfigError
from trainrig.scalers.base import Scaler
from trainrig.tasks.condensation import NTIME, TRIGGER_MEV


class HitScaler(Scaler):
    """Turns each hit's energy E and time t into `E/energy`, `log1p(E)` and `2t/samples - 1`."""

    def __init__(self, energy: float = TRIGGER_MEV, samples: float = NTIME) -> None:
        super().__init__()
        if min(energy, samples) <= 0:
            raise ValueError("energy and samples should be above 0.")
        self.energy, self.samples = energy, samples

    def finish(self) -> None:
        if self.field.channel_count != 2:
            raise ConfigError(
                f"the hit trainer needs an energy and a time for each hit, but '{self.field.name}' "
                f"holds waveforms of {self.field.channel_count} samples. Set it to 'hit'.",
                "data_loader.args.feature_mode",
            )

    def forward(self, batch: Batch) -> Tensor:
        energy, time = batch[self.field.name].float().unbind(dim=1)
        # Pedestal subtraction can leave an energy below zero.
        scaled = [energy / self.energy, energy.clamp(min=0).log1p(), 2 * time / self.samples - 1]
        return torch.stack(scaled, dim=1)
