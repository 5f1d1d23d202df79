"""The reads that wait for other processes: for enough steps, for a queue, or for a rate limit."""

import functools
import itertools
import math
import time
from collections.abc import Callable

import numpy as np

from .._util.arguments import whole_number
from .._util.waiting import attempts
from .._util.warn import warn
from ..batch import Batch
from ..errors import NotEnoughStepsError
from ..rate_limit import require_room
from ..store.lead import ANY_SAMPLER, Lead
from .choices import Choices
from .draw import Draw, Selector, View
from .members import members_of
from .queue import Backlog, Queue, key_of
from .sampler import Fields, Sampler, require_protocols
from .steps import Steps, reader_of

_STALLED_SECONDS = 10
_FIRST_BLOCK = 1024
_MOST_DOUBLINGS = 10


Request = tuple[int, bool, Fields, Selector | None, View | None, Batch | None]
"""The arguments of `Sampler.sample` that follow the steps."""


def sample_within_limit(
    sampler: Sampler, choices: Choices, sample: Callable[..., Batch], request: Request, rng: np.random.Generator | None
) -> Batch:
    """Call `sample(steps, *request)` in a read, once the rate limit allows it, and count its ids."""
    attempt = functools.partial(_sample_if_free, sampler, sample, request)
    if (batch := sampler.read(attempt, rng, choices)) is not None:
        return batch
    return _wait_to_sample(sampler, functools.partial(sampler.read, attempt, rng, choices))


def _sample_if_free(sampler: Sampler, sample: Callable[..., Batch], request: Request, steps: Steps) -> Batch | None:
    size, selector, reader, lead = request[0], request[3], reader_of(steps), sampler.lead()
    if reader.stop - reader.start < (lead.limit.min_steps or 1):
        require_room(lead.limit, steps.capacity)
        return None
    key = key_of(selector) if isinstance(selector, Queue) and not selector.fallback else ANY_SAMPLER
    if not lead.take(size, key):
        return None
    try:
        batch = sample(steps, *request)
    except BaseException as error:
        lead.give_back(size)
        if isinstance(error, NotEnoughStepsError) and key != ANY_SAMPLER and _is_stuck(lead, steps):
            lead.ask_for(size, size, key)  # the caller may try again without a `wait`
        raise
    if (count := len(batch.ids)) != size:  # as at the end of an epoch
        lead.give_back(size - count)
    reader.undo.append(functools.partial(lead.give_back, count))
    return batch


def _wait_to_sample(sampler: Sampler, attempt: Callable[[], Batch | None]) -> Batch:
    growth, lead, live = _Growth(), sampler.lead(), 0

    def count(steps: Steps) -> int:
        growth.await_steps(steps, lead.limit.min_steps - len(steps))
        return len(steps)

    def may_succeed() -> bool:
        return growth.may_have_come() if live < (lead.limit.min_steps or 1) else not lead.holds_readers()

    for _ in attempts(lead.limit.timeout, may_succeed):
        live, lead = sampler.read(count), sampler.lead()
        if (batch := attempt()) is not None:
            return batch
        lead.note_waiting(to_write=False)
    raise lead.timeout_error("sample", f"It has {live} steps; see whether an actor is running")


def _is_stuck(lead: Lead, steps: Steps) -> bool:
    """Whether the writers are held, and this read has seen all that they have added."""
    return lead.holds_writers() and reader_of(steps).frontier(has_writers=False) == steps.stop


class _Growth:
    """Tells from the shared page alone, and so quickly, whether a store may have changed enough for another look."""

    def await_steps(self, steps: Steps, count: int) -> None:
        """From now on, look for `count` more steps, or at least one, or for an episode that ends without a flag."""
        page = reader_of(steps).page
        self._cursor, self._cuts, self._epoch = page.cursor_cell, page.cuts_cell, page.reader_epoch_cell
        self._stop, self._seen = steps.stop + max(1, count), (self._cuts[0], self._epoch[0])

    def may_have_come(self) -> bool:
        return self._cursor[0] >= self._stop or (self._cuts[0], self._epoch[0]) != self._seen


