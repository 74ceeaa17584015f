"""A transform that shows which records were read, and can hold up or end their reading."""

import os
import signal
import time
from pathlib import Path

from trainrig.data import FieldTransform
from trainrig.datasets.croissant import CroissantDataLoader

PROBE = {"module": "croissant.probes", "type": "Probe", "args": {"field": "signal"}}


class Probe(FieldTransform):
    """Notes its process in reads.txt. The environment steers it, since that keys no cache."""

    def apply(self, values, field):
        with Path("reads.txt").open("a") as notes:
            notes.write(f"{os.getpid()}\n")
        if len(readers()) == int(os.environ.get("PROBE_DIES_AT", 0)):
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(float(os.environ.get("PROBE_SECONDS", 0)))
        return values


def readers():
    """The process of each read so far."""
    notes = Path("reads.txt")
    return notes.read_text().split() if notes.exists() else []


def build_cache(args, environment):
    os.environ.update(environment)
    assert len(CroissantDataLoader(**args))
