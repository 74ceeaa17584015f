"""A call from Python leaves its process as it found it, and does not depend on how that was."""

import logging
import os
import random
import signal
import subprocess
import sys
import textwrap
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import sklearn.ensemble  # noqa: F401 (its pool of threads is then among those that are compared)
import threadpoolctl
import torch
from hydra import compose, initialize_config_dir, version
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf

import trainrig
from support import read_json, weights
from trainrig.errors import Stopped

X = np.random.default_rng(0).normal(size=(30, 2))
QUICK = {"data": (X, X[:, 0]), "trainer": {"epochs": 3}, "report": False, "verbose": False}
PLUG_IN = """
import os
from trainrig.callbacks import Callback

class Mishap(Callback):
    def __init__(self, signal=0):
        self.signal = signal

    def on_step_end(self, run):
        if not self.signal:
            raise ZeroDivisionError
        if run.step == 1:
            os.kill(os.getpid(), self.signal)
"""


def mishap(**args):
    Path("own_mishap.py").write_text(PLUG_IN)
    return {"callbacks": {"own": {"module": "own_mishap", "type": "Mishap", "args": args}}}


def state():
    loggers = [logging.root, logging.getLogger("trainrig")]
    backends = torch.backends
    return {
        "folder": Path.cwd(),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "logging": [(log.level, log.propagate, log.disabled, [*log.handlers]) for log in loggers],
        "warnings": ([*warnings.filters], warnings.formatwarning, warnings.showwarning),
        "environment": dict(os.environ),
        "sys": ([*sys.path], [*sys.argv], sys.stdout, sys.stderr),
        "threads": torch.get_num_threads(),
        "pools": {(p["user_api"], p["num_threads"]) for p in threadpoolctl.threadpool_info()},
        "kernels": (
            torch.get_deterministic_debug_mode(),
            torch.utils.deterministic.fill_uninitialized_memory,
            backends.cudnn.benchmark,
            backends.cudnn.allow_tf32,
            torch.get_float32_matmul_precision(),
            backends.mkldnn.matmul.fp32_precision,
        ),
        "modes": (torch.get_default_dtype(), torch.is_grad_enabled(), np.geterr()),
        "matplotlib": repr(dict(dict.items(matplotlib.rcParams))),
        "hydra": (GlobalHydra.instance().hydra, version.getbase(), compose("own").stamp),
        "random": random.getstate(),
        "numpy": repr(np.random.get_state()[1].tolist()) + repr(np.random.get_state()[2:]),
        "torch": torch.get_rng_state().tolist(),
    }


@pytest.fixture
def unusual_process(tmp_path):
    """Each thing that a run sets or relies on has another value than the run's."""
    with ExitStack() as stack:

        def change(read, write, value):
            stack.callback(write, read())
            write(value)

        change(torch.get_num_threads, torch.set_num_threads, 2)
        change(torch.get_default_dtype, torch.set_default_dtype, torch.float64)
        change(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium")
        change(torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode, 0)
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setattr(torch.backends.cudnn, "benchmark", True)
        patch.setattr(torch.backends.cudnn, "allow_tf32", True)
        patch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
        patch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
        stack.enter_context(torch.no_grad())
        stack.enter_context(np.errstate(all="raise"))
        stack.enter_context(matplotlib.rc_context({"font.size": 17}))
        (tmp_path / "own.yaml").write_text("stamp: ${now:x}")
        stack.enter_context(initialize_config_dir(str(tmp_path), version_base="1.3"))
        compose("own")
        OmegaConf.register_new_resolver("now", lambda _: "the caller's", replace=True)
        stack.callback(OmegaConf.clear_resolver, "now")
        yield


@pytest.fixture(scope="module")
def usual_weights(tmp_path_factory):
    return weights(trainrig.train(**QUICK, run_dir=tmp_path_factory.mktemp("usual")).path)


def test_a_training_neither_changes_nor_heeds_the_process(usual_weights, unusual_process):
    before = state()
    run = trainrig.train(**QUICK | {"report": True})
    assert state() == before
    run.predict(X), run.plot()
    assert state() == before
    assert weights(run.path) == usual_weights


def test_the_process_is_put_back_after_an_exception(unusual_process):
    before = state()
    with pytest.raises(ZeroDivisionError):
        trainrig.train(**QUICK, **mishap())
    assert state() == before


def test_calls_from_threads_give_the_same_weights(usual_weights):
    with ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(lambda _: trainrig.train(**QUICK), range(3)))
    assert len({run.path for run in runs}) == 3
    assert {weights(run.path) for run in runs} == {usual_weights}


def test_ctrl_c_saves_the_run_and_then_interrupts_the_caller(usual_weights):
    with pytest.raises(KeyboardInterrupt):
        trainrig.train(**QUICK, **mishap(signal=int(signal.SIGINT)), run_dir="run")
    assert "stopped" in repr(trainrig.Run("run"))
    assert weights(trainrig.train(resume="run", trust=True).path) == usual_weights


def test_another_stop_signal_reaches_the_callers_handler():
    heard = []
    before = signal.signal(signal.SIGTERM, lambda number, _: heard.append(number))
    try:
        with pytest.raises(Stopped, match="saved at step 2"):
            trainrig.train(**QUICK, **mishap(signal=int(signal.SIGTERM)))
    finally:
        signal.signal(signal.SIGTERM, before)
    assert heard == [signal.SIGTERM]


def test_news_is_printed_and_warnings_follow_the_callers_logging(capsys, caplog, monkeypatch):
    log = logging.getLogger("trainrig")
    monkeypatch.setattr(log, "handlers", [])
    monkeypatch.setattr(log, "propagate", True)
    gappy = QUICK | {"data": (np.where(X > 1, np.nan, X), X[:, 0]), "verbose": True}
    with caplog.at_level(logging.NOTSET, "trainrig"):
        trainrig.train(**gappy)
    assert "Score: " in capsys.readouterr().out
    assert "Empty cells were filled in" in caplog.text and "Score: " not in caplog.text

    caplog.clear()
    with caplog.at_level(logging.ERROR, "trainrig"):
        run = trainrig.train(**gappy)
    assert capsys.readouterr() == ("", "") and not caplog.text
    assert "Empty cells were filled in" in read_json(run.path / "run.json")["warnings"][0]


def test_importing_the_package_imports_no_large_library():
    script = "import sys, trainrig; print({'torch', 'numpy', 'pandas', 'hydra'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.slow
def test_the_first_call_hides_what_its_imports_change():
    script = """
        import logging, os, random, sys, warnings
        import numpy as np, trainrig

        def state():
            return (
                dict(os.environ), [*warnings.filters], [*sys.path], [*logging.root.handlers],
                random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2],
            )

        X = np.random.default_rng(0).normal(size=(30, 2))
        before = state()
        trainrig.train(data=X).predict(X)
        assert [(a, b) for a, b in zip(state(), before) if a != b] == []
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True)


@pytest.mark.slow
def test_several_processes_train_on_data_in_memory():
    run = trainrig.train("trainer.devices=2", **QUICK)
    assert read_json(run.path / "run.json")["hardware"]["ranks"] == 2
    assert len(run.predict(X)) == len(X)
