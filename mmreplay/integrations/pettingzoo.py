"""A PettingZoo wrapper that records every step of every agent."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from .._util.optional import require
from .._util.warn import warn
from ..buffer import ReplayBuffer
from ..errors import SchemaError
from ..internals import Internals
from ..schema.field import Field
from ..writer import Writer

if TYPE_CHECKING:
    import gymnasium
    import pettingzoo  # type: ignore[import-untyped]
    from pettingzoo.utils import wrappers  # type: ignore[import-untyped]
else:
    pettingzoo = require("pettingzoo", "pettingzoo")
    wrappers = require("pettingzoo.utils.wrappers", "pettingzoo")
    gymnasium = require("gymnasium", "pettingzoo")

# These come after PettingZoo, so that a missing package is reported with this module's extra.
from ._recording.infos import InfoKeys, info_defaults, select_info
from ._recording.spaces import as_reward, declare_ragged, fields_of, make_copier

__all__ = ["RecordParallel"]

_Buffers = ReplayBuffer | Mapping[Any, ReplayBuffer | None] | Callable[[Any], ReplayBuffer | None]
_ByAgent = dict[Any, Any]


@dataclass
class _Team:
    """What the agents that share a store have in common."""

    first_agent: Any
    fields: dict[str, Field]
    copy_obs: Callable[[Any], Any]
    copy_action: Callable[[Any], Any]


@dataclass
class _Agent:
    """One agent's stream of episodes."""

    team: _Team
    writer: Writer
    identity: dict[str, Any]  # the fields that say whose step it is


