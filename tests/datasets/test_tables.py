import datetime
import decimal
import gzip
import tempfile

import av
import duckdb
import numpy as np
import pandas
import polars
import pyarrow
import pyarrow.compute
import pyarrow.feather
import pyarrow.parquet
import pytest
import samples

from mmreplay import Field, import_dataset
from mmreplay.errors import DatasetError, ReplayWarning

from ..helpers import assert_same
from .checks import assert_frames, check, ends_of, refused

JOIN = {"obs": "obs_*", "action": ["action_0", "action_1"]}
ENDS = ["finished", "terminated", "finished"]
TABLE = samples.table()
CLEAN = TABLE.to_csv(index=False)
HEADER, *LINES = CLEAN.splitlines(keepends=True)
EUROPEAN = TABLE.to_csv(index=False, sep=";", decimal=",")


def with_lists():
    n = TABLE["obs_0"].to_numpy()
    return TABLE[["episode", "reward", "done"]].assign(obs=list(samples.obs(n)), action=samples.action(n).tolist())


class Dataset:
    """What the import uses of a dataset of Hugging Face."""

    def with_format(self, name):
        assert name == "arrow"
        return self

    def iter(self, batch_size):
        table = pyarrow.table(with_lists())
        return (table[lo : lo + 5] for lo in range(0, 12, 5))


@pytest.mark.usefixtures("any_block_size")
@pytest.mark.parametrize(
    "make",
    [
        lambda table: table.set_axis(range(50, 26, -2)),
        pyarrow.table,
        polars.from_pandas,
        lambda table: polars.from_pandas(table).lazy(),
        lambda table: duckdb.connect().from_arrow(pyarrow.table(table)),
        lambda table: Dataset(),
    ],
)
def test_tables_in_memory(path, make):
    check(import_dataset(make(with_lists()), path), ENDS, final=False)


@pytest.mark.usefixtures("any_block_size")
@pytest.mark.parametrize("form", ["file", "feather", "stream", "shards", "episodes", "hive", "steps"])
def test_files_and_folders(tmp_path, path, form):
    table, folder = with_lists(), tmp_path / "set"
    folder.mkdir()
    if form == "file":
        table.to_parquet(folder / "a.parquet")
    elif form == "feather":
        table.to_feather(folder / "a.feather")
    elif form == "stream":
        with pyarrow.ipc.new_stream(folder / "data-00000-of-00001.arrow", pyarrow.table(table).schema) as writer:
            writer.write(pyarrow.table(table))
        (folder / "cache-1.arrow").write_bytes(b"")
        (folder / "state.json").write_text('{"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}')
    elif form == "hive":
        table.to_parquet(folder, partition_cols=["episode"])
    elif form == "episodes":
        for episode, rows in table.groupby("episode"):
            rows.drop(columns="episode").to_parquet(folder / f"run {episode + 8}.parquet")
    else:
        table["step"] = table.groupby("episode").cumcount()
        for at, name in enumerate(["part-9", "part-10"] if form == "shards" else "ab"):
            table[6 * at : 6 * at + 6].drop(columns=["step"] * (form == "shards")).to_parquet(
                folder / f"{name}.parquet"
            )
    ends = ["cut short", "terminated", "cut short"] if form == "episodes" else ENDS
    check(import_dataset(folder, path), ends, final=False)


def test_an_episode_that_may_go_on_in_the_next_file(tmp_path, path):
    (tmp_path / "set").mkdir()
    for at, name in enumerate("ab"):
        with_lists()[6 * at : 6 * at + 6].to_parquet(tmp_path / f"set/{name}.parquet")
    with pytest.warns(ReplayWarning, match="taken for two episodes.*episode_column='episode'"):
        import_dataset(tmp_path / "set", path)
    check(import_dataset(tmp_path / "set", tmp_path / "b", episode_column="episode"), ENDS, final=False)


