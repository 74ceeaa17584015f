"""A Predictor's saved form: `model.json` and `weights.safetensors`."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from trainrig.config.factory import code_of, require_trust
from trainrig.config.schema import Spec
from trainrig.data.recipe import Recipe
from trainrig.errors import RunError, TrainrigError
from trainrig.formatting import counted, listed
from trainrig.io.files import absolute, read_json, write_bytes, write_json
from trainrig.migrations import MODEL_VERSION, upgrade_model
from trainrig.predictor.ensemble import Ensemble
from trainrig.predictor.predictor import Predictor
from trainrig.predictor.user_code import use_saved_code
from trainrig.terminal import log

DESCRIPTION, WEIGHTS = "model.json", "weights.safetensors"


def describe(predictor: Predictor) -> dict[str, Any]:
    """Return all of a predictor but its tensors, as JSON values."""
    scalers = predictor.scaling.by_name
    return {
        "format_version": MODEL_VERSION,
        "about": predictor.about,
        **{name: spec.model_dump() for name, spec in predictor.specs.items()},
        "task_fitted": predictor.task.fitted,
        "scaling": {
            name: {"scaler": spec.model_dump(), "fitted": scalers[name].fitted}
            for name, spec in predictor.scaling.specs.items()
        },
        "recipe": predictor.recipe.to_json(),
        "ranges": predictor.ranges,
        **({"reference": predictor.reference} if predictor.reference else {}),
    }


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """Copy a module's state to the CPU, so that no two tensors share memory."""
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in module.state_dict().items()
    }


