"""An iterator that works ahead on a thread."""

import collections
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, Self, TypeVar

from .arguments import whole_number
from .waiting import give_up_when

T = TypeVar("T")


class _Shared(Generic[T]):
    """What the thread and the iterator share. The thread does not hold the iterator, so dropping that stops it."""

    def __init__(self) -> None:
        # `with self.changed` would release the lock in a Python function, so a Ctrl-C could leave it held.
        self.lock = threading.RLock()
        self.changed = threading.Condition(self.lock)
        self.ready: collections.deque[T] = collections.deque()
        self.error: BaseException | None = None
        self.done = False

    def fill(self, make: Callable[[], T], count: int | None, depth: int) -> None:
        made = 0
        give_up_when(lambda: self.done)  # or `close` would wait for as long as a rate limit or a queue does
        try:
            while made != count:
                with self.lock:
                    self.changed.wait_for(lambda: self.done or len(self.ready) < depth)
                    if self.done:
                        return
                item, made = make(), made + 1
                with self.lock:
                    self.ready.append(item)
                    self.changed.notify_all()
        except BaseException as error:
            self.error = error
        finally:
            self.stop()

    def stop(self) -> None:
        with self.lock:
            self.done = True
            self.changed.notify_all()


class Prefetcher(Iterator[T]):
    """An iterator whose items are made ahead of time, on a thread.

    If `make` raises, `next` raises that error, after it has given the items made before it. The thread stops at
    `close`, at the end of a `with` block, or when the iterator is dropped.

    Parameters
    ----------
    make : callable
        Is called with no arguments for each item.
    count : int, optional
        How many items to make. By default there is no end.
    prefetch : int
        How many items to keep ready.
    """

    def __init__(self, make: Callable[[], T], *, count: int | None = None, prefetch: int = 2) -> None:
        arguments = (
            make,
            None if count is None else whole_number(count, "count", 0),
            whole_number(prefetch, "prefetch"),
        )
        self._shared: _Shared[T] = _Shared()
        self._thread = threading.Thread(target=self._shared.fill, args=arguments, name="mmreplay-prefetch", daemon=True)
        self._thread.start()
        self._stop = weakref.finalize(self, self._shared.stop)

    def __next__(self) -> T:
        shared = self._shared
        if not self._thread.is_alive() and not shared.done:  # in this order, since a thread that ends sets `done` first
            raise RuntimeError("the prefetching thread did not survive a fork: make the iterator in the child")
        with shared.lock:
            shared.changed.wait_for(lambda: shared.ready or shared.done)
            if shared.ready:
                shared.changed.notify_all()
                return shared.ready.popleft()
            error, shared.error = shared.error, None
        raise error or StopIteration

    def close(self) -> None:
        """Stop the thread, wait for it, and drop the items that are ready."""
        self._stop()
        self._thread.join()
        self._shared.ready.clear()
        self._shared.error = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def batches(
    sample: Callable[..., T], size: int, count: int | None, prefetch: int, options: dict[str, Any]
) -> Prefetcher[T]:
    if options.get("out") is not None:
        raise ValueError("got out=, which the prefetching thread would fill while the caller reads it")
    return Prefetcher(functools.partial(sample, size, **options), count=count, prefetch=prefetch)
