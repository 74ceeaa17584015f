"""Options: how they are read, composed and checked, and how `{module, type, args}` is built."""

from trainrig.config.schema import Spec

__all__ = ["Spec"]
