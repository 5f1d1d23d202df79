"""Snapshots and checkpoints in a real S3 server."""

import json
import multiprocessing
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import offline
import pytest
import zarr

from mmreplay import Prioritized, ReplayBuffer
from mmreplay.errors import BusyError, DamageError, ReplayWarning, StoreExistsError, StoreNotFoundError
from mmreplay.store.bucket import client, upload
from mmreplay.store.bucket.manifest import MANIFEST

from ..helpers import ROOT, chunk_file, contents, create, flip, in_child, numbers, steps
from ..store.faults import each_point


def keys(objects):
    return {found["path"]: found["e_tag"] for found in objects.list().collect()}


def facts(buf, encoding="raw"):
    """All that a snapshot must carry."""
    table = {name: repr(column.tolist()) for name, column in buf.episodes(hidden=True).items() if name != "end"}
    priorities = Prioritized(buf).priorities(buf.ids).tolist()
    return buf.ids, numbers(buf, encoding), priorities, table, dict(buf.attrs), buf.capacity, buf.schema


def restored(url, path, encoding="raw"):
    with ReplayBuffer(path) as buf:
        buf.restore(url)
        assert buf.verify() == len(buf)
        return facts(buf, encoding)


def assert_plain_zarr(objects, buf, field="n"):
    group = zarr.open_group(zarr.storage.ObjectStore(objects, read_only=True), mode="r")
    assert range(group.attrs["start"], group.attrs["stop"]) == buf.ids
    np.testing.assert_array_equal(group[field][buf.start : buf.stop], buf.get(buf.ids)[field])
    assert not [key for key in keys(objects) if "staged" in key]


def small(path, count=10, **options):
    buf = ReplayBuffer(path, split=4, **options)
    buf.extend(n=range(count))
    return buf


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_every_encoding(fast, url, objects, encoding, mode):
    buf = create(fast / "a", encoding, capacity=40, split=16, history=True)
    buf.attrs["seed"] = 3
    source = ReplayBuffer(fast / "a", mode=mode)
    for first, stop in [(0, 0), (0, 21), (21, 70)]:
        if stop:
            buf.extend(steps(range(first, stop), encoding))
            buf.end_episode(task=f"é{stop}")
            Prioritized(buf).update(buf.ids, np.arange(len(buf)))
        source.snapshot(url)
        assert restored(url, fast / f"b{stop}", encoding) == facts(buf, encoding)
    assert_plain_zarr(objects, buf)
    assert "n/c.0" not in keys(objects) and not list((fast / "a").rglob(".upload*"))
    resumed = ReplayBuffer(fast / "b70")
    assert resumed.episodes(history=True)["length"].sum() == 70
    resumed.extend(steps(range(70, 90), encoding))
    resumed.snapshot(url)  # it counts as the same store
    assert restored(url, fast / "c", encoding) == facts(resumed, encoding)


def test_more_than_a_page_of_keys_and_a_file_in_parts(fast, url, objects, relay):
    many = ReplayBuffer(fast / "many", 220, 1)
    many.extend(n=range(220))
    many.snapshot(url)
    assert len(keys(objects)) > 1100
    many.extend(n=range(220, 225))
    relay.start_again()
    many.snapshot(url, storage_options=relay.options())
    assert sum(request.method == "PUT" for request in relay.requests) < 80
    (copy := ReplayBuffer(fast / "copy")).restore(url)
    assert copy.get(copy.ids)["n"].tolist() == list(range(5, 225))

    large = ReplayBuffer(fast / "large", split=20)
    large.extend(**{"a é%#?": np.random.default_rng(0).integers(0, 256, (20, 1 << 20), np.uint8)})
    relay.start_again()
    large.snapshot(url, overwrite=True, storage_options=relay.options())
    assert sum("partNumber" in request.path for request in relay.requests) == 3 and len(keys(objects)) < 20
    assert_plain_zarr(objects, large, "a é%#?")
    copy.restore(url)
    assert copy.verify() == 20


