"""What an exported graph takes, and the way from there to each prepared field.

A field may be given raw or prepared. Where its steps leave prepared values as they are, one input
takes both forms. Otherwise the raw and the prepared form are an optional input each.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from trainrig.data import Field, Fields, Transform
from trainrig.data.field import TEXT
from trainrig.data.recipe import FitLength, Pipeline
from trainrig.errors import RunError
from trainrig.predictor import Predictor
from trainrig.predictor.ensemble import Ensemble

GRAPH_OF_NODE = Field("batch", "int64", (None,), "node")
"""Which record of the batch each node belongs to, counted from 0."""

Step = tuple[Transform, Fields]


@dataclass(frozen=True)
class Input:
    name: str
    field: Field
    """Its shape has None where any size goes."""
    is_raw: bool
    """Whether it takes the value as the data holds it."""
    optional: bool = False
    categories: Sequence[Any] | None = None
    masks: str | None = None
    """If it is a mask, the input that it belongs to."""

    @property
    def dtype(self) -> str:
        if self.masks:
            return "bool"
        if self.categories or self.field is GRAPH_OF_NODE:
            return "int64"
        return "float32" if self.field.dtype == "float32" else "float64"

    @property
    def shape(self) -> list[int | str]:
        """With a name for each axis of any size."""
        if self.field.level == "node":
            return ["nodes", *(size or 1 for size in self.field.shape[1:])]
        owner = self.masks or self.name
        names = [f"{owner}_rows", *(f"{owner}_{axis}" for axis in range(2, 8))]
        return ["batch", *(size or n for size, n in zip(self.field.shape, names, strict=False))]


@dataclass(frozen=True)
class Route:
    """How the graph gets one prepared field, with its mask and extent."""

    field: Field
    sources: dict[str, str]
    """The graph's input for each value that the steps start from."""
    steps: Sequence[Step] = ()
    prepared: dict[str, str] = dataclasses.field(default_factory=dict)
    """Inputs that, if given, stand in for the steps' results."""


