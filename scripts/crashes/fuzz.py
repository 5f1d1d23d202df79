"""Damage stores and datasets at random. Each must give a result or a clear error, under caps on memory and time."""

import faulthandler
import gzip
import io
import json
import os
import re
import resource
import shutil
import signal
import traceback
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import samples

from mmreplay import NStep, Offsets, Prioritized, ReplayBuffer, Window, import_dataset
from mmreplay.errors import DamageError, NotEnoughStepsError, ReplayError
from mmreplay.store.meta import checksum_of

from . import seeds

MEMORY = 2 << 30  # of address space, beyond what the process has
CPU_SECONDS, WALL_SECONDS = 5, 90

NUMBERS = [0, 1, 2, 3, 5, 17, 64, 255, -1, -2, 10**6, 2**28, 2**31 - 1, 2**31, 2**40, 2**62 - 1, 2**63 - 1, -(2**63)]
VALUES: list[Any] = [None, True, 0.5, 1e308, float("nan"), 10**30, "", "..", "a/b", "\ud800"]
VALUES += [[], [[]], {}, {"a": 1}, [2**20], [3, 2]]
WORDS = ["str", "bool", "uint8", "complex128", "O", "<U9", "i4,(", "zstd", "lz4", "raw", "text", "stack", "reward"]
WORDS += ["jpeg", "bytes", "bfloat16"]
KEYS = ["shape", "dtype", "codec", "pool", "stack_axis", "mutable", "quality", "default"]


def mutate_bytes(data: bytes, rng: Random) -> bytes:
    out = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at, kind = rng.randrange(len(data) or 1), rng.random()
        if kind < 0.1:
            return bytes(out[:at])
        if kind < 0.5:
            width = rng.choice([4, 8, 8])
            at -= at % width
            number = rng.choice([rng.choice(NUMBERS), rng.randrange(48)])
            out[at : at + width] = number.to_bytes(8, "little", signed=True)[:width]
        elif data:
            out[at] ^= rng.choice([1 << rng.randrange(8), rng.randrange(1, 256)])
    return bytes(out)


def mutate_json(node: Any, rng: Random) -> Any:
    """Replace, add or drop one value, at any depth, and also in JSON that a string holds."""
    if isinstance(node, str) and node.startswith("{") and rng.random() < 0.9:
        return json.dumps(mutate_json(json.loads(node), rng))
    if not (isinstance(node, dict | list) and node and rng.random() < 0.95):
        alike: Any = {int: NUMBERS, str: WORDS}.get(type(node), VALUES)
        return json.loads(json.dumps(rng.choice(rng.choice([alike, alike, NUMBERS, VALUES, WORDS]))))
    keys = list(node) if isinstance(node, dict) else list(range(len(node)))
    key: Any = rng.choices(keys, [len(str(node[key])) ** 0.5 + 1 for key in keys])[0]
    if (kind := rng.random()) < 0.05:
        del node[key]
    elif kind < 0.15 and isinstance(node, dict):
        node[rng.choice(KEYS)] = mutate_json(rng.choice([0, "", None]), rng)
    else:
        node[key] = mutate_json(node[key], rng)
    return node


def mutate_file(name: str, data: bytes, rng: Random) -> bytes:
    """Often inside the file's wrapping, whose checksum would otherwise stop most cases at the door."""
    if rng.random() < 0.3:
        return mutate_bytes(data, rng)
    if name.endswith((".json", ".zarray", ".zattrs", ".zgroup")):
        document = mutate_json(json.loads(data), rng)
        if isinstance(document, dict) and "checksum" in document:
            del document["checksum"]
            document["checksum"] = checksum_of(document)
        return json.dumps(document).encode()
    if ".tfrecord" in name:  # a sample's shard has one record
        return samples.tfrecord([mutate_bytes(data[12:-4], rng)])
    if name.endswith(".gz"):
        return gzip.compress(mutate_bytes(gzip.decompress(data), rng))
    if name.endswith((".zip", ".npz")):
        with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(out := io.BytesIO(), "w") as new:
            victim = rng.choice(old.namelist())
            for member in old.namelist():
                new.writestr(
                    member, mutate_file(member, old.read(member), rng) if member == victim else old.read(member)
                )
        return out.getvalue()
    used_bytes = 176 if name == "live" else len(data)  # the words that are in use
    return mutate_bytes(data[:used_bytes], rng) + data[used_bytes:]


