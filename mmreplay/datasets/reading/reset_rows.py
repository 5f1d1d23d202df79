"""Rows that only stand for a reset. Gymnasium's vector environments return one after each episode, by default."""

from collections.abc import Iterator

import numpy as np

from ...errors import DatasetError
from ..marker import FLAGS
from .blocks import next_within_run, with_next_row
from .flags import EndFlags, named_flags, usual_flags
from .flat_names import in_group
from .names import Naming
from .options import Options
from .source import SourceBlock


def has_reset_rows(first: SourceBlock, options: Options) -> bool:
    """Whether the option or empty cells say so. A reward of 0 after each end could be chance, and gives a warning."""
    if options.alignment:
        return options.alignment == "reset-row"
    rows = first.fields
    flagged = np.any([rows[name] for name in FLAGS if name in rows], axis=0) & ~first.last
    ends = np.flatnonzero(flagged[:-1])
    if not len(ends) or flagged[ends + 1].any():
        return False
    action, reward = rows.get("action"), rows.get("reward")
    if action is not None and action.dtype.kind == "f" and np.isnan(action[ends + 1]).all():
        # If the very first row is empty too, such rows start episodes. If the flagged ones are, they end episodes.
        return not np.isnan(action[0]).all() and not np.isnan(action[ends]).all()
    if reward is None or reward.dtype.kind not in "iuf" or reward[ends + 1].any():
        return False
    names = [name for name in in_group(rows, "obs") if f"next_{name}" in rows]
    if names:
        is_suspect = all(np.array_equal(rows[f"next_{name}"][ends], rows[name][ends + 1]) for name in names)
    else:
        is_suspect = bool(np.delete(reward, ends + 1, axis=0).all())
    if is_suspect:
        options.warn_once(
            "the row after each end looks like the reset of a Gymnasium vector environment, but is read as a step. "
            "Pass alignment='reset-row' to drop those rows, or alignment='step' to keep them"
        )
    return False


class ResetRows:
    """Drops the row after each end flag. Its observation is the final one, so it is kept as `next_obs`."""

    def __init__(self, first: SourceBlock, naming: Naming, options: Options) -> None:
        rows = first.fields
        self._flags: EndFlags = usual_flags(rows, naming) if options.ends is None else named_flags(options.ends, naming)
        if not self._flags.set_at_ends and not self._flags.not_done:
            raise DatasetError("got alignment='reset-row', but it has no end flags; name them with ends=")
        makes_next = not in_group(rows, "next_obs") and options.last_step != "no-next-obs"
        self._with_next = in_group(rows, "obs") if makes_next else []

    def dropped(self, blocks: Iterator[SourceBlock]) -> Iterator[SourceBlock]:
        """Yield the blocks without those rows."""
        follows_flag = False
        for block, next_row in with_next_row(blocks):
            following = {f"next_{name}": next_within_run(name, block, next_row) for name in self._with_next}
            flagged = self._flags.flagged(block) & ~block.last  # after a break, the next row is from another run
            is_reset = np.append(follows_flag, flagged[:-1])
            follows_flag = bool(flagged[-1])
            if not is_reset.all():
                yield block._replace(fields=block.fields | following).cut(~is_reset)
