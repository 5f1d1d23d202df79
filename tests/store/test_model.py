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

from mmreplay import ReplayBuffer

from ..helpers import assert_whole, create, numbers, steps


class Machine(RuleBasedStateMachine):
    encoding = parent = None

    @initialize(capacity=st.sampled_from([None, 1, 5, 16]), split=st.sampled_from([1, 3, 4, 50]))
    def open(self, capacity, split):
        self.folder, self.capacity = Path(tempfile.mkdtemp(dir=self.parent)), capacity
        self.log, self.floor, self.saved, self.count = [], 0, None, 0  # the log has (number, episode, position, prev)
        self.handles = [create(self.folder / "store", self.encoding, capacity=capacity, split=split)]
        self.reader = ReplayBuffer(self.folder / "store", mode="r")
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
        self.saved = copy.copy(self.log), self.live().start

    @precondition(lambda self: self.saved)
    @rule()
    def restore(self):
        self.alone()
        self.handles[0].restore(self.folder / "saved")
        self.log, self.floor = copy.deepcopy(self.saved)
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
                    numbers(buf, self.encoding),
                    *(links[key].tolist() for key in ("episode", "position", "prev")),
                ]
                assert list(zip(*columns, strict=True)) == self.log[live.start :]
                assert_whole(batch := buf.sample(8), self.encoding)
                assert batch["n"].tolist() == [self.log[at][0] for at in batch.ids]

    def teardown(self):
        if not hasattr(self, "reader"):
            return
        assert self.reader.verify() == len(self.live())
        if self.saved:
            with ReplayBuffer(self.folder / "saved", mode="r") as saved:
                assert numbers(saved, self.encoding) == [step[0] for step in self.saved[0][self.saved[1] :]]
                saved.verify()
        for handle in (*self.handles, self.reader):
            handle.close()
        shutil.rmtree(self.folder)


def check_against_the_model(folder, encoding, examples=20):
    machine = type("Machine", (Machine,), {"encoding": encoding, "parent": folder})
    run_state_machine_as_test(machine, settings=settings(max_examples=examples, stateful_step_count=25))


def test_against_the_model(fast, encoding):
    check_against_the_model(fast, encoding)
