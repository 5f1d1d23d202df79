"""Which cases meet each row of the table in docs/combinations.md. The error to expect is read from that table."""

import builtins
import contextlib
import re

import pytest

from mmreplay import errors

from ..helpers import ROOT
from .fields import KINDS
from .sources import LIVE

TABLE = dict(re.findall(r"^\| (.+?) \| `(\w+Error)` \|", (ROOT / "docs/combinations.md").read_text(), re.MULTILINE))

POOLED = ["pooled", "pooled compressed", "stacked"]
NOT_PARQUET = ["arrays", "minari or lerobot"]
KEEP_SUBSETS = [*LIVE, "snapshot", "merge"]  # the others are new stores that have only the subset's episodes
CHOOSERS = ["newest", "episodes", "prioritized", "epochs", "queue", "fallback", "own"]

# For the first cell of each row: a part of the error's message, and then the choices that meet the row.
REFUSALS = {
    "`mutable` with a codec or a pool, or for text, bytes or ragged rows": (
        "a mutable field",
        {"encoding": ["mutable encoded"]},
        {"encoding": ["mutable"], "kind": ["text", "bytes", "ragged", "ragged text"]},
    ),
    "Ragged rows of text or bytes": ("a ragged field holds numbers", {"kind": ["ragged text"]}),
    "Text in a pool": ("a pool holds numbers or bytes", {"kind": ["text", "ragged text"], "encoding": POOLED}),
    "`stack_axis` for ragged rows or bytes": (
        "omit stack_axis",
        {"kind": ["ragged", "bytes"], "encoding": ["stacked"]},
    ),
    "JPEG for anything but uint8 frames": ("JPEG|jpeg", {"kind": KINDS.keys() - {"pixels"}, "encoding": ["jpeg"]}),
    "A ragged reward in `NStep` or `Hindsight`": (
        "'reward'.*None",
        {"reward": ["ragged"], "view": ["n-step", "next", "hindsight"]},
    ),
    "`NStep` with no `next_obs`, and no `next=` or `last=`": ("pass next=", {"view": ["n-step"], "next_obs": [False]}),
    '`NStep(next=["obs"])` with a stored `next_obs`': ("in next=", {"view": ["next"], "next_obs": [True]}),
    "`Hindsight` with no `next_obs`": ("Hindsight needs", {"view": ["hindsight"], "next_obs": [False]}),
    "A `Queue` with `across_episodes`, on a subset with a rule": (
        "across",
        {
            "selector": ["queue", "fallback"],
            "view": ["across"],
            "subset": ["rule", "label", "nested"],
            "source": KEEP_SUBSETS,
        },
    ),
    "`out=` with a ragged field": (
        "out= with the ragged field",
        {"out": [True], "kind": ["ragged"]},
        {"out": [True], "reward": ["ragged"]},
    ),
    "`out=` with whole episodes, if the longest differs": ("of out= is a", {"out": [True], "view": ["episodes"]}),
    "`out=` in `batches` or a loader": (
        "out=|'out'",
        {"out": [True], "call": ["batches", "loader", "epoch_loader"]},
    ),
    "`out=` in a `Mix`": ("argument 'out'", {"out": [True], "mix": [True]}),
    "`Epochs` in a `ReplayDataset`": ("use EpochDataset", {"selector": ["epochs"], "call": ["loader"]}),
    "A selector or `replace=` in an `EpochDataset`": (
        "picks the steps itself",
        {"selector": CHOOSERS, "call": ["epoch_loader"]},
        {"replace": [True], "call": ["epoch_loader"]},
    ),
    "Ragged rows or bytes in any export but Parquet": (
        "export to Parquet",
        {"source": NOT_PARQUET, "kind": ["ragged", "bytes"]},
        {"source": NOT_PARQUET, "reward": ["ragged"]},
    ),
    "Complex numbers in a Parquet, LeRobot or Minari export": (
        "complex",
        {"source": ["parquet", "minari or lerobot"], "kind": ["complex"]},
    ),
}


def refusals_of(choices):
    """The rows that these choices meet. Some of the axes may be missing."""
    return [
        row
        for row, (_, *conditions) in REFUSALS.items()
        if any(all(choices.get(axis) in values for axis, values in one.items()) for one in conditions)
    ]


@contextlib.contextmanager
def raises_one_of(rows):
    types = {row: getattr(errors, TABLE[row], None) or getattr(builtins, TABLE[row]) for row in rows}
    with pytest.raises(tuple(types.values())) as raised:
        yield
    if not any(raised.type is types[row] and re.search(REFUSALS[row][0], str(raised.value)) for row in rows):
        raise raised.value
