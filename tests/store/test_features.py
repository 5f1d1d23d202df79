"""Format features: which format a store is in, and what becomes of open handles when it is upgraded."""

import json
from dataclasses import replace

import pytest
import xxhash

from mmreplay import Field, Prioritized, ReplayBuffer, copy, errors
from mmreplay.internals import Internals
from mmreplay.store import features

from ..helpers import contents, create, in_child, numbers, steps
from .faults import AtCall, each_point, kill, strike

pytestmark = pytest.mark.usefixtures("with_toys")


def gzipped():
    return {"obs": Field(codec="gzip")}


def document(path):
    return json.loads((path / "_mmreplay/control/meta.json").read_text())


def format_of(path):
    return document(path)["format"], document(path).get("requires", "absent")


def rewrite(path, **changes):
    """Change keys of the metadata file, or remove them with None, and give it a valid checksum."""
    changes["checksum"] = None
    kept = {key: value for key, value in {**document(path), **changes}.items() if changes.get(key, True) is not None}
    kept["checksum"] = xxhash.xxh3_64_hexdigest(json.dumps(kept, separators=(",", ":")).encode())
    (path / "_mmreplay/control/meta.json").write_text(json.dumps(kept))


def require(buf, name):
    """Upgrade a store that has steps, as a call that first asks for a feature does."""
    buf._store.writing().commit(change=lambda meta: replace(meta, requires=(*meta.requires, name)))


def require_as_a_newer_release(path):
    features.known = lambda: {"future"}  # only in the child process that runs this
    require(ReplayBuffer(path), "future")


@pytest.mark.parametrize("encoding", ["raw", "compressed", "pooled", "pooled-zstd"])
def test_a_store_that_uses_no_feature_stays_in_format_1(path, encoding):
    with create(path, encoding) as buf:
        buf.extend(steps(range(5), encoding))
        buf.snapshot(path.with_name("saved"))
    assert format_of(path) == format_of(path.with_name("saved")) == (1, "absent")


def test_a_new_encoding_is_required_from_its_declaration_on(path):
    buf = create(path, "toys", split=4)
    assert format_of(path) == (2, ["big-endian", "gzip"])
    buf.extend(steps(range(10), "toys"))
    buf.snapshot(path.with_name("saved"))
    copy(buf, path.with_name("copy")).close()
    with ReplayBuffer(path.with_name("restored")) as other:
        other.restore(path)
    for name in ("store", "saved", "copy", "restored"):
        assert format_of(path.with_name(name)) == (2, ["big-endian", "gzip"])
    copy(buf, path.with_name("numbers"), fields="n", ends=[]).close()
    assert format_of(path.with_name("numbers")) == (1, "absent")


def test_declaring_a_new_encoding_upgrades_an_empty_store_under_its_open_handles(path):
    writer, reader = ReplayBuffer(path), ReplayBuffer(path, mode="r")
    assert format_of(path) == (1, "absent") and reader.schema == {}
    ReplayBuffer(path, schema=gzipped()).close()
    assert format_of(path) == (2, ["gzip"]) and reader.schema == gzipped()
    writer.add(steps(0))
    assert numbers(reader) == [0] and reader.schema["obs"].codec == "gzip"


def test_an_upgrade_is_for_good_and_open_handles_go_on(path):
    first, second, reader = ReplayBuffer(path), ReplayBuffer(path), ReplayBuffer(path, mode="r")
    second.extend(steps(range(3)))
    assert numbers(reader) == [0, 1, 2]
    require(first, "gzip")
    assert Internals(reader).meta().requires == ("gzip",)
    second.add(steps(3))
    assert numbers(reader) == [0, 1, 2, 3] and reader.links(3)["position"] == 3
    second.close()
    first.clear()
    first.close()
    ReplayBuffer(path).close()
    assert format_of(path) == (2, ["gzip"])


