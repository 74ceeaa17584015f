"""The rules of `model=auto`. They may change between releases, since a run stores their result."""

from typing import Any

from trainrig.errors import ConfigError
from trainrig.formatting import counted
from trainrig.models.auto.facts import Facts, Plan
from trainrig.models.auto.potential import potential
from trainrig.models.auto.volumes import volumes


def choose(facts: Facts) -> Plan:
    """Pick the rule by what the inputs are."""
    levels = {field.level for field in facts.inputs}
    if "voxel" in levels:
        return volumes(facts)
    if "edge" in levels and hasattr(facts.loader, "graph_sizes"):
        return potential(facts)
    if levels - {"record", "row"}:
        raise ConfigError("auto has no rule for these inputs. Leave it to the preset.", "model")
    return series(facts) if "row" in levels else table(facts)


def series(facts: Facts) -> Plan:
    return Plan(counted(facts.records(), "training record"), {"model": _model("FCN")})


def table(facts: Facts) -> Plan:
    return Plan(counted(facts.records(), "training record"), {"model": _model("MLP")})


def _model(name: str, **args: Any) -> dict[str, Any]:
    return {"module": "trainrig.models", "type": name, "args": args}
