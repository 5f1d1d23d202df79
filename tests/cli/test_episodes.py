"""Labelling episodes, picking them with --where, and changing the capacity."""

import datetime
import json
import os
import re

import numpy as np
import pytest

from mmreplay import ReplayBuffer
from mmreplay.cli.arguments import UsageError
from mmreplay.cli.main import parser

from ..helpers import contents
from .conftest import NASTY


@pytest.fixture(autouse=True)
def store(path):
    """Episode `k` has the ids from `10 k` and returns `10 k`. Episode 0 has expired, as has half of episode 1.

    Episode 4 is hidden, and episode 6 is open after 5 steps.
    """
    labels = [
        {"success": True, "task": "fold"},
        {"success": True, "task": "fold"},
        {"success": False, "task": "fold", "seed": 123456789},
        {"success": True, "task": "a=b c", "seed": 0},
        {"success": True, "task": NASTY, "hidden": True},
        {"success": True, "split": "train"},
    ]
    with ReplayBuffer(path, 50, history=True) as buf:
        for k, some in enumerate(labels):
            buf.extend(obs=np.arange(10.0), reward=np.full(10, k * 1.0), terminated=np.arange(10) == 9)
            buf.end_episode(**some)
        buf.extend(obs=np.arange(5.0), reward=np.full(5, 6.0), terminated=np.zeros(5, bool))
        yield buf


@pytest.fixture
def call(path, capsys):
    """Runs a command on the store, and lets its errors through. Returns what it prints as JSON."""

    def run(name, *rest):
        args = parser().parse_args([name, str(path), *rest, "--json"])
        args.run(args)
        return json.loads(capsys.readouterr().out)

    return run


def column(path, name, **options):
    with ReplayBuffer(path, mode="r") as buf:
        return buf.episodes(**options)[name].tolist()


@pytest.mark.parametrize(
    ("conditions", "first_ids"),
    [
        (["success"], [10, 30, 50]),
        (["success=False"], [20, 60]),
        (["success", "task==fold"], [10]),
        (["task!=fold"], [30, 50, 60]),
        (["task"], [10, 20, 30]),
        (["task="], [50, 60]),
        (["task=a=b c"], [30]),
        (["seed"], [20]),
        (["seed=nan"], [10, 50, 60]),
        (["seed!=nan"], [20, 30]),
        (["seed<1"], [30]),
        (["return > 20", "return<=3e1"], [30, 60]),
        (["length>=10"], [20, 30, 50]),
        (["end=open"], [60]),
        (["expired"], [10]),
        (["hidden"], [40]),
    ],
)
def test_conditions(call, conditions, first_ids):
    rows = call("episodes", *(f"--where={condition}" for condition in conditions))
    assert [row["first_id"] for row in rows] == first_ids


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("episodes --where sucess", "got --where 'sucess', expected one of the columns .*'success'"),
        ("episodes --where stream=1", "'stream' is a column only with --history"),
        ("episodes --where success=1", "got '1' .* expected true or false for 'success'"),
        ("episodes --where return>1+1", r"got '1\+1' .* expected a number for 'return'"),
        ("episodes --where task<fold", "got < .* expected = or !="),
        ("episodes --where end=done", "got 'done' .*'terminated'"),
        ("episodes --sort tasks", "got --sort 'tasks', expected one of the columns .*'task'"),
        ("copy b --where hidden", "never copied or exported"),
        ("export b.npz --where hidden!=false", "never copied or exported"),
        ("export b.npz --where task=none", "none of the 5 episodes meets --where"),
        ("copy b --where task=flod", r"none of the 5 episodes meets --where \(task has .*'fold'"),
        ("episodes --history --where time<=2030-01-31", "expected >= or <"),
        ("episodes --history --where time>20300131", "expected a date"),
        ("label success=true", "expected --episodes, --where or --all"),
        ("label new=1 success=yes --all", "got 'yes' for the bool label 'success', expected true or false"),
        ("label seed=true --all", "got 'true' for the number label 'seed', expected a number"),
        ("label seed=9007199254740993 --all", "a number that a float64 holds"),
        ("label commit=12e4567 --all", "--text makes a new label text"),
        ("label seed=1 --text --all", "got --text for the number label 'seed'"),
        ("label a=1 a=2 --all", "'a' twice"),
        ("label a=1 --episodes 20,21", r"got the episodes \[21\], .* lists$"),
        ("copy b --episodes 40", "leaves out hidden ones"),
        ("resize 49", "would expire 1 of the 50 live steps"),
    ],
)
def test_a_mistake_changes_nothing(call, store, tmp_path, monkeypatch, args, message):
    monkeypatch.chdir(tmp_path)
    store.close()
    before = contents(tmp_path)
    with pytest.raises(UsageError, match=message):
        call(*args.split())
    assert contents(tmp_path) == before


