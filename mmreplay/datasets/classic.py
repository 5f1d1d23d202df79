"""The files that the originals of the classic interfaces saved. A save is read whole."""

import contextlib
import itertools
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._util.arrays import Array
from ..bulk.blocks import block_rows
from ..classic import _forms, _old
from ..classic._pickles import holds_one_object
from ..errors import DatasetError, SchemaError
from ..schema.values import as_array
from .reading.files import GZIP_MAGIC, natural_order
from .reading.names import field_names, normalize, require_known_names
from .reading.options import Options
from .reading.source import Source, SourceBlock

_SPLIT_FILE = re.compile(r"(?P<body>.*)_(?:0|[1-9]\d*)\.(?P<ext>.+)")
_PICKLED_LIST = re.compile(rb"\x80[\x02-\x05](?:\x95.{8})?\]", re.DOTALL)  # the protocol, perhaps a frame, and a list
_READ_BYTES = 1 << 14
_OVERLAP_BYTES = 32  # more than a pickled key takes, so that one is found even if it spans two reads
_PICKLE_MAGIC = b"\x80"
_GZIP_OR_ZLIB_MAGIC = (GZIP_MAGIC, b"\x78")
_BZ2_MAGIC = b"BZh"
_XZ_OR_LZMA_MAGIC = (b"\xfd7zXZ", b"\x5d\x00")


class _Save(NamedTuple):
    """The file or files that one call saved."""

    interface: str
    """The module in `mmreplay.classic` whose original saved it."""
    path: Path
    """Its only file, or its first."""


# Detection. Nothing is unpickled here, since that could run code.


def detect(path: Path) -> bool:
    """Whether `path` is a file of a save, or a folder that has one."""
    return bool(_find_saves(path))


def _find_saves(path: Path) -> list[_Save]:
    files = sorted(path.iterdir(), key=natural_order) if path.is_dir() else [path]
    return list(dict.fromkeys(save for save in map(_save_of, files) if save is not None))


def _save_of(path: Path) -> _Save | None:
    """The save that a file belongs to, if any."""
    if not path.is_file():
        return None
    if path.name in _old.TENSOR_FILES.values():
        return _Save("tensor", path.with_name(_old.TENSOR_FILES["state"]))
    if path.suffix == ".npy":
        with open(path, "rb") as file, contextlib.suppress(ValueError):
            if holds_one_object(file) and _has_key(iter(lambda: file.read(1 << 20), b""), "nstate"):
                return _Save("offline", path)
    match = _SPLIT_FILE.fullmatch(path.name)
    if match and _is_pickle_with_key(path, "start_buffer"):
        return _Save("split", path.with_name(f"{match['body']}_0.{match['ext']}"))
    if path.name.startswith("memory_") and _is_pickle_with_key(path, "capacity"):
        return _Save("keyed", path)
    if path.name.startswith("sac_buffer_") and _is_pickled_list(path):
        return _Save("seeded", path)
    return None


def _is_pickled_list(path: Path) -> bool:
    with open(path, "rb") as file:
        return _PICKLED_LIST.match(file.read(_READ_BYTES)) is not None


def _is_pickle_with_key(path: Path, key: str) -> bool:
    """Whether the file looks like a pickled dict that has `key`, near its start or after a "buffer" of any length."""
    parts = _decompressed(path)
    data = next(parts, b"")
    if not data.startswith(_PICKLE_MAGIC) or not _has_pickled_string(data, key, "buffer"):
        return False
    return _has_key(itertools.chain([data], parts), key)


def _has_key(parts: Iterable[bytes], key: str) -> bool:
    data = b""
    for part in parts:
        data = data[-_OVERLAP_BYTES:] + part
        if _has_pickled_string(data, key):
            return True
    return False


def _has_pickled_string(data: bytes, *strings: str) -> bool:
    """Whether `data` has one of `strings` as a pickle writes it: after its length, in 1 or 4 bytes."""
    return any(len(text).to_bytes(width, "little") + text.encode() in data for text in strings for width in (1, 4))


def _decompressed(path: Path) -> Iterator[bytes]:
    """Yield the file's bytes in parts, decompressed as joblib would. Damage ends them without an error."""
    import bz2
    import lzma

    with open(path, "rb") as file, contextlib.suppress(OSError, EOFError, zlib.error, lzma.LZMAError):
        first_bytes = file.peek(8)
        decompress: Callable[[bytes], bytes] | None = None
        if first_bytes.startswith(_GZIP_OR_ZLIB_MAGIC):
            decompress = zlib.decompressobj(zlib.MAX_WBITS + 32).decompress  # adding 32 accepts either header
        elif first_bytes.startswith(_BZ2_MAGIC):
            decompress = bz2.BZ2Decompressor().decompress
        elif first_bytes.startswith(_XZ_OR_LZMA_MAGIC):
            decompress = lzma.LZMADecompressor().decompress
        while part := file.read(_READ_BYTES):
            if decompress:
                part = decompress(part)
            if part:
                yield part


# Reading


def read(path: Path, options: Options, stack: contextlib.ExitStack) -> Source:
    """Read a save. `path` is any one of its files, or a folder that has no other save."""
    saves = _find_saves(path)
    if not saves and path.is_file() and _is_pickled_list(path):  # `save_buffer` takes any name
        saves = [_Save("seeded", path)]
    if len(saves) > 1:
        raise DatasetError(f"it holds several saves, {[save.path.name for save in saves[:5]]}: pass the path of one")
    if not saves:
        raise DatasetError(
            "it is damaged, or is not an old file of a classic buffer: expected {body}_{i}.{ext}, memory_{num}, "
            "sac_buffer_*, *_imitations.dat, or a .npy of one dict"
        )
    rows = _as_fields(_read_save(saves[0], options), options)
    count = len(next(iter(rows.values())))
    last = rows.get("terminated", np.zeros(count, bool)) | rows.get("truncated", False)
    last[-1:] = True
    size = block_rows(sum(column[:1].nbytes for column in rows.values()))
    steps = SourceBlock(rows, last)
    options.rename, options.exclude = {}, ()  # they have been applied already
    blocks = (steps.cut(slice(lo, lo + size)) for lo in range(0, count, size))
    return Source(blocks, count, name_of=str, episodes="where the save's flag is set", derive_next=False)


