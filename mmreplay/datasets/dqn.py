"""DQN Replay: Dopamine's checkpoints, each a ring of single frames in gzipped .npy files."""

import gzip
import re
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ..bulk.blocks import Block
from ..errors import DatasetError
from ..schema.field import Array
from .arrays import read_table
from .npz import stream
from .source import Column, Options, Source

_FILE = re.compile(r"(\$store\$_.+|add_count|invalid_range)_ckpt\.(\d+)\.gz")
_NEEDED = ("$store$_observation", "$store$_action", "$store$_reward", "$store$_terminal", "add_count")
_PADDING = 3  # the all-zero steps that Dopamine puts before each episode, for its stacks of 4


def _checkpoints(path: Path) -> dict[int, dict[str, Path]]:
    found: dict[int, dict[str, Path]] = {}
    for file in sorted((path if path.is_dir() else path.parent).glob("*_ckpt.*.gz")):
        if match := _FILE.fullmatch(file.name):
            found.setdefault(int(match[2]), {})[match[1]] = file
    return {
        k: files for k, files in sorted(found.items()) if path.is_dir() or path.name in {f.name for f in files.values()}
    }


def detect(path: Path) -> bool:
    return bool(_checkpoints(path))


def _open(file: Path, options: Options, stack: ExitStack) -> Column:
    opener: Any = lambda: stack.enter_context(gzip.open(file))  # noqa: E731, SIM115
    return stream(file.name, opener, options.trust)


def read(path: Path, options: Options, stack: ExitStack) -> Source:
    found, spans = _checkpoints(path), {}
    for k in found if options.checkpoints is None else options.checkpoints:
        if missing := [f"{name}_ckpt.{k}.gz" for name in _NEEDED if name not in found.get(k, {})]:
            raise DatasetError(f"the files {missing} are missing; checkpoints= picks among {list(found)}")
        with ExitStack() as own:
            count = int(_open(found[k]["add_count"], options, own).read(0, 1).item())
            spans[k] = range(max(0, count - _open(found[k]["$store$_terminal"], options, own).shape[0]), count)
    for a, b in pairwise(spans) if options.checkpoints is None else ():
        if spans[b].start < spans[a].stop:
            raise DatasetError(
                f"its checkpoints {a} and {b} may hold the same steps: name those to import with checkpoints="
            )

    def blocks() -> Iterator[Block]:
        for k, span in spans.items():
            with ExitStack() as own:
                stored = {
                    name.removeprefix("$store$_"): file for name, file in found[k].items() if name.startswith("$")
                }
                columns = {name: _in_order(_open(file, options, own), span) for name, file in stored.items()}
                yield from _unpadded(read_table(columns, options, endless=True).blocks)

    return Source(blocks(), sum(map(len, spans.values())), derive_next=True)


def _in_order(ring: Column, span: range) -> Column:
    def read(lo: int, hi: int) -> Array:
        at, size = (span.start + lo) % ring.shape[0], hi - lo
        head = ring.read(at, min(at + size, ring.shape[0]))
        return head if len(head) == size else np.concatenate([head, ring.read(0, size - len(head))])

    return Column((min(len(span), ring.shape[0]), *ring.shape[1:]), ring.itemsize, read)


def _unpadded(blocks: Iterator[Block]) -> Iterator[Block]:
    held: Block | None = None
    starts_episode = True
    for block in blocks:
        if held is not None:
            block = Block(
                {k: np.concatenate([held.fields[k], v]) for k, v in block.fields.items()},
                np.append(held.last, block.last),
            )
        starts = np.flatnonzero(np.append(starts_episode, block.last[:-1])).tolist()
        keep, held, starts_episode = np.ones(len(block.last), bool), None, bool(block.last[-1])
        for at in starts:
            some = block.cut(slice(at, at + _PADDING))
            if not any(rows.any() for rows in some.fields.values()):
                if len(some.last) == _PADDING:
                    keep[at : at + _PADDING] = False
                elif not some.last.any():  # too near the block's end to tell
                    keep[at:], held, starts_episode = False, some, True
        yield block if keep.all() else block.cut(keep)
