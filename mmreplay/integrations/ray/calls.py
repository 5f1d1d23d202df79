"""Calls to actors that may not answer, and one handle's record of which shards are away."""

import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import ray
from ray.exceptions import (
    ActorDiedError,
    ActorUnschedulableError,
    RayError,
    RaySystemError,
    RayTaskError,
    UnserializableException,
)
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ...errors import ClosedError, ReplayError
from ...schema.first_step import Settled
from ...store.meta import Meta

_RETRY_SECONDS = 0.1  # the pause before a failed call is made again
_RECHECK_SECONDS = 0.5  # the pause between asking the keeper whether shards are back
_MIN_WAIT_SECONDS = 0.05  # lets a result that is ready be fetched even after the deadline


class ShardUnavailableError(ReplayError, TimeoutError):
    """A shard or the keeper did not answer in time, or a shard's host has rebooted since the writer began to use it."""


class ShardWarning(UserWarning):
    """A call went on without a shard that is away, or a writer that was never closed may have lost steps."""


class Away(NamedTuple):
    """Stands in for the result of a call that got no answer."""

    reason: str
    is_permanent: bool = False
    """Whether the actor is dead, and Ray will not restart it."""


def on_node(code: Any, node: str, **options: Any) -> Any:
    """Make a function or a class remote, to run only on `node`. It reserves no CPU, so it runs on a full cluster."""
    strategy = NodeAffinitySchedulingStrategy(node, soft=False)
    return ray.remote(code).options(num_cpus=0, scheduling_strategy=strategy, **options)


def this_node() -> str:
    """Ray's id for the node that this process runs on."""
    node: str = ray.get_runtime_context().get_node_id()
    return node


def result_of(call: Any, deadline: float) -> Any:
    """Wait for the result of a remote call. It is `Away` if the actor fails, or has not answered by the deadline.

    An error that the remote code raised is raised here, without Ray's wrapper. All deadlines are in `time.monotonic`.
    """
    try:
        return ray.get(call, timeout=max(deadline - time.monotonic(), _MIN_WAIT_SECONDS))
    except RayTaskError as error:
        raise error.cause from None
    except (UnserializableException, RaySystemError) as error:  # the actor has answered, so it is not away
        raise ReplayError(f"the result or the error of a remote call cannot be unpickled here: {error}") from None
    except RayError as error:
        lines = str(error).strip().splitlines() or [""]
        is_permanent = isinstance(error, ActorDiedError | ActorUnschedulableError)
        return Away(f"{type(error).__name__}: {lines[-1].strip():.300}", is_permanent)


def _is_ready(call: Any) -> bool:
    ready, _ = ray.wait([call], timeout=0)
    return bool(ready)


