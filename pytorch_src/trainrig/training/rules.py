"""The rules of `model=auto`. They may change between releases, since a run stores their result."""

import math
from collections.abc import Container, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from trainrig.config.factory import find_class, parameters
from trainrig.config.overrides import flatten
from trainrig.config.schema import TrainConfig
from trainrig.data import Field, Loader
from trainrig.data.field import TEXT
from trainrig.data.loader import draft_pipeline
from trainrig.data.volumes import ScanFacts, rounded, window_shape
from trainrig.data.windows import RECORDING
from trainrig.errors import ConfigError
from trainrig.formatting import counted
from trainrig.models.rocket import MOST_IN_MEMORY
from trainrig.tasks import Anomaly, Regression, Task
from trainrig.tasks.energy import EnergyAndForces
from trainrig.tasks.hooks import has_class_targets
from trainrig.tasks.segmentation import Segmentation
from trainrig.training.fit import RECORDINGS_FOR_FOLDS
from trainrig.transforms import fill_for


@dataclass(frozen=True)
class Plan:
    reason: str
    """The facts that decided, to follow the word "for": "50 series of 2 channels"."""
    settings: Mapping[str, Any]
    """Values by dotted key, as on the command line. A value may be a whole block."""


@dataclass(frozen=True)
class Facts:
    """The data and the task, as known before any record is prepared."""

    config: TrainConfig
    """The settings without a plan: the presets, and the user's over them."""
    set_by_user: Container[str]
    """Holds a dotted key if the user set it or anything below it, or chose a preset for it."""
    loader: Loader
    """Opened with `config`. `loader.source` and `loader.assigned["train"]` read no record."""
    trained: Mapping[str, Any] | None = None
    """The `model.json` of `init_from`, if that is set."""

    @cached_property
    def inputs(self) -> list[Field]:
        """The inputs after the transforms. A size that only reading can tell is None."""
        names = self.loader.options.input_names
        fields = draft_pipeline(self.loader, names).fields
        return [fields[name] for name in names]

    @property
    def task(self) -> type[Task]:
        return find_class(self.config.task, Task, "task")

    def records(self, split: str = "train") -> int:
        return len(self.loader.assigned[split])

    def loader_takes(self, argument: str) -> bool:
        return argument in parameters(type(self.loader))


RESPONSES = 5 * 10**9
"""Kernels times positions times records, at most: the work of one pass over the series."""
EPOCHS_BY_ROOT = 5000
"""A table's epochs, times the square root of its records."""
FEWEST_FOR_TREES = 500
MOST_OUTPUTS = 32
"""Each class and each number needs trees of its own."""
SOLVED_TASKS = ("Classification", "Regression", "Multi")
ROCKET_STEPS = {"optimizer.args.lr": 2e-4, "trainer.epochs": 100, "trainer.early_stopping": 20}
ASKS_FOR_STEPS = (
    *("optimizer", "lr_scheduler", "callbacks", "trainer.epochs", "trainer.early_stopping"),
    *("model.args.train_head", "data_loader.args.augment"),
)


def choose(facts: Facts) -> Plan:
    """Pick the rule by what the inputs are."""
    if issubclass(facts.task, Anomaly):
        return detector(facts)
    levels = {field.level for field in facts.inputs}
    if "voxel" in levels:
        return volumes(facts)
    if "edge" in levels and hasattr(facts.loader, "graph_sizes"):
        if not issubclass(facts.task, EnergyAndForces):
            raise ConfigError("for structures, auto has a rule for potentials only.", "model")
        return potential(facts)
    if levels - {"record", "row"}:
        raise ConfigError("auto has no rule for these inputs. Leave it to the preset.", "model")
    if facts.loader.source.windowing:
        return windows(facts)
    return series(facts) if "row" in levels else table(facts)


def reading_args(config: TrainConfig, set_by_user: Container[str]) -> dict[str, Any]:
    """Return the loader's arguments that a plan sets whatever the data, so it is opened once."""
    is_table = "exclude" in parameters(find_class(config.data_loader, Loader, "data_loader"))
    is_open = "data_loader.args.fill_missing" not in set_by_user
    detects = issubclass(find_class(config.task, Task, "task"), Anomaly)
    return {"fill_missing": True} if is_table and is_open and not detects else {}


