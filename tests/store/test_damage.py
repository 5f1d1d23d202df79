import os
import pickle

import numpy as np
import pytest

from mmreplay import ReplayBuffer
from mmreplay.errors import DamageError

from ..helpers import assert_whole, chunk_file, create, flip, steps


@pytest.fixture
def stored(path, encoding):
    with create(path, encoding, split=4) as buf:
        for n in range(5):
            buf.add(steps(n, encoding))
        buf.extend(steps(range(5, 11), encoding))
    return path


def named(path):
    with ReplayBuffer(path, mode="r") as buf, pytest.raises(DamageError) as caught:
        buf.verify()
    return {i for damage in caught.value.damage for i in damage.ids}, caught.value


@pytest.mark.parametrize("harm", [os.unlink, lambda file: os.truncate(file, 5)])
@pytest.mark.parametrize("mode", "ra")
def test_a_missing_or_short_chunk_is_named(stored, encoding, harm, mode):
    harm(chunk_file(stored, "obs", 1))
    buf = ReplayBuffer(stored, mode=mode)
    for call in (lambda: buf.get([5]), lambda: buf.get(range(11)), lambda: buf.sample(200), buf.verify):
        with pytest.raises(DamageError, match=r"ids 4-7 of field 'obs'.*c\.1.* is (missing|short)") as caught:
            call()
    assert pickle.loads(pickle.dumps(caught.value)).damage == caught.value.damage
    assert_whole(buf.get([0, 3, 8, 10]), encoding)
    assert buf.get(5, fields="n")["n"] == 5


def test_verify_finds_any_changed_byte(stored, encoding):
    """In every file that is written once. Steps that it does not name still read right."""
    rng, tried = np.random.default_rng(0), 0
    for file in sorted(stored.rglob("c.[014]*")):
        if file.parent.name in ("next", "priority"):
            continue
        data = np.frombuffer(file.read_bytes(), np.uint8)
        used = (
            np.flatnonzero(data != 255 if "zstd" in encoding else data != 0)
            if file.parent.name == "frames"
            else np.arange(len(data))
        )
        for offset in rng.permutation(used)[:12].tolist():
            flip(file, offset)
            ids, _ = named(stored)
            assert 0 < len(ids) <= 4
            assert_whole(ReplayBuffer(stored, mode="r").get(sorted(set(range(11)) - ids)), encoding)
            flip(file, offset)
            tried += 1
    assert tried > 100 and ReplayBuffer(stored).verify() == 11


def test_verify_names_the_very_step(path):
    with ReplayBuffer(path, 8, 4) as buf:
        for n in range(10):
            buf.add(steps(n))
    flip(chunk_file(path, "n", 0), 8)  # expired
    assert ReplayBuffer(path).verify() == 8
    flip(chunk_file(path, "n", 1), 2 * 8)
    ids, error = named(path)
    assert ids == {6} and "id 6: the checksum" in str(error)
