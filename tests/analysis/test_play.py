import gc
import sys
import tracemalloc
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from mmreplay import Field, ReplayBuffer
from mmreplay.analysis.mp4 import Mp4Writer
from mmreplay.analysis.play import play
from mmreplay.errors import SchemaError

from ..helpers import python

RED, GREEN, BLUE = (200, 30, 30), (30, 200, 30), (30, 30, 200)


def flat(count, shape, values, dtype=np.uint8):
    """`count` rows of one shape. `values` is spread over them."""
    return np.broadcast_to(np.asarray(values, dtype), (count, *shape))


def decoded(file):
    with av.open(str(file)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]).astype(int)


def assert_near(got, expected):
    np.testing.assert_allclose(got, np.broadcast_to(expected, np.shape(got)), atol=5)


@pytest.mark.parametrize(("fps", "rate"), [(240, 240), (29.97, Fraction(2997, 100)), (0.5, Fraction(1, 2))])
def test_an_mp4_is_what_browsers_play(path, tmp_path, fps, rate):
    buf, file = ReplayBuffer(path), tmp_path / "a.MP4"
    buf.extend(obs=flat(6, (301, 203, 3), RED))
    assert play(buf, 0, file, [], fps) == (6, ["obs"])
    with av.open(str(file)) as container:
        (stream,) = container.streams
        codec = stream.codec_context
        assert (codec.name, codec.format.name, stream.average_rate) == ("h264", "yuv420p", rate)
        assert stream.duration * stream.time_base == Fraction(6) / rate and codec.colorspace == 6
    assert file.read_bytes().index(b"moov") < file.read_bytes().index(b"mdat")
    frames = decoded(file)
    assert frames.shape == (6, 302, 204, 3)
    assert_near(frames, RED)


def test_every_kind_of_camera_side_by_side(path, tmp_path):
    shades = np.arange(4) * 85
    over_time = shades[:, None, None]
    stack = np.stack([np.full(4, 99), shades], axis=1)[..., None, None]
    depth = flat(4, (128, 128), over_time / 50 + 1, np.float32).copy()
    depth[:, 0, :2] = np.nan, np.inf
    cameras = {
        "jpeg": flat(4, (256, 256, 3), RED),
        "first": flat(4, (3, 64, 64), np.reshape(GREEN, (3, 1, 1))),
        "grey": flat(4, (32, 32), over_time),
        "depth": depth,
        "stack": flat(4, (2, 16, 16), stack),
        "short": flat(4, (150, 256, 3), BLUE),
    }
    buf = ReplayBuffer(path, schema={"obs/jpeg": Field(codec="jpeg"), "obs/stack": Field(pool="p", stack_axis=0)})
    other = buf.writer()
    for t in range(4):  # another writer's steps lie between those of the episode
        step = {name: rows[t] for name, rows in cameras.items()} | {"state": [t, t]}
        buf.add(obs=step, next_obs={"grey": step["grey"]})
        other.add(obs={name: np.zeros_like(row) for name, row in step.items()}, next_obs={"grey": step["grey"]})

    assert play(buf, 0, tmp_path / "a.mp4", [], 20) == (4, [f"obs/{name}" for name in cameras])
    frames = decoded(tmp_path / "a.mp4")
    assert frames.shape == (4, 256, 6 * 256, 3)
    for at, expected in enumerate([RED, GREEN, shades[:, None], shades[:, None], shades[:, None], BLUE]):
        assert_near(frames[:, 128, at * 256 + 128], expected)
    assert_near(frames[:, [20, 235], -128], 0)

    assert play(buf, 0, tmp_path / "a.gif", [], 20)[1] == ["obs/jpeg"]
    assert len(play(buf, 0, tmp_path / "a.gif", ["obs"], 20)[1]) == 6
    play(buf, 0, tmp_path / "a.gif", ["obs/first", "next_obs", "obs/state"], 20)
    with Image.open(tmp_path / "a.gif") as gif:
        gif.seek(2)
        assert gif.size == (2 * 256 + 480, 280)
        assert_near(np.asarray(gif.convert("RGB"))[140, [128, 384]], [GREEN, [170] * 3])


