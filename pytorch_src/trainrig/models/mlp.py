from collections.abc import Sequence
from typing import Annotated

import pydantic
import torch
from pydantic import PositiveInt
from torch import Tensor, nn

Dropout = Annotated[float, pydantic.Field(ge=0, lt=1)]


class MLP(nn.Module):
    """A multilayer perceptron over all of its inputs, flattened and joined."""

    def __init__(
        self,
        in_features: PositiveInt,
        out_features: PositiveInt,
        hidden: Sequence[PositiveInt] = (128, 128),
        dropout: Dropout = 0.0,
        batch_norm: bool = False,
    ) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for width in hidden:
            layers.append(nn.Linear(in_features, width))
            layers += [nn.BatchNorm1d(width)] if batch_norm else []
            layers.append(nn.SiLU())
            layers += [nn.Dropout(dropout)] if dropout else []
            in_features = width
        self.layers = nn.Sequential(*layers, nn.Linear(in_features, out_features))

    def forward(self, *inputs: Tensor) -> Tensor:
        """Any number of (batch, ...) tensors to (batch, out_features)."""
        flat = [values.flatten(1) for values in inputs]
        return self.layers(flat[0] if len(flat) == 1 else torch.cat(flat, dim=1))
