"""The lead of a rate limit, in a small file that every handle with the limit maps, read-only handles too.

Each count has one lock. Writers count steps under the append lock, which they hold anyway, so that a limit adds no
system call to an `add`. Readers count samples under a lock on this file. Nobody waits while holding either.

Each handle also keeps a shared lock on the file's folder, which shows that the limit in the file is still in use.
"""

import contextlib
import os
import struct
import threading
import time
from typing import Any

from .._util.waiting import MOST_SECONDS_APART
from ..errors import ClosedError, SchemaError
from ..rate_limit import RateLimit
from .page import allocate_for_map
from .presence import locks_deleted, require_same_host
from .reserve import using_reserve
from .system.flocks import LockFile, needing_flock, needing_permission
from .system.folder import Folder, control
from .system.maps import address_of, map_file, prefault
from .unshare import is_shared, replace_by_copy

_FOLDER = control("limit")
LEAD_FILE = f"{_FOLDER}/lead"
ANY_SAMPLER = -1

# The file is made of 8-byte words. It starts with the limit: `samples_per_step`, `min_steps` and `slack`.
_SETTINGS = struct.Struct("dqd")
_SAMPLED = 3  # ids, over all time
_SAMPLED_BEFORE = 4  # that count when the lead was last reset, plus the lead that it was reset to
_ADDED = 5  # steps, since then
_EXTRA_SLACK = 6  # for writers; see `Lead.ask_for`
_SAMPLER = 7  # who has sampled: 0 for nobody, a queue's key if only that queue has, and otherwise `ANY_SAMPLER`
_WAITERS = 16  # from here on, pairs of words: twice a process id, plus 1 if it waits to write; and when it last looked
_WORDS = 512
_FILE_BYTES = 8 * _WORDS

_RECENT = int(1.5e9 * MOST_SECONDS_APART)  # nanoseconds; a thread that waits looks more often than this
_CHECK_EVERY = 1_000_000_000


def _is_recent(moment: int) -> bool:
    return 0 <= time.monotonic_ns() - moment < _RECENT


def _lead(words: memoryview, rate: float) -> float:
    return words[_ADDED] * rate - (words[_SAMPLED] - words[_SAMPLED_BEFORE])


