"""A small message-passing potential."""

import math

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch_geometric.nn import MessagePassing

from trainrig.data.field import ELEMENTS


class Potential(nn.Module):
    """Each atom's energy from the distances to its neighbours, by continuous-filter convolutions.

    It sees distances only, so rotating, moving or renumbering atoms cannot change the energy, and
    an edge fades out smoothly as it nears the cutoff.
    """

    def __init__(
        self, width: PositiveInt = 32, layers: PositiveInt = 2, basis: PositiveInt = 24
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(ELEMENTS + 1, width)
        self.interactions = nn.ModuleList(_Interaction(width, basis) for _ in range(layers))
        self.readout = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 1))
        self.centres: Tensor
        self.register_buffer("centres", torch.linspace(0, basis, basis), persistent=False)

    def forward(self, numbers: Tensor, edges: Tensor, vectors: Tensor) -> Tensor:
        """(V,) scaled energies, from (V,) atomic numbers, (E, 2) pairs and their (E, 3) vectors.

        The vectors are in units of the cutoff.
        """
        lengths = vectors.norm(dim=1, keepdim=True)
        envelope = 0.5 + 0.5 * torch.cos(math.pi * lengths.clamp(max=1))
        # The clamp keeps far tails from becoming denormal numbers, which are slow on a CPU.
        offsets = (lengths * len(self.centres) - self.centres).clamp(-7, 7)
        basis = torch.exp(-0.5 * offsets * offsets) * envelope
        features, edge_index = self.embedding(numbers), edges.T.contiguous()
        for interaction in self.interactions:
            features = interaction(features, edge_index, basis)
        return self.readout(features)[:, 0]


class _Interaction(MessagePassing):
    def __init__(self, width: int, basis: int) -> None:
        super().__init__(aggr="sum", flow="target_to_source")
        self.sent = nn.Linear(width, width)
        self.filter = nn.Linear(basis, width, bias=False)
        self.gate = nn.Linear(width, width)
        self.change = nn.Sequential(
            nn.Linear(2 * width, 2 * width), nn.SiLU(), nn.Linear(2 * width, width)
        )

    def forward(self, features: Tensor, edge_index: Tensor, basis: Tensor) -> Tensor:
        # propagate_type: (x: Tensor, weights: Tensor)
        received = self.propagate(edge_index, x=self.sent(features), weights=self.filter(basis))
        return features + self.change(torch.cat([features, received * self.gate(features)], dim=1))

    def message(self, x_j: Tensor, weights: Tensor) -> Tensor:
        return x_j * weights
