"""Importing: from whatever is at a path to a store."""

import contextlib
import json
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from .._util.paths import AnyPath, local_text
from .._util.progress import bar
from ..buffer import ReplayBuffer
from ..bulk.blocks import Block
from ..bulk.output import new_store
from ..errors import DatasetError, SchemaError
from ..schema.field import nest, whole_number
from . import classic, d4rl, diffusion, dqn, minari, npz, parquet
from .arrays import FLAGS
from .source import Options, Source, check_text

READERS = {
    "minari": minari,
    "diffusion-policy": diffusion,
    "dqn-replay": dqn,
    "d4rl": d4rl,
    "parquet": parquet,
    "npz": npz,
    "classic": classic,
}


def import_dataset(
    source: AnyPath,
    path: AnyPath,
    *,
    format: str | None = None,
    schema: Mapping[str, Any] | None = None,
    capacity: int | None = None,
    split: int | None = None,
    rename: Mapping[str, str] | None = None,
    exclude: str | Iterable[str] = (),
    last_step: Literal["repeat", "drop", "no-next-obs"] = "repeat",
    episode_length: int | None = None,
    checkpoints: int | Sequence[int] | None = None,
    fill_missing: bool = False,
    trust: bool = False,
    overwrite: bool = False,
    progress: bool | None = None,
) -> ReplayBuffer:
    """Make a new store from a dataset. It appears only once it is complete.

    Parameters
    ----------
    source : str or path
        The dataset's file or folder.
    path : str or path
        Where to put the new store.
    format : str, optional
        "minari", "diffusion-policy", "dqn-replay", "d4rl", "parquet", "npz" or "classic". By default it is detected.
    schema : dict, optional
        A `Field` for some of the new store's fields.
    capacity : int, optional
        The new store's capacity. By default it keeps all steps.
    split : int, optional
        The number of steps in a chunk of the new store.
    rename : dict of str, optional
        The name of the field for some of the source's arrays or groups.
    exclude : str or iterable of str
        The source's arrays or groups to leave out.
    last_step : {"repeat", "drop", "no-next-obs"}
        What to do with the last step of an episode, if the source has no next observations: repeat its `obs` as its
        `next_obs`, drop it, or make no `next_obs` for any step.
    episode_length : int, optional
        The time limit of a source that does not mark time-outs.
    checkpoints : int or sequence of int, optional
        The checkpoints to read from a DQN Replay dataset.
    fill_missing : bool
        Whether to read the missing chunks of a zarr dataset as its fill value.
    trust : bool
        Whether to let pickles run code.
    overwrite : bool
        Whether to replace a store that is at `path`.
    progress : bool or None
        Whether to show a progress bar. None shows one only on a terminal.

    Returns
    -------
    ReplayBuffer
        The new store, open for writing.

    Raises
    ------
    StoreExistsError
        If there is a store at `path`, and `overwrite` is false.
    DatasetError
        If the dataset is in no known format, or is ambiguous or damaged.
    FileNotFoundError
        If there is nothing at `source`.
    """
    if last_step not in ("repeat", "drop", "no-next-obs"):
        raise ValueError(f"got last_step={last_step!r}, expected 'repeat', 'drop' or 'no-next-obs'")
    options = Options(
        dict(rename or {}),
        [exclude] if isinstance(exclude, str) else list(exclude),
        trust,
        None if episode_length is None else whole_number(episode_length, "episode_length"),
        [checkpoints] if isinstance(checkpoints, int) else checkpoints,
        fill_missing,
    )
    local_text(path)  # before the source is read
    origin, format = detect(Path(local_text(source)).expanduser(), format)
    with contextlib.ExitStack() as stack:
        with _blaming(origin):
            found: Source = READERS[format].read(origin, options, stack)
        blocks = _blamed(origin, found.blocks)
        if found.derive_next and last_step != "no-next-obs":
            blocks = _with_next_obs(blocks, drop=last_step == "drop")
        if (first := next(blocks, None)) is None and found.ends is None:
            raise DatasetError(f"cannot import {origin}: it has no steps")
        ends = [name for name in FLAGS if first and name in first.fields] if found.ends is None else found.ends
        buf = stack.enter_context(
            new_store(path, [origin], overwrite, schema=schema, capacity=capacity, split=split, ends=ends)
        )
        advance = stack.enter_context(bar("Importing", found.total, progress))
        writer, block = buf.vector_writer(1), first
        del first
        while block is not None:
            try:
                writer.extend(nest(block.fields), np.zeros(len(block.last), int), ended=block.last)
            except SchemaError as error:
                raise DatasetError(
                    f"cannot import {origin}, from step {buf.stop}: {error}; see schema=, rename=, exclude="
                ) from None
            advance(len(block.last))
            block = next(blocks, None)
        _annotate(buf, found.attrs)
    return ReplayBuffer(path, mode="r+")


