"""Running a job on several processes of this machine.

The ranks get the environment that torchrun would give them. torchrun itself is not used here,
since it would bury a rank's one message and its status under a report of its own.
"""

import multiprocessing
import os
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar

from trainrig.compute.ranks import Ranks, is_launched, joined
from trainrig.compute.stopping import on_stop_signal
from trainrig.data.workers import die_with_parent
from trainrig.errors import TrainrigError
from trainrig.terminal import is_log_shown, show_log

T = TypeVar("T")

SECONDS_TO_NOTE_THE_END = 3

_has_computed = False


def on_ranks(count: int, work: Callable[[Ranks], T]) -> T:
    """Run `work` on each rank, and return the first one's result.

    Under torchrun or srun, this process is a rank already.
    """
    global _has_computed
    if count == 1 or is_launched():
        _has_computed = True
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
