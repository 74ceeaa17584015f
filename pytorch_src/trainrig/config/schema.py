"""The typed schema of a training and of an inference."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, NonNegativeFloat, PositiveFloat, PositiveInt

from trainrig.errors import ConfigError
from trainrig.formatting import suggestion
from trainrig.migrations import CONFIG_VERSION

Seed = Annotated[int, pydantic.Field(ge=0, lt=2**32)]
Accelerator = Literal["auto", "cpu", "cuda", "gpu"]
Args = Annotated[dict[str, Any], BeforeValidator(lambda args: {} if args is None else args)]
Text = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) is int else value)]
Patterns = Annotated[list[str], BeforeValidator(lambda p: [p] if isinstance(p, str) else p or [])]


SHORT_KEYS = {
    "data": "data_loader.args.data_dir",
    "normal": "task.args.normal",
    **{
        key: f"data_loader.args.{key}"
        for key in ("target", "inputs", "window", "stride", "baseline", "remaining_life")
    },
}
"""The keys of a training that stand for longer ones. No run stores them."""


class Settings(pydantic.BaseModel):
    """A block of options that refuses unknown keys."""

    model_config = pydantic.ConfigDict(
        extra="forbid", frozen=True, defer_build=True, protected_namespaces=()
    )

    @classmethod
    def parse(cls, options: object, key: str = "") -> Self:
        """Check `options`, which stand at the dotted `key`; raise `ConfigError` if wrong."""
        try:
            return cls.model_validate(options)
        except pydantic.ValidationError as error:
            raise explain(error, key) from None

    def check_plug_ins(self) -> None:
        """Check the class and the arguments of each `{module, type, args}` among the options."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, options: Any) -> Any:
        for name in options if isinstance(options, Mapping) else ():
            if name not in cls.model_fields:
                raise KeyFault(name, f"unknown key. {cls.advice_on(name)}")
        return options

    @classmethod
    def advice_on(cls, unknown: str) -> str:
        return suggestion(unknown, cls.model_fields)


class KeyFault(ValueError):
    """An unknown key and the advice on it. Pydantic hands it on to `explain`."""


def explain(error: pydantic.ValidationError, key: str) -> ConfigError:
    """Turn pydantic's findings into one message that names the key."""
    findings = error.errors()
    first = findings[0]
    cause = first.get("ctx", {}).get("error")
    if isinstance(cause, KeyFault):
        return ConfigError(cause.args[1], _dotted(key, *first["loc"], cause.args[0]))
    if first["type"] == "missing":
        return ConfigError("this key needs a value.", _dotted(key, *first["loc"]))
    # A union fails once for each of its members, and each adds its own name to the location.
    members = [
        finding
        for finding in findings
        if finding["loc"][:-1] == first["loc"][:-1] and finding["input"] is first["input"]
    ]
    location = first["loc"][:-1] if len(members) > 1 else first["loc"]
    wishes = " or ".join(
        dict.fromkeys(member["msg"].removeprefix("Input should be ") for member in members)
    )
    return ConfigError(f"got {first['input']!r}, but expected {wishes}.", _dotted(key, *location))


def _dotted(*parts: object) -> str:
    return ".".join(str(part) for part in parts if part != "")


class Spec(Settings):
    """A plug-in: the class `type` in `module`, and its constructor's `args`."""

    module: str
    type: str
    args: Args = {}

    def with_args(self, **args: Any) -> Self:
        return self.model_copy(update={"args": self.args | args})


class SchedulerSpec(Spec):
    interval: Literal["epoch", "step"] = "epoch"


class CallbackSpec(Spec):
    module: str = "trainrig.callbacks"


class ParameterGroup(pydantic.BaseModel):
    """The parameters whose names `match`. Any other key is an option of the optimizer for them."""

    model_config = pydantic.ConfigDict(extra="allow", frozen=True, defer_build=True)
    match: Annotated[Patterns, pydantic.Field(min_length=1)]

    @property
    def settings(self) -> dict[str, Any]:
        return self.model_extra or {}


class OptimizerSpec(Spec):
    module: str = "torch.optim"
    type: str = "AdamW"
    groups: list[ParameterGroup] = []


