"""`state_dict` and `load_state_dict`, on local disks."""

import contextlib
import json
import os
import re
import shutil
from dataclasses import replace

import pytest

from mmreplay import Epochs, Mix, NStep, Prioritized, Queue, RateLimit, ReplayBuffer, Window
from mmreplay.errors import BusyError, DamageError, ReadOnlyError, ReplayWarning, StoreNotFoundError
from mmreplay.store import meta
from mmreplay.store.system.folder import Folder

from .helpers import chunk_file, contents, create, flip, numbers, steps
from .store.faults import AtCall, each_point, interrupt, kill, no_room, strike


def plain(state):
    text = json.dumps(state)
    assert json.loads(text) == state and len(text) < 2000
    return json.loads(text)


def names(path, pattern="*"):
    return sorted(found.name for found in path.with_name(f"{path.name}.checkpoints").glob(pattern))


def filled(path, count=10, **options):
    buf = create(path, split=4, **options)
    buf.extend(steps(range(count)))
    return buf


def test_going_back_sets_the_later_steps_aside(path, encoding):
    buf = create(path, encoding, capacity=16, split=4)
    buf.extend(steps(range(10), encoding))
    state, reader = plain(buf.state_dict()), ReplayBuffer(path, mode="r")
    buf.extend(steps(range(10, 30), encoding))
    with pytest.warns(ReplayWarning, match=r"range\(14, 30\).* range\(0, 10\).*checkpoints/replaced-30-") as warned:
        buf.load_state_dict(state)
    assert numbers(reader, encoding) == list(range(10)) and buf.episodes()["end"].tolist() == ["cut short"]
    assert numbers(ReplayBuffer(str(warned[0].message).split()[-1], mode="r"), encoding) == list(range(14, 30))
    assert buf.add(steps(10, encoding)) == 10 and buf.links(10)["position"] == 0


@pytest.mark.parametrize("change", ["none", "priorities", "label", "field", "other steps"])
def test_only_what_would_be_lost_is_set_aside(path, change):
    buf = filled(path)
    early = buf.state_dict()
    buf.extend(steps([10, 11]))
    state = buf.state_dict()
    if change == "other steps":
        with pytest.warns(ReplayWarning):
            buf.load_state_dict(early)
    {
        "none": lambda: None,
        "priorities": lambda: Prioritized(buf).update([1], 9),
        "label": lambda: buf.label(0, good=True),
        "field": lambda: buf.add_field("bonus", 0.0),
        "other steps": lambda: buf.extend(steps([20, 21])),
    }[change]()
    with contextlib.nullcontext() if change in ("none", "priorities") else pytest.warns(ReplayWarning, match="kept at"):
        buf.load_state_dict(state)
    assert numbers(buf) == list(range(12)) and not buf.labels and Prioritized(buf).priorities([1]) == 1


@pytest.mark.parametrize("capacity", [None, 150])
def test_the_same_calls_draw_the_same_batches(fast, capacity):
    """Before the checkpoint, the calls fill the caches of the selectors, which a resumed run does not have."""

    def parts(path, seed):
        buf, demos = create(path, capacity=capacity, seed=seed), ReplayBuffer(fast / "demos", mode="r")
        per, rare = Prioritized(buf, 0.9 if seed is None else 0.6), buf.subset(lambda table: table["first_id"] % 7 == 0)
        mix = Mix(
            [buf, demos, demos], [5, 2, 1] if seed is None else None, selectors=[per, Epochs(), None], shuffle=True
        )
        return buf, per, mix, rare

    def run(buf, per, mix, rare, rounds):
        drawn = []
        for _ in range(rounds):
            buf.extend(steps(range(buf.stop, buf.stop + 44)))
            per.beta += 0.01
            for view in (None, NStep(3), Window(11)):
                batch = buf.sample(16, selector=per, view=view)
                per.update(batch.ids, batch.ids % 5)
                drawn += [batch.ids.tolist(), batch.weights.tolist(), rare.sample(4, view=view).ids.tolist()]
            drawn += [mix.sample(7).ids.tolist(), buf.sample_episodes(2).ids.tolist()]
        return drawn

    filled(fast / "demos", 30).close()
    first = parts(fast / "a", None)
    run(*first, 9)
    states = [plain(part.state_dict()) for part in first[:3]]
    expected, resumed = run(*first, 9), parts(fast / "b", 1)
    for part, state in zip(resumed, states, strict=False):
        part.load_state_dict(state)
    assert run(*resumed, 9) == expected


