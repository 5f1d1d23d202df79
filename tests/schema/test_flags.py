"""Which fields end episodes, and how."""

import json

import numpy as np
import pytest

from mmreplay import Field, NStep, ReplayBuffer, copy, errors, export_dataset, import_dataset
from mmreplay.errors import ReplayWarning


def add_each(buf, steps):
    count = len(steps["obs"])
    for at in range(count):
        buf.add(row_of(steps, at))


def row_of(tree, at):
    return {name: row_of(value, at) if isinstance(value, dict) else value[at] for name, value in tree.items()}


@pytest.fixture(params=[add_each, ReplayBuffer.extend], ids=["add", "extend"])
def make(request, path):
    """Makes a store of these flags, with rewards of 1, and with `obs` and `next_obs` that count the steps."""

    def make(flags, count=6, **options):
        buf = ReplayBuffer(path, **options)
        request.param(
            buf, {"obs": np.arange(count), "next_obs": np.arange(count) + 1, "reward": np.ones(count), **flags}
        )
        return buf

    return make


def at(*ids, dtype=bool, count=6):
    return np.isin(np.arange(count), ids).astype(dtype)


def episodes(buf):
    table = buf.episodes()
    return list(zip(table["length"].tolist(), table["end"].tolist(), strict=True))


def n_steps(buf, n=3, **options):
    batch = buf.get(buf.ids, view=NStep(n, 1.0, **options))
    return batch["reward"].tolist(), batch.discount.tolist()


def requires(buf):
    return json.loads((buf.path / "_mmreplay/control/meta.json").read_text()).get("requires", [])


@pytest.mark.parametrize("dtype", [bool, np.float32, np.int64])
@pytest.mark.parametrize("name", ["done", "dones", "terminal", "Terminals", "is_last", "is_terminal", "terminations"])
def test_a_usual_name_ends_episodes_in_format_1(make, name, dtype):
    buf = make({name: at(2, 5, dtype=dtype)})
    assert buf.ends == (name,) and episodes(buf) == [(3, "terminated")] * 2 and requires(buf) == []
    assert n_steps(buf) == ([3, 2, 1] * 2, [0] * 6)


@pytest.mark.parametrize(
    ("flags", "features"),
    [
        ({"terminals": at(2), "timeouts": at(5)}, ["time-outs"]),
        ({"dones": at(2, 5), "time_outs": at(5)}, ["time-outs"]),
        ({"is_last": at(2, 5), "is_terminal": at(2)}, ["time-outs"]),
        ({"terminations": at(2), "truncations": at(2, 5)}, ["time-outs"]),
        ({"dones": at(2, 5), "truncated": at(5)}, []),
        ({"terminated": at(2), "timeout": at(5)}, []),
    ],
    ids=lambda value: "+".join(value),
)
def test_time_outs_are_told_from_terminations(make, flags, features):
    buf = make(flags)
    assert episodes(buf) == [(3, "terminated"), (3, "truncated")] and requires(buf) == features
    assert n_steps(buf) == ([3, 2, 1] * 2, [0, 0, 0, 1, 1, 1])


