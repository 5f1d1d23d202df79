"""The actor that finds, starts and watches the shards, and assigns them to writers. No step passes through it."""

import contextlib
import secrets
import threading
import time
from typing import Any, NamedTuple

import ray

from ...errors import NotAStoreError, ReplayError, SchemaError, StoreExistsError, StoreNotFoundError
from ...schema.first_step import Settled
from ...store.layout import fix_schema
from ...store.meta import Meta
from ...store.opening import agree
from . import disks
from .calls import Away, ShardUnavailableError, on_node, result_of, this_node
from .disks import Family, Found
from .shard import Shard

START_SECONDS = 120
"""How long to wait for a task or an actor for which Ray may first have to start a process."""
_WATCH_SECONDS = 0.5  # the pause between rounds of pings
_PING_SECONDS = 2  # a shard that takes longer to answer a ping is away
_SEARCH_SECONDS = 1  # the pause between searches for shards whose actors are dead
_CLOSE_SECONDS = 10  # how long to wait for the shards to close

_LAP_WITHOUT_CAPACITY = 1_000_000
# A lease is a small part of a lap, so that the shards fill evenly.
_LEASES_PER_LAP = 16
_MAX_LEASE_STEPS = 10_000


class _Location(NamedTuple):
    """A node that sees a shard on its disks, and what it found there."""

    node: str
    found: Found


_Locations = dict[int, list[_Location]]
"""The locations of each shard. It has several if nodes share a filesystem."""


def _running_nodes(resource: str | None = None) -> list[str]:
    """The ids of the running nodes, or of those that have `resource`. This node comes first."""
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    ids = [node["NodeID"] for node in nodes if node["Alive"] and (not resource or node["Resources"].get(resource))]
    return sorted(ids, key=lambda node: (node != this_node(), node))


def _await_all(calls: list[Any]) -> list[Any]:
    """Return the results of remote calls. Raises `ShardUnavailableError` if any gets no answer."""
    deadline = time.monotonic() + START_SECONDS
    results = [result_of(call, deadline) for call in calls]
    for result in results:
        if isinstance(result, Away):
            raise ShardUnavailableError(f"a shard or its node did not answer ({result.reason})")
    return results


