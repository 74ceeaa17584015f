"""Joining the tasks that SLURM's srun has started into the ranks of one run."""

import os
import re
import sys
from datetime import timedelta
from functools import cache

import torch.distributed as dist

from trainrig.errors import RunError
from trainrig.io.allocation import srun_tasks_per_node

PATIENCE = timedelta(minutes=15)
SWITCH = "TRAINRIG_JOIN_TASKS"
FIRST_PORT, PORTS = 20000, 10000
"""These lie below the ports that Linux hands out by itself."""

_store: "dist.Store | None" = None


def task_store() -> "dist.Store | None":
    """Return the store through which the tasks have met, if they have."""
    return _store


@cache
def meet_other_tasks() -> bool:
    """Meet srun's other tasks, and give this one the environment that torchrun would.

    Returns False if it is the only task, or if the tasks were given different commands.
    """
    global _store
    tasks, environment = srun_tasks_per_node(), os.environ
    if sum(tasks) < 2 or environment.get(SWITCH) == "0":
        return False
    rank, count = int(environment["SLURM_PROCID"]), sum(tasks)
    host, port = _meeting_place(is_one_node=len(tasks) == 1)
    try:
        store = dist.TCPStore(host, port, count, rank == 0, PATIENCE)
        store.set(f"command/{rank}", ascii(sys.argv[1:]))
        commands = {store.get(f"command/{other}") for other in range(count)}
        # The store ends with the first task, which must wait until all have read it.
        store.set(f"read/{rank}", "")
        if rank == 0:
            store.wait([f"read/{other}" for other in range(count)])
    except RuntimeError as error:
        raise RunError(
            f"The {count} tasks of srun could not meet at {host}:{port} "
            f"({str(error).splitlines()[0]}). MASTER_ADDR and MASTER_PORT name another place, "
            f"and {SWITCH}=0 keeps the tasks apart."
        ) from error
    if len(commands) > 1:
        return False
    if len(tasks) == 1 and sys.platform == "linux":
        environment.setdefault("GLOO_SOCKET_IFNAME", "lo")
    environment.update(
        RANK=str(rank),
        WORLD_SIZE=str(count),
        LOCAL_RANK=environment["SLURM_LOCALID"],
        LOCAL_WORLD_SIZE=str(tasks[int(environment["SLURM_NODEID"])]),
    )
    _store = store
    return True


def first_host(nodes: str) -> str:
    """Return the first of a SLURM node list: `gpu07` for `gpu[07-09,12],cpu3`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def _meeting_place(*, is_one_node: bool) -> tuple[str, int]:
    """Steps that share a node must not share a port, so it follows from their numbers."""
    environment = os.environ
    host = "127.0.0.1" if is_one_node else first_host(environment["SLURM_STEP_NODELIST"])
    step = 101 * int(environment["SLURM_JOB_ID"]) + int(environment["SLURM_STEP_ID"])
    port = environment.get("MASTER_PORT") or FIRST_PORT + step % PORTS
    return environment.get("MASTER_ADDR") or host, int(port)
