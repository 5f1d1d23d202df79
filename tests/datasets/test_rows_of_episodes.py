"""Rows that may be whole episodes: those that clearly are, those that get a warning, and those that are steps."""

import datetime

import numpy as np
import pyarrow
import pytest

from mmreplay import Field, import_dataset
from mmreplay.errors import DatasetError, ReplayWarning

from .test_import import write

VARYING = {"obs": [[[0.0, 1], [2, 3], [4, 5]], [[6, 7], [8, 9]]], "action": [[0, 1, 0], [1, 1]]}
EVEN = {"obs": np.arange(12.0).reshape(2, 3, 2).tolist(), "action": [[0, 1, 0], [1, 1, 0]]}
DOUBTFUL = {
    "no reward": VARYING,
    "a return": VARYING | {"reward": [3.0, 2.0]},
    "single numbers": VARYING | {"obs": [[0, 1, 2], [3, 4]]},
    "states": {"state": VARYING["obs"], "action": VARYING["action"]},
    "one length": EVEN,
    "final observations": EVEN | {"obs": np.arange(16.0).reshape(2, 4, 2).tolist()},
    "one step": {"obs": [[[1, 2, 3]], [[4, 5, 6]]], "action": [[0], [1]], "reward": [[1.0], [0.0]]},
}


def lengths_of(buf):
    return buf.episodes()["length"].tolist()


@pytest.mark.parametrize("columns", DOUBTFUL.values(), ids=DOUBTFUL)
def test_rows_that_look_like_episodes_get_a_warning_whose_options_both_work(tmp_path, columns):
    table = pyarrow.table(columns)
    with pytest.warns(ReplayWarning, match="read as one step.*axes='step'.*axes='episode-step' if each row"):
        assert len(import_dataset(table, tmp_path / "guessed")) == 2
    assert len(import_dataset(table, tmp_path / "steps", axes="step")) == 2
    buf = import_dataset(table, tmp_path / "episodes", axes="episode-step")
    assert lengths_of(buf) == list(map(len, columns["action"]))
    assert buf.get(buf.ids)["action"].tolist() == np.concatenate(columns["action"]).tolist()


def test_plain_arrays_get_the_same_warning(tmp_path):
    file = write(tmp_path / "a.npz", {name: np.array(rows) for name, rows in EVEN.items()})
    with pytest.warns(ReplayWarning, match="its 'action' and 'obs' have lengths that fit a whole episode"):
        import_dataset(file, tmp_path / "guessed")
    assert lengths_of(import_dataset(file, tmp_path / "episodes", axes="episode-step")) == [3, 3]


def test_a_reward_for_each_action_gets_it_even_if_the_observations_are_flat(path):
    table = pyarrow.table(EVEN | {"obs": [[0.0] * 6] * 2, "reward": [[1.0] * 3] * 2})
    with pytest.warns(ReplayWarning, match="its 'action' and 'reward' have lengths"):
        import_dataset(table, path)


@pytest.mark.parametrize(
    "columns",
    [
        {"obs": [[0.0, 1]] * 2, "action": [[1.0, 2]] * 2, "reward": [1.0, 2]},
        {"obs": [[0.0, 1]] * 2, "action": [[1.0]] * 2, "reward": [[1.0]] * 2},
        {"obs": [[1, 2, 3, 4, 5], [1]], "action": [[1, 2], [3, 4, 5]], "reward": [1.0, 2]},
        {"obs": np.zeros((2, 3, 8, 8)).tolist(), "action": [[1.0] * 3] * 2, "reward": [1.0, 2]},
        {"obs": [{"a": [[0.0], [1]], "b": [0.0] * 5}] * 2, "action": [[1.0, 2]] * 2, "reward": [1.0, 2]},
        {"obs": [[0.0] * 3] * 2, "acts": [[1.0, 2]] * 2, "rews": [1.0, 2], "terminal": [False, True]},
    ],
    ids=["vectors of one length", "an axis of one", "prompts and replies", "channels", "a group", "imitation's names"],
)
def test_ordinary_steps_get_no_warning(path, columns):
    assert len(import_dataset(pyarrow.table(columns), path)) == 2


@pytest.mark.filterwarnings("ignore:each row is read as one step")
def test_a_reward_in_parts_leaves_the_rows_steps(path):
    rewards = [{"kl": [0.1] * 3, "score": 1.0}, {"kl": [0.1] * 2, "score": 0.0}]
    table = pyarrow.table({"action": [[1, 2, 3], [4, 5]], "reward": rewards, "done": [False, True]})
    assert lengths_of(import_dataset(table, path)) == [2]


@pytest.mark.filterwarnings("ignore:each row is read as one step")
def test_lists_of_flags_without_rewards_are_refused_with_the_option_that_reads_them(path):
    table = pyarrow.table(VARYING | {"terminated": [[False, False, True], [False, True]]})
    with pytest.raises(DatasetError, match="one flag for each step.*axes='episode-step'"):
        import_dataset(table, path)
    assert lengths_of(import_dataset(table, path, axes="episode-step")) == [3, 2]


@pytest.mark.parametrize("turns", [[[[1, 2], [3]], [[4, 5, 6]]], [[[1, 2], [3]], [[4], [5, 6]]]])
def test_episodes_whose_actions_are_ragged(path, turns):
    table = pyarrow.table({"action": turns, "reward": [[1.0] * len(episode) for episode in turns]})
    options = {"schema": {"action": Field((None,), "int32")}}
    if len(turns[0]) == len(turns[1]):
        with pytest.raises(DatasetError, match="lists of lists that vary in length.*axes='episode-step'"):
            import_dataset(table, path, **options)
        options["axes"] = "episode-step"
    buf = import_dataset(table, path, **options)
    assert lengths_of(buf) == list(map(len, turns))
    assert [buf.get([at])["action"][0].tolist() for at in buf.ids] == turns[0] + turns[1]


def test_a_table_is_offered_only_axes_that_it_takes(path):
    table = pyarrow.table(EVEN | {"reward": [[1.0] * 3] * 2, "done": [[True, False, False]] * 2})
    with pytest.raises(DatasetError, match="pass axes='episode-step' if each row is an episode$"):
        import_dataset(table, path)


def test_the_time_of_an_episode_becomes_plain_text(path):
    table = pyarrow.table(VARYING | {"reward": [[1.0] * 3, [1.0] * 2], "day": [datetime.date(2024, 1, 31)] * 2})
    assert import_dataset(table, path).episodes()["day"].tolist() == ["2024-01-31"] * 2
