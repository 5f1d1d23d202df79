"""JPEG frames of 480x640. They are made up, unless MMREPLAY_VIDEO names an AV1 video to take them from."""

import itertools
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import av
import numpy as np
import simplejpeg

from mmreplay import Field, Offsets, ReplayBuffer, copy

from .harness import Row, disk_use, files_in, in_fresh_process, in_turns, peak_private_memory, read_through

FRAMES, FPS = 300, 30
JPEG = Field(codec="jpeg", quality=90)


def make_video(path: Path) -> None:
    """Pan over a scene whose spectrum falls as a photograph's does. The settings are LeRobot's defaults."""
    rng, side = np.random.default_rng(0), 1024
    frequencies = np.hypot(np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side)) + 1 / side
    light, *tints = (np.fft.irfft2(np.fft.rfft2(rng.normal(size=(side, side))) / frequencies**1.6) for _ in range(4))
    scene = 128 + 50 * light[..., None] / light.std() + 12 * np.stack(tints, -1) / np.std(tints)
    scene = scene.clip(0, 255).astype(np.uint8)
    os.environ["SVT_LOG"] = "1"  # errors only
    with av.open(str(path), "w") as video:
        stream = video.add_stream("libsvtav1", FPS, {"g": "2", "crf": "30"}, width=640, height=480, pix_fmt="yuv420p")
        for t in range(FRAMES):
            video.mux(stream.encode(av.VideoFrame.from_ndarray(scene[t : t + 480, t : t + 640].copy(), "rgb24")))
        video.mux(stream.encode())


def frames_of(path: Path | str) -> tuple[np.ndarray, list[int]]:
    """The first frames, and their timestamps."""
    with av.open(str(path)) as video:
        frames = [(one.to_ndarray(format="rgb24"), one.pts) for one in itertools.islice(video.decode(video=0), FRAMES)]
    return np.stack([pixels for pixels, _ in frames]), [stamp for _, stamp in frames]


def seek(video: av.container.InputContainer, stamps: np.ndarray) -> np.ndarray:
    frames, stream = [], video.streams.video[0]
    for stamp in stamps.tolist():
        video.seek(stamp, stream=stream)
        frames.append(next(one for one in video.decode(stream) if one.pts >= stamp).to_ndarray(format="rgb24"))
    return np.stack(frames)


def memory_in_use(path: str, source: str, count: str) -> float:
    """The peak while steps are added, sampled, checked and copied."""

    def use() -> None:
        with ReplayBuffer(path, schema={"camera": JPEG, "tokens": Field((None,), "int32")}) as buf:
            for n in range(int(count)):
                buf.add(camera=files[n % len(files)], tokens=np.ones(100 + n % 1900, np.int32), done=n % 200 == 199)
            for _ in range(20):
                buf.sample(32, view=Offsets({"camera": [-1, 0]}))
            buf.verify()
            copy(buf, f"{path}-copy", progress=False).close()

    files = ReplayBuffer(source).to_zarr()["camera"][:50].tolist()
    return peak_private_memory(use)


def run(folder: Path) -> Iterator[Row]:
    source = Path(os.environ.get("MMREPLAY_VIDEO") or folder / "scene.mp4")
    if "MMREPLAY_VIDEO" not in os.environ:
        make_video(source)
    frames, stamps = frames_of(source)
    rng, buf = np.random.default_rng(0), ReplayBuffer(folder / "one", schema={"camera": JPEG})
    buf.extend(camera=frames, action=rng.random((len(frames), 28), np.float32))
    files = buf.to_zarr()["camera"][:].tolist()
    yield Row("disk a frame, JPEG 90", disk_use(buf.path / "camera") / len(frames), "raw", frames[0].nbytes, "B", 10)
    errors = [np.mean((buf.get(at)["camera"] - frame.astype(float)) ** 2) for at, frame in enumerate(frames)]
    yield Row("PSNR of the worst frame", 10 * np.log10(255**2 / max(errors)), "the bound", 40, "dB", at_least=1)

    def one_by_one() -> None:
        np.stack([simplejpeg.decode_jpeg(files[at]) for at in rng.integers(len(files), size=32)])

    read_through(files_in(buf.path))
    with av.open(str(source)) as video:
        calls = {
            "ours": partial(buf.sample, 32),
            "plain": one_by_one,
            "AV1": lambda: seek(video, rng.choice(stamps, 32)),
        }
        took = in_turns(calls, 2)
    yield Row("`sample(32)`", took["ours"], "simplejpeg, one by one", took["plain"], better_by=1)
    yield Row("`sample(32)`", took["ours"], "seeking in AV1", took["AV1"], better_by=3)

    def two_frames() -> None:
        buf.get(rng.integers(len(buf) - 1, size=(32, 1)) + np.arange(2), fields="camera")

    view = Offsets({"camera": [-1, 0], "action": range(16)})
    took = in_turns({"ours": partial(buf.sample, 32, view=view), "plain": two_frames}, 2, 31)
    yield Row(
        "`sample(32)`, `Offsets` of 2 frames and 16 actions",
        took["ours"],
        "the frames alone",
        took["plain"],
        at_most=1.2,
    )

    names, some = ("high", "left", "right"), itertools.cycle(frames)
    robot = ReplayBuffer(folder / "three", schema=dict.fromkeys(names, JPEG))
    took = in_turns({"add": lambda: robot.add({name: next(some) for name in names}, action=np.zeros(28))}, 100, 9)
    yield Row("`add` with three cameras", took["add"], "the bound", 0.01, at_most=1)

    small, large = (in_fresh_process(memory_in_use, folder / str(n), buf.path, n) for n in (2000, 20_000))
    yield Row("private memory, 20,000 steps with a frame and tokens", large, "at 2,000", small, "B", within=20e6)
