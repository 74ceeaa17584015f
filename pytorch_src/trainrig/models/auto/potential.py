"""The rule of `model=auto` for atomic structures."""

from typing import Any

import numpy as np

from trainrig.formatting import counted
from trainrig.models.auto.facts import Facts, Plan

ATOMS_PER_BATCH = 128
MOST_EPOCHS = 500
BUDGET = 600.0
"""In seconds of one core, as the costs below estimate them. No clock is read."""
STEP_COST, ATOM_COST, EDGE_COST, EPOCH_COST = 30e-3, 1.3e-4, 7.5e-6, 0.2
VALIDATION_SHARE = 1 / 3
"""What scoring a structure costs, beside training on it."""


def potential(facts: Facts) -> Plan:
    """The equivariant potential, for as many epochs as a fixed amount of work allows."""
    loader: Any = facts.loader
    atoms, neighbors = loader.graph_sizes().T
    batch = int(np.clip(round(ATOMS_PER_BATCH / atoms.mean()), 1, 32))
    if "data_loader.args.batch_size" in facts.set_by_user:
        batch = loader.options.batch_size
    each = STEP_COST / batch + np.mean(atoms * (ATOM_COST + EDGE_COST * neighbors))
    epoch = EPOCH_COST + each * (facts.records() + VALIDATION_SHARE * facts.records("val"))
    return Plan(
        f"{counted(facts.records(), 'training structure')} of about "
        f"{counted(round(atoms.mean()), 'atom')}",
        {
            "model": {
                "module": "trainrig.models",
                "type": "EquivariantPotential",
                "args": {},
            },
            "optimizer": {
                "module": "trainrig.optimizers",
                "type": "SOAP",
                "args": {"lr": 5e-3, "weight_decay": 0.01},
            },
            "lr_scheduler": {
                "module": "torch.optim.lr_scheduler",
                "type": "OneCycleLR",
                "interval": "step",
                "args": {
                    "max_lr": "${optimizer.args.lr}",
                    "pct_start": 0.03,
                    "anneal_strategy": "linear",
                    "cycle_momentum": False,
                },
            },
            "task.args.force_error": "length",
            "data_loader.args.batch_size": batch,
            "trainer.epochs": int(np.clip(round(BUDGET / epoch), 1, MOST_EPOCHS)),
        },
    )