class RecordParallel(wrappers.BaseParallelWrapper[Any, Any, Any]):  # type: ignore[misc]
    """A wrapper that stores each step of a parallel environment, with a stream of episodes for each agent.

    The fields are `obs`, `action`, `reward`, `next_obs`, `terminated` and `truncated`, as for Gymnasium's `Record`, and
    `agent`, which is the agent's name as text. If the environment has `possible_agents`, `agent_index` is the agent's
    place among them. An agent's episode lasts from when it joins until it ends or leaves.

    Parameters
    ----------
    env : pettingzoo.ParallelEnv
        The environment. Its spaces must be of the kinds that `Record` takes.
    buffer : ReplayBuffer, dict or callable
        Where to store the steps: one buffer for all agents, a dict with a buffer for each, or a function from an agent
        to its buffer, which is called when the agent first joins after each reset. Agents that share a buffer must have
        spaces of the same shapes and dtypes. An agent whose buffer is None is not recorded.
    info : str, iterable of str or dict
        The keys of each agent's info to store, in the group `info`. A dict gives each key a default, for the steps
        that lack it.

    Attributes
    ----------
    buffer : ReplayBuffer, dict or callable
        What was given.
    last_ids : dict
        The id that the last `step` stored for each agent, in that agent's buffer. It lacks the agents that took no
        step.

    Raises
    ------
    TypeError
        If the environment does not have the parallel API.
    SchemaError
        If a space is of another kind, or an agent has no buffer, or shares one with an agent whose spaces differ. With
        a function, or without `possible_agents`, this is raised when the agent joins.
    """

    def __init__(self, env: "pettingzoo.ParallelEnv[Any, Any, Any]", buffer: _Buffers, info: InfoKeys = ()) -> None:
        if not isinstance(env, pettingzoo.ParallelEnv):
            raise TypeError(
                f"got env of type {type(env).__name__}, expected a pettingzoo.ParallelEnv; make it with "
                "`parallel_env()`, or convert it with `pettingzoo.utils.aec_to_parallel`"
            )
        super().__init__(env)
        self.buffer = buffer
        self.last_ids: dict[Any, int] = {}
        self._info = info_defaults(info)
        self._indices = {agent: index for index, agent in enumerate(getattr(env, "possible_agents", None) or ())}
        self._teams: dict[Any, _Team] = {}  # by the path of the store
        self._agents: dict[Any, _Agent | None] = {}  # None for an agent that is not recorded
        self._seen: set[Any] = set()  # the agents that have joined since the last reset
        self._obs: _ByAgent | None = None  # for each agent in an episode, the `obs` of its next step
        self._lingering: set[Any] = set()  # the agents that have ended, and are still in `env.agents`
        self._warned: set[str] = set()
        if not callable(buffer):
            for agent in self._indices:
                self._enrol(agent)

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[_ByAgent, _ByAgent]:
        """As `ParallelEnv.reset`. It cuts short the episodes of the agents that have not ended."""
        self._cut_episodes()
        # An environment may make up new names without end, so those that the last episode did not use are forgotten.
        self._agents = {
            agent: one for agent, one in self._agents.items() if agent in self._seen or agent in self._indices
        }
        self._seen = set()
        self._lingering = set()
        observations, infos = self.env.reset(seed=seed, options=options)
        self._obs = self._join(self.env.agents, observations)
        return observations, infos

    def step(self, actions: _ByAgent) -> tuple[_ByAgent, _ByAgent, _ByAgent, _ByAgent, _ByAgent]:
        """As `ParallelEnv.step`, and it stores a step for each agent that took one.

        Raises
        ------
        gymnasium.error.ResetNeeded
            If `reset` has not been called, or not since a step failed to be stored.
        SchemaError
            If an agent has no action, a value does not fit its space or the store, or an info lacks a key that has no
            default. If the environment has already taken the step, all recorded episodes are cut short, and `last_ids`
            has the agents whose steps were stored.
        """
        if self._obs is None:
            raise gymnasium.error.ResetNeeded("RecordParallel needs a reset() before this step")
        steps = {agent: self._begin_step(agent, obs, actions) for agent, obs in self._obs.items()}
        result: tuple[_ByAgent, _ByAgent, _ByAgent, _ByAgent, _ByAgent] = self.env.step(actions)
        self._obs = None
        self.last_ids = {}
        try:
            self._obs = self._record(steps, *result)
        except BaseException as error:
            error.add_note(
                "The environment has taken this step, and all episodes were cut short. Call `reset` to go on."
            )
            self._cut_episodes()  # the environment has moved on, so the episodes would have a gap
            raise
        return result

    def close(self) -> None:
        """End the open episodes, and close the environment. The buffers stay open."""
        self._cut_episodes()
        super().close()

    # Steps

    def _begin_step(self, agent: Any, obs: Any, actions: _ByAgent) -> dict[str, Any]:
        """The part of an agent's step that is known before the environment takes it."""
        if actions.get(agent) is None:
            raise SchemaError(
                f"got no action for the agent {agent!r}, expected one for each of env.agents; "
                "to leave an agent unrecorded, give it None in place of a buffer"
            )
        recorded = self._recorded(agent)
        return {**recorded.identity, "obs": obs, "action": recorded.team.copy_action(actions[agent])}

    def _record(
        self,
        steps: _ByAgent,
        observations: _ByAgent,
        rewards: _ByAgent,
        terminations: _ByAgent,
        truncations: _ByAgent,
        infos: _ByAgent,
    ) -> _ByAgent:
        """Complete and store the steps. Returns the observations that the next steps start from."""
        listed = dict.fromkeys(self.env.agents)  # a set that keeps their order
        ended = {agent for agent in (*steps, *listed) if terminations.get(agent) or truncations.get(agent)}
        next_obs = {}
        for agent, step in steps.items():
            recorded = self._recorded(agent)
            has_obs = observations.get(agent) is not None
            if not has_obs and agent not in ended:
                self._warn_once("vanished", agent)
                recorded.writer.end_episode()
                continue
            if not has_obs:
                self._warn_once("no observation", agent)
            if agent not in rewards:
                self._warn_once("no reward", agent)
            step["reward"] = as_reward(rewards.get(agent, 0.0))
            step["next_obs"] = recorded.team.copy_obs(observations[agent]) if has_obs else step["obs"]
            step["terminated"] = bool(terminations.get(agent))
            step["truncated"] = bool(truncations.get(agent))
            if self._info:
                step["info"] = select_info(infos.get(agent) or {}, self._info, f"a step of the agent {agent!r}")
            self.last_ids[agent] = recorded.writer.add(step)
            if agent in listed and agent not in ended:
                next_obs[agent] = step["next_obs"]
            else:
                recorded.writer.end_episode()

        joined = self._join([agent for agent in listed if agent not in steps and agent not in ended], observations)
        for agent in self._lingering.intersection(joined):
            self._warn_once("revived", agent)
        self._lingering = ended.intersection(listed)
        for agent, reward in rewards.items():
            if agent not in steps and agent in self._seen and self._agents[agent] and np.any(reward):
                self._warn_once("idle reward", agent)
        return next_obs | joined

    def _warn_once(self, kind: str, agent: Any) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warn(f"the agent {agent!r} {_WARNINGS[kind]}")

    def _cut_episodes(self) -> None:
        self._obs = None
        for recorded in filter(None, self._agents.values()):
            recorded.writer.close()  # unlike `end_episode`, this allows for a buffer that has been closed

    # Agents

    def _join(self, agents: list[Any], observations: _ByAgent) -> _ByAgent:
        """Start an episode for those of these agents that are recorded. Returns their first observations."""
        first_obs = {}
        for agent in agents:
            if agent not in self._seen:
                self._enrol(agent)  # again after each reset, which may change its spaces and its buffer
                self._seen.add(agent)
            recorded = self._agents[agent]
            if recorded and observations.get(agent) is not None:
                first_obs[agent] = recorded.team.copy_obs(observations[agent])
            elif recorded:
                self._warn_once("unobserved", agent)
        return first_obs

    def _recorded(self, agent: Any) -> _Agent:
        recorded = self._agents[agent]
        assert recorded is not None
        return recorded

    def _enrol(self, agent: Any) -> None:
        """Give an agent a stream in its buffer unless it has one there, and check its spaces against its team's."""
        buffer = self._buffer_of(agent)
        if buffer is None:
            self._agents[agent] = None
            return
        fields = fields_of(self.env.observation_space(agent), self.env.action_space(agent))
        team = self._team_of(agent, buffer, fields)
        _require_same_fields(agent, fields, team)
        known = self._agents.get(agent)
        if known is None or known.team is not team:
            self._agents[agent] = _Agent(team, buffer.writer(), self._identity(agent))

    def _buffer_of(self, agent: Any) -> ReplayBuffer | None:
        if isinstance(self.buffer, Mapping):
            try:
                return self.buffer[agent]
            except KeyError:
                raise SchemaError(
                    f"got buffers for {list(self.buffer)}, expected one for the agent {agent!r} too; "
                    "give it None to leave it unrecorded"
                ) from None
        return self.buffer(agent) if callable(self.buffer) else self.buffer

    def _team_of(self, agent: Any, buffer: ReplayBuffer, fields: dict[str, Field]) -> _Team:
        """The team of a buffer's store. If it has none yet, this agent is its first member."""
        path = Internals(buffer).path
        if path not in self._teams:
            copy_obs = make_copier("obs", self.env.observation_space(agent))
            copy_action = make_copier("action", self.env.action_space(agent))
            declare_ragged(buffer, fields)
            self._teams[path] = _Team(agent, fields, copy_obs, copy_action)
        return self._teams[path]

    def _identity(self, agent: Any) -> dict[str, Any]:
        if not self._indices:
            return {"agent": str(agent)}
        if agent not in self._indices:
            raise SchemaError(f"got the agent {agent!r}, expected one of possible_agents, {list(self._indices)}")
        return {"agent": str(agent), "agent_index": self._indices[agent]}


