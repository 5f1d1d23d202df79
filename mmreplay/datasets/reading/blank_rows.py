"""Guessing a dataset's alignment from its blank rows, in which an action or a reward is all zero or NaN."""

from collections.abc import Sequence

import numpy as np

from ..._util.arrays import Array
from ...errors import DatasetError
from .ends import Ends
from .names import Naming
from .options import Options
from .source import SourceBlock


def guess_alignment(block: SourceBlock, naming: Naming, ends: Ends, options: Options) -> str:
    """One of `options.ALIGNMENTS`.

    Zeros alone may be chance, so they count only beside the arrays that Dreamer or dm_env would write. NaN, which is
    what an empty cell becomes, counts by itself.
    """
    rows, actions, rewards = block.fields, naming.with_role("action"), naming.with_role("reward")
    if not actions:
        return "step"
    first = ends.first_rows(block)
    before_first = np.append(first[1:], False)
    last = before_first & ~first
    is_lone = before_first & first  # an episode of one row fits any alignment
    for name in ends.done:
        last |= rows[name].reshape(-1) != 0
    no_action, no_reward = blank_rows(block, actions), blank_rows(block, rewards)
    if no_action[~first & ~last].all():  # an action that is always blank shows nothing
        return "step"

    ends_empty = last.any() and _is_nan_only_at(last | (is_lone & block.nan_rows(actions)), block, actions)
    starts_blank = (no_action & no_reward)[first].all()
    ends_blank = last.any() and no_action[last].all()
    is_continuous = all(rows[name].dtype.kind == "f" for name in actions)
    has_discount = bool(naming.with_role("discount"))
    is_like_dreamer = bool(ends.starts and (ends.done or has_discount))
    if first.any() and starts_blank and not ends_blank:
        if is_like_dreamer or _is_nan_only_at(first, block, actions) or (has_discount and is_continuous):
            return "action-before"
    elif ends_empty or (is_like_dreamer and ends_blank):
        # The last row has no action. What remains is whether a reward is in the row of its action, or in the next.
        starts_empty = _is_nan_only_at(first, block, actions) or _is_nan_only_at(first, block, rewards)
        rewards_first, rewards_last = not no_reward[first].all(), not no_reward[last].all()
        if starts_empty or (rewards_last and not rewards_first):
            return "reward-before"
        if rewards_first or not rewards:
            return "step" if rewards_last else "final-obs"
        raise DatasetError(
            "the last row of each episode has no action, but the rewards do not show which action they follow: "
            "pass alignment='reward-before' if a reward is in the row after its action, or else 'final-obs'"
        )

    is_suspect = (starts_blank and first.sum() > 1) or (ends_blank and last.sum() > 1)
    if is_suspect and (is_continuous or has_discount):
        which, others = ("first", "'action-before'") if starts_blank else ("last", "'final-obs' or 'reward-before'")
        options.warn_once(
            f"the {which} row of each episode has an action of zeros, but is read as a step. Pass alignment='step' if "
            f"it is one, and otherwise {others}"
        )
    return "step"


def blank_rows(block: SourceBlock, names: Sequence[str]) -> Array:
    """A mask of the rows in which all numbers of these fields are zero or NaN."""
    blank = np.ones(len(block.last), bool)
    for values in (block.fields[name] for name in names):
        if values.dtype.kind in "biuf" and values.size:
            blank &= ((values == 0) | np.isnan(values)).reshape(len(blank), -1).all(axis=1)
    return blank


def _is_nan_only_at(where: Array, block: SourceBlock, names: Sequence[str]) -> bool:
    """Whether these fields are NaN in the rows `where`, and in no others. The block's last row may be an unseen end."""
    is_nan = block.nan_rows(names)
    return bool(where.any() and is_nan[where].all() and not (is_nan & ~where)[:-1].any())
