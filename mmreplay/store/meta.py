"""The metadata file: the one record of the schema and of the commit."""

import contextlib
import json
import time
from dataclasses import dataclass, field
from typing import Any

from xxhash import xxh3_64_hexdigest

from ..errors import DamageError, FormatVersionError, SchemaError
from ..schema.field import BOOKKEEPING, Field, check_name, declare, whole_number
from .system.folder import CONTROL, Folder, control

FORMAT = 1
MAX_SPLIT = 1 << 31
MAX_BYTES = 16 << 20
_MANY_CHUNKS = 4096
META = control("meta.json")
SCRATCH = control("scratch")


@dataclass(frozen=True)
class Meta:
    capacity: int | None = None
    split: int | None = None
    ends: tuple[str, ...] | None = None
    fields: dict[str, Field] = field(default_factory=dict)
    fixed: bool = False
    """Until the first step, `fields`, `split` and `ends` hold only what was declared."""
    start: int = 0
    stop: int = 0
    max_priority: float = 1.0
    lineage: tuple[str, ...] = ()
    """Random names of this store and of those it was restored from, which its snapshots share."""
    snapshot: bool = False
    attrs: dict[str, Any] = field(default_factory=dict)

    def start_at(self, stop: int) -> int:
        """The oldest live id, when the newest is `stop - 1`."""
        return self.start if self.capacity is None else max(self.start, stop - self.capacity)


def _checksum(document: dict[str, Any]) -> str:
    return xxh3_64_hexdigest(json.dumps(document, separators=(",", ":")).encode())


def differ(one: Meta, other: Meta) -> bool:
    """As files. To `==`, the notes `1`, `1.0` and `True` are the same."""
    return one != other or (one.attrs is not other.attrs and json.dumps(one.attrs) != json.dumps(other.attrs))


def save(root: Folder, meta: Meta) -> None:
    document = {"format": FORMAT, **vars(meta), "fields": {name: f.to_json() for name, f in meta.fields.items()}}
    with root.creating(META, SCRATCH) as file:
        file.write(json.dumps({**document, "checksum": _checksum(document)}, indent=1).encode(), 0)
        file.sync()
    root.sync(CONTROL)


def load(root: Folder) -> Meta:
    for _ in range(0 if root.filesystem.local else 5):  # a cache can mix two files, if another host is replacing it
        with contextlib.suppress(OSError):
            return _load(root)
        time.sleep(0.02)
    return _load(root)


def _load(root: Folder) -> Meta:
    path = root.locate(META)
    if (text := root.read(META, MAX_BYTES)) is None:
        raise DamageError(f"the metadata file {path} is missing")
    try:
        document = json.loads(text)
        if (version := whole_number(document["format"], "format")) <= FORMAT:
            if document.pop("checksum") != _checksum(document):
                raise ValueError("its checksum does not match")
            del document["format"]
            _require_chunks(root, meta := _parse(document))
            return meta
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise DamageError(f"the metadata file {path} is damaged: {error!r:.200}") from None
    raise FormatVersionError(f"{path} is in format {version}, and this release reads up to {FORMAT}: upgrade mmreplay")


def _parse(document: dict[str, Any]) -> Meta:
    """A store may come from anywhere, so its names and numbers are checked as a caller's are."""
    document["fields"] = declare({name: Field(**spec) for name, spec in document["fields"].items()})
    document["ends"] = None if document["ends"] is None else tuple(document["ends"])
    document["lineage"] = tuple(map(check_name, document["lineage"]))
    meta = Meta(**document)
    whole_number(meta.stop, "stop", whole_number(meta.start, "start", 0))
    if meta.capacity is not None:
        whole_number(meta.capacity, "capacity")
    if (meta.fixed or meta.split is not None) and whole_number(meta.split, "split") > MAX_SPLIT:
        raise ValueError(f"split is {meta.split}")
    complete = meta.fields and all(f.shape is not None and f.dtype is not None for f in meta.fields.values())
    if not (complete and meta.ends is not None if meta.fixed else meta.stop == 0):
        raise ValueError("the schema is not complete")
    if meta.fixed:
        check_ends(meta.ends or (), meta.fields)
    if not (isinstance(meta.attrs, dict) and 0 <= meta.max_priority <= 3.4028234663852886e38):
        raise ValueError("attrs or max_priority is not valid")
    return meta


def _require_chunks(root: Folder, meta: Meta) -> None:
    """Readers take memory and time for each live chunk, so a claim of very many is believed only if they are there."""
    if meta.split is None or (count := (meta.stop - meta.start_at(meta.stop)) // meta.split) <= _MANY_CHUNKS:
        return
    links = f"{BOOKKEEPING}/links"
    if not root.stat(f"{links}/c.{(meta.stop - 1) // meta.split}.0") and len(root.names(links)) < count // 2:
        raise ValueError(f"stop is {meta.stop}, but most of the {count} chunks before it do not exist")


def check_ends(ends: tuple[str, ...], fields: dict[str, Field]) -> None:
    for name in ends:
        flag = fields.get(name)
        if flag is None or flag.shape not in ((), (1,)) or flag.text or flag.pool or flag.codec:
            raise SchemaError(
                f"field {name!r} ends episodes, so it must be one raw flag a step, but got {flag or 'no such field'}; "
                "ends= names the fields that end episodes, and may be empty"
            )
