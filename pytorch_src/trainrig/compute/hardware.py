"""Choosing the device and the number of threads, and describing the machine."""

import os
import platform
from typing import Any

import torch

from trainrig.compute.ranks import Ranks
from trainrig.errors import ConfigError
from trainrig.formatting import counted
from trainrig.io.allocation import usable_cores
from trainrig.terminal import log

_THREADS_OF_MACHINE = torch.get_num_threads()  # Before one job of a sweep sets it for the next.


def choose_device(accelerator: str, ranks: Ranks) -> torch.device:
    """Return this rank's device. With `auto`, all ranks take the CPU if CUDA fails on any."""
    # PyTorch's default lets convolutions round their float32 inputs to 10 bits.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    gpus = 0 if accelerator == "cpu" else torch.cuda.device_count()
    if not gpus:
        if accelerator not in ("auto", "cpu"):
            raise ConfigError("this machine has no CUDA GPU. Use cpu.", "trainer.accelerator")
        return torch.device("cpu")
    has_own = ranks.is_task and gpus == 1 and "SLURM_GPUS_PER_TASK" in os.environ
    device = torch.device("cuda", 0 if has_own else ranks.local_rank % gpus)
    if causes := [cause for cause in ranks.gather(_start_cuda(device)) if cause]:
        if accelerator != "auto":
            raise ConfigError(f"CUDA cannot start ({causes[0]}). Use cpu.", "trainer.accelerator")
        log.warning(f"CUDA cannot start ({causes[0]}), so the CPU does the work.")
        return torch.device("cpu")
    if ranks.local_count > gpus and not has_own:
        raise ConfigError(
            f"{ranks.local_count} processes cannot share {counted(gpus, 'GPU')}.", "trainer.devices"
        )
    return device


def _start_cuda(device: torch.device) -> str | None:
    """Run one kernel, and return why that failed. A GPU is counted even with a wrong driver."""
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).add_(1).item()
    except Exception as error:
        return str(error).strip().partition("\n")[0] or type(error).__name__
    return None


def use_threads(threads: int | None, ranks: Ranks) -> int:
    """Set and return the number of threads. By default the ranks share their cores."""
    sharing = 1 if ranks.is_task else ranks.local_count
    threads = threads or max(1, min(_THREADS_OF_MACHINE, usable_cores()) // sharing)
    torch.set_num_threads(threads)
    return threads


def use_deterministic_kernels(wanted: bool) -> None:
    """Choose the kernels. An operation with no deterministic one still runs, with a warning."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(wanted, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = not wanted


def describe(device: torch.device, ranks: Ranks) -> dict[str, Any]:
    """Return the facts of the machine that can change a result in its last digits."""
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "threads": torch.get_num_threads(),
        "ranks": ranks.count,
    }