class Keeper:
    """The actor that coordinates the shards of one buffer.

    It saves no state of its own. If it is killed, Ray restarts it, and it finds the shards on the nodes' disks again.

    Ray runs one of its methods at a time. Beside them, a thread runs `_watch`.
    """

    # These are set by `_serve`. The lists have an entry for each shard.
    _family: Family
    _meta: Meta  # the schema, split and ends that all shards have
    _shard_nodes: list[str]
    _loads: list[int]  # about how many steps the shard has taken in all, counting those that are leased
    _away: dict[int, Away]

    def __init__(self, root: str, owner: str) -> None:
        self._root = root
        self._owner = owner
        self._actors: list[Any] = []  # empty until the shards are served; None for a shard that was not found
        self._mutex = threading.Lock()  # keeps `_watch` from starting a shard after `close`
        self._closed = False

    def owner(self) -> str:
        """The token of the process that created this actor."""
        return self._owner

    # Opening

    def open(
        self, shards: int | None, capacity: int | None, mode: str, resource: str, options: dict[str, Any]
    ) -> tuple[Family, list[Any], int]:
        """Find or create the buffer, and start its shards unless they are running.

        The arguments are those of `ShardedReplayBuffer`, with `split`, `schema` and `ends` in `options`. Returns the
        family, the actor of each shard, and about how many steps the buffer has taken in all.
        """
        family: Family | None
        locations: _Locations
        if self._actors:  # the shards are being served already
            family, locations, exists = self._family, {}, True
        else:
            family, locations, exists = self._search()
        if family and exists:
            self._require_match(family, shards, capacity, mode)
        elif mode == "r+":
            raise StoreNotFoundError(f'no node has a buffer at {self._root}, and mode="r+" does not create one')
        else:
            family = self._create(shards, capacity, resource, options, locations)
            _, locations, _ = self._search()
        if not self._actors:
            self._require_all_shards(family, locations)
            self._serve(family, locations)
            _await_all([actor.ids.remote() for actor in self._actors])  # they answer once their stores are open
            self._write_manifests()
        wanted = Meta(None, options["split"], options["ends"], options["schema"])
        self._meta = agree(self._root, self._meta, wanted)
        return family, self._actors, sum(self._loads)

    def _require_match(self, family: Family, shards: int | None, capacity: int | None, mode: str) -> None:
        """Raise unless the arguments of `open` allow it to resume the buffer that exists."""
        if mode == "x":
            raise StoreExistsError(f'there is a buffer at {self._root} already, and mode="x" must create one')
        for name, asked, actual in (("shards", shards, family.shards), ("capacity", capacity, family.capacity)):
            if asked not in (None, actual):
                raise SchemaError(f"got {name}={asked}, but {self._root} has {name}={actual}; omit it to adopt that")

    def _require_all_shards(self, family: Family, locations: _Locations) -> None:
        missing = sorted(set(range(family.shards)) - locations.keys())
        if missing:
            raise StoreNotFoundError(
                f"the shards {missing} of the {family.shards} at {self._root} are on none of the "
                f"{len(_running_nodes())} running nodes: start their nodes, or copy their folders to one"
            )

    def _search(self) -> tuple[Family | None, _Locations, bool]:
        """Look on every node's disks. Returns the family, the locations of its shards, and whether the buffer exists.

        It exists if a node has a manifest or a shard has steps. Otherwise, any shards are left from a creation that was
        interrupted.
        """
        nodes = _running_nodes()
        surveys = _await_all([on_node(disks.survey, node).remote(self._root) for node in nodes])
        families = {manifest for manifest, _ in surveys if manifest}
        exists = bool(families)
        locations: _Locations = {}
        for node, (_, shards) in zip(nodes, surveys, strict=True):
            for found in shards:
                families.add(found.family)
                exists = exists or found.stop > 0
                locations.setdefault(found.shard, []).append(_Location(node, found))
        if exists and len(families) > 1:
            raise NotAStoreError(f"the nodes hold different buffers at {self._root}: {sorted(map(tuple, families))}")
        return next(iter(families), None), locations, exists

    def _create(
        self, shards: int | None, capacity: int | None, resource: str, options: dict[str, Any], leftovers: _Locations
    ) -> Family:
        """Create the shards on the nodes in turn. A shard that is among the `leftovers` stays on its node."""
        nodes = _running_nodes(resource)
        if not nodes:
            raise ValueError(f"got resource={resource!r}, which no running node has")
        family = Family(secrets.token_hex(8), shards or len(nodes), capacity)
        if capacity is not None and capacity < family.shards:
            raise ValueError(f"got capacity={capacity}, expected at least one step for each of {family.shards} shards")
        calls = []
        for shard in range(family.shards):
            node = leftovers[shard][0].node if shard in leftovers else nodes[shard % len(nodes)]
            calls.append(on_node(disks.create, node).remote(self._root, family, shard, options))
        _await_all(calls)
        return family

    def _write_manifests(self) -> None:
        calls = [on_node(disks.write_manifest, node).remote(self._root, self._family) for node in _running_nodes()]
        for call in calls:
            with contextlib.suppress(OSError, ValueError):  # a node without shards need not have the folder
                result_of(call, time.monotonic() + START_SECONDS)

    # Starting and watching the shards

    def _resume_if_restarted(self) -> None:
        """Serve the shards again. Every handle begins with `open`, so only a restarted keeper can have none here."""
        if not self._actors:
            family, locations, _ = self._search()
            if family is None or not locations:
                raise StoreNotFoundError(f"no running node has the buffer at {self._root} any more")
            self._serve(family, locations)

    def _serve(self, family: Family, locations: _Locations) -> None:
        """Start an actor for each shard that was found, and the thread that watches them."""
        for candidates in locations.values():
            self._require_one_copy(candidates)
        # A shard that has had no step may not have the whole schema, so prefer one whose schema is fixed.
        metas = [candidates[0].found.meta for candidates in locations.values()]
        self._meta = max(metas, key=lambda meta: meta.fixed)
        self._family = family
        self._loads = [0] * family.shards
        self._shard_nodes = [""] * family.shards
        self._actors = [None] * family.shards
        not_found = Away("it is on no running node", is_permanent=True)
        self._away = {shard: not_found for shard in range(family.shards) if shard not in locations}
        for shard in sorted(locations):
            self._start_shard(shard, locations[shard])
        threading.Thread(target=self._watch, daemon=True).start()

    def _require_one_copy(self, candidates: list[_Location]) -> None:
        """Raise unless all the nodes that see a shard see the same folder."""
        if len({(found.inode, found.stop) for _, found in candidates}) > 1:
            shard = candidates[0].found.shard
            nodes = [node for node, _ in candidates]
            raise NotAStoreError(f"shard {shard} of {self._root} has copies on the nodes {nodes}, expected one")

    def _start_shard(self, shard: int, candidates: list[_Location]) -> None:
        """Start a shard's actor. Of the nodes that see the shard, it runs on the one that serves the fewest."""
        self._require_one_copy(candidates)
        node, found = min(candidates, key=lambda location: self._shard_nodes.count(location.node))
        self._shard_nodes[shard] = node
        self._loads[shard] = found.stop
        self._actors[shard] = on_node(Shard, node, max_restarts=-1).remote(self._root, self._family, shard)

    def _watch(self) -> None:
        """Ping the shards for as long as the keeper runs, and replace the actors that are dead.

        Ray itself restarts an actor whose node is still running. But a node that comes back has a new id, so its shards
        have to be searched for, and given new actors.
        """
        next_search = 0.0
        timeout = START_SECONDS  # in the first round, the actors are still starting
        while True:
            pings = {shard: actor.ids.remote() for shard, actor in enumerate(self._actors) if actor is not None}
            deadline = time.monotonic() + timeout
            timeout = _PING_SECONDS
            with contextlib.suppress(ReplayError, OSError):  # the next round tries again
                self._record_pings(pings, deadline)
                dead = [shard for shard, away in self._away.items() if away.is_permanent]
                if dead and time.monotonic() > next_search:
                    self._restart_if_found(dead)
                    next_search = time.monotonic() + _SEARCH_SECONDS
            time.sleep(_WATCH_SECONDS)

    def _record_pings(self, pings: dict[int, Any], deadline: float) -> None:
        for shard, call in pings.items():
            result = result_of(call, deadline)
            if isinstance(result, Away):
                self._away[shard] = result
            else:
                self._away.pop(shard, None)

    def _restart_if_found(self, dead: list[int]) -> None:
        family, locations, _ = self._search()
        with self._mutex:
            if family == self._family and not self._closed:
                for shard in locations.keys() & dead:
                    self._start_shard(shard, locations[shard])

    # What handles and writers ask

    def states(self) -> list[Any]:
        """For each shard, its actor, or `Away` if it did not answer the last ping."""
        self._resume_if_restarted()
        return [self._away.get(shard, actor) for shard, actor in enumerate(self._actors)]

    def homes(self) -> list[str]:
        """For each shard, the id of the node on which its actor was last started, or "" if it was never found."""
        self._resume_if_restarted()
        return self._shard_nodes

    def layout(self, proposal: Settled | None) -> Meta:
        """Return the schema, split and ends of the shards. The first `proposal` fixes them."""
        self._resume_if_restarted()
        if proposal and not self._meta.fixed:
            self._meta = fix_schema(self._meta, *proposal)
        return self._meta

    def lease(self, node: str, overruns: dict[int, int], avoided: list[int]) -> tuple[int, Any, int] | None:
        """Choose the shard on which a writer on `node` is to begin its next episodes.

        A *lap* is as many steps as a shard can hold. The lease is for a shard that has done the fewest laps, so that
        even a single writer fills all of them. Among those, it prefers the writer's own node, and then the least load.

        `overruns` goes to `settle`. Returns the shard, its actor and the number of steps in the lease, or None if every
        shard is away or `avoided`.
        """
        self.settle(overruns)
        loads = self._loads
        shards = range(self._family.shards)
        lap_steps = [self._family.capacity_of(shard) or _LAP_WITHOUT_CAPACITY for shard in shards]
        usable = [shard for shard in shards if shard not in self._away and shard not in avoided]
        if not usable:
            return None

        def laps_done(shard: int) -> int:
            return loads[shard] // lap_steps[shard]

        # No shard counts as more than a lap behind. Otherwise one that was away for long would get every new step.
        most_laps = max(map(laps_done, usable))
        for shard in usable:
            loads[shard] = max(loads[shard], (most_laps - 1) * lap_steps[shard])

        chosen = min(usable, key=lambda shard: (laps_done(shard), self._shard_nodes[shard] != node, loads[shard]))
        lap = lap_steps[chosen]
        left_in_lap = lap - loads[chosen] % lap
        steps = min(lap // _LEASES_PER_LAP + 1, _MAX_LEASE_STEPS, left_in_lap)
        loads[chosen] += steps
        return chosen, self._actors[chosen], steps

    def settle(self, overruns: dict[int, int]) -> None:
        """Correct the loads by how many steps a writer wrote beyond its leases. Unused steps count as negative."""
        self._resume_if_restarted()
        for shard, steps in overruns.items():
            self._loads[shard] = max(0, self._loads[shard] + steps)

    def close(self) -> None:
        """Close the stores of the shards that are not away."""
        with self._mutex:
            self._closed = True
        deadline = time.monotonic() + _CLOSE_SECONDS
        calls = [actor.close.remote() for shard, actor in enumerate(self._actors) if shard not in self._away]
        for call in calls:
            with contextlib.suppress(ReplayError, OSError):  # the handle's flush has raised that error already
                result_of(call, deadline)
