"""The format of DQN Replay: Dopamine's checkpoints, each a ring buffer of single frames in gzipped .npy files."""

import gzip
import re
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ..bulk.blocks import Block
from ..errors import DatasetError
from ..schema.field import Array
from .arrays import apply_time_limit, read_arrays
from .npz import npy_column
from .source import Options, Source, SourceArray

_FILE_NAME = re.compile(r"(\$store\$_.+|add_count|invalid_range)_ckpt\.(\d+)\.gz")
_RING_PREFIX = "$store$_"  # of the files that have a row for each slot of the ring
_NEEDED = ("$store$_observation", "$store$_action", "$store$_reward", "$store$_terminal", "add_count")
_PADDING = 3  # the number of all-zero steps that Dopamine puts before each episode, for its stacks of 4 frames


def detect(path: Path) -> bool:
    """Whether `path` is a file of a checkpoint, or a folder that has one."""
    return bool(_checkpoints(path))


def _checkpoints(path: Path) -> dict[int, dict[str, Path]]:
    """The files of each checkpoint, by its number and their names. If `path` is a file, only its checkpoint counts."""
    folder = path if path.is_dir() else path.parent
    found: dict[int, dict[str, Path]] = {}
    for file in sorted(folder.glob("*_ckpt.*.gz")):
        if match := _FILE_NAME.fullmatch(file.name):
            found.setdefault(int(match[2]), {})[match[1]] = file
    return {
        number: files
        for number, files in sorted(found.items())
        if path.is_dir() or any(file.name == path.name for file in files.values())
    }


def read(path: Path, options: Options, stack: ExitStack) -> Source:
    """Open the checkpoints that `options` names, or else all of them, which must then not overlap."""
    found = _checkpoints(path)
    spans = {}
    for number in found if options.checkpoints is None else options.checkpoints:
        if missing := [f"{name}_ckpt.{number}.gz" for name in _NEEDED if name not in found.get(number, {})]:
            raise DatasetError(f"the files {missing} are missing; checkpoints= picks among {list(found)}")
        spans[number] = _span(found[number], options)
    if options.checkpoints is None:
        for earlier, later in pairwise(spans):
            if spans[later].start < spans[earlier].stop:
                raise DatasetError(
                    f"its checkpoints {earlier} and {later} may hold the same steps: name those to import with "
                    "checkpoints="
                )

    def blocks() -> Iterator[Block]:
        for number, span in spans.items():
            with ExitStack() as opened:
                columns = {
                    name.removeprefix(_RING_PREFIX): _oldest_first(_open(file, options, opened), span)
                    for name, file in found[number].items()
                    if name.startswith(_RING_PREFIX)
                }
                # The padding must not count towards a time limit, so that is applied afterwards.
                padded = read_arrays(columns, replace(options, episode_length=None), marks_all_ends=True)
                steps_in_episode = 0
                for block in _without_padding(padded.blocks):
                    if options.episode_length and len(block.last):
                        steps_in_episode = apply_time_limit(*block, steps_in_episode, options.episode_length)
                    yield block

    return Source(blocks(), sum(map(len, spans.values())), derive_next=True)


def _open(path: Path, options: Options, stack: ExitStack) -> SourceArray:
    file: Any = stack.enter_context(gzip.open(path))  # noqa: SIM115
    return npy_column(path.name, file, options.trust)


def _span(files: dict[str, Path], options: Options) -> range:
    """The steps that a checkpoint holds, numbered from the start of the run."""
    with ExitStack() as opened:
        added = int(_open(files["add_count"], options, opened).read(0, 1).item())
        capacity = _open(files["$store$_terminal"], options, opened).shape[0]
    return range(max(0, added - capacity), added)


def _oldest_first(ring: SourceArray, span: range) -> SourceArray:
    """The rows of a ring buffer that holds the steps `span`, in the order in which they were added."""

    def read(lo: int, hi: int) -> Array:
        capacity = ring.shape[0]
        slot = (span.start + lo) % capacity
        rows = ring.read(slot, min(slot + hi - lo, capacity))
        wrapped = hi - lo - len(rows)
        return np.concatenate([rows, ring.read(0, wrapped)]) if wrapped else rows

    return SourceArray((min(len(span), ring.shape[0]), *ring.shape[1:]), ring.itemsize, read)


def _without_padding(blocks: Iterator[Block]) -> Iterator[Block]:
    """Drop the first `_PADDING` steps of each episode, if they are all zero."""
    undecided: Block | None = None  # all-zero steps at the end of a block, too few to tell whether they are padding
    starts_episode = True  # whether the next block does, once `undecided` is put before it
    for block in blocks:
        if undecided is not None:
            block = _joined(undecided, block)
            undecided = None
        starts = np.flatnonzero(np.append(starts_episode, block.last[:-1])).tolist()
        starts_episode = bool(block.last[-1])
        keep = np.ones(len(block.last), bool)
        for at in starts:
            first_steps = block.cut(slice(at, at + _PADDING))
            if any(rows.any() for rows in first_steps.fields.values()):
                continue
            if len(first_steps.last) == _PADDING:
                keep[at : at + _PADDING] = False
            elif not first_steps.last.any():
                keep[at:] = False
                undecided = first_steps
                starts_episode = True
        yield block if keep.all() else block.cut(keep)


def _joined(first: Block, second: Block) -> Block:
    fields = {name: np.concatenate([first.fields[name], rows]) for name, rows in second.fields.items()}
    return Block(fields, np.append(first.last, second.last))
