"""Which ids each selector may give, as docs/sampling.md and docs/in-step.md say it.

A model of a selector has the real `selector`. After the store has changed, `begin` is given the places at which the
view fits. `most` then says how many rows the next batch can have, and `check` is given each batch in turn.
"""

import math
from collections import Counter

import numpy as np

import mmreplay


class Uniform:
    selector = None
    has_memory = False
    """Whether a draw depends on those before it."""

    def __init__(self, source, model, rng):
        self.model = model

    def mass(self, place):
        return 1

    def forget(self):
        """The store has been cleared or restored."""

    def begin(self, places, view):
        self.masses = {place.id: mass for place in places if (mass := self.mass(place))}

    def most(self, replace):
        return math.inf if replace and self.masses else len(self.masses)

    def can_fill(self, size, replace):
        return size <= self.most(replace)

    def check(self, ids, size, replace):
        assert len(ids) == size and set(ids) <= set(self.masses)
        assert replace or len(set(ids)) == size

    def weights(self, ids):
        return None

    def check_frequencies(self, ids):
        """Pearson's statistic must be within ten standard deviations, since a long run makes this test very often."""
        counts, scale = Counter(ids), len(ids) / sum(self.masses.values())
        assert counts.keys() == self.masses.keys()
        statistic = sum((counts[i] - mass * scale) ** 2 / (mass * scale) for i, mass in self.masses.items())
        assert statistic < len(counts) + 10 * math.sqrt(2 * len(counts)) + 10


class Newest(Uniform):
    def __init__(self, source, model, rng):
        self.model, self.count = model, rng.choice([15, 30, 1000])
        self.selector = mmreplay.Newest(self.count)

    def mass(self, place):
        return place.id > max(self.model.rows) - self.count


class Episodes(Uniform):
    def __init__(self, source, model, rng):
        self.exclude = rng.random() < 0.5
        self.first_ids = [episode.first_id for episode in model.episodes if rng.random() < 0.5]
        self.selector = mmreplay.Episodes(self.first_ids, exclude=self.exclude)

    def mass(self, place):
        return (place.episode.first_id in self.first_ids) != self.exclude


class Prioritized(Uniform):
    def __init__(self, source, model, rng):
        self.model, self.alpha, self.beta, self.eps = model, rng.choice([0.6, 1]), rng.choice([0.4, 1]), 0.125
        self.selector = mmreplay.Prioritized(source, self.alpha, self.beta, self.eps)

    def mass(self, place):
        return (self.model.priorities[place.id] + self.eps) ** self.alpha

    def weights(self, ids):
        weights = [self.masses[i] ** -self.beta for i in ids]
        return [weight / max(weights) for weight in weights]


class Even:
    """A user's selector, which knows nothing of views and subsets."""

    def select(self, draw):
        return draw.rng.choice(np.arange(draw.steps.start + draw.steps.start % 2, draw.steps.stop, 2), draw.size)


class Own(Uniform):
    selector = Even()

    def mass(self, place):
        return place.id % 2 == 0


class Epochs(Uniform):
    has_memory = True

    def __init__(self, source, model, rng):
        self.rng = rng

    def begin(self, places, view):
        self.ids = self.rng.choice([None, range(10, 120)])
        self.selector = mmreplay.Epochs(self.rng.randrange(100), ids=self.ids)
        self.masses = {place.id: 1 for place in places if self.ids is None or place.id in self.ids}
        self.left = set()

    def most(self, replace):
        return math.inf if self.masses else 0

    def can_fill(self, size, replace):
        return replace or size <= len(self.left)

    def check(self, ids, size, replace):
        self.left = self.left or set(self.masses)
        assert len(ids) == (size if replace else min(size, len(self.left)))
        counts = Counter(ids)
        while counts.total() >= len(self.left):
            assert self.left <= set(counts)
            counts, self.left = counts - Counter(self.left), set(self.masses)
        assert set(counts) <= self.left and counts.total() == len(counts)
        self.left -= set(counts)


class Queue(Uniform):
    has_memory, fallback = True, False

    def __init__(self, source, model, rng):
        self.selector, self.given = mmreplay.Queue(source, "q", fallback=self.fallback, timeout=0.001), set()

    def forget(self):
        self.given = set()

    def begin(self, places, view):
        super().begin(places, view)
        self.ready = sorted(place.id for place in places if place.id not in self.given and view.is_complete(place))

    def most(self, replace):
        return super().most(replace) if self.fallback else len(self.ready)

    def check(self, ids, size, replace):
        super().check(ids, size, replace)
        taken, self.ready = self.ready[:size], self.ready[size:]
        assert ids[: len(taken)] == taken
        self.given.update(taken)


class Fallback(Queue):
    fallback = True


SELECTORS = {
    "uniform": Uniform,
    "newest": Newest,
    "episodes": Episodes,
    "prioritized": Prioritized,
    "epochs": Epochs,
    "queue": Queue,
    "fallback": Fallback,
    "own": Own,
}
