"""One batch from the rows of several shards."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...batch import Batch
from ...errors import NotEnoughStepsError
from ...schema.field import Array, nest
from .calls import Cluster
from .shard import Answer, Query, Rows

SHIFT = 48
"""An id is its shard's number shifted by so many bits, plus the id within that shard."""

_DRIFT = 0.01
_TRIES = 8


def assemble(parts: Mapping[int, Rows], places: Mapping[int, Array], copy: bool = True) -> Batch:
    """A batch with each shard's rows at its `places`. What Ray delivers is read-only, so it is copied."""
    joined: list[dict[str, Array]] = [{}, {}]
    total = sum(map(len, places.values()))
    for shard, (fields, extras) in parts.items():
        for name in extras.keys() & {"ids", "step_ids"} if shard else ():
            extras[name] = np.where(extras[name] < 0, -1, extras[name] + (shard << SHIFT))
        for target, arrays in zip(joined, (fields, extras), strict=True):
            for name, rows in arrays.items():
                if len(parts) == 1:
                    target[name] = rows.copy() if copy else rows
                    continue
                if name not in target:
                    target[name] = np.empty((total, *rows.shape[1:]), rows.dtype)
                target[name][places[shard]] = rows
    batch = Batch(nest(joined[0]))
    vars(batch).update(joined[1])
    return batch


class Sampler:
    """Shares a batch out by the shards' masses.

    Every answer brings its shard's mass, for the next batch to go by. So a batch takes one round trip, unless a share
    turns out to have moved by more than 1%: then it is drawn again.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._known: dict[object, dict[int, Answer]] = {}

    def ask(self, query: Query, size: int, rng: np.random.Generator) -> tuple[dict[int, float], dict[int, Any]]:
        """Send the requests. Returns the shares that they went by, and the calls."""
        present, actors = self._cluster.present(), self._cluster.actors
        known = self._known.get(_key(query), {})
        known = {shard: known[shard] for shard in present if shard in known and known[shard].mass > 0}
        counts, seeds = _counts(known, query, size, rng), rng.bit_generator.random_raw(len(present)).tolist()
        calls = {
            k: actors[k].sample.remote(tuple(query), counts.get(k, 0), seed)
            for k, seed in zip(present, seeds, strict=True)
        }
        return _shares(known) if counts else {}, calls

    def finish(
        self,
        request: tuple[dict[int, float], dict[int, Any]],
        query: Query,
        size: int,
        rng: np.random.Generator,
        beta: float,
        copy: bool,
    ) -> Batch:
        cluster, (shares, calls) = self._cluster, request
        deadline, tries = cluster.deadline(), 0
        while True:
            awaited = {shard: call for shard, call in calls.items() if shard not in cluster.away}
            answers: dict[int, Answer] = cluster.collect(awaited, deadline)
            if answers:
                others = list(self._known.items())[-15:]
                self._known = {**dict(others), _key(query): {k: Answer(*one[:2]) for k, one in answers.items()}}
                parts = {k: one.rows for k, one in answers.items() if one.rows}
                fresh = _shares({k: one for k, one in answers.items() if one.mass > 0})
                steady = fresh.keys() == shares.keys() and all(abs(shares[k] / fresh[k] - 1) < _DRIFT for k in fresh)
                if sum(len(extras["ids"]) for _, extras in parts.values()) == size and (steady or tries):
                    break
                if not fresh or (tries := tries + 1) == _TRIES:
                    raise NotEnoughStepsError(self._why(answers, size))
                deadline = cluster.deadline()
            else:
                cluster.pause(cluster.away, deadline)
            shares, calls = self.ask(query, size, rng)
        cluster.warn()
        if query.priority:
            masses = {k: np.maximum(some, 1e-300) for k in parts if (some := answers[k].masses) is not None}
            least = min(some.min() for some in masses.values())
            for shard, (_, extras) in parts.items():
                extras["weights"] = ((least / masses[shard]) ** beta).astype(np.float32)
        if len(parts) == 1:
            return assemble(parts, {}, copy)
        edges = np.cumsum([len(extras["ids"]) for _, extras in parts.values()])
        return assemble(parts, dict(zip(parts, np.split(rng.permutation(size), edges[:-1]), strict=True)), copy)

    def _why(self, answers: dict[int, Answer], size: int) -> str:
        live = sum(one.steps for one in answers.values())
        usable = f"it has {live} steps" + " with no mass" * (live > 0 and not any(a.mass for a in answers.values()))
        reason = next((one.refusal for one in answers.values() if one.refusal), usable)
        return f"cannot sample {size} from {self._cluster.root}: {reason}"


def _key(query: Query) -> object:
    return query.priority, hasattr(query.view, "fits") and (type(query.view), getattr(query.view, "length", None))


def _shares(known: dict[int, Answer]) -> dict[int, float]:
    total = sum(one.mass for one in known.values())
    return {shard: one.mass / total for shard, one in known.items()}


def _counts(known: dict[int, Answer], query: Query, size: int, rng: np.random.Generator) -> dict[int, int]:
    """How many rows each shard is to give. None at all, if they are not known to have enough."""
    if len(known) <= 1:
        return dict.fromkeys(known, size)
    masses = np.array([one.mass for one in known.values()], float)
    room = np.array([one.steps for one in known.values()]) if query.priority else masses.round().astype(int)
    if query.replace:
        counts = rng.multinomial(size, masses / masses.sum())
    elif room.sum() < size:
        return {}
    elif not query.priority:
        picks = rng.choice(room.sum(), size, replace=False)
        counts = np.bincount(room.cumsum().searchsorted(picks, "right"), minlength=len(room))
    else:
        counts = np.zeros(len(room), int)
        while lacking := size - counts.sum():
            chances = masses * (counts < room)
            counts = np.minimum(counts + rng.multinomial(lacking, chances / chances.sum()), room)
    return dict(zip(known, counts.tolist(), strict=True))
