"""The promises of a rate limit and of a queue, held against the ledger."""

import warnings

import numpy as np

from mmreplay import Queue, RateLimit, ReplayBuffer
from mmreplay.store.lead import describe_limit
from mmreplay.store.queues import places
from mmreplay.store.system.folder import Folder

from .ledger import Ledger
from .roles import ADDERS, CAPACITIES, CONSUMERS, MOST_IDS, MOST_STEPS, QUEUE, Plan


def drain(buf: ReplayBuffer) -> np.ndarray:
    """All the ids that the queue has left, which must be live, and in order. This does not count towards a limit."""
    with ReplayBuffer(buf.path, mode="r") as plain, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the file of the queue .* is garbled")
        queue = Queue(plain, QUEUE)
        ready = plain.wait(0, selector=queue)
        ids = plain.sample(ready, selector=queue, fields=()).ids if ready else np.arange(0)
    assert (np.diff(ids) > 0).all() and np.isin(ids, buf.ids).all(), "the queue gives an id twice, or one not live"
    return ids


def require_reset(buf: ReplayBuffer, after: str) -> None:
    assert not buf.lead, f"after {after}, the lead is {buf.lead}"
    assert drain(buf).tolist() == list(buf.ids), f"after {after}, the queue does not start at the oldest live step"


class Books:
    """Follows the lead and the queue from one check to the next.

    It reads their files and takes no lock, since a frozen process may hold any.
    """

    def __init__(self, plan: Plan, ledger: Ledger, roles: tuple[str, ...]) -> None:
        self._plan, self._ledger, self._roles = plan, ledger, roles
        self._adders, self._consumers = np.isin(roles, ADDERS), np.isin(roles, CONSUMERS)
        rate, min_steps = (plan.limit.samples_per_step, plan.limit.min_steps) if plan.limit else (0, 0)
        self._weights = np.where(self._adders, rate, -1) * np.isin(roles, plan.limited)
        self._cut_short = np.zeros(len(roles), np.int64)  # of the calls of the dead, as of the last check
        self._last = -rate * min_steps, ledger.begun.copy(), ledger.done.copy()
        self._origin: int | None = None  # the id at which the queue began

    def check_kill(self, buf: ReplayBuffer, dead: list[str]) -> None:
        """Call this after each kill, while the crew is frozen."""
        root, ledger = Folder(str(buf.path)), self._ledger
        self._check_queue(buf, root)
        if not self._plan.limit:
            return
        lead, (last_lead, last_begun, last_done) = describe_limit(root)["lead"], self._last
        self._require_in_bounds(lead, self._plan.limit)
        # A call that was under way at either check, or was killed between them, may or may not have been counted.
        changes = self._weights * [ledger.done - last_begun, ledger.begun - self._cut_short - last_done]
        least, most = last_lead + changes.min(axis=0).sum(), last_lead + changes.max(axis=0).sum()
        assert least <= lead <= most, f"the lead is {lead}, but the calls that were made give {least} to {most}"
        self._cut_short = np.where(np.isin(self._roles, dead), ledger.begun - ledger.done, self._cut_short)
        self._last = lead, ledger.begun - self._cut_short, ledger.done.copy()

    def _require_in_bounds(self, lead: float, limit: RateLimit) -> None:
        batches = [MOST_IDS[role] for role in self._roles if role in self._plan.limited and role in MOST_IDS]
        assert lead >= -limit.slack - max(batches), f"the samples are {-lead} ahead under {limit}"
        # A queue widens the slack by its batch. A read that fails has lowered the lead for a while, and let a write in.
        most = limit.slack + limit.samples_per_step * MOST_STEPS + MOST_IDS["consume"] + sum(batches)
        if "read" not in self._plan.limited:  # a queue that samples alone widens the slack for as long as it needs to
            most = limit.samples_per_step * self._ledger.begun[self._adders].sum()
        assert lead <= most, f"the writers are {lead} ahead under {limit}"

    def _check_queue(self, buf: ReplayBuffer, root: Folder) -> None:
        ledger, view, stop = self._ledger, self._plan.queue_view, buf.stop
        place = places(root).get(QUEUE)
        assert place, "a kill has garbled the queue's file"
        given = ledger.given[:, :stop].sum(axis=0)
        assert not (given[place.cursor :].any() or given[place.held_back].any()), "the queue will give an id again"
        done, begun = (counts[self._consumers].sum() for counts in (ledger.done, ledger.begun))
        assert np.count_nonzero(given) >= done, "the queue has given an id twice"
        assert done <= place.given <= begun, f"the queue has given {place.given} ids, expected {done} to {begun}"
        origin = place.cursor - len(place.held_back) - place.given - place.missed
        assert self._origin in (None, origin), "the queue has passed over ids, and not counted them as missed"
        self._origin = origin
        if view and len(ids := buf.start + np.flatnonzero(given[buf.start :])):
            lengths = buf.get(ids, fields="n", view=view).valid.sum(axis=1)
            assert (lengths == given[ids]).all(), "the queue gave an id whose view was not complete"

    def check_cut(self, buf: ReplayBuffer, *, shows_loss: bool) -> None:
        """`buf` has recovered the store, and has the limit. `shows_loss` says that its cursor was past its steps."""
        if shows_loss:
            require_reset(buf, "the loss of a tail")
            return
        if buf.limit:
            self._require_in_bounds(buf.lead, buf.limit)
        ledger = self._ledger
        never_expired = np.arange(max(buf.start, ledger.begun[self._adders].sum() - min(CAPACITIES)), buf.stop)
        skipped = np.setdiff1d(never_expired[~ledger.given[:, never_expired].any(axis=0)], drain(buf))
        in_flight = (ledger.begun - ledger.done)[self._consumers].sum()
        assert len(skipped) <= in_flight, f"a power cut has made the queue skip {len(skipped)} ids"
