"""A store as plain lists, and the random writes that go to both it and a real one."""

import copy
import itertools
from dataclasses import dataclass, field, replace

import numpy as np

from mmreplay import Prioritized, ReplayBuffer

WRITERS = {"one": (1, 0), "several": (3, 0), "vector": (0, 3), "mixed": (1, 2)}  # single writers, and environments
RINGS = {"roomy": (None, 1000), "wrapped": (50, 40), "tight": (36, 36)}  # capacity and split
LONGEST = 30


@dataclass(eq=False)
class Episode:
    first_id: int
    stream: int
    ids: list = field(default_factory=list)
    """The live ones."""
    lost: int = 0
    """How many of its steps have expired."""
    is_open: bool = True
    was_cut: bool = False
    """Whether it was ended by a call, and not by a flag."""
    hidden: bool = False
    good: bool = False
    tag: int = 0


@dataclass
class Model:
    rows: dict = field(default_factory=dict)
    """For each live id, the value of each field."""
    priorities: dict = field(default_factory=dict)
    episodes: list = field(default_factory=list)
    """Those that have a live step, in the order of their starts."""
    has_writer: bool = True
    first_open_stream: int = 0
    """The streams before it can get no more steps."""

    def closed(self):
        return replace(self, episodes=[replace(one, is_open=False) for one in self.episodes], has_writer=False)

    def renumbered(self, episodes, old_ids):
        """A closed store of these episodes, in which the steps `old_ids` have the ids 0, 1, 2 and so on."""
        new = {old: i for i, old in enumerate(old_ids)}
        moved = [replace(one, ids=[new[i] for i in one.ids], first_id=new[one.ids[0]]) for one in episodes]
        rows, priorities = ({new[i]: some[i] for i in old_ids} for some in (self.rows, self.priorities))
        return Model(rows, priorities, sorted(moved, key=lambda one: one.first_id)).closed()


