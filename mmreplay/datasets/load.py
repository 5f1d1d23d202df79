"""Importing a dataset into a new store."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from .._util.arguments import whole_number
from .._util.paths import AnyPath, local_text
from .._util.progress import bar
from .._util.warn import warn
from ..attrs import MAX_BYTES
from ..buffer import ReplayBuffer
from ..bulk.output import new_store
from ..errors import DatasetError, SchemaError
from ..schema.field import declare
from ..schema.names import nest
from ..store.zarr_json import RESERVED_ATTRS
from .finding import find_dataset, noting_lfs_pointers, raise_if_other_format
from .formats import READERS
from .reading.conversion import Conversion
from .reading.files import explained
from .reading.names import require_known_names
from .reading.object_source import object_source
from .reading.options import Options
from .reading.source import Source, SourceBlock

_METADATA_BYTES = MAX_BYTES // 2  # the other half stays free for the user's own notes


def import_dataset(
    source: Any,
    path: AnyPath,
    *,
    format: str | None = None,
    schema: Mapping[str, Any] | None = None,
    capacity: int | None = None,
    split: int | None = None,
    rename: Mapping[str, str] | None = None,
    exclude: str | Iterable[str] = (),
    join: Mapping[str, str | Iterable[str]] | None = None,
    episodes: int | Iterable[int] | None = None,
    episode_column: str | Iterable[str] = (),
    ends: str | Iterable[str] | None = None,
    alignment: Literal["step", "final-obs", "action-before", "reward-before", "reset-row"] | None = None,
    axes: Literal["step", "episode-step", "env-step", "step-env"] | None = None,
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
    source : str, path or object
        The dataset's file or folder, or a folder that holds one dataset. Or a table of Arrow, pandas, polars, DuckDB or
        Hugging Face's `datasets`, a dict of arrays, or a list of steps or of trajectories.
    path : str or path
        Where to put the new store.
    format : str, optional
        One of the formats in docs/datasets.md, such as "lerobot", "rlds" or "csv". By default it is detected.
    schema : dict, optional
        A `Field` for some of the new store's fields, by their new names.
    capacity : int, optional
        The new store's capacity. By default it keeps all steps.
    split : int, optional
        The number of steps in a chunk of the new store.
    rename : dict of str, optional
        The name to give to some of the source's arrays, groups or labels, by the source's names for them.
    exclude : str or iterable of str
        The source's arrays, groups or labels to leave out.
    join : dict, optional
        For a new field, the columns to put side by side in it: a list of names, or a pattern such as "obs_*".
    episodes : int or iterable of int, optional
        The numbers of the episodes to import, in a format that numbers them. By default, all.
    episode_column : str or iterable of str
        The columns that say which episode a row is from. By default, one with a usual name is looked for.
    ends : str or iterable of str, optional
        The flags that end episodes. No other sign of an end is then looked for.
    alignment : {"step", "final-obs", "action-before", "reward-before", "reset-row"}, optional
        Which values share a row. By default the format or the data shows it.
    axes : {"step", "episode-step", "env-step", "step-env"}, optional
        What the leading axes of the arrays run over. By default their shapes show it.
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
        If the dataset is in no known format, is ambiguous or damaged, or does not fit `schema` or another option.
    FileNotFoundError
        If there is nothing at `source`.
    ValueError
        If an option has an unknown value, or the new store would replace the source.
    ImportError
        If the format needs a package that is not installed.

    Warns
    -----
    ReplayWarning
        If something is left out, or the layout is in doubt.
    """
    options = reading_options(
        rename=rename,
        exclude=exclude,
        join=join,
        episodes=episodes,
        episode_column=episode_column,
        ends=ends,
        alignment=alignment,
        axes=axes,
        last_step=last_step,
        episode_length=episode_length,
        checkpoints=checkpoints,
        fill_missing=fill_missing,
        trust=trust,
    )
    local_text(path)  # refuses a URL now, before any time is spent on reading the source
    with noting_lfs_pointers(source), contextlib.ExitStack() as stack:
        name, file, _, conversion = open_dataset(source, format, options, schema or {}, stack)
        settings = {"schema": conversion.schema, "capacity": capacity, "split": split, "ends": conversion.flags}
        buf = stack.enter_context(new_store(path, [file] if file else [], overwrite, **settings))
        advance = stack.enter_context(bar("Importing", conversion.source.total, progress))
        writer = buf.vector_writer(1)  # only a vector writer can end episodes within a block where no flag is set
        for block in _reading(name, conversion.blocks):
            try:
                steps = nest(conversion.naming.stored(block.fields))
                ids = writer.extend(steps, np.zeros(len(block.last), int), ended=block.last)
            except SchemaError as error:
                raise DatasetError(
                    f"cannot import {name}, from step {buf.stop}: {error}; see schema=, rename=, exclude="
                ) from None
            with explained(f"cannot import {name}: ", damage=False):
                conversion.labeller.label(buf, block, ids, conversion.flags)
            advance(len(block.last))
        with explained(f"cannot import {name}: "):
            require_known_names(options)
        _add_notes(buf, conversion.source.attrs)
    return ReplayBuffer(path, mode="r+")


