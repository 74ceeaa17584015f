"""The manual's commands and Python examples run as they are written, page by page.

An example speaks of the reader's own files, such as `my.xyz` or `PATH`. The function in `READERS`
for its page makes those, and returns any Python names that the examples take for granted. `RUN`
is the run that was trained last.
"""

import doctest
import functools
import importlib
import re
import shlex
import shutil
from pathlib import Path

import ase.io
import nibabel
import numpy as np
import pandas as pd
import pytest
from ase.build import bulk
from ase.calculators.lj import LennardJones
from torch.utils.data import DataLoader

import trainrig
from support import API_PAGES, PAGES, ROOT, blocks, page_name, run, shared_data, train, write_series

QUICK = ("reference/cache.md", "guides/plugins.md", "formats/shards.md", "reference/training.md")
NOT_RUN = re.compile(r"^trainrig serve|hydra/launcher|\[-")
"""A server, a cluster's launcher, and a synopsis with optional parts. Other tests cover them."""
SCREW = ["data_loader=series", "task=anomaly", "task.args.normal={result:OK}"]
SCREW += ["data_loader.args.id_column=run", "data_loader.args.channels=[angle,torque]"]


def demo(format, folder, records):
    run("demo", format, folder, "--records", records).ok()


def press_data():
    """The default preset reads `./data`, which spares it the much larger demo data."""
    demo("rddac", "data", 36)


def write_table(path):
    x = np.arange(60)
    columns = {"x": x, "price": 2.0 * x, "length": x % 7, "state": np.where(x % 2, "on", "off")}
    pd.DataFrame(columns | {"outcome": np.where(x > 30, "well", "ill")}).to_csv(path, index=False)


def write_screws(folder, *single_curves):
    """Synthetic tightening runs, in the layout of the real ones."""
    Path(folder).mkdir(parents=True)
    runs, times = np.divmod(np.arange(60 * 20), 20)
    noise = np.random.default_rng(0).normal(0, 0.05, len(runs))
    torque = np.where(runs % 10 == 9, 0.5, 1) * times + noise
    curves = pd.DataFrame({"run": runs, "time": times, "angle": 9.5 * times, "torque": torque})
    curves.to_parquet(Path(folder, "curves.parquet"))
    results = {"run": range(60), "result": np.where(np.arange(60) % 10 == 9, "NOK", "OK")}
    pd.DataFrame(results).to_csv(Path(folder, "runs.csv"), index=False)
    for path in single_curves:
        curves[:20].to_csv(path, index=False)
    return {"times": times[:20], "angles": 9.5 * times[:20], "torques": torque[:20]}


def atomic():
    structures = [bulk("Si", a=5.2 + n / 50, cubic=True) for n in range(20)]
    for seed, atoms in enumerate(structures):
        atoms.rattle(0.05, seed=seed)
        atoms.calc = LennardJones(sigma=2.1, rc=5.0)
        atoms.info |= {"REF_energy": atoms.get_potential_energy(), "REF_stress": atoms.get_stress()}
        atoms.arrays["REF_forces"] = atoms.get_forces()
    for name in ("my.xyz", "new.xyz", "train.xyz"):
        ase.io.write(name, structures)
    Path("data").mkdir()
    ase.io.write("data/cells.xyz", structures)
    return {"structures": structures}


def bids():
    demo("bids", "my_study", 4)
    subjects = pd.read_csv("my_study/participants.tsv", sep="\t")
    subjects.assign(age=40).to_csv("my_study/participants.tsv", sep="\t", index=False)
    for name in ("other_study", "data"):
        shutil.copytree("my_study", name)
    shutil.copy(next(Path("my_study").glob("sub-*/anat/*T1w.nii.gz")), "my_scan.nii.gz")
    return {"run": "RUN", "path": "my_scan.nii.gz", "nibabel": nibabel}


def croissant():
    shutil.copytree(shared_data("croissant") / "titanic", "titanic")
    write_series(Path("my_data"))
    (example,) = (
        b for b in blocks(ROOT / "docs/formats/croissant.md", "yaml") if "my_data.yaml" in b
    )
    Path("my_data.yaml").write_text(example)


def inference():
    press_data()
    curve = write_screws("screw")
    train(*SCREW, "data_loader.args.data_dir=screw", to="runs/screw")
    run("export", "runs/screw", "include_records=true").ok()
    return {"angle": curve["angles"], "torque": curve["torques"]}


def models():
    write_table("houses.csv")
    Path("GunPoint").mkdir()
    labels = np.arange(20)[:, None] % 2
    for split in ("TRAIN", "TEST"):
        curves = labels + np.random.default_rng(len(split)).normal(0, 0.1, (20, 30))
        np.savetxt(f"GunPoint/GunPoint_{split}.tsv", np.hstack([labels, curves]), "%g", "\t")


