"""Atomic creation of output files and stores. Nothing is replaced unless the caller asks for it."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from .._util.paths import AnyPath, absolute
from ..buffer import ReplayBuffer
from ..errors import NotLiveError, SchemaError, StoreExistsError
from ..internals import Internals, buffer_of
from ..store.opening import is_store
from ..store.system import files
from ..store.system.scratch import scratch_beside
from ..subset import StepSource

T = TypeVar("T")


def _output_path(path: AnyPath, sources: Iterable[Path]) -> Path:
    """Make `path` absolute. Raises `ValueError` if writing there would replace a source, or change a zarr source."""
    target = Path(absolute(path))
    for source in sources:
        resolved = source.resolve()
        if resolved.is_relative_to(target) or (target.is_relative_to(resolved) and _is_zarr_group(source)):
            raise ValueError(
                f"got the output {target}, expected one that neither holds nor lies in the source {source}"
            )
    return target


def _is_zarr_group(folder: Path) -> bool:
    return (folder / "zarr.json").exists() or (folder / ".zgroup").exists()


@contextlib.contextmanager
def new_store(path: AnyPath, sources: Iterable[Path], overwrite: bool, **options: Any) -> Iterator[ReplayBuffer]:
    """Yield a buffer to fill. Its store moves to `path` if the `with` block raises nothing, and is removed otherwise.

    `sources` are the inputs, which the output must not harm. `options` are passed to `ReplayBuffer`.
    """
    target = _output_path(path, sources)
    if is_store(str(target)) and not overwrite:
        raise StoreExistsError(f"there is a store at {target} already; overwrite=True replaces it")
    with scratch_beside(str(target)) as folder:
        with ReplayBuffer(folder, mode="x", **options) as buf:
            yield buf
            target_exists = target.exists()
            if target_exists:  # a snapshot can replace a store safely, and refuses to replace anything else
                buf.snapshot(target, overwrite=overwrite, verify=False)
        if not target_exists:
            os.rename(folder, target)
            files.sync(str(target.parent))


@contextlib.contextmanager
def new_file(
    path: AnyPath, sources: Iterable[Path], overwrite: bool, folder_marker: str | None = None
) -> Iterator[Path]:
    """Yield a temporary path for a file or a folder, which moves to `path` if the `with` block raises nothing.

    `sources` are the inputs, which the output must not harm. An empty folder at `path` is always replaced. Any other
    folder needs `overwrite`, and must also have `folder_marker` in it, which shows that it is an output of this kind.
    """
    target = _output_path(path, sources)
    is_folder = target.is_dir()
    is_empty_folder = is_folder and not any(target.iterdir())
    if is_folder and not is_empty_folder and not (folder_marker and (target / folder_marker).exists()):
        raise FileExistsError(f"{target} is a folder that holds something else, so it is not replaced")
    if not overwrite and target.exists() and not is_empty_folder:
        raise FileExistsError(f"{target} exists already; overwrite=True replaces it")
    with scratch_beside(str(target)) as folder:
        made = Path(folder, target.name)
        yield made
        contents = list(made.rglob("*")) if made.is_dir() else []
        for entry in (made, *contents):
            files.sync(str(entry))
        if target.is_dir() or (made.is_dir() and target.exists()):
            # One rename can replace only a file by a file. The old output is removed with the scratch folder.
            target.rename(f"{folder}-old")
        made.replace(target)
        files.sync(str(target.parent))


def retry_on_snapshots(sources: Sequence[StepSource], near: AnyPath, work: Callable[[Sequence[StepSource]], T]) -> T:
    """Return `work(sources)`. If steps that it needs expire or lose a field meanwhile, run it again on snapshots.

    The snapshots are temporary, and are made beside the path `near`.
    """
    near = absolute(near)
    schemas = [buffer_of(source).schema for source in sources]
    try:
        return work(sources)
    except NotLiveError:
        pass
    except (SchemaError, KeyError):
        if schemas == [buffer_of(source).schema for source in sources]:
            raise
    with scratch_beside(near) as folder, contextlib.ExitStack() as stack:
        frozen = []
        for at, source in enumerate(sources):
            buffer_of(source).snapshot(f"{folder}/{at}", verify=False)
            snapshot = stack.enter_context(ReplayBuffer(f"{folder}/{at}", mode="r"))
            frozen.append(Internals(source).same_episodes_of(snapshot))
        return work(frozen)
