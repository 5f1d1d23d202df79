"""What each view must read, as docs/sampling.md says it.

A model of a view has the real `view`, and three methods that take a `Place`. `fits` says whether the id may be drawn,
and `is_complete` whether a queue may give it. `read` returns what its row of the batch must have, by field and by
attribute. It is also given the row that was read, from which it may take only the view's random choices.
"""

from dataclasses import dataclass

import numpy as np

import mmreplay

from .fields import within
from .model import Episode, Model

FLAGS = ["terminated", "truncated"]


@dataclass
class Place:
    """A live step. `members` are the episodes that the call may read."""

    model: Model
    members: list
    episode: Episode
    id: int

    def __post_init__(self):
        self.row, self.at = self.model.rows[self.id], self.episode.ids.index(self.id)
        self.position, self.ahead = self.episode.lost + self.at, self.episode.ids[self.at :]


def zero(value):
    return type(value)() if isinstance(value, str | bytes) else Zeros(value)


@dataclass
class Zeros:
    """A row of padding, in a field whose rows are `like` this one."""

    like: object


def around(place, run, offset, name, fill):
    """The value `offset` steps from this one along `run`, or what fills in for it."""
    at = run.index(place.id) + offset
    nearest = place.model.rows[run[min(max(at, 0), len(run) - 1)]][name]
    return nearest if 0 <= at < len(run) or fill == "edge" else zero(nearest)


def ids_around(place, run, offsets):
    at = run.index(place.id)
    return [run[at + offset] if 0 <= at + offset < len(run) else -1 for offset in offsets]


class Plain:
    view = None

    def fits(self, place):
        return True

    def is_complete(self, place):
        return True

    def read(self, place, got):
        return place.row, {}


class Window(Plain):
    def __init__(self, length, pad=False, before=0, fill="edge", across_episodes=False, stride=1, once=()):
        options = {"pad": pad, "before": before, "fill": fill, "across_episodes": across_episodes, "stride": stride}
        self.view = mmreplay.Window(length, **options, once=once or None)
        vars(self).update(options, once=once, offsets=range(-before, length - before))

    def run(self, place):
        """The ids that the window may reach, and whether no step can be added to them."""
        if not self.across_episodes:
            return place.episode.ids, not place.episode.is_open
        stream = [one for one in place.model.episodes if one.stream == place.episode.stream]
        first = last = stream.index(place.episode)
        while first > 0 and stream[first - 1] in place.members:
            first -= 1
        while last + 1 < len(stream) and stream[last + 1] in place.members:
            last += 1
        # A stream that stopped with `end_episode` counts as going on while the store has any writer.
        has_stopped = place.episode.stream < place.model.first_open_stream and not stream[last].was_cut
        is_final = last + 1 < len(stream) or has_stopped or not place.model.has_writer
        return [i for one in stream[first : last + 1] for i in one.ids], is_final

    def fits(self, place):
        is_whole = -1 not in ids_around(place, self.run(place)[0], self.offsets)
        return place.position % self.stride == 0 and (self.pad or is_whole)

    def is_complete(self, place):
        run, is_final = self.run(place)
        return is_final or ids_around(place, run, self.offsets)[-1] != -1

    def read(self, place, got):
        run = self.run(place)[0]
        ids = ids_around(place, run, self.offsets)
        values = {name: [around(place, run, k, name, self.fill) for k in self.offsets] for name in place.row}
        values.update({name: values[name][0] for name in values if within(name, self.once)})
        starts = [one.ids[0] for one in place.model.episodes if not one.lost]
        return values, {"step_ids": ids, "valid": [i != -1 for i in ids], "first": [i in starts for i in ids]}


class Offsets(Plain):
    def __init__(self, rng, fill):
        some = [rng.sample(range(-4, 5), rng.randint(1, 3)) for _ in range(2)]
        self.offsets = {"obs": some[0], "obs/achieved_goal": rng.randint(-2, 2), "reward": some[1], "action": range(2)}
        self.view, self.fill = mmreplay.Offsets(self.offsets, fill), fill

    def is_complete(self, place):
        furthest = max(np.max(offsets) for offsets in self.offsets.values())
        return not place.episode.is_open or furthest < len(place.ahead)

    def read(self, place, got):
        run, values, masks = place.episode.ids, dict(place.row), {}
        for group, offsets in self.offsets.items():  # a field comes after its group, and so overrides it
            each = [offsets] if isinstance(offsets, int) else offsets
            pick = 0 if isinstance(offsets, int) else slice(None)
            for name in [name for name in values if within(name, [group])]:
                values[name] = [around(place, run, k, name, self.fill) for k in each][pick]
                if name in got:
                    masks[f"masks/{group}"] = [i != -1 for i in ids_around(place, run, each)][pick]
        return values, masks


