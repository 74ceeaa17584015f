"""A Predictor's saved form: `model.json`, `weights.safetensors` and the user's modules in `code`.

A run copies only the modules that its config names or asks to keep, since one that is merely
imported may hold a password. Of those others it notes the place and a digest, in `imported.txt`.
"""

import atexit
import hashlib
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from trainrig.config.factory import (
    code_of,
    look_in_working_folder,
    require_trust,
    untrusted_modules,
)
from trainrig.config.imports import (
    digest_of_source,
    file_of,
    imported_files,
    is_installed,
    source_of,
)
from trainrig.config.schema import Spec
from trainrig.data.recipe import Recipe
from trainrig.errors import RunError, TrainrigError
from trainrig.formatting import counted, listed
from trainrig.io.files import absolute, read_json, read_text, write_bytes, write_json, write_text
from trainrig.migrations import MODEL_VERSION, upgrade_model
from trainrig.predictor.ensemble import Ensemble
from trainrig.predictor.predictor import Predictor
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


CODE, IMPORTED = "code", "imported.txt"


@dataclass(frozen=True)
class _Module:
    """One of the user's modules, as it was in training."""

    relative: Path
    """Its path from the folder that it is imported from, such as `parts/sizes.py`."""
    digest: str
    file: Path
    """The run's copy, or else the user's file, which may since have changed or gone."""

    @property
    def name(self) -> str:
        parts = [*self.relative.parts[:-1], self.relative.name.partition(".")[0]]
        return ".".join(parts).removesuffix(".__init__")

    @property
    def is_edited(self) -> bool:
        """Whether an import finds other code now, or finds none and `file` has other code."""
        if found := file_of(self.name):
            return digest_of_source(source_of(self.name, found)) != self.digest
        return self.file.is_file() and not self.is_at_hand

    @property
    def is_at_hand(self) -> bool:
        return self.file.is_file() and digest_of_source(self.file.read_bytes()) == self.digest


def save_code(config: Mapping[str, Any], model: Path) -> None:
    """Copy the modules that `config` names or lists in `keep_modules`, and note their imports.

    Installed packages are left out, since they are the environment's to provide.
    """
    named, patterns = untrusted_modules(config), config.get("keep_modules", ())
    # What only a logger imports cannot change a result, and is the likeliest to hold a password.
    of_results = imported_files(untrusted_modules({**config, "logger": None}))
    lines = {}
    for name, file in imported_files(named).items():
        if is_installed(file) or name == "__main__":
            continue
        depth = name.count(".") + 1 + (file.stem == "__init__")
        relative, source = Path(*file.parts[-depth:]), source_of(name, file)
        is_asked = any(fnmatchcase(f"{name}.", f"{pattern}.*") for pattern in patterns)
        if file.suffix == ".py" and (name in named or is_asked or not source.strip()):
            (model / CODE / relative).parent.mkdir(parents=True, exist_ok=True)
            write_bytes(model / CODE / relative, source)
        elif name in of_results:
            lines[name] = f"{relative.as_posix()} {digest_of_source(source)} {file.resolve()}\n"
    if lines:
        (model / CODE).mkdir(parents=True, exist_ok=True)
        write_text(model / CODE / IMPORTED, "".join(lines.values()))
        log.info(
            f"The run needs your modules {listed(lines)} as they are now, and has no copy of them. "
            "keep_modules=[NAME,...] would store them."
        )


def use_saved_code(model: Path, *, over_edits: bool = True) -> None:
    """Let the modules of training be imported where they are missing or, `over_edits`, edited.

    Raises `RunError` if an edited module would be used all the same.
    """
    modules = _modules_of(model)
    edited = [module for module in modules if module.is_edited] if over_edits else []
    if not edited:
        missing = [module for module in modules if not file_of(module.name)]
        if gone := [module.relative.as_posix() for module in missing if not module.file.is_file()]:
            log.warning(
                f"The run has no copy of your {listed(gone)}. Work in a folder that has your "
                "modules, or train with keep_modules=[NAME,...]."
            )
        if missing:
            sys.path.append(str(_folder_with(modules, model)))
        return
    changed = (
        f"The code of {listed(m.relative.as_posix() for m in edited)} has changed since training"
    )
    if lost := [module.relative.as_posix() for module in edited if not module.is_at_hand]:
        raise RunError(
            f"{changed}, and the run has no copy of {listed(lost)}. Undo the edit or, if it cannot "
            f"change a result, delete that file's line in {model / CODE / IMPORTED}."
        )
    if any(module.name.partition(".")[0] in sys.modules for module in edited):
        raise RunError(
            f"{changed}, and this process has already imported the new code. Load the model "
            "before that import, or in a new process."
        )
    log.warning(f"{changed}. The code of training is used, so the results are still the run's.")
    sys.path.insert(0, str(_folder_with(modules, model)))


def edited_files(model: Path) -> list[str]:
    """Return the files of the user's modules that are not as they were in training."""
    return [module.relative.as_posix() for module in _modules_of(model) if module.is_edited]


def _modules_of(model: Path) -> list[_Module]:
    code = model / CODE
    if not code.is_dir():
        return []
    look_in_working_folder()
    copies = {path.relative_to(code): path for path in sorted(code.rglob("*.py"))}
    modules = [
        _Module(at, digest_of_source(path.read_bytes()), path) for at, path in copies.items()
    ]
    lines = read_text(code / IMPORTED, RunError).splitlines() if (code / IMPORTED).exists() else []
    for line in filter(str.strip, lines):
        relative, digest, file = [*line.split(" ", 2), "", ""][:3]
        if not file or Path(relative).is_absolute() or ".." in Path(relative).parts:
            raise RunError(f"{code / IMPORTED} is damaged, in the line '{line}'.")
        if Path(relative) not in copies:
            modules.append(_Module(Path(relative), digest, Path(file)))
    return modules


def _folder_with(modules: Sequence[_Module], model: Path) -> Path:
    """Return one folder that holds all `modules`, since a package cannot be spread over two."""
    if all(module.file.is_relative_to(model) for module in modules):
        return model / CODE
    folder = Path(tempfile.mkdtemp(prefix="trainrig-code-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for module in modules:
        file = module.file if module.is_at_hand else file_of(module.name) or module.file
        if file.is_file():
            (folder / module.relative).parent.mkdir(parents=True, exist_ok=True)
            (folder / module.relative).symlink_to(file)
    return folder
