"""Recognising a last row that totals the others."""

import re
from collections.abc import Mapping

import numpy as np

_LABEL = re.compile(
    r"\W*(grand |overall |sub-?)?(totals?|totale?|totaal|sum|summe|suma|somme|gesamt\w*|average|"
    r"mean|mittelwert|all|σ|合计|合計|итого)\b.*",  # noqa: RUF001
    re.IGNORECASE,
)
FEWEST_TERMS = 5
"""With fewer values above it, and no label, a last value may well be their sum by chance."""


def totalled_columns(columns: Mapping[str, np.ndarray]) -> list[str]:
    """The columns whose last value sums or averages the others, if that is no coincidence."""
    sums, means, evident, numbers, is_labelled = [], [], False, 0, False
    for name, values in columns.items():
        if len(values) < 3:
            return []
        last = values[-1]
        if isinstance(last, str):
            is_labelled |= bool(_LABEL.fullmatch(last)) and not (values[:-1] == last).any()
        elif values.dtype.kind in "fiu" and np.isfinite(last):
            numbers += 1
            terms = values[:-1][np.isfinite(values[:-1]) & (values[:-1] != 0)].astype(float)
            total, sizes = terms.sum(), np.abs(terms)
            # A sheet sums values before it rounds them for display.
            slack = 1e-3 * abs(total) + 1e-3 * np.sqrt(np.square(terms).sum())
            if len(terms) > 1 and abs(last - total) <= slack:
                sums.append(name)
                evident |= len(terms) >= FEWEST_TERMS and abs(last) > 1.5 * sizes.max()
            elif np.ptp(values) and abs(last * np.isfinite(values[:-1]).sum() - total) <= slack:
                means.append(name)
    if is_labelled:
        return sums + means
    return sums if evident and 2 * len(sums + means) >= numbers else []