class NStep(Plain):
    def __init__(self, rng, next=None, stack=None):
        self.n, self.gamma = rng.choice([1, 2, 3, 5, 1000]), rng.choice([0.5, 0.9, 1.0])
        self.next, self.stack, self.terminal = next, stack, rng.choice([None, None, FLAGS])
        self.view = mmreplay.NStep(self.n, self.gamma, next=next, stack=stack, terminal=self.terminal)

    def terminates(self, row):
        return any(row[flag] for flag in self.terminal or ["terminated"])

    def used(self, place):
        usable = place.ahead
        if self.next and not self.terminates(place.model.rows[usable[-1]]):
            usable = usable[:-1]
        return usable[: self.n]

    def fits(self, place):
        return bool(self.used(place))

    def is_complete(self, place):
        return not place.episode.is_open or len(self.used(place)) == self.n

    def read(self, place, got):
        rows = [place.model.rows[i] for i in self.used(place)]
        values = {name: rows[-1 if within(name, ["next_obs", *FLAGS]) else 0][name] for name in place.row}
        dtype = np.promote_types(place.row["reward"].dtype, np.float32)
        values["reward"] = sum(self.gamma**k * row["reward"].astype(dtype) for k, row in enumerate(rows))
        for name in [name for name in place.row if within(name, self.next or [])]:
            for key, offset in ((name, 0), (f"next_{name}", min(len(rows), len(place.ahead) - 1))):
                stack = [around(place, place.episode.ids, offset - k, name, "edge") for k in range(self.stack or 1)]
                values[key] = stack[::-1] if self.stack else stack[0]
        return values, {"discount": np.float32(0 if self.terminates(rows[-1]) else self.gamma ** len(rows))}


@dataclass
class Score:
    """A `compute_reward` whose result tells each of its arguments. It can be pickled."""

    shape: tuple

    def __call__(self, achieved, desired, info):
        score = (desired[..., 0] - achieved[..., 0]) % 32 * 5 + info["bonus"]
        return np.multiply.outer(score, np.ones(self.shape))


def is_reached(achieved, desired, info):
    return (achieved == desired).all(axis=-1)


class Hindsight(Plain):
    def __init__(self, rng, fields, strategy):
        self.strategy, self.score = strategy, Score((2,) if fields.case.reward == "array" else ())
        self.chance, self.ends = rng.choice([0.5, 1.0]), rng.choice([None, is_reached])
        self.view = mmreplay.Hindsight(self.score, strategy, self.chance, compute_terminated=self.ends)

    def is_complete(self, place):
        return not place.episode.is_open

    def read(self, place, got):
        if self.chance < 1 and not got["relabelled"]:
            return place.row, {"relabelled": False}
        later = place.ahead if self.strategy == "future" else place.ahead[-1:]
        goals = [place.model.rows[i]["next_obs/achieved_goal"] for i in later]
        goal = next((goal for goal in goals if (goal == got["obs/desired_goal"]).all()), goals[-1])
        arguments = place.row["next_obs/achieved_goal"], goal, {"bonus": place.row["info/bonus"]}
        changed = {"reward": self.score(*arguments).astype(place.row["reward"].dtype)}
        if self.ends:
            changed["terminated"] = self.ends(*arguments)
        return {**place.row, "obs/desired_goal": goal, "next_obs/desired_goal": goal, **changed}, {"relabelled": True}


class WholeEpisodes(Plain):
    view = mmreplay.WholeEpisodes()

    def fits(self, place):
        return place.position == 0 and not place.episode.is_open

    def read(self, place, got):
        offsets, run = range(got["longest"]), place.episode.ids
        ids = ids_around(place, run, offsets)
        values = {name: [around(place, run, k, name, "zero") for k in offsets] for name in place.row}
        return values, {"step_ids": ids, "valid": [i != -1 for i in ids], "episode_length": len(run)}


class Previous:
    """A user's view, which reads the step before the drawn one."""

    def fits(self, steps, ids):
        return steps.follow(ids, 2, backward=True)[:, 1] >= 0

    def read(self, steps, ids, fields):
        return steps.read(steps.follow(ids, 2, backward=True)[:, 1], fields), {}


class Own(Plain):
    view = Previous()

    def fits(self, place):
        return place.at > 0

    def read(self, place, got):
        return place.model.rows[place.episode.ids[place.at - 1]], {}


def _padded(rng, **options):
    length = rng.randint(1, 7)
    return Window(length, pad=True, before=rng.randrange(length), fill=rng.choice(["edge", "zero"]), **options)


def _either(rng, **options):
    if rng.random() < 0.5:
        return Window(rng.randint(1, 4), **options)
    return _padded(rng, **options)


VIEWS = {
    "none": lambda rng, fields: Plain(),
    "window": lambda rng, fields: Window(rng.randint(1, 8)),
    "padded": lambda rng, fields: _padded(rng),
    "across": lambda rng, fields: _either(rng, across_episodes=True, stride=rng.choice([1, 1, 3])),
    "stride": lambda rng, fields: _either(rng, stride=rng.randint(2, 4)),
    "once": lambda rng, fields: _either(rng, once=["obs/x", "action"]),
    "offsets": lambda rng, fields: Offsets(rng, rng.choice(["edge", "zero"])),
    "n-step": lambda rng, fields: NStep(rng),
    "next": lambda rng, fields: NStep(rng, next=["obs"], stack=rng.choice([None, None, 1, 2, 4])),
    "hindsight": lambda rng, fields: Hindsight(rng, fields, rng.choice(["future", "final"])),
    "episodes": lambda rng, fields: WholeEpisodes(),
    "own": lambda rng, fields: Own(),
}
