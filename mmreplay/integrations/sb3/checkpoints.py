"""The snapshots that a buffer takes when it is pickled or copied, and restoring one."""

import inspect
from collections.abc import Mapping
from pathlib import Path

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from ...buffer import ReplayBuffer
from ...internals import Internals
from ...schema.field import Field
from ...store.checkpoints import default_folder
from ...store.snapshot import new_name

# The store's note that gets a new random value whenever a buffer starts writing. After a return to a checkpoint the
# same ids stand for other steps, so the ids alone cannot tell whether a store still matches a checkpoint.
RUN_NOTE = "sb3_run"


def save_empty(path: Path, capacity: int, split: int | None, schema: Mapping[str, Field]) -> Path:
    """Make the checkpoint of a buffer that has no store yet, and return its folder."""
    checkpoint = Path(default_folder(path), new_name("saved", 0))
    ReplayBuffer(checkpoint, capacity, split, schema=schema).close()
    return checkpoint


def save_copy(path: Path, buffer: ReplayBuffer | None) -> Path:
    """Return a new folder for a deep copy of the buffer at `path`. If there is a `buffer`, its steps are put there."""
    copy_path = Path(f"{path}.copies", new_name("copy", 0 if buffer is None else buffer.stop))
    if buffer is not None:
        buffer.snapshot(copy_path)
    return copy_path


def restore(path: Path, checkpoint: Path) -> str | None:
    """Make the store at `path` a copy of `checkpoint`, unless it is one. Returns the warning to give, if any."""
    with ReplayBuffer(checkpoint, mode="r") as saved, ReplayBuffer(path) as buffer:
        if buffer.ids and buffer.ids == saved.ids and buffer.attrs.get(RUN_NOTE) == saved.attrs.get(RUN_NOTE):
            return None
        return Internals(buffer).go_back(checkpoint)


def buffer_being_replaced() -> object:
    """The buffer of the model whose `load_replay_buffer` is running in this thread, or None.

    SB3 puts the unpickled buffer in the place of the model's own, and tells it nothing of either. Only the call stack
    shows which model that is.
    """
    code = inspect.unwrap(OffPolicyAlgorithm.load_replay_buffer).__code__
    frame = inspect.currentframe()
    while frame and frame.f_code is not code:
        frame = frame.f_back
    return frame.f_locals["self"].replay_buffer if frame else None
