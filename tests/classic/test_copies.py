"""Pickling and copying a memory, and passing it to workers."""

import copy
import gc
import io
import pickle

import cloudpickle
import joblib
import numpy as np
import pytest
import release
import torch

from mmreplay import Prioritized, ReplayBuffer
from mmreplay.classic import _copies, image, keyed, offline, seeded, split, tensor
from mmreplay.errors import ReplayWarning

from ..helpers import python
from ..released import Released
from .old import keyed_step, step

pytestmark = pytest.mark.usefixtures("in_memory")

# How to make each memory, push its step n, and read its counter.
KINDS = {
    "split": (lambda **o: split.ReplayMemory(8, 4, **o), lambda m, n: m.push(*step(n)), "num"),
    "seeded": (lambda **o: seeded.ReplayMemory(8, 1, **o), lambda m, n: m.push(*step(n)), "position"),
    "keyed": (lambda **o: keyed.ReplayBuffer(8, **o), lambda m, n: m.push(*keyed_step(n)), "position"),
    "tensor": (lambda **o: tensor.EfficientReplayMemory(8, 3, 1, **o), lambda m, n: m.push(*step(n)), "position"),
    "offline": (lambda **o: offline.ReplayBuffer(8, 3, 4, **o), lambda m, n: m.store_transition(*step(n)), "mem_cntr"),
    "image": (
        lambda **o: image.ReplayMemory((3,), 0, 8, 8, **o),
        lambda m, n: m.add_transition([step(n)[0]], n, [step(n)[3]], n, n % 5 == 4),
        "size",
    ),
}


def through_file(dump, load):
    def duplicate(memory):
        dump(memory, file := io.BytesIO())
        file.seek(0)
        return load(file)

    return duplicate


WAYS = {
    "pickle": through_file(pickle.dump, pickle.load),
    "deepcopy": copy.deepcopy,
    "joblib": through_file(joblib.dump, joblib.load),
    "torch": through_file(torch.save, lambda file: torch.load(file, weights_only=False)),
    "cloudpickle": through_file(cloudpickle.dump, pickle.load),
}


def filled(kind, count=11, **options):
    make, push, _ = KINDS[kind]
    memory = make(**options)
    for n in range(count):
        push(memory, n)
    return memory


def contents(memory):
    store = memory.store
    table = store.episodes()
    return repr(dict(store.get(store.ids))), table["length"].tolist(), table["expired"].tolist(), store.schema


@pytest.mark.parametrize(
    ("kind", "way"), [(kind, way) for kind in KINDS for way in WAYS if kind == "keyed" or way in ("pickle", "deepcopy")]
)
def test_a_copy_has_the_same_steps_and_is_independent(kind, way):
    _, push, counter = KINDS[kind]
    memory = filled(kind)
    before = contents(memory)
    duplicate = WAYS[way](memory)
    assert contents(duplicate) == before and getattr(duplicate, counter) == getattr(memory, counter)
    push(duplicate, 11)
    assert contents(memory) == before != contents(duplicate)


def test_a_copy_draws_as_the_original_would():
    memory = filled("seeded")
    assert WAYS["pickle"](memory).sample(8)[2].tolist() == memory.sample(8)[2].tolist()
    memory = WAYS["pickle"](filled("offline"))
    assert memory.sample_buffer_nextaction_givenindex(3, 0, [0, 2, 3])[0][:, 0].tolist() == [8, 10, 3]
    memory = WAYS["joblib"](filled("image"))
    assert sorted(memory.get_sample()["a"]) == list(range(3, 11))


class OwnState(split.ReplayMemory):
    def __getstate__(self):
        return dict(vars(self))


def test_empty_closed_and_subclassed_memories():
    memory = OwnState(8)
    memory.store.label([], task="none yet")
    duplicate = WAYS["pickle"](memory)
    duplicate.push(*step(0))
    duplicate.store.close()
    assert (len(memory), len(WAYS["pickle"](duplicate)), type(duplicate)) == (0, 1, OwnState)