def test_a_mistake_is_one_line_in_the_users_own_words(command, store):
    assert "got < in --where 'split<train'" in command("episodes", "store", "--where", "split<train", status=2)
    assert "'reward=1'" in command("export", "store", "a.npz", "--where", "reward=1", status=2)
    assert "'length'" in command("label", "store", "new=1", "length=3", "--all", status=2) and "new" not in store.labels


def test_the_table_for_people(command, store, monkeypatch):
    store.label([20], far=-1e30, **{"\x1b[2J": True})
    monkeypatch.setenv("TZ", "UTC-2")  # two hours east
    text = command("episodes", "store", "--history", "--hidden", "--sort", "task", own_process=True)
    lines = text.splitlines()
    assert [int(line.split()[0]) for line in lines[1:-1]] == [50, 60, 40, 30, 0, 10, 20]
    assert r"\x1b[2J" in lines[0] and r"{$\x1b[31m" in lines[3] and " 123456789 " in lines[-2]
    assert " -1e+30 " in lines[-2]
    ended = datetime.datetime.fromtimestamp(store.episodes(history=True)["time"][0] + 7200, datetime.UTC)
    assert f"{ended:%Y-%m-%d %H:%M:%S}" in lines[5]
    assert command("episodes", "store").endswith("5 of 5 episodes; --hidden adds 1 more\n")
    text = command("info", "store")
    assert "history: kept" in text and re.search(r"\ntask +text\n", text) and re.search(r"\\x1b\[2J +bool", text)


def test_the_history_as_json(call, store):
    store.flush()
    rows = call("episodes", "--history", "--where", "time>2001-01-01T12:00")
    assert [(row["first_id"], row["length"], row["return"]) for row in rows[:2]] == [(0, 10, 0), (10, 10, 10)]
    assert [row["time"] for row in rows] == store.episodes(history=True)["time"][:-1].tolist()
    assert call("episodes", "--history", "--where", "time<2001-01-01") == []


def test_labelling(command, call, store, path):
    settings = ["success=false", "task=7", "score=-1e3", "checked=TRUE", "by=1_2"]
    text = command("label", "store", *settings, "--episodes", "10,40")
    assert "Labelled 2 of 6 episodes with success=false, task=7, score=-1e3 (a new number label)" in text
    table = store.episodes(hidden=True)
    assert [table[name][3] for name in ("success", "task", "score", "checked", "by")] == [
        False,
        "7",
        -1000,
        True,
        "1_2",
    ]
    assert table["task"].tolist() == ["7", "fold", "a=b c", "7", "", ""]
    assert call("label", "operator=007", "--text", "--all")["episodes"] == [10, 20, 30, 40, 50, 60]
    assert column(path, "operator") == ["007"] * 5
    assert call("label", "hidden=false", "--where", "task=7")["episodes"] == [10, 40]
    assert call("label", "hidden=true", "--where", "success", "--episodes", "20,30")["episodes"] == [30]
    assert column(path, "first_id") == [10, 20, 40, 50, 60]
    assert call("label", "unused=1", "--where", "task=none")["episodes"] == [] and "unused" not in store.labels
    assert call("label", "early=true", "--history", "--where", "stream=0", "--where", "expired")["episodes"] == [0, 10]
    assert column(path, "early", history=True)[:3] == [True, True, False]