def _require_same_fields(agent: Any, fields: dict[str, Field], team: _Team) -> None:
    for name in {**team.fields, **fields}:
        own, shared = fields.get(name), team.fields.get(name)
        if own == shared:
            continue
        if agent == team.first_agent:
            raise SchemaError(
                f"the agent {agent!r} now has {_describe(own)} for {name!r}, expected {_describe(shared)}, as it had "
                "before the reset. Pass a function that gives an agent another buffer when its spaces change"
            )
        raise SchemaError(
            f"the agent {agent!r} has {_describe(own)} for {name!r}, expected {_describe(shared)}, as "
            f"{team.first_agent!r} had, whose buffer it shares. Give agents with different spaces different "
            "buffers, by passing a dict or a function from an agent to its buffer"
        )


def _describe(field: Field | None) -> str:
    if field is None:
        return "nothing"
    return "text" if field.text else f"{field.dtype} of shape {field.shape}"


# What is stored when an environment returns less, or more, than one step for each agent that acted.
_WARNINGS = {
    "vanished": "took a step, and got neither an observation nor a flag that ends it. That step is not stored, and its "
    "episode is cut short. To store it, have the environment return the agent's last observation, reward and flags",
    "no observation": "ended with no last observation, so its `obs` is also stored as its `next_obs`. To store the "
    "true one, have the environment return an observation in the step that ends an agent",
    "no reward": "took a step and got no reward, so 0 is stored. Have the environment return a reward for each agent "
    "that acts",
    "unobserved": "is in env.agents but has no observation, so its steps are not stored until it has one. Have the "
    "environment return an observation for each of env.agents",
    "revived": "ended, stayed in env.agents, and then went on. Its new episode starts at its first observation that "
    "came without a flag, and the step that led there is not stored. Have the environment take an agent out of "
    "env.agents until it rejoins",
    "idle reward": "got a reward while it took no step, as it joined or after it ended. Such rewards are not stored. "
    "To store them, have the environment give them for a step that the agent takes",
}
