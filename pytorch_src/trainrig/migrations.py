"""Upgrades that turn what an earlier release stored into today's form, once, on loading.

Each stored format has a version number, and a table here that lists, for each old version, the
steps that lead to the next. A step changes plain dicts in place. No other module knows an old
format: where old behaviour has to stay, a step selects it by an option with a name.

To change a format, raise its version, list the steps under the old number, and add a run of the
last release to `tests/stored`. Steps also meet files that were edited by hand, so they leave
alone what they do not recognise, and the schema then names the mistake.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

from trainrig.errors import RunError

CONFIG_VERSION = 4
MODEL_VERSION = 4
RUN_VERSION = 2
CHECKPOINT_VERSION = 2
DIGESTS_VERSION = 3

Stored = dict[str, Any]
Upgrades = Mapping[int, Sequence[Callable[..., None]]]


def upgrade_config(config: Stored, path: Path) -> None:
    """Upgrade the config of a training, which was read from `path`."""
    _upgrade(CONFIG_UPGRADES, CONFIG_VERSION, path, config)


def upgrade_model(description: Stored, tensors: Stored, path: Path) -> None:
    """Upgrade the content of `model.json` together with the model's tensors, by name.

    A caller that needs only the description passes no tensors. It then lacks what a step moves
    out of them, which are the scores behind a detector's threshold.
    """
    _upgrade(MODEL_UPGRADES, MODEL_VERSION, path, description, tensors)


def upgrade_run(record: Stored, path: Path) -> None:
    """Upgrade the content of a training's or an inference's `run.json`, with its config."""
    _upgrade(RUN_UPGRADES, RUN_VERSION, path, record)
    if isinstance(config := record.get("config"), dict) and record.get("kind") == "training":
        upgrade_config(config, path)


def upgrade_checkpoint(state: Stored, path: Path) -> None:
    """Upgrade a checkpoint, with the model in it and both its last and its best tensors."""
    _upgrade(CHECKPOINT_UPGRADES, CHECKPOINT_VERSION, path, state)
    if state["best_tensors"]:
        upgrade_model(deepcopy(state["predictor"]), state["best_tensors"], path)
    upgrade_model(state["predictor"], state["tensors"], path)


def upgrade_digests(digests: Stored, ids: Sequence[int | str], path: Path) -> None:
    """Upgrade the content of `digests.json`. `ids` are those of `splits.json`, in its order."""
    if not isinstance(digests.get("format_version"), int):  # The first version did not state it.
        by_id = dict(digests)
        digests.clear()
        digests.update(format_version=1, by_id=by_id)
    _upgrade(DIGESTS_UPGRADES, DIGESTS_VERSION, path, digests, ids)


def _upgrade(upgrades: Upgrades, newest: int, path: Path, stored: Stored, *more: Any) -> None:
    version = stored.get("format_version")
    if not isinstance(version, int) or version < 1:
        raise RunError(f"{path} has no format_version, so trainrig did not write it.")
    if version > newest:
        raise RunError(
            f"{path} has format version {version}, and this trainrig reads up to {newest}. "
            "Upgrade trainrig."
        )
    for old in range(version, newest):
        for step in upgrades[old]:
            step(stored, *more)
    stored["format_version"] = newest


def _our_specs(stored: object) -> Iterator[Stored]:
    """Yield each `{module, type, args}` at any depth that names one of trainrig's classes."""
    if isinstance(stored, dict):
        package = str(stored.get("module")).split(".")[0]
        if package in ("trainrig", "datasets") and isinstance(stored.get("type"), str):
            yield stored
        stored = list(stored.values())
    for part in stored if isinstance(stored, list) else ():
        yield from _our_specs(part)


def _pin(stored: Stored, classes: Sequence[str], **old_defaults: Any) -> None:
    """Give every use of one of our `classes` those of the arguments that it does not state."""
    for spec in _our_specs(stored):
        if spec["type"] in classes and isinstance(args := spec.get("args") or {}, dict):
            spec["args"] = args | {k: v for k, v in old_defaults.items() if k not in args}


# Version 1 to 2: steps for a config and a model alike, since both name the same parts.

MOVED_CLASSES = {
    "datasets.atomic.Potential": "trainrig.models.Potential",
    "datasets.atomic.EnergyAndForces": "trainrig.tasks.EnergyAndForces",
    "datasets.atomic.Elements": "trainrig.scalers.Elements",
    "datasets.atomic.ForceScale": "trainrig.scalers.ForceScale",
    "datasets.atomic.ReferenceEnergies": "trainrig.scalers.ReferenceEnergies",
    "datasets.atomic.Unscaled": "trainrig.scalers.Unscaled",
    "datasets.bids.Segmentation": "trainrig.tasks.Segmentation",
    "datasets.bids.UNet": "trainrig.models.UNet",
    "datasets.nps.LabelScaler": "trainrig.scalers.Unscaled",
    "datasets.nps.ObjectCondensation": "trainrig.tasks.ObjectCondensation",
}
"""The path that version 1 stored for a class, less any leading `trainrig.`, and today's path."""


