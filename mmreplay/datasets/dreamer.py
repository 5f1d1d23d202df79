"""The .npz files of Dreamer, DrQ and ExORL.

Most write a file for each episode, whose first row has a blank action and reward. The official DreamerV3 writes chunks
of a fixed size instead, each named after itself and the next chunk of the same environment.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from . import npz
from .reading.arrays import read_run
from .reading.files import origin_of, within
from .reading.npy import MARKER_ARRAY, names_in, npz_files, open_npz
from .reading.options import Options
from .reading.source import Source, SourceBlock

_CHUNK = re.compile(r"\d{8}T\d{6}F\d+-(?P<own>\w+)-(?P<next>\w+)-(?P<length>\d+)\.npz")


def detect(path: Path) -> bool:
    """Whether `path` is an .npz file with Dreamer's or DrQ's arrays, or a folder of them."""
    names = names_in(path)
    return "reward" in names and bool(names & {"is_first", "discount"}) and MARKER_ARRAY not in names


def read(path: Path, options: Options, stack: ExitStack) -> Source:
    """Open the files. Chunks have a known alignment, and other files have to show theirs."""
    files = npz_files(path)
    chunks = [match for file in files if (match := _CHUNK.fullmatch(file.name))]
    if len(chunks) < len(files):
        return npz.read(path, options, stack)

    def blocks() -> Iterator[SourceBlock]:
        for chain in _chains(chunks):
            for chunk in chain:
                file, length = files[0].with_name(chunk[0]), int(chunk["length"])
                with ExitStack() as opened:
                    with within(origin_of(file, path)):
                        arrays = open_npz(file, opened, options).arrays
                    # Some versions save a chunk at its full size, with whatever was in memory after its rows.
                    arrays = {name: array.part(0, min(length, array.shape[0])) for name, array in arrays.items()}
                    for block in read_run(arrays, options, origin=origin_of(file, path)):
                        yield block if chunk is chain[-1] else block._replace(last=np.zeros_like(block.last))

    return Source(blocks(), breaks="the end of each environment's chunks", alignment="reward-before")


def _chains(chunks: list[re.Match[str]]) -> Iterator[list[re.Match[str]]]:
    """The runs of consecutive chunks. One that was saved again as it grew counts once."""
    longest = {chunk["own"]: chunk for chunk in sorted(chunks, key=lambda chunk: (int(chunk["length"]), chunk["next"]))}
    followers = {chunk["next"] for chunk in longest.values()}
    # The chunks that follow no other come first, so each chain is taken from its start.
    for first in sorted(longest.values(), key=lambda chunk: (chunk["own"] in followers, chunk[0])):
        chain, own = [], first["own"]
        while own in longest:
            chain.append(longest[own])
            own = longest.pop(own)["next"]
        if chain:
            yield chain
