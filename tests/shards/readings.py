"""A small sample type, and tars made with the standard library."""

import io
import tarfile

import numpy as np
from numpy.typing import NDArray

from trainrig.datasets.shards import packable


@packable
class Reading:
    waveform: NDArray
    sensor_id: str
    temperature: float
    anomaly: bool


def readings(count, length=16, start=0):
    """Reading n has the temperature n. Every fourth is an anomaly, and lies 2 higher."""
    random = np.random.RandomState(start)
    return [
        Reading(
            (random.randn(length) + 2 * (n % 4 == 0)).astype("f4"),
            f"s{n % 5}",
            float(n),
            n % 4 == 0,
        )
        for n in range(start, start + count)
    ]


def numbers(samples):
    return [int(sample.temperature) for sample in samples]


def write_tar(path, members, dialect=tarfile.PAX_FORMAT):
    """`members` maps names to bytes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w", format=dialect) as tar:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(content), 1.5
            tar.addfile(member, io.BytesIO(content))
    return path


def members_of(path):
    with tarfile.open(path) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar}
