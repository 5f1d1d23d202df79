"""The priorities of a sharded buffer, which each shard keeps in its own store."""

import numpy as np

from ..._util.arrays import NO_IDS, Array
from ...prioritized import Prioritized
from ...sampling.draw import View
from .calls import Cluster
from .ids import group_by_shard
from .shard import Query


class ShardedPriorities:
    """The protocol `Priorities`, through which a `Prioritized` reads and sets the priorities on the shards."""

    path: str | None = None

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._largest = 1.0  # of the priorities that were set through this object; new steps begin with 1

    def get(self, ids: Array) -> Array:
        local_ids, positions = group_by_shard(self._cluster, ids)
        parts = self._cluster.ask_each(
            list(positions), lambda shard, actor: actor.priorities.remote(local_ids[positions[shard]])
        )
        priorities = np.empty(ids.size, np.float32)
        for shard, part in parts.items():
            priorities[positions[shard]] = part
        return priorities.reshape(ids.shape)

    def set(self, ids: Array, priorities: Array) -> None:
        """Set priorities. Those for a shard that is away are dropped.

        New steps get the largest priority so far, so a new largest one is also sent to the shards that have no id here.
        """
        cluster = self._cluster
        local_ids, positions = group_by_shard(cluster, ids)
        largest = max(self._largest, float(priorities.max(initial=0)))
        calls = {}
        for shard in cluster.present():
            if shard in positions or largest > self._largest:
                own = positions.get(shard, NO_IDS)
                calls[shard] = cluster.actors[shard].set_priorities.remote(local_ids[own], priorities[own], largest)
        cluster.collect(calls, cluster.deadline())
        self._largest = largest
        cluster.warn_if_away()

    def total_mass(self, selector: Prioritized, view: View | None) -> float:
        query = Query(replace=True, fields=None, view=view, priority=(selector.alpha, selector.eps))
        # A shard that is asked for 0 rows only reports its mass, so the seed does not matter.
        answers = self._cluster.ask_present(lambda _, actor: actor.sample.remote(tuple(query), 0, 0))
        return float(sum(answer.mass for answer in answers.values()))
