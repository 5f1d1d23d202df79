import html
import re

import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text

from mmreplay import ReplayBuffer
from mmreplay.analysis.report import compare, markup, report
from mmreplay.analysis.report.run import Run

from ..helpers import chunk_file, flip

NASTY = "<script>$x_{$\x1b[31m"


@pytest.fixture(autouse=True)
def charts(monkeypatch):
    """The axes of each chart that is made. They are not rendered, which is slow, and which the command's tests do."""
    made = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: made.append(figure.axes[0]))
    return made


def chart(charts, page, title):
    """The axes of the first chart whose title starts so."""
    titles = re.findall(r"<figure><figcaption>(.*?)</figcaption>", page)
    return next(axes for found, axes in zip(titles, charts[-len(titles) :], strict=True) if found.startswith(title))


def rows(page, first_heading):
    """The text in the cells of the table that has this first heading."""
    (table,) = re.findall(rf"<table><tr><th>{re.escape(first_heading)}</th>.*?</tr>(.*?)</table>", page)
    cells = [re.findall("<td.*?>(.*?)</td>", row) for row in re.findall("<tr>(.*?)</tr>", table)]
    return [[html.unescape(re.sub("<.*?>", "", cell)) for cell in row] for row in cells]


def add_episodes(buf, returns, **labels):
    """Episodes of two steps."""
    last = np.tile([False, True], len(returns))
    ids = buf.extend(obs=np.arange(len(last)), reward=np.repeat(returns, 2) * last.astype(float), terminated=last)
    if labels:
        buf.label(np.array(ids[::2]), **labels)


def test_the_whole_history_without_hidden_episodes(path, charts):
    buf = ReplayBuffer(path, 6, history=True)
    for k in range(10):
        add_episodes(buf, [1000 if k in (2, 8) else k], hidden=k in (2, 8))
    page = report(buf)
    dots = chart(charts, page, "Return").lines[0]
    assert dots.get_ydata().tolist() == [0, 1, 3, 4, 5, 6, 7, 9] and dots.get_xdata()[-1] == 19
    assert "<h2>8 episodes" in page and "2 hidden episodes left out" in page and "whole history" in page
    assert "Best: episode 18, return 9," in page and "Worst: episode 14, return 7," in page
    assert sum(bar.get_height() for bar in chart(charts, page, "Values of reward").patches) == 4
    assert rows(page, "field")[1][-1] == "9"

    buf.clear()
    page = report(buf)
    assert len(chart(charts, page, "Return").lines[0].get_ydata()) == 8 and "There are no live steps" in page
    assert "Best" not in page


def test_stores_with_nothing_to_draw(path, charts):
    buf = ReplayBuffer(path, history=True)
    assert "There are no steps" in report(buf) and "There are no episodes" in compare([buf, buf])
    add_episodes(buf, [1], hidden=True)
    assert "Every episode is hidden" in report(buf) and not charts


def test_a_damaged_run_is_not_compared(tmp_path, charts):
    for name in "ab":
        with ReplayBuffer(tmp_path / name) as buf:
            add_episodes(buf, [1, 2])
    flip(chunk_file(tmp_path / "a", "reward", 0), 8)
    page = compare([ReplayBuffer(tmp_path / name, mode="r") for name in "ab"])
    assert "a: Damaged: id" in page and [row[0] for row in rows(page, "run")] == ["b"]


def test_streams_from_links_are_those_of_the_history(tmp_path):
    rng = np.random.default_rng(0)
    buffers = [ReplayBuffer(tmp_path / str(history), 300, history=history) for history in (False, True)]
    writers = [[buf.writer() for _ in range(5)] for buf in buffers]
    for who, ends, hides in zip(rng.integers(5, size=700), rng.random(700) < 0.2, rng.random(700) < 0.05, strict=True):
        for own in writers:
            own[who].add(reward=1.0, done=ends)
            if hides:
                own[who].end_episode(hidden=True)
    derived, logged = (Run.read(buf).episodes for buf in buffers)
    truth = logged["stream"][np.isin(logged["first_id"], derived["first_id"])]
    assert len(set(zip(derived["stream"], truth, strict=True))) == len(set(derived["stream"])) == len(set(truth)) == 5


