"""The plain way to load and train on calorimeter events: one event at a time."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from trainrig.datasets.nps import HitGnnOcModel


class EventFiles(torch.utils.data.Dataset):
    """Loads the five files that hit training needs. It checks nothing."""

    def __init__(self, folder: Path) -> None:
        self.homes = sorted(str(path) for path in folder.iterdir() if path.is_dir())

    def __len__(self) -> int:
        return len(self.homes)

    def __getitem__(self, index: int) -> Data:
        def load(stem: str) -> Tensor:
            return torch.from_numpy(np.load(f"{self.homes[index]}/{stem}.npy"))

        return Data(
            x=load("hits").float(),
            pos=load("geometry").float(),
            y=load("cluster_index"),
            cluster_type=load("cluster_type"),
            edge_index=load("edge_index").reshape(-1, 2).T,
        )


def one_event(model: HitGnnOcModel, x: Tensor, pos: Tensor) -> list[Tensor]:
    """The model's own weights, without the bookkeeping that keeps a batch's events apart."""
    parts = [model.energy(x[:, :2]), model.time(x[:, 2:]), model.position(pos)]
    features, outputs = torch.cat(parts, dim=1).relu(), []
    for layer in model.layers:
        space, messages = layer.space(features), layer.message(features)
        squares = (space[:, None] - space).square().sum(dim=2).fill_diagonal_(torch.inf)
        nearest, rows = squares.topk(min(model.neighbours, len(x) - 1), largest=False)
        sent = messages[rows] * (-layer.scale * nearest).exp()[..., None]
        sent = sent if len(x) > 1 else torch.zeros_like(messages[None])
        pooled = torch.cat([sent.sum(dim=1), sent.mean(dim=1), sent.max(dim=1).values], dim=1)
        features = layer.own(features) + layer.pooled(pooled)
        outputs.append(features)
    joined = model.join(torch.cat(outputs, dim=1))
    beta, logit = model.beta_head(joined).sigmoid(), model.trigger_head(joined)
    return [model.space_head(joined), beta[:, 0], logit[:, 0]]


def one_loss(x_c: Tensor, beta: Tensor, logit: Tensor, y: Tensor, flags: Tensor) -> Tensor:
    """The terms of one event without noise, added up, with all of its objects at once."""
    inside = y == y.unique()[:, None]
    sizes, centres = inside.sum(dim=1), (beta.detach() * inside).argmax(dim=1)
    charge = beta.clamp(max=0.9999).atanh().square() + 0.3
    distance, charges = (x_c - x_c[centres, None]).norm(dim=2), charge * charge[centres, None]
    pull = (charges * distance.square() * inside).sum(dim=1) / sizes
    push = (charges * (1 - distance).relu() * ~inside).sum(dim=1) / (len(y) - sizes).clamp(min=1)
    feat = torch.nn.functional.binary_cross_entropy_with_logits(
        logit, flags.float(), reduction="none"
    )
    return (
        pull.sum() / (sizes > 1).sum().clamp(min=1)
        + (push + 1 - beta[centres]).mean()
        + (charge * feat).sum() / charge.sum()
    )
