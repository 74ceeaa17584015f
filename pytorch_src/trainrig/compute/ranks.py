"""The processes that share a job: starting them, joining srun's tasks, and what they exchange.

Our own ranks get the environment that torchrun would give them. torchrun itself is not used, since
it would bury a rank's one message and its status under a report of its own.
"""

import multiprocessing
import os
import re
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from trainrig.compute.signals import on_stop_signal
from trainrig.data.workers import die_with_parent
from trainrig.errors import RunError, TrainrigError
from trainrig.io.allocation import srun_tasks_per_node
from trainrig.terminal import is_log_shown, show_log

T = TypeVar("T")

PLACE = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
PATIENCE = timedelta(hours=12)
"""Ranks may wait this long for one that builds a cache. One that dies is noticed at once."""
MEETING_PATIENCE = timedelta(minutes=15)
SWITCH = "TRAINRIG_JOIN_TASKS"
LOOPBACK = "127.0.0.1"
FIRST_PORT, PORTS = 20000, 10000
"""srun's tasks meet at one of these ports. They lie below those that Linux hands out by itself."""
SECONDS_TO_NOTE_THE_END = 3

_store: "dist.Store | None" = None
"""Where srun's tasks have met, if they have."""
_has_computed = False


@dataclass(frozen=True)
class Ranks:
    """This process's place among those of a job, and the ways to exchange values with them."""

    rank: int = 0
    count: int = 1
    local_rank: int = 0
    local_count: int = 1
    """How many of the ranks are on this machine."""
    is_task: bool = False
    """Whether srun started this process, and so has given it cores of its own."""

    @property
    def is_first(self) -> bool:
        """The first rank alone prints and writes."""
        return self.rank == 0

    def my_turns(self, items: Sequence[T]) -> Sequence[T]:
        """Return this rank's share of `items`, which are dealt out in turn."""
        return items[self.rank :: self.count]

    def gather(self, value: T) -> list[T]:
        """Return every rank's `value`, on every rank."""
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        dist.all_gather_object(values, value)
        return values

    def from_first(self, value: T | None) -> T:
        """Return the first rank's `value`, on every rank."""
        values: list[Any] = [value]
        if self.count > 1:
            dist.broadcast_object_list(values)
        return values[0]

    def add_up(self, numbers: list[float]) -> list[float]:
        """Return the sum over all ranks of each of `numbers`, on every rank."""
        if self.count == 1:
            return numbers
        totals = torch.tensor(numbers, dtype=torch.float64)
        dist.all_reduce(totals)
        return totals.tolist()

    def share_buffers(self, module: torch.nn.Module) -> None:
        """Give every rank the first one's running statistics."""
        for buffer in module.buffers() if self.count > 1 else ():
            packed = buffer.contiguous()  # NCCL refuses any other tensor, and gloo garbles it.
            dist.broadcast(packed, src=0)
            if packed is not buffer:
                buffer.copy_(packed)

    def wait_for_all(self) -> None:
        self.add_up([0])


def is_launched() -> bool:
    """Return whether torchrun, srun or our own launcher made this process one of a job's ranks."""
    return set(PLACE) <= os.environ.keys() or meet_other_tasks()


@contextmanager
def joined(meeting_place: str = "env://") -> Iterator[Ranks]:
    """Connect to the other ranks that the environment tells of, if there are any."""
    if not is_launched() or os.environ["WORLD_SIZE"] == "1":
        yield Ranks()
        return
    rank, count, local_rank, local_count = (int(os.environ[name]) for name in PLACE)
    store = _store
    ranks = Ranks(rank, count, local_rank, local_count, is_task=store is not None)
    if not ranks.is_first:
        show_log(False)
    if not dist.is_initialized():  # The jobs of a sweep share one connection.
        has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
        backend = "cpu:gloo,cuda:nccl" if has_nccl else "gloo"
        dist.init_process_group(
            backend, None if store else meeting_place, PATIENCE, count, rank, store
        )
    yield ranks
    ranks.wait_for_all()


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
        # Left to itself, the store listens on every interface, and asks no one for a password.
        is_private = rank == 0 and host == LOOPBACK
        listener = socket.create_server((host, port)).detach() if is_private else None
        store = dist.TCPStore(
            host, port, count, rank == 0, MEETING_PATIENCE, master_listen_fd=listener
        )
        store.set(f"command/{rank}", ascii(sys.argv[1:]))
        commands = {store.get(f"command/{other}") for other in range(count)}
        # The store ends with the first task, which must wait until all have read it.
        store.set(f"read/{rank}", "")
        if rank == 0:
            store.wait([f"read/{other}" for other in range(count)])
    except (RuntimeError, OSError) as error:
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
    host = LOOPBACK if is_one_node else first_host(environment["SLURM_STEP_NODELIST"])
    step = 101 * int(environment["SLURM_JOB_ID"]) + int(environment["SLURM_STEP_ID"])
    port = environment.get("MASTER_PORT") or FIRST_PORT + step % PORTS
    return environment.get("MASTER_ADDR") or host, int(port)


