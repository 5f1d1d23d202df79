"""A 16-way sum tree, which draws steps in proportion to their masses, `(priority + eps) ** alpha`.

The leaves are the priorities in the store, so only the inner nodes take memory. The arithmetic is in
`kernel/tree.py`. Drawing and updating run for every prioritized batch, so they make as few calls as they can.
"""

import weakref
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._util.arrays import Array
from ..kernel.arrays import bounds
from ..kernel.tree import FANOUT, Leaves, choose, descend, mass_of, masses_for, resum
from .members import members_of
from .steps import Steps
from .walks import reach

_FANOUT = np.array(FANOUT)  # numpy would convert an int anew on each call
_MAX_TOP_NODES = 4096  # a level this small needs no parents, because a binary search of its running sum is fast
_BLOCK_GROUPS = 4096  # groups are summed this many at a time, to limit the size of temporary arrays
_KEPT_TREES = 6  # the length of each of `Forest`'s lists of recently used trees


class Needs(NamedTuple):
    """What a view needs to fit at an id."""

    length: int
    """If it does not fit at an id, it will as soon as the id's stream has this many steps, counting from the id."""
    across_episodes: bool = False
    stride: int = 1
    """It never fits at an id whose position in its episode is not a multiple of this."""
    variant: object = None
    """Tells apart the views that agree in the rest, but do not fit at the same ids."""


TreeKey = tuple[float, float, Needs | None]
"""The arguments of `Tree`: `alpha`, `eps` and `needs`."""


