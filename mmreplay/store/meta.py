"""The metadata file: the only record of the schema and of the last commit."""

import contextlib
import json
import time
from dataclasses import asdict, dataclass, field
from typing import Any

from xxhash import xxh3_64_hexdigest

from .._util.arguments import whole_number
from ..errors import DamageError, FormatVersionError
from ..schema.field import Field, declare
from ..schema.flags import check_ends
from ..schema.jpeg import JPEG
from ..schema.names import BOOKKEEPING, check_name
from . import features
from .log.state import HistoryState, LabelState
from .system.folder import CONTROL, Folder, control

FORMAT = 2
"""The newest format that this release reads. It writes that only for a store that requires a feature."""
MAX_SPLIT = 1 << 31
MAX_BYTES = 1 << 30  # with a history, the file has a row for each open episode
_MANY_CHUNKS = 4096
_MAX_FLOAT32 = 3.4028234663852886e38
META = control("meta.json")
SCRATCH = control("scratch")
# These features each have a key of their own name.
_LOGS: dict[str, type[LabelState | HistoryState]] = {features.LABELS: LabelState, features.HISTORY: HistoryState}


@dataclass(frozen=True)
class Meta:
    """What the metadata file holds. docs/format.md describes each key."""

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
    """Random names of this store and of those that it was restored from. Its snapshots have the same."""
    snapshot: bool = False
    attrs: dict[str, Any] = field(default_factory=dict)
    requires: tuple[str, ...] = ()
    """The store's format features. Those that the other members use are added here, so that none is left out."""
    labels: LabelState | None = None
    history: HistoryState | None = None

    def __post_init__(self) -> None:
        used = features.used_by(self.fields, (self.ends or ()) if self.fixed else ())
        used |= {name for name in _LOGS if getattr(self, name)}
        object.__setattr__(self, "requires", tuple(sorted({*self.requires, *used})))

    def start_at(self, stop: int) -> int:
        """The oldest live id, when the newest is `stop - 1`."""
        return self.start if self.capacity is None else max(self.start, stop - self.capacity)


def checksum_of(document: dict[str, Any]) -> str:
    return xxh3_64_hexdigest(json.dumps(document, separators=(",", ":")).encode())


def differ(one: Meta, other: Meta) -> bool:
    """Whether their files would differ. `==` is not enough, since it takes the notes 1, 1.0 and True for equal."""
    return one != other or (one.attrs is not other.attrs and json.dumps(one.attrs) != json.dumps(other.attrs))


def save(root: Folder, meta: Meta) -> None:
    document = {"format": FORMAT, **vars(meta), "fields": {name: f.to_json() for name, f in meta.fields.items()}}
    for name in _LOGS:
        if state := document.pop(name):
            document[name] = asdict(state)
    if not meta.requires:
        document["format"] = 1
        del document["requires"]
    with root.creating(META, SCRATCH) as file:
        file.write(json.dumps({**document, "checksum": checksum_of(document)}, indent=1).encode(), 0)
        file.sync()
    root.sync(CONTROL)


def load(root: Folder) -> Meta:
    """Raises `DamageError` if the file is missing or not valid, and `FormatVersionError` if it is too new."""
    retries = 0 if root.filesystem.local else 5  # while another host replaces the file, a cache can mix old and new
    for _ in range(retries):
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
        version = whole_number(document["format"], "format")
        if version > FORMAT:
            raise FormatVersionError(
                f"{path} is in format {version}, and this release reads up to {FORMAT}: upgrade mmreplay"
            )
        if document.pop("checksum") != checksum_of(document):
            raise ValueError("its checksum does not match")
        del document["format"]
        _require_known_features(path, version, document)
        meta = _parse(document)
        _require_chunks(root, meta)
    except FormatVersionError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise DamageError(f"the metadata file {path} is damaged: {error!r:.200}") from None
    return meta


def _require_known_features(path: str, version: int, document: dict[str, Any]) -> None:
    """This comes before any other key is looked at, since a feature may add keys and give new meanings to others."""
    if ("requires" in document) != (version > 1):
        raise ValueError(f"it is in format {version}, and only format 2 has the key 'requires'")
    required = document.get("requires", [])
    if not isinstance(required, list) or not all(isinstance(name, str) for name in required):
        raise ValueError("'requires' is not a list of names")
    if unknown := sorted(set(required) - features.known()):
        raise FormatVersionError(
            f"{path} requires the features {unknown!r:.200}, which this release does not have: upgrade mmreplay"
        )


def _parse(document: dict[str, Any]) -> Meta:
    """A store may come from anywhere, so its names and numbers are checked as strictly as a caller's."""
    document["fields"] = declare({name: Field(**spec) for name, spec in document["fields"].items()})
    document["ends"] = None if document["ends"] is None else tuple(document["ends"])
    document["lineage"] = tuple(map(check_name, document["lineage"]))
    for name in _LOGS.keys() & {*document, *document.get("requires", ())}:
        document[name] = _LOGS[name].parse(document[name])
    meta = Meta(**document)
    whole_number(meta.stop, "stop", whole_number(meta.start, "start", 0))
    if meta.capacity is not None:
        whole_number(meta.capacity, "capacity")
    if (meta.fixed or meta.split is not None) and whole_number(meta.split, "split") > MAX_SPLIT:
        raise ValueError(f"split is {meta.split}")
    if meta.fixed:
        if not meta.fields or not all(map(_is_complete, meta.fields.values())) or meta.ends is None:
            raise ValueError("the schema is not complete")
        check_ends(meta.fields, meta.ends)
    elif meta.stop:
        raise ValueError("there are steps, but the schema is not fixed")
    if set(meta.requires) != set(document.get("requires", ())):
        raise ValueError(f"its fields require {list(meta.requires)}, which it does not list")
    if not (isinstance(meta.attrs, dict) and 0 <= meta.max_priority <= _MAX_FLOAT32):
        raise ValueError("attrs or max_priority is not valid")
    return meta


def _is_complete(one: Field) -> bool:
    return one.shape is not None and one.dtype is not None and (one.codec != JPEG or one.quality is not None)


def _require_chunks(root: Folder, meta: Meta) -> None:
    """Readers need memory and time for each chunk, so a claim of very many is accepted only if they exist."""
    if meta.split is None or (count := (meta.stop - meta.start_at(meta.stop)) // meta.split) <= _MANY_CHUNKS:
        return
    links = f"{BOOKKEEPING}/links"
    if not root.stat(f"{links}/c.{(meta.stop - 1) // meta.split}.0") and len(root.names(links)) < count // 2:
        raise ValueError(f"stop is {meta.stop}, but most of the {count} chunks before it do not exist")