@pytest.mark.usefixtures("any_block_size")
def test_missing_rows_give_a_warning(tmp_path, path):
    step = np.delete(np.arange(12), [7, 8])
    table = pandas.DataFrame({"episode": 0, "step": step, "obs": step * 1.0, "action": 1, "gap": step == 6})
    with pytest.warns(ReplayWarning, match="'step' goes from 6 to 9 within an episode.*ends="):
        import_dataset(table, path)
    assert import_dataset(table, tmp_path / "b", ends="gap").episodes()["length"].tolist() == [7, 3]
    assert len(import_dataset(table.assign(step=np.arange(10) * 4), tmp_path / "frame-skip")) == 10


@pytest.mark.usefixtures("any_block_size")
def test_rows_that_are_out_of_order_are_refused(tmp_path, path):
    table = with_lists().assign(step=TABLE.groupby("episode").cumcount())
    for change, message in [
        (table.sort_values("step"), r"rows of \{'episode': 0\} are not together"),
        (table[::-1], "'step' goes from 3 to 2 within an episode"),
        (table.sort_values("step").drop(columns="episode"), "'step' goes from 0 to 0"),
        (table.sort_values("step").rename(columns={"episode": "env_id"}), r"rows of \{'env_id': 0\} are not together"),
    ]:
        with pytest.raises(DatasetError, match=f"the DataFrame.*{message}"):
            import_dataset(change, path)
    check(import_dataset(table.drop(columns="episode"), path), ["cut short", "terminated", "cut short"], final=False)
    check(import_dataset(table.assign(seed=table["episode"], episode=0), tmp_path / "b"), ENDS, final=False)


def test_ends_that_are_missing_or_disagree(tmp_path, path):
    with pytest.raises(DatasetError, match="no episode's end in 2000 steps.*episode_column="):
        import_dataset(pandas.DataFrame({"x": range(2000)}), path)
    table = with_lists().assign(done=TABLE["obs_0"] > 202)
    table.loc[1, "done"] = True
    with pytest.warns(ReplayWarning, match=r"'done' is also set on steps that end no episode.*ends=\['done'\]"):
        assert import_dataset(table, path).episodes()["length"].tolist() == [3, 5, 4]
    assert import_dataset(table, tmp_path / "b", ends="done").episodes()["length"].tolist() == [2, 10]


def test_join(tmp_path, path):
    table = pandas.DataFrame({f"q{k}": [k] for k in (1, 10, 2)} | {"v[y]": 0.5, "v[x]": 1, "word": "a"})
    step = import_dataset(table, path, join={"obs/q": "q*", "obs/v": "v[*]"}).get(0)
    assert step["obs"]["q"].tolist() == [1, 2, 10] and step["obs"]["v"].tolist() == [0.5, 1]
    for join, message in [
        ({"a": "z*"}, r"join= names 'z\*'"),
        ({"a": ["q1", "word"]}, "'word', expected only numbers"),
        ({"q2": "q1"}, "an array already"),
    ]:
        with pytest.raises(DatasetError, match=message):
            import_dataset(table, tmp_path / "b", join=join)


def test_next_observations_are_joined_as_the_observations_are(tmp_path, path):
    table = TABLE.assign(next_obs_0=TABLE["obs_0"] + 1, next_obs_1=TABLE["obs_1"] - 1)
    check(import_dataset(table, path, join=JOIN), ENDS)
    with pytest.warns(ReplayWarning, match="though 'next_obs_0' may have it"):
        import_dataset(table.drop(columns="next_obs_1"), tmp_path / "b", join=JOIN)


def test_two_runs_in_one_table(tmp_path, path):
    twice = pandas.concat([with_lists()] * 2)
    with pytest.raises(DatasetError, match="numbers start again in another run.*ends="):
        import_dataset(twice, path)
    twice["done"] = twice["episode"].diff(-1) != 0
    assert import_dataset(twice, path).episodes()["length"].tolist() == [3, 5, 4] * 2


