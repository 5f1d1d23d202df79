"""Running work that releases the GIL on a few threads, in a way that Ctrl-C can interrupt at any moment.

`threading.Thread.start` and `concurrent.futures` take and release locks in Python functions, so a Ctrl-C can leave one
held and hang the process. This module uses only threads, locks and queues whose operations are each one call into C.
"""

import _thread
import collections
import functools
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

A = TypeVar("A")
B = TypeVar("B")

THREADS = min(4, os.cpu_count() or 1)


class _Task(Generic[B]):
    """A call that one thread runs, and another waits for or cancels."""

    def __init__(self, action: Callable[[], B]) -> None:
        self._action: Callable[[], B] | None = action
        self._running = threading.Lock()
        self._unfinished = threading.Lock()
        self._unfinished.acquire()
        self._results: list[B] = []
        self._errors: list[BaseException] = []

    def run(self) -> None:
        with self._running:
            if self._action is None:
                return
            try:
                self._results.append(self._action())
            except BaseException as error:
                self._errors.append(error)
            self._action = None  # an idle thread must not keep the arguments alive
        self._unfinished.release()

    def result(self) -> B:
        """Wait for the call, and return its result or raise its error. Call this only once."""
        self._unfinished.acquire()
        if self._errors:
            raise self._errors.pop()
        return self._results.pop()

    def cancel(self) -> None:
        """Keep the call from starting, or wait for it if it has started."""
        if sys.is_finalizing():  # other threads no longer run, so the call would never end
            return
        with self._running:
            self._action = None


def _start(function: Callable[[], object]) -> bool:
    """Call `function` on a new thread. Returns False if none can start, as past a limit or while Python exits."""
    if sys.is_finalizing():
        return False
    starting = threading.Lock()
    starting.acquire()

    def run() -> None:
        starting.release()
        function()

    try:
        _thread.start_new_thread(run, ())
    except RuntimeError:
        return False
    starting.acquire()  # so that no thread is still about to start when Python exits
    return True


def threaded_map(function: Callable[[A], B], items: Iterable[A], threads: int = THREADS) -> Iterator[B]:
    """`map`, in order. It holds at most `threads + 1` items at a time. No call is left running once it is closed."""
    pending: collections.deque[_Task[B]] = collections.deque()
    inbox: queue.SimpleQueue[_Task[B] | None] = queue.SimpleQueue()
    started = 0

    def work() -> None:
        while task := inbox.get():
            task.run()
        inbox.put(None)  # so that the next thread stops too

    def oldest_result() -> B:
        result = pending[0].result()  # the task stays pending, in case the wait is interrupted
        pending.popleft()
        return result

    try:
        for item in items:
            if started < threads and _start(work):
                started += 1
            if not started:
                yield function(item)
                continue
            pending.append(_Task(functools.partial(function, item)))
            inbox.put(pending[-1])
            if len(pending) > threads:
                yield oldest_result()
        while pending:
            yield oldest_result()
    finally:
        inbox.put(None)
        for task in reversed(pending):  # the newest may not have started yet
            task.cancel()


def for_each(function: Callable[[int], object], count: int, *, threaded: bool = True, threads: int = THREADS) -> None:
    """Call `function` with each number below `count`, in any order, and raise the first error.

    The calling thread takes part, so the work gets done even if no other can start. No call is left running afterwards.
    """
    numbers = iter(range(count))
    errors: list[BaseException] = []
    drop_the_rest: Callable[[], object] = functools.partial(collections.deque, numbers, maxlen=0)

    def work() -> None:
        try:
            for number in numbers:
                function(number)
        except BaseException as error:
            errors.append(error)
            drop_the_rest()

    helpers = [_Task(work) for _ in range(min(threads, count) - 1)] if threaded else []
    try:
        for helper in helpers:
            _start(helper.run)
        work()
    finally:
        drop_the_rest()
        for helper in helpers:
            helper.cancel()
    if errors:
        interrupts = [error for error in errors if not isinstance(error, Exception)]
        raise (interrupts or errors)[0]


def interruptibly(action: Callable[[], B]) -> B:
    """Call a library that does not return to Python for a long time, so that Ctrl-C can still end the wait for it."""
    task = _Task(action)
    if threading.get_ident() == threading.main_thread().ident and _start(task.run):
        return task.result()
    return action()
