"""Checkpoint files: written atomically, read without running code, and pruned."""

import io
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainrig.errors import RunError
from trainrig.io.files import write_bytes
from trainrig.migrations import CHECKPOINT_VERSION, upgrade_checkpoint
from trainrig.predictor import Predictor, storage
from trainrig.runs.folder import CHECKPOINTS


def snapshot(predictor: Predictor, best_tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return the part of a checkpoint that every run has, whether or not it takes steps."""
    return {
        "predictor": storage.describe(predictor),
        "tensors": storage.tensors_of(predictor),
        "best_tensors": best_tensors,
    }


def save_checkpoint(run: Path, step: int, state: dict[str, Any], keep: int) -> None:
    content = io.BytesIO()
    torch.save({"format_version": CHECKPOINT_VERSION, **state}, content)
    folder = run / CHECKPOINTS
    folder.mkdir(exist_ok=True)
    write_bytes(folder / f"step-{step:09d}.pt", content.getbuffer())
    for old in [*_checkpoints(run)[:-keep], *folder.glob(".*.partial")]:
        old.unlink()


def load_checkpoint(run: Path) -> dict[str, Any]:
    """Return the newest checkpoint. If it is damaged, it is for the user to fall back."""
    if not (paths := _checkpoints(run)):
        raise RunError(f"{run / CHECKPOINTS} holds no checkpoint, so the run cannot be resumed.")
    try:
        with zipfile.ZipFile(paths[-1]) as archive:
            if any(member.compress_type for member in archive.infolist()):
                raise RunError(
                    f"The checkpoint {paths[-1]} is compressed, so trainrig did not write it."
                )
            if archive.testzip():
                raise zipfile.BadZipFile
        state = torch.load(paths[-1], map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise RunError(
            f"The checkpoint {paths[-1]} holds pickled objects, which could run code. "
            "It was not loaded."
        ) from None
    except (OSError, RuntimeError, EOFError, zipfile.BadZipFile) as error:
        advice = f" Delete it to go on from {paths[-2].name}." if len(paths) > 1 else ""
        raise RunError(f"The checkpoint {paths[-1]} is damaged or cut short.{advice}") from error
    upgrade_checkpoint(state if isinstance(state, dict) else {}, paths[-1])
    return state


def _checkpoints(run: Path) -> list[Path]:
    return sorted((run / CHECKPOINTS).glob("step-*.pt"))
