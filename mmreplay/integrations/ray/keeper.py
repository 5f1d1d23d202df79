"""The actor that finds, starts and watches the shards, and shares them out among writers. No step passes through it."""

import contextlib
import secrets
import threading
import time
from typing import Any

import ray

from ...errors import NotAStoreError, ReplayError, SchemaError, StoreExistsError, StoreNotFoundError
from ...schema.field import Field
from ...store.layout import fix
from ...store.meta import Meta
from ...store.opening import agree
from . import disks
from .calls import Away, ShardUnavailableError, answer, on_node, this_node
from .disks import Family, Found
from .shard import Shard

START_SECONDS = 120
_WATCH_SECONDS = 0.5
_SEARCH_SECONDS = 1
_PING_SECONDS = 2
_LAP = 1_000_000  # without a capacity
_LEASE = 10_000

Places = dict[int, list[tuple[str, Found]]]
"""For each shard, the nodes that see it."""


def _nodes(resource: str | None = None) -> list[str]:
    """The living nodes that have `resource`, this one first."""
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    alive = [node["NodeID"] for node in nodes if node["Alive"] and (not resource or node["Resources"].get(resource))]
    return sorted(alive, key=lambda node: (node != this_node(), node))


def _results(calls: list[Any]) -> list[Any]:
    deadline = time.monotonic() + START_SECONDS
    for result in (results := [answer(call, deadline) for call in calls]):
        if isinstance(result, Away):
            raise ShardUnavailableError(f"a shard or its node did not answer ({result.reason})")
    return results


