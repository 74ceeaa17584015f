"""The base classes of transforms."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from trainrig.data.field import Field, Fields, Record


class Transform(ABC):
    """A pure function of a record. Its output is cached, and it is saved with the model.

    It runs only if something that it `writes` is needed, and sees at least what it `reads`.
    """

    reads: Sequence[str]
    writes: Sequence[str]
    takes_columns = False
    """Whether a call on whole columns of a table gives what a call on each row would."""

    idempotent = False
    """Whether its own output passes through it unchanged, even after resampling."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.takes_columns = vars(cls).get("takes_columns", False)  # A subclass may work otherwise.

    @abstractmethod
    def describe(self, fields: Fields) -> Sequence[Field]:
        """Return the fields that it writes, given the `fields` that reach it."""

    @abstractmethod
    def __call__(self, record: Record, fields: Fields) -> Record:
        """Return the values that it writes. Raises `DamagedRecordError` if the record is unfit."""

    def on_many(self, records: Sequence[Record], fields: Fields) -> Sequence[Record | None]:
        """Optional: what `__call__` gives for each record, or None to leave a record to it.

        Override it where a batch of records is quicker than one at a time.
        """
        return [None] * len(records)

    def in_graph(self, batch: Record, fields: Fields) -> Record:
        """Optional: `__call__` on tensors with a batch axis, which puts it into an ONNX export."""
        raise NotImplementedError


class TensorTransform(Transform):
    """A transform that is written once, as `in_graph`. A record goes through it as a batch of one.

    `in_graph` marks a damaged record by NaN. Extend `__call__` to raise an error with the cause.
    If it drops rows, they are those of the first field that it `writes`.
    """

    def __call__(self, record: Record, fields: Fields) -> Record:
        import torch

        from trainrig.data.tensor_ops import ROWS, as_batch

        masks = [fields[name].mask for name in self.reads if name in fields]
        batch = {name: as_batch(record[name]) for name in (*self.reads, *masks) if name}
        with torch.inference_mode():
            made = {name: part.numpy()[0] for name, part in self.in_graph(batch, fields).items()}
        if ROWS in made:
            made[self.writes[0]] = made[self.writes[0]][: made.pop(ROWS)[0]]
        return made


class FieldTransform(Transform):
    """The base of a transform that changes one field of each record. Write `apply`.

    Its output is cached, and the saved model applies it to new data too. So it must depend on
    nothing but the record and its own arguments.

    Args:
        field: The name of the field to read.
        output: The name of a new field for the result. By default it replaces `field`.

    Example:
        >>> from trainrig.data import Field, FieldTransform
        >>> class Tare(FieldTransform):
        ...     def apply(self, values, field):
        ...         return values - values[0]
        >>> Tare("force", output="net")({"force": [2, 5, 3]}, {"force": Field("force")})
        {'net': array([0, 3, 1])}
    """

    def __init__(self, field: str, output: str | None = None) -> None:
        self.field, self.output = field, output or field
        self.reads, self.writes = (self.field,), (self.output,)

    @abstractmethod
    def apply(self, values: np.ndarray, field: Field) -> np.ndarray:
        """Return the new values. `values` must not be changed."""

    def describe_output(self, field: Field) -> Field:
        """Override this if `apply` changes the shape, dtype, channels or units."""
        return field

    def describe(self, fields: Fields) -> Sequence[Field]:
        return [replace(self.describe_output(fields[self.field]), name=self.output)]

    def __call__(self, record: Record, fields: Fields) -> Record:
        return {self.output: self.apply(np.asarray(record[self.field]), fields[self.field])}


class Augmentation(ABC):
    """The base of a random change to training records, which is made anew in each epoch.

    Write `__call__`, and draw only from the generator that it is given, so that a run repeats.

    Example:
        >>> import numpy as np
        >>> from trainrig.data import Augmentation
        >>> class FlipSign(Augmentation):
        ...     def __call__(self, record, fields, random):
        ...         return {"force": record["force"] * random.choice([-1, 1])}
        >>> changed = FlipSign()({"force": np.array([1, 2])}, {}, np.random.default_rng(0))
        >>> abs(changed["force"])
        array([1, 2])
    """

    @abstractmethod
    def __call__(self, record: Record, fields: Fields, random: np.random.Generator) -> Record:
        """Return the values that it changes. `record` holds read-only views of the cache."""
