"""Summing the steps of a block by episode. The episode table and the history are both made of such parts."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..._util.arrays import Array, ends_of_runs, starts_of_runs
from ...schema.flags import Flags

ENDS = np.array(["cut short", "open", "truncated", "terminated", "finished"])
"""The values of the episode table's column "end". The history's file has their indices, so the order must stay."""
CUT_SHORT, OPEN, TRUNCATED, TERMINATED, FINISHED = range(len(ENDS))

BLOCK_STEPS = 1 << 16
"""Links are read this many at a time."""
_LONG_RUN = 8  # if runs of one episode's steps are longer than this on average, they are summed run by run


class Parts(NamedTuple):
    """Episodes, or parts of episodes. Each array has an entry for each part."""

    first_ids: Array
    """The id of the first step of the part's episode, which need not be in the part or be live."""
    lengths: Array
    returns: Array
    """It has a second axis if a step has several rewards."""
    last_ids: Array
    """The id of the part's last step."""
    end_codes: Array
    """An index into `ENDS`, which is right if the part is the last of its episode."""
    expired: Array
    """Whether the episode's first step is missing from the block of steps in which the part was found."""

    def pick(self, index: Array | slice) -> "Parts":
        """The parts that a mask or an array of indices picks."""
        return Parts(*(column[index] for column in self))


def no_parts(return_width: int) -> Parts:
    parts = Parts(*(np.empty(0, dtype) for dtype in (np.int64, np.int64, float, np.int64, np.int8, bool)))
    return parts._replace(returns=np.empty((0, return_width))) if return_width > 1 else parts


def merged(several: list[Parts]) -> Parts:
    """Join the parts of each episode, which must be given oldest first. The result is sorted by first id."""
    parts = Parts(*map(np.concatenate, zip(*several, strict=True)))
    if (parts.first_ids[1:] > parts.first_ids[:-1]).all():
        return parts
    parts = parts.pick(np.argsort(parts.first_ids, kind="stable"))
    last_parts = ends_of_runs(parts.first_ids)
    first_parts = starts_of_runs(last_parts)
    lengths = np.add.reduceat(parts.lengths, first_parts)
    with np.errstate(invalid="ignore"):  # infinite rewards of both signs add up to NaN
        returns = np.add.reduceat(parts.returns, first_parts)
    return parts.pick(last_parts)._replace(lengths=lengths, returns=returns, expired=parts.expired[first_parts])


def flag_codes(flags: Flags, rows: Mapping[str, Array], count: int) -> Array:
    """The end codes that the flags of some last steps give. Where none is set, it is `CUT_SHORT`."""
    codes = np.where(flags.ended(rows, count), TRUNCATED + flags.terminated(rows, count), CUT_SHORT)
    return codes.astype(np.int8)


def parts_in_block(ids: range, episode_of_step: Array, positions: Array, rewards: Array | None) -> Parts:
    """The part of each episode that lies in `ids`, sorted by first id. Without rewards, the returns are NaN.

    The end codes are left to the caller.
    """
    returns = None
    # A *run* is a series of consecutive steps of one episode. Offsets count from the start of the block.
    last_offsets = ends_of_runs(episode_of_step)
    if len(last_offsets) < len(ids) // _LONG_RUN:
        # Make a part of each run. `merged` joins those of the same episode.
        first_ids = episode_of_step[last_offsets]
        lengths = np.diff(last_offsets, prepend=-1)
        if rewards is not None:
            with np.errstate(invalid="ignore"):
                returns = np.add.reduceat(rewards, last_offsets - lengths + 1, dtype=float)
    else:
        # Streams are interleaved or episodes are short, so count the steps into a bin for each episode.
        oldest = int(episode_of_step.min())
        if ids.start - BLOCK_STEPS < oldest and episode_of_step.max() < ids.stop:
            # The first ids are close together, so a bin for every id is cheaper than the sort in `np.unique`.
            first_id_of_bin = np.arange(oldest, ids.stop)
            bin_of_step = episode_of_step - oldest
        else:
            first_id_of_bin, bin_of_step = np.unique(episode_of_step, return_inverse=True)
        lengths = np.bincount(bin_of_step)
        last_offsets = np.empty(len(first_id_of_bin), np.int64)
        last_offsets[bin_of_step] = np.arange(len(ids))  # where a bin repeats, the last assignment stays
        used_bins = np.flatnonzero(lengths)
        first_ids, lengths, last_offsets = first_id_of_bin[used_bins], lengths[used_bins], last_offsets[used_bins]
        if rewards is not None and rewards.ndim == 1:
            returns = np.bincount(bin_of_step, rewards)[used_bins]
        elif rewards is not None:
            returns = np.stack([np.bincount(bin_of_step, column)[used_bins] for column in rewards.T], axis=1)
    if returns is None:
        returns = np.full(len(first_ids), np.nan)
    last_ids = last_offsets + ids.start
    # In a copy, an episode that had lost its first steps starts at a position above 0.
    first_positions = positions.take(first_ids - ids.start, mode="clip")
    expired = (first_ids < ids.start) | (first_positions > 0)
    end_codes = np.full(len(first_ids), CUT_SHORT, np.int8)
    return merged([Parts(first_ids, lengths, returns, last_ids, end_codes, expired)])
