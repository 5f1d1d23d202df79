"""A kill, a Ctrl-C, a full disk or a power cut at each point of the episode log's writes, and of changes in place."""

import contextlib
import errno
import shutil
import signal

import numpy as np
import pytest
import zarr

from mmreplay import Field, Queue, RateLimit, ReplayBuffer, errors
from mmreplay.store import labelling, meta
from mmreplay.store.presence import writers
from mmreplay.store.store import Store
from mmreplay.store.system.folder import Folder

from ..helpers import in_child, start, until
from ..mounts import disk, fill
from .disk import Disk
from .faults import EVERY_POINT, AtCall, each_point, interrupt, kill, no_room, strike

FAULTS = [kill, interrupt, no_room]


def rewrite(buf):
    buf.label([3] * 50, note="b")
    buf.flush()


# What each operation does, and the states that the store may go through, as changes to that of `prepare`.
OPERATIONS = {
    "label": (lambda buf: buf.label([3, 6], note=["x" * 20, "y"]), {"note": ["a", "x" * 20, "y"]}),
    "new label": (lambda buf: buf.end_episode(note="y", score=1), {"note": ["a", "b", "y"], "scored": 1}),
    "flush": (lambda buf: buf.flush(), {}),
    "rewrite": (rewrite, {}),
    "add_field": (lambda buf: buf.add_field("new/x", lambda batch: batch.ids, field=Field(default=0)), {"fields": 4}),
    "drop_field": (lambda buf: buf.drop_field("old"), {"fields": 2}),
    "shrink": (lambda buf: buf.resize(2), {"capacity": 2, "start": 6}),
    "grow": (lambda buf: buf.resize(20), {"capacity": 20}),
    "restore": (
        lambda buf: buf.restore(buf.path.with_name("old")),
        {"start": 0, "stop": 5, "length": [3, 2], "note": ["a", ""]},
    ),
}
BEFORE = {"start": 2, "stop": 8, "capacity": 6, "fields": 3, "length": [3, 3, 2], "note": ["a", "b", ""], "scored": 0}


@pytest.fixture(autouse=True)
def _only_the_commits_asked_for(monkeypatch):
    monkeypatch.setattr(Store, "start_background", lambda self: None)
    monkeypatch.setattr(labelling, "_LEAST_ROWS", 30)


def add(buf, ids):
    buf.extend(reward=np.array(ids, float), done=np.array(ids) % 3 == 2)


def prepare(folder, snapshot=False):
    """The last three steps and the second label are not committed."""
    buf = ReplayBuffer(folder / "store", 6, 4, schema={"old": Field((), int, mutable=True, default=7)}, history=True)
    add(buf, range(5))
    buf.label(0, note="a")
    buf.snapshot(folder / "old") if snapshot else buf.flush()
    add(buf, range(5, 8))
    buf.label(3, note="b")
    return buf


def state_of(buf, synced=np.inf):
    """A mutable field has no checksum, so a power cut may garble it in the steps from `synced` on."""
    table, batch = buf.episodes(history=True), buf.get(buf.ids)
    assert buf.verify() == len(buf) and (batch["reward"] == batch.ids).all()
    assert "old" not in batch or (batch["old"][batch.ids < synced] == 7).all()
    assert "new" not in batch or (batch["new"]["x"] == batch.ids).all()
    assert table["return"].sum() == sum(range(buf.stop)) and not table["stream"].any()
    found = {"start": buf.start, "stop": buf.stop, "capacity": buf.capacity, "fields": len(buf.schema)}
    scored = int(np.nansum(table.get("score", 0)))
    return found | {"length": table["length"].tolist(), "note": table["note"].tolist(), "scored": scored}


