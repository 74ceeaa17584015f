"""The manual's commands and Python examples run as they are written, page by page.

An example speaks of the reader's own files, such as `my.xyz` or `PATH`. The function in `READERS`
for its page makes those, and returns any Python names that the examples take for granted. `RUN`
is the run that was trained last.
"""

import doctest
import importlib
import re
import runpy
import shlex
import shutil
from contextlib import ExitStack
from pathlib import Path

import ase.io
import nibabel
import numpy as np
import pandas as pd
import pytest
from ase.build import bulk
from ase.calculators.lj import LennardJones

import trainrig
from serving.client import serving
from support import (
    API_PAGES,
    PAGES,
    ROOT,
    blocks,
    page_name,
    read_json,
    run,
    shared_data,
    write_series,
)

QUICK = ["README.md", "tutorial.md", "guides/plugins.md", "formats/shards.md"]
QUICK += ["reference/cache.md", "reference/training.md"]
WITH_OUTPUT = ["anomalies", "curves", "export", "resume", "splits", "tables", "tuning"]
WITH_OUTPUT += ["deployment"]
WITH_OUTPUT = ["tutorial.md", *(f"guides/{name}.md" for name in WITH_OUTPUT)]
"""The pages whose outputs are checked too, which takes the data and the epochs in full."""
SERVED = ("README.md", "tutorial.md", "guides/deployment.md")
"""The pages whose server is started. Those of other pages have tests of their own."""
NOT_RUN = re.compile(r"hydra/launcher|\[-")
"""A cluster's launcher, and a synopsis with optional parts. Other tests cover them."""
EXAMPLE = re.compile(r"^```(sh|console|python)\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.S | re.M)


def demo(format, folder, records):
    run("demo", format, folder, "--records", records).ok()


def press_data():
    """The default preset reads `./data`, which spares it the much larger demo data."""
    demo("rddac", "data", 36)


def write_table(path):
    x = np.arange(60)
    columns = {"x": x, "price": 2.0 * x, "length": x % 7, "state": np.where(x % 2, "on", "off")}
    pd.DataFrame(columns | {"outcome": np.where(x > 30, "well", "ill")}).to_csv(path, index=False)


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


def uncertainty():
    write_table("PATH")
    Path("CONFIG").write_text(
        "defaults: [{data_loader: table}, {task: classification}]\n"
        "data_loader: {args: {data_dir: PATH, inputs: [x], target: outcome}}\n"
    )
    run_briefly(["train", "-c", "CONFIG"])


READERS = {
    "README.md": press_data,
    "guides/anomalies.md": lambda: Path("screw").symlink_to(shared_data("screw")),
    "guides/deployment.md": lambda: Path("live").symlink_to("runs/old"),
    "formats/atomic.md": atomic,
    "formats/bids.md": bids,
    "formats/croissant.md": croissant,
    "reference/distributed.md": press_data,
    "reference/models.md": models,
    "formats/nps.md": nps,
    "guides/plugins.md": plugins,
    "formats/rddac.md": rddac,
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
    result = run(*command).ok()
    if new := set(Path().rglob("config.yaml")) - before:
        Path("RUN").unlink(missing_ok=True)
        Path("RUN").symlink_to(min(new).parent)
    return result


def follow(page, execute, capsys):
    """Run a page's examples. Return their names, and each shown output with the real one."""
    names = {"__name__": "__main__", "trainrig": trainrig}
    names |= READERS.get(page_name(page), dict)() or {}
    outputs, port = [], 8000
    with ExitStack() as servers:
        for language, block, shown in EXAMPLE.findall(page.read_text(encoding="utf-8")):
            if language == "python":
                exec(block.replace(":8000", f":{port}"), names)
            printed = capsys.readouterr().out
            for command in commands_in(block) if language != "python" else ():
                if command[0] != "serve":
                    result = execute(command)
                    printed += result.out + result.err
                elif page_name(page) in SERVED:
                    server = serving(Path(command[1]).resolve(), *command[2:], cwd=Path.cwd())
                    port = servers.enter_context(server).port
            outputs += [(shown, printed)] if shown else []
    return names, outputs


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=name, marks=[] if name in QUICK else pytest.mark.slow)
        for page, name in zip(PAGES, map(page_name, PAGES), strict=True)
        if blocks(page, "sh|console|python") and page not in API_PAGES
        if name in QUICK or name not in WITH_OUTPUT
    ],
)
def test_a_pages_examples_run(page, cache, capsys):
    names, _ = follow(page, run_briefly, capsys)
    if page_name(page) == "formats/rddac.md":
        assert names["force"].shape == (1, 121, 5)
    if page_name(page) == "tutorial.md":
        served = names["answer"]["predictions"][0]["anomaly_score"]
        assert served == pytest.approx(names["judged"].anomaly_score["P0014"], rel=1e-5)
    names.clear()  # That ends the workers of an example's DataLoader.


def wording(text):
    """The lines of `text` without numbers, whose last digits differ between machines, or spaces."""
    text = text.replace("python -m trainrig", "trainrig")
    return {re.sub(r"[-\d.,\s─]|(?<=\d)e", "", line) for line in text.splitlines()} - {""}


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_OUTPUT)
def test_a_page_shows_the_lines_that_its_examples_print(name, capsys):
    _, outputs = follow(ROOT / "docs" / name, lambda command: run(*command).ok(), capsys)
    assert outputs
    for shown, printed in outputs:
        assert wording(shown) <= wording(printed), printed


def test_the_notebook_is_made_from_the_tutorial_as_it_stands():
    made = runpy.run_path(ROOT / "docs/notebook.py")["notebook"]
    tutorial = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
    stored = read_json(ROOT / "docs/tutorial.ipynb")
    assert stored == made(tutorial), "Run: python docs/notebook.py"
    code = ["".join(cell["source"]) for cell in stored["cells"] if cell["cell_type"] == "code"]
    shown = blocks(ROOT / "docs/tutorial.md", "sh|python")
    assert [cell.replace("!trainrig", "trainrig") + "\n" for cell in code] == shown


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
