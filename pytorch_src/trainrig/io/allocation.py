"""What the system or SLURM has given this process: its cores, and its place among srun's tasks."""

import math
import os
import re
from contextlib import suppress
from pathlib import Path

CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def usable_cores() -> int:
    """Return how many cores this process and its children may keep busy."""
    has_affinity = hasattr(os, "sched_getaffinity")
    limits = [len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1]
    with suppress(OSError, ValueError):  # A container's limit, or `max` if it has none.
        quota, period = map(int, CPU_QUOTA.read_text().split())
        limits.append(math.ceil(quota / period))
    tasks = srun_tasks_per_node()
    with suppress(KeyError, ValueError, IndexError):
        if tasks and "SLURM_CPUS_PER_TASK" in os.environ:
            limits.append(int(os.environ["SLURM_CPUS_PER_TASK"]))
        else:
            sharing = tasks[int(os.environ["SLURM_NODEID"])] if tasks else 1
            limits.append(int(os.environ["SLURM_CPUS_ON_NODE"]) // sharing)
    return max(1, min(limits))


def srun_tasks_per_node() -> list[int]:
    """Return how many tasks srun has started on each node: none in a batch script or a shell."""
    if "SLURM_PTY_PORT" in os.environ:
        return []
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    return [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
