"""Synthetic heads with lesions, and their masks, as a BIDS data set."""

from pathlib import Path

import numpy as np

from trainrig.datasets.bids import derivative
from trainrig.errors import ConfigError, DataError
from trainrig.io.files import read_json, write_json, write_text
from trainrig.terminal import progress_bar

CACHED_NAME = "bids-synthetic-v1"
DEFAULT_RECORDS = 24
NAME = "Synthetic head phantoms"
NAMES = {1: "grey matter", 2: "white matter", 3: "lesion"}
VOXEL_MM = 3.0
AIR, SKULL, FLUID, GREY, LESION, WHITE, SCALP = 0.0, 0.12, 0.22, 0.55, 0.45, 0.85, 0.8
"""Brightness. A lesion is nearly as grey matter is, and the scalp as white matter."""
README = f"{NAME}, made by trainrig. Nobody was scanned, and they show no real anatomy.\n"


def write_demo(folder: Path, records: int = DEFAULT_RECORDS, seed: int = 0) -> None:
    """Write `records` subjects, each with a T1w scan of its own size and a mask of three labels."""
    import nibabel

    if not 3 <= records <= 9999:
        raise ConfigError(f"BIDS demo data has 3 to 9,999 subjects, not {records:,}.")
    masks = folder / "derivatives" / "labels"
    derivative.describe(folder, NAME, "raw", License="CC0")
    derivative.describe(masks, f"{NAME}: masks", "derivative", DatasetLinks={"raw": "../.."})
    derivative.write_labels(masks, NAMES)
    write_text(folder / "README", README)
    write_json(folder / "T1w.json", {"Manufacturer": "synthetic", "MagneticFieldStrength": 3})
    columns = {"age": {"Description": "Made up", "Units": "year"}, "split": {"Description": "Use"}}
    write_json(folder / "participants.json", columns)

    rows: list[tuple[object, ...]] = [("participant_id", *columns)]
    with progress_bar("Writing synthetic data", records) as update:
        for number in range(1, records + 1):
            subject = f"sub-{number:0{max(2, len(str(records)))}}"
            random = np.random.RandomState([seed, number])
            scan, mask = phantom(random, tuple(random.randint(52, 65, 3)))
            affine = np.diag([VOXEL_MM] * 3 + [1])
            affine[:3, 3] = (random.uniform(-5, 5, 3) - VOXEL_MM * np.array(scan.shape) / 2).round(
                1
            )
            for root, suffix, values in ((folder, "T1w", scan), (masks, "dseg", mask)):
                image = nibabel.Nifti1Image(values, affine)
                image.set_qform(affine, "scanner")
                image.header.set_xyzt_units("mm", "sec")
                derivative.write_image(root / subject / "anat" / f"{subject}_{suffix}", image)
            split = {2: "val", 3: "test"}.get(number % 6, "train")
            rows.append((subject, random.randint(20, 80), split))
            update(number)
    derivative.write_tsv(folder / "participants.tsv", rows)


def phantom(random: np.random.RandomState, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """An int16 scan, with a gain, a bias field and Rician noise of its own, and its uint8 mask."""
    grid = np.meshgrid(
        *(np.linspace(-1, 1, n, dtype="f4") for n in shape), indexing="ij", sparse=True
    )

    def distance(centre: np.ndarray, radii: np.ndarray) -> np.ndarray:
        parts = zip(grid, centre.tolist(), radii.tolist(), strict=True)
        return np.sqrt(sum(((x - at) / radius) ** 2 for x, at, radius in parts))

    def ripple(frequency: float, waves: int = 6) -> np.ndarray:
        """A smooth random field with a standard deviation of about 1."""
        total = np.zeros(shape, "f4")
        for *rates, phase in (random.randn(waves, 4) * [*[frequency] * 3, 10]).tolist():
            total += np.cos(sum(rate * x for rate, x in zip(rates, grid, strict=True)) + phase)
        return total * (2 / waves) ** 0.5

    centre = random.uniform(-0.04, 0.04, 3)
    head = distance(centre, random.uniform(0.85, 0.95, 3))
    brain, white = head + 0.012 * ripple(5) < 0.78, head + 0.035 * ripple(5) < 0.6
    ventricle = distance(centre, random.uniform([0.07, 0.16, 0.07], [0.12, 0.24, 0.12])) < 1
    lesion = np.zeros(shape, bool)
    for _ in range(random.randint(2, 5)):
        direction = random.randn(3)
        place = centre + direction / np.linalg.norm(direction) * random.uniform(0.25, 0.34)
        lesion |= distance(place, random.uniform(0.1, 0.17, 3)) < 1

    tissues = [ventricle, lesion & white, white & brain, brain, head < 0.83, head < 0.91, head < 1]
    signal = np.select(tissues, [FLUID, LESION, WHITE, GREY, FLUID, SKULL, SCALP], AIR)
    signal *= 1 + 0.06 * ripple(1)
    noise = random.uniform(0.03, 0.05) * random.randn(2, *shape)
    scan = np.hypot(signal + noise[0], noise[1]) * random.uniform(400, 1600)
    return scan.astype(np.int16), np.select(tissues[:4], [0, 3, 2, 1]).astype(np.uint8)


def is_synthetic(root: Path) -> bool:
    path = root / derivative.DESCRIPTION
    return path.is_file() and read_json(path, DataError).get("Name") == NAME