def detect(source: Path, format: str | None) -> tuple[Path, str]:
    if format is not None and format not in READERS:
        raise ValueError(f"got format={format!r}, expected one of {list(READERS)}")
    if not source.exists():
        raise FileNotFoundError(f"there is no dataset at {source}")
    if (source / "_mmreplay").exists():
        raise DatasetError(f"{source} is a mmreplay store already: open it, or copy it")

    def kind(path: Path) -> str | None:
        with _blaming(path):
            return next((name for name in ([format] if format else READERS) if READERS[name].detect(path)), None)

    if found := kind(source):
        return source, found
    if source.is_file() and format:
        return source, format
    entries = sorted(entry for entry in source.iterdir() if not entry.name.startswith(".")) if source.is_dir() else []
    inside = [(entry, found) for entry in entries if (found := kind(entry))]
    if len(inside) > 1:
        raise DatasetError(f"{source} holds several datasets, {[path.name for path, _ in inside[:5]]}: pass one's path")
    if not inside:
        raise DatasetError(
            f"{source} is in no known format, or is cut short: expected one of {list(READERS)} (format=)"
        )
    return inside[0]


@contextlib.contextmanager
def _blaming(source: Path) -> Iterator[None]:
    """Libraries raise all sorts of errors on a damaged file, and few name it."""
    try:
        yield
    except DatasetError as error:
        raise DatasetError(f"cannot import {source}: {error}") from None
    except (ImportError, PermissionError, Warning):
        raise
    except Exception as error:
        raise DatasetError(
            f"cannot import {source}: it is damaged or cut short ({type(error).__name__}: {error})"
        ) from error


def _blamed(source: Path, blocks: Iterator[Block]) -> Iterator[Block]:
    with _blaming(source):
        for block in blocks:
            for name, rows in block.fields.items():
                check_text(name, rows)
            if len(block.last):
                yield block


def _with_next_obs(blocks: Iterator[Block], *, drop: bool) -> Iterator[Block]:
    """Each step's `next_obs` is the `obs` after it in its own episode."""
    blocks = _looking_ahead(blocks)
    if not drop:
        yield from blocks
        return
    for block, following in _pairs(blocks):
        # The step before a dropped one ends the episode in its place. It did not terminate, so it is truncated.
        before = np.append(block.last[1:], following is not None and following.last[0]) & ~block.last
        yield Block({**block.fields, "truncated": before}, before).cut(~block.last)


def _looking_ahead(blocks: Iterator[Block]) -> Iterator[Block]:
    for block, following in _pairs(blocks):
        for name in [name for name in block.fields if name.split("/")[0] == "obs"]:
            obs = block.fields[name]
            after = np.concatenate(
                [obs[1:], obs[-1:] if following is None or block.last[-1] else following.fields[name][:1]]
            )
            after[block.last] = obs[block.last]
            block.fields[f"next_{name}"] = after
        yield block


def _pairs(blocks: Iterator[Block]) -> Iterator[tuple[Block, Block | None]]:
    block = next(blocks, None)
    while block is not None:
        yield block, (following := next(blocks, None))
        block = following


def _annotate(buf: ReplayBuffer, attrs: dict[str, Any]) -> None:
    notes, room = {}, 1 << 19
    for name, value in attrs.items():
        with contextlib.suppress(ValueError, TypeError):
            if (size := len(json.dumps({name: value}, allow_nan=False))) < room and name not in ("start", "stop"):
                notes[name], room = value, room - size
    if left := attrs.keys() - notes.keys():
        warnings.warn(f"the metadata {sorted(left)} does not fit in the store's notes, and is left out", stacklevel=3)
    if notes:
        buf.attrs.update(notes)