class Lead:
    """One handle's part in a store's rate limit. Raises `SchemaError` if open handles have another limit."""

    def __init__(self, root: Folder, limit: RateLimit) -> None:
        self.root, self.limit = root, limit
        self.rate, self.slack = float(limit.samples_per_step), float(limit.slack)
        self._settings = _SETTINGS.pack(self.rate, limit.min_steps, self.slack)
        self._check_at, self._may_need_space = 0, not root.filesystem.overwrites
        require_same_host(root, "a rate limit")
        with needing_flock(root), needing_permission(root, "a rate limit"):
            while not using_reserve(root, self._open):
                pass
        self.added_cell = self._words[_ADDED : _ADDED + 1]

    def _open(self) -> bool:
        """Returns False if the file was replaced meanwhile."""
        root = self.root
        if not root.is_folder(_FOLDER):
            root.make_folder(_FOLDER)
        self._file = LockFile(root.open_or_create, LEAD_FILE)
        return self._file.run(self._join)

    def _join(self) -> bool:
        root, file = self.root, self._file
        if not file.is_at(root, LEAD_FILE):
            return False
        self._member = LockFile(root.open, _FOLDER)
        is_in_use = self._member.is_locked(shared=False)
        found = os.pread(file.fd, _SETTINGS.size, 0) if file.size() == _FILE_BYTES else None
        if is_in_use and found is None:
            raise locks_deleted(root)
        if is_in_use and found and found != self._settings:
            theirs = "samples_per_step={:g}, min_steps={}, slack={:g}".format(*_SETTINGS.unpack(found))
            raise SchemaError(
                f"got limit={self.limit}, but buffers that have {root.path} open use {theirs}. Give them all the same "
                "limit, or close them first"
            )
        if not is_in_use and is_shared(root, LEAD_FILE):
            replace_by_copy(root, LEAD_FILE)
            self._member.release()
            return False
        allocate_for_map(file, root, _FILE_BYTES)
        if found != self._settings:
            file.write(self._settings.ljust(_FILE_BYTES, b"\0"), 0)
        # A map keeps its descriptor's lock alive, even in a forked child. So it gets a descriptor of its own.
        with root.open(LEAD_FILE, os.O_RDWR) as mapped:
            memory = map_file(mapped.fd, _FILE_BYTES, writable=True, is_chunk=False)
        self._words, self._address = memory.cast("q"), address_of(memory)
        if not is_in_use:
            file.write(bytes(8), 8 * _SAMPLER)
        self._member.lock(shared=True)
        return True

    def leave(self) -> None:
        self._member.release()

    def make_writable(self) -> None:
        """See `SharedPage.make_writable`."""
        if self._may_need_space:
            prefault(self._address, _FILE_BYTES, self.root.locate(LEAD_FILE))

    @property
    def value(self) -> float:
        while True:
            counts = self._words[_SAMPLED : _ADDED + 1].tolist()
            lead = _lead(self._words, self.rate)
            if counts == self._words[_SAMPLED : _ADDED + 1].tolist():  # so they were all of one moment
                return lead

    # Writers

    def holds_writers(self) -> bool:
        words = self._words  # every `add` asks, so `_lead` is written out
        return words[_ADDED] * self.rate - (words[_SAMPLED] - words[_SAMPLED_BEFORE]) - words[_EXTRA_SLACK] > self.slack

    def ask_for(self, batch_size: int, more: int, queue_key: int) -> None:
        """Widen the slack of writers that are held, for a queue that lacks ids for a batch, and so cannot sample.

        As a rule it grows by one batch in all. But if nothing else samples, and the ratio is one that a queue can keep,
        the writers would wait for ever for steps that are incomplete or passed over. Then each call grants `more`.
        """
        words = self._words
        is_alone = words[_SAMPLER] in (0, queue_key) and self.rate <= 1
        self.make_writable()
        words[_EXTRA_SLACK] = max(words[_EXTRA_SLACK], int(self.value - self.slack) + more if is_alone else batch_size)

    # Readers. They call these under their reader's lock, since the file's lock does not keep threads apart.

    def holds_readers(self) -> bool:
        return self.value < -self.slack

    def take(self, count: int, sampler: int) -> bool:
        """Count so many ids as sampled, unless readers have to wait. `sampler` is a queue's key, or `ANY_SAMPLER`."""
        if self._may_need_space:  # the test is quicker than the call
            self.make_writable()
        return self._file.run(self._take, count, sampler)

    def _take(self, count: int, sampler: int) -> bool:
        words = self._words
        sampled, before = words[_SAMPLED], words[_SAMPLER]
        if _lead(words, self.rate) < -self.slack:
            return False
        words[_SAMPLED] = sampled + count
        if not before:
            words[_SAMPLER] = sampler
        elif before not in (sampler, ANY_SAMPLER):
            words[_SAMPLER], words[_EXTRA_SLACK] = ANY_SAMPLER, 0
        return True

    def give_back(self, count: int) -> None:
        self.make_writable()
        self._file.run(self._give_back, count)

    def _give_back(self, count: int) -> None:
        self._words[_SAMPLED] -= count

    # Both

    def note_waiting(self, *, to_write: bool) -> None:
        """Call this at each look. It raises if the other side can no longer be seen through this file.

        Two threads seldom share a place in the file, and then only hide each other from `describe_limit`.
        """
        at, now = _WAITERS + 2 * (threading.get_native_id() % ((_WORDS - _WAITERS) // 2)), time.monotonic_ns()
        if now > self._check_at:
            self.root.require_in_place()
            if not self.root.filesystem.local:
                require_same_host(self.root, "a rate limit")
            if not self._file.is_at(self.root, LEAD_FILE):
                raise locks_deleted(self.root)
            self._check_at = now + _CHECK_EVERY
        self.make_writable()
        self._words[at], self._words[at + 1] = 2 * os.getpid() + to_write, now

    def timeout_error(self, verb: str, advice: str) -> TimeoutError:
        return TimeoutError(
            f"after {self.limit.timeout} s, it is still too early to {verb} {self.root.path}: the lead is "
            f"{self.value:g} under {self.limit}. {advice}"
        )


class Membership:
    """Makes a handle's `Lead` when it is first needed, which in a forked child may be never."""

    def __init__(self, limit: RateLimit) -> None:
        self.limit = limit
        self._lead: Lead | None = None
        self._has_left = False

    def lead(self, root: Folder) -> Lead:
        """A read-only handle may have switched to another store at its path, and then joins that one's limit."""
        lead = self._lead
        if lead is None or lead.root is not root:
            if self._has_left:
                raise ClosedError(f"the buffer at {root.path} is closed")
            lead = self._lead = Lead(root, self.limit)
        return lead

    def leave(self) -> None:
        lead, self._lead, self._has_left = self._lead, None, True
        if lead:
            lead.leave()


def _read_words(root: Folder) -> memoryview | None:
    data = root.read(LEAD_FILE, _FILE_BYTES)
    return memoryview(data).cast("q") if data and len(data) == _FILE_BYTES else None


def reset_lead(root: Folder, lead: float = 0) -> None:
    """Start the lead again, at a whole number. Call this while no writer can append; readers may go on."""
    if words := _read_words(root):
        with contextlib.suppress(FileNotFoundError), root.open(LEAD_FILE, os.O_RDWR) as file:
            counts = struct.pack("4q", words[_SAMPLED] + round(lead), 0, 0, 0)  # `_SAMPLED_BEFORE` to `_SAMPLER`
            using_reserve(root, lambda: file.write(counts, 8 * _SAMPLED_BEFORE))


def describe_limit(root: Folder) -> dict[str, Any] | None:
    """The limit that was used last, its lead, and who has just been waiting. None if the store has never had one."""
    if not (words := _read_words(root)):
        return None
    rate, min_steps, slack = _SETTINGS.unpack_from(words.cast("B"))
    waiters = sorted({words[at] for at in range(_WAITERS, _WORDS, 2) if words[at] and _is_recent(words[at + 1])})
    return {
        "samples_per_step": rate,
        "min_steps": min_steps,
        "slack": slack,
        "lead": _lead(words, rate),
        "sampled": words[_SAMPLED],
        "waiting_to_write": [word // 2 for word in waiters if word % 2],
        "waiting_to_sample": [word // 2 for word in waiters if not word % 2],
    }