class Cluster:
    """One handle's connection to the keeper and to the actor of each shard.

    A shard that fails to answer is marked as away. Calls that can do without it then skip it, until the keeper reports
    that it is back, so that they do not each wait for the whole timeout.
    """

    def __init__(self, root: str, keeper: Any, actors: list[Any], timeout: float) -> None:
        self.root = root
        self.keeper = keeper
        self.actors = actors
        self.timeout = timeout
        self.away: dict[int, Away] = {}
        self._states_call: Any = None  # a call of the keeper's `states` whose result has not been read yet
        self._recheck_at = 0.0
        self._layout = Meta()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.root, self.keeper, self.actors, self.timeout)

    def deadline(self) -> float:
        """The deadline of a call that starts now."""
        return time.monotonic() + self.timeout

    def ask_keeper(self, method: str, *args: Any, deadline: float | None = None) -> Any:
        """Call a method of `Keeper`, and try again while the keeper is restarting."""
        deadline = deadline or self.deadline()
        while True:
            result = result_of(getattr(self.keeper, method).remote(*args), deadline)
            if not isinstance(result, Away):
                return result
            if result.is_permanent:
                raise ClosedError(f"the buffer at {self.root} was closed, or the process that opened it has ended")
            if time.monotonic() > deadline:
                raise ShardUnavailableError(f"the keeper of {self.root} did not answer in time ({result.reason})")
            time.sleep(_RETRY_SECONDS)

    def layout(self, proposal: Settled | None = None) -> Meta:
        """As `Keeper.layout`. Once the layout is fixed it cannot change, so the keeper is not asked again."""
        layout = self._layout
        if not layout.fixed:
            layout = self.ask_keeper("layout", proposal)
            if layout.fixed:
                self._layout = layout
        return layout

    def _apply_states(self, states: list[Any]) -> None:
        """Take over the actors that `Keeper.states` reports as running. A shard that has moved has a new one."""
        for shard, state in enumerate(states):
            if not isinstance(state, Away):
                self.actors[shard] = state
                self.away.pop(shard, None)

    def wait_to_retry(self, shards: Mapping[int, Away], deadline: float) -> None:
        """Pause, and get the current actors from the keeper. If the time is up, raise an error that names `shards`."""
        if time.monotonic() + 2 * _RETRY_SECONDS > deadline:  # it takes time both to pause and to try again
            raise ShardUnavailableError(f"got no answer within {self.timeout:g} s from {self._describe(shards)}")
        time.sleep(_RETRY_SECONDS)
        self._apply_states(self.ask_keeper("states", deadline=deadline))

    def present(self) -> list[int]:
        """The shards that are not known to be away. It does not block."""
        if self.away and time.monotonic() > self._recheck_at:
            self._poll_keeper()
        return [shard for shard in range(len(self.actors)) if shard not in self.away]

    def _poll_keeper(self) -> None:
        """Ask the keeper which shards are back, or read its answer to an earlier question if that has come."""
        call = self._states_call
        if call is None:
            self._states_call = self.keeper.states.remote()
        elif _is_ready(call):
            self._states_call = None
            self._recheck_at = time.monotonic() + _RECHECK_SECONDS
            states = result_of(call, deadline=0)
            if not isinstance(states, Away):
                self._apply_states(states)

    def collect(self, calls: Mapping[int, Any], deadline: float) -> dict[int, Any]:
        """Wait for a call to each of some shards. Return the results that come, and mark the other shards as away."""
        results = {}
        for shard, call in calls.items():
            result = result_of(call, deadline)
            if isinstance(result, Away):
                self.away[shard] = result
            else:
                results[shard] = result
                self.away.pop(shard, None)
        return results

    def ask_present(self, call: Callable[[int, Any], Any]) -> dict[int, Any]:
        """Make the remote call `call(shard, actor)` on each shard that is present, and return the results by shard.

        It warns if some shards are away, and raises `ShardUnavailableError` if none answers in time.
        """
        deadline = self.deadline()
        while True:
            calls = {shard: call(shard, self.actors[shard]) for shard in self.present()}
            results = self.collect(calls, deadline)
            if results:
                self.warn_if_away()
                return results
            self.wait_to_retry(self.away, deadline)

    def ask_each(self, shards: list[int], call: Callable[[int, Any], Any]) -> dict[int, Any]:
        """Make the remote call `call(shard, actor)` on each of `shards`, and return the results by shard.

        It repeats the calls that get no answer, and raises `ShardUnavailableError` unless all are answered in time.
        """
        results: dict[int, Any] = {}
        deadline = self.deadline()
        while True:
            calls = {shard: call(shard, self.actors[shard]) for shard in shards if shard not in results}
            results |= self.collect(calls, deadline)
            missing = {shard: self.away.get(shard, Away("")) for shard in shards if shard not in results}
            if not missing:
                return results
            self.wait_to_retry(missing, deadline)

    def warn_if_away(self) -> None:
        away = dict(self.away)  # a copy, since another thread may change it
        if away:
            warnings.warn(f"going on without {self._describe(away)}", ShardWarning, stacklevel=2)

    def _describe(self, shards: Mapping[int, Away]) -> str:
        in_order = sorted(dict(shards).items())
        return "; ".join(f"shard {shard} of {self.root} ({away.reason})" for shard, away in in_order)