def test_handles_that_lack_the_feature_stop_at_their_next_call_and_change_nothing(path):
    buf, reader = ReplayBuffer(path), ReplayBuffer(path, mode="r")
    per, other = Prioritized(buf), buf.writer()
    buf.add(steps(0))
    other.add(steps(1))
    per.update([0], [5])
    assert len(reader) == 2
    in_child(require_as_a_newer_release, path)
    buf._store.session.page.intent += 1  # as a newer writer leaves it if it dies in an append
    before = contents(path)
    writes = [
        lambda: buf.add(steps(2)),
        lambda: buf.extend(steps([2])),
        lambda: per.update([0], [7]),
        other.end_episode,
    ]
    for call in [*writes, lambda: Internals(buf).raise_initial_priority(9), lambda: reader.sample(1)]:
        with pytest.raises(errors.FormatVersionError, match="future"):
            call()
    assert "cannot be read" in repr(reader) and "future" in repr(reader)
    assert {name: data for name, data in contents(path).items() if before.get(name) != data} == {}
    with pytest.raises(errors.FormatVersionError, match="future"):
        buf.close()


def test_a_kill_at_each_point_of_an_upgrade(fast):
    def attempt(n):
        writer = ReplayBuffer(path := fast / str(n))
        writer.add(steps(0))
        reader = ReplayBuffer(path, mode="r")
        struck = strike(AtCall, n, kill, upgrade, path)
        writer.flush()  # the next commit tells the handles, if the killed one did not
        assert Internals(reader).meta().requires == tuple(document(path).get("requires", ()))
        assert writer.add(steps(1)) == 1 and numbers(reader) == [0, 1]
        outcomes.add(document(path)["format"])
        return struck

    def upgrade(point, path):
        buf = ReplayBuffer(path)
        with point:
            require(buf, "gzip")

    outcomes = set()
    each_point(attempt, least=5, stride=5)
    assert outcomes == {1, 2}


@pytest.mark.parametrize("mode", "ra")
def test_an_unknown_feature_is_named_whatever_else_it_changes(path, mode):
    with ReplayBuffer(path) as buf:
        buf.add(x=1)
    fields = {"x": {"shape": [None], "dtype": "int4", "codec": "av1"}}
    rewrite(path, format=2, requires=["gzip", "av1", "\x1b[2J"], fields=fields, another_key=1)
    before = contents(path)
    with pytest.raises(errors.FormatVersionError, match=r"\['\\x1b\[2J', 'av1'\].*upgrade mmreplay"):
        ReplayBuffer(path, mode=mode)
    assert contents(path) == before


@pytest.mark.parametrize(
    "changes",
    [
        {"format": 1},
        {"requires": None},
        {"format": 1, "requires": None},
        {"requires": []},
        {"requires": "gzip"},
        {"requires": [["gzip"]]},
    ],
    ids=str,
)
def test_a_list_of_features_that_is_wrong_is_damage(path, changes):
    ReplayBuffer(path, schema=gzipped()).close()
    rewrite(path)
    ReplayBuffer(path).close()
    rewrite(path, **changes)
    with pytest.raises(errors.DamageError, match="meta.json is damaged"):
        ReplayBuffer(path)


def test_a_garbled_name_of_a_feature_is_damage(path):
    ReplayBuffer(path, schema=gzipped()).close()
    file = path / "_mmreplay/control/meta.json"
    file.write_text(file.read_text().replace("gzip", "gzap"))
    with pytest.raises(errors.DamageError, match="checksum"):
        ReplayBuffer(path)


@pytest.mark.parametrize("count", [0, 3])
def test_a_snapshot_never_overwrites_a_store_that_is_too_new(path, count):
    with ReplayBuffer(target := path.with_name("target")) as buf:
        buf.add(x=1)
    rewrite(target, format=2, requires=["future"])
    before, buf = contents(target), ReplayBuffer(path)
    buf.extend(steps(range(count)))
    with pytest.raises(errors.FormatVersionError, match="future"):
        buf.snapshot(target, overwrite=True)
    assert contents(target) == before
