"""The software that a result came from."""

import platform
import subprocess
import sys
from typing import Any


def software() -> dict[str, Any]:
    return {"packages": packages(), "git": git_state()}


def packages() -> dict[str, str]:
    """The version of Python and of each package that this process has imported."""
    versions = {
        name: getattr(module, "__dict__", {}).get("__version__")
        for name, module in sorted(sys.modules.items())
        if "." not in name and name[0] != "_" and name not in sys.stdlib_module_names
    }
    known = {name: str(version) for name, version in versions.items() if isinstance(version, str)}
    return {"python": platform.python_version()} | known


def git_state() -> dict[str, Any] | None:
    """The commit of the working directory's repository, and whether tracked files differ."""
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"]
    try:
        lines = subprocess.run(command, capture_output=True, check=True, timeout=10).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return {
        "commit": lines.split()[2].decode(),
        "modified": any(not line.startswith(b"#") for line in lines.splitlines()),
    }
