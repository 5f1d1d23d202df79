"""Kills and simulated power cuts under a writer that keeps changing its store in place, while another process reads."""

import contextlib
import json
import math
import multiprocessing
import os
import shutil
import signal
import time
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay import Field, ReplayBuffer
from tests.helpers import assert_whole, create, steps
from tests.store.disk import Disk

from .scribes import trials

_FAULTS_ON_A_STORE = 20
_CAPACITIES = (150, 400, 900)


def _require_true_steps(batch: Any, encoding: str, synced: float = math.inf) -> None:
    """A mutable field has no checksum, so a power cut may spoil it in the steps from `synced` on."""
    is_right = batch.pop("twice", 2 * batch["n"]) == 2 * batch["n"]
    assert is_right[batch.ids < synced].all(), "an added field has wrong values"
    assert_whole(batch, encoding)
    assert (batch["n"] == batch.ids).all(), "an id has another step than was written"


def _change(path: Path, encoding: str, rng: np.random.Generator, ledger: Any) -> None:
    """The ledger has the stop that was acknowledged, the stop that was flushed, and the number of changes made."""
    buf = ReplayBuffer(path)
    while True:
        block = steps(range(buf.stop, buf.stop + rng.integers(1, 200)), encoding)
        ledger[0] = buf.extend(block | ({"twice": 2 * block["n"]} if "twice" in buf.schema else {})).stop
        if rng.random() < 0.3:
            buf.resize(rng.choice(_CAPACITIES))
        elif "twice" in buf.schema:
            buf.drop_field("twice")
        else:
            by = rng.choice(["block", "episode"])
            buf.add_field("twice", lambda batch: 2 * batch["n"], fields="n", by=by, field=Field((), int))
        ledger[1], ledger[2] = ledger[0], ledger[2] + 1


def _read(path: Path, encoding: str) -> None:
    buf = ReplayBuffer(path, mode="r")
    while True:
        _require_true_steps(buf.sample(16), encoding)
        time.sleep(0.002)


def _check(path: Path, encoding: str, least: int, *, power_cut: bool) -> None:
    found, committed = [], json.loads((path / "_mmreplay/control/meta.json").read_text())["stop"]
    for mode in ("r", "r+"):
        with ReplayBuffer(path, mode=mode) as buf:
            assert buf.stop >= least, f"the store ends at {buf.stop}, but {least} steps were promised"
            assert buf.verify() == len(buf) <= buf.capacity and buf.capacity in _CAPACITIES
            _require_true_steps(buf.get(buf.ids), encoding, committed if power_cut else math.inf)
            assert buf.episodes(history=True)["length"].sum() == buf.stop, "the history has lost or gained steps"
            found.append((buf.ids, buf.capacity, buf.schema))
    assert found[0] == found[1], "readers and writers recover unalike"
    assert (path / "twice").exists() == ("twice" in found[0][2]), "a change has left files behind"


def run(folder: Path, seed: int, count: int) -> str:
    rng, context, changes = np.random.default_rng(seed), multiprocessing.get_context("fork"), 0
    times = min(_FAULTS_ON_A_STORE, count // 2)
    for place, encoding in trials(Path("/dev/shm"), count // times):
        with Disk(place / "disk") as disk, contextlib.ExitStack() as running:

            def start(target: Any, *arguments: Any, running: contextlib.ExitStack = running) -> Any:
                (process := context.Process(target=target, args=arguments)).start()
                running.callback(process.join)
                running.callback(process.kill)
                return process

            with create(path := disk.root / "store", encoding, capacity=_CAPACITIES[0], split=64, history=True) as buf:
                buf.extend(steps(range(20), encoding))
            ledger, reader = context.RawArray("q", 3), start(_read, path, encoding)
            for _ in range(times):
                writer = start(_change, path, encoding, np.random.default_rng(rng.integers(1 << 62)), ledger)
                time.sleep(rng.uniform(0.02, 0.4))
                assert writer.exitcode is None and reader.exitcode is None, "a process ended by itself"
                os.kill(writer.pid, signal.SIGKILL)
                writer.join()
                disk.cut(place / "after", rng)
                _check(place / "after/store", encoding, ledger[1], power_cut=True)
                shutil.rmtree(place / "after")
                _check(path, encoding, ledger[0], power_cut=False)
            changes += ledger[2]
    return f"{count // times * times:,} kills and as many power cuts, amid {changes:,} changes: each whole or not made"
