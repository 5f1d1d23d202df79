"""Which live steps may be drawn: those of the episodes that a subset has chosen, and that are not hidden.

The answer for a step follows from its episode. Since that costs a read, the answers are kept as a bit for each step
once they are needed often. If few steps are members, their ids are kept too.
"""

import collections
import functools
import weakref
from collections.abc import Callable, Iterator

import numpy as np

from .._util.arrays import NO_IDS, Array, distinct
from ..schema.labels import HIDDEN
from ..schema.values import as_ids
from ..store.log.parts import BLOCK_STEPS
from ..store.reader import Reader
from .choices import Choices, Rule
from .judge import Judge
from .labels import Labels
from .steps import GROUP, Steps
from .walks import stretches

_SPARSE = 1 / 8  # below this share of the live steps, the members are listed
_MOST_UNJUDGED = 4096  # so many new steps may wait for their bits until one of them is drawn
_KEPT_CHANGES = 64
_BITS = (1 << np.arange(8)).astype(np.uint8)
_THREE, _SEVEN = np.array(3), np.array(7)  # numpy would convert an int anew on each call


class MemberSteps(Steps):
    """The live steps in a call that may draw only members. It has its own cache, and so its own priority trees."""

    def __init__(self, reader: Reader, members: "Members") -> None:
        super().__init__(reader)
        self._members: Members = weakref.proxy(members)  # with no cycle, its memory is freed as soon as it is dropped

    def follow(self, ids: Array, length: int, *, across_episodes: bool = False, backward: bool = False) -> Array:
        chains = super().follow(ids, length, across_episodes=across_episodes, backward=backward)
        if across_episodes:  # a stream breaks off before an episode that is no member
            is_outside = chains >= 0
            is_outside[is_outside] = ~self._members.mask(chains[is_outside])
            is_outside[:, 0] = False
            chains[np.logical_or.accumulate(is_outside, axis=1)] = -1
        return chains


def members_of(steps: Steps) -> "Members | None":
    """The members in the call that was given these steps, or None if it may draw any."""
    return steps._members if type(steps) is MemberSteps else None


def _is_visible(labels: Labels, episodes: Array) -> Array:
    return ~labels.get(HIDDEN, episodes)


