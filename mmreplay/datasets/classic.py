"""The old files of the classic interfaces."""

from pathlib import Path


def detect(path: Path) -> bool:
    return False
