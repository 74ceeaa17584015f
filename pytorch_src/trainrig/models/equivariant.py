"""An equivariant potential made of dense matrix products.

An atom's state is a set of functions on the sphere, as coefficients of spherical harmonics. An
edge's message is a function of what the states at its two ends are worth along it, and the messages
are expanded in harmonics again. So an edge carries one number for each channel, and not a tensor
product, which is what makes other equivariant networks slow on a CPU.

Shapes: V atoms, E edges, K slots for an atom's edges, M harmonics and C channels.
"""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pydantic
import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn.functional import one_hot, pad, silu

from trainrig.data.field import ELEMENTS

READ_SCALE, SUM_SCALE = 0.25, 0.4
"""Of a state along an edge, and of the sum of the messages. Kept small, they start the model off
smooth in the angles, and it then needs far fewer structures."""


class EquivariantPotential(nn.Module):
    """Each atom's energy from the distances and angles around it, by message passing.

    `width` is the number of channels, `degree` the highest of the harmonics, and `basis` the number
    of radial functions. The energy and its first two derivatives are continuous at the cutoff.
    """

    def __init__(
        self,
        width: PositiveInt = 32,
        layers: PositiveInt = 3,
        degree: Annotated[int, pydantic.Field(ge=1, le=4)] = 3,
        basis: PositiveInt = 8,
    ) -> None:
        super().__init__()
        self.harmonics = _Harmonics(degree)
        self.embedding, self.first, self.second = (nn.Embedding(ELEMENTS + 1, width) for _ in "123")
        self.radial = nn.Linear(basis, width, bias=False)
        for table in (self.embedding, self.first, self.second):
            nn.init.normal_(table.weight, std=0.5)
        nn.init.normal_(self.radial.weight, std=2.25 / basis**0.5)
        self.layers = nn.ModuleList(
            _Layer(width, degree, is_first=at == 0, is_last=at == layers - 1)
            for at in range(layers)
        )
        self.readout = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 1))
        self.orders: Tensor
        self.register_buffer("orders", torch.arange(1.0, basis + 1), persistent=False)

    def forward(self, numbers: Tensor, edges: Tensor, vectors: Tensor) -> Tensor:
        """(V,) scaled energies, from (V,) atomic numbers, (E, 2) pairs and their (E, 3) vectors.

        The vectors are in units of the cutoff.
        """
        graph = self._graph(numbers, edges.long(), vectors)
        scalars, state = self.embedding(numbers), None
        for layer in self.layers:
            scalars, state = layer(scalars, state, graph)
        return self.readout(scalars)[:, 0]

    def _graph(self, numbers: Tensor, edges: Tensor, vectors: Tensor) -> "_Graph":
        atoms = len(numbers)
        (out_ranks, most_out), (in_ranks, most_in) = (_ranks(ends, atoms) for ends in edges.T)
        slots = max(most_out, most_in, 1)
        outgoing, incoming = edges[:, 0] * slots + out_ranks, edges[:, 1] * slots + in_ranks
        empty = edges.new_zeros(atoms * slots)

        # An empty slot holds a vector beyond the cutoff, so that it counts for nothing.
        vectors = vectors.new_ones(atoms * slots, 3).index_put((outgoing,), vectors)
        lengths = vectors.norm(dim=1, keepdim=True)
        harmonics = self.harmonics(vectors / lengths)
        # Faster waves are weaker, so that the model is smooth where the data does not object.
        pairs = self.radial(torch.cos(lengths * (math.pi * self.orders)) / self.orders)
        pairs = pairs + self.second(numbers).index_select(
            0, empty.index_put((outgoing,), edges[:, 1])
        )
        pairs = silu(pairs.view(atoms, slots, -1) + self.first(numbers)[:, None])
        arriving = harmonics.index_select(0, empty.index_put((incoming,), outgoing))
        return _Graph(
            pairs=pairs * ((1 - lengths.clamp(max=1) ** 3) ** 3).view(atoms, slots, 1),
            outgoing=harmonics.view(atoms, slots, -1),
            incoming=arriving.view(atoms, slots, -1),
            other_end=empty.index_put((outgoing,), incoming),
        )


@dataclass(frozen=True)
class _Graph:
    """The edges in a padded table with a row for each atom, so that sums are matrix products."""

    pairs: Tensor
    """(V, K, C) features of each edge's length and elements, which fade to 0 at the cutoff."""
    outgoing: Tensor
    """(V, K, M) harmonics of the edges that start at each atom."""
    incoming: Tensor
    """(V, K, M) harmonics of the edges that end at each atom."""
    other_end: Tensor
    """(V * K,) for each slot of `outgoing`, the slot of the same edge in `incoming`."""


