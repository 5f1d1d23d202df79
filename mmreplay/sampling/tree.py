"""A 16-way sum tree whose leaves are the stored priorities, so that only its inner nodes take memory."""

import weakref
from collections.abc import Callable

import numpy as np

from ..schema.field import Array
from .steps import GROUP, Steps
from .walks import reach
from .window import Window

_FAN = GROUP
_TOP = 4096  # a level this small is searched whole
_BLOCK = 4096  # groups computed at a time
_KEPT = 6  # trees for each selector, and for all those that are gone
_CHILDREN = np.arange(_FAN)
_ONES = np.ones(_FAN)
_RUNNING_SUM = np.triu(np.ones((_FAN, _FAN)))  # a product with it is several times quicker than cumsum
_LARGEST = np.finfo(np.float32).max / 2
_LARGEST_BITS = int(_LARGEST.view(np.uint32))

TreeKey = tuple[float, float, Window | None]


class Tree:
    """The summed masses of the live steps. Group `g` of 16 ids has the slot `g % slots` in the lowest level.

    A parent is always summed again from its children, so rounding errors do not build up. With a `window`, an id that
    was drawn and did not fit is *parked*: it has no mass until its stream has grown enough, which may never happen.
    """

    def __init__(self, alpha: float, eps: float, window: Window | None) -> None:
        self._alpha, self._eps, self.window = alpha, eps, window
        self._levels: list[Array] = []
        self._start = self._stop = self._updates = 0
        self._running: Array | None = None
        self._parked: Array = np.empty(0, np.uint16)  # a bit for each id
        self._waiting: Array = np.empty((3, 0), np.int64)  # rows: parked ids, their streams' last ids, steps lacking

    def total(self) -> float:
        if self._running is None:
            self._running = self._levels[-1].cumsum()
        return float(self._running[-1])

    def catch_up(self, steps: Steps) -> None:
        """Take in the steps that have come and gone, and the priorities that any process has changed."""
        start, stop, levels = steps.start, steps.stop, self._levels
        updates, updated = steps.changed_priorities(self._updates)
        span = (stop - 1) // _FAN - start // _FAN + 1
        try:
            if not levels or span > len(levels[0]) or start >= self._stop:
                capacity = steps.capacity
                self._build(steps, 2 * span if capacity is None else min(2 * span, capacity // _FAN + 2))
            elif updated is None:
                self._build(steps, len(levels[0]))
            else:
                dirty = [updated // _FAN]
                if stop > self._stop:
                    dirty.append(np.arange(self._stop // _FAN, (stop - 1) // _FAN + 1))
                if start > self._start:
                    dirty.append(gone := np.arange(self._start // _FAN, start // _FAN + 1))
                    if self.window:
                        self._parked[gone[:-1] % len(self._parked)] = 0
                if self._waiting.size and stop > self._stop:
                    dirty.append(self._unpark(steps) // _FAN)
                self._recompute(steps, np.concatenate(dirty))
        except BaseException:
            self._levels = []
            raise
        self._start, self._stop, self._updates = start, stop, updates

    def _build(self, steps: Steps, groups: int) -> None:
        depth = 0
        while groups > _TOP:
            groups, depth = -(-groups // _FAN), depth + 1
        self._levels = [np.zeros(groups * _FAN**height) for height in range(depth, -1, -1)]
        self._parked, self._waiting = (
            np.zeros(len(self._levels[0]) if self.window else 0, np.uint16),
            self._waiting[:, :0],
        )
        first, after = steps.start // _FAN, (steps.stop - 1) // _FAN + 1
        for lo in range(first, after, _BLOCK):
            ids = range(max(steps.start, lo * _FAN), min(steps.stop, (lo + _BLOCK) * _FAN))
            steps.priorities(ids)  # if they are not cached, one read is faster than a page fault for each page
            self._recompute(steps, np.arange(lo, min(lo + _BLOCK, after)))

    def _recompute(self, steps: Steps, groups: Array) -> None:
        for lo in range(0, len(groups), _BLOCK):
            below, *above = self._levels
            nodes = groups[lo : lo + _BLOCK] % len(below)
            below[nodes] = self._leaves(steps, nodes)[1] @ _ONES
            for level in above:
                nodes //= _FAN
                level[nodes] = below.reshape(-1, _FAN).take(nodes, 0) @ _ONES
                below = level
            self._running = None

    def _leaves(self, steps: Steps, slots: Array) -> tuple[Array, Array]:
        """The group that each of one or more slots now stands for, and the masses of its 16 ids."""
        start, stop = steps.start, steps.stop
        oldest = start // _FAN
        groups = (slots - oldest) % len(self._levels[0]) + oldest
        masses = self._quick_masses(steps.priority_groups(groups))
        first_whole, after_whole = -(-start // _FAN), stop // _FAN  # the groups in which all ids are live
        if groups.item(groups.argmin()) < first_whole or groups.item(groups.argmax()) >= after_whole:
            edges = ((groups < first_whole) | (groups >= after_whole)).nonzero()[0]
            ids = groups[edges, None] * _FAN + _CHILDREN
            masses[edges] *= (ids >= start) & (ids < stop)
        if self.window:
            masses *= np.unpackbits((~self._parked[slots]).view(np.uint8), bitorder="little").reshape(-1, _FAN)
        return groups, masses

    def _quick_masses(self, priorities: Array) -> Array:
        """Good to a few parts in a million: numpy has vector code for float32 `exp` and `log`, but not for `power`."""
        bits = priorities.view(np.uint32)
        if bits.item(bits.argmax()) > _LARGEST_BITS:  # a -0.0, or a value that a power cut has garbled
            priorities = _sane(priorities)
        if not (0 < self._alpha < 1 and self._eps > 1e-30):
            return mass_of(priorities, self._alpha, self._eps)
        priorities += self._eps
        np.log(priorities, out=priorities)
        priorities *= self._alpha
        return np.exp(priorities, out=priorities).astype(float)

    def exact_masses(self, steps: Steps, ids: Array) -> Array:
        return mass_of(steps.priorities(ids), self._alpha, self._eps)

    def propose(self, steps: Steps, count: int, rng: np.random.Generator) -> Array:
        """Up to `count` ids, each in proportion to its mass. Each level has its own random number."""
        total = self.total()
        if not total or not count:
            return np.empty(0, np.int64)
        assert self._running is not None
        chances = rng.random((len(self._levels) + 1, count))
        nodes = self._running.searchsorted(chances[0] * total, "right")
        np.minimum(nodes, len(self._running) - 1, out=nodes)
        for level, chance in zip(self._levels[-2::-1], chances[2:], strict=True):
            nodes = nodes * _FAN + _choose(level.reshape(-1, _FAN).take(nodes, 0), chance)
        groups, masses = self._leaves(steps, nodes)
        children = _choose(masses, chances[1])
        # None has a mass of 0, unless another process set it just now.
        ids: Array = (groups * _FAN + children)[masses.take(np.arange(0, count * _FAN, _FAN) + children) > 0]
        return ids

    def park(self, steps: Steps, ids: Array) -> None:
        if self.window:
            ids = np.unique(ids)
            waiting = self._advance(steps, np.stack([ids, ids, np.full(len(ids), self.window.length - 1)]))[1]
            self._waiting = np.concatenate([self._waiting, waiting], axis=1)
            np.bitwise_or.at(self._parked, ids // _FAN % len(self._parked), (1 << ids % _FAN).astype(np.uint16))
            self._recompute(steps, np.unique(ids // _FAN))

    def _unpark(self, steps: Steps) -> Array:
        ids, self._waiting = self._advance(steps, self._waiting[:, self._waiting[0] >= steps.start])
        np.bitwise_and.at(self._parked, ids // _FAN % len(self._parked), ~(1 << ids % _FAN).astype(np.uint16))
        return ids

    def _advance(self, steps: Steps, waiting: Array) -> tuple[Array, Array]:
        """Follow the streams. Returns the ids that now start a window, and the columns of those that still may."""
        assert self.window is not None
        across = self.window.across_episodes
        heads, which = np.unique(waiting[1], return_inverse=True)
        counts, lasts = reach(steps, heads, self.window.length - 1, across)
        lacking = waiting[2] - counts[which]
        may_grow = (across | (steps.next_ids(lasts) < 0))[which]
        return waiting[0, lacking <= 0], np.stack([waiting[0], lasts[which], lacking])[:, (lacking > 0) & may_grow]


class Forest:
    """A store's trees. One is kept while it is among the last few used, or the last few that a living selector used.

    So selectors that are made for a single call share a tree, and trees do not pile up when selectors are dropped.
    """

    def __init__(self) -> None:
        self._trees: weakref.WeakValueDictionary[TreeKey, Tree] = weakref.WeakValueDictionary()
        self._used_by: weakref.WeakKeyDictionary[object, list[Tree]] = weakref.WeakKeyDictionary()
        self._recent: list[Tree] = []
        self._last_key: TreeKey | None = None
        self._last_selector: Callable[[], object] = lambda: None

    def tree(self, selector: object, key: TreeKey) -> Tree:
        if key == self._last_key and selector is self._last_selector():
            return self._recent[-1]
        self._last_key = None
        if (tree := self._trees.get(key)) is None:
            tree = self._trees[key] = Tree(*key)
        for kept in (self._recent, self._used_by.setdefault(selector, [])):
            kept[:] = [*(other for other in kept if other is not tree), tree][-_KEPT:]
        self._last_selector, self._last_key = weakref.ref(selector), key
        return tree


def mass_of(priorities: Array, alpha: float, eps: float) -> Array:
    masses: Array = (_sane(priorities).astype(float) + eps) ** alpha
    return masses


def _sane(priorities: Array) -> Array:
    sane: Array = np.fmin(np.fmax(priorities, 0), _LARGEST)
    return sane


def _choose(masses: Array, chances: Array) -> Array:
    """A child of each row, in proportion to its mass."""
    running = masses @ _RUNNING_SUM
    children: Array = (running > (chances * running[:, -1])[:, None]).argmax(axis=1)
    return children