def test_every_type_of_column(tmp_path, path):
    n = np.arange(2)
    columns = {
        "when": [datetime.datetime(1970, 1, 1, 0, 0, k) for k in n],
        "price": [decimal.Decimal("1.5")] * 2,
        "kind": pyarrow.array(["a", "b"]).dictionary_encode(),
        "view": pyarrow.array(["é", None], pyarrow.string_view()),
        "grid": [[[1, 2], [3, 4]]] * 2,
        "tensor": pyarrow.FixedShapeTensorArray.from_numpy_ndarray(np.arange(12).reshape(2, 3, 2)),
        "tokens": [[], [1, 2]],
        "info": [{"lives": 3, "more": {"x": 0.5}}] * 2,
        "chat": [[{"role": "user"}], []],
        "blob": [b"\0", b""],
        "photo": [{"bytes": samples.image_file(frame), "path": None} for frame in samples.frames(n)],
        "mask": [samples.image_file(frame, "PNG") for frame in samples.frames(n)],
        "success": [False, True],
    }
    buf = import_dataset(pyarrow.table(columns), path)
    rows = buf.get(buf.ids)
    assert rows["when"].tolist() == [0, 10**9] and rows["price"].tolist() == [1.5, 1.5]
    assert rows["kind"].tolist() == ["a", "b"] and rows["view"].tolist() == ["é", ""]
    assert (
        rows["grid"].shape == (2, 2, 2) and rows["tensor"][1, 2, 1] == 11 and rows.lengths["tokens"].tolist() == [0, 2]
    )
    assert rows["info"]["more"]["x"][0] == 0.5 and rows["chat"].tolist() == ['[{"role": "user"}]', "[]"]
    assert rows["blob"].tolist() == [b"\0", b""] and (rows["mask"] == samples.frames(n)).all()
    assert_frames(rows["photo"], n)
    assert buf.schema["photo"].codec == "jpeg" and buf.episodes()["success"].tolist() == [True]


def as_runs(values):
    return pyarrow.RunEndEncodedArray.from_arrays(np.arange(1, len(values) + 1), values)


@pytest.mark.parametrize("name", ["obs", "action", "reward"])
@pytest.mark.parametrize(
    "encode", [as_runs, lambda values: pyarrow.DictionaryArray.from_arrays([0, 1], values)], ids=["runs", "dictionary"]
)
def test_encoded_lists_in_a_row_for_each_episode(path, name, encode):
    lists = pyarrow.array([[1.0, 2.0, 3.0], [4.0, 5.0]])
    columns = dict.fromkeys(("obs", "action", "reward"), lists) | {name: encode(lists)}
    buf = import_dataset(pyarrow.table(columns), path)
    assert buf.get(buf.ids)[name].tolist() == [1, 2, 3, 4, 5] and buf.episodes()["length"].tolist() == [3, 2]


def as_extension(values):
    return pyarrow.ExtensionArray.from_storage(pyarrow.opaque(values.type, "array", "test"), values)


@pytest.mark.parametrize("names", [["obs"], ["obs", "action", "reward"]])
@pytest.mark.parametrize("is_tensor", [True, False])
def test_extensions_in_a_row_for_each_episode(path, names, is_tensor):
    steps = np.arange(6.0).reshape(2, 3)
    arrays = {"obs": np.arange(12.0).reshape(2, 3, 2), "action": steps, "reward": steps}
    columns = {name: pyarrow.array(array.tolist()) for name, array in arrays.items()}
    for name in names:
        tensor = pyarrow.FixedShapeTensorArray.from_numpy_ndarray(arrays[name])
        columns[name] = tensor if is_tensor else as_extension(columns[name])
    buf = import_dataset(pyarrow.table(columns), path, axes="episode-step")
    for name, array in arrays.items():
        assert buf.get(buf.ids)[name].tolist() == np.concatenate(array).tolist()
    assert buf.episodes()["length"].tolist() == [3, 3] and not buf.labels


