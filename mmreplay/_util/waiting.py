"""Waiting for another process by looking again and again. Nothing is held meanwhile, so a kill leaves nobody stuck."""

import math
import threading
import time
from collections.abc import Callable, Iterator

from ..errors import ClosedError

# A pause is a share of the time waited so far, so that a short wait ends soon and a long one costs little.
_SHARE_OF_WAIT = 1 / 2
_SHORTEST_PAUSE = 0.0002
_LONGEST_PAUSE = 0.007
_PAUSE_PER_COST = 80  # costly attempts that fail again and again become fewer
MOST_SECONDS_APART = 0.5

_thread = threading.local()


def attempts(timeout: float | None, may_succeed: Callable[[], bool]) -> Iterator[None]:
    """Yield at once, again and again, and for the last time when `timeout` has passed.

    After each pause it asks `may_succeed`, which must be cheap, since waking up alone takes about half of the time that
    a waiting process uses. Whatever that says, attempts are at most `MOST_SECONDS_APART`.
    """
    began, is_unwanted = time.monotonic(), getattr(_thread, "is_unwanted", None)
    deadline = math.inf if timeout is None else began + timeout
    cost, was_prompted = 0.0, False
    while True:
        used = time.thread_time()
        yield
        now = time.monotonic()
        if now >= deadline:
            return
        cost = cost + (time.thread_time() - used - cost) / 8 if was_prompted else 0
        latest, pause = min(deadline, now + MOST_SECONDS_APART), max(_SHORTEST_PAUSE, cost * _PAUSE_PER_COST)
        pause, was_prompted = max(pause, min((now - began) * _SHARE_OF_WAIT, _LONGEST_PAUSE)), False
        while now < latest and not was_prompted:  # this runs with cold caches, so it makes as few calls as it can
            time.sleep(pause if now + pause < latest else latest - now)
            if is_unwanted and is_unwanted():
                raise ClosedError("the iterator that this call was waiting for has been closed")
            was_prompted, now = may_succeed(), time.monotonic()
            if pause != _LONGEST_PAUSE:
                pause = min((now - began) * _SHARE_OF_WAIT + _SHORTEST_PAUSE, _LONGEST_PAUSE)


def give_up_when(is_unwanted: Callable[[], bool]) -> None:
    """From now on, each wait on this thread raises `ClosedError` once `is_unwanted` returns true."""
    _thread.is_unwanted = is_unwanted
