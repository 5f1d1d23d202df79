"""Each C function declines or raises for wrong arguments. `test_build.py` runs this under the sanitizers too."""

import itertools
import struct
import sys
import threading
import time

import numpy as np
import pytest

from mmreplay import kernel
from mmreplay.kernel.tree import masses_for

from .both import needs_kernel

pytestmark = needs_kernel

RING = (4, 3, 5, 0)  # three slots of five rows, for chunks of four


def column(dtype, *shape, fill=0):
    return np.full((15, *shape), fill, dtype), np.array([3, 1, 2])


def nodes():
    return (np.ones(32), np.ones(2)), np.array([1.0, 2.0])


def leaves():
    priorities = np.ones((2, 16), np.float32)
    return np.array([0, 31]), priorities, masses_for(0.5, 0).table[:, :16300].copy(), np.ones(32, np.uint16), 3, 500


def streams():
    return np.array([0, 0, -1, 8, 1, 8])


def ids():
    return np.array([4, 15, 9])


def packing():
    forms = (b"f", 4, 2, (2,), None, None), (b"b", 1, 1, (), b"\0", b"\1")
    plan = {"g": {"a": 0}, "done": 1}, forms, lambda *_: None, lambda *_: None
    return plan, {"g": {"a": np.ones((3, 2))}, "done": [0, 1, 0]}, 3, np.array([0, 2])


def putting():
    columns = tuple(np.zeros(shape, np.uint8) for shape in [(4, 24), (4, 8), (4, 8), (4, 4), (4, 2)])
    return (columns, 8, -1, 4, 1, 10), streams(), np.array([1, 0]), [b"abcd"], b"\0\1", 10, 1.0


def function_of(name):
    """For the two that return a function: this calls that too. Their own arguments come first, as a tuple."""
    function = getattr(kernel.native, name)

    def bind_and_call(fixed, *args):
        bound = function(*fixed)
        return bound and bound(*args)

    return bind_and_call if name in ("packer", "putter") else function


def following():
    links, next_ids = column("i8", 3, fill=4), column("i8", fill=5)
    return RING, links, next_ids, 4, 16, ids(), np.empty((3, 3), np.int64), False, False


def ragged_files():
    """Two files with room for two rows, of which the second file has one."""
    first = struct.pack("<4Q2I4s2I", 32, 12, 44, 8, 1, 4, b"abcd", 1, 0)
    second = struct.pack("<4q2I2s", 32, 10, -1, -1, 1, 2, b"ef")
    files = np.frombuffer(first, np.uint32).copy(), np.frombuffer(second, np.uint8).copy()
    return files, np.array([1, 0, 0]), np.array([0, 1, 0]), 2, 2, np.empty(3, np.int64)


def summing():
    outputs = np.empty(2, np.float32), np.empty(2, np.int64), np.empty(2, np.float32)
    return np.array([[0, 1], [2, -1]]), np.ones((2, 2), np.float32), np.ones(3), *outputs


# For each function, arguments that it takes.
CALLS = {
    "packer": packing,
    "link": lambda: (np.zeros(4, np.int64), 8, -1, streams(), np.array([1, 0]), b"\0\1", 10),
    "putter": putting,
    "bounds": lambda: (ids(),),
    "gather": lambda: (RING, ids(), (column("f4", 3), column("u1")), (np.empty((3, 3), "f4"), np.empty(3, "u1"))),
    "gather_ragged": ragged_files,
    "scatter": lambda: (RING, ids(), column("f4"), np.ones(3, "f4")),
    "follow": following,
    "sum_rewards": summing,
    "moments": lambda: (np.ones((5, 3), "f4"), *(np.ones(3, "f4") for _ in range(3)), np.zeros(3), np.zeros(3)),
    "resum": lambda: (*nodes(), leaves()),
    "descend": lambda: (*nodes(), np.full((3, 3), 0.5), 7, np.empty(3, np.int64)),
    "choose": lambda: (leaves(), np.full(2, 0.5), np.empty(2, np.int64)),
}
INTEGERS = [-(2**63), -(2**31), -2, -1, 0, 1, 2, 3, 7, 16, 17, 2**24, 2**31, 2**52 - 1, 2**52, 2**61, 2**63 - 1]


def unusable_arrays(array):
    """Forms of an array that no function can read as it would the array."""
    yield np.repeat(array.ravel(), 2)[::2]
    yield array.ravel()[::-1]
    yield array.astype(object)
    yield array.tolist()


