"""Work that gives up the GIL, on a few threads."""

import collections
import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

A = TypeVar("A")
B = TypeVar("B")

THREADS = min(4, os.cpu_count() or 1)


def threaded_map(function: Callable[[A], B], items: Iterable[A], threads: int = THREADS) -> Iterator[B]:
    """`map`, in order. Unlike an executor's, it holds at most `threads + 1` items, so memory stays flat."""
    pending: collections.deque[Future[B]] = collections.deque()
    with ThreadPoolExecutor(threads, "mmreplay-scan") as pool:
        for item in items:
            try:
                pending.append(pool.submit(function, item))
            except RuntimeError:  # no thread can start while the interpreter exits
                pending.append(Future())
                pending[-1].set_result(function(item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def for_each(function: Callable[[int], object], count: int, *, threaded: bool = True, threads: int = THREADS) -> None:
    """Call `function` with each number below `count`, in any order, and raise the first error.

    The calling thread takes part, so the work gets done even if no other can start. None is left running afterwards.
    """
    numbers, errors = iter(range(count)), list[BaseException]()

    def work() -> None:
        try:
            for number in numbers:
                function(number)
        except BaseException as error:
            errors.append(error)
            collections.deque(numbers, 0)  # leaves no work for the others

    started = []
    try:
        with contextlib.suppress(RuntimeError):  # no thread can start past a limit, or while the interpreter exits
            for _ in range(min(threads, count) - 1 if threaded else 0):
                thread = threading.Thread(target=work, name="mmreplay-work", daemon=True)
                thread.start()
                started.append(thread)
        work()
    finally:
        collections.deque(numbers, 0)
        for thread in started:
            thread.join()
    if errors:
        interrupts = [error for error in errors if not isinstance(error, Exception)]
        raise (interrupts or errors)[0]


def interruptibly(action: Callable[[], B]) -> B:
    """Call a library that does not return to Python for a long time, so that Ctrl-C can still end the wait for it."""
    if threading.current_thread() is not threading.main_thread():
        return action()
    results, errors = list[B](), list[BaseException]()

    def work() -> None:
        try:
            results.append(action())
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=work, name="mmreplay-request", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # no thread can start past a limit, or while the interpreter exits
        return action()
    thread.join()
    if errors:
        raise errors.pop()
    return results[0]
