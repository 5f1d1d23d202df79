import json
import os
import re
import signal
import subprocess

import av
import numpy as np
import pytest
from PIL import Image

from mmreplay import Field, ReplayBuffer
from mmreplay.cli.messages import with_flags

from ..helpers import SCHEMAS, chunk_file, contents, flip, python, steps, until
from .conftest import COMMAND, NASTY


def interruptible(*args, **options):
    """Starts the command. In a shell's background job, it would inherit an ignored SIGINT."""
    return subprocess.Popen(
        [*COMMAND, *args], preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **options
    )


@pytest.fixture
def run(command, path):
    """Runs the command beside a store of 6 episodes of 5 steps, in which episode `k` returns `5 k`."""
    with ReplayBuffer(path, 100, 8, schema={"obs": Field(pool="p", stack_axis=0, codec="zstd")}) as buf:
        for t in range(30):
            obs, odd = np.full((2, 12, 16), t * 8, np.uint8), np.nan if t == 7 else 1.0
            buf.add({NASTY: odd}, obs=obs, action=t % 3, reward=t // 5, terminated=t % 5 == 4, text=NASTY)
        buf.attrs[NASTY] = NASTY
    return command


def test_looking(run, path):
    before = contents(path)
    info = run("info", "store", "--json")
    assert [info[key] for key in ("start", "stop", "capacity", "split")] == [0, 30, 100, 8]
    assert info["fields"]["obs"]["bytes"] > 0 and info["pools"]["p"]["bytes"] > 0 and info["attrs"] == {NASTY: NASTY}
    assert "30 of 100 steps" in (text := run("info", "store")) and "<script>[bold]" in text
    assert [row["return"] for row in run("episodes", "store", "--json")] == [0, 5, 10, 15, 20, 25]
    assert re.search(r"25 +29 +5 +25 +terminated", run("episodes", "store", "--sort", "return", "--tail", "1"))
    stats = run("stats", "store", "--json", "--quantiles", "100%,0.25")
    assert stats[NASTY]["nan_ids"] == [7] and stats["reward"]["quantile_levels"] == [0.25, 1]
    assert stats["reward"]["quantiles"] == [1, 5]
    text = run("stats", "store")
    assert re.search(r"min +1% +50% +99% +max", text) and re.search(r"action +1 +\S+ +0 +0 +1 +2 +2 ", text)
    assert "not exact" not in text
    assert "30 steps are sound" in run("verify", "store") and contents(path) == before


def test_damage(run, path):
    flip(chunk_file(path, "action", 0), 8)
    chunk_file(path, "reward", 3).unlink()
    assert re.search(r"id 1: .*\n.*ids 24-29 of field 'reward'", run("verify", "store", status=1, own_process=True))
    assert run("verify", "store", "--json", status=1)["damage"][1]["field"] == "reward"
    assert "Left out 15 steps" in run("copy", "store", "sound", "--salvage")
    run("report", "store", "-o", "run.html")
    assert "Damaged: id 1" in path.with_name("run.html").read_text()


def test_a_fragment_passes_no_least_return(run, path):
    with ReplayBuffer(path.with_name("ring"), 250) as buf:
        buf.extend(reward=-np.ones(500), done=np.arange(500) % 100 == 99)
    assert run("copy", "ring", "good", "--min-return=-60", "--json")["steps"] == 0
    assert run("copy", "ring", "all", "--min-return=-100", "--json")["steps"] == 200


@pytest.mark.parametrize("line", ["report store -o s3://b/x.html", "play store -o s3://b/x.gif", "copy store s3://b"])
def test_a_url_is_no_output(run, path, line):
    assert "on this machine" in run(*line.split(), status=2) and not list(path.parent.glob("s3*"))


def test_moving(run, path):
    assert run("snapshot", "store", "saved", "--json")["steps"] == 30
    assert "--force" in run("snapshot", "store", "saved", status=2, own_process=True)
    run("snapshot", "store", "saved", "--force")
    run(
        "copy", "store", "good", "--min-return", "20", "--rename", "text=note", "--encode", "obs=lz4", "--capacity", "0"
    )
    good = ReplayBuffer(path.with_name("good"), mode="r")
    assert (len(good), good.capacity, good.schema["obs"].codec, good.get(0)["note"]) == (10, None, "lz4", NASTY)
    assert run("merge", "store", "good", "-o", "both", "--fields", "obs,terminated", "--json")["steps"] == 40
    run("export", "store", "a.npz")
    assert "--force" in run("export", "store", "a.npz", status=2)
    run("import", "a.npz", "back", "--encode", "obs=pool:0+zstd", own_process=True)
    assert ReplayBuffer(path.with_name("back"), mode="r").schema["obs"].stack_axis == 0


def test_a_forgotten_output_replaces_no_source(run, path):
    assert run("merge", "store", "store", "twice", "--json")["steps"] == 60
    before = contents(path.with_name("twice"))
    assert "with -o" in run("merge", "store", "twice", "--force", status=2)
    assert contents(path.with_name("twice")) == before


def test_min_return_needs_a_reward(run):
    run("copy", "store", "bare", "--fields", "action", warns=True)
    assert "named reward" in run("copy", "bare", "good", "--min-return", "1", status=2)


def test_report_and_play(run, tmp_path):
    run("report", "store", "-o", "run.html", own_process=True)
    page = (tmp_path / "run.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;" in page and not re.search(r"https?:|\x1b", page)
    assert "Best: episode 25" in page and "1 NaN values, first at the ids [7]" in page and page.count("<img") == 15
    run("play", "store", "--episode", "best", "-o", "best.gif", "--fps", "0.001")
    run("play", "store", "--episode", "7", "--field", "action", "-o", "chart.gif")
    with Image.open(tmp_path / "best.gif") as best, Image.open(tmp_path / "chart.gif") as chart:
        assert best.n_frames == chart.n_frames == 5 and best.convert("L").getpixel((0, 0)) == 25 * 8


def test_a_video_of_chosen_fields(run, tmp_path):
    facts = run("play", "store", "--episode", "worst", "--field", "obs,reward", "--fps", "60", "-o", "a.mp4", "--json")
    assert facts == {"path": "a.mp4", "episode": 0, "frames": 5, "fields": ["obs", "reward"]}
    with av.open(str(tmp_path / "a.mp4")) as video:
        assert (video.streams[0].frames, video.streams[0].average_rate) == (5, 60)
        width = video.streams[0].codec_context.width
        assert width == 280 // 12 * 16 + 480  # the camera is enlarged towards the chart's height


def test_every_kind_of_field(run, tmp_path):
    with ReplayBuffer(tmp_path / "media", schema={**SCHEMAS["media"], "action": Field((None,))}) as buf:
        buf.extend(steps(range(25), "media"), action=[range(n % 3 + 1) for n in range(25)])
    assert re.search(r"camera .*jpeg 100", run("info", "media")) and "tokens" in run("stats", "media", "--json")
    run("report", "media", "-o", "run.html")
    page = (tmp_path / "run.html").read_text()
    assert "Values of action" in page and "int32 (None, 2)" in page and 'alt="film"' in page
    for field in ("camera", "tokens"):
        run("play", "media", "--episode", "0", "--field", field, "-o", f"{field}.gif")
        with Image.open(tmp_path / f"{field}.gif") as animation:
            assert animation.n_frames == 11
    run("copy", "store", "lossy", "--encode", "obs=pool:0+jpeg:70")
    assert run("info", "lossy", "--json")["fields"]["obs"]["quality"] == 70


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "required"),
        (["info", "nothing"], "no store at"),
        (["info", "lr=1,split=train/capacity=10"], "/lr=1,split=train/capacity=10"),
        (["stats", "store", "--fields", "format=None"], "unknown field 'format=None'"),
        (["info", "two  spaces"], "two  spaces"),
        (["info", "."], "expected a mmreplay store"),
        (["stats", "store", "--fields", "typo"], "unknown field 'typo'"),
        (["copy", "store", "b", "--encode", "obs=gzip"], "expected FIELDS="),
        (["copy", "store", "store", "--force"], "neither holds"),
        (["export", "store", "a.csv"], "no --format"),
        (["copy", "store", "b", "--encode", "zstd"], "expected FIELDS="),
        (["copy", "store", "b", "--rename", "obs=a,text=b"], "a --rename for each"),
        (["copy", "store", "b", "--episodes", "0-5"], "joined by commas"),
        (["copy", "store", "b", "--split", "0"], "--split 0"),
        (["episodes", "store", "--head", "1", "--tail", "1"], "only one of"),
        (["report", "store", "-o", "run.pdf"], ".html"),
        (["play", "store", "--episode", "first"], "best, worst or last"),
        (["play", "store", "--episode", "99"], "id 99"),
    ],
)
def test_a_mistake_is_one_line(run, tmp_path, args, message):
    assert message in run(*args, status=2) and os.listdir(tmp_path) == ["store"]