def test_nested_ends_are_read_by_the_last_part_of_their_names(make):
    flags = {"done": at(2, 5), "terminated": at(2), "truncated": at(5)}
    buf = make({"next": flags}, ends=[f"next/{name}" for name in flags])
    assert episodes(buf) == [(3, "terminated"), (3, "truncated")] and requires(buf) == []
    assert n_steps(buf)[1] == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"mask": 1 - at(2, dtype=float)}, "mask"),
        ({"is_first": at(0, 3)}, "is_first"),
        ({"next": {"done": at(2)}}, "next/done"),
        ({"timeout": np.full(6, 30.0)}, "timeout"),
        ({"terminal": np.array(list("abcdef"), object)}, "terminal"),
        ({"done": {"why": np.array(list("abcdef"), object)}}, "done"),
        ({"terminated": at(), "info": {"TimeLimit.truncated": at(2)}}, "info/TimeLimit.truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_field_that_looks_like_an_end_and_is_not_used_warns_once(make, flags, named):
    with pytest.warns(ReplayWarning, match=rf"\['{named}'\] seem.*ends=") as caught:
        buf = make(flags)
    assert len(caught) == 1 and caught[0].filename != ReplayBuffer.add.__code__.co_filename
    assert episodes(buf) == [(6, "open")]


@pytest.mark.parametrize(
    ("flags", "ends"), [({"mask": at(2)}, ()), ({"mask": at(2), "done": at()}, None), ({"mask": np.ones((6, 4))}, None)]
)
def test_no_warning_where_the_ends_are_settled(make, flags, ends):
    assert episodes(make(flags, ends=ends)) == [(6, "open")]


@pytest.mark.parametrize("n", [3, 1000])
@pytest.mark.parametrize("dtype", [bool, float])
def test_n_steps_stop_at_a_flag_that_is_not_among_the_ends(make, n, dtype):
    buf = make({"dones": at(4, 290, dtype=dtype, count=300)}, count=300, ends=())
    rewards, discounts = n_steps(buf, n, terminal="dones")
    lasts = [4] * 5 + [290] * 286 + [299] * 9
    assert rewards == [min(n, last - i + 1) for i, last in enumerate(lasts)]
    assert discounts == [float(last == 299 or last - i >= n) for i, last in enumerate(lasts)]
    if dtype is bool:
        assert n_steps(buf, n) == (rewards, discounts)
    else:
        with pytest.warns(ReplayWarning, match=r"\['dones'\].*terminal="):
            n_steps(buf, n)


def test_n_steps_stop_at_a_flag_that_was_set_later(make):
    buf = make({"done": at()}, schema={"done": Field(mutable=True)})
    buf.update([1], done=[True])
    assert n_steps(buf) == ([2, 1, 3, 3, 2, 1], [0, 0, 1, 1, 1, 1])


def test_nan_ends_nothing(make):
    terminated = np.tile([np.nan, 0, 0, -0.0, 1], 3)
    with pytest.warns(ReplayWarning, match="'terminated'.*NaN") as caught:
        buf = make({"terminated": terminated}, count=15)
    assert len(caught) == 1 and episodes(buf) == [(5, "terminated")] * 3
    assert n_steps(buf, 1)[1] == [1, 1, 1, 1, 0] * 3


AGENTS = {
    "group": lambda red, blue: {"red": red, "blue": blue},
    "array": lambda red, blue: np.stack([red, blue], axis=1),
    "column": lambda red, blue: np.stack([red, blue], axis=1)[..., None].astype(np.float32),
}


@pytest.mark.parametrize("form", AGENTS)
def test_an_episode_ends_when_every_agent_has_ended(make, form):
    both = AGENTS[form]
    buf = make({"terminated": both(at(1, 2, 4, 5), at(2)), "truncated": both(at(), at(5))})
    assert buf.ends == ("terminated", "truncated") and requires(buf) == ["agents"]
    assert episodes(buf) == [(3, "terminated"), (3, "truncated")]
    assert n_steps(buf) == ([3, 2, 1] * 2, [0, 0, 0, 1, 1, 1])


def test_one_flag_can_count_for_all_agents(make):
    buf = make({"terminated": AGENTS["group"](at(0, 1), at(1)), "truncated": at(5)})
    assert episodes(buf) == [(2, "terminated"), (4, "truncated")]


def test_agents_that_are_named_one_by_one_each_end_the_episode(make):
    buf = make({"done": AGENTS["group"](at(1), at(5))}, ends=["done/red", "done/blue"])
    assert [length for length, _ in episodes(buf)] == [2, 4] and requires(buf) == []


@pytest.mark.parametrize("form", ["group", "array"])
def test_ends_over_agents_survive_copies_and_exports(path, form):
    buf = ReplayBuffer(path)
    buf.extend(obs=np.arange(6.0), action=at(), reward=np.ones(6), terminated=AGENTS[form](at(1, 2, 5), at(2, 5)))
    results = [copy(buf, path.with_name("copy")), copy(buf, path.with_name("salvaged"), salvage=True)]
    for suffix in ("parquet", "npz"):
        export_dataset(buf, file := path.with_name(f"steps.{suffix}"))
        results.append(import_dataset(file, path.with_name(suffix)))
    for result in results:
        assert result.ends == ("terminated",) and episodes(result) == [(3, "terminated")] * 2
    assert copy(buf, path.with_name("renamed"), rename={"terminated": "over"}).ends == ("over",)
    for format in ("d4rl", "minari"):
        with pytest.raises(errors.DatasetError, match="'terminated' has a value for each agent"):
            export_dataset(buf, path.with_name("refused-v0"), format)


def test_an_export_keeps_time_outs_of_another_name(path):
    buf = ReplayBuffer(path)
    buf.extend(obs=np.arange(6.0), action=at(), reward=np.ones(6), is_last=at(2, 5), is_terminal=at(2))
    export_dataset(buf, file := path.with_name("steps.hdf5"))
    assert episodes(import_dataset(file, path.with_name("again"))) == [(3, "terminated"), (3, "truncated")]


def test_copy_splits_episodes_at_new_ends(path):
    buf = ReplayBuffer(path, capacity=11, ends=())
    vector = buf.vector_writer(2)
    for t in range(6):
        vector.add(n=[t, t + 10], dones=[t % 3 == 2, t % 2 == 1])
    mended = copy(buf, path.with_name("mended"), ends="dones")
    table = mended.episodes()
    found = [mended.episode(first)["n"].tolist() for first in table["first_id"]]
    assert sorted(found) == [[1, 2], [3, 4, 5], [10, 11], [12, 13], [14, 15]] and set(table["end"]) == {"terminated"}
    assert table["expired"].tolist() == [steps == [1, 2] for steps in found]


def test_copy_joins_the_episodes_that_a_wrong_flag_has_parted(path):
    buf = ReplayBuffer(path)
    vector = buf.vector_writer(2)
    for t in range(6):
        vector.add(n=[t, t + 10], done=[t % 3 != 2, t != 1])  # really a mask
        if t == 1:
            vector.end_episode()
    mended = copy(buf, path.with_name("mended"), derive={"done": lambda batch: ~batch["done"]}, ends="done")
    found = [mended.episode(first)["n"].tolist() for first in mended.episodes()["first_id"]]
    assert found == [[0, 1, 2], [10, 11], [12, 13, 14, 15], [3, 4, 5]]
    with pytest.raises(errors.SchemaError, match="'nothing' ends episodes.*no such field"):
        copy(buf, path.with_name("refused"), ends="nothing")
    assert not path.with_name("refused").exists()


@pytest.mark.parametrize("name", ["not_done", "masks", "discount"])
def test_a_mask_beside_done_is_not_overlooked(make, name):
    buf = make({"done": at(2, 5), name: 1.0 - at(2)})  # the second episode runs out of time
    with pytest.warns(ReplayWarning, match=f"every end .* for a termination, though \\['{name}'\\]"):
        batch = buf.get(buf.ids, view=NStep(3, 1.0))
    assert batch[name].tolist() == [0, 0, 0, 1, 1, 1]
    batch = buf.get(buf.ids, view=NStep(3, 1.0, terminal=name))
    assert (batch["reward"].tolist(), batch.discount.tolist()) == ([3, 2, 1] * 2, [0, 0, 0, 1, 1, 1])
    assert not buf.get(buf.ids, view=NStep(3, terminal="done")).discount.any()


def test_the_time_limit_in_the_info_is_a_time_out(make):
    buf = make({"done": at(2, 5), "info": {"TimeLimit.truncated": at(5)}})
    assert episodes(buf) == [(3, "terminated"), (3, "truncated")]
    assert buf.get([0, 3], view=NStep(3, 1.0)).discount.tolist() == [0, 1]


def test_only_fields_at_the_top_are_taken_for_flags_and_next_states(make):
    t = np.arange(6)
    buf = make({"terminated": at(5), "truncated": at(), "new_state": t, "dw": t, "extra": {"mask": t, "d": t}})
    batch = buf.get(0, view=NStep(3))
    assert (batch["new_state"], batch["dw"], batch["extra"]["mask"], batch["extra"]["d"]) == (2, 2, 0, 0)


@pytest.mark.parametrize(
    ("flags", "ends", "message"),
    [
        ({"next_done": at(2)}, None, "'next_done'.* no field ends"),
        ({"done": at(3), "next_done": at(2)}, None, "'next_done'.* only \\['done'\\]"),
        ({"done": at(3), "next": {"done": at(2)}}, None, "'next/done'.* only \\['done'\\]"),
        ({"mask": ~at(2)}, ["mask"], "If they are masks"),
    ],
)
def test_ends_that_are_probably_wrong_get_a_warning(make, flags, ends, message):
    with pytest.warns(ReplayWarning, match=message):
        make(flags, ends=ends)


@pytest.mark.parametrize(
    ("flags", "ends", "message"),
    [
        ({"term": at(2), "trunc": at(5)}, ["term", "trunc"], "though \\['term', 'trunc'\\]"),
        ({"done": at(2, 5), "mask": ~at(2)}, None, "though \\['mask'\\]"),
        ({"over": at(5), "terminated": at(2, 5)}, ["over"], "set within some episodes"),
    ],
)
def test_an_export_warns_of_flags_that_it_may_change(make, tmp_path, flags, ends, message):
    with pytest.warns(ReplayWarning, match=message):
        export_dataset(make({"action": np.arange(6), **flags}, ends=ends), tmp_path / "out.h5")


@pytest.mark.parametrize("format", ["d4rl", "minari"])
@pytest.mark.parametrize("names", [("terminals", "timeouts"), ("terminations", "truncations")])
def test_flags_with_the_names_of_a_format_are_exported_to_it(make, tmp_path, format, names):
    buf = make({"action": np.arange(6), names[0]: at(2), names[1]: at(5)})
    back = import_dataset(export_dataset(buf, tmp_path / "out-v0", format=format), tmp_path / "back")
    assert episodes(back) == [(3, "terminated"), (3, "truncated")]


def test_a_key_that_cannot_be_a_name_is_reported_with_its_group(path):
    with pytest.raises(errors.SchemaError, match="in the group 'terminateds', .*'__all__' is reserved; rename"):
        ReplayBuffer(path).add(terminateds={"a": False, "__all__": False})
