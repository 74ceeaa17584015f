"""What a run keeps of the user's modules, and what leaves the machine."""

import importlib
import shutil
import sys
from pathlib import Path

import pytest

from support import infer, read_rows, run, series_config, train, write_series
from trainrig import load_model
from trainrig.errors import RunError

PASSWORD = "hunter2-Zq"
FILES = {
    "plant/__init__.py": "",
    "plant/login.py": f"PASSWORD, GAIN = '{PASSWORD}', 2\n",
    "plant/net.py": """
from trainrig.models import MLP
from . import login

class Net(MLP):
    def forward(self, *inputs):
        return login.GAIN * super().forward(*inputs)
""",
}
NET = "model.module=plant.net", "model.type=Net", "trainer.epochs=1"


def write_project(folder):
    (folder / "plant").mkdir(parents=True, exist_ok=True)
    for name, text in FILES.items():
        (folder / name).write_text(text)


def holding_the_password(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return [path.name for path in files if PASSWORD.encode() in path.read_bytes()]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("own")
    write_project(home / "project")
    config = series_config(write_series(home / "series"), home / "config.json")
    train(*config, *NET, to=home / "run", cwd=home / "project")
    return home


@pytest.fixture
def project(home):
    """The project as it was in training. The test's own working folder is elsewhere."""
    shutil.rmtree(home / "project", ignore_errors=True)
    write_project(home / "project")
    return home / "project"


def predicted(home, to, **settings):
    out = infer(home / "run", "trust=true", to=Path(to).resolve(), **settings)
    return [row["prediction"] for row in read_rows(out / "predictions.csv")]


def test_a_module_that_is_merely_imported_is_not_stored(home):
    assert {path.name for path in (home / "run").rglob("*.py")} == {"__init__.py", "net.py"}
    assert holding_the_password(home / "run") == []


def test_the_run_opens_from_another_folder_and_after_an_edit_of_the_stored_module(home, project):
    expected = predicted(home, "elsewhere")
    (project / "plant/net.py").write_text(FILES["plant/net.py"].replace("GAIN *", "GAIN +"))
    assert predicted(home, "edited", cwd=project) == expected


def test_an_edit_of_a_module_without_a_copy_is_refused_until_the_user_vouches(home, project):
    copy = shutil.copytree(home / "run", Path("copy").resolve())
    (project / "plant/login.py").write_text("PASSWORD, GAIN = 'another', 2\n")
    command = "infer", f"run={copy}", "trust=true", "report=false"
    run(*command).refused("plant/login.py has changed", "imported.txt")
    listing = copy / "model/code/imported.txt"
    lines = listing.read_text().splitlines(keepends=True)
    listing.write_text("".join(line for line in lines if not line.startswith("plant/login.py")))
    run(*command, cwd=project).ok()


def test_without_the_project_the_missing_module_and_the_option_are_named(home, project):
    shutil.rmtree(project)
    refusal = run("infer", f"run={home / 'run'}", "trust=true").refused("plant.net")
    assert "no copy of your plant/login.py" in refusal.err
    assert "keep_modules" in refusal.err


def test_a_process_that_has_imported_an_edited_module_cannot_load_the_model(
    home, project, monkeypatch
):
    (project / "plant/net.py").write_text(FILES["plant/net.py"].replace("GAIN *", "GAIN +"))
    monkeypatch.syspath_prepend(project)
    importlib.import_module("plant.net")
    try:
        with pytest.raises(RunError, match="already imported"):
            load_model(home / "run", trust=True)
    finally:
        for name in ("plant", "plant.net", "plant.login"):
            del sys.modules[name]


def test_a_detector_is_not_exported_unasked(series):
    table = "data_loader=table", f"data_loader.args.data_dir={series / 'table.csv'}"
    trained = train(*table, "data_loader.args.inputs=[height]", "task=anomaly", "report=false")
    run("export", trained).refused("training records", "include_records=true")
    assert not list(trained.rglob("*.onnx"))


def uploaded(*arguments, to):
    train(*arguments, "logger=mlflow", f"runs_dir={to}-store", to=to)
    return {path.name for path in Path(f"{to}-store").glob("*/*/artifacts/**/*.*")}


@pytest.mark.slow
def test_mlflow_gets_code_and_training_records_only_when_asked(series):
    write_project(Path())
    own = *series_config(series), *NET, "keep_modules=[plant]"
    plain = {"config.yaml", "run.json", "model.json", "weights.safetensors"}
    assert uploaded(*own, to="own") == plain
    assert holding_the_password("own-store") == []
    with_code = uploaded(*own, "logger.args.include_code=true", to="code")
    assert with_code == plain | {"__init__.py", "login.py", "net.py"}

    detector = *series_config(series, target=None), "task=anomaly", "model=auto"
    assert uploaded(*detector, to="detector") == {"config.yaml", "run.json"}
    assert uploaded(*detector, "logger.args.include_records=true", to="records") == plain