def wrong_forms(value):
    """Values in which one thing differs from `value`, at any depth."""
    yield from (None, "text", 1.5, ())
    if isinstance(value, np.ndarray):
        flat = value.ravel()
        yield from unusable_arrays(value)
        yield from (flat[:0].copy(), flat[:1].copy(), flat[1:].copy(), np.tile(flat, 2), np.append(flat, flat[:1]))
        yield from (np.zeros(value.shape, dtype) for dtype in ("u1", "i4", "i8", ">i8", "f4", "f8", "c16", "M8[s]"))
        yield np.frombuffer(value.tobytes(), value.dtype)
        yield np.frombuffer(bytearray(b"\0" + value.tobytes()), value.dtype, offset=1)
        numbers = {"i": INTEGERS, "f": [np.nan, np.inf, -np.inf, -1, 0, 1, 1e30]}.get(value.dtype.kind, [])
        for number, place in itertools.product(numbers, (0, -1, slice(None))):
            changed = flat.copy()
            changed[place] = number
            yield changed.reshape(value.shape)
    elif isinstance(value, int):
        yield from (*INTEGERS, 2**64)
    elif isinstance(value, bytes):
        yield from (b"", value[1:], value + b"\0", value * 5)
    elif isinstance(value, dict):
        for key in value:
            yield from ({**value, key: wrong} for wrong in wrong_forms(value[key]))
    elif isinstance(value, tuple | list):
        yield from (value[1:], value + value[-1:])
        for at in range(len(value)):
            yield from (type(value)([*value[:at], wrong, *value[at + 1 :]]) for wrong in wrong_forms(value[at]))


def copy_of(value):
    """Functions change their arguments, so each call gets its own. A strided or misaligned array stays as it is."""
    if isinstance(value, tuple | list):
        return type(value)(map(copy_of, value))
    return value.copy() if isinstance(value, np.ndarray) and value.flags.carray else value


def test_every_function_is_tried():
    assert set(CALLS) == {name for name in dir(kernel.native) if not name.startswith("_")}


@pytest.mark.parametrize("name", CALLS)
def test_any_one_wrong_argument_does_no_harm(name):
    function, refused = function_of(name), 0
    assert function(*CALLS[name]()) is not None
    for args in wrong_forms(CALLS[name]()):
        try:
            refused += function(*copy_of(args)) is None
        except (TypeError, OverflowError):
            refused += 1
    assert refused >= 20


@pytest.mark.parametrize("name", CALLS)
def test_an_array_of_another_layout_or_dtype_is_declined(name):
    places = [at for at, value in enumerate(CALLS[name]()) if isinstance(value, np.ndarray)]
    assert places
    for at in places:
        array = CALLS[name]()[at]
        for wrong in (*unusable_arrays(array), np.zeros(array.shape, "i2")):
            args = list(CALLS[name]())
            args[at] = wrong
            assert function_of(name)(*args) is None, (at, wrong)


@pytest.mark.parametrize("wrong", [-1, -(2**63), 3, 16, 2**52, 2**63 - 1])
def test_an_id_whose_file_is_not_mapped_is_declined(wrong):
    for name in ("gather", "scatter"):
        args = CALLS[name]()
        args[1][-1] = wrong
        assert function_of(name)(*args) is None


def test_a_ragged_row_is_declined_if_any_number_that_leads_to_it_is_wrong():
    args = ragged_files()
    assert kernel.native.gather_ragged(*args) == b"ef\0\0\0\0\0\0abcd" and args[-1].tolist() == [1, 0, 2]
    for word, number in itertools.product([*range(10), 11, 12], (-1, -8, 3, 7, 31, 45, 52, 53, 2**31 - 1)):
        args = ragged_files()
        args[0][0][word] = number % 2**32
        assert kernel.native.gather_ragged(*args) is None, (word, number)


def test_large_ids_find_their_rows():
    """The kernel divides by way of a float64."""
    rng = np.random.default_rng(0)
    for split, slots in itertools.product((1, 3, 49, 1000), (1, 7, 49)):
        for chunk in (2**52 // split - slots, int(rng.integers(2**52 // split - slots))):
            chunks, wanted = np.arange(chunk, chunk + slots), np.arange(chunk * split, (chunk + slots) * split)
            by_slot = np.argsort(chunks % slots)
            maps, found = (wanted.reshape(slots, split)[by_slot], chunks[by_slot]), np.empty_like(wanted)
            assert kernel.native.gather((split, slots, split, chunk - chunk % slots), wanted, (maps,), (found,))
            assert (found == wanted).all()


@pytest.mark.parametrize("name", CALLS)
def test_no_memory_is_leaked(name):
    function, args = function_of(name), CALLS[name]()
    blocks = []
    for _ in range(2):  # the first round fills Python's lists of free objects
        assert all(function(*copy_of(args)) is not None for _ in range(3000))
        blocks.append(sys.getallocatedblocks())
    assert blocks[1] < blocks[0] + 1000


@pytest.mark.parametrize(("name", "count"), list(itertools.product(["gather", "scatter", "follow"], [3, 3_000_000])))
def test_the_gil_is_released_for_long_work_only(name, count):
    def count_turns():
        while not done.is_set():
            turns.append(None)
            time.sleep(0.0001)

    many, rows = np.full(count, 4), np.ones(count, np.float32)
    args = {
        "gather": (RING, many, (column("f4"),), (rows,)),
        "scatter": (RING, many, column("f4"), rows),
        "follow": (*following()[:5], many, many.copy(), False, False),
    }
    done, turns, interval = threading.Event(), [], sys.getswitchinterval()
    sys.setswitchinterval(100)  # so that the other thread runs only if this one lets it
    (thread := threading.Thread(target=count_turns)).start()
    try:
        before = len(turns)
        for _ in range(200):
            assert getattr(kernel.native, name)(*args[name])
            if len(turns) > before:
                break
        assert (len(turns) > before) == (count > 3)
    finally:
        sys.setswitchinterval(interval)
        done.set()
        thread.join()
