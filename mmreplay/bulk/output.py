"""Atomic creation of output files and stores. Nothing is replaced unless the caller asks for it."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from .._util.paths import AnyPath, absolute
from ..buffer import ReplayBuffer
from ..errors import NotLiveError, StoreExistsError
from ..store.opening import is_store
from ..store.system import files
from ..store.system.scratch import scratch_beside

T = TypeVar("T")


def _target(path: AnyPath, sources: Iterable[Path]) -> Path:
    target = Path(absolute(path))
    for source in sources:
        if source.resolve().is_relative_to(target) or (target.is_relative_to(source.resolve()) and _is_group(source)):
            raise ValueError(
                f"got the output {target}, expected one that neither holds nor lies in the source {source}"
            )
    return target


def _is_group(folder: Path) -> bool:
    return (folder / "zarr.json").exists() or (folder / ".zgroup").exists()


@contextlib.contextmanager
def new_store(path: AnyPath, sources: Iterable[Path], overwrite: bool, **options: Any) -> Iterator[ReplayBuffer]:
    """A buffer to fill, which moves to `path` if the block ends well."""
    target = _target(path, sources)
    if is_store(str(target)) and not overwrite:
        raise StoreExistsError(f"there is a store at {target} already; overwrite=True replaces it")
    with scratch_beside(str(target)) as folder:
        with ReplayBuffer(folder, mode="x", **options) as buf:
            yield buf
            if taken := target.exists():
                buf.snapshot(target, overwrite=overwrite, verify=False)
        if not taken:
            os.rename(folder, target)
            files.sync(str(target.parent))


@contextlib.contextmanager
def new_file(path: AnyPath, sources: Iterable[Path], overwrite: bool, marker: str | None = None) -> Iterator[Path]:
    """A path to write a file or a folder at, which moves to `path` if the block ends well.

    Even with `overwrite`, a folder is replaced only if it has the file `marker`, which shows it to be of this kind.
    """
    target = _target(path, sources)
    if target.is_dir() and any(target.iterdir()) and not (marker and (target / marker).exists()):
        raise FileExistsError(f"{target} is a folder that holds something else, so it is not replaced")
    if not overwrite and target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise FileExistsError(f"{target} exists already; overwrite=True replaces it")
    with scratch_beside(str(target)) as folder:
        yield (made := Path(folder, target.name))
        for entry in (made, *(made.rglob("*") if made.is_dir() else ())):
            files.sync(str(entry))
        if target.is_dir() or (made.is_dir() and target.exists()):
            target.rename(f"{folder}-old")
        made.replace(target)
        files.sync(str(target.parent))


def retry_on_snapshots(buffers: list[ReplayBuffer], near: AnyPath, work: Callable[[list[ReplayBuffer]], T]) -> T:
    """`work(buffers)`. If a writer expires steps that it needs, it is done again on snapshots made beside `near`."""
    near = absolute(near)
    with contextlib.suppress(NotLiveError):
        return work(buffers)
    with scratch_beside(near) as folder, contextlib.ExitStack() as stack:
        for at, buf in enumerate(buffers):
            buf.snapshot(f"{folder}/{at}", verify=False)
        return work([stack.enter_context(ReplayBuffer(f"{folder}/{at}", mode="r")) for at in range(len(buffers))])
