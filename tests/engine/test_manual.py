"""The manual's commands, and an installation as a stranger would make it."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, read_json, run
from trainrig.config.schema import InferConfig, TrainConfig, TrainerConfig
from trainrig.data.options import LoaderOptions

PLACEHOLDER = re.compile(r"\b[A-Z]{3,}|\bmy[._]|/path/to|\.json")
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_within_the_manual_lead_somewhere(page):
    prose = re.sub(r"`[^`]*`", "", page.read_text(encoding="utf-8").replace("```", "`"))
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


@pytest.mark.parametrize(
    ("schema", "page"),
    [
        (TrainConfig, "config.md"),
        (TrainerConfig, "config.md"),
        (LoaderOptions, "config.md"),
        (InferConfig, "inference.md"),
    ],
)
def test_the_reference_names_every_key(schema, page):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    keys = schema.model_fields.keys() - {"format_version"}
    assert {key for key in keys if not re.search(rf"[`.]{key}[`.]", text)} == set()


def commands_of(page):
    """Those in `sh` blocks that need none of the reader's own files."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [
        [words[1].removesuffix(".py"), *words[2:]]
        for words in (shlex.split(line, comments=True) for line in lines)
        if words[:1] in (["trainrig"], ["python"]) and not PLACEHOLDER.search(" ".join(words))
    ]


@pytest.mark.slow
@pytest.mark.parametrize("page", [*filter(commands_of, PAGES)], ids=lambda page: page.name)
def test_the_manuals_commands_run(page):
    if page.name == "shards.md":
        exec(blocks(page, "python")[0], {"__name__": __name__})
    for words in commands_of(page):
        is_brief = words[0] != "train" or any("epochs=" in word for word in words)
        run(*words, *([] if is_brief else ["trainer.epochs=1"])).ok()
    if page.name == "inference.md":
        names = {}
        exec(blocks(page, "python")[0], names)
        assert names["force"].shape == (1, 121, 5)


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_a_clean_install_trains_and_infers_from_an_empty_folder(tmp_path, origin):
    def call(*words, check=True):
        return subprocess.run(words, cwd="empty", check=check, capture_output=True, text=True)

    Path("empty").mkdir()
    call(sys.executable, "-m", "venv", tmp_path / "env")
    pip, trainrig = tmp_path / "env/bin/pip", tmp_path / "env/bin/trainrig"
    package = f"git+{ROOT.as_uri()}"
    if origin == "wheel":
        call(pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        (package,) = tmp_path.glob("*.whl")
    call(pip, "install", "--no-compile", "--constraint", ROOT / "constraints.txt", package)

    call(trainrig, "train", "data_loader=rddac_force", "trainer.epochs=2", "run_dir=run")
    call(trainrig, "infer", "run=run", "out=out")
    assert read_json("empty/out/metrics.json")["records"] == 72
    assert Path("empty/out/report.html").exists()
    call(trainrig, "train", "data_loader=nps_hits", "trainer.epochs=1", "run_dir=without_pyg")
    assert Path("empty/without_pyg/report.html").exists()
    for preset in ["atomic", "shards", "bids"]:
        refusal = call(trainrig, "train", f"data_loader={preset}", check=False)
        assert (refusal.returncode, f"pip install '.[{preset}]'" in refusal.stderr) == (2, True)
