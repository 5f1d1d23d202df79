"""The schemas of the crews' stores: those of the tests, and two with the kinds of field and of end that they lack."""

from pathlib import Path
from typing import Any

import numpy as np

from mmreplay import Field, ReplayBuffer
from tests import helpers

_MORE = {
    "rare": {
        "planes": Field(pool="planes", stack_axis=-1, codec="lz4"),
        "obs": Field(pool="rows"),
        "packed_tokens": Field((None, 2), np.int32, codec="lz4"),
        "pooled_tokens": Field((None, 2), np.int32, pool="tokens"),
        "blob": Field(dtype=bytes),
        "pooled_blob": Field(dtype=bytes, pool="blobs", codec="zstd"),
    },
    "agents": {"bonus": Field((2,), np.float32, default=7)},
}
SCHEMAS = {name: {**schema, "value": Field(mutable=True)} for name, schema in (helpers.SCHEMAS | _MORE).items()}


def create(path: Path, encoding: str, **options: Any) -> ReplayBuffer:
    return ReplayBuffer(path, schema=SCHEMAS[encoding], **options)


def ends_episode(numbers: Any) -> Any:
    return numbers % 11 == 10


def steps(numbers: Any, encoding: str) -> dict[str, Any]:
    """A step for each number, or one step for one. The mutable field "value" starts as the number."""
    n = np.asarray(numbers, np.int64)
    if encoding not in _MORE:
        return helpers.steps(n, encoding, ends_episode(n)) | {"value": n}
    step = helpers.steps(n) | {"value": n}
    if encoding == "rare":
        media = helpers.steps(n, "media")
        step |= dict.fromkeys(("packed_tokens", "pooled_tokens"), media["tokens"])
        step |= dict.fromkeys(("blob", "pooled_blob"), media["info"]["blob"])
        return step | {"planes": step["obs"].swapaxes(-1, -2), "terminated": ends_episode(n)}
    del step["terminated"]
    ended, timed_out = ends_episode(n), n % 2 == 0
    terminal = np.stack([ended | (n % 3 == 0), ended & ~timed_out], axis=-1)  # one agent alone ends no episode
    return step | {"terminal": terminal, "timeout": ended & timed_out, "phase": n * (1 + 2j)}


def assert_whole(batch: Any, encoding: str) -> None:
    """This takes the mutable fields out of the batch, since only a ledger can say what they should be."""
    expected = steps(batch["n"], encoding)
    del expected["value"], batch["value"]
    batch.pop("twice", None)
    if encoding == "agents":
        expected["bonus"] = np.full((*batch["n"].shape, 2), 7, np.float32)
    helpers.assert_same(batch, expected)
