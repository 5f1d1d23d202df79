import copy
import importlib
import pickle
import warnings
from collections import defaultdict

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv

from mmreplay import ReplayBuffer
from mmreplay.errors import ReplayWarning, SchemaError
from mmreplay.integrations.pettingzoo import RecordParallel

with warnings.catch_warnings():  # PettingZoo's tests use its own deprecated names
    warnings.simplefilter("ignore", DeprecationWarning)
    from pettingzoo.test import parallel_api_test
    from pettingzoo.test.example_envs import generated_agents_parallel_cust_agentid_v0 as tuple_names
    from pettingzoo.test.example_envs import generated_agents_parallel_v0 as text_names


class Scripted(ParallelEnv):
    """Each agent has a letter for each time: "x" if it is in play, "T" if it is terminated, and "." if it is away.

    An observation is the time, in an array that is reused. `omit` names the dicts that lack an agent in the step that
    ends it. With `keep`, the dicts go on having the agents that have ended, and with `linger` so does `agents`.
    """

    def __init__(self, script, omit=(), keep=False, linger=False, sizes=None):
        self.script, self.omit, self.keep, self.linger, self.sizes = script, omit, keep or linger, linger, sizes or {}
        self.possible_agents, self.clock = list(script), np.zeros(9, np.float32)

    def observation_space(self, agent):
        return spaces.Box(0, 99, (self.sizes.get(agent, 1),))

    def action_space(self, agent):
        return spaces.Discrete(99)

    def results(self):
        time = int(self.clock[0])
        now = {agent: line[time] for agent, line in self.script.items()}
        over = {agent: line[: time + 1].rstrip(".").endswith("T") for agent, line in self.script.items()}
        self.agents = [agent for agent in now if now[agent] == "x" or (self.linger and over[agent])]
        shown = [agent for agent in now if now[agent] != "." or (self.keep and over[agent])]
        acted = [agent for agent in shown if time and self.script[agent][time - 1] == "x"]
        dicts = {
            "obs": {agent: self.clock[: self.sizes.get(agent, 1)] for agent in shown},
            "reward": {agent: time if agent in acted else 0 for agent in shown},
            "terminated": {agent: over[agent] for agent in shown},
            "truncated": dict.fromkeys(shown, False),
            "info": {agent: {"time": time} for agent in shown},
        }
        for name in self.omit:
            dicts[name] = {agent: value for agent, value in dicts[name].items() if now[agent] != "T"}
        return tuple(dicts.values())

    def reset(self, seed=None, options=None):
        self.clock[:] = 0
        return self.results()[::4]

    def step(self, actions):
        self.clock += 1
        return self.results()


def play(env, count):
    env.reset()
    for time in range(count):
        env.step(dict.fromkeys(env.possible_agents, time))  # also for the agents that are away


def episodes(buf):
    """Each agent's episodes, as the times at which their steps start and how they end."""
    batch, links, table, found = buf.get(buf.ids), buf.links(buf.ids), buf.episodes(), defaultdict(list)
    for first, end in zip(table["first_id"], table["end"], strict=True):
        own = links["episode"] == links["episode"][first]
        (agent,) = set(batch["agent"][own])
        found[agent].append((batch["obs"][own, 0].tolist(), str(end)))
    return found


@pytest.mark.parametrize("options", [{}, {"keep": True}])
def test_agents_that_die_join_late_and_rejoin(path, options):
    script = {"dies": "xxT....", "late": "...xxxx", "again": "xT.xxT.", "leaves": "xxxxxxT"}
    env = RecordParallel(Scripted(script, **options), buf := ReplayBuffer(path), info="time")
    play(env, 6)
    assert episodes(buf) == {
        "dies": [([0, 1], "terminated")],
        "late": [([3, 4, 5], "open")],
        "again": [([0], "terminated"), ([3, 4], "terminated")],
        "leaves": [([0, 1, 2, 3, 4, 5], "terminated")],
    }
    batch = buf.get(buf.ids)
    for after in (batch["next_obs"][:, 0], batch["reward"], batch["info"]["time"], batch["action"] + 1):
        assert (after == batch["obs"][:, 0] + 1).all()
    assert [env.possible_agents[index] for index in batch["agent_index"]] == batch["agent"].tolist()
    assert batch["reward"].dtype == np.float32 and env.last_ids == {"leaves": 12, "late": 13}


def test_a_reset_or_close_in_mid_episode_cuts_every_episode(path):
    env = RecordParallel(Scripted({"a": "xxxx", "b": "xxxx"}), buf := ReplayBuffer(path))
    play(env, 2), play(env, 1), env.close()
    assert episodes(buf) == {agent: [([0, 1], "cut short"), ([0], "cut short")] for agent in "ab"}
    buf.close(), env.close()


