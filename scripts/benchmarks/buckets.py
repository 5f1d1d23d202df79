"""Snapshots in a real S3 server on loopback, against obstore alone on the same files."""

import os
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import offline
from obstore.store import from_url

from mmreplay import Prioritized, ReplayBuffer
from mmreplay.store.bucket.client import PARALLEL, Bucket

from .data import MILLION, adder, filled, make_images, make_steps
from .harness import Row, files_in, in_fresh_process, peak_private_memory, timed

PAIRS_OF_ROUNDS = 3


def run(folder: Path) -> Iterator[Row]:
    if not offline.find_minio():
        print("The group buckets is skipped, since it needs MinIO.", file=sys.stderr)
        return
    with offline.s3_server(folder / "server", "bucket") as endpoint:
        os.environ["AWS_ENDPOINT_URL"] = endpoint
        yield from _transfers(folder, "1M steps", filled(folder / "extended", MILLION))
        added = ReplayBuffer(folder / "added")
        add = adder(added)
        for _ in range(MILLION):
            add()
        yield from _transfers(folder, "1M steps from single `add`s", added)
        yield from _transfers(folder, "1 GB of images", _images(folder / "images", 36))
        large = filled(folder / "large", 10 * MILLION)
        yield from _transfers(folder, "10M steps", large)
        yield from _memory(folder)
        yield from _second_snapshot(large)


def _images(path: Path, thousands: int) -> ReplayBuffer:
    buf, block = ReplayBuffer(path), make_images(1000)
    for _ in range(thousands):
        buf.extend(block)
    return buf


def _objects(name: str) -> Any:
    return from_url(f"s3://bucket/{name}", client_options={"allow_http": True})


def _empty(name: str) -> None:
    objects = _objects(name)
    objects.delete([found["path"] for found in objects.list().collect()])


def _in_parallel(function: Callable[[Any], object], items: list[Any]) -> None:
    with ThreadPoolExecutor(PARALLEL) as pool:
        list(pool.map(function, items))


def _transfers(folder: Path, what: str, buf: ReplayBuffer) -> Iterator[Row]:
    buf.snapshot(files := folder / "files")
    plain, target = _objects("plain"), folder / "target"

    def snapshot() -> None:
        buf.snapshot("s3://bucket/ours", progress=False)

    def put() -> None:
        _in_parallel(lambda file: plain.put(str(file.relative_to(files)), file), files_in(files))

    def fetch(key: str) -> None:
        (target / key).parent.mkdir(parents=True, exist_ok=True)
        with open(target / key, "wb") as file:
            for block in plain.get(key).stream():
                file.write(block)
            file.flush()
            os.fsync(file.fileno())

    def get() -> None:
        _in_parallel(fetch, [found["path"] for found in plain.list().collect()])

    def restore() -> None:
        with ReplayBuffer(target) as new:
            new.restore("s3://bucket/ours", progress=False)

    def once(call: Callable[[], object]) -> float:
        os.sync()
        seconds = timed(call)
        shutil.rmtree(target, ignore_errors=True)
        return seconds

    def one_round(*order: Callable[[], None]) -> np.ndarray:
        took = {call: once(call) for call in order}
        _empty("ours"), _empty("plain")
        return np.array([took[call] for call in (snapshot, put, restore, get)])

    # The first download after the uploads is the slower one, whoever makes it, so each side goes first as often.
    pairs = [
        (one_round(snapshot, put, restore, get) + one_round(put, snapshot, get, restore)) / 2
        for _ in range(PAIRS_OF_ROUNDS)
    ]
    shutil.rmtree(files)
    upload, their_upload, download, their_download = np.median(pairs, axis=0).tolist()
    yield Row(f"`snapshot` to a bucket, {what}", upload, "obstore", their_upload, at_most=1.3)
    yield Row(f"`restore` from it, {what}", download, "obstore", their_download, at_most=1.3)


def peak_of_round_trip(path: str) -> float:
    def round_trip() -> None:
        ReplayBuffer(path, mode="r").snapshot("s3://bucket/memory", progress=False)
        ReplayBuffer(f"{path}-restored").restore("s3://bucket/memory", progress=False)

    peak = peak_private_memory(round_trip)
    _empty("memory"), shutil.rmtree(f"{path}-restored")
    return peak


def _memory(folder: Path) -> Iterator[Row]:
    filled(folder / "tenth", 2 * MILLION).close(), filled(folder / "whole", 20 * MILLION).close()
    small, large = (in_fresh_process(peak_of_round_trip, folder / name) for name in ("tenth", "whole"))
    shutil.rmtree(folder / "whole")
    yield Row("private memory of both, 20M steps", large, "2M steps", small, "B", at_most=1.25)


def _second_snapshot(buf: ReplayBuffer) -> Iterator[Row]:
    url, add, waits, sent = "s3://bucket/again", adder(buf), [], []
    upload = threading.Thread(target=buf.snapshot, args=[url], kwargs={"progress": False})
    upload.start()
    while upload.is_alive():
        waits.append(timed(add))
        if len(waits) % 100 == 0:
            time.sleep(0.001)
    yield Row("the slowest `add` during an upload of 10M steps", max(waits), "the limit", 0.2, at_most=1)

    buf.extend(make_steps(-buf.stop % buf.split))
    buf.snapshot(url, progress=False)
    buf.extend(make_steps(buf.split))
    Prioritized(buf).update(np.arange(buf.start, buf.stop, 1000), 2.0)
    write, write_blocks = Bucket.write, Bucket.write_blocks
    Bucket.write = lambda self, key, data: (sent.append(len(data)), write(self, key, data))
    Bucket.write_blocks = lambda self, key, blocks, size: (sent.append(size), write_blocks(self, key, blocks, size))
    buf.snapshot(url, progress=False)
    Bucket.write, Bucket.write_blocks = write, write_blocks
    step_bytes = sum(rows.nbytes for rows in make_steps(1).values()) + 44
    changed = buf.split * (step_bytes + 8) + 4 * len(buf)  # the links of the chunk before it change too
    yield Row("sent by a second snapshot", sum(sent), "a new chunk, and the priorities", changed, "B", at_most=1.05)
