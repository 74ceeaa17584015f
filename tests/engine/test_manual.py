"""What the manual shows exists, and an installation as a stranger would make it works."""

import ast
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path
from typing import Protocol

import pytest

from support import API_PAGES, PAGES, ROOT, blocks, page_name, read_json
from trainrig.config import presets
from trainrig.config.factory import parameters
from trainrig.config.formats import FORMATS
from trainrig.config.schema import InferConfig, TrainConfig, TrainerConfig
from trainrig.data.options import LoaderOptions


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_links_within_the_manual_lead_somewhere(page):
    prose = re.sub(r"`[^`]*`", "", page.read_text(encoding="utf-8").replace("```", "`"))
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_index_links_every_page_for_those_who_read_the_plain_files():
    index = (ROOT / "docs/index.md").read_text(encoding="utf-8")
    unlisted = [name for name in map(page_name, PAGES) if f"]({name}" not in index]
    assert unlisted == ["README.md", "index.md"]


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
    text = (ROOT / "docs/reference" / page).read_text(encoding="utf-8")
    keys = schema.model_fields.keys() - {"format_version"}
    assert {key for key in keys if not re.search(rf"[`.]{key}[`.]", text)} == set()


def names_shown(page):
    """Our dotted names in a page: in its text, in `{module, type}`, and imported in its code."""
    text = page.read_text(encoding="utf-8")
    names = re.findall(r"(?<![\w/.])trainrig(?:\.\w+)+", text)
    for module, name in re.findall(r"module: ?((?:trainrig|datasets)[\w.]+),\s*type: ?(\w+)", text):
        names.append(f"trainrig.{module.removeprefix('trainrig.')}.{name}")
    code, imported = "\n".join(blocks(page, "python")), {}
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    for alias, name in imported.items():
        if name.startswith("trainrig."):
            names += [
                name,
                *(f"{name}.{a}" for a in re.findall(rf"(?<![\w.]){alias}\.(\w+)", code)),
            ]
    return sorted(set(names))


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_every_python_name_and_source_file_that_a_page_shows_exists(page):
    for name in names_shown(page):
        pkgutil.resolve_name(re.sub(r"\.(FILE|NAME)\b.*", "", name))  # Those are placeholders.
    files = re.findall(r"`(trainrig/[\w/]+(?:\.py|/))`", page.read_text(encoding="utf-8"))
    assert [file for file in files if not (ROOT / "pytorch_src" / file).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_every_preset_that_a_page_shows_exists(page):
    groups = presets.groups()
    pattern = rf"(?<![\w.(])({'|'.join(groups)})=([a-z]\w*)(?![\w.(])"
    shown = re.findall(pattern, page.read_text(encoding="utf-8"))
    assert [(g, name) for g, name in shown if name not in [*groups[g], "null"]] == []


def arguments_of(*packages):
    """The names of the arguments that any public class of `packages` takes."""
    modules = [pkgutil.resolve_name(f"trainrig.{package}") for package in packages]
    public = [getattr(m, name) for m in modules for name in getattr(m, "__all__", vars(m))]
    return {name for found in filter(inspect.isclass, public) for name in parameters(found)}


def keys_shown(page, prefix):
    """The keys below `prefix` in a page's text, and in a table that has `prefix` as its heading."""
    text = re.sub(r"\| Upstream's key.*?\n\n", "", page.read_text(encoding="utf-8"), flags=re.S)
    keys = re.findall(rf"(?<![\w.]){re.escape(prefix)}([a-z]\w*)", text)
    for table in re.findall(rf"^\| `{re.escape(prefix)}` \|.*?\n(.*?)\n\n", text, re.S | re.M):
        keys += re.findall(r"`([a-z]\w*)`", " ".join(re.findall(r"^\|([^|]*)", table, re.M)))
    return keys


@pytest.mark.parametrize("prefix", ["data_loader.args.", "model.args.", "task.args.", "trainer."])
def test_every_config_key_that_the_manual_shows_exists(prefix):
    formats = [f"datasets.{name}" for name in FORMATS]
    homes = {"data_loader": formats, "model": ["models", *formats], "task": ["tasks", *formats]}
    part = prefix.partition(".")[0]
    known = arguments_of(*homes[part]) if part in homes else TrainerConfig.model_fields
    shown = {(page.name, key) for page in PAGES for key in keys_shown(page, prefix)}
    assert shown
    assert {(page, key) for page, key in shown if key not in known} == set()


@pytest.mark.parametrize("page", API_PAGES, ids=page_name)
def test_each_name_in_the_api_reference_has_an_example(page):
    names = re.findall(r"^\.\. auto\w+:: ([\w.]+)", page.read_text(encoding="utf-8"), re.M)
    assert names
    # A protocol describes what trainrig hands over, so no user makes one.
    made = [
        o for o in map(pkgutil.resolve_name, names) if Protocol not in getattr(o, "__bases__", ())
    ]
    # Only a config makes the built-in parts, and their page shows one.
    example = "" if page.name == "parts.md" else ">>> "
    assert [found.__name__ for found in made if example not in found.__doc__] == []


@pytest.mark.slow
def test_the_site_builds_without_a_warning_and_loads_nothing_from_a_network():
    subprocess.run([sys.executable, "-m", "sphinx", "-qW", ROOT / "docs", "site"], check=True)
    assert "Load a trained model" in Path("site/api/trainrig.html").read_text(encoding="utf-8")
    remote = r"""(<(script|img|link)\b[^>]*(src|href)=|url\(|@import )["']?(https?:)?//"""
    files = [*Path("site").rglob("*.html"), *Path("site").rglob("*.css")]
    assert [file for file in files if re.search(remote, file.read_text(encoding="utf-8"))] == []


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