@dataclass(frozen=True)
class Interface:
    fields: Fields
    """The prepared fields, companions included."""
    inputs: dict[str, Input] = dataclasses.field(default_factory=dict)
    routes: list[Route] = dataclasses.field(default_factory=list)
    outside: list[Step] = dataclasses.field(default_factory=list)
    """The steps that are left to whoever feeds the graph."""
    of_members: Sequence["Interface"] = ()
    """For an ensemble, each member's own routes and categories."""

    @classmethod
    def of(cls, predictor: Predictor, targets: Sequence[str] = (), *, raw: bool = True) -> Self:
        """For the model's inputs, and for the measured `targets` that its task scores."""
        if isinstance(predictor, Ensemble):
            return cls._shared([cls.of(member, targets, raw=raw) for member in predictor.members])
        recipe, interface = predictor.recipe, cls(predictor.recipe.fields)
        names = [*recipe.inputs, *targets]
        pipeline = Pipeline(recipe, recipe.raw, names)
        has_nodes = any(recipe.fields[name].level == "node" for name in names)
        for name in names:
            prepared = recipe.fields[name]
            steps, sources = _steps_to(prepared, pipeline)
            categories, is_target = predictor.scaling.categories(name), name in targets
            made = pipeline.fields[name]
            sources = {key: _sized(source, made, prepared) for key, source in sources.items()}
            is_direct = bool(prepared.extent) or _keeps_prepared_values(prepared, steps, sources)
            # Without resampling, nothing tells how many raw rows give the prepared ones.
            is_sized = is_direct or None not in made.shape[:1]
            is_traceable = all(_has_tensor_form(step) for step, _ in steps)
            if categories or has_nodes or not raw:
                interface._add_prepared(prepared, steps, categories=categories)
            elif not (is_traceable and is_sized) or _has_text(sources):
                interface._add_resampled(prepared, steps, optional=is_target)
            elif is_target or is_direct:
                interface._add_raw(prepared, steps, sources, optional=is_target)
            else:
                interface._add_both(prepared, steps, sources)
        if has_nodes:
            interface._add(Input("batch", GRAPH_OF_NODE, is_raw=True))
        return interface

    @classmethod
    def _shared(cls, each: Sequence[Self]) -> Self:
        """Return the interface that feeds all members. It knows all their categories."""
        forms = [{name: entry.shape for name, entry in own.inputs.items()} for own in each]
        if any(form != forms[0] for form in forms) or any(
            own.outside and own.fields != each[0].fields for own in each
        ):
            raise RunError(
                "The runs of this sweep take inputs of different shapes, so one graph cannot feed "
                "them all. Train them with one data_loader.args.length, or export one run."
            )
        inputs = dict(each[0].inputs)
        for name, entry in inputs.items():
            if entry.categories:
                known = (c for own in each for c in own.inputs[name].categories or ())
                inputs[name] = replace(entry, categories=list(dict.fromkeys(known)))
        return replace(each[0], inputs=inputs, of_members=each)

    def _add_prepared(self, prepared: Field, steps: Sequence[Step], categories: Any) -> None:
        self.outside.extend(steps)
        sources = self._add_field(prepared, is_raw=not steps, categories=categories)
        self.routes.append(Route(prepared, sources))

    def _add_resampled(self, prepared: Field, steps: Sequence[Step], optional: bool) -> None:
        """The transforms stay outside, but their result may have any number of rows."""
        inside = [step for step in steps[-1:] if isinstance(step[0], FitLength)]
        self.outside.extend(steps[: len(steps) - len(inside)])
        given = _any_rows(prepared) if inside else prepared
        sources = self._add_field(given, is_raw=False, optional=optional, optional_mask=True)
        self.routes.append(Route(prepared, sources, inside))

    def _add_raw(self, prepared: Field, steps: Sequence[Step], raw: Fields, optional: bool) -> None:
        sources = self._add_sources(raw, optional)
        # A prepared input comes with the mask that the steps would otherwise make.
        if prepared.mask and prepared.mask not in sources and not (prepared.extent or optional):
            owner = self.inputs[sources[prepared.name]]
            axes = len(self.fields[prepared.mask].shape)
            mask = Field(prepared.mask, "bool", owner.field.shape[:axes], prepared.level)
            sources[mask.name] = self._add(Input(mask.name, mask, True, True, masks=owner.name))
        self.routes.append(Route(prepared, sources, steps))

    def _add_both(self, prepared: Field, steps: Sequence[Step], raw: Fields) -> None:
        given = self._add_field(prepared, is_raw=False, optional=True, optional_mask=True)
        self.routes.append(Route(prepared, self._add_sources(raw, True), steps, given))

    def _add_sources(self, raw: Fields, optional: bool) -> dict[str, str]:
        owners = {source.mask: name for name, source in raw.items() if source.mask}
        names: dict[str, str] = {}
        for name in sorted(raw, key=owners.__contains__):
            masks = names[owners[name]] if name in owners else None
            names[name] = self._add(
                Input(name, raw[name], True, optional or bool(masks), masks=masks)
            )
        return names

    def _add_field(
        self,
        prepared: Field,
        *,
        is_raw: bool,
        optional: bool = False,
        categories: Any = None,
        optional_mask: bool = False,
    ) -> dict[str, str]:
        """Add an input for a prepared field and each of its companions, and return their names."""
        name = self._add(Input(prepared.name, prepared, is_raw, optional, categories))
        names = {prepared.name: name}
        if prepared.mask:
            axes = len(self.fields[prepared.mask].shape)
            mask = Field(prepared.mask, "bool", prepared.shape[:axes], prepared.level)
            names[mask.name] = self._add(Input(mask.name, mask, is_raw, optional_mask, masks=name))
        if prepared.extent:
            extent = self.fields[prepared.extent]
            names[extent.name] = self._add(Input(extent.name, extent, is_raw, optional))
        return names

    def _add(self, new: Input) -> str:
        """Return its name. A raw value whose name a prepared one has is `raw_<name>`."""
        old = self.inputs.get(new.name)
        if old and old.is_raw != new.is_raw:
            raw, prepared = (new, old) if new.is_raw else (old, new)
            if raw is old:
                self._rename(old.name, f"raw_{old.name}")
                return self._add(prepared)
            return self._add(replace(raw, name=f"raw_{raw.name}"))
        optional = new.optional and (old is None or old.optional)
        self.inputs[new.name] = replace(new, optional=optional)
        return new.name

    def _rename(self, old: str, new: str) -> None:
        self.inputs[new] = replace(self.inputs.pop(old), name=new)
        for name, entry in self.inputs.items():
            if entry.masks == old:
                self.inputs[name] = replace(entry, masks=new)
        for route in self.routes:
            route.sources.update({key: new for key, name in route.sources.items() if name == old})


def _steps_to(prepared: Field, pipeline: Pipeline) -> tuple[list[Step], Fields]:
    """The steps of `pipeline` that lead to one field, and the raw fields that they start from."""
    steps: list[Step] = []
    needed = _with_companions(prepared)
    for transform, fields in reversed(pipeline.steps):
        if needed & set(transform.writes):
            steps.insert(0, (transform, fields))
            reads = (_with_companions(fields[name]) for name in transform.reads)
            needed = (needed - set(transform.writes)).union(*reads)
    return steps, {name: source for name, source in pipeline.raw.items() if name in needed}


def _sized(source: Field, made: Field, prepared: Field) -> Field:
    """Give a raw field its size in training on each axis that the steps leave open in `made`."""
    open_sizes = {n: prepared.shape[n] for n, size in enumerate(made.shape) if size is None}
    shape = tuple(size or open_sizes.get(axis) for axis, size in enumerate(source.shape))
    return replace(source, shape=shape)


def _with_companions(described: Field) -> set[str]:
    return {name for name in (described.name, described.mask, described.extent) if name}


def _has_tensor_form(transform: Transform) -> bool:
    """An inherited `in_graph` does not count if a subclass has changed what the transform does."""
    for kind in type(transform).__mro__:
        if "in_graph" in vars(kind):
            return kind is not Transform
        if vars(kind).keys() & {"apply", "__call__"}:
            break
    return False


def _has_text(fields: Fields) -> bool:
    return any(source.dtype == TEXT for source in fields.values())


def _keeps_prepared_values(prepared: Field, steps: Sequence[Step], sources: Fields) -> bool:
    in_place = prepared.name in sources and sources.keys() <= _with_companions(prepared)
    return in_place and all(transform.idempotent for transform, _ in steps)


def _any_rows(prepared: Field) -> Field:
    return replace(prepared, shape=(None, *prepared.shape[1:]))