def attempt(call: Callable[[], object], root: Path) -> str:
    try:
        call()
    except NotEnoughStepsError:  # the answer of any store with too few steps
        pass
    except ReplayError as error:
        names = [str(root), *map(repr, seeds.step(0))]
        assert any(name in str(error) for name in names), f"{error!r} names no file or field"
        return "refused at the memory cap" if "MemoryError" in str(error) else "refused"
    return "read"


class Undecoded:
    """A view that reads what a copy reads."""

    def read(self, steps: Any, ids: Any, fields: tuple[str, ...]) -> Any:
        return steps.read(ids, fields, decode=False), steps.sizes(ids, fields)


def use_store(root: Path, *, damaged: bool, sound: bool) -> str:
    outcomes = set()

    def use(mode: Any) -> None:
        with ReplayBuffer(root, mode=mode, seed=0) as buf:
            ids = buf.ids[-20:]
            try:
                buf.verify()
                assert not damaged, "verify missed a changed byte"
            except DamageError:
                outcomes.add("refused")
            calls: list[Callable[[], object]] = [
                partial(buf.get, ids),
                partial(buf.get, list(ids)),
                partial(buf.sample, 16),
                partial(buf.sample, 16, view=Window(3)),
                partial(buf.sample, 16, view=Window(7, pad=True, before=2)),
                partial(buf.sample, 16, view=NStep(3, 0.9)),
                partial(buf.sample, 16, selector=Prioritized(buf)),
                partial(buf.sample, 16, view=Window(3, stride=2), selector=Prioritized(buf)),
                partial(buf.sample, 16, view=NStep(2, next="film", stack=2)),
                partial(buf.sample, 16, view=Offsets({"jpeg": [-1, 0], "ragged": range(9)})),
                partial(buf.sample_episodes, 4),
                partial(buf.get, ids, view=Undecoded()),
                buf.episodes,
                lambda: buf.history and buf.episodes(history=True),
                lambda: len(buf.subset(lambda table: table["length"] > 2)),
                lambda: buf.holdout(0.5)[0].sample(4),
                *(partial(buf.episode, i, fields=()) for i in ids[::4]),
            ]
            if mode == "r+":
                calls += [*(partial(buf.add, seeds.step(n)) for n in range(3)), partial(buf.sample, 16), buf.flush]
                calls += [lambda: buf.end_episode(more=1) if buf.stop > ids.stop else None, buf.episodes]
            outcomes.update(attempt(call, root) for call in calls)

    outcomes.update([attempt(partial(use, mode), root) for mode in ("r", "r+")])
    assert not sound or outcomes == {"read"}, "a sound store was refused"
    return max(outcomes)


def use_dataset(root: Path) -> str:
    [source] = root.iterdir()
    outcome = attempt(lambda: import_dataset(source, root / "out", progress=False).verify(), root)
    left = {entry.name for entry in root.iterdir() if entry != source}
    assert left == ({"out"} if outcome == "read" else set()), f"the import was {outcome}, and left {left}"
    return outcome


