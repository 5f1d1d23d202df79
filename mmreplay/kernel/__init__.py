"""The inner loops of writing and sampling: an optional C extension, and a *twin* in Python for each of its functions.

A twin gives the same result. It runs if the extension was not built, if `MMREPLAY_KERNEL=0` is set, or if the C
function has declined its arguments. The C code never touches a lock, the cursor or a file.

Most twins are in this package, behind a function that calls whichever applies. Those of `gather`, `scatter` and
`follow` are in `store/encodings/raw.py` and `sampling/links.py`, because they also map files, and read without maps.
"""

import contextlib
import importlib
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from . import compiled as native
else:
    native = None
    if os.environ.get("MMREPLAY_KERNEL") != "0":
        with contextlib.suppress(ModuleNotFoundError):
            native = importlib.import_module(".compiled", __name__)

__all__ = ["native"]
