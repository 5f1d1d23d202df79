"""What becomes of an adapter's store when the adapter is pickled or deep-copied.

Pickles name `open_shared`, `open_saved` and `unpack`, so those must keep their names and their arguments.
"""

import inspect
import multiprocessing
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from .._util.warn import warn
from ..buffer import ReplayBuffer
from ..schema.kinds import step_bytes
from ..store.system.machine import host
from . import _temporary
from ._contents import Contents, push_count, read_contents

_LARGE_PICKLE_BYTES = 1 << 30
# The modules that pickle the arguments and results of workers. They are looked for on the call stack. Registering a
# reducer with their picklers would miss subclasses, and vector environments, which call cloudpickle during a pickle.
_SENDERS = {
    "multiprocessing.reduction",
    "multiprocess.reduction",
    "joblib.externals.loky.backend.reduction",
    "loky.backend.reduction",
    "ray._private.serialization",
}


def is_being_sent() -> bool:
    """Whether the pickle that is being made is a message to another process, and not something to be saved."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") not in _SENDERS:
        frame = frame.f_back
    return frame is not None


class StoreStandIn:
    """Takes the place of the store in an adapter's state. It is unpickled, or deep-copied, as a `ReplayBuffer`.

    It reads the store through handles of its own, since the adapter's may be closed.
    """

    def __init__(self, path: Path) -> None:
        self._path = path

    def __deepcopy__(self, memo: object) -> ReplayBuffer:
        target = _temporary.new_path()
        with ReplayBuffer(self._path, mode="r") as source:
            source.snapshot(target)
        return _temporary.track(ReplayBuffer(target, mode="r+"), disposable=True)

    def __reduce__(self) -> tuple[Any, ...]:
        path = self._path
        if is_being_sent():
            _temporary.keep_until_exit(path)
            # A worker that returns a memory of its own may have ended, and removed it, before the message is read.
            may_vanish = _temporary.made_here(path) and multiprocessing.parent_process() is not None
            return open_shared, (str(path), _pack(path) if may_vanish else None)
        if _temporary.is_temporary(path):
            return unpack, (_pack(path),)
        with ReplayBuffer(path, mode="r") as buffer:
            return open_saved, (str(path), _live_pushes(buffer), host(), os.getpid())


def _pack(path: Path) -> Contents:
    """Read all of a store into memory. It is read from a snapshot, since other processes may be adding to it."""
    with _temporary.scratch_for(path) as scratch:
        with ReplayBuffer(path, mode="r") as source:
            if len(source) and len(source) * step_bytes(source.schema) > _LARGE_PICKLE_BYTES:
                warn(
                    "this pickle holds all the steps of a memory that has no path=, which takes more than 1 GiB of RAM "
                    "and of the file. With path=, a pickle holds only the path"
                )
            source.snapshot(scratch)
        with ReplayBuffer(scratch, mode="r") as snapshot:
            contents = read_contents(snapshot)
            return replace(contents, blocks=list(contents.blocks))


def unpack(contents: Contents) -> ReplayBuffer:
    """Build a temporary store from the steps in a pickle."""
    path = _temporary.new_path()
    contents.write(path)
    return _temporary.track(ReplayBuffer(path, mode="r+"), disposable=True)


def open_shared(path: str, fallback: Contents | None) -> ReplayBuffer:
    """Open the store that another process has sent. If it is gone, build one from `fallback`."""
    _temporary.keep_until_exit(Path(path))
    if fallback is not None and not _temporary.is_temporary(Path(path)):
        return unpack(fallback)
    return _temporary.track(ReplayBuffer(path, mode="r+"))


def open_saved(path: str, saved: range, host_id: str, pid: int) -> ReplayBuffer:
    """Open a store that was pickled as its path.

    `saved` has the numbers of the pushes that were live then. `host_id` and `pid` identify the process that pickled it.
    """
    buffer = ReplayBuffer(path, mode="r+")
    live = _live_pushes(buffer)
    # While the process that made the pickle runs, another that loads it is taken for its worker, and expects changes.
    is_worker = host_id == host() and pid != os.getpid() and _is_running(pid)
    if saved and not is_worker and (saved[0] not in live or saved[-1] not in live):
        warn(
            f"this pickle holds only the path {path}, and that store no longer has all the steps that it had then. It "
            "is opened as it is now. To save the steps themselves, use the memory's own saving method, or pickle a "
            "copy.deepcopy of it"
        )
    return buffer


def _live_pushes(buffer: ReplayBuffer) -> range:
    pushes = push_count(buffer)
    return range(pushes - len(buffer), pushes)


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)  # this sends no signal
    except OSError as error:
        return isinstance(error, PermissionError)
    return True