def _move_classes(stored: Stored, *_: Any) -> None:
    for spec in _our_specs(stored):
        path = f"{spec['module']}.{spec['type']}".removeprefix("trainrig.")
        if path in MOVED_CLASSES:
            spec["module"], spec["type"] = MOVED_CLASSES[path].rsplit(".", 1)


def _keep_first_table_rules(stored: Stored, *_: Any) -> None:
    """The first release had no `table_rules`, and read dates as categories and `038` as 38."""
    _pin(stored, ["CroissantDataLoader", "RDDACDataLoader", "TableDataLoader"], table_rules=1)
    for spec in _our_specs(stored):
        args = spec.get("args")
        is_first = isinstance(args, dict) and args.get("table_rules") == 1
        if is_first and spec["type"] == "TableDataLoader" and spec["args"].get("inputs") == []:
            spec["args"]["inputs"] = None  # It took an empty list for all columns.


def _keep_pooled_errors(stored: Stored, *_: Any) -> None:
    """The first release, which had no `loss` here, averaged errors over channels of any unit."""
    for spec in _our_specs(stored):
        if isinstance(args := spec.get("args"), dict) and "loss" not in args:
            _pin(spec, ["Curves", "Regression"], pool_units=True)


def _keep_even_intervals(stored: Stored, *_: Any) -> None:
    """Version 1 gave every record an interval of the same width."""
    _pin(stored, ["Multi", "Regression"], adaptive=False)


def _keep_drawn_split(stored: Stored, *_: Any) -> None:
    """Version 1 drew a split with no regard to copies, and trained on groups that were tested."""
    loader = stored.get("data_loader")
    args = loader.get("args") if isinstance(loader, dict) else None
    # Our own loaders state all of these. A user's class that states none may not take options.
    splitting = {"split_seed", "test_split", "split_by", "split_in_order", "stratify", "folds"}
    if isinstance(args, dict) and splitting & args.keys():
        args.setdefault("allow_leaks", True)


def _keep_accepted_data(stored: Stored, *_: Any) -> None:
    """Version 1 only warned of RDDAC's faulty release, and of doubtful atomic labels and lists."""
    _pin(stored, ["RDDACDataLoader"], allow_release_1=True)
    _pin(stored, ["AtomicDataLoader"], obey_zero_weights=False, allow_missing_chunks=True)
    for spec in _our_specs(stored):
        if isinstance(args := spec.get("args"), dict) and args.get("neighbors") == "stored":
            args["check_neighbors"] = False  # It now also refuses lists that end too soon.


def _keep_mixed_voxel_sizes(config: Stored) -> None:
    """A run on scans of several voxel sizes can resume. Its model is not given any other size."""
    _pin(config, ["BIDSDataLoader"], any_voxel_size=True)


def _make_the_detector_a_model(stored: Stored, tensors: Stored | None = None) -> None:
    """`task=anomaly` held its detector itself, beside a model that was never called."""
    task, model = stored.get("task"), stored.get("model")
    if not (isinstance(task, dict) and isinstance(model, dict)):
        return
    is_ours = (task.get("module"), task.get("type")) == ("trainrig.tasks", "Anomaly")
    if is_ours or (model.get("type") == "Identity" and "normal" in (task.get("args") or ())):
        stored["model"] = {"module": "trainrig.models", "type": "DistanceDetector", "args": {}}
        if tensors:
            kept = {name: t for name, t in tensors.items() if not name.startswith("model.")}
            tensors.clear()
            tensors.update(
                {name.replace("task.detector.", "model."): t for name, t in kept.items()}
            )


def _keep_residual_score(stored: Stored, *_: Any) -> None:
    """`task=curves` scored the standardised residual unless it was told otherwise."""
    _pin(stored, ["Curves"], detector="residual")


def _move_normal_scores(description: Stored, tensors: Stored) -> None:
    """The scores that a detector's threshold rests on were tensors of the detector."""
    for split, name in {"train": "training_scores", "val": "validation_scores"}.items():
        if len(scores := tensors.pop(f"task.detector.{name}", ())):
            tail = {"count": len(scores), "largest": scores.tolist()[::-1]}
            description["task_fitted"].setdefault("normal_scores", {})[split] = tail


