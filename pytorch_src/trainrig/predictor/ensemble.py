"""`Ensemble`: the runs of a sweep as one Predictor, which averages their predictions."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
from torch import Tensor, nn

from trainrig.data import Batch, Loader, Record
from trainrig.data.loader import for_inference
from trainrig.data.splits import Split
from trainrig.errors import RunError
from trainrig.predictor.predictor import Predictor
from trainrig.tasks.base import Outputs, Tally
from trainrig.tasks.head import Head, heads_of, merged
from trainrig.tasks.hooks import columns_for

OF_MEMBERS = "as each member prepares it"


class MemberBatches:
    """The same records as each member prepares them. As a batch, it is the first member's."""

    def __init__(self, each: Sequence[Batch]) -> None:
        self.each = each

    @property
    def ids(self) -> Sequence[int | str]:
        return self.each[0].ids

    def __getitem__(self, name: str) -> Any:
        return self.each[0][name]

    def __contains__(self, name: str) -> bool:
        return name in self.each[0]

    def to(self, device: Any, non_blocking: bool = False) -> Self:
        return type(self)([batch.to(device, non_blocking) for batch in self.each])


class Ensemble(Predictor):
    """The mean of several Predictors, each of which prepares and scales a record in its own way.

    Its fields, categories and task are those of the first member, which knows all classes.
    """

    def __init__(self, members: Sequence[Predictor]) -> None:
        nn.Module.__init__(self)
        lead = _lead(members)
        self.members = [lead, *(member for member in members if member is not lead)]
        self._registered = nn.ModuleList(self.members)
        self.recipe, self.specs, self.ranges = lead.recipe, lead.specs, lead.ranges
        self.scaling, self.model, self.task = lead.scaling, lead.model, lead.task
        self.about, self.reference, self._has_cautioned = lead.about, lead.reference, False

    def prepare(self, record: Any) -> Record:
        each = [member.prepare(record) for member in self.members]
        return each[0] | {OF_MEMBERS: each}

    def collate(self, records: Sequence[Record], ids: Sequence[int | str] | None = None) -> Batch:
        by_member = zip(*(record[OF_MEMBERS] for record in records), strict=True)
        pairs = zip(self.members, by_member, strict=True)
        return MemberBatches([member.collate(own, ids) for member, own in pairs])

    def batches(self, loader: Loader, plan: Sequence[np.ndarray]) -> Iterator[Batch]:
        """Yield a batch for each entry of `plan`. `loader` serves the first member."""
        loaders = [loader, *(self._loader_for(member, loader) for member in self.members[1:])]
        return map(MemberBatches, zip(*(own.batches(plan) for own in loaders), strict=True))

    def forward(self, batch: Any) -> list[Any]:
        return [member(own) for member, own in zip(self.members, batch.each, strict=True)]

    def decode(self, output: Any, batch: Any) -> Outputs:
        each = [m.decode(*own) for m, *own in zip(self.members, output, batch.each, strict=True)]
        return merged(same[0].averaged(same, each) for same in self._heads())

    def graph_outputs(self, output: Any, batch: Any) -> dict[str, Tensor]:
        parts = zip(self.members, output, batch.each, strict=True)
        each = [member.graph_outputs(*own) for member, *own in parts]
        return merged(same[0].averaged_in_graph(same, each) for same in self._heads())

    def losses(self, output: Any, batch: Batch) -> Tally:
        """An average has no loss, since each member's is in its own scaled units."""
        return {}

    def _heads(self) -> Iterator[Sequence[Head]]:
        """Yield each head of the task, as all members have it."""
        return zip(*(heads_of(member.task) for member in self.members), strict=True)

    def _loader_for(self, member: Predictor, served: Loader) -> Loader:
        recipe = member.recipe
        if recipe == self.recipe:
            return copy.copy(served)  # Workers serve one pass at a time.
        targets = [name for name in recipe.targets if name in served.fields]
        split = Split(served.selection, {"all": served.indices})
        loader = for_inference(served, split, recipe, targets, columns_for(member.task))
        if len(loader.indices) != len(served.indices):
            damage = next(iter(loader.records.damage.values()))
            raise RunError(f"One of the models cannot take a record that the others can. {damage}")
        return loader


def members_of(predictor: Predictor) -> Sequence[Predictor]:
    """Return an ensemble's members, or else the predictor alone."""
    return predictor.members if isinstance(predictor, Ensemble) else [predictor]


def _lead(members: Sequence[Predictor]) -> Predictor:
    """Return the member that knows all classes, after checking that all solve one problem."""

    def classes(member: Predictor) -> set[tuple[str, object]]:
        categories, targets = member.scaling.categories, member.recipe.targets
        return {(name, label) for name in targets for label in categories(name) or ()}

    def problem(member: Predictor) -> tuple[object, ...]:
        recipe = member.recipe
        targets = [recipe.fields[name] for name in recipe.targets]
        return member.loader_class, recipe.inputs, targets, [*map(type, heads_of(member.task))]

    lead = max(members, key=lambda member: len(classes(member)))
    if not heads_of(lead.task):
        raise RunError(
            f"Models with the task {type(lead.task).__name__} cannot be averaged. Give one run."
        )
    if any(problem(m) != problem(lead) or not classes(m) <= classes(lead) for m in members):
        raise RunError(
            "The runs of this sweep differ in their loader, inputs, targets, classes or task, so "
            "they cannot be averaged. Give one run."
        )
    return lead
