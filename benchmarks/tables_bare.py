"""The peer of `tables.py`: one epoch on a table, with nothing but pandas and torch.

It has the model, the optimizer, the batch size and the validation share of the trainrig command.
"""

import sys

import pandas as pd
import torch
from torch import nn

torch.set_num_threads(1)
path, out = sys.argv[1:]
table = pd.read_parquet(path) if path.endswith(".parquet") else pd.read_csv(path, engine="pyarrow")
y = torch.tensor(table.pop("y").to_numpy("float32"))[:, None]
x = torch.tensor(pd.get_dummies(table).to_numpy("float32"))
val, train = torch.randperm(len(y)).tensor_split([len(y) // 10])
x, y = ((values - values[train].mean(0)) / values[train].std(0) for values in (x, y))

layers = [nn.Linear(x.shape[1], 128), nn.SiLU(), nn.Linear(128, 128), nn.SiLU(), nn.Linear(128, 1)]
model = nn.Sequential(*layers)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
for rows in train.split(1024):
    optimizer.zero_grad()
    nn.functional.mse_loss(model(x[rows]), y[rows]).backward()
    optimizer.step()
with torch.no_grad():
    print(sum((model(x[rows]) - y[rows]).square().sum() for rows in val.split(1024)) / len(val))
torch.save(model.state_dict(), out)
