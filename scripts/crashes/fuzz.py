"""Damage stores and datasets at random. Each must give a result or a clear error, under caps on memory and time."""

import contextlib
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
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import samples

from mmreplay import import_dataset
from mmreplay.store.meta import checksum_of

from . import seeds, twins, uses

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
    used_bytes = {"live": 176, "lead": 64}.get(name, len(data))  # the words that are in use
    return mutate_bytes(data[:used_bytes], rng) + data[used_bytes:]


def is_forged(name: str, data: bytes) -> bool:
    """Whether it is JSON whose checksum is right, so that a reader has to believe it."""
    with contextlib.suppress(ValueError, AttributeError, KeyError, TypeError):
        document = json.loads(data)
        return name.endswith(".json") and document.pop("checksum") == checksum_of(document)
    return False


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
    "limit": ("trainer", r"/lead$"),
    "queue": ("trainer", r"/queue\."),
    "checkpoint": ("trainer", r"^store\.checkpoints/.*/(c\.|labels|history)"),
    "meta of a checkpoint": ("trainer", r"^store\.checkpoints/.*/(meta\.json|live)$"),
    "state": ("trainer", r"^state\.json$"),
    "manifest": ("bucket", r"/manifest\.json$"),
    "objects": ("bucket", r"^objects/.*/(c\.|labels|history)"),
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
        return uses.use_dataset(root)
    if target in ("limit", "queue"):
        return uses.use_in_step(root, folder / sample)
    if sample == "bucket":
        return uses.use_bucket(root, folder / "logged", is_forged=is_forged(file.name, new))
    if sample == "trainer":
        return uses.use_checkpoint(root, folder / sample, is_forged=target == "state" or is_forged(file.name, new))
    # Rows that are not in use are zeros, and their index entries all ones.
    partly_used = file.name.startswith("c.5") or file.parent.name == "frames"
    changed = any(new[at : at + 1] != old[at : at + 1] for at, b in enumerate(old) if 0 < b < 255 or not partly_used)
    written_once = target in ("shards", "JPEG", "varying", "frames", "references", "links", "log")
    return uses.use_store(root, damaged=written_once and changed, sound=target == "live" or new == old)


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


def run(folder: Path, seed: int, count: int, targets: Sequence[str] = tuple(TARGETS)) -> str:
    """Try `count` cases, going round the targets. `case(folder, target, its seed)` repeats one.

    The cases with an odd seed are without the C kernel. This process must not have used a bucket, since it forks.
    """
    seeds.make(folder := folder.resolve())
    for target in set(DATASETS) & set(targets):  # they are valid, and the children need not load their libraries again
        import_dataset(next((folder / target).iterdir()), folder / "imported" / target, progress=False).close()
    outcomes, kernels, rng = Counter[str](), Counter[str](), Random(seed)
    for n in range(count):
        target, own = targets[n % len(targets)], rng.getrandbits(32)
        with twins.in_turn(own):
            code, text = confined(partial(case, folder, target, own))
            kernels[twins.describe()] += 1
        if code < 0 and re.match(
            r'[^"]*File "[^"]*/h5py/', text
        ):  # the innermost frame; docs/datasets.md has this limit
            code, text = 0, "hung in HDF5" if -code in (signal.SIGXCPU, signal.SIGALRM) else "crashed in HDF5"
        what = f"died of {signal.Signals(-code).name}" if code < 0 else "failed"
        assert not code, f"the case {own} of the target {target!r} {what}, and is in {folder / 'case'}:\n{text}"
        outcomes[text] += 1
        shutil.rmtree(folder / "case")
    lines = "".join(f"\n  {n} damaged files {kernel}" for kernel, n in sorted(kernels.items()))
    return f"{count} damaged files: {', '.join(f'{n} {outcome}' for outcome, n in outcomes.most_common())}{lines}"