@pytest.mark.parametrize("as_checkpoints", [False, True])
def test_a_second_snapshot_sends_only_what_changed(fast, url, relay, as_checkpoints):
    buf = ReplayBuffer(fast / "a", split=100)
    save = (
        (lambda **given: buf.state_dict(to=url, **given))
        if as_checkpoints
        else lambda **given: buf.snapshot(url, **given)
    )
    buf.extend(x=np.ones((1050, 1000), np.uint8))
    save()
    buf.extend(x=np.ones((100, 1000), np.uint8))
    Prioritized(buf).update([0], 5)
    state = save(storage_options=relay.options())
    sent = [request.size for request in relay.requests if request.method == "PUT"]
    assert (sent.count(100_000), sent.count(400)) == (2, 3)  # chunks of x, and of the priorities
    relay.start_again()
    if as_checkpoints:
        buf.load_state_dict(state, storage_options=relay.options())
    else:
        buf.restore(url, storage_options=relay.options())
    assert [request.path.rpartition("/")[2] for request in relay.requests if "/x/" in request.path] == ["c.11.0"]
    assert buf.verify() == 1150


def test_an_object_too_large_to_copy_is_sent_again(fast, url, objects, relay, monkeypatch):
    monkeypatch.setattr(upload, "MOST_COPIED_BYTES", 20)
    buf = small(fast / "a")
    buf.state_dict(to=url)
    buf.add(n=10)
    state = buf.state_dict(to=url, storage_options=relay.options())
    assert all("priority" in request.path for request in relay.requests if request.is_copy)
    (other := ReplayBuffer(fast / "b")).load_state_dict(state)
    assert other.verify() == 11


def test_a_store_that_cannot_be_set_aside_goes_back_by_restore(path, url, relay):
    buf, options = small(path), relay.options()
    state = buf.state_dict(to=url)
    buf.extend(n=range(10, 30))
    buf.flush()
    chunk_file(path, "n", 4).unlink()
    with pytest.raises(DamageError, match="cannot be set aside.* with the same storage_options") as caught:
        buf.load_state_dict(state, storage_options=options)
    buf.restore(re.search(r"restore\('(.*)'\)", str(caught.value))[1], storage_options=options)
    buf.load_state_dict(state, storage_options=options)
    assert buf.verify() == 10


def _upload(path, url, options):
    ReplayBuffer(path, mode="r").snapshot(url, storage_options=options)


@pytest.mark.parametrize("is_first", [False, True], ids=["update", "first"])
@pytest.mark.parametrize("fault", ["drop", "mute", "kill"])
def test_a_fault_at_each_request_leaves_the_old_snapshot_or_the_new(fast, url, objects, relay, fault, is_first):
    """The new snapshot has other steps under some of the same ids, and lacks a chunk of the old."""
    with small(fast / "new", 6, capacity=8) as new:
        new.snapshot(fast / "old")
        new.extend(n=range(106, 114))
    with ReplayBuffer(fast / "old") as old:
        old.extend(n=range(6, 10))
    old, new = (ReplayBuffer(fast / name, mode="r") for name in ("old", "new"))
    expected, seen = {"old": list(range(2, 10)), "new": list(range(106, 114))}, set()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "obstore"])

    def what_is_there():
        with ReplayBuffer(fast / "restored") as buf:
            buf.clear()
            try:
                buf.restore(url)
            except StoreNotFoundError:
                return "nothing"
            assert buf.verify() == 8
            return next(name for name, values in expected.items() if buf.get(buf.ids)["n"].tolist() == values)

    def attempt(n):
        objects.delete(list(keys(objects)))
        if not is_first:
            old.snapshot(url)
        process = context.Process(target=_upload, args=(new.path, url, relay.options()))

        def judge(number, _):
            if number == n and fault == "kill":
                process.kill()
            return None if number < n else "mute" if number == n and fault != "drop" else "drop"

        relay.start_again(judge)
        if fault == "kill":
            process.start(), process.join()
            struck = process.exitcode != 0
        else:
            try:
                new.snapshot(url, storage_options=relay.options())
                struck = False
            except ConnectionError:
                struck = True
        assert struck == (len(relay.requests) > n)
        relay.start_again(lambda *_: "drop")
        seen.add(what_is_there())
        (again := [new, old][n % 2]).snapshot(url)  # which also clears up
        assert what_is_there() == ["new", "old"][n % 2] and len(keys(objects)) == 25
        assert_plain_zarr(objects, again)
        return struck

    each_point(attempt, least=30, first=len(fault) + is_first, stride=5)
    assert seen == {"nothing" if is_first else "old", "new"}
    ReplayBuffer(new.path).close()
    assert not list(new.path.rglob(".upload*"))


