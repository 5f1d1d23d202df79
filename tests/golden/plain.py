"""Another reader of stores. It goes by what docs/format.md says, and uses nothing of the package."""

import base64
import fcntl
import json
import math
import re
import struct
from pathlib import Path

import ml_dtypes  # noqa: F401 (it gives numpy the dtype "bfloat16")
import numcodecs
import numpy as np
import simplejpeg
import xxhash

FEATURES = {"agents", "time-outs", "jpeg", "ragged", "bytes", "bfloat16", "defaults", "labels", "history"}
USUAL_NAMES = {
    "terminated": ("terminated", "terminal", "termination", "is_terminal", "is_terminated"),
    "truncated": ("truncated", "truncation", "timeout", "time_out", "is_truncated", "timelimit.truncated"),
    "done": ("done", "is_done", "is_last", "episode_end", "end_of_episode"),
}
CONTROL = "_mmreplay/control"
_CODECS = {"zstd": numcodecs.Zstd(), "lz4": numcodecs.Blosc()}
_VARYING = {"str": numcodecs.VLenUTF8(), "bytes": numcodecs.VLenBytes()}
_BOOKKEEPING = {"links": ("int64", [3]), "check": ("uint64", []), "priority": ("float32", [])}
_HISTORY_ENDS = ("cut short", "open", "truncated", "terminated")


def checked_json(data):
    """It hashes the file's own text, as a reader in another language would."""
    compact = re.sub(rb'("(?:\\.|[^"\\])*")|\s', rb"\1", data)
    document = json.loads(data)
    assert document["checksum"] == xxhash.xxh3_64_hexdigest(compact.rpartition(b',"checksum":')[0] + b"}")
    return document


def checksum(data, seed):
    return xxhash.xxh3_64_intdigest(data, seed) or 1


def is_sound(piece, first_row):
    """For a piece of the episode log."""
    return int.from_bytes(piece[-8:], "little") == checksum(piece[:-8], first_row)


def meaning(flag):
    word = flag.rpartition("/")[2].lower()
    return next((key for key, names in USUAL_NAMES.items() if word in names or word.removesuffix("s") in names), None)


def is_one_value(form):
    return form.get("codec") == "jpeg" or None in form["shape"]


def decode(form, data):
    codec, shape, dtype = form.get("codec"), form["shape"], form["dtype"]
    if codec == "jpeg":
        return simplejpeg.decode_jpeg(data[8:], "RGB" if shape[2:] == [3] else "GRAY").reshape(shape)
    data = _CODECS[codec].decode(data) if codec else data
    if dtype in _VARYING:
        return _VARYING[dtype].decode(data).reshape(shape)
    if None in shape:
        return np.frombuffer(data[8:], dtype).reshape(-1, *shape[1:])
    return np.frombuffer(data, dtype).reshape(shape)


def pooled_forms(field):
    """The form of a step's references, and that of a frame."""
    shape = list(field["shape"])
    stack = [shape.pop(field["stack_axis"])] if "stack_axis" in field else []
    return {"dtype": "int64", "shape": stack}, {**field, "shape": shape}


