"""Turning volumes between orientations such as `RAS` and `LPI`, by swapping and flipping axes."""

import numpy as np

from trainrig.errors import ConfigError

_PAIRS = ("LR", "PA", "IS")
_DIRECTION = {letter: place for place, pair in enumerate(_PAIRS) for letter in pair}


def orientation_of(affine: np.ndarray) -> str:
    """Where i, j and k point most nearly. An affine that does not tell is taken for `RAS`."""
    import nibabel

    codes = nibabel.aff2axcodes(affine) if np.isfinite(affine).all() else "RAS"
    return "".join(codes) if all(codes) else "RAS"


def require_orientation(letters: str, key: str) -> None:
    if sorted(_DIRECTION.get(letter, -1) for letter in letters) != [0, 1, 2]:
        raise ConfigError(f"got '{letters}', but expected one each of {', '.join(_PAIRS)}.", key)


def axes_for(given: str, wanted: str) -> list[int]:
    """For each axis of `wanted`, the axis of `given` that runs along it."""
    directions = [_DIRECTION[letter] for letter in given]
    return [directions.index(_DIRECTION[letter]) for letter in wanted]


def turned(values: np.ndarray, given: str, wanted: str) -> np.ndarray:
    """A view of `values`, whose first three axes are in the orientation `given`."""
    swapped = np.moveaxis(values, axes_for(given, wanted), range(3))
    return np.flip(swapped, tuple(n for n, letter in enumerate(wanted) if letter not in given))