def _as_fields(arrays: dict[str, Array], options: Options) -> dict[str, Array]:
    """Rename and normalize the arrays of a save. A "mask", which is 0 at an episode's end, becomes `terminated`."""
    kept = [name for name in arrays if options.wants(name)]
    require_known_names(options)
    if "nstate" in arrays and "nstate" not in options.rename and "next_obs" not in options.rename.values():
        options = replace(options, rename={**options.rename, "nstate": "next_obs"})
    array_names = {field: name for name, field in field_names(kept, options, Source(iter(()))).items()}
    rows = {field: arrays[name] for field, name in array_names.items()}
    if not rows:
        raise DatasetError("it has no steps, or exclude= leaves out all of their fields")
    if "terminated" not in rows and "mask" in rows:
        mask = rows["mask"]
        rows["terminated"] = _for_all_agents(mask == 0)
        array_names["terminated"] = array_names["mask"]
        # Other values, such as discounts, say more than the flag does, and so does a mask for each agent.
        if mask.size == len(mask) and np.isin(mask, (0, 1)).all():
            del rows["mask"]
    elif "terminated" in rows and rows["terminated"].size > len(rows["terminated"]):
        rows["agent_done"] = rows["terminated"]
        rows["terminated"] = _for_all_agents(rows["agent_done"] != 0)
    normalize(rows, array_names)
    caller_chose_flag = "terminated" in options.rename.values() or "mask" in options.rename.values()
    if array_names.get("terminated") == "done" and not caller_chose_flag:
        _refuse_inverted_done(rows)
    return rows


def _for_all_agents(flags: Array) -> Array:
    """Whether all of each step's flags are set."""
    return np.asarray(flags.all(axis=tuple(range(1, flags.ndim))))


def _refuse_inverted_done(rows: dict[str, Array]) -> None:
    """Raise `DatasetError` if most steps have "done" set, and yet their `next_obs` is the next step's `obs`.

    Many scripts push `not done` in the place of `done`.
    """
    flags = rows["terminated"][:-1]
    if "obs" not in rows or "next_obs" not in rows or rows["obs"].shape != rows["next_obs"].shape or len(flags) < 2:
        return
    continues = (rows["next_obs"][:-1] == rows["obs"][1:]).reshape(len(flags), -1).all(axis=1)
    if (flags & continues).mean() > 0.5:
        raise DatasetError(
            "'done' is set on most steps although the next step continues from them, so it may be a mask in which 0 "
            "ends an episode: pass rename={'done': 'mask'} if so, or else rename={'done': 'terminated'}"
        )


def _read_save(save: _Save, options: Options) -> dict[str, Array]:
    """The arrays of a save, by the names that its interface has for them."""
    if save.interface == "tensor":
        return _old.read_tensor(save.path.parent, options.trust)
    if save.interface == "keyed":
        steps = _old.read_keyed(save.path, options.trust).steps
        return _stack_steps(("state", "action", "next_state", "done"), steps)
    if save.interface == "split":
        return _read_split(save.path, options)
    if save.interface == "seeded":
        return _stack_tuples(_old.read_seeded(save.path, options.trust), options)
    return _read_offline(save.path, options)


def _read_split(path: Path, options: Options) -> dict[str, Array]:
    match = _SPLIT_FILE.fullmatch(path.name)
    assert match is not None
    body = str(path.parent / f"{match['body']}_").removesuffix("_")  # pathlib would drop a body of "" or "."
    return _stack_tuples(_old.read_split(body, match["ext"], options.trust).steps, options)


def _stack_tuples(tuples: list[Any], options: Options) -> dict[str, Array]:
    names = ("state", "action", "reward", "next_state", "done")
    steps = [[as_array(name, value) for name, value in zip(names, step, strict=True)] for step in tuples]
    for at, name in enumerate(names):
        shapes = {step[at].shape for step in steps}
        if len(shapes) > 1 and not options.excludes(name):
            raise DatasetError(f"{name!r} has the shapes {sorted(shapes)[:5]}, expected one; see exclude=")
    return _stack_steps(names, steps)


def _read_offline(path: Path, options: Options) -> dict[str, Array]:
    saved = _old.read_offline(path, options.trust)
    arrays = {
        str(name): np.empty(0) if options.excludes(name) else as_array(name, value) for name, value in saved.items()
    }
    count = len(saved["done"])
    for name, rows in arrays.items():
        if rows.shape[:1] != (count,) and not options.excludes(name):
            raise DatasetError(f"{name!r} has the shape {rows.shape}, expected {count} rows; see exclude=")
    return arrays


def _stack_steps(names: Sequence[str], tuples: list[Any]) -> dict[str, Array]:
    """Turn steps, each with a value for each of `names`, into the arrays that the classic interfaces would store."""
    steps = [dict(zip(names, step, strict=True)) for step in tuples]
    form = _forms.fit(None, steps)
    form = _forms.fit(form, steps)  # the second pass finds integers that a dtype chosen after them would round
    if form is None:
        return {}
    try:
        columns = _forms.columns(form, steps)
    except SchemaError as error:
        raise DatasetError(str(error)) from None
    del columns[_forms.TYPES]
    return columns