def _drop_idle_epoch(state: Stored) -> None:
    """A run with nothing to train went through one epoch, in which a fine-tuned model adapted."""
    if not any(group["params"] for group in state["optimizer"]["param_groups"]):
        state["has_yet_to_adapt"] = not state["progress"]["ended"]
        del state["optimizer"]


def _drop_scores_of_new_parts(record: Stored) -> None:
    """With a new head, the score before fine-tuning was not that of the loaded model."""
    if record.pop("has_new_parts", False):
        record["scores_before"] = {}


def _keep_curves_as_read(stored: Stored, *_: Any) -> None:
    """Version 1 found no time, rate, layout or subfolder, and resampled curves by plain lines."""
    found = {"time": None, "sample_rate": None, "layout": "long", "nested": False}
    prepared = {"keep_extremes": False, "precision": "float32", "any_length": True}
    _pin(stored, ["SeriesDataLoader"], constant_channels=False, **found, **prepared)


_PARTS_1_TO_2 = [
    _move_classes,
    _keep_accepted_data,
    _keep_curves_as_read,
    _keep_first_table_rules,
    _keep_drawn_split,
    _keep_residual_score,
    _keep_pooled_errors,
    _keep_even_intervals,
    _make_the_detector_a_model,
]


# Version 2 to 3.


def _keep_plain_rocket(stored: Stored, *_: Any) -> None:
    """Rocket had random kernels alone, weighed them by family, and let its features grow freely."""
    _pin(stored, ["Rocket"], kernels=3072, shapelets=0, by_relevance=False, bounded=False)


def _keep_detector_fits(stored: Stored, *_: Any) -> None:
    """A table's columns had no least scale, and `task=curves` refitted to all its records."""
    _pin(stored, ["Anomaly"], steady_columns=False)
    _pin(stored, ["Curves"], quick_fit=False)


_PARTS_2_TO_3: list[Callable[..., None]] = [_keep_plain_rocket, _keep_detector_fits]


# Version 3 to 4.


def _keep_second_table_rules(stored: Stored, *_: Any) -> None:
    """Curves had no `table_rules`. The loaders of tables state theirs."""
    _pin(stored, ["SeriesDataLoader"], table_rules=2)


def _keep_raw_windows(stored: Stored, *_: Any) -> None:
    """Rocket saw its windows as they are, and took the ridge's outputs for the classes' scores."""
    _pin(stored, ["Rocket"], shapelet_taps=[21], whitened=False, squashed=False, discriminant=False)


def _keep_one_size_of_tree(stored: Stored, *_: Any) -> None:
    """A forest's trees all had one size."""
    _pin(stored, ["TabMWithTrees", "Trees"], stumps_first=False)


_PARTS_3_TO_4: list[Callable[..., None]] = [
    _keep_second_table_rules,
    _keep_raw_windows,
    _keep_one_size_of_tree,
]


# The digests of records.


def _join_digests(digests: Stored, ids: Sequence[int | str]) -> None:
    """Version 1 maps each id to `FIELDS-COLUMNS`, where a table's records have no `FIELDS`."""
    by_id = digests.pop("by_id")
    pairs = [by_id[str(id)].split("-") for id in ids]
    digests["fields"] = "".join(fields.zfill(16) for fields, _ in pairs)
    digests["columns"] = "".join(columns.zfill(16) for _, columns in pairs)
    digests["digest_version"] = 1


def _name_row_hash(digests: Stored, *_: Any) -> None:
    """A digest cannot be converted, so a run goes on with the function that made its own."""
    digests["row_hash"] = {1: "sha256", 2: "splitmix64"}[digests.pop("digest_version")]


CONFIG_UPGRADES: Upgrades = {
    1: [*_PARTS_1_TO_2, _keep_mixed_voxel_sizes],
    2: _PARTS_2_TO_3,
    3: _PARTS_3_TO_4,
}
"""Each step takes the config."""
MODEL_UPGRADES: Upgrades = {
    1: [_move_normal_scores, *_PARTS_1_TO_2],
    2: _PARTS_2_TO_3,
    3: _PARTS_3_TO_4,
}
"""Each step takes the description and the tensors."""
RUN_UPGRADES: Upgrades = {1: [_drop_scores_of_new_parts]}
"""Each step takes the record. A training's config in it is upgraded afterwards."""
CHECKPOINT_UPGRADES: Upgrades = {1: [_drop_idle_epoch]}
"""Each step takes the state. The model in it is upgraded afterwards."""
DIGESTS_UPGRADES: Upgrades = {1: [_join_digests], 2: [_name_row_hash]}
"""Each step takes the digests and the ids."""
