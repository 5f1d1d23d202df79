"""What the first writer does to a store that no other has open."""

import contextlib
import math
import shutil

from ..errors import DamageError
from . import meta as metafile
from . import tail
from .commit import commit
from .layout import Layout
from .live import BUSY, EPOCH, FAILED, INTENT, OPENS, SOLE, STOP, SWEPT, UPDATES, Live, random_word
from .meta import Meta, control
from .snapshot import STAGING, current, install


def recover(root: str, live: Live) -> Meta:
    """Under the commit lock: keep the sound steps after the commit, and give every live word a value to believe."""
    words = live.words
    if current(root) != root:
        words[EPOCH] = random_word()
        install(root)
        words[STOP], live.max_priority[0] = metafile.load(root).stop, 0
        words[EPOCH] = random_word()
    shutil.rmtree(control(root, STAGING), ignore_errors=True)
    meta = metafile.load(root)
    if not 0 < live.max_priority[0] == -live.max_priority[1] < math.inf:
        live.max_priority[0] = 0
    live.raise_priority(meta.max_priority)
    stop = intent = meta.stop
    if meta.fixed:
        layout = Layout(root, meta)
        stop = tail.sound_stop(layout, meta.stop, words[STOP])
        if words[FAILED]:
            tail.rewrite(layout, meta.stop, stop)
        tail.mend(layout, meta.start_at(stop), meta.stop, stop, live.max_priority[0])
        # A store that looks clean may still have remains, but they harm only appends, so the first one clears them
        # and opening stays quick. In a shard, zarr readers would trip over them too.
        intent = -1
        if not stop == words[STOP] == words[INTENT] or any(column.sharded for column in layout.columns):
            with contextlib.suppress(DamageError):
                tail.trim(layout, stop)
                intent = stop
    words[STOP], words[INTENT] = stop, intent
    words[FAILED] = words[SOLE] = words[BUSY] = words[SWEPT] = words[UPDATES] = 0
    words[OPENS] %= 1 << 40
    return commit(root, live)