class Run:
    """A real store and its model. Each method does the same to both."""

    def __init__(self, path, fields, rng, second=False):
        """A `second` store is one to mix with the first: it has other values, and no encoding."""
        self.fields, self.rng, self.model = fields, rng, Model()
        self.capacity, split = RINGS[fields.case.ring]
        self.buffer = ReplayBuffer(
            path, self.capacity, split, schema=fields.schema(plain=second), seed=fields.case.seed
        )
        self.is_mutable = fields.case.encoding == "mutable" and not second
        singles, self.num_envs = WRITERS[fields.case.writers]
        self.writers = [self.buffer.writer() if number else self.buffer for number in range(singles)]
        self.vector = self.num_envs and self.buffer.vector_writer(self.num_envs)
        self.current = {}  # the open episode of each stream
        self.first_stream = 0  # the model's number for the first writer's stream
        self.stop, self.largest_priority = 0, 1.0
        self.tags = itertools.count(30_000 if second else 1, LONGEST + 3)
        self.end_rate = rng.choice([0.08, 0.15, 0.3])

    def grow(self, count):
        rng, goal = self.rng, self.stop + count
        while self.stop < goal:
            stream = rng.randrange(len(self.writers) + self.num_envs)
            if stream < len(self.writers):
                self._write_alone(stream)
            else:
                self._write_vector()
        self._expire(self.stop - (self.capacity or self.stop))

    def _expire(self, start):
        self.model.rows = {i: row for i, row in self.model.rows.items() if i >= start}
        for episode in self.model.episodes:
            episode.lost += sum(i < start for i in episode.ids)
            episode.ids = [i for i in episode.ids if i >= start]
        self.model.episodes = [episode for episode in self.model.episodes if episode.ids]

    def _write_alone(self, stream):
        writer, count = self.writers[stream], self.rng.choice([1, 1, 3, 8])
        steps = [self._next_step(stream) for _ in range(count)]
        if count == 1:
            writer.add(steps[0])
        else:
            writer.extend(_columns(steps))
        if self.rng.random() < 0.1:
            writer.end_episode()
            self._end(stream)

    def _write_vector(self):
        rng, envs, first = self.rng, range(self.num_envs), len(self.writers)
        if rng.random() < 0.3:
            order, steps, ended = rng.choices(envs, k=7), [], [rng.random() < 0.05 for _ in range(7)]
            for env, is_last in zip(order, ended, strict=True):
                steps.append(self._next_step(first + env))
                if is_last:
                    self._end(first + env)
            self.vector.extend(_columns(steps), order, ended=ended)
            return
        where, ignored = [rng.random() < 0.9 for _ in envs], self.fields.step(0, 0, "terminated")[0]
        self.vector.add(
            _columns([self._next_step(first + env) if where[env] else ignored for env in envs]), where=where
        )
        if rng.random() < 0.1:
            cut = rng.choice(envs)
            self.vector.end_episode([env == cut for env in envs])
            self._end(first + cut)

    def _next_step(self, stream):
        if stream not in self.current:
            self.current[stream] = Episode(self.stop, self.first_stream + stream, tag=next(self.tags))
        episode, end = self.current[stream], None
        if episode not in self.model.episodes:
            self.model.episodes = sorted([*self.model.episodes, episode], key=lambda one: one.first_id)
        position = episode.lost + len(episode.ids)
        if self.rng.random() < self.end_rate or position == LONGEST - 1:
            end = self.rng.choice(["terminated", "terminated", "truncated", "truncated", "both"])
            self._end(stream, was_cut=False)
        given, self.model.rows[self.stop] = self.fields.step(episode.tag + position, episode.first_id, end)
        self.model.priorities[self.stop] = self.largest_priority
        episode.ids.append(self.stop)
        self.stop += 1
        return given

    def _end(self, stream, was_cut=True):
        if stream in self.current:
            vars(self.current.pop(stream)).update(is_open=False, was_cut=was_cut)

    def resize(self):
        self.capacity = self.rng.choice([25, 60, None])
        self.buffer.resize(self.capacity)
        self._expire(self.stop - (self.capacity or self.stop))

    def clear(self):
        self.buffer.clear()
        self._expire(self.stop)
        self._begin_new_streams()

    def snapshot(self):
        self.buffer.snapshot(self.buffer.path.with_name("saved"))
        self.saved = copy.deepcopy((self.model, self.stop, self.largest_priority))

    def restore(self):
        self.buffer.restore(self.buffer.path.with_name("saved"))
        model, self.stop, self.largest_priority = self.saved
        vars(self.model).update(vars(model))
        self._begin_new_streams()

    def _begin_new_streams(self):
        self.current = {}
        self.first_stream += len(self.writers) + self.num_envs
        for episode in self.model.episodes:
            episode.is_open = False
        self.model.first_open_stream = self.first_stream

    def update(self):
        """Give one episode new values in its mutable fields."""
        episode = self.rng.choice(self.model.episodes)
        episode.tag = next(self.tags)
        for position, i in enumerate(episode.ids, episode.lost):
            row = self.fields.step(episode.tag + position, 0, None)[1]
            self.model.rows[i].update({name: row[name] for name in self.fields.varied})
        rows = [self.model.rows[i] for i in episode.ids]
        self.buffer.update(episode.ids, {name: np.array([row[name] for row in rows]) for name in self.fields.varied})

    def prioritize(self):
        ids = self.rng.sample(list(self.model.rows), len(self.model.rows) // 3 + 1)
        values = [self.rng.choice([0.5, 1.5, 2, 3]) for _ in ids]
        Prioritized(self.buffer).update(ids, values)
        self.model.priorities.update(zip(ids, values, strict=True))
        self.largest_priority = max(self.largest_priority, *values)

    def label(self, episodes, **labels):
        self.buffer.label([episode.first_id for episode in episodes], **labels)
        for episode in episodes:
            vars(episode).update(labels)


def _columns(steps):
    return {name: [step[name] for step in steps] for name in steps[0]}