def test_a_shallow_copy_shares_and_a_dropped_copy_frees_its_space():
    memory = copy.deepcopy(filled("split", 2))
    folder, shallow = memory.store.path, copy.copy(memory)
    del memory
    split.ReplayMemory(1)
    assert len(shallow.sample(2)[0]) == 2
    del shallow
    gc.collect()
    split.ReplayMemory(1)
    assert not folder.exists()


def test_a_memory_with_a_path(path):
    memory = filled("split", 7, path=path)
    pickled, deep = pickle.dumps(memory), copy.deepcopy(memory)
    memory.push(*step(7))
    assert len(pickled) < 1000 and (len(pickle.loads(pickled)), len(deep)) == (8, 7)
    memory.push(*step(8))
    with pytest.warns(ReplayWarning, match="no longer has all the steps"):
        assert pickle.loads(pickled).num == 9


def test_a_large_pickle_warns(monkeypatch):
    monkeypatch.setattr(_copies, "_LARGE_PICKLE_BYTES", 100)
    with pytest.warns(ReplayWarning, match="path="):
        pickle.dumps(filled("split"))


def test_a_pickle_loads_in_the_next_run(tmp_path):
    python(
        """
        import pathlib, pickle, sys
        from mmreplay.classic.split import ReplayMemory
        memory = ReplayMemory(5)
        for n in range(7):
            memory.push(n, n, n, n, False)
        pathlib.Path(sys.argv[1]).write_bytes(pickle.dumps(memory))
        """,
        tmp_path / "saved",
    )
    memory = pickle.loads((tmp_path / "saved").read_bytes())
    assert memory.num == 7 and sorted(memory.sample(5)[0]) == [2, 3, 4, 5, 6]


WORKERS = """
import multiprocessing, sys
from mmreplay.classic.seeded import ReplayMemory

class Memory(ReplayMemory):
    pass

def fill(memory, first):
    for n in range(first, first + 10):
        memory.push(n, n, n, n, False)
    return memory

def draw(memory, queue):
    queue.put(memory.sample(10)[0].tolist())

def give_own(queue):
    queue.put(fill(Memory(99), 0))

def outlast(memory):
    print(len(fill(memory, 30)))

def run(target, *args):
    worker = context.Process(target=target, args=args)
    worker.start()
    worker.join()

if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    memory, queue = fill(Memory(99, 1), 0), context.SimpleQueue()
    run(fill, memory, 10)
    with context.Pool(1) as pool:
        pool.apply(fill, (memory, 20))
    run(draw, memory, queue)
    assert queue.get() != memory.sample(10)[0].tolist()
    run(give_own, queue)
    assert sorted(queue.get().sample(10)[0]) == list(range(10))
    context.Process(target=outlast, args=(memory,)).start()
"""


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_share_the_store_and_leave_nothing(tmp_path, monkeypatch, method):
    (script := tmp_path / "script.py").write_text(WORKERS)
    (parent := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(parent))
    code = "import subprocess, sys; sys.exit(subprocess.call([sys.executable, *sys.argv[1:]]))"
    assert python(code, script, method) == "40\n"
    assert not list(parent.iterdir())


@pytest.mark.slow
def test_the_workers_of_joblib_share_the_store():
    pushed = python("""
        from joblib import Parallel, delayed
        from mmreplay.classic.split import ReplayMemory
        memory = ReplayMemory(9)
        memory.push(0, 0, 0, 0, False)
        Parallel(2)(delayed(memory.push)(n, n, n, n, False) for n in (1, 2))
        print(sorted(memory.sample(3)[0].tolist()))
    """)
    assert pushed == "[0, 1, 2]\n"


