"""The stores and handles that a case reads from.

Each function is given the run that wrote the steps, and `choose`, which makes the case's subset of a buffer. It
returns a source, its model, and a test of whether an episode is in that source.
"""

import functools
import pickle
import random
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import mmreplay
from mmreplay import ReplayBuffer
from mmreplay.errors import DatasetError

EXPORTS = {
    "parquet": "a.parquet",
    "npz": "a.npz",
    "d4rl": "a.hdf5",
    "diffusion-policy": "a.zarr",
    "minari": "a-v0",
    "lerobot": "a",
}


def _open(run, path, stack):
    return stack.enter_context(ReplayBuffer(path, mode="r", seed=run.rng.randrange(100)))


def _writer(run, choose, stack):
    return choose(run.buffer, run.model)


def _read_only(run, choose, stack):
    return choose(_open(run, run.buffer.path, stack), run.model)


def _pickled(run, choose, stack):
    source, model, has = choose(run.buffer, run.model)
    source = pickle.loads(pickle.dumps(source))
    stack.enter_context(getattr(source, "buffer", source))
    return source, model, has


def _snapshot(run, choose, stack):
    run.buffer.snapshot(path := run.buffer.path.with_name("snapshot"))
    return choose(_open(run, path, stack), run.model.closed())


def _members(run, choose):
    source, model, has = choose(run.buffer, run.model)
    return source, [episode for episode in model.episodes if has(episode) and not episode.hidden]


def _copy(run, choose, stack):
    """The subset is what is copied."""
    source, episodes = _members(run, choose)
    mmreplay.copy(source, path := run.buffer.path.with_name("copy")).close()
    return _whole(_open(run, path, stack), run.model.renumbered(episodes, _ids(episodes)))


def _merge(run, choose, stack):
    """The store is divided by its streams and merged again, and the subset is made of the result."""
    episodes = _members(run, _whole)[1]
    halves = [[episode for episode in episodes if episode.stream % 2 == odd] for odd in (1, 0)]
    subsets = [run.buffer.subset([episode.first_id for episode in half]) for half in halves]
    mmreplay.merge(subsets, path := run.buffer.path.with_name("merged")).close()
    return choose(_open(run, path, stack), run.model.renumbered(episodes, _ids(halves[0]) + _ids(halves[1])))


def _ids(episodes):
    return sorted(i for episode in episodes for i in episode.ids)


def _whole(buffer, model):
    """Stands in for `choose` where no subset is to be made."""
    return buffer, model, lambda episode: True


def _exported(formats, run, choose, stack):
    format = random.Random(run.fields.case.seed).choice(formats)
    source, episodes = _members(run, choose)
    if format == "lerobot" and not episodes:
        with pytest.raises(DatasetError, match="no steps"):
            mmreplay.export_dataset(source, run.buffer.path.with_name("empty"), format, fps=10)
        format = "minari"
    file, path = run.buffer.path.with_name(EXPORTS[format]), run.buffer.path.with_name("imported")
    mmreplay.export_dataset(source, file, format, **{"fps": 10} if format == "lerobot" else {})
    mmreplay.import_dataset(file, path).close()

    model = run.model.renumbered(episodes, [i for episode in episodes for i in episode.ids])
    model.episodes = [replace(episode, lost=0, stream=0) for episode in model.episodes]
    model.priorities = dict.fromkeys(model.rows, 1.0)
    for i, row in model.rows.items():
        model.rows[i] = row if format == "parquet" else {name: _widened(value) for name, value in row.items()}
    for episode in model.episodes if format in ("minari", "d4rl") else []:
        last = model.rows[episode.ids[-1]]
        last["truncated"] |= not last["terminated"]
    return _whole(_open(run, path, stack), model)


def _widened(value):
    return value.astype(np.float32) if getattr(value, "dtype", None) == ml_dtypes.bfloat16 else value


LIVE = {"writer": _writer, "read-only": _read_only, "pickled": _pickled}
"""These follow the store as it grows."""

SOURCES = {
    **LIVE,
    "snapshot": _snapshot,
    "copy": _copy,
    "merge": _merge,
    # Exports are slow, so the formats that hold the same kinds of fields are one choice.
    "parquet": functools.partial(_exported, ["parquet"]),
    "arrays": functools.partial(_exported, ["npz", "d4rl", "diffusion-policy"]),
    "minari or lerobot": functools.partial(_exported, ["minari", "lerobot"]),
}
