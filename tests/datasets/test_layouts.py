"""Plain arrays whose layout has to be worked out, and files that are sound but hard to read."""

import json
import sys

import h5py
import numpy as np
import pytest
import samples
import zarr

from mmreplay import import_dataset
from mmreplay.errors import ReplayWarning

from .checks import check, ends_of, refused
from .test_import import D4RL, diffusion_policy, write

pytestmark = pytest.mark.usefixtures("any_block_size")
ENDS = ["truncated", "terminated", "truncated"]
N = np.concatenate([samples.numbers(episode, length) for episode, length in enumerate(samples.LENGTHS)])
STEPS = {"obs": samples.obs(N), "actions": samples.action(N), "rewards": samples.reward(N)}
FIRST, LAST, TERMINAL = N % 100 == 0, np.diff(N, append=999) > 1, N == 104


@pytest.mark.parametrize("suffix", [".npz", ".h5"])
@pytest.mark.parametrize(
    ("signs", "ends", "options"),
    [
        ({"episode_starts": FIRST}, "cut short", {}),
        ({"is_first": FIRST, "is_last": LAST, "is_terminal": TERMINAL}, ENDS, {}),
        ({"terminals": TERMINAL, "dones": LAST}, ENDS, {}),
        ({"masks": 1.0 - TERMINAL, "dones_float": LAST * 1.0}, ENDS, {"rename": {"masks": "not_done"}}),
        ({"not_done": 1.0 - LAST[:, None]}, "terminated", {}),
        ({"episode_id": N // 100 + 5}, "finished", {}),
        (
            {"trial": N // 100, "terminals": TERMINAL},
            ["finished", "terminated", "finished"],
            {"episode_column": "trial"},
        ),
        ({"traj_lengths": samples.LENGTHS}, "cut short", {}),
        ({"episode_ends": np.cumsum(samples.LENGTHS)}, "cut short", {}),
        ({"game_over": LAST, "is_first": N % 2 == 0}, "terminated", {"ends": "game_over"}),
    ],
)
def test_each_sign_of_an_end(tmp_path, path, suffix, signs, ends, options):
    check(import_dataset(write(tmp_path / f"a{suffix}", STEPS | signs), path, **options), ends, final=False)


def test_an_unused_sign_is_pointed_out(tmp_path, path):
    with pytest.warns(ReplayWarning, match="'masks' may show where episodes end"):
        import_dataset(write(tmp_path / "a.npz", STEPS | {"masks": 1 - LAST}), path)
    refused(tmp_path / "a.npz", "ends= names 'over'", ends="over")
    refused(tmp_path / "a.npz", "episode_column= names 'run'", episode_column="run")
    refused(tmp_path / "a.npz", "does not number its episodes", episodes=[0])


def test_episodes_go_on_from_file_to_file_where_their_starts_are_marked(tmp_path, path):
    arrays = STEPS | {"is_first": FIRST, "is_last": LAST, "is_terminal": TERMINAL}
    for at in range(2):
        write(tmp_path / f"run/{at}.npz", {name: rows[6 * at : 6 * at + 6] for name, rows in arrays.items()})
    check(import_dataset(tmp_path / "run", path), ENDS, final=False)


def test_what_has_a_row_for_each_episode_becomes_a_label(tmp_path, path):
    file = write(tmp_path / "a.npz", STEPS | {"episode_ends": [3, 8, 12], "success": [False, True, False]})
    assert import_dataset(file, path).episodes()["success"].tolist() == [False, True, False]
    for at, value in enumerate([True, 0, 2**63 + 1]):
        write(
            tmp_path / f"run/{at}.npz",
            {"obs": np.ones(2), "score": value if at < 2 else 1, "seed": np.uint64(2**63 + at), "end": at},
        )
    table = import_dataset(tmp_path / "run", tmp_path / "b", capacity=4, split=2).episodes()
    assert table["score"].tolist() == [False, True] and table["source_end"].tolist() == [1, 2]
    assert table["seed"].tolist() == [str(2**63 + 1), str(2**63 + 2)]
    write(tmp_path / "run/3.npz", {"obs": np.ones(2), "score": "high"})
    refused(tmp_path / "run", "'high' for 'score', but an earlier one has a bool; exclude=")


def test_resets_in_the_next_observations(tmp_path, path):
    t = np.arange(3005 if sys.modules["mmreplay.bulk.blocks"].BLOCK_BYTES > 1 else 35)
    size = (len(t) - 5) // 3
    obs = t + 10_000.1 * ((t + size - 5) // size)
    arrays = {"observations": obs, "next_observations": (obs + 1).astype(np.float32), "terminals": t == 4}
    arrays["observations"] = np.where(t % size == 5, obs, np.roll(obs + 1, 1)) * (t > 0)
    buf = import_dataset(write(tmp_path / "a.h5", arrays), path)
    assert ends_of(buf) == [(5, "terminated"), (size, "truncated"), (size, "truncated"), (size, "cut short")]
    flagged = import_dataset(tmp_path / "a.h5", tmp_path / "b", ends="terminals")
    assert flagged.episodes()["length"].tolist() == [5, 3 * size]


def test_a_file_with_no_time_outs_gets_no_field_for_them(tmp_path, path):
    file = write(tmp_path / "a.h5", STEPS | {"next_obs": samples.obs(N + 1), "terminals": LAST})
    buf = import_dataset(file, path)
    check(buf, "terminated")
    assert "truncated" not in buf.schema


def test_flags_for_both_kinds_of_end_are_believed(tmp_path, path):
    arrays = STEPS | {"next_obs": samples.obs(N + 1 + (N == 101)), "terminals": TERMINAL, "timeouts": LAST & ~TERMINAL}
    with pytest.warns(ReplayWarning, match="not always the obs of the next row"):
        assert [end for _, end in ends_of(import_dataset(write(tmp_path / "a.h5", arrays), path))] == ENDS
    split = import_dataset(tmp_path / "a.h5", tmp_path / "b", ends=["terminals", "timeouts", "next_obs"])
    assert ends_of(split)[1:3] == [(2, "truncated"), (3, "terminated")]
    refused(write(tmp_path / "b.h5", STEPS), "has no next observations", ends="next_obs")


def test_done_at_the_time_limit_is_a_time_out(tmp_path, path):
    buf = import_dataset(STEPS | {"done": LAST}, path, episode_length=5)
    check(buf, ["terminated", "truncated", "terminated"], final=False)
    steps = [{"obs": 1, "done": k > 0, "info": {"TimeLimit.truncated": True} if k == 1 else {}} for k in range(3)]
    assert ends_of(import_dataset(steps, tmp_path / "b")) == [(2, "truncated"), (1, "terminated")]


def test_torchrls_group_of_next_values(path):
    flags = {"done": LAST[:, None], "terminated": TERMINAL[:, None]}
    after = {"observation": samples.obs(N + 1), "reward": STEPS["rewards"][:, None], **flags}
    rollout = {"observation": STEPS["obs"], "action": STEPS["actions"], "next": after}
    check(import_dataset(rollout | dict.fromkeys(flags, ~LAST[:, None] & False), path), ENDS)


@pytest.mark.parametrize("has_next", [False, True])
def test_the_reset_rows_of_a_vector_environment(tmp_path, path, has_next):
    n = np.concatenate([samples.numbers(episode, length + 1) for episode, length in enumerate(samples.LENGTHS)])[:-1]
    is_reset = np.isin(n, [3, 105])
    arrays = {"obs": samples.obs(n), "action": samples.action(n), "reward": samples.reward(n) * ~is_reset}
    arrays |= {"terminated": n == 104, "truncated": np.isin(n, [2, 203])}
    arrays |= {"next_obs": samples.obs(np.append(n[1:], 204))} if has_next else {}
    with pytest.warns(ReplayWarning, match="Pass alignment='reset-row'"):
        assert len(import_dataset(arrays, tmp_path / "kept")) == 14
    buf = import_dataset(arrays, path, alignment="reset-row")
    rows = buf.get(buf.ids)
    assert [end for _, end in ends_of(buf)] == ENDS and (rows["action"] == STEPS["actions"]).all()
    assert rows["next_obs"][:, 0].tolist() == [*(N + 1)[:-1], 203 + has_next]


@pytest.mark.parametrize("cursor", [{"pos": 8, "full": False}, {"pos": 5, "full": True}, {"ptr": 5, "size": 12}])
def test_the_arrays_of_a_ring_buffer(tmp_path, path, cursor):
    is_full = cursor.get("full", True)
    ring = {name: np.roll(rows, 5 * is_full, axis=0) for name, rows in (STEPS | {"terminals": LAST}).items()}
    buf = import_dataset(write(tmp_path / "a.npz", ring | cursor), path)
    check(buf, "terminated", final=False, episodes=range(2 + is_full))


def test_ends_that_do_not_fit_the_arrays(tmp_path):
    refused(write(tmp_path / "a.npz", STEPS | {"episode_ends": [2, 7, 11]}), "last episode ends at 11, expected 12")


def test_shuffled_steps_are_pointed_out(tmp_path, path):
    n = N[::-1]
    file = write(tmp_path / "a.h5", {"obs": n, "next_obs": n + 1, "terminals": n == 104})
    with pytest.warns(ReplayWarning, match="may not be in order.*ends="):
        import_dataset(file, path)


GRID = 100 * np.arange(4)[:, None] + np.arange(5)


def grid_arrays(n):
    return {"obs": samples.obs(n), "actions": samples.action(n), "rewards": samples.reward(n)}


@pytest.mark.parametrize("suffix", [".npz", ".h5"])
def test_an_axis_of_episodes(tmp_path, path, suffix):
    buf = import_dataset(write(tmp_path / f"a{suffix}", grid_arrays(GRID) | {"success": np.arange(4) == 2}), path)
    assert ends_of(buf) == [(5, "finished")] * 4 and buf.episodes()["success"].tolist() == [False, False, True, False]
    assert (buf.get(buf.ids)["reward"] == samples.reward(GRID.ravel())).all()
    longer = {"obs": samples.obs(100 * np.arange(4)[:, None] + np.arange(6)), "terminals": GRID == 104}
    buf = import_dataset(write(tmp_path / f"b{suffix}", grid_arrays(GRID) | longer), tmp_path / "b")
    assert (buf.get(buf.ids)["next_obs"] == samples.obs(GRID.ravel() + 1)).all() and ends_of(buf)[1] == (
        5,
        "terminated",
    )


@pytest.mark.parametrize("axes", ["env-step", "step-env"])
def test_an_axis_of_environments(tmp_path, path, axes):
    n = GRID if axes == "env-step" else GRID.T
    file = write(tmp_path / "a.npz", grid_arrays(n) | {"dones": n == 101, "episode_starts": n == 102})
    refused(file, "'dones' has the shape.*pass axes=")
    buf = import_dataset(file, path, axes=axes)
    assert buf.episodes()["length"].tolist() == [5, 2, 3, 5, 5]
    assert (buf.get(buf.ids)["action"] == samples.action(GRID.ravel())).all()


def test_padded_episodes(tmp_path, path):
    file = write(tmp_path / "a.npz", grid_arrays(GRID) | {"dones": (GRID > 100) & (GRID < 200)})
    with pytest.warns(ReplayWarning, match="taken for padding"):
        assert import_dataset(file, path, axes="episode-step").episodes()["length"].tolist() == [5, 2, 5, 5]


@pytest.mark.parametrize("sign", [{"lengths": [5, 2, 5, 1]}, {"valid": np.arange(5) < [[5], [2], [5], [1]]}])
def test_episodes_whose_padding_is_marked(tmp_path, path, sign):
    assert import_dataset(grid_arrays(GRID) | sign, path).episodes()["length"].tolist() == [5, 2, 5, 1]
    with pytest.warns(ReplayWarning, match="'mask' may mark padding"):
        import_dataset(grid_arrays(GRID) | {"mask": GRID % 100 < 2}, tmp_path / "b")


def test_arrays_of_an_array_for_each_episode(tmp_path, path):
    arrays = {name: np.fromiter(np.split(rows, [3, 8]), object) for name, rows in STEPS.items()}
    check(import_dataset(write(tmp_path / "a.npz", arrays), path), "finished", final=False)


def test_a_second_axis_that_may_be_of_agents_or_objectives(tmp_path, path):
    with pytest.warns(ReplayWarning, match="read as 5 episodes of 4 steps.*axes="):
        import_dataset(write(tmp_path / "a.npz", grid_arrays(GRID.T) | {"done": GRID.T < 0}), path)
    assert len(import_dataset(tmp_path / "a.npz", tmp_path / "a", axes="step", exclude="done")) == 5
    with pytest.warns(ReplayWarning, match="each row is read as one step.*axes="):
        buf = import_dataset(write(tmp_path / "b.npz", grid_arrays(GRID) | {"done": np.zeros(4)}), tmp_path / "b")
    assert len(buf) == 4
    with pytest.warns(ReplayWarning, match="read as 4 steps with several rewards"):
        import_dataset(write(tmp_path / "c.npz", {"obs": GRID, "reward": GRID}), tmp_path / "c")


def dreamer_file(file, action_leads, change=lambda rows: rows):
    episodes = [
        samples.dreamer_rows(e, n, action_leads=action_leads, terminates=e == 1) for e, n in enumerate(samples.LENGTHS)
    ]
    return write(file, change({name: np.concatenate([rows[name] for rows in episodes]) for name in episodes[0]}))


@pytest.mark.parametrize("action_leads", [False, True])
def test_blank_rows_show_the_alignment(tmp_path, path, action_leads):
    check(import_dataset(dreamer_file(tmp_path / "a.h5", action_leads), path), ENDS)


def test_dm_envs_step_types(tmp_path, path):
    def change(rows):
        types = {"step_type": 1 - rows.pop("is_first") + rows.pop("is_last"), "discount": 1.0 - rows.pop("is_terminal")}
        return rows | types

    check(import_dataset(dreamer_file(tmp_path / "a.h5", True, change), path), ENDS)


def test_an_alignment_that_the_rows_do_not_show(tmp_path, path):
    file = dreamer_file(tmp_path / "a.npz", False, lambda rows: rows | {"reward": rows["reward"] * 0})
    refused(file, "do not show which action they follow: pass alignment=")
    assert len(import_dataset(file, path, alignment="reward-before")) == 12

    def bare(rows):
        return {
            "obs": rows["observation"],
            "action": rows["action"],
            "reward": rows["reward"],
            "timeouts": rows["is_last"],
        }

    file = dreamer_file(tmp_path / "b.npz", True, bare)
    with pytest.warns(ReplayWarning, match="first row of each episode has an action of zeros.*alignment="):
        assert len(import_dataset(file, tmp_path / "b")) == 15
    check(import_dataset(file, tmp_path / "c", alignment="action-before"), "truncated")
    refused(write(tmp_path / "d.npz", STEPS | {"next_obs": N}), "has next observations", alignment="final-obs")
    with pytest.raises(ValueError, match="got alignment='late'"):
        import_dataset(file, tmp_path / "e", alignment="late")


def test_an_alignment_that_does_not_hold_for_later_episodes(tmp_path):
    rows = samples.dreamer_rows(0, 40, action_leads=True, terminates=False)
    rows["image"] = np.zeros((41, 200_000), np.uint8)  # which fills the first block
    write(tmp_path / "run/0.npz", rows)
    write(tmp_path / "run/1.npz", rows | {"action": rows["action"] + 1})
    refused(tmp_path / "run", "a later one has its action in the first row.*alignment=")


def test_a_time_limit_counts_steps_and_not_rows(tmp_path, path):
    file = write(tmp_path / "a.npz", {"obs": np.arange(8), "action": np.arange(8)})
    buf = import_dataset(file, path, alignment="final-obs", episode_length=3)
    assert ends_of(buf) == [(3, "truncated")] * 2 and buf.get(buf.ids)["next_obs"].tolist() == [1, 2, 3, 5, 6, 7]
    arrays = {"obs": np.arange(8), "over": np.arange(8) % 4 // 3 * 1.0}
    flagged = import_dataset(arrays, tmp_path / "b", alignment="final-obs", ends="over")
    assert flagged.get(flagged.ids)["over"].tolist() == [0, 0, 1] * 2


@pytest.mark.parametrize("link", ["hard", "soft", "group"])
def test_links_within_an_hdf5_file_are_followed(tmp_path, path, link):
    file = write(tmp_path / "a.h5", STEPS | {"infos/goal": LAST})
    with h5py.File(file, "a") as handle:
        handle["terminals"] = handle["infos/goal"] if link == "hard" else h5py.SoftLink("/infos/goal")
        handle["infos/loop"] = handle["infos"] if link == "group" else h5py.SoftLink("/infos")
        handle.attrs["env"] = "maze"
    buf = import_dataset(file, path)
    check(buf, "terminated", final=False)
    assert "infos/goal" in buf.schema and buf.attrs["env"] == "maze"


@pytest.mark.parametrize(
    ("link", "told"), [(h5py.ExternalLink("b.h5", "x"), "another file"), (h5py.SoftLink("/x"), "missing")]
)
def test_other_links_are_refused_by_name(tmp_path, path, link, told):
    file = write(tmp_path / "a.h5", D4RL | {"extra": link})
    refused(file, f"'extra' is a link to .*{told}.*exclude=")
    assert len(import_dataset(file, path, exclude="extra")) == 9


def test_a_virtual_dataset_needs_its_source(tmp_path, path):
    layout = h5py.VirtualLayout((9,), "f8")
    layout[:] = h5py.VirtualSource("b.h5", "x", (9,))
    with h5py.File(file := write(tmp_path / "a.h5", D4RL), "a") as handle:
        handle.create_virtual_dataset("extra", layout)
    refused(file, "'extra' takes its rows from 'x' in 'b.h5', which is missing.*exclude=")
    assert len(import_dataset(file, tmp_path / "rest", exclude="extra")) == 9
    write(tmp_path / "b.h5", {"y": np.ones(9)})
    refused(file, "which is missing")
    write(tmp_path / "b.h5", {"x": np.arange(9.0)})
    assert import_dataset(file, path).get(range(9))["extra"].tolist() == list(range(9))


def test_rows_that_were_never_written_give_a_warning(tmp_path, path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, rows in D4RL.items():
            file.create_dataset(name, (20, *rows.shape[1:]), rows.dtype, chunks=(4, *rows.shape[1:]))[:9] = rows
    with pytest.warns(ReplayWarning, match="some rows of 'actions' were never written"):
        import_dataset(tmp_path / "a.h5", path)
    with h5py.File(tmp_path / "a.h5", "a") as file:
        for dataset in file.values():
            dataset.resize(9, 0)
    assert len(import_dataset(tmp_path / "a.h5", tmp_path / "b")) == 9


def test_a_missing_compression_names_its_package(tmp_path, path, monkeypatch):
    monkeypatch.setitem(sys.modules, "hdf5plugin", None)
    monkeypatch.setitem(sys.modules, "imagecodecs.numcodecs", None)
    with h5py.File(file := write(tmp_path / "a.h5", D4RL), "a") as handle:
        handle.create_dataset("camera", (9, 2), np.uint8, compression=32999, allow_unknown_filter=True)
    refused(file, "'camera' is compressed with the HDF5 filter 32999.*hdf5plugin")
    assert len(import_dataset(file, path, exclude="camera")) == 9
    description = diffusion_policy(folder := tmp_path / "umi.zarr") / "data/state/.zarray"
    description.write_text(
        json.dumps(json.loads(description.read_text()) | {"compressor": {"id": "imagecodecs_jpegxl"}})
    )
    refused(folder, "'state' needs the codec 'imagecodecs_jpegxl'.*pip install imagecodecs")
    assert list(import_dataset(folder, tmp_path / "b", exclude="state").schema) == ["action"]
    description.write_text("{")
    refused(folder, "in state/.zarray, it is damaged")
    assert list(import_dataset(folder, tmp_path / "c", exclude="state").schema) == ["action"]


def test_diffusion_policys_other_metadata(tmp_path, path):
    group = zarr.open_group(diffusion_policy(tmp_path / "a.zarr"))
    group.create_array("meta/success", data=np.array([True, False, True]))
    group.create_array("meta/limits", data=np.ones(7))
    with pytest.warns(ReplayWarning, match="'limits' is left out"):
        assert import_dataset(tmp_path / "a.zarr", path).episodes()["success"].tolist() == [True, False, True]


@pytest.mark.parametrize("action_leads", [False, True])
@pytest.mark.parametrize("options", [{"rename": {"action": "u", "reward": "r"}}, {"join": {"u": "action"}}])
def test_an_action_under_another_name_is_still_aligned(tmp_path, path, action_leads, options):
    buf = import_dataset(dreamer_file(tmp_path / "a.h5", action_leads), path, **options)
    rows = buf.get(buf.ids)
    assert (rows["u"] == STEPS["actions"]).all() and "next_u" not in rows
    assert (rows["r" if "rename" in options else "reward"] == STEPS["rewards"]).all()


def test_numbered_columns_of_the_action_are_aligned(path):
    arrays = {"obs": [0, 1, 2], "action_0": [0, 5, 6], "action[1]": [0, 7, 8], "action_mask": [1, 2, 3]}
    rows = import_dataset(arrays, path, alignment="action-before").get(range(2))
    assert [rows[name].tolist() for name in arrays] == [[0, 1], [5, 6], [7, 8], [1, 2]]


def test_padding_may_come_first_but_not_between_steps(tmp_path, path):
    buf = import_dataset(grid_arrays(GRID) | {"attention_mask": np.arange(5) >= [[0], [3], [5], [4]]}, path)
    assert buf.get(buf.ids)["obs"][:, 0].tolist() == [0, 1, 2, 3, 4, 103, 104, 304]
    refused(write(tmp_path / "a.npz", grid_arrays(GRID) | {"valid": GRID != 102}), "'valid' is not set between")


def test_an_episode_is_padded_only_once_all_its_agents_are_done(path):
    is_last = np.stack([GRID == 102, GRID < 0], -1)
    assert len(import_dataset(grid_arrays(GRID) | {"is_last": is_last}, path, axes="episode-step")) == 20


def test_one_array_that_lacks_the_second_axis_is_pointed_out(path):
    with pytest.warns(ReplayWarning, match="read as 4 steps with several rewards each, since 'goal'.*exclude="):
        import_dataset(grid_arrays(GRID) | {"goal": np.ones((4, 3))}, path)


def test_a_flag_with_a_row_more_than_the_steps(tmp_path):
    file = write(tmp_path / "a.npz", {"obs": np.arange(4), "reward": np.ones(3), "dones": [0, 0, 0, 1]})
    refused(file, "'dones' has one row more than the steps.*rename=")


@pytest.mark.parametrize(("flag", "options"), [("is_last", {}), ("over", {"ends": "over"})])
def test_a_reset_row_follows_every_kind_of_end(tmp_path, path, flag, options):
    arrays = {"obs": np.arange(6), flag: np.arange(6) % 3 == 1}
    buf = import_dataset(arrays, path, alignment="reset-row", **options)
    assert buf.get(buf.ids)["next_obs"].tolist() == [1, 2, 4, 5]


def test_reset_rows_that_no_flag_shows(tmp_path):
    file = write(tmp_path / "a.npz", {"obs": np.arange(6), "episode": np.arange(6) // 3})
    refused(file, "alignment='reset-row', but it has no end flags", alignment="reset-row")
    file = write(tmp_path / "b.npz", {"obs": np.arange(6), "terminals": np.zeros(6)})
    refused(file, "reaches episode_length= with no end flag", alignment="reset-row", episode_length=2)


def test_an_episode_of_only_a_final_row_is_no_reset_row(path):
    arrays = {"obs": np.arange(7), "action": [1, 2, np.nan, np.nan, 3, 4, np.nan], "episode": [0, 0, 0, 1, 2, 2, 2]}
    buf = import_dataset(arrays | {"terminals": np.arange(7) == 2}, path, episode_column="episode")
    rows = buf.get(buf.ids)
    assert rows["action"].tolist() == [1, 2, 3, 4] and rows["next_obs"].tolist() == [1, 2, 5, 6]
