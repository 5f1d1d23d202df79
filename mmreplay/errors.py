"""What can go wrong. Each error is also the builtin that a caller would catch without knowing this package."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class ReplayError(Exception):
    """The base of every error below."""


class StoreNotFoundError(ReplayError, FileNotFoundError):
    """There is no store at the path, and the mode does not create one; or it was deleted or moved while open."""


class StoreExistsError(ReplayError, FileExistsError):
    """A store is in the way of the one that was to be created."""


class NotAStoreError(ReplayError, ValueError):
    """The path holds something else."""


class FormatVersionError(ReplayError, ValueError):
    """The store is in a newer format than this release reads, or requires a feature that this release lacks."""


class SchemaError(ReplayError, ValueError):
    """A step, a field or an option does not agree with the store. Nothing was changed."""


class DatasetError(ReplayError, ValueError):
    """A dataset is unknown, ambiguous or cut short, or a format cannot hold these steps."""


class ClosedError(ReplayError, ValueError):
    """The buffer or writer was closed."""


class ReadOnlyError(ReplayError, PermissionError):
    """The buffer was opened with ``mode="r"``."""


class BusyError(ReplayError, OSError):
    """Another writer rules this call out, or this writer has lost its locks."""


class SyncError(ReplayError, OSError):
    """The disk failed to sync. The store takes no writes until all of its writers have closed it."""


class NotLiveError(ReplayError, IndexError):
    """An id has expired, or has not been given out."""


class NotEnoughStepsError(ReplayError, ValueError):
    """The live steps cannot fill the request."""


class ReplayWarning(UserWarning):
    """The call went ahead, but its result may not be what was meant."""


class Damage(NamedTuple):
    """A run of steps that cannot be trusted. `field` is None where only a checksum over all fields tells.

    For damage to the episode log, `ids` is empty, and `field` is "labels" or "history".
    """

    ids: range
    field: str | None
    reason: str

    def __str__(self) -> str:
        if not self.ids:
            return f"the {self.field}: {self.reason}"
        where = f"id {self.ids.start}" if len(self.ids) == 1 else f"ids {self.ids.start}-{self.ids.stop - 1}"
        return f"{where}{f' of field {self.field!r}' if self.field else ''}: {self.reason}"


class DamageError(ReplayError, OSError):
    """Stored bytes are missing or changed. `damage` lists the steps, and is empty if the metadata is at fault."""

    def __init__(self, message: str, damage: Sequence[Damage] = ()) -> None:
        super().__init__(message)
        self.damage = list(damage)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.damage)