DATASETS = [*seeds.EXPORTS, *seeds.SAMPLES, "parquet-media", "minari-arrow", "diffusion-zip", "dqn-replay"]
DATASETS += ["classic-offline", "classic-tensor", "classic-keyed", "classic-split"]
TARGETS = {  # the sample, and a pattern for the paths of the files to damage
    "meta": ("store", r"meta\.json"),
    "meta after a crash": ("crashed", r"meta\.json"),
    "live": ("crashed", r"/live$"),
    "shards": ("store", r"(zstd|lz4|text|packed)/c\."),
    "JPEG": ("store", r"(jpeg|film/frames)/c\."),
    "varying": ("store", r"(ragged|tokens|bytes)/c\."),
    "frames": ("store", r"/frames/c\."),
    "references": ("store", r"(stack|planes|film|end)/c\."),
    "links": ("store", r"(links|check)/c\."),
    "hints": ("store", r"(next|priority)/c\."),
    "meta of a log": ("logged", r"meta\.json"),
    "log": ("logged", r"/(labels\.0|history)$"),
    "tail": ("crashed", r"/c\.[45]"),
    **{name: (name, "") for name in DATASETS},
}


def case(folder: Path, target: str, seed: int) -> str:
    """Damage one file in a copy of the target's sample, and use the copy."""
    (sample, pattern), rng = TARGETS[target], Random(seed)
    root = Path(shutil.copytree(folder / sample, folder / "case"))
    file = rng.choice(
        sorted(f for f in root.rglob("*") if f.is_file() and re.search(pattern, str(f.relative_to(root))))
    )
    old = file.read_bytes()
    file.write_bytes(new := mutate_file(file.name, old, rng))
    if target in DATASETS:
        return use_dataset(root)
    # Rows that are not in use are zeros, and their index entries all ones.
    partly_used = file.name.startswith("c.5") or file.parent.name == "frames"
    changed = any(new[at : at + 1] != old[at : at + 1] for at, b in enumerate(old) if 0 < b < 255 or not partly_used)
    written_once = target in ("shards", "JPEG", "varying", "frames", "references", "links", "log")
    return use_store(root, damaged=written_once and changed, sound=target == "live" or new == old)


def confined(work: Callable[[], str]) -> tuple[int, str]:
    """Run `work` in a child under the caps. Returns its exit code, and its result or its traceback."""
    read_end, write_end = os.pipe()
    if not (pid := os.fork()):
        try:
            size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (size + MEMORY, size + MEMORY))
            resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS + 1))
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            faulthandler.enable(write_end, all_threads=False)
            for number in (signal.SIGXCPU, signal.SIGALRM):
                signal.signal(number, signal.SIG_DFL)
                faulthandler.register(number, write_end, all_threads=False, chain=True)
            signal.alarm(WALL_SECONDS)
            warnings.simplefilter("ignore")
            os.write(write_end, work().encode())
            os._exit(0)
        except BaseException:
            os.write(write_end, traceback.format_exc().encode(errors="replace"))
        finally:
            os._exit(1)
    os.close(write_end)
    with open(read_end, errors="replace") as pipe:
        text = pipe.read()
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), text


def run(folder: Path, seed: int, count: int) -> str:
    """Try `count` cases, going round the targets. `case(folder, target, its seed)` repeats one."""
    seeds.make(folder := folder.resolve())
    for target in DATASETS:  # they are valid, and the children need not load their libraries again
        import_dataset(next((folder / target).iterdir()), folder / "imported" / target, progress=False).close()
    outcomes, rng, targets = Counter[str](), Random(seed), list(TARGETS)
    for n in range(count):
        target, own = targets[n % len(targets)], rng.getrandbits(32)
        code, text = confined(partial(case, folder, target, own))
        if code < 0 and re.match(
            r'[^"]*File "[^"]*/h5py/', text
        ):  # the innermost frame; docs/datasets.md has this limit
            code, text = 0, "hung in HDF5" if -code in (signal.SIGXCPU, signal.SIGALRM) else "crashed in HDF5"
        what = f"died of {signal.Signals(-code).name}" if code < 0 else "failed"
        assert not code, f"the case {own} of the target {target!r} {what}, and is in {folder / 'case'}:\n{text}"
        outcomes[text] += 1
        shutil.rmtree(folder / "case")
    return f"{count} damaged files: {', '.join(f'{n} {outcome}' for outcome, n in outcomes.most_common())}"
