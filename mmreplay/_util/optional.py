"""Packages that only some uses need."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """Import `module`, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        message = f"this needs the package {error.name}, which comes with: pip install 'mmreplay[{extra}]'"
        raise ModuleNotFoundError(message, name=error.name) from None
