"""Converting stored rows from one form to another, a column at a time."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from .._util.arrays import Array
from ..buffer import ReplayBuffer
from ..bulk.blocks import BLOCK_BYTES, in_order
from . import _tagged_json
from ._forms import TYPES, Decoder, Form, would_round


def with_exact(old: Form, new: Form, buffer: ReplayBuffer) -> Form:
    """`new`, which is `old` widened, with `exact` set wherever its dtype would round an integer that is in `buffer`."""
    if new.kind == "dict":
        parts = zip(old.parts, new.parts, strict=True)
        return replace(new, parts=tuple((key, with_exact(was, part, buffer)) for (_, was), (key, part) in parts))
    if new.kind != "numbers" or new.exact or old.dtype == new.dtype or old.dtype not in ("int64", "uint64"):
        return new
    blocks = in_order(buffer, [old.name], BLOCK_BYTES)
    return replace(new, exact=any(would_round(rows[old.name], new.dtype) for _, rows in blocks))


def _leaf_pairs(old: Form, new: Form) -> Iterator[tuple[Form, Form]]:
    """For each leaf of `new`: the part of `old` that held its values, and that leaf."""
    if new.kind != "dict":
        yield old, new
        return
    for (_, was), (_, part) in zip(old.parts, new.parts, strict=True):
        yield from _leaf_pairs(was, part)


def convert(old: Form, new: Form, stored: Mapping[str, Array]) -> dict[str, Array]:
    """The rows `stored`, which have the form `old`, in a form that is as wide or wider and may have other names."""
    decoder = Decoder(old, stored)
    rows = {}
    codes = []
    for was, leaf in _leaf_pairs(old, new):
        if leaf.kind == "numbers":
            rows[leaf.name] = stored[was.name].astype(leaf.dtype, copy=False)
            if leaf.exact:
                rows[leaf.exact_name] = decoder.integers(was)
            codes.append(decoder.codes[was.name])
        elif leaf.kind == was.kind:
            rows[leaf.name] = stored[was.name]
        else:
            rows[leaf.name] = np.array([_tagged_json.dumps(leaf.name, value) for value in decoder.decode(was)], object)
    rows[TYPES] = np.stack(codes, axis=1)
    return rows
