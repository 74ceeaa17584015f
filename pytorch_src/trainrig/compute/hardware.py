"""Choosing the device and the number of threads, and describing the machine."""

import os
import platform
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch

from trainrig.compute.ranks import Ranks
from trainrig.errors import ConfigError
from trainrig.formatting import counted
from trainrig.io.allocation import usable_cores
from trainrig.terminal import log


def choose_device(accelerator: str, ranks: Ranks) -> torch.device:
    """Return this rank's device. With `auto`, all ranks take the CPU if CUDA fails on any."""
    # PyTorch's default lets convolutions round their float32 inputs to 10 bits.
    torch.backends.cudnn.allow_tf32 = False
    torch.set_float32_matmul_precision("highest")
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
    threads = threads or max(1, min(torch.get_num_threads(), usable_cores()) // sharing)
    torch.set_num_threads(threads)
    return threads


def use_deterministic_kernels(wanted: bool) -> None:
    """Choose the kernels. An operation with no deterministic one still runs, with a warning."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    # `use_deterministic_algorithms` would import the compiler, which takes as long as torch itself.
    torch.set_deterministic_debug_mode("warn" if wanted else "default")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = not wanted


@contextmanager
def torch_as_new() -> Iterator[None]:
    """Give the block PyTorch's defaults, and afterwards put back all that a run may change."""
    backends: Any = torch.backends
    precisions = [backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv]
    switches = [
        *((owner, "fp32_precision") for owner in [*precisions, backends.cudnn.rnn]),
        (backends.cudnn, "benchmark"),
        (torch.utils.deterministic, "fill_uninitialized_memory"),
    ]
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with ExitStack() as stack:
        for owner, name in switches:
            stack.callback(setattr, owner, name, getattr(owner, name))
        # PyTorch refuses to read its older switches once the newer ones above contradict them.
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        with suppress(RuntimeError):
            stack.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
        stack.callback(_restore_kernels, torch.get_deterministic_debug_mode())
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        if gpus:
            stack.callback(torch.cuda.set_device, torch.cuda.current_device())
        stack.enter_context(torch.random.fork_rng(gpus))
        stack.enter_context(torch.inference_mode(False))  # It turns gradients on too.
        stack.enter_context(torch.autocast("cpu", enabled=False))
        stack.enter_context(np.errstate(all="warn", under="ignore"))
        torch.set_default_dtype(torch.float32)
        yield


def _restore_kernels(mode: int) -> None:
    torch.set_deterministic_debug_mode(mode)
    if "torch._inductor.config" in sys.modules:  # The compiler has a switch of its own.
        torch.use_deterministic_algorithms(mode > 0, warn_only=mode == 1)


def describe(device: torch.device, ranks: Ranks) -> dict[str, Any]:
    """Return the facts of the machine that can change a result in its last digits."""
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "threads": torch.get_num_threads(),
        "ranks": ranks.count,
    }
