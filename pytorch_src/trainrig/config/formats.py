"""The one table, outside `datasets/` and `configs/`, that knows the built-in formats."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Format:
    loader: str
    """The class that configs name."""
    preset: str
    """The `data_loader` preset under a file that names this class and chooses no preset."""
    demo: str | None = None
    """The module whose `write_demo` makes synthetic data."""
    demo_job: str | None = None
    """The short key that says what to learn from that data, where the preset does not."""
    packages: tuple[str, ...] = ()
    """What it imports from the extra of the format's name."""
    dialect: str | None = None
    """The module whose `translate(settings, command)` turns its own config files into ours."""
    dialect_keys: tuple[str, ...] = ()
    """Top-level keys that tell such a file from one of ours."""


FORMATS = {
    "croissant": Format("CroissantDataLoader", "croissant"),
    "rddac": Format(
        "RDDACDataLoader",
        "rddac_force",
        demo="trainrig.datasets.rddac.demo",
    ),
    "nps": Format(
        "NPSDataLoader",
        "nps_hits",
        demo="trainrig.datasets.nps.demo",
        packages=("sklearn", "torch_geometric"),
        dialect="trainrig.datasets.nps.compat.dialect",
        dialect_keys=("arch", "n_gpu", "save_dir", "model_pth", "inference"),
    ),
    "atomic": Format(
        "AtomicDataLoader",
        "atomic",
        demo="trainrig.datasets.atomic.demo",
        packages=("ase", "periodictable", "torch_geometric", "vesin", "zarr"),
    ),
    "shards": Format(
        "ShardDataLoader",
        "shards",
        demo="trainrig.datasets.shards.demo",
        packages=("msgpack",),
    ),
    "bids": Format(
        "BIDSDataLoader",
        "bids",
        demo="trainrig.datasets.bids.demo",
        packages=("bidsschematools", "monai", "nibabel"),
    ),
    "table": Format(
        "TableDataLoader",
        "table",
        demo="trainrig.datasets.table.demo",
        demo_job="target=grade",
        packages=("openpyxl",),
    ),
    "series": Format(
        "SeriesDataLoader",
        "series",
        demo="trainrig.datasets.series.demo",
        demo_job="normal={result:OK}",
    ),
    "torch_dataset": Format("TorchDatasetLoader", "torch_dataset"),
}

MODULE_ALIASES = {f"datasets.{name}": f"trainrig.datasets.{name}" for name in FORMATS}
EXTRAS = {name: entry.packages for name, entry in FORMATS.items()} | {
    "export": ("onnx", "onnxruntime", "onnxscript"),
    "hdf5": ("hdf5plugin",),
    "mdf": ("asammdf",),
    "mlflow": ("mlflow",),
    "serve": ("fastapi", "prometheus_client", "uvicorn"),
    "tdms": ("nptdms",),
    "tune": ("optuna",),
}


def missing_extra(error: BaseException) -> str | None:
    """How to install the package that `error` misses, if one of our extras has it."""
    package = str(getattr(error, "name", "")).split(".")[0]
    extras = [name for name, packages in EXTRAS.items() if package in packages]
    if not isinstance(error, ModuleNotFoundError) or not extras:
        return None
    commands = " or ".join(f"pip install '.[{extra}]'" for extra in extras)
    return f"The package {package} is not installed. In trainrig's folder, run: {commands}"
