import io
import os
import struct
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import simplejpeg
from PIL import Image

import mmreplay
from mmreplay import Batch, Field, ReplayBuffer, Window
from mmreplay.errors import DamageError, ReplayWarning, SchemaError
from mmreplay.schema import jpeg
from mmreplay.store import meta
from mmreplay.store.system.folder import Folder

from ...helpers import chunk_file, contents, flip, python

JPEG = Field(codec="jpeg")


def scenes(count, shape=(48, 64, 3)):
    """Smooth pictures, in which no two channels or frames are alike."""
    t, y, x, colour = np.ogrid[:count, : shape[0], : shape[1], : (*shape, 1)[2]]
    waves = np.sin(x / 17 + t + 2 * colour) + np.cos(y / 13 - 0.7 * t)
    return (128 + 55 * waves).astype(np.uint8).reshape(count, *shape)


def saved(pixels, format="JPEG", **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def loaded(file):
    return np.asarray(Image.open(io.BytesIO(file)))


def decibels(got, pixels):
    assert got.shape == pixels.shape and got.dtype == np.uint8
    return 10 * np.log10(255**2 / np.mean((got.astype(float) - pixels) ** 2))


class Files:
    def read(self, steps, ids, fields):
        return steps.read(ids, fields, decode=False), {}


def files_of(buf, name="x"):
    return buf.get(buf.ids, fields=name, view=Files())[name].tolist()


@pytest.mark.parametrize("shape", [(48, 64, 3), (33, 17, 3), (48, 64), (9, 7, 1)])
def test_pixels_come_back_close_by_every_way_in_and_out(path, shape):
    buf, film = ReplayBuffer(path, split=4, schema={"x": JPEG}), scenes(10, shape)
    buf.add(x=film[0])
    buf.add(x=np.asfortranarray(film[1]))
    buf.add(x=film[2].astype(np.int64).tolist())
    buf.extend(x=film[3:6])
    buf.extend(x=list(film[6:8]))
    buf.vector_writer(3).add(x=[film[8], None, film[9]], where=[True, False, True])
    whole = buf.get(buf.ids)["x"]
    assert min(map(decibels, whole, film)) > 35 and buf.verify() == 10
    assert buf.schema["x"] == Field(shape, np.uint8, codec="jpeg", quality=90)
    ids = np.array([[9, 0, 0], [4, 9, 1]])
    assert (buf.get(ids)["x"] == whole[ids]).all() and (buf.get(7)["x"] == whole[7]).all()
    assert buf.get([])["x"].shape == (0, *shape)
    for target in (np.empty((3, *shape), np.uint8), np.empty((6, *shape), np.uint8)[::2]):
        for where in ([2, 2, 5], range(3)):
            buf.get(where, out=Batch(x=target))
            assert (target == whole[where]).all()


def test_quality_trades_size_for_error(tmp_path):
    found = []
    for quality in (20, 90, 100):
        buf = ReplayBuffer(tmp_path / str(quality), schema={"x": Field(codec="jpeg", quality=quality)})
        buf.extend(x=scenes(1))
        found.append((len(files_of(buf)[0]), decibels(buf.get([0])["x"], scenes(1))))
    assert (np.diff(found, axis=0) > 0).all()


def test_files_are_kept_as_they_are_and_read_as_pillow_reads_them(path):
    film = scenes(6)
    options = [{}, {"progressive": True}, {"subsampling": 0, "comment": b"hello"}, {"quality": 30}, {}, {}]
    files = [saved(pixels, **some) for pixels, some in zip(film, options, strict=True)]
    buf = ReplayBuffer(path, schema={"x": JPEG})
    buf.add(x=np.frombuffer(files[0], np.uint8)[:, None])  # as older OpenCV gives it
    buf.add(x=bytearray(files[1]))
    buf.add(x=np.frombuffer(files[2], np.uint8))
    buf.extend(x=[files[3], memoryview(files[4]), files[5], film[0]])
    assert buf.schema["x"].shape == (48, 64, 3) and files_of(buf)[:6] == files == buf.to_zarr()["x"][:6].tolist()
    assert np.abs(buf.get(range(6))["x"].astype(int) - [loaded(file) for file in files]).max() <= 1
    buf.add(x=saved(film[0, :, :, 0]))  # grey
    assert np.ptp(buf.get(7)["x"], axis=-1).max() == 0


def with_size(file, height, width):
    at = file.index(b"\xff\xc0") + 5
    return file[:at] + struct.pack(">HH", height, width) + file[at + 4 :]


GOOD = saved(scenes(1)[0])
BAD = {
    "empty": b"",
    "text": b"not a picture",
    "png": saved(scenes(1)[0], "PNG"),
    "other size": saved(scenes(1, (64, 48, 3))[0]),
    "cut short": GOOD[: len(GOOD) * 3 // 4],
    "header only": GOOD[:30],
    "huge": with_size(GOOD, 65000, 65000),
    "floats": scenes(1)[0] / 255,
    "channels first": scenes(1)[0].transpose(2, 0, 1),
    "too bright": scenes(1)[0].astype(int) + 200,
    "none": None,
    "path": "frame.jpg",
    "open file": io.BytesIO(GOOD),
    "result of imencode": (True, np.frombuffer(GOOD, np.uint8)),
    "palette": Image.fromarray(scenes(1)[0]).convert("P"),
    "one line": scenes(1)[0, 0],
    "several files": np.frombuffer(GOOD * 2, np.uint8).reshape(2, -1),
}


@pytest.mark.parametrize("bad", BAD)
def test_what_is_no_such_frame_is_refused_whole(path, bad):
    buf = ReplayBuffer(path, schema={"x": JPEG})
    buf.add(x=GOOD, n=0)
    buf.flush()
    before = contents(path, but="live")
    for write in (buf.extend, buf.vector_writer(2).add):
        with pytest.raises(SchemaError, match="field 'x' got"):
            write(x=[GOOD, BAD[bad]], n=[1, 2])
    with pytest.raises(SchemaError, match="field 'x' got"):
        buf.add(x=BAD[bad], n=1)
    assert len(buf) == 1 and contents(path, but="live") == before


@pytest.mark.parametrize("bad", sorted(BAD.keys() - {"other size"}))
def test_a_bad_first_frame_fixes_nothing(path, bad):
    buf = ReplayBuffer(path, schema={"x": JPEG})
    with pytest.raises(SchemaError, match="'x'"):
        buf.add(x=BAD[bad])
    assert buf.schema["x"].shape is None and buf.add(x=scenes(1, (8, 8))[0]) == 0


@pytest.mark.parametrize(
    "options",
    [{"quality": 0}, {"quality": 101}, {"quality": 0.9}, {"dtype": "float32"}, {"mutable": True}]
    + [{"shape": shape} for shape in [(3, 8, 8), (8, 8, 4), (8,), (None, 8, 3), (70_000, 8)]],
)
def test_declarations_that_jpeg_cannot_meet(options):
    with pytest.raises(SchemaError):
        Field(codec="jpeg", **options)


def test_a_quality_needs_the_codec_and_add_never_chooses_it(path):
    with pytest.raises(SchemaError, match="quality"):
        Field(codec="zstd", quality=90)
    buf = ReplayBuffer(path)
    buf.add(pixels=scenes(1)[0], file=GOOD)
    assert buf.schema == {"pixels": Field((48, 64, 3), np.uint8), "file": Field((), bytes)}


@pytest.mark.parametrize("axis", [None, 0, -1])
def test_a_pool_encodes_and_stores_each_frame_once(path, axis, monkeypatch):
    calls, encode = [], jpeg.encode
    field, film = Field(codec="jpeg", pool="p", stack_axis=axis), scenes(13, (24, 32))
    buf = ReplayBuffer(path, schema={"x": field, "next_x": field})
    rows = [film[t] if axis is None else np.moveaxis(film[t : t + 3], 0, axis) for t in range(11)]
    buf.add(x=rows[0], next_x=rows[1])
    monkeypatch.setattr(jpeg, "encode", lambda *arguments: calls.append(1) or encode(*arguments))
    buf.add(x=rows[1], next_x=rows[2])
    buf.extend(x=np.array(rows[2:10]), next_x=rows[3:11])
    batch = buf.get(np.arange(10))
    assert len(calls) == 9 and (batch["x"][1:] == batch["next_x"][:-1]).all()
    assert decibels(batch["x"], np.array(rows[:10])) > 38
    new = mmreplay.copy(buf, path.with_name("copy"))
    assert len(calls) == 9 and files_of(new) == files_of(buf)
    assert new.to_zarr()["_mmreplay/pools/p/end"][9] == (11 if axis is None else 13)


def test_a_metadata_file_without_the_quality_is_damaged(path):
    with ReplayBuffer(path, schema={"x": JPEG}) as buf:
        buf.extend(x=scenes(1))
    root = Folder(str(path))
    meta.save(root, replace(meta.load(root), fields={"x": Field((48, 64, 3), codec="jpeg")}))
    with pytest.raises(DamageError, match=r"meta\.json is damaged.*schema is not complete"):
        ReplayBuffer(path)


def test_a_quality_that_is_not_declared_is_that_of_the_store(tmp_path, path):
    with ReplayBuffer(path, schema={"x": Field(codec="jpeg", quality=98)}) as buf:
        buf.extend(x=scenes(2))
    buf = ReplayBuffer(path, schema={"x": JPEG})
    new = mmreplay.copy(buf, tmp_path / "pooled", schema={"x": Field(codec="jpeg", pool="p")})
    assert files_of(new) == files_of(buf) and new.schema["x"].quality == 98
    with pytest.raises(SchemaError, match="quality=90.*quality=98"):
        ReplayBuffer(path, schema={"x": Field(codec="jpeg", quality=90)})


def test_a_copy_makes_frames_of_files_that_were_stored_as_bytes(tmp_path, path):
    buf, padded = ReplayBuffer(path), GOOD + bytes(100)
    buf.add(x=GOOD, y=np.frombuffer(padded, np.uint8))
    new = mmreplay.copy(buf, tmp_path / "new", schema={"x": JPEG, "y": JPEG})
    assert (files_of(new), files_of(new, "y"), new.schema["y"].shape) == ([GOOD], [padded], (48, 64, 3))


def test_a_stack_of_files(path):
    files = [saved(pixels) for pixels in scenes(3)]
    buf = ReplayBuffer(path, schema={"x": Field(codec="jpeg", pool="p", stack_axis=0)})
    buf.add(x=files[:2])
    assert buf.schema["x"].shape == (2, 48, 64, 3) and files_of(buf) == [files[:2]]
    for bad in (files, files[0], [files[0], scenes(1)[0]], [files[0], b"no"]):
        with pytest.raises(SchemaError, match="field 'x' got"):
            buf.add(x=bad)


def test_a_copy_encodes_again_only_if_it_must(tmp_path, path):
    buf = ReplayBuffer(path, schema={"x": JPEG})
    buf.extend(x=scenes(5), n=range(5))
    pixels = buf.get(buf.ids)["x"]
    kept = [
        {},
        {"schema": {"x": Field(codec="jpeg", quality=95, pool="p")}},
        {"derive": {"y": lambda b: b["x"][:, 0, 0]}},
    ]
    for at, options in enumerate(kept):
        assert files_of(new := mmreplay.copy(buf, tmp_path / str(at), **options)) == files_of(buf)
    assert (new.get(new.ids)["y"] == pixels[:, 0, 0]).all()
    small = mmreplay.copy(buf, tmp_path / "small", schema={"x": Field(codec="jpeg", quality=30)})
    assert len(files_of(small)[0]) < len(files_of(buf)[0]) and decibels(small.get(small.ids)["x"], pixels) > 28
    raw = mmreplay.copy(buf, tmp_path / "raw", schema={"x": Field()})
    assert (raw.get(raw.ids)["x"] == pixels).all() and raw.schema["x"].codec is None
    assert files_of(mmreplay.merge([small, buf], tmp_path / "both")) == files_of(small) + files_of(buf)
    pooled = mmreplay.merge([small, buf], tmp_path / "pooled", schema={"x": Field(codec="jpeg", pool="p")})
    assert files_of(pooled) == files_of(small) + files_of(buf)
    with pytest.warns(ReplayWarning, match="field 'x' of .*raw is encoded as JPEG"):
        mmreplay.merge([buf, raw], tmp_path / "lossy")
    with pytest.raises(SchemaError, match="field 'n': .*shape"):
        mmreplay.copy(buf, tmp_path / "no", schema={"n": JPEG})


@pytest.mark.parametrize("size", [(65000, 65000), (48, 32), (0, 0)])
def test_a_stored_header_with_another_size_is_damage_and_takes_no_memory(path, size):
    with ReplayBuffer(path, split=4, schema={"x": JPEG}) as buf:
        buf.extend(x=[GOOD] * 5)
    file = chunk_file(path, "x", 0)
    data = file.read_bytes()
    at = data.rindex(GOOD)
    file.write_bytes(data[:at] + with_size(GOOD, *size))
    buf = ReplayBuffer(path, mode="r")
    tracemalloc.start()
    for ids in (range(4), [3], [0, 3], range(3, 5)):
        for view in (None, Files(), Window(1)):
            with pytest.raises(DamageError, match="id 3 of field 'x'.*does not decode"):
                buf.get(ids, view=view)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e6 and buf.get(range(3))["x"].shape == (3, 48, 64, 3)


def test_verify_finds_damage_that_still_decodes(path):
    with ReplayBuffer(path, split=2, schema={"x": JPEG}) as buf:
        buf.extend(x=[GOOD] * 3)
    file = chunk_file(path, "x", 0)
    flip(file, file.read_bytes().index(b"\xff\xdb") + 5)  # in a table of quantization
    buf = ReplayBuffer(path, mode="r")
    assert (buf.get(0)["x"] != buf.get(1)["x"]).any()
    with pytest.raises(DamageError, match="ids 0-1"):
        buf.verify()


def test_large_batches_are_decoded_on_threads_and_name_their_damage(path):
    film = scenes(12, (240, 320, 3))
    with ReplayBuffer(path, split=12, schema={"x": JPEG}) as buf:
        buf.extend(x=film)
        files = files_of(buf)
        assert (buf.get(np.arange(12))["x"] == [simplejpeg.decode_jpeg(file) for file in files]).all()
        buf.add(x=film[0])
    with open(chunk_file(path, "x", 0), "r+b") as file:
        os.pwrite(file.fileno(), b"\xff\xd9", file.read().index(files[7]) + len(files[7]) // 2)
    with pytest.raises(DamageError, match="id 7 of field 'x'"):
        ReplayBuffer(path, mode="r").get(np.arange(12))


def test_the_default_split_goes_by_the_size_of_the_files(tmp_path):
    frame, splits = scenes(1, (480, 640, 3))[0], {}
    for name, field in {"raw": Field(), "jpeg": JPEG}.items():
        buf = ReplayBuffer(tmp_path / name, schema={"x": field})
        buf.add(x=frame)
        splits[name] = buf.split
    assert 10 * splits["raw"] < splits["jpeg"] <= (256 << 20) // len(files_of(buf)[0])


def test_without_the_extra_only_the_frames_are_out_of_reach(path):
    with ReplayBuffer(path, schema={"x": JPEG}) as buf:
        buf.add(x=GOOD, n=1)
    script = """
        import sys, mmreplay
        sys.modules["simplejpeg"] = None
        buf = mmreplay.ReplayBuffer(sys.argv[1])
        assert buf.verify() == buf.sample(1, fields="n")["n"][0] == 1
        for call in (lambda: buf.sample(1), lambda: buf.add(x=b"\\xff\\xd8\\xff", n=2)):
            try:
                call()
            except ImportError as error:
                print(error)
    """
    assert python(script, path).count("mmreplay[jpeg]") == 2
