"""The shared page: a small file that all processes on one host map, to see the cursor and to signal each other.

It does not have to survive a power cut. While no writer is running, its contents are checked against the disk.
"""

import math
import os
import time

import numpy as np

from .._util.seeds import random_int64
from .system.files import NO_ROOM, File
from .system.filesystem import disable_copy_on_write
from .system.folder import Folder, control
from .system.maps import address_of, map_file, prefault
from .updates import MARKS, RING_LENGTH, UpdateLog

PAGE_FILE = control("live")

# The file starts with these int64 words. Their places are part of the format, because release 0.1 uses them too.
_CURSOR = 0  # the id after the newest step
_READER_EPOCH = 1  # goes up by one when a first writer opens the store, and jumps when readers must reload
_INTENT = 2  # where the append under way will put the cursor; if it differs between appends, one was interrupted
_WRITER_EPOCH = 3  # changes when writers must reload, and open their chunks again
_SYNC_ERROR = 4  # the errno of a failed sync, or 0
_SOLE_WRITER = 5  # the token of the writer that may append without the file lock, or 0
_APPENDING = 6  # that token again, during each append of that writer
_COMMITTED = 7  # the cursor at the newest commit
_COMMITTED_AT = 8  # the time of that commit on the monotonic clock, in nanoseconds
_FIRST_CHUNK = 9  # all chunks before this one have been deleted
_OPENINGS = 10  # how often a writer has opened the store
_PRIORITY_UPDATES = 11  # see `UpdateLog`
_MAX_PRIORITY = 12  # two float32: the largest priority so far, and its negative, which shows that it is not garbled
# Release 0.1 does not maintain the words below, so it must be safe to find any of them out of date.
_HOME = 13  # identifies the host, the mount and the folder in which the store was last recovered
_RECOVERING = 14  # 1 from the start of a recovery until readers have been told its outcome
_MARKING_OPENINGS = 15  # equals _OPENINGS if every writer that may have unsynced updates has marked their chunks
_UPDATE_CALLS = 16  # see `UpdateLog`
_UPDATING = 17  # see `UpdateLog`
_FEATURE_COUNT = 18  # how many format features the store had when its handles were last told to reload
_LABEL_CURSOR = 19  # see `log.state.label_cursor`; it has a meaning only if the store has labels
_CUTS = 20  # changes whenever an episode ends without a flag, unless its writer is killed
_CHANGER = 21  # the token of the writer that is changing the store in place, or 0

_HEADER_BYTES = 4096  # the words come first, and the update log's marks last
_FILE_BYTES = _HEADER_BYTES + RING_LENGTH * 8
_MOST_REOPENINGS = 1 << 20  # a larger change of the reader epoch is a jump


def only_reopened(old_epoch: int, new_epoch: int) -> bool:
    """Whether writers have opened the store between two reader epochs, and found nothing to change."""
    return 0 < new_epoch - old_epoch < _MOST_REOPENINGS


def reload_readers_of(file: File) -> None:
    """`SharedPage.reload_readers`, for a page that is not mapped."""
    if file.size() == _FILE_BYTES:
        file.write(random_int64().to_bytes(8, "little"), _READER_EPOCH * 8)


def allocate_for_map(file: File, root: Folder, size: int) -> None:
    """Give a small file all of its space, so that writes through a map of it need none."""
    if file.size() != size:
        if root.filesystem.local and not root.filesystem.takes_mapped_writes:
            disable_copy_on_write(file.fd)
        file.resize(size)
    try:
        file.allocate(0, size)
    except OSError as error:  # a full XFS or btrfs refuses even if the file already has all of its space
        if error.errno not in NO_ROOM or os.fstat(file.fd).st_blocks * 512 < size:
            raise


