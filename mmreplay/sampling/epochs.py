"""Each step once, in a shuffled order that is computed and never stored."""

import functools
import secrets
from collections.abc import Mapping

import numpy as np

from ..errors import NotEnoughStepsError
from ..schema.field import Array, whole_number
from .draw import Draw

_ROUNDS = 8
_BLOCK = 8192


def shuffled(positions: Array, count: int, keys: Array) -> Array:
    """A permutation of `range(count)`, at `positions`.

    A Feistel network permutes the numbers of an even number of bits. Applying it again to a result that is too large
    leads back into the range, and keeps it one to one.
    """
    bits = max(3, ((count - 1).bit_length() + 1) // 2)
    mask, values, todo = (1 << bits) - 1, positions.astype(np.uint64), np.arange(len(positions))
    while todo.size:
        left, right = values[todo] >> bits, values[todo] & mask
        for key in keys:
            mixed = (right + key) * 0x9E3779B97F4A7C15
            mixed = (mixed ^ (mixed >> 32)) * 0xBF58476D1CE4E5B9
            left, right = right, left ^ (mixed >> (64 - bits))
        values[todo] = left << bits | right
        todo = todo[values[todo] >= count]
    return values.astype(np.int64)


class Epochs:
    """A selector that draws each step once in every epoch, in a shuffled order.

    An epoch has the steps that were live when it began, except those that expire before their turn. A batch runs on
    into the next epoch. With `replace=False` it does not, so the last batch of an epoch may be short.

    Parameters
    ----------
    seed : int, optional
        Fixes the order.
    shard : (int, int)
        `(i, n)` takes every `n`th step of the order from the `i`th on, for one of `n` workers with the same `seed`.
    ids : range, optional
        The ids to go through, instead of all that are live. Workers on a store that is still growing must pass the
        same range.
    """

    ids_are_final = True

    def __init__(self, seed: int | None = None, *, shard: tuple[int, int] = (0, 1), ids: range | None = None) -> None:
        if whole_number(shard[0], "shard[0]", 0) >= whole_number(shard[1], "shard[1]"):
            raise ValueError(f"got shard={shard}, expected (i, n) with i < n")
        if ids is not None and (not isinstance(ids, range) or ids.step != 1):
            raise ValueError(f"got ids={ids!r}, expected a range with a step of 1")
        self._shard, self._ids = shard, ids
        seed = secrets.randbits(60) if seed is None else whole_number(seed, "seed", 0)
        self._state = {"seed": seed, "epoch": 0, "position": 0, "start": 0, "stop": 0}
        self._cached: tuple[tuple[int, ...], Array] = ((), np.empty(0))

    @property
    def epoch(self) -> int:
        """How many epochs are complete."""
        return self._state["epoch"]

    def state_dict(self) -> dict[str, int]:
        """Save the place in the order.

        Returns
        -------
        dict of int
            A few integers, from which `load_state_dict` resumes.
        """
        return dict(self._state)

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Go back to a saved place in the order.

        Parameters
        ----------
        state : dict of int
            What `state_dict` returned.

        Raises
        ------
        ValueError
            If it has other keys.
        """
        if state.keys() != self._state.keys():
            raise ValueError(f"got a state with the keys {list(state)}, expected {list(self._state)}")
        self._state = {key: whole_number(value, key, 0) for key, value in state.items()}

    def select(self, draw: Draw) -> Array:
        steps, state, found, needed = draw.steps, dict(self._state), [], draw.size
        fruitless, ahead = False, 64
        while True:
            if not state["position"]:
                ids = self._ids if self._ids is not None else range(steps.start, steps.stop)
                if fruitless:
                    view = f" at which {draw.view} fits" if draw.view else ""
                    raise NotEnoughStepsError(f"shard {self._shard} of the ids {ids} has no live step{view}")
                state["start"], state["stop"], fruitless = ids.start, ids.start + len(ids), True
            # Look past what is needed, so that an epoch with no usable step left is seen to be over.
            order = self._upcoming(state)[: 2 * needed + ahead]
            usable = ((order >= steps.start) & (order < steps.stop)).nonzero()[0]
            if draw.view is not None:
                usable = usable[draw.fits(order[usable], scanning=True)]
            ahead = 64 if len(usable) else min(2 * ahead, _BLOCK)
            found.append(order[usable[:needed]])
            if len(usable) > needed:
                state["position"] += int(usable[needed])
                break
            needed, fruitless = needed - len(usable), fruitless and not len(usable)
            state["position"] += len(order)
            if not len(self._upcoming(state)):
                state["epoch"], state["position"] = state["epoch"] + 1, 0
                if not needed or (not draw.replace and needed < draw.size):
                    break
        # A read that fails or is done again must not use up its steps.
        steps.on_failure(functools.partial(self._state.update, dict(self._state)))
        self._state.update(state)
        return np.concatenate(found)

    def _upcoming(self, state: dict[str, int]) -> Array:
        """The next ids of this shard's order; none at its end."""
        block, offset = divmod(state["position"], _BLOCK)
        key = (state["seed"], state["epoch"], state["start"], state["stop"], block)
        if self._cached[0] != key:
            count, (index, every) = state["stop"] - state["start"], self._shard
            positions = np.arange(block * _BLOCK * every + index, min(count, (block + 1) * _BLOCK * every), every)
            keys = np.random.SeedSequence([state["seed"], state["epoch"]]).generate_state(_ROUNDS, np.uint64)
            self._cached = key, shuffled(positions, count, keys) + state["start"]
        return self._cached[1][offset:]
