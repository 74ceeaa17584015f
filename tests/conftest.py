import gc
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from support import write_series

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Tests run two at a time, and the server that commands are forked from must find `support`.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["PYTHONPATH"] = str(Path(__file__).parent)
# Arrow's allocator reserves 1 GiB at a time, which is all that `capped` leaves a command.
os.environ["MIMALLOC_ARENA_RESERVE"] = "32MiB"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # For the tests that import onnxruntime themselves.


def pytest_collection_finish():
    gc.freeze()  # All that is imported by now stays, and need not be walked again and again.


@pytest.fixture(scope="session", autouse=True)
def session_cache(tmp_path_factory):
    os.environ["TRAINRIG_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module", autouse=True)
def few_stores(session_cache):
    """Each new entry looks at all the others, so a module starts with only the demo data."""
    for shelf in ("records", "unpacked"):
        for entry in Path(os.environ["TRAINRIG_CACHE"], shelf).glob("*"):
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()


@pytest.fixture(autouse=True)
def empty_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """A cold cache of the test's own."""
    monkeypatch.setenv("TRAINRIG_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def series(tmp_path):
    """40 small records that the test may change: 32 for training, 4 each for val and test."""
    return write_series(tmp_path / "series")