@pytest.mark.parametrize("schema", [None, {"boxes": Field((None, 2))}, {"boxes": Field((None, 2), "int64")}])
def test_lists_of_lists_whose_first_batch_has_only_empty_rows(path, schema):
    chunks = [[[]], [[[1, 2]], [[3, 4], [5, 6]]]]
    boxes = pyarrow.chunked_array(chunks, pyarrow.list_(pyarrow.list_(pyarrow.int64())))
    buf = import_dataset(pyarrow.table({"boxes": boxes}), path, schema=schema)
    assert [buf.get([at])["boxes"][0].tolist() for at in buf.ids] == boxes.to_pylist()
    assert (buf.schema["boxes"].shape, buf.schema["boxes"].dtype) == ((None, 2), np.int64)


def test_lists_that_differ_in_a_later_axis_are_not_told_to_be_ragged(path):
    boxes = pyarrow.chunked_array([[[[1, 2]]], [[[1, 2, 3]]]])
    with pytest.raises(DatasetError, match=r"\(1, 3\).*\(1, 2\); exclude=\['boxes'\] imports the rest$"):
        import_dataset(pyarrow.table({"boxes": boxes}), path)


@pytest.mark.parametrize("in_list", [False, True])
@pytest.mark.parametrize(
    ("special", "plain"),
    [
        (pyarrow.array([[0], [1, 2], [3, 4]], pyarrow.large_list_view(pyarrow.int64()))[1:], [[1, 2], [3, 4]]),
        (pyarrow.ListViewArray.from_arrays([2, 0], [2, 2], pyarrow.array([1, 2, 3, 4])), [[3, 4], [1, 2]]),
        (pyarrow.compute.run_end_encode(pyarrow.array([0.5, 1.5, 1.5]))[1:], [1.5, 1.5]),
        (as_runs(pyarrow.array(["a", "b"], pyarrow.string_view())), ["a", "b"]),
        (as_runs(pyarrow.array(["a", "b"]).dictionary_encode()), ["a", "b"]),
        (pyarrow.array(["a", "b"]).dictionary_encode(), ["a", "b"]),
    ],
)
def test_the_way_that_arrow_keeps_values_makes_no_difference(path, special, plain, in_list):
    columns = {"special": special, "plain": pyarrow.array(plain)}
    if in_list:
        columns = {name: pyarrow.ListArray.from_arrays([0, 1, 2], values) for name, values in columns.items()}
    buf = import_dataset(pyarrow.table(columns), path)
    rows = buf.get(buf.ids)
    assert buf.schema["special"] == buf.schema["plain"] and rows["special"].tolist() == rows["plain"].tolist()


@pytest.mark.parametrize("time", [datetime.date.max, datetime.timedelta(days=10**6), pyarrow.MonthDayNano([1, 0, 0])])
def test_a_time_that_nanoseconds_cannot_hold_is_not_called_damage(path, time):
    with pytest.raises(DatasetError, match="'when' has values of .* nanoseconds.*exclude="):
        import_dataset(pyarrow.table({"when": [time]}), path)


def test_a_colour_png_of_16_bits(path):
    pixels = np.random.default_rng(0).integers(0, 2**16, (4, 6, 3), np.uint16)
    encoder = av.CodecContext.create("png", "w")
    encoder.height, encoder.width, encoder.pix_fmt = 4, 6, "rgb48be"
    [packet] = encoder.encode(av.VideoFrame.from_ndarray(pixels, "rgb48be"))
    assert import_dataset(pyarrow.table({"image": [bytes(packet)]}), path).get(0)["image"].tolist() == pixels.tolist()


def test_a_folder_with_a_table_for_each_split(tmp_path):
    for split in ("train", "test"):
        (tmp_path / "set" / split).mkdir(parents=True)
        TABLE.to_feather(tmp_path / "set" / split / "data.arrow")
    refused(tmp_path / "set", r"several datasets, \['test', 'train'\]")