class Keeper:
    """All that it knows is on the disks, so it starts again from them if it is killed."""

    _family: Family
    _meta: Meta

    def __init__(self, root: str, owner: str) -> None:
        self._root, self._owner, self._mutex = root, owner, threading.Lock()
        self._actors: list[Any] = []
        self._closed = False

    def _resume(self) -> None:
        """If a handle calls before any `open`, this is a restart."""
        if not self._actors:
            family, places, _ = self._search()
            if family is None or not places:
                raise StoreNotFoundError(f"no living node has the buffer at {self._root} any more")
            self._serve(family, places)

    def owner(self) -> str:
        return self._owner

    def open(
        self, shards: int | None, capacity: int | None, mode: str, resource: str, options: dict[str, Any]
    ) -> tuple[Family, list[Any], int]:
        """Returns the family, its actors, and how many steps it has taken."""
        family, places, used = (self._family, {}, True) if self._actors else self._search()
        if family and used:
            if mode == "x":
                raise StoreExistsError(f'there is a buffer at {self._root} already, and mode="x" must create one')
            for name, asked, has in (("shards", shards, family.shards), ("capacity", capacity, family.capacity)):
                if asked not in (None, has):
                    raise SchemaError(f"got {name}={asked}, but {self._root} has {name}={has}; omit it to adopt that")
        elif mode == "r+":
            raise StoreNotFoundError(f'no node has a buffer at {self._root}, and mode="r+" does not create one')
        else:
            family = self._create(shards, capacity, resource, options, places)
            places = self._search()[1]
        if not self._actors:
            if missing := sorted(set(range(family.shards)) - places.keys()):
                raise StoreNotFoundError(
                    f"the shards {missing} of the {family.shards} at {self._root} are on none of the "
                    f"{len(_nodes())} living nodes: start their nodes, or copy their folders to one"
                )
            self._serve(family, places)
            _results([actor.ids.remote() for actor in self._actors])
            self._leave_manifests()
        wanted = Meta(None, options["split"], options["ends"], options["schema"])
        self._meta = agree(self._root, self._meta, wanted)
        return family, self._actors, sum(self._loads)

    def _search(self) -> tuple[Family | None, Places, bool]:
        """The family, where its shards are, and whether the creation was ever completed."""
        nodes, places = _nodes(), Places()
        surveys = _results([on_node(disks.survey, node).remote(self._root) for node in nodes])
        families = {manifest for manifest, _ in surveys if manifest}
        used = bool(families)
        for node, (_, shards) in zip(nodes, surveys, strict=True):
            for found in shards:
                families.add(found.family)
                used = used or found.stop > 0
                places.setdefault(found.shard, []).append((node, found))
        if used and len(families) > 1:
            raise NotAStoreError(f"the nodes hold different buffers at {self._root}: {sorted(map(tuple, families))}")
        return next(iter(families), None), places, used

    def _create(
        self,
        shards: int | None,
        capacity: int | None,
        resource: str,
        options: dict[str, Any],
        begun: Places,
    ) -> Family:
        if not (nodes := _nodes(resource)):
            raise ValueError(f"got resource={resource!r}, which no living node has")
        family = Family(secrets.token_hex(8), shards or len(nodes), capacity)
        if capacity is not None and capacity < family.shards:
            raise ValueError(f"got capacity={capacity}, expected at least one step for each of {family.shards} shards")
        homes = [begun[k][0][0] if k in begun else nodes[k % len(nodes)] for k in range(family.shards)]
        _results([on_node(disks.create, node).remote(self._root, family, k, options) for k, node in enumerate(homes)])
        return family

    def _leave_manifests(self) -> None:
        for call in [on_node(disks.leave_manifest, node).remote(self._root, self._family) for node in _nodes()]:
            with contextlib.suppress(OSError, ValueError):  # a node without shards need not have the folder
                answer(call, time.monotonic() + START_SECONDS)

    def _serve(self, family: Family, places: Places) -> None:
        for seen in places.values():
            self._require_one(seen)
        self._meta = max((seen[0][1].meta for seen in places.values()), key=lambda meta: meta.fixed)
        self._family, self._loads = family, [0] * family.shards
        self._homes, self._actors = [""] * family.shards, [None] * family.shards
        self._away = {k: Away("it is on no living node", True) for k in range(family.shards) if k not in places}
        for shard in sorted(places):
            self._start(shard, places[shard])
        threading.Thread(target=self._watch, daemon=True).start()

    def _require_one(self, seen: list[tuple[str, Found]]) -> None:
        if len({(found.inode, found.stop) for _, found in seen}) > 1:
            shard, nodes = seen[0][1].shard, [node for node, _ in seen]
            raise NotAStoreError(f"shard {shard} of {self._root} has copies on the nodes {nodes}, expected one")

    def _start(self, shard: int, seen: list[tuple[str, Found]]) -> None:
        self._require_one(seen)
        node, found = min(seen, key=lambda place: self._homes.count(place[0]))
        self._homes[shard], self._loads[shard] = node, found.stop
        self._actors[shard] = on_node(Shard, node, max_restarts=-1).remote(self._root, self._family, shard)

    def _watch(self) -> None:
        """Ray restarts a shard on its node. A node that comes back is a new one to Ray, so look for its shards."""
        search_at, patience = 0.0, START_SECONDS
        while True:
            calls = {k: actor.ids.remote() for k, actor in enumerate(self._actors) if actor is not None}
            deadline, patience = time.monotonic() + patience, _PING_SECONDS
            with contextlib.suppress(ReplayError, OSError):
                for shard, call in calls.items():
                    if isinstance(result := answer(call, deadline), Away):
                        self._away[shard] = result
                    else:
                        self._away.pop(shard, None)
                if (dead := [k for k, why in self._away.items() if why.for_good]) and time.monotonic() > search_at:
                    family, places, _ = self._search()
                    with self._mutex:
                        for shard in places.keys() & dead if family == self._family and not self._closed else ():
                            self._start(shard, places[shard])
                    search_at = time.monotonic() + _SEARCH_SECONDS
            time.sleep(_WATCH_SECONDS)

    def states(self) -> list[Any]:
        """For each shard its actor, or `Away`."""
        self._resume()
        return [self._away.get(shard, actor) for shard, actor in enumerate(self._actors)]

    def homes(self) -> list[str]:
        self._resume()
        return self._homes

    def layout(self, proposal: dict[str, Field] | None) -> Meta:
        """The schema, and the fields that end episodes. The first proposal fixes them for all shards."""
        self._resume()
        if proposal and not self._meta.fixed:
            self._meta = fix(self._meta, proposal)
        return self._meta

    def lease(self, node: str, spent: dict[int, int], shunned: list[int]) -> tuple[int, Any, int] | None:
        """Where a writer on `node` is to begin its episodes: a shard, its actor, and for how many steps.

        A writer stays on its own node until the shards there are a lap of their rings ahead, so that all capacity is
        used. `spent` is by how much it has overrun earlier leases.
        """
        self.settle(spent)
        laps = [self._family.capacity_of(k) or _LAP for k in range(self._family.shards)]
        if not (present := [k for k in range(len(laps)) if k not in self._away and k not in shunned]):
            return None
        newest = max(self._loads[k] // laps[k] for k in present)
        for k in present:  # one that was away does not get all steps until it has caught up
            self._loads[k] = max(self._loads[k], (newest - 1) * laps[k])
        shard = min(present, key=lambda k: (self._loads[k] // laps[k], self._homes[k] != node, self._loads[k]))
        steps = min(laps[shard] // 16 + 1, _LEASE, laps[shard] - self._loads[shard] % laps[shard])
        self._loads[shard] += steps
        return shard, self._actors[shard], steps

    def settle(self, spent: dict[int, int]) -> None:
        self._resume()
        for shard, steps in spent.items():
            self._loads[shard] = max(0, self._loads[shard] + steps)

    def close(self) -> None:
        with self._mutex:
            self._closed = True
        deadline = time.monotonic() + 5 * _PING_SECONDS
        for call in [actor.close.remote() for k, actor in enumerate(self._actors) if k not in self._away]:
            with contextlib.suppress(ReplayError, OSError):  # the caller's flush has raised that already
                answer(call, deadline)