def test_one_dropped_connection_is_tried_again(fast, url, relay):
    buf = small(fast / "a")
    relay.start_again(lambda number, request: "mute" if number % 5 == 2 and request.method != "POST" else None)
    buf.snapshot(url, storage_options=relay.options(retries=5))
    (other := ReplayBuffer(fast / "b")).restore(url, storage_options=relay.options(retries=5))
    assert other.verify() == 10


def test_a_fault_at_each_request_of_a_checkpoint_keeps_the_last(fast, url, objects, relay):
    buf = small(fast / "a", 5)

    def attempt(n):
        last = buf.state_dict(to=url, keep=2)
        assert len({key.partition("/")[0] for key in keys(objects)}) <= 2
        relay.start_again(lambda number, _: "drop" if number >= n else None)
        struck = True
        try:
            buf.state_dict(to=url, keep=2, storage_options=relay.options())
            struck = False
        except ConnectionError:
            pass
        buf.load_state_dict(last)
        return struck

    buf.state_dict(to=url)
    each_point(attempt, least=35, stride=5)


def test_a_fault_at_each_request_of_a_restore_changes_nothing(fast, url, relay):
    small(fast / "a").snapshot(url)
    buf = ReplayBuffer(fast / "b")
    buf.extend(x=[1, 2])

    def attempt(n):
        relay.start_again(lambda number, _: "drop" if number >= n else None)
        try:
            buf.restore(url, storage_options=relay.options())
        except ConnectionError:
            assert buf.get(buf.ids)["x"].tolist() == [1, 2] and not list(buf.path.rglob("staging*"))
            return True
        return False

    each_point(attempt, least=15)
    assert buf.verify() == 10


def test_a_restore_that_an_upload_overtakes_starts_again(fast, url, relay):
    buf = small(fast / "a", capacity=8)
    buf.snapshot(url)
    relay.start_again(lambda number, _: (buf.extend(n=range(10, 21)), buf.snapshot(url))[1] if number == 6 else None)
    (other := ReplayBuffer(fast / "b")).restore(url, storage_options=relay.options())
    assert other.get(other.ids)["n"].tolist() == list(range(13, 21)) and other.verify() == 8


def test_uploads_at_once(fast, url, relay, objects):
    buf = small(fast / "a")
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: (buf.add(n=0), ReplayBuffer(buf.path, mode="r").snapshot(url)), range(6)))
    assert_plain_zarr(objects, buf)
    (elsewhere := ReplayBuffer(fast / "b")).restore(url)
    elsewhere.add(n=7)
    relay.start_again(lambda number, _: elsewhere.snapshot(url) if number == 2 else None)
    with pytest.raises(BusyError, match="another process has changed"):
        buf.snapshot(url, storage_options=relay.options())
    assert_plain_zarr(objects, elsewhere)


def test_what_belongs_to_others_stays(fast, url, objects):
    buf, other = small(fast / "a"), small(fast / "b", 3)
    objects.put("model.pt", b"weights"), objects.put("n/c.0", b"theirs")
    before = keys(objects)
    with pytest.raises(StoreExistsError, match=r"holds \['model.pt', 'n/c.0'\].*overwrite=True"):
        buf.snapshot(url)
    assert keys(objects) == before
    buf.snapshot(url, overwrite=True)
    other.snapshot(f"{url}/best/")
    before = keys(objects)
    with pytest.raises(StoreExistsError, match="snapshot of another store"):
        other.snapshot(url)
    assert keys(objects) == before
    objects.put("n/c.3", b"theirs")
    buf.extend(n=range(5))
    with pytest.raises(StoreExistsError, match=r"n/c.3 is no part of the snapshot"):
        buf.snapshot(url)
    other.snapshot(url, overwrite=True)
    left = keys(objects)
    assert {"model.pt", "n/c.3", *(key for key in before if key.startswith("best/"))} < left.keys()
    assert "n/c.1" not in left


