"""A selector that draws each step once in every epoch. The shuffled order is computed, so it takes no memory."""

import functools
import secrets
from collections.abc import Mapping

import numpy as np

from .._util.arguments import whole_number
from .._util.arrays import Array
from ..errors import NotEnoughStepsError
from .draw import Draw
from .members import members_of

_FEISTEL_ROUNDS = 8
_BLOCK_IDS = 8192  # the order is computed this many ids at a time
_MIN_LOOKAHEAD = 64


def shuffled(positions: Array, count: int, keys: Array) -> Array:
    """The values at `positions` of a pseudorandom permutation of `range(count)`, which `keys` determines.

    A Feistel network, with a round for each key, permutes all numbers that have a given even number of bits. If a
    result is `count` or more, the network is applied to it again until it is in range. This is known as cycle walking,
    and it keeps the mapping one to one.
    """
    half_bits = max(3, ((count - 1).bit_length() + 1) // 2)
    half_mask = (1 << half_bits) - 1
    values = positions.astype(np.uint64)
    pending = np.arange(len(positions))
    while pending.size:
        left, right = values[pending] >> half_bits, values[pending] & half_mask
        for key in keys:
            mixed = (right + key) * 0x9E3779B97F4A7C15
            mixed = (mixed ^ (mixed >> 32)) * 0xBF58476D1CE4E5B9
            left, right = right, left ^ (mixed >> (64 - half_bits))
        values[pending] = left << half_bits | right
        pending = pending[values[pending] >= count]
    return values.astype(np.int64)


class Epochs:
    """A selector that draws each step once in every epoch, in a shuffled order.

    An epoch has the steps that were live when it began, except those that expire before their turn. If an epoch ends
    within a batch, the batch is filled from the next epoch. With `replace=False` it is not, so the last batch of an
    epoch may be short.

    Parameters
    ----------
    seed : int, optional
        Fixes the order of every epoch. By default it is chosen at random.
    shard : (int, int)
        Divides each epoch among `n` workers that have the same `seed`. Worker `i` passes `(i, n)`, and gets every `n`th
        step of the order, starting at position `i`.
    ids : range, optional
        The ids to go through, instead of all that are live. Workers on a store that is still growing must pass the
        same range.

    Raises
    ------
    ValueError
        If `shard` is not `(i, n)` with `0 <= i < n`, or `ids` is not a range with a step of 1.
    NotEnoughStepsError
        From `sample`, if a whole epoch of this shard has no live step at which the view fits.
    """

    ids_are_final = True

    def __init__(self, seed: int | None = None, *, shard: tuple[int, int] = (0, 1), ids: range | None = None) -> None:
        shard_index = whole_number(shard[0], "shard[0]", 0)
        num_shards = whole_number(shard[1], "shard[1]")
        if shard_index >= num_shards:
            raise ValueError(f"got shard={shard}, expected (i, n) with i < n")
        if ids is not None and (not isinstance(ids, range) or ids.step != 1):
            raise ValueError(f"got ids={ids!r}, expected a range with a step of 1")
        seed = secrets.randbits(60) if seed is None else whole_number(seed, "seed", 0)
        # The names of these attributes are in saved pickles, and must stay as they are.
        self._shard = shard
        self._ids = ids
        # "position" counts along this shard's part of the order. "start" and "stop" bound the current epoch's ids.
        self._state = {"seed": seed, "epoch": 0, "position": 0, "start": 0, "stop": 0}
        self._cached: tuple[tuple[int, ...], Array] = ((), np.empty(0))  # the key and the ids of one block of the order

    @property
    def epoch(self) -> int:
        """How many epochs are complete."""
        return self._state["epoch"]

    def state_dict(self) -> dict[str, int]:
        """Save the current position in the order.

        Returns
        -------
        dict of int
            A few integers, from which `load_state_dict` resumes.
        """
        return dict(self._state)

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Resume from a saved position in the order.

        Parameters
        ----------
        state : dict of int
            What `state_dict` returned.

        Raises
        ------
        ValueError
            If its keys are not those of `state_dict`.
        """
        if state.keys() != self._state.keys():
            raise ValueError(f"got a state with the keys {list(state)}, expected {list(self._state)}")
        self._state = {key: whole_number(value, key, 0) for key, value in state.items()}

    def select(self, draw: Draw) -> Array:
        steps = draw.steps
        state = dict(self._state)
        found = []
        needed = draw.size
        lookahead = _MIN_LOOKAHEAD
        nothing_usable = False  # whether this call began the current epoch, and has found no usable step in it
        while True:
            if not state["position"]:  # an epoch begins
                ids = self._ids if self._ids is not None else range(steps.start, steps.stop)
                if nothing_usable:
                    condition = f" at which {draw.view} fits" if draw.view else ""
                    if members := members_of(steps):
                        condition = f" that is {members.what}" + (f", and{condition}" if condition else "")
                    raise NotEnoughStepsError(f"shard {self._shard} of the ids {ids} has no live step{condition}")
                state["start"], state["stop"] = ids.start, ids.start + len(ids)
                nothing_usable = True
            # Look past what is needed, so that an epoch with no usable step left is seen to be over.
            candidates = self._upcoming(state)[: 2 * needed + lookahead]
            usable_offsets = ((candidates >= steps.start) & (candidates < steps.stop)).nonzero()[0]
            if draw.view is not None or members_of(steps):
                usable_offsets = usable_offsets[draw.fits(candidates[usable_offsets], scanning=True)]
            usable_count = len(usable_offsets)
            lookahead = _MIN_LOOKAHEAD if usable_count else min(2 * lookahead, _BLOCK_IDS)
            found.append(candidates[usable_offsets[:needed]])
            if usable_count > needed:  # the batch is full, and the next one begins at the next usable step
                state["position"] += int(usable_offsets[needed])
                break
            needed -= usable_count
            if usable_count:
                nothing_usable = False
            state["position"] += len(candidates)
            if not len(self._upcoming(state)):  # the epoch is over
                state["epoch"] += 1
                state["position"] = 0
                if not needed or (not draw.replace and needed < draw.size):
                    break
        # A read that fails or is done again must not use up its steps.
        steps.on_failure(functools.partial(self._state.update, dict(self._state)))
        self._state.update(state)
        return np.concatenate(found)

    def _upcoming(self, state: dict[str, int]) -> Array:
        """The ids of this shard's order, from the state's position to the end of its block. Empty after the last id."""
        block, offset = divmod(state["position"], _BLOCK_IDS)
        cache_key = (state["seed"], state["epoch"], state["start"], state["stop"], block)
        if self._cached[0] != cache_key:
            shard_index, num_shards = self._shard
            count = state["stop"] - state["start"]
            block_span = _BLOCK_IDS * num_shards  # in the whole order, the shards take turns
            positions = np.arange(block * block_span + shard_index, min(count, (block + 1) * block_span), num_shards)
            seeds = np.random.SeedSequence([state["seed"], state["epoch"]])
            round_keys = seeds.generate_state(_FEISTEL_ROUNDS, np.uint64)
            self._cached = cache_key, shuffled(positions, count, round_keys) + state["start"]
        return self._cached[1][offset:]
