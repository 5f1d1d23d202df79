"""Other people's datasets: memory and time at ten times the size, and LeRobot against its own videos."""

import os
import shutil
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import av
import numpy as np
import samples
import simplejpeg

from mmreplay import Offsets, ReplayBuffer, export_dataset, import_dataset

from .cameras import FRAMES, make_video, seek
from .harness import Row, in_fresh_process, in_turns, peak_private_memory, timed

CORES = os.cpu_count() or 1


def lerobot(path: Path, episodes: int, video: Path) -> Path:
    """Version 2, in which each episode has its own video. They are all links to one."""
    samples.lerobot(path, 2, [FRAMES] * episodes, draw=lambda n: np.zeros((1, 480, 640, 3), np.uint8), fps=30)
    for file in path.glob("videos/**/*.mp4"):
        file.unlink()
        file.hardlink_to(video)
    return path


def table(path: Path, episodes: int) -> None:
    rows = samples.table([1000] * episodes)
    if path.suffix == ".csv":
        rows.to_csv(path, index=False)
    else:
        rows.to_parquet(path)


def import_memory(source: str, path: str) -> float:
    return peak_private_memory(lambda: import_dataset(source, path).close())


def export_memory(store: str, path: str) -> float:
    return peak_private_memory(lambda: export_dataset(store, path, "lerobot"))


def transcode(videos: list[Path]) -> None:
    """The least that an import must do: each core decodes a video, and encodes its frames."""

    def one(path: Path) -> None:
        reformatter = av.video.reformatter.VideoReformatter()
        with av.open(str(path)) as video:
            for frame in video.decode(video=0):
                simplejpeg.encode_jpeg(reformatter.reformat(frame, format="rgb24").to_ndarray(), 90, "RGB", "420")

    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(one, videos))


def _tenfold(name: str, measure: Callable[[int], float], steps: int) -> Iterator[Row]:
    """`measure` takes the factor on the size, and returns the memory of a fresh process."""
    memory = {}
    took = {factor: timed(lambda factor=factor: memory.update({factor: measure(factor)})) for factor in (1, 10)}
    yield Row(f"{name}, {10 * steps:,} steps", took[10], "a tenth of them", took[1], at_most=12)
    yield Row("its peak private memory", memory[10], "a tenth of them", memory[1], "B", within=40e6)


def run(folder: Path) -> Iterator[Row]:
    make_video(video := folder / "scene.mp4")
    source = lerobot(folder / "videos", 2 * CORES, video)
    videos, times = sorted(source.glob("videos/**/*.mp4")), []
    for _ in range(5):
        shutil.rmtree(folder / "store", ignore_errors=True)
        times.append(
            (timed(lambda: import_dataset(source, folder / "store").close()), timed(partial(transcode, videos)))
        )
    ours, least = map(statistics.median, zip(*times, strict=True))
    yield Row(
        f"LeRobot import, {len(videos) * FRAMES:,} frames of 480x640", ours, "decoding and encoding", least, at_most=1.3
    )

    rng, view = np.random.default_rng(0), Offsets({"obs": [-1, 0], "action": range(16)})
    with ReplayBuffer(folder / "store", mode="r") as buf, av.open(str(video)) as opened:
        stamps = np.sort([packet.pts for packet in opened.demux(video=0) if packet.pts is not None])
        actions, stream = rng.random((FRAMES, 2), np.float32), opened.streams.video[0]
        stream.codec_context.thread_type = "AUTO"

        def from_video() -> object:
            picked = rng.integers(1, FRAMES - 16, 32)
            pairs = [
                [seek(opened, stamps[at - 1 : at])[0], next(opened.decode(stream)).to_ndarray(format="rgb24")]
                for at in picked
            ]
            return np.array(pairs), actions[picked[:, None] + np.arange(16)]

        took = in_turns({"ours": lambda: buf.sample(32, view=view), "video": from_video}, repeat=2, rounds=7)
    yield Row(
        "then a batch of 32, with 2 frames and 16 actions", took["ours"], "from the video", took["video"], better_by=3
    )
    shutil.rmtree(folder / "store")

    makers: dict[str, tuple[str, int, Callable[[Path, int], object]]] = {
        "LeRobot": ("set", 2 * FRAMES, lambda path, k: lerobot(path, 2 * k, video)),
        "RLDS": ("set", 10_000, lambda path, k: samples.rlds(path, [100] * 100 * k)),
        "robomimic": ("a.hdf5", 400_000, lambda path, k: samples.robomimic(path, "isaac", [1000] * 400 * k)),
        "Parquet": ("a.parquet", 1_000_000, lambda path, k: table(path, 1000 * k)),
        "CSV": ("a.csv", 500_000, lambda path, k: table(path, 500 * k)),
    }
    for name, (file, steps, make) in makers.items():
        for factor in (1, 10):
            (folder / f"{factor}").mkdir()
            make(folder / f"{factor}" / file, factor)
        importing = partial(_in_folder, import_memory, folder, file, "store")
        yield from _tenfold(f"import of {name}", importing, steps)
        if name == "LeRobot":
            yield from _tenfold("export to LeRobot", partial(_in_folder, export_memory, folder, "store", "out"), steps)
        for factor in (1, 10):
            shutil.rmtree(folder / f"{factor}")


def _in_folder(function: Callable[[str, str], float], folder: Path, source: str, output: str, factor: int) -> float:
    return in_fresh_process(function, folder / f"{factor}" / source, folder / f"{factor}" / output)