def test_the_queues_and_the_lead_go_back_too(path, tmp_path):
    limit, view = RateLimit(2, 1, 100), Window(3)
    buf = filled(path, 2, limit=limit)
    buf.writer().extend(steps(range(2, 9)))
    buf.sample(2, selector=Queue(buf, "q"), view=view)
    state = plain(buf.state_dict())
    other = ReplayBuffer(tmp_path / "other", limit=limit)
    other.load_state_dict(state)
    assert other.lead == buf.lead == 14
    assert other.sample(4, selector=Queue(other, "q")).ids.tolist() == [0, 1, 4, 5]


def test_keep_deletes_only_this_stores_older_checkpoints(path, tmp_path):
    buf, to = filled(path), tmp_path / "store.checkpoints"
    theirs = filled(tmp_path / "other").state_dict(to=to)["name"]
    buf.snapshot(to / "best")
    buf.snapshot(to / "saved-3-0123abcd")  # as release 0.1 names them
    written_to = buf.state_dict()["name"]
    with ReplayBuffer(to / written_to) as branch:
        branch.add(steps(0))
    early = buf.state_dict()
    buf.extend(steps(range(10, 200)))
    late = buf.state_dict(keep=3)
    assert names(path) == sorted([theirs, "best", written_to, "saved-3-0123abcd", early["name"], late["name"]])
    with pytest.warns(ReplayWarning):
        buf.load_state_dict(early)
    newest = [buf.state_dict(keep=2)["name"] for _ in range(12)][-2:]
    assert names(path, "saved*") == sorted([theirs, written_to, *newest]) and len(names(path, "replaced*")) == 1
    before = contents(path, but="live")
    with pytest.raises(StoreNotFoundError, match=f"the checkpoint {to / late['name']} is gone.*keep="):
        buf.load_state_dict(late)
    assert contents(path, but="live") == before


def test_checkpoints_on_another_disk_share_their_chunks(path, fast):
    buf = filled(path)
    one, two = (fast / buf.state_dict(to=fast)["name"] for _ in range(2))
    assert os.path.samefile(chunk_file(one, "n", 0), chunk_file(two, "n", 0))


def test_a_run_can_be_moved(tmp_path):
    with filled(tmp_path / "here/replay") as buf:
        state = buf.state_dict()
    (tmp_path / "here").rename(tmp_path / "there")
    shutil.rmtree(tmp_path / "there/replay")
    buf = ReplayBuffer(tmp_path / "there/replay")
    buf.load_state_dict(state)
    assert numbers(buf) == list(range(10))


def test_a_read_only_buffer_takes_only_the_random_state(path):
    buf, reader = filled(path), ReplayBuffer(path, mode="r")
    state = reader.state_dict()
    drawn = reader.sample(30).ids.tolist()
    reader.load_state_dict(state)
    assert reader.sample(30).ids.tolist() == drawn
    with pytest.raises(ReadOnlyError, match="checkpoint of another store"):
        reader.load_state_dict(filled(path.with_name("other")).state_dict())
    buf.add(steps(10))
    with pytest.raises(ReadOnlyError, match=r"from the ids range\(0, 11\) to those of the checkpoint, range\(0, 10\)"):
        reader.load_state_dict(state)


def test_what_is_refused_changes_nothing(path):
    buf = filled(path, seed=0)
    state = buf.state_dict()
    buf.extend(steps(range(10, 20)))
    with ReplayBuffer(path), pytest.raises(BusyError, match=r"load_state_dict\(\) is for the only writer"):
        buf.load_state_dict(state)
    for call, error, message in [
        (lambda: buf.load_state_dict({"buffer": state}), ValueError, r"the keys \['buffer'\], expected"),
        (lambda: buf.load_state_dict(buf), ValueError, "a ReplayBuffer, expected the keys"),
        (lambda: buf.load_state_dict({**state, "random": ""}), ValueError, "Expecting value"),
        (lambda: buf.load_state_dict({**state, "name": "\ud800"}), ValueError, "a state with name="),
        (lambda: buf.load_state_dict({**state, "lead": float("nan")}), ValueError, "a state with lead=nan"),
        (lambda: buf.load_state_dict({**state, "queues": {"q": [0.5, 0, 0, []]}}), ValueError, "a state with queues="),
        (lambda: buf.load_state_dict({**state, "queues": {"q": [2, 0, 0, [3]]}}), ValueError, "queue 'q' must have"),
        (lambda: buf.state_dict(keep=0), ValueError, "got keep=0"),
        (lambda: buf.state_dict(to=path / "inside"), ValueError, "neither holds nor lies in"),
        (lambda: Prioritized(buf).load_state_dict(state), ValueError, r"from Prioritized.state_dict\(\)"),
        (lambda: Mix([buf]).load_state_dict(Mix([buf, buf]).state_dict()), ValueError, "a mix of 2 buffers"),
        (lambda: Mix([buf]).load_state_dict(Mix([buf], selectors=[Epochs()]).state_dict()), ValueError, "selectors"),
    ]:
        with pytest.raises(error, match=message):
            call()
    flip(chunk_file(f"{state['folder']}/{state['name']}", "n", 2), 1)
    with pytest.raises(DamageError, match=state["name"]):
        buf.load_state_dict(state)
    assert numbers(buf) == list(range(20)) and names(path) == [state["name"]]


