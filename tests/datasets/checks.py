"""Checks of a store that was imported from one of the datasets in scripts/samples.py."""

import os

import numpy as np
import pytest
import samples

from mmreplay import import_dataset
from mmreplay.errors import DatasetError
from mmreplay.schema.names import flatten

from ..helpers import contents


def ends_of(buf):
    table = buf.episodes()
    return list(zip(table["length"].tolist(), table["end"].tolist(), strict=True))


def check(buf, ends, *, obs="obs", final=True, episodes=(0, 1, 2), has_reward=True):
    """Each value is at its own step. `final` is whether the final observations are real, or None for no `next_obs`."""
    lengths = [samples.LENGTHS[episode] for episode in episodes]
    assert ends_of(buf) == list(zip(lengths, [ends] * len(lengths) if isinstance(ends, str) else ends, strict=True))
    n = np.concatenate([samples.numbers(episode, samples.LENGTHS[episode]) for episode in episodes])
    rows = flatten(buf.get(buf.ids))
    assert rows[obs].tolist() == samples.obs(n).tolist() and rows["action"].tolist() == samples.action(n).tolist()
    assert rows["reward"].tolist() == samples.reward(n).tolist() if has_reward else "reward" not in rows
    if final is None:
        assert f"next_{obs}" not in rows
    else:
        following = n + 1
        following[np.cumsum(lengths) - 1] -= not final
        assert rows[f"next_{obs}"].tolist() == samples.obs(following).tolist()
    return n, rows


def assert_frames(found, n):
    assert found.shape[1:] == (32, 48, 3) and np.abs(found.astype(int) - samples.frames(n)).max() <= 6


def refused(source, message, **options):
    """The import raises, leaves nothing behind, and does not change the source."""
    folder = source.parent

    def state():
        return contents(source) if source.is_dir() else source.read_bytes()

    before = state(), sorted(os.listdir(folder))
    with pytest.raises(DatasetError, match=message) as caught:
        import_dataset(source, folder / "refused", **options)
    assert (state(), sorted(os.listdir(folder))) == before
    return str(caught.value)
