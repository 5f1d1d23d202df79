"""Calls to actors that may be away, and one handle's knowledge of which are."""

import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import ray
from ray.exceptions import ActorDiedError, ActorUnschedulableError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ...errors import ClosedError, ReplayError

_RETRY_SECONDS = 0.1
_RECHECK_SECONDS = 0.5


class ShardUnavailableError(ReplayError, TimeoutError):
    """A shard did not answer in time."""


class ShardWarning(UserWarning):
    """A result leaves out a shard that is away."""


class Away(NamedTuple):
    """In place of an answer."""

    reason: str
    for_good: bool = False


def on_node(code: Any, node: str, **options: Any) -> Any:
    """A function or class to run there and nowhere else. It reserves no CPU, so a full cluster cannot keep it out."""
    strategy = NodeAffinitySchedulingStrategy(node, soft=False)
    return ray.remote(code).options(num_cpus=0, scheduling_strategy=strategy, **options)


def this_node() -> str:
    node: str = ray.get_runtime_context().get_node_id()
    return node


def answer(call: Any, deadline: float) -> Any:
    """The result of a call, or `Away`. What the callee raised is raised as it was."""
    try:
        return ray.get(call, timeout=max(deadline - time.monotonic(), 0.05))
    except RayTaskError as error:
        raise error.cause from None
    except RayError as error:
        reason = str(error).strip().splitlines() or [""]
        for_good = isinstance(error, ActorDiedError | ActorUnschedulableError)
        return Away(f"{type(error).__name__}: {reason[-1].strip():.300}", for_good)


def is_ready(call: Any) -> bool:
    return bool(ray.wait([call], timeout=0)[0])


class Cluster:
    """The keeper, and the actor of each shard. One that fails to answer is left alone until the keeper has seen it."""

    def __init__(self, root: str, keeper: Any, actors: list[Any], timeout: float) -> None:
        self.root, self.keeper, self.actors, self.timeout = root, keeper, actors, timeout
        self.away: dict[int, Away] = {}
        self._news: Any = None
        self._recheck_at = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.root, self.keeper, self.actors, self.timeout)

    def deadline(self) -> float:
        return time.monotonic() + self.timeout

    def ask_keeper(self, method: str, *args: Any, deadline: float | None = None) -> Any:
        deadline = deadline or self.deadline()
        while isinstance(result := answer(getattr(self.keeper, method).remote(*args), deadline), Away):
            if result.for_good:
                raise ClosedError(f"the buffer at {self.root} was closed, or the process that opened it has ended")
            if time.monotonic() > deadline:
                raise ShardUnavailableError(f"the keeper of {self.root} did not answer in time ({result.reason})")
            time.sleep(_RETRY_SECONDS)
        return result

    def _take_news(self, states: list[Any]) -> None:
        for shard, state in enumerate(states):
            if not isinstance(state, Away):
                self.actors[shard] = state
                self.away.pop(shard, None)

    def pause(self, shards: Mapping[int, Away], deadline: float) -> None:
        """Before another try at shards that are needed. Raises once the time is up."""
        if time.monotonic() + 2 * _RETRY_SECONDS > deadline:
            raise ShardUnavailableError(f"no answer within {self.timeout:g} s: {self._describe(shards)}")
        time.sleep(_RETRY_SECONDS)
        self._take_news(self.ask_keeper("states", deadline=deadline))

    def present(self) -> list[int]:
        """The shards that are worth asking. It never waits."""
        if self.away and time.monotonic() > self._recheck_at:
            if (news := self._news) is None:
                self._news = self.keeper.states.remote()
            elif is_ready(news):
                self._news, self._recheck_at = None, time.monotonic() + _RECHECK_SECONDS
                if not isinstance(states := answer(news, 0), Away):
                    self._take_news(states)
        return [shard for shard in range(len(self.actors)) if shard not in self.away]

    def collect(self, calls: Mapping[int, Any], deadline: float) -> dict[int, Any]:
        """The results of those that answer."""
        results = {}
        for shard, call in calls.items():
            if isinstance(result := answer(call, deadline), Away):
                self.away[shard] = result
            else:
                results[shard] = result
                self.away.pop(shard, None)
        return results

    def ask_present(self, call: Callable[[int, Any], Any]) -> dict[int, Any]:
        """`call(shard, actor)` for each shard that is there, with a warning if some are not. Raises if none is."""
        deadline = self.deadline()
        while not (results := self.collect({k: call(k, self.actors[k]) for k in self.present()}, deadline)):
            self.pause(self.away, deadline)
        self.warn()
        return results

    def ask_each(self, shards: list[int], call: Callable[[int, Any], Any]) -> dict[int, Any]:
        """The same for shards that must all answer."""
        results: dict[int, Any] = {}
        deadline = self.deadline()
        while True:
            results |= self.collect({k: call(k, self.actors[k]) for k in shards if k not in results}, deadline)
            if not (lacking := {k: self.away.get(k, Away("")) for k in shards if k not in results}):
                return results
            self.pause(lacking, deadline)

    def warn(self) -> None:
        if away := dict(self.away):
            warnings.warn(f"going on without {self._describe(away)}", ShardWarning, stacklevel=2)

    def _describe(self, shards: Mapping[int, Away]) -> str:
        return "; ".join(f"shard {k} of {self.root} ({why.reason})" for k, why in sorted(dict(shards).items()))