def test_watch(path):
    buf = ReplayBuffer(path)
    with interruptible("info", path, "--watch", "--json", "--interval", "0.1", stdout=subprocess.PIPE) as watch:
        assert json.loads(watch.stdout.readline())["steps_per_second"] == 0
        buf.extend(x=np.arange(100))
        assert next(facts for line in watch.stdout if (facts := json.loads(line))["stop"])["steps_per_second"] > 0
        watch.send_signal(signal.SIGINT)
        watch.stdout.read()  # closing the pipe first could end it another way
    assert watch.returncode == 0


def test_ctrl_c_leaves_no_half_output(tmp_path, path):
    with ReplayBuffer(path) as buf:
        buf.extend(x=np.arange(200_000))
    with interruptible("copy", path, tmp_path / "b", "--split", "10", stderr=subprocess.PIPE) as copy:
        until(lambda: list(tmp_path.glob(".b.*/new/x/c.5")))
        copy.send_signal(signal.SIGINT)
        assert copy.stderr.read() == b""
    assert copy.returncode == 130 and os.listdir(tmp_path) == ["store"]


def test_a_ctrl_c_that_lands_in_a_finalizer_is_not_lost():
    code = """
        import signal, sys, time
        from mmreplay.cli import inspecting, main

        class Hit:
            def __del__(self):
                raise KeyboardInterrupt

        def info(args):
            Hit()
            time.sleep(60)

        inspecting.info, sys.argv = info, ["mmreplay", "info", "a"]
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            main.main()
        except SystemExit as end:
            print(end.code)
    """
    assert python(code) == "130\n"


