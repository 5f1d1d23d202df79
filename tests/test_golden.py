"""Stores that earlier releases wrote must open, whole. `python -m tests.test_golden` adds those that are missing."""

import json
import os
import struct
import tempfile
import zipfile
from pathlib import Path

import numcodecs
import numpy as np
import pytest
import simplejpeg
import xxhash

from mmreplay import Field, Prioritized, ReplayBuffer, Window
from mmreplay.schema.field import flatten
from mmreplay.store import features

from .helpers import assert_same, finish, listed, start

GOLDEN = Path(__file__).with_name("golden")
ENCODINGS = {
    "raw": {},
    "zstd": {"codec": "zstd"},
    "lz4": {"codec": "lz4"},
    "pooled": {"pool": "p", "stack_axis": 0},
    "pooled-zstd": {"pool": "p", "stack_axis": -1, "codec": "zstd"},
}
# For the features that concern ends: the flags of six steps, of which the third terminates and the sixth times out.
ENDS = {
    "agents": {"terminated": {"red": [0, 1, 1, 0, 1, 1], "blue": [0, 0, 1, 0, 0, 0]}, "truncated": [0, 0, 0, 0, 0, 1]},
    "time-outs": {"dones": [0, 0, 1, 0, 0, 1], "timeouts": [0, 0, 0, 0, 0, 1]},
}
# For the other features: the fields of a store, which has the same steps as those above.
FIELDS = {
    "jpeg": {
        "camera": {"codec": "jpeg", "quality": 100},
        "film": {"codec": "jpeg", "quality": 100, "pool": "f", "stack_axis": 0},
    },
    "ragged": {"points": {"shape": (None, 2)}, "tokens": {"shape": (None,), "codec": "zstd", "pool": "t"}},
    "bytes": {"blob": {"dtype": bytes}, "pair": {"dtype": bytes, "codec": "lz4"}},
    "bfloat16": {"logit": {"dtype": "bfloat16"}, "logits": {"dtype": "bfloat16", "codec": "zstd"}},
    "defaults": {"bonus": {"default": float("-inf")}, "goal": {"default": [1, 2]}},
}
LOGS = ("labels", "history")
STORES = {file.stem.partition("-")[2]: file for file in sorted(GOLDEN.glob("*.zip"))}