def test_copy_and_export_pick_what_episodes_lists(command, call, tmp_path):
    command("copy", "store", "good", "--where", "success", "--where", "expired=false")
    assert column(tmp_path / "good", "return", history=True) == [30, 50]
    call("copy", str(tmp_path / "all"))
    assert column(tmp_path / "all", "return", history=True) == [0, 10, 20, 30, 50, 30]
    call("copy", str(tmp_path / "sound"), "--salvage", "--where", "task=fold", "--where", "length>5")
    assert column(tmp_path / "sound", "return") == [20]
    text = command("export", "store", "a.npz", "--where", "return>=30", warns=True, own_process=True)
    assert "1 of the episodes were picked by a partial return" in text
    with np.load(tmp_path / "a.npz") as arrays:
        assert arrays["reward"].tolist() == [3] * 10 + [5] * 10 + [6] * 5


def test_a_comparison(command, store, tmp_path):
    store.snapshot(tmp_path / "<b>")
    command("report", "store", "<b>", "-o", "both.html")
    page = (tmp_path / "both.html").read_text()
    assert "2 runs compared" in page and page.count("<img") == 3 and "&lt;b&gt;" in page and "<b>" not in page


def test_resize(command, call, store, tmp_path):
    assert "writ" in command("resize", "store", "100", status=2) and store.capacity == 50
    store.close()
    assert "no store at" in command("resize", "typo", "100", status=2) and os.listdir(tmp_path) == ["store"]
    assert call("resize", "0")["capacity"] is None
    assert call("resize", "50")["expired"] == 0
    assert "20 of 20 steps, ids 45 to 64; 30 steps expired" in command("resize", "store", "20", "--force")


def test_a_repeated_list_adds_up(call, tmp_path):
    assert call("label", "new=true", "--episodes", "20", "--episodes", "30,50")["episodes"] == [20, 30, 50]
    call("copy", str(tmp_path / "b"), "--fields", "obs", "--fields", "terminated")
    assert list(ReplayBuffer(tmp_path / "b").schema) == ["obs", "terminated"]


def test_a_float32_label_is_found_by_the_number_that_is_printed(call, store):
    store.label([20, 30], score=np.float32([0.1, 0.2]))
    assert [row["first_id"] for row in call("episodes", "--where", "score<=0.1")] == [20]
    assert [row["first_id"] for row in call("episodes", "--where", "return>=30.0000001")] == [50]


def test_long_text_is_shortened_for_people(command, store):
    store.label(20, task="x" * 5000)
    assert len(text := command("episodes", "store")) < 1500 and "--json shows long text" in text


def test_the_best_episode_is_that_of_the_history(call, store, tmp_path):
    store.label([20, 30, 50], hidden=True)
    store.extend(obs=np.zeros(2), reward=np.array([-30.0, 7]), terminated=[False, True])
    assert call("play", "--episode", "best", "-o", str(tmp_path / "a.gif"))["episode"] == 10  # 3 of its 10 are live


def test_play_and_the_report_agree_on_the_best_episode(command, tmp_path):
    with ReplayBuffer(tmp_path / "cut") as buf:
        for reward in (1.0, 2.0, np.inf):
            buf.add(obs=0.0, reward=reward)
            buf.end_episode()
        buf.add(obs=0.0, reward=3.0)
        assert command("play", "cut", "--episode", "best", "--json")["episode"] == 1
        command("report", "cut")
    assert "Best: episode 1," in (tmp_path / "report.html").read_text()


def test_without_returns_there_is_no_best_episode(command):
    command("copy", "store", "bare", "--fields", "obs,terminated")
    assert "no episode has a finite return" in command("play", "bare", "--episode", "best", warns=True)