class Tree:
    """The summed masses of the live steps.

    Ids are taken in *groups* of 16. The lowest level is a ring with a *slot* for each group: group `g` has the slot
    `g % len(level)`, which holds the sum of its masses. Each node of a higher level is the sum of 16 nodes of the level
    below. A node is always summed again from its children, so rounding errors do not build up.

    With `needs`, an id that was drawn and at which the view did not fit is *parked*. It has no mass until its stream
    has grown enough for the view to fit, which may never happen. The ids that a stride skips are parked from the start.

    Hidden steps, and those outside a subset, have no mass either.

    Call `catch_up` before any other method, and again whenever the store may have changed.
    """

    def __init__(self, alpha: float, eps: float, needs: Needs | None) -> None:
        self._masses = masses_for(alpha, eps)
        self.needs = needs
        self._levels: tuple[Array, ...] = ()  # the lowest first; empty if the tree has to be built
        self._start = self._stop = self._update_count = 0  # the state of the store at the last `catch_up`
        self._running_sum: Array = np.zeros(1)  # of the highest level
        self._parked: Array = np.empty(0, np.uint16)  # for each slot, a bit for each of its ids
        self._massless = self._parked  # the same, with the bits of the ids that are no members
        self._members_version = 0
        # A column for each parked id at which the view may still come to fit. The three rows are the id, the last
        # known id of its stream, and the number of steps that the view still lacks.
        self._waiting: Array = np.empty((3, 0), np.int64)

    def total(self) -> float:
        """The sum of the masses of the live steps that are not parked."""
        total: float = self._running_sum.item(-1)
        return total

    def catch_up(self, steps: Steps) -> None:
        """Account for the steps that were added or have expired, and the priorities that any process has changed."""
        start, stop, levels = steps.start, steps.stop, self._levels
        update_count, updated_ids = steps.changed_priorities(self._update_count)
        members, regrouped = members_of(steps), None
        if members:
            self._members_version, regrouped = members.changed_groups(self._members_version)
        live_groups = (stop - 1) // FANOUT - start // FANOUT + 1
        try:
            old_start, old_stop, self._start, self._stop = self._start, self._stop, start, stop
            if not levels or live_groups > len(levels[0]) or start >= old_stop:
                # Leave room for the store to double, but no more than a full store can use. Its live ids may begin and
                # end within a group, which takes up to two more slots.
                slots = 2 * live_groups
                capacity = steps.capacity
                if capacity is not None:
                    slots = min(slots, capacity // FANOUT + 2)
                self._build(steps, slots)
            elif updated_ids is None or (members and regrouped is None):  # too many changes to remember
                self._build(steps, len(levels[0]))
            else:
                dirty_groups = updated_ids // _FANOUT
                if stop > old_stop or start > old_start:
                    dirty_groups = np.concatenate([dirty_groups, *self._moved_groups(steps, old_start, old_stop)])
                if regrouped is not None and regrouped.size:
                    unparked = self._unpark(steps) if self._waiting.size else regrouped[:0]
                    dirty_groups = np.concatenate([dirty_groups, regrouped, unparked // FANOUT])
                if dirty_groups.size:
                    self._recompute(steps, dirty_groups)
            self._update_count = update_count
        except BaseException:
            self._levels = ()  # the sums may be partly updated, so the next call has to build them again
            raise

    def _moved_groups(self, steps: Steps, old_start: int, old_stop: int) -> list[Array]:
        """The groups in which steps were added, have expired or were unparked, since those were the live ids."""
        groups = [np.arange(old_stop // FANOUT, (self._stop - 1) // FANOUT + 1)]
        if self._start > old_start:
            groups.append(expired := np.arange(old_start // FANOUT, self._start // FANOUT + 1))
            if self.needs:  # the last of these groups has the oldest live id, so it keeps its bits
                self._parked[expired[:-1] % len(self._parked)] = 0
        self._park_off_stride(steps, range(old_stop, self._stop))
        if self._waiting.size and self._stop > old_stop:
            groups.append(self._unpark(steps) // FANOUT)
        return groups

    def _build(self, steps: Steps, min_slots: int) -> None:
        """Build the tree from the stored priorities, with at least `min_slots` slots and no parked ids."""
        top_nodes, depth = min_slots, 0
        while top_nodes > _MAX_TOP_NODES:
            top_nodes = -(-top_nodes // FANOUT)
            depth += 1
        self._levels = tuple(np.zeros(top_nodes * FANOUT**below_top) for below_top in range(depth, -1, -1))
        self._running_sum = np.zeros(top_nodes)
        self._parked = np.zeros(len(self._levels[0]) if self.needs else 0, np.uint16)
        self._massless = np.zeros(len(self._levels[0]), np.uint16) if members_of(steps) else self._parked
        self._waiting = self._waiting[:, :0]
        start_group = steps.start // FANOUT
        stop_group = (steps.stop - 1) // FANOUT + 1
        for first in range(start_group, stop_group, _BLOCK_GROUPS):
            ids = range(max(steps.start, first * FANOUT), min(steps.stop, (first + _BLOCK_GROUPS) * FANOUT))
            steps.priorities(ids)  # if they are not cached, one read is faster than a page fault for each page
            self._park_off_stride(steps, ids)
            self._recompute(steps, np.arange(first, min(first + _BLOCK_GROUPS, stop_group)))

    def _recompute(self, steps: Steps, groups: Array) -> None:
        """Sum the slots of one or more groups again, and then the nodes above them."""
        oldest, slots = self._start // FANOUT, len(self._levels[0])
        least, most = bounds(groups)
        if least < oldest or most >= oldest + slots:  # such a group has left its slot to another
            groups = (groups - oldest) % slots + oldest
        if len(groups) <= _BLOCK_GROUPS:
            if self._massless is not self._parked:
                self._leave_out_others(steps, groups)
            return resum(self._levels, self._running_sum, self._leaves(steps, groups), self._masses)
        for first in range(0, len(groups), _BLOCK_GROUPS):
            self._recompute(steps, groups[first : first + _BLOCK_GROUPS])

    def _leave_out_others(self, steps: Steps, groups: Array) -> None:
        members, slots = members_of(steps), groups % len(self._massless)
        assert members is not None
        self._massless[slots] = ~members.group_bits(groups) | (self._parked[slots] if self.needs else 0)

    def _leaves(self, steps: Steps, groups: Array) -> Leaves:
        return groups, steps.priority_groups(groups), self._masses.table, self._massless, self._start, self._stop

    def exact_masses(self, steps: Steps, ids: Array) -> Array:
        """The masses of live ids in full precision, whether or not they are parked."""
        return mass_of(steps.priorities(ids), self._masses.alpha, self._masses.eps)

    def propose(self, steps: Steps, count: int, rng: np.random.Generator) -> Array:
        """Draw up to `count` ids independently, each in proportion to its mass. There are none if the total is 0.

        A draw is lost if another process has just set the priorities of its whole group to 0.
        """
        if not count or not self.total():
            return np.empty(0, np.int64)
        uniforms = rng.random((len(self._levels) + 1, count))  # each level has its own, and so have the leaves
        groups = descend(self._levels, self._running_sum, uniforms, self._start // FANOUT)
        return choose(self._leaves(steps, groups), uniforms[1], self._masses)

    def park(self, steps: Steps, ids: Array) -> None:
        """Stop drawing these ids, at which the view does not fit, until it does, if `needs` says when that is."""
        if self.needs and self.needs.length > 1:
            ids = np.unique(ids)
            lacking = np.full(len(ids), self.needs.length - 1)
            _, waiting = self._follow_waiting(steps, np.stack([ids, ids, lacking]))
            self._waiting = np.concatenate([self._waiting, waiting], axis=1)
            slots = ids // FANOUT % len(self._parked)
            np.bitwise_or.at(self._parked, slots, (1 << ids % FANOUT).astype(np.uint16))
            self._recompute(steps, np.unique(ids // FANOUT))

    def _park_off_stride(self, steps: Steps, ids: range) -> None:
        """Park those of some new ids that the stride skips. Their sums are not yet updated."""
        if not self.needs or self.needs.stride == 1:
            return
        for first in range(ids.start, ids.stop, _BLOCK_GROUPS * FANOUT):
            block = range(first, min(first + _BLOCK_GROUPS * FANOUT, ids.stop))
            groups = np.arange(block.start // FANOUT, (block.stop - 1) // FANOUT + 1)
            skipped = np.zeros(len(groups) * FANOUT, bool)
            skipped[block.start % FANOUT :][: len(block)] = steps.links(block)["position"] % self.needs.stride
            self._parked[groups % len(self._parked)] |= np.packbits(skipped, bitorder="little").view(np.uint16)

    def _unpark(self, steps: Steps) -> Array:
        """Release the parked ids at which the view now fits, and return them. Their sums are not yet updated."""
        is_live = self._waiting[0] >= steps.start
        ids, self._waiting = self._follow_waiting(steps, self._waiting[:, is_live])
        slots = ids // FANOUT % len(self._parked)
        np.bitwise_and.at(self._parked, slots, ~(1 << ids % FANOUT).astype(np.uint16))
        return ids

    def _follow_waiting(self, steps: Steps, waiting: Array) -> tuple[Array, Array]:
        """Follow the streams of some parked ids, given in the form of `_waiting`, as far as they have grown.

        Returns the ids at which the view now fits, and the updated columns of those at which it may still come to.
        """
        assert self.needs is not None
        across_episodes = self.needs.across_episodes
        # Many parked ids wait on the same stream, which is followed only once.
        old_lasts, stream_of_id = np.unique(waiting[1], return_inverse=True)
        new_steps, lasts = reach(steps, old_lasts, self.needs.length - 1, across_episodes)
        lacking = waiting[2] - new_steps[stream_of_id]
        may_grow = (across_episodes | (steps.next_ids(lasts) < 0))[stream_of_id]
        updated = np.stack([waiting[0], lasts[stream_of_id], lacking])
        return waiting[0, lacking <= 0], updated[:, (lacking > 0) & may_grow]


class Forest:
    """The trees of one store, with at most one for each `TreeKey`.

    A tree is kept while it is among the last few that were used at all, or among the last few that were used by a
    selector that still exists. So selectors that are made for a single call share a tree, and trees do not pile up when
    selectors are dropped.
    """

    def __init__(self) -> None:
        self._trees: weakref.WeakValueDictionary[TreeKey, Tree] = weakref.WeakValueDictionary()
        # Only these lists keep trees from being freed. In each, the tree that was used last is at the end.
        self._recent_by_selector: weakref.WeakKeyDictionary[object, list[Tree]] = weakref.WeakKeyDictionary()
        self._recent: list[Tree] = []
        self._last_key: TreeKey | None = None
        self._last_selector: Callable[[], object] = lambda: None

    def tree(self, selector: object, key: TreeKey) -> Tree:
        """Find or make the tree for `key`, and record that `selector` has used it. It may not be up to date."""
        if key == self._last_key and selector is self._last_selector():
            return self._recent[-1]
        self._last_key = None  # so that the shortcut above is not taken if the rest of this call is interrupted
        tree = self._trees.get(key)
        if tree is None:
            tree = self._trees[key] = Tree(*key)
        for recent in (self._recent, self._recent_by_selector.setdefault(selector, [])):
            others = [other for other in recent if other is not tree]
            recent[:] = [*others, tree][-_KEPT_TREES:]
        self._last_selector, self._last_key = weakref.ref(selector), key
        return tree
