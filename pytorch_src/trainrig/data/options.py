"""The options that every loader takes."""

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from trainrig.config.factory import complete
from trainrig.config.schema import KeyFault, Seed, Settings, Spec
from trainrig.data.record_table import Where
from trainrig.data.transform import Transform

ARGS = "data_loader.args"
CACHE_GB = 20.0
Share = NonNegativeInt | Annotated[float, pydantic.Field(ge=0, le=1)]
"""A whole number of records, or a fraction of them."""


class LoaderOptions(Settings):
    """The options of every loader. "Loader options" in docs/reference/config.md explains each."""

    inputs: str | list[str] | None = None
    target: str | list[str] | None = None
    where: Where | None = None
    transforms: list[Spec] = []  # noqa: RUF012 (pydantic copies defaults)
    augment: list[Spec] = []  # noqa: RUF012
    repeats: PositiveInt = 1
    length: PositiveInt | dict[str, PositiveInt] | None = None
    variable_length: Literal["resample", "pad", "error"] = "resample"
    on_error: Literal["raise", "skip"] = "raise"

    validation_split: Literal["official"] | Share | None = None
    test_split: Share = 0
    split_seed: Seed = 0
    split_by: str | None = None
    split_in_order: str | None = None
    stratify: bool | str | None = None
    folds: Annotated[int, pydantic.Field(ge=2)] | None = None
    fold: NonNegativeInt | None = None
    allow_leaks: bool = False

    batch_size: PositiveInt = 32
    shuffle: bool = True
    shuffle_block: PositiveInt | None = None
    seed: Seed = 0
    num_workers: NonNegativeInt = 0
    start_method: Literal["fork", "forkserver", "spawn"] | None = None
    cache: bool = True
    cache_gb: NonNegativeFloat = CACHE_GB

    @pydantic.model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        if both := set(self.input_names) & set(self.target_names):
            raise KeyFault("target", f"'{both.pop()}' is an input too.")
        if self.split_in_order and (self.folds or self.stratify not in (None, False, "auto")):
            raise KeyFault("split_in_order", "a split in order cannot have folds or be stratified.")
        if self.fold is not None and self.folds is None:
            raise KeyFault("folds", "fold needs folds, the number of folds.")
        if self.folds and (self.fold is None or self.fold >= self.folds):
            raise KeyFault("fold", f"choose a fold from 0 to {self.folds - 1}.")
        return self

    def check_plug_ins(self) -> None:
        for position, spec in enumerate(self.transforms):
            complete(spec, Transform, f"{ARGS}.transforms.{position}")

    @property
    def usable_cache_gb(self) -> float:
        return self.cache_gb if self.cache else 0

    @property
    def input_names(self) -> list[str]:
        return as_list(self.inputs)

    @property
    def target_names(self) -> list[str]:
        return as_list(self.target)


def as_list(names: Any) -> list[str]:
    return [names] if isinstance(names, str) else list(names or [])