def restore(description: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Predictor:
    """The inverse of `describe` and `tensors_of`."""
    scaling = description["scaling"]
    predictor = Predictor(
        Recipe.from_json(description["recipe"]),
        Spec.parse(description["data_loader"]),
        {name: Spec.parse(entry["scaler"]) for name, entry in scaling.items()},
        Spec.parse(description["task"]),
    )
    for name in (*predictor.recipe.inputs, *predictor.recipe.targets):
        predictor.scaling.by_name[name].fitted = dict(scaling[name]["fitted"])
    predictor.task.fitted = dict(description["task_fitted"])
    predictor.ranges, predictor.about = description["ranges"], dict(description["about"])
    predictor.reference = description.get("reference", {})
    with torch.random.fork_rng(devices=[]):
        predictor.assemble(Spec.parse(description["model"]))
    load_tensors(predictor, tensors)
    return predictor


def warn_of_changed_code(predictor: Predictor) -> None:
    """Warn if a module in use is not the one that the model was trained with."""
    trained = predictor.about.get("code", {})
    now = code_of(describe(predictor)) if trained else {}
    if changed := [name for name in now if trained.get(name, now[name]) != now[name]]:
        log.warning(
            f"The code of {listed(changed)} has changed since training, and the results may have "
            "changed with it."
        )


def with_specs(predictor: Predictor, **specs: Spec) -> Predictor:
    """A copy whose `model` or `task` is built from other arguments, but holds the same values."""
    changed = {key: spec.model_dump() for key, spec in specs.items()}
    return restore(describe(predictor) | changed, tensors_of(predictor)).train(predictor.training)


def load_tensors(predictor: Predictor, tensors: Mapping[str, Tensor]) -> None:
    """Like `load_state_dict`, but buffers that a fit has shaped take the stored shape."""
    for name, buffer in predictor.named_buffers():
        if name in tensors and not (name.startswith("model.") and buffer.numel()):
            buffer.data = buffer.new_empty(tensors[name].shape)
    # Loaded as one module, the time would grow with the square of the number of columns.
    parts = {f"scaling.{name}": scaler for name, scaler in predictor.scaling.named_children()}
    parts |= {"model": predictor.model, "task": predictor.task}
    states: dict[str, dict[str, Tensor]] = {owner: {} for owner in parts}
    for name, tensor in tensors.items():
        owner = ".".join(name.split(".")[: 2 if name.startswith("scaling.") else 1])
        if owner not in states:
            raise RuntimeError(f"'{name}' belongs to no part of the model.")
        states[owner][name.removeprefix(f"{owner}.")] = tensor
    for owner, part in parts.items():
        part.load_state_dict(states[owner])


def save_model(predictor: Predictor, folder: Path) -> None:
    weights = safetensors.torch.save(tensors_of(predictor))
    folder.mkdir(exist_ok=True)
    write_bytes(folder / WEIGHTS, weights)
    checksum = {"weights_sha256": hashlib.sha256(weights).hexdigest()}
    write_json(folder / DESCRIPTION, describe(predictor) | checksum)


def find_model(path: str | Path) -> Path:
    """The `model/` folder of a run, or the folder itself if it is one."""
    given = absolute(path)
    for folder in (given / "model", given):
        if (folder / DESCRIPTION).exists() or (folder / WEIGHTS).exists():
            return folder
    if (given / "checkpoints").is_dir():
        raise RunError(f"The run {given} has no model yet. Finish it with resume={given}.")
    if given.suffix in (".pth", ".pt", ".ckpt", ".onnx"):
        raise RunError(
            f"{given} is a checkpoint file, and trainrig cannot load {given.suffix} checkpoints. "
            "Train again with the same config, and give that run's folder or its model/."
        )
    raise RunError(f"{given} is neither a run nor a model folder: it has no {DESCRIPTION}.")


def runs_of_sweep(path: str | Path) -> list[Path]:
    """Return the finished runs of the sweep at `path`, or nothing if it is not a sweep."""
    jobs = _jobs(absolute(path))
    finished = [job for job, status in jobs.items() if status == "finished"]
    if jobs and not finished:
        raise RunError(f"No run of the sweep {absolute(path)} has finished.")
    return finished


def _jobs(sweep: Path) -> dict[Path, Any]:
    """Return the status of each of a sweep's runs, in order."""
    if (sweep / "run.json").exists():
        return {}
    records = [file for file in sweep.glob("*/run.json") if file.parent.name.isdecimal()]
    records.sort(key=lambda file: int(file.parent.name))
    return {file.parent: read_json(file, RunError).get("status") for file in records}


def read_description(path: str | Path) -> dict[str, Any]:
    """Return the content of a model's `model.json`, in today's form."""
    file = find_model(path) / DESCRIPTION
    description = read_json(file, RunError)
    upgrade_model(description, {}, file)
    return description


def upgraded(folder: Path, weights: bytes) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the description in `folder` and the tensors in `weights`, in today's form."""
    description, tensors = (
        read_json(folder / DESCRIPTION, RunError),
        safetensors.torch.load(weights),
    )
    upgrade_model(description, tensors, folder / DESCRIPTION)
    return description, tensors


def identify(path: str | Path) -> dict[str, Any]:
    """Return where a model or an ensemble is, and a digest of all that it holds."""
    if runs := runs_of_sweep(path):
        digests = "".join(identify(run)["digest"] for run in runs).encode()
        digest, members = hashlib.sha256(digests).hexdigest()[:16], [run.name for run in runs]
        return {"location": str(absolute(path)), "digest": digest, "members": members}
    folder = find_model(path)
    description = (folder / DESCRIPTION).read_bytes()  # It holds the weights' own checksum.
    return {"location": str(folder), "digest": hashlib.sha256(description).hexdigest()[:16]}


def load_model(path: str | Path, *, trust: bool = False) -> Predictor:
    """Load a trained model, on the CPU.

    Args:
        path: A run, or its `model/` folder, which works alone on any machine. The folder of a sweep
            gives an ensemble of its finished runs.
        trust: Whether it may import modules outside trainrig, which runs their code. If those are
            missing or have been edited, the copies in `model/code` are used.

    Returns:
        A `Predictor`.

    Raises:
        RunError: There is no model at `path`, or it is damaged.

    Example:
        >>> import pandas as pd, trainrig
        >>> model = trainrig.load_model("runs/press")
        >>> model.predict(pd.read_csv("press/curves/P0001.csv"))["is_anomaly"]
        array([False])
    """
    if not (runs := runs_of_sweep(path)):
        return _load_one(find_model(path), trust)
    sweep = absolute(path)
    jobs = [*_jobs(sweep), *sweep.glob("*.failed")]
    if left_out := sorted({job.stem for job in jobs if job not in runs}):
        log.warning(f"Not finished, and so not in the ensemble: job {listed(left_out)}.")
    ensemble = Ensemble([_load_one(find_model(run), trust) for run in runs])
    log.info(f"Ensemble: the mean of {counted(len(runs), 'model')}")
    return ensemble.eval()


def _load_one(folder: Path, trust: bool) -> Predictor:
    description = read_description(folder)
    if not trust:
        require_trust(description, folder / DESCRIPTION)
    else:
        use_saved_code(folder)
    try:
        weights = (folder / WEIGHTS).read_bytes()
        predictor = restore(*upgraded(folder, weights))
        if hashlib.sha256(weights).hexdigest() != description["weights_sha256"]:
            raise RunError(f"{folder / WEIGHTS} is damaged, or belongs to another {DESCRIPTION}.")
    except TrainrigError:
        raise
    except KeyError as error:
        raise RunError(f"{folder / DESCRIPTION} is incomplete: it lacks {error}.") from error
    except (OSError, RuntimeError, TypeError, safetensors.SafetensorError) as error:
        cause = " ".join(str(error).split())
        raise RunError(f"Cannot load the weights and scaling in {folder}: {cause}") from error
    warn_of_changed_code(predictor)
    return predictor.eval()