def test_agents_that_stay_listed_after_their_end(tmp_path):
    play(RecordParallel(Scripted({"a": "xT..", "b": "xxxT"}, linger=True), buf := ReplayBuffer(tmp_path / "a")), 3)
    assert episodes(buf) == {"a": [([0], "terminated")], "b": [([0, 1, 2], "terminated")]}
    with pytest.warns(ReplayWarning, match="'a' ended, stayed in env.agents"):
        play(RecordParallel(Scripted({"a": "xTxxT"}, linger=True), buf := ReplayBuffer(tmp_path / "b")), 4)
    assert episodes(buf) == {"a": [([0], "terminated"), ([2, 3], "terminated")]}


@pytest.mark.parametrize(
    ("omit", "warning", "episode", "next_obs", "rewards"),
    [
        (["obs", "info"], "no last observation", ([0, 1], "terminated"), [1, 1], [1, 2]),
        (["reward"], "got no reward", ([0, 1], "terminated"), [1, 2], [1, 0]),
        (["obs", "reward", "terminated", "truncated", "info"], "not stored", ([0], "cut short"), [1], [1]),
    ],
)
def test_an_agent_that_is_left_out_of_the_step_that_ends_it(path, omit, warning, episode, next_obs, rewards):
    env = RecordParallel(Scripted({"a": "xxT"}, omit), buf := ReplayBuffer(path), info={"time": -1})
    with pytest.warns(ReplayWarning, match=warning) as caught:
        play(env, 2), play(env, 2)
    batch = buf.get(buf.ids)
    assert len(caught) == 1 and caught[0].filename == __file__ and episodes(buf) == {"a": [episode] * 2}
    assert batch["next_obs"][:, 0].tolist() == next_obs * 2 and batch["reward"].tolist() == rewards * 2


def test_an_agent_that_leaves_without_a_flag(path):
    play(RecordParallel(Scripted({"a": "xxTxx"}, ["terminated"]), buf := ReplayBuffer(path)), 4)
    assert episodes(buf) == {"a": [([0, 1], "cut short"), ([3], "open")]}


def test_a_reward_after_the_end_is_warned_of(path):
    class Team(Scripted):
        def step(self, actions):
            obs, _, *rest = super().step(actions)
            return obs, dict.fromkeys([*self.script, "common"], 1), *rest

    env = RecordParallel(Team({"a": "xT.", "b": "xxx"}), ReplayBuffer(path))
    play(env, 1)
    with pytest.warns(ReplayWarning, match="'a' got a reward while it took no step"):
        env.step({"b": 0})


def test_agents_with_different_spaces(tmp_path):
    inner = Scripted({"a": "xxx", "b": "xxx", "c": ".xx", "d": "xxx"}, sizes={"b": 2, "d": 3})
    small, large = ReplayBuffer(tmp_path / "small"), ReplayBuffer(tmp_path / "large")
    with pytest.raises(SchemaError, match=r"'b' has float32 of shape \(2,\) for 'obs'.*\(1,\), as 'a'.*dict"):
        RecordParallel(inner, small)
    with pytest.raises(SchemaError, match="expected one for the agent 'c'"):
        RecordParallel(inner, {"a": small, "b": large})
    play(RecordParallel(inner, {"a": small, "b": large, "c": small, "d": None}), 2)
    assert small.get(small.ids)["agent"].tolist() == ["a", "a", "c"] and large.get(large.ids)["obs"].shape == (2, 2)


def test_a_sequence_becomes_a_ragged_field(path):
    inner = Scripted({"a": "xxx", "b": "xxx"}, sizes={"b": 3})
    inner.observation_space = lambda agent: spaces.Sequence(spaces.Box(0, 99, ()), stack=True)
    play(RecordParallel(inner, buf := ReplayBuffer(path)), 2)
    batch = buf.get(buf.ids)
    assert batch.lengths["obs"].tolist() == [1, 3] * 2 and batch["next_obs"].sum(1).tolist() == [1, 3, 2, 6]


def test_mistakes(path):
    buf = ReplayBuffer(path)
    with pytest.raises(TypeError, match="parallel_env"):
        RecordParallel(text_names.env(), buf)
    env = RecordParallel(Scripted({"a": "xxxx", "b": "xxxx"}), buf)
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step({})
    play(env, 1)
    with pytest.raises(SchemaError, match="no action for the agent 'b'"):
        env.step({"a": 0})
    with pytest.raises(SchemaError, match="'action' got 0.5"):
        env.step({"a": 0, "b": 0.5})
    env.step({"a": 0, "b": 0})
    assert episodes(buf) == {agent: [([0, 1], "open")] for agent in "ab"}

    env.unwrapped.sizes["b"] = 2
    with pytest.raises(SchemaError, match="'obs' got the shape"):
        env.step({"a": 0, "b": 0})
    assert episodes(buf) == {"a": [([0, 1, 2], "cut short")], "b": [([0, 1], "cut short")]} and list(env.last_ids) == [
        "a"
    ]
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step({"a": 0, "b": 0})


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_goes_on(path, duplicate):
    env = RecordParallel(Scripted({"a": "xxT"}, ["info"]), buf := ReplayBuffer(path), info="time")
    env.reset()
    env = duplicate(env)
    env.step({"a": 0})
    assert len(buf) == 1
    with pytest.raises(SchemaError, match="agent 'a' .* expected 'time'"):
        env.step({"a": 0})


