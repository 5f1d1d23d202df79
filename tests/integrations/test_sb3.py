import copy
import pickle
import shutil
import signal
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common import buffers
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from mmreplay import Field, ReplayBuffer
from mmreplay.errors import BusyError, NotEnoughStepsError, ReplayWarning, SchemaError, StoreNotFoundError
from mmreplay.integrations.sb3 import DiskReplayBuffer

from ..helpers import ROOT, contents
from ..released import Released

torch.set_num_threads(1)

VECTOR, IMAGE = spaces.Box(-1, 1, (3,)), spaces.Box(0, 255, (4, 6, 6), np.uint8)
MIXED = spaces.Dict(image=IMAGE, vector=VECTOR, choice=spaces.Discrete(5))
SLASHED = spaces.Dict({"arm/joints/pos": VECTOR, "arm/grip": spaces.Discrete(2), "goal": VECTOR})
PIXELS = Field(pool="frames", stack_axis=0, codec="zstd")


class Noise(gymnasium.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        return self.observation_space.sample(), {}

    def step(self, action):
        terminated, truncated = (self.np_random.random(2) < 0.1).tolist()
        return self.observation_space.sample(), self.np_random.normal(), terminated, truncated, {}


def model_of(algorithm, env, path=None, options=(), policy="MlpPolicy", **more):
    if path:
        more.update(replay_buffer_class=DiskReplayBuffer, replay_buffer_kwargs={"path": path, **dict(options)})
    small = {"buffer_size": 50, "learning_starts": 10, "batch_size": 8, "policy_kwargs": {"net_arch": [8]}}
    return algorithm(policy, env, seed=0, device="cpu", train_freq=4, **small | more)


def assert_same_batches(ours, theirs, env=None):
    batches = []
    for buffer in (ours, theirs):
        np.random.seed(1)
        batches.append(buffer.sample(200, env))
    assert type(batches[0]) is type(batches[1])
    torch.testing.assert_close(*batches, rtol=0, atol=0)
    assert (ours.size(), ours.pos, ours.full) == (theirs.size(), theirs.pos, theirs.full)


def counter(path, size=100, **options):
    return DiskReplayBuffer(size, spaces.Discrete(1000), spaces.Discrete(2), "cpu", path=path, **options)


def count(buffer, numbers):
    for n in numbers:
        buffer.add(np.array([n]), np.array([n + 1]), np.array([0]), np.ones(1), np.array([False]), [{}])
    return buffer


def stored(path):
    with ReplayBuffer(path, mode="r") as store:
        return store.get(store.ids)["obs"].tolist()


@pytest.mark.parametrize(
    ("observations", "actions", "n_envs", "options"),
    [
        (VECTOR, spaces.Discrete(3), 1, {}),
        (VECTOR, spaces.Box(-1, 1, (2, 2), np.float64), 3, {"handle_timeout_termination": False}),
        (spaces.Discrete(7), spaces.MultiDiscrete([2, 3]), 2, {"n_steps": 3, "gamma": 0.9}),
        (spaces.MultiBinary(4), spaces.MultiBinary(2), 1, {"n_steps": 5, "gamma": 0.5}),
        (IMAGE, VECTOR, 2, {"schema": {"obs": PIXELS, "next_obs": PIXELS}}),
        (MIXED, VECTOR, 3, {"schema": {"obs/image": Field(codec="lz4")}}),
        (SLASHED, VECTOR, 2, {"schema": {"obs/arm/joints/pos": Field(codec="lz4")}}),
    ],
)
def test_batches_are_those_of_sb3(tmp_path, observations, actions, n_envs, options):
    arguments = (40, observations, actions, "cpu", n_envs)
    kind = buffers.DictReplayBuffer if isinstance(observations, spaces.Dict) else buffers.ReplayBuffer
    kind = buffers.NStepReplayBuffer if "n_steps" in options else kind
    theirs = kind(*arguments, **{name: value for name, value in options.items() if name != "schema"})
    ours = DiskReplayBuffer(*arguments, path=tmp_path / "b", **options)
    env = make_vec_env(lambda: Noise(observations, actions), n_envs, seed=0)
    obs = env.reset()
    actions.seed(0)
    for step in range(90):
        action = np.array([actions.sample() for _ in range(n_envs)])
        next_obs, reward, done, infos = env.step(action)
        for buffer in (ours, theirs):
            buffer.add(obs, next_obs, action, reward, done, infos)
        obs = next_obs
        if step % 11 == 0:
            assert_same_batches(ours, theirs)


@pytest.mark.parametrize(
    ("algorithm", "observations", "actions", "n_envs", "n_steps"),
    [
        (DQN, VECTOR, spaces.Discrete(3), 1, 1),
        (SAC, VECTOR, spaces.Box(-3, 5, (2,)), 2, 3),
        (TD3, spaces.Dict({"a": VECTOR, "arm/b": spaces.Box(-1, 1, (2,))}), VECTOR, 2, 1),
    ],
)
def test_training_gives_the_same_weights(tmp_path, algorithm, observations, actions, n_envs, n_steps):
    models, policy = [], "MlpPolicy" if observations is VECTOR else "MultiInputPolicy"
    for where in ({"n_steps": n_steps}, {"path": tmp_path / "b", "options": {"n_steps": n_steps, "gamma": 0.99}}):
        env = VecNormalize(make_vec_env(lambda: Noise(observations, actions), n_envs), clip_reward=0.5)
        models.append(model_of(algorithm, env, policy=policy, **where).learn(120))
    theirs, ours = models
    torch.testing.assert_close(ours.policy.state_dict(), theirs.policy.state_dict(), rtol=0, atol=0)
    assert_same_batches(ours.replay_buffer, theirs.replay_buffer, env)


def test_making_and_loading_a_model_changes_nothing(tmp_path):
    model = model_of(DQN, "CartPole-v1", path := tmp_path / "b")
    assert model.replay_buffer.size() == 0
    with pytest.raises(NotEnoughStepsError, match="empty"):
        model.replay_buffer.sample(1)
    model.replay_buffer.reset()
    assert not path.exists()
    model.learn(20).save(tmp_path / "model")
    model.replay_buffer.close()
    before = contents(path)
    loaded = DQN.load(tmp_path / "model", device="cpu")
    assert_same_batches(loaded.replay_buffer, model.replay_buffer)
    assert loaded.replay_buffer.size() == 20 and contents(path) == before
    model.replay_buffer.reset()
    assert loaded.replay_buffer.size() == 0


def test_a_checkpoint_outlives_the_ring_and_going_back_loses_nothing(tmp_path):
    callback = CheckpointCallback(20, str(tmp_path), save_replay_buffer=True)
    model = model_of(DQN, "CartPole-v1", path := tmp_path / "b").learn(20, callback)
    early = stored(path)[:19]  # the callback runs before the step is stored
    late = stored(model.learn(100, callback, reset_num_timesteps=False).replay_buffer.path)
    model.load_replay_buffer(tmp_path / "rl_model_replay_buffer_20_steps.pkl")
    assert model.replay_buffer.size() == 19 and stored(path) == late
    assert all(row in early for row in model.replay_buffer.sample(50).observations.tolist())
    with pytest.warns(UserWarning, match="had moved on.*kept at"):
        model.learn(4)
    (aside,) = tmp_path.glob("b.checkpoints/replaced-*")
    assert stored(path)[:-4] == early and stored(aside) == late


def test_a_store_that_has_not_moved_goes_on_in_place(tmp_path):
    saved = pickle.dumps(count(counter(path := tmp_path / "b"), range(5)))
    count(pickle.loads(saved), [5]).close()
    assert stored(path) == list(range(6))
    shutil.rmtree(path)
    count(pickle.loads(saved), [7]).close()
    assert stored(path) == [0, 1, 2, 3, 4, 7] and not list(tmp_path.glob("b.checkpoints/replaced-*"))
    shutil.rmtree(tmp_path / "b.checkpoints")
    with pytest.raises(StoreNotFoundError, match="saved-5-.* is gone"):
        pickle.loads(saved)


def test_a_deep_copy_has_a_store_of_its_own(tmp_path):
    buffer = counter(path := tmp_path / "b", keep=1)
    empty = copy.deepcopy(buffer)
    saved = pickle.dumps(count(buffer, [1, 2]))
    twin, twin_of_loaded = copy.deepcopy(count(buffer, [3])), copy.deepcopy(pickle.loads(saved))
    for number, one in enumerate([twin, buffer, empty, twin_of_loaded, twin], 4):
        count(one, [number])
    assert stored(path) == [1, 2, 3, 5] and stored(twin.path) == [1, 2, 3, 4, 8]
    assert stored(empty.path) == [6] and stored(twin_of_loaded.path) == [1, 2, 7]
    assert twin.path.parent == tmp_path / "b.copies" and pickle.loads(saved).size() == 2


def test_observations_of_two_dtypes_cut_no_episode(path):
    buffer = DiskReplayBuffer(9, spaces.Box(0, 9, (1,)), spaces.Discrete(2), "cpu", path=path)
    for value in np.array([0.1, 1.1, 2.1, 5.1]):
        buffer.add(np.float32([value]), np.float64([value + 1]), [0], [0], [False], [{}])
    with ReplayBuffer(path, mode="r") as store:
        assert store.episodes()["length"].tolist() == [3, 1]


def test_other_steps_under_the_same_ids_are_told_apart(tmp_path):
    buffer = counter(path := tmp_path / "b")
    empty, saved = pickle.dumps(buffer), pickle.dumps(count(buffer, [1, 2]))
    for state, more, expected in ((empty, [8, 9], [8, 9]), (saved, [3], [1, 2, 3])):
        with pytest.warns(UserWarning, match="had moved on"):
            count(pickle.loads(state), more).close()
        assert stored(path) == expected


def test_a_store_is_not_taken_from_under_another_writer(tmp_path):
    saved = pickle.dumps(count(counter(path := tmp_path / "b"), [1]))
    with ReplayBuffer(path):
        count(counter(path), [2]).close()
        with pytest.raises(BusyError):
            count(pickle.loads(saved), [3])
    assert stored(path) == [1, 2] and not list(tmp_path.glob("b.checkpoints/replaced-*"))


def test_returns_stop_at_an_unannounced_reset_and_at_close(tmp_path):
    buffer = count(counter(tmp_path / "b", n_steps=3, gamma=0.5), [0, 1, 10, 11, 12, 13])
    buffer.close()
    batch = count(buffer, [14]).sample(500)
    rows = torch.cat([batch.observations, batch.next_observations, batch.rewards, batch.dones], 1).unique(dim=0)
    expected = [(0, 2, 1.5), (1, 2, 1), (10, 13, 1.75), (11, 14, 1.75), (12, 14, 1.5), (13, 14, 1), (14, 15, 1)]
    assert rows.tolist() == [[*row, 0] for row in expected]
    buffer.reset()
    assert count(buffer, [15]).sample(9).observations.unique().tolist() == [15]


def test_n_step_returns_with_dict_observations(tmp_path):
    space = spaces.Dict(still=spaces.Discrete(2), n=spaces.Discrete(99))
    buffer = DiskReplayBuffer(9, space, spaces.Discrete(2), "cpu", path=tmp_path / "b", n_steps=2, gamma=0.5)
    for n in (0, 1, 2, 10):
        buffer.add({"still": [0], "n": [n]}, {"still": [0], "n": [n + 1]}, [0], [1.0], [False], [{}])
    batch = buffer.sample(200)
    rows = torch.cat([batch.observations["n"], batch.next_observations["n"], batch.discounts], 1).unique(dim=0)
    assert rows.tolist() == [[0, 2, 0.25], [1, 3, 0.25], [2, 3, 0.5], [10, 11, 0.5]]
    with pytest.raises(SchemaError, match=r"'obs' got the keys \['n'\]"):
        buffer.add({"n": [0]}, {"n": [1]}, [0], [1.0], [False], [{}])


def test_resuming_with_more_environments(tmp_path):
    count(counter(path := tmp_path / "b"), [0]).close()
    buffer = counter(path, n_envs=3)
    buffer.add(np.arange(1, 4), np.arange(2, 5), np.zeros(3), np.zeros(3), np.zeros(3), [{}] * 3)
    assert buffer.sample(500).observations.unique().tolist() == [0, 1, 2, 3]


def count_together(buffer, times):
    """Add steps whose observation is their number, with the environments taking turns."""
    zeros = np.zeros(buffer.n_envs)
    for n in np.arange(times * buffer.n_envs).reshape(times, -1):
        buffer.add(n, n + buffer.n_envs, zeros, zeros, zeros, [{}] * buffer.n_envs)
    return buffer


@pytest.mark.parametrize("runs", [(3, 1, 1, 7), (7, 2, 3), (1, 3, 1)])
def test_resuming_with_any_number_of_environments(tmp_path, runs):
    capacity = 20 // runs[0] * runs[0]
    for n_envs in runs:
        buffer = count_together(counter(path := tmp_path / "b", 2e1, n_envs=n_envs), 25)
        assert buffer.full and buffer.size() == buffer.buffer_size == capacity // n_envs
        assert buffer.sample(2000).observations.unique().tolist() == list(range(25 * n_envs))[-capacity:]
        buffer.close()
    with pytest.raises(SchemaError, match="capacity"):
        count(counter(path, 22), [0])


@pytest.mark.slow
def test_a_store_and_a_pickle_of_the_release_resume_with_fewer_environments(tmp_path):
    import release  # only pytest finds it, and another test imports this module in a script

    old, path = Released(release.unpack(tmp_path / "release") or pytest.skip(release.ABSENT)), tmp_path / "a"
    try:
        old("from gymnasium.spaces import Discrete; from mmreplay.integrations.sb3 import DiskReplayBuffer; None")
        old(f"b = DiskReplayBuffer(1000, Discrete(1000), Discrete(2), 'cpu', 3, path={str(path)!r}); None")
        old("[b.add([n] * 3, [n + 1] * 3, [0] * 3, [0] * 3, [0] * 3, [{}] * 3) for n in range(2)]")
        (tmp_path / "saved.pkl").write_bytes(old("saved = pickle.dumps(b); b.close(); saved"))
    finally:
        old.kill()
    with pytest.raises(SchemaError, match="capacity"):
        count(counter(path, 1500), [7])
    for number in (7, 8):
        count(counter(path, 1000), [number]).close()
    model = model_of(DQN, Noise(spaces.Discrete(1000), spaces.Discrete(2)), tmp_path / "b")
    model.load_replay_buffer(tmp_path / "saved")
    count(model.replay_buffer, [9]).close()
    assert stored(path) == [0, 0, 0, 1, 1, 1, 7, 8] and stored(tmp_path / "b") == [0, 0, 0, 1, 1, 1, 9]


@pytest.mark.parametrize("n_envs", [1, 3])
def test_a_model_goes_on_from_another_runs_pickle_in_its_own_store(tmp_path, n_envs):
    first = model_of(DQN, make_vec_env("CartPole-v1", n_envs), tmp_path / "a", buffer_size=1e2).learn(12)
    first.save_replay_buffer(tmp_path / "saved")
    first.learn(12).replay_buffer.close()
    before = contents(tmp_path / "a"), contents(tmp_path / "a.checkpoints")
    second = model_of(DQN, "CartPole-v1", tmp_path / "b", buffer_size=100)
    second.load_replay_buffer(tmp_path / "saved")
    assert second.replay_buffer.size() == 12 and not (tmp_path / "b").exists()
    second.learn(120).save_replay_buffer(tmp_path / "later")
    second.replay_buffer.close()
    assert (contents(tmp_path / "a"), contents(tmp_path / "a.checkpoints")) == before
    assert second.replay_buffer.full and len(list(tmp_path.glob("b.checkpoints/saved-132-*"))) == 1
    second.load_replay_buffer(tmp_path / "saved")
    with pytest.warns(ReplayWarning, match="had moved on"):
        second.learn(4).replay_buffer.close()
    assert stored(tmp_path / "b")[:-4] == stored(tmp_path / "a")[:12]
    assert pickle.loads((tmp_path / "saved.pkl").read_bytes()).path == first.replay_buffer.path


@pytest.mark.parametrize("n_envs", [1, 2])
def test_the_loop_of_cleanrl(tmp_path, n_envs):
    def make():
        return gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make("CartPole-v1", max_episode_steps=12))

    envs = gymnasium.vector.SyncVectorEnv([make] * n_envs, autoreset_mode="SameStep")
    arguments = (100, envs.single_observation_space, envs.single_action_space, "cpu", n_envs)
    theirs = buffers.ReplayBuffer(*arguments, handle_timeout_termination=False)
    ours = DiskReplayBuffer(*arguments, handle_timeout_termination=False, path=tmp_path / "b")
    obs, _ = envs.reset(seed=0)
    envs.action_space.seed(0)
    for _ in range(60):
        actions = envs.action_space.sample()
        next_obs, rewards, terminations, truncations, infos = envs.step(actions)
        real_next_obs = next_obs.copy()
        for env in np.flatnonzero(truncations):
            real_next_obs[env] = infos["final_obs"][env]
        for buffer in (ours, theirs):
            buffer.add(obs, real_next_obs, actions, rewards, terminations, infos)
        obs = next_obs
    assert_same_batches(ours, theirs)
    with ReplayBuffer(ours.path, mode="r") as store:
        assert store.episodes()["length"].max() == 12


