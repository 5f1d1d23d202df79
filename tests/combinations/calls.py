"""The calls that read batches. The method of `Reading` that a case names reads some, and checks every one."""

import math

import numpy as np
import pytest

from mmreplay import Batch, Mix
from mmreplay.errors import NotEnoughStepsError

from .checks import check_rows, flat, places
from .selectors import Queue
from .views import WholeEpisodes


class Reading:
    def __init__(self, case, parts, view, ragged, rng):
        self.case, self.parts, self.view, self.ragged, self.rng = case, parts, view, ragged, rng
        self.fields = None
        if case.fields:
            others = ["action", "terminated", "reward"]
            self.fields = ["obs", *(name for name in others if name in ragged or rng.random() < 0.5)]
        self.options = {"view": view.view, "fields": self.fields, "replace": case.replace}
        self.rows_checked = 0

    def read(self):
        for part in self.parts:
            part.begin(self.view)
        self.selectors = [part.picks.selector for part in self.parts]
        if self.case.mix:
            self.is_shuffled = not self.parts[0].picks.has_memory and self.rng.random() < 0.5
            self.source = Mix([part.source for part in self.parts], selectors=self.selectors, shuffle=self.is_shuffled)
        else:
            self.source, self.options["selector"] = self.parts[0].source, self.selectors[0]
        getattr(self, self.case.call)()
        if not self.parts[0].picks.has_memory:
            self.check_frequencies(self.parts[0])

    def most(self):
        """How many rows each part can give to the next batch."""
        return min(part.picks.most(self.case.replace) for part in self.parts)

    def check(self, batch, size):
        """Check a batch to which each part was to give `size` rows."""
        got, attributes = flat(batch), {}
        ids = got["ids"].tolist()
        sources = got["source"].tolist() if len(self.parts) > 1 else [0] * len(ids)
        if len(self.parts) > 1:
            attributes["source"] = np.array(sources if self.is_shuffled else sorted(sources))
        weights = {}
        for index, part in enumerate(self.parts):
            own = [i for i, source in zip(ids, sources, strict=True) if source == index]
            part.picks.check(own, size, self.case.replace)
            weights.update(zip([(index, i) for i in own], part.picks.weights(own) or [], strict=False))
        if weights or (len(self.parts) > 1 and any(self.selectors)):
            attributes["weights"] = np.float32([weights.get(row, 1) for row in zip(sources, ids, strict=True)])
        at = [self.parts[source].places[i] for source, i in zip(sources, ids, strict=True)]
        check_rows(got, at, self.view, self.fields, self.ragged, attributes)
        self.rows_checked += len(ids)

    def check_frequencies(self, part):
        if masses := part.picks.masses.values():
            size = math.ceil(30 * sum(masses) / min(masses))
            batch = part.source.sample(size, selector=part.picks.selector, view=self.view.view, fields="action")
            part.picks.check_frequencies(batch.ids.tolist())

    def draw(self, size, **more):
        options = {**self.options, **more}
        if isinstance(self.view, WholeEpisodes) and not more and self.rng.random() < 0.5:
            del options["view"]
            return self.source.sample_episodes(size * len(self.parts), **options)
        return self.source.sample(size * len(self.parts), **options)

    def sample(self):
        """A small batch, then one row too many, and then all that are left."""
        may_differ = self.case.out and isinstance(self.view, WholeEpisodes)  # in length, as single episodes often do
        if size := min(self.most(), 1 if may_differ else self.rng.randint(1, 9)):
            batch = self.draw(size)
            self.check(batch.to_dict(), size)
            if self.case.out and len(batch.ids) >= size and self.parts[0].picks.can_fill(size, self.case.replace):
                assert self.draw(size, out=batch) is batch
                self.check(batch.to_dict(), size)
        if self.most() < math.inf:
            with pytest.raises(NotEnoughStepsError):
                self.draw(self.most() + 1)
        if size := self.most() if self.most() < math.inf else len(self.parts[0].picks.masses) + 2:
            self.check(self.draw(size).to_dict(), size)

    def get(self):
        """`get` knows nothing of subsets and hidden episodes, so it is tried at all ids, after the case's own draws."""
        self.sample()
        buffer, model = self.parts[0].buffer, self.parts[0].model
        everywhere = places(model, model.episodes).values()
        options = {"view": self.view.view, "fields": self.fields}
        if unfit := [place.id for place in everywhere if not self.view.fits(place)]:
            with pytest.raises(NotEnoughStepsError):
                buffer.get([self.rng.choice(unfit)], **options)
        if fitting := [place for place in everywhere if self.view.fits(place)]:
            shape = self.rng.choice([(), (5,), (2, 3)])
            at = self.rng.choices(fitting, k=math.prod(shape))
            ids = np.reshape([place.id for place in at], shape)
            if self.case.out:
                options["out"] = buffer.get(np.flip(ids), **options)
            got = flat(buffer.get(ids, **options).to_dict())
            assert all(array.shape[: len(shape)] == shape for array in got.values())
            got = {name: array.reshape(len(at), *array.shape[len(shape) :]) for name, array in got.items()}
            check_rows(got, at, self.view, self.fields, self.ragged, {})

    def batches(self):
        self.iterate(self._prefetched)

    def _prefetched(self, size, count):
        with self.source.batches(size, count=count, **self.options, **self.out()) as batches:
            return [batch.to_dict() for batch in batches]

    def out(self):
        """The option `out=`, for a call that must refuse it whatever it holds."""
        return {"out": Batch()} if self.case.out else {}

    def iterate(self, read):
        """`read(size, count)` returns that many batches. It waits for a queue, where `sample` would raise."""
        if size := min(self.most(), self.rng.randint(1, 9)):
            count = min(self.most() // size, 3) if self.case.selector == "queue" else 3
            batches = read(size * len(self.parts), count)
            assert len(batches) == count
            for batch in batches:
                self.check(batch, size)
        if self.most() < math.inf:
            short = next(part for part in self.parts if part.picks.most(self.case.replace) == self.most())
            with pytest.raises(TimeoutError if isinstance(short.picks, Queue) else NotEnoughStepsError):
                read((self.most() + 1) * len(self.parts), 1)