def test_nulls(tmp_path, path):
    with pytest.warns(ReplayWarning, match="'x' has empty cells"):
        assert np.isnan(import_dataset(pyarrow.table({"x": [1, None]}), path).get(1)["x"])
    for values in ([True, None], [[1], None], [2**60, None]):
        with pytest.raises(DatasetError, match="'x' has nulls"):
            import_dataset(pyarrow.table({"x": values}), tmp_path / "b")
    table = pandas.DataFrame({"x": [1, 2], "mixed": [1, "a"]})
    with pytest.raises(DatasetError, match="mixed.*exclude="):
        import_dataset(table, tmp_path / "b")
    assert len(import_dataset(table, tmp_path / "b", exclude="mixed")) == 2


@pytest.mark.usefixtures("any_block_size")
def test_lists_that_first_vary_late(tmp_path, path):
    table = pyarrow.table({"obs": [[1.0]] * 40 + [[2.0, 3.0]] * 2})
    buf = import_dataset(table.to_reader(10), path, schema={"obs": Field((None,)), "next_obs": Field((None,))})
    assert buf.get(range(38, 42)).lengths["next_obs"].tolist() == [1, 2, 2, 2]


@pytest.mark.parametrize("width", [1, 3])
def test_late_lists_of_another_length_are_named_as_the_cause(path, width):
    table = pyarrow.table({"x": [[1.0] * width] * 400_000 + [[2.0, 3.0]]})
    with pytest.raises(DatasetError, match=rf"'x' got rows of the shapes \[\({width},\), \(2,\)\].*shape=\(None,\)"):
        import_dataset(table, path)


@pytest.mark.parametrize("names", [("observations", "actions", "rewards"), ("obs", "acts", "rews")])
def test_a_row_for_each_episode(path, names):
    rows = []
    for episode, length in enumerate(samples.LENGTHS):
        n = samples.numbers(episode, length + 1)
        values = samples.obs(n).tolist(), samples.action(n[:-1]).tolist(), samples.reward(n[:-1]).tolist()
        rows.append(dict(zip(names, values, strict=True)) | {"terminal": episode == 1, "who": f"robot {episode}"})
    buf = import_dataset(pyarrow.Table.from_pylist(rows), path)
    check(buf, ["truncated", "terminated", "truncated"])
    assert buf.episodes()["who"].tolist() == ["robot 0", "robot 1", "robot 2"]


SAVED = {
    "clean": CLEAN,
    "semicolons and decimal commas": EUROPEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "quoted decimal commas": TABLE.to_csv(index=False, decimal=","),
    "spaces": CLEAN.replace(",", " , "),
    "a title": "Run 3, of today\n\n" + CLEAN,
    "a padded title": "Run 3;;;;;;\n;;;;;;\n" + EUROPEAN,
    "a hint at the separator": "sep=;\n" + EUROPEAN,
    "empty rows": "\n" + HEADER + "\n" + "".join(LINES[:4]) + ",,,,,,\n\n" + "".join(LINES[4:]) + ",,,,,,\n",
    "an empty column": CLEAN.replace("\n", ",\n"),
    "a byte-order mark and Windows' line ends": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "a line of spaces, and two kinds of line ends": HEADER + "  \n" + "".join(LINES).replace("\n", "\r\r\n"),
    "capitals": CLEAN.upper(),
    "words in the header": HEADER.replace("_", " ").title() + "".join(LINES),
    "a repeated header": HEADER + "".join(LINES[:3]) + HEADER + "".join(LINES[3:]),
}


