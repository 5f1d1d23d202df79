"""How the steps of a pass are divided among the workers of all ranks, each of which reads one shard.

The ids are cut into *runs* with one id for each shard, and each run is dealt out from a pseudorandom shard on. So an
id's shard depends only on the seed and the epoch. Unlike with `Epochs`, two workers never get the same step, even if
they see different live ids or go on to steps that were added during the pass.
"""

import functools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ..._util.arrays import Array
from ..._util.warn import warn
from ...batch import Batch
from ...errors import NotEnoughStepsError
from ...internals import Internals, buffer_of
from ...mix import Mix
from ...sampling.draw import Draw, View
from ...sampling.epochs import shuffled
from ...sampling.members import members_of
from ...sampling.steps import Steps
from ...subset import StepSource

Seed = tuple[int, int, int]
"""The dataset's seed, the epoch, and the buffer's place in a `Mix`."""

_BLOCK = 8192  # how many ids are shuffled, or tested against a view, at once
_MIN_LOOKAHEAD = 64  # how many spare ids are tested at first, in case some cannot be used
_PATIENCE = 2.0  # how many seconds a worker that is short of steps waits for a writer to add more
_POLL_SECONDS = 0.01


def overlap(one: range, other: range) -> range:
    """The ids that are in both ranges."""
    start = max(one.start, other.start)
    return range(start, max(start, min(one.stop, other.stop)))


def _ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def _keys(seed: Seed) -> Array:
    """The keys for `shuffled`. With one shard, they give the order of an `Epochs`."""
    order_seed = int(np.random.SeedSequence(seed).generate_state(1)[0])
    return np.random.SeedSequence([order_seed, 0]).generate_state(8, np.uint64)


def _first_shards(runs: Array, keys: Array, num_shards: int) -> Array:
    """The shard that gets the first id of each run. It is a hash of the run's number."""
    mixed = (runs.astype(np.uint64) + keys[0]) * 0x9E3779B97F4A7C15
    mixed = (mixed ^ (mixed >> 32)) * 0xBF58476D1CE4E5B9
    shards: Array = (mixed >> 32).astype(np.int64) % num_shards
    return shards


