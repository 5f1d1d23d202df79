"""A storage and a writer for TorchRL's replay buffers."""

from ..._util.optional import require

require("torchrl", "torchrl")

from .columns import Columns  # noqa: E402
from .storage import DiskStorage  # noqa: E402
from .writer import DiskWriter  # noqa: E402

__all__ = ["Columns", "DiskStorage", "DiskWriter"]
