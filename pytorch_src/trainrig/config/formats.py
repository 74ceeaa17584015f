"""The one table, outside `datasets/` and `configs/`, that knows the built-in formats."""

from dataclasses import dataclass
from importlib.util import find_spec


@dataclass(frozen=True)
class Format:
    """How a built-in format is named in configs, known by its files and installed."""

    loader: str
    """The class that configs name."""
    preset: str
    """The `data_loader` preset under a file that names this class and chooses no preset."""
    demo: str | None = None
    """The module whose `write_demo` makes synthetic data."""
    manifest: tuple[str, str] | None = None
    """A file that marks a folder as being in this format, and a pattern that its start holds."""
    files: str | None = None
    """A pattern of the names of this format's files, in lower case."""
    packages: tuple[str, ...] = ()
    """What it imports from the extra of the format's name."""
    dialect: str | None = None
    """The module whose `translate(options, command)` turns its own config files into ours."""
    dialect_keys: tuple[str, ...] = ()
    """Top-level keys that tell such a file from one of ours."""


FORMATS = {
    "rddac": Format(
        "RDDACDataLoader",
        "rddac_force",
        demo="trainrig.datasets.rddac.demo",
        manifest=("process_parameters.csv", "blankholder_force.*oil_type"),
    ),
    "croissant": Format(
        "CroissantDataLoader", "croissant", manifest=("metadata.json", "mlcommons.org/croissant")
    ),
    "nps": Format(
        "NPSDataLoader",
        "nps_hits",
        demo="trainrig.datasets.nps.demo",
        files=r"hits\.npy",
        packages=("sklearn", "torch_geometric"),
        dialect="trainrig.datasets.nps.dialect",
        dialect_keys=("arch", "n_gpu", "save_dir", "model_pth", "inference"),
    ),
    "atomic": Format(
        "AtomicDataLoader",
        "atomic",
        demo="trainrig.datasets.atomic.loader",
        manifest=("zarr.json", "zarr_format"),
        files=r"(?!thumbs).*\.((ext)?xyz|traj|db|cif|zarr)(\.(gz|bz2|xz))?",
        packages=("ase", "periodictable", "torch_geometric", "vesin", "zarr"),
    ),
    "shards": Format(
        "ShardDataLoader",
        "shards",
        demo="trainrig.datasets.shards.demo",
        files=r".*\.(tar(\.(gz|bz2|xz|zst))?|tgz)",
        packages=("msgpack",),
    ),
    "bids": Format(
        "BIDSDataLoader",
        "bids",
        demo="trainrig.datasets.bids.demo",
        manifest=("dataset_description.json", "BIDSVersion"),
        files=r".*\.nii(\.gz)?",
        packages=("bidsschematools", "monai", "nibabel"),
    ),
    "table": Format(
        "TableDataLoader",
        "table",
        demo="trainrig.datasets.table",
        packages=("openpyxl",),
    ),
    "series": Format(
        "SeriesDataLoader",
        "series",
        demo="trainrig.datasets.series.demo",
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
    """Say how to install or upgrade the package that `error` misses, if an extra of ours has it."""
    package = str(getattr(error, "name", "")).split(".")[0]
    extras = [name for name, packages in EXTRAS.items() if package in packages]
    if not isinstance(error, ImportError) or not extras:
        return None
    commands = " or ".join(f"pip install '.[{extra}]'" for extra in extras)
    advice = f"In trainrig's folder, run: {commands}"
    if find_spec(package) is None:
        return f"The package {package} is not installed. {advice}"
    return f"The package {package} is installed, but too old or damaged ({error}). {advice}"