@pytest.mark.parametrize("name", ["n/c.1", "n/c.2", "_mmreplay/priority/c.0", "_mmreplay/control/meta.json", MANIFEST])
@pytest.mark.parametrize("harm", ["flip", "cut", "delete"])
def test_a_damaged_object_is_named_and_changes_nothing(fast, url, objects, name, harm):
    source, buf = small(fast / "a"), ReplayBuffer(fast / "b")
    source.snapshot(url)
    buf.extend(x=[1, 2])
    buf.flush()
    data = bytes(objects.get(name).bytes())
    if harm == "delete":
        objects.delete(name)
    else:
        objects.put(name, data[:9] if harm == "cut" else data[:3] + bytes([data[3] ^ 1]) + data[4:])
    if (name, harm) == (MANIFEST, "delete"):  # the steps' own checksums remain
        buf.restore(url)
        assert buf.verify() == 10
        return
    before = contents(buf.path, but="live")
    with pytest.raises(DamageError, match=f"{url}/{name} "):
        buf.restore(url)
    assert contents(buf.path, but="live") == before
    if harm == "flip":
        objects.delete(name)
    source.snapshot(url, overwrite=name == MANIFEST)
    buf.restore(url)
    assert buf.verify() == 10


def test_damage_does_not_spread(fast, url, objects):
    buf, other = small(fast / "a"), ReplayBuffer(fast / "b")
    buf.snapshot(url)
    buf.extend(n=range(10, 20))
    flip(chunk_file(buf.path, "n", 3), 1)
    with pytest.raises(DamageError, match=f"so {url} was left as it was: ids 12-15"):
        buf.snapshot(url)
    other.restore(url)
    assert other.verify() == 10
    buf.snapshot(url, verify=False)
    with pytest.raises(DamageError, match=f"{url} is damaged.*ids 12-15"):
        other.restore(url)
    flip(chunk_file(buf.path, "n", 3), 1)
    buf.snapshot(url)
    other.restore(url)
    assert other.verify() == 20


def test_other_tools_can_copy_a_store_to_and_from_a_bucket(fast, url, objects):
    with small(fast / "a"):
        pass
    for name, data in contents(fast / "a").items():
        objects.put(name, data)
    (buf := ReplayBuffer(fast / "b")).restore(url)
    buf.add(n=10)
    buf.snapshot(url, overwrite=True)
    for name in keys(objects):
        (fast / "c" / name).parent.mkdir(parents=True, exist_ok=True)
        (fast / "c" / name).write_bytes(objects.get(name).bytes())
    with ReplayBuffer(fast / "c") as copied:
        assert copied.verify() == 11
        copied.add(n=11)
    for name, data in contents(fast / "c").items():
        objects.put(f"back/{name}", data)
    buf.restore(f"{url}/back")
    assert buf.verify() == 12


def test_ctrl_c_ends_the_wait_for_a_server_that_does_not_answer(fast, monkeypatch):
    code = """import signal, sys, mmreplay
signal.signal(signal.SIGINT, signal.default_int_handler)
mmreplay.ReplayBuffer(sys.argv[1]).snapshot("s3://bucket/run")"""
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        with subprocess.Popen([sys.executable, "-c", code, fast / "a"], stderr=subprocess.DEVNULL) as process:
            try:
                with silent.accept()[0]:
                    time.sleep(0.2)
                    process.send_signal(signal.SIGINT)
                    assert process.wait(30) == -signal.SIGINT
            finally:
                process.kill()


def test_checkpoints(fast, url, objects):
    buf, neighbour = small(fast / "a"), small(fast / "other")
    theirs = neighbour.state_dict(to=url)
    states = []
    for n in range(4):
        buf.add(n=n)
        states.append(json.loads(json.dumps(buf.state_dict(to=url, keep=2))))
    drawn = buf.sample(20).ids.tolist()
    assert {key.partition("/")[0] for key in keys(objects)} == {one["name"] for one in (theirs, *states[2:])}
    resumed = ReplayBuffer(fast / "on another machine")
    with pytest.raises(StoreNotFoundError, match=f"checkpoint {url}/{states[1]['name']} is gone"):
        resumed.load_state_dict(states[1])
    resumed.load_state_dict(states[3])
    assert resumed.sample(20).ids.tolist() == drawn
    with pytest.warns(ReplayWarning, match="had moved on"):
        resumed.load_state_dict(states[2])
    last = resumed.state_dict(to=url, keep=1)
    assert {key.partition("/")[0] for key in keys(objects)} == {theirs["name"], last["name"]}