@pytest.mark.parametrize("form", SAVED)
def test_csv_as_people_save_it(tmp_path, path, form):
    (file := tmp_path / "it's a log [1]*.CSV").write_bytes(SAVED[form].encode())
    (tmp_path / "it's a log 1.CSV").write_text("other\n1\n")
    buf = import_dataset(file, path, join={"obs": "Obs_*", "action": "action_?"})
    check(buf, ENDS, final=False)
    assert_same(buf.get(buf.ids), import_dataset(TABLE, tmp_path / "b", join=JOIN).get(buf.ids))


def test_a_parquet_column_whose_statistics_contradict_its_type(tmp_path, path):
    TABLE.to_parquet(file := tmp_path / "a.parquet")
    optional, required = b"\x25\x02\x18\x06reward", b"\x25\x00\x18\x06reward"  # as the footer has them
    file.write_bytes(file.read_bytes().replace(optional, required))
    with pytest.raises(DatasetError, match=r"a\.parquet: it is damaged"):
        import_dataset(file, path)
    assert not path.exists()


def test_a_full_disk_is_not_called_damage(tmp_path, path, monkeypatch):
    (tmp_path / "a.csv").write_text(CLEAN)
    monkeypatch.setattr(tempfile, "NamedTemporaryFile", lambda mode, **_: open("/dev/full", mode))  # noqa: SIM115
    with pytest.raises(OSError, match="No space left"):
        import_dataset(tmp_path / "a.csv", path)


def test_csv_with_lists_text_and_an_index(tmp_path, path):
    table = with_lists().assign(note='a, "b"\nc', zip="007x")
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(table.to_csv().encode()))
    _, rows = check(import_dataset(tmp_path / "a.csv.gz", path), ENDS, final=False)
    assert set(rows["note"]) == {'a, "b"\nc'} and rows["column_0"].tolist() == list(range(12))


def test_the_type_of_a_csv_column_comes_from_all_of_its_rows(tmp_path, path):
    (tmp_path / "a.csv").write_text("id,x,done\n" + f"{2**60 + 1},1,1\n" * 30_000 + "-1,0.5,TRUE\n")
    rows = import_dataset(tmp_path / "a.csv", path).get([0, 30_000])
    assert rows["id"].tolist() == [2**60 + 1, -1] and rows["x"].tolist() == [1, 0.5]


@pytest.mark.parametrize("cells", ["-1,250.5;4,000,000;0.25", "-1.250,5;4.000.000;0,25", "-1\xa0250,5;4 000 000;,25"])
def test_marks_for_thousands(tmp_path, path, cells):
    (tmp_path / "a.csv").write_text("n;x\n" + "".join(f"1;{cell}\n" for cell in cells.split(";")), "utf-8")
    assert import_dataset(tmp_path / "a.csv", path).get(range(3))["x"].tolist() == [-1250.5, 4e6, 0.25]


@pytest.mark.parametrize(
    "text",
    [
        "episode,obs,action,reward\n0,1,0,5\n0,2,1,6\n0,3,,\n1,7,1,8\n1,8,,\n",
        "episode,obs,action,reward,timeout\n0,1,,,\n0,2,0,5,False\n0,3,1,6,True\n1,7,,,\n1,8,1,8,True\n",
        "episode,obs,action,reward,timeout\n0,1,0,5,False\n0,2,1,6,True\n0,3,,,\n1,7,1,8,True\n1,8,,,\n",
        "obs,action,reward,timeout\n1,0,5,0\n2,1,6,1\n3,,,\n7,1,8,1\n8,,,\n",
    ],
)
def test_empty_cells_show_a_row_that_is_no_step(tmp_path, path, text):
    (tmp_path / "a.csv").write_text(text)
    with pytest.warns(ReplayWarning, match="empty cells"):
        buf = import_dataset(tmp_path / "a.csv", path)
    rows = buf.get(buf.ids)
    assert rows["next_obs"].tolist() == [2, 3, 8] and rows["reward"].tolist() == [5, 6, 8]
    assert rows["action"].tolist() == [0, 1, 1] and ends_of(buf) == [(2, "truncated"), (1, "truncated")]