def more_fields(ids, name):
    """Values for the fields of `FIELDS[name]`. These must never change either."""
    n = np.array(ids)
    grey = np.broadcast_to((n[:, None] + np.arange(2)).astype(np.uint8)[..., None, None], (len(n), 2, 8, 8))
    values = {
        "camera": grey[:, 0, :, :, None].repeat(3, -1),
        "film": grey,
        "points": np.fromiter((np.full((k % 3, 2), k / 2, np.float32) for k in ids), object),
        "tokens": np.fromiter((np.arange(1, 2 + k // 2 % 4) for k in ids), object),
        "blob": np.array([b"\0%d\0" % k * (k % 3) for k in ids], object),
        "pair": np.array([[b"", b"%d" % k] for k in ids], object),
        "logit": (n / 4).astype(Field(dtype="bfloat16").dtype),
        "logits": (n[:, None] * [-1, 2.0**100]).astype("bfloat16"),
        "bonus": np.where(n % 2, n, -np.inf),
        "goal": n[:, None] * [1, 2],
    }
    return {field: values[field] for field in FIELDS.get(name, ())}


def steps(ids, name=None):
    """What the stores hold, so it must never change."""
    n = np.array(ids)
    frames = (n[:, None, None] + np.arange(4)[:, None] + np.arange(4)).astype(np.uint8)
    return {
        "value": n / 4,
        "obs": {"image": frames},
        "next_obs": {"image": frames + 1},
        "note": np.array([f"é{k}" * (k % 3) for k in ids], object),
        "reward": n.astype(np.float32),
        "done": n % 5 == 4,
        **more_fields(ids, name),
    }


def write(path, encoding):
    """Wrapped, from two writers, and killed with three steps after the commit."""
    image = Field(**ENCODINGS.get(encoding, {}))
    schema = {"obs/image": image, "next_obs/image": image, "value": Field(mutable=True)}
    note = Field(dtype=str, codec=image.codec if image.codec in ("zstd", "lz4") else None)
    schema |= {name: Field(**options) for name, options in FIELDS.get(encoding, {}).items()}
    buf = ReplayBuffer(path, 12, 8, schema={**schema, "note": note})
    buf.extend(steps(range(15), encoding))
    buf.writer().extend(steps(range(15, 18), encoding))
    Prioritized(buf).update([10, 12], [3, 0.5])
    buf.attrs["env"] = "Golden-v0"
    buf.flush()
    for n in range(18, 21):
        buf.extend(steps([n], encoding))
    os._exit(0)


def write_ends(path, name):
    with ReplayBuffer(path, split=4) as buf:
        buf.extend(ENDS[name])


def write_log(path, name):
    """Wrapped, from two writers, and killed with an open episode, and with steps and labels after the commit."""
    buf = ReplayBuffer(path, 8, 4, history=name == "history")
    other = buf.writer()
    other.extend(reward=[0.5, 0.5], done=[False, False])
    for n in range(3):
        buf.extend(reward=[float(n)] * 3, done=[False, False, n != 1])
        if name == "labels":
            buf.end_episode(success=n == 1, score=n / 2, task=f"fold the towel é{n}")
    buf.end_episode()
    buf.flush()
    other.add(reward=4, done=False)
    if name == "labels":
        buf.label(8, hidden=True)
    os._exit(0)


@pytest.fixture(params=[*ENCODINGS, *FIELDS])
def name(request):
    return request.param


@pytest.fixture
def store(name, tmp_path):
    with zipfile.ZipFile(STORES[name]) as archive:
        archive.extractall(tmp_path)
    return tmp_path


def test_each_encoding_and_each_feature_has_a_store():
    assert features.known() <= {*ENCODINGS, *FIELDS, *ENDS, *LOGS} == STORES.keys()


@pytest.mark.parametrize("name", ENDS)
def test_ends_of_format_2_keep_their_meaning(store, name):
    with ReplayBuffer(store) as buf:
        buf.extend(ENDS[name])
        table = buf.episodes()
        assert table["end"].tolist() == ["terminated", "truncated"] * 2 and buf.verify() == 12
        assert table["length"].tolist() == [3] * 4


def sound_pieces(file, row_bytes, ends_piece):
    """The rows of a file of the episode log, as docs/format.md describes it."""
    data, first = file.read_bytes(), 0
    rows = [data[at : at + row_bytes] for at in range(0, len(data), row_bytes)]
    for at in (at for at, row in enumerate(rows) if ends_piece(row)):
        piece = b"".join(rows[first : at + 1])
        assert int.from_bytes(piece[-8:], "little") == (xxhash.xxh3_64_intdigest(piece[:-8], first) or 1)
        first = at + 1
    assert first == len(rows)
    return rows


@pytest.mark.parametrize("mode", ["r", "a"])
@pytest.mark.parametrize("name", ["labels"])
def test_labels_keep_their_values(store, mode):
    rows = sound_pieces(store / "_mmreplay/control/labels.0", 24, lambda row: struct.unpack("<3q", row)[0] == -2)
    words, task = (
        [struct.unpack("<3q", row) for row in rows],
        list(PlainReader(store).meta["labels"]["types"]).index("task"),
    )
    reference = next(value for kind, episode, value in words if (kind, episode) == (task + 1, 5))
    assert b"".join(row[8:] for row in rows[reference >> 20 :])[: reference % 2**20].decode() == "fold the towel é1"
    with ReplayBuffer(store, mode=mode) as buf:
        table = buf.episodes(hidden=True)
        assert buf.verify() == 8 and table["end"].tolist() == ["cut short", "terminated", "finished", "terminated"]
        assert table["task"].tolist() == ["", *(f"fold the towel é{n}" for n in range(3))]
        assert table["success"].tolist() == [False, False, True, False] and table["score"][1:].tolist() == [0, 0.5, 1]
        assert buf.episodes()["first_id"].tolist() == [0, 2, 5]


@pytest.mark.parametrize("mode", ["r", "a"])
@pytest.mark.parametrize("name", ["history"])
def test_a_history_keeps_its_rows(store, mode):
    rows = sound_pieces(store / "_mmreplay/control/history", 56, lambda row: any(row[-8:]))
    assert [struct.unpack("<3q2di2hQ", row)[:4] for row in rows] == [(2, 4, 3, 0.0), (5, 10, 6, 9.0)]
    with ReplayBuffer(store, mode=mode) as buf:
        table = buf.episodes(history=True)
        assert buf.verify() == 8 and table["end"].tolist() == ["cut short", "terminated", "terminated"]
        assert (table["length"].tolist(), table["return"].tolist()) == ([3, 3, 6], [5, 0, 9])
        assert table["stream"].tolist() == [0, 1, 1] and table["time"][1] > 1.7e9


@pytest.mark.parametrize("name", ["defaults"])
def test_defaults_keep_their_values(store):
    with ReplayBuffer(store) as buf:
        step = buf.get(buf.extend(steps([21])))
        assert (step["bonus"].tolist(), step["goal"].tolist()) == ([-np.inf], [[1, 2]])


@pytest.mark.parametrize("mode", ["r", "a"])
def test_it_opens_whole_and_takes_steps(store, name, mode):
    with ReplayBuffer(store, mode=mode) as buf:
        assert (buf.ids, buf.verify(), dict(buf.attrs)) == (range(9, 21), 12, {"env": "Golden-v0"})
        assert_same(buf.get(buf.ids), steps(buf.ids, name))
        assert Prioritized(buf).priorities([9, 10, 12, 20]).tolist() == [1, 3, 0.5, 3]
        assert buf.episodes()["first_id"].tolist() == [5, 10, 15, 18, 20]
        assert buf.get(13, view=Window(4, across_episodes=True)).step_ids.tolist() == [13, 14, 18, 19]
        if mode == "a":
            buf.extend(steps(range(21, 26), name))
            assert_same(buf.get(buf.ids), steps(range(14, 26), name))
            assert buf.verify() == 12 and buf.to_zarr()["reward"][14:].tolist() == list(range(14, 26))


class PlainReader:
    """Only what docs/format.md says, and nothing of the package."""

    def __init__(self, root):
        self.root, self.meta = root, json.loads((root / "_mmreplay/control/meta.json").read_text())
        self.split, self.fields = self.meta["split"], self.meta["fields"]

    def stored(self, name, row, size=None):
        (file,) = (self.root / name).glob(f"c.{row // self.split}*")
        data, at = file.read_bytes(), row % self.split
        offset, length = (at * size, size) if size else struct.unpack_from("<QQ", data, at * 16)
        return data[offset : offset + length]

    def number(self, name, row):
        return int.from_bytes(self.stored(f"_mmreplay/{name}", row, 8), "little")

    def forms(self, field):
        """The number of references, the shape of a row or frame, and its size if it is raw."""
        shape = list(field["shape"])
        count = shape.pop(field["stack_axis"]) if "stack_axis" in field else 1
        raw = "codec" not in field and field["dtype"] not in ("str", "bytes") and None not in shape
        return count, shape, int(np.prod(shape)) * np.dtype(field["dtype"]).itemsize if raw else None

    def cell(self, name, i):
        count, _, size = self.forms(field := self.fields[name])
        return self.stored(name, i, 8 * count if "pool" in field else size)

    def value(self, name, i):
        def decode(data):
            if codec == "jpeg":
                return simplejpeg.decode_jpeg(data[8:], "RGB" if shape[2:] == [3] else "GRAY").reshape(shape)
            data = {"zstd": numcodecs.Zstd(), "lz4": numcodecs.Blosc()}[codec].decode(data) if codec else data
            if dtype in ("str", "bytes"):
                return {"str": numcodecs.VLenUTF8(), "bytes": numcodecs.VLenBytes()}[dtype].decode(data).reshape(shape)
            if None in shape:
                return np.frombuffer(data[8:], dtype).reshape(-1, *shape[1:])
            return np.frombuffer(data, dtype).reshape(shape)

        _, shape, size = self.forms(field := self.fields[name])
        codec, dtype = field.get("codec"), field["dtype"]
        if "pool" not in field:
            return decode(self.cell(name, i))
        refs, frames = np.frombuffer(self.cell(name, i), "<i8"), f"_mmreplay/pools/{field['pool']}/frames"
        rows = [decode(self.stored(frames, ref, size)) for ref in refs]
        return np.stack(rows, field["stack_axis"]) if "stack_axis" in field else rows[0]

    def checksum(self, ids):
        pools = dict.fromkeys(field["pool"] for field in self.fields.values() if "pool" in field)
        parts = [self.stored("_mmreplay/links", i, 24) for i in ids]
        parts += [self.stored(f"_mmreplay/pools/{pool}/end", i, 8) for pool in pools for i in ids]
        parts += [self.cell(name, i) for name, field in self.fields.items() if "mutable" not in field for i in ids]
        for pool in pools:
            forms = [self.forms(field) for field in self.fields.values() if field.get("pool") == pool]
            first = ids[0] * sum(count for count, _, _ in forms)
            first = self.number(f"pools/{pool}/end", ids[0] - 1) if ids[0] % self.split else first
            frames = range(first, self.number(f"pools/{pool}/end", ids[-1]))
            parts += [self.stored(f"_mmreplay/pools/{pool}/frames", ref, forms[0][2]) for ref in frames]
        return xxhash.xxh3_64_intdigest(b"".join(parts), ids[0]) or 1


def test_the_format_page_is_enough_for_another_reader(store, name):
    reader, first = PlainReader(store), 8
    rest = {key: value for key, value in reader.meta.items() if key != "checksum"}
    assert reader.meta["checksum"] == xxhash.xxh3_64_hexdigest(json.dumps(rest, separators=(",", ":")).encode())
    assert reader.meta["stop"] == 18 and (store / "_mmreplay/control/live").read_bytes()[:8] == struct.pack("<q", 21)
    for i in range(first, 21):
        for field, rows in flatten(steps([i], name)).items():
            assert listed(reader.value(field, i)) == listed(rows)[0]
        if check := reader.number("check", i):
            assert check == reader.checksum(range(first, i + 1))
            first = i + 1
    assert first == 21


if __name__ == "__main__":
    for name in {*ENCODINGS, *FIELDS, *ENDS, *LOGS} - STORES.keys():
        with tempfile.TemporaryDirectory() as folder:
            finish(start(write_ends if name in ENDS else write_log if name in LOGS else write, folder, name))
            with zipfile.ZipFile(GOLDEN / f"{PlainReader(Path(folder)).meta['format']}-{name}.zip", "x") as out:
                for file in sorted(Path(folder).rglob("*")):
                    if file.name != "reserve":  # random filler
                        out.write(file, file.relative_to(folder), zipfile.ZIP_DEFLATED)