def test_many_cameras_go_into_rows(path, tmp_path):
    buf = ReplayBuffer(path)
    buf.extend({f"camera{n}": flat(1, (16, 1500), 50 + 50 * n) for n in range(3)})
    play(buf, 0, tmp_path / "a.mp4", [], 20)
    (frame,) = decoded(tmp_path / "a.mp4")
    assert frame.shape == (32, 3000, 3)
    assert_near(frame[8::16, 750::1500, 0], [[50, 100], [150, 0]])


def test_a_long_episode_is_streamed_in_full(path, tmp_path):
    count, buf = 2000, ReplayBuffer(path, schema={"obs": Field(pool="p")})
    for _ in range(count // 100):
        buf.extend(obs=flat(100, (130, 130, 3), RED))
    tracemalloc.start()
    try:
        play(buf, 0, tmp_path / "a.mp4", [], 20)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    with av.open(str(tmp_path / "a.mp4")) as container:
        assert container.streams[0].frames == count and peak < count * 130 * 130 * 3 / 3


@pytest.mark.parametrize("name", ["a.mp4", "a.gif", "a.png", "a.webp"])
def test_the_cursor_of_a_chart_moves(path, tmp_path, name):
    buf = ReplayBuffer(path)
    buf.extend(obs=[np.nan, 1, 2, np.nan], note=list("abcd"))
    play(buf, 0, tmp_path / name, [], 20)
    if name == "a.mp4":
        frames = decoded(tmp_path / name)
    else:
        with Image.open(tmp_path / name) as image:
            frames = np.stack([(image.seek(at), np.asarray(image.convert("RGB")))[1] for at in range(4)])
    gaps = np.diff(frames[:, 0, :, 0].argmin(axis=1))
    assert gaps.min() > 100 and np.ptp(gaps) <= 2


def test_mistakes(path, tmp_path, monkeypatch):
    buf = ReplayBuffer(path)
    buf.add(obs=np.zeros((8, 8), np.uint8), note="a")
    for name in ("note", "ob"):
        with pytest.raises(SchemaError, match=rf"got the field '{name}' to play, expected one of \['obs'\]"):
            play(buf, 0, tmp_path / "a.mp4", ["obs", name], 20)
    with pytest.raises(ValueError, match="expected from 0.001 to 1000"):
        play(buf, 0, tmp_path / "a.mp4", [], 1e9)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ModuleNotFoundError, match=r"mmreplay\[video\]"):
        play(buf, 0, tmp_path / "a.mp4", [], 20)
    play(buf, 0, tmp_path / "a.gif", [], 20)


def test_pyav_is_imported_only_for_a_video():
    assert python("import sys, mmreplay.cli.main; print('av' in sys.modules)") == "False\n"


def test_rgba_is_told_from_a_stack_and_a_dark_map_is_brightened(path, tmp_path):
    buf, size = ReplayBuffer(path), (3, (256, 256, 4))
    classes = flat(3, (256, 256), np.arange(256) // 64)
    buf.extend(rgba=flat(*size, (*RED, 255)), stack=flat(*size, (*RED, 90)), classes=classes)
    play(buf, 0, tmp_path / "a.mp4", [], 20)
    found = decoded(tmp_path / "a.mp4")[0, 128]
    assert_near(found[[128, 384, 544, 736]], [RED, [90] * 3, [0] * 3, [255] * 3])


def test_a_closed_writer_has_let_go_of_its_encoder(tmp_path):
    """A forked child that collected the encoder would wait for ever for its threads."""

    def encoders():
        return sum(type(value) is av.VideoCodecContext for value in gc.get_objects())

    gc.collect()
    before = encoders()
    with Mp4Writer(tmp_path / "a.mp4", (16, 16, 3), 20) as writer:
        writer.add(np.zeros((16, 16, 3), np.uint8))
        assert encoders() == before + 1
    assert encoders() == before
