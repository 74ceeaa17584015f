"""The usual way to let a table's column have empty cells."""

from trainrig.config import Spec

EMPTY = "(empty)"


def fill_for(name: str, is_text: bool) -> Spec:
    """Return the transform that makes empty text a category, or masks an empty number."""
    if is_text:
        args = {"field": name, "value": EMPTY}
        return Spec(module="trainrig.transforms", type="FillMissing", args=args)
    return Spec(module="trainrig.transforms", type="MaskMissing", args={"field": name})