@pytest.mark.parametrize("rows", ["text", "\ud800"], ids=["part of a row", "no Base64"])
def test_a_checkpoint_that_no_writer_could_open_replaces_no_store(path, rows):
    buf = filled(path, history=True)
    state = buf.state_dict()
    buf.extend(steps(range(10, 20)))
    saved = meta.load(checkpoint := Folder(f"{state['folder']}/{state['name']}"))
    meta.save(checkpoint, replace(saved, history=replace(saved.history, open=rows)))
    with ReplayBuffer(checkpoint.path, mode="r") as reader:
        for call in (reader.verify, lambda: buf.restore(checkpoint.path), lambda: buf.load_state_dict(state)):
            with pytest.raises(DamageError, match=r"meta\.json has open episodes"):
                call()
    buf.add(steps(20))
    assert numbers(buf) == list(range(21))


def test_a_damaged_store_replaces_no_checkpoint(path):
    buf = filled(path)
    state = buf.state_dict()
    buf.extend(steps(range(10, 20)))
    flip(chunk_file(path, "n", 3), 1)
    with pytest.raises(DamageError, match=f"{path} is damaged, so nothing was saved") as caught:
        buf.state_dict(keep=1)
    assert "partial" not in str(caught.value)
    with pytest.warns(ReplayWarning):
        buf.load_state_dict(state)
    assert buf.verify() == 10


def test_a_store_that_cannot_be_set_aside_goes_back_by_restore(path):
    buf = filled(path)
    state = buf.state_dict()
    buf.extend(steps(range(10, 30)))
    buf.flush()
    chunk_file(path, "n", 4).unlink()
    state["folder"] = str(path.with_name("before a move"))
    with pytest.raises(DamageError, match="cannot be set aside.*c.4 is missing") as caught:
        buf.load_state_dict(state)
    assert buf.stop == 30
    buf.restore(re.search(r"restore\('(.*)'\)", str(caught.value))[1])
    buf.load_state_dict(state)
    assert buf.verify() == 10


@pytest.mark.filterwarnings("ignore::mmreplay.errors.ReplayWarning")
@pytest.mark.parametrize(("share", "fault"), [(0, kill), (1, interrupt), (2, no_room)])
@pytest.mark.parametrize("call", ["save", "load"])
def test_a_fault_at_each_point(fast, call, share, fault):
    def child(point, path, state):
        buf = ReplayBuffer(path)
        with contextlib.suppress(KeyboardInterrupt, OSError), point:
            buf.state_dict(keep=2) if call == "save" else buf.load_state_dict(state)

    def attempt(n):
        with ReplayBuffer(path := fast / str(n) / "store", split=4) as buf:
            buf.extend(n=range(5))
            _, state = buf.state_dict(), buf.state_dict()
            buf.extend(n=range(5, 7))
        struck = strike(AtCall, n, fault, child, path, state)
        sizes = [ReplayBuffer(f"{path}.checkpoints/{name}", mode="r").verify() for name in names(path, "[sr]*")]
        with ReplayBuffer(path) as buf:
            assert buf.verify() in (5, 7) and 7 in (len(buf), *sizes)
            buf.load_state_dict(state)
            buf.state_dict(keep=1)
        assert len(names(path, "saved*")) == 1 and not names(path, ".*/lock")
        shutil.rmtree(path.parent)
        return struck

    each_point(attempt, least=80, first=3 * share, stride=13, share=(share, 3))


@pytest.mark.filterwarnings("ignore::mmreplay.errors.ReplayWarning")
def test_checkpoints_whose_dicts_were_never_saved_do_not_push_out_the_last_that_was(path):
    with filled(path) as buf:
        saved = buf.state_dict(keep=2)
    for _ in range(4):
        with ReplayBuffer(path) as buf:
            buf.load_state_dict(saved)
            buf.add(steps(10))
            lost = buf.state_dict(keep=2)
        assert names(path, "saved*") == [saved["name"], lost["name"]]
