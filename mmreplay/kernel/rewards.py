"""Discounted sums of rewards. The C code is in `sums.c`."""

import numpy as np

from .. import kernel
from .arrays import Array


def sum_rewards(chains: Array, rewards: Array, powers: Array) -> tuple[Array, Array, Array]:
    """Sum the rewards along each chain of ids, up to its first -1. It may overwrite `rewards`.

    `rewards` has a row for each id in `chains`, and `powers` are those of gamma, from 0 to the chains' length. Returns
    the sums, each chain's last id, and gamma to the power of its number of steps.
    """
    count = len(chains)
    discounts = np.empty(count, np.float32)
    if kernel.native and rewards.ndim == 2:
        sums, lasts = np.empty(count, rewards.dtype), np.empty(count, np.int64)
        if kernel.native.sum_rewards(chains, rewards, powers, sums, lasts, discounts):
            return sums, lasts, discounts
    discounts.fill(powers.item(-1))
    lasts = chains[:, -1].copy()
    if count and lasts.item(lasts.argmin()) < 0:
        short = (lasts < 0).nonzero()[0]
        cut = chains.take(short, 0)
        discounts[short], lasts[short] = powers.take(cut.argmin(axis=1)), np.maximum.reduce(cut, 1)
        rewards[chains < 0] = 0
    return weighted_sum(rewards, powers[:-1]).astype(np.promote_types(rewards.dtype, np.float32)), lasts, discounts


def weighted_sum(rewards: Array, powers: Array) -> Array:
    """Sum along the second axis. Unlike a matrix product, it goes in order, and so rounds as the C code does."""
    terms = (rewards if rewards.ndim == 2 else np.moveaxis(rewards, 1, -1)) * powers
    if len(powers) > 4 or len(terms) <= 64:
        return np.add.accumulate(terms, -1)[..., -1]
    sums: Array = terms[..., 0]
    for at in range(1, len(powers)):
        sums = sums + terms[..., at]
    return sums
