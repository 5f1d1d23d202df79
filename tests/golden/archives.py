"""The archives, and ways to use what they hold in another folder than the one in which it was written."""

import os
import pickle
import zipfile
from pathlib import Path
from unittest import mock

FOLDER = Path(__file__).parent
ARCHIVES = {file.stem.partition("-")[2]: file for file in sorted(FOLDER.glob("*.zip"))}


def unpack(name, folder):
    with zipfile.ZipFile(ARCHIVES[name]) as archive:
        archive.extractall(folder)
    return folder


def dump(value, file):
    """Pickle it, with the paths in the file's folder made relative."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, item):
            if isinstance(item, str | Path) and str(item).startswith(f"{file.parent}/"):
                return os.path.relpath(item, file.parent), isinstance(item, Path)
            return None

    with file.open("wb") as out:
        Pickler(out).dump(value)


def load(file):
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, saved):
            relative, is_path = saved
            return file.parent / relative if is_path else str(file.parent / relative)

    with file.open("rb") as source:
        return Unpickler(source).load()


def as_bucket(folder):
    """A context in which the files in `folder` are the objects of any bucket."""
    from obstore.store import LocalStore

    return mock.patch("obstore.store.from_url", return_value=LocalStore(folder))