def buffer_by_shape(folder, env):
    buffers = {}

    def buffer_of(agent):
        shape = env.observation_space(agent).shape
        if shape not in buffers:
            buffers[shape] = ReplayBuffer(folder / "x".join(map(str, shape)))
        return buffers[shape]

    return buffer_of, buffers


def compare_with_a_twin(make, folder, rounds, limit):
    """Record an environment, and check each stored step against an unwrapped one with the same seed and actions."""
    inner, twin, expected, lengths = make(), make(), defaultdict(list), []
    buffer_of, buffers = buffer_by_shape(folder, inner)
    env = RecordParallel(inner, buffer_of)
    for _ in range(rounds):
        env.reset(seed=1)
        obs, ages = copy.deepcopy(twin.reset(seed=1)[0]), defaultdict(int)
        for _ in range(limit):
            if not twin.agents:
                break
            actions = {agent: twin.action_space(agent).sample() for agent in twin.agents}
            env.step(actions)
            after, rewards, terminated, truncated, _ = copy.deepcopy(twin.step(actions))
            assert env.last_ids.keys() == actions.keys()
            for agent, action in actions.items():
                step = {"agent": str(agent), "obs": obs[agent], "action": action, "reward": np.float32(rewards[agent])}
                step |= {"next_obs": after[agent], "terminated": terminated[agent], "truncated": truncated[agent]}
                expected[buffer_of(agent)].append((env.last_ids[agent], ages[agent], step))
                ages[agent] += 1
            obs = after
        lengths += ages.values()
    env.close(), twin.close()
    for buf, steps in expected.items():
        ids, positions, rows = zip(*sorted(steps, key=lambda step: step[0]), strict=True)
        assert list(ids) == list(buf.ids) and buf.links(buf.ids)["position"].tolist() == list(positions)
        batch = buf.get(buf.ids)
        for name in rows[0]:
            np.testing.assert_array_equal(batch[name], [row[name] for row in rows], err_msg=name)
    assert sorted(length for buf in expected for length in buf.episodes()["length"]) == sorted(lengths)
    return list(buffers.values())


@pytest.mark.filterwarnings("ignore:.*got a reward while it took no step")  # these reward agents as they join
@pytest.mark.parametrize("module", [text_names, tuple_names])
def test_pettingzoos_examples_whose_agents_come_and_go(tmp_path, module):
    class Seeded(module.parallel_env):
        def observe(self, agent):
            return self.np_random.random(self.observation_space(agent).shape, np.float32)

        def step(self, actions):
            self.num_steps += 1  # the examples never count their steps, and so would never end
            return super().step(actions)

    buffers = compare_with_a_twin(lambda: Seeded(max_cycles=40), tmp_path, rounds=2, limit=99)
    assert {end for buf in buffers for end in buf.episodes()["end"]} == {"terminated", "truncated"}
    assert len(buffers) > 1 and "agent_index" not in buffers[0].schema


@pytest.mark.filterwarnings("ignore::UserWarning:pettingzoo", "ignore:.*got a reward while it took no step")
def test_pettingzoos_api_test(tmp_path):
    inner = text_names.parallel_env()
    buffer_of, buffers = buffer_by_shape(tmp_path, inner)  # each reset gives the agents other spaces
    parallel_api_test(RecordParallel(inner, buffer_of), num_cycles=15)
    assert sum(map(len, buffers.values())) >= 2 * 15 * 5


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("name", "options", "stores"),
    [
        ("mpe2.simple_spread_v4", {}, 1),
        ("mpe2.simple_tag_v4", {"continuous_actions": True}, 2),
        ("pettingzoo.butterfly.knights_archers_zombies_v11", {"spawn_delay": 2}, 1),
    ],
)
def test_real_environments(tmp_path, monkeypatch, name, options, stores):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    pytest.importorskip("pygame"), pytest.importorskip(name.partition(".")[0])
    module = importlib.import_module(name)
    buffers = compare_with_a_twin(lambda: module.parallel_env(**options), tmp_path / "twin", rounds=2, limit=300)
    assert len(buffers) == stores and all("cut short" not in buf.episodes()["end"] for buf in buffers)
    inner = module.parallel_env(**options)
    parallel_api_test(RecordParallel(inner, buffer_by_shape(tmp_path / "api", inner)[0]), num_cycles=26)
