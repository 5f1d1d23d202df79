"""Small valid stores, checkpoints, buckets and datasets, for the fuzzer to damage."""

import contextlib
import gzip
import io
import json
import pickle
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import joblib
import numpy as np
import samples

from mmreplay import Field, Queue, RateLimit, ReplayBuffer, Window, export_dataset
from mmreplay._util.optional import require
from mmreplay.store import meta
from mmreplay.store.system.folder import Folder
from tests.helpers import in_child

from .roles import QUEUE

SCHEMA = {
    "zstd": Field(codec="zstd"),
    "lz4": Field(codec="lz4"),
    "packed": Field(dtype=str, codec="lz4"),
    "stack": Field(pool="packed", stack_axis=0, codec="zstd"),
    "planes": Field(pool="raw", stack_axis=-1),
    "value": Field(mutable=True),
    "jpeg": Field(codec="jpeg"),
    "film": Field(pool="film", stack_axis=0, codec="jpeg"),
    "ragged": Field((None, 2), "bfloat16"),
    "tokens": Field((None,), "int32", codec="zstd"),
    "bytes": Field(dtype=bytes, default=b"none"),
}
SAMPLES: dict[str, Callable[[Path], object]] = {
    "lerobot-2": lambda folder: samples.lerobot(folder / "a", 2, [3], images="PNG"),
    "lerobot-3": lambda folder: samples.lerobot(folder / "a", 3, [3, 2]),
    "rlds": lambda folder: samples.rlds(folder / "a"),
    "robomimic": lambda folder: samples.robomimic(folder / "a.hdf5"),
    "maniskill": lambda folder: samples.maniskill(folder / "a/a.h5"),
    "aloha": lambda folder: samples.aloha(folder / "a"),
    "d3rlpy": lambda folder: samples.d3rlpy(folder / "a.h5", tuples=True),
    "tianshou": lambda folder: samples.tianshou(folder / "a.h5", [range(1, 9), [3, 4]], 6),
    "dreamer": lambda folder: samples.dreamer(folder / "a", "chunks"),
    "drq": lambda folder: samples.dreamer(folder / "a", "drq"),
    "imitation": lambda folder: samples.imitation(folder / "a.npz"),
    "csv": lambda folder: samples.table().to_csv(folder / "a.csv", sep=";", decimal=","),
    "table": lambda folder: samples.table().assign(pose=[[1.0, 2.0]] * 12, task="a").to_parquet(folder / "a.parquet"),
    "feather": lambda folder: samples.table().assign(task="a").to_feather(folder / "a", compression="uncompressed"),
    "pickle": lambda folder: (folder / "a.pkl").write_bytes(pickle.dumps(samples.trajectories())),
}
EXPORTS = {"d4rl": "a.hdf5", "minari": "a-v0", "diffusion-policy": "a.zarr", "npz": "a.npz", "parquet": "a.parquet"}
LIMIT = RateLimit(2, min_steps=4, slack=40, timeout=0)
URL = "s3://bucket/run"


@contextlib.contextmanager
def bucket_in(folder: Path) -> Iterator[None]:
    """Meanwhile every bucket is this folder, through obstore's store for local files. No request is sent."""
    library = require("obstore.store", "buckets")
    with mock.patch.object(library, "from_url", lambda *_, **__: library.LocalStore(folder, mkdir=True)):
        yield