def test_several_rewards_wrong_ends_and_a_terminal_without_accents(run, tmp_path, monkeypatch):
    with ReplayBuffer(tmp_path / "agents", ends=()) as buf:
        buf.extend(obs=np.arange(4.0), reward=[[1.0, t] for t in range(4)], dones=[0, 1, 0, 1])
        buf.attrs["who"] = "Zoë"
    run("copy", "agents", "mended", "--ends", "dones")
    found = run("episodes", "mended", "--json")
    assert [(row["return"], row["return/1"]) for row in found] == [(3, 1), (7, 5)]
    assert run("copy", "mended", "best", "--min-return", "4", "--json")["steps"] == 2
    run("report", "mended")
    assert "Best" in (tmp_path / "report.html").read_text()
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert "Zo\\xeb" in run("info", "agents", own_process=True)


@pytest.mark.parametrize(
    ("message", "reworded"),
    [
        ("rename= or exclude=, then (format=); see fields=.", "--rename or --exclude, then (--format); see --fields."),
        ("got split=0 and fps=.5 and axes='step'", "got --split 0 and --fps .5 and --axes 'step'"),
        ("pass exclude=['a'] or exclude=['a', 'b']", "pass --exclude 'a' or --exclude"),
        ("trust=True loads it, or rename={'a': 'b'} does", "--trust loads it, or --rename does"),
    ],
)
def test_keywords_become_flags(message, reworded):
    assert with_flags(message) == reworded