@pytest.mark.parametrize("history", [False, True])
def test_one_of_three_writers_breaks(path, charts, history):
    buf, rng = ReplayBuffer(path, history=history), np.random.default_rng(0)
    writers = [buf.writer() for _ in range(3)]
    for turn in range(60):
        if turn == 40:
            assert "Behind" not in report(buf)
            broke_at = buf.stop + 2
        for number, writer in enumerate(writers):
            # The broken writer ends many more episodes than the others do.
            add_episodes(writer, rng.normal(0, 1, 20) if number == 1 and turn >= 40 else rng.normal(50 + turn, 5, 1))
    page = report(buf)
    table = rows(page, "writer")
    assert [row[:2] for row in table] == [["0", "60"], ["1", "440"], ["2", "60"]] and table[0][4] == table[2][4] == ""
    assert table[1][4].startswith(f"Behind since step {broke_at + 1:,}")
    assert [line.get_ydata()[-1] < 5 for line in chart(charts, page, "Return of each").lines] == [False, True, False]

    episodes = buf.episodes()
    buf.label(episodes["first_id"][episodes["return"] < 10], hidden=True)
    assert rows(report(buf), "writer")[1][1::3] == ["40", ""]  # it is neither behind, nor has it stopped


def test_a_few_of_a_thousand_environments_break(path, charts):
    buf, rng = ReplayBuffer(path, 50 * 1024, history=True), np.random.default_rng(0)
    writer, envs = buf.vector_writer(1024), np.arange(1024)
    for t in range(400):
        reward = rng.normal(1, 0.1, 1024)
        reward[700] *= t < 200
        reward[5] = np.nan if t == 25 else reward[5]
        done = (t % 10 == 9) & ((envs != 33) | (t < 100))
        writer.add(reward=reward, done=done, where=(envs != 900) | (t < 300))
    page = report(buf)
    remarks = {row[0]: row[4] for row in rows(page, "writer")}
    assert list(remarks) == ["700", "5", "33", "900"] and "1,024 writers" in page
    assert remarks["700"].startswith(f"Behind since step {209 * 1024 + 700:,} (")
    assert f"episode {20 * 1024 + 5}." in remarks["5"] and "300 steps" in remarks["33"] and "stopped" in remarks["900"]
    lowest = chart(charts, page, "Lowest mean return of each 8 writers").images[0].get_array()
    assert np.flatnonzero(lowest[:, -1] < 5).tolist() == [700 // 8] and lowest[:, 0].min() > 5


@pytest.mark.parametrize("breaks", [False, True])
def test_a_broken_writer_is_told_from_chance(path, breaks):
    """Lengths are geometric, so that returns vary as much as they are large, and the rewards grow late in the run."""
    buf, rng = ReplayBuffer(path), np.random.default_rng(0)
    writer = buf.vector_writer(256)
    for t in range(600):
        reward = rng.normal(1, 0.1, 256) * (1 if t < 400 else 10)
        reward[77] *= not (breaks and t >= 400)
        writer.add(reward=reward, done=rng.random(256) < 0.05)
    assert [row[0] for row in rows(report(buf), "writer") if "Behind" in row[4]] == ["77"] * breaks


def test_a_fall_of_all_writers_is_blamed_on_none(path):
    buf, rng = ReplayBuffer(path), np.random.default_rng(0)
    writer = buf.vector_writer(3)
    for t in range(3000):
        writer.add(reward=rng.normal(100 * (t < 2980), 1, 3), done=np.ones(3, bool))
    assert [row[4] for row in rows(report(buf), "writer")] == [""] * 3


def test_no_whole_episode_is_live(path, charts):
    buf = ReplayBuffer(path, 50 * 1024)
    writer = buf.vector_writer(1024)
    for _ in range(60):
        writer.add(reward=np.where(np.arange(1024) == 700, 0.25, 1), done=np.zeros(1024, bool))
    page = report(buf)
    assert "No episode is whole" in page and "history=True" in page and "Return of parts of episodes" in page
    assert rows(page, "writer")[0][:3] == ["700", "50", "0.25"] and "return 12.5, 50 steps (a part of it)" in page


def test_success_by_label(path, charts):
    buf, k = ReplayBuffer(path.with_name(NASTY)), np.arange(3000)
    tasks = np.array(["fold", NASTY, ""], object)[k % 3]
    scenes = np.array([f"scene {n}" for n in np.minimum(k, 2000)], object)
    add_episodes(buf, k % 3 * 10, success=(k >= 1500) & (k % 3 < 2), task=tasks, scene=scenes, **{NASTY: k / 7})
    buf.label([0, 6], level=1234567)
    buf.add(obs=0, reward=1e6, terminated=False)  # an open episode has not failed
    page = report(buf)
    assert rows(page, "task") == [
        [r"<script>$x_{$\x1b[31m", "1,000", "50.0%", "10"],
        ["fold", "1,000", "50.0%", "0"],
        ["unset", "1,000", "0%", "20"],
    ]
    assert rows(page, "success") == [["false", "2,000", "12.5"], ["true", "1,000", "5"]]
    assert rows(page, "level")[0] == ["1234567", "2", "0%", "0"]
    assert len(rows(page, "scene")) == 10 and rows(page, "scene")[0][:2] == ["scene 2000", "1,000"]
    assert "commonest of 2,001 values" in page and len(page) < 20_000
    rate = chart(charts, page, "Success").lines[0].get_ydata()
    assert rate[0] == 0 and rate[-1] == pytest.approx(2 / 3)
    assert chart(charts, page, "Label &lt;script&gt;").lines[0].get_ydata()[-1] == 2999 / 7
    for text in (page, compare([buf, buf])):
        assert "<script>" not in text and "\x1b" not in text
    assert not [text for axes in charts for text in axes.figure.findobj(Text) if "script" in text.get_text()]


def test_runs_are_compared(tmp_path, charts):
    a, b, c = (ReplayBuffer(tmp_path / name / "replay", 20, history=name == "a") for name in "abc")
    for k in range(20):
        add_episodes(a, [k], success=k >= 10, task="fold")
    add_episodes(b, [3, 5, 100], task=[1, 1, 2], hidden=[False, False, True])
    a.attrs.update(seed=1, env="Toy")
    b.attrs.update(seed=2, env="Toy")
    c.attrs.update(env="Toy")
    page = compare([a, b, c])
    assert rows(page, "run") == [
        ["a/replay", "history", "40", "20", "0", "9.5", "18.5", "100%"],
        ["b/replay", "live steps", "6", "2", "1", "4", "5", "-"],
    ]
    lines = chart(charts, page, "Return").lines
    assert [line.get_ydata().tolist() for line in lines] == [list(range(20)), [3, 5]]
    assert [line.get_color() for line in lines] == re.findall(r'solid (#\w+)"></span>./replay', page)[:2]
    assert rows(page, "task") == [["1", "-", "4 (2)"], ["fold", "50.0%; 9.5 (20)", "-"]]
    assert rows(page, "note") == [["seed", "1", "2", "-"]] and "c/replay: There are no episodes" in page


def test_a_lag_is_measured_against_the_others_and_ends_with_a_recovery(path):
    buf, rng = ReplayBuffer(path), np.random.default_rng(0)
    writer = buf.vector_writer(2)
    for t in range(1000):
        writer.add(reward=rng.normal([100, 0 if 300 <= t < 500 else 100], 0.01), done=np.ones(2, bool))
    warning = re.search("<li>(.*?)</li>", html.unescape(report(buf)))[1]
    assert re.fullmatch(
        r"Writer 1: Behind from step 601 to step 999: a mean return of \S+ against the others' 100.", warning
    )


def test_a_writer_that_was_restarted_has_not_stopped(path):
    buf = ReplayBuffer(path, history=True)
    for count in (4, 3):
        with buf.vector_writer(count) as writer:
            for _ in range(50):
                writer.add(reward=np.ones(count), done=np.ones(count, bool))
    assert sum("stopped" in row[4] for row in rows(report(buf), "writer")) == 1


def test_a_history_that_began_late_says_so(path):
    with ReplayBuffer(path, 20) as buf:
        add_episodes(buf, range(50))
    buf = ReplayBuffer(path, history=True)
    assert all("lacks the first 80 steps" in page for page in (report(buf), compare([buf, buf])))
    assert "whole history" not in report(buf)


def test_the_best_episode_may_have_lost_its_first_steps(path):
    buf = ReplayBuffer(path, 10, history=True)
    buf.extend(obs=np.arange(34), reward=np.ones(34), done=np.isin(np.arange(34), [29, 33]))
    assert "Best: episode 0, return 30, 30 steps, of which the last 6 are live" in report(buf)


def test_each_agent_has_a_curve_and_integers_fill_their_bins_evenly(path, charts):
    buf, k = ReplayBuffer(path), np.arange(100)
    buf.extend(reward={"red": k * 1.0, "blue": k * -1.0}, done=np.ones(100, bool))
    page = report(buf)
    assert chart(charts, page, "Return of blue").lines[0].get_ydata()[-1] == -99
    assert {bar.get_height() for bar in chart(charts, page, "Values of reward/red").patches} == {2}


def test_the_cells_of_a_wide_table_carry_their_headings_for_a_phone():
    headings = [markup.line_key('a"<b>'), *"bcde"]
    found = re.findall('<td data-heading="([^"]*)">', markup.table(headings, [range(5)]))
    assert list(map(html.unescape, found)) == ['a"<b>', *"bcde"]
    assert "data-heading" not in markup.table(headings[:4], [range(4)])