def test_errors_name_the_cause_and_no_credentials(fast, url, endpoint, relay):
    buf = small(fast / "a")
    buf.flush()
    secrets = {"access_key_id": "hidden-key", "secret_access_key": "hidden-secret", "session_token": "hidden-token"}
    relay.start_again(lambda *_: "drop")
    for place, options, error, message in [
        ("s3://absent/run", {}, StoreNotFoundError, "the bucket s3://absent does not exist"),
        (url, secrets, PermissionError, f"the credentials for {url}.* were refused \\(403"),
        (url, {"secret_access_key": "hidden"}, PermissionError, "403 SignatureDoesNotMatch"),
        (url, {**secrets, **relay.options()}, ConnectionError, f"the request for {url}.* got no usable answer"),
        (url, {"secret": "hidden"}, ValueError, "key: 'secret' is not valid"),
        ("s3://key:hidden@bucket/run", {}, ValueError, "never in the URL"),
        ("az://container/run?sig=hidden", {}, ValueError, "never in the URL"),
        ("https://example.invalid/run?sig=hidden", {}, ValueError, "got a URL of https://, expected"),
        ("s3://bucket/a/../b", {}, ValueError, "no part that is empty"),
    ]:
        for call in (buf.snapshot, buf.restore, lambda to, **given: buf.state_dict(to=to, **given)):
            with pytest.raises(error, match=message) as caught:
                call(place, storage_options=options)
            assert "hidden" not in "".join(traceback.format_exception(caught.value)) + repr(caught.value.__context__)
    with pytest.raises(StoreNotFoundError, match=f"there is no snapshot at {url}"):
        buf.restore(url)
    assert buf.get(buf.ids)["n"].tolist() == list(range(10))
    state = buf.state_dict(to=url, storage_options={"secret_access_key": offline.S3_SECRET})
    everything = b"".join([pickle.dumps([state, buf]), *contents(fast).values()])
    assert offline.S3_SECRET.encode() not in everything and offline.S3_KEY.encode() not in everything


def test_a_forked_child_is_told_that_it_cannot_use_a_bucket(fast, url):
    def child():
        with pytest.raises(RuntimeError, match="forked after its parent had used a bucket"):
            buf.snapshot(url)

    buf = small(fast / "a")
    buf.snapshot(url)
    in_child(child)


def test_an_interrupted_upload_in_parts_raises_what_interrupted_it(fast, url, objects, monkeypatch):
    def blocks():
        yield bytes(client.BLOCK_BYTES)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        client.Bucket(url, {}).write_blocks("large", blocks(), 2 * client.BLOCK_BYTES)
    assert not keys(objects)


def test_the_commands(fast, url):
    def run(*arguments, status=0):
        done = subprocess.run([sys.executable, "-m", "mmreplay", *arguments], cwd=fast, capture_output=True, text=True)
        assert done.returncode == status and len(done.stderr.splitlines()) == bool(status), done.stderr
        return done.stdout + done.stderr

    buf = small(fast / "a")
    assert "there is no snapshot" in run("restore", url, "b", status=2) and os.listdir(fast) == ["a"]
    assert run("snapshot", "a", url) == f"Wrote {url}: 10 steps\n"
    assert json.loads(run("restore", url, "b", "--json")) == {"path": str(fast / "b"), "steps": 10}
    buf.add(n=10)
    assert "--force" in run("snapshot", "a", url, status=2) and "11 steps" in run("snapshot", "a", url, "--force")
    assert "--force" in run("restore", url, "b", status=2) and "11 steps" in run("restore", url, "b", "--force")


def test_progress_bars(fast, url, capsys):
    buf = small(fast / "a")
    buf.snapshot(url, progress=True), buf.restore(url, progress=True)
    assert (shown := capsys.readouterr().err).count("100%") == 2 and "Uploading" in shown and "Downloading" in shown


def test_the_examples_in_the_docs(fast, url):
    examples = re.findall(r"^```python.*?\n(.*?)^```", (ROOT / "docs/checkpoints.md").read_text(), re.M | re.S)
    script = "\n".join(examples).replace("s3://bucket", url)
    done = subprocess.run([sys.executable, "-c", script], cwd=fast, capture_output=True, text=True)
    assert done.returncode == 0 and url in script, done.stderr
