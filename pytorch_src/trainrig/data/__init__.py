"""The engine that every format plugs into. Nothing here imports torch until a batch is made."""

from trainrig.data.batch import Batch, FieldBatch, Ragged
from trainrig.data.field import Axis, Field, Fields, Record
from trainrig.data.loader import Loader, build_loader
from trainrig.data.source import Source
from trainrig.data.transform import Augmentation, FieldTransform, Transform

__all__ = [
    "Augmentation",
    "Axis",
    "Batch",
    "Field",
    "FieldBatch",
    "FieldTransform",
    "Fields",
    "Loader",
    "Ragged",
    "Record",
    "Source",
    "Transform",
    "build_loader",
]
