"""Importing a dataset: finding its format, and writing its steps to a new store."""

import contextlib
import dataclasses
import json
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from .._util.paths import AnyPath, local_text
from .._util.progress import bar
from ..attrs import MAX_BYTES
from ..buffer import ReplayBuffer
from ..bulk.blocks import Block
from ..bulk.output import new_store
from ..errors import DatasetError, SchemaError
from ..schema.field import BOOKKEEPING, Array, Field, completed, declare, nest, select, spread, whole_number
from ..schema.jpeg import JPEG
from ..schema.jpeg_rows import decoded_files, takes_files_of
from ..schema.meanings import find_reward
from ..store.zarr_json import RESERVED_ATTRS
from .formats import FORMATS
from .source import FLAGS, Options, check_text, top_level

READERS = {format.name: format.reader for format in FORMATS}
"""The module that reads each format, in the order of detection."""
_METADATA_BYTES = MAX_BYTES // 2  # the other half stays free for the user's own notes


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
    """Make a new store from a dataset. The store appears only once it is complete.

    Parameters
    ----------
    source : str or path
        The dataset's file or folder, or a folder that holds one dataset.
    path : str or path
        Where to put the new store.
    format : str, optional
        "minari", "diffusion-policy", "dqn-replay", "d4rl", "parquet", "npz" or "classic". By default it is detected.
    schema : dict, optional
        A `Field` for some of the new store's fields, by their new names.
    capacity : int, optional
        The new store's capacity. By default it keeps all steps.
    split : int, optional
        The number of steps in a chunk of the new store.
    rename : dict of str, optional
        The field name to give to some of the source's arrays or groups, by the source's names for them.
    exclude : str or iterable of str
        The source's arrays or groups to leave out.
    last_step : {"repeat", "drop", "no-next-obs"}
        What to do with the last step of an episode, if the source has no next observations: repeat its `obs` as its
        `next_obs`, drop it, or make no `next_obs` for any step.
    episode_length : int, optional
        The time limit of a source that does not mark time-outs.
    checkpoints : int or sequence of int, optional
        The checkpoints to read from a DQN Replay dataset. By default, all.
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
        If the dataset is in no known format, is ambiguous or damaged, or does not fit `schema`.
    FileNotFoundError
        If there is nothing at `source`.
    ValueError
        If `format` or `last_step` is unknown, or the new store would replace the source.
    ImportError
        If the format needs a package that is not installed.

    Warns
    -----
    UserWarning
        If some of the dataset's metadata cannot be kept in the store's notes.
    """
    if last_step not in ("repeat", "drop", "no-next-obs"):
        raise ValueError(f"got last_step={last_step!r}, expected 'repeat', 'drop' or 'no-next-obs'")
    options = Options(
        rename=dict(rename or {}),
        exclude=[exclude] if isinstance(exclude, str) else list(exclude),
        trust=trust,
        episode_length=None if episode_length is None else whole_number(episode_length, "episode_length"),
        checkpoints=[checkpoints] if isinstance(checkpoints, int | np.integer) else checkpoints,
        fill_missing=fill_missing,
    )
    local_text(path)  # refuses a URL now, before any time is spent on reading the source
    origin, format = _find_dataset(Path(local_text(source)).expanduser(), format)
    with contextlib.ExitStack() as stack:
        with _as_dataset_errors(origin):
            dataset = READERS[format].read(origin, options, stack)
        blocks = _checked(origin, dataset.blocks)
        if dataset.derive_next and last_step != "no-next-obs":
            blocks = _with_next_obs(blocks)
            if last_step == "drop":
                blocks = _without_last_steps(blocks)
        block = next(blocks, None)
        ends = dataset.ends
        if ends is None:
            if block is None:
                raise DatasetError(f"cannot import {origin}: it has no steps")
            ends = [name for name in FLAGS if name in block.fields]
        declared = _with_reward_dtypes(declare(schema or {}), block.fields if block else {})
        declared |= {name: completed(name, declared.get(name, field), field) for name, field in dataset.schema.items()}
        to_decode = {
            name: field
            for name, field in dataset.schema.items()
            if field.codec == JPEG and not takes_files_of(declared[name], field)
        }
        buf = stack.enter_context(
            new_store(path, [origin], overwrite, schema=declared, capacity=capacity, split=split, ends=ends)
        )
        advance = stack.enter_context(bar("Importing", dataset.total, progress))
        writer = buf.vector_writer(1)  # only a vector writer can end episodes within a block where no flag is set
        while block is not None:
            try:
                pixels = {name: decoded_files(name, field, block.fields[name]) for name, field in to_decode.items()}
                writer.extend(nest(block.fields | pixels), np.zeros(len(block.last), int), ended=block.last)
            except SchemaError as error:
                raise DatasetError(
                    f"cannot import {origin}, from step {buf.stop}: {error}; see schema=, rename=, exclude="
                ) from None
            advance(len(block.last))
            block = next(blocks, None)
        _add_notes(buf, dataset.attrs)
    return ReplayBuffer(path, mode="r+")


