"""Working inside somebody else's process: one call at a time, and with everything put back."""

import logging
import os
import random
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainrig.compute.signals import signal_passed_on
from trainrig.config.formats import missing_extra
from trainrig.errors import ConfigError
from trainrig.terminal import log_for_caller

_one_at_a_time = threading.RLock()
"""PyTorch's generator and switches belong to the whole process, and they decide the weights."""


@contextmanager
def borrowed_process(*, verbose: bool = False, cache: Path | None = None) -> Iterator[None]:
    """Run the block as a command would run, and then leave the process as it was found.

    Libraries change the environment and the warning filters as they are imported, so the block
    should hold the heavy imports too. `cache` is a folder that stands in for the user's cache.
    """
    with signal_passed_on(), _one_at_a_time, _python_state_kept(), log_for_caller(verbose):
        from trainrig.compute import hardware, ranks

        ranks.never_fork()
        if cache:
            os.environ["TRAINRIG_CACHE"] = str(cache)
        with hardware.torch_as_new():
            try:
                yield
            except ModuleNotFoundError as error:
                if advice := missing_extra(error):
                    raise ConfigError(advice) from error
                raise


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a new folder that only this user can read, and delete it afterwards."""
    # Windows cannot delete a cache file that is still mapped.
    with tempfile.TemporaryDirectory(prefix="trainrig-", ignore_cleanup_errors=True) as folder:
        yield Path(folder).resolve()


@contextmanager
def _python_state_kept() -> Iterator[None]:
    from omegaconf.basecontainer import BaseContainer

    environment, path = dict(os.environ), list(sys.path)
    resolvers, handlers = dict(BaseContainer._resolvers), list(logging.root.handlers)
    drawn = random.getstate()  # No run draws from it, but rich does as it is imported.
    try:
        with warnings.catch_warnings():
            yield
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        sys.path[:] = path
        random.setstate(drawn)
        BaseContainer._resolvers = resolvers
        logging.root.handlers[:] = handlers
