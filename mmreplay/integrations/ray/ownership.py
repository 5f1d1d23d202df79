"""Starting and stopping a keeper. It belongs to the process that created it, and so do its shards."""

import contextlib
import secrets
from typing import Any

import ray

from ...errors import ReplayError
from .calls import Cluster, on_node, this_node
from .keeper import START_SECONDS, Keeper

_OPEN_SECONDS = 4 * START_SECONDS  # the keeper may search the nodes, create shards, search again, and start the shards
_PROCESS_TOKEN = secrets.token_hex(8)  # a keeper remembers the token of the process that created it
# The keepers that this process created, once for each handle that it constructed and has not closed. Ray would end a
# keeper to which no reference is left.
_owned_keepers: list[Any] = []


def acquire_keeper(root: str) -> Cluster:
    """Find the keeper of `root`, or start one on this node. Returns a connection to it that has no shards yet."""
    keeper_class = on_node(Keeper, this_node(), name=root, namespace="mmreplay", get_if_exists=True, max_restarts=-1)
    keeper = keeper_class.remote(root, _PROCESS_TOKEN)
    cluster = Cluster(root, keeper, [], _OPEN_SECONDS)
    if cluster.ask_keeper("owner") == _PROCESS_TOKEN:
        _owned_keepers.append(keeper)
    return cluster


def release_keeper(cluster: Cluster) -> None:
    """Undo one `acquire_keeper`. The last release in the process that created the keeper stops it and its shards."""
    if cluster.keeper not in _owned_keepers:
        return
    _owned_keepers.remove(cluster.keeper)
    if cluster.keeper not in _owned_keepers:
        with contextlib.suppress(ReplayError):
            cluster.ask_keeper("close")
        ray.kill(cluster.keeper)
