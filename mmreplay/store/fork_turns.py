"""`filelock`, imported so that several threads can still fork at once.

From Python 3.12 on, the first fork after `filelock` is imported adds an audit hook, which makes a fork raise if
another thread is in the middle of one. So a hook is added ahead of it that has the threads take turns. A program that
never forks gets neither hook.
"""

import os
import sys
import threading

from filelock import lock_descriptor

__all__ = ["lock_descriptor"]

_PATIENCE_SECONDS = 5  # a fork that some other hook refuses never gives its turn back


class _Turns:
    def __init__(self) -> None:
        self._hooked = False
        self.reset()

    def reset(self) -> None:
        self._lock, self._holder = threading.Lock(), 0

    def _take(self) -> None:
        if self._holder != threading.get_ident():
            self._lock.acquire(timeout=_PATIENCE_SECONDS)
            self._holder = threading.get_ident()

    def _audit(self, event: str, _: object) -> None:
        if event in ("os.fork", "os.forkpty"):
            self._take()

    def before_fork(self) -> None:
        if sys.version_info[:2] >= (3, 12):
            self._take()
            if not self._hooked:
                self._hooked = True
                sys.addaudithook(self._audit)

    def after_fork(self) -> None:
        if self._holder == threading.get_ident():
            self._holder = 0
            self._lock.release()


# Registered after `filelock`'s own, so these run first before a fork, and last after it.
_turns = _Turns()
os.register_at_fork(before=_turns.before_fork, after_in_parent=_turns.after_fork, after_in_child=_turns.reset)