class _Layer(nn.Module):
    """Gathers messages into the (M, V, C) state, and gates that by its own invariants."""

    def __init__(self, width: int, degree: int, is_first: bool, is_last: bool) -> None:
        super().__init__()
        self.is_last = is_last
        degrees = torch.arange(degree + 1).repeat_interleave(2 * torch.arange(degree + 1) + 1)
        members = one_hot(degrees).T.float()
        self.degrees: Tensor
        self.sums: Tensor
        self.register_buffer("degrees", degrees, persistent=False)
        self.register_buffer("sums", members / members.sum(1, True).sqrt(), persistent=False)

        def mixing() -> nn.Parameter:
            return nn.Parameter(torch.randn(degree + 1, width, width) / width**0.5)

        self.filter = nn.Linear(width, width, bias=False)
        self.left, self.right = mixing(), mixing()
        if not is_first:
            self.own, self.other = mixing(), mixing()
        self.hidden = nn.Linear((degree + 2) * width, width)
        self.changes = nn.Linear(width, width if is_last else (degree + 2) * width)

    def forward(
        self, scalars: Tensor, state: Tensor | None, graph: _Graph
    ) -> tuple[Tensor, Tensor | None]:
        messages = self.filter(graph.pairs)
        if state is not None:
            read = READ_SCALE * state
            theirs = graph.incoming.bmm(self._mixed(read, self.other).transpose(0, 1))
            theirs = theirs.flatten(0, 1).index_select(0, graph.other_end).view_as(messages)
            own = self._mixed(read, self.own).transpose(0, 1)
            messages = messages * silu(theirs.baddbmm(graph.outgoing, own))
        received = SUM_SCALE * graph.outgoing.mT.bmm(messages).transpose(0, 1).contiguous()
        state = received if state is None else state + received
        # Bounded, so that neither a dense structure nor a close pair makes the products explode.
        state = state * (1 + state.square().mean((0, 2), keepdim=True)).rsqrt()

        left = self._mixed(state, self.left)
        products = self.sums @ (left * self._mixed(state, self.right)).flatten(1)
        invariants = torch.cat([products.view(-1, *scalars.shape), (scalars + state[0])[None]])
        changes = self.changes(silu(self.hidden(invariants.transpose(0, 1).flatten(1))))
        if self.is_last:
            return scalars + changes, None
        changes = changes.unflatten(1, (len(invariants), -1)).transpose(0, 1)
        scalars = scalars + changes[-1]
        state = state + left * changes.index_select(0, self.degrees)
        return scalars, state + pad(scalars[None], (0, 0, 0, 0, 0, len(state) - 1))

    def _mixed(self, state: Tensor, weights: Tensor) -> Tensor:
        """Mix the channels, with one matrix for all harmonics of a degree."""
        return state.bmm(weights.index_select(0, self.degrees))


class _Harmonics(nn.Module):
    """(n, M) real spherical harmonics of (n, 3) unit vectors, each with a mean square of 1.

    The powers (1 + u·d)^degree over enough fixed directions d span the harmonics of u up to that
    degree. That takes three tensor operations where the recurrences take dozens.
    """

    def __init__(self, degree: int) -> None:
        super().__init__()
        self.degree, count = degree, 2 * (degree + 1) ** 2
        z = 1 - (2 * np.arange(count) + 1) / count
        xy = np.sqrt(1 - z * z) * np.exp(1j * np.arange(count) * np.pi * (3 - 5**0.5))
        directions, columns = np.stack([xy.real, xy.imag, z]), []
        for n in range(degree + 1):
            for m in range(n + 1):
                norm = (2 * n + 1) * (2 if m else 1) / math.perm(n + m, 2 * m)
                values = np.polynomial.Legendre.basis(n).deriv(m)(z) * xy**m * norm**0.5
                columns += [values.real, values.imag] if m else [values.real]
        powers = (1 + directions.T @ directions) ** degree
        weights = np.linalg.lstsq(powers, np.stack(columns, axis=1), rcond=1e-9)[0]
        self.directions: Tensor
        self.weights: Tensor
        self.register_buffer("directions", torch.tensor(directions).float(), persistent=False)
        self.register_buffer("weights", torch.tensor(weights).float(), persistent=False)

    def forward(self, units: Tensor) -> Tensor:
        with torch.autocast(units.device.type, enabled=False):  # The sum cancels two digits.
            return (units @ self.directions + 1) ** self.degree @ self.weights


def _ranks(owners: Tensor, atoms: int) -> tuple[Tensor, int]:
    """Each edge's place among the edges of its owner, and the most edges that an atom owns."""
    counts, order = owners.bincount(minlength=atoms), owners.argsort(stable=True)
    places = torch.arange(len(order), device=order.device)
    ranks = places - (counts.cumsum(0) - counts)[owners[order]]
    return torch.empty_like(order).index_put_((order,), ranks), int(counts.max())
