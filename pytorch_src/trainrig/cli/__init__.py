"""The commands, and the one place where errors become messages."""

import atexit
import gc
import io
import os
import re
import signal
import sys
import warnings
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any

import trainrig
from trainrig import lazy
from trainrig.config.formats import missing_extra
from trainrig.errors import ConfigError, RunError, TrainrigError
from trainrig.formatting import printable, suggestion
from trainrig.io.files import describe_full_disk, is_disk_full
from trainrig.terminal import explain, print_error, show_log

__all__ = ["main"]

COMMANDS = {
    "train": "train a model on data or from a config, sweep over several, or resume a run",
    "init": "write the config for a file or folder of data, to edit",
    "infer": "apply a trained model to records",
    "check": "show what a config would read, without training",
    "demo": "write synthetic data in a format's own layout",
    "verify": "repeat a run or an inference, and say what has changed",
    "compare": "set runs side by side",
    "export": "write a trained model as ONNX",
    "serve": "answer HTTP requests with a trained model",
    "cache": "show the cache's size and entries, or clear it",
}
_format_warning = warnings.formatwarning
_OUT_OF_MEMORY = re.compile("can't allocate memory|out of memory|MemoryError")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run `trainrig ARGUMENTS`, and return its exit status."""
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help", "--version"):
        print(f"trainrig {trainrig.__version__}" if command == "--version" else _usage())
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper):  # A score in eV/Å must not end a run in ASCII.
        sys.stdout.reconfigure(errors="backslashreplace")
    _collect_less_often()
    show_log()
    warnings.formatwarning = _printable_warning
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # DDP advises against a setting we need.
    try:
        if command not in COMMANDS:
            raise ConfigError(f"There is no command '{command}'. {suggestion(command, COMMANDS)}")
        return import_module(f"trainrig.cli.{command}").main(rest)
    except TrainrigError as error:
        if os.environ.get("TRAINRIG_TRACEBACK"):
            raise
        return explain(error)
    except ImportError as error:
        if advice := missing_extra(error):
            return explain(ConfigError(advice))
        raise
    except OSError as error:
        if not is_disk_full(error) or os.environ.get("TRAINRIG_TRACEBACK"):
            raise
        return explain(RunError(f"{describe_full_disk(error)} Free some space, and try again."))
    except (MemoryError, RuntimeError) as error:
        cause = str(error).strip().rpartition("\n")[2]  # That of a rank ends its traceback.
        is_memory = isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(cause)
        if not is_memory or os.environ.get("TRAINRIG_TRACEBACK"):
            raise
        advice = "Try a smaller batch_size, length or model, or a lower trainer.resident_gb."
        print_error(f"error: Out of memory. {advice}\n{cause}".strip())
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT


@cache
def _collect_less_often() -> None:
    """Spare the garbage collector its walks over all that torch imports, a fifth of a short run."""
    lazy.is_command = True
    gc.set_threshold(*gc.get_threshold()[:2], 250)
    # Last in, first out: one collection closes what the run left open, and then Python makes none.
    atexit.register(gc.freeze)
    atexit.register(gc.collect)


def _printable_warning(*details: Any, **named: Any) -> str:
    """A library's warning may quote the user's text, as matplotlib's of a missing glyph does."""
    return printable(_format_warning(*details, **named))


def _usage() -> str:
    lines = [f"  {name:<9}{purpose}" for name, purpose in COMMANDS.items()]
    return "\n".join(["usage: trainrig COMMAND [--help] ...", "", *lines])
