"""On which shard one writer begins its next episode."""

import collections
import time

from .calls import Away, Cluster, this_node

_AVOID_SECONDS = 5  # after a failure on a shard, for how long the writer asks for leases on others


class Leases:
    """One writer's leases from the keeper. A *lease* names a shard and a number of steps.

    New episodes begin on the shard of the current lease. An episode stays on its shard even after the lease has run
    out, and the keeper is told of that overrun when the writer asks for the next lease.

    Attributes
    ----------
    overruns : Counter
        For each shard, the steps written beyond the lease. It is negative while the lease has steps left. The writer
        adds to it.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._shard: int | None = None  # that of the current lease
        self._avoid_until: dict[int, float] = {}  # by shard
        self.overruns = collections.Counter[int]()

    def next_shard(self) -> int:
        """The shard on which to begin an episode. If the lease has run out, it gets a new one."""
        if self._shard is None or self.overruns[self._shard] >= 0:
            self._shard = None  # if the request fails, there is no lease
            shard, actor, steps = self._request()
            self._cluster.actors[shard] = actor
            self.overruns[shard] = -steps
            self._shard = shard
        return self._shard

    def _request(self) -> tuple[int, object, int]:
        """Call `Keeper.lease` until it grants a lease or the time is up."""
        cluster = self._cluster
        deadline = cluster.deadline()
        while True:
            overruns = dict(self.overruns)
            self.overruns.clear()
            avoided = [shard for shard, until in self._avoid_until.items() if time.monotonic() < until]
            lease: tuple[int, object, int] | None = cluster.ask_keeper(
                "lease", this_node(), overruns, avoided, deadline=deadline
            )
            if lease:
                return lease
            if not avoided:
                every_shard = dict.fromkeys(range(len(cluster.actors)), Away("it is away"))
                cluster.wait_to_retry(every_shard, deadline)
            self._avoid_until.clear()  # a shard that has failed lately is better than none

    def avoid(self, shard: int) -> None:
        """After a failure on `shard`, give up the current lease, and prefer other shards for a while."""
        self._shard = None
        self._avoid_until[shard] = time.monotonic() + _AVOID_SECONDS

    def close(self) -> None:
        """Tell the keeper of the last overruns, without waiting for it."""
        self._cluster.keeper.settle.remote(dict(self.overruns))
