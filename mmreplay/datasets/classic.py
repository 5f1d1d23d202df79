"""The old files of the classic interfaces."""

import contextlib
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..bulk.blocks import Block, block_rows
from ..classic import _forms, _old
from ..classic._pickles import holds_one_object
from ..errors import DatasetError, SchemaError
from ..schema.field import Array
from ..schema.values import as_array
from .arrays import field_names, tidy
from .source import Options, Source, natural

_SPLIT = re.compile(r"(.*)_(?:0|[1-9]\d*)\.(.+)")
_HEAD = 1 << 14


def _pieces(path: Path) -> Iterator[bytes]:
    """The file's bytes, decompressed as joblib would, as far as they are whole."""
    import bz2
    import lzma

    with open(path, "rb") as file, contextlib.suppress(OSError, EOFError, zlib.error, lzma.LZMAError):
        head = file.peek(8)
        unpacker: Callable[[bytes], bytes] | None = None
        if head.startswith((b"\x1f\x8b", b"\x78")):
            unpacker = zlib.decompressobj(47).decompress  # either header
        elif head.startswith((b"BZh", b"\xfd7zXZ", b"\x5d\x00")):
            unpacker = (bz2.BZ2Decompressor() if head.startswith(b"BZh") else lzma.LZMADecompressor()).decompress
        while piece := file.read(_HEAD):
            if piece := unpacker(piece) if unpacker else piece:
                yield piece


def _spells(data: bytes, *keys: str) -> bool:
    """Whether one of `keys` is there as a pickle writes a string. Nothing is unpickled to detect a file."""
    return any(len(key).to_bytes(width, "little") + key.encode() in data for key in keys for width in (1, 4))


def _has_ring(path: Path, key: str) -> bool:
    """Whether this is a pickled dict with `key`, which comes first or after a "buffer" of any length."""
    pieces = _pieces(path)
    if not (data := next(pieces, b"")).startswith(b"\x80") or not _spells(data, key, "buffer"):
        return False
    while not _spells(data, key):
        if not (piece := next(pieces, b"")):
            return False
        data = data[-32:] + piece
    return True


def _dataset(path: Path) -> tuple[str, Path] | None:
    """The interface that wrote a file, and a path that all files of the same save share."""
    if not path.is_file():
        return None
    if path.name in _old.TENSOR_FILES.values():
        return "tensor", path.with_name(_old.TENSOR_FILES["state"])
    if path.suffix == ".npy":
        with open(path, "rb") as file, contextlib.suppress(ValueError):
            if holds_one_object(file) and _spells(file.read(_HEAD), *_old.OFFLINE_KEYS, "naction"):
                return "offline", path
    if (match := _SPLIT.fullmatch(path.name)) and _has_ring(path, "start_buffer"):
        return "split", path.with_name(f"{match[1]}_0.{match[2]}")
    if path.name.startswith("memory_") and _has_ring(path, "capacity"):
        return "keyed", path
    return None


def _datasets(path: Path) -> list[tuple[str, Path]]:
    files = sorted(path.iterdir(), key=natural) if path.is_dir() else [path]
    return list(dict.fromkeys(found for file in files if (found := _dataset(file))))


def detect(path: Path) -> bool:
    return bool(_datasets(path))


def read(path: Path, options: Options, stack: contextlib.ExitStack) -> Source:
    """`path` is a folder with the files of one save, or any one of them."""
    if len(found := _datasets(path)) > 1:
        raise DatasetError(f"it holds several saves, {[file.name for _, file in found[:5]]}: pass one's path")
    if not found:
        raise DatasetError(
            "it is damaged, or no old file of a classic buffer: expected {body}_{i}.{ext}, memory_{num}, "
            "*_imitations.dat, or a .npy of one dict"
        )
    arrays = _arrays(*found[0], options)
    if "nstate" in arrays and "nstate" not in options.rename and "next_obs" not in options.rename.values():
        options = replace(options, rename={**options.rename, "nstate": "next_obs"})
    origins = {field: name for name, field in field_names(arrays, options, None).items()}
    if not (rows := {field: arrays[name] for field, name in origins.items()}):
        raise DatasetError("it has no steps, or exclude= leaves no field of them")
    if "terminated" not in rows and "mask" in rows:
        rows["terminated"], origins["terminated"] = rows["mask"] == 0, origins["mask"]
        if np.isin(rows["mask"], (0, 1)).all():  # anything else, such as a discount, says more than the flag
            del rows["mask"]
    tidy(rows, origins)
    if origins.get("terminated") == "done" and not {"terminated", "mask"} & set(options.rename.values()):
        _refuse_mask(rows)
    count = len(next(iter(rows.values())))
    last = rows.get("terminated", np.zeros(count, bool)) | rows.get("truncated", False)
    last[-1:] = True
    size = block_rows(sum(column[:1].nbytes for column in rows.values()))

    def blocks() -> Iterator[Block]:
        return (Block(rows, last).cut(slice(lo, lo + size)) for lo in range(0, count, size))

    return Source(blocks(), count)


def _arrays(interface: str, path: Path, options: Options) -> dict[str, Array]:
    """By the names that the interface has for them."""
    if interface == "tensor":
        return _old.read_tensor(path.parent, options.trust)
    if interface == "keyed":
        steps = _old.read_keyed(path, options.trust).steps
        return _stack(("state", "action", "next_state", "done"), steps)
    if interface == "split":
        match = _SPLIT.fullmatch(path.name)
        assert match is not None
        names = ("state", "action", "reward", "next_state", "done")
        ring = _old.read_split(str(path.parent / "_")[:-1] + match[1], match[2], options.trust)
        steps = [[as_array(*pair) for pair in zip(names, step, strict=True)] for step in ring.steps]
        for at, name in enumerate(names):
            if len(shapes := {step[at].shape for step in steps}) > 1 and not options.excludes(name):
                raise DatasetError(f"{name!r} has the shapes {sorted(shapes)[:5]}, expected one; see exclude=")
        return _stack(names, steps)
    found = _old.read_offline(path, options.trust)
    arrays = {str(name): np.empty(0) if options.excludes(name) else as_array(name, v) for name, v in found.items()}
    for name, rows in arrays.items():
        if rows.shape[:1] != (count := found["done"].shape[:1]) and not options.excludes(name):
            raise DatasetError(f"{name!r} has the shape {rows.shape}, expected {count[0]} rows; see exclude=")
    return arrays


def _stack(names: Sequence[str], tuples: list[Any]) -> dict[str, Array]:
    steps = [dict(zip(names, step, strict=True)) for step in tuples]
    if (form := _forms.fit(_forms.fit(None, steps), steps)) is None:
        return {}
    try:
        columns = _forms.columns(form, steps)
    except SchemaError as error:
        raise DatasetError(str(error)) from None
    del columns[_forms.TYPES]
    return columns


def _refuse_mask(rows: dict[str, Array]) -> None:
    """Many scripts push `not done` as `done`. Then most steps that have it set lead straight into the next."""
    flags = rows["terminated"][:-1]
    if "obs" not in rows or "next_obs" not in rows or rows["obs"].shape != rows["next_obs"].shape or len(flags) < 2:
        return
    goes_on = (rows["next_obs"][:-1] == rows["obs"][1:]).reshape(len(flags), -1).all(axis=1)
    if (flags & goes_on).mean() > 0.5:
        raise DatasetError(
            "'done' is set on most steps though the next goes on from them, so it may be a mask in which 0 ends an "
            "episode: pass rename={'done': 'mask'} if so, or else rename={'done': 'terminated'}"
        )
