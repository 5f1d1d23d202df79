"""A storage and a writer for TorchRL's replay buffers.

`storage` and `writer` implement TorchRL's interfaces, and `columns` has the result of `storage[:]`. All three work
through `ring`, which maps TorchRL's slots to a store's ids. `convert` translates keys and values.
"""

from ..._util.optional import require

require("torchrl", "torchrl")

from .columns import Columns  # noqa: E402
from .storage import DiskStorage  # noqa: E402
from .writer import DiskWriter  # noqa: E402

__all__ = ["Columns", "DiskStorage", "DiskWriter"]