def detector(facts: Facts) -> Plan:
    """The detector. It scores each training record by a refit, so few need no validation."""
    settings: dict[str, Any] = {"model": _model("ViewDetector"), "trainer.threads": 1}
    if facts.loader.source.windowing:
        if all(field.shape for field in facts.inputs):  # It takes no process parameters.
            settings["model"] = _model("WindowDetector")
            # It scores blocks of time by refits, which another model that the user names does not.
            if not _splits_with_care(facts) and "model.type" not in facts.set_by_user:
                settings["data_loader.args.validation_split"] = 0
        return Plan(f"the task {facts.task.__name__} on windows", settings)
    is_tested = facts.records("test") or facts.config.task.args.get("normal")
    if facts.records() < 1000 and is_tested and not _splits_with_care(facts):
        settings["data_loader.args.validation_split"] = 0
    return Plan(f"the task {facts.task.__name__}", settings)


def series(facts: Facts) -> Plan:
    """Rocket, with as many kernels and positions as a fixed amount of work allows."""
    fields = [field for field in facts.inputs if field.level == "row"]
    records = facts.records() + facts.records("val")
    channels = sum(field.channel_count for field in fields)
    reason = f"{counted(records, 'record')} of {counted(channels, 'channel')}"
    if any(len(field.shape) > 2 for field in fields):
        return Plan(f"{reason} as images", {"model": _model("FCN"), "trainer.epochs": 100})

    few_kernels = 2048 if facts.records() <= MOST_IN_MEMORY else 1024
    all_records = max(records + facts.records("test"), 1)
    kernels = 8192 if all_records <= 250 else 4096 if records <= 1200 else few_kernels
    work = 2 * kernels * all_records  # There are as many shapelets.
    positions = _within(RESPONSES // work, 256, 2048)
    # Least squares stands in for the loss of our own plain tasks, unless steps are asked for.
    takes_steps = _needs_steps(facts)
    model = _model("Rocket", kernels=kernels, positions=positions, train_head=takes_steps)
    settings = {"model": model, **_any_cell(facts)}
    if records <= MOST_IN_MEMORY or not takes_steps:
        settings["trainer.threads"] = 1  # It shares its work among the cores in larger pieces.
    if takes_steps:
        settings |= ROCKET_STEPS
    elif records < 1000 and facts.records("test") and not _needs_validation(facts):
        settings["data_loader.args.validation_split"] = 0  # Leave-one-out does its job.
    return Plan(reason, settings)


def windows(facts: Facts) -> Plan:
    """Trees on each window's level, trend and spectrum."""
    reason = counted(facts.records(), "training window")
    options: dict[str, Any]
    if _needs_steps(facts) or _outputs(facts) > MOST_OUTPUTS:
        options = {"model": _model("Rocket", kernels=1024, positions=256, train_head=True)}
        return Plan(reason, options | ROCKET_STEPS | _any_cell(facts))
    options = {"model": _model("Trees"), "trainer.threads": 1, **_any_cell(facts)}
    # Recordings are few beside their windows. Cross-validation lets each both train and calibrate.
    recordings = facts.loader.source.columns[RECORDING][facts.loader.assigned["train"]]
    is_many = len(np.unique(recordings)) >= RECORDINGS_FOR_FOLDS
    is_free = facts.records("test") and not (_splits_with_care(facts) or facts.config.model.args)
    if is_many and is_free and facts.task is Regression:  # A class may have a single recording.
        options["data_loader.args.validation_split"] = 0
    return Plan(reason, options)


def table(facts: Facts) -> Plan:
    """TabM, larger for more records and narrower for many columns, with trees if they can help."""
    records = facts.records()
    columns = sum(math.prod(size or 1 for size in field.shape) for field in facts.inputs) or 1
    batch_size = _within(2 ** round(math.log2(records / 20 + 1)), 64, 512)
    epochs = _within(round(EPOCHS_BY_ROOT / max(records, 1) ** 0.5), 10, 250)
    if "trainer.epochs" in facts.set_by_user:
        epochs = facts.config.trainer.epochs
    is_large = records >= 30_000  # Below that, a step is too small for threads to share.
    has_trees = _is_plain(facts) and records >= FEWEST_FOR_TREES and _outputs(facts) <= MOST_OUTPUTS
    model = _model(
        "TabMWithTrees" if has_trees else "TabM",
        hidden=[128, 128] if records < 2000 else [192 if is_large else 128] * 3,
        embedding=_within(512 // columns, 2, 8 if records < 2000 else 16),
        bins=_within(min(records // 100, 4096 // columns), 8, 64),
    )
    adamw = {"lr": 4e-3 if records < 4000 else 6e-3, "weight_decay": 0.05, "betas": [0.9, 0.99]}
    schedule = {"max_lr": "${optimizer.args.lr}", "pct_start": 0.12, "cycle_momentum": False}
    return Plan(
        f"{counted(records, 'training record')} of {counted(columns, 'column')}",
        {
            "model": model,
            **_any_cell(facts),
            "data_loader.args.batch_size": batch_size,
            "optimizer": {"module": "torch.optim", "type": "AdamW", "args": adamw},
            "lr_scheduler": {"module": "torch.optim.lr_scheduler", "type": "OneCycleLR"},
            "lr_scheduler.interval": "step",
            "lr_scheduler.args": schedule,
            "callbacks.average": {"type": "EMA", "args": {"decay": 0.99}},
            "trainer.epochs": epochs,
            "trainer.early_stopping": max(epochs // 3, 10),
        }
        | ({} if is_large else {"trainer.threads": 1}),
    )


def _is_plain(facts: Facts) -> bool:
    """Whether the task asks for classes or numbers, by its own loss."""
    return facts.task.__name__ in SOLVED_TASKS and not facts.config.task.args.get("loss")


def _needs_steps(facts: Facts) -> bool:
    return not _is_plain(facts) or any(key in facts.set_by_user for key in ASKS_FOR_STEPS)


def _outputs(facts: Facts) -> int:
    """Return how many classes and numbers are predicted, as far as the columns tell."""
    names, columns = facts.loader.options.target_names, facts.loader.source.columns
    fields, count = draft_pipeline(facts.loader, names).fields, 0
    for field in (fields[name] for name in names):
        if field.name in columns and (field.dtype == TEXT or has_class_targets(facts.task)):
            count += len(np.unique(columns[field.name][facts.loader.assigned["train"]]))
        else:
            count += math.prod(size or MOST_OUTPUTS + 1 for size in field.shape)
    return count


def _within(value: int, low: int, high: int) -> int:
    return min(max(value, low), high)


def _any_cell(facts: Facts) -> dict[str, Any]:
    """Settings with which a column may have empty cells, and categories that training lacks."""
    scalars = [field for field in facts.inputs if not field.shape]
    settings: dict[str, Any] = {}
    if any(field.dtype == TEXT for field in scalars):
        settings["scaling.text_inputs"] = "open_category"
    if facts.loader_takes("exclude"):  # Its `fill_missing` is for columns, not for curves.
        settings["data_loader.args.fill_missing"] = True
    elif columns := [field for field in scalars if field.name in facts.loader.source.columns]:
        given = facts.config.data_loader.args.get("transforms") or []
        fills = [fill_for(field.name, field.dtype == TEXT).model_dump() for field in columns]
        settings["data_loader.args.transforms"] = [*given, *fills]
    return settings


def _splits_with_care(facts: Facts) -> bool:
    """Whether the data marks validation records, or the user says how to draw them."""
    marks = facts.loader.source.own_split()
    splitting = ("folds", "split_by", "split_in_order", "stratify")
    return (marks is not None and bool((marks == "val").any())) or any(
        f"data_loader.args.{key}" in facts.set_by_user for key in splitting
    )


def _needs_validation(facts: Facts) -> bool:
    """Whether there are validation records by design, or the user asks for what takes them."""
    return (
        _splits_with_care(facts)
        or bool(facts.config.model.args)  # Whoever tunes needs a score to go by.
        or any(
            key.endswith(("coverage", "false_alarm_rate")) and value
            for key, value in flatten(facts.config.task.args).items()
        )
    )


def _model(name: str, **args: Any) -> dict[str, Any]:
    return {"module": "trainrig.models", "type": name, "args": args}


# Atomic structures.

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


# Scans.

MOST_WINDOW_VOXELS = 2**17
TRAINING_VOXELS = 330_000_000
"""The voxels in all training windows of a run."""
MOST_PASSES = 200
"""The most passes over the training scans, which bounds the work where they are few and small."""
EPOCHS, BATCH_SIZE = 8, 2
THICK_SLICES = 3
"""Slices count as thick when they are this many times the finest voxel size."""


def volumes(facts: Facts) -> Plan:
    """Plan a segmentation as nnU-Net does, cut down to a fixed amount of work that a CPU can do.

    A voxel size or window from the user or `init_from` shapes the rest.
    """
    if not hasattr(facts.loader, "measure_scans") or not issubclass(facts.task, Segmentation):
        raise ConfigError("for scans, auto has a rule for segmentation only.", "model")
    args = facts.config.data_loader.args
    given = {key: args[key] for key in args if f"data_loader.args.{key}" in facts.set_by_user}
    if facts.trained:
        kept = facts.trained["data_loader"]["args"]
        given = {key: kept.get(key) for key in ("orientation", "voxel_size", "transforms")} | given
    scans: ScanFacts = facts.loader.measure_scans(given.get("orientation"))

    voxel_size = np.array(given.get("voxel_size") or _voxel_size(scans.voxel_sizes))
    shape = np.median(scans.lengths, axis=0) / voxel_size
    window = np.array(window_shape(given.get("window") or _window(shape, voxel_size)))
    strides, kernels = _levels(window, voxel_size)
    if not given.get("window"):
        window -= window % np.prod([[1, 1, 1], *strides], axis=0)
    in_a_pass = max(shape.prod() / window.prod(), 1)
    per_scan = min(TRAINING_VOXELS / window.prod() / facts.records(), MOST_PASSES * in_a_pass)
    is_thick = voxel_size >= THICK_SLICES * voxel_size.min()

    loader = {
        "orientation": scans.orientation,
        "voxel_size": voxel_size.tolist(),
        "resample": True,
        "transforms": given.get("transforms", _normalisation(scans)),
        "window": window.tolist(),
        "mirror": list(scans.mirror),
        # Tilting thick slices would smear them, so they are only turned within their plane.
        "rotation": [15 if thick or not is_thick.any() else 0 for thick in is_thick],
        "scaling": 0.15,
        "augment": [_step("RandomIntensity", fields=[field.name for field in facts.inputs])],
        "repeats": max(round(float(per_scan) / EPOCHS), 1),
        "batch_size": BATCH_SIZE,
    }
    channels = [min(16 * 2**level, 128) for level in range(len(kernels))]
    network = {"channels": channels, "strides": strides, "kernels": kernels}
    median = " x ".join(f"{length:.3g}" for length in np.median(scans.lengths, axis=0))
    # The Dice of a few scans swings between epochs, so the best one is often a lucky early one.
    needs_validation = any(
        key in facts.set_by_user for key in ("trainer.early_stopping", "lr_scheduler")
    )
    return Plan(
        f"{counted(facts.records(), 'training scan')} of about {median} mm",
        {
            "model": {"module": "trainrig.models", "type": "ResidualUNet", "args": network},
            "data_loader.args": loader,
            "task.args.mirror": "${data_loader.args.mirror}",
            "task.args.one_piece": list(scans.one_piece),
            "optimizer.args": {"lr": 4e-3, "weight_decay": 0.05},
            "lr_scheduler.args.pct_start": 0.1,
            "trainer.epochs": int(np.clip(round(per_scan), 1, EPOCHS)),
            "trainer.monitor": "dice" if needs_validation else "train/loss",
        },
    )


def _step(name: str, **args: Any) -> dict[str, Any]:
    return {"module": "datasets.bids", "type": name, "args": args}


def _normalisation(scans: ScanFacts) -> list[dict[str, Any]]:
    """The transforms that clip CT, and remove the gain and offset of any other image."""
    steps = [
        _step("ClipIntensity", field=name, low=found[0], high=found[1])
        for name, found in scans.ranges.items()
        if found
    ]
    others = [name for name, found in scans.ranges.items() if found is None]
    return [_step("NormaliseIntensity", fields=others), *steps] if others else steps


def _voxel_size(sizes: np.ndarray) -> list[float]:
    """The median voxel size, but the 10th percentile across thick slices, to lose less."""
    median = np.median(sizes, axis=0)
    is_thick = median >= THICK_SLICES * median.min()
    return rounded(np.where(is_thick, np.percentile(sizes, 10, axis=0), median))


def _window(shape: np.ndarray, voxel_size: np.ndarray) -> list[int]:
    """The median `shape`, cut on its longest side in mm until it is small enough."""
    window = np.maximum(np.rint(shape), 1).astype(int)
    while window.prod() > MOST_WINDOW_VOXELS:
        window[np.argmax(window * voxel_size * (window > 1))] -= 1
    return window.tolist()


def _levels(window: np.ndarray, voxel_size: np.ndarray) -> tuple[list[Any], list[Any]]:
    """Strides and kernels. An axis joins in once its voxels are under twice the finest."""
    strides: list[list[int]] = []
    kernels: list[list[int]] = []
    while True:
        is_fine = voxel_size < 2 * voxel_size.min()
        kernels.append(np.where(is_fine, 3, 1).tolist())
        has_room = window >= 8
        if not has_room.any():
            return strides, kernels
        stride = 1 + (has_room & (voxel_size < 2 * voxel_size[has_room].min()))
        strides.append(stride.tolist())
        window, voxel_size = window // stride, voxel_size * stride
