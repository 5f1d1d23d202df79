"""Reading one batch from several shards."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..._util.arrays import NO_IDS, Array
from ...batch import Batch, Rows, join, shuffled_positions
from ...errors import NotEnoughStepsError
from ...sampling.draw import View, stride_of
from ...sampling.sampler import unravel
from ...schema.names import flatten, nest
from .calls import Cluster
from .ids import group_by_shard, ids_from_local
from .shard import Answer, Query

_MAX_DRIFT = 0.01  # a batch is drawn again if a shard's share was off by this fraction
_MAX_TRIES = 8
_CACHED_QUERIES = 16
_MIN_MASS = 1e-300  # keeps a row with a mass of 0 from dividing the weights by zero


class Request(NamedTuple):
    """A batch that the shards have been asked for."""

    query: Query
    size: int
    rng: np.random.Generator
    shares: dict[int, float]
    """The fraction of the whole mass that each shard was taken to have. It is empty if no rows were asked for."""
    calls: dict[int, Any]
    """The remote call to each shard."""


class Sampler:
    """Divides a batch among the shards in proportion to their masses.

    Every answer reports its shard's mass, and the next batch is divided by those reports. So a batch usually takes one
    round trip. It takes more the first time, and when the answers show that a share was off by 1% or more.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._reports: dict[object, dict[int, Answer]] = {}  # by `_report_key`: each shard's last answer, without rows

    def request(self, query: Query, size: int, rng: np.random.Generator) -> Request:
        """Ask the shards for `size` rows in all, without waiting. Those that get no rows still report their masses."""
        present = self._cluster.present()
        reports = self._reports.get(_report_key(query), {})
        usable = {shard: reports[shard] for shard in present if shard in reports and reports[shard].mass > 0}
        counts = _row_counts(usable, query, size, rng)
        seeds = rng.bit_generator.random_raw(len(present)).tolist()
        calls = {
            shard: self._cluster.actors[shard].sample.remote(tuple(query), counts.get(shard, 0), seed)
            for shard, seed in zip(present, seeds, strict=True)
        }
        return Request(query, size, rng, _shares(usable) if counts else {}, calls)

    def finish(self, request: Request, beta: float, copy: bool) -> Batch:
        """Wait for the rows of a request, and shuffle them into one batch. `beta` is the exponent of the weights."""
        answers = self._await_rows(request)
        self._cluster.warn_if_away()
        parts = {shard: answer.rows for shard, answer in answers.items() if answer.rows}
        if request.query.priority:
            _add_weights(parts, answers, beta)
        if len(parts) == 1:
            return _assemble(parts, {}, copy)
        positions = shuffled_positions([_count_rows(rows) for rows in parts.values()], request.rng)
        return _assemble(parts, dict(zip(parts, positions, strict=True)), copy)

    def _await_rows(self, request: Request) -> dict[int, Answer]:
        """Wait for answers that have all the rows of the request, and repeat it until they do."""
        cluster, query, size = self._cluster, request.query, request.size
        deadline = cluster.deadline()
        tries = 0
        while True:
            calls = {shard: call for shard, call in request.calls.items() if shard not in cluster.away}
            answers: dict[int, Answer] = cluster.collect(calls, deadline)
            if answers:
                self._remember(query, answers)
                shares = _shares({shard: answer for shard, answer in answers.items() if answer.mass > 0})
                is_full = sum(_count_rows(answer.rows) for answer in answers.values() if answer.rows) == size
                # A repeated request went by masses that had just been reported, and asking again would do no better.
                if is_full and (tries > 0 or _shares_agree(request.shares, shares)):
                    return answers
                tries += 1
                if not shares or tries == _MAX_TRIES:
                    raise NotEnoughStepsError(f"cannot sample {size} from {cluster.root}: {_explain(answers)}")
                deadline = cluster.deadline()
            else:
                cluster.wait_to_retry(cluster.away, deadline)
            request = self.request(query, size, request.rng)

    def _remember(self, query: Query, answers: dict[int, Answer]) -> None:
        # The dict is replaced and not changed, because the thread of `batches` may be using it too.
        reports = dict(list(self._reports.items())[-(_CACHED_QUERIES - 1) :])
        reports[_report_key(query)] = {shard: Answer(one.mass, one.num_steps) for shard, one in answers.items()}
        self._reports = reports