class SharedPage:
    """One map of the shared page. If the file is lost, or with `mapped=False`, a reader gets a private blank page.

    A *cell* is a view of one word, which `cell[0]` reads or writes. Every `add` and every `sample` touches several
    words, and a method call for each would be a large part of their time. All other code uses the methods.
    """

    def __init__(self, root: Folder, *, writable: bool = False, mapped: bool = True) -> None:
        self._root = root
        self._inode: int | None = None
        memory = memoryview(bytearray(_HEADER_BYTES))
        if writable or (mapped and root.stat(PAGE_FILE)):
            with root.open_or_create(PAGE_FILE) if writable else root.open(PAGE_FILE) as file:
                if writable:
                    allocate_for_map(file, root, _FILE_BYTES)
                if file.size() == _FILE_BYTES:
                    memory = map_file(file.fd, _FILE_BYTES, writable=writable, is_chunk=False)
                    self._inode = os.fstat(file.fd).st_ino
        self._address = address_of(memory)
        self._words = memory[:_HEADER_BYTES].cast("q")
        self.cursor_cell, self.intent_cell = self._cell(_CURSOR), self._cell(_INTENT)
        self.reader_epoch_cell, self.writer_epoch_cell = self._cell(_READER_EPOCH), self._cell(_WRITER_EPOCH)
        self.sole_writer_cell, self.appending_cell = self._cell(_SOLE_WRITER), self._cell(_APPENDING)
        self.label_cursor_cell, self.cuts_cell = self._cell(_LABEL_CURSOR), self._cell(_CUTS)
        self.max_priority_cell = self._cell(_MAX_PRIORITY).cast("B").cast("f")
        self.updates = UpdateLog(
            priority_count=self._cell(_PRIORITY_UPDATES),
            call_count=self._cell(_UPDATE_CALLS),
            under_way=self._cell(_UPDATING),
            marks=np.frombuffer(memory[_HEADER_BYTES - 8 * MARKS : _HEADER_BYTES], np.uint32),
            ring=np.frombuffer(memory[_HEADER_BYTES:], np.int64),
        )
        if writable:
            self.make_writable()

    def _cell(self, word: int) -> memoryview:
        return self._words[word : word + 1]

    # The file

    @property
    def is_mapped(self) -> bool:
        return self._inode is not None

    def was_replaced(self) -> bool:
        """Whether the mapped file was deleted, or another file has taken its name."""
        status = self._root.stat(PAGE_FILE)
        return self.is_mapped and (status is None or status.st_ino != self._inode)

    def make_writable(self) -> None:
        """Raise `OSError` now if a write to the page would find the disk full, which would end in SIGBUS."""
        if not self._root.filesystem.overwrites:
            prefault(self._address, _FILE_BYTES, self._root.locate(PAGE_FILE))

    # The cursor

    @property
    def cursor(self) -> int:
        return self._words[_CURSOR]

    @cursor.setter
    def cursor(self, stop: int) -> None:
        self._words[_CURSOR] = stop

    @property
    def intent(self) -> int:
        """Where the append that is under way, or that was interrupted, meant to put the cursor."""
        return self._words[_INTENT]

    @intent.setter
    def intent(self, stop: int) -> None:
        self._words[_INTENT] = stop

    def last_cursor(self) -> int:
        """Where the writers left the cursor, or -1 if this file is new and has never had a writer."""
        return self.cursor if self._words[_OPENINGS] else -1

    # Episodes

    @property
    def label_cursor(self) -> int:
        return self._words[_LABEL_CURSOR]

    @label_cursor.setter
    def label_cursor(self, cursor: int) -> None:
        self._words[_LABEL_CURSOR] = cursor

    def note_cut(self) -> None:
        """Call this after ending an episode that no flag has ended, so that subsets look at the open ones again."""
        self._words[_CUTS] = random_int64()

    # Telling other handles to reload

    @property
    def reader_epoch(self) -> int:
        return self._words[_READER_EPOCH]

    def reload_readers(self) -> None:
        """Make every reader drop its maps and caches, and load the metadata file again."""
        self._words[_READER_EPOCH] = random_int64()

    @property
    def writer_epoch(self) -> int:
        return self._words[_WRITER_EPOCH]

    def reload_writers(self) -> None:
        """Make every writer close its chunks before its next append, and check that it may still write."""
        self._words[_WRITER_EPOCH] = random_int64()

    @property
    def feature_count(self) -> int:
        """How many format features the open handles know the store to have."""
        return self._words[_FEATURE_COUNT]

    @feature_count.setter
    def feature_count(self, count: int) -> None:
        self._words[_FEATURE_COUNT] = count

    def reload_all_at_next_commit(self) -> None:
        """Call this before a commit that handles must learn of. If it is killed before it tells them, the next does."""
        self._words[_FEATURE_COUNT] = -1

    def reload_all_if_due(self, feature_count: int) -> None:
        """Tell handles of a commit that they must learn of: this one, or one that was killed before it told them."""
        if feature_count != self.feature_count:
            self.reload_writers()
            self.reload_readers()

    # Commits

    @property
    def committed(self) -> int:
        """The cursor at the newest commit."""
        return self._words[_COMMITTED]

    def record_commit(self, stop: int) -> None:
        self._words[_COMMITTED], self._words[_COMMITTED_AT] = stop, time.monotonic_ns()

    def committed_within(self, seconds: float) -> bool:
        return 0 <= time.monotonic_ns() - self._words[_COMMITTED_AT] < seconds * 1e9

    @property
    def sync_error(self) -> int:
        """The errno of a sync that has failed since the last recovery, or 0."""
        return self._words[_SYNC_ERROR]

    def record_sync_error(self, code: int) -> None:
        self._words[_SYNC_ERROR] = code
        self.reload_writers()

    @property
    def first_chunk(self) -> int:
        """All chunks before this one have been deleted."""
        return self._words[_FIRST_CHUNK]

    @first_chunk.setter
    def first_chunk(self, chunk: int) -> None:
        self._words[_FIRST_CHUNK] = chunk

    # Writers that come and go

    def admit_first_writer(self, token: int) -> None:
        """Let a writer append without the file lock, and tell readers that the cursor can be trusted again."""
        self._words[_SOLE_WRITER] = token
        self._words[_READER_EPOCH] = self.reader_epoch % (1 << 62) + 1

    def count_opening(self) -> int:
        """Note that a writer has opened the store. Returns how many have done so."""
        count = self._words[_OPENINGS] + 1
        if self.all_updates_are_marked:
            self._words[_MARKING_OPENINGS] = count
        self._words[_OPENINGS] = count
        return count

    @property
    def changer(self) -> int:
        """The token of the writer that keeps others out for a change in place, or 0. That writer may have died."""
        return self._words[_CHANGER]

    @changer.setter
    def changer(self, token: int) -> None:
        self._words[_CHANGER] = token

    def forget_dead_writer(self, token: int) -> None:
        """Stop waiting for that writer, if it died in the middle of an append."""
        if self._words[_APPENDING] == token:
            self._words[_APPENDING] = 0

    @property
    def all_updates_are_marked(self) -> bool:
        """False if a writer of release 0.1, which does not mark the chunks that it updates, may have left any."""
        return self._words[_MARKING_OPENINGS] == self._words[_OPENINGS]

    def trust_marks(self) -> None:
        """Call this once all mutable chunks are synced, and no writer of release 0.1 is running."""
        self._words[_MARKING_OPENINGS] = self._words[_OPENINGS]

    # The priority that new steps get

    @property
    def max_priority(self) -> float:
        return self.max_priority_cell[0]

    def raise_priority(self, priority: float) -> None:
        if priority > self.max_priority_cell[0]:
            self.max_priority_cell[0], self.max_priority_cell[1] = priority, -priority

    def forget_priority(self) -> None:
        self.max_priority_cell[0] = 0

    def priority_is_garbled(self) -> bool:
        return not 0 < self.max_priority_cell[0] == -self.max_priority_cell[1] < math.inf

    # Recovery

    @property
    def home(self) -> int:
        """What `presence.home` gave where the store was last recovered."""
        return self._words[_HOME]

    @home.setter
    def home(self, home: int) -> None:
        self._words[_HOME] = home

    def begin_recovery(self) -> bool:
        """Returns whether the previous recovery was interrupted."""
        was_interrupted = bool(self._words[_RECOVERING])
        self._words[_RECOVERING] = 1
        return was_interrupted

    def end_recovery(self, home: int, *, reload_readers: bool) -> None:
        """Reset the words that describe running writers."""
        words = self._words
        words[_SYNC_ERROR] = words[_SOLE_WRITER] = words[_APPENDING] = words[_FIRST_CHUNK] = 0
        self.updates.settle()
        words[_OPENINGS] %= 1 << 40  # a garbled count must not overflow
        if reload_readers:
            words[_PRIORITY_UPDATES] = 0
            self.reload_readers()
        words[_HOME], words[_RECOVERING] = home, 0
