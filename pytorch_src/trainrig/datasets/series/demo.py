"""Synthetic curves of a press that seats a pin in a bore, some of them with a planted fault."""

from pathlib import Path

import numpy as np

from trainrig.data.location import start_demo

CACHED_NAME = "series-synthetic-v1"
DEFAULT_RECORDS, FEWEST_RECORDS, MOST_RECORDS = 720, 10, 100_000
JOBS = {"Anomaly": ("normal", {"result": "OK"}), "Classification": ("target", "fault")}
"""The short key that says what each task learns here. The first task is the default."""
FAULTS = ("crack", "burr", "loose_fit", "not_seated")
FAULT_EVERY = 12
TIME = np.arange(100) / 50
"""In seconds: two of them, at 50 Hz."""


def write_demo(folder: Path, records: int = DEFAULT_RECORDS, seed: int = 0) -> None:
    """Write a CSV file of samples for each part, and `parts.csv`, which says which are faulty."""
    about = (
        "Synthetic curves of a press fit.\n"
        f"One part in {FAULT_EVERY} has a planted fault, which parts.csv names."
    )
    start_demo(folder, about, records, FEWEST_RECORDS, MOST_RECORDS)
    random = np.random.RandomState(seed)
    faults = np.full(records, "none", object)
    faulty = random.permutation(records)[: records // FAULT_EVERY]
    faults[faulty] = np.resize(FAULTS, len(faulty))

    (folder / "curves").mkdir()
    header, lines = "time (s),travel (mm),force (kN)", ["id,result,fault"]
    for number, fault in enumerate(faults, start=1):
        part, samples = f"P{number:04}", np.column_stack([TIME, *_press_fit(fault, random)])
        np.savetxt(folder / f"curves/{part}.csv", samples, "%.3f", ",", header=header, comments="")
        lines.append(f"{part},{'OK' if fault == 'none' else 'NOK'},{fault}")
    (folder / "parts.csv").write_text("\n".join([*lines, ""]), encoding="utf-8")


def _press_fit(fault: str, random: np.random.RandomState) -> tuple[np.ndarray, np.ndarray]:
    """Return the travel and the force. Friction grows as the pin goes in, until it meets its seat.

    Good parts differ in speed, fit and first contact, so no fixed band holds them closely.
    """
    stop = random.uniform(11.3, 11.6) if fault == "not_seated" else random.uniform(11.97, 12.03)
    travel = np.minimum(TIME * random.uniform(6.9, 7.1), stop)
    fit = random.uniform(0.6, 0.75) if fault == "loose_fit" else random.uniform(0.93, 1.07)
    depth = np.maximum(travel - random.uniform(1.9, 2.1), 0)
    force = fit * (0.8 * np.tanh(depth) + 0.35 * depth) + 10 * np.maximum(travel - 11.7, 0)
    place, size = random.uniform(4, 10), random.uniform(0.4, 0.9)
    if fault == "crack":
        force -= size * (travel > place) * np.exp(-np.abs(travel - place) / 2)
    elif fault == "burr":
        force += size * np.exp(-(((travel - place) / 0.3) ** 2))
    return travel + random.normal(0, 0.005, len(TIME)), force + random.normal(0, 0.03, len(TIME))
