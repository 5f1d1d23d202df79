"""Importing with the command, and its dry run."""

import os

import pytest
import samples

from mmreplay import ReplayBuffer

from .conftest import NASTY


def test_a_dry_run_says_what_it_found_and_writes_nothing(command, tmp_path):
    samples.dreamer(tmp_path / "replay", "drq")
    text = " ".join(command("import", "replay", "out", "--dry-run", "--rename", f"observation={NASTY}").split())
    assert "replay: dreamer" in text and "[31m observation float32 (2,) raw" in text and "<script>" in text
    plan = command("import", "replay", "--dry-run", "--json", "--encode", "obs=zstd")
    fields = {one["field"]: (one["from"], one["stored"]) for one in plan["fields"]}
    assert fields["action"] == ("action (next row)", "raw") and fields["obs"] == ("observation", "zstd")
    assert plan["alignment"].startswith("action-before") and plan["ends"] == "at the end of each file"
    assert os.listdir(tmp_path) == ["replay"]


def test_the_options_for_a_table(command, tmp_path):
    samples.table().rename(columns={"episode": "trial"}).to_csv(tmp_path / "log.csv", index=False)
    flags = ["--join", "obs=obs_*", "--join", "action=action_0,action_1", "--episode-column", "trial"]
    text = command("import", "log.csv", "--dry-run", *flags, "--exclude", "done")
    assert "obs_0, obs_1" in text and "where 'trial' changes" in text and "Left out: done" in text
    assert command("import", "log.csv", "out", *flags, "--json")["steps"] == 12
    assert ReplayBuffer(tmp_path / "out").episodes()["length"].tolist() == [3, 5, 4]


def test_flags_may_stand_between_the_source_and_the_output(command, tmp_path):
    samples.imitation(tmp_path / "a.npz")
    assert command("import", "a.npz", "--format", "imitation", "--json", "out")["steps"] == 12


def test_lerobot_in_and_out(command, tmp_path):
    max(samples.lerobot(tmp_path / "set", 2).glob("data/*/*")).unlink()
    assert "with --episodes: 0-1" in command("import", "set", "out", status=2)
    assert command("import", "set", "out", "--episodes", "0-1", "--json")["steps"] == 8
    command("export", "out", "again", "--format", "lerobot", "--fps", "50", "--where", "success")
    assert '"fps": 50' in (tmp_path / "again/meta/info.json").read_text()


@pytest.mark.parametrize(
    ("flags", "told"), [([], "name the OUTPUT"), (["--episodes", "5-2"], "rising ranges"), (["--join", "a"], "FIELD=")]
)
def test_slips(command, flags, told):
    assert told in command("import", "set", *flags, status=2)


def test_join_twice_for_one_field(command, tmp_path):
    samples.table().to_csv(tmp_path / "log.csv", index=False)
    command("import", "log.csv", "out", "--join", "obs=obs_1", "--join", "obs=obs_0")
    assert ReplayBuffer(tmp_path / "out").get(1)["obs"].tolist() == [-1, 1]
