"""The comparison of a store's steps, links, priorities, labels and history with the ledger."""

from typing import NamedTuple

import numpy as np

from mmreplay import Prioritized, ReplayBuffer, Window

from .fields import assert_whole
from .ledger import STREAM, Ledger
from .roles import CAPACITIES, CAPACITY, Plan, priority_of

ALWAYS = 1 << 62


class Due(NamedTuple):
    """What a store must have."""

    stop: int
    """The least stop."""
    updates_until: int = 0
    """The updates and labels that were acknowledged before this time."""
    mutable_until: int = ALWAYS
    """The values of mutable fields before this id. They have no checksum, so a power cut may spoil later ones."""


def compare(buf: ReplayBuffer, plan: Plan, ledger: Ledger, due: Due) -> None:
    ids = buf.ids
    assert ids.stop >= due.stop, f"{buf.path.name} ends at {ids.stop}, but {due.stop} steps were promised"
    capacities = CAPACITIES if ledger.changes_begun[0] else [CAPACITY]
    assert buf.capacity in capacities and min(ids.stop, *capacities) <= buf.verify() == len(ids) <= buf.capacity
    batch = buf.get(ids)
    numbers, told = batch["n"], ledger.numbers[batch.ids]
    assert ((numbers == told) | (told == 0)).all(), "an id has another step than was acknowledged"
    assert len(set(numbers.tolist())) == len(ids), "a step is there twice"
    when, is_synced = ledger.updated_at[batch.ids], batch.ids < due.mutable_until
    is_updated, is_even = (when > 0) & (when < due.updates_until), numbers % 2 == 0
    priorities = Prioritized(buf).priorities(ids)[is_updated]  # the others may be garbled NaNs, which numpy warns of
    assert (priorities == priority_of(numbers[is_updated])).all(), "a priority is lost"
    assert (batch["value"] == -numbers)[is_updated & is_even].all(), "an update is lost"
    assert (batch["value"] == numbers)[is_synced & ~is_even].all(), "a mutable field has wrong values"
    assert (batch.get("twice", 2 * numbers) == 2 * numbers)[is_synced].all(), "an added field has wrong values"
    assert_whole(batch, plan.encoding)
    pairs = buf.get(ids, fields="n", view=Window(2, pad=True, across_episodes=True))
    followed = np.isin(numbers + 1, numbers)
    assert (pairs["n"][:, 1] == numbers + followed).all(), "a step is not linked to its stream's next"
    if plan.has_log:
        _compare_log(buf, ledger, due.updates_until)


def _compare_log(buf: ReplayBuffer, ledger: Ledger, since: int) -> None:
    table, live = buf.episodes(history=True), buf.episodes()
    assert table["length"].sum() == buf.stop, "the history has lost or gained steps"
    assert not len(table["end"]) or table["whole"].all(), "the history has lost the start of an episode"
    whole = ~live["expired"]
    rows = table["first_id"].searchsorted(live["first_id"][whole])
    for name in ("first_id", "last_id", "length", "return", "end"):
        assert (table[name][rows] == live[name][whole]).all(), f"the history has another {name} than the steps"
    when, lasts = ledger.labelled_at[table["last_id"]], ledger.numbers[table["last_id"]]
    told, unset = lasts > 0, np.full(len(lasts), np.nan)
    streams = set(zip(table["stream"][told].tolist(), (lasts[told] // STREAM).tolist(), strict=True))
    assert len(streams) == len(dict(streams)) == len({real for _, real in streams}), "the history mixes streams"
    for name, expected in (("last", lasts), ("writer", lasts // STREAM)):
        labelled = ~np.isnan(table.get(name, unset))
        assert (table.get(name, unset) == expected)[labelled & told].all(), "a label is on another episode"
    assert not np.isnan(table.get("last", unset)[(when > 0) & (when < since)]).any(), "a label is lost"
    notes = ["" if np.isnan(last) else f"ends with {last:.0f}" for last in table.get("last", ())]
    assert notes == list(table.get("note", ())), "the labels of one call have come apart"
