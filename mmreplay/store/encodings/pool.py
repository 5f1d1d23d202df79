"""Pooled fields: rows cut into frames, each of which is stored once for as long as one step repeats the last."""

import struct
from collections.abc import Sequence

import numpy as np
from xxhash import xxh3_64_intdigest

from ...schema.field import Array, Field
from ..layout import Pool
from .indexed import codec
from .raw import read_range


class Frame:
    """A private copy of one frame, and its id once it is stored."""

    __slots__ = ("id", "raw", "stored")

    def __init__(self, raw: bytes, stored: bytes) -> None:
        self.raw, self.stored, self.id = raw, stored, -1


def cut(pool: Pool, rows: Sequence[bytes], memory: dict[str, dict[int, Frame]]) -> list[Frame]:
    """One step's frames, from a row for each member. `memory` has the stream's previous step's, and then these.

    A hash only finds the candidate. Bytes decide, so NaN and -0.0 need no care.
    """
    size, encode = pool.frames.row_bytes, pool.frames.codec and codec(pool.frames.codec).encode
    frames, known = [], memory.get(pool.name, {})
    seen: dict[int, Frame] = {}
    for field, row in zip(pool.members.values(), rows, strict=True):
        if field.stack_axis:
            row = np.moveaxis(np.ndarray(field.shape or (), field.dtype, row), field.stack_axis, 0).tobytes()
        for at in range(0, len(row), size):
            raw = row[at : at + size]
            key = xxh3_64_intdigest(raw)
            frame = seen.get(key) or known.get(key)
            if frame is None or frame.raw != raw:
                frame = Frame(raw, encode(raw) if encode else raw)
            seen[key] = frame
            frames.append(frame)
    memory[pool.name] = seen
    return frames


def place(frames: list[Frame], base: int, end: int, fresh: list[bytes]) -> tuple[bytes, int]:
    """Give ids from `end` on to those frames that the chunk starting at `base` lacks, and add them to `fresh`.

    Returns the step's references, and the new end.
    """
    for frame in frames:
        if frame.id < base:
            frame.id, end = end, end + 1
            fresh.append(frame.stored)
    return struct.pack(f"<{len(frames)}q", *[frame.id for frame in frames]), end


def end_before(pool: Pool, step: int) -> int:
    """The id of the next frame that `step` would store."""
    base = step // pool.end.split * pool.end.split * pool.frames.width
    return base if step % pool.end.split == 0 else end_after(pool, step - 1)


def end_after(pool: Pool, step: int) -> int:
    end, chunk = int(read_range(pool.end, step, step + 1)[0]), step // pool.end.split
    if not chunk * pool.end.split * pool.frames.width < end <= (step + 1) * pool.frames.width:
        raise pool.end.damaged(chunk, "points outside its chunk", range(step, step + 1))
    return end


def stack(field: Field, frames: Array, refs: Array, out: Array | None) -> Array:
    """The field's rows, from `frames[refs]`, for a field that does not stack along its first axis."""
    assert field.shape is not None and field.stack_axis is not None
    rows = np.empty(refs.shape[:-1] + field.shape, field.dtype) if out is None else out
    planes = np.moveaxis(rows, refs.ndim - 1 + field.stack_axis % len(field.shape), 0)
    for at in range(len(planes)):  # a frame at a time is several times faster than one transposed copy
        planes[at] = frames.take(refs[..., at], 0)
    return rows