def never_fork() -> None:
    """Start ranks from a fresh server from now on, since torch's threads or CUDA may be in use."""
    global _has_computed
    _has_computed = True


def on_ranks(count: int, work: Callable[[Ranks], T]) -> T:
    """Run `work` on each rank, and return the first one's result.

    Under torchrun or srun, this process is a rank already.
    """
    if count == 1 or is_launched():
        never_fork()
        with joined() as ranks:
            return work(ranks)

    # Forked ranks share one import of torch. Its threads and CUDA do not survive a fork, so once
    # those may be in use, as in a sweep, the ranks are forked from a fresh server.
    can_fork = sys.platform == "linux" and not _has_computed
    fresh = "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"
    context: Any = multiprocessing.get_context("fork" if can_fork else fresh)
    if context.get_start_method() == "forkserver":
        context.set_forkserver_preload([getattr(work, "func", work).__module__])
    processes: list[Any] = []
    answers = []

    def pass_on(signal: int) -> None:
        # On Windows, Ctrl-C reaches every process, and os.kill would end them outright.
        for process in processes if os.name == "posix" else ():
            with suppress(ProcessLookupError):
                os.kill(process.pid, signal)

    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(count):
                answer, end = context.Pipe(duplex=False)
                settings = (_environment(rank, count), Path(folder, "ranks"), is_log_shown())
                process = context.Process(target=_be_rank, args=(work, end, *settings))
                process.start()
                end.close()
                processes.append(process)
                answers.append(answer)
            with on_stop_signal(pass_on, impatient=True):
                return _first_result(answers)
        finally:
            # The first rank goes last: the loss of the others makes it note how the run ended.
            for process in reversed(processes):
                if process is processes[0] and not answers[0].closed:
                    answers[0].poll(SECONDS_TO_NOTE_THE_END)
                process.kill()
                process.join()


def _environment(rank: int, count: int) -> dict[str, str]:
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    place = dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
    size = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(count))
    return loopback | dict(os.environ) | place | size


def _be_rank(
    work: Callable[[Ranks], Any],
    end: Connection,
    environment: dict[str, str],
    meeting_file: Path,
    shown: bool,
) -> None:
    die_with_parent()
    os.environ.update(environment)
    multiprocessing.set_start_method(None, force=True)  # Data workers start as they would alone.
    show_log(shown)
    try:
        with joined(meeting_file.as_uri()) as ranks:
            answer = work(ranks)
    except (TrainrigError, KeyboardInterrupt) as error:
        answer = error
    except Exception:
        answer = RuntimeError(f"Rank {environment['RANK']} failed:\n{traceback.format_exc()}")
    end.send(answer)
    # To leave now would make the others fail with a broken connection, and hide the cause.
    multiprocessing.parent_process().join()  # type: ignore[union-attr]


def _first_result(answers: list[Any]) -> Any:
    """Wait for all ranks, or until one fails."""
    results: dict[int, Any] = {}
    while waiting := [answer for rank, answer in enumerate(answers) if rank not in results]:
        rank = min(map(answers.index, wait(waiting)))
        try:
            results[rank] = answers[rank].recv()
        except EOFError:
            raise RuntimeError(f"Rank {rank} was killed.") from None
        answers[rank].close()
        if isinstance(results[rank], BaseException):
            raise results[rank]
    return results[0]