def test_cells_that_were_printed_from_objects_are_pointed_out(tmp_path, path):
    (tmp_path / "a.csv").write_text('obs,reward\n"[np.float32(0.5)]",1\n')
    with pytest.warns(ReplayWarning, match="'obs' is read as text"):
        import_dataset(tmp_path / "a.csv", path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN[:-12], "do not all have the same number of cells.*cut short.*'2,203.0"),
        (CLEAN.strip() + ",9\n", "expected the names of the columns"),
        (HEADER + "".join(LINES * 5) + LINES[0].strip() + ",9\n", "more cells than the header"),
        (HEADER + "".join(LINES * 3000) + "1,2\n", "equally many cells.*36002"),
        ("".join(LINES), "expected the names of the columns"),
        (HEADER + "a,b,c,d,e,f,g\n" + "".join(LINES), "could be its header"),
        ('x,y\n"1,234",1\n"2,500",2\n', "'x' has only numbers such as 1,234"),
        ("x;y\n1.234;1,5\n2.500;2,25\n", "'x' has only numbers such as 1.234"),
        (CLEAN.replace("100.5", "#DIV/0!"), "'reward' has the cell '#DIV/0!'"),
        (CLEAN.replace("-101.0", "1 01"), "'obs_1' has the cell '1 01'"),
        ("x,X\n1,2\n", "two columns named 'x'"),
        (HEADER, "no steps"),
        (f"```\n{CLEAN}```\n", "The first such row is '```'"),
        ("x,é\n1,2\n".encode("latin1"), "not in UTF-8"),
    ],
    ids=range(14),
)
def test_csv_that_is_ambiguous_or_broken(tmp_path, text, message):
    (file := tmp_path / "a.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    refused(file, f"a.csv.*{message}")


@pytest.mark.usefixtures("any_block_size")
@pytest.mark.parametrize(
    "options", [{"last_step": "drop"}, {"alignment": "action-before", "last_step": "no-next-obs"}], ids=str
)
def test_a_label_comes_from_the_last_row_even_if_that_is_dropped(path, options):
    table = with_lists().assign(success=TABLE["done"])
    assert import_dataset(table, path, **options).episodes()["success"].tolist() == [False, True, False]


def test_decimal_commas_in_a_list_are_refused(tmp_path, path):
    (file := tmp_path / "a.csv").write_text("n;a;reward\n1;[1,5 2,5];0,5\n2;[3 4];1\n")
    refused(file, "'a' has the cell .* a comma may mark decimals")
    file.write_text("n;a;reward\n1;[1,5, 2,5];0,5\n2;[1 5 2 5];1\n")
    assert import_dataset(file, path).get([0, 1])["a"].tolist() == [[1, 5, 2, 5]] * 2


def test_a_joined_next_obs_has_the_order_of_obs(path):
    table = pandas.DataFrame({"obs_z": [1], "obs_x": [2], "next_obs_x": [4], "next_obs_z": [3]})
    step = import_dataset(table, path, join={"obs": "obs_*", "next_obs": "next_obs_*"}).get(0)
    assert (step["obs"].tolist(), step["next_obs"].tolist()) == ([1, 2], [3, 4])


def test_lists_in_csv_keep_their_axes(tmp_path, path):
    cube = np.arange(8.0).reshape(2, 2, 2)
    (tmp_path / "a.csv").write_text(f'n,a,b\n1,"{cube}","{cube.tolist()}"\n')
    step = import_dataset(tmp_path / "a.csv", path).get(0)
    assert step["a"].tolist() == step["b"].tolist() == cube.tolist()
    for cell in ("[[1, 2], 3]", "[[1, 2]", "[1-2]"):
        (tmp_path / "a.csv").write_text(f'n,a\n1,"{cell}"\n')
        refused(tmp_path / "a.csv", "'a' has .*expected .*lists? of numbers")