def require_capacity(min_steps: int, capacity: int | None) -> None:
    if whole_number(min_steps, "min_steps", 0) > (capacity or min_steps):
        raise ValueError(f"got min_steps={min_steps}, which a capacity of {capacity} can never hold")


def wait_for_ids(
    sampler: Sampler, choices: Choices, wanted: int, timeout: float | None, view: View | None, queue: Queue | None
) -> int:
    """`StepSource.wait`."""
    if queue is not None and not isinstance(queue, Queue):
        raise TypeError(f"got selector={queue!r}, expected a Queue: `wait` takes no other selector, so omit it")
    require_protocols(None, view)
    count: Callable[[Steps], int]
    if queue is not None:
        count, what = Backlog(queue, view, wanted).count, f"ids of {queue}"
    elif view is not None or choices.parts:
        count, what = functools.partial(_count_fitting, view, wanted), "steps"
    else:
        count, what = len, "steps"
    growth, stall, found = _Growth(), _Stall(), 0
    requests = itertools.count()

    def look(steps: Steps) -> int:
        require_capacity(wanted, steps.capacity)
        growth.await_steps(steps, 1)
        try:
            found = count(steps)
        except BlockingIOError:  # the queue's file is being mended or replaced just now
            return 0
        if queue is not None and found < wanted and sampler.is_limited and _is_stuck(sampler.lead(), steps):
            # A step may yield far less than one id, so the request doubles for as long as the wait goes on.
            sampler.lead().ask_for(wanted, (wanted - found) << min(next(requests), _MOST_DOUBLINGS), key_of(queue))
        if view is None and not (choices.parts or sampler.is_limited):  # then only enough new steps are worth a look
            growth.await_steps(steps, wanted - found)
        return found

    for _ in attempts(timeout, growth.may_have_come):
        if (found := sampler.read(look, None, None if count is len else choices)) >= wanted:
            return found
        if sampler.is_limited:
            lead = sampler.lead()
            lead.note_waiting(to_write=False)
            stall.look(lead)
    with_view = "" if view is None else f" with {view}"
    raise TimeoutError(
        f"after {timeout} s, {sampler.path} has {found} of the {wanted} {what} waited for{with_view}{stall.cause}"
    )


def _count_fitting(view: View | None, wanted: int, steps: Steps) -> int:
    """How many steps can be drawn with the view. If there are enough, it may stop counting."""
    if not hasattr(view, "fits"):
        members = members_of(steps)
        return members.count() if members else len(steps)
    draw, ids = Draw(steps, 1, True, view), range(steps.start, steps.stop)
    oldest = np.arange(ids.start, min(ids.stop, ids.start + max(_FIRST_BLOCK, 2 * wanted)))
    if len(oldest) and (found := int(np.count_nonzero(draw.fits(oldest)))) >= wanted:
        return found
    try:
        return len(draw.fitting(ids)) if ids else 0
    except NotEnoughStepsError:
        return 0


class _Stall:
    """Notices that a learner waits for steps which the rate limit keeps the actors from adding."""

    def __init__(self) -> None:
        self.cause = ""
        self._lead, self._warn_at = math.nan, math.inf

    def look(self, lead: Lead) -> None:
        self.cause = ""
        if not lead.holds_writers():
            self._lead = math.nan
            return
        self.cause = (
            f". Its writers are held by {lead.limit}, with a lead of {lead.value:g}, until some process samples. If "
            "none will, raise the limit's min_steps or slack, or lower its samples_per_step"
        )
        if lead.value != self._lead:
            self._lead, self._warn_at = lead.value, time.monotonic() + _STALLED_SECONDS
        elif time.monotonic() > self._warn_at:
            self._warn_at = math.inf
            warn(f"`wait` has seen no new step in {lead.root.path} for {_STALLED_SECONDS} s{self.cause}")
