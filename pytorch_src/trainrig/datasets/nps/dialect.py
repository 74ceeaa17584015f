"""The translation of nps-sro-ml's ("upstream's") JSON configs into trainrig's options.

No preset applies to them, since an omitted key must take upstream's default.
"""

from collections.abc import Collection
from difflib import get_close_matches
from typing import Any

from pydantic import NonNegativeInt

from trainrig.config.factory import parameters
from trainrig.config.schema import InferConfig, Settings, TrainConfig, TrainerConfig
from trainrig.datasets.nps.loader import NPSDataLoader
from trainrig.errors import ConfigError
from trainrig.terminal import log

Block = dict[str, Any]

OURS = "datasets.nps"
LOADER = (OURS, "NPSDataLoader")
MODEL = ("models.hit_gnn_oc", "HitGnnOcModel")
TRAINER = ("training.vtp_hit_oc_trainer", "ObjectCondensationTrainer")
INFERENCE = ("inference.vtp_hit_inference", "VtpHitOcInferenceManager")

TOP_LEVEL = {
    "train": ("name", "save_dir", "n_gpu", "data_loader", "arch", "optimizer", "lr_scheduler"),
    "infer": ("save_dir", "n_gpu", "data_loader", "model_pth", "inference", "report"),
}
OPTIMIZER = {"module": "torch.optim", "type": "AdamW", "args": {"lr": 1e-3, "weight_decay": 1e-4}}
LOSS = {"noise_idx": -1, "q_min": 0.3, "margin": 1.0, "noise_scale": 0.0} | {
    f"{term}_scale": 1.0 for term in ("attr", "repul", "coward", "feat")
}
LOOP = {"epochs": 5, "mnt_mode": "min", "mnt_metric": "loss", "early_stop": None}
DOWNSAMPLING = {"apply_downsample": False, "mask_scale": 1.0}
THRESHOLDS = dict.fromkeys(("beta_thres", "dist_thres", "sig_thres"), 0.5)
CLUSTERING = THRESHOLDS | {"q_min": 0.3, "empty_idx": -1, "clustering": "paper"}
REPORT = {"seed": 42, "num_det_plots": 10, "figures": True}


class _Switches(Settings):
    """The keys that this module acts on itself. The others are validated where they are used."""

    n_gpu: NonNegativeInt = 1
    apply_downsample: bool = False
    early_stop: NonNegativeInt | None = None


def translate(config: Block, command: str) -> Block:
    """Turn an upstream config for `train` or `infer` into ours. Our own keys pass through."""
    idle: list[str] = []
    schema = TrainConfig if command == "train" else InferConfig
    known = {*TOP_LEVEL[command], *schema.model_fields} - {"format_version"}
    if command == "infer":
        known -= {"trainer"}
    elif not isinstance(config.get("report"), bool):
        known -= {"report"}
    given = _known(config, known, "", idle)
    translated = (_training if command == "train" else _inference)(given, idle)
    if idle:
        job = "training" if command == "train" else "inference"
        log.warning(f"These keys have no effect on {job}: {', '.join(idle)}.")
    return translated


def _training(given: Block, idle: list[str]) -> Block:
    if "model" in given:
        raise ConfigError("in this kind of file, the model's block is `arch`.", "model")
    trainer = _inline(_block(given, "trainer", TRAINER), "trainer")
    own = TrainerConfig.model_fields
    trainer = _known(trainer, {*LOSS, *LOOP, *DOWNSAMPLING, *own}, "trainer.", idle)
    loop, loss = LOOP | DOWNSAMPLING | trainer, {key: trainer.get(key, LOSS[key]) for key in LOSS}
    switches = _Switches.parse({k: loop[k] for k in ("apply_downsample", "early_stop")}, "trainer")

    loader = {"inputs": ["x", "pos"], "target": ["y", "cluster_type"], "find_data": True}
    loader |= _loader_args(given, idle)
    if switches.apply_downsample:
        thinning = {"mask_scale": loop["mask_scale"], "noise_idx": loss["noise_idx"]}
        loader["augment"] = [{"module": OURS, "type": "DownsampleNoise", "args": thinning}]
    elif "mask_scale" in trainer:
        idle.append("trainer.mask_scale (apply_downsample is false)")

    arch = {"module": MODEL[0], "type": MODEL[1]} | _block(given, "arch")
    if (arch["module"], arch["type"]) == MODEL:
        arch["module"] = OURS
    without_preset = ("data_loader", "model", "task", "optimizer", "lr_scheduler")
    return {
        "defaults": [{"scaling": "nps_hits"}, *({group: None} for group in without_preset)],
        "name": "nps",
        "runs_dir": given.pop("save_dir", None) or "saved",
        "data_loader": {"module": OURS, "type": LOADER[1], "args": loader},
        "model": _plug_in(arch, "arch", idle),
        "task": {"module": "trainrig.tasks", "type": "ObjectCondensation", "args": loss},
        "optimizer": _plug_in(_block(given, "optimizer") or OPTIMIZER, "optimizer", idle),
        "lr_scheduler": _plug_in(_block(given, "lr_scheduler"), "lr_scheduler", idle) or None,
        "trainer": {
            "epochs": loop["epochs"],
            "monitor": _monitor(loop, idle),
            "early_stopping": switches.early_stop or None,
            **_hardware(given),
            **{key: value for key, value in trainer.items() if key in own},
        },
    } | given


