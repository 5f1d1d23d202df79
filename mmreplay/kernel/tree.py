"""The arithmetic of the sum tree in `sampling/tree.py`. The C code is in `sums.c`.

The C code and the twins get the same bits for each mass, but add them in different orders. So for the same random
numbers, they draw different ids only if a number falls within the rounding error of a float64 sum.
"""

import functools
from typing import NamedTuple

import numpy as np

from .. import kernel
from .arrays import Array, bounds

FANOUT = 16
_CHILD_OFFSETS = np.arange(FANOUT)
_ONES = np.ones(FANOUT)
_RUNNING_SUM = np.triu(np.ones((FANOUT, FANOUT)))  # multiplying by this matrix is several times as fast as `cumsum`
_MAX_PRIORITY = np.finfo(np.float32).max / 2
_MAX_PRIORITY_BITS = int(_MAX_PRIORITY.view(np.uint32))
_INFINITY_LINE = 0x7F80  # the upper 16 bits of a float32 infinity. Any that are greater mean NaN or a negative number

Leaves = tuple[Array, Array, Array | None, Array, int, int]
"""Some groups of 16 ids, and all that it takes to work out their masses.

These are the numbers of the groups; their priorities; `Masses.table`; the tree's `parked` bits, which are empty if it
has none; and the start and stop of the live ids. An id that is parked or is not live has the mass 0.
"""


class Masses(NamedTuple):
    """The function `(priority + eps) ** alpha`."""

    alpha: float
    eps: float
    table: Array | None
    """Straight lines that follow the function to within two parts in a million, or None if `alpha` is above 1.

    The upper 16 bits of a float32 priority pick a line. The first row has the value at which each starts, and the
    second its slope over the lower 16 bits. This is faster than `pow`, and does not depend on the maths library.
    """


@functools.lru_cache(4)
def masses_for(alpha: float, eps: float) -> Masses:
    if alpha > 1:
        return Masses(alpha, eps, None)
    starts = (np.arange(_INFINITY_LINE + 2, dtype=np.uint32) << 16).view(np.float32)
    starts[-1] = 0
    values = mass_of(starts, alpha, eps)
    slopes = np.append(np.diff(values[:-1]) / (1 << 16), [0, 0])
    return Masses(alpha, eps, np.stack([values, slopes]))


def mass_of(priorities: Array, alpha: float, eps: float) -> Array:
    """Compute masses as float64. Priorities are first limited to the valid range, and NaN becomes 0."""
    masses: Array = (np.fmin(np.fmax(priorities, 0), _MAX_PRIORITY).astype(float) + eps) ** alpha
    return masses


def weights_of(priorities: Array, alpha: float, beta: float, eps: float) -> Array:
    """`mass ** -beta` as float32, scaled so that the largest is 1."""
    bases, bits = priorities.astype(float), priorities.view(np.uint32)
    # Read as unsigned integers, negative numbers and NaN are larger than any valid priority, so one test finds all.
    if eps > 1e-30 and bits.item(bits.argmax()) <= _MAX_PRIORITY_BITS:
        bases += eps
        beta *= alpha
    else:
        bases = np.maximum(mass_of(priorities, alpha, eps), 1e-300)  # another process may just have set one to 0
    weights: Array = ((bases.item(bases.argmin()) / bases) ** beta).astype(np.float32)
    return weights


def resum(levels: tuple[Array, ...], running_sum: Array, leaves: Leaves, masses: Masses) -> None:
    """Sum the slots of some groups again, then the nodes above them, and then the running sum of the highest level."""
    if kernel.native and kernel.native.resum(levels, running_sum, leaves):
        return
    below = levels[0]
    nodes = leaves[0] % len(below)
    below[nodes] = _masses_of(leaves, masses) @ _ONES
    for level in levels[1:]:
        nodes //= FANOUT
        level[nodes] = below.reshape(-1, FANOUT).take(nodes, 0) @ _ONES
        below = level
    np.add.accumulate(below, out=running_sum)


def descend(levels: tuple[Array, ...], running_sum: Array, uniforms: Array, oldest_group: int) -> Array:
    """Draw groups in proportion to their masses.

    `uniforms` has rows of numbers from [0, 1): one for the top level, one that is left for `choose`, and one for each
    level below the top.
    """
    if kernel.native:
        groups = np.empty(uniforms.shape[1], np.int64)
        if kernel.native.descend(levels, running_sum, uniforms, oldest_group, groups):
            return groups
    nodes = running_sum.searchsorted(uniforms[0] * running_sum[-1], "right")
    np.minimum(nodes, len(running_sum) - 1, out=nodes)
    for at in range(1, len(levels)):
        nodes = nodes * FANOUT + _choose_children(levels[-1 - at].reshape(-1, FANOUT).take(nodes, 0), uniforms[at + 1])
    drawn: Array = (nodes - oldest_group) % len(levels[0]) + oldest_group
    return drawn


def choose(leaves: Leaves, uniforms: Array, masses: Masses) -> Array:
    """Draw an id from each group in proportion to its mass. A group that has no mass is left out."""
    count = len(uniforms)
    if kernel.native:
        ids = np.empty(count, np.int64)
        if (found := kernel.native.choose(leaves, uniforms, ids)) is not None:
            return ids if found == count else ids[:found]
    by_id = _masses_of(leaves, masses)
    children = _choose_children(by_id, uniforms)
    has_mass = by_id.take(np.arange(0, count * FANOUT, FANOUT) + children) > 0
    chosen: Array = (leaves[0] * FANOUT + children)[has_mass]
    return chosen


def _masses_of(leaves: Leaves, function: Masses) -> Array:
    groups, priorities, table, parked, start, stop = leaves
    if table is None:
        masses = mass_of(priorities, function.alpha, function.eps)
    else:
        halves = priorities.view(np.uint16)
        lines = halves[:, 1::2].astype(np.intp)
        masses = table[1].take(lines, mode="clip")
        masses *= halves[:, ::2]
        masses += table[0].take(lines, mode="clip")
    whole_start, whole_stop = -(-start // FANOUT), stop // FANOUT  # the range of groups whose ids are all live
    least, most = bounds(groups)
    if least < whole_start or most >= whole_stop:
        partial = ((groups < whole_start) | (groups >= whole_stop)).nonzero()[0]
        ids = groups[partial, None] * FANOUT + _CHILD_OFFSETS
        masses[partial] *= (ids >= start) & (ids < stop)
    if len(parked):
        not_parked = np.unpackbits((~parked[groups % len(parked)]).view(np.uint8), bitorder="little")
        masses *= not_parked.reshape(-1, FANOUT)
    return masses


def _choose_children(masses: Array, uniforms: Array) -> Array:
    """For each row of 16 masses, choose an index in proportion to its mass, using that row's number from [0, 1)."""
    running_sums = masses @ _RUNNING_SUM
    children: Array = (running_sums > (uniforms * running_sums[:, -1])[:, None]).argmax(axis=1)
    return children
