"""Fields, and the way from a caller's values to exact bytes."""

from .field import Field

__all__ = ["Field"]  # pickles from release 0.1 look for it here
