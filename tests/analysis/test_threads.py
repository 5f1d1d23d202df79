"""The threads that `stats`, `verify`, imports and transfers use."""

import _thread
import threading

import pytest

from mmreplay._util.threads import for_each, interruptibly, threaded_map

from ..helpers import python

CTRL_C = """
import _thread, faulthandler, random, signal, time
from mmreplay._util.threads import for_each, interruptibly, threaded_map

faulthandler.dump_traceback_later(100, exit=True)
signal.signal(signal.SIGALRM, signal.default_int_handler)  # a timer's signal can arrive at any instruction
rng, running = random.Random(0), set()

def work(number):
    running.add(_thread.get_ident())
    time.sleep(0)
    running.discard(_thread.get_ident())

calls = [lambda: list(threaded_map(work, range(3), 2)), lambda: for_each(abs, 3, threads=2), lambda: interruptibly(int)]
for call in calls * 100:
    try:
        signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 5e-4))
        while signal.getitimer(signal.ITIMER_REAL)[0]:
            call()
        time.sleep(10)
        raise SystemExit("a Ctrl-C was lost")
    except KeyboardInterrupt:
        assert not running
while _thread._count():
    time.sleep(0.01)
"""


def test_ctrl_c_at_any_moment_is_raised_and_leaves_no_thread():
    python(CTRL_C)


def test_a_map_is_in_order_and_reads_few_items_ahead():
    items = iter(range(20))
    results = threaded_map(lambda n: 12 // (4 - n), items, 2)
    assert [next(results) for _ in range(4)] == [3, 4, 6, 12] and next(items) == 6
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_the_caller_does_the_work_if_no_thread_can_start(monkeypatch):
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(_thread, "start_new_thread", refuse)
    done = []
    for_each(done.append, 3, threads=2)
    assert done == list(threaded_map(abs, range(3))) == [0, 1, 2]
    assert interruptibly(threading.get_ident) == threading.get_ident()


def test_an_unfinished_map_does_not_hold_up_the_exit():
    python("""
        import time
        from mmreplay._util.threads import threaded_map

        results = threaded_map(time.sleep, [0, 1000, 1000], 2)
        next(results)
    """)
