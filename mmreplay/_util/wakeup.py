"""Waking a thread from a call that Ctrl-C may interrupt."""

import contextlib
import threading


class Wakeup:
    """Wakes one thread that waits, or that waits next.

    `threading.Event` will not do: it takes and releases a lock in Python functions, so a Ctrl-C can leave that held.
    """

    def __init__(self) -> None:
        self._asleep = threading.Lock()
        self._asleep.acquire()

    def wake(self) -> None:
        with contextlib.suppress(RuntimeError):  # the last call has not been noticed yet
            self._asleep.release()

    def wait(self, seconds: float) -> bool:
        """Returns False if the time passed with no call of `wake`."""
        return self._asleep.acquire(timeout=seconds)
