"""`filelock`, imported so that several threads can still fork at once.

From Python 3.12 on, `filelock` adds an audit hook that makes a fork raise if another thread is in the middle of one.
So this module adds a hook before that one, which makes the threads take turns.
"""

import os
import sys
import threading

__all__ = ["lock_descriptor"]

_PATIENCE_SECONDS = 5  # a fork that some other hook refuses never gives its turn back


class _Turns:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock, self._holder = threading.Lock(), 0

    def take(self) -> None:
        if self._holder != threading.get_ident():
            self._lock.acquire(timeout=_PATIENCE_SECONDS)
            self._holder = threading.get_ident()

    def give_back(self) -> None:
        if self._holder == threading.get_ident():
            self._holder = 0
            self._lock.release()


def _audit(event: str, _: object) -> None:
    if event in ("os.fork", "os.forkpty"):
        _turns.take()


_turns = _Turns()
if sys.version_info[:2] >= (3, 12):
    sys.addaudithook(_audit)

from filelock import lock_descriptor  # noqa: E402 (some versions add their hook when they are imported)

# Registered after `filelock`'s own, so the turn is given back last.
os.register_at_fork(after_in_parent=_turns.give_back, after_in_child=_turns.reset)