def assert_usable(path, allowed, synced=np.inf):
    """It reads the same read-only as after its repair, has no stray files, and gives new episodes no old labels."""
    with ReplayBuffer(path, mode="r") as reader:
        assert (found := state_of(reader, synced)) in allowed
    with ReplayBuffer(path) as buf:
        assert state_of(buf, synced) == found
        tops = {name.split("/")[0] for name in buf.schema} | {"_mmreplay"}
        assert {entry.name for entry in path.iterdir() if entry.is_dir()} == tops
        assert set(zarr.open_group(path, mode="r")) == tops and len(list(path.glob("_mmreplay/control/labels.*"))) == 1
        buf.extend(reward=np.zeros(4), done=np.ones(4, bool))
        buf.end_episode(note="newest")
    with ReplayBuffer(path, mode="r") as reader:
        assert reader.episodes(history=True)["note"].tolist() == [*found["note"], "", "", "", "newest"]
        reader.verify()


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", OPERATIONS)
def test_a_fault_at_each_point(fast, name, fault):
    operation, change = OPERATIONS[name]

    def child(point, folder):
        buf = prepare(folder, name == "restore")
        with point, contextlib.suppress(KeyboardInterrupt, OSError):
            operation(buf)
        with contextlib.suppress(errors.SyncError):
            if name != "restore":  # the same buffer must agree with a new one, and its writer must be able to go on
                assert state_of(buf) == state_of(ReplayBuffer(buf.path, mode="r"))
                buf.label(0, note="a")
            buf.close()

    def attempt(n):
        struck = strike(AtCall, n, fault, child, folder := fast / str(n))
        assert_usable(folder / "store", [BEFORE | change, *([BEFORE] if struck else [])])
        shutil.rmtree(folder)
        return struck

    turn, stride = FAULTS.index(fault), {"label": 1, "restore": 45}.get(name, 15)
    share = (turn, 3) if name == "restore" else (0, 1)
    each_point(attempt, least=1 if name == "label" else 20, first=turn * stride // 3, stride=stride, share=share)


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_power_cut_at_each_point(fast, name):
    (operation, change), rng, images = OPERATIONS[name], np.random.default_rng(0), []

    class Cutting(AtCall):
        def step(self):
            if self.left and rng.random() < (1 if name == "label" else 0.3 if EVERY_POINT else 0.04):
                self.left = 0
                images.append(fast / f"after{len(images)}")
                simulated.cut(images[-1], rng)
                self.left = 1

    with Disk(fast / "disk") as simulated:
        buf = prepare(simulated.root, name == "restore")
        if name != "flush":
            buf.flush()
        with Cutting(1, None, may_miss=True):  # the count of images shows that it struck
            operation(buf)
        if "label" in name:
            buf.flush()
        simulated.cut(fast / "done", rng, loss=1)
    flushed = BEFORE | OPERATIONS["restore"][1]
    in_between = [flushed, BEFORE | {"note": ["a", "", ""]}] if name == "flush" else []
    assert images
    for after in images:
        synced = meta.load(Folder(str(after / "store"))).stop if name == "flush" else np.inf
        assert_usable(after / "store", [BEFORE, BEFORE | change, *in_between], synced)
    assert_usable(fast / "done/store", [BEFORE | change])


def test_a_power_cut_right_after_the_metadata_has_an_added_field(fast, monkeypatch):
    save = meta.save

    def save_and_cut(root, saved):
        save(root, saved)
        if "new/x" in saved.fields and not (fast / "after").exists():
            simulated.cut(fast / "after", np.random.default_rng(0), loss=1)

    with Disk(fast / "disk") as simulated, prepare(simulated.root) as buf:
        monkeypatch.setattr(meta, "save", save_and_cut)
        OPERATIONS["add_field"][0](buf)
    assert_usable(fast / "after/store", [BEFORE | OPERATIONS["add_field"][1]])


@pytest.mark.parametrize("name", ["new label", "rewrite", "add_field", "drop_field", "shrink", "grow"])
def test_open_handles_learn_what_a_killed_writer_has_done(fast, name):
    """A writer that outlives the other cannot be there during a change in place, so one is opened afterwards."""
    operation, change = OPERATIONS[name]

    def child(point, path):
        buf = ReplayBuffer(path)
        with point:
            operation(buf) if name != "new label" else buf.label(6, note="y", score=1)

    def attempt(n):
        buf = prepare(fast / str(n))
        if name not in ("new label", "rewrite"):
            buf.close()
        reader = ReplayBuffer(buf.path, mode="r")
        assert state_of(reader) == BEFORE
        struck = strike(AtCall, n, kill, child, buf.path)
        with ReplayBuffer(buf.path) if buf.closed else buf as writer:
            writer.label(0, note="later")
            seen = state_of(reader)
        assert seen == state_of(ReplayBuffer(buf.path, mode="r"))
        assert seen | {"note": ["a", *seen["note"][1:]]} in (BEFORE, BEFORE | change) and seen["note"][0] == "later"
        shutil.rmtree(fast / str(n))
        return struck

    each_point(attempt, least=4 if name == "grow" else 9, stride={"grow": 1, "shrink": 3}.get(name, 9))


def kill_after_saves():
    """Call this in a child."""
    meta.save = lambda *saved, save=meta.save: (save(*saved), kill())


def killed_once_saved(path, change):
    def child():
        buf = ReplayBuffer(path)
        kill_after_saves()
        change(buf)

    (process := start(child)).join()
    assert process.exitcode == -signal.SIGKILL


def test_a_writer_that_joins_tells_of_a_label_that_a_killed_one_has_declared(fast):
    survivor = prepare(fast)
    reader = ReplayBuffer(survivor.path, mode="r")
    assert state_of(reader) == BEFORE
    killed_once_saved(reader.path, lambda buf: buf.label(3, score=5))
    with ReplayBuffer(reader.path) as joiner:
        joiner.label(6, score=7)
        assert state_of(reader) == BEFORE | {"scored": 7}


def test_a_reader_learns_the_schema_of_a_killed_first_step(path):
    with ReplayBuffer(path):
        reader = ReplayBuffer(path, mode="r")
        assert not reader.schema
        killed_once_saved(path, lambda buf: buf.add(x=1))
        with ReplayBuffer(path):
            assert list(reader.schema) == ["x"]


def test_a_killed_clear_resets_the_lead_and_the_queues(path):
    with ReplayBuffer(path, limit=(limit := RateLimit(1, 5, 100))) as buf:
        buf.extend(x=range(16))
        buf.sample(2, selector=Queue(buf, "q"))
        assert buf.lead == 9
    killed_once_saved(path, ReplayBuffer.clear)
    buf = ReplayBuffer(path, limit=limit)
    assert (len(buf), buf.lead, Queue(buf, "q").missed) == (0, 0, 0)


@pytest.mark.parametrize(
    ("call", "args", "gone"), [("drop_field", ["old"], "old"), ("resize", [2], "done/c.0"), ("clear", [], "done/c.0")]
)
def test_a_reader_is_told_of_a_killed_change_before_its_files_go(fast, monkeypatch, call, args, gone):
    """The change is killed once it is on the disk, and the next writer once it has removed a file."""

    def change():
        buf = ReplayBuffer(reader.path)
        until((fast / "followed").exists)
        kill_after_saves()
        getattr(buf, call)(*args)

    def remove_and_die(folder, name, remove=Folder.remove):
        remove(folder, name)
        if name.startswith(gone):
            kill()

    def recover():
        monkeypatch.setattr(Folder, "remove", remove_and_die)
        ReplayBuffer(reader.path)

    prepare(fast).close()
    reader = ReplayBuffer(fast / "store", mode="r")
    changer = start(change)
    until(lambda: writers(Folder(str(reader.path))))
    assert state_of(reader) == BEFORE
    (fast / "followed").touch()
    changer.join()
    (recoverer := start(recover)).join()
    assert changer.exitcode == recoverer.exitcode == -signal.SIGKILL
    assert state_of(reader) == state_of(ReplayBuffer(reader.path, mode="r")) != BEFORE


@pytest.mark.parametrize("kind", ["tmpfs", "ext4"])
def test_a_real_full_disk(tmp_path, kind):
    def child():
        buf = ReplayBuffer(
            small / "store", split=20_000, schema={"old": Field((), int, mutable=True, default=7)}, history=True
        )
        add(buf, range(30_000))
        buf.label(0, note="a")
        buf.flush()
        add(buf, range(30_000, 33_000))
        fill(small / "ballast")
        calls = [
            lambda: buf.label([0, 3], note=["b" * 60_000, "c" * 60_000]),
            lambda: buf.add_field("wide", 1.0, field=Field(50)),
            lambda: buf.add_field("wide", lambda batch: np.ones((len(batch.ids), 50)), by="episode"),
        ]
        for call in calls:
            with pytest.raises(OSError) as caught:
                call()
            assert caught.value.errno == errno.ENOSPC and not (small / "store/wide").exists()
        buf.close()
        buf = ReplayBuffer(small / "store")
        assert state_of(buf)["note"] == ["a"] + [""] * 10_999
        fill(small / "ballast")
        buf.drop_field("old")
        buf.resize(10)
        assert state_of(buf)["fields"] == 2
        (small / "ballast").unlink()
        for call in calls[:2]:
            call()
        assert buf.episodes(history=True)["note"][1] == "c" * 60_000 and buf.sample(1)["wide"].all()

    with disk(tmp_path / "small", kind) as small:
        in_child(child)
