"""However an environment resets itself, no reset is stored as a step, and no step is lost."""

from contextlib import nullcontext
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from mmreplay import RateLimit, ReplayBuffer
from mmreplay.errors import NotEnoughStepsError, ReplayWarning, SchemaError
from mmreplay.integrations.gymnasium import Record, RecordVector

STARTS = [10, 11, 12, 20, 21, 22, 30, 31, 32]  # the observations that the steps of three episodes start from


class Three(gymnasium.Env):
    """Counts up from 10, 20, 30..., in episodes of three steps."""

    observation_space, action_space = spaces.Discrete(999), spaces.Discrete(2)
    count = 0

    def reset(self, *, seed=None, options=None):
        self.count = (self.count // 10 + 1) * 10
        return self.count, {"count": self.count, "level": 7}

    def step(self, action):
        self.count += 1
        return self.count, 1.0, self.count % 10 == 3, False, {"count": self.count}


class ResetsNext(Three):
    """As dm_control does."""

    def step(self, action):
        return (self.reset()[0], 0.0, False, False, {}) if self.count % 10 == 3 else super().step(action)


class ResetsAtOnce(gymnasium.Wrapper):
    """As Gymnasium's wrapper did before 1.0."""

    def step(self, action):
        obs, reward, over, _, info = self.env.step(action)
        if over:
            final = {"final_observation": obs, "final_info": info}
            obs, info = self.env.reset()
            info |= final
        return obs, reward, over, False, info


class Native(VectorEnv):
    """Two of `Three` that reset within `step`, and declare no mode. Like ale-py's, their info has no masks."""

    num_envs, single_observation_space, single_action_space = 2, spaces.Discrete(999), spaces.Discrete(2)

    def __init__(self, key="final_observation", batch=lambda count: np.full(2, count)):
        self.key, self.batch, self.one = key, batch, Three()

    def reset(self, *, seed=None, options=None):
        count = self.one.reset()[0]
        return self.batch(count), {"count": np.full(2, count), "log": {"mean": 0.5}}

    def step(self, actions):
        count, _, over, _, _ = self.one.step(0)
        obs, info = self.reset() if over else (self.batch(count), {"count": np.full(2, count)})
        if over and self.key:
            info[self.key] = self.batch(count)
        return obs, np.ones(2, np.int32), np.full(2, over), np.zeros(2, bool), info


def run(env, calls):
    env.reset()
    for _ in range(calls):
        env.step([0] * env.num_envs if isinstance(env, VectorEnv) else 0)
    return env.buffer.get(env.buffer.ids)


def assert_three_episodes(env, calls):
    batch, copies = run(env, calls), getattr(env, "num_envs", 1)
    assert batch["obs"].tolist() == np.repeat(STARTS, copies).tolist()
    assert (batch["next_obs"] == batch["obs"] + 1).all()
    assert env.buffer.episodes()["length"].tolist() == [3] * 3 * copies
    return batch


def same_step():
    return SyncVectorEnv([Three] * 2, autoreset_mode=AutoresetMode.SAME_STEP)


@pytest.mark.parametrize("outer", [lambda env: env, wrappers.RecordEpisodeStatistics])
def test_the_autoreset_wrapper(path, outer):
    env = Record(outer(wrappers.Autoreset(Three())), ReplayBuffer(path), info="count")
    batch = assert_three_episodes(env, 11)
    assert (batch["info"]["count"] == batch["next_obs"]).all()
    assert run(env, 1)["obs"][-1] == 40  # after a reset by hand, the next call is a step


def test_a_reset_is_not_stored_after_a_last_step_that_was_refused(path):
    rewards = iter([1.0, 1.0, None, 1.0])
    inner = wrappers.Autoreset(wrappers.TransformReward(Three(), lambda _: next(rewards)))
    env = Record(inner, buf := ReplayBuffer(path))
    with pytest.raises(SchemaError, match="'reward'"):
        run(env, 3)
    env.step(0), env.step(0)
    assert buf.get(buf.ids)["obs"].tolist() == [10, 11, 20]


@pytest.mark.parametrize("is_vector", [False, True])
@pytest.mark.parametrize("stored", [2, 3])
def test_labels_after_a_lost_step_never_go_to_the_episode_before(path, is_vector, stored):
    buf = ReplayBuffer(path, limit=RateLimit(1, stored - 1, 0, timeout=0))
    env, action = (RecordVector(SyncVectorEnv([Three]), buf), [0]) if is_vector else (Record(Three(), buf), 0)
    env.reset()
    for _ in range(stored):
        env.step(action)
    if stored == 3:
        env.reset()
    with pytest.raises(TimeoutError, match="environment has taken this step.*`reset`"):
        env.step(action)
    with pytest.raises(NotEnoughStepsError, match="nothing to label") if stored == 3 else nullcontext():
        env.end_episode(hidden=True)
    assert len(buf.episodes()["length"]) == (stored == 3)
    buf.label(0, hidden=False)
    buf.sample(9)
    env.reset(), env.step(action)
    env.end_episode(success=True)
    assert buf.episodes()["success"].tolist() == [False, True]


def test_an_environment_that_resets_at_once(path):
    env = Record(ResetsAtOnce(Three()), ReplayBuffer(path), info={"count": -1, "level": -1})
    batch = assert_three_episodes(env, 9)
    assert (batch["info"]["count"] == batch["next_obs"]).all() and (batch["info"]["level"] == -1).all()


def test_a_step_after_the_end_is_warned_of_until_the_mode_is_given(tmp_path):
    with pytest.warns(ReplayWarning, match="autoreset_mode='NextStep'") as caught:
        assert len(run(Record(ResetsNext(), ReplayBuffer(tmp_path / "a")), 11)["obs"]) == 11
    assert len(caught) == 1
    assert_three_episodes(Record(ResetsNext(), ReplayBuffer(tmp_path / "b"), autoreset_mode="NextStep"), 11)
    batch = run(Record(Three(), ReplayBuffer(tmp_path / "c"), autoreset_mode="Disabled"), 5)
    assert batch["obs"].tolist() == [10, 11, 12, 13, 14]
    with pytest.raises(ValueError, match="autoreset_mode='next'.*'NextStep'"):
        Record(Three(), ReplayBuffer(tmp_path / "d"), autoreset_mode="next")


@pytest.mark.parametrize("key", ["final_observation", "final_obs"])
@pytest.mark.parametrize("shared", [{}, {"autoreset_mode": AutoresetMode.NEXT_STEP}])
def test_a_vector_that_declares_no_mode_and_resets_at_once(path, monkeypatch, key, shared):
    monkeypatch.setattr(VectorEnv, "metadata", shared)  # making one of ale-py's vectors leaves its mode there
    envs = RecordVector(Native(key), ReplayBuffer(path))
    assert assert_three_episodes(envs, 9)["reward"].dtype == np.float32


def test_final_observations_that_are_batched_by_part(path):
    native = Native(batch=lambda count: {"pair": (np.full(2, count), np.array([0, 1]))})
    native.single_observation_space = spaces.Dict(pair=spaces.Tuple([spaces.Discrete(999)] * 2))
    pair = run(RecordVector(native, ReplayBuffer(path)), 3)["next_obs"]["pair"]
    assert pair["0"].tolist() == [11, 11, 12, 12, 13, 13] and pair["1"].tolist() == [0, 1] * 3


def test_a_vector_whose_mode_is_in_doubt(tmp_path):
    with pytest.warns(ReplayWarning, match="declares no autoreset mode") as caught:
        run(RecordVector(Native(None), ReplayBuffer(tmp_path / "a")), 9)
    assert len(caught) == 1
    with pytest.raises(SchemaError, match="expected 'final_obs'.*'Disabled'"):
        run(RecordVector(Native(None), ReplayBuffer(tmp_path / "b"), autoreset_mode="SameStep"), 3)
    batch = run(RecordVector(Native(None), ReplayBuffer(tmp_path / "c"), autoreset_mode="Disabled"), 9)
    assert batch["obs"][::2].tolist() == STARTS

    mistaken = Native()
    mistaken.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
    with pytest.warns(ReplayWarning, match="gave a final observation"):
        run(RecordVector(mistaken, ReplayBuffer(tmp_path / "d")), 3)
    mistaken.one = Three()
    assert_three_episodes(RecordVector(mistaken, ReplayBuffer(tmp_path / "e"), autoreset_mode="SameStep"), 9)


@pytest.mark.filterwarnings("ignore:.*missing `autoreset_mode`")
def test_a_wrapper_that_leaves_the_final_observation_as_it_was(path):
    native = Native()
    native.metadata, native.observation_space = {}, spaces.MultiDiscrete([999] * 2)
    envs = wrappers.vector.TransformObservation(native, lambda obs: obs * 2)
    with pytest.warns(ReplayWarning, match="TransformObservation does not transform the final"):
        run(RecordVector(envs, ReplayBuffer(path)), 3)


@pytest.mark.parametrize("outer", [lambda envs: envs, wrappers.vector.DictInfoToList])
def test_the_info_of_a_last_step_has_what_wrappers_add_and_not_what_the_reset_gives(path, outer):
    envs = outer(wrappers.vector.RecordEpisodeStatistics(same_step()))
    info = {"episode": {"r": 0.0, "l": 0, "t": 0.0}, "count": -1, "level": -1}
    batch = assert_three_episodes(RecordVector(envs, ReplayBuffer(path), info=info), 9)
    assert (batch["info"]["episode"]["l"] == 3 * batch["terminated"]).all()
    assert (batch["info"]["count"] == batch["next_obs"]).all() and (batch["info"]["level"] == -1).all()


def test_a_default_with_other_keys_than_its_value(path):
    envs = wrappers.vector.RecordEpisodeStatistics(SyncVectorEnv([Three, lambda: wrappers.TimeLimit(Three(), 1)]))
    with pytest.raises(SchemaError, match="under 'episode', expected those of its default.*'episode/r'"):
        run(RecordVector(envs, ReplayBuffer(path), info={"episode": {"r": 0.0}}), 1)


@pytest.mark.parametrize("inside", [False, True])
def test_a_key_may_be_a_path_through_the_info(path, inside):
    if inside:  # the statistics then come in "final_info"
        envs = SyncVectorEnv([lambda: wrappers.RecordEpisodeStatistics(Three())] * 2, autoreset_mode="SameStep")
    else:
        envs = wrappers.vector.RecordEpisodeStatistics(same_step())
    batch = assert_three_episodes(RecordVector(envs, ReplayBuffer(path), info={"episode/l": -1}), 9)
    assert (batch["info"]["episode"]["l"] == np.where(batch["terminated"], 3, -1)).all()


def test_an_info_value_that_the_reset_has_overwritten(tmp_path):
    with pytest.warns(ReplayWarning, match="'count' is not known.*default -1") as caught:
        batch = run(RecordVector(Native(), ReplayBuffer(tmp_path / "a"), info={"count": -1}), 6)
    assert len(caught) == 1 and batch["info"]["count"][::2].tolist() == [11, 12, -1, 21, 22, -1]
    with pytest.raises(SchemaError, match="'count' is not known.*info={'count': default}"):
        run(RecordVector(Native(), ReplayBuffer(tmp_path / "b"), info="count"), 3)


def test_a_key_that_a_wrapper_adds_to_both_steps_and_resets(path):
    class Stamp(gymnasium.vector.VectorWrapper):
        def reset(self, **options):
            return self.env.reset(**options)[0], {"stamp": np.zeros(2)}

        def step(self, actions):
            *result, info = self.env.step(actions)
            return *result, info | {"stamp": np.ones(2)}

    with pytest.warns(ReplayWarning, match="'stamp' is not known"):
        run(RecordVector(Stamp(same_step()), ReplayBuffer(path), info={"stamp": -1.0}), 3)


@pytest.mark.parametrize("vector", [SyncVectorEnv, partial(AsyncVectorEnv, context="fork")], ids=["sync", "async"])
def test_a_final_observation_that_the_reset_overwrites_in_place(path, vector):
    def make():
        array = np.zeros(1, np.float32)

        def in_place(count):
            array[:] = count
            return array

        return wrappers.TransformObservation(Three(), in_place, spaces.Box(0, 999, (1,)))

    envs = RecordVector(vector([make] * 2, autoreset_mode=AutoresetMode.SAME_STEP), ReplayBuffer(path))
    with pytest.warns(ReplayWarning, match="final 'obs' .* in place") as caught:
        run(envs, 15)
    envs.close()
    assert len(caught) == 1
