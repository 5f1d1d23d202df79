"""The snapshots that stand behind a pickled buffer, and the way back to one."""

import inspect
import secrets
import shutil
from pathlib import Path

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from ...buffer import ReplayBuffer
from ...errors import BusyError, DamageError

# The store's note that gets a new random value whenever a buffer starts writing. After a return to a checkpoint the
# same ids stand for other steps, so the ids alone cannot tell whether a store still matches a checkpoint.
RUN_NOTE = "sb3_run"


def new_snapshot_path(path: Path, label: str, stop: int) -> Path:
    return Path(f"{path}.checkpoints", f"{label}-{stop}-{secrets.token_hex(4)}")


def restore(path: Path, checkpoint: Path) -> str | None:
    """Make the store at `path` a copy of `checkpoint`.

    If it holds other steps, they are saved in a snapshot first, and the result is the warning to give.
    """
    with ReplayBuffer(checkpoint, mode="r") as saved:
        saved_ids = saved.ids
        saved_run = saved.attrs.get(RUN_NOTE)
    with ReplayBuffer(path) as buffer:
        ids = buffer.ids
        if not ids:
            buffer.restore(checkpoint)
            return None
        if ids == saved_ids and buffer.attrs.get(RUN_NOTE) == saved_run:
            return None
        backup = new_snapshot_path(path, "replaced", ids.stop)
        buffer.snapshot(backup, verify=False)
        try:
            buffer.restore(checkpoint)
        except (BusyError, DamageError):
            shutil.rmtree(backup)  # the store is unchanged, so the backup is not needed
            raise
    return (
        f"the store at {path} had moved on to the ids {ids}, and is now back at the loaded checkpoint, "
        f"{saved_ids}. The steps that it held are kept at {backup}"
    )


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
