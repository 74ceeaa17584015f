"""Choosing the device and the number of threads, and describing the machine."""

import os
import platform
from typing import Any

import torch

from trainrig.compute.ranks import Ranks
from trainrig.errors import ConfigError
from trainrig.formatting import counted

_THREADS_OF_MACHINE = torch.get_num_threads()  # Before one job of a sweep sets it for the next.


def choose_device(accelerator: str, ranks: Ranks) -> torch.device:
    gpus = 0 if accelerator == "cpu" else torch.cuda.device_count()
    if not gpus:
        if accelerator not in ("auto", "cpu"):
            raise ConfigError("this machine has no CUDA GPU. Use cpu.", "trainer.accelerator")
        return torch.device("cpu")
    if ranks.local_count > gpus:
        raise ConfigError(
            f"{ranks.local_count} processes cannot share {counted(gpus, 'GPU')}.", "trainer.devices"
        )
    torch.cuda.set_device(ranks.local_rank)
    return torch.device("cuda", ranks.local_rank)


def use_threads(threads: int | None, ranks: Ranks) -> int:
    """Set and return the number of threads. By default the ranks share the machine's."""
    threads = threads or max(1, _THREADS_OF_MACHINE // ranks.local_count)
    torch.set_num_threads(threads)
    return threads


def use_deterministic_kernels(wanted: bool) -> None:
    """An operation that has no deterministic kernel still runs, with a warning from PyTorch."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(wanted, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = not wanted


def describe(device: torch.device, ranks: Ranks) -> dict[str, Any]:
    """What can change a result in its last digits."""
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "threads": torch.get_num_threads(),
        "ranks": ranks.count,
    }
