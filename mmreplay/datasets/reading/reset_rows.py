"""Rows that only stand for a reset. Gymnasium's vector environments return one after each episode, by default."""

from collections.abc import Iterator

import numpy as np

from ...schema.field import Array
from ..marker import FLAGS
from .blocks import next_within_run, with_next_row
from .options import Options
from .paths import top_level
from .source import SourceBlock


def has_reset_rows(sample: SourceBlock, options: Options) -> bool:
    """Whether the option or empty cells say so. A reward of 0 after each end could be chance, and gives a warning."""
    rows, ends = sample.fields, np.flatnonzero(_flagged(sample)[:-1])
    if options.alignment or not len(ends) or _flagged(sample)[ends + 1].any():
        return options.alignment == "reset-row"
    action, reward = rows.get("action"), rows.get("reward")
    if action is not None and action.dtype.kind == "f" and np.isnan(action[ends + 1]).all():
        return not np.isnan(action[0]).all()  # or else each episode starts with a blank row
    if reward is None or reward.dtype.kind not in "iuf" or reward[ends + 1].any():
        return False
    names = [name for name in rows if top_level(name) == "obs" and f"next_{name}" in rows]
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


def without_reset_rows(blocks: Iterator[SourceBlock], *, add_next: bool) -> Iterator[SourceBlock]:
    """Drop the row after each flag. Its observation is the final one, which `add_next` keeps as `next_obs`."""
    follows_flag = False
    for block, next_row in with_next_row(blocks):
        rows, flagged = dict(block.fields), _flagged(block)
        for name in [name for name in rows if add_next and top_level(name) == "obs"]:
            rows[f"next_{name}"] = next_within_run(name, block, next_row)
        is_reset, follows_flag = np.append(follows_flag, flagged[:-1]), bool(flagged[-1])
        if not is_reset.all():
            yield block._replace(fields=rows).cut(~is_reset)


def _flagged(block: SourceBlock) -> Array:
    """The rows that have an end flag, and a next row from the same stream."""
    flags = [block.fields[name] for name in FLAGS if name in block.fields]
    return np.asarray(np.any(flags, axis=0) & ~block.last)
