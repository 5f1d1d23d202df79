"""What the first writer does to a store that no other has open."""

import contextlib
import math

from ..errors import DamageError
from . import linked, tail, torn, unshare
from . import meta as metafile
from .commit import commit
from .incoming import current, discard_staging, install
from .layout import Layout
from .meta import Meta
from .page import BUSY, EPOCH, FAILED, HOME, INTENT, OPENS, RECOVERING, SOLE, STOP, SWEPT, UPDATES, Live, random_word
from .presence import Peer, home
from .reserve import using_reserve
from .system.folder import Folder


def recover(root: Folder, dead: list[Peer]) -> tuple[Live, Meta]:
    """Under the commit lock: keep the sound steps after the commit, and reset the live words from what is on disk.

    Readers are made to start afresh only if something changed, so that writers who come and go cost them nothing.
    """
    using_reserve(root, lambda: unshare.control_files(root))
    live = using_reserve(root, lambda: Live(root, writable=True))
    words = live.words
    at_home = words[HOME] == home(root)
    changed = not at_home or bool(words[RECOVERING] or words[FAILED])
    words[RECOVERING] = 1
    if installed := current(root) is not root:
        words[EPOCH] = random_word()
        install(root)
        words[STOP], live.max_priority[0] = metafile.load(root).stop, 0
        words[EPOCH] = random_word()
    discard_staging(root)
    meta = metafile.load(root)
    if not 0 < live.max_priority[0] == -live.max_priority[1] < math.inf:
        live.max_priority[0] = 0
    live.raise_priority(meta.max_priority)
    layout = Layout(root, meta) if meta.fixed else None
    stop = tail.sound_stop(layout, meta.stop, live.last_cursor()) if layout else meta.stop
    if layout and not installed:
        torn.require_whole(layout, meta, stop, dead, at_home)
        if stop != live.last_cursor():
            tail.require_within_reach(layout, meta.stop)
        linked.claim_folders(layout)
    for peer in dead:
        root.remove(peer.name)
    if stop != words[STOP]:
        changed, words[EPOCH] = True, random_word()  # before any row goes that a reader may know of
    intent = stop
    if layout:
        changed |= unshare.chunks(layout, meta.start_at(stop), stop)
        if words[FAILED]:
            tail.rewrite(layout, meta.stop, stop)
        changed |= tail.mend(layout, meta.start_at(stop), meta.stop, stop, live.max_priority[0])
        intent = _trim_unless_it_can_wait(layout, live, stop)
    words[STOP], words[INTENT] = stop, intent
    words[FAILED] = words[SOLE] = words[BUSY] = words[SWEPT] = 0
    live.settle_update()
    words[OPENS] %= 1 << 40
    if changed or installed:
        words[UPDATES], words[EPOCH] = 0, random_word()
    words[HOME], words[RECOVERING] = home(root), 0
    return live, commit(root, live)


def _trim_unless_it_can_wait(layout: Layout, live: Live, stop: int) -> int:
    """Returns the value for INTENT: `stop`, or -1 to leave the trimming to the first append.

    A store that looks clean may still have remains, but they harm only appends, so leaving them keeps opening
    quick. Remains in a shard would also mislead zarr readers, so those are trimmed at once.
    """
    if not stop == live.words[STOP] == live.words[INTENT] or any(column.sharded for column in layout.columns):
        with contextlib.suppress(DamageError):
            tail.trim(layout, stop)
            return stop
    return -1
