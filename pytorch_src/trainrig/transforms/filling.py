"""The usual way to let a table's column have empty cells."""

from collections.abc import Iterable

from trainrig.config import Spec
from trainrig.data import Source

EMPTY = "(empty)"


def fill_for(name: str, is_text: bool) -> Spec:
    """Return the transform that makes empty text a category, or masks an empty number."""
    if is_text:
        args = {"field": name, "value": EMPTY}
        return Spec(module="trainrig.transforms", type="FillMissing", args=args)
    return Spec(module="trainrig.transforms", type="MaskMissing", args={"field": name})


def fills_for(source: Source, inputs: Iterable[str]) -> list[Spec]:
    """Return `fill_for` each of `inputs` that is a column of `source`."""
    columns = [name for name in inputs if name in source.columns]
    return [fill_for(name, source.column(name).dtype.kind in "UO") for name in columns]
