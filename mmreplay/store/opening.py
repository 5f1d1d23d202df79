"""What is at a path, and whether it agrees with what the caller asked for."""

import os
import secrets
from dataclasses import replace

from ..errors import DamageError, NotAStoreError, SchemaError
from ..schema.field import Field, declare, spread
from ..schema.names import BOOKKEEPING
from . import meta as metafile
from .incoming import INCOMING
from .meta import META, Meta
from .page import SharedPage
from .system import files
from .system.folder import CONTROL, Folder


def is_store(path: str) -> bool:
    """Whether a store is at `path`. False means that one can be created there: anything else in the way raises."""
    try:
        # List before looking for the metadata file, which a process that is creating the store writes before the rest.
        entries = set(os.listdir(path)) - {"lost+found"}
    except FileNotFoundError:
        return False
    except NotADirectoryError:
        raise NotAStoreError(f"{path} is a file, or lies under one; expected the folder of a store") from None
    if any(os.path.lexists(f"{path}/{name}") for name in (f"{INCOMING}/{META}", META)):
        return True
    if not entries - {BOOKKEEPING}:
        return False
    if BOOKKEEPING in entries:
        raise DamageError(f"the metadata file {path}/{META} is missing")
    raise NotAStoreError(
        f"{path} holds {sorted(entries)[:3]}, expected a mmreplay store, or an empty folder to make one in"
    )


def make_root(path: str) -> Folder:
    """The folder of the store at `path`, or of one that is about to be there."""
    files.make_folder(f"{path}/{CONTROL}")
    return Folder(path)


def create(root: Folder, wanted: Meta) -> None:
    """Call this under the commit lock. The store exists from the moment that its metadata file does."""
    SharedPage(root, writable=True)
    root.make_folder(CONTROL)  # this syncs the folders above it, in case the process that made them died first
    root.make_folder(BOOKKEEPING)
    root.sync(CONTROL)
    metafile.save(root, replace(wanted, lineage=(secrets.token_hex(8),)))


def agree(root: str, stored: Meta, wanted: Meta) -> Meta:
    """Raise if the store contradicts `wanted`. Returns `stored`, with whatever it leaves open taken from `wanted`."""
    for option in ("capacity", "split", "ends"):
        asked, has = getattr(wanted, option), getattr(stored, option)
        if asked is None or (has is None and option != "capacity"):
            continue
        agrees = set(asked) == set(has) if option == "ends" else asked == has
        if not agrees:
            other_way = ", or change it with `resize`" if option == "capacity" else ""
            raise SchemaError(
                f"got {option}={asked}, but the store at {root} has {option}={has}; omit it to adopt that{other_way}"
            )
    fields = dict(stored.fields)
    for name, field in (spread(wanted.fields, fields) if stored.fixed else wanted.fields).items():
        if name not in fields and stored.fixed:
            raise SchemaError(f"got a schema with the field {name!r}, but the store at {root} has only {list(fields)}")
        has = fields.get(name, field)
        asked, found = field.to_json(), has.to_json()
        for key in ("shape", "dtype", "quality", "default"):  # the only parts that one side may leave to the other
            if key in asked or key in found:
                found.setdefault(key, asked.setdefault(key, found.get(key)))
        if asked != found:
            raise SchemaError(
                f"got {field} for the field {name!r}, but the store at {root} has {has}; omit it to adopt that, or "
                "use `copy` with schema= to store the steps in another way"
            )
        fields[name] = Field(**found)
    ends = wanted.ends if stored.ends is None else stored.ends
    split, history = stored.split or wanted.split, stored.history or wanted.history
    return replace(stored, split=split, ends=ends, fields=fields if stored.fixed else declare(fields), history=history)
