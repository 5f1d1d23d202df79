"""The format of DQN Replay: Dopamine's checkpoints, each a ring buffer of single frames in gzipped .npy files."""

import gzip
import re
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ..classic._pickles import unpickle
from ..errors import DatasetError
from .reading.arrays import oldest_first, read_run
from .reading.blocks import joined_blocks
from .reading.files import within
from .reading.npy import open_npy
from .reading.options import Options
from .reading.source import Source, SourceArray, SourceBlock

_FILE_NAME = re.compile(r"(\$store\$_.+|add_count|invalid_range|episode_end_indices)_ckpt\.(\d+)\.gz")
_RING_PREFIX = "$store$_"  # of the files that have a row for each slot of the ring
_NEEDED = ("$store$_observation", "$store$_action", "$store$_reward", "$store$_terminal", "add_count")
_ENDS = "episode_end_indices"  # a pickled set of slots, which newer releases of Dopamine save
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
        _require_no_overlap(spans)
    has_time_outs = any(_ENDS in found[number] for number in spans)

    def blocks() -> Iterator[SourceBlock]:
        for number, span in spans.items():
            with ExitStack() as opened:
                files = {name.removeprefix(_RING_PREFIX): file for name, file in found[number].items()}
                rings = {
                    name: _open(file, options, opened)
                    for name, file in files.items()
                    if file.name.startswith(_RING_PREFIX) and (options.wants(name) or name == "terminal")
                }
                if has_time_outs:
                    rings["truncated"] = _time_outs(files.get(_ENDS), rings["terminal"], options)
                arrays = {name: oldest_first(ring, span) for name, ring in rings.items()}
                rows = map(_with_ends, read_run(arrays, options, origin=f"checkpoint {number}"))
                yield from _without_padding(_from_first_step(rows) if span.start else rows)

    episodes = "where 'terminal' is set or an end is listed, and at the end of each checkpoint"
    return Source(blocks(), sum(map(len, spans.values())), episodes=episodes)


def _require_no_overlap(spans: dict[int, range]) -> None:
    for (earlier, before), (later, after) in pairwise(spans.items()):
        if after.start >= before.stop:
            continue
        # The last checkpoint of a logged run counts only the steps since the ring was last full.
        counts_anew = later == max(spans) and after.start == 0 and after.stop < len(before)
        if not (counts_anew and before.stop % len(before) == 0):
            raise DatasetError(
                f"its checkpoints {earlier} and {later} may hold the same steps: name those to import with checkpoints="
            )


def _open(path: Path, options: Options, stack: ExitStack) -> Any:
    file: Any = stack.enter_context(gzip.open(path))  # noqa: SIM115
    with within(path.name):
        array = open_npy(path.name, file, options.trust)
    if not isinstance(array, SourceArray):
        return array

    def read(lo: int, hi: int) -> Any:
        with within(path.name):
            return array.read(lo, hi)

    return array._replace(read=read)


def _span(files: dict[str, Path], options: Options) -> range:
    """The steps that a checkpoint holds, numbered from the start of the run."""
    with ExitStack() as opened:
        count = _open(files["add_count"], options, opened)
        added = int((count.whole() if isinstance(count, SourceArray) else count).item())
        capacity = _open(files["$store$_terminal"], options, opened).shape[0]
    return range(max(0, added - capacity), added)


def _time_outs(path: Path | None, terminals: SourceArray, options: Options) -> SourceArray:
    """A flag for each slot of the ring, which is set where an episode ended without terminating."""
    flags = np.zeros(terminals.shape[0], bool)
    if path:
        with within(path.name), gzip.open(path) as file:
            flags[list(unpickle(file, options.trust))] = True  # type: ignore[arg-type]
    return SourceArray.of(flags & (terminals.whole() == 0))


def _with_ends(block: SourceBlock) -> SourceBlock:
    rows = block.fields
    return block._replace(last=block.last | (rows["terminal"] != 0) | rows.get("truncated", False))


def _from_first_step(blocks: Iterator[SourceBlock]) -> Iterator[SourceBlock]:
    """Drop the all-zero steps at the start of a ring that has wrapped. They are what is left of some padding."""
    left = _PADDING
    for block in blocks:
        while left and len(block.last):
            if any(rows[:1].any() for rows in block.fields.values()):
                left = 0
            else:
                block, left = block.cut(slice(1, None)), left - 1
        if len(block.last):
            yield block


def _without_padding(blocks: Iterator[SourceBlock]) -> Iterator[SourceBlock]:
    """Drop the first `_PADDING` steps of each episode, if they are all zero."""
    undecided: SourceBlock | None = None  # all-zero steps at the end of a block, too few to tell if they are padding
    starts_episode = True  # whether the next block does, once `undecided` is put before it
    for block in blocks:
        if undecided is not None:
            block = joined_blocks([undecided, block])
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
