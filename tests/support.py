"""What the tests share: running commands as real processes, and writing small data sets."""

import csv
import io
import json
import multiprocessing
import os
import re
import resource
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import cache
from importlib.machinery import SourceFileLoader
from pathlib import Path

import h5py
import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
SHARED_DATA = ROOT.parent / "shared" / "data"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
API_PAGES = [page for page in PAGES if page.parent.name == "api"]

# A command's process is forked from a server that has imported this, which saves seconds each.
_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["preloaded"])


def _store_bytecode(loader, path, *more, store=SourceFileLoader.set_data, **keywords):
    """Store none for the modules that tests write.

    Python knows a source file by its size and its time in whole seconds, so it would miss an edit
    that comes as quickly as a test's.
    """
    if path.startswith((sys.prefix, str(ROOT))):
        store(loader, path, *more, **keywords)


SourceFileLoader.set_data = _store_bytecode


def shared_data(name):
    """A folder of the outside data. Without it a test is skipped, except in CI, where it fails."""
    if not (SHARED_DATA / name).exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"../shared/data/{name} is absent")
    return SHARED_DATA / name


@dataclass
class Result:
    status: int
    out: str
    err: str

    def ok(self):
        assert self.status == 0, self.out + self.err
        return self

    def refused(self, *words):
        """A mistake gets status 2 and one message, which holds each of `words`."""
        assert self.status == 2, self.out + self.err
        assert "Traceback" not in self.err
        assert len(re.findall(r"\berror: ", self.err)) == 1, self.err
        message = self.err.partition("error: ")[2]
        for word in map(str, words):
            # A path in the message holds the test's own name, and so words that it looks for.
            said = message if "/test_" in word else re.sub(r"/test_\w+", "", message)
            assert word in said, message
        return self


class Command:
    """`trainrig ARGUMENTS`, started in the background."""

    def __init__(self, *arguments, cwd=None, env=None, before=None):
        self._folder = tempfile.TemporaryDirectory()
        self._streams = [Path(self._folder.name, name) for name in ("out", "err")]
        settings = (cwd or Path.cwd(), os.environ | (env or {}), self._streams, before)
        self.process = _SERVER.Process(target=_main, args=([*map(str, arguments)], *settings))
        self.process.start()

    def wait_for(self, condition, seconds=120):
        deadline = time.monotonic() + seconds
        while not condition():
            assert self.process.is_alive() or condition(), self.finish()
            assert time.monotonic() < deadline, "the command did not get there in time"
            time.sleep(0.005)

    def finish(self, seconds=200):
        self.process.join(seconds)
        hung = self.process.is_alive()
        self.process.kill()
        out, err = (path.read_text(encoding="utf-8") for path in self._streams)
        self._folder.cleanup()
        assert not hung, out + err
        return Result(self.process.exitcode, out, err)


def _main(arguments, cwd, env, streams, before):
    import preloaded  # noqa: F401 (the server hides an ImportError, and this shows it)

    multiprocessing.set_start_method(None, force=True)
    os.setpgid(0, 0)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for number, path in enumerate(streams, start=1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), number)
    if before:
        before()
    from trainrig.cli import main

    sys.exit(main(arguments))


def run(*arguments, **settings):
    """Run `trainrig ARGUMENTS` to its end."""
    return Command(*arguments, **settings).finish()


def capped(gigabytes=1, seconds=30, files=256):
    """As a command's `before`: limits on further memory, on CPU time and on open files."""
    status = Path("/proc/self/status").read_text()
    taken = int(re.search(r"VmData:\s*(\d+)", status)[1]) * 1024
    resource.setrlimit(resource.RLIMIT_DATA, (taken + int(gigabytes * 2**30),) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))


def hide_package(name):
    """As a command's `before`: importing it fails, as if it were not installed."""
    sys.modules[name] = None


def page_name(page):
    """Such as `guides/tables.md`, or `README.md`."""
    return page.relative_to(ROOT).as_posix().removeprefix("docs/")


def blocks(page, language):
    """The code blocks of a page of the manual. `language` is a regular expression."""
    text = page.read_text(encoding="utf-8")
    return re.findall(rf"^```(?:{language})\n(.*?)^```", text, re.S | re.M)


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def read_rows(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_rows(path, rows):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def write_signal(path, values, channels=("a", "b"), units=("kN", "mm")):
    with h5py.File(path, "w") as file:
        file["signal/data"] = values
        file["signal"].attrs.update(columns=list(channels), units=list(units))


@cache
def _series(count, rows, seed):
    random, files, table = np.random.RandomState(seed), [], []
    for id in range(count):
        height = round(10 + 5 * (id % 2) + random.rand(), 3)
        files.append(io.BytesIO())
        write_signal(files[-1], (height + 0.1 * random.randn(rows, 2)).astype("f4"))
        table.append(
            {
                "index": id,
                "height": height,
                "label": ("low", "high")[id % 2],
                "colour": ("red", "green", "blue")[id % 3],
                "subject": id // 4,
                "split": {8: "val", 9: "test"}.get(id // 2 % 10, "train"),
            }
        )
    return [file.getvalue() for file in files], table


def write_series(folder, count=40, rows=16, seed=0):
    """Loose files of a two-channel `signal`, whose level gives `height` and `label` away."""
    folder.mkdir(parents=True, exist_ok=True)
    files, table = _series(count, rows, seed)
    for id, content in enumerate(files):
        (folder / f"{id}.h5").write_bytes(content)
    write_rows(folder / "table.csv", table)
    return folder


def series_args(folder, **args):
    """The loader's arguments for `write_series`."""
    view = {"signal": {"path": "signal/data"}}
    return {"data_dir": str(folder), "view": view, "inputs": ["signal"], "target": "height"} | args


def series_config(folder, path="series.json", **args):
    """Write a config that trains on `write_series` in a moment, and return `-c FILE`."""
    config = {
        "report": False,
        "model": "mlp",
        "data_loader": {"type": "CroissantDataLoader", "args": series_args(folder, **args)},
        "trainer": {"epochs": 3},
    }
    Path(path).write_text(json.dumps(config), encoding="utf-8")
    return "-c", Path(path).resolve()


def train(*arguments, to="run", **settings):
    """Train into the folder `to`, which is returned."""
    run("train", *arguments, f"run_dir={to}", **settings).ok()
    return Path(to).resolve()


def infer(trained, *arguments, to="out", **settings):
    """Infer into the folder `to`, which is returned."""
    run("infer", f"run={trained}", "report=false", *arguments, f"out={to}", **settings).ok()
    return Path(to).resolve()


def weights(trained):
    return Path(trained, "model", "weights.safetensors").read_bytes()


def history(trained):
    return [json.loads(line) for line in Path(trained, "metrics.jsonl").read_text().splitlines()]
