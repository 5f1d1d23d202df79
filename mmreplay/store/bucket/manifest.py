"""The manifest: the one object that says which objects make up a snapshot. Replacing it switches to a new snapshot."""

import json
from dataclasses import dataclass
from typing import NamedTuple, Self

from ..._util.arguments import whole_number
from ...errors import DamageError, FormatVersionError
from ..meta import checksum_of
from ..system.folder import control
from .client import Bucket

MANIFEST = control("manifest.json")
_FORMAT = 1


class Entry(NamedTuple):
    """One file of the snapshot."""

    key: str
    """The object that has its bytes. It differs from the file's name only while an upload is unfinished."""
    size: int
    digest: str | None
    """The XXH3-64 of its bytes. It is None in a store that something else has copied to the bucket."""
    steps: str | None
    """If the file never changes: a hash of its steps' checksums, by which it is recognized without reading it."""


@dataclass(frozen=True)
class Manifest:
    lineage: tuple[str, ...] = ()
    files: dict[str, Entry] | None = None
    """By name. None until the first upload has switched, and once the snapshot is being deleted."""
    loose: tuple[str, ...] = ()
    """The keys of objects that uploads have made, or are about to make, and that the snapshot does not use."""
    verified: bool = False
    """Whether the steps in all files were checked before they were uploaded."""

    @property
    def own_keys(self) -> set[str]:
        """The objects that may be replaced or deleted. Any other belongs to somebody else."""
        files = self.files or {}
        return {*self.loose, *files, *(entry.key for entry in files.values())}

    def save(self, bucket: Bucket) -> None:
        document = {"format": _FORMAT, **vars(self)}
        bucket.write(MANIFEST, json.dumps({**document, "checksum": checksum_of(document)}).encode())

    @classmethod
    def load(cls, bucket: Bucket) -> Self | None:
        """None if there is none."""
        try:
            text = bucket.read(MANIFEST)
        except FileNotFoundError as error:
            if type(error) is not FileNotFoundError:  # the bucket itself is missing
                raise
            return None
        try:
            document = json.loads(text)
            if document.pop("checksum") != checksum_of(document):
                raise ValueError("its checksum does not match")
            if (version := document.pop("format")) == _FORMAT:
                files = document["files"] and {name: _entry(*values) for name, values in document["files"].items()}
                lineage, loose = (tuple(map(str, document[key])) for key in ("lineage", "loose"))
                return cls(lineage, files, loose, document["verified"] is True)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise DamageError(f"{bucket}/{MANIFEST} is damaged: {error!r:.200}") from None
        raise FormatVersionError(f"{bucket}/{MANIFEST} is in format {version!r:.20}, not {_FORMAT}: upgrade mmreplay")


def _entry(key: object, size: object, digest: object, steps: object) -> Entry:
    return Entry(str(key), whole_number(size, "size", 0), str(digest), None if steps is None else str(steps))
