"""The commands, and the one place where errors become messages."""

import io
import os
import re
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

import trainrig
from trainrig.config.formats import missing_extra
from trainrig.errors import ConfigError, Stopped, TrainrigError
from trainrig.formatting import suggestion
from trainrig.terminal import show_log

__all__ = ["main"]

COMMANDS = {
    "train": "train a model from a config, sweep over several, or resume a run",
    "infer": "apply a trained model to records",
    "check": "show what a config would read, without training",
    "demo": "write synthetic data in a format's own layout",
    "verify": "repeat a run or an inference, and say what has changed",
    "compare": "set runs side by side",
    "export": "write a trained model as ONNX",
    "cache": "show the cache's size and entries, or clear it",
}
_OUT_OF_MEMORY = re.compile("can't allocate memory|out of memory|MemoryError")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run `trainrig ARGUMENTS`, and return its exit status."""
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help", "--version"):
        print(f"trainrig {trainrig.__version__}" if command == "--version" else _usage())
        return 0
    show_log()
    if isinstance(sys.stdout, io.TextIOWrapper):  # A score in eV/Å must not end a run in ASCII.
        sys.stdout.reconfigure(errors="backslashreplace")
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # DDP advises against a setting we need.
    try:
        if command not in COMMANDS:
            raise ConfigError(f"There is no command '{command}'. {suggestion(command, COMMANDS)}")
        return import_module(f"trainrig.cli.{command}").main(rest)
    except TrainrigError as error:
        if os.environ.get("TRAINRIG_TRACEBACK"):
            raise
        return explain(error)
    except ModuleNotFoundError as error:
        if advice := missing_extra(error):
            return explain(ConfigError(advice))
        raise
    except (MemoryError, RuntimeError) as error:
        cause = str(error).strip().rpartition("\n")[2]  # That of a rank ends its traceback.
        is_memory = isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(cause)
        if not is_memory or os.environ.get("TRAINRIG_TRACEBACK"):
            raise
        advice = "Try a smaller batch_size, length or model, or a lower trainer.resident_gb."
        print(f"error: Out of memory. {advice}\n{cause}".strip(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT


def explain(error: TrainrigError) -> int:
    print(error if isinstance(error, Stopped) else f"error: {error}", file=sys.stderr, flush=True)
    return error.status


def _usage() -> str:
    lines = [f"  {name:<9}{purpose}" for name, purpose in COMMANDS.items()]
    return "\n".join(["usage: trainrig COMMAND [--help] ...", "", *lines])