def test_time_outs_in_a_dict_of_infos(tmp_path):
    buffer, step = counter(tmp_path / "b", n_envs=2), ([0, 1], [1, 2], [0, 0], [0, 0], [True, True])
    buffer.add(*step, {"TimeLimit.truncated": np.array([False, True]), "_TimeLimit.truncated": np.array([False, True])})
    with pytest.warns(ReplayWarning, match="handle_timeout_termination=False"):
        buffer.add(*step, {})
    buffer.add(*step, {})
    with ReplayBuffer(buffer.path, mode="r") as store:
        assert store.episodes()["end"].tolist() == ["terminated", "truncated", *["terminated"] * 4]


def test_a_killed_run_resumes(tmp_path):
    script = """if True:
        import os, sys
        from tests.integrations.test_sb3 import DQN, model_of
        model = model_of(DQN, "CartPole-v1", sys.argv[1] + "/b", buffer_size=1000).learn(20)
        model.save(sys.argv[1] + "/model")
        model.learn(1000, lambda *_: model.num_timesteps <= 70 or os.kill(os.getpid(), 9), reset_num_timesteps=False)
    """
    assert subprocess.run([sys.executable, "-c", script, tmp_path], cwd=ROOT).returncode == -signal.SIGKILL
    model = DQN.load(tmp_path / "model", make_vec_env("CartPole-v1"), device="cpu")
    assert model.replay_buffer.size() == len(before := stored(tmp_path / "b")) == 70
    model.learn(20, reset_num_timesteps=False).replay_buffer.close()
    with ReplayBuffer(tmp_path / "b", mode="r") as store:
        assert store.verify() == 90 and store.links(70)["position"] == 0
    assert stored(tmp_path / "b")[:70] == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimize_memory_usage": True}, "pool="),
        ({"n_steps": 3}, "gamma=None"),
        ({"n_steps": 0}, "n_steps=0"),
        ({"gamma": 2}, "gamma=2"),
        ({"schema": {"image": PIXELS}}, "'image', expected one of"),
        ({"schema": {"obs": Field(dtype="uint8")}}, "'obs', expected .*int64"),
    ],
)
def test_bad_options(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        counter(tmp_path / "b", **options)


def test_bad_steps_and_stores(tmp_path):
    with pytest.raises(SchemaError, match=r"'obs' got the shape \(1,\), expected \(2,\)"):
        count(counter(path := tmp_path / "b", n_envs=2), [0])
    count(counter(path), [0]).close()
    with pytest.raises(SchemaError, match="capacity"):
        count(counter(path, 200), [1])
    with pytest.raises(SchemaError, match="obs"):
        DiskReplayBuffer(100, VECTOR, spaces.Discrete(2), path=path).sample(1)
    assert stored(path) == [0]


@pytest.mark.parametrize("n_steps", [1, 3])
def test_history_and_hidden_episodes(path, n_steps):
    replay = DiskReplayBuffer(30, VECTOR, spaces.Discrete(2), path=path, n_steps=n_steps, gamma=1, history=True)
    for t in range(50):
        obs = np.full((1, 3), t, np.float32)
        replay.add(obs, obs + 1, np.zeros(1, int), np.ones(1), np.array([t % 10 == 9]), [{}])
    with ReplayBuffer(path) as buf:
        buf.label(30, hidden=True)
        assert buf.episodes(history=True)["return"].tolist() == [10] * 4
    np.random.seed(0)
    batch = replay.sample(1000)
    assert set(batch.observations[:, 0].tolist()) == {*range(20, 30), *range(40, 50)}
    assert batch.rewards.max() == n_steps
    np.random.seed(0)
    assert torch.equal(replay.sample(1000).observations, batch.observations)


def test_keep_deletes_the_older_checkpoints(tmp_path):
    callback = CheckpointCallback(10, str(tmp_path), save_replay_buffer=True)
    options = {"replay_buffer_class": DiskReplayBuffer, "replay_buffer_kwargs": {"path": tmp_path / "b", "keep": 2}}
    model = DQN("MlpPolicy", "CartPole-v1", **options).learn(40, callback)
    assert sorted(found.name.split("-")[1] for found in tmp_path.glob("b.checkpoints/*")) == ["29", "39"]
    with pytest.raises(FileNotFoundError, match="saved-19-.* is gone, as keep= deletes"):
        pickle.loads((tmp_path / "rl_model_replay_buffer_20_steps.pkl").read_bytes())
    model.load_replay_buffer(tmp_path / "rl_model_replay_buffer_30_steps.pkl")
    assert model.replay_buffer.size() == 29