def get(cluster: Cluster, ids: Array, fields: tuple[str, ...] | None, view: View | None) -> Batch:
    """Read the steps at `ids` from their shards, in the shape of `ids`."""
    local_ids, positions = group_by_shard(cluster, ids)
    if not positions:  # even with no ids, a shard has to supply the shapes and dtypes
        positions = {0: NO_IDS}
    parts = cluster.ask_each(
        list(positions), lambda shard, actor: actor.get.remote(local_ids[positions[shard]], fields, view)
    )
    batch = _assemble(parts, positions, copy=True)
    batch.update(nest(unravel(flatten(batch), ids.shape)))
    vars(batch).update(unravel(batch.extras(), ids.shape))
    return batch


def _assemble(parts: Mapping[int, Rows], positions: Mapping[int, Array], copy: bool) -> Batch:
    """Join the rows of some shards into one batch, and turn their local ids into the buffer's ids.

    `positions` says where in the batch each shard's rows go. With a single shard it is ignored, and `copy` says whether
    to copy the arrays, which Ray may deliver read-only.
    """
    for shard, (_, extras) in parts.items():
        for name in extras.keys() & {"ids", "step_ids"}:
            extras[name] = ids_from_local(shard, extras[name])
    if len(parts) > 1:
        return join(list(parts.values()), [positions[shard] for shard in parts])
    ((fields, extras),) = parts.values()
    batch = Batch(nest({name: rows.copy() if copy else rows for name, rows in fields.items()}))
    vars(batch).update({name: rows.copy() if copy else rows for name, rows in extras.items()})
    return batch


def _count_rows(rows: Rows) -> int:
    _, extras = rows
    return len(extras["ids"])


def _add_weights(parts: dict[int, Rows], answers: dict[int, Answer], beta: float) -> None:
    """Set the importance weights of each part, scaled so that the largest in the whole batch is 1."""
    masses = {
        shard: np.maximum(answer.row_masses, _MIN_MASS)
        for shard, answer in answers.items()
        if answer.row_masses is not None
    }
    least = min(row_masses.min() for row_masses in masses.values())
    for shard, (_, extras) in parts.items():
        extras["weights"] = ((least / masses[shard]) ** beta).astype(np.float32)


def _explain(answers: dict[int, Answer]) -> str:
    """Say why the shards could not fill a batch."""
    for answer in answers.values():
        if answer.error:
            return answer.error
    num_steps = sum(answer.num_steps for answer in answers.values())
    if num_steps and not any(answer.mass for answer in answers.values()):
        return f"it has {num_steps} steps with no mass"
    return f"it has {num_steps} steps"


def _report_key(query: Query) -> object:
    """A key that is the same for queries to which the shards are likely to report the same masses."""
    if not hasattr(query.view, "fits"):
        return query.priority, None
    return query.priority, (type(query.view), getattr(query.view, "length", None), stride_of(query.view))


def _shares(reports: dict[int, Answer]) -> dict[int, float]:
    """Each shard's fraction of the whole mass."""
    total = sum(report.mass for report in reports.values())
    return {shard: report.mass / total for shard, report in reports.items()}


def _shares_agree(assumed: dict[int, float], actual: dict[int, float]) -> bool:
    if assumed.keys() != actual.keys():
        return False
    return all(abs(assumed[shard] / actual[shard] - 1) < _MAX_DRIFT for shard in actual)


def _row_counts(reports: dict[int, Answer], query: Query, size: int, rng: np.random.Generator) -> dict[int, int]:
    """Draw how many rows each shard is to give.

    The result is empty if there are no reports, or if several shards have too few steps to draw without replacement.
    """
    if len(reports) <= 1:
        return dict.fromkeys(reports, size)
    masses = np.array([report.mass for report in reports.values()], float)
    if query.priority:
        available = np.array([report.num_steps for report in reports.values()])
    else:  # without priorities, the mass is the number of steps at which the view fits
        available = masses.round().astype(int)
    if query.replace:
        counts = rng.multinomial(size, masses / masses.sum())
    elif available.sum() < size:
        return {}
    elif query.priority:
        counts = _capped_multinomial(size, masses, available, rng)
    else:  # number the steps of all shards in a row, pick distinct ones, and count those that fall into each shard
        picks = rng.choice(available.sum(), size, replace=False)
        counts = np.bincount(available.cumsum().searchsorted(picks, "right"), minlength=len(available))
    return dict(zip(reports, counts.tolist(), strict=True))


def _capped_multinomial(size: int, masses: Array, limits: Array, rng: np.random.Generator) -> Array:
    """Divide `size` at random in proportion to `masses`. What exceeds a limit is divided again among the others."""
    counts = np.zeros(len(limits), int)
    while remaining := size - counts.sum():
        chances = masses * (counts < limits)
        counts = np.minimum(counts + rng.multinomial(remaining, chances / chances.sum()), limits)
    return counts
