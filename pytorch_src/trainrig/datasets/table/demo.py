"""A synthetic table of moulded parts, whose grade follows from the process parameters."""

from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from trainrig.data.location import start_demo

CACHED_NAME = "table-synthetic-v1"
DEFAULT_RECORDS, FEWEST_RECORDS, MOST_RECORDS = 600, 10, 10**7
JOBS = {
    "Classification": ("target", "grade"),
    "Regression": ("target", "weight"),
    "Anomaly": ("normal", {"grade": "good"}),
}
"""The short key that says what each task learns here. The first task is the default."""
FLOW_OF_MATERIAL = {"ABS": 0.0, "PC": -0.8, "PP": 0.8}


def write_demo(folder: Path, records: int = DEFAULT_RECORDS, seed: int = 0) -> None:
    """Write `parts.csv`, with the class `grade` and the number `weight` to predict."""
    about = (
        "A synthetic table of injection-moulded parts.\n"
        "Melt that flows too little gives a short shot, and melt that flows too well gives flash."
    )
    start_demo(folder, about, records, FEWEST_RECORDS, MOST_RECORDS)
    random = np.random.RandomState(seed)
    heat, pressure, cooling, chance, scatter = random.normal(size=(5, records))
    material = random.randint(len(FLOW_OF_MATERIAL), size=records)
    flow = np.array([*FLOW_OF_MATERIAL.values()])[material] + 0.1 * chance
    flow += np.tanh(heat) + 0.8 * pressure + 0.3 * heat * pressure
    columns = {
        "id": np.arange(1, records + 1),
        "machine": random.choice(["M1", "M2", "M3"], records),
        "material": np.array([*FLOW_OF_MATERIAL])[material],
        "melt_temperature": np.round(235 + 10 * heat, 1),
        "pressure": np.round(900 + 80 * pressure),
        "cooling_time": np.round(18 + 2 * cooling, 1),
        "weight": np.round(42 + 0.3 * flow + 0.1 * cooling + 0.1 * scatter, 2),
        "grade": np.array(["short_shot", "good", "flash"])[np.digitize(flow, [-1, 1])],
    }
    with (folder / "parts.csv").open("wb") as file:
        file.write(f"{','.join(columns)}\n".encode())  # Arrow would quote the header.
        plain = csv.WriteOptions(include_header=False, quoting_style="none")
        csv.write_csv(pa.table(columns), file, plain)
