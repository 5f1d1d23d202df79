"""A disk that remembers what was synced."""

import contextlib
import fcntl
import os
import pickle
from pathlib import Path

import numpy as np

PAGE = 512


class Disk:
    """Watches `os.fsync`, here and in forked children, so that `cut` can show what a power cut might leave of `root`.

    Synced bytes and synced folder entries stay. Each page that has changed since is kept, dropped, or has its changed
    bytes garbled; each entry that has changed since is the old or the new one; a file has its old or its new length.

    It goes by inode numbers, so `root` must be on tmpfs, which does not use them again.
    """

    def __init__(self, root):
        self.root, self.records = Path(root), Path(f"{root}-synced")
        self.root.mkdir(), self.records.mkdir()

    def __enter__(self):
        def fsync(fd):
            if os.readlink(f"/proc/self/fd/{fd}").startswith(str(self.root)):
                self._note(fd)
            self.real(fd)

        self.real, os.fsync = os.fsync, fsync
        return self

    def __exit__(self, *_):
        os.fsync = self.real

    def _note(self, fd):
        with open(self.records / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            state = self._state(Path(f"/proc/self/fd/{fd}"))
            (self.records / "new").write_bytes(pickle.dumps(state))
            (self.records / "new").replace(self.records / str(os.fstat(fd).st_ino))

    def _state(self, path):
        """A file's bytes, or a folder's entries."""
        if not path.is_dir():
            return path.read_bytes()
        entries = {}
        for entry in os.scandir(path):
            with contextlib.suppress(FileNotFoundError):
                entries[entry.name] = entry.inode(), entry.is_dir()
        return entries

    def cut(self, target, rng, loss=None):
        """Nothing may be writing meanwhile."""
        paths = {path.stat().st_ino: path for path in (self.root, *self.root.rglob("*"))}
        loss = rng.choice([0.01, 0.1, 0.5, 1]) if loss is None else loss
        self._write(self.root.stat().st_ino, True, paths, Path(target), rng, loss)

    def _write(self, inode, is_folder, paths, target, rng, loss):
        record, path = self.records / str(inode), paths.get(inode)
        old = pickle.loads(record.read_bytes()) if record.exists() else {} if is_folder else b""
        new = self._state(path) if path else {} if is_folder else old
        if is_folder:
            target.mkdir()
            for name in sorted(old | new):
                if child := (old if rng.random() < loss else new).get(name):
                    self._write(*child, paths, target / name, rng, loss)
            return
        size = len(old) if rng.random() < loss else len(new)
        before = np.frombuffer(old[:size].ljust(size, b"\0"), np.uint8)
        data = np.frombuffer(new[:size] + old[len(new) : size], np.uint8).copy()
        changed = np.flatnonzero(before != data)
        for some in np.split(changed, np.flatnonzero(np.diff(changed // PAGE)) + 1):
            if rng.random() < loss:
                # A whole page is drawn, because how many bytes have changed depends on times and tokens, and would
                # shift all later draws.
                data[some] = before[some] if rng.random() < 0.5 else rng.integers(0, 256, PAGE)[some % PAGE]
        target.write_bytes(data.tobytes())
