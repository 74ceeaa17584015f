"""What the fork server does once, so that the commands forked from it need not.

It only imports modules and fills libraries' caches. It must start no thread, open no file for
good and run no tensor operation, since each command would inherit that.
"""

import gc
import io
import pkgutil
from importlib import import_module

from matplotlib.figure import Figure

import trainrig
from trainrig.config.compose import compose_training
from trainrig.config.overrides import parse_overrides
from trainrig.config.schema import Settings

LIBRARIES = [
    *("support", "torch._dynamo", "torch.utils.serialization", "torch_geometric.nn", "monai"),
    *("mlcroissant", "rdflib.plugins.parsers.jsonld", "rdflib.plugins.serializers.jsonld"),
    *("sklearn.cluster", "sklearn.ensemble", "zarr", "ase.io.extxyz", "bidsschematools.schema"),
    *("pyarrow.parquet", "pyarrow.pandas_compat", "pydantic.type_adapter", "onnxscript.optimizer"),
]
LEFT_OUT = ("__main__", "serving", "optuna")
"""Tests hide the packages that the last two import, to see the advice on installing them."""


def subclasses_of(cls):
    return [cls, *(each for subclass in cls.__subclasses__() for each in subclasses_of(subclass))]


for name in LIBRARIES:
    import_module(name)
for module in pkgutil.walk_packages(trainrig.__path__, "trainrig."):
    if not any(word in module.name for word in LEFT_OUT):
        import_module(module.name)

for schema in subclasses_of(Settings):
    schema.model_rebuild()
parse_overrides(["a.b=[1,x,'y']", "c={d:1.5e-3,e:null}", "f=${c.d}", "g=true"])
for loader in ("croissant", "table", "series"):
    for more in ([], ["model=mlp"], ["task=classification"], ["task=anomaly"]):
        compose_training(None, parse_overrides([f"data_loader={loader}", *more])).settings()
figure = Figure(layout="constrained")
figure.subplots().plot([0, 1])
figure.savefig(io.BytesIO(), format="png")

gc.collect()
gc.freeze()  # A command's walk over all these objects would copy the memory that they lie in.