def nps():
    demo("nps", "EVENTS", 20)
    for name in ("OTHER_EVENTS", "events", "data"):
        Path(name).symlink_to("EVENTS")
    Path("runs").mkdir()
    Path("runs/...").symlink_to("../RUN")
    return {name: np.load(f"EVENTS/0/{name}.npy") for name in ("hits", "geometry")}


def plugins():
    Path("my.py").write_text(
        "import torch\n"
        "class Data(torch.utils.data.TensorDataset):\n"
        "    def __init__(self, n):\n"
        "        super().__init__(torch.arange(30.0 * n).view(30, n), torch.arange(30.0))\n"
    )


def rddac():
    demo("rddac", "data", 108)
    Path("rddac").symlink_to("data")
    return {"DataLoader": DataLoader, "functools": functools}


def uncertainty():
    write_table("PATH")
    Path("CONFIG").write_text(
        "defaults: [{data_loader: table}, {task: classification}]\n"
        "data_loader: {args: {data_dir: PATH, inputs: [x], target: outcome}}\n"
    )
    run_briefly(["train", "-c", "CONFIG"])


READERS = {
    "README.md": lambda: write_screws("PATH", "new_part.csv"),
    "reference/anomaly.md": lambda: write_screws("screw", "part.csv"),
    "formats/atomic.md": atomic,
    "formats/bids.md": bids,
    "reference/config.md": press_data,
    "formats/croissant.md": croissant,
    "reference/distributed.md": press_data,
    "reference/inference.md": inference,
    "reference/models.md": models,
    "formats/nps.md": nps,
    "guides/plugins.md": plugins,
    "formats/rddac.md": rddac,
    "reference/reproducibility.md": press_data,
    "formats/series.md": lambda: write_screws("screw", "part.csv"),
    "reference/serving.md": lambda: write_screws("PATH/screw"),
    "formats/tables.md": lambda: write_table("patients.csv"),
    "reference/training.md": lambda: write_table("PATH"),
    "reference/uncertainty.md": uncertainty,
}


def commands_in(block):
    lines = block.replace("\\\n", " ").replace("/path/to/", "").splitlines()
    for line in (line.removeprefix("$ ") for line in lines):
        if re.match(r"trainrig |python (train|infer)\.py", line) and not NOT_RUN.search(line):
            _, command, *words = shlex.split(line, comments=True)
            yield [command.removesuffix(".py"), *words]


def run_briefly(command):
    """Run a command, on few curves and for one epoch by default. A training becomes `RUN`."""
    is_training = command[0] == "train" and "--help" not in command
    has_epochs = any("epochs=" in word for word in command)
    if is_training and not has_epochs:
        command = [*command, "trainer.epochs=1"]
    if command[:2] == ["demo", "series"] and "--records" not in command:
        command = [*command, "--records", "60"]
    before = set(Path().rglob("config.yaml"))
    run(*command).ok()
    if new := set(Path().rglob("config.yaml")) - before:
        Path("RUN").unlink(missing_ok=True)
        Path("RUN").symlink_to(min(new).parent)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=name, marks=[] if name in QUICK else pytest.mark.slow)
        for page, name in zip(PAGES, map(page_name, PAGES), strict=True)
        if blocks(page, "sh|console|python") and page not in API_PAGES
    ],
)
def test_a_pages_examples_run(page, cache):
    names = {"__name__": "__main__", "trainrig": trainrig}
    names |= READERS.get(page_name(page), dict)() or {}
    python = blocks(page, "python")
    for block in blocks(page, "sh|console|python"):
        if block in python:
            exec(block, names)
        else:
            for command in commands_in(block):
                run_briefly(command)
    if page_name(page) == "reference/inference.md":
        assert names["force"].shape == (1, 121, 5)
    names.clear()  # That ends the workers of an example's DataLoader.


def modules_with_examples():
    source = ROOT / "pytorch_src"
    for path in sorted(source.rglob("*.py")):
        if ">>> " in path.read_text(encoding="utf-8"):
            name = ".".join(path.relative_to(source).with_suffix("").parts)
            yield importlib.import_module(name.removesuffix(".__init__"))


def test_the_docstrings_examples_give_what_they_show(tmp_path, monkeypatch):
    """Each module's run in a folder of their own, with the data that the API's pages make."""
    Path("made").mkdir()
    monkeypatch.chdir("made")
    for block in (block for page in API_PAGES for block in blocks(page, "sh")):
        for command in commands_in(block):
            run_briefly([*command, *["report=false"] * (command[0] == "train")])
    results = {}
    for module in modules_with_examples():
        monkeypatch.chdir(shutil.copytree(tmp_path / "made", tmp_path / module.__name__))
        flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        results[module.__name__] = doctest.testmod(module, optionflags=flags)
    assert "trainrig.predictor.storage" in results
    assert [name for name, (failed, tried) in results.items() if failed or not tried] == []