def smallest_shard(buffer: StepSource, ids: range, view: View | None, seed: Seed, num_shards: int) -> int:
    """The least number of these ids that any shard has, counting only those that may be drawn and fit the view."""
    keys = _keys(seed)

    def count(some: Array) -> Array:
        shards = (some + _first_shards(some // num_shards, keys, num_shards)) % num_shards
        return np.bincount(shards, minlength=num_shards)

    def fitting(block: range, steps: Steps) -> Array:
        live = overlap(block, range(steps.start, steps.stop))
        some = np.arange(live.start, live.stop)
        return some[Draw(steps, 1, True, view).fits(some)] if live else some

    if not (hasattr(view, "fits") or Internals(buffer).draw(members_of)):
        # A whole run has an id for every shard, so only the rest needs counting.
        whole_runs = range(_ceil_div(ids.start, num_shards), ids.stop // num_shards)
        head = overlap(ids, range(whole_runs.start * num_shards))
        tail_start = head.stop + len(whole_runs) * num_shards
        rest = np.concatenate([np.arange(head.start, head.stop), np.arange(tail_start, ids.stop)])
        return len(whole_runs) + int(count(rest).min())
    counts = np.zeros(num_shards, np.int64)
    for start in range(0, len(ids), _BLOCK):
        counts += count(Internals(buffer).draw(functools.partial(fitting, ids[start : start + _BLOCK])))
    return int(counts.min())


class ShardSelector:
    """A selector that draws each id of one shard once, in a shuffled order, and then raises `NotEnoughStepsError`.

    With `only_full` it raises instead of giving a short batch. With `takes_newer` it first goes on to the shard's ids
    that are newer than `ids`.
    """

    ids_are_final = True

    def __init__(self, ids: range, seed: Seed, shard: tuple[int, int], *, only_full: bool, takes_newer: bool) -> None:
        self._keys = _keys(seed)
        self._index, self._num_shards = shard
        self._only_full = only_full
        self.takes_newer = takes_newer
        self._begin(ids)

    def _begin(self, ids: range) -> None:
        self._ids = ids
        self._runs = range(ids.start // self._num_shards, _ceil_div(ids.stop, self._num_shards)) if ids else range(0)
        self._position = 0  # how many runs of the order have been moved to `_upcoming`
        self._upcoming: Array = np.empty(0, np.int64)

    def start_again(self, live: range) -> None:
        """Forget which steps were drawn."""
        self._begin(live if self.takes_newer else self._ids)

    def make_undo(self) -> Callable[[], None]:
        """Return a function that takes this selector back to where it is now."""
        return functools.partial(vars(self).update, dict(vars(self)))

    def select(self, draw: Draw) -> Array:
        steps = draw.steps
        steps.on_failure(self.make_undo())  # a failed read uses up no steps
        found = np.empty(0, np.int64)
        lookahead = _MIN_LOOKAHEAD
        while len(found) < draw.size and self._has_upcoming(steps):
            needed = draw.size - len(found)
            candidates = self._upcoming[: 2 * needed + lookahead]
            usable = np.flatnonzero((candidates >= steps.start) & (candidates < steps.stop))
            if draw.view is not None or members_of(steps):
                usable = usable[draw.fits(candidates[usable], scanning=True)]
            found = np.concatenate([found, candidates[usable[:needed]]])
            used_up = usable[needed] if len(usable) > needed else len(candidates)
            self._upcoming = self._upcoming[used_up:]
            lookahead = min(2 * lookahead, _BLOCK)
        if len(found) < (draw.size if self._only_full else 1):
            raise NotEnoughStepsError(
                f"shard {self._index} of {self._num_shards} of the ids {self._ids} of {steps.path} has {len(found)} "
                f"usable steps left, expected {draw.size}"
            )
        return found

    def _has_upcoming(self, steps: Steps) -> bool:
        """Compute the next ids of the order if those at hand are used up, and return whether there are any."""
        while not len(self._upcoming):
            if self._position < len(self._runs) and self._ids.stop > steps.start:
                self._take_block()
            elif self.takes_newer and self._ids.stop < steps.stop:
                self._begin(range(max(self._ids.stop, steps.start), steps.stop))
            else:
                return False
        return True

    def _take_block(self) -> None:
        positions = np.arange(self._position, min(self._position + _BLOCK, len(self._runs)))
        runs = shuffled(positions, len(self._runs), self._keys) + self._runs.start
        offsets = (self._index - _first_shards(runs, self._keys, self._num_shards)) % self._num_shards
        ids = runs * self._num_shards + offsets
        self._upcoming = ids[(ids >= self._ids.start) & (ids < self._ids.stop)]
        self._position += len(positions)

    def state_dict(self) -> dict[str, int]:
        ids = self._ids
        return {"start": ids.start, "stop": ids.stop, "position": self._position, "upcoming": len(self._upcoming)}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._begin(range(state["start"], state["stop"]))
        if state["position"]:  # compute the last block again, and keep the ids that were left of it
            self._position = (state["position"] - 1) // _BLOCK * _BLOCK
            self._take_block()
            self._upcoming = self._upcoming[len(self._upcoming) - state["upcoming"] :]


class ShardReader:
    """Reads one worker's batches of a pass, through a `ShardSelector` for each buffer."""

    def __init__(
        self,
        source: StepSource | Mix,
        shards: list[ShardSelector],
        batch_size: int,
        options: dict[str, Any],
        rng: np.random.Generator,
    ) -> None:
        self._shards = shards
        self._batch_size = batch_size
        self._options = {**options, "replace": False, "rng": rng}
        self._source = source
        if isinstance(source, Mix):
            self._buffers = list(map(buffer_of, source.buffers))
            self._source = Mix(source.buffers, source.shares, selectors=shards, shuffle=source.shuffle)
        else:
            self._buffers = [buffer_of(source)]
            self._options["selector"] = shards[0]

    @property
    def selection(self) -> object:
        """The object whose state says which steps have been read: the mix, or else the one selector."""
        return self._source if isinstance(self._source, Mix) else self._shards[0]

    def until_used_up(self) -> Iterator[Batch]:
        """Give batches until a shard cannot fill the next."""
        while (batch := self._try_to_read()) is not None:
            yield batch

    def exactly(self, count: int) -> Iterator[Batch]:
        """Give this many batches whatever expires, because the other ranks would wait for a missing one for ever."""
        is_repeating = False
        for number in range(count):
            batch = self._try_to_read()
            if batch is None and not is_repeating:
                batch = self._wait_for_newer_steps()
            if batch is None:
                for shard, buffer in zip(self._shards, self._buffers, strict=True):
                    shard.start_again(buffer.ids)
                batch = self._read()
                if not is_repeating:
                    warn(
                        f"steps expired during a pass, and too few were added in their place, so the last "
                        f"{count - number} of this worker's {count} batches may repeat steps. That keeps the ranks in "
                        "step; with drop_last=False the pass would end early instead"
                    )
                is_repeating = True
            yield batch

    def _wait_for_newer_steps(self) -> Batch | None:
        deadline = time.monotonic() + _PATIENCE
        while self._shards[0].takes_newer and time.monotonic() < deadline:
            has_writers = any(buffer.num_writers for buffer in self._buffers)
            time.sleep(_POLL_SECONDS)
            batch = self._try_to_read()
            if batch is not None or not has_writers:
                return batch
        return None

    def _try_to_read(self) -> Batch | None:
        undos = [shard.make_undo() for shard in self._shards]
        try:
            return self._read()
        except NotEnoughStepsError:
            for undo in undos:  # the other buffers of a Mix keep their steps
                undo()
            return None

    def _read(self) -> Batch:
        batch = self._source.sample(self._batch_size, **self._options)
        vars(batch).pop("weights", None)  # a Mix gives weights whenever it has selectors
        return batch