class PlainReader:
    def __init__(self, root):
        incoming = Path(root, CONTROL, "incoming")
        self.root = incoming if incoming.exists() else Path(root)
        self.meta = meta = checked_json(self.control("meta.json"))
        assert meta["format"] <= 2 and set(meta.get("requires", ())) <= FEATURES
        self.split, self.fields = meta["split"], meta["fields"]
        self.pools = {}
        for field in self.fields.values() if meta["fixed"] else ():
            if "pool" in field:
                self.pools.setdefault(field["pool"], []).append(pooled_forms(field))
        words = np.frombuffer(self.control("live"), "<i8").tolist()
        self.cursor, self.label_cursor = (words[0], words[19]) if len(words) == 33_280 and words[10] else (-1, -1)
        self.stop, bound = meta["stop"], self.cursor if self.cursor >= meta["stop"] else math.inf
        while meta["fixed"] and (after := self.after_piece(self.stop)) and after <= bound:
            self.stop = after
        self.start = max(meta["start"], self.stop - (meta["capacity"] or self.stop))
        self.ids = range(self.start, self.stop)

    def control(self, name):
        file = self.root / CONTROL / name
        return file.read_bytes() if file.exists() else b""

    # Steps

    def stored(self, array, form, row):
        number, at = divmod(row, self.split)
        axes = 0 if is_one_value(form) else len(form["shape"])
        data = (self.root / array / (f"c.{number}" + ".0" * axes)).read_bytes()
        if "codec" in form or form["dtype"] in _VARYING or is_one_value(form):
            offset, length = struct.unpack_from("<QQ", data, at * 16)
            return data[offset : offset + length]
        size = math.prod(form["shape"]) * np.dtype(form["dtype"]).itemsize
        assert len(data) == self.split * size
        return data[at * size : (at + 1) * size]

    def bookkeeping(self, name, i):
        dtype, shape = _BOOKKEEPING.get(name, ("int64", []))
        form = {"dtype": dtype, "shape": shape}
        return decode(form, self.stored(f"_mmreplay/{name}", form, i))

    def cell(self, name, i):
        field = self.fields[name]
        return self.stored(name, pooled_forms(field)[0] if "pool" in field else field, i)

    def value(self, name, i):
        field = self.fields[name]
        if "pool" not in field:
            return decode(field, self.cell(name, i))
        array, frame = f"_mmreplay/pools/{field['pool']}/frames", pooled_forms(field)[1]
        references = np.frombuffer(self.cell(name, i), "<i8").tolist()
        frames = [decode(frame, self.stored(array, frame, reference)) for reference in references]
        return np.stack(frames, field["stack_axis"]) if "stack_axis" in field else frames[0]

    def priority(self, i):
        value = self.bookkeeping("priority", i)
        is_lost = i >= self.meta["stop"] and not (0 < value < math.inf or (value == 0 and np.signbit(value)))
        return self.meta["max_priority"] if is_lost else float(value)

    def after_piece(self, first):
        """The id after the piece that starts at `first`, or None if there is no sound one."""
        try:
            rest_of_chunk = range(first, (first // self.split + 1) * self.split)
            last = next((i for i in rest_of_chunk if self.bookkeeping("check", i)), None)
            if last is None:
                return None
            ids = range(first, last + 1)
            columns = ["links", *(f"pools/{pool}/end" for pool in self.pools)]
            parts = [self.bookkeeping(name, i).tobytes() for name in columns for i in ids]
            parts += [self.cell(name, i) for name, field in self.fields.items() if "mutable" not in field for i in ids]
            for pool, forms in self.pools.items():
                ends, width = f"pools/{pool}/end", sum(math.prod(references["shape"]) for references, _ in forms)
                lo = self.bookkeeping(ends, first - 1) if first % self.split else first * width
                frames = range(lo, self.bookkeeping(ends, last))
                parts += [self.stored(f"_mmreplay/pools/{pool}/frames", forms[0][1], frame) for frame in frames]
        except FileNotFoundError:
            return None
        return last + 1 if checksum(b"".join(parts), first) == self.bookkeeping("check", last) else None

    def verify(self):
        first = self.start // self.split * self.split if self.ids else self.stop
        while first != self.stop:
            first = self.after_piece(first)
            assert first

    # Episodes

    def members(self, flag):
        return sorted(name for name in self.fields if f"{name}/".startswith(f"{flag}/"))

    def flags(self):
        def counts(top):
            members = [self.fields[name] for name in self.members(top)]
            is_flag = top in self.fields or all(member["shape"] in ([], [1]) for member in members)
            kinds = {"bool" if member["dtype"] == "bool" else np.dtype(member["dtype"]).kind for member in members}
            is_flag = is_flag and kinds <= {"bool", *"iufV"} and not any(map(is_one_value, members))
            return is_flag and meaning(top) and (top in USUAL_NAMES or kinds == {"bool"})

        tops = filter(counts, {name.partition("/")[0] for name in self.fields})
        forms = {name: {k: v for k, v in field.items() if k != "default"} for name, field in self.fields.items()}
        nested = [name for name in forms if name.endswith("/TimeLimit.truncated")]
        return {*self.meta["ends"], *tops, *(name for name in nested if forms[name] == {"shape": [], "dtype": "bool"})}

    def flagged_end(self, i):
        is_set, agents, ends = {}, set(), self.meta["ends"]
        for flag in self.flags():
            values = np.concatenate([self.value(name, i).ravel() for name in self.members(flag)]).astype(float)
            is_set[flag] = (values != 0) & ~np.isnan(values)
            names = tuple(name.removeprefix(flag) for name in self.members(flag))
            agents.add(len(values) if flag in self.fields else names)
        if len(agents - {1}) > 1:
            is_set = {flag: mask.all() for flag, mask in is_set.items()}

        def any_of(flags):
            return sum((is_set[flag] for flag in flags), np.zeros(1)) > 0

        if not any_of(ends).all():
            return None
        named = {key: [flag for flag in is_set if meaning(flag) == key] for key in USUAL_NAMES}
        unclear = [flag for flag in ends if not meaning(flag)] + ([] if named["terminated"] else named["done"])
        terminated = any_of(named["terminated"]) | (any_of(unclear) & ~any_of(named["truncated"]))
        return "terminated" if is_set.get("terminated", terminated).all() else "truncated"

    def unflagged_end(self, hint):
        for presence in (self.root / CONTROL).glob(f"writer.*.{-hint}"):
            with presence.open() as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    return "open"
        return "cut short"

    def with_labels(self, episodes):
        """The rows by first id, as columns."""
        values, finished = self.labels()
        for first, row in episodes.items():
            row["first_id"] = first
            if first in finished and row["end"] in ("open", "cut short"):
                row["end"] = "finished"
            for name, kind in self.meta.get("labels", {"types": {}})["types"].items():
                row[name] = values.get((name, first), {"bool": False, "number": math.nan, "text": ""}[kind])
        rows = [episodes[first] for first in sorted(episodes)]
        return {name: [row[name] for row in rows] for name in (rows[0] if rows else ())}

    def episodes(self):
        found = {}
        for i in self.ids:
            first, position, _ = self.bookkeeping("links", i).tolist()
            row = found.setdefault(first, {"length": 0, "expired": position > 0})
            end = self.flagged_end(i) or self.unflagged_end(self.bookkeeping("next", i))
            row |= {"last_id": i, "length": row["length"] + 1, "end": end}
        return self.with_labels(found)

    # The episode log

    def labels(self):
        """The values by name and first id, and the first ids of the episodes that were ended with labels."""
        values, finished, state, first = {}, set(), self.meta.get("labels"), 0
        if not state:
            return values, finished
        data, types = self.control(f"labels.{state['file']}"), list(state["types"].items())
        if (bound := self.label_cursor - (state["file"] << 40)) >= state["rows"]:
            data = data[: 24 * bound]
        rows = np.frombuffer(data, "<i8", len(data) // 24 * 3).reshape(-1, 3)
        for last in np.flatnonzero(rows[:, 0] == -2).tolist():
            if not is_sound(rows[first : last + 1].tobytes(), first) or rows[last, 1] > self.stop:
                break
            for kind, episode, value in rows[first:last].tolist():
                if kind == -3:
                    finished.add(episode)
                elif kind > 0:
                    name, kind = types[kind - 1]
                    if kind == "text":
                        value = rows[value >> 20 :, 1:].tobytes()[: value % 2**20].decode()
                    else:
                        value = bool(value) if kind == "bool" else np.int64(value).view(float)
                    values[name, episode] = value
            first = last + 1
        assert first >= state["rows"]
        return values, finished

    def history(self):
        """Its "return" is the total of an episode's sums."""
        state, found, stream_at, first = self.meta["history"], {}, {}, 0
        shapes = state["shapes"] or {}
        layout = struct.Struct(f"<3q{max(1, sum(map(math.prod, shapes.values())))}ddi2hq")
        committed = self.control("history")[: state["rows"] * layout.size]
        for last, row in enumerate(layout.iter_unpack(committed)):
            if row[-1]:
                assert is_sound(committed[first * layout.size : (last + 1) * layout.size], first)
                first = last + 1
        assert first == state["rows"]

        def add(first_id, last_id, length, total, end, stream, whole):
            stream_at[last_id] = stream
            row = found.setdefault(first_id, {"length": 0, "return": 0, "stream": stream, "whole": whole})
            row |= {"last_id": last_id, "length": row["length"] + length, "return": row["return"] + total, "end": end}

        for row in layout.iter_unpack(committed + base64.b64decode(state["open"])):
            first_id, last_id, length, *sums, _, stream, code, whole, hint = row
            end = _HISTORY_ENDS[code]
            if end == "open":
                end = self.unflagged_end(self.bookkeeping("next", last_id) if last_id >= self.meta["start"] else hint)
            add(first_id, last_id, length, sum(sums), end, stream, whole > 0)
        streams = state["streams"]
        for i in range(self.meta["stop"], self.stop):
            first_id, _, previous = self.bookkeeping("links", i).tolist()
            stream = stream_at.get(previous, streams) if previous >= 0 else streams
            streams = max(streams, stream + 1)
            total = sum(self.value(name, i).sum(dtype=float) for name in shapes) if shapes else math.nan
            end = self.flagged_end(i) or self.unflagged_end(self.bookkeeping("next", i))
            add(first_id, i, 1, total, end, stream, True)
        return self.with_labels(found)

    # Rate limits and queues

    def lead(self):
        samples_per_step, _, _, sampled, sampled_before, added = struct.unpack_from(
            "<dqd3q", self.control("limit/lead")
        )
        return samples_per_step * added - (sampled - sampled_before)

    def queue(self, name):
        """The first id that it has not looked at, how many it has given and missed, and the ids that it holds back."""
        data = self.control(f"queue.{name.encode().hex()}")
        *counts, offset, length = struct.unpack_from("<5q", data)
        held_back = data[offset : offset + 8 * length]
        assert data[40:48] == xxhash.xxh3_64_digest(data[:40] + held_back)
        return [*counts, np.frombuffer(held_back, "<i8").tolist()]


def fetch(prefix, target):
    """Make a store at `target` of a bucket's snapshot, whose objects are the files under `prefix`."""
    manifest = checked_json((prefix / CONTROL / "manifest.json").read_bytes())
    assert manifest["format"] == 1
    for name, (key, size, digest, _) in manifest["files"].items():
        data = (prefix / key).read_bytes()
        assert (len(data), xxhash.xxh3_64_hexdigest(data)) == (size, digest)
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (target / name).write_bytes(data)
    return target