def _with_reward_dtypes(declared: dict[str, Field], rows: dict[str, Array]) -> dict[str, Field]:
    """Declare the dtypes of integer rewards. A dataset has them on purpose, so the store need not warn of them."""
    declared, reward = spread(declared, rows), find_reward(rows)
    for name in select(rows, reward) if reward else ():
        field = declared.get(name, Field())
        if field.dtype is None and rows[name].dtype.kind in "biu":
            declared[name] = dataclasses.replace(field, dtype=rows[name].dtype)
    return declared


def _find_dataset(source: Path, format: str | None) -> tuple[Path, str]:
    """Return the path and the format of the dataset that is at `source`, or else directly inside it."""
    if format is not None and format not in READERS:
        raise ValueError(f"got format={format!r}, expected one of {list(READERS)}")
    if not source.exists():
        raise FileNotFoundError(f"there is no dataset at {source}")
    if (source / BOOKKEEPING).exists():
        raise DatasetError(f"{source} is a mmreplay store already: open it, or copy it")
    candidates = [format] if format else list(READERS)
    if detected := _detect(source, candidates):
        return source, detected
    if source.is_file() and format:
        return source, format  # its reader can say what is wrong with it
    entries = sorted(entry for entry in source.iterdir() if not entry.name.startswith(".")) if source.is_dir() else []
    inside = []
    for entry in entries:
        if detected := _detect(entry, candidates):
            inside.append((entry, detected))
    if len(inside) > 1:
        names = [entry.name for entry, _ in inside[:5]]
        raise DatasetError(f"{source} holds several datasets, {names}: pass the path of one")
    if not inside:
        raise DatasetError(
            f"{source} is in no known format, or is cut short: expected one of {list(READERS)} (format=)"
        )
    return inside[0]


def _detect(path: Path, formats: list[str]) -> str | None:
    """The first of `formats` that `path` seems to be in, or None."""
    with _as_dataset_errors(path):
        return next((name for name in formats if READERS[name].detect(path)), None)


@contextlib.contextmanager
def _as_dataset_errors(source: Path) -> Iterator[None]:
    """Turn an error in reading `source` into a `DatasetError` that names it, unless the dataset is not the cause.

    Libraries raise all sorts of errors on a damaged file, and few of those name the file.
    """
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


def _checked(source: Path, blocks: Iterator[Block]) -> Iterator[Block]:
    """Yield the blocks that are not empty. Invalid text and errors in reading them raise `DatasetError`."""
    with _as_dataset_errors(source):
        for block in blocks:
            for name, rows in block.fields.items():
                check_text(name, rows)
            if len(block.last):
                yield block


def _with_next_obs(blocks: Iterator[Block]) -> Iterator[Block]:
    """Give each step the next step's `obs` as its `next_obs`. The last step of an episode gets its own `obs`."""
    for block, following in _with_following(blocks):
        for name in [name for name in block.fields if top_level(name) == "obs"]:
            obs = block.fields[name]
            if following is None or block.last[-1]:
                next_obs = np.concatenate([obs[1:], obs[-1:]])
            else:
                next_obs = np.concatenate([obs[1:], following.fields[name][:1]])
            next_obs[block.last] = obs[block.last]
            block.fields[f"next_{name}"] = next_obs
        yield block


def _without_last_steps(blocks: Iterator[Block]) -> Iterator[Block]:
    """Drop the last step of each episode. The step before it did not terminate, so it becomes a truncated last step."""
    for block, following in _with_following(blocks):
        next_is_last = np.append(block.last[1:], following is not None and following.last[0])
        new_last = next_is_last & ~block.last
        yield Block({**block.fields, "truncated": new_last}, new_last).cut(~block.last)


def _with_following(blocks: Iterator[Block]) -> Iterator[tuple[Block, Block | None]]:
    """Yield each block together with the one after it, which is None at the end."""
    block = next(blocks, None)
    while block is not None:
        following = next(blocks, None)
        yield block, following
        block = following


def _add_notes(buf: ReplayBuffer, metadata: dict[str, Any]) -> None:
    """Add the dataset's metadata to the notes. Warn of entries that are too large, not JSON, or of a reserved name."""
    notes = {}
    room = _METADATA_BYTES
    for name, value in metadata.items():
        try:
            size = len(json.dumps({name: value}, allow_nan=False))
        except (ValueError, TypeError):
            continue
        if size < room and name not in RESERVED_ATTRS:
            notes[name] = value
            room -= size
    if left_out := sorted(metadata.keys() - notes.keys()):
        warnings.warn(f"the metadata {left_out} does not fit in the store's notes, and is left out", stacklevel=3)
    if notes:
        buf.attrs.update(notes)
