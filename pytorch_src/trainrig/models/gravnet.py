"""The GravNet model (Qasim et al. 2019) with the heads of object condensation."""

import torch
from torch import Tensor, nn

from trainrig.errors import ConfigError

MOST_DISTANCES = 2**22
"""How many distances the neighbour search holds at once, however large an event is."""
PLACE_GAIN, LOG_ENERGY_GAIN = 6.0, 0.2
"""For the first weights. Scaled, a block is 0.06 wide while log energy spans 7, so the usual
weights would pick neighbours by energy, and take long to learn to tell close showers apart."""


class HitGnnOcModel(nn.Module):
    """Places each hit in a cluster space, with a `beta` and a trigger logit.

    It sees neither edges nor the order of rows, both of which give the truth away.
    """

    def __init__(
        self,
        d_model: int = 32,
        n_gravnet_layers: int = 2,
        gravnet_k: int = 8,
        gravnet_space_dimensions: int = 4,
        gravnet_propagate_dimensions: int = 22,
        gravnet_scale: float = 10.0,
        oc_mlp_pos_nlayers: int = 2,
        oc_mlp_pos_hidden: int = 64,
        oc_mlp_pos_out: int = 2,
        oc_mlp_dropout: float = 0.1,
        oc_mlp_beta_nlayers: int = 2,
        oc_mlp_beta_hidden: int = 64,
        out_nlayers: int = 2,
        out_hidden: int = 64,
    ) -> None:
        for name, value in list(locals().items()):
            if isinstance(value, int | float) and value <= 0 and name != "oc_mlp_dropout":
                raise ConfigError(f"got {value}, but expected more than 0.", f"model.args.{name}")
        if d_model % 4:
            raise ConfigError(f"got {d_model}, but expected a multiple of 4.", "model.args.d_model")
        super().__init__()
        self.neighbours = gravnet_k
        self.energy = nn.Linear(2, d_model // 4)
        self.time = nn.Linear(1, d_model // 4)
        self.position = nn.Linear(2, d_model // 2)
        with torch.no_grad():
            for parameter in (*self.time.parameters(), *self.position.parameters()):
                parameter.mul_(PLACE_GAIN)
            self.energy.weight[:, 1] *= LOG_ENERGY_GAIN
        self.layers = nn.ModuleList(
            GravNet(d_model, gravnet_space_dimensions, gravnet_propagate_dimensions, gravnet_scale)
            for _ in range(n_gravnet_layers)
        )
        self.join = nn.Sequential(
            nn.Linear(n_gravnet_layers * d_model, d_model), nn.LayerNorm(d_model), nn.SiLU()
        )
        self.space_head = _head(
            d_model, oc_mlp_pos_hidden, oc_mlp_pos_nlayers, oc_mlp_pos_out, oc_mlp_dropout
        )
        self.beta_head = _head(d_model, oc_mlp_beta_hidden, oc_mlp_beta_nlayers, 1)
        self.trigger_head = _head(d_model, out_hidden, out_nlayers, 1)

    def forward(
        self, x: Tensor, pos: Tensor, batch: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Scaled x (N, 3), pos (N, 2) and batch (N,) give x_c (N, C), beta and logit (N, 1)."""
        if x.shape[1] != 3:
            raise ConfigError(
                f"the model takes the 3 features of HitScaler, but got {x.shape[1]}.", "scaling"
            )
        batch = x.new_zeros(len(x), dtype=torch.int64) if batch is None else batch
        parts = [self.energy(x[:, :2]), self.time(x[:, 2:]), self.position(pos)]
        features, outputs = torch.cat(parts, dim=1).relu(), []
        table = AllPairs(batch) if torch.compiler.is_exporting() else EventTable(batch)
        for layer in self.layers:
            features = layer(features, table, self.neighbours)
            outputs.append(features)
        joined = self.join(torch.cat(outputs, dim=1))
        beta = self.beta_head(joined).float().sigmoid()
        return self.space_head(joined), beta, self.trigger_head(joined)


class EventTable:
    """The hits of a batch as a padded table, with a line for each event."""

    def __init__(self, batch: Tensor) -> None:
        sizes = batch.bincount(minlength=1)
        self.batch, self.order = batch, batch.argsort(stable=True)
        self.starts = (sizes.cumsum(0) - sizes)[batch]
        self.slots = self.order.argsort() - self.starts
        self.others = sizes[batch] - 1
        self.shape = len(sizes), max(2, int(sizes.max()))

    @torch.no_grad()
    def nearest(self, space: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Each hit's `count` nearest others in its event, and which of those exist: both (N, k)."""
        count = min(count, self.shape[1] - 1)
        axes = space.float().T
        table = axes.new_full((len(axes), *self.shape), torch.inf)
        table[:, self.batch, self.slots] = axes
        found = []
        size = max(1, MOST_DISTANCES // self.shape[1])
        for points, events, slots in zip(
            axes.split(size, dim=1), self.batch.split(size), self.slots.split(size), strict=True
        ):
            # Differences, not a matrix product, whose rounding would depend on the other events.
            distances = points.new_zeros(len(events), self.shape[1])
            for line, point in zip(table, points, strict=True):
                gaps = line.index_select(0, events).sub_(point[:, None])
                distances.addcmul_(gaps, gaps)
            distances.scatter_(1, slots[:, None], torch.inf)
            found.append(distances.topk(count, largest=False).indices)
        exists = torch.arange(count, device=space.device) < self.others[:, None]
        slots = torch.cat(found).minimum(self.others[:, None])
        return self.order[self.starts[:, None] + slots], exists


class AllPairs:
    """`EventTable`'s search for ONNX, with no size that depends on values. It takes N x N."""

    def __init__(self, batch: Tensor) -> None:
        self.hits = torch.arange(batch.shape[0], device=batch.device)[:, None]
        self.apart = (batch[:, None] != batch) | (self.hits == self.hits.T)

    def nearest(self, space: Tensor, count: int) -> tuple[Tensor, Tensor]:
        distances = (space[:, None] - space).square().sum(dim=2).masked_fill(self.apart, torch.inf)
        found = nn.functional.pad(distances, (0, count), value=torch.inf).topk(count, largest=False)
        exists = found.values < torch.inf
        return found.indices.where(exists, self.hits), exists


class GravNet(nn.Module):
    """Pools messages from the nearest hits in a learned space, weighted by their distance."""

    def __init__(self, width: int, space: int, messages: int, scale: float) -> None:
        super().__init__()
        self.scale = scale
        self.space, self.message = nn.Linear(width, space), nn.Linear(width, messages)
        self.own, self.pooled = nn.Linear(width, width, bias=False), nn.Linear(3 * messages, width)

    def forward(self, features: Tensor, table: EventTable | AllPairs, count: int) -> Tensor:
        space, messages = self.space(features), self.message(features)
        neighbours, exists = table.nearest(space, count)
        # Neighbours go on axis 0, where pooling runs over whole contiguous planes.
        rows, exists = neighbours.T.flatten(), exists.T[..., None]
        shape = exists.shape[:2]
        gaps = space.index_select(0, rows).unflatten(0, shape) - space
        weights = (-self.scale * gaps.square().sum(dim=2, keepdim=True)).exp() * exists
        weighted = messages.index_select(0, rows).unflatten(0, shape) * weights
        total = weighted.sum(dim=0)
        mean = total / exists.sum(dim=0).clamp(min=1)
        highest = (weighted + exists.float().log()).max(dim=0).values.where(exists[0], 0)
        return self.own(features) + self.pooled(torch.cat([total, mean, highest], dim=1))


def _head(width: int, hidden: int, layers: int, outputs: int, dropout: float = 0) -> nn.Sequential:
    parts: list[nn.Module] = []
    for layer in range(layers):
        parts += [nn.Linear(hidden if layer else width, hidden), nn.ReLU(), nn.Dropout(dropout)]
    return nn.Sequential(*parts, nn.Linear(hidden, outputs))
