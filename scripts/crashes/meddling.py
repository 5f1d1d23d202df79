"""What people and their scripts do to the files of a store, at a random moment of its writers' work."""

import contextlib
import os
import resource
import shutil
import subprocess
import time
from pathlib import Path
from random import Random

from mmreplay import Prioritized, ReplayBuffer
from mmreplay.errors import BusyError, DamageError
from tests.helpers import contents, create, flip, numbers, steps

from .ledger import STREAM
from .scribes import Scribes, trials

_NOTICE_SECONDS = 3  # a quarter of a second, and room for a busy machine


def replacements(folder: Path, seed: int, count: int) -> str:
    """The folder is deleted, moved or emptied, and another store is made at its path."""
    rng = Random(seed)
    for place, encoding in trials(folder, count):
        path, how = place / "store", rng.choice(["delete", "move", "empty"])
        with Scribes([path] * 2, encoding, split=rng.choice([4, 100_000])) as scribes:
            scribes.add_more(rng.randint(1, 30))
            with scribes.frozen():
                if how == "move":
                    path.rename(place / "moved")
                else:
                    subprocess.run(["rm", "-r", *(path.iterdir() if how == "empty" else [path])], check=True)
                with create(path, encoding, split=4) as new:
                    new.extend(steps(range(200), encoding))
                before = contents(path)
            try:
                scribes.await_refusal(_NOTICE_SECONDS)
            finally:
                changed = sorted({name for name, _ in contents(path).items() ^ before.items()})
                assert not changed, f"after the {how}, a writer changed {changed} in the store that took its path"
        if how == "move":
            scribes.require_all_in(place / "moved")
    return f"{count} stores replaced under their writers: all were refused, and no byte went astray"


def lock_files(folder: Path, seed: int, count: int) -> str:
    """Lock files are deleted as stale, and one more writer starts."""
    rng = Random(seed)
    for place, encoding in trials(folder, count):
        with Scribes([path := place / "store"] * 2, encoding) as scribes:
            scribes.add_more(rng.randint(1, 100))
            for file in (path / "_mmreplay/control").glob(rng.choice(["*.lock", "writer.*", "[acw]*", "live"])):
                file.unlink(missing_ok=True)
            with contextlib.suppress(BusyError), ReplayBuffer(path) as third:
                for n in range(200):
                    third.add(steps(2 * STREAM + n, encoding))
            scribes.await_refusal(_NOTICE_SECONDS)
        scribes.require_all_in(path)
    return f"{count} deletions of lock files: every writer raised, and no acknowledged step was lost"


def hard_links(folder: Path, seed: int, count: int) -> str:
    """`cp -al`, with the writer dead or alive, and then both stores take steps."""
    rng = Random(seed)
    for place, encoding in trials(folder, count):
        with Scribes([path := place / "store"], encoding, split=64) as scribes:
            scribes.add_more(rng.randint(1, 200))
            if rng.random() < 0.5:
                scribes.__exit__()
            with scribes.frozen() if scribes.processes[0].exitcode is None else contextlib.nullcontext():
                subprocess.run(["cp", "-al", path, place / "copy"], check=True)
            with ReplayBuffer(place / "copy") as copy:
                own = copy.extend(steps(range(STREAM, STREAM + 50), encoding))
                Prioritized(copy).update([0], 5)
                assert numbers(copy, encoding) == [*range(own.start), *range(STREAM, STREAM + 50)] and copy.verify()
        scribes.require_all_in(path)
        with ReplayBuffer(path, mode="r") as buf:
            assert len(buf) <= scribes.acknowledged[0] + 1 and Prioritized(buf).priorities(0) == 1, "the copy leaked"
    return f"{count} copies made of hard links: each store kept its own steps"


def slow_copies(folder: Path, seed: int, count: int) -> str:
    """The folders of a running store are copied in any order, with a commit at some point between."""
    rng, refused = Random(seed), 0
    for place, encoding in trials(folder, count):
        with Scribes([path := place / "store"], encoding, split=rng.choice([300, 100_000])) as scribes:
            scribes.add_more(rng.randint(1, 100))
            folders = sorted({file.parent for file in path.rglob("zarr.json")})
            rng.shuffle(folders)
            pause = rng.choice(folders)
            for source in folders:
                if source == pause:
                    scribes.add_more(30)
                    ReplayBuffer(path).close()
                (target := place / "copy" / source.relative_to(path)).mkdir(parents=True, exist_ok=True)
                for file in [file for file in source.iterdir() if file.is_file()]:
                    with contextlib.suppress(FileNotFoundError):
                        shutil.copy2(file, target)
        try:
            copy = ReplayBuffer(place / "copy", mode=rng.choice(["r", "r+"]))
        except DamageError as error:
            assert "snapshot" in str(error)
            refused += 1
        else:
            with copy:
                assert numbers(copy, encoding) == list(range(copy.verify())), "a copy has wrong rows"
    return f"{count} careless copies: {refused} were refused, and the others had a true run of steps"


def checkpoints(folder: Path, seed: int, count: int) -> str:
    """A byte of the store or of its checkpoint is changed, and then one is put in the place of the other."""
    rng = Random(seed)
    for place, encoding in trials(folder, count):
        with create(place / "store", encoding, split=8) as buf:
            buf.extend(steps(range(early := rng.randint(1, 20)), encoding))
            buf.snapshot(saved := place / "saved")
            buf.extend(steps(range(early, late := early + rng.randint(1, 20)), encoding))
            buf.flush()
            restoring = rng.random() < 0.5
            step = rng.randrange(early // 8 * 8, late) if not restoring else rng.randrange(early)
            file = (saved if restoring else buf.path) / f"n/c.{step // 8}"
            shutil.copy(file, place / "own")  # so that the damage is not in both
            os.replace(place / "own", file)
            flip(file, step % 8 * 8 + rng.randrange(8))
            with contextlib.suppress(DamageError):
                buf.restore(saved) if restoring else buf.snapshot(saved)
            with ReplayBuffer(buf.path if restoring else saved, mode="r") as other:
                assert other.verify() == (late if restoring else early), "damage replaced a sound store"
    return f"{count} damaged stores and checkpoints: none replaced a sound one"


def first_steps(folder: Path, seed: int, count: int) -> str:
    """A kill while a store is being created or takes its first step, twice in a row."""
    rng = Random(seed)
    for place, encoding in trials(folder, count):
        meta = (path := place / "store") / "_mmreplay/control/meta.json"
        for _ in range(2):
            with Scribes([path], encoding) as scribes:
                stage = rng.choice([path.exists, meta.exists, lambda meta=meta: b'"fixed": true' in _read(meta)])
                while not stage():  # with no pause, since the moments that matter are short
                    assert scribes.processes[0].exitcode is None and not scribes.refused[0], "the store did not open"
                time.sleep(rng.expovariate(200))
        with create(path, encoding) as buf:
            buf.add(steps(STREAM, encoding))
            assert numbers(buf, encoding)[-1] == STREAM and buf.verify()
    return f"{2 * count} kills at the start of a store's life: each store opened again"


def _read(file: Path) -> bytes:
    return file.read_bytes() if file.exists() else b""


def failing_commits(folder: Path, seed: int, count: int) -> str:
    """The writer runs out of descriptors, which its appends do not need and its commits do."""

    def starve(_: ReplayBuffer) -> None:
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))

    for place, encoding in trials(folder, count):
        with Scribes([path := place / "store"], encoding, starve) as scribes:
            scribes.await_refusal(2.5 + _NOTICE_SECONDS)
        scribes.require_all_in(path)
    return f"{count} writers whose commits failed: each was told, and no acknowledged step was lost"
