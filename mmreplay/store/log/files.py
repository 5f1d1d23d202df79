"""The files of the episode log, taken together."""

from collections.abc import Callable
from functools import partial

from ...errors import Damage, DamageError
from ..meta import Meta
from ..system.folder import Folder
from .file import LogFile
from .history import HISTORY_FILE, history_file, open_rows
from .labels import label_file, remove_files


def committed_files(root: Folder, meta: Meta) -> list[tuple[LogFile, int]]:
    """Each file, and how many of its rows `meta` counts. One with no rows need not exist."""
    files = [(label_file(root, meta.labels.file), meta.labels.rows)] if meta.labels else []
    return files + ([(history_file(root, meta.history), meta.history.rows)] if meta.history else [])


def log_damage(root: Folder, meta: Meta) -> list[Damage]:
    checks: list[Callable[[], object]] = [partial(file.require_sound, n) for file, n in committed_files(root, meta)]
    if meta.history:
        checks.append(partial(open_rows, root, meta.history))
    damage = []
    for check in checks:
        try:
            check()
        except DamageError as error:
            damage += error.damage
    return damage


def remove_log(root: Folder) -> None:
    remove_files(root, but=None)
    if root.stat(HISTORY_FILE):
        root.remove(HISTORY_FILE)