def _without_nulls(named: Any) -> Any:
    if isinstance(named, Mapping):
        return {name: value for name, value in named.items() if value is not None}
    return {} if named is None else named


class TrainerConfig(Settings):
    epochs: PositiveInt = 100
    accelerator: Accelerator = "auto"
    devices: PositiveInt = 1
    threads: PositiveInt | None = None
    precision: Literal["32-true", "bf16-mixed", "16-mixed", 32, "32"] = "32-true"
    deterministic: bool = True
    compile: bool = False
    resident_gb: NonNegativeFloat = 1.0
    monitor: str = "loss"
    early_stopping: PositiveInt | None = None
    min_delta: NonNegativeFloat = 0.0
    gradient_clip: PositiveFloat | None = None
    accumulate: PositiveInt = 1
    checkpoint_every_steps: PositiveInt | None = None
    checkpoint_every_seconds: PositiveFloat = 60.0
    keep_checkpoints: PositiveInt = 2
    freeze: Patterns = []
    log_every_steps: PositiveInt | None = None


_WITHOUT_STEPS = ("accelerator", "devices", "threads", "deterministic", "monitor")
STEP_KEYS = (
    *("optimizer", "lr_scheduler", "callbacks"),
    *(f"trainer.{key}" for key in TrainerConfig.model_fields if key not in _WITHOUT_STEPS),
)
"""The keys that only gradient steps heed. A run that takes none does not store them."""


class TrainConfig(Settings):
    format_version: int = pydantic.Field(CONFIG_VERSION, ge=CONFIG_VERSION, le=CONFIG_VERSION)
    name: Text = "run"
    runs_dir: Text = "runs"
    run_dir: Text | None = None
    seed: Seed = 0
    report: bool = True
    init_from: Text | None = None
    feedback: Text | None = None
    trust: bool = False
    keep_modules: Patterns = []
    data_loader: Spec
    model: Spec
    task: Spec
    scaling: dict[str, Any] = {}
    optimizer: OptimizerSpec = pydantic.Field(default_factory=OptimizerSpec)
    lr_scheduler: SchedulerSpec | None = None
    logger: Spec | None = None
    callbacks: Annotated[dict[str, CallbackSpec], BeforeValidator(_without_nulls)] = {}
    trainer: TrainerConfig = pydantic.Field(default_factory=TrainerConfig)

    @pydantic.model_validator(mode="after")
    def _name_labels(self) -> Self:
        """Add the columns that `normal` names to a window loader's `labels`: they are no inputs."""
        loader, normal = self.data_loader, self.task.args.get("normal")
        if loader.type != "SeriesDataLoader" or not loader.args.get("window"):
            return self
        labels = loader.args.get("labels") or []
        labels = [labels] if isinstance(labels, str) else labels
        if not (isinstance(normal, Mapping) and isinstance(labels, list)):
            return self
        labels = [*labels, *(name for name in normal if name not in labels)]
        return self.model_copy(update={"data_loader": loader.with_args(labels=labels)})

    @classmethod
    def advice_on(cls, unknown: str) -> str:
        """Suggest the dotted key for an option that was typed without its block, as `epochs`."""
        if unknown in TrainerConfig.model_fields:
            return f"Did you mean 'trainer.{unknown}'?"
        advice = suggestion(unknown, [*cls.model_fields, *SHORT_KEYS])
        return f"{advice} An option of the loader is written data_loader.args.{unknown}."


class Overrides(Settings):
    args: Args = {}


class InferHardware(Settings):
    accelerator: Accelerator = "auto"
    devices: PositiveInt = 1
    threads: PositiveInt | None = None


class InferConfig(Settings):
    run: Text
    data: Text | None = None
    feedback: Text | None = None
    split: Literal["train", "val", "test", "all"] | None = None
    runs_dir: Text | None = None
    out: Text | None = None
    report: bool = True
    drift: bool = True
    trust: bool = False
    data_loader: Overrides = pydantic.Field(default_factory=Overrides)
    task: Overrides = pydantic.Field(default_factory=Overrides)
    trainer: InferHardware = pydantic.Field(default_factory=InferHardware)
