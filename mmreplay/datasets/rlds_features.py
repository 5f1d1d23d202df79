"""The features of TensorFlow Datasets, which say how to get arrays from the flat lists of a record."""

import math
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .._util.arrays import Array
from ..errors import DatasetError
from ..schema.field import MAX_ROW_BYTES, Field
from ..schema.ragged import as_objects
from .reading.images import holds_images, pixels_of

_KINDS = ("featuresDict", "sequence", "tensor", "image", "text", "classLabel")
_KINDS_OF_CLASSES = {"Dataset": "sequence", "Video": "sequence", "Scalar": "tensor"}


class Feature(NamedTuple):
    """One leaf of the features."""

    shape: tuple[int | None, ...]
    dtype: str
    """A name that numpy knows, "string", or "image"."""
    encoding: str = "none"
    """One of "none", "bytes" and "zlib". An image of floats has "png"."""
    is_sequence: bool = False
    """Whether each step, or the episode, has a sequence of such values."""

    @property
    def field(self) -> Field | None:
        """How to declare it, if its rows may vary in length."""
        shape = (None, *self.shape) if self.is_sequence else self.shape
        return Field(shape, self.dtype) if None in shape and self.dtype not in ("string", "image") else None

    def count_steps(self, key: str, example: dict[str, Any]) -> int | None:
        """The number of steps, if this feature shows it."""
        if self.is_sequence or (None in self.shape and not self._is_packed):
            return None
        values_per_step = 1 if self._is_packed else math.prod(filter(None, self.shape))
        return len(_values(key, example)) // values_per_step

    @property
    def _is_packed(self) -> bool:
        """Whether each value is one string of bytes."""
        return self.encoding != "none" or self.dtype == "image"

    def rows(self, key: str, example: dict[str, Any], count: int) -> Array:
        """The values of `count` steps."""
        if self.is_sequence:
            is_nested = f"{key}/ragged_flat_values" in example
            items = self._items(key, _values(f"{key}/ragged_flat_values" if is_nested else key, example), None)
            lengths = list(_values(f"{key}/ragged_row_lengths_0", example)) if is_nested else [len(items)]
            if len(lengths) != count or sum(lengths) != len(items) or min(lengths, default=0) < 0:
                raise DatasetError(f"the lengths of {key!r} do not fit its {len(items)} values in {count} steps")
            return as_objects(np.split(items, np.cumsum(lengths)[:-1])[:count])
        rows = self._items(key, _values(key, example), count)
        if len(rows) != count:
            raise DatasetError(f"{key!r} has {len(rows)} steps, expected {count} as the other features have")
        return rows

    def _items(self, key: str, values: Any, count: int | None) -> Array:
        shape = [-1 if length is None else length for length in self.shape]
        if self.dtype == "image":
            return as_objects(list(values))
        if self._is_packed:
            arrays = [self._unpacked(data).reshape(shape) for data in values]
            return np.stack(arrays) if arrays and None not in self.shape else as_objects(arrays)
        if self.dtype == "string":
            flat = as_objects(list(values))
            if not holds_images(flat):
                flat = as_objects([_text(key, data) for data in flat])
        else:
            flat = np.array(values, np.float32 if self.dtype.startswith("float") else np.int64).astype(self.dtype)
        if None not in self.shape and len(flat) % max(1, math.prod(shape)):
            raise DatasetError(f"{key!r} has {len(flat)} values, expected a multiple of its shape, {self.shape}")
        has_unknown_axis = None in self.shape and count is not None  # only one length can be left to numpy
        return flat.reshape(count if has_unknown_axis else -1, *shape)

    def _unpacked(self, data: bytes) -> Array:
        if self.encoding == "png":  # the four bytes of each float are the four channels
            return np.ascontiguousarray(pixels_of(data)).view(self.dtype)
        if self.encoding == "zlib":
            size = math.prod(filter(None, self.shape)) * np.dtype(self.dtype).itemsize
            data = zlib.decompressobj().decompress(data, MAX_ROW_BYTES if None in self.shape else size + 1)
        return np.frombuffer(data, self.dtype)


def _values(key: str, example: dict[str, Any]) -> Any:
    if key not in example:
        raise DatasetError(f"there is no {key!r}, which features.json lists; see exclude=")
    return example[key]


def _text(key: str, data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise DatasetError(f"{key!r} has {data!r:.40}, expected text in UTF-8; see exclude=") from None


def features_of(described: Any, wants: Callable[[str], bool]) -> dict[str, Feature]:
    """The leaves that `wants` accepts, by their keys in a record."""
    return dict(sorted(_leaves(described, "", 0, wants)))


def _leaves(node: Any, key: str, depth: int, wants: Callable[[str], bool]) -> Iterator[tuple[str, Feature]]:
    """`depth` counts the sequences above the node, apart from that of the steps."""
    kind, body = _unwrapped(node)
    if key and not wants(key):
        return
    if kind == "featuresDict":
        for name, child in body.get("features", body).items():  # the older form has no such level
            yield from _leaves(child, f"{key}/{name}" if key else name, depth, wants)
        return
    if kind == "sequence":
        yield from _leaves(body["feature"], key, depth + (key != "steps"), wants)
        return
    feature = _leaf(kind, body, depth)
    unknown_axes = 0 if feature is None or feature.dtype == "image" else feature.shape.count(None)
    if feature is None or depth + unknown_axes > 1 or (unknown_axes and feature.shape[0] is not None):
        raise DatasetError(f"{key!r} is a {kind} of a form that cannot be imported; exclude= imports the rest")
    if key.startswith("steps/") and depth and feature.dtype in ("image", "string"):
        raise DatasetError(f"{key!r} has a list of {feature.dtype}s at each step; exclude= imports the rest")
    yield key, feature


def _unwrapped(node: Any) -> tuple[str, Any]:
    """The kind of a feature, and its description. Before version 4.6 of TFDS, a class's name gave the kind."""
    if "content" not in node:
        kind = next((kind for kind in _KINDS if kind in node), None)
        return (kind, node[kind]) if kind else (node.get("pythonClassName", "").rpartition(".")[2], {})
    name = node["type"].rpartition(".")[2]
    return _KINDS_OF_CLASSES.get(name, name[:1].lower() + name[1:]), node["content"]


def _leaf(kind: str, body: Any, depth: int) -> Feature | None:
    if kind in ("text", "classLabel"):
        return Feature((), "string" if kind == "text" else "int64", is_sequence=depth > 0)
    if kind not in ("tensor", "image"):
        return None
    lengths = body.get("shape", ())
    lengths = lengths.get("dimensions", ()) if isinstance(lengths, dict) else lengths
    shape = tuple(None if length is None or int(length) < 0 else int(length) for length in lengths)
    dtype, encoding = body["dtype"], body.get("encoding") or "none"
    if kind == "image":
        dtype, encoding = ("float32", "png") if dtype == "float32" else ("image", "none")
        return Feature(shape, dtype, encoding, depth > 0)
    dtype = "string" if dtype in ("object", "str") else dtype
    is_known = re.fullmatch(r"bool|u?int(8|16|32|64)|float(16|32|64)", dtype) or (dtype, encoding) == ("string", "none")
    return Feature(shape, dtype, encoding, depth > 0) if is_known and encoding in ("none", "bytes", "zlib") else None
