"""The last release, taken from this repository's history, for tests and benchmarks to run beside today's code."""

import importlib.util
import subprocess
import sys
from pathlib import Path
from types import ModuleType

COMMIT = "e090cb6"
ABSENT = f"needs the release's commit, {COMMIT}, in the history of a git clone"


def unpack(folder: Path) -> Path | None:
    """Returns `folder`, which then has the package and its docs. None in a shallow clone, or with no history at all."""
    command = ["git", "-c", "safe.directory=*", "archive", COMMIT, "mmreplay", "README.md", "docs"]
    try:
        archive = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, check=True).stdout
    except (FileNotFoundError, subprocess.CalledProcessError):
        return None
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


def load(folder: Path) -> ModuleType:
    """Import what `unpack` made under another name, so that one process can time both in turns."""
    spec = importlib.util.spec_from_file_location("mmreplay_release", folder / "mmreplay/__init__.py")
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
