"""A naive model and a real store take the same seeded operations."""

import copy
import shutil
import tempfile
from pathlib import Path

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from mmreplay import Field, Prioritized, ReplayBuffer

from ..helpers import assert_whole, create, steps

LABELS = st.sampled_from([{"hidden": True}, {"hidden": False}, {"score": 1, "task": "é" * 9}, {"score": -1.5}])
STORED = ("log", "capacity", "flagged", "labels", "history_from", "extra_until")


def as_rows(table):
    count = len(table["end"])
    columns = [table[name] for name in ("first_id", "last_id", "length", "return", "end")]
    columns += [table.get("hidden", [False] * count), np.nan_to_num(table.get("score", [0] * count))]
    return list(zip(*(list(column) for column in [*columns, table.get("task", [""] * count)]), strict=True))


class Machine(RuleBasedStateMachine):
    encoding = parent = None

    @initialize(capacity=st.sampled_from([None, 1, 5, 16]), split=st.sampled_from([1, 3, 4, 50]), history=st.booleans())
    def open(self, capacity, split, history):
        self.folder, self.capacity = Path(tempfile.mkdtemp(dir=self.parent)), capacity
        self.log, self.floor, self.saved, self.count = [], 0, None, 0  # the log has (number, episode, position, prev)
        self.handles = [create(self.folder / "store", self.encoding, capacity=capacity, split=split, history=history)]
        self.reader = ReplayBuffer(self.folder / "store", mode="r")
        self.flagged, self.labels = set(), {}  # the ids that terminate, and the labels by episode
        self.history_from = 0 if history else None
        self.extra_until = None  # the field "extra" was added when this was the stop
        self.good = self.reader.subset(lambda table: table.get("score", table["return"] * np.nan) > 0)
        self.held_out = self.reader.holdout(0.5)[1]
        self.new_writers()

    def new_writers(self):
        self.writers = [self.handles[0], self.handles[0].writer(), self.handles[-1].writer()]
        self.vector = self.handles[-1].vector_writer(3)
        self.streams = [{"last": -1, "position": 0} for _ in range(6)]

    def fresh(self, count):
        self.count += count
        return list(range(self.count - count, self.count))

    def record(self, stream, number, ended):
        state, at = self.streams[stream], len(self.log)
        episode = self.log[state["last"]][1] if state["position"] else at
        self.log.append((number, episode, state["position"], state["last"]))
        self.flagged |= {at} if ended else set()
        state.update(last=at, position=0 if ended else state["position"] + 1)
        return at

    def live(self):
        return range(max(self.floor, len(self.log) - (self.capacity or len(self.log))), len(self.log))

    def alone(self):
        if len(self.handles) > 1:
            self.handles.pop().close()

    @rule(writer=st.integers(0, 2), ended=st.booleans())
    def add(self, writer, ended):
        (number,) = self.fresh(1)
        assert self.writers[writer].add(steps(number, self.encoding, ended)) == self.record(writer, number, ended)

    @rule(writer=st.integers(0, 2), ended=st.lists(st.sampled_from([False, False, True]), max_size=24))
    def extend(self, writer, ended):
        some = self.fresh(len(ended))
        ids = self.writers[writer].extend(steps(some, self.encoding, ended))
        assert list(ids) == [self.record(writer, *step) for step in zip(some, ended, strict=True)]

    @rule(where=st.tuples(*[st.booleans()] * 3), ended=st.tuples(*[st.booleans()] * 3))
    def add_vector(self, where, ended):
        some = self.fresh(3)
        ids = self.vector.add(steps(some, self.encoding, ended), where=where)
        assert ids.tolist() == [self.record(3 + at, some[at], ended[at]) if where[at] else -1 for at in range(3)]

    @rule(writer=st.integers(0, 2))
    def end_episode(self, writer):
        self.writers[writer].end_episode()
        self.streams[writer]["position"] = 0

    @precondition(lambda self: any(stream["last"] >= 0 for stream in self.streams))
    @rule(pick=st.integers(0, 5), labels=LABELS)
    def finish(self, pick, labels):
        started = [at for at, stream in enumerate(self.streams) if stream["last"] >= 0]
        at = started[pick % len(started)]
        if at < 3:
            self.writers[at].end_episode(**labels)
        else:
            self.vector.end_episode(np.arange(3, 6) == at, **labels)
        self.streams[at]["position"] = 0
        self.labels.setdefault(self.log[self.streams[at]["last"]][1], {}).update(labels, finished=True)

    @precondition(lambda self: self.live())
    @rule(pick=st.integers(0, 99), labels=LABELS)
    def label(self, pick, labels):
        episode = self.log[self.live()[pick % len(self.live())]][1]
        self.handles[-1].label(episode, **labels)
        self.labels.setdefault(episode, {}).update(labels)

    @precondition(lambda self: self.history_from is None)
    @rule()
    def begin_history(self):
        ReplayBuffer(self.folder / "store", history=True).close()
        self.history_from = self.live().start

    @precondition(lambda self: self.log)
    @rule(by=st.sampled_from(["block", "episode"]))
    def add_or_drop_field(self, by):
        self.alone_with_the_same_streams()
        if self.extra_until is None:
            field = Field((), np.int64, default=-1)
            self.handles[0].add_field("extra", lambda batch: 2 * batch["n"], fields="n", by=by, field=field)
        else:
            self.handles[0].drop_field("extra")
        self.extra_until = len(self.log) if self.extra_until is None else None

    @rule(capacity=st.sampled_from([None, 1, 5, 16]))
    def resize(self, capacity):
        self.alone_with_the_same_streams()
        self.handles[0].resize(capacity)
        self.floor, self.capacity = self.live().start, capacity
        self.floor = self.live().start

    def alone_with_the_same_streams(self):
        if len(self.handles) > 1:
            self.alone()
            self.writers[2], self.vector = self.handles[0].writer(), self.handles[0].vector_writer(3)
            self.streams[2:] = [{"last": -1, "position": 0} for _ in range(4)]

    @rule()
    def flush(self):
        self.handles[-1].flush()

    @rule(count=st.integers(1, 2))
    def reopen(self, count):
        for handle in self.handles:
            handle.close()
        self.handles = [ReplayBuffer(self.folder / "store") for _ in range(count)]
        self.new_writers()

    @rule(read_only=st.booleans())
    def snapshot(self, read_only):
        (self.reader if read_only else self.handles[0]).snapshot(self.folder / "saved")
        self.saved = copy.deepcopy({name: getattr(self, name) for name in STORED} | {"floor": self.live().start})

    @precondition(lambda self: self.saved)
    @rule()
    def restore(self):
        self.alone()
        self.handles[0].restore(self.folder / "saved")
        vars(self).update(copy.deepcopy(self.saved))
        self.new_writers()

    @rule()
    def clear(self):
        self.alone()
        self.handles[0].clear()
        self.floor = len(self.log)
        self.new_writers()

    @invariant()
    def agrees(self):
        live = self.live()
        for buf in (self.handles[0], self.reader):
            assert (buf.start, buf.stop) == (live.start, live.stop)
            if live:
                links = buf.links(np.array(live))
                columns = [
                    self.numbers(buf.get(live)),
                    *(links[key].tolist() for key in ("episode", "position", "prev")),
                ]
                assert list(zip(*columns, strict=True)) == self.log[live.start :]
                if visible := [at for at in live if not self.label_of(at, "hidden")]:
                    assert self.numbers(batch := buf.sample(8)) == [self.log[at][0] for at in batch.ids]
                    assert set(batch.ids.tolist()) <= set(visible)

    def numbers(self, batch):
        if self.extra_until is not None:
            assert (batch.pop("extra") == np.where(batch.ids < self.extra_until, 2 * batch["n"], -1)).all()
        assert_whole(batch, self.encoding)
        return batch["n"].tolist()

    def label_of(self, step, name):
        return self.labels.get(self.log[step][1], {}).get(name, {"score": 0, "task": ""}.get(name, False))

    def rows(self, ids):
        """The episode table of these steps, as a tuple for each episode."""
        by_episode = {}
        for at in ids:
            by_episode.setdefault(self.log[at][1], []).append(at)
        going_on = {stream["last"] for stream in self.streams if stream["position"]}
        for first, own in sorted(by_episode.items()):
            last = own[-1]
            end = "finished" if self.label_of(last, "finished") else "open" if last in going_on else "cut short"
            labels = (self.label_of(last, name) for name in ("hidden", "score", "task"))
            total = sum(self.log[at][0] % 1000 for at in own)
            yield first, last, len(own), total, "terminated" if last in self.flagged else end, *labels

    @invariant()
    def has_the_same_episodes(self):
        live = self.live()
        expected = list(self.rows(live))
        assert as_rows(self.reader.episodes(hidden=True)) == expected
        good = [row for row in expected if row[4] != "open" and not row[5] and row[6] > 0]
        assert as_rows(self.good.episodes()) == good and len(self.good) == sum(row[2] for row in good)
        for subset in (self.good, self.held_out):
            members = [at for at in live if self.log[at][1] in subset.episodes()["first_id"]]
            assert len(subset) == len(members)
            if members:
                assert sorted(subset.sample(len(members), replace=False, fields="n").ids.tolist()) == members
                assert set(subset.sample(8, fields="n", selector=Prioritized(subset)).ids.tolist()) <= set(members)
        assert self.reader.history == (self.history_from is not None)
        if self.history_from is not None:
            table = self.reader.episodes(hidden=True, history=True)
            expected = list(self.rows(range(self.history_from, len(self.log))))
            for got, row in zip(as_rows(table), expected, strict=True):
                # A plain `end_episode` leaves no trace once the episode's last step has expired.
                may_seem_open = row[4] == "cut short" and got[4] == "open" and row[1] < live.start
                assert got == row or (may_seem_open and got[:4] + got[5:] == row[:4] + row[5:])
            assert table["whole"].tolist() == [row[0] >= self.history_from for row in expected]
            oldest = [self.oldest_of_stream(row[1]) for row in expected]
            assert (
                len(set(zip(oldest, table["stream"].tolist(), strict=True)))
                == len(set(oldest))
                == len(set(table["stream"]))
            )

    def oldest_of_stream(self, at):
        while self.log[at][3] >= self.history_from:
            at = self.log[at][3]
        return at

    def teardown(self):
        if not hasattr(self, "reader"):
            return
        assert self.reader.verify() == len(self.live())
        if self.saved:
            with ReplayBuffer(self.folder / "saved", mode="r") as saved:
                vars(self).update(self.saved)
                found = self.numbers(saved.get(saved.ids)) if len(saved) else []
                assert found == [step[0] for step in self.log[self.floor :]]
                saved.verify()
        for handle in (*self.handles, self.reader):
            handle.close()
        shutil.rmtree(self.folder)


def check_against_the_model(folder, encoding, examples=20):
    machine = type("Machine", (Machine,), {"encoding": encoding, "parent": folder})
    run_state_machine_as_test(machine, settings=settings(max_examples=examples, stateful_step_count=25))


def test_against_the_model(fast, encoding):
    check_against_the_model(fast, encoding)
