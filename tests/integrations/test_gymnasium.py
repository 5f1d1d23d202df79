import copy
import pickle

import gymnasium
import numpy as np
import pytest
import release
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

from mmreplay import Field, RateLimit, ReplayBuffer
from mmreplay.errors import ReplayWarning, SchemaError
from mmreplay.integrations.gymnasium import Record, RecordVector

from ..helpers import assert_same
from ..released import Released


class Counter(gymnasium.Env):
    """Counts up from 10, 20, 30... in every kind of space, and changes its arrays in place."""

    observation_space = spaces.Dict(
        box=spaces.Box(0, 999, (2,)),
        pair=spaces.Tuple([spaces.Discrete(999), spaces.MultiDiscrete([999, 999])]),
        bits=spaces.MultiBinary(2),
        word=spaces.Text(5),
    )
    action_space = spaces.Tuple([spaces.Discrete(99), spaces.Box(0, 99, (1,))])

    def __init__(self, length):
        self.length, self.count, self.box = length, 0, np.zeros(2, np.float32)

    def observe(self):
        n = self.count
        self.box[:] = n
        return {"box": self.box, "pair": (n, np.array([n, n])), "bits": np.int8([n % 2, 1]), "word": f"w{n}"}

    def reset(self, *, seed=None, options=None):
        self.count, self.box = (self.count // 10 + 1) * 10, np.zeros(2, np.float32)
        return self.observe(), {"count": -1}

    def step(self, action):
        self.count += 1
        over, info = self.count % 10 == self.length, {"count": self.count, "more": {"name": "x"}}
        return self.observe(), self.count / 2, over and self.length == 2, over, {**info, "won": True} if over else info


INFO = {"count": 0, "won": False, "more": None}


def by_hand(path, length, episodes):
    env = Record(Counter(length), buf := ReplayBuffer(path), info=INFO)
    for _ in range(episodes):
        env.reset()
        while not env.step((length, [0.5]))[3]:
            pass
    assert env.last_id == buf.stop - 1
    return buf


def test_record(path):
    buf = by_hand(path, 3, 2)
    batch = buf.get(buf.ids)
    assert batch["obs"]["box"][:, 0].tolist() == batch["obs"]["pair"]["0"].tolist() == [10, 11, 12, 20, 21, 22]
    assert batch["next_obs"]["word"].tolist() == [f"w{n}" for n in batch["info"]["count"]]
    assert batch["truncated"].tolist() == batch["info"]["won"].tolist() == [False, False, True] * 2
    assert not batch["terminated"].any() and buf.schema["action/1"] == Field(1, "float32")
    assert buf.schema["reward"].dtype == np.float32 and buf.schema["obs/bits"].dtype == np.int8


@pytest.mark.parametrize("mode", list(gymnasium.vector.AutoresetMode))
@pytest.mark.parametrize("kind", ["sync", "async"])
def test_a_vector_records_what_single_environments_do(tmp_path, mode, kind):
    makers = [lambda: Counter(2), lambda: Counter(3)]
    if kind == "sync":
        envs = gymnasium.vector.SyncVectorEnv(makers, copy=False, autoreset_mode=mode)
    else:
        envs = gymnasium.vector.AsyncVectorEnv(makers, shared_memory=False, autoreset_mode=mode, context="fork")
    envs = RecordVector(envs, buf := ReplayBuffer(tmp_path / "vector"), info=INFO)
    envs.reset()
    for _ in range(13):
        *_, terminated, truncated, _ = envs.step((np.array([2, 3]), np.full((2, 1), 0.5)))
        if mode.name == "DISABLED" and (ended := terminated | truncated).any():
            envs.reset(options={"reset_mask": ended})
    everything, table = buf.get(buf.ids), buf.episodes()
    for length in (2, 3):
        single, ids = by_hand(tmp_path / str(length), length, 3), np.flatnonzero(everything["action"]["0"] == length)
        assert_same(buf.get(ids[: 3 * length]), single.get(single.ids))
        assert table["length"][np.isin(table["first_id"], ids)][:3].tolist() == [length] * 3
    assert "open" in table["end"]
    envs.reset()
    assert "open" not in buf.episodes()["end"]
    envs.step((np.array([2, 3]), np.full((2, 1), 0.5)))
    assert buf.links(envs.last_ids)["position"].tolist() == [0, 0]
    envs.close()


def test_a_native_vector_environment_with_pooled_observations(path):
    buf = ReplayBuffer(path, schema=dict.fromkeys(["obs", "next_obs"], Field(pool="p")))
    envs = RecordVector(gymnasium.make_vec("CartPole-v1", 3), buf)
    envs.reset(seed=0)
    for _ in range(60):
        envs.step(np.ones(3, int))
    batch = buf.get(buf.ids)
    np.testing.assert_allclose(batch["next_obs"][:, 0], batch["obs"][:, :2] @ [1, 0.02], atol=1e-5)
    assert batch["terminated"].sum() > 9 and (batch["reward"] == 1).all()


def test_mistakes(path):
    buf = ReplayBuffer(path)
    env = Record(Counter(3), buf, info="won")
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step((0, [0]))
    env.reset()
    with pytest.raises(SchemaError, match="'action/0' got 0.5"):
        env.step((0.5, [0]))
    with pytest.raises(SchemaError, match="expected 'won'"):
        env.step((0, [0]))
    for space, match in [
        (spaces.OneOf([spaces.Discrete(2)]), "'obs' has the space OneOf"),
        (spaces.Sequence(spaces.Text(3)), "'obs' has a Sequence of Text"),
        (spaces.Sequence(spaces.Sequence(spaces.Discrete(2))), "'obs' has a Sequence of Sequence"),
        (spaces.Dict(a=spaces.Sequence(spaces.Dict(b=spaces.Discrete(2)))), "'obs/a' has a Sequence of Dict"),
    ]:
        with pytest.raises(SchemaError, match=match):
            Record(Given(space), buf)
    assert not len(buf)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_still_requires_its_info_keys(path, duplicate):
    buf = ReplayBuffer(path)
    one = duplicate(Record(Counter(3), buf, info="won"))
    two = duplicate(RecordVector(gymnasium.make_vec("CartPole-v1", 2), buf, info="won"))
    for env, action in [(one, (0, [0])), (two, np.array([0, 1]))]:
        env.reset()
        with pytest.raises(SchemaError, match="expected 'won'"):
            env.step(action)


class Given(gymnasium.Env):
    """Returns the given observations, one after the other."""

    action_space = spaces.Discrete(2)

    def __init__(self, space, *observations):
        self.observation_space, self.observations = space, iter(observations)

    def reset(self, *, seed=None, options=None):
        return next(self.observations), {}

    def step(self, action):
        return next(self.observations), 0, False, False, {}


def test_keys_with_slashes_and_spaces_of_other_classes(path):
    space = spaces.Dict(
        {"arm/pos": spaces.Space((2,), np.int8), "arm/vel": spaces.Discrete(9), "mission": spaces.Space(dtype=str)}
    )
    values = [{"arm/pos": [n, n], "arm/vel": n, "mission": "go" * n} for n in range(3)]
    env = Record(Given(space, *values), buf := ReplayBuffer(path))
    env.reset(), env.step(0), env.step(0)
    envs = RecordVector(gymnasium.vector.SyncVectorEnv([lambda: Given(space, *values)]), buf)
    envs.reset(), envs.step([0]), envs.step([0])
    stored = buf.get(buf.ids)["next_obs"]
    assert stored["mission"].tolist() == ["go", "gogo"] * 2
    assert_same(stored["arm"], {"pos": np.int8([[1, 1], [2, 2]] * 2), "vel": np.array([1, 2] * 2)})


class Growing(gymnasium.Env):
    """After n steps, it shows n points in an array that it reuses, and the numbers below n. It ends after three."""

    observation_space = spaces.Dict(
        points=spaces.Sequence(spaces.Box(0, 9, (2,)), stack=True), numbers=spaces.Sequence(spaces.Discrete(9))
    )
    action_space = spaces.Discrete(2)

    def observe(self):
        self.points[:] = self.count
        return {"points": self.points[: self.count], "numbers": tuple(range(self.count))}

    def reset(self, *, seed=None, options=None):
        self.count, self.points = 0, np.zeros((3, 2), np.float32)
        return self.observe(), {}

    def step(self, action):
        self.count += 1
        return self.observe(), 0.0, self.count == 3, False, {}


@pytest.mark.parametrize("mode", [None, "NextStep", "SameStep"])
def test_sequences_become_ragged_fields(path, mode):
    buf = ReplayBuffer(path, schema={"obs/points": Field(codec="lz4")})
    if mode is None:
        env, action, copies = Record(gymnasium.wrappers.Autoreset(Growing()), buf), 0, 1
    else:
        envs = gymnasium.vector.SyncVectorEnv([Growing] * 2, copy=False, autoreset_mode=mode)
        env, action, copies = RecordVector(envs, buf), [0, 0], 2
    env.reset()
    while len(buf) < 6 * copies:
        env.step(action)
    batch = buf.get(buf.ids)
    for name, counts in (("obs", [0, 1, 2] * 2), ("next_obs", [1, 2, 3] * 2)):
        counts = np.repeat(counts, copies)
        filled = np.arange(counts.max()) < counts[:, None]
        assert batch.lengths[f"{name}/points"].tolist() == batch.lengths[f"{name}/numbers"].tolist() == counts.tolist()
        assert (batch[name]["points"][..., 1] == filled * counts[:, None]).all()
        assert (batch[name]["numbers"] == filled * np.arange(counts.max())).all()
    assert buf.schema["obs/points"] == Field((None, 2), "float32", codec="lz4")
    assert buf.schema["next_obs/numbers"] == Field((None,), "int64")


def test_a_sequence_needs_a_ragged_field(tmp_path):
    inner = Given(spaces.Discrete(2), 0, 1, 0, 1)
    inner.action_space = spaces.Sequence(spaces.Discrete(9))
    for _ in range(2):  # the second time, the store is resumed
        env = Record(inner, buf := ReplayBuffer(tmp_path / "ragged", limit=RateLimit(1, 100)))
        env.reset(), env.step((3, 4)[: len(buf) + 1])
    assert buf.get(buf.ids)["action"].tolist() == [[3, 0], [3, 4]]
    with pytest.raises(SchemaError, match="'action' got 0.5"):
        env.step((0.5,))
    (fixed := ReplayBuffer(tmp_path / "fixed")).add(obs=0, action=[1, 2])
    with pytest.raises(SchemaError, match=r"'action' has a Sequence space.*schema=\{'action': Field\(shape=\(None,\)"):
        Record(inner, fixed)
    with pytest.raises(SchemaError, match="'obs/.*' has a Sequence space"):
        Record(Growing(), ReplayBuffer(tmp_path / "group", schema={"obs": Field(codec="lz4")}))


@pytest.mark.parametrize(
    ("space", "value"),
    [
        (spaces.Dict(a=spaces.Discrete(2)), {"a": 1, "extra": 0}),
        (spaces.Tuple([spaces.Discrete(2)]), (1, "extra")),
        (spaces.Dict(inner=spaces.Dict(a=spaces.Discrete(2))), {"inner": {"a": 1, "extra": 0}}),
    ],
)
def test_a_part_that_the_space_lacks_is_warned_of_once(path, space, value):
    env = Record(Given(space, *[value] * 3), buf := ReplayBuffer(path))
    with pytest.warns(ReplayWarning, match="'obs.*'extra'.*not stored") as caught:
        env.reset(), env.step(0), env.step(0)
    assert len(caught) == 1 and caught[0].filename == __file__ and len(buf) == 2


def test_an_old_observation_never_stands_in_for_one_that_was_refused(path):
    values = [{"a": 0}, {"a": 1}, {"b": 2}, {"a": 3}, {"a": 4}]
    env = Record(Given(spaces.Dict(a=spaces.Discrete(9)), *values), buf := ReplayBuffer(path))
    env.reset(), env.step(0)
    with pytest.raises(SchemaError, match=r"'obs' got the keys \['b'\], expected .*\['a'\]"):
        env.step(0)
    assert buf.episodes()["end"].tolist() != ["open"]
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(0)
    env.reset(), env.step(0)
    assert buf.get(buf.ids)["obs"]["a"].tolist() == [0, 3]


@pytest.mark.filterwarnings("ignore:.*WARN")
def test_the_spec_makes_an_environment_that_does_not_record(path):
    env = Record(gymnasium.make("CartPole-v1", max_episode_steps=7), buf := ReplayBuffer(path))
    for spec in (env.spec, gymnasium.wrappers.ClipReward(env, 0, 1).spec):
        again = gymnasium.make(gymnasium.envs.registration.EnvSpec.from_json(spec.to_json()))
        again.reset(), again.step(0)
        assert again.spec.max_episode_steps == 7 and not len(buf)
    check_env(env, skip_render_check=True)


def test_recorders_that_the_release_pickled_go_on(tmp_path, path):
    old = Released(release.unpack(tmp_path / "release") or pytest.skip(release.ABSENT))
    try:
        old("import cloudpickle, gymnasium; from mmreplay.integrations.gymnasium import Record, RecordVector; None")
        old(f"buf = ReplayBuffer({str(path)!r}); one = Record(gymnasium.make('CartPole-v1'), buf); None")
        old("two = RecordVector(gymnasium.make_vec('CartPole-v1', 2, 'sync'), buf); None")
        one, two = pickle.loads(old("one.reset(seed=0); two.reset(seed=0); cloudpickle.dumps((one, two))"))
    finally:
        old.kill()
    observations = [one.step(0)[0], *two.step([0, 1])[0]]
    buf = ReplayBuffer(path, mode="r")
    np.testing.assert_array_equal(buf.get(buf.ids)["next_obs"], observations)
    while not one.step(0)[2]:
        pass
    for _ in range(12):
        two.step([0, 1])
    assert buf.episodes()["end"].tolist().count("terminated") == 3


@pytest.mark.parametrize("vector", [False, True])
def test_recording_into_lossy_fields_and_defaults(path, vector):
    def make():
        space = gymnasium.spaces.Box(0, 255, (8, 8), np.uint8)
        shade = gymnasium.wrappers.TransformObservation
        return shade(gymnasium.make("CartPole-v1"), lambda obs: np.full((8, 8), 128 + 30 * obs[1], np.uint8), space)

    frames = Field(codec="jpeg", quality=100, pool="frames")
    schema = {"obs": frames, "next_obs": frames, "reward": Field(dtype="bfloat16"), "bonus": Field(default=0.5)}
    found = []
    for buf in (ReplayBuffer(path, schema=schema), ReplayBuffer(path.with_name("raw"))):
        env = RecordVector(gymnasium.vector.SyncVectorEnv([make] * 2), buf) if vector else Record(make(), buf)
        env.reset(seed=0)
        for _ in range(30 if vector else 5):
            env.step(np.array([0, 1]) if vector else 1)
        found.append(buf.get(buf.ids))
    assert (found[0].pop("bonus") == 0.5).all() and len(found[0]["obs"]) >= 5
    assert all(np.array_equal(found[0][name], rows) for name, rows in found[1].items())


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_labels_go_to_the_episode_that_the_environment_has_just_ended(path, mode):
    buf = ReplayBuffer(path)
    env = Record(gymnasium.make("CartPole-v1"), buf)
    made = gymnasium.make_vec("CartPole-v1", 3, "sync", vector_kwargs={"autoreset_mode": mode})
    envs = RecordVector(made, buf)
    env.reset(seed=0), envs.reset(seed=1)
    for _ in range(60):
        _, _, terminated, truncated, _ = envs.step(np.ones(3, int))
        envs.end_episode(where=terminated | truncated, last=envs.last_ids, who="vector")
        if any(env.step(1)[2:4]):
            env.end_episode(last=env.last_id, who="single")
            env.reset()
    table = buf.episodes()
    ended = table["end"] == "terminated"
    assert ended.sum() > 15 and set(table["end"][~ended]) == {"open"} and set(table["who"][~ended]) == {""}
    assert (table["last"] == table["last_id"])[ended].all() and set(table["who"][ended]) == {"vector", "single"}


@pytest.mark.parametrize("error", [TimeoutError, KeyboardInterrupt])
def test_a_step_that_gave_up_waiting_for_a_limit_leaves_no_gap(path, monkeypatch, error):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    buf = ReplayBuffer(path, limit=RateLimit(1, 1, 0, timeout=0))
    env = Record(gymnasium.make("CartPole-v1"), buf)
    env.reset(seed=0), env.step(0), env.step(1)
    if error is KeyboardInterrupt:
        monkeypatch.setattr(buf._store.lead(), "note_waiting", interrupt)
    with pytest.raises(error):
        env.step(0)
    buf.sample(8)
    env.step(1)
    assert buf.episodes()["length"].tolist() == [2, 1]
