"""Work that gives up the GIL, on a few threads."""

import collections
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

A = TypeVar("A")
B = TypeVar("B")

THREADS = min(4, os.cpu_count() or 1)


def threaded_map(function: Callable[[A], B], items: Iterable[A]) -> Iterator[B]:
    """`map`, in order. Unlike an executor's, it holds at most `THREADS + 1` items, so memory stays flat."""
    pending: collections.deque[Future[B]] = collections.deque()
    with ThreadPoolExecutor(THREADS, "mmreplay-scan") as pool:
        for item in items:
            try:
                pending.append(pool.submit(function, item))
            except RuntimeError:  # no thread can start while the interpreter exits
                pending.append(Future())
                pending[-1].set_result(function(item))
            if len(pending) > THREADS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
