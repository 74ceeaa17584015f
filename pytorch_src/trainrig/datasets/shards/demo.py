"""Synthetic vibration waveforms, a few of which hold the knocks of a damaged bearing."""

import uuid
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trainrig.data.location import SYNTHETIC_MARK
from trainrig.datasets.shards.samples import packable
from trainrig.datasets.shards.writer import write_keyed
from trainrig.errors import ConfigError

CACHED_NAME = "shards-synthetic-v1"
DEFAULT_RECORDS, FEWEST_RECORDS, MOST_RECORDS = 4000, 60, 10**7
SAMPLES_PER_SHARD = 500
LENGTH, SENSORS, ANOMALY_EVERY = 512, 8, 20
SPLIT_CYCLE = ("train", "val", "test", "train", "train", "train")


@packable
class SensorReading:
    waveform: NDArray[np.float32]
    sensor_id: str
    temperature: float
    anomaly: bool
    split: str


def write_demo(folder: Path, records: int = DEFAULT_RECORDS, seed: int = 0) -> None:
    """Write `records` readings, of which one in 20 in each split is anomalous."""
    if not FEWEST_RECORDS <= records <= MOST_RECORDS:
        raise ConfigError(
            f"Shard demo data has {FEWEST_RECORDS} to {MOST_RECORDS:,} records, not {records:,}."
        )
    folder.mkdir(parents=True, exist_ok=True)
    (folder / SYNTHETIC_MARK).write_text(
        "Synthetic vibration waveforms. Nothing here was measured.\n"
        f"One in {ANOMALY_EVERY} holds a few short, ringing knocks, and has anomaly = true.\n",
        encoding="utf-8",
    )
    readings = _readings(records, np.random.RandomState(seed))
    write_keyed(readings, folder / "readings.tar", maxcount=SAMPLES_PER_SHARD, manifest=True)


def _readings(count: int, random: np.random.RandomState) -> Iterator[tuple[str, SensorReading]]:
    for number in range(count):
        group, place = divmod(number, ANOMALY_EVERY)
        if place == 0:
            anomalous_place = random.randint(ANOMALY_EVERY)
        sensor, anomaly = random.randint(SENSORS), place == anomalous_place
        reading = SensorReading(
            waveform=_waveform(sensor, anomaly, random),
            sensor_id=f"sensor_{sensor:02}",
            temperature=random.normal(20, 3),
            anomaly=anomaly,
            split=SPLIT_CYCLE[group % len(SPLIT_CYCLE)],
        )
        # Keys are the records' ids, so the same seed must give the same ones.
        yield str(uuid.UUID(bytes=random.bytes(16), version=4)), reading


def _waveform(sensor: int, anomaly: bool, random: np.random.RandomState) -> np.ndarray:
    """Two harmonics and noise. Both vary in strength, so loudness does not give a knock away."""
    time = np.arange(LENGTH)
    phase = 2 * np.pi * (time / (40 + 5 * sensor) + random.rand())
    hum = random.uniform(0.7, 1.3) * (np.sin(phase) + 0.3 * np.sin(3 * phase))
    values = hum + random.normal(0, random.uniform(0.15, 0.3), LENGTH)
    if anomaly:
        strength = random.uniform(0.6, 1.5)
        for start in range(random.randint(100), LENGTH, random.randint(90, 140)):
            since = time[: LENGTH - start]
            values[start:] += strength * np.exp(-since / 10) * np.sin(2 * np.pi * since / 5)
    return values.astype(np.float32)
