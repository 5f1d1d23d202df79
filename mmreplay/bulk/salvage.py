"""Which episodes of a damaged store are sound."""

from typing import Any

import numpy as np

from ..buffer import ReplayBuffer
from ..errors import DamageError
from ..schema.field import Array, flatten
from ..store.layout import NEXT, PRIORITY

_BLOCK = 1 << 16
_NAMED = 1000


def survey(buf: ReplayBuffer, progress: bool | None) -> tuple[list[range], dict[str, Array], dict[str, Any]]:
    """The runs of sound ids, a table of the episodes that lie whole in them, and an account of the rest.

    Damaged steps cannot say whose they are. So an episode is also left out if no flag ends it, its writer is not seen
    to go on, and there is damage after it.
    """
    ids, named, damage = buf.ids, [], []
    try:
        buf.verify(progress=progress)
    except DamageError as error:
        named = error.damage
        damage = [found for found in named if found.field not in (NEXT, PRIORITY)]  # a copy can make its own
    sound, at = [], ids.start
    for span in [*(found.ids for found in damage), range(ids.stop, ids.stop)]:
        sound += [range(at, min(span.start, ids.stop))] * (min(span.start, ids.stop) > at)
        at = max(at, span.stop)

    parts, gone_on = [np.empty((6, 0), np.int64)], [np.empty(0, np.int64)]
    for block in (run[lo : lo + _BLOCK] for run in sound for lo in range(0, len(run), _BLOCK)):
        links, flags = buf.links(block), flatten(buf.get(block, fields=buf.ends or ())).values()
        ended = np.logical_or.reduce([np.zeros(len(block), bool), *(rows.reshape(-1) != 0 for rows in flags)])
        begins = (links["position"] == 0) | (links["prev"] < ids.start)
        rows = [links["episode"], np.array(block), ended, links["position"], np.where(begins, links["position"], -1)]
        parts.append(_merged(np.stack([*rows, np.ones(len(block), np.int64)])))
        gone_on.append(links["prev"][links["position"] == 0])
    first, last, ended, position, begun_at, count = _merged(np.concatenate(parts, axis=1))
    unharmed = last >= max((found.ids.stop for found in damage), default=0)
    whole = (
        (begun_at >= 0)
        & (count == position - begun_at + 1)
        & ((ended > 0) | unharmed | np.isin(last, np.concatenate(gone_on)))
    )
    account = {
        "damage": [str(found) for found in named[:_NAMED]],
        "episodes_left_out": first[~whole][:_NAMED].tolist(),
        "steps_left_out": len(ids) - int(count[whole].sum()),
    }
    return sound, {"first_id": first[whole], "last_id": last[whole], "length": count[whole]}, account


def _merged(columns: Array) -> Array:
    """A column for each episode, the first row: the greatest of each other row, but the sum of the last."""
    columns = columns[:, np.argsort(columns[0], kind="stable")]
    starts = np.flatnonzero(np.diff(columns[0], prepend=-1))
    return np.vstack([np.maximum.reduceat(columns[:-1], starts, axis=1), np.add.reduceat(columns[-1], starts)])