def test_interleaved_episodes_survive_a_pickle():
    memory = tensor.EfficientReplayMemory(9, 1, 1)
    writer = memory.store.vector_writer(2)
    for n in range(6):
        column = np.full(2, n)
        writer.add(dict.fromkeys(("obs", "action", "reward", "next_obs", "mask"), column), done=[n % 2 == 1, False])
    assert contents(WAYS["pickle"](memory)) == contents(memory)


def widened(memory, _):
    memory.push(step(13)[0], 0.5, *step(13)[2:])
    return memory


def loaded_in_another_capacity(memory, folder):
    memory.save_buffer("", save_path=folder / "saved")
    other = seeded.ReplayMemory(10)
    other.load_buffer(folder / "saved")
    return other


@pytest.mark.parametrize("rebuild", [widened, loaded_in_another_capacity, lambda memory, _: WAYS["pickle"](memory)])
def test_a_rebuilt_store_keeps_labels_priorities_and_added_fields(tmp_path, rebuild):
    memory = seeded.ReplayMemory(12)
    for n in range(13):
        memory.push(*step(n))
    memory.store.end_episode(task="last")
    memory.store.label([0, 5], task=["first", ""], hidden=[False, True])
    memory.store.add_field("weight", 1.0)
    memory.store.update([4], weight=[0.25])
    Prioritized(memory.store).update([4, 11], [3, 0])

    store = rebuild(memory, tmp_path).store
    table, steps = store.episodes(hidden=True), store.get(store.ids)
    assert table["task"].tolist()[:3] == ["first", "", "last"] and not any(table["task"][3:])
    assert table["end"][2] == "finished" and np.flatnonzero(table["hidden"]).tolist() == [1]
    numbers = steps["obs"][:, 0].tolist()
    priorities = dict(zip(numbers, Prioritized(store).priorities(store.ids), strict=True))
    assert [priorities[n] for n in (3, 4, 11, 12)] == [1, 3, 0, 1]
    assert steps["weight"].tolist() == [0.25 if n == 4 else 1 for n in numbers]


def test_a_rebuilt_store_keeps_the_streams_of_two_writers_apart(tmp_path):
    memory = seeded.ReplayMemory(50)
    memory.push(*step(0))
    memory.store.end_episode()
    other = pickle.loads(pickle.dumps(memory.store))
    one_step = dict(memory.store.get([0]))
    for writer in (other, memory.store, other):
        writer.extend(one_step)
        writer.end_episode()
    other.close()
    assert memory.store.links(range(4))["prev"].tolist() == [-1, -1, 0, 1]
    assert pickle.loads(pickle.dumps(memory)).store.links(range(4))["prev"].tolist() == [-1, -1, 0, 1]


def test_a_rebuilt_store_warns_that_it_lacks_the_history(path):
    filled("split", path=path).store.close()
    ReplayBuffer(path, history=True).close()
    with pytest.warns(ReplayWarning, match="without its history"):
        widened(split.ReplayMemory(8, 4, path=path), None)


def test_the_pickles_of_the_last_release_load(tmp_path):
    released = Released(release.unpack(tmp_path / "release") or pytest.skip(release.ABSENT))
    try:
        released(f"from mmreplay.classic import image, keyed, split; folder = {str(tmp_path)!r}; None")
        released("a = split.ReplayMemory(5, path=folder + '/a'); a.push(1, 2, 3, 4, False); a.sample(1)")
        released("b = keyed.ReplayBuffer(5, 0, path=folder + '/b'); b.push({'x': 1}, 2, {'x': 3}, False); b.sample(1)")
        released("c = image.ReplayMemory([1], 0, 5, 1, path=folder + '/c'); c.add_transition([1], 2, [3], 4, False)")
        tuples, dicts, images = released("a, b, c")
    finally:
        released.kill()
    tuples.push(1, 0.5, 3, 4, False)
    dicts.push({"x": 1}, 0.5, {"x": 3}, False)
    assert sorted(tuples.sample(2)[1]) == sorted(dicts.sample(2)[1]) == [0.5, 2]
    assert images.get_sample()["s2_img"].tolist() == [[3]]
