"""The ids of a sharded buffer.

The low bits of an id are its *local id*, which the step has in its shard's store. The high bits are the shard's number.
"""

import numpy as np

from ..._util.arrays import Array
from ...errors import NotLiveError
from .calls import Cluster

_LOCAL_ID_BITS = 48
SHARD_LIMIT = 1 << (63 - _LOCAL_ID_BITS)
"""A shard's number must be less than this, so that every id is a positive int64."""


def split_ids(ids: Array) -> tuple[Array, Array]:
    """The shard and the local id of each id."""
    return ids >> _LOCAL_ID_BITS, ids & ((1 << _LOCAL_ID_BITS) - 1)


def ids_from_local(shard: int, local_ids: Array) -> Array:
    """The buffer's ids for local ids of one shard. The padding id -1 stays as it is."""
    if shard == 0:
        return local_ids
    return np.where(local_ids < 0, -1, local_ids + (shard << _LOCAL_ID_BITS))


def group_by_shard(cluster: Cluster, ids: Array) -> tuple[Array, dict[int, Array]]:
    """Return the local ids, flattened, and for each shard that has any, their positions in that array."""
    flat = ids.ravel()
    shards, local_ids = split_ids(flat)
    num_shards = len(cluster.actors)
    invalid = flat[(shards < 0) | (shards >= num_shards)]
    if invalid.size:
        raise NotLiveError(f"id {invalid[0]} belongs to none of the {num_shards} shards of {cluster.root}")
    return local_ids, {shard: np.flatnonzero(shards == shard) for shard in np.unique(shards).tolist()}