def _inference(given: Block, idle: list[str]) -> Block:
    manager = _inline(_block(given, "inference", INFERENCE), "inference")
    manager |= _block(manager, "hyperparameters")
    task = CLUSTERING | _known(manager, CLUSTERING, "inference.", idle)
    if not isinstance(given.get("report"), bool):
        task |= REPORT | _known(_inline(_block(given, "report"), "report"), REPORT, "report.", idle)
    loader = {"validation_split": 0, "paths": None, "max_files": None} | _loader_args(given, idle)
    if loader.pop("shuffle", False):
        idle.append("data_loader.args.shuffle")
    places = {
        "run": given.pop("model_pth", None),
        "runs_dir": given.pop("save_dir", None),
        "data": loader.pop("data_dir", None),
    }
    if places["data"] is None and loader["paths"] is None:
        del loader["paths"]  # The file names no events, so they are those of the run.
    return {
        **{key: place for key, place in places.items() if place is not None},
        "data_loader": {"args": loader},
        "task": {"args": task},
        "trainer": _hardware(given),
    } | given


def _loader_args(given: Block, idle: list[str]) -> Block:
    block = _known(_block(given, "data_loader", LOADER), ["args"], "data_loader.", idle)
    args = _known(_block(block, "args"), parameters(NPSDataLoader), "data_loader.args.", idle)
    if args.get("source") == "torch":
        raise ConfigError(
            ".pt events have no cluster_type, the trigger label that the hit trainer needs. Use "
            "event folders, with source 'npy' and feature_mode 'hit'.",
            "data_loader.args.source",
        )
    if args.get("feature_mode", "waveform") == "waveform":
        raise ConfigError(
            "the hit trainer needs an energy and a time for each hit, not waveforms"
            f"{'' if 'feature_mode' in args else ', which are the default'}. Set it to 'hit'.",
            "data_loader.args.feature_mode",
        )
    if "validation_split" in args and args["validation_split"] is None:
        args["validation_split"] = 0  # Our own loaders take null for a share of their choosing.
    return args


def _monitor(loop: Block, idle: list[str]) -> str:
    """Translate upstream's `monitor`, in which `loss` is the training loss."""
    metric, mode = str(loop["mnt_metric"]), loop["mnt_mode"]
    better = "min" if metric.endswith("loss") else "max"
    if mode == "off":
        idle.append("trainer.mnt_mode (the best epoch is always kept)")
    elif mode != better:
        raise ConfigError(f"got {mode!r}, but {metric} needs '{better}'.", "trainer.mnt_mode")
    return "train/loss" if metric == "loss" else metric


def _hardware(given: Block) -> Block:
    """Translate `n_gpu`: as many of them as there are, or the CPU if there are none."""
    wanted = devices = _Switches.parse({"n_gpu": given.pop("n_gpu", 1)}).n_gpu
    if wanted > 1:
        import torch

        devices = min(wanted, torch.cuda.device_count())
        if devices < wanted:
            log.warning(f"n_gpu is {wanted}, but this machine has {devices}.")
    return {"accelerator": "auto" if wanted else "cpu", "devices": max(1, devices)}


def _block(holder: Block, key: str, kind: tuple[str, str] | None = None) -> Block:
    """Take a block out of `holder`. With `kind`, it may name only that module and type."""
    block = holder.pop(key, None)
    if not isinstance(block, dict | None):
        raise ConfigError(f"got {block!r}, but expected a block of keys and values.", key)
    block = dict(block or {})
    if kind:
        module, name = block.pop("module", kind[0]), block.pop("type", kind[1])
        if (str(module).removeprefix("trainrig."), name) != kind:
            raise ConfigError(f"trainrig has only {'.'.join(kind)}, not {module}.{name}.", key)
    return block


def _inline(block: Block, key: str) -> Block:
    """Merge a block's `args` into the block, since upstream's revisions use both forms."""
    if not isinstance(args := block.pop("args", None) or {}, dict):
        raise ConfigError(f"got {args!r}, but expected a block of keys and values.", f"{key}.args")
    return block | args


def _plug_in(block: Block, key: str, idle: list[str]) -> Block:
    return _known(block, ("module", "type", "args", "interval"), f"{key}.", idle)


def _known(block: Block, names: Collection[str], prefix: str, idle: list[str]) -> Block:
    """Drop unknown keys, as upstream does, but refuse one that is likely a typo."""
    for key in block:
        if key in names:
            continue
        unset = [name for name in names if name not in block]
        if close := get_close_matches(str(key), unset, n=1, cutoff=0.82):
            raise ConfigError(f"unknown key. Did you mean '{close[0]}'?", f"{prefix}{key}")
        idle.append(f"{prefix}{key}")
    return {key: value for key, value in block.items() if key in names}
