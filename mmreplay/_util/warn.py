"""Warnings that point at the user's own line."""

import inspect
import os
import warnings

from ..errors import ReplayWarning

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def warn(message: str) -> None:
    """Give a `ReplayWarning`, in the name of the nearest caller outside this package."""
    frame = inspect.currentframe()
    level = 1
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, ReplayWarning, stacklevel=level)
