"""Real Gymnasium environments are recorded, and each stored step is compared with that of an unwrapped twin."""

import copy
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

from mmreplay import ReplayBuffer
from mmreplay.errors import ReplayWarning, SchemaError
from mmreplay.integrations.gymnasium import Record, RecordVector
from mmreplay.schema.names import flatten

# The environments' own warnings are not ours to mend.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore", "error::mmreplay.errors.ReplayWarning")]

TASKS = {  # the package that registers it, the longest episode, and the info keys to store
    "MiniGrid-GoToDoor-5x5-v0": ("minigrid", 6, []),
    "Hopper-v5": ("mujoco", 25, ["x_position", "reward_ctrl"]),
    "PointMaze_UMaze-v3": ("gymnasium_robotics", 7, ["success"]),
    "dm_control/reach_site_features-v0": ("shimmy", 5, ["timestep.discount"]),
    "ALE/Breakout-v5": ("ale_py", 11, ["lives", "episode_frame_number"]),
}


@pytest.fixture(autouse=True)
def no_rendering(monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "disable")


@pytest.fixture(scope="module", params=TASKS)
def task(request):
    """Two environments to record and two twins, which all tests of a task share because some are slow to make."""
    package, limit, info = TASKS[request.param]
    made = []

    def environments():
        pytest.importorskip(package)
        while len(made) < 4:
            made.append(gymnasium.make(request.param, max_episode_steps=limit))
        return made[:2], made[2:], info

    yield environments
    for env in made:
        env.close()


def step_by_hand(twin, seed, actions, info):
    """The steps that a single environment takes for these actions, if it is reset after each episode."""
    obs, position = copy.deepcopy(twin.reset(seed=seed)[0]), 0
    for action in actions:
        after, reward, terminated, truncated, infos = copy.deepcopy(twin.step(action))
        step = {"obs": obs, "action": action, "reward": np.float32(reward), "next_obs": after}
        step |= {"terminated": terminated, "truncated": truncated, **{f"info/{key}": infos[key] for key in info}}
        yield position, step
        obs, position = (copy.deepcopy(twin.reset()[0]), 0) if terminated or truncated else (after, position + 1)


def assert_stored(buf, ids, expected):
    positions, steps = zip(*expected, strict=True)
    assert buf.links(ids)["position"].tolist() == list(positions) and positions.count(0) > 1
    stored, rows = flatten(dict(buf.get(ids))), [flatten(step, paths=True) for step in steps]
    assert stored.keys() == rows[0].keys()
    for name, values in stored.items():
        np.testing.assert_array_equal(values, [row[name] for row in rows], err_msg=name)


@pytest.mark.parametrize("autoreset", [False, True])
def test_record(path, task, autoreset):
    (inner, _), (twin, _), info = task()
    env = Record(gymnasium.wrappers.Autoreset(inner) if autoreset else inner, buf := ReplayBuffer(path), info)
    env.reset(seed=5), env.action_space.seed(0)
    actions = []
    for _ in range(2 * twin.spec.max_episode_steps + 3):
        actions.append(env.action_space.sample())
        if any(env.step(actions[-1])[2:4]):
            env.step(actions[-1]) if autoreset else env.reset()
    assert_stored(buf, buf.ids, step_by_hand(twin, 5, actions, info))


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_record_vector(path, task, mode):
    inner, twins, info = task()
    envs = gymnasium.vector.SyncVectorEnv([lambda env=env: env for env in inner], autoreset_mode=mode)
    envs = RecordVector(envs, buf := ReplayBuffer(path), info)
    envs.reset(seed=5), envs.action_space.seed(0)
    ids, actions, resetting = [[], []], [[], []], np.zeros(2, bool)
    for _ in range(2 * twins[0].spec.max_episode_steps + 3):
        chosen = envs.action_space.sample()
        ended = np.logical_or(*envs.step(chosen)[2:4])
        for env in np.flatnonzero(~resetting):
            ids[env].append(envs.last_ids[env]), actions[env].append(chosen[env])
        resetting = ended & (mode is AutoresetMode.NEXT_STEP)
        if mode is AutoresetMode.DISABLED and ended.any():
            envs.reset(options={"reset_mask": ended})
    assert sorted(ids[0] + ids[1]) == list(buf.ids)
    for env, twin in enumerate(twins):
        assert_stored(buf, ids[env], step_by_hand(twin, 5 + env, actions[env], info))


def test_dm_control_resets_itself_in_the_next_step(path):
    pytest.importorskip("shimmy")
    make = partial(gymnasium.make, "dm_control/cartpole-balance-v0", task_kwargs={"time_limit": 0.05})
    env = Record(make(), buf := ReplayBuffer(path), autoreset_mode="NextStep")
    env.reset(seed=5)
    for _ in range(17):
        env.step(np.ones(1))
    assert_stored(buf, buf.ids, step_by_hand(make(), 5, [np.ones(1)] * 15, []))


@pytest.fixture
def atari(monkeypatch):
    monkeypatch.setattr(gymnasium.vector.VectorEnv, "metadata", {})  # ale-py writes to it
    vector_env = pytest.importorskip("ale_py.vector_env")
    return partial(vector_env.AtariVectorEnv, "breakout", num_threads=1, max_num_frames_per_episode=80)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_the_vector_of_ale_py(path, atari, mode):
    """Its twins are vectors of one in next-step mode, where the last observation and info of an episode are plain."""
    inner = gymnasium.wrappers.vector.RecordEpisodeStatistics(atari(2, autoreset_mode=mode))
    envs = RecordVector(inner, buf := ReplayBuffer(path), {"lives": -1, "episode": {"r": 0.0, "l": 0, "t": 0.0}})
    envs.reset(seed=5)
    actions = np.random.default_rng(0).integers(4, size=(50, 2))
    ids = []
    with pytest.warns(ReplayWarning, match="'lives' is not known") if mode == "SameStep" else np.errstate():
        for chosen in actions:
            envs.step(chosen), ids.append(envs.last_ids)
    for env, own in enumerate(np.transpose(ids)):
        twin, stored, position = atari(1), buf.get(own[own >= 0]), 0
        obs = twin.reset(seed=5 + env)[0].copy()
        for at, action in enumerate(actions[own >= 0, env]):
            after, reward, terminated, truncated, info = copy.deepcopy(twin.step(np.array([action])))
            ended, position = terminated[0] or truncated[0], position + 1
            expected = {"obs": obs, "reward": reward, "next_obs": after, "terminated": terminated, "action": [action]}
            for name, value in {**expected, "truncated": truncated}.items():
                np.testing.assert_array_equal(stored[name][at], value[0], err_msg=f"{name} at {at}")
            assert stored["info"]["lives"][at] == (-1 if ended and mode == "SameStep" else info["lives"][0])
            assert stored["info"]["episode"]["l"][at] == (position if ended else 0)
            obs, position = (twin.step(np.array([0]))[0].copy(), 0) if ended else (after, position)
        assert stored["truncated"].sum() > 1


def test_the_asynchronous_mode_of_ale_py_is_refused(path, atari):
    with pytest.raises(SchemaError, match="batch_size=1 of its 2 .* asynchronous"):
        RecordVector(atari(2, batch_size=1), ReplayBuffer(path))