class Members:
    """Call `catch_up` first in every read. Drop the object when it no longer `is_current`.

    Attributes
    ----------
    steps : MemberSteps
        What to give to selectors and views.
    all_steps : Steps
        The same steps, with no regard to members.
    what, others : str
        What the members are, and what the other steps are, for messages.
    """

    def __init__(self, reader: Reader, all_steps: Steps, choices: Choices) -> None:
        self._reader, self.all_steps = reader, all_steps
        self.steps = MemberSteps(reader, self)
        self.is_subset = bool(choices.parts)
        self.what = "in the subset" if self.is_subset else "not hidden"
        self.others = "outside the subset" if self.is_subset else "hidden"
        self._labels = Labels(reader, [HIDDEN])
        if self.is_subset and HIDDEN in self._labels.types:
            self.what, self.others = "in the subset and not hidden", "outside the subset or hidden"
        self._judges = [Judge(reader, all_steps, part) for part in choices.parts if isinstance(part, Rule)]
        self._tests: list[Callable[[Array], Array]] = [part.has for part in choices.parts if not isinstance(part, Rule)]
        self._tests += [judge.has for judge in self._judges]
        if HIDDEN in self._labels.types:
            self._tests.append(functools.partial(_is_visible, self._labels))
        self._first_stop, self._label_cursor = reader.stop, -1
        self._reads = 0  # of links, for want of the bits
        self._bits: Array = np.empty(0, np.uint8)
        self._base = self._judged_until = -1  # the bits are those of the ids between these two
        self._oldest_episodes: dict[int, int] = {}  # of each block of ids
        self._share, self._until_recount = 1.0, 0
        self._listed: Array | None = None  # sorted ids, among which are all members. Those after `_count` are spare
        self._count = self._listed_until = 0
        self._changes: collections.deque[Array] = collections.deque(maxlen=_KEPT_CHANGES)
        self._version = 0
        self._unfinished = 0  # how many changes of this object are under way, or were ended by an exception

    def is_current(self) -> bool:
        """It also starts again after a lap of the ring, so that nothing here ever has to be pruned."""
        reader = self._reader
        is_rewritten = reader.label_cursor != self._label_cursor and self._labels.is_outdated()
        return not (self._unfinished or is_rewritten or reader.start > self._first_stop)

    def catch_up(self, *, thorough: bool) -> None:
        """See `Judge.catch_up`."""
        self._unfinished += 1
        changed = [found for judge in self._judges if len(found := judge.catch_up(thorough))]
        if self._reader.label_cursor != self._label_cursor:
            changed.append(self._labels.catch_up())
            self._label_cursor = self._reader.label_cursor
        if changed and self._base >= 0:
            self._judge_again(distinct(np.concatenate(changed)))
        self._unfinished -= 1

    def has(self, episodes: Array) -> Array:
        """A mask of the episodes that are members, given their first ids."""
        found = np.ones(len(episodes), bool)
        for test in self._tests:
            found &= test(episodes)
        return found

    @property
    def has_rule(self) -> bool:
        return bool(self._judges)

    def may_join(self, ids: Array) -> Array:
        """Given steps that are no members: a mask of those that a rule may still take, later labels aside."""
        if not (self._judges and len(ids)):
            return np.zeros(len(ids), bool)
        episodes = self.all_steps.links(ids)["episode"]
        return functools.reduce(np.logical_or, (judge.may_change(episodes) for judge in self._judges))

    def mask(self, ids: Array | range) -> Array:
        """A mask of the members among live ids, which have one axis."""
        if isinstance(ids, range):
            if ids.stop > self._judged_until:
                return self._from_links(ids)[1]
            first = ids.start - self._base
            bits = np.unpackbits(self._bits[first >> 3 : (ids.stop - self._base + 7) >> 3], bitorder="little")
            return bits[first & 7 :][: len(ids)].view(bool)
        if not len(ids):
            return np.empty(0, bool)
        if self._base < 0 and self._reads < len(self.all_steps) // 64:  # by then, the bits would have been as cheap
            self._reads += len(ids)
            return self.has(self.all_steps.links(ids)["episode"])
        if self._judged_until < self._reader.stop and ids.item(ids.argmax()) >= self._judged_until:
            self._judge_new_steps()
        places = ids - self._base
        found: Array = self._bits.take(places >> _THREE) & _BITS.take(places & _SEVEN)
        return found.astype(bool)

    def count(self) -> int:
        self._judge_new_steps()
        first = self._reader.start - self._base
        expired_bits = int(self._bits[first >> 3]) & ((1 << (first & 7)) - 1)
        words = self._bits[first >> 3 :]
        return int(np.bitwise_count(words).sum(dtype=np.int64)) - expired_bits.bit_count()

    def pool(self, ids: range) -> tuple[Array | range, float]:
        """Sorted ids that include all the members among `ids`, and about what share of them those are."""
        stop = self._reader.stop
        if self._base < 0 and not self.is_subset:
            return ids, 1.0
        if stop - self._judged_until > _MOST_UNJUDGED or self._base < 0:
            self._judge_new_steps()
        if self._listed is None:
            return ids, self._share
        if stop > self._listed_until:
            self._put_in_list(self._count, np.arange(self._listed_until, stop), stop)
        listed = self._listed[: self._count]
        return listed[listed.searchsorted(ids.start) : None if ids.stop == stop else listed.searchsorted(ids.stop)], 1.0

    def among(self, ids: Array | range) -> Array:
        """All the members among sorted live ids."""
        self._judge_new_steps()
        if isinstance(ids, range):
            blocks = (ids[first : first + BLOCK_STEPS] for first in range(0, len(ids), BLOCK_STEPS))
            return np.concatenate([NO_IDS, *(np.flatnonzero(self.mask(block)) + block.start for block in blocks)])
        found: Array = ids[self.mask(ids)]
        return found

    # For priority trees

    def group_bits(self, groups: Array) -> Array:
        """For each group of `Steps.priority_groups`, a uint16 with a bit for each member."""
        self._judge_new_steps()
        return self._bits.view(np.uint16).take(groups - self._base // GROUP, mode="clip")

    def changed_groups(self, since: int) -> tuple[int, Array | None]:
        """As `Steps.changed_priorities`, for the groups in which steps have joined or left. New steps are left out."""
        missed = self._version - since
        if missed > len(self._changes):
            return self._version, None
        return self._version, np.concatenate([self._changes[-at] for at in range(1, missed + 1)]) if missed else NO_IDS

    # The bits and the list

    def _from_links(self, ids: range) -> tuple[Array, Array]:
        """The episode of each id, and a mask of the members."""
        episodes = self.all_steps.links(ids)["episode"]
        run_starts = np.flatnonzero(np.diff(episodes, prepend=-1))
        return episodes, self.has(episodes[run_starts]).repeat(np.diff(run_starts, append=len(ids)))

    def _judge_new_steps(self) -> None:
        start, stop = self._reader.start, self._reader.stop
        if self._judged_until == stop:
            return
        self._unfinished += 1
        if self._base < 0:
            self._base = self._judged_until = start // GROUP * GROUP
        if (size := ((stop - self._base) // GROUP + 1) * 2) > len(self._bits):
            self._bits = np.concatenate([self._bits, np.zeros(size - len(self._bits) + size // 8 * 2, np.uint8)])
        new = range(max(start, self._judged_until), stop)
        for block in range(new.start // BLOCK_STEPS, -(-stop // BLOCK_STEPS)):
            ids = range(max(new.start, block * BLOCK_STEPS), min(stop, (block + 1) * BLOCK_STEPS))
            if ids:
                episodes, mask = self._from_links(ids)
                self._oldest_episodes[block] = min(int(episodes.min()), self._oldest_episodes.get(block, stop))
                first = ids.start - self._base
                packed = np.packbits(np.concatenate([np.zeros(first & 7, bool), mask]), bitorder="little")
                self._bits[first >> 3 :][: len(packed)] |= packed
        self._judged_until = stop
        if self._listed is not None:
            self._put_in_list(int(self._listed[: self._count].searchsorted(new.start)), self.among(new), stop)
        self._note_work(len(new))
        self._unfinished -= 1

    def _judge_again(self, episodes: Array) -> None:
        """Set the bits of the steps of episodes whose answers may have changed."""
        if not len(episodes):
            return
        self._judge_new_steps()
        for ids in self._steps_of(episodes):
            are_members, places = self.has(self.all_steps.links(ids)["episode"]), ids - self._base
            np.bitwise_and.at(self._bits, places >> 3, ~_BITS[places & 7])
            np.bitwise_or.at(self._bits, places >> 3, _BITS[places & 7] * are_members)
            self._changes.append(distinct(ids // GROUP))
            self._version += 1
            if self._listed is not None and len(joined := ids[are_members]):
                kept = int(self._listed[: self._count].searchsorted(joined.min()))
                rest = distinct(np.concatenate([self._listed[kept : self._count], joined]))
                self._put_in_list(kept, rest, self._listed_until)
            self._note_work(len(ids))

    def _steps_of(self, episodes: Array) -> Iterator[Array]:
        """Yield the live ids of some sorted episodes, in any order, a bounded number at a time."""
        steps = self.all_steps
        expired, whole = np.split(episodes, [episodes.searchsorted(steps.start)])
        found = [whole]
        for _, _, chains in stretches(steps, whole, np.full(len(whole), len(steps))):
            found.append(chains[chains >= 0])
            if sum(map(len, found)) > BLOCK_STEPS:
                yield np.concatenate(found)
                found = [NO_IDS]
        for block, oldest in self._oldest_episodes.items() if len(expired) else ():
            ids = range(max(steps.start, block * BLOCK_STEPS), min(steps.stop, (block + 1) * BLOCK_STEPS))
            if ids and oldest <= expired[-1]:
                found.append(as_ids(ids)[np.isin(steps.links(ids)["episode"], expired)])
        if sum(map(len, found)):
            yield np.concatenate(found)

    def _put_in_list(self, kept: int, ids: Array, until: int) -> None:
        assert self._listed is not None
        self._count, self._listed_until = kept + len(ids), until
        if self._count > len(self._listed):
            self._listed = np.concatenate([self._listed[:kept], np.empty(len(ids) + self._count // 2, np.int64)])
        self._listed[kept : self._count] = ids

    def _note_work(self, steps: int) -> None:
        """Count the members again, and list them or not, whenever enough bits have been set to change their share."""
        self._until_recount -= steps
        if self._until_recount > 0:
            return
        reader, count = self._reader, self.count()
        live = reader.stop - reader.start
        self._share, self._until_recount = count / max(1, live), live // 16
        self._listed = self.among(range(reader.start, reader.stop)) if self._share < _SPARSE else None
        self._count, self._listed_until = count, reader.stop
