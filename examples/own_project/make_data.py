"""Write synthetic recordings to ./data. A worn bearing adds a faint, fast wobble."""

from pathlib import Path

import numpy as np

folder, random = Path("data"), np.random.default_rng(0)
folder.mkdir()
(folder / "SYNTHETIC").touch()
for id in range(120):
    time = np.linspace(0, 1, random.integers(200, 256))[:, None]
    state = random.choice(["sound", "worn"])
    shake = np.sin(2 * np.pi * (9 * time + random.random(2))) + random.normal(
        0, 0.2, (len(time), 2)
    )
    if state == "worn":
        shake += 0.5 * np.sin(2 * np.pi * (60 * time + random.random(2)))
    np.savetxt(folder / f"{id}_{state}.txt", shake, "%.4f")