def step(n: int) -> dict[str, Any]:
    """One with a field in each encoding."""
    frames = np.arange(n, n + 2, dtype=np.uint8).repeat(80).reshape(2, 80)
    texts = {"text": f"step {n}", "packed": "step " * (n + 30)}
    arrays = {"zstd": frames, "lz4": frames, "stack": frames, "planes": frames[:, :3].T}
    film = (np.arange(n, n + 2)[:, None, None, None] * np.arange(16 * 24 * 3).reshape(16, 24, 3) // 9).astype(np.uint8)
    varying = {"ragged": np.ones((n % 4, 2)), "tokens": np.arange(n % 5 * 9), "bytes": b"\1" * n}
    arrays |= {"jpeg": film[0], "film": film, **varying}
    return {**texts, **arrays, "next_obs": n, "value": 0.5, "reward": float(n), "terminated": n % 7 == 6}


def _trainer(folder: Path) -> None:
    """A store with a limit, a queue that holds ids back, a checkpoint, and steps that came after that."""
    with ReplayBuffer(folder / "store", 18, 4, schema=SCHEMA, history=True, limit=LIMIT) as buf:
        writers = buf.writer(), buf.writer()
        for n in range(14):
            writers[n > 1].add(step(n))
        buf.label([2], score=1)
        buf.sample(6, selector=Queue(buf, QUEUE), view=Window(3))
        (folder / "state.json").write_text(json.dumps(buf.state_dict() | {"folder": "moved"}))
        for n in range(14, 17):
            writers[1].add(step(n))


def _upload(store: Path, folder: Path) -> None:
    with bucket_in(folder), ReplayBuffer(store, mode="r") as buf:
        buf.snapshot(URL)


def make(folder: Path) -> None:
    """A folder for each sample. A dataset's has one entry, which is to be imported."""
    for name, write in SAMPLES.items():
        (folder / name).mkdir()
        write(folder / name)
    for name in ("store", "crashed"):
        with ReplayBuffer(folder / name, 18, 4, schema=SCHEMA) as buf:
            writers = buf.writer(), buf.writer()
            for n in range(20):
                writers[n % 3 == 0].add(step(n))
            buf.extend({key: [step(20)[key], step(21)[key]] for key in step(0)})
    meta.save(crashed := Folder(str(folder / "crashed")), replace(meta.load(crashed), stop=17))
    with ReplayBuffer(folder / "logged", 18, 4, schema=SCHEMA, history=True) as buf:
        for n in range(40):
            buf.add(step(n))
            if n % 7 == 6:
                buf.end_episode(success=n > 20, score=n, task="fold the towel é" * (n // 14), hidden=n == 27)
    _trainer(folder / "trainer")
    in_child(_upload, folder / "logged", folder / "bucket/objects")  # obstore cannot run after a fork from its user
    with ReplayBuffer(folder / "whole", schema=SCHEMA) as buf:
        for n in range(8):
            buf.add(step(n))
        export_dataset(buf, folder / "parquet-media/a.parquet", progress=False)

    t = np.arange(12)
    obs, action, reward, done = np.stack([t, -t], 1).astype(np.float32), t % 3, t / 2, t % 6 == 5
    with ReplayBuffer(folder / "plain") as buf:
        buf.extend(obs=obs, action=action, reward=reward, terminated=done, note=t.astype(str))
        for format, name in EXPORTS.items():
            export_dataset(buf, folder / format / name, format, progress=False)
        export_dataset(buf, folder / "diffusion-zip/a.zip", progress=False)

    def put(name: str, data: bytes = b"") -> Path:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
        return folder / name

    space = json.dumps({"type": "Box", "shape": [2]})
    put("minari-arrow/data/metadata.json", json.dumps({"data_format": "arrow", "observation_space": space}).encode())
    episode = {"observations": list(obs), "actions": action, "rewards": reward, "terminations": t == 10}
    table = require("pyarrow", "datasets").table(episode)
    require("pyarrow.dataset", "datasets").write_dataset(table, folder / "minari-arrow/data/0", format="arrow")

    stored = {"observation": obs, "action": action, "reward": reward, "terminal": done}
    for name, rows in {"add_count": np.array(15), **{f"$store$_{k}": v for k, v in stored.items()}}.items():
        np.save(data := io.BytesIO(), rows)
        put(f"dqn-replay/logs/{name}_ckpt.0.gz", gzip.compress(data.getvalue(), mtime=0))

    columns: dict[str, Any] = {"state": obs, "action": action, "reward": reward, "nstate": obs + 1, "done": done}
    np.save(put("classic-offline/data.npy"), np.array(columns))
    for name, rows in zip(("state", "action", "reward", "next_state", "mask"), columns.values(), strict=True):
        rows.dump(put(f"classic-tensor/old/{name}_imitations.dat"))
    keyed = [({"n": n, "x": obs[n]}, [n], {"n": n + 1, "x": obs[n]}, n == 5) for n in range(12)]
    put("classic-keyed/memory_1", pickle.dumps({"capacity": 12, "position": 6, "buffer": keyed}))
    steps = list(zip(*columns.values(), strict=True))
    for at, compress in enumerate((0, 3)):
        part = {"start_buffer": 6 * at, "buffer": steps[6 * at : 6 * at + 6], "num": 12, "capacity": 12, "split": 6}
        joblib.dump(part, put(f"classic-split/old/memory_{at}.pkl"), compress)
