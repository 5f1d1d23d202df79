"""Random generators that follow the seeds which the original classes followed."""

import random
from typing import Any

import numpy as np

from .._util.seeds import Seeds


def rng_from_random() -> np.random.Generator:
    """A generator for one batch. It gets 128 bits from the module `random`, so that batches follow `random.seed`."""
    return np.random.default_rng(random.getrandbits(128))


def rng_from_numpy() -> np.random.Generator:
    """A generator for one batch. It gets 128 bits from numpy's global one, so that batches follow `np.random.seed`."""
    return np.random.default_rng(np.random.randint(1 << 32, size=4, dtype=np.uint32))


def own_seeds(seed: Any) -> Seeds | None:
    """The random stream for a constructor's `seed`, or None if it was given none."""
    if seed is None:
        return None
    # `random.Random` takes seeds that numpy refuses, such as negative ones, but not numpy's integers.
    return Seeds(random.Random(int(seed) if isinstance(seed, np.integer) else seed).getrandbits(128), ())
