"""What may befall the process of a command."""

import multiprocessing
import os
import signal
import sys

import torch

from trainrig.compute import ranks, signals


def die_on_opening(name, number=signal.SIGKILL):
    """As a command's `before`: the process gets the signal as it opens a file for writing."""

    def hook(event, details):
        if event == "open" and name in str(details[0]) and "w" in (details[1] or ""):
            os.kill(os.getpid(), number)

    sys.addaudithook(hook)


def count_a_gpu_that_cannot_start():
    """As a command's `before`. PyTorch counts GPUs without starting CUDA."""

    def fail(device):
        raise RuntimeError("The NVIDIA driver on your system is too old\nPlease update it")

    torch.cuda.device_count, torch.cuda.set_device = lambda: 1, fail


def offer_only_spawn():
    """As a command's `before`: what Windows has of start methods and signals."""
    multiprocessing.get_all_start_methods = lambda: ["spawn"]
    ranks._has_computed = True
    signals.STOP_SIGNALS.remove(signal.SIGUSR1)
    del signal.SIGUSR1
    multiprocessing.context._concrete_contexts.pop("forkserver")
