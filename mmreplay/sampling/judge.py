"""Applying a subset's rule to each episode when it ends, and again when its labels change."""

import math
from time import monotonic

import numpy as np

from .._util.arrays import NO_IDS, Array, distinct
from .._util.warn import warn
from ..schema.flags import Flags
from ..schema.meanings import find_reward
from ..schema.rewards import return_width, rewards_to_sum
from ..store.log.labels import FINISHED_LABEL, Entries
from ..store.log.parts import OPEN, Parts, merged, no_parts
from ..store.reader import Reader
from .choices import Rule
from .episodes import end_codes, sum_episodes
from .labels import ByEpisode, Labels
from .steps import Steps
from .table import Table, as_table, pick_rows

_LOOK_SECONDS = 0.25  # nothing tells of a writer that was killed, so open episodes are looked at this often
_MOST_FLAGS = 1 << 16
_MOST_CHECKED = 1 << 14  # episodes


class Judge:
    """Keeps the episode table of the steps that it has seen, and the rule's verdict on each row.

    It must be dropped if a call raises, and before any step expires that it has not seen.
    """

    def __init__(self, reader: Reader, steps: Steps, rule: Rule) -> None:
        self._reader, self._steps, self._rule = reader, steps, rule
        self.labels, self._verdicts = Labels(reader), ByEpisode("bool")
        is_fixed = reader.meta.fixed
        self._shapes = rewards_to_sum(steps.schema, None) if is_fixed else {}
        self._flags = Flags(steps.schema, steps.ends) if is_fixed else Flags({}, ())
        self._rows, self._count = no_parts(return_width(self._shapes)), 0  # the rows after `_count` are spare
        self._open = NO_IDS
        self._summed_until = self._flags_seen_until = steps.start
        self._cuts, self._look_at = 0, 0.0
        self._check_at: float = 2  # rows

    def has(self, episodes: Array) -> Array:
        return self._verdicts.get(episodes)

    def may_change(self, episodes: Array) -> Array:
        """A mask of the episodes that are yet to be judged, or to get the labels that their writers give at the end."""
        rows = self._rows.pick(slice(self._count))
        if not self._count:
            return np.ones(len(episodes), bool)
        places = rows.first_ids.searchsorted(episodes).clip(max=self._count - 1)
        may_change: Array = (rows.first_ids[places] != episodes) | (rows.end_codes[places] == OPEN)
        if self.labels.types and (unlabelled := ~may_change & ~self.labels.get(FINISHED_LABEL, episodes)).any():
            may_be_labelled = self._steps.is_open(rows.last_ids[places[unlabelled]], across_episodes=True)
            may_change[unlabelled] = may_be_labelled | (not self._reader.has_all_labels())
        return may_change

    def catch_up(self, thorough: bool) -> Array:
        """Returns the episodes whose verdicts have changed. Unless it is `thorough`, it may miss a writer's death."""
        relabelled, steps = self.labels.catch_up(), self._steps
        if not (thorough or len(relabelled) or self._may_have_ended()):
            return NO_IDS
        self._cuts, self._look_at = self._reader.cuts, monotonic() + _LOOK_SECONDS
        grown = self._take(range(self._summed_until, steps.stop))
        self._summed_until = self._flags_seen_until = steps.stop
        first_ids = self._rows.first_ids[: self._count]
        if not len(first_ids):
            return NO_IDS
        touched = np.concatenate([self._open, grown, relabelled])
        places = first_ids.searchsorted(touched).clip(max=self._count - 1)
        places = distinct(places[first_ids[places] == touched])
        places = places[self._rows.last_ids[places] >= steps.start]
        self._look_at_open(places[self._rows.end_codes[places] == OPEN])
        changed = self._judge(self._rows.pick(places))
        if self._count >= self._check_at:
            self._check_rule()
        return changed

    def _may_have_ended(self) -> bool:
        """This runs in every `sample`, so it reads only the flags of the new steps."""
        reader, first = self._reader, self._flags_seen_until
        if reader.cuts != self._cuts or monotonic() > self._look_at or reader.stop - first > _MOST_FLAGS:
            return True
        if reader.stop > first and reader.columns:
            ids = np.arange(first, reader.stop)
            for name in self._flags.end_fields:
                if np.count_nonzero(reader.columns.take_one(name, ids)):
                    return True
            self._flags_seen_until = reader.stop
        return False

    def _take(self, ids: range) -> Array:
        """Add new steps to the rows. Returns their episodes."""
        if not ids:
            return NO_IDS
        new = sum_episodes(self._steps, ids, self._shapes)
        kept = int(self._rows.first_ids[: self._count].searchsorted(new.first_ids[0]))
        rest = merged([self._rows.pick(slice(kept, self._count)), new])
        self._count = kept + len(rest.first_ids)
        if self._count > len(self._rows.first_ids):
            size = self._count + self._count // 2
            self._rows = Parts(*(np.resize(column[:kept], (size, *column.shape[1:])) for column in self._rows))
        for column, values in zip(self._rows, rest, strict=True):
            column[kept : self._count] = values
        return new.first_ids

    def _look_at_open(self, places: Array) -> None:
        if len(places):
            self._rows.end_codes[places] = end_codes(self._steps, self._rows.last_ids[places], self._flags)
        self._open = self._rows.first_ids[places[self._rows.end_codes[places] == OPEN]]

    def _judge(self, parts: Parts) -> Array:
        verdicts = self._rule.judge(self._table_of(parts))
        changed = verdicts != self._verdicts.get(parts.first_ids)
        if changed.any():
            self._verdicts.set(Entries(parts.first_ids, verdicts).pick(changed))
        episodes: Array = parts.first_ids[changed]
        return episodes

    def _table_of(self, parts: Parts) -> Table:
        return as_table(parts, find_reward(self._steps.schema), self._shapes, self.labels)

    def _check_rule(self) -> None:
        """A rule that judges each row alone says the same of all rows, of those that it took, and of the others."""
        parts = self._rows.pick(slice(max(0, self._count - _MOST_CHECKED), self._count))
        parts = parts.pick(parts.last_ids >= self._steps.start)
        table, verdicts = self._table_of(parts), self._verdicts.get(parts.first_ids)
        self._check_at = 2 * self._count
        for rows in (np.ones(len(verdicts), bool), verdicts, ~verdicts):
            if (self._rule.judge(pick_rows(table, rows)) != verdicts[rows]).any():
                self._check_at = math.inf
                warn(
                    "the subset's rule compares episodes with each other, or changes its mind, but each episode is put "
                    "to it without the rest. Work out a threshold first, or pass first ids in place of a rule"
                )
                return
