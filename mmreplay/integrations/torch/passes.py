"""How the workers and the ranks that iterate over a dataset agree on each pass.

A DataLoader tells a dataset nothing when a pass begins. It calls `__iter__` in each worker, where no collective of
`torch.distributed` can run. So the workers of one rank meet in shared memory, and the ranks meet in the key-value store
through which their process group was set up. In both places, the first to come decides for the others.
"""

import hashlib
import json
import multiprocessing
import multiprocessing.context
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple, Self

import torch

from ..._util.warn import warn

_distributed: Any = torch.distributed  # its type hints leave out the key-value stores

_SHARED_BYTES = 1 << 16
_CONNECT_TIMEOUT = timedelta(seconds=60)
_NO_GROUP = "none"


class Plan(NamedTuple):
    """What a pass goes through."""

    ids: list[range]
    """The ids of each buffer."""
    batches: int | None = None
    """How many batches each worker gives, if that is fixed."""

    def to_json(self) -> str:
        return json.dumps([[(ids.start, ids.stop) for ids in self.ids], self.batches])

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        bounds, batches = json.loads(text)
        return cls([range(start, stop) for start, stop in bounds], batches)


class Pass(NamedTuple):
    """One iteration over a dataset, as one of the DataLoader's workers sees it."""

    epoch: int
    plan: Plan
    worker: int
    num_workers: int


# Ranks


@dataclass(frozen=True)
class GroupInfo:
    """What a worker needs to know of the default process group."""

    rank: int
    size: int
    address: tuple[str, int] | str | None
    """The host and port, or the file, of its key-value store. None if a worker cannot reach that."""


def current_group() -> GroupInfo | None:
    """The group of this process, or of the one that it was forked from."""
    if not (_distributed.is_available() and _distributed.is_initialized()):
        return None
    store: Any = _distributed.distributed_c10d._get_default_store()
    while isinstance(store, _distributed.PrefixStore):
        store = store.underlying_store
    address: tuple[str, int] | str | None = None
    if isinstance(store, _distributed.TCPStore):
        address = (store.host, store.port)
    elif isinstance(store, _distributed.FileStore):
        address = store.path
    return GroupInfo(_distributed.get_rank(), _distributed.get_world_size(), address)


def agree(group: GroupInfo, rank: int, topic: str, propose: Callable[[], Plan]) -> Plan:
    """The plan of the first rank that asked about this topic. No rank waits for another.

    A topic may come up again, as when a dataset is made anew for each pass. So each rank counts how often it has asked,
    and answers with the same count belong together.
    """
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # torchrun's store outlives a restart of the ranks
    prefix = f"mmreplay/{attempt}/{hashlib.sha256(topic.encode()).hexdigest()[:32]}"
    try:
        store = _connect(group)
        times_asked = store.add(f"{prefix}/asked-{group.rank}-{rank}", 1)
        key = f"{prefix}/plan-{times_asked}"
        if store.check([key]):
            return Plan.from_json(store.get(key))
        return Plan.from_json(store.compare_set(key, "", propose().to_json()))
    except _distributed.DistError as error:
        warn(
            f"cannot agree on a pass with the other ranks, since their key-value store at {group.address} does not "
            f"answer ({error}). This rank goes on alone; keep rank 0 running until all have finished, as with a barrier"
        )
        return propose()


def _connect(group: GroupInfo) -> Any:
    """Open a connection of our own, since a forked worker must not use its parent's."""
    if isinstance(group.address, tuple):
        return _distributed.TCPStore(*group.address, is_master=False, timeout=_CONNECT_TIMEOUT, wait_for_workers=False)
    assert group.address is not None
    return _distributed.FileStore(group.address, group.size)


# Workers


def current_worker() -> tuple[int, int]:
    """The number of this worker, and how many there are. A DataLoader without workers counts as one."""
    info = torch.utils.data.get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)


def is_starting_a_process() -> bool:
    """Whether what is being pickled goes to a process that `multiprocessing` is starting."""
    return multiprocessing.context.get_spawning_popen() is not None


class Passes:
    """Numbers the passes over a dataset, in memory that is shared with all processes that inherit the dataset.

    Those may be ranks as well as workers, so the memory holds a JSON object with a record for each rank.
    """

    def __init__(self, next_epoch: int = 0) -> None:
        self._shared: Any = multiprocessing.get_context("spawn").Array("c", _SHARED_BYTES)
        self._save({_NO_GROUP: {"next_epoch": next_epoch}})
        self._begun = 0  # how many passes this copy has begun

    def set_epoch(self, group: GroupInfo | None, epoch: int) -> None:
        """Set the number of this rank's next pass. Outside a process group, set it for all ranks to come."""
        with self._shared.get_lock():
            records = json.loads(self._shared.value)
            own = self._own_record(records, group)
            for record in [own] if group else records.values():
                record["next_epoch"] = epoch
            self._save(records)

    def next_epoch(self, group: GroupInfo | None) -> int:
        """The number of this rank's next pass."""
        with self._shared.get_lock():
            epoch: int = self._own_record(json.loads(self._shared.value), group)["next_epoch"]
        return epoch

    def begin(self, group: GroupInfo | None, plan: Callable[[int, int], Plan]) -> Pass:
        """Join this rank's current pass, or begin its next. `plan` takes the epoch and the number of workers."""
        info = torch.utils.data.get_worker_info()
        worker, num_workers = current_worker()
        self._begun += 1
        # A DataLoader draws a base seed whenever it starts workers, and adds each worker's id to it. Persistent workers
        # keep their seeds, but their count of passes goes up. If the user seeds torch before each pass, the key stays
        # the same, and a new pass shows only in that a worker comes a second time.
        key = [info.seed - info.id if info else None, self._begun, num_workers]
        with self._shared.get_lock():
            records = json.loads(self._shared.value)
            record = self._own_record(records, group)
            if record.get("key") != key or worker in record["workers"]:
                epoch = record["next_epoch"]
                planned = plan(epoch, num_workers).to_json()
                record.update(key=key, workers=[], epoch=epoch, next_epoch=epoch + 1, plan=planned)
            record["workers"].append(worker)
            self._save(records)
        return Pass(record["epoch"], Plan.from_json(record["plan"]), worker, num_workers)

    def _save(self, records: dict[str, dict[str, Any]]) -> None:
        self._shared.value = json.dumps(records).encode()

    @staticmethod
    def _own_record(records: dict[str, dict[str, Any]], group: GroupInfo | None) -> dict[str, Any]:
        """Find or add this rank's record. A new one counts on from the passes made before there was a group."""
        ungrouped = records[_NO_GROUP]
        if group is None:
            return ungrouped
        return records.setdefault(str(group.rank), {"next_epoch": ungrouped["next_epoch"]})

    def __reduce_ex__(self, protocol: Any) -> Any:
        if is_starting_a_process():
            return super().__reduce_ex__(protocol)
        # Any other copy counts on by itself, from this rank's next pass.
        return Passes, (self.next_epoch(current_group()),)
