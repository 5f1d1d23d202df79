"""Random streams for a buffer and for its copies in other processes."""

import json
import os
import weakref
from typing import Any, ClassVar

import numpy as np


def random_int64() -> int:
    """A number of 2 or more that no other process will pick. It is for tokens and names, and no seed affects it."""
    return int.from_bytes(os.urandom(7)) + 2


class Seeds:
    """A generator, and a way to derive one for each child that does not depend on timing."""

    _all: ClassVar["weakref.WeakSet[Seeds]"] = weakref.WeakSet()

    def __init__(self, entropy: Any, key: tuple[int, ...]) -> None:
        self._start(entropy, key)
        self._all.add(self)

    def _start(self, entropy: Any, key: tuple[int, ...]) -> None:
        self._sequence = np.random.SeedSequence(entropy, spawn_key=key)
        self.entropy: Any = self._sequence.entropy
        self._children = 0
        self.rng = np.random.default_rng(self._sequence)

    def dump(self) -> str:
        """The whole state as JSON text, since some formats for checkpoints cannot hold its 128-bit integers."""
        key = list(map(int, self._sequence.spawn_key))
        return json.dumps([int(self.entropy), key, self._children, self.rng.bit_generator.state])

    def load(self, text: str) -> None:
        entropy, key, children, state = json.loads(text)
        self._start(entropy, tuple(key))
        self._children, self.rng.bit_generator.state = children, state

    def child(self) -> tuple[Any, tuple[int, ...]]:
        """The arguments for a stream that no other call gives."""
        self._children += 1
        return self._sequence.entropy, (*self._sequence.spawn_key, self._children)


def _in_child() -> None:
    for seeds in list(Seeds._all):
        seeds._start(*seeds.child())


def _in_parent() -> None:
    for seeds in list(Seeds._all):
        seeds.child()


os.register_at_fork(after_in_parent=_in_parent, after_in_child=_in_child)