def reading_options(**given: Any) -> Options:
    """Check the arguments of `import_dataset` that affect reading. None stands for the default."""

    def as_list(names: Any) -> list[Any]:
        return [names] if isinstance(names, str | int | np.integer) else list(names)

    given = {name: value for name, value in given.items() if value is not None}
    for name in given.keys() & {"exclude", "episode_column", "ends", "checkpoints", "episodes"}:
        if not isinstance(given[name], range):  # which may be very long
            given[name] = as_list(given[name])
    if isinstance(given.get("episodes"), list):
        given["episodes"] = [whole_number(number, "episodes", 0) for number in given["episodes"]]
    if "episode_length" in given:
        given["episode_length"] = whole_number(given["episode_length"], "episode_length")
    given["rename"] = dict(given.get("rename", ()))
    given["join"] = {field: as_list(names) for field, names in dict(given.get("join", ())).items()}
    return Options(**given)


class Opened(NamedTuple):
    """A dataset whose first rows have been read."""

    name: str
    """What messages call it."""
    path: Path | None
    """None for an object in memory."""
    format: str
    conversion: Conversion


def open_dataset(
    source: Any, format: str | None, options: Options, schema: Mapping[str, Any], stack: contextlib.ExitStack
) -> Opened:
    """Find the dataset's format and layout. Its files stay open until `stack` closes."""
    declared = declare(schema)
    if not isinstance(source, str | os.PathLike):
        if format is not None:
            raise ValueError(f"got format={format!r} for a {type(source).__name__}, expected it only for a path")
        name = f"the {type(source).__name__}"

        def open_object(_: contextlib.ExitStack) -> Source:
            return object_source(Path(), [Path()], lambda _: source, options)

        with explained(f"cannot import {name}: "):
            conversion = Conversion(open_object, options, declared, stack)
        return Opened(name, None, "an object", conversion)

    path, found = find_dataset(Path(local_text(source)).expanduser(), format)

    def open_source(files: contextlib.ExitStack) -> Source:
        return READERS[found].read(path, options, files)

    try:
        with explained(f"cannot import {path}: "):
            return Opened(str(path), path, found, Conversion(open_source, options, declared, stack))
    except DatasetError:
        if format and not READERS[format].detect(path):
            raise_if_other_format(path, format)
        raise


def _reading(name: str, blocks: Iterator[SourceBlock]) -> Iterator[SourceBlock]:
    """Pass the blocks on. Errors in reading them name the dataset, but errors in storing them do not come here."""
    with explained(f"cannot import {name}: "):
        yield from blocks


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
        warn(f"the metadata {left_out} does not fit in the store's notes, and is left out")
    if notes:
        buf.attrs.update(notes)
